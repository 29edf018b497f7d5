//! What this launcher has been asked to do.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use rankwise_transport::net::HostPort;

/// Where a launcher answers newcomers if it can, and where `--join` looks for one.
pub const CONTACT_PORT: u16 = 29477;

/// One node's part of a job.
pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// How many ranks this node starts.
    pub ranks: usize,
    /// Whether each gets a share of the CPUs.
    pub pin: bool,
    pub node: usize,
    pub nodes: usize,
    /// Where node 0 serves the store.
    pub master: HostPort,
    /// The secret that launchers and ranks prove to each other.
    pub token: String,
    /// The variables that name the job.
    pub marks: BTreeMap<String, String>,
    pub labels: Labels,
    /// The ranks are this command, which says itself why it fails.
    pub is_relaunch: bool,
    pub keep_going: bool,
    /// How many failed ranks this node replaces. `None` unless the job is elastic.
    pub replacements: Option<usize>,
    /// A launcher of the running job to which this node's ranks are added.
    pub join: Option<HostPort>,
    pub contact_port: Option<u16>,
    pub kill_after: Duration,
    /// How long the ranks of an elastic job may take to leave after SIGTERM.
    pub notice: Duration,
    pub timeout: Duration,
}

impl Job {
    /// Where node 0 listens. A name gets every interface, since a host's own name often resolves to
    /// loopback on that host and to something else on the others.
    pub fn listening_ip(master: &HostPort) -> IpAddr {
        match master.ip() {
            Some(ip) if ip.to_canonical().is_loopback() => ip,
            None if master.host().eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Whether it starts as one node, on loopback.
    pub fn is_local(&self) -> bool {
        self.nodes == 1 && Self::listening_ip(&self.master).to_canonical().is_loopback()
    }
}

/// Which of the ranks' streams are labelled. The others go straight to ours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Labels {
    Both,
    Stderr,
    Neither,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_on_loopback_listens_on_loopback() {
        for (host, ip) in [
            ("127.0.0.1", "127.0.0.1"),
            ("localhost", "127.0.0.1"),
            ("[::1]", "::1"),
            ("node-0", "::"),
            ("192.0.2.1", "::"),
        ] {
            assert_eq!(Job::listening_ip(&HostPort::new(host, 1).unwrap()).to_string(), ip);
        }
    }
}
