//! Watches the tensors that a probe reports.
//!
//! There are no edges to follow. So a NaN is put down to the first infinity since the last step
//! that had none, if there is one, leaving out those that look like masks or have long been harmless.

use std::collections::HashMap;

use rankwise_collectives::warn;
use rankwise_devices::{Device, Tensor};

use crate::error::Error;
use crate::inspector::Report;
use crate::numbers::{NonFinite, find_non_finite};
use crate::rule::{Rule, first_hit};
use crate::stop::{Candidate, Stopper};

/// An infinity that has been there for this many steps in a row is taken to be meant.
const HARMLESS_STEPS: u64 = 4;
const MAX_SUSPECTS: usize = 4;

#[derive(Debug)]
struct Known {
    /// It had negative infinities, and only those, the first time.
    is_mask: bool,
    /// The first and the last of the steps in a row in which it has not been finite.
    tainted: Option<(u64, u64)>,
    previous: Option<Tensor>,
}

#[derive(Debug)]
pub(crate) struct ReportWatch {
    stopper: Stopper,
    known: HashMap<String, Known>,
    place: u64,
    /// The earliest first.
    suspects: Vec<Candidate>,
    has_infinity: bool,
}

impl ReportWatch {
    pub fn new(stopper: Stopper) -> Self {
        Self { stopper, known: HashMap::new(), place: 0, suspects: Vec::new(), has_infinity: false }
    }

    pub fn report(&mut self, step: u64, report: &Report<'_>) -> Result<(), Error> {
        let Report { name, tensor, location: at, .. } = *report;
        self.place += 1;
        let (rules, place, limit) = (&self.stopper.rules, self.place, self.stopper.limit);
        let suspect = || {
            let at = (at.file(), at.line(), at.column());
            let mut candidate = Candidate::new(step, place, name.into(), Report::KIND, at);
            candidate.add_copy(name.into(), tensor, limit);
            candidate
        };
        let covering =
            rules.iter().filter(|it| it.condition.is_about_non_finite() && it.covers(name));
        let non_finite = covering
            .clone()
            .next()
            .map_or(Ok(NonFinite::default()), |_| find_non_finite(tensor))?;
        let is_new = !self.known.contains_key(name);
        if is_new {
            self.known.insert(
                name.into(),
                Known { is_mask: non_finite == NonFinite::NEGATIVE, tainted: None, previous: None },
            );
        }
        let Some(known) = self.known.get_mut(name) else { return Ok(()) };

        if non_finite.any() && !(known.is_mask && non_finite == NonFinite::NEGATIVE) {
            let since = known.tainted.filter(|it| it.1 + 1 >= step).map_or(step, |it| it.0);
            known.tainted = Some((since, step));
            let is_harmless = step - since >= HARMLESS_STEPS;
            self.has_infinity |= !is_harmless;
            if is_harmless {
                self.suspects.retain(|it| it.finding.node != name);
            }
            let first = format!("was the first report with {}", non_finite.name());
            if let Some(rule) = covering.clone().find(|rule| rule.condition.is_hit_by(non_finite)) {
                let candidate = match self.suspects.drain(..).next() {
                    Some(earlier) => {
                        let cause = format!(
                            "{}, before a NaN in {name} at step {step}",
                            earlier.finding.deed
                        );
                        earlier.because(rule, cause)
                    }
                    None => suspect().because(rule, first),
                };
                return Err(self.stopper.stop(candidate));
            }
            let is_known = self.suspects.iter().any(|it| it.finding.node == name);
            let is_wanted =
                !(non_finite.nan || is_harmless || is_known) && self.suspects.len() < MAX_SUSPECTS;
            if let Some(rule) = covering.clone().next().filter(|_| is_wanted) {
                self.suspects.push(suspect().because(rule, first));
            }
        }

        let is_due = |rule: &&Rule| is_new || !rule.condition.is_about_initialization();
        let rules =
            Vec::from_iter(rules.iter().filter(is_due).filter(|it| it.measures(name, tensor)));
        let previous = known.previous.as_ref().map(Tensor::as_ref);
        if let Some((rule, cause)) = first_hit(&rules, tensor, previous)? {
            return Err(self.stopper.stop(suspect().because(rule, cause)));
        }
        if rules.iter().any(|rule| rule.condition.is_about_change()) {
            known.previous = Some(tensor.to_tensor(&Device::cpu())?);
        }
        Ok(())
    }

    pub fn end_step(&mut self, step: u64) -> Result<(), Error> {
        self.place = 0;
        if !std::mem::take(&mut self.has_infinity) {
            self.suspects.clear();
        }
        for rule in self.stopper.rules.iter().filter(|_| step == 1) {
            if !self.known.keys().any(|name| rule.covers(name)) {
                warn(format_args!("the watch {:?} covers no report of step 1", rule.text));
            }
        }
        // Another rank has met a NaN, which this rank's infinity may have caused.
        let claimed = self.stopper.member.brake.as_ref().and_then(|it| Some(it.first_claim()?.0));
        if self.suspects.first().is_some_and(|it| claimed >= Some([it.finding.step, it.place])) {
            return Err(self.stopper.stop(self.suspects.remove(0)));
        }
        self.stopper.stop_if_claimed(step + 1)
    }
}
