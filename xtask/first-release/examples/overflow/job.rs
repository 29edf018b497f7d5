//! Trains a head on a frozen model, data-parallel. One of rank 1's batches is in the wrong unit.

use std::error::Error;
use std::sync::Arc;

use rankwise_debugger::Debugger;
use rankwise_runtime::{
    DType, Device, Graph, GraphModel, ProcessGroup, ReduceOp, Result, Session, Tensor, TensorRef,
    feeds, shape,
};

pub const BAD_RANK: usize = 1;
pub const BAD_STEP: u64 = 7;
const BATCH: usize = 16;
const INPUTS: usize = 8;
const FEATURES: usize = 32;

fn noise(shape: &[usize], seed: u64, size: f32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..shape.iter().product()).map(|_| (2.0 * random.f32() - 1.0) * size).collect()
}

fn weights(shape: &[usize], seed: u64) -> Result<Tensor> {
    Ok(Tensor::from_slice(&Device::cpu(), &noise(shape, seed, 0.3), shape)?)
}

/// What would usually be an ONNX file.
fn backbone() -> Result<GraphModel> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, shape!["batch", INPUTS]);
    let features = x.matmul(&graph.parameter("weights", weights(&[INPUTS, FEATURES], 1)?));
    graph.define("features", &[("features", &features.maximum(0.0))], &[])?;
    GraphModel::new(&graph, "features")
}

/// The head predicts a mean and a variance, and learns by their likelihood.
pub fn graph() -> Result<Graph> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, shape!["batch", INPUTS]);
    let y = graph.input("y", DType::F32, shape!["batch", 1]);
    let features = graph.engine(Arc::new(backbone()?)).named("backbone").call(&[&x])?;
    let features = &features["features"];

    let head = graph.scope("head");
    let mean = features.matmul(&graph.parameter("mean_weights", weights(&[FEATURES, 1], 2)?));
    let spread = features.matmul(&graph.parameter("spread_weights", weights(&[FEATURES, 1], 3)?));
    let scale = (&spread * 0.5).exp().named("scale");
    let error = (&y - mean) * scale;
    let loss = (&error * &error - spread).mean_all().named("loss");
    drop(head);

    let (parameters, mut updates) = (graph.parameters(), Vec::new());
    for (weight, gradient) in parameters.iter().zip(loss.gradients(&parameters)?) {
        let _scope = graph.scope("descent");
        updates.push(weight.assign(&(weight - gradient.all_reduce(ReduceOp::Avg) * 0.02)));
    }
    graph.define("train", &[("loss", &loss.all_reduce(ReduceOp::Avg))], &updates)?;
    Ok(graph)
}

/// Returns each step's loss.
pub fn train(
    world: &ProcessGroup,
    debugger: &Debugger,
    steps: u64,
) -> Result<Vec<f32>, Box<dyn Error + Send + Sync>> {
    let mut session = Session::builder(&graph()?).world(world).build()?;
    debugger.attach(&mut session);
    let mut losses = Vec::new();
    for step in 1..=steps {
        let is_bad = (world.rank(), step) == (BAD_RANK, BAD_STEP);
        let seed = 100 * step + world.rank() as u64;
        let x = noise(&[BATCH, INPUTS], seed, if is_bad { 1e4 } else { 1.0 });
        let y = Vec::from_iter(x.chunks(INPUTS).map(|row| row[0] - row[1]));
        let feeds = feeds! {
            "x" => TensorRef::from_slice(&x, &[BATCH, INPUTS])?,
            "y" => TensorRef::from_slice(&y, &[BATCH, 1])?,
        };
        losses.push(session.run("train", &feeds)?["loss"].to_vec::<f32>()?[0]);
    }
    Ok(losses)
}
