//! What a page was showing when it asked.
//!
//! The ids of tensors, hits and watchpoints mean something else to the next job or the next run of
//! the server, and an order to go on is not meant for a hit that the user has yet to see.

use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::reply::Refusal;
use crate::server::hub::Hub;
use crate::server::job::Job;

const HEADER: &str = "rankwise-seen";

#[derive(Deserialize)]
struct Shown {
    run: String,
    job: u64,
    /// The hit that had paused the job.
    hit: Option<u64>,
}

/// A request that doesn't say is about whatever is there.
pub struct Seen(Option<Shown>);

impl Seen {
    pub fn read(headers: &HeaderMap) -> Result<Self, String> {
        let shown = headers.get(HEADER).map(|it| serde_json::from_slice(it.as_bytes()));
        shown.transpose().map(Self).map_err(|error| format!("cannot read {HEADER}: {error}"))
    }

    fn check(&self, is_stale: impl FnOnce(&Shown) -> bool, reason: &str) -> Result<(), Refusal> {
        match self.0.as_ref().is_some_and(is_stale) {
            true => Err(Refusal(StatusCode::CONFLICT, reason.into())),
            false => Ok(()),
        }
    }

    pub fn check_run(&self, hub: &Hub) -> Result<(), Refusal> {
        self.check(|shown| shown.run != hub.run, "the debugger's server has been restarted")
    }

    pub fn check_job(&self, job: &Job) -> Result<(), Refusal> {
        self.check(|shown| shown.job != job.serial, "another job has attached")
    }

    pub fn check_hit(&self, job: &Job) -> Result<(), Refusal> {
        let is_stale = |shown: &Shown| job.hits.pausing.is_some_and(|hit| Some(hit) != shown.hit);
        self.check(is_stale, "a hit has just paused the job")
    }
}
