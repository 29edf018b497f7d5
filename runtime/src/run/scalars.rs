//! Sees to it that ranks update the parameters that they share by the same numbers.
//!
//! A learning rate that differs parts the replicas as surely as first weights do. As with those, the
//! ranks compare only what is not as it was when they last agreed.

use std::collections::BTreeSet;

use rankwise_collectives::ProcessGroup;
use rankwise_jit::Scalar;

use super::compare::{checksum, require_equal};
use super::{Feed, Session};
use crate::graph::definition::Definition;
use crate::graph::operation::Operation;
use crate::plan::order::Order;
use crate::plan::uniform;
use crate::{Node, NodeId, Result};

const ADVICE: &str = "an update reads them, so give all ranks the same, or name the parameters that it writes in SessionBuilder::may_differ";

/// What one function's updates of shared parameters read, other than through the group.
#[derive(Debug)]
pub struct Scalars {
    fed: Vec<NodeId>,
    /// Constants and literals.
    fixed: Vec<NodeId>,
    /// The values of `fed` that all ranks last had.
    agreed: Option<Vec<Option<Scalar>>>,
}

impl Scalars {
    fn new(graph: &Definition, function: usize, group: &str, local: &BTreeSet<NodeId>) -> Self {
        let updates = graph.functions[function].updates.iter();
        let shared = updates.filter(|(parameter, _)| !local.contains(parameter));
        let sources = uniform::sources(graph, group, shared.map(|(_, value)| value.node));
        let (mut fed, mut fixed) = (Vec::new(), Vec::new());
        for id in sources {
            match graph.node(id).operation {
                Operation::Scalar(_) => fed.push(id),
                Operation::Constant(_) | Operation::Literal(..) => fixed.push(id),
                _ => {}
            }
        }
        let agreed = (fed.is_empty() && fixed.is_empty()).then(Vec::new);
        Self { fed, fixed, agreed }
    }
}

impl Session<'_> {
    pub(super) fn compare_scalars(
        &mut self,
        function: usize,
        order: &Order,
        feeds: &[Feed<'_>],
    ) -> Result<()> {
        let value = |&id: &NodeId| match feeds[order.feed(id)] {
            Feed::Number(number) => Some(number),
            Feed::Tensor(_) => None,
        };
        for name in &order.groups {
            let Some(ledger) = self.replicas.groups.get_mut(name).filter(|it| it.is_shared) else {
                continue;
            };
            if !ledger.scalars.contains_key(&function) {
                ledger
                    .scalars
                    .insert(function, Scalars::new(&self.graph, function, name, &ledger.local));
            }
            let Scalars { fed, agreed, .. } = &ledger.scalars[&function];
            if agreed.as_ref().is_some_and(|it| it.iter().copied().eq(fed.iter().map(value))) {
                continue;
            }
            let Some(mut scalars) = ledger.scalars.remove(&function) else { continue };
            let is_first = scalars.agreed.is_none();
            let nodes = scalars.fed.iter().chain(scalars.fixed.iter().filter(|_| is_first));
            let digest = |node: &Node| match &node.operation {
                Operation::Scalar(_) => Ok(Some(hash(value(&node.id)))),
                Operation::Literal(number, _) => Ok(Some(hash(Some(number.scalar())))),
                _ => checksum(&self.store.held[&node.id]).map(Some),
            };
            let compare = |group: &ProcessGroup| {
                require_equal(group, nodes.map(|&id| self.graph.node(id)), digest, ADVICE)
            };
            let replaced = || {
                let old = scalars.fed.iter().zip(scalars.agreed.iter().flatten());
                old.filter(|(id, old)| value(id) != **old).map(|it| *it.0).collect()
            };
            self.compare_for_run("compare_scalars", order, name, compare, replaced, ADVICE)?;
            scalars.agreed = Some(scalars.fed.iter().map(value).collect());
            if let Some(ledger) = self.replicas.groups.get_mut(name) {
                ledger.scalars.insert(function, scalars);
            }
        }
        Ok(())
    }
}

fn hash(number: Option<Scalar>) -> u32 {
    crc32fast::hash(format!("{number:?}").as_bytes())
}
