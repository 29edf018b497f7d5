//! Which updates a session shards, and the state of which it holds only a shard.
//!
//! Sharding gives the graph's result only if all ranks would have made the same update. So before each
//! such run they compare what the updates read, and if they differ they go back to the graph as written.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rankwise_collectives::site::Caller;
use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_devices::{Device, Tensor};

use super::resources::Resources;
use super::{Feed, Session};
use crate::error::choices;
use crate::graph::definition::Definition;
use crate::graph::operation::Operation;
use crate::packed::packed_on;
use crate::plan::order::Order;
use crate::plan::shard::{self, ShardedUpdate};
use crate::{Error, Fault, Node, NodeId, Result, WORLD};

/// How many elements are copied, hashed or sent at once.
pub const CHUNK: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Sharding {
    /// The group that holds replicas of the parameters.
    pub group: String,
    is_wanted: bool,
    /// For each function, or empty if nothing is sharded.
    updates: Vec<Vec<ShardedUpdate>>,
    /// For each function, the sources that must be equal on all ranks.
    premises: Vec<Vec<NodeId>>,
    /// The parameters that are state, and whether the session now holds just its shard of each.
    pub state: BTreeMap<NodeId, bool>,
    /// Sources that were found equal, and that only sharded updates have changed since.
    trusted: BTreeSet<NodeId>,
    /// The function and the digest of a run that got past the comparison, until it has succeeded.
    compared: Option<(usize, u32)>,
    /// The parameters that a failure has left partly updated or incomplete.
    torn: BTreeSet<NodeId>,
}

impl Sharding {
    pub fn new(graph: &Definition, resources: &Resources<'_>, is_wanted: bool) -> Self {
        let Some((group, updates)) = shard::find(graph) else {
            return Self { group: WORLD.into(), ..Self::default() };
        };
        if !(is_wanted && resources.group(&group).is_ok_and(|group| group.size() > 1)) {
            return Self { group, is_wanted, ..Self::default() };
        }
        let premises = |it: &Vec<ShardedUpdate>| match it.is_empty() {
            true => Vec::new(),
            false => shard::premises(graph, &group, it),
        };
        let premises = updates.iter().map(premises).collect();
        let state = updates.iter().flatten().flat_map(ShardedUpdate::state);
        let state = state.map(|id| (id, false)).collect();
        Self { group, is_wanted, updates, premises, state, ..Self::default() }
    }

    pub fn updates(&self, function: usize) -> &[ShardedUpdate] {
        self.updates.get(function).map_or(&[], Vec::as_slice)
    }

    pub fn is_cut(&self, parameter: NodeId) -> bool {
        self.state.get(&parameter) == Some(&true)
    }

    /// Whether this rank has all of every parameter.
    pub fn is_whole(&self) -> bool {
        self.torn.is_empty() && !self.state.values().any(|&is_cut| is_cut)
    }

    /// Whether this rank holds just a shard of something, as a rank of the group of this name.
    pub fn has_shards_in(&self, name: &str) -> bool {
        name == self.group && self.state.values().any(|&is_cut| is_cut)
    }

    /// Notes that the group of this name has new members, for whom the old shards are of no use.
    /// Returns whether sharding begins with that, as it does in those members' new sessions.
    pub fn regroup(&mut self, graph: &Definition, resources: &Resources<'_>, name: &str) -> bool {
        if name != self.group {
            return false;
        } else if self.is_wanted && self.updates.is_empty() {
            *self = Self::new(graph, resources, true);
            return !self.updates.is_empty();
        }
        self.torn.extend(self.state.iter().filter(|it| *it.1).map(|it| it.0));
        self.state.values_mut().for_each(|is_cut| *is_cut = false);
        self.trusted.clear();
        self.compared = None;
        false
    }

    /// Notes that a parameter has been given a value from outside: a shard, or else the whole.
    pub fn replaced(&mut self, parameter: NodeId, is_cut: bool) {
        self.state.entry(parameter).and_modify(|it| *it = is_cut);
        self.trusted.remove(&parameter);
        self.torn.remove(&parameter);
    }
}

