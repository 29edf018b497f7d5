//! Adds items to a list, with the copies and views that their operands call for.

use rankwise_devices::{DType, DeviceId, ElementType, Layout, Result, broadcast_shapes};
use rankwise_jit::Reduction;

use super::item::{Action, Compute, Flow, Item, ItemId, is_same_view};
use super::matrix::Matrix;
use crate::NodeId;

pub struct Builder<'a> {
    pub flow: &'a mut Flow,
    pub origin: NodeId,
    pub device: DeviceId,
    pub optimize: bool,
}

impl Builder<'_> {
    pub fn item(&self, id: ItemId) -> &Item {
        &self.flow.items[id]
    }

    pub fn layout(&self, id: ItemId) -> Layout {
        self.item(id).layout
    }

    /// An item with memory of its own, or a number.
    pub fn push(
        &mut self,
        action: Action,
        inputs: &[ItemId],
        element_type: ElementType,
        shape: &[usize],
    ) -> Result<ItemId> {
        let reads_numbers = action.reads_numbers();
        let stored = |&input| if reads_numbers { Ok(input) } else { self.stored(input) };
        let inputs = inputs.iter().map(stored).collect::<Result<_>>()?;
        Ok(self.append(action, inputs, element_type, Layout::contiguous(shape)?))
    }

    fn append(
        &mut self,
        action: Action,
        inputs: Vec<ItemId>,
        element_type: ElementType,
        layout: Layout,
    ) -> ItemId {
        let (origin, device, values) = (self.origin, self.device, Vec::new());
        self.flow.items.push(Item { action, inputs, element_type, device, layout, origin, values });
        self.flow.items.len() - 1
    }

    /// The same value, in memory.
    pub fn stored(&mut self, id: ItemId) -> Result<ItemId> {
        let Item { action: Action::Number(_), element_type, device, layout, .. } = *self.item(id)
        else {
            return Ok(id);
        };
        let stored = self.append(Action::Compute(Compute::Cast), vec![id], element_type, layout);
        self.flow.items[stored].device = device;
        Ok(stored)
    }

    pub fn view(&mut self, id: ItemId, layout: Layout) -> Result<ItemId> {
        self.view_as(id, self.item(id).element_type, layout)
    }

    pub fn view_as(&mut self, id: ItemId, to: ElementType, layout: Layout) -> Result<ItemId> {
        for same in [self.flow.storage(id), id] {
            if self.item(same).element_type == to && is_same_view(&self.layout(same), &layout) {
                return Ok(same);
            }
        }
        let storage = self.stored(self.flow.storage(id))?;
        Ok(self.append(Action::View, vec![storage], to, layout))
    }

    pub fn copy(&mut self, id: ItemId) -> Result<ItemId> {
        let Item { element_type, layout, .. } = *self.item(id);
        let windows = vec![Layout::contiguous(layout.shape())?];
        self.push(Action::Copy { windows, clear: false }, &[id], element_type, layout.shape())
    }

    /// The same value, in row-major order from the start of a byte.
    pub fn contiguous(&mut self, id: ItemId) -> Result<ItemId> {
        let Item { element_type, layout, .. } = self.item(id);
        if layout.is_packed(*element_type) { Ok(id) } else { self.copy(id) }
    }

    pub fn reshape(&mut self, id: ItemId, shape: &[usize]) -> Result<ItemId> {
        let id = if self.layout(id).reshape(shape).is_ok() { id } else { self.copy(id)? };
        self.view(id, self.layout(id).reshape(shape)?)
    }

    pub fn broadcast(&mut self, id: ItemId, shape: &[usize]) -> Result<ItemId> {
        self.view(id, self.layout(id).broadcast_to(shape)?)
    }

    /// An elementwise operation. It works on operands as they were before any broadcast, which is
    /// less work, and leaves no view in the way of fusion.
    pub fn map(&mut self, compute: Compute, inputs: &[ItemId], to: ElementType) -> Result<ItemId> {
        let narrow = Vec::from_iter(inputs.iter().map(|&input| self.unbroadcast(input)));
        let shape = |ids: &[ItemId]| {
            ids.iter()
                .try_fold(Vec::new(), |all, &id| broadcast_shapes(&all, self.item(id).shape()))
        };
        let (full, least) = (shape(inputs)?, shape(&narrow)?);
        let result = self.push(Action::Compute(compute), &narrow, to, &least)?;
        self.broadcast(result, &full)
    }

    fn unbroadcast(&self, id: ItemId) -> ItemId {
        let storage = self.flow.storage(id);
        let (view, whole) = (self.item(id), self.item(storage));
        let repeated = whole.layout.broadcast_to(view.shape());
        let repeats = repeated.is_ok_and(|repeated| is_same_view(&repeated, &view.layout));
        if !(self.optimize && repeats && view.element_type == whole.element_type) {
            return id;
        }
        match (&whole.action, &whole.inputs[..]) {
            (Action::Compute(Compute::Cast), &[number])
                if self.item(number).element_type == whole.element_type =>
            {
                number
            }
            _ => storage,
        }
    }

    pub fn cast(&mut self, id: ItemId, to: ElementType) -> Result<ItemId> {
        if self.item(id).element_type == to { Ok(id) } else { self.map(Compute::Cast, &[id], to) }
    }

    /// `f16` and `bf16` as `f32`, and anything else as it is.
    pub fn widen(&mut self, id: ItemId) -> Result<ItemId> {
        let is_half = matches!(self.item(id).dtype(), DType::F16 | DType::BF16);
        if is_half { self.cast(id, DType::F32.into()) } else { Ok(id) }
    }

    /// An operand as a product reads it: on the CPU without halves, and on a GPU as BLAS can.
    pub fn factor(&mut self, id: ItemId) -> Result<ItemId> {
        match self.device {
            DeviceId::Cpu => self.widen(id),
            _ if Matrix::of(&self.layout(id)).is_some() => Ok(id),
            _ => self.copy(id),
        }
    }

    pub fn reduce(&mut self, id: ItemId, reduction: Reduction, axis: usize) -> Result<ItemId> {
        let mut shape = self.item(id).shape().to_vec();
        shape[axis] = 1;
        let action = Action::Compute(Compute::Reduce(reduction, axis));
        self.push(action, &[id], self.item(id).element_type, &shape)
    }
}
