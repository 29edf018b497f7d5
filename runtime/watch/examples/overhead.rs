//! Times a training step with and without a watch, and prints the medians as JSON.
//!
//! The model has the layers of the runtime's `characters` example. The sessions take turns, a few
//! steps at a time, so that a busy moment slows them all.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use rankwise_runtime::{
    DType, Device, Graph, ProcessGroup, ReduceOp, Session, Tensor, TensorRef, feeds, shape,
};
use rankwise_watch::{Options, Watch};

const CLASSES: usize = 48;
const CONTEXT: usize = 8;
const EMBEDDING: usize = 16;
const HIDDEN: usize = 128;
const STEPS_A_TURN: usize = 10;
/// Each figure's name, and its watch. The first session never meets a watch.
const CASES: [(&str, Option<&str>); 4] =
    [("plain", None), ("off", Some("off")), ("nan", Some("nan")), ("threshold", Some("max>1e9"))];

#[derive(Debug, Parser)]
struct Args {
    /// Examples in each rank's batch.
    #[arg(long, default_value_t = 128)]
    batch: usize,
    /// How often each session takes its turn.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
}

fn graph() -> Result<Graph> {
    let (graph, cpu, mut random) = (Graph::new(), Device::cpu(), fastrand::Rng::with_seed(1));
    let mut uniform = |name: &str, shape: &[usize], bound: f32| -> Result<_> {
        let numbers = (0..shape.iter().product()).map(|_| (2.0 * random.f32() - 1.0) * bound);
        Ok(graph.parameter(name, Tensor::from_slice(&cpu, &Vec::from_iter(numbers), shape)?))
    };
    let contexts = graph.input("contexts", DType::U32, shape!["batch", CONTEXT]);
    let embedding = uniform("embedding", &[CLASSES, EMBEDDING], 1.0)?;
    let mut x = embedding.lookup(&contexts).reshape(shape!["batch", CONTEXT * EMBEDDING]);
    let layers = [(CONTEXT * EMBEDDING, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES)];
    for (layer, (inputs, outputs)) in (1..).zip(layers) {
        let (_scope, bound) = (graph.scope(&format!("layer{layer}")), (3.0 / inputs as f32).sqrt());
        x = x.matmul(&uniform("weights", &[inputs, outputs], bound)?);
        x = x + uniform("bias", &[outputs], bound)?;
        x = if layer < layers.len() { x.tanh() } else { x };
    }
    let loss = x.cross_entropy(&graph.input("next", DType::U32, ["batch"])).mean_all();
    let (weights, mut updates) = (graph.parameters(), Vec::new());
    for (weight, gradient) in weights.iter().zip(loss.gradients(&weights)?) {
        let _scope = graph.scope(&format!("momentum/{}", weight.name()?));
        let shape = weight.fact()?.fixed_shape().unwrap_or_default();
        let velocity = graph.parameter("velocity", Tensor::zeros(&cpu, DType::F32, &shape)?);
        let faster = &velocity * 0.9 + gradient.all_reduce(ReduceOp::Sum);
        updates.extend([velocity.assign(&faster), weight.assign(&(weight - &faster * 0.001))]);
    }
    graph.define("train", &[("loss", &loss.all_reduce(ReduceOp::Sum))], &updates)?;
    Ok(graph)
}

fn main() -> Result<()> {
    let (args, world, graph) = (Args::parse(), ProcessGroup::from_env()?, graph()?);
    let mut sessions = Vec::new();
    for (_, watch) in CASES {
        let mut session = Session::builder(&graph).world(&world).build()?;
        if let Some(watch) = watch {
            let mut options = Options::default();
            options.watch = Some(watch.into());
            Watch::new(options)?.attach(&mut session);
        }
        sessions.push((session, Vec::new(), 0.0));
    }

    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
    let mut classes = |len| Vec::from_iter((0..len).map(|_| random.u32(..CLASSES as u32)));
    for _ in 0..args.turns {
        let (contexts, next) = (classes(args.batch * CONTEXT), classes(args.batch));
        let feeds = feeds! {
            "contexts" => TensorRef::from_slice(&contexts, &[args.batch, CONTEXT])?,
            "next" => TensorRef::from_slice(&next, &[args.batch])?,
        };
        for (session, times, loss) in &mut sessions {
            for _ in 0..STEPS_A_TURN {
                let start = Instant::now();
                *loss = session.run("train", &feeds)?["loss"].to_vec::<f32>()?[0];
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
        }
    }

    ensure!(sessions.iter().all(|it| it.2 == sessions[0].2), "watching has changed the loss");
    let medians = CASES.iter().zip(&mut sessions).map(|((name, _), (_, times, _))| {
        times.sort_by(f64::total_cmp);
        (name.to_string(), times[times.len() / 2].into())
    });
    if world.rank() == 0 {
        println!("{}", serde_json::Value::Object(medians.collect()));
    }
    Ok(())
}
