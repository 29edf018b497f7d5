//! Which rank failed first.
//!
//! The order in which the kernel reports deaths doesn't tell: a dying rank's sockets close before
//! its parent is told, and the survivors can notice, exit and be reported in between. So every rank
//! that was dying when the first failure was seen is a suspect, and the way it ended decides.
//! That rank may still only have given up on another, which its group's verdict then says.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

use super::roster::Roster;
use crate::{exit, text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Killed(u8),
    /// With status 0, and this error of a group that it never saw.
    Unaware(String),
}

impl Ending {
    /// `None` for a success.
    pub fn of(status: ExitStatus) -> Option<Self> {
        let killed = status.signal().map(|signal| Self::Killed(signal as u8));
        killed.or(status.code().filter(|&code| code != 0).map(|code| Self::Exited(code as u8)))
    }

    pub fn status(&self) -> u8 {
        match *self {
            Self::Unaware(_) => exit::FAILURE,
            Self::Exited(code) => code.max(exit::FAILURE),
            Self::Killed(signal) => exit::of_signal(signal.into()),
        }
    }

    /// Whether a program might end like this because a peer has gone.
    fn may_be_a_reaction(&self) -> bool {
        match *self {
            Self::Exited(_) | Self::Unaware(_) => true,
            Self::Killed(signal) => [libc::SIGABRT, libc::SIGPIPE].contains(&signal.into()),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Unaware(ref error) => {
                write!(f, "exited with status 0, but never saw this error: {error}")
            }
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

/// What a group concluded when it failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// The ranks at fault, if they are known.
    pub ranks: Vec<usize>,
    pub account: String,
    /// The ranks for which it was the last word.
    pub witnesses: Vec<usize>,
}

/// What is known of the failures on one node, or on several.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    pub failures: Vec<Failure>,
    pub verdicts: Vec<Verdict>,
    /// The ranks that the job went on without.
    pub left_out: BTreeSet<usize>,
}

/// Why the job failed.
#[derive(Debug)]
pub struct Finding<'a> {
    /// The rank that is to blame, if it is one that failed by itself.
    culprit: Option<&'a Failure>,
    verdict: Option<&'a Verdict>,
    pub status: u8,
}

impl Evidence {
    pub fn extend(&mut self, more: Self) {
        self.failures.extend(more.failures);
        self.verdicts.extend(more.verdicts);
        self.left_out.extend(more.left_out);
    }

    /// `None` if no rank failed.
    pub fn finding(&self) -> Option<Finding<'_>> {
        let all = self.failures.iter();
        let unsurvived = all.clone().filter(|failure| !self.left_out.contains(&failure.rank));
        let first = first(unsurvived).or_else(|| first(all))?;
        let witnessed = self.verdicts.iter().find(|it| it.witnesses.contains(&first.rank));
        let against = self.verdicts.iter().find(|it| it.ranks.contains(&first.rank));
        let is_reacting = first.ending.may_be_a_reaction();
        let verdict = if is_reacting { witnessed.or(against) } else { against.or(witnessed) };
        let culprit = match verdict.map(|verdict| &verdict.ranks[..]) {
            None => Some(first),
            Some(ranks) if ranks.contains(&first.rank) && !is_reacting => Some(first),
            Some(&[rank]) => self.failures.iter().find(|failure| failure.rank == rank),
            Some(_) => None,
        };
        Some(Finding { culprit, verdict, status: culprit.unwrap_or(first).ending.status() })
    }

    /// Lines that account for every failure, with the cause last, where the eye falls.
    ///
    /// `has_spoken` says that a rank which exits with an error has told the user why.
    pub fn describe(&self, finding: &Finding, roster: &Roster, has_spoken: bool) -> Vec<String> {
        let Finding { culprit, verdict, .. } = *finding;
        let is_survived = |failure: &Failure| self.left_out.contains(&failure.rank);
        let is_later = !self.left_out.is_empty() && !culprit.is_some_and(is_survived);
        let mut others: BTreeMap<(usize, &Ending), Vec<usize>> = BTreeMap::new();
        for other in self.failures.iter().filter(|it| Some(it.rank) != culprit.map(|it| it.rank)) {
            let is_tied = |it: &Failure| other.is_suspect && other.ending == it.ending;
            let when = match culprit {
                _ if is_later && is_survived(other) => 0,
                None => 1,
                Some(culprit) => 2 + usize::from(verdict.is_none() && is_tied(culprit)),
            };
            others.entry((when, &other.ending)).or_default().push(other.rank);
        }
        let others = others.into_iter().map(|((when, ending), mut ranks)| {
            ranks.sort_unstable();
            let when = [", and the job went on", "", " too", " at the same moment"][when];
            format!("{} failed{when}: {ending}", text::numbered("rank", &ranks))
        });
        let ending = culprit.map(|Failure { rank, host, pid, ending, .. }| {
            let when = if is_later { "next" } else { "first" };
            format!("rank {rank} failed {when}: {ending} (pid {pid} on {host})")
        });
        let is_said = |verdict: &&Verdict| match culprit.map(|culprit| &culprit.ending) {
            Some(Ending::Unaware(error)) => *error == verdict.account,
            Some(Ending::Exited(_)) => has_spoken,
            _ => false,
        };
        let verdict =
            verdict.filter(|it| !is_said(it)).map(|Verdict { ranks, account, .. }| {
                let rank = ranks.first().filter(|_| culprit.is_none());
                let place = rank
                    .and_then(|&it| Some(format!(" (rank {it} is on {})", roster.host_of(it)?)));
                format!("the group's verdict: {account}{}", place.unwrap_or_default())
            });
        others.chain([Vec::from_iter(ending.into_iter().chain(verdict)).join("; ")]).collect()
    }
}

/// The failure that most likely caused the rest. Among equals it is the earliest in the list.
fn first<'a>(failures: impl Iterator<Item = &'a Failure> + Clone) -> Option<&'a Failure> {
    let mut alike: BTreeMap<&Ending, usize> = BTreeMap::new();
    failures.clone().for_each(|failure| *alike.entry(&failure.ending).or_default() += 1);
    // Survivors all react alike, and usually with status 1.
    failures.min_by_key(|Failure { is_suspect, ending, .. }| {
        let is_unaware = matches!(ending, Ending::Unaware(_));
        let stands_out = (ending.may_be_a_reaction(), alike[ending], *ending == Ending::Exited(1));
        (!is_suspect, is_unaware, stands_out)
    })
}

#[cfg(test)]
mod tests {
    use super::Ending::{Exited, Killed};
    use super::*;

    fn suspects(endings: &[Ending]) -> Vec<Failure> {
        let failure =
            |(rank, ending)| Failure { rank, host: "h".into(), pid: 7, ending, is_suspect: true };
        endings.iter().cloned().enumerate().map(failure).collect()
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
            assert_eq!(first(suspects(endings).iter()).unwrap().rank, blamed, "{endings:?}");
        }
    }

    #[test]
    fn a_later_failure_is_not_blamed_and_a_tie_is_admitted() {
        let mut failures = suspects(&[Exited(1), Exited(1), Killed(9)]);
        failures[2].is_suspect = false;
        let evidence = Evidence { failures, ..Evidence::default() };
        assert_eq!(
            evidence.describe(&evidence.finding().unwrap(), &Roster::default(), false),
            [
                "rank 2 failed too: killed by SIGKILL",
                "rank 1 failed at the same moment: exited with status 1",
                "rank 0 failed first: exited with status 1 (pid 7 on h)",
            ]
        );
    }
}
