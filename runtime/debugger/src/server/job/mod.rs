//! All that is known of the job, and what each of its ranks does next. There is no I/O here.

mod command;
mod control;
mod errand;
mod fetch;
mod goal;
mod health;
mod hits;
mod rank;
mod record;
mod refusals;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

pub use self::command::Command;
pub use self::control::Order;
pub use self::fetch::{Found, Wanted};
use self::goal::Errand;
pub use self::goal::Goal;
pub use self::health::Sample;
pub use self::hits::{Evidence, Hit, Hits};
pub use self::rank::{Presence, Process, Rank, RankId, Status};
pub use self::refusals::Refusals;
use super::graph::Graph;
use super::limits;
use super::tensor::Store;
use super::watchpoint::Watchpoint;

/// The job that is attached, or the last that was. Watchpoints last from one job to the next.
pub struct Job {
    /// How many jobs have attached.
    pub serial: u64,
    name: String,
    pub world_size: u32,
    pub ranks: BTreeMap<u32, Rank>,
    pub goal: Goal,
    /// The node that the ranks are running to, and those that were ordered after it.
    errand: Option<Errand>,
    next_nodes: VecDeque<String>,
    /// What the user should know of how the last order went.
    pub notice: String,
    /// The first rank that failed or was lost. Its peers often follow.
    pub first_failure: Option<u32>,
    /// Whether any rank has been given a watchpoint.
    pub was_watched: bool,
    pub refusals: Refusals,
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
            errand: None,
            next_nodes: VecDeque::new(),
            notice: String::new(),
            first_failure: None,
            was_watched: false,
            refusals: Refusals::default(),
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

    /// Adds a watchpoint in the place of the one named, and of one that tests the same.
    pub fn watch(&mut self, new: Watchpoint, replaced: Option<i32>) -> Result<i32, String> {
        new.check()?;
        let twin = self.watchpoints.iter().find(|(_, old)| old.tests_the_same(&new));
        let is_there = twin.is_some_and(|(_, old)| old.pauses == new.pauses);
        let twin = twin.map(|(&id, _)| id);
        if let Some(id) = twin.filter(|_| is_there) {
            replaced.filter(|&old| old != id).into_iter().for_each(|old| self.unwatch(old));
            return Ok(id);
        }
        if replaced.is_some_and(|old| !self.watchpoints.contains_key(&old)) {
            return Err("this watchpoint has been changed or deleted in another tab".into());
        }
        let has_room = twin.or(replaced).is_some() || self.watchpoints.len() < limits::WATCHPOINTS;
        let id = self.last_watchpoint.checked_add(1).filter(|_| has_room);
        let id = id.ok_or_else(|| format!("there may be {} watchpoints", limits::WATCHPOINTS))?;
        twin.into_iter().chain(replaced).for_each(|old| self.unwatch(old));
        self.last_watchpoint = id;
        self.watchpoints.insert(id, new);
        self.match_names();
        self.wake_all();
        Ok(id)
    }

    pub fn unwatch(&mut self, id: i32) {
        self.watchpoints.remove(&id);
        self.wake_all();
    }
}
