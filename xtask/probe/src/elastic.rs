//! A rank of an elastic job that fits a line, and tells what each step gave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rankwise_collectives::{DType, ProcessGroup, ReduceOp};
use rankwise_elastic::{Compression, Config, Elastic, Error, Gradient, State, StateError};
use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::lines::{report, told_to_proceed};

const FEATURES: usize = 4;
const BATCH_SIZE: usize = 24;
/// Long enough that the members don't wait for it.
const FIRST_LOAD: Duration = Duration::from_millis(400);

/// Ranks that make local steps agree on their end only so often, since that takes the network.
const STEPS_TO_A_VOTE: u64 = 25;

/// The gradients. `COUNTS` has how often each sample was used, and `AUTHORS` depends on who did.
const WEIGHTS: usize = 0;
const COUNTS: usize = 1;
const AUTHORS: usize = 2;
const END: usize = 3;

#[derive(Debug, clap::Args)]
pub struct Train {
    #[arg(long)]
    samples: usize,
    #[arg(long)]
    micro_batch_size: Option<usize>,
    /// Bytes of state beside the weights.
    #[arg(long, default_value_t = 0)]
    ballast: usize,
    /// Run an all-reduce after each step.
    #[arg(long)]
    all_reduce: bool,
    /// Train alone between compressed outer steps.
    #[arg(long)]
    local_steps: Option<u64>,
    #[arg(long, default_value_t = 600_000)]
    timeout_ms: u64,
    /// Run so many at full speed. Otherwise they take some time, and go on until a line of input.
    #[arg(long)]
    steps: Option<u64>,
}

struct Model {
    ballast: Vec<u8>,
    weights: Vec<f64>,
    /// A hash of every result so far.
    history: u64,
    last_step: u64,
    has_loaded: bool,
}

impl State for Model {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        report(json!({"event": "saving"}))?;
        bytes.extend(&self.ballast);
        bytes.extend([self.history, self.last_step].map(u64::to_le_bytes).as_flattened());
        self.weights.save(bytes)
    }

    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        report(json!({"event": "loading"}))?;
        let (ballast, rest) = bytes.split_at_checked(self.ballast.len()).ok_or("too short")?;
        let (history, rest) = rest.split_first_chunk().ok_or("too short")?;
        let (last_step, weights) = rest.split_first_chunk().ok_or("too short")?;
        self.ballast.copy_from_slice(ballast);
        [self.history, self.last_step] = [*history, *last_step].map(u64::from_le_bytes);
        if !std::mem::replace(&mut self.has_loaded, true) && !ballast.is_empty() {
            thread::sleep(FIRST_LOAD);
        }
        self.weights.load(weights)
    }

    fn weights(&mut self, weights: &mut Vec<f32>) -> Result<(), StateError> {
        weights.extend(self.weights.iter().map(|&it| it as f32));
        Ok(())
    }

    fn set_weights(&mut self, weights: &[f32]) -> Result<(), StateError> {
        self.weights = weights.iter().map(|&it| it.into()).collect();
        Ok(())
    }
}

impl Model {
    fn note(&mut self, result: &[f64]) {
        let bytes = Vec::from_iter(result.iter().flat_map(|it| it.to_le_bytes()));
        self.history = xxh3_64_with_seed(&bytes, self.history);
        if let Some(place) = (self.history as usize).checked_rem(self.ballast.len()) {
            self.ballast[place] ^= 1;
        }
    }
}

/// The library's warnings then come with its lesser news.
struct Log;

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

impl Train {
    pub fn run(&self) -> Result<()> {
        log::set_logger(&Log).map_err(anyhow::Error::msg)?;
        log::set_max_level(log::LevelFilter::Info);
        self.train().or_else(|error| match error.downcast_ref() {
            Some(Error::Left(_)) => report(json!({"event": "left"})),
            _ => Err(error),
        })
    }

    fn train(&self) -> Result<()> {
        static IS_TOLD_TO_END: AtomicBool = AtomicBool::new(false);
        if self.steps.is_none() {
            thread::spawn(|| IS_TOLD_TO_END.store(told_to_proceed().unwrap_or(true), Relaxed));
        }
        let mut model = Model {
            ballast: vec![std::process::id() as u8; self.ballast],
            weights: vec![0.0; FEATURES],
            history: 0,
            last_step: self.steps.unwrap_or(u64::MAX),
            has_loaded: false,
        };
        let mut job = self.start(&mut model)?;
        report(json!({"event": "started", "port": job.address().port()}))?;
        while job.step() < model.last_step {
            while let Some(batch) = job.next_batch(&mut model)? {
                self.compute(&mut job, &model, &batch.indices)?;
                if IS_TOLD_TO_END.load(Relaxed) {
                    job.add(END, &[1.0])?;
                }
            }
            match self.local_steps {
                None => self.update(&job, &mut model)?,
                Some(_) => update_alone(&mut job, &mut model)?,
            }
            if self.all_reduce {
                all_reduce(&mut job, &mut model)?;
            }
        }
        job.finish(&mut model)?;
        model.note(&model.weights.clone());
        let state = xxh3_64_with_seed(&model.ballast, model.history);
        report(json!({"event": "finished", "state": state}))
    }

