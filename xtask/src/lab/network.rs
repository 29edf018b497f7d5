//! Network namespaces as hosts, joined by a switch. For use inside a sandbox only.
//!
//! Host `i` is named `h{i}`, and its `eth0` has an address from the ranges kept for documentation.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::Lab;
use super::job::Job;
use crate::shell::output;

/// Holds a host's namespaces open. Names are looked up in the host's own file alone.
const HOLDER: &str = r#"
    hostname "$1"
    ip link set lo up
    mount --bind "$2/$1.hosts" /etc/hosts
    if [ -e /etc/nsswitch.conf ]; then mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf; fi
    echo {}
    exec cat"#;

/// Stands in for ssh.
const REMOTE_SHELL: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
holder=$(cat "$(dirname "$0")/$1.pid")
shift
exec nsenter --target "$holder" --net --uts --mount sh -c "$*"
"#;

/// What each host's `eth0` has beside loopback.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

/// How many ranks each host has. Ranks are numbered host by host.
pub type Shape = &'static [usize];

/// The ranks of each host.
pub fn placement(shape: Shape) -> Vec<Vec<usize>> {
    let mut ranks = 0..;
    shape.iter().map(|&count| ranks.by_ref().take(count).collect()).collect()
}

#[derive(Debug)]
pub struct Network {
    switch: Job,
    hosts: Vec<Job>,
    delay_lines: Vec<Job>,
    family: Family,
    folder: PathBuf,
}

impl Network {
    pub fn new(lab: &Lab, hosts: usize, family: Family) -> Result<Self> {
        let folder = tempfile::tempdir_in(&lab.scratch)?.keep();
        fs::write(folder.join("nsswitch.conf"), "hosts: files\npasswd: files\ngroup: files\n")?;
        fs::write(folder.join("ssh"), REMOTE_SHELL)?;
        fs::set_permissions(folder.join("ssh"), fs::Permissions::from_mode(0o755))?;
        let hold = |name: &str| {
            fs::write(folder.join(format!("{name}.hosts")), "")?;
            let mut unshare = Command::new("unshare");
            unshare.args(["--net", "--uts", "--mount", "sh", "-ec", HOLDER, "sh", name]);
            let mut holder = Job::start(unshare.arg(&folder))?;
            holder.report()?;
            fs::write(folder.join(format!("{name}.pid")), holder.id().to_string())?;
            Ok(holder)
        };
        let switch = hold("switch")?;
        let hosts = (0..hosts).map(|host| hold(&format!("h{host}"))).collect::<Result<_>>()?;
        let network = Self { switch, hosts, delay_lines: Vec::new(), family, folder };

        network.connect("eth0", |host| match family {
            Family::V4 => format!("{}/24", network.address(host)),
            Family::V6 => format!("{}/64 nodad", network.address(host)),
        })?;
        let names = network.all().map(|host| format!("{} h{host}\n", network.address(host)));
        let names: String = names.collect();
        network.all().try_for_each(|host| network.set_names(host, &names))?;
        Ok(network)
    }

    fn all(&self) -> std::ops::Range<usize> {
        0..self.hosts.len()
    }

    /// The address of a host's `eth0`.
    pub fn address(&self, host: usize) -> String {
        match self.family {
            Family::V4 => format!("192.0.2.{}", host + 1),
            Family::V6 => format!("2001:db8::{}", host + 1),
        }
    }

    /// Gives every host an interface to a new bridge.
    pub fn connect(&self, interface: &str, address: impl Fn(usize) -> String) -> Result<()> {
        shell(&self.switch, &format!("ip link add name {interface} up type bridge"))?;
        for (host, holder) in self.hosts.iter().enumerate() {
            let (port, pid) = (format!("h{host}-{interface}"), holder.id());
            let pair = format!("type veth peer name {interface} netns {pid}");
            shell(&self.switch, &format!("ip link add {port} up master {interface} {pair}"))?;
            let assign = format!("ip address add {} dev {interface}", address(host));
            shell(holder, &format!("{assign}; ip link set {interface} up"))?;
        }
        Ok(())
    }

    /// Replaces a host's `/etc/hosts`, but for `localhost`.
    pub fn set_names(&self, host: usize, lines: &str) -> Result<()> {
        let file = self.folder.join(format!("h{host}.hosts"));
        Ok(fs::write(file, format!("127.0.0.1 localhost\n{lines}"))?)
    }

