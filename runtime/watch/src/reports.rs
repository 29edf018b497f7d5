//! Watches the tensors that a probe reports.
//!
//! An operation's NaN has its origin from the [`Trail`]. A bare report has no edges to follow. So its
//! NaN is put down to the first infinity since the last step that had none, if there is one, leaving
//! out those that look like masks or have long been harmless.

use std::collections::HashMap;

use rankwise_collectives::warn;
use rankwise_devices::{Device, Tensor};

use crate::error::Error;
use crate::inspector::Report;
use crate::numbers::{NonFinite, find_non_finite};
use crate::operation::{Operation, Phase};
use crate::rule::{Rule, first_hit};
use crate::stop::{Candidate, Stopper};
use crate::trail::Trail;

/// An infinity that has been there for this many steps in a row is taken to be meant.
const HARMLESS_STEPS: u64 = 4;
const MAX_SUSPECTS: usize = 4;

#[derive(Debug, Default)]
struct Known {
    /// It had negative infinities, and only those, the first time.
    is_mask: bool,
    /// The first and the last of the steps in a row in which it has not been finite.
    tainted: Option<(u64, u64)>,
    previous: Option<Tensor>,
}

#[derive(Debug)]
pub(crate) struct ReportWatch {
    pub stopper: Stopper,
    known: HashMap<String, Known>,
    place: u64,
    /// The earliest first.
    suspects: Vec<Candidate>,
    has_infinity: bool,
    has_stepped: bool,
    has_operations: bool,
}

impl ReportWatch {
    pub fn new(stopper: Stopper) -> Self {
        let (known, place, suspects, has_infinity, has_stepped, has_operations) =
            Default::default();
        Self { stopper, known, place, suspects, has_infinity, has_stepped, has_operations }
    }

    /// In its first step it learns the names, to warn of a target that covers none.
    pub fn wants_finite(&self) -> bool {
        self.stopper.rules.iter().any(|rule| {
            !rule.condition.is_about_non_finite() || rule.target.is_some() && !self.has_stepped
        })
    }

    pub fn report(&mut self, step: u64, report: &Report<'_>, trail: &Trail) -> Result<(), Error> {
        self.place += 1;
        self.has_operations |= report.operation.is_some();
        let is_new = !self.known.contains_key(report.name);
        if is_new {
            self.known.insert(report.name.into(), Known::default());
        }
        match report.operation {
            Some(operation) => self.follow(report, operation, trail)?,
            None => self.guess(step, report, is_new)?,
        }
        self.measure(step, report, is_new)
    }

    /// A report as a finding about its own value.
    fn suspect(&self, step: u64, report: &Report<'_>) -> Candidate {
        let Report { name, tensor, location: at, operation, .. } = *report;
        let at = (at.file(), at.line(), at.column());
        let mut candidate = match operation {
            Some(operation) => Candidate::of(step, operation),
            None => Candidate::new(step, self.place, name.into(), Report::KIND, at),
        };
        candidate.add_copy(name.into(), tensor, self.stopper.limit);
        candidate
    }

    fn follow(
        &self,
        report: &Report<'_>,
        operation: &Operation<'_>,
        trail: &Trail,
    ) -> Result<(), Error> {
        let Some(blame) = report.blame else { return Ok(()) };
        let names = [Some(report.name), trail.origin_of(report.name)].into_iter().flatten();
        // A module answers for its backward pass too.
        let names = names.flat_map(|it| [it, it.trim_start_matches("gradients/")]);
        let rule = self.stopper.rules.iter().find(|rule| {
            rule.condition.is_hit_by(blame.effect) && names.clone().any(|it| rule.covers_module(it))
        });
        let Some((rule, mut candidate)) = rule.and_then(|it| Some((it, trail.accuse(operation)?)))
        else {
            return Ok(());
        };
        candidate.finding.watch.clone_from(&rule.text);
        Err(self.stopper.stop(candidate))
    }

