//! The process that the user started.
//!
//! No process can clean up after its own `kill -9`, so the launcher is two. The guard stays where
//! the shell put it and forwards signals. Its child, the supervisor, has a session of its own and
//! runs the job. Whichever of them outlives the other kills what is left.

use std::io::{self, PipeReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::Signals;

use super::shutdown::{KILL_INTERVAL, KILL_PATIENCE};
use crate::sys::{self, Reaped};
use crate::{exit, text};

/// The signals that end the job.
pub const FATAL: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Catches the fatal signals, the user's own two, and `more`.
pub fn catch_signals(more: &[i32]) -> io::Result<Signals> {
    let wanted = FATAL.iter().chain(&[SIGUSR1, SIGUSR2]).chain(more);
    Signals::new(wanted.filter(|&&signal| signal != SIGHUP || !sys::is_ignored(SIGHUP)))
}

/// Runs `supervise` in a child process and returns its exit status.
///
/// The child's pipe yields a byte for each signal that the guard gets, and ends if the guard dies.
pub fn protect(supervise: impl FnOnce(PipeReader) -> Result<u8>) -> Result<u8> {
    // A shell can leave children of its own to us, as in `rankwise run ... > >(tee log)`.
    let inherited: Vec<Pid> = sys::descendants(&[]).iter().map(|process| process.pid).collect();
    sys::adopt_orphans()?;
    let (from_guard, mut to_supervisor) = io::pipe()?;
    let Some(supervisor) = sys::fork().context("cannot start the supervisor")? else {
        drop(to_supervisor);
        rustix::process::setsid()?;
        sys::adopt_orphans()?;
        return supervise(from_guard);
    };
    drop(from_guard);

    let mut signals = catch_signals(&[SIGCHLD, SIGTSTP, SIGCONT])?;
    let ended = loop {
        match sys::reap() {
            Reaped::Child(pid, ended) if pid == supervisor => break ended,
            Reaped::Child(..) => continue,
            Reaped::NoChildren => bail!("the supervisor (pid {supervisor}) vanished"),
            Reaped::AllRunning => {}
        }
        for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
            // A failure means that the supervisor has ended, which the next turn finds out.
            let _ = to_supervisor.write(&[signal as u8]);
            if signal == SIGTSTP {
                signal_hook::low_level::emulate_default_handler(SIGTSTP)?;
            }
        }
    };
    kill_descendants(&inherited);
    match ended.signal() {
        Some(signal) => {
            bail!("the supervisor (pid {supervisor}) was killed by {}", text::signal(signal))
        }
        None => Ok(ended.code().map_or(exit::FAILURE, |code| code as u8)),
    }
}

fn kill_descendants(spared: &[Pid]) {
    let start = Instant::now();
    loop {
        let left = sys::descendants(spared);
        if left.is_empty() || start.elapsed() > KILL_PATIENCE {
            return;
        }
        for process in left {
            let _ = kill_process(process.pid, Signal::KILL);
        }
        std::thread::sleep(KILL_INTERVAL);
        while let Reaped::Child(..) = sys::reap() {}
    }
}
