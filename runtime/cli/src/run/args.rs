//! The arguments of `rankwise run`.

use std::ffi::OsString;
use std::time::Duration;

use clap::Parser;
use rankwise_transport::net::HostPort;

use super::roster::MAX_COUNT;
use super::{Job, Labels};
use crate::status::Usage;

const LOOPBACK: &str = "127.0.0.1";
/// PyTorch's default.
const SHARED_PORT: u16 = 29500;

#[derive(Debug, Parser)]
pub struct Args {
    /// How many ranks to start on this node.
    #[arg(short = 'n', long, visible_alias = "nproc-per-node", value_name = "N", value_parser = count)]
    ranks: usize,

    /// Leave the other ranks running when one fails.
    #[arg(long)]
    keep_going: bool,

    /// Give the ranks this command's own output streams, with no labels.
    #[arg(long)]
    no_labels: bool,

    /// How long a process that was told to stop may take, before it gets SIGKILL.
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    kill_after: Duration,

    /// How many nodes the job has.
    #[arg(long, value_name = "N", value_parser = count, default_value_t = 1, help_heading = NODES)]
    nnodes: usize,

    /// This node's number, from 0.
    #[arg(long, value_name = "K", help_heading = NODES)]
    node_rank: Option<usize>,

    /// The name or address at which every node reaches node 0.
    #[arg(long, value_name = "HOST", help_heading = NODES)]
    master_addr: Option<String>,

    /// The port of node 0's store [default: a free one, or 29500 with several nodes]
    #[arg(long, value_name = "PORT", help_heading = NODES)]
    master_port: Option<u16>,

    /// How long to wait for the other nodes to start.
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600", help_heading = NODES)]
    timeout: Duration,

    /// The program, then its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

const NODES: &str = "Several nodes";

impl Args {
    /// What `rankwise run -n RANKS -- COMMAND` would be given.
    pub(super) fn local(ranks: usize, command: Vec<OsString>) -> Result<Self, clap::Error> {
        let words = ["run", "-n", &ranks.to_string(), "--"].map(OsString::from);
        Self::try_parse_from(words.into_iter().chain(command))
    }

    pub(super) fn into_job(mut self) -> Result<Job, Usage> {
        let (nodes, node) = (self.nnodes, self.node_rank.unwrap_or(0));
        if node >= nodes {
            return Err(Usage(format!("--node-rank {node} must be less than --nnodes {nodes}")));
        }
        if nodes > 1 {
            for (is_missing, what) in [
                (self.node_rank.is_none(), "--node-rank"),
                (self.master_addr.is_none(), "--master-addr"),
                (self.master_port == Some(0), "a --master-port other than 0"),
                (self.timeout < Duration::from_secs(1), "a --timeout of at least 1"),
            ] {
                if is_missing {
                    return Err(Usage(format!("--nnodes {nodes} needs {what}")));
                }
            }
        }
        let port = self.master_port.unwrap_or(if nodes > 1 { SHARED_PORT } else { 0 });
        let master = HostPort::new(self.master_addr.as_deref().unwrap_or(LOOPBACK), port)
            .map_err(|error| Usage(format!("--master-addr: {error}")))?;
        let program = self.command.remove(0);
        Ok(Job {
            program,
            arguments: self.command,
            ranks: self.ranks,
            node,
            nodes,
            master,
            labels: if self.no_labels { Labels::Neither } else { Labels::Both },
            keep_going: self.keep_going,
            kill_after: self.kill_after,
            timeout: self.timeout,
        })
    }
}

/// Parses a number of ranks or nodes.
pub fn count(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX_COUNT).contains(number));
    number.ok_or_else(|| format!("expected a whole number from 1 to {MAX_COUNT}"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().parse().ok();
    number.and_then(|n| Duration::try_from_secs_f64(n).ok()).ok_or("expected a number of seconds")
}
