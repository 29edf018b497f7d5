//! The arguments of `rankwise run`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Parser;
use rankwise_settings::{duration, group::TOKEN, time_limit};
use rankwise_transport::net::{HostPort, NetError};

use super::job::CONTACT_PORT;
use super::outer::{self, Outer, SHARED_PORT};
use super::roster::count;
use super::{Job, Labels};
use crate::exit::Usage;
use crate::sys;

const LOOPBACK: &str = "127.0.0.1";
const KILL_AFTER: Duration = Duration::from_secs(10);
/// Enough for a long step and a checkpoint.
const NOTICE: Duration = Duration::from_secs(5 * 60);
const A_TOKEN: &str = "RANKWISE_TOKEN, a secret that is the same on every node and new for each \
                       job, as from `openssl rand -hex 32`";

#[derive(Debug, Parser)]
#[command(after_long_help = include_str!("help.txt"))]
pub struct Args {
    /// How many ranks to start on this node.
    #[arg(short = 'n', long, visible_alias = "nproc-per-node", value_name = "N", value_parser = count)]
    ranks: usize,

    /// Pin each rank to an equal share of the CPUs, and set OMP_NUM_THREADS to match.
    #[arg(long)]
    pin: bool,

    /// Leave the other ranks running when a rank or a node fails. The exit status still reports it.
    #[arg(long)]
    keep_going: bool,

    /// Give the ranks this command's own output streams, with no labels.
    #[arg(long)]
    no_labels: bool,

    /// How long a process that was told to stop may take, before it gets SIGKILL [default: 10s,
    /// and 5m for an elastic job's ranks after SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    kill_after: Option<Duration>,

    /// Start a new process for a failed rank, up to N times on this node, while the others go on.
    #[arg(long, value_name = "N", value_parser = replacements, help_heading = ELASTIC)]
    replace: Option<usize>,

    /// Add this node's ranks to the running job that has a launcher there.
    #[arg(long, value_name = "HOST[:PORT]", value_parser = launcher, help_heading = ELASTIC)]
    #[arg(conflicts_with_all = ["nnodes", "node_rank", "master_addr", "master_port"])]
    join: Option<HostPort>,

    /// The port at which --join finds this launcher [default: 29477, or else a free one]
    #[arg(long, value_name = "PORT", help_heading = ELASTIC)]
    contact_port: Option<u16>,

    /// How many nodes the job has [default: what Slurm, Kubeflow or mpirun says, or else 1]
    #[arg(long, value_name = "N", value_parser = count, help_heading = NODES)]
    nnodes: Option<usize>,

    /// This node's number, from 0.
    #[arg(long, value_name = "K", help_heading = NODES)]
    node_rank: Option<usize>,

    /// The name or address at which every node reaches node 0.
    #[arg(long, value_name = "HOST", help_heading = NODES)]
    master_addr: Option<String>,

    /// The port of node 0's store [default: a free one, or 29500 with several nodes]
    #[arg(long, value_name = "PORT", help_heading = NODES)]
    master_port: Option<u16>,

    /// How long to wait for the other nodes to start, or for a sign of life from an elastic job.
    #[arg(long, value_name = "TIME", value_parser = time_limit, default_value = "10m", help_heading = NODES)]
    timeout: Duration,

    /// The program, then its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

const NODES: &str = "Several nodes";
const ELASTIC: &str = "Elastic jobs";

fn replacements(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number, from 0")
}

fn launcher(text: &str) -> Result<HostPort, NetError> {
    HostPort::new(text, CONTACT_PORT).or_else(|_| text.parse())
}

impl Args {
    /// What `rankwise run -n RANKS -- COMMAND` would be given.
    pub(super) fn local(ranks: usize, command: Vec<OsString>) -> Result<Self, clap::Error> {
        let words = ["run", "-n", &ranks.to_string(), "--"].map(OsString::from);
        Self::try_parse_from(words.into_iter().chain(command))
    }

    pub(super) fn into_job(mut self, is_relaunch: bool) -> Result<Job> {
        let way_out = match is_relaunch {
            true => {
                "Leave out -n to make each of them one rank. For a separate job, also put \
                 `rankwise run --nnodes 1 -n N --` in front"
            }
            false => "To run a separate job on each, pass --nnodes 1",
        };
        let outer = match self.nnodes {
            _ if self.join.is_some() => None,
            Some(nodes) => outer::find().ok().flatten().filter(|outer| outer.nodes == nodes),
            None => outer::find().map_err(|cause| {
                Usage(format!(
                    "cannot tell if other launchers belong to this job: {cause}. {way_out}"
                ))
            })?,
        };
        let is_placed = outer.is_some() && self.node_rank.is_none();
        let unasked = outer.as_ref().filter(|_| self.nnodes.is_none());
        if let Some(Outer { account, are_nodes: false, .. }) = unasked {
            bail!(Usage(format!("{account}, and they are not one to a node. {way_out}")));
        }
        let (subject, advice) = match (unasked, self.nnodes) {
            (Some(outer), _) => {
                (format!("{}; joining them", outer.account), format!(". {way_out}"))
            }
            (None, nodes) => (format!("--nnodes {}", nodes.unwrap_or(1)), String::new()),
        };
        outer.into_iter().for_each(|outer| self.default_to(outer));

        let (nodes, node) = (self.nnodes.unwrap_or(1), self.node_rank.unwrap_or(0));
        if node >= nodes {
            bail!(Usage(format!("--node-rank {node} must be less than --nnodes {nodes}")));
        }
        let token = TOKEN.read().text();
        let replacements = self.replace.or(self.join.as_ref().map(|_| 0));
        if self.join.is_some() && token.is_none() {
            bail!(Usage("--join needs the running job's RANKWISE_TOKEN".into()));
        }
        if self.contact_port.is_some() && replacements.is_none() {
            bail!(Usage("--contact-port needs --replace or --join".into()));
        }
        if nodes > 1 {
            for (is_missing, what) in [
                (self.node_rank.is_none(), "--node-rank"),
                (self.master_addr.is_none(), "--master-addr"),
                (self.master_port == Some(0), "a --master-port other than 0"),
                (self.timeout < Duration::from_secs(1), "a --timeout of at least 1s"),
                (token.is_none(), A_TOKEN),
            ] {
                if is_missing {
                    bail!(Usage(format!("{subject} needs {what}{advice}")));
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
            pin: self.pin,
            node,
            nodes,
            master,
            token: token.map_or_else(sys::random_id, Ok)?,
            marks: outer::marks(is_placed),
            is_relaunch,
            labels: if self.no_labels { Labels::Neither } else { Labels::Both },
            keep_going: self.keep_going,
            replacements,
            join: self.join,
            contact_port: self.contact_port,
            kill_after: self.kill_after.unwrap_or(KILL_AFTER),
            notice: self.kill_after.unwrap_or(NOTICE),
            timeout: self.timeout,
        })
    }

    fn default_to(&mut self, outer: Outer) {
        self.nnodes = Some(outer.nodes);
        self.node_rank = self.node_rank.or(outer.node);
        if let (None, Some(master)) = (&self.master_addr, outer.master) {
            self.master_addr = Some(master.host().to_owned());
            self.master_port.get_or_insert(master.port());
        }
    }
}
