//! What a plan is made from.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_jit::Jit;

use super::order::Order;
use crate::engine::Needs;
use crate::graph::definition::{Definition, Function};
use crate::{Fault, Node, NodeId, ValueId};

/// What planning asks of a session.
pub trait Surroundings {
    fn jit(&self) -> &Jit;
    /// This process's rank in a group, and the group's size.
    fn membership(&self, group: &str) -> Result<(usize, usize), Fault>;
    fn prepare(&mut self, engine: &Node, shapes: &[&[usize]]) -> Result<Needs, Fault>;
}

/// What to plan.
pub struct Request<'a> {
    pub graph: &'a Definition,
    pub function: &'a Function,
    pub order: &'a Order,
    /// The place in the order from which to start.
    pub start: usize,
    /// The shapes of the inputs, and of what earlier plans of this run have left.
    pub shapes: &'a BTreeMap<ValueId, Vec<usize>>,
    pub optimize: bool,
    /// With an observer: the nodes that it wants to see on their own.
    pub watched: Option<&'a BTreeSet<NodeId>>,
}

impl Request<'_> {
    /// An observer is shown each step's inputs after it has run, so none may be overwritten.
    pub(super) fn may_overwrite(&self) -> bool {
        self.optimize && self.watched.is_none()
    }
}
