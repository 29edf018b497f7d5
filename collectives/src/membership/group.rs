//! What a rank knows about one group, how notices add to that, and how a verdict is spread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::agreement::Agreement;
use super::job::{Departed, Job, Key, Output};
use super::memo::Memos;
use super::notice::{Claim, Fault, Notice, STATUS_CALLS, Status, Vote};
use super::record::Record;
use crate::Call;

/// A member that makes no more calls. Unless `done`, it still delivers.
#[derive(Debug)]
pub(super) struct Leaver {
    pub(super) status: Arc<Status>,
    pub(super) done: bool,
    pub(super) at: Instant,
}

#[derive(Debug)]
pub(super) struct Group {
    pub(super) key: Key,
    /// The world rank of each rank of the group.
    pub(super) members: Arc<[usize]>,
    sorted: Vec<usize>,
    pub(super) record: Arc<Record>,
    pub(super) fault: Option<Fault>,
    /// The first fault that this rank found, which is on its way to becoming `fault`.
    declared: Option<Fault>,
    pub(super) leavers: BTreeMap<usize, Leaver>,
    /// The answers to this rank's probes.
    pub(super) reports: BTreeMap<usize, Arc<Status>>,
    /// The collective that a census is about, and the answers.
    pub(super) focus: Option<u64>,
    pub(super) census: BTreeMap<usize, Arc<Status>>,
    pub(super) agreement: Agreement,
    /// Members whose host has been silent and is back. Their votes may still be on the way.
    pub(super) returned: BTreeSet<usize>,
    pub(super) claims: BTreeMap<usize, Claim>,
    pub(super) memos: Memos,
    /// This rank has said that it is leaving.
    pub(super) has_left: bool,
    /// This rank has closed the group, and has had its last word on it.
    is_concluded: bool,
}

impl Group {
    pub(super) fn new(key: Key, members: Arc<[usize]>, record: Arc<Record>) -> Self {
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        Self {
            key,
            members,
            sorted,
            record,
            fault: None,
            declared: None,
            leavers: BTreeMap::new(),
            reports: BTreeMap::new(),
            focus: None,
            census: BTreeMap::new(),
            agreement: Agreement::default(),
            returned: BTreeSet::new(),
            claims: BTreeMap::new(),
            memos: Memos::default(),
            has_left: false,
            is_concluded: false,
        }
    }

    pub(super) fn contains(&self, rank: usize) -> bool {
        self.sorted.binary_search(&rank).is_ok()
    }

    /// Whether `rank` has closed the group in good order.
    pub(super) fn is_done(&self, rank: usize) -> bool {
        self.leavers.get(&rank).is_some_and(|leaver| leaver.done)
    }

    /// Everything heard of where ranks are. A rank may appear more than once.
    pub(super) fn statuses(&self) -> impl Iterator<Item = (usize, &Status)> {
        let leavers = self.leavers.iter().map(|(rank, leaver)| (rank, &leaver.status));
        let all = self.reports.iter().chain(&self.census).chain(leavers);
        all.map(|(rank, status)| (*rank, &**status))
    }

    /// The first of a peer's calls that differs from this rank's.
    pub(super) fn mismatch_in(&self, status: &Status) -> Option<Call> {
        let differs =
            |theirs: &Call| self.record.get(theirs.sequence()).is_some_and(|ours| ours != *theirs);
        status.calls.iter().copied().find(differs)
    }
}

/// This rank as a member of one group, at one moment.
pub(crate) struct Member<'a> {
    pub(super) job: &'a mut Job,
    pub(super) group: &'a mut Group,
    pub(super) now: Instant,
}

