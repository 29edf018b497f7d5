//! A step: its batches, and its mean gradients.

use std::sync::Arc;

use rankwise_collectives::site::Caller;
use rankwise_collectives::{Buffer, BufferMut};

use super::{Elastic, Role};
use crate::carried::Carried;
use crate::checkpoint::Checkpoints;
use crate::error::{Error, Result};
use crate::member::Member;
use crate::newcomer;
use crate::samples::{Batch, Share};
use crate::state::State;

impl Elastic {
    /// Returns this rank's next batch, and begins a step if none is under way. `None` means that
    /// the step is complete, and that [`mean`](Self::mean) has its gradients.
    ///
    /// A rank may get no batch, and after another's death it gets more. `state` is saved or loaded
    /// only before a step's first batch, or if this rank was left out and the step begins anew.
    ///
    /// # Errors
    ///
    /// [`Error::Finished`] and [`Error::Left`] are the ordinary ends of a rank that missed the
    /// job's end or was asked to leave.
    #[track_caller]
    pub fn next_batch(&mut self, state: &mut dyn State) -> Result<Option<Batch>> {
        let _caller = Caller::here().enter();
        if self.local.is_some() {
            return self.next_local_batch(state);
        }
        loop {
            while !matches!(self.role, Role::Member(_) | Role::Ended(_)) {
                if matches!(self.role, Role::Outside) {
                    self.arrive(state)?;
                }
                if self.follow(state)? {
                    return Ok(None);
                }
            }
            let step = self.step();
            match self.advance(state) {
                Err(error) => self.recover(error)?,
                batch => return batch,
            }
            if self.step() != step {
                return Ok(None);
            }
        }
    }

    /// Completes the step with the members' result, and says whether it has. If they are waiting
    /// instead, this rank enters the job.
    pub(super) fn follow(&mut self, state: &mut dyn State) -> Result<bool> {
        let Role::Newcomer(newcomer, _) = std::mem::replace(&mut self.role, Role::Outside) else {
            return Ok(false);
        };
        let entered = match newcomer.next_step() {
            Ok(Some(results)) => {
                let rest = self.rounds.adopt(&results)?.to_vec();
                self.role = Role::Newcomer(newcomer, rest);
                return Ok(true);
            }
            Ok(None) => newcomer.enter(&self.config, state, self.rounds.position),
            Err(error) => Err(error),
        };
        match entered {
            Ok((group, position)) => {
                (self.role, self.rounds.position) =
                    (Role::Member(Member::new(Arc::new(group)).into()), position);
                self.is_in_step = true;
                self.rounds.gradients.begin_step();
                self.as_member(Member::settle).or_else(|error| self.recover(error))?;
            }
            Err(error) if newcomer::is_passing(&error) => log::info!("could not join: {error}"),
            Err(error) => return Err(error),
        }
        Ok(false)
    }

    fn advance(&mut self, state: &mut dyn State) -> Result<Option<Batch>> {
        if !std::mem::replace(&mut self.is_in_step, true) {
            self.begin_step(state)?;
        }
        if self.header.is_none() {
            self.header =
                Some(self.as_member(|member, it| Ok(member.header(it).start(&member.group)))?);
            self.show();
        }
        let leaves = self.is_asked_to_leave();
        let saves = self.checkpoints_of_first().is_some_and(Checkpoints::is_due);
        let (batch, departures) = self.as_member(|Member { group, .. }, it| {
            group.error().map_or(Ok(()), Err)?;
            let (sampler, step) = (it.rounds.sampler, it.rounds.position.step);
            let even = || Share::even(&sampler, group.rank(), group.size());
            let share = it.rounds.share.get_or_insert_with(even);
            let Some(batch) = share.next_batch(&sampler, step) else {
                return Ok((None, Some(it.rounds.gradients.reduce(group, leaves, saves)?)));
            };
            let weight = batch.indices.len() as f64 / sampler.batch_size as f64;
            it.rounds.gradients.begin_batch(weight, share.is_done());
            Ok((Some(batch), None))
        })?;
        if let Some((departures, header)) =
            departures.and_then(|it| Some((it, self.header.take()?)))
        {
            let offer = header.wait()?.offer;
            (self.departures, self.is_leaving, self.is_in_step) = (departures, leaves, false);
            self.as_member(|member, it| {
                it.rounds.complete(None);
                member.group.count_step();
                member.end_round(it);
                member.accept(it, offer)
            })?;
        }
        Ok(batch)
    }

    /// What happens between steps: ranks leave and join, and the state is saved.
    fn begin_step(&mut self, state: &mut dyn State) -> Result<()> {
        let (departures, position) = (std::mem::take(&mut self.departures), self.rounds.position);
        self.rounds.gradients.begin_step();
        if self.is_leaving {
            let saved = (!departures.any_stays).then(|| self.save_last(state)).flatten();
            drop(self.end());
            return Err(saved.and_then(Result::err).unwrap_or(Error::Left(position.step)));
        }
        self.as_member(|member, it| {
            member.begin_round();
            if departures.any_leaves {
                member.let_go(it)?;
            }
            member.admit(it, state)
        })?;
        let is_due = self.checkpoints_of_first().is_some_and(Checkpoints::is_due);
        let (position, residual) = (self.rounds.position, &self.rounds.gradients.residual);
        match &mut self.checkpoints {
            Some(checkpoints) if is_due && position.step > 0 && !residual.is_scattered() => {
                let snapshot = checkpoints.snapshot(state, position)?;
                checkpoints.save_later(position.step, snapshot, Carried::new(residual, None))
            }
            _ => Ok(()),
        }
    }

    /// Adds the current batch's `mean` gradient to the gradient with this index. The job weights it
    /// by the batch's size.
    ///
    /// During a rank's last batch the sum over the ranks begins as soon as it can.
    #[track_caller]
    pub fn add<B: Buffer + ?Sized>(&mut self, gradient: usize, mean: &B) -> Result<()> {
        let _caller = Caller::here().enter();
        self.as_member(|member, it| it.rounds.gradients.add(&member.group, gradient, mean.view()))
    }

    /// Whether any rank has added to a gradient in the last step.
    pub fn has_mean(&self, gradient: usize) -> bool {
        !self.is_in_step && self.rounds.gradients.mean(gradient).is_some()
    }

    /// Copies a gradient's mean over all samples of the last step, which is zero if no rank has
    /// [added to it](Self::has_mean). After a [local step](crate::Config::local_steps), it is the
    /// mean over this rank's samples.
    pub fn mean<B: BufferMut + ?Sized>(&self, gradient: usize, output: &mut B) -> Result<()> {
        if self.is_in_step {
            return Err(Error::Usage(
                "a mean is there only once `next_batch` has given None".into(),
            ));
        }
        self.rounds.gradients.copy_mean(gradient, output.view_mut())
    }

    /// A seed for whatever is random between two steps. It is the same on all ranks.
    pub fn seed(&self) -> u64 {
        self.rounds.sampler.seed(self.step(), usize::MAX)
    }

    /// The batches that this rank will get from now on if no rank dies or joins, for prefetching.
    pub fn upcoming(&self) -> impl Iterator<Item = Batch> + Send + use<> {
        let (sampler, mut step) = (self.rounds.sampler, self.step());
        let even = Share::even(&sampler, self.rank().min(self.size() - 1), self.size());
        let mut share = self.rounds.share.clone().unwrap_or(even.clone());
        std::iter::from_fn(move || {
            if share.is_done() {
                (share, step) = (even.clone(), step + 1);
            }
            share.next_batch(&sampler, step)
        })
    }
}