    fn start(&self, model: &mut Model) -> Result<Elastic> {
        let mut config = Config::new(self.samples, BATCH_SIZE)?;
        config.micro_batch_size = self.micro_batch_size;
        config.local_steps = self.local_steps;
        config.compress = self.local_steps.map(|_| Compression::Int8);
        config.options.timeout = Duration::from_millis(self.timeout_ms);
        let [weights, counts, one] =
            [FEATURES, self.samples, 1].map(|len| Gradient::new(DType::F64, len));
        let gradients = [weights, counts, one, one.rare()];
        Ok(if config.join.is_empty() {
            // The short timeout is not for starting.
            Elastic::start_in(Arc::new(ProcessGroup::from_env()?), config, &gradients, model)?
        } else {
            Elastic::start(config, &gradients, model)?
        })
    }

    fn compute(&self, job: &mut Elastic, model: &Model, indices: &[usize]) -> Result<()> {
        let (mut gradient, mut counts) = ([0.0; FEATURES], vec![0.0; self.samples]);
        let share = 1.0 / indices.len() as f64;
        for &index in indices {
            let input: [f64; FEATURES] =
                std::array::from_fn(|it| ((index * (it + 1)) as f64).sin());
            let output: f64 = input.iter().zip(&model.weights).map(|(x, w)| x * w).sum();
            let error = output - (index % 7) as f64;
            gradient.iter_mut().zip(input).for_each(|(it, x)| *it += share * error * x);
            counts[index] += share;
        }
        job.add(AUTHORS, &[f64::from(std::process::id()).sqrt()])?;
        job.add(COUNTS, &counts)?;
        if self.steps.is_none() {
            thread::sleep(Duration::from_millis(2) * indices.len() as u32);
        }
        Ok(job.add(WEIGHTS, &gradient)?)
    }

    fn update(&self, job: &Elastic, model: &mut Model) -> Result<()> {
        let (mut gradient, mut counts, mut authors) =
            ([0.0; FEATURES], vec![0.0; self.samples], [0.0]);
        job.mean(WEIGHTS, &mut gradient)?;
        job.mean(COUNTS, &mut counts)?;
        job.mean(AUTHORS, &mut authors)?;
        let mut samples = Vec::new();
        for (index, mean) in counts.iter().enumerate().filter(|it| *it.1 != 0.0) {
            let count = mean * BATCH_SIZE as f64;
            ensure!((count - count.round()).abs() < 1e-9, "sample {index} counts {count} times");
            samples.extend(std::iter::repeat_n(index.to_le_bytes(), count.round() as usize));
        }
        ensure!(samples.len() == BATCH_SIZE, "a step has {} samples", samples.len());

        model.weights.iter_mut().zip(gradient).for_each(|(weight, it)| *weight -= 0.01 * it);
        model.note(&[&model.weights[..], &authors].concat());
        if job.has_mean(END) {
            model.last_step = model.last_step.min(job.step() + 2);
        }
        report_step(job, model, xxh3_64(samples.as_flattened()))
    }
}

/// A local step, whose result is the rank's own, and so no part of the history.
fn update_alone(job: &mut Elastic, model: &mut Model) -> Result<()> {
    let mut gradient = [0.0; FEATURES];
    job.mean(WEIGHTS, &mut gradient)?;
    model.weights.iter_mut().zip(gradient).for_each(|(weight, it)| *weight -= 0.01 * it);
    report_step(job, model, 0)?;
    if job.step().is_multiple_of(STEPS_TO_A_VOTE) {
        let mut ends = [u8::from(job.has_mean(END))];
        match job.all_reduce(&mut ends, ReduceOp::Max) {
            Ok(()) if ends == [1] => model.last_step = job.step() + 2,
            Ok(()) | Err(Error::Outside) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn report_step(job: &Elastic, model: &Model, samples: u64) -> Result<()> {
    report(json!({
        "event": "stepped",
        "step": job.step(),
        "members": job.group().map(|group| group.size()),
        "samples": samples,
        "weights": Vec::from_iter(model.weights.iter().map(|it| it.to_bits())),
        "history": model.history,
    }))
}

fn all_reduce(job: &mut Elastic, model: &mut Model) -> Result<()> {
    let step = job.step() as f64;
    let mut sums = [1.0, step, f64::from(std::process::id())];
    match job.all_reduce(&mut sums, ReduceOp::Sum) {
        // It will get the members' state.
        Err(Error::Outside) => return Ok(()),
        done => done?,
    }
    ensure!(sums[0] >= 1.0 && sums[1] == sums[0] * step, "step {step} summed to {sums:?}");
    model.note(&sums);
    Ok(())
}
