//! Training with compressed gradients: a step's time over a slow link, and what the model loses.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::contender::PROFILE;
use super::page::{Section, Target};
use super::table::{self, Table, figure, medians};
use crate::lab::job::{all_reports, number, reports};
use crate::lab::network::{Family, Network};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, Need, backend, peer_source};

pub const STEP_NEEDS: &[Need] =
    &[Need::Hosts, Need::Tool("tc", "iproute2"), Need::Peer(TORCH), Need::Backend(PROFILE)];

const BITS_PER_SECOND: f64 = 1e9;

/// Its name in `wrappers.py`, and its label.
type Way = (&'static str, &'static str);

const GLOO: Way = ("gloo", "DDP on Gloo");
const FP16: Way = ("gloo+fp16", "DDP on Gloo, fp16 hook");
const POWER_SGD: Way = ("gloo+powersgd", "DDP on Gloo, PowerSGD of rank 4");
const EXACT: Way = ("rankwise", "DDP on rankwise");
const BF16: Way = ("rankwise+bf16", "DDP on rankwise, bf16");
const INT8: Way = ("rankwise+int8", "DDP on rankwise, int8");
const INT4: Way = ("rankwise+int4", "DDP on rankwise, int4");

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
    ("fsdp-rankwise", "FSDP2 on rankwise"),
    ("fsdp-rankwise+int8", "FSDP2 on rankwise, int8"),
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
    let time = |way| TIMED.iter().zip(&times).find(|it| *it.0 == way).map_or(f64::NAN, |it| *it.1);

    let mut table = Table::new("A step", ["MLP, ms", "Of Gloo's time"]);
    for way in TIMED {
        table.row(way.1, [figure(time(way)), figure(time(way) / time(GLOO))]);
    }
    let mut targets = Vec::new();
    for ours in [INT8, INT4] {
        let goals = [(GLOO, "at most a third", 1.0 / 3.0), (FP16, "less than all", 1.0)];
        targets.extend(goals.map(|(peer, wanted, most)| Target {
            case: format!("a step's time at 1 Gbit/s, MLP, {}, beside {}", ours.1, peer.0),
            peer: peer.1.into(),
            wanted: format!("{wanted} of its time"),
            measured: format!("{:.3}", time(ours) / time(peer)),
            is_met: time(ours) / time(peer) < most,
        }));
    }
    let text = format!("2 hosts of one rank at 1 Gbit/s, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

/// The seeds fix every bit, so there is nothing to repeat.
pub fn loss(lab: &Lab, _rounds: usize) -> Result<Section> {
    let mut command = backend::offer(lab.run(2), PROFILE);
    command.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
    command.env("RANKWISE_TRANSPORT", "tcp");
    command.arg(TORCH.program("python")).arg(peer_source("loss_bench.py"));
    let seeds = reports(command.args(names(&TRAINED)))?;
    let steps = number(seeds.first().context("no report")?, "steps")?;
    let losses = |way: Way| -> Result<Vec<f64>> {
        seeds.iter().map(|seed: &Value| number(seed, way.0)).collect()
    };
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let percent = |loss: f64, exact: f64| (loss / exact - 1.0) * 100.0;

    let headings = seeds.iter().map(|seed| format!("Seed {}", seed["seed"]));
    let summary = ["Mean", "Over the exact run's", "At the worst seed"].map(String::from);
    let mut table = Table::new("Held-out loss", headings.chain(summary));
    let (exact, mut targets) = (losses(EXACT)?, Vec::new());
    for way in TRAINED {
        let ours = losses(way)?;
        ensure!(way == EXACT || ours != exact, "{} has compressed nothing", way.1);
        let excess = percent(mean(&ours), mean(&exact));
        let worst =
            ours.iter().zip(&exact).map(|it| percent(*it.0, *it.1)).fold(f64::MIN, f64::max);
        let cells = ours.iter().copied().chain([mean(&ours)]).map(|loss| format!("{loss:.4}"));
        table.row(way.1, cells.chain([excess, worst].map(|it| format!("{it:+.2}%"))));
        targets.extend([BF16, INT8, INT4].contains(&way).then(|| Target {
            case: format!("a language model's final loss, {}", way.1),
            peer: "no compression".into(),
            wanted: "within 1%".into(),
            measured: format!("{excess:+.2}%"),
            is_met: excess.abs() <= 1.0,
        }));
    }
    let text = format!("2 ranks, {steps} steps, in nats a character.\n\n{table}");
    Ok(Section { text, targets, chart: None })
}
