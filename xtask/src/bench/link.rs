//! All-reduce between network namespaces, over links of a known rate.

use std::process::Command;

use anyhow::{Context, Result};

use super::contender::times;
use super::page::{Section, Target};
use super::table::{self, MIB, Table, figure, medians};
use crate::lab::job::{all_reports, number, reports};
use crate::lab::network::{Family, Network, Shape};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, peer_source};
use crate::shell::output;

pub(super) const BYTES: usize = 25 * MIB;
pub(super) const BITS_PER_SECOND: f64 = 1e9;
/// Of a full Ethernet frame, with IPv4 and TCP's timestamps.
const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;

pub fn shaped(lab: &Lab, rounds: usize) -> Result<Section> {
    // The link sets the pace, so rounds differ little, and each is long.
    let rounds = rounds.div_ceil(3);
    let network = Network::new(lab, 4, Family::V4)?;
    network.limit_rate(BITS_PER_SECOND)?;

    let headings = ["rankwise, ms", "Of the link's rate", "Gloo, ms", "Predicted, ms", "Its error"];
    let mut table = Table::new("Hosts x ranks", headings);
    let mut measure = |shape: Shape| {
        let hosts = shape.len() as f64;
        let [ours, gloo] = race(lab, &network, shape, BYTES, rounds)?;
        let predicted = predict(lab, shape)?;
        let share = share_of_link(shape, ours);
        let error = format!("{:+.1}%", (predicted / ours - 1.0) * 100.0);
        let cells = [figure(ours), format!("{share:.1}%"), figure(gloo), figure(predicted), error];
        table.row(&format!("{hosts}x{}", shape[0]), cells);
        anyhow::Ok((share, ours / gloo))
    };
    let (share, _) = measure(&[1, 1, 1, 1])?;
    let (_, of_gloo) = measure(&[2, 2])?;
    let (halves, half_share) = half_precision(lab, &network, rounds)?;
    let (overlap, [hidden, plainly_hidden]) = overlap(lab, &network, rounds)?;
    let targets = vec![
        Target {
            case: "25 MiB bf16 all-reduce, 4 hosts, 1 Gbit/s".into(),
            peer: "the link's rate".into(),
            wanted: "at least 90%".into(),
            measured: format!("{half_share:.1}%"),
            is_met: half_share >= 90.0,
        },
        Target {
            case: "25 MiB all-reduce, 4 hosts, 1 Gbit/s".into(),
            peer: "the link's rate".into(),
            wanted: "at least 90%".into(),
            measured: format!("{share:.1}%"),
            is_met: share >= 90.0,
        },
        Target {
            case: "25 MiB all-reduce, 2 hosts of 2 ranks, 1 Gbit/s".into(),
            peer: "Gloo".into(),
            wanted: "at most 0.75 of its time".into(),
            measured: format!("{of_gloo:.2}"),
            is_met: of_gloo <= 0.75,
        },
        Target {
            case: "25 MiB all-reduce hidden behind computation, 1 Gbit/s".into(),
            peer: "its time alone".into(),
            wanted: "at least 90%".into(),
            measured: format!("{hidden:.0}% (a plain socket: {plainly_hidden:.0}%)"),
            is_met: hidden >= 90.0,
        },
    ];
    let (leaders, rounds) = (leaders(lab, rounds)?, table::rounds(rounds));
    let text = format!(
        "A 25 MiB all-reduce at 1 Gbit/s, {rounds}.\n\n{table}\n{halves}\n{overlap}\n{leaders}"
    );
    Ok(Section { text, targets, chart: None })
}

/// The percentage of the link's rate that the least possible payload takes in `millis`.
pub(super) fn share_of_link(shape: Shape, millis: f64) -> f64 {
    let hosts = shape.len() as f64;
    let bits = 2.0 * (hosts - 1.0) / hosts * BYTES as f64 * 8.0;
    bits / (millis / 1e3) / BITS_PER_SECOND * 100.0
}

pub(super) fn millis(ranks: Vec<Command>) -> Result<f64> {
    Ok(times(&all_reports(ranks)?, &[BYTES])?[0] / 1e3)
}

/// A table of bf16, and its share of the link on four hosts.
fn half_precision(lab: &Lab, network: &Network, rounds: usize) -> Result<(Table, f64)> {
    let shapes: [Shape; 3] = [&[1, 1, 1, 1], &[1, 1], &[2, 2]];
    let args = ["bench", "allreduce", "--json", "--dtype", "bf16", "--sizes", &BYTES.to_string()];
    let times = medians(rounds, || {
        let time = |shape: &Shape| millis(network.ranks(shape, "h0", lab.rankwise(), &args));
        shapes.iter().map(time).collect::<Result<Vec<_>>>()
    })?;
    let mut table = Table::new("Hosts x ranks", ["bf16, ms", "Of the link's rate"]);
    for (shape, &time) in shapes.into_iter().zip(&times) {
        let cells = [figure(time), format!("{:.1}%", share_of_link(shape, time))];
        table.row(&format!("{}x{}", shape.len(), shape[0]), cells);
    }
    Ok((table, share_of_link(shapes[0], times[0])))
}

