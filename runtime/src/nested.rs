//! One function of a rankwise graph, as the model of another graph's engine node, and the loading of
//! graphs, which may host such models.
//!
//! Its memory plan's arena is the workspace, so its temporaries share memory with the outer graph's.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use rankwise_devices::{Device, ElementType, Stream, TensorMut, TensorRef};
use rankwise_jit::Jit;

use crate::engine::{Context, Engine, EngineError, Format, Model, Needs, Output, Port};
use crate::error::choices;
use crate::graph::definition::Definition;
use crate::graph::node::Payload;
use crate::graph::operation::Operation;
use crate::plan::order::Order;
use crate::run::{Provided, in_turn};
use crate::saved::{self, file};
use crate::{Error, Fact, Feed, Graph, Result, Session};

const FORMAT: &str = "rankwise";
/// How many graphs may lie one inside another.
const MAX_NESTING: usize = 8;

/// Loads a saved graph that has one function, as a [`GraphModel`].
///
/// If it has several, or hosts models of other formats, use [`Graph::load`] and [`GraphModel::new`].
#[derive(Clone, Copy, Debug, Default)]
pub struct GraphFormat;

impl Format for GraphFormat {
    fn name(&self) -> &str {
        FORMAT
    }

    fn load(&self, bytes: &[u8]) -> Result<Arc<dyn Model>, EngineError> {
        match decode(bytes, &[], 0).and_then(GraphModel::whole) {
            Ok(model) => Ok(Arc::new(model)),
            Err(error) => Err(EngineError::InvalidModel(error.to_string())),
        }
    }
}

/// A function of a graph as a [`Model`]. Its inputs and scalars are its input ports, in the order
/// of their making. It runs wholly on its engine's device, wherever it was built.
#[derive(Clone, Debug)]
pub struct GraphModel {
    /// It has one function.
    graph: Arc<Definition>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    jit: Option<Jit>,
}

impl GraphModel {
    /// Takes what `function` needs from `graph`, with its parameters frozen.
    ///
    /// # Errors
    /// If the function updates parameters or has collectives, or a session has changed a parameter
    /// that it reads. Then take the graph from [`Session::to_graph`], or [`Graph::untrained`].
    pub fn new(graph: &Graph, function: &str) -> Result<Self> {
        let whole = graph.definition();
        let model =
            Self::of_only_function(whole.extract(&whole.functions[whole.function(function)?])?)?;
        graph.outdated().check(&model.graph, "session.to_graph()").map(|()| model)
    }

    /// Makes its kernels with this JIT, and not with the one that sessions share by default.
    pub fn with_jit(self, jit: Jit) -> Self {
        Self { jit: Some(jit), ..self }
    }

    fn whole(graph: Definition) -> Result<Self> {
        let [function] = &graph.functions[..] else {
            let names = choices(graph.functions.iter().map(|function| function.name.as_str()));
            return Err(Error::Format(format!(
                "a model has one function, and this graph has: {names}; choose one with Graph::load and GraphModel::new"
            )));
        };
        Self::of_only_function(graph.extract(function)?)
    }

    fn of_only_function(graph: Definition) -> Result<Self> {
        use Operation::{Collective, Rank, Ranks};
        let function = &graph.functions[0];
        let mut operations = graph.nodes.iter().map(|node| &node.operation);
        let has_group = operations.any(|it| matches!(it, Collective { .. } | Rank(..) | Ranks(..)));
        if has_group || !function.updates.is_empty() {
            let (name, what) = (&function.name, if has_group { "a group" } else { "updates" });
            return Err(Error::Argument(format!("{name} can't be a model, as it has {what}")));
        }
        let port = |name: &String, fact: &Fact| Port {
            name: name.clone(),
            element_type: fact.element_type,
            shape: fact.shape.clone(),
            fixes_scale: true,
        };
        let feeds = Order::new(&graph, function).feeds;
        let inputs = feeds.iter().map(|(id, name)| port(name, graph.fact((*id).into()))).collect();
        let outputs = function.output_names.iter().zip(&function.outputs);
        let outputs = outputs.map(|(name, &id)| port(name, graph.fact(id))).collect();
        Ok(Self { graph: Arc::new(graph), inputs, outputs, jit: None })
    }
}

impl From<Error> for EngineError {
    fn from(error: Error) -> Self {
        match error {
            Error::Engine(error) => error,
            error => Self::Other(Box::new(error)),
        }
    }
}

impl Model for GraphModel {
    fn format(&self) -> &str {
        FORMAT
    }

    fn to_bytes(&self) -> Result<Cow<'_, [u8]>, EngineError> {
        Ok(saved::to_bytes(&self.graph)?.into())
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn engine(&self, device: &Device) -> Result<Arc<dyn Engine>, EngineError> {
        let mut graph = self.graph.on(device.id());
        for node in &mut graph.nodes {
            if let Payload::Tensor(tensor) = &mut node.payload {
                **tensor = tensor.to_device(device)?;
            }
        }
        let model = Self { graph: Arc::new(graph), ..self.clone() };
        Ok(Arc::new(GraphEngine { model, device: device.clone() }))
    }
}

/// The model, with its weights in the device's memory.
#[derive(Debug)]
struct GraphEngine {
    model: GraphModel,
    device: Device,
}

impl Engine for GraphEngine {
    fn context(self: Arc<Self>) -> Result<Box<dyn Context>, EngineError> {
        let graph = Graph::from_definition(self.model.graph.clone());
        let mut builder = Session::builder(&graph).device(self.device.clone());
        if let Some(jit) = &self.model.jit {
            builder = builder.jit(jit.clone());
        }
        Ok(Box::new(GraphContext { session: builder.build()?, engine: self }))
    }
}

