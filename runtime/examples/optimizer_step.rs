//! Times one rank's step of Adam on gradients that are ready, and prints a line of JSON.
//!
//! `cargo xtask bench optimizer` runs it under `rankwise run`, in each way.

use std::ops::DerefMut;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use rankwise_collectives::{Piece, SharedBuffer, UpdateError};
use rankwise_devices::TensorMut;
use rankwise_jit::{Expr, Kernel, Program};
use rankwise_runtime::optimizer::Adam;
use rankwise_runtime::{
    DType, Device, Graph, Jit, ProcessGroup, ReduceOp, Session, Tensor, TensorRef, feeds,
};

const RATE: f64 = 1e-3;
const WARM_UP: usize = 3;

/// Times a step of Adam on gradients that are ready.
#[derive(Debug, Parser)]
struct Args {
    way: Way,
    /// The number of weights.
    #[arg(long, default_value_t = 16 << 20, value_parser = clap::value_parser!(u32).range(1..))]
    parameters: u32,
    /// How many steps to time.
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    /// Keep the gradients and the weights in shared buffers. A graph doesn't.
    #[arg(long)]
    shared_buffers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Way {
    /// An all-reduce in place, and then one kernel over all weights.
    Apart,
    /// `all_reduce_update`, with the same kernel.
    Together,
    /// A graph with `optimizer::Adam`, and `shard_updates`.
    Graph,
}

fn main() -> Result<()> {
    let (args, world) = (Args::parse(), ProcessGroup::from_env()?);
    let (median_ms, weight) = match args.way {
        Way::Graph => with_a_graph(&args, &world)?,
        _ => by_hand(&args, &world)?,
    };
    let mut peak_mib = [peak_mib()?];
    world.all_reduce(&mut peak_mib, ReduceOp::Max)?;
    if world.rank() == 0 {
        let peak_mib = peak_mib[0];
        println!(
            "{}",
            serde_json::json!({ "median_ms": median_ms, "peak_mib": peak_mib, "weight": weight })
        );
    }
    Ok(world.close()?)
}

/// Adam's steps show only a gradient's sign, so rank 0's is not that of the sum.
fn fill(gradients: &mut [f32], world: &ProcessGroup) {
    let factor = if world.rank() == 0 { -0.5 } else { 1.0 };
    let gradient = |index: usize| factor * (1 + index % 7) as f32;
    gradients.iter_mut().enumerate().for_each(|(index, it)| *it = gradient(index));
}

/// The median of the slowest rank's times, in milliseconds. `step` gets its number, from 1.
fn time(args: &Args, world: &ProcessGroup, mut step: impl FnMut(i32) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for number in 1..=WARM_UP as i32 + i32::from(args.steps) {
        world.barrier()?;
        let start = Instant::now();
        step(number)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let times = &mut times[WARM_UP..];
    world.all_reduce(times, ReduceOp::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// Each way gives its time, and the sum of its first and last weights, by which they can be compared.
fn with_a_graph(args: &Args, world: &ProcessGroup) -> Result<(f64, f32)> {
    let (graph, cpu, len) = (Graph::new(), Device::cpu(), args.parameters as usize);
    let weights = graph.parameter("weights", Tensor::zeros(&cpu, DType::F32, &[len])?);
    let reduced = graph.input("gradients", DType::F32, [len]).all_reduce(ReduceOp::Avg);
    let updates = Adam::new().updates(&[weights], &[reduced], &graph.scalar("rate", DType::F64))?;
    graph.define("step", &[], &updates)?;

    let mut gradients = Tensor::zeros(&cpu, DType::F32, &[len])?;
    fill(gradients.as_mut()?.into_slice()?, world);
    let mut session = Session::builder(&graph).world(world).shard_updates(true).build()?;
    let feeds = feeds! { "gradients" => &gradients, "rate" => RATE };
    let median = time(args, world, |_| Ok(session.run("step", &feeds).map(drop)?))?;
    let weights = session.parameter("weights")?;
    let weights = weights.as_ref().as_slice::<f32>()?;
    Ok((median, weights[0] + weights[len - 1]))
}

fn by_hand(args: &Args, world: &ProcessGroup) -> Result<(f64, f32)> {
    let len = args.parameters as usize;
    let kept = if args.way == Way::Together { world.shard(len).len() } else { len };
    let shared = args.shared_buffers.then_some(world);
    let (mut gradients, mut weights) = (Floats::new(len, shared)?, Floats::new(len, shared)?);
    let (mut mean, mut square) = (Floats::new(kept, None)?, Floats::new(kept, None)?);
    let (gradients, weights) = (gradients.slice()?, weights.slice()?);
    let (mean, square, kernel) = (mean.slice()?, square.slice()?, adam()?);
    fill(gradients, world);

    let median = time(args, world, |number| {
        let scalars =
            [RATE / (1.0 - 0.9f64.powi(number)), (1.0 - 0.999f64.powi(number)).powf(-0.5)];
        let update = |gradients: &[f32], targets: [&mut [f32]; 3]| -> Result<(), UpdateError> {
            let shape = [gradients.len()];
            let [a, b, c] = targets.map(|it| TensorMut::from_slice(it, &shape));
            let inputs = [TensorRef::from_slice(gradients, &shape)?];
            Ok(kernel.run(&inputs, &scalars.map(Into::into), &mut [a?, b?, c?])?)
        };
        if args.way == Way::Apart {
            world.all_reduce(gradients, ReduceOp::Avg)?;
            return update(gradients, [weights, mean, square]).map_err(anyhow::Error::from_boxed);
        }
        Ok(world.all_reduce_update(
            gradients,
            weights,
            ReduceOp::Avg,
            |piece: Piece<'_, _, _>| {
                let own = piece.range_in_shard();
                let (gradients, weights) = piece.into_slices();
                update(gradients, [weights, &mut mean[own.clone()], &mut square[own]])
            },
        )?)
    })?;
    Ok((median, weights[0] + weights[len - 1]))
}

/// One pass over the gradients, the weights and both moments.
fn adam() -> Result<Kernel> {
    let [gradient, weight, mean, square] = [0, 1, 2, 3].map(|index| Expr::input(index, DType::F32));
    let [size, scale] = [0, 1].map(|index| Expr::scalar(index, DType::F32));
    let mean = &mean + (&gradient - &mean) * 0.1;
    let square = square * 0.999 + &gradient * &gradient * 0.001;
    let weight = weight - size * &mean / (square.sqrt() * scale + 1e-8);
    let program = Program::builder().update(1, weight).update(2, mean).update(3, square);
    Ok(Jit::from_env()?.kernel(&program.build()?)?)
}

/// Zeros, from the allocator that a graph uses too, or else in a shared buffer.
enum Floats {
    Plain(Box<Tensor>),
    Shared(SharedBuffer<f32>),
}

impl Floats {
    fn new(len: usize, shared: Option<&ProcessGroup>) -> Result<Self> {
        Ok(match shared {
            Some(world) => Self::Shared(world.shared_buffer(len)?),
            None => Self::Plain(Tensor::zeros(&Device::cpu(), DType::F32, &[len])?.into()),
        })
    }

    fn slice(&mut self) -> Result<&mut [f32]> {
        Ok(match self {
            Self::Plain(tensor) => Tensor::as_mut(tensor)?.into_slice()?,
            Self::Shared(buffer) => buffer.deref_mut(),
        })
    }
}

/// The most memory that this process has had resident.
fn peak_mib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(peak.trim().trim_end_matches(" kB").parse::<u64>()? >> 10)
}
