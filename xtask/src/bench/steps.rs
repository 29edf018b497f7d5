//! Whole steps of training under PyTorch, each beside the same step with no communication.

use std::slice;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::contender::PROFILE;
use super::page::{Section, Target};
use super::table::{self, Table, figure, median};
use crate::lab::job::{number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const RANKS: usize = 2;

/// Its name in `train_bench.py`, and its label.
type Model = (&'static str, &'static str);
/// The same, and the most that it should take over [`ALONE`].
struct Way(&'static str, &'static str, Option<f64>);

const MODELS: [Model; 2] = [("mlp", "MLP"), ("transformer", "Transformer")];
const ALONE: Way = Way("alone", "No communication", None);
const GLOO: Way = Way("gloo", "DDP on Gloo", None);
const OURS: Way = Way("rankwise", "DDP on rankwise", Some(1.15));
const OPTIMIZER: Way = Way("rankwise-optim", "`rankwise.optim.AdamW`", Some(1.0));
const SHARDED_GLOO: Way = Way("fsdp-gloo", "FSDP2 on Gloo", None);
const SHARDED: Way = Way("fsdp-rankwise", "FSDP2 on rankwise", None);

pub fn training(lab: &Lab, rounds: usize) -> Result<Section> {
    let ways = [ALONE, GLOO, OURS, OPTIMIZER];
    compare(rounds, &MODELS, &ways, || job(lab, &MODELS, &ways, 11))
}

pub fn sharded(lab: &Lab, rounds: usize) -> Result<Section> {
    let ways = [ALONE, SHARDED_GLOO, SHARDED];
    compare(rounds, &MODELS, &ways, || job(lab, &MODELS, &ways, 11))
}

/// Each way in a job of its own, where no other has a say in how the heap is kept.
pub fn jobs(lab: &Lab, rounds: usize) -> Result<Section> {
    let (ways, models) = ([ALONE, GLOO, OURS, SHARDED_GLOO, SHARDED], &MODELS[..1]);
    let round = || {
        let mut all = json!({ "model": models[0].0 });
        for way in &ways {
            let report = job(lab, models, slice::from_ref(way), 7)?.pop().context("no report")?;
            all[way.0] = report[way.0].clone();
        }
        Ok(vec![all])
    };
    Ok(Section { targets: Vec::new(), ..compare(rounds, models, &ways, round)? })
}

fn job(lab: &Lab, models: &[Model], ways: &[Way], steps: usize) -> Result<Vec<Value>> {
    let names = Vec::from_iter(ways.iter().map(|way| way.0)).join(",");
    let mut command = backend::offer(lab.run(RANKS), PROFILE);
    command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    command.arg(TORCH.program("python")).arg(peer_source("train_bench.py"));
    command.args(models.iter().map(|model| model.0));
    reports(command.arg(format!("--ways={names}")).arg(format!("--steps={steps}")))
}

/// `round` gives a report for each model, with the time of each way.
fn compare(
    rounds: usize,
    models: &[Model],
    ways: &[Way],
    round: impl Fn() -> Result<Vec<Value>>,
) -> Result<Section> {
    let found: Vec<_> = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
    let headings = |(_, model): &Model| [format!("{model}, ms"), "Over no communication".into()];
    let mut table = Table::new("A step", models.iter().flat_map(headings));
    let mut targets = Vec::new();
    for &Way(way, label, ceiling) in ways {
        if found[0].iter().all(|report| report[way].is_null()) {
            continue;
        }
        let mut cells = Vec::new();
        for (model, model_label) in models {
            let (time, ratio) = time_and_ratio(&found, model, way)?;
            cells.extend([figure(time), figure(ratio)]);
            targets.extend(ceiling.map(|ceiling| Target {
                case: format!("a step's time, {model_label}, {label}"),
                peer: "no communication".into(),
                wanted: format!("at most {ceiling} times"),
                measured: figure(ratio),
                is_met: ratio <= ceiling,
            }));
        }
        table.row(label, cells);
    }
    let text = format!("{RANKS} ranks, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

/// The medians of a way's time, and of that over the time of [`ALONE`] in the same round.
fn time_and_ratio(rounds: &[Vec<Value>], model: &str, way: &str) -> Result<(f64, f64)> {
    let of_round = |reports: &Vec<Value>| {
        let report = reports.iter().find(|report| report["model"] == model);
        let report = report.with_context(|| format!("no report for {model}"))?;
        let time = number(report, way)?;
        Ok((time, time / number(report, ALONE.0)?))
    };
    let (times, ratios) = rounds.iter().map(of_round).collect::<Result<_>>()?;
    Ok((median(times), median(ratios)))
}
