//! The interface behind which a vendor's inference engine runs as one node of a graph.
//!
//! | Object | Is | There is one for each |
//! |---|---|---|
//! | [`Model`] | The bytes, and the names, types and shapes of the ports | File |
//! | [`Engine`] | The model made ready for a device, with its weights | Model and device |
//! | [`Context`] | What one caller needs to run it | Node |
//!
//! To add an engine, implement these three traits and [`Format`]. [`GraphModel`](crate::GraphModel)
//! is a short example.
//!
//! An engine that can't tell an output's shape beforehand allocates that output itself. The session
//! then plans the rest of the function once the shape is known.

mod error;
mod port;

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use rankwise_devices::{Device, Stream, Tensor, TensorMut, TensorRef};

pub use self::error::EngineError;
pub(crate) use self::port::ShapeText;
pub use self::port::{Dimension, Port};

/// A prebuilt model, which belongs to no device.
pub trait Model: Send + Sync + Debug {
    /// The [name](Format::name) of the format that loads [`to_bytes`](Self::to_bytes).
    fn format(&self) -> &str;

    /// The whole model, external weights included, as a saved graph holds it.
    fn to_bytes(&self) -> Result<Cow<'_, [u8]>, EngineError>;

    /// What the model takes, in the order in which a context gets it.
    fn inputs(&self) -> &[Port];

    /// What the model gives, in the order in which a context gives it.
    fn outputs(&self) -> &[Port];

    /// Makes the model ready for `device`. The engine allocates through the device's allocator.
    fn engine(&self, device: &Device) -> Result<Arc<dyn Engine>, EngineError>;
}

/// A model that is ready to run on one device. Its contexts share its weights.
pub trait Engine: Send + Sync + Debug {
    /// Makes the state for one caller.
    fn context(self: Arc<Self>) -> Result<Box<dyn Context>, EngineError>;
}

/// One caller's use of an engine.
pub trait Context: Send + Debug {
    /// Says what a run on inputs of these shapes needs.
    ///
    /// It is called before the first run, and again whenever the shapes change.
    fn prepare(&mut self, input_shapes: &[&[usize]]) -> Result<Needs, EngineError>;

    /// Runs the model on contiguous inputs of the shapes that were last prepared.
    ///
    /// `workspace` is contiguous `u8`, aligned to 64 bytes and as long as was asked for. It is
    /// `None` if the size was zero or unknown. Neither its address nor its contents last from one
    /// run to the next. Work that outlasts the call must be queued on `stream`.
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [Output<'_>],
        workspace: Option<TensorMut<'_>>,
        stream: &Stream,
    ) -> Result<(), EngineError>;
}

/// A context's answer to [`prepare`](Context::prepare). `None` means unknown until it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// The shape of each output.
    pub output_shapes: Vec<Option<Vec<usize>>>,
    /// The scratch memory for one run. An engine that doesn't know allocates its own.
    pub workspace_bytes: Option<usize>,
}

impl Needs {
    /// An answer with these fields.
    pub fn new(output_shapes: Vec<Option<Vec<usize>>>, workspace_bytes: Option<usize>) -> Self {
        Self { output_shapes, workspace_bytes }
    }
}

/// Where an engine leaves one output.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a box would cost an allocation in every run")]
pub enum Output<'a> {
    /// The caller's contiguous memory, of the shape that [`Needs`] gave.
    Bound(TensorMut<'a>),
    /// For an output whose shape was unknown. The engine allocates it on its device.
    Dynamic(&'a mut Option<Tensor>),
}

/// Reads one kind of model, so that a saved graph can bring its models back.
pub trait Format: Send + Sync {
    /// What [`Model::format`] gives for such a model.
    fn name(&self) -> &str;

    /// Makes a model from what [`Model::to_bytes`] gave. Any other bytes give an error.
    fn load(&self, bytes: &[u8]) -> Result<Arc<dyn Model>, EngineError>;
}
