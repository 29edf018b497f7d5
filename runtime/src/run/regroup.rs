//! Moves a session to another group.

use std::borrow::Borrow;

use rankwise_collectives::ProcessGroup;
use rankwise_collectives::site::Caller;

use super::Session;
use super::resources::Group;
use crate::graph::operation::{Collective, Operation};
use crate::{Error, Node, Result};

impl<'a> Session<'a> {
    /// Goes on with `group` as the group of this name: a smaller or larger one, or another job's.
    ///
    /// Nothing is sent. The session keeps its parameters, kernels and engines, and the plans that
    /// don't depend on a rank or a size that has changed. As in a new session, the ranks compare
    /// parameters before they use them, so where they differ, call
    /// [`broadcast_parameters`](Self::broadcast_parameters) next. After a failure, call
    /// [`recover`](Self::recover) instead.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if this rank holds only a shard of some state. It has not moved then.
    #[track_caller]
    pub fn move_to(
        &mut self,
        name: &str,
        group: impl Borrow<ProcessGroup> + Send + 'a,
    ) -> Result<()> {
        let _caller = Caller::here().enter();
        if self.sharding.has_shards_in(name) {
            return Err(Error::Unavailable(
                "the optimiser's state is sharded over the present group; call gather_state on each of its ranks first, or if one has died, recover".into(),
            ));
        }
        self.regroup(name, Box::new(group))
    }

    /// Sharded state is lost in this.
    pub(super) fn regroup(&mut self, name: &str, group: Group<'a>) -> Result<()> {
        let place = |group: &ProcessGroup| (group.rank(), group.size());
        let old = place(self.resources.given_group(name)?);
        self.resources.replace_group(name, group)?;
        let group = self.resources.given_group(name)?;
        let (has_new_rank, has_new_size) = (old.0 != group.rank(), old.1 != group.size());
        self.replicas.regroup(&self.graph, name, group);
        if self.sharding.regroup(&self.graph, &self.resources, name) {
            self.orders.fill(None);
            self.plans.clear();
        }

        let has_changed = |node: &Node| match &node.operation {
            Operation::Rank(group, _) => group == name && has_new_rank,
            Operation::Collective { kind: Collective::AllReduce(_), .. } => false,
            Operation::Ranks(group, _) | Operation::Collective { group, .. } => {
                group == name && has_new_size
            }
            _ => false,
        };
        let has_new_shard = name == self.sharding.group && (has_new_rank || has_new_size);
        self.plans.retain(|function| {
            let is_needed = self.graph.ancestors(self.graph.functions[function].roots());
            let mut nodes = self.graph.nodes.iter().filter(|node| is_needed[node.id.0]);
            !nodes.any(has_changed)
                && (!has_new_shard || self.sharding.updates(function).is_empty())
        });
        Ok(())
    }
}
