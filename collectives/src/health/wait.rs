//! How a thread waits for peers: spin, then yield, then sleep, with an eye on the group's health.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::handle::Health;
use super::stopwatch::{Class, Pause};
use crate::membership::{Awaited, Limits, Stall, Symptom};
use crate::{Call, Cause, Error, lock};

/// Short, because other programs may have pushed the peer onto this very core.
const SPIN: Duration = Duration::from_micros(5);
/// Waking from a sleep costs tens of microseconds, which is little against this.
const YIELD: Duration = Duration::from_millis(1);
/// A shorter wait stays off the stopwatch, whose lock would show in it.
const TIMED: Duration = Duration::from_micros(20);
const SPINS_PER_CLOCK_READ: u32 = 32;
const INTERRUPT_POLL: Duration = Duration::from_millis(50);
/// How long a lack of descriptors may last, in case another part of the process frees some.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(3);
/// The first and the longest time between two questions whether a peer has finished a call.
const CONFIRM_POLL: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(50)];

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Tells the stopwatch that this thread's waits are not the program's.
pub(crate) fn mark_progress_thread() {
    IS_PROGRESS_THREAD.set(true);
}

/// What a wait is for, which decides how it counts as waiting time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    /// Peers, in the group's present collective.
    Collective,
    Message,
    /// An operation that another thread runs.
    Work,
    /// Something that is not counted, such as a device.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Timing {
    Off,
    /// The wait has yielded, and so may have become long unseen.
    Due,
    On(Pause),
}

/// How much of a core a waiter may burn to react sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// A caller with a core of its own.
    Eager,
    /// A caller on a host with more ranks than cores, whose peer may need this very core.
    Polite,
    /// A progress thread, which shares its core with the user's computation.
    Background,
}

#[derive(Debug)]
pub(crate) struct Wait<'a> {
    health: &'a Health,
    pace: Pace,
    subject: Subject,
    timing: Timing,
    spins: u32,
    idle_since: Option<Instant>,
    stall: Option<Box<Stall>>,
}

impl<'a> Wait<'a> {
    /// A wait for peers in a collective.
    #[inline]
    pub(crate) fn new(health: &'a Health, pace: Pace) -> Self {
        Self::on(Subject::Collective, health, pace)
    }

    #[inline]
    pub(crate) fn on(subject: Subject, health: &'a Health, pace: Pace) -> Self {
        Self { health, pace, subject, timing: Timing::Off, spins: 0, idle_since: None, stall: None }
    }

    /// Counts as the program's wait for a progress thread until it is dropped.
    pub(crate) fn blocked(health: &'a Health) -> Self {
        let mut wait = Self::on(Subject::Work, health, Pace::Polite);
        wait.start_timing();
        wait
    }

    fn start_timing(&mut self) {
        if matches!(self.timing, Timing::On(_)) {
            return;
        }
        // The pace tells for the threads that help a progress thread with a long reduction.
        let is_background = self.pace == Pace::Background || IS_PROGRESS_THREAD.get();
        let idle_in = if is_background { Pause::Background } else { Pause::Program };
        let pause = match self.subject {
            Subject::Collective => {
                let record = &self.health.collectives;
                let has_root = record.get(record.ended()).is_some_and(|call| call.has_root());
                idle_in(if has_root { Class::Rooted } else { Class::Symmetric })
            }
            Subject::Message => idle_in(Class::Message),
            Subject::Work if !is_background => Pause::Blocked,
            Subject::Work | Subject::Other => return,
        };
        self.health.registry.activity.start(pause, self.idle_since.unwrap_or_else(Instant::now));
        self.timing = Timing::On(pause);
    }

    #[inline(never)]
    fn stop_timing(&mut self) {
        let now = Instant::now();
        if self.idle_since.is_some_and(|since| now - since >= TIMED) {
            self.start_timing();
        }
        if let Timing::On(pause) = std::mem::replace(&mut self.timing, Timing::Off) {
            self.health.registry.activity.stop(pause, now);
        }
    }

    /// Starts afresh, deadline included.
    #[inline]
    pub(crate) fn progressed(&mut self) {
        if let Some(stall) = self.stall.take().filter(|stall| stall.is_reported()) {
            self.end_stall(&stall);
        }
        if self.timing != Timing::Off {
            self.stop_timing();
        }
        (self.spins, self.idle_since) = (0, None);
    }

    #[cold]
    fn end_stall(&self, stall: &Stall) {
        self.health.with(|it| it.end_stall(stall));
        if self.subject == Subject::Other {
            *lock(&self.health.registry.activity.stalled_message) = None;
        }
    }

