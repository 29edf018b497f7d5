//! The processes that tried to attach and could not.

use std::collections::VecDeque;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use crate::server::limits;

#[derive(Serialize)]
struct Refusal {
    who: String,
    reason: String,
    /// How many processes.
    count: u64,
    /// Of the last, in seconds since 1970.
    time: u64,
}

/// The latest, the oldest first. The ranks of one job on one host count as one.
#[derive(Default, Serialize)]
pub struct Refusals(VecDeque<Refusal>);

impl Refusals {
    pub fn add(&mut self, who: String, reason: &str) {
        let same = self.0.iter().position(|it| it.who == who && it.reason == reason);
        let count = 1 + same.and_then(|place| self.0.remove(place)).map_or(0, |it| it.count);
        if self.0.len() == limits::REFUSALS {
            self.0.pop_front();
        }
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.0.push_back(Refusal { who, reason: reason.into(), count, time });
    }
}
