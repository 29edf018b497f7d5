//! Our PyTorch backend beside Gloo, one collective at a time.

use anyhow::Result;
use serde_json::Value;

use super::contender::{PROFILE, times};
use super::page::{Section, Target};
use super::table::{self, KIB, MIB, Table, figure, medians};
use crate::lab::job::reports;
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const BACKENDS: [(&str, &str); 2] = [("rankwise", "rankwise"), ("gloo", "Gloo")];
/// Each size, with the ratio that an all-reduce should reach there.
const SIZES: [(usize, f64); 6] =
    [(8, 10.0), (KIB, 10.0), (64 * KIB, 10.0), (MIB, 10.0), (25 * MIB, 3.0), (128 * MIB, 2.0)];
const OPS: [&str; 4] = ["allreduce", "broadcast", "allgather", "alltoall"];
/// The most that a small all-reduce should take, over the time of a backend that does nothing.
const OVERHEAD_CEILING: f64 = 1.5;

fn torchrun(script: &str, backend: &str, args: &[String]) -> Result<Vec<Value>> {
    let mut command = backend::offer(TORCH.command("torchrun"), PROFILE);
    command.args(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]);
    command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    reports(command.arg(peer_source(script)).arg(backend).args(args))
}

/// Lets the backends take turns, adds their rows to `table`, and returns Gloo's times over ours.
fn race(
    table: &mut Table,
    prefix: &str,
    rounds: usize,
    measure: impl Fn(&str) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let turns = || BACKENDS.iter().map(|(backend, _)| measure(backend)).collect::<Result<Vec<_>>>();
    let figures = medians(rounds, || Ok(turns()?.concat()))?;
    let (ours, gloo) = figures.split_at(figures.len() / 2);
    for ((_, label), figures) in BACKENDS.iter().zip([ours, gloo]) {
        table.row(&format!("{prefix}{label}"), figures.iter().copied().map(figure));
    }
    let ratios: Vec<f64> = gloo.iter().zip(ours).map(|(gloo, ours)| gloo / ours).collect();
    table.row("**Ratio**", ratios.iter().map(|&ratio| format!("**{}**", figure(ratio))));
    Ok(ratios)
}

fn target(case: &str, floor: f64, ratios: &[f64]) -> Target {
    let lowest = ratios.iter().fold(f64::MAX, |a, b| b.min(a));
    Target {
        case: format!("PyTorch {case}"),
        peer: "Gloo".into(),
        wanted: format!("at least {floor}"),
        measured: figure(lowest),
        is_met: lowest >= floor,
    }
}

pub fn collectives(_: &Lab, rounds: usize) -> Result<Section> {
    let sizes = SIZES.map(|(size, _)| size);
    let mut table = Table::new("µs a call", sizes.map(table::size));
    let mut targets = Vec::new();
    for op in OPS {
        let args = [vec![op.to_owned()], sizes.map(|size| size.to_string()).into()].concat();
        let measure = |backend: &str| times(&torchrun("torch_bench.py", backend, &args)?, &sizes);
        let ratios = race(&mut table, &format!("`{op}`, "), rounds, measure)?;
        if op == "allreduce" {
            let mut rest = &ratios[..];
            for alike in SIZES.chunk_by(|a, b| a.1 == b.1) {
                let (largest, floor) = alike[alike.len() - 1];
                let extent = if alike.len() > 1 { "up to " } else { "" };
                let case = format!("all-reduce, {extent}{}", table::size(largest));
                targets.push(target(&case, floor, rest.split_off(..alike.len()).unwrap_or(&[])));
            }
        }
    }
    Ok(Section {
        text: format!("2 ranks, {}.\n\n{table}", table::rounds(rounds)),
        targets,
        chart: None,
    })
}

pub fn overhead(_: &Lab, rounds: usize) -> Result<Section> {
    let args = ["allreduce", "8"].map(String::from);
    let measure = |backend| times(&torchrun("torch_bench.py", backend, &args)?, &[8]);
    let figures = medians(rounds, || Ok([measure("rankwise")?, measure("null")?].concat()))?;
    let ratio = figures[0] / figures[1];
    let mut table = Table::new("", ["rankwise", "A backend that does nothing", "Ratio"]);
    table.row("µs for `dist.all_reduce` of 8 B", [figures[0], figures[1], ratio].map(figure));
    let target = Target {
        case: "PyTorch all-reduce of 8 B, time over the peer's".into(),
        peer: "A backend that does nothing".into(),
        wanted: format!("at most {OVERHEAD_CEILING}"),
        measured: figure(ratio),
        is_met: ratio <= OVERHEAD_CEILING,
    };
    let text = format!("2 ranks, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets: vec![target], chart: None })
}
