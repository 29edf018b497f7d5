//! Checks of what ranks report.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::lab::network::{Shape, placement};

/// Checks that each rank passed `probe exercise` once, and saw the hosts as they are.
pub fn expect_exercised(reports: &[Value], shape: Shape) -> Result<()> {
    let hosts = placement(shape);
    let expected = hosts.iter().flat_map(|host| {
        let hosts = &hosts;
        host.iter().map(move |rank| {
            let others: Vec<_> = host.iter().filter(|other| *other != rank).collect();
            json!({"rank": rank, "hosts": hosts, "shares_memory_with": others})
        })
    });
    let mut reports = reports.to_vec();
    reports.sort_by_key(|report| report["rank"].as_u64());
    expect(&reports.into(), &expected.collect())
}

pub fn expect(found: &Value, expected: &Value) -> Result<()> {
    ensure!(found == expected, "expected {expected}\n   found {found}");
    Ok(())
}
