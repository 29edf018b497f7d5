//! Who is to blame when a rank stops taking part, which need not be that rank.

use std::ops::RangeInclusive;
use std::time::Instant;

use rankwise_transport::mesh::Departure;
use rankwise_transport::text::numbered;

use super::group::Member;
use super::job::Output;
use super::notice::{Fault, Notice};
use crate::Cause;

const ELSEWHERE: &str = "in another group, ";

impl Member<'_> {
    /// Blames a rank that has gone, or whoever went first without closing.
    pub(super) fn blame_absence(&self, rank: usize) -> Fault {
        let leaver = self.group.leavers.get(&rank);
        let is_earlier = |at| leaver.is_none_or(|leaver| !leaver.done || at < leaver.at);
        let (fault, at) =
            self.blame_casualty().filter(|(_, at)| is_earlier(*at)).unwrap_or_else(|| {
                let account = match leaver.map_or(0, |leaver| leaver.status.begun) {
                    0 | 1 => format!("rank {rank} left before any collective"),
                    begun => format!("rank {rank} left after operation {}", begun - 1),
                };
                (Fault::new(Cause::Left, vec![rank], account), leaver.map_or(self.now, |it| it.at))
            });
        self.root_of(fault, at..=at)
    }

    /// Blames an `action` of this rank, unless it may be a reaction to an earlier fault.
    pub(crate) fn blame_reaction(&self, action: &str) -> Fault {
        let (fault, at) = self.blame_casualty().unwrap_or_else(|| {
            let rank = self.rank();
            (Fault::new(Cause::Aborted, vec![rank], format!("rank {rank} {action}")), self.now)
        });
        self.root_of(fault, at..=at)
    }

    fn blame_casualty(&self) -> Option<(Fault, Instant)> {
        let (rank, departed) = self.first_casualty()?;
        let (cause, fate) = match departed.how {
            Departure::Silent => return Some((self.blame_host(rank), departed.at)),
            Departure::Died => (Cause::Died, "died".into()),
            Departure::Goodbye => (Cause::Left, "left the job".into()),
            _ => {
                let obstacle = self.job.roster.obstacle(rank).unwrap_or_default();
                (Cause::Disconnected, format!("is gone or behind a firewall ({obstacle})"))
            }
        };
        Some((Fault::new(cause, vec![rank], format!("rank {rank} {fate}")), departed.at))
    }

    /// Blames every member on the host of `rank`.
    fn blame_host(&self, rank: usize) -> Fault {
        let (host, name) = self.job.roster.host(rank);
        let mut ranks = self.group.members.to_vec();
        ranks.retain(|&member| self.job.roster.host(member).0 == host);
        ranks.sort_unstable();
        let who = numbered("rank", &ranks);
        let account =
            format!("host {name}, with {who}, has stopped answering: it is down or cut off");
        Fault::new(Cause::Unresponsive, ranks, account)
    }

    /// Passes this group's fault, if it has one, to the group `id`, which this rank will never join.
    pub(crate) fn fail_subgroup(&mut self, id: u64) {
        if let Some(fault) = self.fault().cloned() {
            self.job.output(Output::Broadcast(id, Notice::Failed(fault)));
        }
    }

    /// Tells the job that whatever this rank fails to do next is due to this group's fault, which
    /// it returns.
    pub(crate) fn halt(&mut self) -> Option<Fault> {
        let fault = self.fault()?.clone();
        self.job.set_halt(self.now, self.group.key.id, Some(fault.clone()));
        Some(fault)
    }

    /// A call on a group that works shows that this rank has got over any other group's failure.
    pub(crate) fn resume(&mut self) {
        if self.fault().is_none() {
            self.job.set_halt(self.now, self.group.key.id, None);
        }
    }

    /// Ranks that stopped during `period` because another of their groups failed pass that blame on.
    pub(super) fn root_of(&self, fault: Fault, period: RangeInclusive<Instant>) -> Fault {
        let excuse = |rank: usize| {
            let root = self.job.excuse_of(rank, self.group.key.id, &period)?;
            (root.cause != fault.cause || !root.ranks.contains(&rank)).then_some(root)
        };
        let unexcused: Vec<usize> =
            fault.ranks.iter().copied().filter(|&rank| excuse(rank).is_none()).collect();
        if !unexcused.is_empty() {
            let mut fault = Fault { ranks: unexcused, ..fault };
            fault.stacks.retain(|key| fault.ranks.contains(&key.rank));
            return fault;
        }
        let Some(root) = excuse(fault.ranks[0]) else { return fault };
        let account = root.account.strip_prefix(ELSEWHERE).unwrap_or(&root.account);
        root.clone().retold(format!("{ELSEWHERE}{account}; then {}", fault.account))
    }
}
