//! The end of a rank's part in its job.

use rankwise_collectives::site::Caller;
use rankwise_transport::contact::Status;

use super::{Elastic, Role};
use crate::carried::Carried;
use crate::checkpoint::Checkpoints;
use crate::error::{Error, Result};
use crate::header::Header;
use crate::member::Member;
use crate::notice;
use crate::state::State;

impl Elastic {
    /// Makes this rank leave once the step under way, or else the next, is complete:
    /// [`next_batch`](Self::next_batch) then gives [`Error::Left`]. If all ranks leave, they save a
    /// checkpoint first. With [local steps](crate::Config::local_steps), that is an outer step.
    pub fn leave(&mut self) {
        self.has_called_leave = true;
    }

    pub(super) fn is_asked_to_leave(&self) -> bool {
        self.has_called_leave || notice::is_given()
    }

    /// Ends this rank's part after its last step, and saves a checkpoint.
    ///
    /// It waits for the other members, which may yet need this rank's last result. If they have
    /// more steps, they go on without it. Otherwise the [`group`](Self::group) works until this is
    /// dropped. Calling it again does nothing.
    ///
    /// After [local steps](crate::Config::local_steps), it gives all ranks the mean of their
    /// weights. A rank that turns out to have been left out gets [`Error::Finished`] instead.
    #[track_caller]
    pub fn finish(&mut self, state: &mut dyn State) -> Result<()> {
        self.conclude(Some(state))
    }

    /// [`finish`](Self::finish) for a program whose state may no longer be that of its last step.
    #[track_caller]
    pub fn finish_unsaved(&mut self) -> Result<()> {
        self.conclude(None)
    }

    #[track_caller]
    fn conclude(&mut self, mut state: Option<&mut dyn State>) -> Result<()> {
        let _caller = Caller::here().enter();
        let mut saved = None;
        while matches!(self.role, Role::Member(_)) && !self.is_in_step {
            match self.try_to_end(&mut state, &mut saved) {
                Ok(()) | Err(Error::Outside) => {}
                Err(error) => self.recover(error)?,
            }
        }
        if !matches!(self.role, Role::Ended(_)) {
            if state.is_some() && !self.is_in_step && self.has_own_weights() {
                saved = Some(Err(Error::Finished));
            }
            self.role = Role::Ended(None);
        }
        self.checkpoints.iter_mut().for_each(Checkpoints::wait);
        self._notice = None;
        saved.unwrap_or(Ok(()))
    }

    fn has_own_weights(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.opened != Some(self.step()))
    }

    /// Ends, or else does with all members what must come first.
    fn try_to_end(
        &mut self,
        state: &mut Option<&mut dyn State>,
        saved: &mut Option<Result<()>>,
    ) -> Result<()> {
        match state {
            Some(state) => self.merge_outer_step(*state)?,
            None => self.complete_outer_step()?,
        }
        let must_pool =
            self.rounds.gradients.residual.is_scattered() && self.checkpoints_of_first().is_some();
        let has_more = state.is_some() && (must_pool || self.has_own_weights());
        if let (None, Some(state), false) = (&saved, &mut *state, has_more) {
            *saved = self.save_last(*state);
        }
        let header = Header { has_more, ..Header::default() };
        let all = self.as_member(|member, _| header.exchange(&member.group))?;
        match state {
            _ if all.goes_on || !all.has_more => {}
            _ if self.local.is_none() => {
                return self.as_member(|member, it| {
                    Ok(it.rounds.gradients.residual.pool(&member.group, false)?)
                });
            }
            Some(state) => return self.last_outer_step(*state),
            None => {}
        }
        let goes_on = all.goes_on || all.has_more;
        self.contacts.report(if goes_on { Status::Unknown } else { Status::Finished });
        self.role = Role::Ended(self.end().filter(|_| !goes_on));
        Ok(())
    }

    /// `None` unless saving is this rank's task.
    pub(super) fn checkpoints_of_first(&mut self) -> Option<&mut Checkpoints> {
        let is_first = matches!(&self.role, Role::Member(member) if member.group.rank() == 0);
        self.checkpoints.as_mut().filter(|_| is_first)
    }

    /// `None` unless that is this rank's task.
    pub(super) fn save_last(&mut self, state: &mut dyn State) -> Option<Result<()>> {
        self.checkpoints_of_first()?;
        let Self { checkpoints, rounds, local, .. } = self;
        let plain = Carried::new(&rounds.gradients.residual, None);
        let (checkpoints, carried) =
            (checkpoints.as_mut()?, local.as_ref().map_or(plain, |it| it.carried()));
        let snapshot = checkpoints.snapshot(state, rounds.position);
        Some(snapshot.and_then(|it| checkpoints.save(rounds.position.step, it, carried)))
    }

    /// Between rounds. Dropping the result closes the group.
    pub(super) fn end(&mut self) -> Option<Box<Member>> {
        let Role::Member(mut member) = std::mem::replace(&mut self.role, Role::Ended(None)) else {
            return None;
        };
        member.is_done = true;
        Some(member)
    }
}
