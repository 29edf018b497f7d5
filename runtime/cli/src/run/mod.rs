//! `rankwise run`: starts a node's ranks, and sees them to their end.

mod args;
mod awake;
mod blame;
mod bus;
mod guard;
mod lines;
mod outer;
mod ranks;
mod relay;
mod reports;
mod roster;
mod shutdown;
mod supervisor;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use rankwise_transport::net::HostPort;

pub use self::args::{Args, count};
use self::supervisor::Supervisor;

/// One node's part of a job.
pub struct Job {
    program: OsString,
    arguments: Vec<OsString>,
    /// How many ranks this node starts.
    ranks: usize,
    node: usize,
    nodes: usize,
    /// Where node 0 serves the store.
    master: HostPort,
    /// The secret that launchers and ranks prove to each other.
    token: String,
    /// The variables that name the job.
    marks: BTreeMap<String, String>,
    labels: Labels,
    /// The ranks are this command, which says itself why it fails.
    is_relaunch: bool,
    keep_going: bool,
    kill_after: Duration,
    timeout: Duration,
}

/// Which of the ranks' streams are labelled. The others go straight to ours.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Labels {
    Both,
    Stderr,
    Neither,
}

/// What wakes the supervisor.
#[derive(Debug)]
enum Event {
    ChildChanged,
    Signal {
        number: i32,
        from_guard: bool,
    },
    GuardDied,
    Heard(roster::Message),
    /// A rank has sent a report.
    Reported,
    /// Something for the user to know.
    Note(String),
    /// Why node 0 has not been reached so far.
    Obstacle(String),
    BusFailed(String),
    BusClosed,
    OutputLost,
    OutputEnded {
        complete: bool,
    },
}

pub fn main(args: Args) -> Result<u8> {
    launch(args.into_job(false)?)
}

/// Runs this command again as `ranks` local ranks, whose standard output stays unlabelled.
///
/// The subcommand gets the extra flag `--as-rank`.
pub fn relaunch(ranks: usize) -> Result<u8> {
    relaunch_with(ranks, Labels::Stderr)
}

/// [`relaunch`] with this command's own streams, so that a rank can draw on the terminal.
pub fn relaunch_unlabelled(ranks: usize) -> Result<u8> {
    relaunch_with(ranks, Labels::Neither)
}

fn relaunch_with(ranks: usize, labels: Labels) -> Result<u8> {
    let mut command = vec![std::env::current_exe()?.into_os_string()];
    command.extend(std::env::args_os().skip(1));
    command.insert(2, "--as-rank".into());
    let job = Args::local(ranks, command)?.into_job(true)?;
    launch(Job { labels, ..job })
}

fn launch(job: Job) -> Result<u8> {
    guard::protect(|from_guard| Ok(Supervisor::start(job, from_guard)?.run()))
}