impl Member<'_> {
    pub(super) fn rank(&self) -> usize {
        self.job.roster.rank()
    }

    pub(crate) fn fault(&self) -> Option<&Fault> {
        self.group.fault.as_ref()
    }

    /// Whether there is anything that a new call must be [checked](Self::check_begin) against.
    pub(crate) fn is_alarmed(&self) -> bool {
        let Group { fault, focus, leavers, .. } = &*self.group;
        fault.is_some() || focus.is_some() || !leavers.is_empty() || self.first_casualty().is_some()
    }

    pub(super) fn has_departed(&self, rank: usize) -> bool {
        self.job.departures.contains_key(&rank)
    }

    /// Whether `rank` makes no more calls, having left the group or gone out of reach.
    pub(crate) fn is_out(&self, rank: usize) -> bool {
        self.group.leavers.contains_key(&rank) || self.has_departed(rank)
    }

    /// The members that went without closing the group.
    pub(crate) fn casualties(&self) -> impl Iterator<Item = usize> {
        let departed = self.job.departures.keys().copied();
        departed.filter(|&rank| self.group.contains(rank) && !self.group.is_done(rank))
    }

    pub(super) fn first_casualty(&self) -> Option<(usize, &Departed)> {
        let casualties = self.casualties().map(|rank| (rank, &self.job.departures[&rank]));
        casualties.min_by_key(|(_, departed)| departed.order)
    }

    pub(super) fn send(&mut self, rank: usize, notice: Notice) {
        self.job.output(Output::Send(rank, self.group.key.id, notice));
    }

    pub(super) fn broadcast(&mut self, notice: Notice) {
        self.job.output(Output::Broadcast(self.group.key.id, notice));
    }

    pub(crate) fn send_memo(&mut self, rank: usize, words: Vec<u64>) {
        if rank == self.rank() {
            self.group.memos.push(rank, words);
        } else if self.group.contains(rank) {
            self.send(rank, Notice::Memo(words));
        }
    }

    pub(crate) fn take_memos(&mut self) -> Vec<(usize, Vec<u64>)> {
        self.group.memos.take()
    }

    pub(super) fn wake(&mut self) {
        self.job.output(Output::Changed(self.group.key));
    }

    pub(super) fn handle_notice(&mut self, origin: usize, notice: Notice) {
        match notice {
            Notice::Probe { focus } => {
                let failed = self.fault().cloned().map(Notice::Failed);
                let report = || Notice::Report(self.status(focus).into());
                self.send(origin, failed.unwrap_or_else(report));
            }
            Notice::Census { focus, status } => {
                self.wake_for_mismatch(&status);
                self.group.census.insert(origin, status);
                self.join_census(focus);
            }
            _ if !self.group.contains(origin) => {}
            Notice::Report(status) => {
                self.wake_for_mismatch(&status);
                self.group.reports.insert(origin, status);
            }
            Notice::Failed(fault) => self.accept(fault),
            Notice::Leaving { status, done } => {
                let done = done || self.group.is_done(origin);
                self.group.leavers.insert(origin, Leaver { status, done, at: self.now });
                self.wake();
            }
            Notice::Vote(vote) => self.handle_vote(origin, vote),
            Notice::Claim(claim) => _ = self.group.claims.insert(origin, claim),
            Notice::Memo(words) => self.group.memos.push(origin, words),
            Notice::Pause { .. } | Notice::Halt(_) => {}
            Notice::StacksWanted(_) | Notice::Stack(_) => {}
        }
    }

    /// Waking one rank of an arena wakes them all, so a status that changes nothing for a waiter,
    /// which is nearly every one, reaches only those who poll.
    fn wake_for_mismatch(&mut self, status: &Status) {
        if self.group.mismatch_in(status).is_some() {
            self.wake();
        }
    }

    pub(super) fn handle_vote(&mut self, origin: usize, vote: Vote) {
        // The others' quorums leave out a rank that has left, so it must not be part of one.
        if self.group.has_left && self.group.agreement.decided.is_none() {
            return;
        }
        match self.group.agreement.handle_vote(origin, vote) {
            Some(answer) if origin == self.rank() => self.handle_vote(origin, answer),
            Some(answer) => self.send(origin, Notice::Vote(answer)),
            None => {}
        }
    }

    fn status(&self, focus: u64) -> Status {
        let record = &self.group.record;
        Status {
            ended: record.ended(),
            begun: record.len(),
            calls: record.up_to(focus.saturating_add(1), STATUS_CALLS),
            sites: BTreeMap::new(),
            awaits: self.job.awaits(),
        }
    }

    /// For a group that is failing, or of which this rank may not be asked again.
    fn status_with_sites(&self, focus: u64) -> Arc<Status> {
        let mut status = self.status(focus);
        let site = |sequence| Some((sequence, self.group.record.site(sequence)?));
        status.sites = status.calls.iter().map(Call::sequence).filter_map(site).collect();
        status.into()
    }

    /// Starts a census about the collective `focus`, or takes part in one, unless it has already.
    pub(super) fn join_census(&mut self, focus: u64) {
        if self.group.focus.is_none() {
            self.group.focus = Some(focus);
            // So that late notices find it answered even after the group is dropped.
            self.job.is_first_census(self.group.key.id);
            self.answer_census(focus);
        }
    }

    /// Answers the census again if the program has made a call that it is about since the answer.
    ///
    /// The program records calls under no lock, and looks here only once it sees the alarm. So the
    /// driver calls this after it has shown the alarm, for a call that came just before.
    pub(crate) fn refresh_census(&mut self) {
        let (Some(focus), Some(ours)) = (self.group.focus, self.group.census.get(&self.rank()))
        else {
            return;
        };
        if ours.begun <= focus && ours.begun < self.group.record.len() {
            self.answer_census(focus);
        }
    }

    fn answer_census(&mut self, focus: u64) {
        let status = self.status_with_sites(focus);
        self.broadcast(Notice::Census { focus, status: status.clone() });
        self.group.census.insert(self.rank(), status);
        self.wake();
    }

    /// Broadcasts a verdict, unless the group has one or is closed, and says whether it did.
    ///
    /// The group fails only at [`handle_declared`](Self::handle_declared), once the broadcast has
    /// left this process. For as soon as the fault shows, another thread may end the process.
    pub(crate) fn declare(&mut self, fault: Fault) -> bool {
        if self.group.fault.is_some() || self.group.is_concluded {
            return false;
        }
        // Peers may react before it shows here, and another thread must not blame them for that.
        let fault = self.group.declared.get_or_insert(fault).clone();
        self.broadcast(Notice::Failed(fault));
        true
    }

    pub(crate) fn handle_declared(&mut self) {
        self.group.declared.clone().into_iter().for_each(|fault| self.accept(fault));
    }

    pub(crate) fn accept(&mut self, fault: Fault) {
        if self.group.fault.is_none() {
            if !self.group.is_concluded {
                self.job.output(Output::Failed(self.group.key, fault.clone()));
            }
            self.group.fault = Some(fault);
            self.wake();
        }
    }

    /// From here on, what this rank finds or hears is no concern of its program's.
    pub(crate) fn conclude(&mut self) {
        self.group.is_concluded = true;
    }

    /// Tells the others that this rank makes no more calls, and whether it is `done` delivering.
    pub(crate) fn leave(&mut self, done: bool) {
        self.group.has_left = true;
        self.broadcast(Notice::Leaving { status: self.status_with_sites(u64::MAX), done });
        self.wake();
    }
}
