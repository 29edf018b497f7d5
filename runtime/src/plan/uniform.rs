//! Which values are the same on all ranks of a group, as far as the graph shows it.

use std::collections::BTreeSet;

use crate::graph::definition::Definition;
use crate::graph::operation::{Collective, Operation};
use crate::{Node, NodeId};

/// Whether its result is the same on all ranks of `group`, whatever its operand.
fn levels(node: &Node, group: &str) -> bool {
    use Collective::{AllGather, AllReduce, Broadcast};
    matches!(&node.operation, Operation::Collective { kind: AllReduce(_) | Broadcast(_) | AllGather, group: own } if own == group)
}

/// For each node, whether it is equal on all ranks, as long as the scalars and constants are, and
/// the parameters for which `is_equal` holds.
pub fn nodes(graph: &Definition, group: &str, is_equal: impl Fn(NodeId) -> bool) -> Vec<bool> {
    use Operation::{Collective, Engine, Input, Parameter, Rank, Ranks};
    let mut is_uniform = Vec::<bool>::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        is_uniform.push(match &node.operation {
            Collective { .. } => levels(node, group),
            Ranks(own, _) => own == group,
            Parameter(_) => is_equal(node.id),
            Input(_) | Rank(..) | Engine { .. } => false,
            _ => node.inputs.iter().all(|input| is_uniform[input.node.0]),
        });
    }
    is_uniform
}

/// The parameters in `local`, and all that a function updates from those or from a rank's own data.
pub fn local_parameters(
    graph: &Definition,
    group: &str,
    mut local: BTreeSet<NodeId>,
) -> BTreeSet<NodeId> {
    loop {
        let (before, is_uniform) = (local.len(), nodes(graph, group, |id| !local.contains(&id)));
        let updates = graph.functions.iter().flat_map(|function| &function.updates);
        local.extend(updates.filter(|(_, value)| !is_uniform[value.node.0]).map(|it| it.0));
        if local.len() == before {
            return local;
        }
    }
}

/// The sources that `roots` are made from, other than through a collective that [`levels`] them.
pub fn sources(
    graph: &Definition,
    group: &str,
    roots: impl IntoIterator<Item = NodeId>,
) -> Vec<NodeId> {
    let mut is_read = vec![false; graph.nodes.len()];
    roots.into_iter().for_each(|root| is_read[root.0] = true);
    for node in graph.nodes.iter().rev() {
        if is_read[node.id.0] && !levels(node, group) {
            node.inputs.iter().for_each(|input| is_read[input.node.0] = true);
        }
    }
    let is_source = |node: &&Node| is_read[node.id.0] && node.operation.source().is_some();
    graph.nodes.iter().filter(is_source).map(Node::id).collect()
}
