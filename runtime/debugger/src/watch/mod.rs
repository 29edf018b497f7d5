//! Watching with no server: the first hit stops every rank with the same finding.

mod dump;
mod finding;
mod graph;
mod reports;
mod rule;

use std::path::PathBuf;

use rankwise_collectives::Claim;
use rankwise_devices::{Device, Tensor, TensorRef};

pub use self::finding::{Finding, SavedTensor};
pub(crate) use self::graph::GraphWatch;
pub(crate) use self::reports::ReportWatch;
pub(crate) use self::rule::{Rule, parse};
use crate::condition::Condition;
use crate::membership::Membership;
use crate::numbers::Flaws;
use crate::source::Sources;
use crate::{Error, Options};

/// More would not fit the notice that tells the other ranks.
const MAX_TOLD: usize = 4;

/// A finding that has yet to be saved, and weighed against the other ranks'.
#[derive(Debug)]
struct Suspicion {
    finding: Finding,
    /// The place in the step. It means the same on all ranks.
    place: u64,
    file: String,
    line: u32,
    values: Vec<Option<Tensor>>,
}

impl Suspicion {
    fn new(step: u64, place: u64, node: String, kind: &str, at: (&str, u32, u32)) -> Self {
        let (file, line, column) = at;
        let finding = Finding::new(step, node, kind, format!("{file}:{line}:{column}"));
        Self { finding, place, file: file.into(), line, values: Vec::new() }
    }

    fn add(&mut self, name: String, element_type: String, shape: &[usize], value: Option<Tensor>) {
        let shape = shape.to_vec();
        self.finding.tensors.push(SavedTensor { name, element_type, shape, file: None });
        self.values.push(value);
    }

    fn add_copy(&mut self, name: String, tensor: TensorRef<'_>, limit: usize) {
        let fits = tensor.element_type().bytes(tensor.layout().len()).is_some_and(|it| it <= limit);
        let copy = fits.then(|| tensor.to_tensor(&Device::cpu()).ok()).flatten();
        self.add(name, tensor.element_type().to_string(), tensor.shape(), copy);
    }

    fn because(mut self, rule: &Rule, deed: String) -> Self {
        (self.finding.watch, self.finding.deed) = (rule.text.clone(), deed);
        self
    }
}

/// What watching a graph and watching reports have in common.
#[derive(Clone, Debug)]
pub(crate) struct Watch {
    rules: Vec<Rule>,
    folder: PathBuf,
    limit: usize,
    member: Membership,
}

impl Watch {
    pub fn new(rules: &[Rule], options: &Options, member: Membership) -> Option<Self> {
        let (folder, limit) = (options.folder.clone(), options.dump_limit);
        (!rules.is_empty()).then(|| Self { rules: rules.to_vec(), folder, limit, member })
    }

    /// Saves the suspicion, stops the job, and returns the earliest finding of any rank.
    fn stop(&self, suspicion: Suspicion) -> Error {
        let Suspicion { mut finding, place, file, line, values } = suspicion;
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
    fn verdict(&self) -> Option<Error> {
        self.member.brake.as_ref()?.verdict().and_then(read).map(Error::from)
    }

    /// Stops if another rank has a finding from before `step`, even if no collective tells this one.
    fn heed(&self, step: u64) -> Result<(), Error> {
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

/// The first of `rules` that a tensor's statistics hit, and how. A `-inf` is taken for a mask.
fn first_hit<'a>(
    rules: &[&'a Rule],
    tensor: TensorRef<'_>,
    previous: Option<TensorRef<'_>>,
) -> Result<Option<(&'a Rule, String)>, Error> {
    if rules.is_empty() {
        return Ok(None);
    }
    let statistics = Condition::gather(rules.iter().map(|it| &it.condition), tensor, previous)?;
    if let flaws @ (Flaws { nan: true, .. } | Flaws { positive: true, .. }) = statistics.flaws() {
        return Ok(Some((rules[0], format!("has {}, so it can't be compared", flaws.name()))));
    }
    Ok(rules.iter().find_map(|&rule| {
        let judged = rule.condition.judge(&statistics)?;
        let deed = judged.params.iter().find(|it| it.hit).map_or("has not changed".into(), |hit| {
            let measure = hit.name.rsplit_once('_').map_or("", |it| it.0);
            format!("has {measure} {:?}", hit.actual_value as f32)
        });
        Some((rule, deed))
    }))
}

/// With no target, a threshold passes over integers and bools, which are mostly indices and masks.
fn is_for(rule: &Rule, name: &str, tensor: TensorRef<'_>) -> bool {
    let is_real = tensor.element_type().dtype().is_none_or(|dtype| dtype.is_float());
    !rule.condition.is_about_flaws() && (rule.names(name) || is_real && rule.covers(name))
}
