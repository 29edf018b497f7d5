//! Replays, through the engine operator, the cases that `xtask/peers/tests/onnx_cases.py` wrote.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use rankwise_devices::{
    DType, Device, ElementType, Quantization, QuantizedKind, Tensor, bf16, f16,
};
use rankwise_onnx::{OnnxModel, Options};
use rankwise_runtime::engine::Model;
use rankwise_runtime::{Feed, Graph, Session};
use serde::Deserialize;

use crate::tracked;

#[derive(Deserialize)]
struct Case {
    model: PathBuf,
    /// Each has the inputs, and the outputs to expect.
    runs: Vec<[Vec<Array>; 2]>,
    rtol: f64,
    atol: f64,
}

#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    start: usize,
    end: usize,
}

impl Array {
    fn tensor(&self, data: &[u8]) -> Result<Tensor> {
        let element_type: ElementType = match &*self.dtype {
            "i4" => Quantization::new(QuantizedKind::I4, 1.0, 0)?.into(),
            "u4" => Quantization::new(QuantizedKind::U4, 1.0, 0)?.into(),
            plain => plain.parse::<DType>()?.into(),
        };
        Ok(Tensor::from_bytes(
            &Device::cpu(),
            element_type,
            &self.shape,
            &data[self.start..self.end],
        )?)
    }
}

/// `None` for a type that must be exact.
fn floats(tensor: &Tensor) -> Result<Option<Vec<f64>>> {
    Ok(Some(match tensor.element_type().dtype() {
        Some(DType::F64) => tensor.to_vec()?,
        Some(DType::F32) => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
        Some(DType::F16) => tensor.to_vec::<f16>()?.into_iter().map(f64::from).collect(),
        Some(DType::BF16) => tensor.to_vec::<bf16>()?.into_iter().map(f64::from).collect(),
        None => tensor.dequantize()?.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
        Some(_) => return Ok(None),
    }))
}

impl Case {
    fn compare(&self, found: &Tensor, wanted: &Tensor) -> Result<()> {
        let kind = |it: &Tensor| (it.element_type(), it.shape().to_vec());
        ensure!(kind(found) == kind(wanted), "{found:?} should be {wanted:?}");
        let Some((found, wanted)) = floats(found)?.zip(floats(wanted)?) else {
            ensure!(found.as_ref().bytes()? == wanted.as_ref().bytes()?, "the integers differ");
            return Ok(());
        };
        for (found, wanted) in found.into_iter().zip(wanted) {
            let is_near = wanted.is_finite()
                && (found - wanted).abs() <= self.atol + self.rtol * wanted.abs();
            if !(is_near || found == wanted || (found.is_nan() && wanted.is_nan())) {
                bail!("{found} should be {wanted}");
            }
        }
        Ok(())
    }

    fn replay(&self, data: &[u8], device: Device) -> Result<()> {
        let mut options = Options::default();
        options.threads = 1;
        let (model, graph) = (Arc::new(OnnxModel::open(&self.model, &options)?), Graph::new());
        let inputs = model.inputs().iter().zip(&self.runs[0][0]).map(|(port, array)| {
            graph.input(&port.name, port.element_type, array.shape.iter().map(|_| ..))
        });
        let (inputs, mut call) = (Vec::from_iter(inputs), graph.engine(model.clone()));
        for port in model.outputs() {
            if let ElementType::Quantized(quantization) = port.element_type {
                call = call.quantized_output(&port.name, quantization);
            }
        }
        let outputs = call.call(&Vec::from_iter(&inputs))?;
        graph.define("run", &Vec::from_iter(outputs.iter()), &[])?;
        let mut session = Session::builder(&graph).device(device).build()?;
        for [inputs, expected] in &self.runs {
            let inputs = inputs.iter().map(|it| it.tensor(data)).collect::<Result<Vec<_>>>()?;
            let feeds =
                model.inputs().iter().map(|port| &*port.name).zip(inputs.iter().map(Feed::from));
            let found = session.run("run", &Vec::from_iter(feeds))?.into_vec();
            ensure!(found.len() == expected.len(), "there are {} outputs", found.len());
            found
                .iter()
                .zip(expected)
                .try_for_each(|(it, array)| self.compare(it, &array.tensor(data)?))?;
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs ONNX Runtime, and the folder that onnx_cases.py wrote in $ONNX_CASES"]
fn all_give_what_is_expected_and_leak_no_block() {
    let folder = PathBuf::from(env::var_os("ONNX_CASES").unwrap());
    let read = |name| fs::read(folder.join(name)).unwrap();
    let (cases, data): (Vec<Case>, _) =
        (serde_json::from_slice(&read("cases.json")).unwrap(), read("cases.bin"));
    let mut failures = Vec::new();
    for case in &cases {
        let (device, allocator) = tracked();
        let outcome = case.replay(&data, device).and_then(|()| {
            ensure!(allocator.leaks().is_empty(), "leaked {:?}", allocator.leaks());
            Ok(())
        });
        failures.extend(outcome.err().map(|error| format!("{}: {error:#}", case.model.display())));
    }
    println!("{{\"passed\": {}}}", cases.len() - failures.len());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
