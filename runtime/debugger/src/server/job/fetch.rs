//! Getting a tensor from a rank, or from the store once the rank has moved on.
//!
//! A rank is asked for one tensor at a time, since answers are matched by position.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::oneshot;

use super::Job;
use super::command::Command;
use super::rank::{Presence, Rank, RankId};
use super::view::{Answer, Purpose, View};
use crate::model::Name;
use crate::server::limits::clip;
use crate::server::tensor::{Content, Held};

/// A running rank gets this long to reach a step's end, where all its values are of one step.
const PATIENCE: Duration = Duration::from_millis(300);

/// A tensor that the page wants.
#[derive(Clone, Deserialize)]
pub struct Wanted {
    rank: u32,
    #[serde(flatten)]
    name: Name,
    /// As it was while the rank was in this step. Without one, as it is now.
    step: Option<u64>,
    /// The value from the step before that.
    #[serde(default)]
    previous: bool,
}

impl Wanted {
    fn why_gone(&self, now: u64) -> String {
        let (rank, step) = (self.rank, self.step.unwrap_or(now));
        format!("it was not fetched in step {step}, and rank {rank} is now in step {now}")
    }
}

pub enum Found {
    Now(Answer),
    Later(oneshot::Receiver<Answer>),
}

impl Job {
    pub fn find(&mut self, wanted: &Wanted) -> Found {
        let name = Name { node: clip(&wanted.name.node), ..wanted.name };
        let Some(rank) = self.ranks.get_mut(&wanted.rank) else {
            return Found::Now(Err(format!("rank {} has not attached", wanted.rank)));
        };
        if !rank.is_live() {
            return Found::Now(self.recall(wanted).ok_or_else(|| {
                "the rank has gone; only the tensors of hits and those viewed are held".into()
            }));
        }
        if wanted.step.is_some_and(|step| step != rank.at.step) {
            let reason = wanted.why_gone(rank.at.step);
            return Found::Now(self.recall(wanted).ok_or(reason));
        }
        let is_fresh = |it: &Held| it.taken_at == rank.at && it.is_previous == wanted.previous;
        let fresh = self.store.latest(wanted.rank, &name, is_fresh);
        if let Some(held) = fresh.filter(|_| rank.presence == Presence::Stopped) {
            return Found::Now(Ok(held));
        }
        let (sender, receiver) = oneshot::channel();
        match rank.queue(View::new(name, wanted.previous, Purpose::Page(sender))) {
            Ok(()) => Found::Later(receiver),
            Err(reason) => Found::Now(Err(reason)),
        }
    }

    /// What to show of an answer that came [`Found::Later`], when the rank may have moved on.
    pub fn settle(&mut self, wanted: &Wanted, answer: Answer) -> Answer {
        let answer = answer.and_then(|held| match wanted.step {
            Some(step) if step != held.taken_at.step => Err(wanted.why_gone(held.taken_at.step)),
            _ => Ok(held),
        });
        // An earlier step's value would hide why a rank has none now.
        let is_live = self.ranks.get(&wanted.rank).is_some_and(Rank::is_live);
        if is_live && wanted.step.is_none() {
            return answer;
        }
        answer.or_else(|reason| self.recall(wanted).ok_or(reason))
    }

    /// The best that the store has.
    fn recall(&mut self, wanted: &Wanted) -> Option<Arc<Held>> {
        let step = wanted.step.or(self.ranks.get(&wanted.rank).map(|rank| rank.at.step))?;
        self.store.latest(wanted.rank, &wanted.name, |held| {
            match (wanted.previous, held.is_previous) {
                (true, false) => held.step.checked_add(1) == Some(step),
                (true, true) => held.taken_at.step == step,
                (false, false) => wanted.step.is_none() || held.taken_at.step == step,
                (false, true) => false,
            }
        })
    }

    pub(super) fn next_view(
        &mut self,
        who: RankId,
        by_listen: bool,
    ) -> Result<Option<Command>, String> {
        let (max_bytes, rank) = (self.store.largest(), self.attached(who)?);
        let is_due = |view: &View| {
            !by_listen || (rank.presence == Presence::Running && view.since.elapsed() > PATIENCE)
        };
        if rank.asked.is_some() || !rank.views.front().is_some_and(is_due) {
            return Ok(None);
        }
        rank.asked = rank.views.pop_front().map(|view| View { is_by_listen: by_listen, ..view });
        Ok(rank.asked.as_ref().map(|view| Command::View {
            name: view.name.clone(),
            is_previous: view.is_previous,
            only_statistics: view.outline.is_some(),
            max_bytes,
        }))
    }

    /// Tells the view that the rank is answering from any later one.
    pub fn asked(&mut self, who: RankId) -> Result<u64, String> {
        Ok(self.attached(who)?.asked.as_ref().ok_or("no tensor was asked for")?.serial)
    }

    /// A rank that calls again on the way by which it was asked has no answer.
    pub(super) fn close_unanswered(&mut self, who: RankId, by_listen: bool) {
        let asked = self.attached(who).ok().and_then(|rank| rank.asked.as_ref());
        if let Some(serial) = asked.filter(|it| it.is_by_listen == by_listen).map(|it| it.serial) {
            let _it_is_attached = self.answered(who, serial, None, Err("it sent no value".into()));
        }
    }

    pub fn answered(
        &mut self,
        who: RankId,
        serial: u64,
        step: Option<u64>,
        content: Result<Content, String>,
    ) -> Result<(), String> {
        let rank = self.attached(who)?;
        let view = rank.asked.take_if(|view| view.serial == serial);
        let mut view = view.ok_or("this tensor is no longer asked for")?;
        rank.wake();
        let (step, content) = match (view.outline.take(), content) {
            (Some((step, outline)), summary) => (
                step,
                Ok(Content { statistics: summary.ok().and_then(|it| it.statistics), ..outline }),
            ),
            (None, Ok(outline)) if outline.statistics.is_none() => {
                rank.views.push_front(View { outline: Some((step, outline)), ..view });
                return Ok(());
            }
            (None, content) => (step, content),
        };
        let (taken_at, View { name, is_previous, purpose, .. }) = (rank.at, view);
        let step = step.unwrap_or(taken_at.step.saturating_sub(is_previous.into()));
        let wants_pin = matches!(purpose, Purpose::Evidence { is_origin: true, .. });
        let held = content.map(|content| {
            let held = Held { id: 0, rank: who.rank, name, step, taken_at, is_previous, content };
            self.store.insert(held, wants_pin)
        });
        match (purpose, held) {
            (Purpose::Page(page), held) => drop(page.send(held)),
            (Purpose::Evidence { hit, place, .. }, Ok(held)) => {
                self.hits.attach(hit, place, held.id)
            }
            (Purpose::Evidence { .. }, Err(_)) => {}
        }
        Ok(())
    }
}
