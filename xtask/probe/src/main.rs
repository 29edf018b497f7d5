//! One rank of the jobs that `cargo xtask interop` and `cargo xtask bench` start.
//!
//! It checks every result that it gets, and reports what it saw in lines of JSON.

mod checked;
mod confide;
mod delay;
mod elastic;
mod exercise;
mod faults;
mod kernel;
mod leaders;
mod lines;
mod measure;
mod native;
mod overlap;
mod store;
mod tap;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;

#[derive(Debug, Parser)]
enum Role {
    /// Run every kind of operation, in the whole job and in subgroups.
    Exercise,
    /// Under torchrun: die during set-up, then after it, and at the third attempt exercise.
    Restarts,
    /// Take one step for each line of input: fail an all-reduce, then shrink the group.
    Partition {
        timeout_seconds: u64,
        /// How long a shrink waits for ranks that may still come.
        #[arg(default_value_t = 2)]
        patience_seconds: u64,
    },
    /// Run a long all-reduce for each line of input.
    Endure,
    /// Train in an elastic job.
    Train(elastic::Train),
    /// Count the bytes on this host's interfaces during each operation.
    Traffic { bytes: usize },
    /// Count this rank's TCP bytes during each long operation, and check the bits of sums.
    Leaders { bytes: usize },
    /// Count sockets before and after the first operations.
    Scale,
    /// Serve a store until there is a line of input.
    StoreServer,
    /// Use the store on a port of this host.
    StoreClient { port: u16 },
    /// Tell the time when the group has formed, and after its first all-reduce.
    Startup,
    /// Find how much memory an all-reduce takes beyond its tensor.
    Memory { bytes: usize },
    /// Find the share of a core used while waiting for rank 0.
    Idle { seconds: u64 },
    /// Time an all-reduce, a computation, and both at once, and the same with a plain socket.
    Overlap { bytes: usize },
    /// Load a kernel that returns `value`, through the cache.
    Load { value: i32 },
    /// Send the frames that arrive at one interface out of another, after a delay.
    Delay { from: String, to: String, microseconds: u64 },
    /// Send them on at once, and count a text in them. Alter one for each line of input.
    Tap { from: String, to: String, text: String, alteration: tap::Alteration },
    /// Have the last rank tell rank 0 a text, before and after a line of input.
    Confide { way: confide::Way, text: String },
    /// Simulate an all-reduce.
    Predict { bytes: usize, gigabits: f64, ranks_on_each_host: Vec<usize> },
}

fn main() -> Result<()> {
    match Role::parse() {
        Role::Exercise => exercise::everything(),
        Role::Restarts => faults::restarts(),
        Role::Partition { timeout_seconds, patience_seconds } => faults::partition(
            Duration::from_secs(timeout_seconds),
            Duration::from_secs(patience_seconds),
        ),
        Role::Endure => faults::endure(),
        Role::Train(train) => train.run(),
        Role::Traffic { bytes } => exercise::traffic(bytes / size_of::<f32>()),
        Role::Leaders { bytes } => leaders::share(bytes / size_of::<f32>()),
        Role::Scale => exercise::scale(),
        Role::StoreServer => store::server(),
        Role::StoreClient { port } => store::client(port),
        Role::Startup => measure::startup(),
        Role::Memory { bytes } => measure::memory(bytes / size_of::<f32>()),
        Role::Idle { seconds } => measure::idle(Duration::from_secs(seconds)),
        Role::Overlap { bytes } => overlap::measure(bytes / size_of::<f32>()),
        Role::Load { value } => native::load(value),
        Role::Delay { from, to, microseconds } => {
            delay::run(&from, &to, Duration::from_micros(microseconds))
        }
        Role::Tap { from, to, text, alteration } => tap::run(&from, &to, text, alteration),
        Role::Confide { way, text } => confide::run(way, &text),
        Role::Predict { bytes, gigabits, ranks_on_each_host } => {
            measure::predict(bytes, gigabits, &ranks_on_each_host)
        }
    }
}
