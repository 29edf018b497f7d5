//! From what ranks said of themselves to an account of who is at fault. Pure functions.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::text::{numbered, singular_or_plural};

use super::notice::{Fault, Status};
use crate::{Call, Cause};

const MAX_LISTED: usize = 8;

/// Sets the calls side by side at the first collective where they differ, if there is one, and
/// gives its number too.
pub(super) fn mismatch(calls: impl Iterator<Item = (usize, Call)>) -> Option<(Fault, u64)> {
    let mut by_sequence: BTreeMap<u64, BTreeMap<usize, Call>> = BTreeMap::new();
    for (rank, call) in calls {
        by_sequence.entry(call.sequence()).or_default().insert(rank, call);
    }
    by_sequence.into_iter().find_map(|(sequence, calls)| {
        let mut camps: Vec<(Call, Vec<usize>)> = Vec::new();
        for (rank, call) in calls {
            match camps.iter_mut().find(|(known, _)| *known == call) {
                Some((_, ranks)) => ranks.push(rank),
                None => camps.push((call, vec![rank])),
            }
        }
        // The largest camp is taken to be right, but never one whose arguments were refused.
        camps.sort_by_key(|(call, ranks)| (call.was_refused(), std::cmp::Reverse(ranks.len())));
        let mut culprits: Vec<usize> =
            camps[1..].iter().flat_map(|(_, ranks)| ranks).copied().collect();
        culprits.sort_unstable();
        if let [(_, first), (call, second), ..] = &camps[..]
            && first.len() == second.len()
            && !call.was_refused()
        {
            culprits.extend(first);
        }
        let sides = list(camps.iter().map(|(call, ranks)| {
            // A call that is made for another prints without its arguments.
            let looks_alike = *call != camps[0].0 && call.to_string() == camps[0].0.to_string();
            let remark = if looks_alike { " on other data" } else { "" };
            format!("{} called {call}{remark}", numbered("rank", ranks))
        }));
        (camps.len() > 1).then(|| {
            let account = format!("operation {sequence}: {sides}");
            (Fault::new(Cause::Mismatch, culprits, account), sequence)
        })
    })
}

/// A wait that has reached its deadline, and the answers to the census that followed.
pub(super) struct Overdue<'a> {
    pub(super) witness: usize,
    pub(super) call: Call,
    pub(super) waited: Duration,
    pub(super) awaited: &'a [usize],
    /// The members that have not left.
    pub(super) members: &'a [usize],
    pub(super) census: &'a BTreeMap<usize, Arc<Status>>,
}

