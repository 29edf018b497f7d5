//! The bounds on all that the server holds or waits for. [`super`] lists the main ones.

use std::time::Duration;

pub const RANKS: usize = 4096;
/// MindSpore sends its heartbeats on a second connection.
pub const JOB_CONNECTIONS: usize = 2 * RANKS;
pub const PAGE_CONNECTIONS: usize = 128;
/// Graphs and tensors that are received at one time.
pub const UPLOADS: usize = 4;
/// Threads that read graphs and go over tensors.
pub const WORKERS: usize = 2;

/// In bytes. Longer names and messages are cut.
pub const TEXT: usize = 1024;
pub const REQUEST_BYTES: usize = 1 << 20;

/// One graph as it is sent.
pub const GRAPH_BYTES: usize = 64 << 20;
pub const GRAPH_NODES: usize = 200_000;
pub const GRAPHS_A_RANK: usize = 256;
/// All of a job's graphs as they are held. Ranks share those that are equal.
pub const GRAPH_MEMORY: usize = 256 << 20;

pub const WATCHPOINTS: usize = 256;
pub const HITS: usize = 10_000;
/// A hit's inputs, and its condition's parameters.
pub const HIT_DETAILS: usize = 16;
/// The hits of a rank in one step whose tensors are fetched. Origins are counted apart.
pub const CAPTURES_A_STEP: usize = 32;

/// Orders to run to a node that wait for the ranks.
pub const QUEUED_NODES: usize = 64;
pub const REFUSALS: usize = 8;

/// How much of each rank's waiting is remembered.
pub const HEALTH_SECONDS: usize = 120;
/// The ranks that are listed of those that one waits for.
pub const AWAITED_RANKS: usize = 64;
/// A wait for more ranks than this says nothing of who is slow.
pub const FEW_RANKS: usize = 8;

pub const TENSORS: usize = 4096;
pub const AXES: usize = 32;
/// Requests for tensors that wait for one rank.
pub const QUEUED_VIEWS: usize = 1024;

/// How long a page waits for a rank's tensor.
pub const VIEW_WAIT: Duration = Duration::from_secs(60);
/// Between two pieces of a stream, and for a page's request.
pub const STALL: Duration = Duration::from_secs(30);
/// A job's connection that answers nothing for this long is closed.
pub const SILENCE: Duration = Duration::from_secs(600);

/// `text`, cut to [`TEXT`] bytes, in memory of that size.
pub fn clip(text: &str) -> String {
    let end = (0..=TEXT.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    text[..end.unwrap_or(0)].to_owned()
}