/// Our milliseconds a call, and Gloo's.
pub(super) fn race(
    lab: &Lab,
    network: &Network,
    shape: Shape,
    len: usize,
    rounds: usize,
) -> Result<[f64; 2]> {
    let (bytes, script) = (len.to_string(), peer_source("torch_bench.py").display().to_string());
    let medians = medians(rounds, || {
        let ours = ["bench", "allreduce", "--json", "--sizes", &bytes];
        let theirs = [&script, "gloo", "allreduce", &bytes];
        let mut gloo = network.ranks(shape, "h0", TORCH.program("python"), &theirs);
        for rank in &mut gloo {
            rank.envs([("GLOO_SOCKET_IFNAME", "eth0"), ("OMP_NUM_THREADS", "1")]);
        }
        let millis = |ranks| anyhow::Ok(times(&all_reports(ranks)?, &[len])?[0] / 1e3);
        Ok([millis(network.ranks(shape, "h0", lab.rankwise(), &ours))?, millis(gloo)?])
    })?;
    Ok([medians[0], medians[1]])
}

/// The simulator's milliseconds.
fn predict(lab: &Lab, shape: Shape) -> Result<f64> {
    let mut probe = Command::new(lab.probe());
    let gigabits = BITS_PER_SECOND * PAYLOAD_SHARE / 1e9;
    probe.args(["predict", &BYTES.to_string(), &gigabits.to_string()]);
    let found = reports(probe.args(shape.iter().map(usize::to_string)))?;
    Ok(number(found.first().context("no prediction")?, "seconds")? * 1e3)
}

/// A table, and the percentages hidden of our all-reduce and of a plain socket's transfer.
fn overlap(lab: &Lab, network: &Network, rounds: usize) -> Result<(Table, [f64; 2])> {
    let millis = medians(rounds, || {
        let args = ["overlap", &BYTES.to_string()];
        let found = all_reports(network.ranks(&[1, 1], "h0", lab.probe(), &args))?;
        let report = found.first().context("no report")?;
        let fields = ["compute", "reduce", "both", "plain", "plain_both"];
        fields.iter().map(|field| Ok(number(report, field)? * 1e3)).collect::<Result<Vec<_>>>()
    })?;
    let headings = ["Alone, ms", "Compute, ms", "Both at once, ms", "Hidden"];
    let mut table = Table::new("Transfer, 2x1", headings);
    let hidden = [("All-reduce", 1), ("Plain socket", 3)].map(|(name, first)| {
        let (alone, compute, both) = (millis[first], millis[0], millis[first + 1]);
        let hidden = (alone + compute - both) / alone * 100.0;
        table.row(name, [figure(alone), figure(compute), figure(both), format!("{hidden:.0}%")]);
        hidden
    });
    Ok((table, hidden))
}

/// Two hosts, between which each connection has the limit, and not the link.
fn leaders(lab: &Lab, rounds: usize) -> Result<Table> {
    const SHAPES: [Shape; 3] = [&[1, 1], &[2, 2], &[4, 4]];
    // A connection is known by the port of the rank that accepted it.
    let port = |rank: usize| 20_000 + rank;
    let network = Network::new(lab, 2, Family::V4)?;
    let mut script = "tc qdisc add dev eth0 root handle 1: htb\n".to_owned();
    for (class, port) in (1..).zip((0..8).map(port)) {
        let limit = format!("rate {BITS_PER_SECOND}bit burst 256k cburst 256k quantum 64000");
        script += &format!("tc class add dev eth0 parent 1: classid 1:{class} htb {limit}\n");
        for end in ["sport", "dport"] {
            let filter = format!("u32 match ip {end} {port} 0xffff flowid 1:{class}");
            script += &format!("tc filter add dev eth0 parent 1: protocol ip prio 1 {filter}\n");
        }
    }
    for host in 0..2 {
        output(network.command(host, "sh").args(["-ec", &script]))?;
    }

    let args = ["bench", "allreduce", "--json", "--sizes", &BYTES.to_string()];
    let time = |shape: &Shape| {
        let mut ranks = network.ranks(shape, "h0", lab.rankwise(), &args);
        for (rank, command) in ranks.iter_mut().enumerate() {
            command.env("RANKWISE_PORTS", format!("{0}-{0}", port(rank)));
        }
        millis(ranks)
    };
    let times = medians(rounds, || SHAPES.iter().map(time).collect::<Result<Vec<_>>>())?;
    let mut table = Table::new("Hosts x ranks", ["rankwise, ms", "Of one connection's rate"]);
    for (shape, time) in SHAPES.into_iter().zip(times) {
        let cells = [figure(time), format!("{:.0}%", share_of_link(shape, time))];
        table.row(&format!("2x{}", shape[0]), cells);
    }
    Ok(table)
}
