//! The model as the one node of a graph, and its types as files can hold them.

use std::sync::Arc;

use anyhow::Result;
use rankwise_debugger::Debugger;
use rankwise_devices::{DType, Device, DeviceId, ElementType, Tensor, bf16};
use rankwise_onnx::OnnxModel;
use rankwise_runtime::engine::{Model, Port};
use rankwise_runtime::{Error, Feed, Graph, Session};

use super::file_types::dtype_written;
use super::inputs::{Input, Inputs};

const FUNCTION: &str = "infer";

#[derive(Debug)]
pub struct Hosted {
    outputs: Vec<Port>,
    /// The host. Inputs and outputs are there, wherever the model runs.
    device: Device,
    session: Session<'static>,
    /// The graph's names for the inputs. A model's own may be any text.
    names: Vec<String>,
}

impl Hosted {
    /// Makes the engine too, so that a model which it refuses fails here.
    pub fn new(
        model: Arc<OnnxModel>,
        inputs: &Inputs,
        outputs: Vec<Port>,
        place: DeviceId,
    ) -> Result<Self> {
        let (graph, device) = (Graph::on(place), Device::cpu());
        let names = inputs.0.iter().enumerate().map(|(index, it)| name(index, &it.port.name));
        let names = Vec::from_iter(names);
        let output_names = Vec::from_iter((0..model.outputs().len()).map(|it| it.to_string()));
        let values = inputs.0.iter().zip(&names).map(|(input, name)| {
            graph.input(name, input.port.element_type, input.shape().iter().map(|_| ..))
        });
        let (values, mut call) = (Vec::from_iter(values), graph.engine(model.clone()));
        for port in model.outputs() {
            if let ElementType::Quantized(bare_integers) = port.element_type {
                call = call.quantized_output(&port.name, bare_integers);
            }
        }
        let results = call.call(&Vec::from_iter(&values)).map_err(plain)?.into_vec();
        let results = output_names.iter().map(String::as_str).zip(&results).zip(model.outputs());
        let is_wanted = |port: &Port| outputs.iter().any(|it| it.name == port.name);
        let results = results.filter(|(_, port)| is_wanted(port)).map(|(result, _)| result);
        graph.define(FUNCTION, &Vec::from_iter(results), &[])?;
        let mut session = Session::builder(&graph).device(device.clone()).build().map_err(plain)?;
        let shapes = Vec::from_iter(inputs.0.iter().map(Input::least_shape));
        let shapes = names.iter().map(String::as_str).zip(shapes.iter().map(Vec::as_slice));
        session.prepare(FUNCTION, &Vec::from_iter(shapes)).map_err(plain)?;
        Ok(Self { outputs, device, session, names })
    }

    pub fn attach(&mut self, debugger: &Debugger) {
        debugger.attach(&mut self.session);
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The outputs, each of its [`dtype_written`].
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let feeds = self.names.iter().map(String::as_str).zip(inputs.iter().map(Feed::from));
        let outputs = self.session.run(FUNCTION, &Vec::from_iter(feeds)).map_err(plain)?;
        let on_host = |output: Tensor| match output.device().id() {
            DeviceId::Cpu => Ok(output),
            _ => output.to_device(&self.device),
        };
        outputs.into_vec().into_iter().map(|output| for_file(on_host(output)?)).collect()
    }
}

/// A debugger shows these, so an input keeps its own name if a graph can take that.
fn name(index: usize, own: &str) -> String {
    let is_plain = own.len() <= 64
        && own.starts_with(|it: char| it.is_ascii_alphabetic())
        && own.bytes().all(|it| it.is_ascii_alphanumeric() || b"_.".contains(&it));
    if is_plain { own.into() } else { index.to_string() }
}

/// Leaves out which line of this file built the node.
fn plain(error: Error) -> anyhow::Error {
    match error {
        Error::Node { fault, .. } => (*fault).into(),
        other => other.into(),
    }
}

fn for_file(tensor: Tensor) -> Result<Tensor> {
    let (device, shape, dtype) =
        (tensor.device(), tensor.shape(), dtype_written(tensor.element_type()));
    Ok(match tensor.element_type().dtype() {
        Some(DType::BF16) => {
            let wide: Vec<f32> = tensor.to_vec::<bf16>()?.into_iter().map(f32::from).collect();
            Tensor::from_slice(device, &wide, shape)?
        }
        Some(_) => tensor,
        None => {
            let integers = tensor.dequantize()?.to_vec::<f32>()?;
            let bytes: Vec<u8> = integers.into_iter().map(|it| it as i8 as u8).collect();
            Tensor::from_bytes(device, dtype, shape, &bytes)?
        }
    })
}
