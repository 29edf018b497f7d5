//! A graph's contents. Nodes and functions get in only through the checks here.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rankwise_devices::DeviceId;

use super::infer::infer;
use super::node::Flaw;
use super::operation::Operation;
use super::{Fact, Node, NodeId, ValueId, shapes};
use crate::engine::Dimension;
use crate::error::{choices, require};
use crate::{Error, Result};

/// The longest name of a node, with its scopes.
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, Default)]
pub(crate) struct Definition {
    pub nodes: Vec<Node>,
    pub functions: Vec<Function>,
    names: HashMap<String, NodeId>,
    /// For each name of a size, the first input and axis that have it.
    sizes: HashMap<String, (NodeId, usize)>,
}

/// A set of values to fetch and parameters to update in one run.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: String,
    pub output_names: Arc<[String]>,
    pub outputs: Vec<ValueId>,
    pub updates: Vec<(NodeId, ValueId)>,
}

impl Function {
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        let updates = self.updates.iter().flat_map(|&(parameter, value)| [parameter.into(), value]);
        self.outputs.iter().copied().chain(updates)
    }
}

impl Definition {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn fact(&self, id: ValueId) -> &Fact {
        &self.node(id.node).outputs[id.output]
    }

    fn checked_fact(&self, id: ValueId) -> Result<&Fact, String> {
        let fact = self.nodes.get(id.node.0).and_then(|node| node.outputs.get(id.output));
        fact.ok_or_else(|| format!("there is no output {} of a node {} yet", id.output, id.node.0))
    }

    pub fn find(&self, name: &str) -> Option<&Node> {
        self.names.get(name).map(|&id| self.node(id))
    }

