//! The first hit stops every rank with the same finding.

use std::path::PathBuf;

use rankwise_collectives::Claim;
use rankwise_devices::{Device, Tensor, TensorRef};

use crate::dump;
use crate::error::Error;
use crate::finding::{Finding, SavedTensor};
use crate::membership::Membership;
use crate::operation::Operation;
use crate::rule::Rule;
use crate::source::Sources;

/// More would not fit the notice that tells the other ranks.
const MAX_TOLD: usize = 4;

/// A finding that has yet to be saved, and weighed against the other ranks'.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub finding: Finding,
    /// The place in the step. It means the same on all ranks.
    pub place: u64,
    file: String,
    line: u32,
    values: Vec<Option<Tensor>>,
}

impl Candidate {
    pub fn new(step: u64, place: u64, node: String, kind: &str, at: (&str, u32, u32)) -> Self {
        let (file, line, column) = at;
        let finding = Finding::new(step, node, kind, format!("{file}:{line}:{column}"));
        Self { finding, place, file: file.into(), line, values: Vec::new() }
    }

    pub fn of(step: u64, operation: &Operation<'_>) -> Self {
        let Operation { owner, kind, phase, file, line, place, .. } = *operation;
        // Of a sharded parameter only one rank sees the NaN, and the others what it leads to.
        let place = place.min(u64::MAX >> 3) * 2 + u64::from(!phase.is_given());
        let mut candidate = Self::new(step, place, owner.into(), kind, (file, line, 0));
        candidate.finding.location = format!("{file}:{line}");
        candidate.finding.phase = Some(phase);
        candidate
    }

    pub fn add(
        &mut self,
        name: String,
        element_type: String,
        shape: &[usize],
        value: Option<Tensor>,
    ) {
        let shape = shape.to_vec();
        self.finding.tensors.push(SavedTensor { name, element_type, shape, file: None });
        self.values.push(value);
    }

    pub fn add_copy(&mut self, name: String, tensor: TensorRef<'_>, limit: usize) {
        let fits = tensor.element_type().bytes(tensor.layout().len()).is_some_and(|it| it <= limit);
        let copy = fits.then(|| tensor.to_tensor(&Device::cpu()).ok()).flatten();
        self.add(name, tensor.element_type().to_string(), tensor.shape(), copy);
    }

    pub fn because(mut self, rule: &Rule, what: String) -> Self {
        (self.finding.watch, self.finding.deed) = (rule.text.clone(), what);
        self
    }
}

/// What watching a graph and watching reports have in common.
#[derive(Clone, Debug)]
pub(crate) struct Stopper {
    pub rules: Vec<Rule>,
    pub folder: PathBuf,
    pub limit: usize,
    pub member: Membership,
}

impl Stopper {
    /// Saves the candidate, stops the job, and returns the earliest finding of any rank.
    pub fn stop(&self, candidate: Candidate) -> Error {
        let Candidate { mut finding, place, file, line, values } = candidate;
        let precedence = [finding.step, place];
        finding.code = Sources::default().line(&file, line);
        finding.rank = self.member.rank;
        let Some(brake) = &self.member.brake else {
            dump::save(&mut finding, &values, &self.folder, self.limit);
            return finding.into();
        };
        finding.host = brake.host().into();
        // Saved before anyone is told, since a launcher ends all ranks when the first fails.
        if brake.first_claim().is_none_or(|first| (precedence, finding.rank) <= first) {
            dump::save(&mut finding, &values, &self.folder, self.limit);
        } else {
            finding.unsaved = Some("another rank had an earlier finding".into());
        }
        let mut told = finding.clone();
        told.tensors.truncate(MAX_TOLD);
        told.numbers.truncate(MAX_TOLD);
        let details = serde_json::to_string(&told).unwrap_or_default();
        match brake.stop(Claim::new(precedence, told.to_string(), details)).and_then(read) {
            Some(earlier) if earlier.rank != finding.rank => {
                dump::discard(&mut finding);
                earlier.into()
            }
            _ => finding.into(),
        }
    }

    /// The finding for which another rank has stopped the job.
    pub fn verdict(&self) -> Option<Error> {
        self.member.brake.as_ref()?.verdict().and_then(read).map(Error::from)
    }

    /// Stops if another rank has a finding from before `step`, even if no collective tells this one.
    pub fn stop_if_claimed(&self, step: u64) -> Result<(), Error> {
        let Some(brake) = &self.member.brake else { return Ok(()) };
        let Some(([claimed, _], _)) = brake.first_claim() else { return Ok(()) };
        if claimed < step {
            brake.stop(Claim::new([u64::MAX; 2], String::new(), String::new()));
        }
        self.verdict().map_or(Ok(()), Err)
    }
}

fn read(claim: Claim) -> Option<Finding> {
    serde_json::from_str(&claim.details).ok()
}
