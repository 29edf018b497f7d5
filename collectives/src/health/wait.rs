//! How a thread waits for peers: spin, then yield, then sleep, with an eye on the group's health.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Health;
use super::notice::Notice;
use crate::error::Ranks;
use crate::{Call, Cause, Error};

/// Short, because other programs may have pushed the peer onto this very core.
const SPIN: Duration = Duration::from_micros(5);
/// Waking from a sleep costs tens of microseconds, which is little against this.
const YIELD: Duration = Duration::from_millis(1);
const SPINS_PER_CLOCK_READ: u32 = 32;

/// A wait counts as stalled, and shows in a census, after this long.
const STALLED: Duration = Duration::from_millis(20);
const FIRST_PROBE: Duration = Duration::from_millis(200);
/// Spreads probes over 256 turns, so that a rank which all wait for is not dialled by all at once.
const PROBE_STAGGER: Duration = Duration::from_millis(6);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const INTERRUPT_POLL: Duration = Duration::from_millis(50);
const MAX_PROBED: usize = 4;
/// A wait is logged after this long or half the deadline, and again whenever it has doubled.
const FIRST_WARNING: Duration = Duration::from_secs(30);
/// How long a lack of descriptors may last, in case another part of the process frees some.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(3);
/// A sleep that overruns by more than this is taken to mean that this process was stopped.
const OVERRUN: Duration = Duration::from_millis(200);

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

/// What a wait needs, and from which rank of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Message(usize),
    /// That it takes what is being sent.
    Taker(usize),
    Anyone,
}

impl Awaited {
    pub(super) fn peer(self) -> Option<usize> {
        match self {
            Self::Message(peer) | Self::Taker(peer) => Some(peer),
            Self::Anyone => None,
        }
    }
}

#[derive(Debug)]
struct Stall {
    since: Instant,
    last_check: Instant,
    /// What the last check allowed.
    sleep: Duration,
    waited: Duration,
    /// The job's paused time at the last check.
    paused: Duration,
    next_probe: Duration,
    next_warning: Duration,
    registered: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Wait<'a> {
    health: &'a Health,
    pace: Pace,
    spins: u32,
    idle_since: Option<Instant>,
    stall: Option<Box<Stall>>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(health: &'a Health, pace: Pace) -> Self {
        Self { health, pace, spins: 0, idle_since: None, stall: None }
    }

    /// Starts afresh, deadline included.
    #[inline]
    pub(crate) fn progressed(&mut self) {
        if let Some(wait) = self.stall.take().and_then(|stall| stall.registered) {
            self.health.registry.end_wait(wait);
        }
        (self.spins, self.idle_since) = (0, None);
    }

