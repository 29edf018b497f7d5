//! A training step of the character model: as a graph, and in eager PyTorch.
//!
//! A step runs from feeding a batch to reading its loss. The graph's includes its all-reduces, in a group
//! of one. PyTorch's is the better of its plain and its fused optimiser.

use std::process::Command;

use anyhow::Result;

use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::job::{last_report, number};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, peer_source};

pub const EXAMPLE: &str = "characters";
/// Each batch, with its number of steps.
const CASES: [(usize, usize); 3] = [(16, 1000), (128, 500), (1024, 100)];

pub fn step(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut table = Table::new("µs a step", ["rankwise", "PyTorch eager", "Speed-up"]);
    for (batch, steps) in CASES {
        let times = medians(rounds, || {
            let mut ours = Command::new(lab.example(EXAMPLE));
            ours.args(["--json".into(), format!("--batch={batch}"), format!("--steps={steps}")]);
            let ours = last_report(ours.env("RANKWISE_JIT_THREADS", "1"))?;
            let mut theirs = TORCH.command("python");
            theirs.arg(peer_source("characters_bench.py")).arg(ours["classes"].to_string());
            theirs.args([batch, steps].map(|it| it.to_string())).env("OMP_NUM_THREADS", "1");
            Ok([number(&ours, "median_us")?, number(&last_report(&mut theirs)?, "median_us")?])
        })?;
        let gain = times[1] / times[0];
        table.row(
            &format!("Batch of {batch}"),
            [figure(times[0]), figure(times[1]), format!("{gain:.2}×")],
        );
    }
    let text = format!("One rank with one thread, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}
