//! `rankwise run`: starts a node's ranks, and sees them to their end.

mod args;
mod awake;
mod blame;
mod bus;
mod elastic;
mod event;
mod guard;
mod job;
mod lines;
mod outer;
mod ranks;
mod relay;
mod reports;
mod roster;
mod shutdown;
mod supervisor;

use std::io::{self, Write};

use anyhow::Result;
use rankwise_transport::contact::Status;

pub use self::args::Args;
use self::job::{Job, Labels};
pub use self::roster::count;
use self::supervisor::Supervisor;

pub fn main(args: Args) -> Result<u8> {
    launch(args.into_job(false)?)
}

/// Runs this command again as `ranks` local ranks, whose standard output stays unlabelled.
///
/// The subcommand gets the extra flag `--as-rank`.
pub fn relaunch(ranks: usize, pin: bool) -> Result<u8> {
    launch(Job { labels: Labels::Stderr, pin, ..own_job(ranks)? })
}

/// [`relaunch`] with this command's own streams, so that a rank can draw on the terminal.
pub fn relaunch_unlabelled(ranks: usize) -> Result<u8> {
    launch(Job { labels: Labels::Neither, ..own_job(ranks)? })
}

fn own_job(ranks: usize) -> Result<Job> {
    let mut command = vec![std::env::current_exe()?.into_os_string()];
    command.extend(std::env::args_os().skip(1));
    command.insert(2, "--as-rank".into());
    Args::local(ranks, command)?.into_job(true)
}

fn launch(job: Job) -> Result<u8> {
    guard::protect(|from_guard| {
        let welcome = job.join.as_ref().map(|at| elastic::knock(&job, at)).transpose()?;
        if welcome.as_ref().is_some_and(|welcome| welcome.status == Status::Finished) {
            let _ = io::stderr().write_all(b"rankwise: the job has already finished\n");
            return Ok(crate::exit::SUCCESS);
        }
        Ok(Supervisor::start(job, welcome, from_guard)?.run())
    })
}