    /// Passes a moment. False once it is time to [`check`](Self::check) and sleep instead.
    #[inline]
    pub(crate) fn linger(&mut self) -> bool {
        if self.pace == Pace::Eager && self.spins < SPINS_PER_CLOCK_READ {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        self.linger_by_the_clock()
    }

    fn linger_by_the_clock(&mut self) -> bool {
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        match self.pace {
            Pace::Eager if idle < SPIN => self.spins = 0,
            Pace::Eager | Pace::Polite if idle < YIELD => std::thread::yield_now(),
            Pace::Background if idle < SPIN => std::hint::spin_loop(),
            _ => return false,
        }
        true
    }

    /// Fails if the wait is hopeless or overdue, and otherwise says how long to sleep at most.
    #[cold]
    pub(crate) fn check(&mut self, call: Call, awaited: &[Awaited]) -> Result<Duration, Error> {
        let (health, now) = (self.health, Instant::now());
        let is_standing = health.standing_receives
            && self.pace == Pace::Background
            && !call.is_collective()
            && !awaited.iter().any(|it| matches!(it, Awaited::Taker(_)));
        let timeout = if is_standing { Duration::MAX } else { health.timeout_of(call) };
        let paused = health.paused_time();
        let stall = self.stall.get_or_insert_with(|| {
            Box::new(Stall {
                since: now,
                last_check: now,
                sleep: Duration::ZERO,
                waited: Duration::ZERO,
                paused,
                next_probe: FIRST_PROBE + PROBE_STAGGER * (health.rank() % 256) as u32,
                next_warning: if is_standing { timeout } else { FIRST_WARNING.min(timeout / 2) },
                registered: None,
            })
        });
        // Time during which this process was itself stopped does not count against its peers.
        let slept = now - std::mem::replace(&mut stall.last_check, now);
        // Nor does time during which a rank was paused, though the wait still shows as stalled.
        let pause = paused.saturating_sub(std::mem::replace(&mut stall.paused, paused));
        let unpaused = stall.waited + slept.saturating_sub(pause).min(stall.sleep + OVERRUN);
        stall.waited = unpaused.max((stall.waited + slept).min(STALLED));
        health.inspect_calls(call)?;
        let grace = health.inspect_absences(call, awaited, stall.since)?;
        if stall.waited < STALLED.min(timeout) {
            stall.sleep = STALLED.min(grace);
            return Ok(stall.sleep);
        }

        if health.heed_interrupt() {
            return Err(health.error(Some(call)));
        }
        if health.control.is_out_of_descriptors(SHORTAGE_LIMIT.min(timeout / 2)) {
            let deed = "cannot connect to its peers: too many open files (raise ulimit -n)";
            health.confess(Cause::Aborted, deed);
            return Err(health.error(Some(call)));
        }
        let ranks = world_ranks(health, awaited);
        stall.registered = Some(health.registry.note_wait(stall.registered, ranks.clone()));
        if stall.waited >= timeout {
            return Err(health.overdue(call, &ranks, stall.since));
        }
        if stall.waited >= stall.next_probe {
            stall.next_probe = stall.waited + stall.waited.min(LONGEST_SLEEP);
            let probe = Notice::Probe { focus: call.sequence() };
            // Asking its neighbours too shows a mismatch while everyone still waits for a third.
            let after = health.members.iter().cycle().skip_while(|&&rank| rank != health.rank());
            let neighbours = after.skip(1).take(if call.is_collective() { 2 } else { 0 });
            let probed: BTreeSet<_> = ranks.iter().take(MAX_PROBED).chain(neighbours).collect();
            probed.into_iter().for_each(|&rank| health.send(rank, &probe));
        }
        if stall.waited >= stall.next_warning {
            let obstacle = ranks.iter().find_map(|&rank| health.control.obstacle(rank));
            let number = format!("operation {}, ", call.sequence());
            crate::warn(format_args!(
                "rank {} has waited {:.1?} for {} in {}{call}{}",
                health.rank(),
                stall.next_warning,
                Ranks(&ranks),
                if call.is_collective() { &number } else { "" },
                obstacle.map_or(String::new(), |obstacle| format!(" ({obstacle})")),
            ));
            stall.next_warning = stall.next_warning.saturating_mul(2);
        }
        let next = stall.next_probe.min(stall.next_warning).min(timeout);
        stall.sleep = next.saturating_sub(stall.waited).min(grace).min(health.longest_sleep());
        Ok(stall.sleep)
    }
}

impl Health {
    #[inline]
    pub(crate) fn is_interruptible(&self) -> bool {
        self.interrupt.is_some()
    }

    /// How long a waiter may sleep before it has to [`heed_interrupt`](Self::heed_interrupt).
    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.is_interruptible() { INTERRUPT_POLL } else { Duration::MAX }
    }

    /// Aborts the group if the user has interrupted this thread, and says whether they have.
    pub(crate) fn heed_interrupt(&self) -> bool {
        let is_interrupted = self.interrupt.is_some_and(|ask| ask());
        if is_interrupted {
            self.confess(Cause::Aborted, "was interrupted");
        }
        is_interrupted
    }
}

fn world_ranks(health: &Health, awaited: &[Awaited]) -> Vec<usize> {
    let mut ranks: Vec<usize> =
        awaited.iter().filter_map(|it| Some(health.members[it.peer()?])).collect();
    if awaited.contains(&Awaited::Anyone) {
        let state = health.state();
        ranks.extend(
            health
                .members
                .iter()
                .filter(|&&rank| rank != health.rank() && !state.leavers.contains_key(&rank)),
        );
    }
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        self.progressed();
    }
}