    /// A program that runs a command on a host that it is given by name, as ssh does.
    pub fn remote_shell(&self) -> PathBuf {
        self.folder.join("ssh")
    }

    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        enter(&self.hosts[host], program)
    }

    /// A command for each rank, with the variables that a script would set.
    pub fn ranks(
        &self,
        shape: Shape,
        master: &str,
        program: impl AsRef<OsStr>,
        args: &[&str],
    ) -> Vec<Command> {
        let size = shape.iter().sum::<usize>().to_string();
        let hosts = shape.iter().enumerate().flat_map(|(host, &count)| vec![host; count]);
        let command = |(rank, host): (usize, usize)| {
            let mut command = self.command(host, &program);
            command.args(args).env("RANK", rank.to_string()).env("WORLD_SIZE", &size);
            command.env("MASTER_ADDR", master).env("MASTER_PORT", "29500");
            command
        };
        hosts.enumerate().map(command).collect()
    }

    /// Makes the switch drop every frame that meets one of these nftables conditions, and no other.
    pub fn drop_frames(&self, conditions: &[String]) -> Result<()> {
        let rules: String = conditions.iter().map(|rule| format!("{rule} drop; ")).collect();
        let chain = format!("chain forward {{ type filter hook forward priority 0; {rules}}}");
        let ruleset = format!("flush ruleset; table bridge faults {{ {chain}; }}");
        output(enter(&self.switch, "nft").arg(ruleset)).map(drop)
    }

    /// Silently parts the hosts from `first` on from those before.
    pub fn split(&self, first: usize) -> Result<()> {
        let ports = |hosts: std::ops::Range<usize>| {
            let names = hosts.map(|host| format!("\"h{host}-eth0\", \"h{host}-late\""));
            names.collect::<Vec<_>>().join(", ")
        };
        let (near, far) = (ports(0..first), ports(first..self.hosts.len()));
        let between = |from, to| format!("iifname {{ {from} }} oifname {{ {to} }}");
        self.drop_frames(&[between(&near, &far), between(&far, &near)])
    }

    /// Has a host's own firewall answer TCP from `sources` as `reject with ANSWER` does.
    pub fn reject(&self, host: usize, sources: &[String], answer: &str) -> Result<()> {
        let sources = sources.join(", ");
        // The other side's resets have to get in.
        let rule = format!("ip saddr {{ {sources} }} tcp flags & rst == 0 reject with {answer}");
        let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
        output(self.command(host, "nft").arg(format!("table ip faults {{ {chain}; }}"))).map(drop)
    }

    /// Pulls out a host's cable, or puts it back.
    pub fn set_plugged(&self, host: usize, is_plugged: bool) -> Result<()> {
        let state = if is_plugged { "up" } else { "down" };
        shell(&self.switch, &format!("ip link set h{host}-eth0 {state}"))
    }

    /// Gives all hosts one name, boot id and namespace inode, as a virtual machine's clones have.
    pub fn make_clones(&self) -> Result<()> {
        let script = "hostname clone
            mount -t tmpfs none /proc
            mkdir -p /proc/sys/kernel/random /proc/thread-self/ns
            echo 0-0-0-0-0 > /proc/sys/kernel/random/boot_id
            ln -s /dev/null /proc/thread-self/ns/net";
        self.hosts.iter().try_for_each(|holder| shell(holder, script))
    }

    /// Limits both directions of each host's link, headers included.
    pub fn limit_rate(&self, bits_per_second: f64) -> Result<()> {
        let bucket = format!("root tbf rate {bits_per_second}bit burst 256k latency 50ms");
        for (host, holder) in self.hosts.iter().enumerate() {
            shell(holder, &format!("tc qdisc add dev eth0 {bucket}"))?;
            shell(&self.switch, &format!("tc qdisc add dev h{host}-eth0 {bucket}"))?;
        }
        Ok(())
    }

    /// Delays every frame between hosts by `one_way`, so that a round trip takes twice that.
    pub fn delay(&mut self, lab: &Lab, one_way: Duration) -> Result<()> {
        for host in self.all() {
            let line = self.interpose(lab, host, "delay", &[&one_way.as_micros().to_string()])?;
            self.delay_lines.push(line);
        }
        Ok(())
    }

    /// Has what a host sends pass through the probe in a `role`. Every host needs one, or none.
    ///
    /// The hosts' ports no longer reach each other. What comes in at one, the process puts into the
    /// bridge again, through a port that gets no frames itself.
    pub fn interpose(&self, lab: &Lab, host: usize, role: &str, args: &[&str]) -> Result<Job> {
        let [port, line, late] = ["eth0", "line", "late"].map(|end| format!("h{host}-{end}"));
        let script = format!(
            "ip link add {late} master eth0 type veth peer name {line}
            ip link set {late} up type bridge_slave learning off flood off mcast_flood off
            ip link set {line} up
            ip link set {port} type bridge_slave isolated on"
        );
        shell(&self.switch, &script)?;
        let mut probe = enter(&self.switch, lab.probe());
        let mut process = Job::start(probe.args([role, &port, &line]).args(args))?;
        process.report()?;
        Ok(process)
    }
}

fn enter(holder: &Job, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--target", &holder.id().to_string(), "--net", "--uts", "--mount"]).arg(program);
    command
}

fn shell(holder: &Job, script: &str) -> Result<()> {
    output(enter(holder, "sh").args(["-ec", script])).map(drop)
}
