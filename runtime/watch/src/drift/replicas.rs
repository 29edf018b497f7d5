//! Hashes a model's tensors, and makes a finding of the judge's verdict.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwise_collectives::{ProcessGroup, warn};
use rankwise_devices::TensorRef;
use rankwise_transport::text::numbered;
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::exchange::Exchange;
use super::judge::Verdict;
use super::share::{self, Share};
use crate::error::Error;
use crate::membership::Membership;
use crate::operation::Phase;
use crate::rule::Rule;
use crate::stop::{Candidate, Stopper};

/// Adam's first update is the same for many gradients, so ranks may be equal after it by chance.
const UPDATES_TO_LEARN: u8 = 2;
/// By this step all of a job's models have shown their tensors.
const STEP_OF_WARNING: u64 = 3;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// For a probe whose job watches for drift, since reports are not compared.
pub(crate) fn warn_if_unused(step: u64) {
    if step == STEP_OF_WARNING && !IS_IN_USE.swap(true, Ordering::Relaxed) {
        warn(format_args!("the watch \"drift\" needs the program to call `Watch::replicas`"));
    }
}

/// A tensor that other ranks may have too.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replica<'a> {
    /// What a watch's `@` and a finding call it. No other tensor of its model has the same.
    pub name: &'a str,
    /// What all ranks know it by. By default it is `name`.
    pub key: &'a str,
    /// It may be on any device.
    pub tensor: TensorRef<'a>,
    /// Ranks that give the same text should be equal. With none, which is the default, those should
    /// stay equal that are so after the tensor's second update.
    pub set: Option<&'a str>,
    /// The file and the line that a finding gives. By default, those that made this.
    pub site: (&'a str, u32),
}

impl<'a> Replica<'a> {
    /// One with the defaults.
    #[track_caller]
    pub fn new(name: &'a str, tensor: impl Into<TensorRef<'a>>) -> Self {
        let at = std::panic::Location::caller();
        Self { name, key: name, tensor: tensor.into(), set: None, site: (at.file(), at.line()) }
    }
}

#[derive(Clone, Copy, Debug)]
enum Known {
    /// It has no set, and its hash has changed so often.
    Unsure { hash: u64, updates: u8 },
    /// Ranks that should be equal send their hashes under this label.
    Label(u64),
}

#[derive(Debug)]
struct Track {
    name: String,
    description: u64,
    /// The same on all ranks that have the tensor. Its hash goes by this when its label is learnt.
    identity: u64,
    known: Known,
}

/// Compares a model's tensors with their replicas on other ranks, for the watch `drift`.
///
/// No rank waits for another. One that differs is told a few steps later, and stops the job.
///
/// ```
/// use rankwise_devices::TensorRef;
/// use rankwise_watch::{Replica, Watch};
///
/// let mut replicas = Watch::from_env()?.replicas();
/// let weights = [0.5f32; 6];
/// for step in 1..=3 {
///     let tensor = TensorRef::from_slice(&weights, &[2, 3])?;
///     replicas.compare(step, &[Replica::new("head/weights", tensor)])?;
///     // ... the step itself
/// }
/// # Ok::<(), rankwise_watch::Error>(())
/// ```
#[derive(Debug)]
pub struct Replicas {
    rules: Vec<Rule<()>>,
    pub(super) stopper: Stopper,
    exchange: Option<Arc<Mutex<Exchange>>>,
    /// By their descriptions.
    tracks: HashMap<u64, Track>,
    /// The steps that this rank had made when the ranks last began to count alike.
    origin: u64,
    /// Those that this rank has been told of, each with the tensor's name.
    verdicts: Vec<(Verdict, String)>,
    /// The step for which `is_due` has fetched them, until it is compared.
    fetched: Option<u64>,
}

impl Replicas {
    pub(crate) fn new(rules: Vec<Rule<()>>, stopper: Stopper) -> Self {
        IS_IN_USE.store(true, Ordering::Relaxed);
        let exchange = stopper.member.brake.as_ref().filter(|_| !rules.is_empty());
        let (exchange, tracks) = (exchange.and_then(Exchange::of), HashMap::new());
        Self { rules, stopper, exchange, tracks, origin: 0, verdicts: Vec::new(), fetched: None }
    }

    /// Whether the job watches for drift. If not, the other calls do nothing.
    pub fn is_active(&self) -> bool {
        !self.rules.is_empty()
    }

    /// Begins anew in `group`, whose ranks count alike from here. This one has made `steps`.
    pub fn restart(&mut self, group: &ProcessGroup, steps: u64) {
        let member = Membership::new(Some(group.brake()));
        let stopper = Stopper { member, ..self.stopper.clone() };
        *self = Self { origin: steps, ..Self::new(self.rules.clone(), stopper) };
    }

    /// Whether [`compare`](Self::compare) needs the tensors at this step. If not, it may be left out.
    pub fn is_due(&mut self, step: u64) -> bool {
        self.fetch_verdicts();
        self.fetched = Some(step);
        self.has_turn(step) || !self.verdicts.is_empty()
    }

    /// Whether this step has hashes to send, or the warning that nobody is there to get them.
    fn has_turn(&self, step: u64) -> bool {
        let step = step.saturating_sub(self.origin);
        match self.exchange {
            Some(_) => share::is_due(step),
            None => self.is_active() && step == STEP_OF_WARNING,
        }
    }

