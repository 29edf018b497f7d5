//! For whom a rank waits, and how much it has waited lately.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;

use crate::server::limits;

/// What a rank says of its waiting. Times are in seconds, on its own clock.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    #[serde(skip)]
    pub elapsed: f64,
    /// In all.
    pub waited: f64,
    pub call: String,
    pub site: String,
    /// In that call.
    pub waiting: f64,
    /// The first of the ranks that it waits for.
    pub waits_for: Vec<u32>,
    /// How many more there are.
    pub unlisted: usize,
}

/// One second of the job's running, or the start of one.
#[derive(Default)]
struct Second {
    elapsed: f64,
    waited: f64,
    /// Whom the rank was last seen waiting for, if they were few.
    awaited: Vec<u32>,
}

#[derive(Default)]
pub struct Health {
    pub latest: Option<Sample>,
    history: VecDeque<Second>,
    /// The job was paused at the latest sample.
    was_paused: bool,
}

impl Health {
    /// A pause is left out of the history: it would push out what the user paused to look at.
    pub fn record(&mut self, sample: Sample, is_paused: bool) {
        let is_time = |time: f64| time.is_finite() && time >= 0.0;
        if ![sample.elapsed, sample.waited, sample.waiting].into_iter().all(is_time) {
            return;
        }
        if let Some(last) = &self.latest {
            let span = sample.elapsed - last.elapsed;
            // A rank has two calls open, and one may overtake the other.
            if span <= 0.0 {
                return;
            }
            if !self.was_paused {
                let share = ((sample.waited - last.waited) / span).clamp(0.0, 1.0);
                self.extend(span, share, &sample.waits_for);
            }
        }
        (self.latest, self.was_paused) = (Some(sample), is_paused);
    }

    fn extend(&mut self, span: f64, share: f64, awaited: &[u32]) {
        let mut left = span.min(limits::HEALTH_SECONDS as f64);
        while left > 0.0 {
            let mut second = match self.history.back() {
                Some(last) if last.elapsed < 1.0 - 1e-9 => self.history.pop_back(),
                _ => None,
            }
            .unwrap_or_default();
            let part = left.min(1.0 - second.elapsed);
            second.elapsed += part;
            second.waited += part * share;
            left -= part;
            if (1..=limits::FEW_RANKS).contains(&awaited.len()) {
                second.awaited = awaited.into();
            }
            if self.history.len() == limits::HEALTH_SECONDS {
                self.history.pop_front();
            }
            self.history.push_back(second);
        }
    }

    /// The percentage of each second that it waited, the oldest first.
    pub fn percentages(&self) -> Vec<u8> {
        self.history.iter().map(|it| (100.0 * it.waited / it.elapsed).round() as u8).collect()
    }

    /// The percentage of them all.
    pub fn percentage(&self) -> u8 {
        let sum = |part: fn(&Second) -> f64| self.history.iter().map(part).sum::<f64>();
        (100.0 * sum(|it| it.waited) / sum(|it| it.elapsed)).round() as u8
    }

    /// The rank that it was seen waiting for in more of them than any other.
    pub fn most_awaited(&self) -> Option<u32> {
        let mut counts = BTreeMap::<u32, usize>::new();
        for &rank in self.history.iter().flat_map(|second| &second.awaited) {
            *counts.entry(rank).or_default() += 1;
        }
        let most = *counts.values().max()?;
        counts.retain(|_, count| *count == most);
        counts.pop_first().filter(|_| counts.is_empty()).map(|(rank, _)| rank)
    }
}
