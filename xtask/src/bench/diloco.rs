//! `rankwise.Elastic` with local steps, over a link like the internet's.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::contender::PROFILE;
use super::page::Section;
use super::table::{Table, figure};
use crate::lab::job::{all_reports, number};
use crate::lab::network::{Family, Network};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const BITS_PER_SECOND: f64 = 1e8;
const ONE_WAY: Duration = Duration::from_millis(50);
const STEPS: u64 = 700;
const LOCAL_STEPS: u64 = 50;
/// Synchronous steps are too slow there for a whole run, and their loss is the same on any link.
const SLOW_STEPS: u64 = 12;

#[derive(Clone, Copy)]
struct Run {
    /// The percentage of the time in the two passes and the optimiser, on the rank where that is least.
    share: f64,
    step_ms: f64,
    loss: f64,
}

/// Each round has a seed of its own. The default momentum was chosen on seed 0, so that is left out.
pub fn slow_link(lab: &Lab, rounds: usize) -> Result<Section> {
    let (fast, mut slow) = (Network::new(lab, 2, Family::V4)?, Network::new(lab, 2, Family::V4)?);
    slow.limit_rate(BITS_PER_SECOND)?;
    slow.delay(lab, ONE_WAY)?;

    let all_seeds = |network, options: Value| -> Result<Vec<Run>> {
        (1..=rounds).map(|seed| train(network, seed, STEPS, &options)).collect()
    };
    let unlimited = all_seeds(&fast, json!({}))?;
    let exact = train(&slow, 1, SLOW_STEPS, &json!({}))?;
    let compressed = train(&slow, 1, SLOW_STEPS, &json!({"compress": "int8"}))?;
    let local = all_seeds(&slow, json!({"local_steps": LOCAL_STEPS, "compress": "int8"}))?;
    Ok(runs_table(&unlimited, [exact, compressed], &local).into())
}

fn runs_table(unlimited: &[Run], [exact, compressed]: [Run; 2], local: &[Run]) -> Table {
    let mut table = Table::new("Steps", ["ms", "Computing", "Held-out loss"]);
    let mut row = |label: &str, runs: &[Run], has_ended: bool| {
        let mean = |of: fn(&Run) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        let loss = if has_ended { format!("{:.3}", mean(|run| run.loss)) } else { String::new() };
        let share = format!("{:.1}%", mean(|run| run.share));
        table.row(label, [figure(mean(|run| run.step_ms)), share, loss]);
    };
    row("Synchronous, unlimited link", unlimited, true);
    row("Synchronous", &[exact], false);
    row("Synchronous, int8", &[compressed], false);
    row(&format!("`local_steps={LOCAL_STEPS}`, int8"), local, true);
    table
}

fn train(network: &Network, seed: usize, steps: u64, options: &Value) -> Result<Run> {
    let ranks = network.ranks(&[1, 1], "h0", TORCH.program("python"), &[]);
    let reports = all_reports(ranks.into_iter().map(|rank| {
        let mut rank = backend::offer(rank, PROFILE);
        rank.arg(peer_source("elastic_diloco.py"));
        rank.args([seed.to_string(), steps.to_string(), options.to_string()]);
        rank.envs([("RANKWISE_TOKEN", "bench"), ("OMP_NUM_THREADS", "1")]);
        rank
    }))?;
    let [first, second] = &reports[..] else { anyhow::bail!("{} reports", reports.len()) };
    ensure!(first["loss"] == second["loss"], "the ranks have ended with different weights");
    Ok(Run {
        share: number(first, "share")?.min(number(second, "share")?) * 100.0,
        step_ms: number(first, "step_ms")?,
        loss: number(first, "loss")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        let run = Run { share: 1.0, step_ms: 1.0, loss: 1.0 };
        assert_published("elastic-diloco", runs_table(&[run], [run; 2], &[run]));
    }
}
