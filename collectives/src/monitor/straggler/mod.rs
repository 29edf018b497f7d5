//! Decides which ranks keep the others waiting. It has no I/O and reads no clock.
//!
//! The last rank to arrive waits least. So a rank's *lag* is how much longer than it the typical other
//! rank has waited, as a share of the time. Waiting is summed over all groups, which follows a chain
//! of waits to its end. Each *round*, between two samples of all ranks, gives one lag for each rank,
//! and a rank is slow if its lags are both large and steady.

mod round;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwise_transport::text::{numbered, singular_or_plural};
use round::Lag;
pub(super) use round::{Sample, Unit};

/// A round has at least this many steps or calls.
const ROUND: u64 = 6;
/// The numbers of latest rounds that are tested. The longer ones find a rank that is slow unevenly.
const WINDOWS: [usize; 4] = [8, 16, 32, 64];
/// The least mean lag of a slow rank. One that takes 20% longer has 17%.
const SLOW: f64 = 0.10;
/// The least that must be left of it when a lack of cores is allowed for.
const OWN: f64 = 0.05;
/// And the least number of standard errors in what is left. It is high, since a job runs many tests.
const STEADY: f64 = 8.0;
/// From this lag on, a rank is asked for its run delay.
const SUSPECT: f64 = 0.05;

/// How far the judging rank's program has come.
#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    pub(super) unit: Unit,
    pub(super) count: u64,
}

/// A rank's lags over several rounds.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    count: u64,
    seconds: f64,
    seconds_lost: f64,
}

impl Tally {
    fn add(mut self, (count, lag): &(u64, Lag)) -> Self {
        self.count += count;
        self.seconds += lag.seconds;
        self.seconds_lost += lag.seconds * lag.share;
        self
    }
}

/// Ranks that were named in one warning, with their lags from the first round that it rested on.
#[derive(Debug)]
struct Verdict {
    unit: Unit,
    ranks: BTreeMap<usize, Tally>,
}

/// A sentence, and the ranks that it names.
pub(super) type Warning = (String, Vec<usize>);

impl Verdict {
    fn warning(&self, singular: &'static str, plural: &'static str) -> Warning {
        let (named, tallies) = (Vec::from_iter(self.ranks.keys().copied()), self.ranks.values());
        let shares = tallies.clone().map(|it| it.seconds_lost / it.seconds);
        let percent = (100.0 * shares.sum::<f64>() / named.len() as f64).clamp(0.0, 100.0);
        let (count, ranks) =
            (tallies.map(|it| it.count).min().unwrap_or(0), numbered("rank", &named));
        let sentence = format!(
            "{ranks} {} slow: {} kept the others waiting for {percent:.0}% of the last {count} {}",
            singular_or_plural(&named, singular, plural),
            singular_or_plural(&named, "it", "they"),
            if self.unit == Unit::Steps { "steps" } else { "calls" },
        );
        (sentence, named)
    }
}

#[derive(Debug, Default)]
pub(super) struct Judge {
    last: Option<(Progress, BTreeMap<usize, Sample>)>,
    /// Each rank's latest rounds in a row, newest first, with the steps or calls in each.
    rounds: BTreeMap<usize, VecDeque<(u64, Lag)>>,
    verdicts: Vec<Verdict>,
    named: BTreeSet<usize>,
}

impl Judge {
    /// Whether the program has come far enough for the next samples.
    pub(super) fn is_due(&self, now: Progress) -> bool {
        let last = self.last.as_ref().map(|it| it.0).filter(|last| last.unit == now.unit);
        now.count >= last.map_or(1, |last| last.count + ROUND)
    }

    /// Forgets the rounds so far and the one under way, as after a pause.
    pub(super) fn start_afresh(&mut self) {
        (self.last, self.rounds) = Default::default();
    }

    /// The ranks whose next samples need a run delay, which costs too much to ask of all.
    pub(super) fn suspects(&self) -> BTreeSet<usize> {
        let is_suspect = |rounds: &VecDeque<(u64, Lag)>| {
            let latest = rounds.iter().take(WINDOWS[0]).map(|it| it.1.share);
            rounds[0].1.share >= SUSPECT || latest.sum::<f64>() >= SUSPECT * WINDOWS[0] as f64
        };
        let unnamed = self.rounds.iter().filter(|(rank, _)| !self.named.contains(rank));
        unnamed.filter(|(_, rounds)| is_suspect(rounds)).map(|(rank, _)| *rank).collect()
    }

    /// Ends a round with these ranks' samples, and gives a warning if it shows new slow ranks.
    pub(super) fn take_samples(
        &mut self,
        now: Progress,
        samples: BTreeMap<usize, Sample>,
    ) -> Option<Warning> {
        let last = self.last.take().filter(|(last, _)| last.unit == now.unit);
        let (count, lags) = last.map_or_else(Default::default, |(last, earlier)| {
            (now.count.saturating_sub(last.count), round::lags(now.unit, &earlier, &samples))
        });
        self.last = Some((now, samples));
        for verdict in self.verdicts.iter_mut().filter(|it| it.unit == now.unit) {
            for (rank, tally) in &mut verdict.ranks {
                *tally = lags.get(rank).map_or(*tally, |lag| tally.add(&(count, *lag)));
            }
        }

        self.rounds.retain(|rank, _| lags.contains_key(rank));
        let mut ranks = BTreeMap::new();
        for (rank, lag) in lags {
            let rounds = self.rounds.entry(rank).or_default();
            rounds.push_front((count, lag));
            rounds.truncate(WINDOWS[WINDOWS.len() - 1]);
            let rounds = &*rounds.make_contiguous();
            let mut windows = WINDOWS.iter().filter_map(|&len| rounds.get(..len));
            if let Some(window) = windows.find(|window| is_slow(window))
                && self.named.insert(rank)
            {
                ranks.insert(rank, window.iter().fold(Tally::default(), Tally::add));
            }
        }
        if ranks.is_empty() {
            return None;
        }
        self.verdicts.push(Verdict { unit: now.unit, ranks });
        self.verdicts.last().map(|it| it.warning("is", "are"))
    }

    /// A line for each warning so far, with what its ranks have cost since.
    pub(super) fn summary(&self) -> Vec<Warning> {
        self.verdicts.iter().map(|it| it.warning("was", "were")).collect()
    }
}

fn is_slow(window: &[(u64, Lag)]) -> bool {
    let (lags, len) = (window.iter().map(|it| it.1.own_share), window.len() as f64);
    let mean = lags.clone().sum::<f64>() / len;
    let variance = lags.map(|lag| (lag - mean).powi(2)).sum::<f64>() / (len - 1.0);
    let whole = window.iter().map(|it| it.1.share).sum::<f64>() / len;
    whole >= SLOW && mean >= OWN && mean >= STEADY * (variance / len).sqrt()
}
