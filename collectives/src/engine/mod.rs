//! Runs one group's collectives, one at a time, on whichever thread holds it.

mod coalesce;
mod device;
mod direct;
mod finite;
mod in_place;
mod links;
#[cfg(feature = "cuda")]
mod nccl;
mod operations;
pub(crate) mod seat;
mod sharing;
mod steps;
mod update;

use std::sync::Arc;

use direct::Direct;
use links::Links;
use rankwise_transport::mesh::{Channel, Sleeper};

use crate::call::{Kind, Purpose};
use crate::group::Job;
use crate::health::{Health, Pace};
use crate::reduce::{Pointers, Reducer};
use crate::schedule::{Collective, Topology};
use crate::{ArgumentError, Call, Cause, DType, Error, ReduceOp, trace};

/// What every part of an operation needs to know about it.
#[derive(Clone, Copy, Debug)]
struct Context<'a> {
    health: &'a Health,
    call: Call,
    pace: Pace,
    rank: usize,
    size: usize,
}

/// One pass of an algorithm. An operation on a list of tensors makes several.
#[derive(Debug)]
struct Task<'a> {
    collective: Collective<'a>,
    /// Present for the collectives that reduce.
    reducer: Option<&'a Reducer>,
    /// For an all-gather, empty if the rank's part is in the output already.
    input: &'a [u8],
    output: &'a mut [u8],
}

#[derive(Debug)]
pub(crate) struct Engine {
    job: Arc<Job>,
    health: Arc<Health>,
    rank: usize,
    size: usize,
    /// Set by whoever takes the engine.
    pub(crate) pace: Pace,
    pub(crate) purpose: Option<Purpose>,
    call: Call,
    topology: Topology,
    links: Links,
    direct: Option<Direct>,
    /// How many memory segments the group has shared.
    segments: u64,
    pointers: Pointers,
    staging: Vec<u8>,
    #[cfg(feature = "cuda")]
    communicator: Option<crate::device::nccl::Communicator>,
}

impl Engine {
    pub(crate) fn new(
        job: Arc<Job>,
        health: Arc<Health>,
        rank: usize,
        channel: Channel,
        sleeper: Sleeper,
    ) -> Self {
        let size = health.members.len();
        let mut hosts: Vec<usize> =
            health.members.iter().map(|&rank| job.member(rank).host).collect();
        if !job.all_share_memory(&health.members) && hosts.iter().all(|&host| host == hosts[0]) {
            // Over TCP, ranks of one host are as far apart as hosts are.
            hosts = (0..size).collect();
        }
        let waker = channel.waker();
        health.on_news(move || waker.wake());
        Self {
            pace: job.pace(),
            job,
            health,
            rank,
            size,
            purpose: None,
            call: Call::new(Kind::SetUp),
            topology: Topology::new(&hosts),
            links: Links::new(channel, sleeper),
            direct: None,
            segments: 0,
            pointers: Pointers::with_capacity(size),
            staging: Vec::new(),
            #[cfg(feature = "cuda")]
            communicator: None,
        }
    }

    /// Runs `body` as the group's next operation.
    #[inline]
    fn operate<T>(
        &mut self,
        call: Call,
        body: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let call = self.purpose.map_or(call, |purpose| call.made_for(purpose));
        self.call = self.health.begin(call).map_err(|error| self.trace_unbegun(call, error))?;
        let began = self.job.trace.is_some().then(trace::now);
        let result = body(self);
        if result.is_ok() {
            self.health.end(self.call);
        }
        if let (Some(trace), Some(began)) = (&self.job.trace, began) {
            trace.add(self.health.id, self.call, began, result.as_ref().err());
        }
        result
    }

    #[cold]
    fn trace_unbegun(&self, call: Call, error: Error) -> Error {
        if let Some(trace) = &self.job.trace {
            let call = call.numbered(self.call.sequence() + 1);
            trace.add(self.health.id, call, trace::now(), Some(&error));
        }
        error
    }

    /// Spends a sequence number on a call that cannot be made, so that peers who made theirs notice.
    #[cold]
    pub(crate) fn refuse(&mut self, reason: ArgumentError) -> Error {
        let had_failed = self.health.has_failed();
        match self.operate(Call::new(Kind::Refused), |_| Ok(())) {
            Err(error) if had_failed => error,
            // If this very refusal ends the group, its reason is what the caller needs first.
            _ => reason.into(),
        }
    }

    /// Fails the group for what only this rank could not do.
    #[cold]
    fn give_up(&self, cause: Cause, deed: impl std::fmt::Display) -> Error {
        self.health.confess(cause, deed);
        self.health.error(Some(self.call))
    }

    /// Runs one pass of the current operation.
    #[inline]
    fn run(&mut self, task: Task<'_>) -> Result<(), Error> {
        let Self { call, pace, rank, size, .. } = *self;
        let context = Context { health: &self.health, call, pace, rank, size };
        if let Some(direct) = &mut self.direct {
            return direct.run(&context, task, &mut self.pointers);
        }
        if is_empty(&task.collective, size) {
            // Even nothing has to be agreed on.
            return self.all_agree(true).map(drop);
        }
        let forced = self.job.options.forced_algorithm();
        steps::run(&context, task, forced, &self.topology, &mut self.links, &mut self.pointers)
    }

    /// Waits for all ranks, and says whether all of them passed true.
    fn all_agree(&mut self, ours: bool) -> Result<bool, Error> {
        let mut all = [u8::from(ours)];
        let reducer = Reducer::new(DType::U8, ReduceOp::And, self.size);
        let collective = Collective::AllReduce { len: 1 };
        self.run(Task { collective, reducer: reducer.as_ref(), input: &[], output: &mut all })?;
        Ok(all == [1])
    }

    /// Waits until peers have accepted everything that this rank sent them.
    pub(crate) fn confirm_delivery(&self) -> Result<(), Error> {
        self.links.last_sent().try_for_each(|(peer, call)| self.health.confirm(peer, call))
    }
}

fn is_empty(collective: &Collective<'_>, size: usize) -> bool {
    use Collective::*;
    match *collective {
        AllReduce { len } | Broadcast { len, .. } | Reduce { len, .. } => len == 0,
        AllGather { parts }
        | Gather { parts, .. }
        | Scatter { parts, .. }
        | ReduceScatter { parts } => parts.total(size) == 0,
        // Every pair checks its own counts.
        AllToAll { .. } => false,
    }
}
