//! Local steps, and the outer steps that run beside them.
//!
//! Only an outer step is a round. It opens before every `local_steps`th step, and is completed and
//! merged `merge_after` steps later. Ranks come and go at those two places alone, so the steps
//! between them never touch the network.

use std::sync::Arc;

use rankwise_collectives::Work;

use super::{Elastic, Role};
use crate::carried::Carried;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::gradients::Departures;
use crate::header::{Header, Offer};
use crate::outer::exchange::{self, Contribution, Outcome};
use crate::outer::{Outer, WithOuter};
use crate::residual::Residual;
use crate::samples::{Batch, Share};
use crate::snapshot::Position;
use crate::state::State;

#[derive(Debug)]
pub(super) struct Local {
    pub(super) outer: Outer,
    pub(super) residual: Residual,
    /// The step before which the last outer step opened. A newcomer has had none.
    pub(super) opened: Option<u64>,
    /// Those that this rank has computed since.
    samples: u64,
    under_way: Option<OuterStep>,
    is_unmerged: bool,
}

#[derive(Debug)]
struct OuterStep {
    /// Where the job will be once it is complete.
    end: Position,
    contribution: Arc<Contribution>,
    /// Its attempt in the present group.
    work: Option<Work<Outcome>>,
    /// The program's state as it opened. With the step's result, that makes a checkpoint.
    snapshot: Option<Vec<u8>>,
}

impl Local {
    pub(super) fn new(outer: Outer, config: &Config, step: u64) -> Self {
        let residual = Residual::new(config.compress.map_or(0, |_| outer.weights.len()));
        let opened = Some(step);
        Self { outer, residual, opened, samples: 0, under_way: None, is_unmerged: false }
    }

    pub(super) fn carried(&self) -> Carried<'_> {
        Carried::new(&self.residual, Some(&self.outer))
    }
}

impl Elastic {
    /// Does nothing in a job without local steps.
    pub(super) fn with_local(
        &mut self,
        act: impl FnOnce(&mut Self, &mut Local) -> Result<()>,
    ) -> Result<()> {
        let Some(mut local) = self.local.take() else { return Ok(()) };
        let result = act(self, &mut local);
        self.local = Some(local);
        result
    }

    pub(super) fn next_local_batch(&mut self, state: &mut dyn State) -> Result<Option<Batch>> {
        if !self.is_in_step {
            self.with_local(|job, local| job.begin_local_step(local, state))?;
        }
        let Self { rounds, local, shown: (_, rank, size), .. } = self;
        let share = rounds.share.get_or_insert_with(|| Share::even(&rounds.sampler, *rank, *size));
        let Some(batch) = share.next_batch(&rounds.sampler, rounds.position.step) else {
            rounds.gradients.keep_own();
            (rounds.position.step, rounds.share) = (rounds.position.step + 1, None);
            self.is_in_step = false;
            self.group().inspect(|group| group.count_step());
            return Ok(None);
        };
        let own: usize = share.claimed.iter().map(|it| it.len()).sum();
        rounds.gradients.begin_batch(batch.indices.len() as f64 / own as f64, false);
        local.iter_mut().for_each(|local| local.samples += batch.indices.len() as u64);
        Ok(Some(batch))
    }

    fn begin_local_step(&mut self, local: &mut Local, state: &mut dyn State) -> Result<()> {
        loop {
            while !matches!(self.role, Role::Member(_) | Role::Ended(_)) {
                (local.opened, local.samples) = (None, 0);
                (local.under_way, local.is_unmerged) = (None, false);
                local.residual.forget();
                let mut state = WithOuter(state, &mut local.outer);
                if matches!(self.role, Role::Outside) {
                    self.arrive(&mut state)?;
                }
                self.follow(&mut state)?;
                self.is_in_step = false;
            }
            match self.do_what_is_due(local, state) {
                Ok(()) if matches!(self.role, Role::Member(_)) => break,
                Ok(()) | Err(Error::Outside) => {}
                Err(error) => self.recover(error)?,
            }
        }
        self.rounds.gradients.begin_step();
        (self.is_in_step, self.rounds.share) = (true, None);
        self.show();
        Ok(())
    }

    fn do_what_is_due(&mut self, local: &mut Local, state: &mut dyn State) -> Result<()> {
        self.as_member(|_, _| Ok(()))?;
        self.merge_if_due(local, state)?;
        let (step, period) = (self.step(), self.config.local_steps.unwrap_or(1));
        if step % period == 0 && local.opened != Some(step) {
            self.open_outer_step(local, state)?;
            self.merge_if_due(local, state)?;
        }
        Ok(())
    }

    fn merge_if_due(&mut self, local: &mut Local, state: &mut dyn State) -> Result<()> {
        let is_due = local.opened.is_some_and(|it| self.step() - it >= self.config.merge_delay());
        if is_due || self.is_leaving { self.merge(local, state) } else { Ok(()) }
    }

    fn merge(&mut self, local: &mut Local, state: &mut dyn State) -> Result<()> {
        self.complete(local)?;
        if std::mem::take(&mut local.is_unmerged) { local.outer.merge(state) } else { Ok(()) }
    }

