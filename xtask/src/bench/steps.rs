//! Whole steps of training under PyTorch, each beside the same step with no communication.

use anyhow::{Context, Result};
use serde_json::Value;

use super::contender::PROFILE;
use super::page::{Section, Target};
use super::table::{self, Table, figure, median};
use crate::lab::job::{number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const RANKS: usize = 2;
const STEPS: usize = 11;
const MODELS: [(&str, &str); 2] = [("mlp", "MLP"), ("transformer", "Transformer")];

/// Its name in `train_bench.py`, its label, and the most that it should take over [`ALONE`].
struct Way(&'static str, &'static str, Option<f64>);

const ALONE: Way = Way("alone", "No communication", None);

pub fn training(lab: &Lab, rounds: usize) -> Result<Section> {
    let ways = [
        ALONE,
        Way("gloo", "DDP on Gloo", None),
        Way("rankwise", "DDP on rankwise", Some(1.15)),
        Way("rankwise-optim", "`rankwise.optim.AdamW`", Some(1.0)),
    ];
    compare(lab, rounds, RANKS, &ways)
}

pub fn sharded(lab: &Lab, rounds: usize) -> Result<Section> {
    let ways = [
        ALONE,
        Way("fsdp-gloo", "FSDP2 on Gloo", None),
        Way("fsdp-rankwise", "FSDP2 on rankwise", None),
    ];
    compare(lab, rounds, RANKS, &ways)
}

fn compare(lab: &Lab, rounds: usize, ranks: usize, ways: &[Way]) -> Result<Section> {
    let names = Vec::from_iter(ways.iter().map(|way| way.0)).join(",");
    let round = |_| {
        let mut command = backend::offer(lab.run(ranks), PROFILE);
        command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
        command.arg(TORCH.program("python")).arg(peer_source("train_bench.py"));
        command.args(MODELS.map(|(model, _)| model));
        reports(command.arg(format!("--ways={names}")).arg(format!("--steps={STEPS}")))
    };
    let found: Vec<_> = (0..rounds).map(round).collect::<Result<_>>()?;

    let headings =
        MODELS.map(|(_, model)| [format!("{model}, ms"), "Over no communication".into()]);
    let (mut table, mut targets) = (Table::new("A step", headings.concat()), Vec::new());
    for &Way(way, label, ceiling) in ways {
        if found[0].iter().all(|report| report[way].is_null()) {
            continue;
        }
        let mut cells = Vec::new();
        for (model, model_label) in MODELS {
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
    let text = format!("{ranks} ranks, {}.\n\n{table}", table::rounds(rounds));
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
