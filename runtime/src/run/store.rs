//! The tensors that a session keeps between runs, so that a steady run allocates none.

use std::collections::{BTreeMap, HashMap};

use rankwise_devices::{DType, Device, ElementType, Tensor, TensorMut};

use super::Feed;
use super::memory::{Binding, unbound};
use super::resources::Resources;
use super::sharding::Sharding;
use crate::graph::definition::Definition;
use crate::packed::packed_on;
use crate::plan::Plan;
use crate::plan::item::Source;
use crate::plan::memory::Block;
use crate::{NodeId, Result, ValueId};

/// A caller may hold the outputs of the last run while it makes the next.
const SPARES: usize = 2;

#[derive(Debug)]
pub struct Store {
    /// Parameters and constants. Each shares the graph's memory until it is first written.
    pub held: HashMap<NodeId, Tensor>,
    /// One for each device, as long as the longest that a plan has needed.
    arenas: HashMap<rankwise_devices::DeviceId, Tensor>,
    /// Tensors that were handed out, and can be used again once nobody else holds them.
    spares: HashMap<ValueId, Vec<Tensor>>,
}

/// Memory that the caller provides, when a graph is the engine of another's node.
#[derive(Default)]
pub struct Provided<'a> {
    pub results: BTreeMap<ValueId, TensorMut<'a>>,
    pub arena: Option<TensorMut<'a>>,
}

impl Store {
    pub fn new(graph: &Definition, resources: &Resources<'_>, sharding: &Sharding) -> Result<Self> {
        let mut held = HashMap::new();
        for node in &graph.nodes {
            let Some(tensor) = node.tensor() else { continue };
            if sharding.state.contains_key(&node.id) {
                // Only a shard of it is ever written out.
                held.insert(node.id, tensor.clone());
                continue;
            }
            let tensor = packed_on(tensor, resources.device(node.outputs[0].device));
            held.insert(node.id, tensor.map_err(|error| node.error(error))?);
        }
        Ok(Self { held, arenas: HashMap::new(), spares: HashMap::new() })
    }

    /// A tensor to overwrite, which [`keep`](Self::keep) should get back.
    pub fn spare(
        &mut self,
        value: ValueId,
        device: &Device,
        element_type: ElementType,
        shape: &[usize],
    ) -> rankwise_devices::Result<Tensor> {
        let spares = self.spares.entry(value).or_default();
        match spares.iter().position(|spare| spare.is_unique() && spare.shape() == shape) {
            Some(place) => Ok(spares.remove(place)),
            None => Tensor::for_overwrite(device, element_type, shape),
        }
    }

    pub fn keep(&mut self, value: ValueId, tensor: &Tensor) {
        let spares = self.spares.entry(value).or_default();
        if spares.len() == SPARES {
            spares.remove(0);
        }
        spares.push(tensor.clone());
    }

    /// Does all the allocating for a plan, before any of it runs. Returns its results' tensors.
    pub fn provide(
        &mut self,
        graph: &Definition,
        plan: &Plan,
        resources: &Resources<'_>,
        provided: &Provided<'_>,
    ) -> Result<Vec<(ValueId, Tensor)>> {
        let mut results = Vec::new();
        for block in &plan.placement().blocks {
            match *block {
                Block::Updated(id) => {
                    let item = &plan.flow().items[id];
                    if let Some(tensor) =
                        self.held.get_mut(&item.origin).filter(|it| !it.is_unique())
                    {
                        let copy = tensor.to_device(resources.device(item.device));
                        *tensor = copy.map_err(|error| graph.node(item.origin).error(error))?;
                    }
                }
                Block::Result(value, id) if !provided.results.contains_key(&value) => {
                    let item = &plan.flow().items[id];
                    let device = resources.device(item.device);
                    let tensor = self.spare(value, device, item.element_type, item.shape());
                    results.push((value, tensor.map_err(|it| graph.node(value.node).error(it))?));
                }
                Block::Arena(id, bytes) if provided.arena.is_none() => {
                    // The old one goes first, so that the two never take up memory together.
                    let arena = self.arenas.remove(&id).filter(|it| it.layout().len() >= bytes);
                    let new = || Tensor::for_overwrite(resources.device(id), DType::U8, &[bytes]);
                    self.arenas.insert(id, arena.map_or_else(new, Ok)?);
                }
                _ => {}
            }
        }
        Ok(results)
    }

    /// The tensor for each of a plan's blocks. `results` is what `provide` gave.
    pub fn bind<'a>(
        &'a mut self,
        plan: &Plan,
        feeds: &[Feed<'a>],
        carried: &'a BTreeMap<ValueId, Tensor>,
        results: &'a mut [(ValueId, Tensor)],
        provided: &'a mut Provided<'_>,
    ) -> Result<Vec<Binding<'a>>> {
        let mut held: HashMap<_, _> = self.held.iter_mut().collect();
        let mut arenas: HashMap<_, _> = self.arenas.iter_mut().collect();
        let mut results = results.iter_mut().map(|(_, tensor)| tensor);
        let mut given: BTreeMap<_, _> = provided.results.iter_mut().collect();
        let mut workspace = provided.arena.as_mut();
        let write = |tensor: &'a mut Tensor| tensor.as_mut().ok();
        let binding = |block: &Block| {
            Some(match block {
                Block::Source(Source::Feed(place)) => match feeds[*place] {
                    Feed::Tensor(tensor) => Binding::Shared(tensor),
                    Feed::Number(_) => return None,
                },
                Block::Source(Source::Held(id)) => {
                    Binding::Shared(Tensor::as_ref(held.remove(id)?))
                }
                Block::Source(Source::Carried(id)) => Binding::Shared(carried.get(id)?.as_ref()),
                Block::Updated(id) => {
                    Binding::Exclusive(write(held.remove(&plan.flow().items[*id].origin)?)?)
                }
                Block::Result(value, _) => Binding::Exclusive(match given.remove(value) {
                    Some(given) => given.reborrow(),
                    None => write(results.next()?)?,
                }),
                Block::Arena(device, _) => Binding::Exclusive(match workspace.take() {
                    Some(workspace) => workspace.reborrow(),
                    None => write(arenas.remove(device)?)?,
                }),
            })
        };
        let bindings: Option<_> = plan.placement().blocks.iter().map(binding).collect();
        bindings.ok_or_else(|| unbound("a block has no tensor".into()))
    }
}
