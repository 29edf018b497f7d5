//! How a debugger pauses a job, and stops it for the earliest of its ranks' findings.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rankwise_transport::mesh::Birth;

use super::handle::Health;
use super::status::Status;
use crate::membership::{Claim, MAX_MEMO_WORDS};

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
    /// The longest [memo](Self::send_memo).
    pub const MAX_MEMO_WORDS: usize = MAX_MEMO_WORDS;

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

    /// What this rank is doing now, in all groups of its job. It asks no other rank, and never
    /// waits for the rank's own calls.
    pub fn status(&self) -> Option<Status> {
        Some(self.health()?.registry.status())
    }

    /// Stops the clocks of all deadlines in the job, on every rank and in every group, for `lease`
    /// from now and a minute at most. To stay paused, call it again several times in that span.
    ///
    /// Deaths, aborts and mismatches are still noticed at once.
    pub fn pause(&self, lease: Duration) {
        self.health().inspect(|health| health.with(|it| it.pause(lease)));
    }

    /// Ends this rank's lease early.
    pub fn resume(&self) {
        self.pause(Duration::ZERO);
    }

    /// The group's members, as ranks of the whole job.
    pub fn members(&self) -> Vec<usize> {
        self.health().map_or_else(Vec::new, |health| health.members.to_vec())
    }

    /// Sends a member a memo, which has no place in the order of the group's calls. It never waits.
    ///
    /// A memo is lost if it is too long, if that rank has gone, or if it lets 32 MiB pile up.
    pub fn send_memo(&self, rank: usize, words: Vec<u64>) {
        if let Some(health) = self.health().filter(|_| words.len() <= MAX_MEMO_WORDS) {
            health.with(|it| it.send_memo(rank, words));
        }
    }

    /// The memos that have come since the last call, each with its sender.
    pub fn take_memos(&self) -> Vec<(usize, Vec<u64>)> {
        self.health().map_or_else(Vec::new, |health| health.with(|it| it.take_memos()))
    }

    /// Fails the group, and the winner's other groups, for the first of all members' claims.
    ///
    /// It waits up to 10 s, until each member has made a claim, is waiting for a peer, or has gone.
    /// Then it returns the [`verdict`](Self::verdict).
    pub fn stop(&self, claim: Claim) -> Option<Claim> {
        let health = self.health()?;
        let mut stop = health.with(|it| it.begin_stop(claim));
        if let Some(fault) = health.block_on(|it| it.poll_stop(&mut stop)) {
            health.declare(fault.clone());
            let groups = health.registry.with(|it, _| it.groups_with(fault.ranks[0]));
            groups.into_iter().for_each(|key| health.registry.declare(key, fault.clone()));
            health.note_failure_known();
        }
        self.verdict()
    }

    /// Notes that the job is meant to end, so that an elastic one doesn't go on without this rank.
    ///
    /// The group still works, as the program may have something to save.
    pub fn ask_to_end(&self, reason: String) {
        self.health().inspect(|health| _ = health.registry.reason_to_end.set(reason));
    }

    /// What this rank first gave to [`ask_to_end`](Self::ask_to_end).
    pub fn reason_to_end(&self) -> Option<String> {
        self.health()?.registry.reason_to_end.get().cloned()
    }

    /// The precedence and the rank of the first claim so far.
    ///
    /// A rank that has got past it with no claim of its own should [`stop`](Self::stop) with a
    /// precedence of `[u64::MAX; 2]`, so that the claimant need not wait for it.
    pub fn first_claim(&self) -> Option<([u64; 2], usize)> {
        self.health()?.with(|it| it.first_claim().map(|(rank, claim)| (claim.precedence, rank)))
    }

    /// The claim for which the group has failed, if that is why it has.
    pub fn verdict(&self) -> Option<Claim> {
        let health = self.health()?;
        health.with(|it| it.winning_claim().cloned()).inspect(|_| health.note_failure_known())
    }
}

/// Whether both are of one rank's handle on one group.
impl PartialEq for Brake {
    fn eq(&self, other: &Self) -> bool {
        self.health.ptr_eq(&other.health)
    }
}
