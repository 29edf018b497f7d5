//! The monitor's thread. It serves the status socket, and on the lowest rank it also judges.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rankwise_transport::mesh::{Birth, Control, Departure};
use rankwise_transport::status::{Connection, Listener};

use super::counter::CallCounter;
use super::message::{Answer, GREETING, MAX_NAME_BYTES, Message, Question};
use super::report::{JobStatus, RankStatus};
use super::responder::Responder;
use super::straggler::{Judge, Progress, Unit, Warning};
use crate::health::State;
use crate::lock;
use crate::site::printable;

/// Samples are at least this far apart, plus a share for each rank, which bounds their cost.
const SAMPLE_GAP: Duration = Duration::from_millis(50);
const SAMPLE_GAP_PER_RANK: Duration = Duration::from_millis(1);
/// While no rank is suspect, which is nearly always, they are this many times further apart.
const CALM: u32 = 3;
/// The shortest and the longest time between two looks at whether a sample is due.
const NAPS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];
/// How often the other ranks look whether they have become the lowest.
const IDLE_NAP: Duration = Duration::from_secs(1);
/// How long ranks have to answer a question, plus a share for each.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT_PER_RANK: Duration = Duration::from_millis(4);
/// How long a client may take to ask, and then to read its answer.
const CLIENT_LIMIT: Duration = Duration::from_secs(5);
/// A warning gives the processes of this many ranks at most.
const MAX_PLACES: usize = 4;

/// The longest that a rank takes over the status of a job of `size` ranks.
pub(super) fn survey_limit(size: usize) -> Duration {
    2 * answer_limit(size)
}

fn answer_limit(size: usize) -> Duration {
    ANSWER_LIMIT + ANSWER_LIMIT_PER_RANK * size as u32
}

#[derive(Debug)]
struct Shared {
    control: Control,
    responder: Arc<Responder>,
    /// A sandbox may allow none.
    listener: Option<Listener>,
    judge: Mutex<Judge>,
}

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct Monitor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    birth: Birth,
}

impl Monitor {
    pub(crate) fn start(
        job: &str,
        control: Control,
        responder: Arc<Responder>,
    ) -> io::Result<Self> {
        let listener = Listener::new(job, control.rank(), control.members().len())
            .inspect_err(|error| log::warn!("`rankwise status` will not find this rank: {error}"))
            .ok();
        let shared = Arc::new(Shared { control, responder, listener, judge: Mutex::default() });
        let (served, thread) =
            (shared.clone(), thread::Builder::new().name("rankwise-status".into()));
        Ok(Self { shared, thread: Some(thread.spawn(move || served.run())?), birth: Birth::now() })
    }

    /// Names the slow ranks again, if this rank has closed its last group.
    pub(crate) fn conclude(&self) {
        if self.shared.responder.registry.open_groups().is_empty() {
            let summary = std::mem::take(&mut *lock(&self.shared.judge)).summary();
            summary.iter().for_each(|it| self.shared.warn(it));
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.birth.is_inherited() {
            // The thread exists only in the parent.
            return std::mem::forget(thread);
        }
        self.shared.responder.close();
        self.shared.listener.iter().for_each(Listener::shut_down);
        thread.thread().unpark();
        // A waker that the thread has run may have held the job's last group.
        if thread.thread().id() != thread::current().id() {
            let _panic_was_printed = thread.join();
        }
    }
}

/// What the judging rank keeps between samples.
struct Sampling {
    calls: CallCounter,
    last: Instant,
    gap: Duration,
    paused: Duration,
}

impl Shared {
    fn run(&self) {
        let mut sampling = Sampling {
            calls: CallCounter::default(),
            last: Instant::now(),
            gap: SAMPLE_GAP,
            paused: Duration::ZERO,
        };
        while !self.responder.is_closed() {
            let nap = self.look_for_stragglers(&mut sampling);
            match self.listener.as_ref().map(|listener| listener.accept(nap)) {
                Some(Ok(Some(client))) => _ = self.serve(&client),
                Some(Ok(None)) => {}
                Some(Err(_)) | None => thread::park_timeout(nap),
            }
        }
    }

