//! What a seed stands for: a job, its network, and what goes wrong.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

/// How many collectives a rank makes in each group, the set-up included.
pub(super) const CALLS: u64 = 5;
/// The id of the group that has newcomers too. It counts as each rank's second.
pub(super) const LARGER: u64 = 1001;
/// Stands for a freeze or a cut that never ends.
pub(super) const FOR_EVER: Duration = Duration::from_secs(1 << 30);

pub(super) const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A time between the two, with each order of magnitude as likely as the next.
pub(super) fn between(random: &mut Rng, least: Duration, most: Duration) -> Duration {
    let ratio = (most.as_micros() / least.as_micros()) as u32;
    let low = least * (1 << random.u32(..=ratio.ilog2()));
    Duration::from_micros(random.u64(low.as_micros() as u64..=most.min(2 * low).as_micros() as u64))
}

/// A partition: nothing leaves these ranks, or nothing reaches them, or both.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub(super) ranks: Range<usize>,
    pub(super) outward: bool,
    pub(super) inward: bool,
    pub(super) length: Duration,
}

/// What happens to a rank, or what it does in place of a call.
#[derive(Clone, Debug)]
pub(super) enum Disruption {
    Death,
    Freeze(Duration),
    Cut(Cut),
    Delay(Duration),
    /// A delay, for which the rank holds a lease.
    Pause(Duration),
    Mismatch,
    Close,
    Abort,
    /// A stop, with this precedence.
    Claim(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Injection {
    pub(super) rank: usize,
    /// In which of the rank's groups, counted from 0, and at which call.
    pub(super) place: (u64, u64),
    /// Whether it comes once the rank has begun that call.
    pub(super) is_during: bool,
    pub(super) disruption: Disruption,
}

/// A way to break what the protocol rests on, which the checks must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sabotage {
    /// A silent host is taken for dead, so any side is a majority.
    SilenceIsDeath,
    /// Rank 0's answers to a census are lost.
    LostCensus,
    /// Stacks are lost.
    LostStack,
    /// A poll's time never comes.
    NoTimers,
    /// A newcomer that has not entered shrinks its group all the same.
    EagerNewcomer,
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) size: usize,
    /// So many of the last ranks are newcomers, whom the others let in after their last call.
    pub(super) newcomers: usize,
    pub(super) ranks_per_host: usize,
    /// Whether a collective waits for one neighbour, as on links, or for all, as in shared memory.
    pub(super) is_ring: bool,
    pub(super) timeout: Duration,
    pub(super) patience: Duration,
    /// The longest that a message takes for one hop, and a rank to react to an error.
    pub(super) latency: Duration,
    pub(super) injections: Vec<Injection>,
    /// How many more disruptions strike, each a rank that has just voted.
    pub(super) vote_disruptions: u32,
    /// With just one fault, the ranks that everyone else must name. If none, nothing may fail.
    pub(super) culprits: Option<Range<usize>>,
    pub(super) sabotage: Option<Sabotage>,
}

impl Plan {
    /// Small jobs have the closest races and cost the least, so most are small.
    pub(super) fn size(random: &mut Rng) -> usize {
        match random.u32(..500) {
            0 => random.usize(25..=100),
            1..20 => random.usize(9..=24),
            _ => random.usize(3..=8),
        }
    }

    /// One fault, on a network that is otherwise well.
    pub(super) fn single(random: &mut Rng, size: usize) -> Self {
        let mut plan = Self {
            size,
            newcomers: 0,
            ranks_per_host: random.usize(1..=8.min((size - 1) / 2)),
            is_ring: random.bool(),
            timeout: millis(if random.u8(..4) == 0 { 30_000 } else { 2000 }),
            patience: millis(60_000),
            latency: between(random, millis(1), millis(10)),
            injections: Vec::new(),
            vote_disruptions: 0,
            culprits: None,
            sabotage: None,
        };
        let (rank, place) = (random.usize(..size), (0, random.u64(1..CALLS - 2)));
        let (one, host) = (rank..rank + 1, plan.host_of(rank));
        // These outlast the deadline and the census, or end well before the deadline.
        let long = plan.timeout + millis(random.u64(2000..8000) + 8 * size as u64);
        let lasting = if random.bool() { long } else { FOR_EVER };
        let brief = between(random, millis(1), plan.timeout / 4);
        let cut = |length| Cut { ranks: host.clone(), outward: true, inward: true, length };
        let (disruption, culprits) = match random.u8(..13) {
            0 | 1 => (Disruption::Death, one),
            2 | 3 => (Disruption::Freeze(lasting), one),
            4 | 5 => (Disruption::Cut(cut(lasting)), host),
            6 => (Disruption::Delay(long), one),
            7 => (Disruption::Mismatch, one),
            8 => (Disruption::Close, one),
            9 => (Disruption::Abort, one),
            10 => {
                let (rival, disruption) =
                    ((rank + random.usize(1..size)) % size, Disruption::Claim(2));
                plan.injections.push(Injection {
                    rank: rival,
                    place,
                    is_during: false,
                    disruption,
                });
                (Disruption::Claim(1), one)
            }
            11 => (Disruption::Pause(long), 0..0),
            _ if random.bool() => (Disruption::Freeze(brief), 0..0),
            _ => (Disruption::Cut(cut(brief)), 0..0),
        };
        plan.injections.push(Injection::new(random, rank, place, disruption));
        Self { culprits: Some(culprits), ..plan }
    }

