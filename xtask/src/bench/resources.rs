//! What a group costs besides its operations: start-up time, memory, and processor time at rest.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::page::Section;
use super::table::{self, MIB, Table, figure, medians};
use crate::lab::Lab;
use crate::lab::job::{number, reports};

const TRANSPORTS: [(&str, &str); 2] = [("auto", "shared memory"), ("tcp", "TCP")];
const TENSOR_BYTES: usize = 1024 * MIB;
const WAIT_SECONDS: &str = "5";

/// The largest value of each field among the reports of a job of `probe`.
fn worst(
    lab: &Lab,
    (ranks, transport): (usize, &str),
    args: &[&str],
    fields: &[&str],
) -> Result<Vec<f64>> {
    let mut launcher = lab.run(ranks);
    let found = reports(launcher.arg(lab.probe()).args(args).env("RANKWISE_TRANSPORT", transport))?;
    ensure!(!found.is_empty(), "no rank reported");
    let largest = |field: &&str| {
        found.iter().try_fold(f64::MIN, |most, report: &Value| Ok(most.max(number(report, field)?)))
    };
    fields.iter().map(largest).collect()
}

pub fn startup(lab: &Lab, rounds: usize) -> Result<Section> {
    let now = || anyhow::Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
    let headings = ["Group formed", "First all-reduce done", "All exited"];
    let mut table = Table::new("ms since launch", headings);
    for (transport, label) in TRANSPORTS {
        for ranks in [16, 64, 256] {
            let millis = medians(rounds, || {
                let start = now()?;
                let mut times =
                    worst(lab, (ranks, transport), &["startup"], &["formed", "reduced"])?;
                times.push(now()?);
                Ok(Vec::from_iter(times.into_iter().map(|time| (time - start) * 1e3)))
            })?;
            table.row(&format!("{ranks} ranks, {label}"), millis.into_iter().map(figure));
        }
    }
    let text = format!("The last rank under `rankwise run`, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}

/// These figures hardly vary, so they are taken once. Extra memory is the peak resident size, less the
/// size with the tensor allocated and no group formed. It leaves out the kernel's socket buffers.
pub fn memory(lab: &Lab, _rounds: usize) -> Result<Section> {
    let headings = ["Extra peak memory, MiB", "Share of a core while waiting"];
    let mut table = Table::new("The worst rank of", headings);
    for (transport, label) in TRANSPORTS {
        for ranks in [2, 4] {
            let job = (ranks, transport);
            let extra =
                worst(lab, job, &["memory", &TENSOR_BYTES.to_string()], &["extra_bytes"])?[0];
            let percent = worst(lab, job, &["idle", WAIT_SECONDS], &["share"])?[0] * 100.0;
            let cells = [figure(extra / MIB as f64), format!("{percent:.2}%")];
            table.row(&format!("{ranks} ranks, {label}"), cells);
        }
    }
    let text =
        format!("A 1 GiB all-reduce, and a wait of {WAIT_SECONDS} s for one rank.\n\n{table}");
    Ok(text.into())
}
