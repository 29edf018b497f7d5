//! A function for one set of shapes, as a list of operations with one result each.

use rankwise_devices::{DType, DeviceId, ElementType, Layout};
use rankwise_jit::{Op, Reduction};

use crate::codec::Real;
use crate::graph::operation::Number;
use crate::{NodeId, ValueId};

/// An item's place in its list.
pub type ItemId = usize;

#[derive(Clone, Debug, Default)]
pub struct Flow {
    /// Operands come before their readers.
    pub items: Vec<Item>,
    /// What outlives the plan: the function's outputs, and what later plans need.
    pub results: Vec<(ValueId, ItemId)>,
    /// Each parameter that gets a new value, and that value.
    pub updates: Vec<(ItemId, ItemId)>,
    /// What an observer wants to see on its own.
    pub watched: Vec<ItemId>,
    /// Where in the order the next plan starts, unless this is the last.
    pub resume: Option<usize>,
}

impl Flow {
    /// The item whose memory holds this one.
    pub fn storage(&self, id: ItemId) -> ItemId {
        let item = &self.items[id];
        if item.action == Action::View { item.inputs[0] } else { id }
    }

    /// Whether an item is all of its storage, in order.
    pub fn fills_storage(&self, id: ItemId) -> bool {
        let (layout, whole) = (&self.items[id].layout, &self.items[self.storage(id)].layout);
        layout.is_contiguous() && layout.offset() == 0 && layout.len() == whole.len()
    }

    /// The items that must be in memory for reasons other than their readers.
    pub fn kept(&self) -> impl Iterator<Item = ItemId> {
        let results = self.results.iter().map(|&(_, item)| item);
        results.chain(self.updates.iter().map(|&(_, item)| item)).chain(self.watched.clone())
    }
}

#[derive(Clone, Debug)]
pub struct Item {
    pub action: Action,
    pub inputs: Vec<ItemId>,
    pub element_type: ElementType,
    pub device: DeviceId,
    /// Contiguous, unless this is a view.
    pub layout: Layout,
    /// The node that it was made for, which errors name.
    pub origin: NodeId,
    /// The graph's values that equal it: several after a merge, and none for a temporary.
    pub values: Vec<ValueId>,
}

impl Item {
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// An item that is too large for this can't be allocated either.
    pub fn bytes(&self) -> usize {
        self.element_type.bytes(self.layout.len()).unwrap_or(usize::MAX)
    }

    /// For the items of kernels, which inference has kept free of quantised types.
    pub fn dtype(&self) -> DType {
        self.element_type.stored_as().unwrap_or(DType::U8)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// A tensor that exists before the plan runs.
    Source(Source),
    /// A number without memory, which only kernels can read.
    Number(Argument),
    /// Its operand's memory, under its own layout and type. The operand is not a view.
    View,
    Compute(Compute),
    /// Copies each operand into its window. With `clear`, the rest is zero.
    Copy {
        windows: Vec<Layout>,
        clear: bool,
    },
    Matmul,
    Lookup,
    Scatter,
    Pick,
    Positions,
    /// From bytes to 4-bit values, or back.
    Repack,
    /// The collective of this node. No two are equal, so that no rank can merge what another can't.
    Collective(NodeId),
    /// The all-reduce of this node, with the [update](super::update) of so many parameters.
    Update {
        node: NodeId,
        targets: usize,
    },
    /// Runs an engine. Its own result is the workspace, and its outputs follow it in the list.
    Engine {
        /// No two are equal, as a model may be random or keep a state.
        node: NodeId,
        /// The type of each output whose shape is known. Only those have items.
        bound: Vec<Option<ElementType>>,
    },
    /// This output of the engine, or the update, that is its operand.
    EngineOutput(usize),
}

impl Action {
    /// Whether it can fail once the plan has been made and its memory allocated.
    pub fn can_fail(&self) -> bool {
        use Action::*;
        matches!(self, Collective(_) | Update { .. } | Engine { .. } | Lookup | Scatter | Pick)
    }

    pub fn reads_numbers(&self) -> bool {
        matches!(self, Self::Compute(_) | Self::Update { .. })
    }

    /// Whether the item must run even if nothing in the plan reads it.
    pub fn has_effect(&self) -> bool {
        match self {
            // A loss of which only the gradient is wanted must still refuse a wrong class.
            Self::Collective(_) | Self::Pick => true,
            Self::Engine { bound, .. } => bound.contains(&None),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Feed(usize),
    /// A parameter or a constant.
    Held(NodeId),
    /// The result of an earlier plan in this run.
    Carried(ValueId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    /// Written into the kernel.
    Literal(Number),
    /// Fixed for this plan, but passed at the call, so that other plans can share the kernel.
    Planned(Number),
    Feed(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compute {
    Apply(Op),
    /// To the item's dtype. If that is the operand's own, it puts a number into memory.
    Cast,
    Power(Real),
    Reduce(Reduction, usize),
}

/// Whether two layouts name the same elements at every index.
pub fn is_same_view(a: &Layout, b: &Layout) -> bool {
    let agrees = |axis: usize| a.shape()[axis] == 1 || a.strides()[axis] == b.strides()[axis];
    a.shape() == b.shape() && a.offset() == b.offset() && (0..a.rank()).all(agrees)
}