    fn fetch_verdicts(&mut self) {
        let Some(exchange) = &self.exchange else { return };
        let mut exchange = lock(exchange);
        exchange.step();
        let told = exchange.take(|subject| {
            self.tracks.values().find(|track| {
                matches!(track.known, Known::Label(label) if label == subject.label)
                    || track.identity == subject.label
            })
        });
        for (verdict, track) in told {
            if verdict.subject.label != track.identity {
                self.verdicts.push((verdict, track.name.clone()));
            } else if exchange.may_warn() {
                warn(format_args!(
                    "{} differs between ranks {} and {} after its first updates. Unless it is a shard, \
                     nothing averages its gradients. The watch \"drift\" compares such a tensor only \
                     between ranks that were equal then",
                    track.name, verdict.usual[0], self.stopper.member.rank,
                ));
            }
        }
    }

    /// Shows the tensors at a step, counted from 1, at a point where replicas should be equal.
    ///
    /// # Errors
    /// If this rank's differed at an earlier step, or one can't be read.
    pub fn compare(&mut self, step: u64, replicas: &[Replica<'_>]) -> Result<(), Error> {
        if self.fetched.take() != Some(step) {
            self.fetch_verdicts();
        }
        if let Some(candidate) = self.finding(replicas) {
            return Err(self.stopper.stop(candidate));
        }
        if !self.has_turn(step) {
            return Ok(());
        }
        let step = step.saturating_sub(self.origin);
        let Some(exchange) = self.exchange.clone() else {
            warn(format_args!(
                "the watch \"drift\" compares nothing, as this rank has no peer in a group of rankwise"
            ));
            return Ok(());
        };
        let (mut exchange, mut pairs) = (lock(&exchange), Vec::new());
        for replica in replicas {
            if self.rules.iter().any(|rule| rule.covers_module(replica.name)) {
                pairs.extend(track(&mut self.tracks, &mut exchange, replica).hash(step, replica)?);
            }
        }
        exchange.send(step, &pairs);
        if step == STEP_OF_WARNING && !exchange.has_tensors() && exchange.may_warn() {
            let text = &self.rules[0].text;
            warn(format_args!("the watch {text:?} covers no tensor that several ranks hold"));
        }
        Ok(())
    }

    /// For the earliest verdict, and among those the model's first tensor.
    fn finding(&mut self, replicas: &[Replica<'_>]) -> Option<Candidate> {
        let placed = self.verdicts.drain(..).filter_map(|(verdict, name)| {
            Some((replicas.iter().position(|it| it.name == name)?, verdict))
        });
        let (place, verdict) = placed.min_by_key(|(place, it)| (it.subject.step, *place))?;
        let Replica { name, tensor, site: (file, line), .. } = replicas[place];
        let step = verdict.subject.step.saturating_add(self.origin);
        let mut candidate = Candidate::new(step, 0, name.into(), "parameter", (file, line, 0));
        candidate.add_copy(name.into(), tensor, self.stopper.limit);
        let finding = &mut candidate.finding;
        (finding.location, finding.phase) = (format!("{file}:{line}"), Some(Phase::Parameter));
        finding.watch.clone_from(&self.rules.iter().find(|it| it.covers_module(name))?.text);
        finding.deed = deed(&verdict, &Share::at(verdict.subject.step, tensor.shape()));
        Some(candidate)
    }
}

fn track<'a>(
    tracks: &'a mut HashMap<u64, Track>,
    exchange: &mut Exchange,
    &Replica { name, key, tensor, set, .. }: &Replica<'_>,
) -> &'a mut Track {
    let description = format!("{key:?} {}{:?} {set:?}", tensor.element_type(), tensor.shape());
    let description = hash(description.as_bytes(), 0);
    tracks.entry(description).or_insert_with(|| {
        let identity = hash(&exchange.number(description).to_le_bytes(), description);
        let known = match set {
            Some(_) => Known::Label(!identity),
            None => Known::Unsure { hash: 0, updates: 0 },
        };
        Track { name: name.into(), description, identity, known }
    })
}

impl Track {
    /// The label and the hash to send, if there is anything to compare yet.
    fn hash(&mut self, step: u64, replica: &Replica<'_>) -> Result<Option<[u64; 2]>, Error> {
        let (tensor, shape) = (replica.tensor, replica.tensor.shape());
        let (last, updates) = match self.known {
            Known::Label(label) => return Ok(Some([label, Share::at(step, shape).hash(tensor)?])),
            Known::Unsure { hash, updates } => (hash, updates),
        };
        // The first look counts as a change. A tensor that has had no other may be frozen.
        if updates == 1 && !share::looks_at_frozen(step) {
            return Ok(None);
        }
        let whole = Share::WHOLE.hash(tensor)?;
        let updates = updates + u8::from(whole != last);
        if updates <= UPDATES_TO_LEARN {
            self.known = Known::Unsure { hash: whole, updates };
            return Ok(None);
        }
        self.known = Known::Label(hash(&whole.to_le_bytes(), self.description ^ step));
        Ok(Some([self.identity, whole]))
    }
}

fn deed(Verdict { usual, odd, .. }: &Verdict, share: &Share) -> String {
    let deed = format!("differs{share} from the same on {}", numbered("rank", usual));
    match &odd[1..] {
        [] if usual.len() == 1 => format!("{deed} (of two ranks, either may be at fault)"),
        [] => deed,
        others => format!("{deed}, as it does on {}", numbered("rank", others)),
    }
}

fn lock(exchange: &Mutex<Exchange>) -> MutexGuard<'_, Exchange> {
    exchange.lock().unwrap_or_else(PoisonError::into_inner)
}
