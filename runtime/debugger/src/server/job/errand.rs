//! Running to a node.
//!
//! A rank also stops on its way there: to report a hit that pauses nothing, and at the end of a
//! step. So it keeps its errand until it has arrived, or has ended the step. If all end the step
//! and none has arrived, the node had run already, and they look for it in the next.

use super::goal::Errand;
use super::rank::{Presence, Rank};
use super::{Goal, Job};
use crate::model::Point;
use crate::server::limits;

impl Errand {
    /// Whether a rank that set out from `from` is there.
    fn is_reached(&self, rank: &Rank, from: Point) -> bool {
        // A plain client says only its step.
        let has_moved = rank.at > from || !rank.process.is_extended;
        has_moved && (self.node.is_empty() || self.node == rank.node)
    }
}

impl Job {
    /// Orders that come while the ranks move wait their turn.
    pub(super) fn run_to(&mut self, node: String) -> Result<(), String> {
        if self.goal == Goal::Run {
            return Err("pause the job first".into());
        }
        let last = self.next_nodes.back().or(self.errand.as_ref().map(|it| &it.node));
        if !node.is_empty() && last == Some(&node) {
            return Ok(());
        }
        if self.next_nodes.len() == limits::QUEUED_NODES {
            return Err(format!("{} orders are waiting for the ranks", limits::QUEUED_NODES));
        }
        self.next_nodes.push_back(node);
        self.start_errand();
        Ok(())
    }

    pub(super) fn cancel_errands(&mut self) {
        self.errand = None;
        self.next_nodes.clear();
        self.ranks.values_mut().for_each(|rank| rank.errand = None);
    }

    /// Starts the next that was ordered, if the ranks have come to rest.
    pub(super) fn start_errand(&mut self) {
        if self.next_nodes.is_empty() || self.live().any(|rank| rank.is_moving(self.goal)) {
            return;
        }
        let stopped = self.live().filter(|rank| rank.presence == Presence::Stopped);
        let Some(hindmost) = stopped.map(|rank| rank.at).min() else { return };
        let Some(node) = self.next_nodes.pop_front() else { return };
        let is_whole_step = !hindmost.is_inside_a_step();
        let step = hindmost.step.saturating_add(is_whole_step.into());
        self.go_on_from_origin();
        self.hits.pausing = None;
        self.send(Errand { node, step, is_whole_step }, hindmost);
    }

    fn send(&mut self, errand: Errand, hindmost: Point) {
        // Ranks that are ahead wait for the rest.
        let moves = |rank: &Rank| match &*errand.node {
            "" => rank.presence == Presence::Stopped && rank.at == hindmost,
            _ => rank.is_live() && rank.at < Point::end_of(errand.step),
        };
        for rank in self.ranks.values_mut().filter(|rank| moves(rank)) {
            (rank.errand, rank.is_held) = (Some((errand.clone(), rank.at)), false);
        }
        self.errand = Some(errand);
        self.wake_all();
    }

    /// A rank has stopped after running.
    pub(super) fn review_errand(&mut self, number: u32) {
        let Some(rank) = self.ranks.get_mut(&number) else { return };
        let Some((errand, from)) = &rank.errand else { return };
        let has_arrived = errand.is_reached(rank, *from);
        let end = Point::end_of(errand.step);
        if !has_arrived && rank.at < end {
            return;
        }
        rank.errand = None;
        if has_arrived {
            self.errand = None;
        } else if self.live().all(|rank| rank.errand.is_none())
            && let Some(Errand { node, step, is_whole_step }) = self.errand.take()
        {
            if is_whole_step {
                self.notice = format!("{node} did not run in step {step}.");
                return;
            }
            let next = step.saturating_add(1);
            self.notice = format!(
                "{node} had already run in step {step}, so the job went on to step {next}."
            );
            self.send(Errand { node, step: next, is_whole_step: true }, end);
        }
    }
}