#[derive(Debug)]
struct GraphContext {
    session: Session<'static>,
    engine: Arc<GraphEngine>,
}

fn check_count(what: &str, given: usize, ports: &[Port]) -> Result<(), EngineError> {
    let wrong =
        || EngineError::Argument(format!("the model has {} {what}, not {given}", ports.len()));
    (given == ports.len()).then_some(()).ok_or_else(wrong)
}

/// The type that the graph inside has for a tensor that is bound to `port`.
fn inner_type(port: &Port, bound: ElementType) -> Result<ElementType, EngineError> {
    let wrong = || EngineError::Argument(format!("the model has {port}, not {bound}"));
    (port.accepts(bound) && !port.misreads(bound)).then_some(port.element_type).ok_or_else(wrong)
}

impl Context for GraphContext {
    fn prepare(&mut self, input_shapes: &[&[usize]]) -> Result<Needs, EngineError> {
        let GraphModel { graph, inputs, .. } = &self.engine.model;
        check_count("inputs", input_shapes.len(), inputs)?;
        let names = inputs.iter().map(|port| port.name.as_str());
        let shapes = Vec::from_iter(names.zip(input_shapes.iter().copied()));
        let output_shapes = self.session.prepare(&graph.functions[0].name, &shapes)?.into_vec();
        let is_known = output_shapes.iter().all(Option::is_some);
        let workspace_bytes = is_known.then_some(self.session.summary().arena_bytes);
        Ok(Needs { output_shapes, workspace_bytes })
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [Output<'_>],
        workspace: Option<TensorMut<'_>>,
        stream: &Stream,
    ) -> Result<(), EngineError> {
        let needs = self.prepare(&Vec::from_iter(inputs.iter().map(TensorRef::shape)))?;
        let model = &self.engine.model;
        let values = &model.graph.functions[0].outputs;
        check_count("outputs", outputs.len(), &model.outputs)?;
        let mut feeds = Vec::new();
        for (port, input) in model.inputs.iter().zip(inputs) {
            let input = input.view_as(inner_type(port, input.element_type())?, *input.layout())?;
            feeds.push((port.name.as_str(), Feed::Tensor(input)));
        }

        let mut provided = Provided::default();
        if let (Some(workspace), Some(bytes)) = (workspace, needs.workspace_bytes) {
            if workspace.layout().len() < bytes {
                let reason = format!("the workspace is {workspace:?}, and needs {bytes} bytes");
                return Err(EngineError::Argument(reason));
            }
            provided.arena = Some(workspace);
        }
        // A value that is several outputs is computed into a tensor of ours, and copied to each.
        let is_once = |value| values.iter().filter(|&other| other == value).count() == 1;
        for (index, output) in outputs.iter_mut().enumerate() {
            let (Output::Bound(tensor), port) = (output, &model.outputs[index]) else { continue };
            inner_type(port, tensor.element_type())?;
            if needs.output_shapes[index].as_deref() != Some(tensor.shape()) {
                return Err(EngineError::Argument(format!("{tensor:?} can't be bound to {port}")));
            }
            if is_once(&values[index]) {
                provided.results.insert(values[index], tensor.reborrow());
            }
        }
        let results = in_turn(stream, || self.session.step(0, &feeds, provided))??;
        for (output, value) in outputs.iter_mut().zip(values) {
            match (output, results.get(value)) {
                (Output::Bound(tensor), Some(result)) => {
                    tensor.copy_from(result.view_as(tensor.element_type(), *result.layout())?)?;
                }
                (Output::Dynamic(slot), result) => **slot = result.cloned(),
                (Output::Bound(_), None) => {}
            }
        }
        Ok(())
    }
}

impl Graph {
    /// Reads a saved graph. `formats` load the models that it hosts, other than rankwise graphs.
    ///
    /// Every node is checked as it is when it is built, and loading takes memory in proportion to
    /// the file. Saved graphs may lie inside one another 8 deep. A loaded graph may ask for any
    /// amount of memory when it is run, which a
    /// [`TrackingAllocator`](rankwise_devices::TrackingAllocator) can limit.
    ///
    /// # Errors
    /// If the file is damaged, is of another version, or has a model of another format.
    pub fn load(path: impl AsRef<Path>, formats: &[&dyn Format]) -> Result<Self> {
        file::load(path.as_ref(), |bytes| Self::from_bytes(bytes, formats))
    }

    /// [`load`](Self::load), from memory.
    pub fn from_bytes(bytes: &[u8], formats: &[&dyn Format]) -> Result<Self> {
        Ok(Self::from_definition(Arc::new(decode(bytes, formats, 0)?)))
    }
}

fn decode(bytes: &[u8], formats: &[&dyn Format], nesting: usize) -> Result<Definition> {
    if nesting > MAX_NESTING {
        return Err(Error::Format(format!("its graphs lie more than {MAX_NESTING} deep")));
    }
    saved::decode(bytes, |name, bytes| load_model(name, bytes, formats, nesting))
}

fn load_model(
    name: &str,
    bytes: &[u8],
    formats: &[&dyn Format],
    nesting: usize,
) -> Result<Arc<dyn Model>> {
    if name == FORMAT {
        return Ok(Arc::new(GraphModel::whole(decode(bytes, formats, nesting + 1)?)?));
    }
    let format = formats.iter().find(|format| format.name() == name).ok_or_else(|| {
        let known = choices(formats.iter().map(|format| format.name()).chain([FORMAT]));
        Error::Format(format!(
            "it hosts a model of the format {name:?}, and these were given: {known}"
        ))
    })?;
    Ok(format.load(bytes)?)
}
