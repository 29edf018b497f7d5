//! An ONNX file, before it belongs to a device.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use rankwise_devices::Device;
use rankwise_runtime::engine::{Dimension, Engine, EngineError, Format, Model, Port};
use tempfile::TempDir;

use crate::engine::OnnxEngine;
use crate::file::outline::{Declared, Kind, Outline};
use crate::file::{bundle, external, invalid};
use crate::ort::{Session, Source};
use crate::{Options, Result, Rows, rows, types};

const FORMAT: &str = "onnx";
/// The most that Protocol Buffers can hold.
const MAX_MODEL_BYTES: u64 = i32::MAX as u64;

/// A model in the ONNX format, which ONNX Runtime runs on the CPU, or with its CUDA provider on a GPU.
///
/// Opening one reads its ports. The library is loaded, and checks the rest, when an engine is made.
///
/// # Types
///
/// Ports may be real floats of 16 bits or more, integers of 4 bits or more, or `bool`. ONNX keeps
/// scales inside the graph, so a quantised tensor passes as its bare integers. Give an output its
/// scale with [`quantized_output`](rankwise_runtime::EngineCall::quantized_output), which a 4-bit
/// output needs.
///
/// A model is refused if an input is a string, a sequence, a map, an optional or sparse value, a
/// complex number or a narrower float. Such an output is [left out](Self::outputs_left_out).
///
/// # Memory
///
/// On the CPU, inputs are read where they lie. An output whose axes are fixed, or named as an
/// input's are, is written straight into the graph's memory. Other outputs and intermediate values
/// come from the device's allocator. The model also keeps its file's bytes.
///
/// # On a GPU
///
/// This needs the feature `cuda` and `onnxruntime-gpu` 1.18 or later, with the CUDA runtime, cuBLAS
/// and cuDNN that it was built for in the loader's path. The host waits for each run's end. Weights
/// and intermediate values come from the library's own arena, and an output of unknown shape comes
/// back through host memory. An operator that the provider lacks runs on the CPU.
pub struct OnnxModel {
    bytes: Vec<u8>,
    external: Option<External>,
    options: Options,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Where each of `outputs` is among the file's.
    places: Vec<usize>,
    declared_inputs: Vec<Port>,
    defaulted: Vec<String>,
    left_out: Vec<String>,
    operators: BTreeSet<String>,
}

/// Weights in files beside the model.
#[derive(Debug)]
struct External {
    model: PathBuf,
    locations: BTreeSet<String>,
    _unpacked: Option<TempDir>,
}