    fn open_outer_step(&mut self, local: &mut Local, state: &mut dyn State) -> Result<()> {
        self.as_member(|member, it| {
            // A death that is known by now need not cost the overlap.
            member.group.error().map_or(Ok(()), Err)?;
            member.admit(it, &mut WithOuter(state, &mut local.outer))
        })?;
        let Position { round, step } = self.rounds.position;
        let (end, leaves) = (Position { round: round + 1, step }, self.is_asked_to_leave());
        let due = self.checkpoints_of_first().and_then(|it| (leaves || it.is_due()).then_some(it));
        let snapshot = due.map(|it| it.snapshot(state, end)).transpose()?;
        let contribution = Arc::new(Contribution {
            progress: local.outer.take_progress(state)?,
            samples: std::mem::take(&mut local.samples),
            statistics: Vec::new(),
            leaves,
            saves: snapshot.is_some(),
            compression: self.config.compress,
        });
        let mut outer_step = OuterStep { end, contribution, work: None, snapshot };
        outer_step.work = Some(self.attempt(&outer_step, &local.residual)?);
        (local.under_way, local.opened, self.is_leaving) = (Some(outer_step), Some(step), leaves);
        Ok(())
    }

    fn attempt(&mut self, step: &OuterStep, residual: &Residual) -> Result<Work<Outcome>> {
        let contribution = step.contribution.clone();
        let (header, work) = self.as_member(|member, it| {
            let header = member.header(it).start(&member.group);
            let bytes = size_of_val(&contribution.progress[..]);
            let exchange = move |group: &_, out: &mut _| contribution.exchange(group, out);
            Ok((header, member.group.start_task(Outcome::new(residual), bytes, exchange)))
        })?;
        self.header = Some(header);
        Ok(work)
    }

    /// Waits for the outer step that is under way, if any, so that another round can follow. It is
    /// merged no sooner for that.
    pub(super) fn complete_outer_step(&mut self) -> Result<()> {
        self.with_local(Self::complete)
    }

    fn complete(&mut self, local: &mut Local) -> Result<()> {
        let Some(mut step) = local.under_way.take() else { return Ok(()) };
        let seen = loop {
            let work = step.work.take().map_or_else(|| self.attempt(&step, &local.residual), Ok)?;
            let outcome = work.wait().map_err(Error::from);
            let header = self.header.take().map_or(Ok(Header::default()), |it| it.wait());
            match header.and_then(|header| Ok((header.offer, outcome?))) {
                Ok((offer, outcome)) => break Some((offer, self.commit(local, outcome)?)),
                Err(error) => self.recover(error)?,
            }
            if self.rounds.position.round == step.end.round {
                local.residual.forget();
                break None;
            }
        };
        let (mean, _) = self.means(local)?;
        local.outer.step(mean, &self.config);
        local.is_unmerged = true;

        // A rank that has taken the result over is in a new group, and says again that it leaves.
        let leaves = std::mem::take(&mut self.is_leaving);
        let Some((offer, departures)) = seen else { return Ok(()) };
        let mut saved = Ok(());
        if let (Some(checkpoints), Some(snapshot)) = (&mut self.checkpoints, step.snapshot) {
            saved = match leaves {
                true => checkpoints.save(step.end.step, snapshot, local.carried()),
                false => checkpoints.save_later(step.end.step, snapshot, local.carried()),
            };
        }
        local.residual.pooled = None;
        if leaves {
            drop(self.end());
            return saved.and(Err(Error::Left(step.end.step)));
        }
        saved.and_then(|()| self.change_members(offer, departures)).or_else(|it| self.recover(it))
    }

    fn commit(&mut self, local: &mut Local, outcome: Outcome) -> Result<Departures> {
        local.residual = outcome.residual;
        self.as_member(|member, it| {
            it.rounds.complete(Some(outcome.means));
            member.end_round(it);
            Ok(outcome.departures)
        })
    }

    fn means(&self, local: &Local) -> Result<(impl Iterator<Item = f32> + use<'_>, Vec<f64>)> {
        let result = self.rounds.result.as_deref();
        let means = result.and_then(|it| exchange::split(it, local.outer.weights.len()));
        means.ok_or(Error::Damaged("outer step"))
    }

    fn change_members(&mut self, offer: Offer, departures: Departures) -> Result<()> {
        self.as_member(|member, it| {
            if departures.any_leaves {
                return member.let_go(it);
            } else if offer.newcomers > 0 {
                // Ranks may be many steps apart, and the larger group has little time to form.
                Header::going_on().exchange(&member.group)?;
            }
            member.accept(it, offer)
        })
    }

    /// Merges the outer step that is under way without waiting for its turn.
    pub(super) fn merge_outer_step(&mut self, state: &mut dyn State) -> Result<()> {
        self.with_local(|job, local| job.merge(local, state))
    }

    /// One attempt at the job's last outer step, which leaves all ranks with the same weights.
    pub(super) fn last_outer_step(&mut self, state: &mut dyn State) -> Result<()> {
        self.with_local(|job, local| {
            let mut statistics = Vec::new();
            state.statistics(&mut statistics).map_err(Error::State)?;
            let contribution = Contribution {
                progress: local.outer.progress(state)?.1,
                samples: local.samples,
                statistics,
                leaves: false,
                saves: job.checkpoints_of_first().is_some(),
                compression: job.config.compress,
            };
            let (mut outcome, round) = (Outcome::new(&local.residual), job.rounds.position.round);
            match job.as_member(|it, _| Ok(contribution.exchange(&it.group, &mut outcome)?)) {
                Ok(()) => drop(job.commit(local, outcome)?),
                Err(error) => {
                    job.recover(error)?;
                    if job.rounds.position.round == round {
                        return Ok(());
                    }
                    local.residual.forget();
                }
            }
            let (mean, statistics) = job.means(local)?;
            local.outer.last_step(mean);
            (local.opened, local.samples) = (Some(job.step()), 0);
            local.outer.impose(state)?;
            state.set_statistics(&statistics).map_err(Error::State)
        })
    }
}
