//! What a watch adds to a training step.

use std::process::Command;

use anyhow::Result;

use super::contender::PROFILE;
use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::job::{last_report, number};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

pub const EXAMPLE: &str = "overhead";
/// The ranks and each one's batch, with the number of turns.
const CASES: [((usize, usize), usize); 4] =
    [((1, 16), 100), ((1, 128), 40), ((1, 1024), 8), ((2, 128), 30)];

/// Trains the character model in four sessions, which take turns of ten steps. Reading the gradients and the
/// new weights costs the same at any batch, so a watch costs a short step the most.
pub fn watch(lab: &Lab, rounds: usize) -> Result<Section> {
    let headings = ["No debugger, µs", "`attach`, nothing set", "`nan`", "`max>1e9`"];
    let mut table = Table::new("A step", headings);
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
        let added = |index: usize| table::change(figures[index]);
        let label = format!("{ranks} rank{}, batch of {batch}", if ranks == 1 { "" } else { "s" });
        table.row(&label, [figure(figures[0]), added(1), added(2), added(3)]);
    }
    let text = format!("One thread a rank, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}

/// The same for the transformer of `train_bench.py` under DDP. A second job with no watch shows the noise.
pub fn under_pytorch(_: &Lab, rounds: usize) -> Result<Section> {
    let figures = medians(rounds, || {
        let mut command = backend::offer(TORCH.command("python"), PROFILE);
        let report = last_report(command.arg(peer_source("watch_bench.py")).arg("transformer"))?;
        let percent = |name| anyhow::Ok(100.0 * (number(&report, name)? - 1.0));
        let plain = number(&report, "plain")?;
        Ok([plain, percent("again")?, percent("nan")?, percent("drift")?, percent("threshold")?])
    })?;
    Ok(pytorch_table(&figures).into())
}

/// `figures` are a plain step's milliseconds, and the percentages that the other jobs add.
fn pytorch_table(figures: &[f64]) -> Table {
    let mut table = Table::new("No watch", ["Noise", "`nan`", "`drift`", "`max>1e9`"]);
    table.row(
        &format!("{} ms", figure(figures[0])),
        figures[1..].iter().copied().map(table::change),
    );
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("torch-watch", pytorch_table(&[1.0; 5]));
    }
}
