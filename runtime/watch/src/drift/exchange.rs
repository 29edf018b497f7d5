//! A rank's part in comparing hashes: it sends its own to the group's first member, the judge.
//!
//! They travel as memos and not in a collective, so a rank that skips a step holds up nobody.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rankwise_collectives::Brake;

use super::judge::{Judge, Subject, Verdict};
use super::memo::{self, Memo};

/// Past this many that nobody has taken, the oldest goes.
const MAX_VERDICTS: usize = 1 << 12;

/// All of a rank's models share one, since each memo is taken only once. It lasts as long as its
/// group, so that a later model never gets the labels of one whose memos are still on their way.
#[derive(Debug)]
pub(super) struct Exchange {
    brake: Brake,
    members: Vec<usize>,
    judge: Judge,
    verdicts: VecDeque<Verdict>,
    /// How many models have had a tensor of each description.
    namesakes: HashMap<u64, u64>,
    has_warned: bool,
}

impl Exchange {
    /// Nothing for a rank with no peers.
    pub fn of(brake: &Brake) -> Option<Arc<Mutex<Self>>> {
        static ALL: Mutex<Vec<(Brake, Arc<Mutex<Exchange>>)>> = Mutex::new(Vec::new());
        let members = Some(brake.members()).filter(|it| it.len() > 1)?;
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|it| !it.0.members().is_empty());
        if !all.iter().any(|it| it.0 == *brake) {
            let (judge, verdicts, namesakes, has_warned) = Default::default();
            let new =
                Self { brake: brake.clone(), members, judge, verdicts, namesakes, has_warned };
            all.push((brake.clone(), Arc::new(Mutex::new(new))));
        }
        all.iter().find(|it| it.0 == *brake).map(|it| it.1.clone())
    }

    /// Tells apart tensors of one description, by the order in which the rank has met them.
    pub fn number(&mut self, description: u64) -> u64 {
        *self.namesakes.entry(description).and_modify(|it| *it += 1).or_default()
    }

    pub fn has_tensors(&self) -> bool {
        !self.namesakes.is_empty()
    }

    /// True only once.
    pub fn may_warn(&mut self) -> bool {
        !std::mem::replace(&mut self.has_warned, true)
    }

    /// Each pair is a label and a hash.
    pub fn send(&self, step: u64, pairs: &[[u64; 2]]) {
        memo::hashes(step, pairs).for_each(|memo| self.brake.send_memo(self.members[0], memo));
    }

    /// Reads what has come, and on the judge, tells the ranks that differ.
    pub fn step(&mut self) {
        let now = Instant::now();
        for (rank, words) in self.brake.take_memos() {
            match memo::read(&words) {
                Some(Memo::Hashes(step, pairs)) => {
                    for &[label, hash] in pairs {
                        self.judge.note(now, rank, Subject { step, label }, hash);
                    }
                }
                Some(Memo::Verdict(verdict)) => {
                    self.verdicts.drain(..self.verdicts.len().saturating_sub(MAX_VERDICTS - 1));
                    self.verdicts.push_back(verdict);
                }
                None => {}
            }
        }
        for verdict in self.judge.step(now, self.members.len()) {
            self.brake.send_memo(verdict.odd[0], memo::verdict(&verdict));
        }
    }

    /// Takes the verdicts on this rank that `recognise` knows.
    pub fn take<T>(&mut self, recognise: impl Fn(Subject) -> Option<T>) -> Vec<(Verdict, T)> {
        let mut taken = Vec::new();
        self.verdicts.retain(|verdict| {
            let known = recognise(verdict.subject).map(|it| taken.push((verdict.clone(), it)));
            known.is_none()
        });
        taken
    }
}