    /// Passes a moment. False once it is time to [`check`](Self::check) and sleep instead.
    #[inline]
    pub(crate) fn back_off(&mut self) -> bool {
        if self.pace == Pace::Eager && self.spins < SPINS_PER_CLOCK_READ {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        self.back_off_by_the_clock()
    }

    fn back_off_by_the_clock(&mut self) -> bool {
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle >= TIMED {
            self.start_timing();
        }
        match self.pace {
            Pace::Eager if idle < SPIN => self.spins = 0,
            Pace::Eager | Pace::Polite if idle < YIELD => {
                if self.timing == Timing::Off {
                    self.timing = Timing::Due;
                }
                std::thread::yield_now();
            }
            Pace::Background if idle < SPIN => std::hint::spin_loop(),
            _ => {
                self.start_timing();
                return false;
            }
        }
        true
    }

    /// Fails if the wait is hopeless or overdue, and otherwise says how long to sleep at most.
    #[cold]
    pub(crate) fn check(&mut self, call: Call, awaited: &[Awaited]) -> Result<Duration, Error> {
        self.start_timing();
        let health = self.health;
        let is_standing = health.standing_receives
            && self.pace == Pace::Background
            && !call.is_collective()
            && !awaited.iter().any(|it| matches!(it, Awaited::Taker(_)));
        let timeout = (!is_standing).then(|| health.timeout_of(call));
        let limits = Limits { timeout, longest_sleep: health.longest_sleep() };
        let (checked, is_stalled) = health.with(|it| {
            let stall = self.stall.get_or_insert_with(|| Box::new(it.begin_stall(limits)));
            (it.check_stall(stall, call, awaited, limits), stall.is_reported())
        });
        if is_stalled && !call.is_collective() {
            health.note_stalled_message(call);
        }
        // What is wrong in this process explains a stall better than the deadline does.
        if is_stalled
            && matches!(checked, Ok(_) | Err(Symptom::Overdue { .. }))
            && (health.check_interrupt() || health.check_descriptors(timeout))
        {
            return Err(health.error(Some(call)));
        }
        checked.map_err(|symptom| health.diagnose(call, symptom))
    }
}

impl Health {
    #[inline]
    pub(crate) fn is_interruptible(&self) -> bool {
        self.interrupt.is_some()
    }

    /// How long a waiter may sleep before it has to [`check_interrupt`](Self::check_interrupt).
    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.is_interruptible() { INTERRUPT_POLL } else { Duration::MAX }
    }

    /// Aborts the group if the user has interrupted this thread, and says whether they have.
    pub(crate) fn check_interrupt(&self) -> bool {
        let is_interrupted = self.interrupt.is_some_and(|ask| ask());
        if is_interrupted {
            self.blame_self(Cause::Aborted, "was interrupted");
        }
        is_interrupted
    }

    fn note_stalled_message(&self, call: Call) {
        let newest_first = (0..self.messages.len()).rev();
        let mut recorded = newest_first.map_while(|index| Some((index, self.messages.get(index)?)));
        let site = recorded.find(|it| it.1 == call).and_then(|it| self.messages.site(it.0));
        *lock(&self.registry.activity.stalled_message) = Some((call, site));
    }

    /// Aborts the group if a link has long lacked a file descriptor, and says whether one has.
    fn check_descriptors(&self, timeout: Option<Duration>) -> bool {
        let patience = timeout.map_or(SHORTAGE_LIMIT, |timeout| SHORTAGE_LIMIT.min(timeout / 2));
        let is_short = self.control.is_out_of_descriptors(patience);
        if is_short {
            let action = "cannot connect to its peers: too many open files (raise ulimit -n)";
            self.blame_self(Cause::Aborted, action);
        }
        is_short
    }

    /// Waits until `peer` has finished `call`, so that what this rank sent is known to be accepted.
    pub(crate) fn confirm(&self, peer: usize, call: Call) -> Result<(), Error> {
        let (rank, mut wait) =
            (self.members[peer], Wait::on(Subject::Other, self, Pace::Background));
        let (mut until, [mut gap, longest_gap]) = (Instant::now(), CONFIRM_POLL);
        while !self.block_on(|it| it.poll_delivery(rank, call, until)) {
            let limit = wait.check(call, &[Awaited::Message(peer)])?;
            self.with(|it| it.probe(rank, call));
            until = Instant::now() + gap.min(limit);
            gap = longest_gap.min(2 * gap);
        }
        self.check(call, |it| it.check_calls(call))
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        self.progressed();
    }
}
