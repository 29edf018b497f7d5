//! Who is dead, late, mismatched, leaving or paused, whose fault that is, and who goes on.
//!
//! This is a state machine with no I/O, clock, lock or thread. `health` drives it in a job, and
//! `simulator` in tests. Each rank has one [`Membership`], and every input comes with the time.
//!
//! - What the control channel brings goes into `handle_*`, which only files it and answers questions.
//! - What the program does in a group goes into that group's [`Member`].
//! - Whatever takes time is a value that its caller keeps and polls: an [`Inquiry`], a shrink or a
//!   stop. A poll gives the result, or the time by which to poll again. Poll after any input too.
//! - After any of these, [`Membership::poll_output`] has what to send and whom to wake.
//!
//! The first rank to reach a verdict broadcasts it, so that everyone tells the same story. That and
//! the agreement rest on one promise of the control channel: a rank forwards a broadcast before it
//! acts on it, so whoever hears of a rank's leaving or death has heard all that it had.
//!
//! Ranks in this module are world ranks, unless named `peer`.

mod absence;
mod agreement;
mod evidence;
mod group;
mod inquiry;
mod job;
mod lease;
mod memo;
mod notice;
mod overview;
mod record;
mod shrink;
#[cfg(test)]
mod simulator;
mod stall;
mod stop;
mod verdict;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use group::Group;
pub(crate) use group::Member;
pub(crate) use inquiry::{Inquiry, Symptom};
use job::{Job, push_bounded};
pub(crate) use job::{Key, Output, Poll, Roster};
pub use notice::Claim;
use notice::Status;
pub(crate) use notice::{Decision, Fault, MAX_MEMO_WORDS, Notice};
pub(crate) use overview::OpenGroup;
use rankwise_transport::mesh::Departure;
pub(crate) use record::Record;
pub(crate) use stall::{Awaited, Limits, Stall};

/// How many notices are kept for groups that this rank may be about to join.
const MAX_EARLY: usize = 1024;

/// What one rank knows of its job and of all its groups.
pub(crate) struct Membership {
    job: Job,
    groups: BTreeMap<Key, Group>,
    joined: u64,
    /// Notices for groups that this rank isn't in: when each came, from whom, and for which.
    early: VecDeque<(Instant, usize, u64, Notice)>,
}

impl Membership {
    pub(crate) fn new(roster: Box<dyn Roster>) -> Self {
        Self { job: Job::new(roster), groups: BTreeMap::new(), joined: 0, early: VecDeque::new() }
    }

    /// Enters the group `id`, in which this rank will write its collectives to `record`.
    pub(crate) fn join(&mut self, id: u64, members: Arc<[usize]>, record: Arc<Record>) -> Key {
        self.joined += 1;
        let key = Key { id, serial: self.joined };
        let group = self.groups.entry(key).or_insert(Group::new(key, members, record));
        for (now, origin, _, notice) in self.early.iter().filter(|(.., to, _)| *to == id) {
            Member { job: &mut self.job, group, now: *now }.handle_notice(*origin, notice.clone());
        }
        self.job.output(Output::Changed(key));
        key
    }

    pub(crate) fn forget(&mut self, key: Key) {
        self.groups.remove(&key);
    }

    /// This rank's part in a group, unless that has been forgotten.
    pub(crate) fn member(&mut self, now: Instant, key: Key) -> Option<Member<'_>> {
        Some(Member { job: &mut self.job, group: self.groups.get_mut(&key)?, now })
    }

    /// This rank's groups that `rank` is in too.
    pub(crate) fn groups_with(&self, rank: usize) -> Vec<Key> {
        self.groups.values().filter(|group| group.contains(rank)).map(|group| group.key).collect()
    }

    /// Whether this rank has got a group's error, and has not called a group that works since.
    pub(crate) fn is_halted(&self) -> bool {
        self.job.is_halted
    }

    pub(crate) fn handle_notice(&mut self, now: Instant, origin: usize, id: u64, notice: Notice) {
        let (job, keys) = (&mut self.job, Key { id, serial: 0 }..=Key { id, serial: u64::MAX });
        match (self.groups.range_mut(keys).next_back(), notice) {
            (_, Notice::Halt(fault)) => job.note_halt(now, origin, id, fault),
            (_, Notice::Pause { millis }) => {
                job.leases.grant(origin, Duration::from_millis(millis), now);
            }
            (_, Notice::StacksWanted(ranks)) => job.handle_stack_request(id, &ranks),
            (_, Notice::Stack(text)) => job.note_stack(origin, id, text),
            (Some((_, group)), notice) => Member { job, group, now }.handle_notice(origin, notice),
            // Outsiders answer too, since a member may be late because it waits for one of them.
            (None, Notice::Census { focus, .. }) if job.is_first_census(id) => {
                let status = Arc::new(Status { awaits: job.awaits(), ..Status::default() });
                job.output(Output::Broadcast(id, Notice::Census { focus, status }));
            }
            (None, Notice::Census { .. } | Notice::Probe { .. } | Notice::Report(_)) => {}
            (None, notice) => push_bounded(&mut self.early, (now, origin, id, notice), MAX_EARLY),
        }
    }

    /// Answers [`Output::StackWanted`].
    pub(crate) fn share_stack(&mut self, now: Instant, group: u64, text: String) {
        let notice = Notice::Stack(text.into());
        self.job.output(Output::Broadcast(group, notice.clone()));
        self.handle_notice(now, self.job.roster.rank(), group, notice);
    }

    pub(crate) fn handle_departure(&mut self, now: Instant, rank: usize, how: Departure) {
        self.job.note_departure(now, rank, how);
        self.wake_groups_with(rank);
    }

    /// Forgets that the host of `rank` was silent. A group that has failed of it stays failed.
    pub(crate) fn handle_comeback(&mut self, rank: usize) {
        self.job.departures.remove(&rank);
        self.groups.values_mut().for_each(|group| _ = group.returned.insert(rank));
        self.wake_groups_with(rank);
    }

    /// Fails every group, since any may have lost a notice. The first group may be yet to come.
    pub(crate) fn handle_tampering(&mut self, now: Instant, from: usize, to: usize) {
        let fault = self.job.blame_tampering("control connection", from, to);
        let ids = Vec::from_iter(self.groups.keys().map(|key| key.id));
        for id in ids.into_iter().chain((self.joined == 0).then_some(0)) {
            self.handle_notice(now, self.job.roster.rank(), id, Notice::Failed(fault.clone()));
        }
    }

    fn wake_groups_with(&mut self, rank: usize) {
        self.groups_with(rank).into_iter().for_each(|key| self.job.output(Output::Changed(key)));
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.job.outputs.is_empty()
    }

    /// The next thing for the driver to do. They must be done in this order.
    pub(crate) fn poll_output(&mut self) -> Option<Output> {
        self.job.outputs.pop_front()
    }
}