    /// Many faults, also during agreements and in shrunk groups, on a network that may be very slow.
    pub(super) fn many(random: &mut Rng, size: usize) -> Self {
        let mut plan = Self {
            patience: between(random, millis(10), millis(40_000)),
            latency: between(random, millis(1), millis(2000)),
            vote_disruptions: random.u32(..8),
            culprits: None,
            ..Self::single(random, size)
        };
        for _ in 0..random.u8(..5) {
            let (rank, place) = (random.usize(..size), (random.u64(..3), random.u64(..CALLS)));
            let disruption = match random.u8(..8) {
                0 => Disruption::Close,
                1 => Disruption::Mismatch,
                2 => Disruption::Delay(between(random, millis(1000), millis(60_000))),
                _ => plan.sudden_disruption(random, rank),
            };
            plan.injections.push(Injection::new(random, rank, place, disruption));
        }
        plan
    }

    /// The faults of [`many`](Self::many) or [`split`](Self::split), around a growth.
    pub(super) fn growing(random: &mut Rng, size: usize) -> Self {
        let faults = if random.u8(..4) == 0 { Self::split } else { Self::many };
        let mut plan = Self { newcomers: random.usize(1..size), ..faults(random, size) };
        // An earlier fault would leave nothing to grow.
        for injection in plan.injections.iter_mut().filter(|it| it.place.0 == 0) {
            injection.place = [(0, CALLS - 1), (1, 0), (1, 2)][random.usize(..3)];
        }
        plan
    }

    /// A long partition, behind which ranks go on and then die, while others may be busy.
    pub(super) fn split(random: &mut Rng, size: usize) -> Self {
        let mut plan = Self { vote_disruptions: random.u32(..2), ..Self::many(random, size) };
        let (ranks, length) = (0..plan.host_of(random.usize(..size / 2)).end, FOR_EVER);
        let cut = Disruption::Cut(Cut { ranks, outward: true, inward: true, length });
        plan.injections = vec![Injection::new(random, 0, (0, 1), cut)];
        for rank in 0..size {
            let delay = Disruption::Delay(between(random, millis(1000), millis(60_000)));
            let (call, is_busy, dies) = (random.u64(..CALLS), random.bool(), random.u8(..4) > 0);
            plan.injections.extend(is_busy.then(|| Injection::new(random, rank, (0, 1), delay)));
            plan.injections
                .extend(dies.then(|| Injection::new(random, rank, (1, call), Disruption::Death)));
        }
        plan
    }

    /// Something that can strike `rank` at any moment.
    pub(super) fn sudden_disruption(&self, random: &mut Rng, rank: usize) -> Disruption {
        let length = match random.u8(..8) {
            0 => FOR_EVER,
            1 => between(random, millis(20_000), millis(80_000)),
            _ => between(random, millis(200), millis(6000)),
        };
        match random.u8(..8) {
            0..3 => Disruption::Death,
            3 => Disruption::Freeze(length),
            _ => {
                let last = random.usize(rank..self.size.min(rank + self.size / 2 + 1));
                let (outward, inward) =
                    [(true, true), (true, false), (false, true)][random.usize(..3)];
                let ranks = self.host_of(rank).start..self.host_of(last).end;
                Disruption::Cut(Cut { ranks, outward, inward, length })
            }
        }
    }

    fn host_of(&self, rank: usize) -> Range<usize> {
        let first = rank - rank % self.ranks_per_host;
        first..self.size.min(first + self.ranks_per_host)
    }
}

impl Injection {
    fn new(random: &mut Rng, rank: usize, place: (u64, u64), disruption: Disruption) -> Self {
        let is_sudden =
            matches!(disruption, Disruption::Death | Disruption::Freeze(_) | Disruption::Cut(_));
        Self { rank, place, is_during: is_sudden && random.bool(), disruption }
    }
}
