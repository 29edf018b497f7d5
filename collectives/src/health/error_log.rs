//! The errors that a rank's program has not been shown, and what its launcher is told.
//!
//! The launcher hears of an error when it happens, and again when it has been seen. So it knows
//! also if the process ends with its group open. Nothing here runs until something has gone wrong.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use rankwise_transport::rendezvous::RendezvousError;
use rankwise_transport::report::{Report, Reporter};

use crate::membership::Fault;
use crate::{Error, lock};

/// Beyond this many entries, a group's errors are counted with its latest.
const MAX_ENTRIES: usize = 1024;

#[derive(Debug)]
enum Subject {
    /// The failure of the group, which all of its later operations repeat.
    Failure(Fault),
    /// So many operations that failed by themselves, and the error of the first.
    Refusals(usize, Error),
}

#[derive(Debug)]
struct Entry {
    number: u64,
    group: u64,
    subject: Subject,
}

#[derive(Debug, Default)]
struct Contents {
    /// Oldest first.
    unseen: Vec<Entry>,
    next_number: u64,
    /// The entry that the launcher knows of.
    reported: Option<u64>,
    /// The ranks at fault in the verdict that the launcher has, and whether the program has seen it.
    verdict: Option<(Vec<usize>, bool)>,
    /// The ranks that this one has gone on without.
    left_out: Vec<usize>,
}

/// One for all groups of a job.
#[derive(Debug)]
pub(crate) struct ErrorLog {
    contents: Mutex<Contents>,
    failures_seen: AtomicU64,
    launcher: Option<Reporter>,
    /// Whether the launcher numbers the ranks as this job does.
    is_launchers_job: bool,
    source: u64,
}

/// Stands for an operation's error, until the program has been shown it.
#[derive(Debug)]
pub(crate) enum UnseenError {
    Failure { errors: Arc<ErrorLog>, group: u64 },
    Refusal { errors: Arc<ErrorLog>, number: u64 },
}

impl UnseenError {
    #[cold]
    pub(crate) fn mark_seen(self) {
        match self {
            Self::Failure { errors, group } => errors.see_failure(group),
            Self::Refusal { errors, number } => errors.edit(|contents| {
                contents.unseen.retain_mut(|entry| match &mut entry.subject {
                    Subject::Refusals(count, _) if entry.number == number => {
                        *count -= 1;
                        *count > 0
                    }
                    _ => true,
                });
            }),
        }
    }
}

fn launcher() -> Option<Reporter> {
    let variable = rankwise_settings::launcher::CHANNEL;
    let reporter = Reporter::new(&variable.read().text()?);
    reporter.inspect_err(|error| log::warn!("cannot use {variable}: {error}")).ok()
}

fn tell(launcher: Option<&Reporter>, report: &Report) {
    if let Some(Err(error)) = launcher.map(|launcher| launcher.send(report)) {
        log::debug!("cannot report to the launcher: {error}");
    }
}

/// Tells the launcher who kept the job from forming, as it sees only the ranks that gave up.
pub(crate) fn report_missing(error: &RendezvousError) {
    if let RendezvousError::Missing { ranks, size, .. } = error {
        let launcher = launcher().filter(|launcher| launcher.place().1 == *size);
        let (ranks, account) = (ranks.clone(), error.to_string());
        tell(launcher.as_ref(), &Report::Verdict { ranks, account });
    }
}

impl ErrorLog {
    pub(crate) fn new(rank: usize, size: usize) -> Arc<Self> {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let launcher = launcher();
        let is_launchers_job = launcher.as_ref().is_some_and(|it| it.place() == (rank, size));
        if is_launchers_job {
            // Whatever befell this rank's earlier jobs is over.
            tell(launcher.as_ref(), &Report::Recovered { left_out: Vec::new() });
        }
        // The time tells apart processes that have one id, each in its own container.
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let source = u64::from(std::process::id()) << 40
            ^ time << 16
            ^ u64::from(JOBS.fetch_add(1, Ordering::Relaxed));
        let (contents, failures_seen) = Default::default();
        Arc::new(Self { contents, failures_seen, launcher, is_launchers_job, source })
    }

