//! All-reduce between network namespaces, over links of a known rate.
//!
//! `tc tbf` limits each link in both directions. The link sets the pace, so rounds differ little, and
//! there are a third as many.

use std::process::Command;

use anyhow::{Context, Result};

use super::contender::times;
use super::page::Section;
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

/// Four hosts on links of [`BITS_PER_SECOND`].
pub(super) fn network(lab: &Lab) -> Result<Network> {
    let network = Network::new(lab, 4, Family::V4)?;
    network.limit_rate(BITS_PER_SECOND)?;
    Ok(network)
}

fn label(shape: Shape) -> String {
    format!("{}x{}", shape.len(), shape[0])
}

/// Our ranks for an all-reduce of `len` bytes, with further arguments of `rankwise bench`.
pub(super) fn ours(
    lab: &Lab,
    network: &Network,
    shape: Shape,
    len: usize,
    options: &[&str],
) -> Vec<Command> {
    let len = len.to_string();
    let args = [&["bench", "allreduce", "--json", "--sizes", &len], options].concat();
    network.ranks(shape, "h0", lab.rankwise(), &args)
}

pub(super) fn gloo(network: &Network, shape: Shape, len: usize) -> Vec<Command> {
    let (len, script) = (len.to_string(), peer_source("torch_bench.py").display().to_string());
    let args = [&script, "gloo", "allreduce", &len];
    let mut ranks = network.ranks(shape, "h0", TORCH.program("python"), &args);
    for rank in &mut ranks {
        rank.envs([("GLOO_SOCKET_IFNAME", "eth0"), ("OMP_NUM_THREADS", "1")]);
    }
    ranks
}

/// Runs the ranks of [`ours`] or [`gloo`], and returns the milliseconds of a call.
pub(super) fn millis(ranks: Vec<Command>, len: usize) -> Result<f64> {
    Ok(times(&all_reports(ranks)?, &[len])?[0] / 1e3)
}

/// The percentage of the link's rate that the least possible payload takes in `millis`. Headers
/// leave at most [`PAYLOAD_SHARE`] of a link for payload.
fn share_of_link(shape: Shape, millis: f64) -> f64 {
    let hosts = shape.len() as f64;
    let bits = 2.0 * (hosts - 1.0) / hosts * BYTES as f64 * 8.0;
    bits / (millis / 1e3) / BITS_PER_SECOND * 100.0
}

/// The simulator's error against real links.
pub fn prediction(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = network(lab)?;
    let headings = ["rankwise, ms", "Of the link's rate", "Predicted, ms", "Its error"];
    let mut table = Table::new("25 MiB, hosts x ranks", headings);
    for shape in [&[1, 1, 1, 1][..], &[2, 2]] {
        let measure = || Ok([millis(ours(lab, &network, shape, BYTES, &[]), BYTES)?]);
        let (time, predicted) = (medians(rounds.div_ceil(3), measure)?[0], predict(lab, shape)?);
        let share = format!("{:.1}%", share_of_link(shape, time));
        let error = table::change((predicted / time - 1.0) * 100.0);
        table.row(&label(shape), [figure(time), share, figure(predicted), error]);
    }
    Ok(table.into())
}

/// Where a host has several ranks, their sums cross the link as f32, which is 1.5 times the payload.
pub fn half_precision(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = network(lab)?;
    let mut table = Table::new("25 MiB, hosts x ranks", ["bf16, ms", "Of the link's rate"]);
    for shape in [&[1, 1, 1, 1][..], &[1, 1], &[2, 2]] {
        let measure = || Ok([millis(ours(lab, &network, shape, BYTES, &["--dtype=bf16"]), BYTES)?]);
        let time = medians(rounds.div_ceil(3), measure)?[0];
        table.row(&label(shape), [figure(time), format!("{:.1}%", share_of_link(shape, time))]);
    }
    Ok(table.into())
}

/// The simulator's milliseconds.
fn predict(lab: &Lab, shape: Shape) -> Result<f64> {
    let mut probe = Command::new(lab.probe());
    let gigabits = BITS_PER_SECOND * PAYLOAD_SHARE / 1e9;
    probe.args(["predict", &BYTES.to_string(), &gigabits.to_string()]);
    let found = reports(probe.args(shape.iter().map(usize::to_string)))?;
    Ok(number(found.first().context("no prediction")?, "seconds")? * 1e3)
}

/// Starts an all-reduce, computes for about as long as it takes alone, and then waits. "Hidden" is the
/// time saved over doing them in turn, as a share of the transfer's. With no core to spare, the kernel's
/// work for the link comes out of the computation. A plain socket with the same bytes shows that cost.
pub fn overlap(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = network(lab)?;
    let millis = medians(rounds.div_ceil(3), || {
        let args = ["overlap", &BYTES.to_string()];
        let found = all_reports(network.ranks(&[1, 1], "h0", lab.probe(), &args))?;
        let report = found.first().context("no report")?;
        let fields = ["compute", "reduce", "both", "plain", "plain_both"];
        fields.iter().map(|field| Ok(number(report, field)? * 1e3)).collect::<Result<Vec<_>>>()
    })?;
    let headings = ["Alone, ms", "Compute, ms", "Both at once, ms", "Hidden"];
    let mut table = Table::new("Transfer, 2x1", headings);
    for (name, first) in [("All-reduce", 1), ("Plain socket", 3)] {
        let (alone, compute, both) = (millis[first], millis[0], millis[first + 1]);
        let hidden = (alone + compute - both) / alone * 100.0;
        table.row(name, [figure(alone), figure(compute), figure(both), format!("{hidden:.0}%")]);
    }
    Ok(table.into())
}

/// Two hosts, between which each connection has the limit, and not the link. A host's ranks share
/// its traffic, each over its own connection.
pub fn leaders(lab: &Lab, rounds: usize) -> Result<Section> {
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

    let time = |shape: &Shape| {
        let mut ranks = ours(lab, &network, shape, BYTES, &[]);
        for (rank, command) in ranks.iter_mut().enumerate() {
            command.env("RANKWISE_PORTS", format!("{0}-{0}", port(rank)));
        }
        millis(ranks, BYTES)
    };
    let times =
        medians(rounds.div_ceil(3), || SHAPES.iter().map(time).collect::<Result<Vec<_>>>())?;
    let mut table = Table::new("Hosts x ranks", ["rankwise, ms", "Of one connection's rate"]);
    for (shape, time) in SHAPES.into_iter().zip(times) {
        let cells = [figure(time), format!("{:.0}%", share_of_link(shape, time))];
        table.row(&label(shape), cells);
    }
    Ok(table.into())
}
