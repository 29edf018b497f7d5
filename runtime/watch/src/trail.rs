//! Follows each NaN and infinity along the edges between a probe's operations.
//!
//! It need see only the tensors that are not finite. Each takes its origin from the worst of what
//! its operation read, or is an origin itself.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rankwise_devices::{Device, Result, TensorRef};
use rankwise_runtime::NodeId;

use crate::finding::noun;
use crate::numbers::{NonFinite, find_non_finite};
use crate::operation::{Operation, Phase};
use crate::origin::Source;
use crate::stop::Candidate;

/// Behind every origin that another rank may have seen for itself.
const LAST_PLACE: u64 = u64::MAX >> 1;

/// Why a reported tensor is not finite.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Blame {
    /// What it holds.
    pub non_finite: NonFinite,
    /// The [number](crate::inspect::Report::number) of the report that it has this from, which
    /// may be its own.
    pub origin: usize,
    /// How that came by it. [`Source::MadeOfMask`] has the number of the mask's report.
    pub source: Source,
    /// Whether it is meant: a mask, or an overflow for which a loss scaler will skip the step.
    pub is_expected: bool,
    /// What a watch takes it for. What may yet be masked doesn't count, and an infinity that
    /// enters a parameter counts as the NaN that it will become.
    pub effect: NonFinite,
}

/// What an operation has read that is not finite, for no known reason.
type Unknown<'a> = (&'a str, NonFinite);

#[derive(Debug)]
struct Start {
    number: usize,
    name: String,
    source: Source,
    non_finite: NonFinite,
    candidate: Candidate,
}

#[derive(Clone, Debug)]
struct Link {
    start: Arc<Start>,
    non_finite: NonFinite,
    /// The module that made a NaN of the origin's infinity.
    nan_at: Option<String>,
    is_sent: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Trail {
    /// How many bytes may be copied in a step.
    limit: usize,
    /// How many have been. Origins that were harmless before take none from a likelier fault.
    copied: [usize; 2],
    links: HashMap<String, Link>,
    /// The origins that have done no harm in a step.
    harmless: HashSet<usize>,
    /// The parameters that had negative infinities before they were trained.
    masks: HashSet<String>,
}

impl Trail {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// `None` if the tensor is finite.
    pub fn follow(
        &mut self,
        step: u64,
        number: usize,
        operation: &Operation<'_>,
        tensor: TensorRef<'_>,
    ) -> Result<Option<Blame>> {
        let (non_finite, Operation { name, phase, .. }) = (find_non_finite(tensor)?, *operation);
        if !non_finite.any() {
            self.links.remove(name);
            return Ok(None);
        }
        let (cause, unknown) = self.cause(operation, non_finite)?;
        let mut link = match cause {
            Some(cause) if cause.start.source != Source::Mask || !non_finite.nan => {
                let is_first_nan = non_finite.nan && !cause.non_finite.nan;
                let nan_at = if is_first_nan { Some(operation.owner.into()) } else { cause.nan_at };
                Link { non_finite, nan_at, ..cause }
            }
            mask => {
                let mask = mask.as_ref().map(|it| &*it.start);
                let (source, deed) = self.judge(step, number, operation, non_finite, mask, unknown);
                let candidate = self.candidate(step, number, operation, tensor, source, deed);
                let start = Start { number, name: name.into(), source, non_finite, candidate };
                Link { start: Arc::new(start), non_finite, nan_at: None, is_sent: false }
            }
        };
        link.is_sent |= phase == Phase::Reduction;
        let Start { number: origin, source, .. } = *link.start;
        if (phase, source) == (Phase::Parameter, Source::Mask) {
            self.masks.insert(name.into());
        }
        // A rank that has made what it sent will stop for that itself.
        let was_fed =
            link.start.candidate.finding.phase == Some(Phase::Input) || source == Source::Received;
        let may_pass = operation.is_by_product || operation.passes_missing && was_fed;
        self.links.insert(name.into(), link);

        let is_mask = source == Source::Mask && phase != Phase::Gradient;
        let is_expected = is_mask || operation.expects_overflow();
        let nan = non_finite.nan && phase.refuses_nan() && !may_pass || phase.enters_parameter();
        let is_passed_over = is_expected || phase == Phase::Intermediate;
        let effect =
            if is_passed_over { NonFinite::default() } else { NonFinite { nan, ..non_finite } };
        Ok(Some(Blame { non_finite, origin, source, is_expected, effect }))
    }

    /// What best explains `found`, and what else might.
    fn cause<'a>(
        &self,
        operation: &Operation<'a>,
        found: NonFinite,
    ) -> Result<(Option<Link>, Option<Unknown<'a>>)> {
        let (mut causes, mut unknown) = (Vec::new(), None);
        for &(name, tensor) in operation.reads {
            match (self.links.get(name), tensor.map(find_non_finite).transpose()?) {
                (Some(link), held) if held.is_none_or(NonFinite::any) => causes.push(link),
                (None, Some(held)) if held.nan && found.nan || held.positive => {
                    unknown = Some((name, held))
                }
                _ => {}
            }
        }
        // A NaN explains no infinity, and a mask no overflow.
        causes.retain(|it| found.nan || it.non_finite.has_infinity());
        causes.retain(|it| {
            it.start.source != Source::Mask
                || found.nan
                || it.non_finite.positive
                || !found.positive
        });
        let is_unexplained = unknown.is_some() || operation.phase == Phase::Gradient;
        if is_unexplained && causes.iter().all(|it| it.start.source == Source::Mask) {
            // The edge is lost, as in a reduction of many tensors in one buffer.
            let is_new = |it: &&Link| {
                it.start.source != Source::Mask && !self.harmless.contains(&it.start.number)
            };
            let is_near = |it: &&Link| it.is_sent || operation.phase == Phase::Backward;
            causes = self.links.values().filter(is_new).filter(is_near).collect();
        }
        let worst = causes.into_iter().min_by_key(|it| {
            let Start { source, candidate, number, .. } = &*it.start;
            let is_meant = [Source::Mask, Source::Benign].map(|it| it == *source);
            (it.non_finite.nan != found.nan, is_meant, candidate.place, *number)
        });
        Ok((worst.cloned(), unknown))
    }

