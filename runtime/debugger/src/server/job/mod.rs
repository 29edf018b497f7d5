//! All that is known of the job, and what each of its ranks does next. There is no I/O here.

mod command;
mod control;
mod fetch;
mod hits;
mod rank;
mod record;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::command::Command;
pub use self::fetch::{Found, Wanted};
pub use self::hits::{Evidence, Hit, Hits};
pub use self::rank::{Presence, Process, Rank, RankId, Status};
use super::graph::Graph;
use super::limits;
use super::tensor::Store;
use super::watchpoint::Watchpoint;
use crate::model::Point;

/// How far the ranks may run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Run,
    Until(Point),
    Exit,
}

impl Goal {
    pub const START: Self = Self::Until(Point::end_of(0));
}

/// The job that is attached, or the last that was. Watchpoints last from one job to the next.
pub struct Job {
    /// How many jobs have attached.
    pub serial: u64,
    name: String,
    pub world_size: u32,
    pub ranks: BTreeMap<u32, Rank>,
    pub goal: Goal,
    pub watchpoints: BTreeMap<i32, Watchpoint>,
    last_watchpoint: i32,
    pub hits: Hits,
    pub store: Store,
}

impl Job {
    pub fn new(tensor_memory: usize) -> Self {
        Self {
            serial: 0,
            name: String::new(),
            world_size: 0,
            ranks: BTreeMap::new(),
            goal: Goal::START,
            watchpoints: BTreeMap::new(),
            last_watchpoint: 0,
            hits: Hits::default(),
            store: Store::new(tensor_memory),
        }
    }

    /// The rank on this connection, unless it has left or been replaced.
    pub fn attached(&mut self, who: RankId) -> Result<&mut Rank, String> {
        let rank = self.ranks.get_mut(&who.rank).filter(|it| it.id == who && it.is_live());
        rank.ok_or_else(|| format!("rank {} is no longer attached here", who.rank))
    }

    fn live(&self) -> impl Iterator<Item = &Rank> {
        self.ranks.values().filter(|rank| rank.is_live())
    }

    fn wake_all(&self) {
        self.live().for_each(Rank::wake);
    }

    /// Each graph once, with the ranks that have it.
    pub fn graphs(&self) -> Vec<(&Arc<Graph>, Vec<u32>)> {
        let (mut found, mut places) = (Vec::new(), BTreeMap::new());
        for (&number, rank) in &self.ranks {
            for graph in &rank.graphs {
                let place = *places.entry(&graph.id).or_insert_with(|| {
                    found.push((graph, Vec::new()));
                    found.len() - 1
                });
                found[place].1.push(number);
            }
        }
        found
    }

    pub fn graph(&self, id: &str) -> Option<Arc<Graph>> {
        self.ranks.values().flat_map(|rank| &rank.graphs).find(|graph| graph.id == id).cloned()
    }

    /// Replaces the rank's graph of that name, if it has one.
    pub fn add_graph(&mut self, who: RankId, graph: Arc<Graph>) -> Result<(), String> {
        let shared = self.graph(&graph.id);
        let held = || self.graphs().iter().map(|(graph, _)| graph.memory()).sum::<usize>();
        if shared.is_none() && held() + graph.memory() > limits::GRAPH_MEMORY {
            return Err(format!("a job's graphs may take {} bytes", limits::GRAPH_MEMORY));
        }
        let is_new = shared.is_none();
        let (graph, rank) = (shared.unwrap_or(graph), self.attached(who)?);
        match rank.graphs.iter().position(|old| old.name == graph.name) {
            Some(place) => rank.graphs[place] = graph,
            None if rank.graphs.len() < limits::GRAPHS_A_RANK => rank.graphs.push(graph),
            None => return Err(format!("a rank may have {} graphs", limits::GRAPHS_A_RANK)),
        }
        // A watchpoint may cover nodes of the new graph.
        rank.watchpoints.values_mut().for_each(|is_current| *is_current = false);
        if is_new {
            self.match_names();
        }
        Ok(())
    }

    fn match_names(&mut self) {
        let graphs = Vec::from_iter(self.graphs().into_iter().map(|(graph, _)| graph.clone()));
        self.watchpoints.values_mut().for_each(|watchpoint| watchpoint.match_names(&graphs));
    }

    pub fn watch(&mut self, watchpoint: Watchpoint) -> Result<i32, String> {
        watchpoint.check()?;
        let id = self.last_watchpoint.checked_add(1);
        let id = id.filter(|_| self.watchpoints.len() < limits::WATCHPOINTS);
        let id = id.ok_or_else(|| format!("there may be {} watchpoints", limits::WATCHPOINTS))?;
        self.last_watchpoint = id;
        self.watchpoints.insert(id, watchpoint);
        self.match_names();
        self.wake_all();
        Ok(id)
    }

    pub fn unwatch(&mut self, id: i32) -> Result<(), String> {
        self.watchpoints.remove(&id).ok_or_else(|| format!("there is no watchpoint {id}"))?;
        self.wake_all();
        Ok(())
    }
}
