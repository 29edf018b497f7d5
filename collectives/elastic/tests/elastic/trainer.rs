//! A small regression, whose second gradient counts the samples that went into it.

use std::sync::Arc;

use rankwise_collectives::store::{FileStore, MemoryStore};
use rankwise_collectives::{DType, Options, ProcessGroup};
use rankwise_elastic::{Config, Elastic, Gradient, Result, State, StateError};
use rankwise_harness::{Board, Rank};

pub const SAMPLES: usize = 50;
pub const BATCH: usize = 16;
const FEATURES: usize = 4;

pub fn config() -> Config {
    let mut config = Config::new(SAMPLES, BATCH).unwrap();
    config.options.token = Some("secret".into());
    config
}

pub fn group_of_one() -> Arc<ProcessGroup> {
    Arc::new(ProcessGroup::from_store(&MemoryStore::new(), 0, 1, Options::default()).unwrap())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// The weights, how often each sample has counted, and the first step in which a rank raised
    /// its flag, or 0.
    numbers: Vec<f64>,
    /// Makes the state long.
    pub ballast: Vec<u8>,
}

impl State for Model {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        bytes.extend(&self.ballast);
        self.numbers.save(bytes)
    }

    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        let (ballast, numbers) = bytes.split_at(bytes.len() - 8 * self.numbers.len());
        self.ballast = ballast.into();
        self.numbers.load(numbers)
    }
}

impl Model {
    pub fn new() -> Self {
        Self { numbers: vec![0.0; FEATURES + SAMPLES + 1], ballast: Vec::new() }
    }
}

/// Where in a step a test may strike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Point {
    BeforeBatch,
    BetweenGradients,
    AfterBatch,
    AfterStep,
}

pub struct Trainer {
    pub job: Elastic,
    pub model: Model,
    config: Config,
    /// Its next batch raises the flag.
    pub raises_flag: bool,
    /// The steps in which it had no batch.
    pub idle_steps: usize,
}

fn gradients() -> [Gradient; 3] {
    let [weights, counts, flag] = [FEATURES, SAMPLES, 1].map(|len| Gradient::new(DType::F64, len));
    [weights, counts, flag.rare()]
}

impl Trainer {
    pub fn start(
        group: Option<Arc<ProcessGroup>>,
        config: Config,
        mut model: Model,
    ) -> Result<Self> {
        let job = match group {
            Some(group) => Elastic::start_in(group, config.clone(), &gradients(), &mut model),
            None => Elastic::start(config.clone(), &gradients(), &mut model),
        };
        Ok(Self { job: job?, model, config, raises_flag: false, idle_steps: 0 })
    }

    /// The first `founders` ranks form the job, and the others join it at its last rank.
    pub fn of(rank: &Rank, founders: usize, mut config: Config, model: Model) -> Result<Self> {
        if rank.rank >= founders {
            config.join = vec![rank.read(format!("address-{}", founders - 1)).parse().unwrap()];
            return Self::start(None, config, model);
        }
        let store = FileStore::open(rank.path("store")).unwrap();
        // A short timeout is for the steps.
        let options = Options::from_env().unwrap();
        let group = ProcessGroup::from_store(&store, rank.rank, founders, options).unwrap();
        let trainer = Self::start(Some(Arc::new(group)), config, model)?;
        rank.post(format!("address-{}", rank.rank), trainer.job.address());
        Ok(trainer)
    }

    pub fn step(&mut self, mut at: impl FnMut(Point, u64)) -> Result<()> {
        let Self { job, model, .. } = self;
        let mut is_idle = true;
        while let Some(batch) = job.next_batch(model)? {
            at(Point::BeforeBatch, job.step());
            let (mut gradient, mut counts) = ([0.0; FEATURES], [0.0; SAMPLES]);
            let share = 1.0 / batch.indices.len() as f64;
            for index in batch.indices {
                let input: [f64; FEATURES] =
                    std::array::from_fn(|it| ((index * (it + 1)) as f64).sin());
                let output: f64 = input.iter().zip(&model.numbers).map(|(x, w)| x * w).sum();
                let error = output - (index % 7) as f64;
                gradient.iter_mut().zip(input).for_each(|(it, x)| *it += share * error * x);
                counts[index] += share;
            }
            job.add(1, &counts)?;
            at(Point::BetweenGradients, job.step());
            job.add(0, &gradient)?;
            if self.raises_flag {
                job.add(2, &[1.0])?;
            }
            at(Point::AfterBatch, job.step());
            is_idle = false;
        }
        let (mut gradient, mut counts) = ([0.0; FEATURES], [0.0; SAMPLES]);
        job.mean(0, &mut gradient).and(job.mean(1, &mut counts))?;
        let changes = gradient
            .map(|it| -0.1 * it)
            .into_iter()
            .chain(counts.map(|it| (it * BATCH as f64).round()));
        model.numbers.iter_mut().zip(changes).for_each(|(number, change)| *number += change);
        if job.has_mean(2) && model.numbers[FEATURES + SAMPLES] == 0.0 {
            model.numbers[FEATURES + SAMPLES] = job.step() as f64;
        }
        self.idle_steps += usize::from(is_idle);
        at(Point::AfterStep, job.step() - 1);
        Ok(())
    }

    pub fn run(&mut self, steps: u64, mut at: impl FnMut(Point, u64)) -> Result<()> {
        while self.job.step() < steps {
            self.step(&mut at)?;
        }
        Ok(())
    }

    /// Goes on until three steps after some rank has raised its flag.
    pub fn run_until_flag(&mut self, mut at: impl FnMut(Point, u64)) -> Result<()> {
        while self.model.numbers[FEATURES + SAMPLES] == 0.0 {
            self.step(&mut at)?;
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        self.run(self.model.numbers[FEATURES + SAMPLES] as u64 + 3, at)
    }

    /// Ends the job, and checks the model against that of one undisturbed rank.
    pub fn finish(mut self) -> Model {
        self.job.finish(&mut self.model).unwrap();
        (self.config.checkpoints, self.config.join) = Default::default();
        let mut alone = Self::start(Some(group_of_one()), self.config, Model::new()).unwrap();
        alone.run(self.job.step(), |_, _| {}).unwrap();
        let [ours, theirs] = [&self.model, &alone.model]
            .map(|it| it.numbers[..FEATURES + SAMPLES].split_at(FEATURES));
        assert_eq!(ours.1, theirs.1, "how often each sample has counted");
        assert_eq!(ours.1.iter().sum::<f64>(), (self.job.step() * BATCH as u64) as f64);
        assert!(
            ours.0.iter().zip(theirs.0).all(|(a, b)| (a - b).abs() < 1e-12),
            "{ours:?} {theirs:?}"
        );
        self.model
    }

    pub fn finish_and_post(self, rank: &Rank) {
        let Model { numbers, ballast } = self.finish();
        let ballast: u64 =
            ballast.into_iter().zip(1..).map(|(byte, place)| u64::from(byte) * place).sum();
        rank.post(format!("model-{}", rank.rank), format!("{numbers:?} {ballast}"));
    }
}

/// Exactly these ranks have finished, with the same bits.
pub fn check_replicas(board: &Board, ranks: &[usize]) {
    let models = Vec::from_iter((0..board.size).map(|rank| board.peek(format!("model-{rank}"))));
    assert_eq!(Vec::from_iter((0..board.size).filter(|&rank| models[rank].is_some())), ranks);
    assert!(ranks.iter().all(|&rank| models[rank] == models[ranks[0]]), "{models:?}");
}