    /// How an origin came about, as a kind and in words.
    fn judge(
        &self,
        step: u64,
        number: usize,
        operation: &Operation<'_>,
        found: NonFinite,
        mask: Option<&Start>,
        unknown: Option<Unknown<'_>>,
    ) -> (Source, String) {
        let (what, phase, is_old) =
            (found.name(), operation.phase, self.harmless.contains(&number));
        let pass = match phase {
            Phase::Backward | Phase::Gradient => "the backward pass",
            _ => "the forward pass",
        };
        let is_mask = match phase {
            Phase::Update => self.masks.contains(operation.name),
            Phase::Backward | Phase::Gradient => false,
            _ => phase.is_given() || step == 1 || is_old,
        };
        let source = if is_mask && found == NonFinite::NEGATIVE || operation.is_mask && !found.nan {
            Source::Mask
        } else if !found.nan && (is_old || phase != Phase::Update && !found.positive) {
            Source::Benign
        } else if phase.is_given() {
            Source::Given
        } else {
            Source::Made
        };
        let deed = match (phase, mask, unknown) {
            (_, Some(Start { number, name, candidate, .. }), _) => {
                let at = &candidate.finding.location;
                let deed = format!("made a NaN in {pass} from the infinities of {name} (at {at})");
                return (Source::MadeOfMask(NodeId(*number)), deed);
            }
            (Phase::Update, ..) => {
                format!("was given {what} by the optimiser, from a finite gradient")
            }
            (Phase::Backward, _, Some((name, held))) => {
                let deed = format!("made {what} in {pass} from {} in {name}", held.name());
                return (Source::Received, deed);
            }
            (_, _, Some((name, held))) if source != Source::Mask => {
                let deed = format!(
                    "passed on {what} in {pass}: it read {} in {name}, which came from another \
                     rank or from code that is not watched",
                    held.name()
                );
                return (Source::Received, deed);
            }
            (Phase::Gradient, ..) => {
                let deed = format!(
                    "has {what} in its gradient that no module made: it comes from a sum of \
                     gradients, or from code before the optimiser's step"
                );
                return (Source::Received, deed);
            }
            (Phase::Input, ..) => format!("was fed {what}"),
            (Phase::Buffer | Phase::Parameter, ..) => format!("held {what} before it was used"),
            (Phase::Reduction, ..) => format!("sent {what} that no module made"),
            (Phase::Loss, ..) => {
                format!("has {what} that no module made: it comes from the code before this line")
            }
            _ => format!("made {what} from finite inputs in {pass}"),
        };
        (source, deed)
    }

    fn candidate(
        &mut self,
        step: u64,
        number: usize,
        operation: &Operation<'_>,
        tensor: TensorRef<'_>,
        source: Source,
        deed: String,
    ) -> Candidate {
        let mut candidate = Candidate::of(step, operation);
        candidate.finding.deed = deed;
        match source {
            Source::Received => candidate.place += LAST_PLACE,
            Source::Mask => return candidate,
            _ => {}
        }
        let read = operation.reads.iter().filter_map(|&(name, it)| Some((name, it?)));
        let own = read.clone().next().is_none().then_some((operation.name, tensor));
        let copied = &mut self.copied[usize::from(self.harmless.contains(&number))];
        for (name, tensor) in read.chain(own) {
            let bytes = tensor.element_type().bytes(tensor.layout().len()).unwrap_or(usize::MAX);
            let copy = copied.checked_add(bytes).filter(|&it| it <= self.limit).and_then(|total| {
                *copied = total;
                tensor.to_tensor(&Device::cpu()).ok()
            });
            candidate.add(name.into(), tensor.element_type().to_string(), tensor.shape(), copy);
        }
        candidate
    }

    /// The name of the origin of a report that is not finite.
    pub fn origin_of(&self, name: &str) -> Option<&str> {
        self.links.get(name).map(|link| &*link.start.name)
    }

    /// That origin as a finding, with what has become of it by `operation`.
    pub fn accuse(&self, operation: &Operation<'_>) -> Option<Candidate> {
        let Link { start, non_finite, nan_at, .. } = self.links.get(operation.name)?;
        let (mut candidate, owner) = (start.candidate.clone(), operation.owner);
        let is_elsewhere = candidate.finding.node != owner;
        candidate.finding.deed += &match (nan_at, operation.phase) {
            _ if start.name == operation.name => String::new(),
            (Some(at), _) if !start.non_finite.nan => {
                format!(", which became a NaN in {}{at}", noun(at))
            }
            (_, Phase::Gradient) => format!(", which reached the gradient of {owner}"),
            (_, Phase::Loss) => ", which reached the loss".into(),
            _ if is_elsewhere && non_finite.nan => {
                format!(", which reached {}{owner}", noun(owner))
            }
            _ => String::new(),
        };
        if let Some(scale) = operation.loss_scale {
            candidate.finding.deed += &format!(", even with the loss scaled by {scale:.1e}");
        }
        Some(candidate)
    }

    pub fn end_step(&mut self) {
        self.harmless.extend(self.links.drain().map(|(_, link)| link.start.number));
        self.copied = [0; 2];
    }
}
