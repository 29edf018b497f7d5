//! Counts the bytes on each host's interfaces, as its kernel does, around single operations.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::hosts::SHAPES;
use crate::lab::Lab;
use crate::lab::job::{all_reports, number};
use crate::lab::network::{Family, Network, Shape, placement};

const TENSOR_BYTES: usize = 12 << 20;
/// The share of the tensor allowed for headers, acknowledgements and control messages.
const SLACK: f64 = 0.08;

/// What the ranks of one job reported.
struct Counts {
    reports: Vec<Value>,
    shape: Shape,
}

impl Counts {
    fn measure(
        lab: &Lab,
        network: &Network,
        shape: Shape,
        prepare: impl Fn(usize, &mut Command),
    ) -> Result<Self> {
        let args = ["traffic", &TENSOR_BYTES.to_string()];
        let mut ranks = network.ranks(shape, "h0", lab.probe(), &args);
        ranks.iter_mut().enumerate().for_each(|(rank, command)| prepare(rank, command));
        Ok(Self { reports: all_reports(ranks)?, shape })
    }

    /// How many tensors' worth each host's interface `sent` or `received` in an operation.
    fn tensors(&self, operation: &str, interface: &str, direction: &str) -> Result<Vec<f64>> {
        let of_host = |ranks: &Vec<usize>| {
            let is_it = |report: &&Value| report["rank"] == ranks[0] && report["op"] == operation;
            let report = self.reports.iter().find(is_it).context("a report is missing")?;
            Ok(number(&report[interface], direction)? / TENSOR_BYTES as f64)
        };
        placement(self.shape).iter().map(of_host).collect()
    }

    fn expect(
        &self,
        operation: &str,
        (interface, direction): (&str, &str),
        of_host: impl Fn(usize) -> f64,
    ) -> Result<()> {
        let found = self.tensors(operation, interface, direction)?;
        let expected: Vec<f64> = (0..self.shape.len()).map(of_host).collect();
        let account = format!(
            "{operation} on {:?}: {interface} {direction} {found:.3?} tensors, for {expected:.3?}",
            self.shape
        );
        eprintln!("{account}");
        let is_near = |(found, expected): (&f64, &f64)| (found - expected).abs() < SLACK;
        ensure!(found.iter().zip(&expected).all(is_near), account);
        Ok(())
    }

    /// Ranks of one host that used TCP would show on its loopback interface.
    fn expect_shared_memory(&self, operation: &str) -> Result<()> {
        self.expect(operation, ("lo", "sent"), |_| 0.0)
    }
}

const SENT: (&str, &str) = ("eth0", "sent");
const RECEIVED: (&str, &str) = ("eth0", "received");

/// Each link carries the least that the operation allows, however many ranks are behind it.
pub fn once_a_host(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 4, Family::V4)?;
    for shape in SHAPES.into_iter().chain([&[2, 3, 1][..]]) {
        let counts = Counts::measure(lab, &network, shape, |_, _| {})?;
        let hosts = shape.len() as f64;
        let elsewhere = |host: usize| 1.0 - shape[host] as f64 / shape.iter().sum::<usize>() as f64;
        // The root is the last rank.
        let unless_root = |host| if host == shape.len() - 1 { 0.0 } else { 1.0 };
        for operation in ["all_reduce", "all_reduce_shared"] {
            counts.expect(operation, SENT, |_| 2.0 * (hosts - 1.0) / hosts)?;
            counts.expect_shared_memory(operation)?;
        }
        counts.expect("all_reduce_int8", SENT, |_| 2.0 * (hosts - 1.0) / hosts / 3.88)?;
        counts.expect_shared_memory("all_reduce_int8")?;
        // A host with more ranks owns more, so only equal hosts send equally much.
        if shape.iter().all(|&ranks| ranks == shape[0]) {
            counts.expect("all_reduce_update", SENT, |_| 2.0 * (hosts - 1.0) / hosts)?;
        }
        counts.expect_shared_memory("all_reduce_update")?;
        // Half the bytes of f32, except that the sums of a host's ranks travel as f32.
        let of_f32 = if shape.iter().all(|&ranks| ranks == 1) { 0.5 } else { 0.75 };
        counts.expect("all_reduce_bf16", SENT, |_| of_f32 * 2.0 * (hosts - 1.0) / hosts)?;
        for (operation, counter, expected) in [
            ("broadcast", RECEIVED, &unless_root as &dyn Fn(usize) -> f64),
            ("reduce", SENT, &unless_root),
            ("all_gather", RECEIVED, &elsewhere),
            ("reduce_scatter", SENT, &elsewhere),
        ] {
            counts.expect(operation, counter, expected)?;
            counts.expect_shared_memory(operation)?;
        }
    }
    Ok(())
}

/// A host's ranks carry about equal shares of its traffic, and their sums have a single leader's bits.
pub fn leaders(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    for shape in [&[2, 2], &[4, 3]] {
        let args = ["leaders", &TENSOR_BYTES.to_string()];
        let reports = all_reports(network.ranks(shape, "h0", lab.probe(), &args))?;
        let operations = reports.iter().filter(|it| it["rank"] == 0).map(|it| &it["op"]);
        ensure!(operations.clone().count() > 0, "there are no reports");
        for operation in operations {
            for ranks in placement(shape) {
                let of_rank = |&rank: &usize| {
                    let is_it = |it: &&Value| it["rank"] == rank && it["op"] == *operation;
                    number(reports.iter().find(is_it).context("a report is missing")?, "bytes")
                };
                let bytes = ranks.iter().map(of_rank).collect::<Result<Vec<_>>>()?;
                let mean = bytes.iter().sum::<f64>() / bytes.len() as f64;
                let account = format!("{operation} on {shape:?}: {ranks:?} moved {bytes:?} bytes");
                eprintln!("{account}");
                // Segments are led whole, and an all-gather has only 8 for 3 ranks.
                ensure!(bytes.iter().all(|it| (0.7..1.2).contains(&(it / mean))), account);
            }
        }
    }
    Ok(())
}

/// All-reduces in subgroups of two hosts with three ranks each.
pub fn subgroups(lab: &Lab) -> Result<()> {
    let counts = Counts::measure(lab, &Network::new(lab, 2, Family::V4)?, &[3, 3], |_, _| {})?;
    // Ranks 0-2 and 3-5 stay at home. Ranks 0,2,4 and 1,3,5 each cross once.
    for (operation, crossings) in [("halves", 0.0), ("even_and_odd", 2.0)] {
        counts.expect(operation, SENT, |_| crossings)?;
        counts.expect_shared_memory(operation)?;
    }
    Ok(())
}

/// `RANKWISE_ADDRESS` moves the data off the network that leads to the store.
pub fn second_network(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let address = |host: usize| format!("198.51.100.{}", host + 1);
    network.connect("eth1", |host| format!("{}/24", address(host)))?;
    for (is_set, used, idle) in [(false, "eth0", "eth1"), (true, "eth1", "eth0")] {
        let counts = Counts::measure(lab, &network, &[2, 2], |rank, command| {
            command.envs(is_set.then(|| ("RANKWISE_ADDRESS", address(rank / 2))));
        })?;
        counts.expect("all_reduce", (used, "sent"), |_| 1.0)?;
        counts.expect("all_reduce", (idle, "sent"), |_| 0.0)?;
    }
    Ok(())
}
