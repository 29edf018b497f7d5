//! A job in `f32` whose result has a closed form: each sample pulls the weights towards a point.

use std::sync::Arc;

use rankwise_collectives::store::FileStore;
use rankwise_collectives::{DType, Options, ProcessGroup};
use rankwise_elastic::{Config, Elastic, Gradient, Result};
use rankwise_harness::{Board, Rank};

use crate::trainer::group_of_one;

pub const WEIGHTS: usize = 600;

/// Where a sample pulls a weight. The points are far apart, so that small ones are rounded away.
pub fn point(sample: usize, weight: usize) -> f32 {
    ((sample * 7 + weight * 13) as f32).sin() + (weight % 5) as f32
}

pub struct Bowl {
    pub job: Elastic,
    pub weights: Vec<f32>,
}

impl Bowl {
    pub fn start(group: Option<Arc<ProcessGroup>>, config: Config) -> Result<Self> {
        let (gradients, mut weights) = ([Gradient::new(DType::F32, WEIGHTS)], vec![0f32; WEIGHTS]);
        let job = match group {
            Some(group) => Elastic::start_in(group, config, &gradients, &mut weights),
            None => Elastic::start(config, &gradients, &mut weights),
        };
        Ok(Self { job: job?, weights })
    }

    pub fn alone(config: Config) -> Self {
        Self::start(Some(group_of_one()), config).unwrap()
    }

    /// The first `founders` ranks form the job, and the others join it. A rank may be in several
    /// jobs in turn, if they have different `name`s.
    pub fn of(rank: &Rank, name: &str, founders: usize, mut config: Config) -> Self {
        if rank.rank >= founders {
            config.join = vec![rank.read(format!("{name}-address-0")).parse().unwrap()];
            return Self::start(None, config).unwrap();
        }
        let store = FileStore::open(rank.path(format!("{name}-store"))).unwrap();
        let options = Options::from_env().unwrap();
        let group = ProcessGroup::from_store(&store, rank.rank, founders, options).unwrap();
        let bowl = Self::start(Some(Arc::new(group)), config).unwrap();
        rank.post(format!("{name}-address-{}", rank.rank), bowl.job.address());
        rank.meet(name, 0..founders);
        bowl
    }

    /// Makes a step with the learning `rate`, and returns this rank's samples.
    pub fn step_with(&mut self, rate: f32, pull: impl Fn(f32, f32) -> f32) -> Result<Vec<usize>> {
        let mut samples = Vec::new();
        while let Some(batch) = self.job.next_batch(&mut self.weights)? {
            let mean = Vec::from_iter(self.weights.iter().enumerate().map(|(at, &weight)| {
                let pulls = batch.indices.iter().map(|&sample| pull(weight, point(sample, at)));
                pulls.sum::<f32>() / batch.indices.len() as f32
            }));
            self.job.add(0, &mean)?;
            samples.extend(batch.indices);
        }
        let mut mean = vec![0f32; WEIGHTS];
        self.job.mean(0, &mut mean)?;
        self.weights.iter_mut().zip(mean).for_each(|(weight, mean)| *weight += rate * mean);
        Ok(samples)
    }

    pub fn step(&mut self) -> Result<Vec<usize>> {
        self.step_with(0.1, |weight, point| point - weight)
    }

    pub fn run(&mut self, steps: u64) -> Result<()> {
        while self.job.step() < steps {
            self.step()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<f32> {
        self.job.finish(&mut self.weights).unwrap();
        self.weights
    }

    /// For [`check_replicas`](crate::trainer::check_replicas).
    pub fn finish_and_post(self, rank: &Rank) -> Vec<f32> {
        let weights = self.finish();
        rank.post(format!("model-{}", rank.rank), format!("{weights:?}"));
        weights
    }
}

pub fn distance(one: &[f32], other: &[f32]) -> f32 {
    assert!(one.iter().chain(other).all(|it| it.is_finite()));
    one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

pub fn has_checkpoint(board: &Board, step: u64) -> bool {
    board.path(format!("saved/step-{step:09}.ckpt")).exists()
}
