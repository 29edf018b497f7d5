//! The arguments of `rankwise bench` for a collective.

use std::fmt;

use clap::ValueEnum;
use rankwise_collectives::{Compression, DType};

use crate::exit::Usage;
use crate::place::Place;
use crate::run;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The operation to time.
    #[arg(ignore_case = true)]
    pub op: Op,

    /// Start this many local ranks. Without it, be one rank of the launcher's job.
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count)]
    pub ranks: Option<usize>,

    /// Pin those ranks to cores, as `rankwise run --pin` does.
    #[arg(long, requires = "ranks")]
    pub pin: bool,

    /// Bytes in a rank's largest buffer; K, M and G are powers of 1024 [default: 8,1K,64K,1M,25M,128M]
    #[arg(long, value_delimiter = ',', value_parser = rankwise_settings::size)]
    pub sizes: Vec<usize>,

    /// The element type, such as f32, bf16, f8e4m3, complex64, i64 or bool.
    #[arg(long, default_value = "f32")]
    pub dtype: DType,

    /// With tcp, even ranks on one host use TCP, and fabric is libfabric [default: RANKWISE_TRANSPORT, or auto]
    #[arg(long, ignore_case = true)]
    pub transport: Option<TransportArg>,

    /// Where the buffers are: cpu, cuda:N on every rank, or cuda for each host's GPUs in turn.
    #[arg(long, default_value = "cpu")]
    pub device: Place,

    /// Write the input before each call and read the output after it, and count both in the time.
    #[arg(long)]
    pub fresh: bool,

    /// Keep the buffers in memory that a host's ranks share.
    #[arg(long)]
    pub shared_buffers: bool,

    /// For allreduce: start each call asynchronously, then wait for it at once.
    #[arg(long = "async", conflicts_with = "shared_buffers")]
    pub asynchronous: bool,

    /// For allreduce and reduce_scatter: average in bf16, int8 or int4 between hosts, and check the error.
    #[arg(long, value_name = "FORM", conflicts_with_all = ["asynchronous", "device"])]
    pub compress: Option<Compression>,

    /// Print one line of JSON for each size.
    #[arg(long)]
    pub json: bool,

    /// Marks the ranks that -n started.
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum TransportArg {
    Auto,
    Tcp,
    Fabric,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Op {
    /// Sum, in place.
    #[value(name = "allreduce", aliases = ["all_reduce", "all-reduce"])]
    AllReduce,
    /// From each rank in turn.
    Broadcast,
    /// Equal parts.
    #[value(name = "allgather", aliases = ["all_gather", "all-gather"])]
    AllGather,
    /// Sum, of which each rank gets an equal part.
    #[value(name = "reduce_scatter", aliases = ["reducescatter", "reduce-scatter"])]
    ReduceScatter,
    /// Equal parts.
    #[value(name = "alltoall", aliases = ["all_to_all", "all-to-all"])]
    AllToAll,
    /// Ignores the size.
    Barrier,
    /// A round trip between ranks 0 and 1.
    #[value(name = "pingpong")]
    PingPong,
    /// No call. With --fresh, the writing and reading alone.
    #[value(name = "none")]
    Nothing,
}

impl Op {
    pub fn check_ranks(self, ranks: usize) -> Result<(), Usage> {
        if self == Self::PingPong && ranks < 2 {
            return Err(Usage("pingpong needs at least 2 ranks; add -n 2".into()));
        }
        Ok(())
    }

    /// Bus bandwidth over algorithm bandwidth: how often the data must cross a rank's link.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast | Self::Barrier => 1.0,
            Self::PingPong => 2.0,
            Self::Nothing => 0.0,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}
