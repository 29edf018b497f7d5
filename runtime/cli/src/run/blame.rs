//! Which rank failed first.
//!
//! The order in which the kernel reports deaths doesn't tell: a dying rank's sockets close before
//! its parent is told, and the survivors can notice, exit and be reported in between. So every rank
//! that was dying when the first failure was seen is a suspect, and the way it ended decides.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

use crate::{status, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Killed(u8),
}

impl Ending {
    /// `None` for a success.
    pub fn of(status: ExitStatus) -> Option<Self> {
        let killed = status.signal().map(|signal| Self::Killed(signal as u8));
        killed.or(status.code().filter(|&code| code != 0).map(|code| Self::Exited(code as u8)))
    }

    pub fn status(self) -> u8 {
        match self {
            Self::Exited(code) => code.max(status::FAILURE),
            Self::Killed(signal) => status::of_signal(signal.into()),
        }
    }

    /// Whether a program might end like this because a peer has gone.
    fn may_be_a_reaction(self) -> bool {
        match self {
            Self::Exited(_) => true,
            Self::Killed(signal) => [libc::SIGABRT, libc::SIGPIPE].contains(&signal.into()),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => write!(f, "killed by {}", text::signal(signal.into())),
        }
    }
}

/// A rank that ended badly without being told to stop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub rank: usize,
    pub host: String,
    pub pid: i32,
    pub ending: Ending,
    /// It ended too close to the first failure for the clock to tell them apart.
    pub is_suspect: bool,
}

/// The failure that most likely caused the rest. Among equals it is the earliest in the list.
pub fn first(failures: &[Failure]) -> Option<&Failure> {
    let mut alike: BTreeMap<Ending, usize> = BTreeMap::new();
    failures.iter().for_each(|failure| *alike.entry(failure.ending).or_default() += 1);
    // Survivors all react alike, and usually with status 1.
    failures.iter().min_by_key(|&&Failure { is_suspect, ending, .. }| {
        (!is_suspect, ending.may_be_a_reaction(), alike[&ending], ending == Ending::Exited(1))
    })
}

/// Lines that account for every failure, with `first` last, where the eye falls.
pub fn describe(first: &Failure, failures: &[Failure]) -> Vec<String> {
    let mut others: BTreeMap<(bool, Ending), Vec<usize>> = BTreeMap::new();
    for other in failures.iter().filter(|other| other.rank != first.rank) {
        let is_tied = other.is_suspect && other.ending == first.ending;
        others.entry((is_tied, other.ending)).or_default().push(other.rank);
    }
    let others = others.into_iter().map(|((is_tied, ending), mut ranks)| {
        ranks.sort_unstable();
        let when = if is_tied { "at the same moment" } else { "too" };
        format!("{} failed {when}: {ending}", text::numbered("rank", &ranks))
    });
    let Failure { rank, host, pid, ending, .. } = first;
    others.chain([format!("rank {rank} failed first: {ending} (pid {pid} on {host})")]).collect()
}

#[cfg(test)]
mod tests {
    use super::Ending::{Exited, Killed};
    use super::*;

    fn suspects(endings: &[Ending]) -> Vec<Failure> {
        let failure =
            |(rank, &ending)| Failure { rank, host: "h".into(), pid: 7, ending, is_suspect: true };
        endings.iter().enumerate().map(failure).collect()
    }

    #[test]
    fn the_ending_that_stands_out_is_blamed() {
        for (endings, blamed) in [
            (&[Exited(1), Killed(9)][..], 1),
            (&[Exited(101), Killed(9), Killed(9)], 1),
            (&[Killed(6), Killed(6), Exited(1)], 2),
            (&[Exited(1), Exited(1), Killed(6)], 2),
            (&[Exited(1), Exited(3)], 1),
            (&[Exited(1), Exited(1)], 0),
        ] {
            assert_eq!(first(&suspects(endings)).unwrap().rank, blamed, "{endings:?}");
        }
    }

    #[test]
    fn a_later_failure_is_not_blamed_and_a_tie_is_admitted() {
        let mut failures = suspects(&[Exited(1), Exited(1), Killed(9)]);
        failures[2].is_suspect = false;
        assert_eq!(
            describe(first(&failures).unwrap(), &failures),
            [
                "rank 2 failed too: killed by SIGKILL",
                "rank 1 failed at the same moment: exited with status 1",
                "rank 0 failed first: exited with status 1 (pid 7 on h)",
            ]
        );
    }
}
