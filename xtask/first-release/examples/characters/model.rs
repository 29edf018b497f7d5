//! A network that predicts a character from the few before it.
//!
//! ```text
//! characters -> embedding -> dense, tanh -> dense, tanh -> dense, softmax -> probabilities
//! ```

use rankwise_runtime::optimizer::Sgd;
use rankwise_runtime::{DType, Device, Graph, ReduceOp, Result, Tensor, Value, shape};

use crate::text::CONTEXT;

const EMBEDDING: usize = 16;
const HIDDEN: usize = 128;
const MOMENTUM: f64 = 0.9;

/// A graph with the functions `synchronize`, `train` and `predict`.
pub fn graph(alphabet_size: usize, seed: u64) -> Result<Graph> {
    let (graph, cpu) = (Graph::new(), Device::cpu());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut uniform = |name: &str, shape: &[usize], bound: f32| -> Result<Value> {
        let numbers = (0..shape.iter().product()).map(|_| (2.0 * random.f32() - 1.0) * bound);
        Ok(graph.parameter(name, Tensor::from_slice(&cpu, &Vec::from_iter(numbers), shape)?))
    };

    let contexts = graph.input("contexts", DType::U32, shape!["batch", CONTEXT]);
    let embedding = uniform("embedding", &[alphabet_size, EMBEDDING], 1.0)?;
    let mut x = embedding.lookup(&contexts).reshape(shape!["batch", CONTEXT * EMBEDDING]);
    let layers = [(CONTEXT * EMBEDDING, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, alphabet_size)];
    for (layer, (inputs, outputs)) in (1..).zip(layers) {
        let _scope = graph.scope(&format!("layer{layer}"));
        let bound = (3.0 / inputs as f32).sqrt();
        x = x.matmul(&uniform("weights", &[inputs, outputs], bound)?)
            + uniform("bias", &[outputs], bound)?;
        if layer < layers.len() {
            x = x.tanh();
        }
    }
    graph.define("predict", &[("probabilities", &x.softmax(-1))], &[])?;

    let weights = graph.parameters();
    let from_first_rank = Vec::from_iter(weights.iter().map(|it| it.assign(&it.broadcast_from(0))));
    graph.define("synchronize", &[], &from_first_rank)?;

    // The ranks' losses and gradients add up to those of the whole batch, however it is shared.
    let next = graph.input("next", DType::U32, ["batch"]);
    let loss = x.cross_entropy(&next).sum_all() / graph.scalar("batch_size", DType::F32);
    let learning_rate = graph.scalar("learning_rate", DType::F32);
    let gradients = loss.gradients(&weights)?;
    let gradients = Vec::from_iter(gradients.iter().map(|it| it.all_reduce(ReduceOp::Sum)));
    // The session runs each all-reduce and its update as one, and shards the momentum.
    let updates = Sgd::new().momentum(MOMENTUM).updates(&weights, &gradients, &learning_rate)?;
    // A checkpoint then knows which batch comes next.
    let steps = graph.parameter("steps", Tensor::zeros(&cpu, DType::U64, &[])?);
    let updates = [updates, vec![steps.assign(&(&steps + 1))]].concat();
    graph.define("train", &[("loss", &loss.all_reduce(ReduceOp::Sum))], &updates)?;
    Ok(graph)
}
