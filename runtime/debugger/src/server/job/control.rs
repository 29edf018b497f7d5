//! How the ranks join, run and pause together.
//!
//! The job has one goal, a point in the run. A rank that has stopped short of it is told to go on,
//! and any other is left waiting. There is no barrier, so the server adds no way to deadlock.
//!
//! A pause sets the goal to the end of the last step that any rank was let into, which all can
//! reach. A hit sets it to the hit. The rank that hit has started every collective before that
//! point, so ranks that are behind get there. Those ahead stop at their next node, or wait in a
//! collective and stop after it.

use serde::Deserialize;

use super::command::Command;
use super::health::Sample;
use super::rank::{Presence, Process, Rank, RankId, Status};
use super::{Goal, Job};
use crate::model::Point;
use crate::server::limits::{self, clip};

/// What the user asks of all ranks.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Run,
    /// To the end of this many steps more than were ordered. Otherwise one in progress is the first.
    Steps(u64),
    /// To the node of this name, or to the next if it is empty.
    Node(String),
    Pause,
    /// Test the watchpoints on the values that are there now.
    Recheck,
    Exit,
}

impl Order {
    pub fn moves_on(&self) -> bool {
        matches!(self, Self::Run | Self::Steps(_) | Self::Node(_))
    }
}

impl Job {
    pub fn join(&mut self, who: RankId, process: Process, at: Point) -> Result<(), String> {
        let (name, world_size) = (process.job.clone(), process.world_size);
        if who.rank >= world_size || world_size as usize > limits::RANKS {
            let (rank, limit) = (who.rank, limits::RANKS);
            return Err(format!(
                "rank {rank} of {world_size} is not in a job of 1 to {limit} ranks"
            ));
        }
        self.leave(who, Presence::Finished, "");
        let is_same_job = (&name, world_size) == (&self.name, self.world_size);
        let is_over = self.live().next().is_none();
        let earlier = self.ranks.get(&who.rank);
        let is_in_the_way = !is_same_job || earlier.is_some_and(Rank::is_live);
        // A frozen job never leaves, so one that was told to exit gives way.
        if is_in_the_way && !is_over && self.goal != Goal::Exit {
            return Err("another job is attached; end it, or start a second debugger".into());
        }
        if is_in_the_way || (is_over && earlier.is_some()) {
            self.serial += 1;
            (self.name, self.world_size, self.goal) = (name, world_size, Goal::START);
            (self.first_failure, self.was_watched) = (None, false);
            self.cancel_errands();
            self.notice.clear();
            self.ranks.clear();
            self.hits.clear();
            self.store.clear();
        }
        self.first_failure.take_if(|first| *first == who.rank);
        self.ranks.insert(who.rank, Rank::new(who, process, at));
        Ok(())
    }

    /// What the rank sent stays.
    pub fn leave(&mut self, who: RankId, presence: Presence, failure: &str) {
        self.place_hits(who);
        let was_told = self.goal == Goal::Exit;
        if let Ok(rank) = self.attached(who) {
            rank.leave(if was_told { Presence::Exited } else { presence });
            if !failure.is_empty() && !was_told {
                rank.trouble = clip(failure);
            }
            if matches!(rank.presence, Presence::Failed | Presence::Lost) {
                // A peer's word of a death may come before the dead rank's connection closes.
                let death = format!("rank {} died", who.rank);
                let first = self.first_failure.and_then(|first| self.ranks.get(&first));
                if first.is_none_or(|first| first.trouble.contains(&death)) {
                    self.first_failure = Some(who.rank);
                }
            }
            self.start_errand();
        }
    }

    pub fn order(&mut self, order: Order) -> Result<(), String> {
        let furthest = self.live().map(|rank| rank.at).max().ok_or("no job is attached")?;
        if self.goal == Goal::Exit && !matches!(order, Order::Exit) {
            return Err("the job has been told to exit".into());
        }
        self.notice.clear();
        match order {
            Order::Run => self.release(Goal::Run),
            Order::Exit => self.release(Goal::Exit),
            Order::Steps(0) => return Err("the number of steps is 1 or more".into()),
            Order::Steps(count) => {
                let done = furthest.step.saturating_sub(furthest.is_inside_a_step().into());
                let last = done.max(self.last_step().unwrap_or(0)).saturating_add(count);
                self.release(Goal::Until(Point::end_of(last)));
            }
            Order::Pause => {
                let granted = self.live().map(|rank| rank.granted).max().unwrap_or(0);
                let end = Point::end_of(granted.max(furthest.step));
                let has_errand = self.live().any(|rank| rank.errand.is_some());
                if has_errand || !matches!(self.goal, Goal::Until(goal) if goal < end) {
                    self.goal = Goal::Until(end);
                }
                self.cancel_errands();
            }
            Order::Node(name) => self.run_to(clip(&name))?,
            Order::Recheck => {
                let is_stopped = |rank: &Rank| rank.presence == Presence::Stopped;
                if self.goal == Goal::Run || !self.live().any(is_stopped) {
                    return Err("pause the job first".into());
                }
                self.ranks.values_mut().for_each(|rank| rank.needs_recheck = is_stopped(rank));
            }
        }
        self.wake_all();
        Ok(())
    }

