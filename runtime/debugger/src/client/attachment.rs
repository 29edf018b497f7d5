//! A session's or a probe's place among the graphs of a client.

use std::sync::{Arc, Mutex};

use rankwise_runtime::{Event, Step};
use rankwise_watch::Error;
use rankwise_watch::inspect::{Inspector, Membership, Report, Taint};

use super::held::Graph;
use super::outline::{Entry, Outline};
use super::{Client, Track};
use crate::sync::lock;

/// Dropping it frees the values that are held. The next of its kind takes over its name.
pub(crate) struct Attachment {
    client: Arc<Mutex<Client>>,
    graph: usize,
}

impl Attachment {
    /// The server gets the graph at the next step.
    pub fn new(
        shared: &Arc<Mutex<Client>>,
        kind: &str,
        entries: Vec<Entry>,
        member: &Membership,
    ) -> Self {
        let client = &mut *lock(shared);
        if client.member.brake.is_none() {
            client.member = member.clone();
        }
        let mut held = lock(&client.held);
        held.brake.clone_from(&client.member.brake);
        let graphs = &mut held.graphs;
        let mut known = graphs.iter().zip(&client.tracks);
        let free =
            known.position(|(old, track)| track.is_free && old.outline.name.starts_with(kind));
        let graph = free.unwrap_or(graphs.len());
        let outline = Outline::new(kind, graph, entries);
        let new = Graph { outline, last: None, now: None, settled: None };
        if free.is_some() {
            (graphs[graph], client.tracks[graph]) = (new, Track::default());
            client.watchpoints.unresolve(graph);
        } else {
            graphs.push(new);
            client.tracks.push(Track::default());
        }
        Self { client: shared.clone(), graph }
    }
}

impl Inspector for Attachment {
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<bool, Error> {
        lock(&self.client).step_started(self.graph, step)
    }

    fn before(&mut self, event: &Event<'_>, taints: &[Taint]) -> Result<(), Error> {
        lock(&self.client).before(self.graph, event, taints)
    }

    fn after(&mut self, event: &Event<'_>, taints: &[Taint]) -> Result<(), Error> {
        lock(&self.client).after(self.graph, event, taints)
    }

    fn step_ended(&mut self, step: &Step<'_>, failure: Option<String>) -> Result<(), Error> {
        lock(&self.client).step_ended(self.graph, step, failure)
    }

    fn reported(&mut self, report: &Report<'_>) -> Result<(), Error> {
        lock(&self.client).reported(self.graph, report)
    }

    fn reports_ended(&mut self) -> Result<(), Error> {
        lock(&self.client).reports_ended(self.graph)
    }

    fn regrouped(&mut self, member: &Membership) {
        lock(&self.client).regrouped(member);
    }

    fn is_attached(&self) -> bool {
        lock(&self.client).is_attached()
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let client = &mut *lock(&self.client);
        lock(&client.held).graphs[self.graph].forget();
        let track = &mut client.tracks[self.graph];
        (track.seen, track.is_free) = (Vec::new(), true);
    }
}
