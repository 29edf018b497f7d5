//! Whole steps of training under PyTorch, each beside the same step with no communication.
//!
//! A round is one job, in which the ways take turns step by step. They share a heap, which rankwise has
//! glibc keep, so all of them are spared the same page faults. For other numbers of ranks, run the
//! script by itself: `rankwise run -n 8 -- python xtask/peers/train_bench.py`.

use anyhow::{Context, Result};
use serde_json::Value;

use super::contender::PROFILE;
use super::page::Section;
use super::table::{Table, medians};
use crate::lab::job::{number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const RANKS: usize = 2;

/// A name in `train_bench.py`, and its label.
type Named = (&'static str, &'static str);

const MODELS: [Named; 2] = [("mlp", "MLP"), ("transformer", "Transformer")];
const WAYS: [Named; 6] = [
    ("alone", "No communication"),
    ("gloo", "DDP, Gloo"),
    ("rankwise", "DDP, rankwise"),
    ("rankwise-optim", "`rankwise.optim.AdamW`"),
    ("fsdp-gloo", "FSDP2, Gloo"),
    ("fsdp-rankwise", "FSDP2, rankwise"),
];

pub fn training(lab: &Lab, rounds: usize) -> Result<Section> {
    let times = medians(rounds, || job(lab, &MODELS, &WAYS, 11))?;
    Ok(times_table(&MODELS, &times).into())
}

/// Each way in a job of its own, where no other has a say in how the heap is kept.
pub fn jobs(lab: &Lab, rounds: usize) -> Result<Section> {
    let times = medians(rounds, || {
        let alone = |way: &Named| job(lab, &MODELS[..1], &[*way], 7);
        Ok(WAYS.iter().map(alone).collect::<Result<Vec<_>>>()?.concat())
    })?;
    Ok(times_table(&MODELS[..1], &times).into())
}

fn times_table(models: &[Named], times: &[f64]) -> Table {
    let table = Table::new("ms a step", models.iter().map(|model| model.1));
    table.with_rows(&WAYS.map(|way| way.1), times)
}

/// The milliseconds of a step, for each way in turn with each model.
fn job(lab: &Lab, models: &[Named], ways: &[Named], steps: usize) -> Result<Vec<f64>> {
    let names = Vec::from_iter(ways.iter().map(|way| way.0)).join(",");
    let mut command = backend::offer(lab.run(RANKS), PROFILE);
    command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    command.arg(TORCH.program("python")).arg(peer_source("train_bench.py"));
    command.args(models.iter().map(|model| model.0));
    let found = reports(command.arg(format!("--ways={names}")).arg(format!("--steps={steps}")))?;
    by_way(&found, models, ways)
}

fn by_way(reports: &[Value], models: &[Named], ways: &[Named]) -> Result<Vec<f64>> {
    let time = |way, model| {
        let report = reports.iter().find(|report| report["model"] == model);
        number(report.with_context(|| format!("no report for {model}"))?, way)
    };
    ways.iter().flat_map(|way| models.iter().map(|model| time(way.0, model.0))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("torch-training", times_table(&MODELS, &[1.0; 12]));
    }

    #[test]
    fn times_come_in_the_order_of_the_tables_cells() {
        let reports = [
            serde_json::json!({"model": "transformer", "alone": 2.0, "gloo": 4.0}),
            serde_json::json!({"model": "mlp", "alone": 1.0, "gloo": 3.0}),
        ];
        assert_eq!(by_way(&reports, &MODELS, &WAYS[..2]).unwrap(), [1.0, 2.0, 3.0, 4.0]);
    }
}
