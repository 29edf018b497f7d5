//! Finds the all-reduces that only feed an elementwise update, and can run as one operation with it.
//!
//! Each rank then updates a *shard* of the elements. One parameter, the *weight*, is gathered again.
//! The others are *state*, of which a rank keeps only its shard, so nothing else may read them in any
//! function. The answer depends on the graph alone, so all ranks find the same.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_collectives::ReduceOp;
use rankwise_devices::{DType, DeviceId};

use super::uniform;
use crate::graph::definition::{Definition, Function};
use crate::graph::operation::{Collective, Operation};
use crate::{Node, NodeId, ValueId, optimizer};

/// An all-reduce, and the update that is its only reader.
#[derive(Clone, Debug)]
pub struct ShardedUpdate {
    pub all_reduce: NodeId,
    pub op: ReduceOp,
    /// Each parameter with its new value. The first is the weight, and the others are state.
    pub targets: Vec<(NodeId, ValueId)>,
    /// The elementwise nodes on the way to the new values, in order.
    pub body: Vec<NodeId>,
    /// What else they read: single elements, and tensors of the weight's shape.
    pub operands: Vec<ValueId>,
}

impl ShardedUpdate {
    pub fn state(&self) -> impl Iterator<Item = NodeId> {
        self.targets[1..].iter().map(|&(parameter, _)| parameter)
    }
}

/// What a function needs computed apart from its sharded updates.
pub fn roots(graph: &Definition, function: &Function, updates: &[ShardedUpdate]) -> Vec<ValueId> {
    let sharded = BTreeSet::from_iter(updates.iter().flat_map(|it| &it.targets).map(|it| it.0));
    let plain = function.updates.iter().filter(|(parameter, _)| !sharded.contains(parameter));
    let mut roots = function.outputs.clone();
    roots.extend(plain.flat_map(|&(parameter, value)| [parameter.into(), value]));
    for update in updates {
        roots.extend(update.operands.iter().chain(&graph.node(update.all_reduce).inputs));
    }
    roots
}

/// The sources that must be equal on all ranks for `updates` to give what the graph says.
pub fn premises(graph: &Definition, group: &str, updates: &[ShardedUpdate]) -> Vec<NodeId> {
    let targets = updates.iter().flat_map(|it| &it.targets).map(|&(parameter, _)| parameter);
    let operands = updates.iter().flat_map(|it| &it.operands).map(|operand| operand.node);
    uniform::sources(graph, group, targets.chain(operands))
}

/// The group, and each function's updates. Those of only one group are rewritten: the first that has any.
pub fn find(graph: &Definition) -> Option<(String, Vec<Vec<ShardedUpdate>>)> {
    let mut facts = graph.nodes.iter().flat_map(|node| &node.outputs);
    if facts.any(|fact| fact.device != DeviceId::Cpu) {
        return None;
    }
    let mut tried = BTreeSet::new();
    let groups = graph.nodes.iter().filter_map(|node| Some(as_all_reduce(node)?.1));
    groups.filter(|&group| tried.insert(group)).find_map(|group| {
        let finder = Finder::new(graph, group);
        let mut all = Vec::from_iter(graph.functions.iter().map(|it| finder.candidates(it)));
        let count = |all: &[Vec<ShardedUpdate>]| all.iter().map(Vec::len).sum::<usize>();
        // An update that is dropped reads its state whole, which may cost others theirs.
        loop {
            let before = count(&all);
            if before == 0 {
                return None;
            }
            weed(graph, &mut all);
            if count(&all) == before {
                return Some((group.to_owned(), all));
            }
        }
    })
}

fn as_all_reduce(node: &Node) -> Option<(ReduceOp, &str)> {
    match &node.operation {
        Operation::Collective { kind: Collective::AllReduce(op), group } => Some((*op, group)),
        _ => None,
    }
}

fn is_elementwise(node: &Node) -> bool {
    match node.operation {
        Operation::Elementwise(_) | Operation::Cast(_) => true,
        Operation::StopGradient => node.outputs[0].dtype().is_ok(),
        // The power 0 reads no operand.
        Operation::Power(exponent) => exponent.get() != 0.0,
        _ => false,
    }
}

struct Finder<'a> {
    graph: &'a Definition,
    /// For each node, an all-reduce from which it is made element by element.
    origins: Vec<Option<NodeId>>,
    /// Whether a node is equal on all ranks, as long as the scalars and parameters are.
    is_uniform: Vec<bool>,
}

