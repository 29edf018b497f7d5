//! The group that takes a group's place: its survivors, or its members and newcomers.

use std::time::Duration;

use super::ProcessGroup;
use crate::call::digest;
use crate::site::Caller;
use crate::{ArgumentError, Error, lock};

/// How often a shrink that loses nobody may fail to form its group, as when only data is blocked.
const MAX_SHRINKS: usize = 3;

impl ProcessGroup {
    /// Agrees with the other survivors of a failure on who is left, and makes a group of them.
    ///
    /// Every survivor calls this; it needs neither rank 0 nor the store. It aborts this group if
    /// that has not failed yet. It returns once every member has called it, has gone, or was blamed
    /// as unresponsive, and waits up to `patience` for the others. So choose a `patience` well
    /// above the time between two calls on the group. An [`abort`](Self::abort) on this rank ends
    /// the wait. Ranks keep their order, and [`world_ranks`](Self::world_ranks) says who they were.
    ///
    /// Shrinking restores the group, but not the data: survivors may be one operation apart. A
    /// group shrinks once, so after another failure shrink the new group. Subgroups shrink
    /// separately. The launcher must leave the survivors running, as `rankwise run --keep-going`
    /// does.
    ///
    /// # Who may go on
    ///
    /// The survivors must be a strict majority of the members that are not proven gone, so that two
    /// sides of a partition never both go on. Three of four ranks may die and the last goes on, but
    /// with two of four frozen, nobody does.
    ///
    /// A rank is proven gone if it closed the group or its end of a connection, or if a rank on its
    /// host finds its Unix socket gone. Silence, resets, refusals and ICMP errors prove nothing,
    /// since a firewall can cause them. A member that was silent, was blamed as unresponsive, or
    /// missed an earlier shrink still counts after its death, because it may first have gone on
    /// behind a partition. Half of the members are enough once all the others have died.
    ///
    /// This has three limits:
    ///
    /// - The proof comes from idle connections to a rank's neighbours, which are the ranks 1, 2, 4,
    ///   16, 64 and so on before and after it. A rank that dies together with all its neighbours
    ///   may leave none. If such ranks are at least as many as the survivors, there is no majority.
    /// - Ranks must connect directly. A proxy that closes a connection looks like the rank behind
    ///   it.
    /// - Both sides of a partition could go on if one side shrinks and then loses ranks before the
    ///   other has noticed the partition, and only the proofs of those deaths get through.
    ///
    /// # Errors
    ///
    /// [`Error::NoMajority`] if too few ranks came. Nothing is decided, and it may be called again.
    /// [`Error::Excluded`] if the others went on without this rank, which was frozen, cut off or
    /// late.
    #[track_caller]
    pub fn shrink(&self, patience: Duration) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.check_process()?;
        self.health.abandon("began to shrink the group");
        self.resize(patience, MAX_SHRINKS)
    }

    /// Agrees with the other members to go on in `larger`, and returns the group that goes on.
    ///
    /// `larger` holds this group's members and newcomers, who have all formed it with
    /// [`from_store`](Self::from_store), perhaps while this group worked. It may be used before
    /// this call, to give the newcomers what they need. They then call [`enter`](Self::enter).
    ///
    /// This is the agreement of [`shrink`](Self::shrink), with its `patience` and its errors. If a
    /// member dies, or calls `shrink` because it has no `larger`, the result is the survivors of
    /// this group, and `larger` is closed. So the members never end up in two groups.
    ///
    /// The larger group is a job of its own, so its world ranks are its ranks.
    #[track_caller]
    pub fn grow(&self, larger: Self, patience: Duration) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.check_process()?;
        match &mut *lock(&self.larger) {
            // The others may have decided for the first.
            Some(_) => return Err(ArgumentError::AlreadyShrunk.into()),
            none => *none = Some(Box::new(larger)),
        }
        self.resize(patience, MAX_SHRINKS)
    }

    /// A newcomer's part of [`grow`](Self::grow): waits until the members go on in this group.
    ///
    /// After an error it can't know whether they do, so the group is closed, which they take as
    /// they would a death.
    #[track_caller]
    pub fn enter(self) -> Result<Self, Error> {
        let _caller = Caller::here().enter();
        self.confirm_growth().map(|()| self)
    }

    fn confirm_growth(&self) -> Result<(), Error> {
        self.on_behalf_of("grow", || self.barrier())
    }

    fn resize(&self, patience: Duration, attempts: usize) -> Result<Self, Error> {
        let next = self.form_next(patience, attempts);
        self.health.note_failure_known();
        next
    }

    fn form_next(&self, patience: Duration, attempts: usize) -> Result<Self, Error> {
        let brings_larger = lock(&self.larger).is_some();
        let decision = self.health.agree(patience, brings_larger)?;
        let larger = lock(&self.larger).take();
        let (group, formed) = match larger {
            Some(larger) if decision.grows => {
                let entered = larger.confirm_growth();
                (*larger, entered)
            }
            unused => {
                let _nobody_goes_on_in_it = unused.map(|it| it.close());
                let id = digest([self.health.id]) >> 1;
                let group = Self::new(&self.job, id, decision.survivors.clone(), self.timeout())?;
                let formed = group.set_up();
                (group, formed)
            }
        };
        let attempts = if group.size() == self.size() { attempts - 1 } else { attempts };
        let next = match formed {
            Ok(()) => group,
            // A rank was lost on the way. Those who did not notice will shrink this group too.
            Err(_) if attempts > 0 => match group.resize(patience, attempts) {
                // That group has failed, but it is the one to shrink again.
                Err(Error::NoMajority { .. }) => group,
                next => next?,
            },
            Err(error) => return Err(error),
        };
        let survivors = if decision.grows { self.world_ranks() } else { next.world_ranks() };
        self.health.note_survivors(survivors);
        Ok(next)
    }
}
