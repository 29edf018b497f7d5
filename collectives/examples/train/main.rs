//! Trains a small character-level language model, data-parallel.
//!
//! ```sh
//! cargo build --release -p rankwise -p rankwise-collectives --bins --example train
//! target/release/rankwise run -n 2 -- target/release/examples/train [TEXT_FILE]
//! ```
//!
//! Every rank holds the whole model and takes a share of each batch. The ranks sum their gradients,
//! so all of them make the same update, and the result doesn't depend on how many there are.
//! Everything about rankwise is in this file; `model.rs` and `text.rs` know nothing of it.

mod model;
#[cfg(test)]
mod tests;
mod text;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use rankwise_collectives::{ProcessGroup, ReduceOp};

use crate::model::Model;
use crate::text::{Example, Text};

/// Trains a small character-level language model, on as many ranks as it is started with.
#[derive(Debug, Parser)]
struct Args {
    /// A UTF-8 file to learn from [default: a short built-in story]
    text: Option<PathBuf>,
    /// How many batches to learn from.
    #[arg(long, default_value_t = 1000)]
    steps: u64,
    /// Examples in a batch, over all ranks.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch: u32,
    /// The size of a step.
    #[arg(long, default_value_t = 0.1)]
    learning_rate: f32,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let text = Text::load(args.text.as_deref())?;

    // This finds the other ranks under any launcher. With none, it is a group of one.
    let world = ProcessGroup::from_env()?;
    let (model, _) = train(&world, &text, &args)?;
    if world.rank() == 0 {
        println!("\n{}", text.continue_with(300, |context| model.predict(context)));
    }
    Ok(world.close()?)
}

/// Returns the trained model, and the loss at each step.
fn train(world: &ProcessGroup, text: &Text, args: &Args) -> Result<(Model, Vec<f32>)> {
    // Each rank draws weights of its own, and rank 0's win.
    let mut model = Model::random(text.alphabet_size(), world.rank() as u64);
    for weights in &mut model.weights {
        world.broadcast(weights, 0)?;
    }

    let mut losses = Vec::new();
    for step in 1..=args.steps {
        let start = Instant::now();
        let batch = text.batch(args.batch as usize, step);
        let loss = train_step(world, &mut model, &batch, args.learning_rate)?;
        // Every rank has the same loss, so they all stop together.
        ensure!(loss.is_finite(), "the loss is {loss} at step {step}; lower --learning-rate");
        if world.rank() == 0 && (step == 1 || step % 100 == 0 || step == args.steps) {
            println!("step {step:>5}   loss {loss:.4}   {:.2?} a step", start.elapsed());
        }
        losses.push(loss);
    }
    Ok((model, losses))
}

/// Learns from one batch, which every rank has in full, and returns its mean loss.
fn train_step(
    world: &ProcessGroup,
    model: &mut Model,
    batch: &[Example],
    learning_rate: f32,
) -> Result<f32> {
    let share: Vec<_> = batch.iter().skip(world.rank()).step_by(world.size()).copied().collect();
    let pass = model.forward(&share, batch.len());
    let loss = world.start_all_reduce(vec![pass.loss], ReduceOp::Sum);

    // The backward pass yields one bucket of gradients for each layer, the last layer first. Each
    // is summed in the background while the layers before it are still being worked on.
    let mut in_flight = Vec::new();
    model.backward(pass, |layer, gradients| {
        in_flight.push((layer, world.start_all_reduce(gradients, ReduceOp::Sum)));
    });

    for (layer, work) in in_flight {
        model.update(layer, &work.wait()?, learning_rate);
    }
    Ok(loss.wait()?[0])
}
