//! What must hold, judged from what each rank's program was told.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::plan::Plan;
use crate::membership::notice::Fault;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Violation {
    /// Two ranks left one group with different members for the next.
    TwoSides {
        group: u64,
        one: Arc<[usize]>,
        other: Arc<[usize]>,
    },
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
    /// The last group that it asked to shrink, and the last that it closed.
    pub(super) shrank: Option<u64>,
    pub(super) closed: Option<u64>,
    pub(super) has_ended: bool,
    pub(super) has_succeeded: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Checker {
    pub(super) outcomes: Vec<Outcome>,
    /// The members of each group. A group's id is the number of shrinks that led to it.
    pub(super) groups: BTreeMap<u64, Arc<[usize]>>,
}

impl Checker {
    pub(super) fn new(size: usize) -> Self {
        let groups = BTreeMap::from([(0, (0..size).collect())]);
        Self { outcomes: vec![Outcome::default(); size], groups }
    }

    /// A rank has been told who goes on from `group`, with or without it.
    pub(super) fn decide(&mut self, group: u64, survivors: Arc<[usize]>) -> Result<(), Violation> {
        if let Some(one) = self.groups.get(&(group + 1)) {
            let (one, other) = (one.clone(), survivors);
            return if one == other {
                Ok(())
            } else {
                Err(Violation::TwoSides { group, one, other })
            };
        }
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
            if !outcome.has_succeeded {
                return Err(Violation::LeftBehind { rank });
            }
        }
        Ok(())
    }
}
