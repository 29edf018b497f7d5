//! Who is to blame when a rank stops taking part, which need not be that rank.

use std::ops::RangeInclusive;
use std::time::Instant;

use rankwise_transport::mesh::Departure;

use super::notice::Notice;
use super::{Fault, Health, State};
use crate::error::Ranks;
use crate::{Call, Cause, Error};

const ELSEWHERE: &str = "in another group, ";

impl Health {
    /// Blames a rank that has gone, or whoever went first without closing.
    #[cold]
    pub(crate) fn blame_absence(&self, rank: usize, call: Call) -> Error {
        let state = self.state();
        let leaver = state.leavers.get(&rank);
        let is_earlier = |at| leaver.is_none_or(|leaver| !leaver.done || at < leaver.at);
        let (fault, at) =
            self.first_casualty(&state).filter(|(_, at)| is_earlier(*at)).unwrap_or_else(|| {
                let account = match leaver.map_or(0, |leaver| leaver.status.begun) {
                    0 | 1 => format!("rank {rank} left before any collective"),
                    begun => format!("rank {rank} left after operation {}", begun - 1),
                };
                (
                    Fault::new(Cause::Left, vec![rank], account),
                    leaver.map_or_else(Instant::now, |it| it.at),
                )
            });
        drop(state);
        self.fail(self.root_of(fault, at..=at), Some(call))
    }

    /// Fails the group for a `deed` of this rank that is often a reaction to an earlier fault.
    pub(crate) fn withdraw(&self, deed: &str) {
        let casualty = self.first_casualty(&self.state());
        let (fault, at) = casualty.unwrap_or_else(|| {
            let rank = self.rank();
            (Fault::new(Cause::Aborted, vec![rank], format!("rank {rank} {deed}")), Instant::now())
        });
        self.declare(self.root_of(fault, at..=at));
    }

    /// Passes this group's fault, if it has one, to a `group` that this rank will now never join.
    pub(crate) fn fail_offspring(&self, group: u64) {
        let Some(fault) = self.state().fault.clone() else { return };
        self.control.broadcast(Notice::Failed(fault).encode(group));
        self.control.flush();
    }

    fn first_casualty(&self, state: &State) -> Option<(Fault, Instant)> {
        let &(rank, ref how, at) = state.casualties().next()?;
        let (cause, deed) = match how {
            Departure::Silent => return Some((self.lost_host(rank), at)),
            Departure::Died => (Cause::Died, "died".into()),
            Departure::Goodbye => (Cause::Left, "left the job".into()),
            _ => {
                let obstacle = self.control.obstacle(rank).unwrap_or_default();
                (Cause::Disconnected, format!("is gone or behind a firewall ({obstacle})"))
            }
        };
        Some((Fault::new(cause, vec![rank], format!("rank {rank} {deed}")), at))
    }

    /// Blames every member on the host of `rank`.
    fn lost_host(&self, rank: usize) -> Fault {
        let job = self.control.members();
        let mut ranks = self.members.to_vec();
        ranks.retain(|&member| job[member].host == job[rank].host);
        ranks.sort_unstable();
        let (name, who) = (&job[rank].host_name, Ranks(&ranks));
        let account =
            format!("host {name}, with {who}, has stopped answering: it is down or cut off");
        Fault::new(Cause::Unresponsive, ranks, account)
    }

    /// Forgets that the host of `rank` was silent. A group that has failed of it stays failed.
    pub(super) fn take_comeback(&self, rank: usize) {
        if self.members.contains(&rank) {
            self.update(|state| state.departures.retain(|(departed, ..)| *departed != rank));
        }
    }

    /// Tells the job that whatever this rank fails to do next is due to this group's fault.
    pub(super) fn halt(&self) {
        let state = self.state();
        let Some(fault) = state.fault.clone().filter(|_| state.failure.is_none()) else { return };
        drop(state);
        self.registry.set_halt(&self.control, self.id, Some(fault));
        // Once the error shows, the process may end.
        self.control.flush();
    }

    /// A call on a group that works shows that this rank has got over any other group's failure.
    #[inline]
    pub(super) fn resume(&self) {
        if self.registry.is_halted() && !self.has_failed() {
            self.registry.set_halt(&self.control, self.id, None);
        }
    }

    /// Ranks that stopped during `period` because another of their groups failed pass that blame on.
    pub(super) fn root_of(&self, fault: Fault, period: RangeInclusive<Instant>) -> Fault {
        let excuse = |rank: usize| {
            let root = self.registry.excuse_of(rank, self.id, &period)?;
            (root.cause != fault.cause || !root.ranks.contains(&rank)).then_some(root)
        };
        let unexcused: Vec<usize> =
            fault.ranks.iter().copied().filter(|&rank| excuse(rank).is_none()).collect();
        if !unexcused.is_empty() {
            return Fault { ranks: unexcused, ..fault };
        }
        let Some(Fault { cause, ranks, account }) = excuse(fault.ranks[0]) else { return fault };
        let account = account.strip_prefix(ELSEWHERE).unwrap_or(&account);
        Fault::new(cause, ranks, format!("{ELSEWHERE}{account}; then {}", fault.account))
    }
}
