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
    /// Every survivor calls this; it needs neither rank 0 nor the store. It waits up to `patience`
    /// for members that are alive but have not called it yet, and aborts this group if that has not
    /// failed. Ranks keep their order, and [`world_ranks`](Self::world_ranks) says who they were.
    ///
    /// The survivors must be a strict majority of the members that are not proven gone, so two
    /// sides of a partition never both go on.
    ///
    /// # Errors
    ///
    /// [`Error::NoMajority`] if too few came, after which it may be called again, and
    /// [`Error::Excluded`] if the others went on without this rank.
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
