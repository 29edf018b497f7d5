//! What must hold, judged from what each rank's program was told.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::plan::{LARGER, Plan};
use crate::Cause;
use crate::membership::notice::{Decision, Fault};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Violation {
    /// Two ranks left one group with different members for the next.
    TwoSides {
        group: u64,
        one: Decision,
        other: Decision,
    },
    /// A rank went on from the larger group, though the members have not decided to grow.
    Uninvited,
    /// The survivors are no majority of the members that were still there.
    Minority {
        group: u64,
        survivors: Arc<[usize]>,
        present: usize,
    },
    /// A survivor had not asked to be one.
    Unasked {
        group: u64,
        rank: usize,
    },
    /// With one fault, a rank that was not to blame named another, or none.
    WrongBlame {
        rank: usize,
        fault: Option<Fault>,
    },
    /// With one fault, a rank was not shown a late rank's stack, or the site of a mismatched call.
    NoEvidence {
        rank: usize,
        fault: Fault,
    },
    /// With one fault, a rank that was not to blame didn't get to the end.
    LeftBehind {
        rank: usize,
    },
    /// A rank that is neither dead nor frozen waits for ever.
    Stuck {
        rank: usize,
    },
    Panicked,
}

/// What is known of one rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Outcome {
    pub(super) first_fault: Option<Fault>,
    /// The stack that came with it, which is its rank's number.
    pub(super) first_stack: Option<Arc<str>>,
    /// The last group that it asked to shrink, and the last that it closed.
    pub(super) shrank: Option<u64>,
    pub(super) closed: Option<u64>,
    pub(super) has_ended: bool,
    pub(super) has_succeeded: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Checker {
    pub(super) outcomes: Vec<Outcome>,
    /// The members of each group. A group's id is one more than that of the group that shrank.
    pub(super) groups: BTreeMap<u64, Arc<[usize]>>,
    pub(super) decisions: BTreeMap<u64, Decision>,
}

impl Checker {
    pub(super) fn new(&Plan { size, newcomers, .. }: &Plan) -> Self {
        let groups = [(0, (0..size - newcomers).collect()), (LARGER, (0..size).collect())].into();
        Self { outcomes: vec![Outcome::default(); size], groups, decisions: BTreeMap::new() }
    }

    pub(super) fn has_grown(&self) -> bool {
        self.decisions.get(&0).is_some_and(|decision| decision.grows)
    }

    /// A rank has been told who goes on from `group`, with or without it.
    pub(super) fn decide(&mut self, group: u64, other: Decision) -> Result<(), Violation> {
        if let Some(one) = self.decisions.get(&group).cloned() {
            return (one == other).then_some(()).ok_or(Violation::TwoSides { group, one, other });
        }
        if group >= LARGER && !self.has_grown() {
            return Err(Violation::Uninvited);
        }
        let survivors = other.survivors.clone();
        self.decisions.insert(group, other);
        let outcomes = self.groups[&group].iter().map(|&rank| &self.outcomes[rank]);
        let present = outcomes.filter(|it| !it.has_ended && it.closed < Some(group)).count();
        if 2 * survivors.len() <= present {
            return Err(Violation::Minority { group, survivors, present });
        }
        if let Some(&rank) = survivors.iter().find(|&&it| self.outcomes[it].shrank != Some(group)) {
            return Err(Violation::Unasked { group, rank });
        }
        self.groups.insert(group + 1, survivors);
        Ok(())
    }

    /// Once nothing more happens.
    pub(super) fn check_blame(&self, plan: &Plan) -> Result<(), Violation> {
        let Some(culprits) = &plan.culprits else { return Ok(()) };
        for (rank, outcome) in
            self.outcomes.iter().enumerate().filter(|it| !culprits.contains(&it.0))
        {
            let named = outcome.first_fault.iter().flat_map(|fault| fault.ranks.iter().copied());
            if !named.eq(culprits.clone()) {
                return Err(Violation::WrongBlame { rank, fault: outcome.first_fault.clone() });
            }
            let lacks_evidence = |fault: &Fault| match fault.cause {
                Cause::Late => outcome.first_stack.as_deref() != Some(&fault.ranks[0].to_string()),
                Cause::Mismatch => fault.calls.iter().all(|side| side.ranks != fault.ranks),
                _ => false,
            };
            if let Some(fault) = outcome.first_fault.clone().filter(lacks_evidence) {
                return Err(Violation::NoEvidence { rank, fault });
            }
            if !outcome.has_succeeded {
                return Err(Violation::LeftBehind { rank });
            }
        }
        Ok(())
    }
}
