//! A step of Adam inside the all-reduce, beside one that follows ours or Gloo's.
//!
//! The gradients are ready, and are one tensor. Gloo sums, and is spared the division. Memory is the peak
//! resident size. It counts a peer's shared buffers too, and for PyTorch leaves out what the process had
//! before it made the weights.

use std::process::Command;

use anyhow::{Result, ensure};

use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::job::{last_report, number};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, peer_source};

pub const EXAMPLE: &str = "optimizer_step";
const PARAMETERS: usize = 16 << 20;
const STEPS: usize = 15;

/// Each row, with the example's arguments. Gloo's has none.
const WAYS: [(&str, &[&str]); 6] = [
    ("**A graph with `shard_updates`**", &["graph"]),
    ("`all_reduce_update`", &["together"]),
    ("`all_reduce`, then one kernel", &["apart"]),
    ("Gloo, then `Adam(fused=True)`", &[]),
    ("`all_reduce_update`, shared buffers", &["together", "--shared-buffers"]),
    ("`all_reduce`, then one kernel, shared buffers", &["apart", "--shared-buffers"]),
];

fn command(lab: &Lab, arguments: &[&str]) -> Command {
    if arguments.is_empty() {
        let mut command = TORCH.command("torchrun");
        command.args(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]);
        command
            .arg(peer_source("optimizer_bench.py"))
            .args([PARAMETERS, STEPS].map(|it| it.to_string()));
        command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
        return command;
    }
    let mut command = lab.run(2);
    command.arg(lab.example(EXAMPLE)).args(arguments).env("RANKWISE_JIT_THREADS", "1");
    command.args([format!("--parameters={PARAMETERS}"), format!("--steps={STEPS}")]);
    command
}

pub fn step(lab: &Lab, rounds: usize) -> Result<Section> {
    let figures = medians(rounds, || {
        let (mut figures, mut first) = (Vec::new(), None);
        for (label, arguments) in WAYS {
            let report = last_report(&mut command(lab, arguments))?;
            let weight = number(&report, "weight")?;
            let expected = *first.get_or_insert(weight);
            ensure!(
                (weight / expected - 1.0).abs() < 1e-4,
                "{label} gave {weight}, not {expected}"
            );
            figures.extend([number(&report, "median_ms")?, number(&report, "peak_mib")?]);
        }
        Ok(figures)
    })?;
    let rows = figures.as_chunks::<2>().0;
    let mut table = Table::new("", ["ms a step", "Time over the graph's", "Peak MiB a rank"]);
    for ((label, _), &[time, memory]) in WAYS.iter().zip(rows) {
        table.row(label, [figure(time), figure(time / rows[0][0]), format!("{memory:.0}")]);
    }
    let text = format!(
        "2 ranks with one thread each, 16 Mi f32 weights, {}.\n\n{table}",
        table::rounds(rounds)
    );
    Ok(text.into())
}
