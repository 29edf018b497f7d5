//! Jobs that span hosts, however those are addressed.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::expect::expect_exercised;
use crate::lab::Lab;
use crate::lab::job::{Job, all_reports, number, start_all};
use crate::lab::network::{Family, Network, Shape};

pub const SHAPES: [Shape; 3] = [&[2, 2], &[3, 1], &[1, 1, 1, 1]];

/// Starts ranks as a script would, the last one first, with further variables.
fn exercise(
    lab: &Lab,
    network: &Network,
    shape: Shape,
    master: &str,
    variables: &[(&str, &str)],
) -> Result<()> {
    let mut ranks = network.ranks(shape, master, lab.probe(), &["exercise"]);
    ranks.iter_mut().for_each(|rank| _ = rank.envs(variables.iter().copied()));
    expect_exercised(&all_reports(ranks.into_iter().rev())?, shape)
}

/// Runs `rankwise run` on each host.
fn exercise_nodes(lab: &Lab, network: &Network, shape: Shape, master: &str) -> Result<()> {
    let node = |host: usize| -> Command {
        let mut command = network.command(host, lab.rankwise());
        command.args(["run", "--master-addr", master, "-n", &shape[host].to_string()]);
        command.args([format!("--nnodes={}", shape.len()), format!("--node-rank={host}")]);
        command.arg("--").arg(lab.probe()).arg("exercise").env("RANKWISE_TOKEN", "a test's secret");
        command
    };
    expect_exercised(&all_reports((0..shape.len()).rev().map(node))?, shape)
}

pub fn ipv4(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 4, Family::V4)?;
    for shape in SHAPES {
        exercise(lab, &network, shape, &network.address(0), &[])?;
    }
    exercise(lab, &network, &[1, 2, 3], "h0", &[("RANKWISE_REPRODUCIBLE", "1")])
}

/// A round trip of 12 ms is worth three connections for each link, and a deeper pipeline.
pub fn long_link(lab: &Lab) -> Result<()> {
    let mut network = Network::new(lab, 2, Family::V4)?;
    network.delay(lab, Duration::from_millis(6))?;
    for report in all_reports(network.ranks(&[1, 1], "h0", lab.probe(), &["scale"]))? {
        let for_messages = number(&report, "sent")? - number(&report, "reduced")?;
        ensure!(for_messages >= 3.0, "a link has {for_messages} connections");
    }
    exercise(lab, &network, &[2, 1], "h0", &[("RANKWISE_TOKEN", "a test's secret")])
}

pub fn ipv6(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 4, Family::V6)?;
    let masters = [network.address(0), format!("[{}]", network.address(0)), "h0".into()];
    let mut jobs = SHAPES.into_iter().zip(masters);
    jobs.try_for_each(|(shape, master)| exercise(lab, &network, shape, &master, &[]))
}

pub fn nodes(lab: &Lab) -> Result<()> {
    for family in [Family::V4, Family::V6] {
        let network = Network::new(lab, 4, family)?;
        for (shape, master) in SHAPES.into_iter().zip([&network.address(0), "h0", "h0"]) {
            exercise_nodes(lab, &network, shape, master)?;
        }
        outsiders(lab, &network)?;
    }
    Ok(())
}

/// The store of `rankwise run` answers its own user on its own nodes, and nobody else.
fn outsiders(lab: &Lab, network: &Network) -> Result<()> {
    const PING: &str =
        r"exec 3<>/dev/tcp/h0/29500 && printf '\0\316\367\205\74\15ping' >&3 && head -c4 <&3";
    let mut nodes = start_all([0, 1].map(|host| {
        let mut command = network.command(host, lab.rankwise());
        command.args(["run", "-n1", "--nnodes=2", "--master-addr=h0", "--node-rank"]);
        command.args([&host.to_string(), "sh", "-c", "echo {}; read line || true"]);
        command.env("RANKWISE_TOKEN", "a test's secret");
        command
    }))?;
    nodes.iter_mut().try_for_each(|node| node.report().map(drop))?;
    let as_user = |host, options: &[&str]| {
        let mut command = network.command(host, "setpriv");
        command.args(options);
        command
    };
    let nobody = ["--reuid=65534"];
    let mut visitors = vec![(0, &[][..], true), (1, &[], true), (2, &[], false)];
    // A user namespace has only one user.
    if as_user(0, &nobody).arg("true").output()?.status.success() {
        visitors.extend([(0, &nobody[..], false), (1, &nobody[..], false)]);
    }
    for (host, options, is_welcome) in visitors {
        let answer = as_user(host, options).args(["bash", "-c", PING]).output()?;
        ensure!((answer.stdout == b"ping") == is_welcome, "on h{host} {options:?}: {answer:?}");
    }
    nodes[0].proceed()?;
    nodes.into_iter().map(Job::finish).try_for_each(|reports| reports.map(drop))
}

/// With a file, no connection to a store shows a rank its own address.
pub fn file_store(lab: &Lab) -> Result<()> {
    let file = lab.scratch.join("store").display().to_string();
    for family in [Family::V4, Family::V6] {
        let network = Network::new(lab, 2, family)?;
        exercise(lab, &network, &[2, 2], "", &[("RANKWISE_STORE_FILE", &file)])?;
    }
    Ok(())
}

/// Each host's own name means 127.0.1.1, as on Debian, and then means nothing.
pub fn names(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let master = network.address(0);
    network.set_names(0, "127.0.1.1 h0\n")?;
    network.set_names(1, &format!("127.0.1.1 h1\n{master} h0\n"))?;
    for master in ["h0", &master] {
        exercise(lab, &network, &[2, 2], master, &[])?;
        exercise_nodes(lab, &network, &[2, 2], master)?;
    }

    network.set_names(0, "")?;
    network.set_names(1, &format!("{master} h0\n"))?;
    for master in ["h0", &master] {
        exercise(lab, &network, &[2, 2], master, &[])?;
        exercise_nodes(lab, &network, &[2, 2], master)?;
    }
    Ok(())
}

/// A firewall lets connections in only to the store and to one port for each rank of a host.
pub fn ports(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let rule = "tcp flags & (syn | ack) == syn tcp dport != { 29500, 20000-20002 }";
    network.drop_frames(&[rule.into()])?;
    exercise(lab, &network, &[3, 1], "h0", &[("RANKWISE_PORTS", "20000-20002")])
}
