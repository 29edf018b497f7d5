//! How a debugger pauses a job, and stops it for the earliest of its ranks' findings.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwise_transport::mesh::Birth;

use super::notice::{Fault, MAX_ACCOUNT_BYTES, Notice};
use super::{Health, State};
use crate::Cause;

/// How long a claim waits for ranks that may yet make an earlier one.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(40);

/// One rank's reason to [stop](Brake::stop) the job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The lowest wins, and in a tie the lowest rank's. A step and a place in it, say.
    pub precedence: [u64; 2],
    /// What the group's error says. It is cut to 8 KiB.
    pub account: String,
    /// For the other ranks' programs to read. It is dropped if it is over 8 KiB.
    pub details: String,
}

impl Claim {
    /// A claim with these fields.
    pub fn new(precedence: [u64; 2], account: String, details: String) -> Self {
        Self { precedence, account, details }
    }
}

/// Pauses the deadlines in the job of a [group](crate::ProcessGroup::brake), or stops the group for
/// the earliest of its ranks' [claims](Claim), from any thread.
///
/// It doesn't keep the group alive, and does nothing once that has been dropped.
#[derive(Clone, Debug)]
pub struct Brake {
    health: Weak<Health>,
    birth: Birth,
    rank: usize,
    world_size: usize,
    job: String,
    host: String,
}

impl Brake {
    pub(crate) fn new(health: &Arc<Health>, birth: Birth, job: String) -> Self {
        let (rank, members) = (health.rank(), health.control.members());
        let (world_size, host) = (members.len(), members[rank].host_name.clone());
        Self { health: Arc::downgrade(health), birth, rank, world_size, job, host }
    }

    /// This process's rank in the whole job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the whole job.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// A name that all ranks of this job have, and no other job.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// The name of this rank's host.
    pub fn host(&self) -> &str {
        &self.host
    }

    fn health(&self) -> Option<Arc<Health>> {
        self.health.upgrade().filter(|_| !self.birth.is_inherited())
    }

    /// Stops the clocks of all deadlines in the job, on every rank and in every group, for `lease`
    /// from now and a minute at most. To stay paused, call it again several times in that span.
    ///
    /// Deaths, aborts and mismatches are still noticed at once.
    pub fn pause(&self, lease: Duration) {
        let health = self.health().filter(|it| it.registry.is_lease_news(self.rank, lease));
        let Some(health) = health else { return };
        health.registry.grant_lease(self.rank, lease);
        let millis = lease.as_millis().try_into().unwrap_or(u64::MAX);
        health.broadcast(&Notice::Pause { millis });
    }

    /// Ends this rank's lease early.
    pub fn resume(&self) {
        self.pause(Duration::ZERO);
    }

    /// Fails the group, and the winner's other groups, for the first of all members' claims.
    ///
    /// It waits up to 10 s, until each member has made a claim, is waiting for a peer, or has gone.
    /// Then it returns the [`verdict`](Self::verdict).
    pub fn stop(&self, mut claim: Claim) -> Option<Claim> {
        let health = self.health()?;
        claim.account = Fault::new(Cause::Aborted, Vec::new(), claim.account).account;
        if claim.details.len() > MAX_ACCOUNT_BYTES {
            claim.details.clear();
        }
        if !health.has_failed() {
            health.broadcast(&Notice::Claim(claim.clone()));
            health.update(|state| drop(state.claims.insert(self.rank, claim)));
            health.settle_claims();
        }
        self.verdict()
    }

    /// The precedence and the rank of the first claim so far.
    ///
    /// A rank that has got past it with no claim of its own should [`stop`](Self::stop) with a
    /// precedence of `[u64::MAX; 2]`, so that the claimant need not wait for it.
    pub fn first_claim(&self) -> Option<([u64; 2], usize)> {
        self.health()?.state().first_claim().map(|(rank, claim)| (claim.precedence, rank))
    }

    /// The claim for which the group has failed, if that is why it has.
    pub fn verdict(&self) -> Option<Claim> {
        let health = self.health()?;
        let state = health.state();
        let fault = state.fault.as_ref()?;
        let claim = state.claims.get(&fault.ranks[0]).filter(|it| it.account == fault.account);
        claim.cloned().inspect(|_| health.note_failure_known())
    }
}

impl State {
    fn first_claim(&self) -> Option<(usize, &Claim)> {
        let claims = self.claims.iter().map(|(rank, claim)| (*rank, claim));
        claims.min_by_key(|(rank, claim)| (claim.precedence, *rank))
    }

    fn is_out(&self, rank: usize) -> bool {
        self.leavers.contains_key(&rank) || self.has_departed(rank)
    }
}

impl Health {
    /// The first claimant decides, and the others only if it doesn't.
    fn settle_claims(&self) {
        let start = Instant::now();
        let (rank, account) = loop {
            let mut state = self.state();
            let Some((first, claim)) = state.first_claim().filter(|_| state.fault.is_none()) else {
                return;
            };
            let winner = (first, claim.account.clone());
            let mut open = self.members.to_vec();
            open.retain(|rank| !state.claims.contains_key(rank) && !state.is_out(*rank));
            let is_waiting = |rank| state.reports.get(rank).is_some_and(|it| !it.awaits.is_empty());
            let is_due = if first == self.rank() {
                let is_polled = start.elapsed() >= POLL;
                open.iter().all(|rank| is_polled && is_waiting(rank)) || start.elapsed() > PATIENCE
            } else {
                state.is_out(first) || start.elapsed() > 2 * PATIENCE
            };
            if is_due {
                break winner;
            }
            if first == self.rank() {
                // All must be waiting in one round: a rank that waited before may have gone on.
                state.reports.clear();
                open.iter().for_each(|&rank| self.send(rank, &Notice::Probe { focus: u64::MAX }));
            }
            drop(state);
            let round = POLL + Duration::from_micros(200) * open.len() as u32;
            drop(self.wait_for(round, |state| state.fault.is_some()));
        };
        let fault = Fault::new(Cause::Aborted, vec![rank], account);
        self.declare(fault.clone());
        let groups = self.registry.groups().into_iter();
        groups
            .filter(|group| group.members.contains(&rank))
            .for_each(|it| it.declare(fault.clone()));
        self.note_failure_known();
    }
}
