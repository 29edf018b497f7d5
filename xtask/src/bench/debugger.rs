//! What a watch adds to a training step.

use std::process::Command;

use anyhow::Result;

use super::contender::PROFILE;
use super::page::{Section, Target};
use super::table::{self, Table, figure, medians};
use crate::lab::job::{last_report, number};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

pub const EXAMPLE: &str = "overhead";
const USUAL: (usize, usize) = (1, 128);
/// The ranks and each one's batch, with the number of turns.
const CASES: [((usize, usize), usize); 4] =
    [((1, 16), 100), (USUAL, 40), ((1, 1024), 8), ((2, 128), 30)];
const MOST_PERCENT: f64 = 10.0;

pub fn watch(lab: &Lab, rounds: usize) -> Result<Section> {
    let headings = ["No debugger, µs", "`attach`, nothing set", "`nan`", "`max>1e9`"];
    let (mut table, mut targets) = (Table::new("A step", headings), Vec::new());
    for ((ranks, batch), turns) in CASES {
        let figures = medians(rounds, || {
            let mut job = if ranks == 1 { Command::new("env") } else { lab.run(ranks) };
            job.arg(lab.example(EXAMPLE))
                .args([format!("--batch={batch}"), format!("--turns={turns}")]);
            let report = last_report(job.env("RANKWISE_JIT_THREADS", "1"))?;
            let plain = number(&report, "plain")?;
            let percent = |name| anyhow::Ok(100.0 * (number(&report, name)? / plain - 1.0));
            Ok([plain, percent("off")?, percent("nan")?, percent("threshold")?])
        })?;
        let added = |index: usize| format!("{:+.1}%", figures[index]);
        let label = format!("{ranks} rank{}, batch of {batch}", if ranks == 1 { "" } else { "s" });
        table.row(&label, [figure(figures[0]), added(1), added(2), added(3)]);
        targets.extend(((ranks, batch) == USUAL).then(|| Target {
            case: "watching every kernel of the character model for NaN".into(),
            peer: "no debugger".into(),
            wanted: format!("under +{MOST_PERCENT}%"),
            measured: added(2),
            is_met: figures[2] < MOST_PERCENT,
        }));
    }
    let text = format!("One thread a rank, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

/// The same for the transformer of `train_bench.py` under DDP.
pub fn under_pytorch(_: &Lab, rounds: usize) -> Result<Section> {
    let figures = medians(rounds, || {
        let mut command = backend::offer(TORCH.command("python"), PROFILE);
        let report = last_report(command.arg(peer_source("watch_bench.py")).arg("transformer"))?;
        let percent = |name| anyhow::Ok(100.0 * (number(&report, name)? - 1.0));
        let plain = number(&report, "plain")?;
        Ok([plain, percent("again")?, percent("nan")?, percent("drift")?, percent("threshold")?])
    })?;
    let [plain, again, nan, drift, threshold] = figures[..].try_into()?;
    let headings = ["No watch, ms", "No watch again", "`nan`", "`drift`", "`max>1e9`"];
    let (mut table, added) = (Table::new("A step", headings), |it: f64| format!("{it:+.1}%"));
    table.row(
        "Transformer",
        [figure(plain), added(again), added(nan), added(drift), added(threshold)],
    );
    let targets = [("nan", nan, 5.0), ("drift", drift, 1.0)].map(|(watch, cost, most)| Target {
        case: format!("a DDP step of the transformer with the watch `{watch}`"),
        peer: "no watch".into(),
        wanted: format!("under +{most}%"),
        measured: added(cost),
        is_met: cost < most,
    });
    let text = format!("2 ranks of one thread, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets: targets.into(), chart: None })
}
