//! Reading, setting, saving and loading a session's parameters.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rankwise_devices::Tensor;

use super::Session;
use crate::error::choices;
use crate::graph::definition::check_update;
use crate::graph::node::Payload;
use crate::packed::packed_on;
use crate::saved::file;
use crate::{Error, Fact, Graph, Node, NodeId, Result, saved};

impl Session<'_> {
    /// A parameter's present value. Later updates don't change the tensor: while it is held, the
    /// next one makes a copy.
    ///
    /// # Errors
    /// [`Error::Unavailable`] for state that is sharded: see [`gather_state`](Self::gather_state) and
    /// [`parameter_shard`](Self::parameter_shard).
    pub fn parameter(&self, name: &str) -> Result<Tensor> {
        Ok(self.whole(self.find_parameter(name)?)?.contiguous()?)
    }

    /// Replaces a parameter's value with one of the same type and shape.
    pub fn set_parameter(&mut self, name: &str, value: &Tensor) -> Result<()> {
        let node = self.find_parameter(name)?;
        let value = packed_on(value, self.resources.device(node.outputs[0].device))?;
        check_update(node, &Fact::of(&value)).map_err(Error::Argument)?;
        self.replace(vec![(node.id, value)], false)
    }

    /// Gives parameters values from outside. With `are_cut`, those of sharded state are shards.
    pub(super) fn replace(&mut self, values: Vec<(NodeId, Tensor)>, are_cut: bool) -> Result<()> {
        // Sharded state has no whole value to hold a new one against, and each update compares it.
        for (id, new) in values.iter().filter(|it| !self.sharding.state.contains_key(&it.0)) {
            self.replicas.replace(*id, &self.store.held[id], new)?;
        }
        self.outdated.add(values.iter().map(|&(id, _)| self.graph.node(id)));
        for (id, tensor) in values {
            self.store.held.insert(id, tensor);
            self.sharding.replaced(id, are_cut);
            self.age.note_change();
        }
        Ok(())
    }

    /// Writes the graph with the present parameters, for [`Graph::load`]. The file appears whole or
    /// not at all. It needs no other rank, and no living group.
    ///
    /// # Errors
    /// If it can't be written, and as [`parameter`](Self::parameter).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.to_graph()?.save(path)
    }

    /// The session's graph, with the present values as its parameters' first ones.
    ///
    /// # Errors
    /// As [`parameter`](Self::parameter).
    pub fn to_graph(&self) -> Result<Graph> {
        let mut definition = (*self.graph).clone();
        for &id in self.store.held.keys() {
            let tensor = self.whole(self.graph.node(id))?;
            definition.nodes[id.0].payload = Payload::Tensor(Box::new(tensor));
        }
        Ok(Graph::from_definition(Arc::new(definition)))
    }

    /// Writes the parameters under their names, as safetensors. The file appears whole or not at all.
    ///
    /// # Errors
    /// If it can't be written, and as [`parameter`](Self::parameter).
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_some_weights(path, self.graph.parameters().map(Node::name))
    }

    /// [`save_weights`](Self::save_weights) for these parameters alone. Without sharded state
    /// among them, one rank can do it by itself, also after the group has failed.
    pub fn save_some_weights(
        &self,
        path: impl AsRef<Path>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<()> {
        let named = |node: &Node| Ok((node.name(), self.whole(node)?));
        let tensors = self.find_parameters(names)?.into_iter().map(named).collect::<Result<_>>()?;
        file::save(path.as_ref(), tensors, None)
    }

    /// Reads every parameter from a safetensors file, which may hold other tensors too.
    ///
    /// A file that records no scales, such as another program's, takes those of the graph's
    /// quantised parameters.
    ///
    /// # Errors
    /// If one is missing, or has another type, scale or shape. No parameter has changed then.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_some_weights(path, Vec::from_iter(self.graph.parameters().map(Node::name)))
    }

    /// [`load_weights`](Self::load_weights) for these parameters alone.
    pub fn load_some_weights(
        &mut self,
        path: impl AsRef<Path>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<()> {
        let nodes = self.find_parameters(names)?;
        let loaded = file::load(path.as_ref(), |bytes| self.read_weights(bytes, nodes))?;
        self.replace(loaded, false)
    }

    pub(super) fn read_weights(
        &self,
        bytes: &[u8],
        nodes: Vec<&Node>,
    ) -> Result<Vec<(NodeId, Tensor)>> {
        let file = saved::weights(bytes)?;
        let read = |node: &Node| {
            Ok((node.id, file.parameter(&node.name(), &node.outputs[0], self.home(node))?))
        };
        nodes.into_iter().map(read).collect()
    }

    /// Each once, in the graph's order.
    fn find_parameters(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<&Node>> {
        let ids = names.into_iter().map(|name| Ok(self.find_parameter(name.as_ref())?.id));
        Ok(ids
            .collect::<Result<BTreeSet<_>>>()?
            .into_iter()
            .map(|id| self.graph.node(id))
            .collect())
    }

    pub(super) fn find_parameter(&self, name: &str) -> Result<&Node> {
        self.graph.find(name).filter(|node| node.is_parameter()).ok_or_else(|| {
            let known = choices(self.graph.parameters().map(Node::name));
            Error::Argument(format!("no parameter is named {name:?}; there are: {known}"))
        })
    }
}
