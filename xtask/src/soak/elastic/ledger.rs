//! What the processes have said about each step, and the checks of that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

const TOLERANCE: f64 = 1e-8;

#[derive(Clone, Debug, Deserialize)]
pub struct Step {
    pub step: u64,
    /// None on a newcomer, which replays the step.
    pub members: Option<usize>,
    samples: u64,
    weights: Vec<u64>,
    /// A hash of all results so far, and of who computed them.
    history: u64,
}

#[derive(Debug, Default)]
pub struct Ledger {
    all: Vec<Step>,
    /// Each process's last step. If it is lost just then, the others may complete that step again.
    last: BTreeMap<usize, Step>,
    /// For each step, the history that a process has gone on from, and that process.
    kept: BTreeMap<u64, (u64, usize)>,
    final_state: Option<u64>,
}

impl Ledger {
    pub fn latest(&self) -> u64 {
        self.kept.last_key_value().map_or(0, |(step, _)| *step)
    }

    pub fn last_of(&self, process: usize) -> Option<&Step> {
        self.last.get(&process)
    }

    pub fn stepped(&mut self, process: usize, step: Step) -> Result<()> {
        self.all.push(step.clone());
        let number = step.step;
        self.last.insert(process, step).map_or(Ok(()), |last| {
            ensure!(number == last.step + 1, "{process} went from step {} to {number}", last.step);
            self.keep(process, &last)
        })
    }

    pub fn loaded(&mut self, process: usize) {
        self.last.remove(&process);
    }

    pub fn finished(&mut self, process: usize, state: u64) -> Result<()> {
        ensure!(*self.final_state.get_or_insert(state) == state, "{process} ends in another state");
        self.last.remove(&process).map_or(Ok(()), |last| self.keep(process, &last))
    }

    fn keep(&mut self, process: usize, &Step { step, history, .. }: &Step) -> Result<()> {
        let (theirs, other) = *self.kept.entry(step).or_insert((history, process));
        ensure!(theirs == history, "{other} and {process} went on from two results of step {step}");
        Ok(())
    }

    /// Returns how far a weight has been from the `undisturbed` run's.
    pub fn compare(&self, undisturbed: &[Step]) -> Result<f64> {
        let mut greatest = 0f64;
        for Step { step, samples, weights, .. } in &self.all {
            let right = undisturbed.get(*step as usize - 1).context("a step after the last")?;
            ensure!(*samples == right.samples, "step {step} had other samples");
            for (&ours, &theirs) in weights.iter().zip(&right.weights) {
                let error = (f64::from_bits(ours) - f64::from_bits(theirs)).abs();
                ensure!(error <= TOLERANCE, "a weight is off by {error:e} at step {step}");
                greatest = greatest.max(error);
            }
        }
        Ok(greatest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(step: u64, history: u64) -> Step {
        Step { step, members: Some(1), samples: step, weights: vec![1f64.to_bits()], history }
    }

    #[test]
    fn two_results_are_a_split_only_if_both_are_gone_on_from() {
        let mut ledger = Ledger::default();
        for (process, number, history) in [(0, 1, 10), (1, 1, 11), (2, 1, 12), (0, 2, 20)] {
            ledger.stepped(process, step(number, history)).unwrap();
        }
        ledger.loaded(1);
        ledger.stepped(1, step(2, 20)).unwrap();
        let split = ledger.stepped(2, step(2, 20)).unwrap_err();
        assert_eq!(split.to_string(), "0 and 2 went on from two results of step 1");
        assert!(ledger.stepped(0, step(4, 40)).is_err());
        ledger.finished(1, 7).unwrap();
        assert!(ledger.finished(0, 8).is_err());
    }

    #[test]
    fn other_samples_and_weights_are_found() {
        let mut ledger = Ledger::default();
        ledger.stepped(0, step(1, 0)).unwrap();
        assert_eq!(ledger.compare(&[step(1, 5)]).unwrap(), 0.0);
        assert!(ledger.compare(&[Step { samples: 9, ..step(1, 0) }]).is_err());
        for weight in [1.0 + 2e-8, f64::NAN] {
            assert!(
                ledger.compare(&[Step { weights: vec![weight.to_bits()], ..step(1, 0) }]).is_err()
            );
        }
    }
}