    /// Takes all ranks' samples if that is due, and says when to look again.
    fn look_for_stragglers(&self, sampling: &mut Sampling) -> Duration {
        let (registry, own) = (&self.responder.registry, self.control.rank());
        let size = self.control.members().len();
        let mut groups = registry.open_groups();
        groups.retain(|it| !it.has_failed);
        let ranks = || groups.iter().flat_map(|it| it.members.iter().copied());
        if size == 1 || ranks().any(|rank| rank < own) {
            return IDLE_NAP;
        }
        sampling.calls.update(&groups);
        let progress = match registry.activity.steps() {
            0 => Progress { unit: Unit::Calls, count: sampling.calls.total },
            count => Progress { unit: Unit::Steps, count },
        };
        if sampling.last.elapsed() >= sampling.gap && lock(&self.judge).is_due(progress) {
            sampling.last = Instant::now();
            let paused = registry.with(|it, now| it.paused_time(now));
            if std::mem::replace(&mut sampling.paused, paused) != paused {
                lock(&self.judge).start_afresh();
            }
            self.judge(progress, ranks().filter(|&rank| rank != own).collect());
            let factor = if lock(&self.judge).suspects().is_empty() { CALM } else { 1 };
            sampling.gap = factor * (SAMPLE_GAP + SAMPLE_GAP_PER_RANK * size as u32);
        }
        let since = sampling.last.elapsed();
        sampling.gap.saturating_sub(since).max((since / 8).clamp(NAPS[0], NAPS[1]))
    }

    fn judge(&self, progress: Progress, others: BTreeSet<usize>) {
        let (own, serial) = (self.control.rank(), self.responder.expect(others.iter().copied()));
        let suspects = lock(&self.judge).suspects();
        for &rank in &others {
            let question = Question::Sample { wants_run_delay: suspects.contains(&rank) };
            self.control.relay(rank, Message::Question { serial, question }.encode());
        }
        let mut samples = BTreeMap::from([(own, self.responder.sample(suspects.contains(&own)))]);
        self.responder.wait(answer_limit(others.len()));
        for (rank, answer) in self.responder.take_answers() {
            if let Answer::Sample(sample) = answer {
                samples.insert(rank, sample);
            }
        }
        let warning = lock(&self.judge).take_samples(progress, samples);
        warning.iter().for_each(|it| self.warn(it));
    }

    /// With the ranks' processes, since a job that has been renumbered shows others by those numbers.
    fn warn(&self, (sentence, ranks): &Warning) {
        let places = ranks.iter().take(MAX_PLACES).map(|&rank| {
            let member = &self.control.members()[rank];
            let host = printable(&member.host_name, MAX_NAME_BYTES);
            format!("rank {rank} is pid {} on {host}", member.pid)
        });
        crate::warn(format_args!("{sentence} [{}]", Vec::from_iter(places).join("; ")));
    }

    /// A client may greet several ranks. It sends an empty message to the one that it wants.
    fn serve(&self, client: &Connection) -> io::Result<()> {
        client.send(GREETING, Instant::now() + CLIENT_LIMIT)?;
        client.receive(0, Instant::now() + CLIENT_LIMIT)?;
        client.send(&self.survey().encode(), Instant::now() + CLIENT_LIMIT)
    }

    fn survey(&self) -> JobStatus {
        let Self { control, responder, .. } = self;
        let (registry, own, members) = (&responder.registry, control.rank(), control.members());
        let serial = responder.expect((0..members.len()).filter(|&rank| rank != own));
        let ask = |question| control.broadcast(Message::Question { serial, question }.encode());
        ask(Question::Status);
        let ours = Answer::Status(registry.status(), registry.stack());
        let missing = responder.wait(answer_limit(members.len()));
        if !missing.is_empty() {
            ask(Question::StatusAgain(missing));
            responder.wait(answer_limit(members.len()));
        }
        let mut answers = responder.take_answers();
        answers.insert(own, ours);

        let ranks = members.iter().enumerate().map(|(rank, member)| {
            let (state, status, stack) = match answers.remove(&rank) {
                Some(Answer::Status(status, stack)) => (status.state, Some(status), stack),
                _ => match registry.with(|it, _| it.departure(rank)) {
                    Some(Departure::Goodbye) => (State::Left, None, String::new()),
                    Some(Departure::Died) => (State::Dead, None, String::new()),
                    _ => (State::Unresponsive, None, String::new()),
                },
            };
            let host = printable(&member.host_name, MAX_NAME_BYTES);
            RankStatus { host, pid: Some(member.pid), state, status, stack }
        });
        let words =
            Vec::from_iter(std::env::args_os().map(|it| it.to_string_lossy().replace('\n', " ")));
        JobStatus { command: printable(&words.join(" "), MAX_NAME_BYTES), ranks: ranks.collect() }
    }
}