    pub fn size_named(&self, name: &str) -> Option<(NodeId, usize)> {
        self.sizes.get(name).copied()
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.is_parameter())
    }

    /// The same graph with every node on `device`. Its tensors stay where they are.
    pub fn on(&self, device: DeviceId) -> Self {
        use Operation::*;
        let mut moved = self.clone();
        for node in &mut moved.nodes {
            node.outputs.iter_mut().for_each(|fact| fact.device = device);
            match &mut node.operation {
                Input(fact) | Scalar(fact) | Parameter(fact) | Constant(fact) => {
                    fact.device = device
                }
                Literal(_, fact) | Rank(_, fact) | Ranks(_, fact) => fact.device = device,
                Copy(own) | Engine { device: own, .. } => *own = device,
                _ => {}
            }
        }
        moved
    }

    pub fn push(&mut self, mut node: Node) -> Result<NodeId, Flaw> {
        node.id = NodeId(self.nodes.len());
        node.outputs = self.check(&node).map_err(|reason| node.flaw(reason))?;
        if node.label.is_some() {
            self.names.insert(node.name(), node.id);
        }
        if let Operation::Input(Fact { shape: Some(shape), .. }) = &node.operation {
            for (axis, size) in shape.iter().enumerate() {
                if let Dimension::Named(name) = size {
                    self.sizes.entry(name.clone()).or_insert((node.id, axis));
                }
            }
        }
        self.nodes.push(node);
        Ok(NodeId(self.nodes.len() - 1))
    }

    fn check(&self, node: &Node) -> Result<Vec<Fact>, String> {
        use Operation::{Input, Parameter, Scalar};
        let needs_name = matches!(node.operation, Input(_) | Parameter(_) | Scalar(_));
        require!(node.label.is_some() || !needs_name, "it needs a name");
        self.check_name(node)?;
        let operands = node.inputs.iter().map(|&input| self.checked_fact(input));
        infer(node, &operands.collect::<Result<Vec<_>, _>>()?, None)
    }

    fn check_name(&self, node: &Node) -> Result<(), String> {
        let Some(label) = &node.label else { return Ok(()) };
        let name = node.name();
        require!(!label.is_empty(), "its name is empty");
        require!(name.len() <= MAX_NAME_BYTES, "its name is over {MAX_NAME_BYTES} bytes");
        // Unnamed nodes, and the parts of a saved file, must not clash with anyone's name.
        require!(!name.contains('#') && name != "__metadata__", "a name can't be {name:?}");
        match self.find(&name) {
            Some(other) => Err(format!("its name was already taken at {}", other.location)),
            None => Ok(()),
        }
    }

    pub fn rename(&mut self, id: NodeId, label: &str) -> Result<(), Flaw> {
        let old = self.node(id);
        if old.label.is_some() {
            return Err(old.flaw(format!("it has a name, and can't also be {label:?}")));
        }
        let node = Node { label: Some(label.into()), ..old.clone() };
        self.check_name(&node).map_err(|reason| node.flaw(reason))?;
        self.names.insert(node.name(), id);
        self.nodes[id.0] = node;
        Ok(())
    }

    pub fn define(&mut self, function: Function) -> Result<()> {
        self.check_function(&function).map_err(|reason| {
            Error::Argument(format!("cannot define the function {:?}: {reason}", function.name))
        })?;
        self.functions.push(function);
        Ok(())
    }

    fn check_function(&self, function: &Function) -> Result<(), String> {
        const MAX_FUNCTIONS: usize = 4096;
        require!(self.functions.len() < MAX_FUNCTIONS, "a graph can have {MAX_FUNCTIONS}");
        require!(self.functions.iter().all(|it| it.name != function.name), "it exists already");
        function.roots().try_for_each(|root| self.checked_fact(root).map(drop))?;
        let mut names = HashSet::new();
        for name in function.output_names.iter() {
            require!(names.insert(name), "two outputs are named {name:?}");
        }
        let mut updated = HashSet::new();
        for &(parameter, value) in &function.updates {
            check_update(self.node(parameter), self.fact(value))?;
            require!(updated.insert(parameter), "it updates {} twice", self.node(parameter).name());
        }
        Ok(())
    }

    pub fn function(&self, name: &str) -> Result<usize> {
        self.functions.iter().position(|function| function.name == name).ok_or_else(|| {
            let known = choices(self.functions.iter().map(|function| function.name.as_str()));
            Error::Argument(format!("no function is named {name:?}; there are: {known}"))
        })
    }

    /// For each node, whether one of `roots` is made from it.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
        let mut is_needed = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| is_needed[root.node.0] = true);
        for node in self.nodes.iter().rev() {
            if is_needed[node.id.0] {
                node.inputs.iter().for_each(|input| is_needed[input.node.0] = true);
            }
        }
        is_needed
    }

    /// One function, and only the nodes that it needs.
    pub fn extract(&self, function: &Function) -> Result<Self> {
        let is_needed = self.ancestors(function.roots());
        let mut extract = Self::default();
        let mut places = vec![NodeId(0); self.nodes.len()];
        let moved = |places: &[NodeId], id: ValueId| ValueId { node: places[id.node.0], ..id };
        for node in self.nodes.iter().filter(|node| is_needed[node.id.0]) {
            let inputs = node.inputs.iter().map(|&input| moved(&places, input)).collect();
            places[node.id.0] = extract.push(Node { inputs, ..node.clone() })?;
        }
        let updates = function.updates.iter().map(|it| (places[it.0.0], moved(&places, it.1)));
        extract.define(Function {
            outputs: function.outputs.iter().map(|&output| moved(&places, output)).collect(),
            updates: updates.collect(),
            ..function.clone()
        })?;
        Ok(extract)
    }
}

/// Checks that a value of this kind can take the place of `parameter`.
pub fn check_update(parameter: &Node, new: &Fact) -> Result<(), String> {
    require!(parameter.is_parameter(), "{} is not a parameter", parameter.name());
    let old = &parameter.outputs[0];
    let shapes = old.shape.as_ref().zip(new.shape.as_ref());
    let fits = old.element_type == new.element_type
        && shapes.is_none_or(|(old, new)| shapes::unify_all(old, new).is_some());
    require!(fits, "{} is {old}, and can't be given {new}", parameter.name());
    let (home, place) = (old.device, new.device);
    require!(home == place, "{} is on {home}, and its new value on {place}", parameter.name());
    Ok(())
}
