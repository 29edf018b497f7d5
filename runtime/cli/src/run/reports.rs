//! What this node's ranks have said about their groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use crossbeam_channel::Sender;
use rankwise_transport::contact::Status;
use rankwise_transport::report::{Inbox, Report};
use rustix::event::{PollFd, PollFlags, poll};

use super::blame::Verdict;
use super::event::Event;
use crate::sys;

/// More than the kernel queues, so one look takes all that was sent before it.
const DATAGRAMS_A_LOOK: usize = 4096;
/// The most verdicts that a node passes on. Those with the most witnesses are kept.
const MAX_VERDICTS: usize = 64;

/// A thread empties the socket, so that ranks needn't wait for the supervisor.
#[derive(Debug)]
struct Shared {
    inbox: Inbox,
    unread: Mutex<Vec<(usize, Report)>>,
}

impl Shared {
    fn fill(&self) -> MutexGuard<'_, Vec<(usize, Report)>> {
        let mut unread = self.unread.lock().unwrap_or_else(PoisonError::into_inner);
        unread.extend(self.inbox.take(DATAGRAMS_A_LOOK));
        unread
    }
}

#[derive(Debug)]
pub struct Reports {
    shared: Arc<Shared>,
    /// For each rank, the latest failure that it has not got over: the culprits, and the account.
    verdicts: BTreeMap<usize, (Vec<usize>, String)>,
    /// Why an elastic job was stopped.
    stop: Option<Verdict>,
    /// By rank and source.
    unseen: BTreeMap<(usize, u64), String>,
    left_out: BTreeSet<usize>,
    /// The launcher's contact point, if the job is elastic.
    contact: Option<SocketAddr>,
    /// What the ranks of such a job have said about it, in order.
    statuses: Vec<(usize, Status)>,
}

impl Reports {
    pub fn open(contact: Option<SocketAddr>, events: Sender<Event>) -> io::Result<Self> {
        let inbox = Inbox::bind(sys::random()?, sys::random()?)?;
        let shared = Arc::new(Shared { inbox, unread: Mutex::default() });
        let watched = shared.clone();
        thread::Builder::new().name("reports".into()).spawn(move || {
            loop {
                let _ = poll(&mut [PollFd::new(&watched.inbox, PollFlags::IN)], None);
                if !watched.fill().is_empty() && events.send(Event::Reported).is_err() {
                    return;
                }
            }
        })?;
        let (verdicts, stop, unseen, left_out, statuses) = Default::default();
        Ok(Self { shared, verdicts, stop, unseen, left_out, contact, statuses })
    }

    /// The value of `RANKWISE_LAUNCHER` for a rank.
    pub fn invite(&self, rank: usize, world_size: usize) -> String {
        self.shared.inbox.invite(rank, world_size, self.contact)
    }

    /// Files all that has been sent so far, and says whether the job has newly left out a rank.
    ///
    /// Once the launcher `is_stopping` ranks, the failures that this causes are no news.
    pub fn read(&mut self, is_stopping: bool) -> bool {
        let (unread, known) = (std::mem::take(&mut *self.shared.fill()), self.left_out.len());
        for (rank, report) in unread {
            match report {
                Report::Unseen { source, error: None } => drop(self.unseen.remove(&(rank, source))),
                Report::Elastic(status) => {
                    self.statuses.extend(self.contact.map(|_| (rank, status)))
                }
                Report::Stopped { is_origin, account } => {
                    let (ranks, witnesses) = Default::default();
                    let stop = self.stop.get_or_insert(Verdict { ranks, account, witnesses });
                    if !stop.witnesses.contains(&rank) {
                        stop.witnesses.push(rank);
                        stop.ranks.extend(is_origin.then_some(rank));
                    }
                }
                _ if is_stopping => {}
                Report::Unseen { source, error: Some(error) } => {
                    self.unseen.insert((rank, source), error);
                }
                Report::Verdict { ranks, account } => {
                    self.verdicts.insert(rank, (ranks, account));
                }
                Report::Recovered { left_out } => {
                    self.verdicts.remove(&rank);
                    self.left_out.extend(left_out);
                }
            }
        }
        self.left_out.len() > known
    }

    pub fn take_statuses(&mut self) -> Vec<(usize, Status)> {
        std::mem::take(&mut self.statuses)
    }

    /// Forgets what was said by the processes that `rank`, or with `None` every rank, had so far.
    pub fn forget(&mut self, rank: Option<usize>) {
        let is_other = |it: usize| rank.is_some_and(|rank| rank != it);
        self.stop.take_if(|_| rank.is_none());
        self.verdicts.retain(|&it, _| is_other(it));
        self.unseen.retain(|&(it, _), _| is_other(it));
        self.left_out.retain(|&it| is_other(it));
    }

    /// An error that this rank's program was never shown.
    pub fn unseen(&self, rank: usize) -> Option<&String> {
        Some(self.unseen.range((rank, 0)..=(rank, u64::MAX)).next()?.1)
    }

    /// The ranks that the job has gone on without.
    pub fn left_out(&self) -> &BTreeSet<usize> {
        &self.left_out
    }

    /// The verdict that has stopped an elastic job. Its ranks have the launcher's numbers.
    pub fn stop(&self) -> Option<Verdict> {
        self.stop.clone()
    }

    pub fn verdicts(&self) -> Vec<Verdict> {
        let mut witnesses: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        self.verdicts.iter().for_each(|(&rank, it)| witnesses.entry(it).or_default().push(rank));
        let verdicts = witnesses.into_iter().map(|((ranks, account), witnesses)| Verdict {
            ranks: ranks.clone(),
            account: account.clone(),
            witnesses,
        });
        let mut verdicts = Vec::from_iter(verdicts);
        verdicts.sort_by_key(|verdict| std::cmp::Reverse(verdict.witnesses.len()));
        verdicts.truncate(MAX_VERDICTS);
        verdicts
    }
}