impl Session<'_> {
    /// Gives this rank the whole of every parameter that it holds a shard of, until the next sharded
    /// update. Every rank must call it. It does nothing if the session shards no state.
    #[track_caller]
    pub fn gather_state(&mut self) -> Result<()> {
        let _caller = Caller::here().enter();
        self.gather_state_for("gather_state")
    }

    fn gather_state_for(&mut self, call: &str) -> Result<()> {
        self.check_intact()?;
        for id in Vec::from_iter(self.sharding.state.keys().copied()) {
            let node = self.graph.node(id);
            let whole = self.gather(node, call).map_err(|fault| node.error(fault))?;
            if self.sharding.state.insert(id, false) == Some(true) {
                self.store.held.insert(id, whole);
            }
        }
        Ok(())
    }

    /// The elements of a parameter that this rank holds, in one row, and their places in the whole.
    /// That is all of them, unless it is sharded state.
    pub fn parameter_shard(&self, name: &str) -> Result<(Range<usize>, Tensor)> {
        let node = self.find_parameter(name)?;
        self.check_untorn(node)?;
        let held = flat(&self.store.held[&node.id])?.contiguous()?;
        let range = match self.sharding.is_cut(node.id) {
            true => self.update_group().map_err(|it| node.error(it))?.shard(len(node)),
            false => 0..len(node),
        };
        Ok((range, held))
    }

    pub(super) fn update_group(&self) -> Result<&ProcessGroup, Fault> {
        self.resources.group(&self.sharding.group)
    }

    /// This rank's shard of a state parameter, under any strides.
    pub(super) fn own_shard(&self, node: &Node) -> Result<Tensor, Fault> {
        let held = &self.store.held[&node.id];
        match self.sharding.is_cut(node.id) {
            true => Ok(held.clone()),
            false => Ok(flat(held)?.slice(0, self.update_group()?.shard(len(node)), 1)?),
        }
    }

    fn gather(&self, node: &Node, call: &str) -> Result<Tensor, Fault> {
        let (group, ours) = (self.update_group()?, self.own_shard(node)?.contiguous()?);
        let count = |rank| rankwise_collectives::shard(len(node), rank, group.size()).len();
        let counts = Vec::from_iter((0..group.size()).map(count));
        let shape = node.outputs[0].fixed_shape().unwrap_or_default();
        let mut whole = Tensor::for_overwrite(self.home(node), ours.element_type(), &shape)?;
        group.on_behalf_of(call, || {
            let (ours, whole) = (ours.as_ref(), &mut whole.as_mut()?);
            Ok::<_, Fault>(group.all_gather_uneven(
                &ours.view()?,
                &mut whole.view_mut()?,
                &counts,
            )?)
        })?;
        Ok(whole)
    }

    pub(super) fn home(&self, node: &Node) -> &Device {
        self.resources.device(node.outputs[0].device)
    }

    /// A parameter's value, if this rank has all of it.
    pub(super) fn whole(&self, node: &Node) -> Result<Tensor> {
        self.check_untorn(node)?;
        if self.sharding.is_cut(node.id) {
            return Err(Error::Unavailable(format!(
                "this rank holds only a shard of {}; call gather_state on every rank first, or use save_checkpoint or save_some_weights",
                node.name()
            )));
        }
        Ok(self.store.held[&node.id].clone())
    }

    fn check_untorn(&self, node: &Node) -> Result<()> {
        if self.sharding.torn.contains(&node.id) { self.check_intact() } else { Ok(()) }
    }

    pub(super) fn check_intact(&self) -> Result<()> {
        if self.sharding.torn.is_empty() {
            return Ok(());
        }
        let names = choices(self.sharding.torn.iter().map(|&id| self.graph.node(id).name()));
        Err(Error::Unavailable(format!(
            "load a checkpoint, since a failure has left these partly updated or incomplete: {names}"
        )))
    }

    /// Readies the parameters for a run. It may end the sharding, which changes the function's order.
    pub(super) fn before_run(
        &mut self,
        function: usize,
        order: &Order,
        feeds: &[Feed<'_>],
    ) -> Result<()> {
        self.check_intact()?;
        self.compare_parameters(function, order)?;
        self.compare_scalars(function, order, feeds)?;
        let Some(first) = order.updates.first() else { return Ok(()) };
        let graph = self.graph.clone();
        let failed = |fault| graph.node(first.all_reduce).error(fault);
        // Peers may still be in the run that this one repeats, past the comparison. If it is no longer
        // the same run, they must compare again too, and it is a mismatch if they don't.
        let is_repeat = match self.sharding.compared.take().filter(|it| it.0 == function) {
            Some((_, last)) => last == self.digest(function, order, feeds).map_err(failed)?.0,
            None => false,
        };
        if !is_repeat && !self.ranks_agree(function, order, feeds).map_err(failed)? {
            // Trust can be one-sided, after a rank has been given the value that it had.
            self.sharding.trusted.clear();
            if !self.ranks_agree(function, order, feeds).map_err(failed)? {
                self.stop_sharding()?;
                return self.compare_parameters(function, order);
            }
        }
        let digest = self.digest(function, order, feeds).map_err(failed)?.0;
        self.sharding.compared = Some((function, digest));
        for node in order.updates.iter().flat_map(ShardedUpdate::state).map(|id| graph.node(id)) {
            if !self.sharding.is_cut(node.id) {
                let shard = self.own_shard(node).and_then(|it| Ok(it.to_device(self.home(node))?));
                self.store.held.insert(node.id, shard.map_err(|fault| node.error(fault))?);
                self.sharding.state.insert(node.id, true);
            }
        }
        Ok(())
    }

    /// `has_written` says whether a parameter has been changed by a step that others could fail after.
    pub(super) fn after_run(&mut self, function: usize, has_failed: bool, has_written: bool) {
        let Sharding { updates, trusted, compared, torn, .. } = &mut self.sharding;
        let all = self.graph.functions[function].updates.iter().map(|&(parameter, _)| parameter);
        if has_failed {
            return torn.extend(all.filter(|_| has_written));
        } else if updates.is_empty() {
            return;
        }
        compared.take_if(|it| it.0 == function);
        let sharded =
            BTreeSet::from_iter(updates[function].iter().flat_map(|it| &it.targets).map(|it| it.0));
        all.filter(|it| !sharded.contains(it)).for_each(|it| _ = trusted.remove(&it));
    }

    /// A hash of the scalars and of the sources in doubt, and which those are.
    fn digest(
        &self,
        function: usize,
        order: &Order,
        feeds: &[Feed<'_>],
    ) -> Result<(u32, Vec<NodeId>), Fault> {
        let (mut hasher, premises) = (crc32fast::Hasher::new(), &self.sharding.premises[function]);
        let is_doubted =
            |id: &&NodeId| !self.sharding.trusted.contains(id) && !self.sharding.is_cut(**id);
        let mut checked = Vec::new();
        for node in premises.iter().filter(is_doubted).map(|&id| self.graph.node(id)) {
            hasher.update(&node.id.0.to_le_bytes());
            match (&node.operation, self.store.held.get(&node.id)) {
                (Operation::Scalar(_), _) => {
                    hasher.update(format!("{:?}", feeds[order.feed(node.id)]).as_bytes());
                    continue;
                }
                (_, Some(tensor)) => for_each_chunk(tensor, |bytes| hasher.update(bytes))?,
                (_, None) => hasher.update(node.attributes().as_bytes()),
            }
            checked.push(node.id);
        }
        Ok((hasher.finalize(), checked))
    }

    fn ranks_agree(
        &mut self,
        function: usize,
        order: &Order,
        feeds: &[Feed<'_>],
    ) -> Result<bool, Fault> {
        let (digest, checked) = self.digest(function, order, feeds)?;
        // An observer that wants to see the updates makes this rank differ from any other.
        let is_unwilling = self.observer.as_ref().is_some_and(|it| !it.allows_sharding());
        let mut extremes = if is_unwilling { [u32::MAX; 2] } else { [digest, !digest] };
        let group = self.update_group()?;
        group.on_behalf_of("run", || group.all_reduce(&mut extremes, ReduceOp::Max))?;
        let agree = extremes[0] == !extremes[1];
        self.sharding.trusted.extend(checked.into_iter().filter(|_| agree));
        Ok(agree)
    }

    fn stop_sharding(&mut self) -> Result<()> {
        log::warn!(
            "updates are no longer sharded: the ranks differ in what they read, or an observer objects"
        );
        self.gather_state_for("run")?;
        for node in self.sharding.state.keys().map(|&id| self.graph.node(id)) {
            let packed = packed_on(&self.store.held[&node.id], self.home(node));
            self.store.held.insert(node.id, packed.map_err(|error| node.error(error))?);
        }
        let group = std::mem::take(&mut self.sharding.group);
        // State that was replaced is what they may differ in.
        self.replicas.doubt(&group, self.sharding.state.keys().copied());
        self.sharding = Sharding { group, is_wanted: true, ..Sharding::default() };
        self.orders.fill(None);
        self.plans.clear();
        Ok(())
    }
}

/// The number of a parameter's elements.
pub fn len(parameter: &Node) -> usize {
    parameter.outputs[0].fixed_shape().unwrap_or_default().iter().product()
}

/// The elements in one row. A tensor that repeats one element is not written out.
fn flat(tensor: &Tensor) -> rankwise_devices::Result<Tensor> {
    let shape = [tensor.layout().len()];
    tensor.reshape(&shape).or_else(|_| tensor.contiguous()?.reshape(&shape))
}

/// Shows `visit` the bytes of a tensor on any device, in order, with a bounded copy at most.
pub fn for_each_chunk(
    tensor: &Tensor,
    mut visit: impl FnMut(&[u8]),
) -> rankwise_devices::Result<()> {
    let (row, host) = (flat(tensor)?, Device::cpu());
    let len = row.layout().len();
    for start in (0..len).step_by(CHUNK) {
        let range = start..len.min(start + CHUNK);
        visit(packed_on(&row.slice(0, range, 1)?, &host)?.as_ref().bytes()?);
    }
    Ok(())
}
