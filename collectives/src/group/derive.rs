//! Subgroups.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rankwise_devices::DType;

use super::ProcessGroup;
use crate::call::digest;
use crate::carrier::all_gather_words;
use crate::engine::Engine;
use crate::kind::Kind;
use crate::site::Caller;
use crate::{ArgumentError, Call, Error};

impl ProcessGroup {
    /// Makes a group of `ranks`, in that order, and returns `None` on the ranks that are not listed.
    ///
    /// This is a collective: every rank of this group calls it, with the same list. The new group
    /// is independent of this one, and may be used at the same time from another thread.
    #[track_caller]
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>, Error> {
        let _caller = Caller::here().enter();
        self.check_process()?;
        let (id, ()) = self.name_subgroup(0, |engine| {
            engine.or_refuse(self.check_ranks(ranks))?;
            let call = Call::new(Kind::Subgroup).of(DType::U8, ranks.len());
            engine.barrier(call.listing(ranks.iter().copied()))
        })?;
        ranks.contains(&self.rank).then(|| self.derive(id, ranks, self.timeout())).transpose()
    }

    /// Makes one group of the ranks of each `colour`, ordered by `key` and then by their rank here.
    ///
    /// This is a collective, and otherwise like [`subgroup`](Self::subgroup).
    #[track_caller]
    pub fn split(&self, colour: u64, key: i64) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.check_process()?;
        let (id, wishes) = self.name_subgroup(colour, |engine| {
            engine.operate(Call::new(Kind::Split), |context, carriers| {
                all_gather_words(&mut carriers.host, context, &[colour, key as u64])
            })
        })?;
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|rank| wishes[2 * rank] == colour).collect();
        ranks.sort_by_key(|rank| wishes[2 * rank + 1] as i64);
        self.derive(id, &ranks, self.timeout())
    }

    /// Makes a group of `ranks`, in that order, with no part for the ranks that are not listed.
    ///
    /// The listed ranks call this with the same list and `serial`, and never again with that pair.
    /// It is no collective of this group, which may even have failed. `timeout` bounds the wait
    /// for the others, and becomes the new group's.
    #[track_caller]
    pub fn subgroup_among(
        &self,
        ranks: &[usize],
        serial: u64,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.check_process()?;
        self.check_ranks(ranks)?;
        if !ranks.contains(&self.rank) {
            return Err(ArgumentError::RankUnlisted { rank: self.rank }.into());
        }
        if timeout.is_zero() {
            return Err(ArgumentError::ZeroTimeout.into());
        }
        // No collective is numbered 0 but the set-up, so no other subgroup has this id.
        let name = [self.health.id, 0, serial].into_iter().chain(ranks.iter().map(|&it| it as u64));
        self.derive(digest(name) >> 1, ranks, timeout)
    }

    /// Makes a group of the same ranks whose collectives have an order of their own, as for another
    /// thread. When either group fails, so does the other.
    ///
    /// All ranks call this, but it is no collective of this group, so they may do so between
    /// different operations. A group's twins are matched by the order in which they are made.
    #[track_caller]
    pub fn twin(&self) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.error().map_or(Ok(()), Err)?;
        // No list of ranks has this last number, so no other subgroup has this id.
        let id = digest([self.health.id, 0, self.twins.fetch_add(1, Ordering::Relaxed), !0]) >> 1;
        let twin = Self::new(&self.job, id, self.health.members.clone(), self.timeout())?;
        self.health.pair_with(&twin.health);
        twin.set_up().map(|()| twin)
    }

    fn check_ranks(&self, ranks: &[usize]) -> Result<(), ArgumentError> {
        let size = self.size();
        let mut listed = vec![false; size];
        ranks.iter().try_for_each(|&rank| {
            match listed.get_mut(rank).map(|listed| std::mem::replace(listed, true)) {
                None => Err(ArgumentError::RankOutOfRange { role: "rank", rank, size }),
                Some(true) => Err(ArgumentError::RankRepeated { rank }),
                Some(false) => Ok(()),
            }
        })
    }

    /// Runs the collective that leads to a new group of `colour`, and returns that group's id.
    fn name_subgroup<T>(
        &self,
        colour: u64,
        collective: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<(u64, T), Error> {
        self.queue.run(|engine| {
            let id = digest([self.health.id, self.health.next_sequence(), colour]) >> 1;
            // It may have succeeded on other ranks, which then wait for this one in the new group.
            collective(engine)
                .map(|value| (id, value))
                .inspect_err(|_| self.health.fail_subgroup(id))
        })
    }

    fn derive(&self, id: u64, ranks: &[usize], timeout: Duration) -> Result<Self, Error> {
        let members = ranks.iter().map(|&rank| self.world_ranks()[rank]).collect();
        let group = Self::new(&self.job, id, members, timeout)?;
        group.set_up().map(|()| group)
    }
}
