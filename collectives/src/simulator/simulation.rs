//! What is to be run, and where.

use std::time::Duration;

use rankwise_devices::DType;

use super::network::Link;
use super::operation::{Operation, Plan};
use super::outcome::{Failure, require};
use crate::collective::Collective;
use crate::schedule::{self, Depth, Elements, Topology, codec, cost, tuning};
use crate::{Algorithm, Compression};

/// An operation, and the cluster that it runs on. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// A label for each rank. Ranks with equal labels share a host, and its link.
    pub hosts: Vec<usize>,
    /// What the ranks do.
    pub operation: Operation,
    /// By default, the family that a process group would choose.
    pub algorithm: Option<Algorithm>,
    /// 1, 2, 4 (the default), 8 or 16 bytes.
    pub element_size: usize,
    /// Whether the elements are narrow floats such as `bf16`, whose partial sums travel as `f32`.
    /// It needs an `element_size` of 1 or 2.
    pub half_precision: bool,
    /// Makes an all-reduce or a reduce-scatter of `f32` or half precision a compressed one, with a
    /// residual. Its results are not checked.
    pub compression: Option<Compression>,
    /// The usual length of a message: a multiple of 8, at most 512 KiB. By default, the library's.
    pub piece_bytes: usize,
    /// Each host's full-duplex link to a switch that is never the bottleneck.
    pub network: Link,
    /// Each rank's way to the others on its host.
    pub shared_memory: Link,
    /// How fast a rank copies and reduces.
    pub memory_bytes_per_second: f64,
    /// How fast a rank writes to and reads from its sockets, during which it does nothing else. By
    /// default that takes no time.
    pub socket_bytes_per_second: f64,
    /// How much one rank can send another before that one asks for it. The default is 0.
    pub buffer_bytes: usize,
    /// Steps and messages are held up at random for at most this long. The default is 0.
    pub max_delay: Duration,
    /// Decides the random delays.
    pub seed: u64,
    /// Whether to carry values and check the results, as by default. That takes 12 bytes of memory
    /// for each element on each rank, so turn it off to time long tensors on many ranks.
    pub check_results: bool,
}

impl Simulation {
    /// A simulation with the links that the library assumes when it chooses an algorithm.
    pub fn new(hosts: Vec<usize>, operation: Operation) -> Self {
        Self {
            hosts,
            operation,
            algorithm: None,
            element_size: 4,
            half_precision: false,
            compression: None,
            piece_bytes: tuning::PIECE_BYTES,
            network: Link::assumed(cost::NETWORK),
            shared_memory: Link::assumed(cost::SHARED_MEMORY),
            memory_bytes_per_second: 1.0 / cost::MEMORY_PER_BYTE,
            socket_bytes_per_second: f64::INFINITY,
            buffer_bytes: 0,
            max_delay: Duration::ZERO,
            seed: 0,
            check_results: true,
        }
    }

    pub(super) fn elements(&self) -> Elements {
        use Operation::{AllReduce, Reduce, ReduceScatter};
        let reduces =
            matches!(self.operation, AllReduce { .. } | Reduce { .. } | ReduceScatter { .. });
        // No real values are carried, so only the codec's lengths matter.
        let dtype = if self.element_size == 1 { DType::F8E4M3 } else { DType::BF16 };
        let codec = (self.half_precision && reduces).then(|| codec::of_float(dtype));
        Elements { size: self.element_size, codec }
    }

    pub(super) fn plan(&self) -> Result<(Plan<'_>, Topology), Failure> {
        let (ranks, size, piece) = (self.hosts.len(), self.element_size, self.piece_bytes);
        let (most_ranks, largest_piece) = (schedule::MAX_RANKS, tuning::MAX_PIECE_BYTES);
        require((1..=most_ranks).contains(&ranks), || {
            format!("{ranks} ranks is not from 1 to {most_ranks}")
        })?;
        require([1, 2, 4, 8, 16].contains(&size), || format!("no element has {size} bytes"))?;
        require(!self.half_precision || size <= 2, || {
            format!("a narrow float has 1 or 2 bytes, not {size}")
        })?;
        require(tuning::is_valid_piece(piece), || {
            format!("a piece of {piece} bytes is not a multiple of 8 from 8 to {largest_piece}")
        })?;
        let links = [self.network, self.shared_memory].map(|link| link.bytes_per_second);
        for rate in
            links.into_iter().chain([self.memory_bytes_per_second, self.socket_bytes_per_second])
        {
            require(rate > 0.0, || format!("{rate} bytes a second is not positive"))?;
        }
        let mut topology = Topology::new(&self.hosts);
        topology.depth = Depth::of_link(self.network.latency.saturating_mul(2));
        let is_sum =
            matches!(self.operation, Operation::AllReduce { .. } | Operation::ReduceScatter { .. });
        let is_float = size == if self.half_precision { 2 } else { 4 };
        let fits = topology.host_count() * topology.widest_host() <= tuning::MAX_COMPRESSED_RANKS;
        require(self.compression.is_none() || is_sum && is_float && fits, || {
            "this operation cannot be compressed".to_owned()
        })?;
        Ok((Plan::new(&self.operation, ranks, size)?, topology))
    }

    pub(super) fn collective<'a>(&self, plan: &'a Plan, rank: usize) -> Collective<'a> {
        let (compression, has_residual) = (self.compression, self.compression.is_some());
        Collective { compression, has_residual, ..plan.collective(rank) }
    }
}
