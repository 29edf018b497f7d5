//! All-reduce over links that are slow or long.

use std::time::Duration;

use anyhow::Result;

use super::encryption;
use super::link::{self, BITS_PER_SECOND, BYTES, gloo, millis, ours};
use super::page::Section;
use super::table::{MIB, Table, medians};
use crate::lab::Lab;
use crate::lab::network::{Family, Network, Shape};

const SHAPES: [(Shape, &str); 2] = [(&[1, 1, 1, 1], "4 hosts of 1"), (&[2, 2], "2 hosts of 2")];
const FORMS: [&str; 3] = ["bf16", "int8", "int4"];
/// The delays of a long link each way, in milliseconds.
const DELAYS: [u64; 2] = [5, 50];

/// A compressed call is a mean with a residual. All hosts share the cores, so their encoding competes
/// with the kernel's work for the links.
pub fn gigabit(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = link::network(lab)?;
    let times = medians(rounds.div_ceil(3), || {
        let mut jobs = Vec::new();
        for (shape, _) in SHAPES {
            let ours = |options: &[&str]| ours(lab, &network, shape, BYTES, options);
            let encrypted = encryption::with_token(ours(&[]), true);
            jobs.extend([gloo(&network, shape, BYTES), ours(&[]), encrypted]);
            jobs.extend(FORMS.map(|form| ours(&["--compress", form])));
        }
        jobs.into_iter().map(|ranks| millis(ranks, BYTES)).collect::<Result<Vec<_>>>()
    })?;
    Ok(gigabit_table(&times).into())
}

fn gigabit_table(times: &[f64]) -> Table {
    let headings = ["Gloo", "rankwise", "Encrypted"].into_iter().chain(FORMS);
    Table::new("ms", headings).with_rows(&SHAPES.map(|shape| shape.1), times)
}

/// A process in the switch's namespace holds every frame back for the delay. Stripes take the
/// connections in turn, so the slowest connection sets the pace, and the kernel's congestion control
/// matters.
pub fn long(lab: &Lab, rounds: usize) -> Result<Section> {
    const LEN: usize = 96 * MIB;
    let mut times = Vec::new();
    for one_way in DELAYS {
        let mut network = Network::new(lab, 2, Family::V4)?;
        network.limit_rate(BITS_PER_SECOND)?;
        network.delay(lab, Duration::from_millis(one_way))?;
        times.extend(medians(rounds.div_ceil(3), || {
            let theirs = millis(gloo(&network, &[1, 1], LEN), LEN)?;
            Ok([theirs, millis(ours(lab, &network, &[1, 1], LEN, &[]), LEN)?])
        })?);
    }
    Ok(long_table(&times).into())
}

fn long_table(times: &[f64]) -> Table {
    let labels = DELAYS.map(|delay| format!("{delay} ms"));
    let table = Table::new("One-way delay", ["Gloo, ms", "rankwise, ms"]);
    table.with_rows(&labels.each_ref().map(String::as_str), times)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("link-gigabit", gigabit_table(&[1.0; 12]));
        assert_published("link-long", long_table(&[1.0; 4]));
    }
}