impl OnnxModel {
    /// Reads the model at `path`. Files with its weights must be in its folder or below.
    ///
    /// A symbolic link that leads elsewhere is refused, unless the model is a link into the same
    /// folder, as in a hub's cache.
    ///
    /// # Errors
    /// If a file is missing or is no model, or an input is not a tensor of numbers.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::read(path.as_ref(), None, options)
    }

    /// Takes a model that has its weights inside, or what [`Model::to_bytes`] gave.
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn from_bytes(bytes: impl Into<Vec<u8>>, options: &Options) -> Result<Self> {
        let bytes = bytes.into();
        if bundle::is_bundle(&bytes) {
            return Self::unpack(&bytes, options);
        }
        match external::locations(&bytes)?.first() {
            Some(file) => {
                Err(invalid(format!("its weights are in {file:?}, so open it by its path")))
            }
            None => Self::new(bytes, None, options),
        }
    }

    /// The inputs with the names of their axes, even without [`Options::trust_shapes`].
    pub fn declared_inputs(&self) -> &[Port] {
        &self.declared_inputs
    }

    /// The names of the inputs that [`Model::inputs`] lacks because the file gives them a value.
    pub fn inputs_left_out(&self) -> &[String] {
        &self.defaulted
    }

    /// What each output is that [`Model::outputs`] lacks because it is not a tensor of numbers.
    pub fn outputs_left_out(&self) -> &[String] {
        &self.left_out
    }

    /// The kinds of node in the main graph, such as `MatMul`, in alphabetical order.
    pub fn operators(&self) -> impl Iterator<Item = &str> {
        self.operators.iter().map(String::as_str)
    }

    /// The files beside the model that hold its weights.
    pub fn weight_files(&self) -> Vec<PathBuf> {
        let files = self.external.iter().flat_map(|External { model, locations, .. }| {
            locations.iter().map(|location| model.with_file_name(location))
        });
        files.collect()
    }

    /// Decides from the graph whether batches of rows give these outputs as one run would.
    ///
    /// `inputs` has the shape of each input, in order, and whether it is cut along its first axis.
    /// Those that are cut must have equally many rows. The others go whole into every batch.
    ///
    /// # Errors
    /// If the file is damaged, or the model has other inputs or outputs.
    pub fn rows(&self, inputs: &[(&[usize], bool)], outputs: &[&str]) -> Result<Rows> {
        let is_port = |name: &&str| self.outputs.iter().any(|port| port.name == *name);
        if inputs.len() != self.inputs.len() || !outputs.iter().all(is_port) {
            return Err(EngineError::Argument(format!(
                "the model does not take {} inputs and give {outputs:?}",
                inputs.len()
            )));
        }
        let names = self.inputs.iter().map(|port| port.name.as_str());
        rows::decide(&self.bytes, names.zip(inputs.iter().copied()), outputs)
    }

    fn unpack(bytes: &[u8], options: &Options) -> Result<Self> {
        let (folder, model) = bundle::unpack(bytes)?;
        Self::read(&model, Some(folder), options)
    }

    fn read(path: &Path, _unpacked: Option<TempDir>, options: &Options) -> Result<Self> {
        let unreadable = |error| invalid(format!("{path:?}: {error}"));
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(invalid("it is not a regular file"));
        } else if metadata.len() > MAX_MODEL_BYTES {
            return Err(invalid("it is over 2 GiB, which no ONNX file is"));
        }
        let (bytes, model) =
            (fs::read(path).map_err(unreadable)?, path::absolute(path).map_err(unreadable)?);
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(invalid("it is a Git LFS pointer; fetch the file with `git lfs pull`"));
        }
        let locations = external::locations(&bytes)?;
        locations.iter().try_for_each(|location| external::resolve(&model, location).map(drop))?;
        let external = (!locations.is_empty()).then_some(External { model, locations, _unpacked });
        Self::new(bytes, external, options)
    }

    fn new(bytes: Vec<u8>, external: Option<External>, options: &Options) -> Result<Self> {
        let Outline { inputs, defaulted, outputs: mut declared, operators } =
            Outline::read(&bytes)?;
        if declared.iter().any(|output| output.kind == Kind::Undeclared) {
            let (source, alone) =
                (source(&bytes, external.as_ref()), Options { threads: 1, ..*options });
            let inferred = Session::new(source, &Device::cpu(), &alone)?.outputs()?;
            for (output, inferred) in declared.iter_mut().zip(inferred) {
                output.kind = inferred.map_or(Kind::Other("no tensor"), |it| Kind::Tensor(it.0));
            }
        }
        let refuse = |what| {
            EngineError::Unsupported(format!("{what}, but only tensors of numbers can be bound"))
        };
        let declared_inputs = inputs.iter().map(|input| port("input", input).map_err(refuse));
        let declared_inputs = declared_inputs.collect::<Result<Vec<_>>>()?;
        let (mut outputs, mut places, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        for (place, output) in declared.iter().enumerate() {
            match port("output", output) {
                Ok(port) => {
                    outputs.push(port);
                    places.push(place);
                }
                Err(what) => left_out.push(what),
            }
        }
        if outputs.is_empty() {
            return Err(refuse(left_out.join(", ")));
        }
        let mut inputs = declared_inputs.clone();
        if !options.trust_shapes {
            let axes = inputs.iter_mut().flat_map(|input| input.shape.iter_mut().flatten());
            axes.filter(|axis| axis.fixed().is_none()).for_each(|axis| *axis = Dimension::Unknown);
            outputs.iter_mut().for_each(|output| output.shape = None);
        }
        let options = options.clone();
        Ok(Self {
            bytes,
            external,
            options,
            inputs,
            outputs,
            places,
            declared_inputs,
            defaulted,
            left_out,
            operators,
        })
    }
}

fn source<'a>(bytes: &'a [u8], external: Option<&'a External>) -> Source<'a> {
    external.map_or(Source::Bytes(bytes), |external| Source::File(&external.model))
}

/// The port, or else what it is instead.
fn port(role: &str, Declared { name, kind, shape }: &Declared) -> Result<Port, String> {
    let element_type = match *kind {
        Kind::Tensor(code) => {
            types::element_type(code).ok_or_else(|| types::describe_foreign(code))
        }
        Kind::Other(what) => Err(what.into()),
        Kind::Undeclared => Err("of no type".into()),
    };
    let element_type = element_type.map_err(|what| format!("the {role} {name:?} is {what}"))?;
    Ok(Port::new(name, element_type, shape.clone()))
}

impl Model for OnnxModel {
    fn format(&self) -> &str {
        FORMAT
    }

    fn to_bytes(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match &self.external {
            Some(it) => bundle::pack(&self.bytes, &it.model, &it.locations)?.into(),
            None => self.bytes.as_slice().into(),
        })
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn engine(&self, device: &Device) -> Result<Arc<dyn Engine>> {
        let source = source(&self.bytes, self.external.as_ref());
        let session = Session::new(source, device, &self.options)?;
        let (inferred, mut outputs) = (session.outputs()?, self.outputs.clone());
        for (output, &place) in outputs.iter_mut().zip(&self.places) {
            if let Some(Some((_, shape))) = inferred.get(place)
                && self.options.trust_shapes
                && !shape.is_empty()
            {
                output.shape = Some(shape.clone());
            }
        }
        Ok(Arc::new(OnnxEngine::new(session, &self.inputs, &outputs)))
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxModel")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .field("external", &self.external)
            .finish_non_exhaustive()
    }
}

/// Lets a saved graph bring back its ONNX models, with these options.
///
/// A model with external weights is unpacked into a private folder in `$TMPDIR`, for as long as it
/// lives.
#[derive(Clone, Debug, Default)]
pub struct OnnxFormat(pub Options);

impl Format for OnnxFormat {
    fn name(&self) -> &str {
        FORMAT
    }

    fn load(&self, bytes: &[u8]) -> Result<Arc<dyn Model>> {
        Ok(Arc::new(match bundle::is_bundle(bytes) {
            true => OnnxModel::unpack(bytes, &self.0)?,
            false => OnnxModel::from_bytes(bytes, &self.0)?,
        }))
    }
}
