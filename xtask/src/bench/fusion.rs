//! Fused kernels beside PyTorch and a plain C loop, and what a kernel costs before it runs.
//!
//! Rows have 1,024 elements. PyTorch's times include its call from Python, and the page faults of any
//! temporaries that it makes. A first call covers all from `Jit::new` to the result. torch.compile's first
//! kernel in a process also pays for starting its compiler.

use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::page::Section;
use super::table::{Table, figure, median, medians};
use crate::lab::job::{last_report, number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, peer_source};
use crate::shell::run;

const CASES: [&str; 4] = ["mul_add", "bias_gelu", "softmax", "adam"];
const PEERS: [(&str, &str); 3] = [
    ("rankwise", "rankwise"),
    ("torch-eager", "PyTorch eager"),
    ("torch-compile", "torch.compile"),
];
const SIZES: [usize; 2] = [1 << 16, 1 << 24];

pub fn kernels(lab: &Lab, rounds: usize) -> Result<Section> {
    let by_hand = lab.scratch.join("mul_add");
    let mut cc = Command::new("cc");
    run(cc.args(["-O3", "-march=native", "-o"]).arg(&by_hand).arg(peer_source("mul_add.c")))?;
    let sizes = SIZES.map(|elements| elements.to_string());
    let (mut rows, mut loops) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        let mut torch = TORCH.command("python");
        torch.env("TORCHINDUCTOR_CACHE_DIR", lab.scratch.join("inductor"));
        rows.extend(reports(torch.arg(peer_source("fusion_bench.py")).args(&sizes))?);
        rows.extend(reports(&mut ours(lab, &sizes.join(",")))?);
        let report = last_report(Command::new(&by_hand).arg(&sizes[1]))?;
        loops.push(number(&report, "median_us")?);
    }

    let micros = |elements| -> Result<Vec<f64>> {
        let time = |peer, case| Ok(median(select(&rows, (peer, case, elements), "median_us")?));
        PEERS.into_iter().flat_map(|(peer, _)| CASES.map(|case| time(peer, case))).collect()
    };
    let millis = Vec::from_iter(micros(SIZES[1])?.into_iter().map(|time| time / 1e3));
    let details = format!(
        "{}\nmul_add on 16 Mi elements as a plain C loop takes {} ms.\n\n{}",
        times_table("64 Ki elements, µs", &micros(SIZES[0])?),
        figure(median(loops) / 1e3),
        starts(lab, rounds, &rows)?
    );
    Ok(Section { details, ..times_table("ms", &millis).into() })
}

fn times_table(corner: &str, times: &[f64]) -> Table {
    Table::new(corner, CASES).with_rows(&PEERS.map(|peer| peer.1), times)
}

/// The first call with an empty cache and with a full one, and a call on a single element.
fn starts(lab: &Lab, rounds: usize, rows: &[Value]) -> Result<Table> {
    let figures = medians(rounds, || {
        let folder = tempfile::tempdir()?;
        let cache = folder.path().join("cache");
        let process = || reports(ours(lab, "1").arg("--cached").env("RANKWISE_JIT_CACHE", &cache));
        let (cold, warm) = (process()?, process()?);
        let wanted = [(&cold, "first_call_us"), (&warm, "first_call_us"), (&warm, "median_us")];
        let of_case =
            |case| wanted.map(|(rows, field)| Ok(select(rows, ("rankwise", case, 1), field)?[0]));
        CASES.into_iter().flat_map(of_case).collect::<Result<Vec<_>>>()
    })?;
    let headings = [
        "First call, ms",
        "torch.compile's, ms",
        "From the cache in a new process, ms",
        "A call on one element, µs",
    ];
    let mut table = Table::new("Before the work", headings);
    for (case, figures) in CASES.into_iter().zip(figures.chunks(3)) {
        // Later rounds find torch.compile's cache full.
        let torch = select(rows, ("torch-compile", case, SIZES[0]), "first_call_us")?[0] / 1e3;
        let ours = [figures[0] / 1e3, figures[1] / 1e3, figures[2]];
        table.row(case, [ours[0], torch, ours[1], ours[2]].map(figure));
    }
    Ok(table)
}

fn ours(lab: &Lab, elements: &str) -> Command {
    let mut command = Command::new(lab.rankwise());
    command.args(["bench", "fusion", "--json", "--elements", elements]);
    command
}

/// One field of the matching rows, of which there is at least one.
fn select(
    rows: &[Value],
    (peer, case, elements): (&str, &str, usize),
    field: &str,
) -> Result<Vec<f64>> {
    let rows = rows
        .iter()
        .filter(|row| row["peer"] == peer && row["case"] == case && row["elements"] == elements);
    let values = rows.map(|row| number(row, field)).collect::<Result<Vec<_>>>()?;
    anyhow::ensure!(!values.is_empty(), "{peer} did not report {case} of {elements} elements");
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("fusion", times_table("ms", &[1.0; 12]));
    }
}
