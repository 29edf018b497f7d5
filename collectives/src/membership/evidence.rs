//! What a verdict shows of the user's code: where the calls were made, and where its culprits are.
//!
//! A stack is long and all ranks may reach the verdict at once. So a culprit broadcasts its stack
//! once, and a verdict only refers to that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::group::Member;
use super::job::{Job, Output, push_bounded};
use super::notice::{Fault, MAX_CALL_SITES, MAX_STACKS, Notice, StackKey};
use crate::site::{CallSite, Site};
use crate::{Call, Cause};

const MAX_KEPT_STACKS: usize = 64;
/// No group's id has this bit. It tells a request for stacks from that group's census.
const STACK_REQUEST: u64 = 1 << 63;

impl Job {
    pub(super) fn handle_stack_request(&mut self, group: u64, ranks: &[usize]) {
        if ranks.contains(&self.roster.rank()) && self.is_first_census(group | STACK_REQUEST) {
            self.output(Output::StackWanted(group));
        }
    }

    pub(super) fn note_stack(&mut self, rank: usize, group: u64, text: Arc<str>) {
        push_bounded(&mut self.stacks, (StackKey { rank, group }, text), MAX_KEPT_STACKS);
    }
}

impl Member<'_> {
    pub(crate) fn stack(&self, key: StackKey) -> Option<Arc<str>> {
        self.job.stacks.iter().rfind(|(known, _)| *known == key).map(|(_, text)| text.clone())
    }

    /// The ranks whose stack belongs to `fault`, and may yet come.
    pub(super) fn missing_stacks(&self, fault: &Fault) -> Vec<usize> {
        let may_come = |key: &&StackKey| {
            let has_answered = self.group.census.contains_key(&key.rank);
            key.group == self.group.key.id && has_answered && !self.has_departed(key.rank)
        };
        let missing = fault.stacks.iter().filter(may_come).filter(|it| self.stack(**it).is_none());
        missing.map(|key| key.rank).collect()
    }

    pub(super) fn ask_for_stacks(&mut self, fault: &Fault) {
        let ranks = self.missing_stacks(fault);
        if !ranks.is_empty() {
            self.job.handle_stack_request(self.group.key.id, &ranks);
            self.broadcast(Notice::StacksWanted(ranks));
        }
    }

    /// Adds to a deadline's verdict where the others wait in `call`, and the culprits' last calls.
    pub(super) fn with_delay_evidence(&self, mut fault: Fault, call: Call) -> Fault {
        let awaited = call.is_collective().then_some(call.sequence());
        fault.calls = self.call_sites(|rank, begun| match fault.ranks.binary_search(&rank) {
            Ok(_) if fault.cause != Cause::Unresponsive && awaited.is_none_or(|it| begun <= it) => {
                begun.checked_sub(1).filter(|&last| last > 0)
            }
            _ => awaited,
        });
        let key = |&rank| StackKey { rank, group: self.group.key.id };
        fault.stacks = fault.ranks.iter().take(MAX_STACKS).map(key).collect();
        fault
    }

    /// Groups ranks by their call and its site, the fewest first. `pick` is given a rank and how
    /// many collectives it has begun, and says which of them to show.
    pub(super) fn call_sites(&self, pick: impl Fn(usize, u64) -> Option<u64>) -> Vec<CallSite> {
        let mut known: BTreeMap<usize, (Call, Site)> = BTreeMap::new();
        for (rank, status) in self.group.statuses() {
            let Some(sequence) = pick(rank, status.begun) else { continue };
            let call = status.calls.iter().copied().find(|call| call.sequence() == sequence);
            known.extend(call.zip(status.sites.get(&sequence).cloned()).map(|it| (rank, it)));
        }
        let (rank, record) = (self.rank(), &self.group.record);
        let ours = pick(rank, record.len()).and_then(|it| record.get(it).zip(record.site(it)));
        known.extend(ours.map(|it| (rank, it)));

        let mut sides: BTreeMap<([u64; 4], Site), Vec<usize>> = BTreeMap::new();
        for (rank, (call, site)) in known {
            sides.entry((call.0, site)).or_default().push(rank);
        }
        let side = |((call, site), ranks)| CallSite { ranks, call: Call(call), site };
        let mut sides = Vec::from_iter(sides.into_iter().map(side));
        sides.sort_by_key(|side| (side.ranks.len(), side.ranks[0]));
        sides.truncate(MAX_CALL_SITES);
        sides
    }
}
