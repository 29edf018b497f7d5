//! Compares the ranks' hashes, and finds the minority. It has no I/O and no clock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

/// How many of the judge's steps, and how long, ranks that differ wait for the votes of the rest.
const PATIENCE: (u64, Duration) = (4, Duration::from_millis(100));
/// After both of these, nobody else is expected to have that tensor.
const LIFETIME: (u64, Duration) = (16, Duration::from_secs(2));
const MAX_SUBJECTS: usize = 1 << 20;

/// A part of a tensor at one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Subject {
    pub step: u64,
    pub label: u64,
}

/// What the lowest rank outside the largest set of equal hashes is told.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Verdict {
    pub subject: Subject,
    /// That set, in order. In a tie it is the one with the lowest rank.
    pub usual: Vec<usize>,
    /// The others, in order.
    pub odd: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Birth(u64, Instant);

#[derive(Debug, Default)]
pub(super) struct Judge {
    hashes: HashMap<Subject, Vec<(usize, u64)>>,
    /// The oldest first.
    subjects: VecDeque<(Birth, Subject)>,
    disputes: Vec<(Birth, Subject)>,
    steps: u64,
}

impl Judge {
    pub fn note(&mut self, now: Instant, rank: usize, subject: Subject, hash: u64) {
        let birth = Birth(self.steps, now);
        if !self.hashes.contains_key(&subject) {
            if self.subjects.len() == MAX_SUBJECTS {
                return;
            }
            self.subjects.push_back((birth, subject));
        }
        let hashes = self.hashes.entry(subject).or_default();
        // A program may compare a step twice, before and after a change.
        if hashes.iter().any(|it| it.0 == rank) {
            return;
        }
        let differs = hashes.first().is_some_and(|first| first.1 != hash);
        if differs && hashes.iter().all(|it| it.1 == hashes[0].1) {
            self.disputes.push((birth, subject));
        }
        hashes.push((rank, hash));
    }

    /// Ends one of the judge's own steps, in a group of `size`.
    pub fn step(&mut self, now: Instant, size: usize) -> Vec<Verdict> {
        self.steps += 1;
        let Self { hashes, subjects, disputes, steps } = self;
        let is_past = |birth: Birth, (count, time): (u64, Duration)| {
            *steps - birth.0 >= count && now - birth.1 >= time
        };
        let ripe = disputes.extract_if(.., |(birth, subject)| {
            let is_oldest = subjects.front().is_some_and(|it| is_past(it.0, LIFETIME));
            is_oldest || is_past(*birth, PATIENCE) || hashes[subject].len() >= size
        });
        let verdicts = Vec::from_iter(ripe.map(|(_, subject)| decide(subject, &hashes[&subject])));
        while let Some(&(birth, subject)) = subjects.front()
            && (hashes[&subject].len() >= size || is_past(birth, LIFETIME))
        {
            subjects.pop_front();
            hashes.remove(&subject);
        }
        verdicts
    }
}

fn decide(subject: Subject, hashes: &[(usize, u64)]) -> Verdict {
    let mut hashes = hashes.to_vec();
    hashes.sort_unstable();
    let mut counts = BTreeMap::<u64, usize>::new();
    hashes.iter().for_each(|it| *counts.entry(it.1).or_default() += 1);
    let common = hashes.iter().rev().max_by_key(|it| counts[&it.1]).map(|it| it.1);
    let ranks = |is_usual| {
        hashes.iter().filter(|it| (Some(it.1) == common) == is_usual).map(|it| it.0).collect()
    };
    Verdict { subject, usual: ranks(true), odd: ranks(false) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUBJECT: Subject = Subject { step: 4, label: 7 };

    fn sides(verdicts: Vec<Verdict>) -> Vec<[Vec<usize>; 2]> {
        verdicts.into_iter().map(|it| [it.usual, it.odd]).collect()
    }

    #[test]
    fn the_minority_is_named_once_all_have_spoken() {
        let (mut judge, now) = (Judge::default(), Instant::now());
        judge.note(now, 0, SUBJECT, 5);
        judge.note(now, 2, SUBJECT, 6);
        assert!(judge.step(now, 3).is_empty());
        judge.note(now, 1, SUBJECT, 6);
        assert_eq!(sides(judge.step(now, 3)), [[vec![1, 2], vec![0]]]);
        assert!(judge.step(now, 3).is_empty() && judge.hashes.is_empty());
    }

    #[test]
    fn ranks_without_the_tensor_are_not_waited_for_long() {
        let (mut judge, now) = (Judge::default(), Instant::now());
        judge.note(now, 3, SUBJECT, 5);
        judge.note(now, 1, SUBJECT, 6);
        judge.note(now, 2, Subject { step: 8, ..SUBJECT }, 9);
        assert!((0..100).all(|_| judge.step(now, 4).is_empty()));
        assert_eq!(sides(judge.step(now + PATIENCE.1, 4)), [[vec![1], vec![3]]]);
        assert!(judge.step(now + LIFETIME.1, 4).is_empty() && judge.hashes.is_empty());
    }

    #[test]
    fn a_late_vote_is_heard_and_a_second_one_is_not() {
        let (mut judge, now) = (Judge::default(), Instant::now());
        judge.note(now, 0, SUBJECT, 5);
        judge.note(now, 0, SUBJECT, 6);
        assert!((0..100).all(|_| judge.step(now, 3).is_empty()));
        judge.note(now + LIFETIME.1, 1, SUBJECT, 6);
        assert_eq!(sides(judge.step(now + LIFETIME.1, 3)), [[vec![0], vec![1]]]);
    }
}
