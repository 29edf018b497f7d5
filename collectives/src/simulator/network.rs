//! How long messages take, when several want the same link.

use std::time::Duration;

use crate::schedule::Topology;
use crate::schedule::cost::{LinkCost, NETWORK};

/// The speed of one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// From the end of sending a message to its arrival. The link is free meanwhile.
    pub latency: Duration,
    /// For which each message occupies the link, whatever its length.
    pub per_message: Duration,
    /// The rate of payload.
    pub bytes_per_second: f64,
}

impl Link {
    /// A link that carries this many Gbit/s of payload, with the latency of TCP in a data centre.
    pub fn gigabits(rate: f64) -> Self {
        Self { bytes_per_second: rate * 1e9 / 8.0, ..Self::assumed(NETWORK) }
    }

    pub(super) fn assumed(cost: LinkCost) -> Self {
        Self {
            latency: Duration::from_secs_f64(cost.latency),
            per_message: Duration::from_secs_f64(cost.per_message),
            bytes_per_second: 1.0 / cost.per_byte,
        }
    }

    fn occupancy(&self, len: usize) -> Duration {
        self.per_message.saturating_add(time_for(len, self.bytes_per_second))
    }
}

pub(super) fn time_for(len: usize, bytes_per_second: f64) -> Duration {
    Duration::try_from_secs_f64(len as f64 / bytes_per_second).unwrap_or(Duration::MAX)
}

/// One direction of a link. Messages pass whole, in the order in which they ask.
#[derive(Clone, Default)]
struct Port {
    free_at: Duration,
    bytes: u64,
}

impl Port {
    /// When the message's turn starts and ends.
    fn book(&mut self, now: Duration, link: Link, len: usize) -> (Duration, Duration) {
        let start = self.free_at.max(now);
        self.free_at = start.saturating_add(link.occupancy(len));
        self.bytes += len as u64;
        (start, self.free_at)
    }
}

/// A port out and a port in for each host, followed by those of each rank within its host.
pub(super) struct Network<'a> {
    between_hosts: Link,
    within_host: Link,
    topology: &'a Topology,
    outward: Vec<Port>,
    inward: Vec<Port>,
}

impl<'a> Network<'a> {
    pub(super) fn new(between_hosts: Link, within_host: Link, topology: &'a Topology) -> Self {
        let ports = vec![Port::default(); topology.host_count() + topology.size()];
        Self { between_hosts, within_host, topology, outward: ports.clone(), inward: ports }
    }

    /// Books the sender's port, and says when the message starts to leave and when it has left.
    pub(super) fn leave(&mut self, now: Duration, pair: Pair, len: usize) -> (Duration, Duration) {
        let (link, port, _) = self.route(pair);
        self.outward[port].book(now, link, len)
    }

    /// Books the receiver's port for a message that starts to leave `now`, and says when it has
    /// passed and when it arrives.
    pub(super) fn enter(&mut self, now: Duration, pair: Pair, len: usize) -> (Duration, Duration) {
        let (link, _, port) = self.route(pair);
        let (_, passed) = self.inward[port].book(now, link, len);
        (passed, passed.saturating_add(link.latency))
    }

    /// The bytes out of each host, and into it.
    pub(super) fn host_bytes(&self) -> [Vec<u64>; 2] {
        let hosts = self.topology.host_count();
        [&self.outward, &self.inward].map(|ports| ports[..hosts].iter().map(|p| p.bytes).collect())
    }

    fn route(&self, (from, to): Pair) -> (Link, usize, usize) {
        let hosts = self.topology.host_count();
        match (self.topology.host_of(from), self.topology.host_of(to)) {
            (source, target) if source != target => (self.between_hosts, source, target),
            _ => (self.within_host, hosts + from, hosts + to),
        }
    }
}

/// A sending rank and a receiving one.
pub(super) type Pair = (usize, usize);
