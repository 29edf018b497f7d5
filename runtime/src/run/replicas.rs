//! Sees to it that the ranks of a group train one model.
//!
//! Runs keep equal parameters equal, so only a value from outside is in doubt: a first value, or one
//! that was set or loaded. The next run that reads it and has collectives in the group compares it.
//!
//! All ranks must decide alike whether to compare, and can't ask each other at no cost. So a value
//! is in doubt only if it is not the one that all ranks had. If one rank then compares and another
//! doesn't, they do differ, and the mismatch is no false alarm.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_collectives::ProcessGroup;
use rankwise_devices::Tensor;

use super::Session;
use super::compare::{checksum, differing, require_equal};
use super::resources::Resources;
use super::scalars::Scalars;
use super::sharding::len;
use crate::graph::definition::Definition;
use crate::graph::operation::Operation;
use crate::plan::order::Order;
use crate::plan::uniform;
use crate::{Node, NodeId, Result, ValueId};

const ADVICE: &str = "give all ranks the same, call broadcast_parameters, or name them in SessionBuilder::may_differ";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Doubt {
    /// On every rank, since they have not compared it.
    New,
    /// It has replaced a value that all ranks had, with this checksum.
    Replaced(u32),
    /// It is `New` on ranks that have not yet updated it from their own data, as this one has.
    Own,
}

/// What this rank knows of the other ranks of one group.
#[derive(Debug, Default)]
pub struct Ledger {
    pub may_differ: BTreeSet<NodeId>,
    /// Those, and the parameters that differ by design once they have been updated.
    pub local: BTreeSet<NodeId>,
    doubts: BTreeMap<NodeId, Doubt>,
    /// For each function that has run.
    pub scalars: BTreeMap<usize, Scalars>,
    /// Whether any run could compare.
    pub is_shared: bool,
}

impl Ledger {
    /// Whether a new value of this parameter is held against the one that all ranks had.
    fn follows(&self, id: NodeId) -> bool {
        self.is_shared && !self.local.contains(&id) && self.doubts.get(&id) != Some(&Doubt::New)
    }
}

#[derive(Debug)]
pub struct Replicas {
    pub groups: BTreeMap<String, Ledger>,
    /// For each function, whether it has run since a parameter last came into doubt.
    is_steady: Vec<bool>,
    /// For each function that has run, the parameters that it [`sets`].
    sets: BTreeMap<usize, Vec<NodeId>>,
}

impl Replicas {
    pub fn new(
        graph: &Definition,
        resources: &Resources<'_>,
        mut may_differ: BTreeMap<String, BTreeSet<NodeId>>,
    ) -> Result<Self> {
        let is_steady = vec![false; graph.functions.len()];
        let mut all = Self { groups: BTreeMap::new(), is_steady, sets: BTreeMap::new() };
        for (name, group) in resources.named_groups() {
            let may_differ = may_differ.remove(name).unwrap_or_default();
            let local = uniform::local_parameters(graph, name, may_differ.clone());
            let doubted = graph.parameters().map(Node::id).filter(|id| !may_differ.contains(id));
            let doubts = doubted.map(|id| (id, Doubt::New)).collect();
            let ledger = Ledger { may_differ, local, doubts, ..Ledger::default() };
            all.groups.insert(name.into(), ledger);
            all.regroup(graph, name, group);
        }
        may_differ.keys().try_for_each(|name| resources.given_group(name).map(drop))?;
        Ok(all)
    }

    /// Notes that the group of this name has new members.
    pub fn regroup(&mut self, graph: &Definition, name: &str, group: &ProcessGroup) {
        let uses = |it: &Node| matches!(&it.operation, Operation::Collective { group, .. } if group == name);
        if let Some(ledger) = self.groups.get_mut(name) {
            ledger.is_shared = group.size() > 1 && graph.nodes.iter().any(uses);
            ledger.scalars.clear();
            // A new member comes to compare these too.
            for &id in ledger.local.difference(&ledger.may_differ) {
                ledger.doubts.entry(id).or_insert(Doubt::Own);
            }
        }
        self.doubt(name, graph.parameters().map(Node::id));
    }

    /// Has these parameters compared again. Every rank of the group must call it.
    pub fn doubt(&mut self, group: &str, parameters: impl IntoIterator<Item = NodeId>) {
        if let Some(Ledger { local, doubts, .. }) = self.groups.get_mut(group) {
            let shared = parameters.into_iter().filter(|id| !local.contains(id));
            doubts.extend(shared.map(|id| (id, Doubt::New)));
        }
        self.is_steady.fill(false);
    }

    /// Notes that all ranks of the group have the same values.
    pub fn trust(&mut self, group: &str) {
        self.groups.get_mut(group).into_iter().for_each(|ledger| ledger.doubts.clear());
    }

    /// Notes that a parameter is about to be given a value from outside.
    pub fn replace(&mut self, id: NodeId, old: &Tensor, new: &Tensor) -> Result<()> {
        for ledger in self.groups.values_mut().filter(|it| it.follows(id)) {
            let shared = match ledger.doubts.get(&id) {
                Some(&Doubt::Replaced(shared)) => shared,
                _ => checksum(old)?,
            };
            if checksum(new)? == shared {
                ledger.doubts.remove(&id);
            } else if ledger.doubts.insert(id, Doubt::Replaced(shared)).is_none() {
                self.is_steady.fill(false);
            }
        }
        Ok(())
    }

    pub fn is_steady(&self, function: usize) -> bool {
        self.is_steady[function]
    }