    /// The step to whose end the ranks may run, if that is the goal.
    pub fn last_step(&self) -> Option<u64> {
        match self.goal {
            Goal::Until(goal) if !goal.is_inside_a_step() => Some(goal.step),
            _ => None,
        }
    }

    fn release(&mut self, goal: Goal) {
        self.cancel_errands();
        self.go_on_from_origin();
        (self.goal, self.hits.pausing) = (goal, None);
        for rank in self.ranks.values_mut() {
            (rank.is_held, rank.stop) = (false, None);
        }
    }

    /// A rank has stopped, and waits for a command.
    pub fn stopped(&mut self, who: RankId, mut status: Status) -> Result<(), String> {
        let (rank, sample) = (self.attached(who)?, status.health.take());
        let has_run = rank.presence == Presence::Running;
        rank.stop_at(status);
        self.close_unanswered(who, false);
        self.place_hits(who);
        if has_run {
            self.review_errand(who.rank);
        }
        self.start_errand();
        self.record_health(who, sample)
    }

    /// A rank has said where it is, and listens. Returns whether it had news.
    pub fn listening(&mut self, who: RankId, mut status: Status) -> Result<bool, String> {
        self.close_unanswered(who, true);
        self.record_health(who, status.health.take())?;
        let has_news = self.attached(who)?.hear(status);
        self.start_errand();
        Ok(has_news)
    }

    fn record_health(&mut self, who: RankId, sample: Option<Sample>) -> Result<(), String> {
        let Some(sample) = sample else { return Ok(()) };
        let is_paused = self.goal != Goal::Run && self.live().any(|it| it.is_paused(self.goal));
        self.attached(who)?.health.record(sample, is_paused);
        Ok(())
    }

    /// A stopped rank's next command, if it is time for one.
    pub fn next_command(&mut self, who: RankId) -> Result<Option<Command>, String> {
        let goal = self.goal;
        if let Some(view) = self.next_view(who, false)? {
            return Ok(Some(view));
        }
        if goal == Goal::Exit {
            return Ok(Some(Command::Exit));
        }
        if let Some(change) = self.watchpoint_change(who) {
            return Ok(Some(change));
        }
        let rank = self.attached(who)?;
        if std::mem::take(&mut rank.needs_recheck) {
            return Ok(Some(Command::Recheck));
        }
        if rank.is_held || rank.asked.is_some() {
            return Ok(None);
        }
        let command = match (&rank.errand, goal) {
            (Some((errand, _)), _) => Command::RunTo(errand.node.clone()),
            (None, Goal::Until(goal)) if rank.at >= goal => return Ok(None),
            (None, Goal::Until(goal)) if goal.is_inside_a_step() => {
                Command::Step { stop_at: Some(goal) }
            }
            (None, _) => Command::Step { stop_at: None },
        };
        rank.presence = Presence::Running;
        rank.granted = rank.at.step.saturating_add(u64::from(!rank.at.is_inside_a_step()));
        Ok(Some(command))
    }

    fn watchpoint_change(&mut self, who: RankId) -> Option<Command> {
        let (wanted, rank) = (&self.watchpoints, self.ranks.get_mut(&who.rank)?);
        if let Some(&id) = rank.watchpoints.keys().find(|id| !wanted.contains_key(id)) {
            rank.watchpoints.remove(&id);
            return Some(Command::Unwatch(id));
        }
        let (&id, new) = wanted.iter().find(|(id, _)| rank.watchpoints.get(id) != Some(&true))?;
        rank.watchpoints.insert(id, true);
        self.was_watched = true;
        // A probe first stops after a step, which it has run with no watchpoints.
        let has_run_unwatched = rank.process.is_extended && rank.granted == 0 && rank.at.step > 0;
        rank.needs_recheck |= has_run_unwatched || rank.at.step <= 1 && new.is_for_initial_values();
        let covered = new.covered(&rank.graphs, rank.process.is_extended);
        Some(Command::Watch { id, watchpoint: new.clone(), covered })
    }

    /// What a rank that listens is told at once.
    pub fn interruption(&mut self, who: RankId) -> Result<Option<Command>, String> {
        let (goal, rank) = (self.goal, self.attached(who)?);
        if goal == Goal::Exit && rank.presence == Presence::Running && !rank.was_told_to_exit {
            rank.was_told_to_exit = true;
            return Ok(Some(Command::Exit));
        }
        let Some((at, was_told @ false)) = &mut rank.stop else { return Ok(None) };
        *was_told = true;
        Ok(Some(Command::StopAt(*at)))
    }

    /// What it is told when it has listened for long enough.
    pub fn reminder(&mut self, who: RankId) -> Result<Option<Command>, String> {
        // A command to run that was under way may have replaced the stop, so it is repeated.
        let stop = self.attached(who)?.stop.map(|(at, _)| Command::StopAt(at));
        Ok(self.next_view(who, true)?.or(stop))
    }
}
