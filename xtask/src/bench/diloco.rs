//! `rankwise.Elastic` with local steps, over a link like the internet's.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::contender::PROFILE;
use super::page::{Section, Target};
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
const SHARE_FLOOR: f64 = 90.0;

struct Run {
    /// Of the rank that computed least, in percent.
    share: f64,
    step_ms: f64,
    loss: f64,
}

/// Each round has a seed of its own. The default momentum was chosen on seed 0, so that is left out.
pub fn slow_link(lab: &Lab, rounds: usize) -> Result<Section> {
    let (fast, mut slow) = (Network::new(lab, 2, Family::V4)?, Network::new(lab, 2, Family::V4)?);
    slow.limit_rate(BITS_PER_SECOND)?;
    slow.delay(lab, ONE_WAY)?;

    let mut table = Table::new("", ["Computing", "ms a step", "Held-out loss", "For each seed"]);
    let mut measure = |label: &str, network, steps, options: Value| {
        let seeds = if steps == STEPS { 1..=rounds } else { 1..=1 };
        let runs: Vec<_> =
            seeds.map(|seed| train(network, seed, steps, &options)).collect::<Result<_>>()?;
        let mean = |of: fn(&Run) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        let each = Vec::from_iter(runs.iter().map(|run| format!("{:.3}", run.loss))).join(", ");
        let losses = [format!("{:.3}", mean(|run| run.loss)), each];
        let times = [format!("{:.1}%", mean(|run| run.share)), figure(mean(|run| run.step_ms))];
        let losses = if steps == STEPS { losses } else { Default::default() };
        table.row(label, times.into_iter().chain(losses));
        anyhow::Ok(mean(|run| run.share))
    };
    measure("Synchronous, on a link with no limit", &fast, STEPS, json!({}))?;
    measure("Synchronous", &slow, SLOW_STEPS, json!({}))?;
    measure("Synchronous, int8", &slow, SLOW_STEPS, json!({"compress": "int8"}))?;
    let options = json!({"local_steps": LOCAL_STEPS, "compress": "int8"});
    let share = measure(&format!("{LOCAL_STEPS} local steps, int8"), &slow, STEPS, options)?;

    let target = Target {
        case: "elastic: time spent computing with local steps, 100 Mbit/s, 50 ms".into(),
        peer: "the clock".into(),
        wanted: format!("at least {SHARE_FLOOR}%"),
        measured: format!("{share:.1}%"),
        is_met: share >= SHARE_FLOOR,
    };
    let text = format!("2 hosts, {STEPS} steps, the mean of {rounds} seeds.\n\n{table}");
    Ok(Section { text, targets: vec![target], chart: None })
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