impl Overdue<'_> {
    /// `from`, and everyone whom they wait for, directly or not.
    fn reach(&self, from: impl Iterator<Item = usize>) -> BTreeSet<usize> {
        let mut reached: BTreeSet<usize> = from.collect();
        let mut frontier: Vec<usize> = reached.iter().copied().collect();
        while let Some(rank) = frontier.pop() {
            frontier.extend(self.awaits(rank).iter().filter(|&&next| reached.insert(next)));
        }
        reached
    }

    fn awaits(&self, rank: usize) -> &[usize] {
        self.census.get(&rank).map_or(&[], |status| &status.awaits)
    }

    /// For a rank that has made the call: whether it is in the user's closure.
    fn is_updating(&self, rank: usize) -> bool {
        self.call.has_update() && rank != self.witness && self.awaits(rank).is_empty()
    }

    /// A rank that waits for its own device says that it waits for itself.
    fn awaits_stream(&self, rank: usize) -> bool {
        self.call.is_on_device() && self.awaits(rank).contains(&rank)
    }

    fn waiting(&self, rank: usize) -> String {
        format!("rank {rank} waits for {}", numbered("rank", self.awaits(rank)))
    }

    pub(super) fn verdict(&self) -> Fault {
        let involved = self.reach(self.members.iter().chain(self.awaited).copied());
        let silent: Vec<usize> =
            involved.iter().copied().filter(|rank| !self.census.contains_key(rank)).collect();
        // A graph's replays have no numbers, so only the waits tell who has come to one.
        let is_numbered = self.call.is_collective() && !self.call.is_captured();
        let behind: Vec<usize> = if is_numbered {
            let is_behind = |rank: &usize| {
                self.census.get(rank).is_some_and(|it| it.begun <= self.call.sequence())
            };
            self.members.iter().copied().filter(is_behind).collect()
        } else {
            self.awaited.to_vec()
        };
        let idle = self
            .reach(behind.iter().copied())
            .into_iter()
            .filter(|&rank| self.awaits(rank).is_empty());
        let idle: Vec<usize> = idle.collect();
        let mut updating = self.reach(self.awaited.iter().copied());
        updating.retain(|&rank| self.is_updating(rank));
        let held_up: Vec<usize> =
            involved.iter().copied().filter(|&rank| self.awaits_stream(rank)).collect();
        if silent.is_empty() && idle.is_empty() && !held_up.is_empty() {
            let ranks = numbered("rank", &held_up);
            let account = format!(
                "no progress for {:.1?}: {ranks} {} not come to it",
                self.waited,
                singular_or_plural(
                    &held_up,
                    "has made the call, but its device's stream has",
                    "have made the call, but their devices' streams have"
                ),
            );
            return Fault::new(Cause::Late, held_up, account);
        }

        let (cause, mut culprits) = match () {
            () if !silent.is_empty() => (Cause::Unresponsive, silent),
            () if !idle.is_empty() => (Cause::Late, idle),
            () if !behind.is_empty() && is_numbered => (Cause::Late, behind),
            () if !updating.is_empty() => (Cause::Stalled, Vec::from_iter(updating)),
            () if self.awaited.is_empty() => (Cause::Stalled, vec![self.witness]),
            () => (Cause::Stalled, self.awaited.to_vec()),
        };
        culprits.sort_unstable();
        culprits.dedup();
        let waiting = involved.iter().copied().filter(|&rank| !self.awaits(rank).is_empty());
        let mut account =
            format!("no progress for {:.1?}: {}", self.waited, self.describe(cause, &culprits));
        let _strings_never_fail = if cause == Cause::Stalled {
            write!(account, ": {}", list(waiting.map(|rank| self.waiting(rank))))
        } else {
            let others: Vec<usize> = waiting.filter(|rank| !culprits.contains(rank)).collect();
            let ranks = numbered("rank", &others);
            if others.is_empty() {
                Ok(())
            } else {
                write!(
                    account,
                    "; {ranks} {} only waiting",
                    singular_or_plural(&others, "is", "are")
                )
            }
        };
        Fault::new(cause, culprits, account)
    }

    fn describe(&self, cause: Cause, culprits: &[usize]) -> String {
        let ranks = numbered("rank", culprits);
        let verb = |singular, plural| singular_or_plural(culprits, singular, plural);
        match cause {
            Cause::Unresponsive => format!("{ranks} {} answer", verb("doesn't", "don't")),
            Cause::Late => {
                let made = verb("is alive but hasn't", "are alive but haven't");
                let places = culprits.iter().map(|&rank| {
                    let place = self.place(rank);
                    if self.awaits(rank).is_empty() { place } else { format!("{place}, and {}", self.waiting(rank)) }
                });
                format!("{ranks} {made} made the call ({})", list(places))
            }
            _ if culprits.iter().all(|&rank| self.is_updating(rank)) => {
                format!("{ranks} {} update", verb("has not returned from its", "have not returned from their"))
            }
            _ => "all ranks answer, so either they wait for each other or their data is not getting through".into(),
        }
    }

    fn place(&self, rank: usize) -> String {
        match self.census.get(&rank).and_then(|status| status.calls.last()) {
            Some(call) if call.sequence() > 0 => {
                format!("rank {rank}'s last operation was number {}, {call}", call.sequence())
            }
            _ => format!("rank {rank} has called no collective on this group"),
        }
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    let mut items = items.fuse();
    let listed = items.by_ref().take(MAX_LISTED).collect::<Vec<_>>().join("; ");
    match items.count() {
        0 => listed,
        more => format!("{listed}; and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use rankwise_devices::DType;

    use super::*;
    use crate::ReduceOp;
    use crate::kind::Kind;

    fn sum(sequence: u64, count: usize) -> Call {
        Call::new(Kind::AllReduce).of(DType::F32, count).reducing(ReduceOp::Sum).numbered(sequence)
    }

    #[test]
    fn the_first_disagreement_is_shown_and_the_minority_blamed() {
        let calls = [(0, 1024), (1, 1024), (2, 1023), (3, 1024)]
            .map(|(rank, count)| (rank, sum(412, count)));
        let around = [(0, sum(411, 5)), (2, sum(411, 5)), (0, sum(413, 1)), (1, sum(413, 2))];
        let (fault, _) = mismatch(around.into_iter().chain(calls)).unwrap();
        assert_eq!(fault.ranks, [2]);
        assert_eq!(
            fault.account,
            "operation 412: ranks 0-1,3 called all_reduce(sum, f32 x 1024); rank 2 called all_reduce(sum, f32 x 1023)"
        );
        assert_eq!(mismatch(around.into_iter().take(3)), None);
    }

    /// Rank 0 of the members 0 to 2 waits for rank 1 in operation 5.
    fn overdue(answers: &[(usize, u64, &[usize])]) -> (Cause, Vec<usize>) {
        let status = |begun, awaits: &[usize]| {
            Arc::new(Status { begun, awaits: awaits.to_vec(), ..Status::default() })
        };
        let census =
            answers.iter().map(|&(rank, begun, awaits)| (rank, status(begun, awaits))).collect();
        let (call, waited) = (sum(5, 1), Duration::from_secs(1));
        let fault = Overdue {
            witness: 0,
            call,
            waited,
            awaited: &[1],
            members: &[0, 1, 2],
            census: &census,
        }
        .verdict();
        (fault.cause, fault.ranks)
    }

    #[test]
    fn a_deadline_blames_the_end_of_the_chain() {
        let (first, second) = ((0, 6, &[1][..]), (1, 6, &[2][..]));
        assert_eq!(overdue(&[first, second]), (Cause::Unresponsive, vec![2]));
        assert_eq!(overdue(&[first, second, (2, 5, &[])]), (Cause::Late, vec![2]));
        assert_eq!(overdue(&[first, second, (2, 5, &[7])]), (Cause::Unresponsive, vec![7]));
        assert_eq!(overdue(&[first, second, (2, 5, &[7]), (7, 0, &[])]), (Cause::Late, vec![7]));
        assert_eq!(overdue(&[first, second, (2, 5, &[0])]), (Cause::Late, vec![2]));
        assert_eq!(overdue(&[first, second, (2, 6, &[0])]), (Cause::Stalled, vec![1]));
    }
}