    /// Looks for the origin of a NaN with no edges to follow.
    fn guess(&mut self, step: u64, report: &Report<'_>, is_new: bool) -> Result<(), Error> {
        let (Report { name, tensor, .. }, rules) = (*report, &self.stopper.rules);
        let covering =
            rules.iter().filter(|it| it.condition.is_about_non_finite() && it.covers(name));
        let non_finite = covering
            .clone()
            .next()
            .map_or(Ok(NonFinite::default()), |_| find_non_finite(tensor))?;
        let Some(known) = self.known.get_mut(name) else { return Ok(()) };
        known.is_mask |= is_new && non_finite == NonFinite::NEGATIVE;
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
                let candidate = match std::mem::take(&mut self.suspects).into_iter().next() {
                    Some(earlier) => {
                        let cause = format!(
                            "{}, before a NaN in {name} at step {step}",
                            earlier.finding.deed
                        );
                        earlier.because(rule, cause)
                    }
                    None => self.suspect(step, report).because(rule, first),
                };
                return Err(self.stopper.stop(candidate));
            }
            let is_known = self.suspects.iter().any(|it| it.finding.node == name);
            let is_wanted =
                !(non_finite.nan || is_harmless || is_known) && self.suspects.len() < MAX_SUSPECTS;
            if let Some(rule) = covering.clone().next().filter(|_| is_wanted) {
                self.suspects.push(self.suspect(step, report).because(rule, first));
            }
        }
        Ok(())
    }

    /// Checks the thresholds and the changes.
    fn measure(&mut self, step: u64, report: &Report<'_>, is_new: bool) -> Result<(), Error> {
        let Report { name, tensor, operation, blame, .. } = *report;
        let applies = |rule: &&Rule| match operation {
            None => {
                rule.measures(name, tensor) && (is_new || !rule.condition.is_about_initialization())
            }
            Some(it) => {
                measures(rule, it, is_new)
                    && blame
                        .is_none_or(|it| !it.is_expected || it.non_finite == NonFinite::NEGATIVE)
            }
        };
        let mut rules = Vec::from_iter(self.stopper.rules.iter().filter(applies));
        let keeps = rules.iter().any(|rule| rule.condition.is_about_change());
        if operation.is_some_and(|it| it.phase == Phase::Parameter) {
            rules.retain(|rule| !rule.condition.is_about_change());
        }
        let previous = self.known.get(name).and_then(|it| it.previous.as_ref()).map(Tensor::as_ref);
        if let Some((rule, mut cause)) = first_hit(&rules, tensor, previous)? {
            let mut candidate = self.suspect(step, report);
            if let Some(operation) = operation {
                cause += match operation.phase {
                    Phase::Forward => " in its output",
                    Phase::Backward | Phase::Gradient => " in its gradient",
                    Phase::Update => " after the optimiser's step",
                    _ => "",
                };
                if let Some(previous) = previous.filter(|_| rule.condition.is_about_change()) {
                    candidate.add_copy(format!("{name} before"), previous, self.stopper.limit);
                }
            }
            return Err(self.stopper.stop(candidate.because(rule, cause)));
        }
        if let Some(known) = self.known.get_mut(name).filter(|_| keeps) {
            known.previous = Some(tensor.to_tensor(&Device::cpu())?);
        }
        Ok(())
    }

    pub fn end_step(&mut self, step: u64) -> Result<(), Error> {
        self.place = 0;
        if !std::mem::take(&mut self.has_infinity) {
            self.suspects.clear();
        }
        let is_first = !std::mem::replace(&mut self.has_stepped, true);
        for rule in self.stopper.rules.iter().filter(|it| is_first && it.target.is_some()) {
            if !self.known.keys().any(|name| rule.covers_module(name)) {
                let what = if self.has_operations { "module or parameter" } else { "report" };
                warn(format_args!("the watch {:?} covers no {what} of step {step}", rule.text));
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

/// Whether a threshold or a condition on change applies to an operation's tensor.
fn measures(rule: &Rule, operation: &Operation<'_>, is_new: bool) -> bool {
    let condition = &rule.condition;
    let is_due = match operation.phase {
        Phase::Parameter => is_new || !condition.is_about_initialization(),
        Phase::Update => !condition.is_about_initialization(),
        // These are reported only to explain a NaN.
        Phase::Buffer | Phase::Intermediate | Phase::Reduction => false,
        _ => !condition.is_about_change() && !condition.is_about_initialization(),
    };
    // The scale would decide the outcome, and it changes all the time.
    let is_plain = operation.loss_scale.is_none() && !condition.is_about_non_finite();
    is_due && is_plain && rule.covers_module(operation.name)
}