    /// Changes the log, and keeps the launcher's knowledge of it current.
    fn edit<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let mut contents = lock(&self.contents);
        let result = change(&mut contents);
        let oldest = contents.unseen.first().map(|entry| entry.number);
        if std::mem::replace(&mut contents.reported, oldest) != oldest && self.launcher.is_some() {
            let error = contents.unseen.first().map(|entry| match &entry.subject {
                Subject::Failure(fault) => fault.account.clone(),
                Subject::Refusals(_, error) => error.to_string(),
            });
            tell(self.launcher.as_ref(), &Report::Unseen { source: self.source, error });
        }
        result
    }

    #[cold]
    pub(super) fn enter_failure(&self, group: u64, fault: &Fault) {
        self.edit(|contents| {
            // It is no news that the other groups of a rank that was left out fail too.
            if fault.ranks.iter().all(|rank| contents.left_out.contains(rank)) {
                return;
            }
            contents.add(group, Subject::Failure(fault.clone()));
            contents.verdict = Some((fault.ranks.clone(), false));
            let ranks = if self.is_launchers_job { fault.ranks.clone() } else { Vec::new() };
            let account = fault.account.clone();
            tell(self.launcher.as_ref(), &Report::Verdict { ranks, account });
        });
    }

    /// `None` for an error that the program has brought about, as by closing the group.
    #[cold]
    pub(super) fn enter(self: &Arc<Self>, group: u64, error: &Error) -> Option<UnseenError> {
        match error {
            Error::Closed | Error::Forked => return None,
            Error::Failed(_) => return Some(UnseenError::Failure { errors: self.clone(), group }),
            _ => {}
        }
        let number = self.edit(|contents| {
            if contents.unseen.len() >= MAX_ENTRIES {
                for entry in contents.unseen.iter_mut().rev().filter(|entry| entry.group == group) {
                    if let Subject::Refusals(count, _) = &mut entry.subject {
                        *count += 1;
                        return entry.number;
                    }
                }
            }
            contents.add(group, Subject::Refusals(1, error.clone()))
        });
        Some(UnseenError::Refusal { errors: self.clone(), number })
    }

    /// Also covers other groups that have failed with the very same fault.
    #[cold]
    pub(super) fn see_failure(&self, group: u64) {
        self.edit(|contents| {
            let Some(seen) = contents.failure_of(group).cloned() else { return };
            contents.unseen.retain(|entry| entry.fault() != Some(&seen));
            contents.verdict.iter_mut().for_each(|(_, is_seen)| *is_seen = true);
            self.failures_seen.fetch_add(1, Ordering::Relaxed);
        });
    }

    #[inline]
    pub(super) fn failures_seen(&self) -> u64 {
        self.failures_seen.load(Ordering::Relaxed)
    }

    /// These ranks have done a collective together since the program last saw a failure.
    #[cold]
    pub(super) fn note_success(&self, members: &[usize]) {
        self.edit(|contents| {
            let are_back = |ranks: &[usize]| ranks.iter().all(|rank| members.contains(rank));
            if contents.verdict.take_if(|(ranks, is_seen)| *is_seen && are_back(ranks)).is_some() {
                tell(self.launcher.as_ref(), &Report::Recovered { left_out: Vec::new() });
            }
        });
    }

    /// A shrink has dealt with what `culprits` did, in whichever group, and with `left_out`.
    pub(super) fn note_recovery(&self, culprits: &[usize], left_out: Vec<usize>) {
        self.edit(|contents| {
            let is_over = |fault: &Fault| {
                fault.ranks.iter().all(|rank| culprits.contains(rank) || left_out.contains(rank))
            };
            contents.unseen.retain(|entry| !entry.fault().is_some_and(is_over));
            contents.verdict = None;
            contents.left_out.extend(&left_out);
            let left_out = if self.is_launchers_job { left_out } else { Vec::new() };
            tell(self.launcher.as_ref(), &Report::Recovered { left_out });
        });
    }

    /// From now on, what these ranks are blamed for need not be seen.
    pub(crate) fn excuse(&self, ranks: std::ops::Range<usize>) {
        self.edit(|contents| contents.left_out.extend(ranks));
    }

    /// Whether the group's failure is unseen. Then the oldest of its unseen refusals, and their number.
    pub(super) fn unseen(&self, group: u64) -> (bool, Option<(Error, usize)>) {
        let (contents, mut refusals) = (lock(&self.contents), None);
        for entry in contents.unseen.iter().filter(|entry| entry.group == group) {
            if let Subject::Refusals(count, error) = &entry.subject {
                refusals.get_or_insert_with(|| (error.clone(), 0)).1 += count;
            }
        }
        (contents.failure_of(group).is_some(), refusals)
    }

    pub(super) fn see_all(&self, group: u64) {
        self.see_failure(group);
        self.edit(|contents| contents.unseen.retain(|entry| entry.group != group));
    }
}

impl Contents {
    fn add(&mut self, group: u64, subject: Subject) -> u64 {
        self.next_number += 1;
        self.unseen.push(Entry { number: self.next_number, group, subject });
        self.next_number
    }

    fn failure_of(&self, group: u64) -> Option<&Fault> {
        self.unseen.iter().filter(|entry| entry.group == group).find_map(Entry::fault)
    }
}

impl Entry {
    fn fault(&self) -> Option<&Fault> {
        match &self.subject {
            Subject::Failure(fault) => Some(fault),
            Subject::Refusals(..) => None,
        }
    }
}
