//! The control thread's part: it answers other ranks' questions, and files the answers to ours.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rankwise_transport::cpu_time;
use rankwise_transport::mesh::{Control, Departure, Observer};

use super::counter::CallCounter;
use super::load::Load;
use super::message::{Answer, MARK, MAX_GROUPS, Message, Question};
use super::straggler::Sample;
use crate::health::Registry;
use crate::lock;

/// So many ranks that are asked again may each connect to the asker, which costs it a descriptor.
/// The others broadcast their answers, without a stack.
const MAX_DIRECT: usize = 64;

/// The question that this rank has asked last.
#[derive(Debug, Default)]
struct Survey {
    serial: u64,
    missing: BTreeSet<usize>,
    answers: BTreeMap<usize, Answer>,
    is_closed: bool,
}

/// Takes the monitors' messages from the control channel, and gives all else to the registry.
#[derive(Debug)]
pub(crate) struct Responder {
    pub(super) registry: Arc<Registry>,
    survey: Mutex<Survey>,
    is_complete: Condvar,
    sampled: Mutex<(CallCounter, Load)>,
}

impl Responder {
    pub(crate) fn new(registry: Arc<Registry>) -> Arc<Self> {
        let (survey, is_complete, sampled) = Default::default();
        Arc::new(Self { registry, survey, is_complete, sampled })
    }

    pub(super) fn sample(&self, wants_run_delay: bool) -> Sample {
        let (activity, open) = (&self.registry.activity, self.registry.open_groups());
        let (times, (calls, load)) = (activity.times(), &mut *lock(&self.sampled));
        let [symmetric, rooted, messages] = times.waited;
        Sample {
            elapsed: times.elapsed,
            symmetric,
            rooted,
            messages,
            cpu: cpu_time(),
            run_delay: wants_run_delay.then(|| load.run_delay(times.blocked)),
            directions: activity.take_directions(),
            groups: calls.update(&open).into_iter().take(MAX_GROUPS).collect(),
        }
    }

    /// Begins to take answers from those of `ranks` that are still there. Gives their serial number.
    pub(super) fn expect(&self, ranks: impl IntoIterator<Item = usize>) -> u64 {
        let mut survey = lock(&self.survey);
        survey.missing = self
            .registry
            .with(|it, _| ranks.into_iter().filter(|&rank| it.departure(rank).is_none()).collect());
        survey.answers.clear();
        survey.serial += 1;
        survey.serial
    }

    /// Waits up to `limit` for all answers, and says whose are missing.
    pub(super) fn wait(&self, limit: Duration) -> Vec<usize> {
        let is_pending = |it: &mut Survey| !it.missing.is_empty() && !it.is_closed;
        let waited = self.is_complete.wait_timeout_while(lock(&self.survey), limit, is_pending);
        waited.unwrap_or_else(PoisonError::into_inner).0.missing.iter().copied().collect()
    }

    pub(super) fn take_answers(&self) -> BTreeMap<usize, Answer> {
        let mut survey = lock(&self.survey);
        survey.missing.clear();
        std::mem::take(&mut survey.answers)
    }

    /// Ends every wait for answers, now and later.
    pub(super) fn close(&self) {
        lock(&self.survey).is_closed = true;
        self.is_complete.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.survey).is_closed
    }

    fn answer(&self, control: &Control, asker: usize, serial: u64, question: &Question) {
        let encode = |answer| Message::Answer { asker, serial, answer }.encode();
        let status = |stack| encode(Answer::Status(self.registry.status(), stack));
        match question {
            Question::Sample { wants_run_delay } => {
                control.relay(asker, encode(Answer::Sample(self.sample(*wants_run_delay))));
            }
            Question::Status => control.relay(asker, status(self.registry.stack())),
            Question::StatusAgain(ranks) => match ranks.iter().position(|&it| it == control.rank())
            {
                Some(..MAX_DIRECT) => control.send(asker, status(self.registry.stack())),
                Some(_) => control.broadcast(status(String::new())),
                None => {}
            },
        }
    }

    /// With `None`, no answer will come.
    fn file(&self, rank: usize, answer: Option<(u64, Answer)>) {
        let mut survey = lock(&self.survey);
        if answer.as_ref().is_none_or(|it| it.0 == survey.serial) && survey.missing.remove(&rank) {
            survey.answers.extend(answer.map(|(_, answer)| (rank, answer)));
            if survey.missing.is_empty() {
                drop(survey);
                self.is_complete.notify_all();
            }
        }
    }
}

impl Observer for Responder {
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]) {
        if !bytes.starts_with(&MARK) {
            return self.registry.message(control, origin, bytes);
        }
        match Message::decode(bytes, control.members().len()) {
            Some(Message::Question { serial, question }) => {
                self.answer(control, origin, serial, &question);
            }
            Some(Message::Answer { asker, serial, answer }) if asker == control.rank() => {
                self.file(origin, Some((serial, answer)));
            }
            Some(Message::Answer { .. }) => {}
            None => log::warn!("rank {origin} sent a malformed message"),
        }
    }

    fn departure(&self, rank: usize, how: Departure) {
        self.registry.departure(rank, how);
        self.file(rank, None);
    }

    fn comeback(&self, rank: usize) {
        self.registry.comeback(rank);
    }

    fn tampering(&self, control: &Control, from: usize, to: usize) {
        self.registry.tampering(control, from, to);
    }
}
