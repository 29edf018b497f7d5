//! Training with compressed gradients: a step's time over a slow link, and what the model loses.

use anyhow::{Context, Result, ensure};

use super::contender::PROFILE;
use super::page::Section;
use super::table::{Table, medians};
use crate::lab::job::{all_reports, number, reports};
use crate::lab::network::{Family, Network};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, Need, backend, peer_source};

pub const STEP_NEEDS: &[Need] =
    &[Need::Hosts, Need::Tool("tc", "iproute2"), Need::Peer(TORCH), Need::Backend(PROFILE)];

const BITS_PER_SECOND: f64 = 1e9;

/// Its name in `wrappers.py`, and its label.
type Way = (&'static str, &'static str);

const GLOO: Way = ("gloo", "Gloo");
const FP16: Way = ("gloo+fp16", "Gloo, fp16 hook");
/// Of rank 4. All gradients are in one bucket, since its callbacks have no certain order among several.
const POWER_SGD: Way = ("gloo+powersgd", "Gloo, PowerSGD");
const EXACT: Way = ("rankwise", "rankwise");
const BF16: Way = ("rankwise+bf16", "rankwise, bf16");
const INT8: Way = ("rankwise+int8", "rankwise, int8");
const INT4: Way = ("rankwise+int4", "rankwise, int4");

const TIMED: [Way; 11] = [
    ("alone", "No communication"),
    GLOO,
    FP16,
    POWER_SGD,
    EXACT,
    BF16,
    INT8,
    INT4,
    ("rankwise-optim+int8", "`rankwise.optim.AdamW`, int8"),
    ("fsdp-rankwise", "FSDP2, rankwise"),
    ("fsdp-rankwise+int8", "FSDP2, rankwise, int8"),
];
/// The first is what the others are held against.
const TRAINED: [Way; 5] = [EXACT, BF16, INT8, INT4, POWER_SGD];

fn names(ways: &[Way]) -> impl Iterator<Item = &'static str> {
    ways.iter().map(|way| way.0)
}

pub fn step(lab: &Lab, rounds: usize) -> Result<Section> {
    // The link sets the pace, so rounds differ little, and each is long.
    let rounds = rounds.div_ceil(3);
    let network = Network::new(lab, 2, Family::V4)?;
    network.limit_rate(BITS_PER_SECOND)?;
    let script = peer_source("train_bench.py").display().to_string();
    let ways = format!("--ways={}", Vec::from_iter(names(&TIMED)).join(","));
    let times = medians(rounds, || {
        let args = [&script, "mlp", &ways, "--steps=9"];
        let ranks = network.ranks(&[1, 1], "h0", TORCH.program("python"), &args);
        let found = all_reports(ranks.into_iter().map(|mut rank| {
            rank.envs([("GLOO_SOCKET_IFNAME", "eth0"), ("OMP_NUM_THREADS", "1")]);
            backend::offer(rank, PROFILE)
        }))?;
        let report = found.first().context("no report")?;
        names(&TIMED).map(|way| number(report, way)).collect::<Result<Vec<_>>>()
    })?;
    Ok(step_table(&times).into())
}

fn step_table(times: &[f64]) -> Table {
    Table::new("A step", ["ms"]).with_rows(&TIMED.map(|way| way.1), times)
}

/// The seeds fix every bit, so there is nothing to repeat, and the machine need not be quiet.
pub fn loss(lab: &Lab, _rounds: usize) -> Result<Section> {
    let mut command = backend::offer(lab.run(2), PROFILE);
    command.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    command.env("RANKWISE_TRANSPORT", "tcp");
    command.arg(TORCH.program("python")).arg(peer_source("loss_bench.py"));
    let seeds = reports(command.args(names(&TRAINED)))?;
    ensure!(!seeds.is_empty(), "no report");
    let of_way = |way| seeds.iter().map(|seed| number(seed, way)).collect::<Result<Vec<_>>>();
    let losses = names(&TRAINED).map(of_way).collect::<Result<Vec<_>>>()?;
    for (way, ours) in TRAINED.iter().zip(&losses).skip(1) {
        ensure!(*ours != losses[0], "{} has compressed nothing", way.1);
    }
    Ok(loss_table(&losses).into())
}

/// `losses` has those of all seeds, for each of [`TRAINED`].
fn loss_table(losses: &[Vec<f64>]) -> Table {
    let mut table = Table::new("Held-out loss", ["Mean change", "Worst seed"]);
    let (exact, percent) = (&losses[0], |loss: f64, exact: f64| (loss / exact - 1.0) * 100.0);
    for (way, ours) in TRAINED.iter().zip(losses).skip(1) {
        let mean = percent(ours.iter().sum(), exact.iter().sum());
        let worst = ours.iter().zip(exact).map(|it| percent(*it.0, *it.1)).fold(f64::MIN, f64::max);
        table.row(way.1, [mean, worst].map(|it| format!("{it:+.2}%")));
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("torch-compression", step_table(&[1.0; 11]));
        let losses = [[1.0, 3.0], [1.1, 3.1], [1.0, 3.0], [1.0, 3.0], [1.0, 3.0]].map(Vec::from);
        let table = loss_table(&losses).to_string();
        assert!(table.contains("| rankwise, bf16 | +5.00% | +10.00% |"), "{table}");
        assert_published("compression-loss", table);
    }
}
