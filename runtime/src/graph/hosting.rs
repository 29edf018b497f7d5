//! The engine operator, as it is built: one node with a model's inputs and outputs.

use std::sync::Arc;

use rankwise_devices::{DeviceId, ElementType, Quantization};

use super::infer::list;
use super::node::Payload;
use super::operation::Operation;
use super::shapes;
use super::{Fact, Graph, Node, Value, ValueId};
use crate::engine::{Dimension, Format, Model, Port};
use crate::error::{choices, require};
use crate::{Outputs, Result};

impl Graph {
    /// Starts a node that runs `model`. Nodes that share a model share its engine and weights.
    ///
    /// The engine reads and writes the graph's own memory, and only inputs that aren't contiguous
    /// are copied. Its workspace shares memory with the graph's temporaries. An output whose real
    /// shape contradicts the model's declaration is an error.
    pub fn engine(&self, model: Arc<dyn Model>) -> EngineCall {
        EngineCall { graph: self.clone(), model, name: None, device: None, scales: Vec::new() }
    }

    /// [`engine`](Self::engine), for a model that is not loaded yet.
    pub fn engine_from_bytes(&self, format: &dyn Format, bytes: &[u8]) -> Result<EngineCall> {
        Ok(self.engine(format.load(bytes)?))
    }
}

/// An engine node that lacks only its inputs.
#[derive(Clone, Debug)]
#[must_use = "the node is made by `call`"]
pub struct EngineCall {
    graph: Graph,
    model: Arc<dyn Model>,
    name: Option<String>,
    device: Option<DeviceId>,
    scales: Vec<(String, Quantization)>,
}

impl EngineCall {
    /// Names the node.
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Runs the model on this device, and not on the graph's.
    pub fn on(self, device: DeviceId) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Gives an output's scale and zero point, which a quantised output needs unless the model
    /// [fixes them](Port::fixes_scale).
    pub fn quantized_output(mut self, name: &str, quantization: Quantization) -> Self {
        self.scales.push((name.into(), quantization));
        self
    }

    /// Makes the node, from inputs in the model's order.
    #[track_caller]
    pub fn call(&self, inputs: &[&Value]) -> Result<Outputs<Value>> {
        let ports = self.model.outputs();
        let outputs = match self.check_scales(inputs).and_then(|()| self.output_types()) {
            Ok(outputs) => outputs,
            Err(reason) => return Err(self.refuse(reason)),
        };
        let node = self.graph.insert(self.draft(outputs), inputs)?;
        let value = |output| self.graph.value_of(ValueId { node, output });
        let names = ports.iter().map(|port| port.name.clone()).collect();
        Ok(Outputs::new(names, (0..ports.len()).map(value).collect()))
    }

    /// Makes the node, from inputs under the model's names for them.
    #[track_caller]
    pub fn call_by_name(&self, inputs: &[(&str, &Value)]) -> Result<Outputs<Value>> {
        let ports = self.model.inputs();
        let find = |port: &Port| inputs.iter().find(|(name, _)| *name == port.name).map(|it| it.1);
        match ports.iter().map(find).collect::<Option<Vec<_>>>() {
            Some(ordered) if ordered.len() == inputs.len() => self.call(&ordered),
            _ => {
                let given = choices(inputs.iter().map(|(name, _)| *name));
                Err(self.refuse(format!("the model takes {}, but got: {given}", list(ports))))
            }
        }
    }

    fn check_scales(&self, inputs: &[&Value]) -> Result<(), String> {
        for (port, input) in self.model.inputs().iter().zip(inputs) {
            let Ok(fact) = input.fact() else { continue };
            require!(!port.misreads(fact.element_type), "the model takes {port}, not {fact}");
        }
        Ok(())
    }

    fn output_types(&self) -> Result<Vec<ElementType>, String> {
        let ports = self.model.outputs();
        for (name, _) in &self.scales {
            let exists = ports.iter().any(|port| port.name == *name);
            require!(exists, "the model has no output {name:?}; it gives {}", list(ports));
        }
        let choose = |port: &Port| {
            let given = self.scales.iter().rfind(|(name, _)| *name == port.name);
            match (given, port.element_type) {
                (Some(&(_, given)), _) if port.misreads(given.into()) => {
                    Err(format!("the model gives {port}, not {given}"))
                }
                (Some(&(_, quantization)), _) => Ok(ElementType::Quantized(quantization)),
                (None, own) if port.fixes_scale => Ok(own),
                (None, plain @ ElementType::Plain(_)) => Ok(plain),
                (None, _) => Err(format!(
                    "the output {:?} is quantised; give its scale with quantized_output",
                    port.name
                )),
            }
        };
        ports.iter().map(choose).collect()
    }

    #[track_caller]
    fn draft(&self, outputs: Vec<ElementType>) -> Node {
        let device = self.device.unwrap_or(self.graph.device());
        let draft = Node::draft(Operation::Engine { device, outputs });
        Node { payload: Payload::Model(self.model.clone()), label: self.name.clone(), ..draft }
    }

    #[track_caller]
    fn refuse(&self, reason: String) -> crate::Error {
        self.graph.flaw(self.draft(Vec::new()), reason).into()
    }
}

/// Holds an engine to its model's word, on which later nodes and their gradients were built.
pub fn check_output(port: &Port, promised: &Fact, shape: &[usize]) -> Result<(), String> {
    let real = Vec::from_iter(shape.iter().map(|&size| Dimension::Fixed(size)));
    let fits = promised.shape.as_ref().is_none_or(|it| shapes::unify_all(it, &real).is_some());
    require!(fits, "the model declares {port}, which is {promised} here, but gives {shape:?}");
    Ok(())
}
