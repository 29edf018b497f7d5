//! Joins the other ranks in a store, as their leader or as a follower.

use super::attempt::Attempt;
use super::config::Config;
use super::error::RendezvousError;
use super::participant::{Participant, random};
use super::roster::Roster;
use super::{follower, leader, secret};
use crate::launch::Launch;
use crate::store::{MemoryStore, PrefixStore, Store};

/// Forms a job with the other ranks that call this on the same store, in any order.
///
/// The store may be used again afterwards, whether this succeeded, failed or was killed. Jobs
/// that form at the same time need a [`PrefixStore`](crate::store::PrefixStore) each.
///
/// If this process's launcher started `size` ranks, they are taken to be the group, and the
/// launcher's name and secret for them apply. To join ranks of several launches, give
/// them all one [`Config::job`], and a [`Config::token`] in place of the launchers' secrets.
pub fn from_store(
    store: &dyn Store,
    rank: usize,
    size: usize,
    config: &Config,
) -> Result<Roster, RendezvousError> {
    let config = &config.without_blanks();
    let launch = (size > 1 && config.job.is_none()).then(|| Launch::detect().ok()?).flatten();
    Participant::new(rank, size, config, launch.as_ref())?.run(|me| {
        if store.route().is_some() {
            secret::share_through_pmix(me)?;
        }
        me.join(store)
    })
}

impl Participant<'_> {
    /// Calls `join`, unless this rank is alone.
    pub(super) fn run(
        &self,
        join: impl FnOnce(&Self) -> Result<Roster, RendezvousError>,
    ) -> Result<Roster, RendezvousError> {
        match (self.rank(), self.claim.size) {
            (0, 1) => self.join(&MemoryStore::new()),
            (rank, size) if rank < size => join(self),
            // Its size may be what is wrong, which only the others can show.
            (rank, size) => match join(self) {
                Err(error @ RendezvousError::SizeMismatch { .. }) => Err(error),
                _ => Err(RendezvousError::BadRank { rank, size }),
            },
        }
    }

    pub(super) fn join(&self, store: &dyn Store) -> Result<Roster, RendezvousError> {
        let space = self.space();
        let prefixed = PrefixStore::new(&space, store);
        let keys = if space.is_empty() { store } else { &prefixed };
        if self.rank() == 0 {
            self.look_around(store);
            let attempt = Attempt::begin(keys, self.secret(), random()?)?;
            if let Some(roster) = leader::lead(self, attempt, store)? {
                return Ok(roster);
            }
            // Another rank 0 took over. Claiming the rank from it lets it tell everyone.
        }
        follower::follow(self, keys, store)
    }
}
