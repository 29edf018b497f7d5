//! The nodes that have no operands: inputs, parameters and constants.

use rankwise_devices::{DType, DeviceId, ElementType, Tensor};
use rankwise_jit::Scalar;

use super::node::Payload;
use super::operation::{Number, Operation};
use super::{Fact, Graph, Node, Value};
use crate::engine::Dimension;

impl Graph {
    /// A tensor that is fed at each run. Sizes that aren't fixed may change from run to run.
    #[track_caller]
    pub fn input(
        &self,
        name: &str,
        element_type: impl Into<ElementType>,
        shape: impl IntoIterator<Item: Into<Dimension>>,
    ) -> Value {
        self.input_on(self.device, name, element_type, shape)
    }

    /// An [`input`](Self::input) on another device than the graph's.
    #[track_caller]
    pub fn input_on(
        &self,
        device: DeviceId,
        name: &str,
        element_type: impl Into<ElementType>,
        shape: impl IntoIterator<Item: Into<Dimension>>,
    ) -> Value {
        let shape = Some(shape.into_iter().map(Into::into).collect());
        let fact = Fact { element_type: element_type.into(), shape, device };
        self.source(Operation::Input(fact), Some(name), None)
    }

    /// A number that is fed at each run, such as a learning rate. A new value compiles nothing.
    #[track_caller]
    pub fn scalar(&self, name: &str, dtype: DType) -> Value {
        self.source(Operation::Scalar(self.number(dtype)), Some(name), None)
    }

    /// A tensor that each session keeps between runs, and that functions may update. It is on the
    /// device of `initial`.
    #[track_caller]
    pub fn parameter(&self, name: &str, initial: Tensor) -> Value {
        self.source(Operation::Parameter(Fact::of(&initial)), Some(name), Some(initial))
    }

    /// A tensor that never changes.
    #[track_caller]
    pub fn constant(&self, tensor: Tensor) -> Value {
        self.source(Operation::Constant(Fact::of(&tensor)), None, Some(tensor))
    }

    /// A number that never changes, and is written into the kernels that use it.
    #[track_caller]
    pub fn literal(&self, number: impl Into<Scalar>, dtype: DType) -> Value {
        self.literal_on(self.device, number.into(), dtype)
    }

    #[track_caller]
    pub(super) fn literal_on(&self, device: DeviceId, number: Scalar, dtype: DType) -> Value {
        let literal = |number| Operation::Literal(number, Fact::fixed(dtype.into(), &[], device));
        match Number::new(number, dtype) {
            Ok(number) => self.source(literal(number), None, None),
            Err(reason) => self.refuse(literal(Number::Bool(false)), reason),
        }
    }

    pub(super) fn number(&self, dtype: DType) -> Fact {
        Fact::fixed(dtype.into(), &[], self.device)
    }

    #[track_caller]
    fn source(&self, operation: Operation, name: Option<&str>, tensor: Option<Tensor>) -> Value {
        let payload = tensor.map_or(Payload::None, |tensor| Payload::Tensor(Box::new(tensor)));
        let node = Node { label: name.map(Into::into), payload, ..Node::draft(operation) };
        Value { graph: self.clone(), id: self.insert(node, &[]).map(Into::into) }
    }
}