impl<'a> Finder<'a> {
    fn new(graph: &'a Definition, group: &str) -> Self {
        let mut origins = Vec::<Option<NodeId>>::new();
        for node in &graph.nodes {
            let mut alike = node
                .inputs
                .iter()
                .filter(|&&input| graph.fact(input).has_shape_of(&node.outputs[0]));
            origins.push(match as_all_reduce(node) {
                Some((_, own)) => (own == group).then_some(node.id),
                None if is_elementwise(node) => alike.find_map(|input| origins[input.node.0]),
                None => None,
            });
        }
        Self { graph, origins, is_uniform: uniform::nodes(graph, group, |_| true) }
    }

    fn candidates(&self, function: &Function) -> Vec<ShardedUpdate> {
        let mut targets: BTreeMap<NodeId, Vec<(NodeId, ValueId)>> = BTreeMap::new();
        for &(parameter, value) in &function.updates {
            if let Some(all_reduce) = self.origins[value.node.0] {
                targets.entry(all_reduce).or_default().push((parameter, value));
            }
        }
        let feeds_gradient = self.graph.ancestors(targets.keys().map(|&id| id.into()));
        let candidate = |(all_reduce, mut targets): (_, Vec<_>)| {
            let weight = self.weight(&targets, &feeds_gradient)?;
            targets[..=weight].rotate_right(1);
            self.candidate(all_reduce, targets)
        };
        targets.into_iter().filter_map(candidate).collect()
    }

    /// Of several targets, the one that gradients are made from, or else the one that is not named as
    /// state. The update itself can't tell: a weight feeds its average as a momentum feeds a weight.
    fn weight(&self, targets: &[(NodeId, ValueId)], feeds_gradient: &[bool]) -> Option<usize> {
        let only = |suits: &dyn Fn(NodeId) -> bool| {
            let mut places = (0..targets.len()).filter(|&place| suits(targets[place].0));
            places.next().filter(|_| places.next().is_none())
        };
        only(&|_| true)
            .or_else(|| only(&|id| feeds_gradient[id.0]))
            .or_else(|| only(&|id| optimizer::weight_of(&self.graph.node(id).name()).is_none()))
    }

    fn candidate(
        &self,
        all_reduce: NodeId,
        targets: Vec<(NodeId, ValueId)>,
    ) -> Option<ShardedUpdate> {
        let graph = self.graph;
        let shape = graph.fact(all_reduce.into()).fixed_shape().filter(|it| !it.contains(&0))?;
        let (mut body, mut operands) = (BTreeSet::new(), BTreeSet::new());
        let mut stack = Vec::from_iter(targets.iter().map(|&(_, value)| value));
        while let Some(value) = stack.pop() {
            let (node, own) = (graph.node(value.node), graph.fact(value).fixed_shape()?);
            if node.id == all_reduce || targets.iter().any(|it| it.0 == node.id) {
                continue;
            } else if own == shape && is_elementwise(node) {
                if body.insert(node.id) {
                    stack.extend(&node.inputs);
                }
            } else if self.is_uniform[node.id.0] && (own == shape || own.iter().all(|&it| it == 1))
            {
                operands.insert(value);
            } else {
                return None;
            }
        }
        let is_number =
            |id: NodeId| graph.fact(id.into()).dtype().is_ok_and(|it| it != DType::Bool);
        let suits = !body.is_empty() && targets.iter().all(|it| is_number(it.0));
        let (body, operands) = (Vec::from_iter(body), Vec::from_iter(operands));
        let op = as_all_reduce(graph.node(all_reduce))?.0;
        suits.then_some(ShardedUpdate { all_reduce, op, targets, body, operands })
    }
}

/// Drops the updates whose gradient or state is needed whole.
fn weed(graph: &Definition, all: &mut [Vec<ShardedUpdate>]) {
    let mut is_whole = vec![false; graph.nodes.len()];
    for (function, updates) in graph.functions.iter().zip(&mut *all) {
        let is_needed = graph.ancestors(roots(graph, function, updates));
        updates.retain(|update| !is_needed[update.all_reduce.0]);
        is_whole.iter_mut().zip(is_needed).for_each(|(is_whole, is_needed)| *is_whole |= is_needed);
    }
    all.iter().flatten().for_each(|update| is_whole[update.targets[0].0.0] = true);
    for updates in all {
        updates.retain(|update| update.state().all(|state| !is_whole[state.0]));
    }
}
