//! From two samples of each rank to each rank's lag between them.

use std::collections::BTreeMap;
use std::time::Duration;

/// So much more of its time may a rank compute before that shows it to be slow by itself.
const CPU_MARGIN: f64 = 0.05;

/// What a program's progress is counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Steps,
    /// Collectives, for a program that has made no step.
    Calls,
}

/// What a rank tells the judge. The times are its totals so far, by its own clock.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sample {
    pub(crate) elapsed: Duration,
    /// Its waiting in collectives without a root, in those with one, and for messages.
    pub(crate) symmetric: Duration,
    pub(crate) rooted: Duration,
    pub(crate) messages: Duration,
    pub(crate) cpu: Duration,
    /// How long it was ready to run and had no core, if it was asked.
    pub(crate) run_delay: Option<Duration>,
    /// Whether it has exchanged messages with lower ranks, higher ones or both since its last sample.
    pub(crate) directions: u8,
    /// The ids of the groups in which it has made collectives since then.
    pub(crate) groups: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lag {
    /// The length of the round.
    pub(super) seconds: f64,
    /// The share of it by which the typical other rank has waited longer. It may be negative.
    pub(super) share: f64,
    /// The part of that which a lack of cores can't explain.
    pub(super) own_share: f64,
}

/// One rank's round, in shares of its length.
struct Shares {
    rank: usize,
    seconds: f64,
    waited: f64,
    /// Without the waiting that programs do by design.
    held_up: f64,
    cpu: f64,
    run_delay: Option<f64>,
}

impl Shares {
    fn new(rank: usize, unit: Unit, before: &Sample, after: &Sample) -> Option<Self> {
        let seconds =
            after.elapsed.checked_sub(before.elapsed).filter(|it| !it.is_zero())?.as_secs_f64();
        let share = |from: Duration, to: Duration| to.saturating_sub(from).as_secs_f64() / seconds;
        let symmetric = share(before.symmetric, after.symmetric);
        let rooted = share(before.rooted, after.rooted);
        Some(Self {
            rank,
            seconds,
            waited: symmetric + rooted + share(before.messages, after.messages),
            // Outside steps, a root is typically loading or saving what it hands out or collects.
            // In a step, DDP's broadcast of buffers is where ranks wait for a slow data loader.
            held_up: if unit == Unit::Steps { symmetric + rooted } else { symmetric },
            cpu: share(before.cpu, after.cpu),
            run_delay: before.run_delay.zip(after.run_delay).map(|(from, to)| share(from, to)),
        })
    }

    /// The least of `lag` that this rank would have with cores to spare. It uses `extra_cpu` more
    /// than the typical other rank.
    fn own_part(&self, lag: f64, extra_cpu: f64) -> f64 {
        let undelayed = lag - self.run_delay.unwrap_or(1.0);
        // A lack of cores stretches the extra work as much as the rest.
        let runnable = (self.cpu + self.run_delay.unwrap_or(0.0)).min(1.0);
        let extra_work = extra_cpu / self.cpu.max(f64::EPSILON) * runnable - CPU_MARGIN;
        undelayed.max(extra_work).max(0.0).min(lag)
    }
}

/// The lags of the ranks that have others to be compared with.
pub(super) fn lags(
    unit: Unit,
    before: &BTreeMap<usize, Sample>,
    after: &BTreeMap<usize, Sample>,
) -> BTreeMap<usize, Lag> {
    // Ranks are alike if collectives join them, and if their messages go the same ways. That keeps
    // apart the ends of a pipeline, and a server and its clients.
    let (parts, mut alike) = (Parts::new(after.values()), BTreeMap::<_, Vec<Shares>>::new());
    for (&rank, sample) in after {
        if let (Some(&group), Some(before)) = (sample.groups.first(), before.get(&rank)) {
            let ranks = alike.entry((parts.of(group), sample.directions)).or_default();
            ranks.extend(Shares::new(rank, unit, before, sample));
        }
    }
    let mut lags = BTreeMap::new();
    for ranks in alike.values().filter(|ranks| ranks.len() > 1) {
        let waited = Ranking::new(ranks.iter().map(|it| it.waited));
        let held_up = Ranking::new(ranks.iter().map(|it| it.held_up));
        let cpu = Ranking::new(ranks.iter().map(|it| -it.cpu));
        for it in ranks {
            let share = waited.excess_over(it.waited).min(held_up.excess_over(it.held_up));
            let own_share = it.own_part(share, cpu.excess_over(-it.cpu));
            lags.insert(it.rank, Lag { seconds: it.seconds, share, own_share });
        }
    }
    lags
}

/// At least two values, in ascending order.
struct Ranking(Vec<f64>);

impl Ranking {
    fn new(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }

    /// By how much more than half of the others exceed `own`, which is one of the values.
    fn excess_over(&self, own: f64) -> f64 {
        let middle = (self.0.len() - 2) / 2;
        self.0[middle + usize::from(own <= self.0[middle])] - own
    }
}

/// Sorts groups into those that ranks join, directly or through other groups.
struct Parts {
    /// For a group, a lower one of its part.
    lower: BTreeMap<u64, u64>,
}

impl Parts {
    fn new<'a>(samples: impl Iterator<Item = &'a Sample>) -> Self {
        let mut parts = Self { lower: BTreeMap::new() };
        for sample in samples {
            let joined = Vec::from_iter(sample.groups.iter().map(|&group| parts.of(group)));
            let lowest = joined.iter().copied().min().unwrap_or(0);
            let others = joined.iter().chain(&sample.groups).filter(|&&group| group != lowest);
            parts.lower.extend(others.map(|&group| (group, lowest)));
        }
        parts
    }

    /// The lowest group of the part that `group` is in.
    fn of(&self, mut group: u64) -> u64 {
        while let Some(&lower) = self.lower.get(&group) {
            group = lower;
        }
        group
    }
}
