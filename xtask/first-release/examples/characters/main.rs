//! Trains a small character-level language model as a graph, data-parallel.
//!
//! ```sh
//! cargo build --release -p rankwise -p rankwise-runtime --bins --example characters
//! target/release/rankwise run -n 2 -- target/release/examples/characters [TEXT_FILE]
//! ```
//!
//! It is the model of the `train` example of `rankwise-collectives`, whose text it also reads.
//! There the gradients, the overlap and the optimiser are written by hand.

mod model;
mod text;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use rankwise_runtime::{ProcessGroup, Session, TensorRef, feeds};

use crate::text::{CONTEXT, Context, Text};

/// Trains a small character-level language model, on as many ranks as it is started with.
#[derive(Debug, Parser)]
struct Args {
    /// A UTF-8 file to learn from [default: a short built-in story]
    text: Option<PathBuf>,
    /// How many batches to learn from.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Examples in a batch, over all ranks.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch: u32,
    /// The size of a step.
    #[arg(long, default_value_t = 0.1)]
    learning_rate: f32,
    /// Print the time that each node took.
    #[arg(long)]
    profile: bool,
    /// Print only the last loss and the median time of a step, as JSON.
    #[arg(long)]
    json: bool,
    /// Save the graph here, with its trained parameters.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Go on from this file if it exists, and save it at the end. The number of ranks may change.
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let text = Text::load(args.text.as_deref())?;
    let world = ProcessGroup::from_env()?;
    // Each rank draws weights of its own, and rank 0's win.
    let graph = model::graph(text.alphabet_size(), world.rank() as u64)?;
    let mut session = Session::builder(&graph).world(&world).build()?;
    if args.profile {
        session.start_profile();
    }
    let steps = train(&mut session, &world, &text, &args)?;
    if args.save.is_some() {
        session.gather_state()?;
    }
    if world.rank() == 0 {
        report(session, steps, &text, &args)?;
    } else {
        drop(session);
    }
    Ok(world.close()?)
}

/// Returns the loss and the time of each step.
fn train(
    session: &mut Session<'_>,
    world: &ProcessGroup,
    text: &Text,
    args: &Args,
) -> Result<Vec<(f32, Duration)>> {
    match args.checkpoint.as_ref().filter(|path| path.exists()) {
        Some(path) => session.load_checkpoint(path)?,
        None => _ = session.run("synchronize", &[])?,
    }
    let done = session.parameter("steps")?.to_vec::<u64>()?[0];
    let (mut steps, first, last) = (Vec::new(), done + 1, done.saturating_add(args.steps));
    for step in first..=last {
        let batch = text.batch(args.batch as usize, step);
        let share = || batch.iter().skip(world.rank()).step_by(world.size());
        let contexts = Vec::from_iter(share().flat_map(|it| it.context).map(|it| it as u32));
        let next = Vec::from_iter(share().map(|example| example.next as u32));

        let start = Instant::now();
        let feeds = feeds! {
            "contexts" => TensorRef::from_slice(&contexts, &[next.len(), CONTEXT])?,
            "next" => TensorRef::from_slice(&next, &[next.len()])?,
            "batch_size" => args.batch,
            "learning_rate" => args.learning_rate,
        };
        let loss = session.run("train", &feeds)?["loss"].to_vec::<f32>()?[0];
        let time = start.elapsed();

        // Every rank has the same loss, so they all stop together.
        ensure!(loss.is_finite(), "the loss is {loss} at step {step}; lower --learning-rate");
        if world.rank() == 0 && !args.json && (step == first || step % 100 == 0 || step == last) {
            println!("step {step:>5}   loss {loss:.4}   {time:.2?} a step");
        }
        steps.push((loss, time));
    }
    if let Some(path) = &args.checkpoint {
        session.save_checkpoint(path)?;
    }
    Ok(steps)
}

fn predict(session: &mut Session<'_>, context: Context) -> Result<Vec<f32>> {
    let context = context.map(|character| character as u32);
    let feeds = feeds! { "contexts" => TensorRef::from_slice(&context, &[1, CONTEXT])? };
    Ok(session.run("predict", &feeds)?["probabilities"].to_vec()?)
}

fn report(
    mut session: Session<'_>,
    mut steps: Vec<(f32, Duration)>,
    text: &Text,
    args: &Args,
) -> Result<()> {
    if let Some(path) = &args.save {
        session.to_graph()?.save(path)?;
    }
    if args.profile {
        println!("\n{}", session.finish_profile());
    }
    if args.json {
        let loss = steps[steps.len() - 1].0;
        steps.sort_by_key(|&(_, time)| time);
        let median_us = steps[steps.len() / 2].1.as_secs_f64() * 1e6;
        let classes = text.alphabet_size();
        println!(
            "{}",
            serde_json::json!({ "loss": loss, "median_us": median_us, "classes": classes })
        );
        return Ok(());
    }
    // A fault of the function would show here, so that the calls below can't fail.
    predict(&mut session, [0; CONTEXT])?;
    let session = std::cell::RefCell::new(session);
    let next = |context| predict(&mut session.borrow_mut(), context).unwrap_or_default();
    println!("\n{}", text.continue_with(300, next));
    Ok(())
}