    /// Notes that a function which was not steady has succeeded.
    pub fn has_run(&mut self, graph: &Definition, function: usize, order: &Order) {
        let levelled = order.groups.iter().flat_map(|name| levelled(graph, function, name));
        let levelled = BTreeSet::from_iter(levelled);
        for (name, ledger) in &mut self.groups {
            for (id, _) in &graph.functions[function].updates {
                // Only the ranks that replaced it would compare it in a further group.
                let is_one_sided = ledger.doubts.get(id) != Some(&Doubt::New);
                if order.groups.contains(name) {
                    ledger.doubts.remove(id);
                } else if ledger.local.contains(id) {
                    ledger.doubts.entry(*id).and_modify(|doubt| *doubt = Doubt::Own);
                } else if is_one_sided && levelled.contains(id) {
                    ledger.doubts.remove(id);
                }
            }
        }
        self.is_steady[function] = true;
    }
}

/// The parameters that a function makes equal on all ranks whatever they were, as by a broadcast.
fn levelled(graph: &Definition, function: usize, group: &str) -> Vec<NodeId> {
    let is_uniform = uniform::nodes(graph, group, |_| false);
    let updates = graph.functions[function].updates.iter();
    updates.filter(|(_, value)| is_uniform[value.node.0]).map(|it| it.0).collect()
}

/// The parameters to which a function gives a value as if from outside: it overwrites them, or they
/// are single numbers. To follow a step on a whole weight would cost its checksum in every run.
fn sets(graph: &Definition, function: usize) -> Vec<NodeId> {
    let function = &graph.functions[function];
    let is_read = graph.ancestors(function.roots());
    let is_set = |(id, value): &&(NodeId, ValueId)| {
        let is_copy = graph.node(value.node).operation.source().is_some();
        is_copy || !is_read[id.0] || len(graph.node(*id)) == 1
    };
    function.updates.iter().filter(is_set).map(|it| it.0).collect()
}

impl Session<'_> {
    /// The present values of what a run [`sets`], if this rank can make it without the others.
    pub(super) fn about_to_set(&mut self, function: usize, order: &Order) -> Vec<(NodeId, Tensor)> {
        let Replicas { groups, sets: known, .. } = &mut self.replicas;
        if order.collectives > 0 || !groups.values().any(|it| it.is_shared) {
            return Vec::new();
        }
        let all = known.entry(function).or_insert_with(|| sets(&self.graph, function));
        let is_followed = |id: &&NodeId| groups.values().any(|it| it.follows(**id));
        all.iter().filter(is_followed).map(|id| (*id, self.store.held[id].clone())).collect()
    }

    /// Takes those values back, once the run has succeeded.
    pub(super) fn have_set(&mut self, old: Vec<(NodeId, Tensor)>) -> Result<()> {
        old.iter().try_for_each(|(id, old)| self.replicas.replace(*id, old, &self.store.held[id]))
    }

    /// Compares what the function reads and is in doubt, in each group in which it has collectives.
    pub(super) fn compare_parameters(&mut self, function: usize, order: &Order) -> Result<()> {
        if self.replicas.is_steady(function) || order.groups.is_empty() {
            return Ok(());
        }
        let is_operand = self.graph.ancestors(self.graph.functions[function].roots());
        // Weights may reach a collective only through gradients that another function stores.
        let updates = self.graph.functions.iter().flat_map(|it| &it.updates);
        let is_behind =
            self.graph.ancestors(updates.filter(|it| is_operand[it.0.0]).map(|it| it.1));
        let levelled = order.groups.iter().flat_map(|name| levelled(&self.graph, function, name));
        let levelled = Vec::from_iter(levelled);
        for name in &order.groups {
            let Some(ledger) = self.replicas.groups.get(name).filter(|it| it.is_shared) else {
                continue;
            };
            let mut is_read = is_operand.clone();
            ledger.local.iter().for_each(|id| is_read[id.0] |= is_behind[id.0]);
            levelled.iter().for_each(|id| is_read[id.0] = false);
            if !ledger.doubts.keys().any(|id| is_read[id.0]) {
                continue;
            }
            let compare = |group: &ProcessGroup| self.compare_in(group, ledger, &is_read);
            let replaced = || {
                let doubts = ledger.doubts.iter().filter(|(id, _)| is_read[id.0]);
                doubts.filter(|it| matches!(it.1, Doubt::Replaced(_))).map(|it| *it.0).collect()
            };
            self.compare_for_run("compare_parameters", order, name, compare, replaced, ADVICE)?;
            if let Some(ledger) = self.replicas.groups.get_mut(name) {
                ledger.doubts.retain(|id, _| !is_read[id.0]);
            }
        }
        Ok(())
    }

    fn compare_in(&self, group: &ProcessGroup, ledger: &Ledger, is_read: &[bool]) -> Result<()> {
        let is_doubted =
            |node: &Node| ledger.doubts.get(&node.id).is_some_and(|it| *it != Doubt::Own);
        let counts = |node: &Node| {
            is_read[node.id.0] && (is_doubted(node) || !ledger.local.contains(&node.id))
        };
        // What is not in doubt is read only if it is on another rank.
        let suspects = differing(group, self.graph.parameters(), |node| {
            if !counts(node) || self.sharding.is_cut(node.id) {
                return Ok(None);
            }
            Ok(Some(if is_doubted(node) { checksum(&self.store.held[&node.id])? } else { 0 }))
        })?;
        if suspects.is_empty() {
            return Ok(());
        }
        let digest = |node: &Node| self.checksum_if(counts(node), node);
        require_equal(group, suspects.iter().map(|it| it.0), digest, ADVICE)
    }
}
