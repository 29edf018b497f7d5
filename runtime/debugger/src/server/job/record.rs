//! The hits of all ranks, in the order in which they happened.
//!
//! A rank waits for the reply to a hit before it goes on, so the order of arrival always has an
//! origin before what it caused. Ranks with the same graphs count their kernels alike. Then the
//! order of step, kernel and rank is causal too, and is the same in every run.

use super::hits::Hit;
use super::rank::{Presence, RankId};
use super::view::{Purpose, View};
use super::{Goal, Job};
use crate::model::Point;
use crate::server::limits;

impl Job {
    pub fn hits_in_order(&self) -> Vec<&Hit> {
        let mut ids = self.ranks.values().map(|it| Vec::from_iter(it.graphs.iter().map(|g| &g.id)));
        let first = ids.next().unwrap_or_default();
        let mut hits = Vec::from_iter(&self.hits.list);
        if !first.is_empty() && ids.all(|other| other == first) {
            hits.sort_by_key(|hit| (hit.step, hit.order, hit.rank));
        }
        hits
    }

    /// The origin to name, of hits in order: the first since the user let the job go on from the
    /// last one, which may have been harmless.
    pub fn origin<'a>(&self, hits: &[&'a Hit]) -> Option<&'a Hit> {
        let mut origins = hits.iter().copied().filter(|hit| hit.is_origin);
        let (latest, Some((shown, step, order))) = self.hits.seen else { return origins.next() };
        let is_news = |hit: &&Hit| {
            // A rank that was ahead may have told of a later node before the user went on.
            let is_next =
                hit.id > latest && hit.step >= step || hit.step == step && hit.order > order;
            // A parameter only holds what an earlier step made.
            is_next && hit.label.op != "Parameter"
        };
        origins.clone().find(is_news).or_else(|| origins.find(|hit| hit.id == shown))
    }

    pub(super) fn go_on_from_origin(&mut self) {
        let shown = self.origin(&self.hits_in_order()).map(|hit| (hit.id, hit.step, hit.order));
        self.hits.seen = (self.hits.version, shown);
    }

    pub fn hit(&mut self, who: RankId, hit: Hit) -> Result<(), String> {
        let rank = self.attached(who)?;
        if rank.process.is_extended {
            self.record(who, hit);
        } else if rank.unplaced.len() < limits::HITS {
            rank.unplaced.push(hit);
        } else {
            self.hits.dropped += 1;
        }
        Ok(())
    }

    /// Gives a plain client's hits the step at which it now is.
    pub(super) fn place_hits(&mut self, who: RankId) {
        let Ok(rank) = self.attached(who) else { return };
        let Point { step, order } = rank.at;
        for hit in std::mem::take(&mut rank.unplaced) {
            self.record(who, Hit { step, order, ..hit });
        }
    }

    fn record(&mut self, who: RankId, mut hit: Hit) {
        // It may have been deleted while the rank ran.
        let Some(watchpoint) = self.watchpoints.get(&hit.watchpoint) else { return };
        let Some(rank) = self.ranks.get_mut(&who.rank) else { return };
        // Only a recheck repeats a hit, and only a stopped rank rechecks.
        let is_recheck = rank.presence == Presence::Stopped;
        if is_recheck && self.hits.list.iter().any(|old| old.is_repeated_by(&hit)) {
            return;
        }
        let label = rank.graphs.iter().find_map(|graph| graph.nodes.get(&hit.tensors[0].name.node));
        (hit.label, hit.condition) = (label.cloned().unwrap_or_default(), watchpoint.label());
        // Pausing at every node that passes a NaN on would make it hard to finish the step.
        let is_first = self.hits.last_steps.insert(hit.watchpoint, hit.step) != Some(hit.step);
        let pauses = watchpoint.pauses && (is_first || !hit.is_passed_on);

        let captures = &mut rank.captures[usize::from(hit.is_origin)];
        let earlier = if captures.0 == hit.step { captures.1 } else { 0 };
        *captures = (hit.step, earlier + 1);
        let wanted = if hit.is_origin { hit.tensors.len() } else { 1 };
        let wanted = if earlier < limits::CAPTURES_A_STEP { wanted } else { 0 };
        let names = Vec::from_iter(hit.tensors[..wanted].iter().map(|it| it.name.clone()));
        let (at, is_origin) = (Point { step: hit.step, order: hit.order }, hit.is_origin);
        let hit = self.hits.push(hit);
        for (place, name) in names.into_iter().enumerate() {
            let purpose = Purpose::Evidence { hit, place, is_origin };
            let _the_hit_stands_without = rank.queue(View::new(name, false, purpose));
        }
        if pauses {
            self.pause_for_hit(who, hit, at);
        }
    }

    /// Holds a rank at its hit, and brings the others to the earliest such hit.
    fn pause_for_hit(&mut self, who: RankId, hit: u64, at: Point) {
        if let Ok(rank) = self.attached(who) {
            rank.is_held = true;
        }
        self.cancel_errands();
        match self.goal {
            Goal::Exit => return,
            Goal::Until(goal) if self.hits.pausing.is_some() && goal <= at => return,
            _ => (self.goal, self.hits.pausing) = (Goal::Until(at), Some(hit)),
        }
        for rank in self.ranks.values_mut().filter(|rank| rank.id != who) {
            rank.stop = (rank.presence == Presence::Running).then_some((at, false));
        }
        self.wake_all();
    }
}
