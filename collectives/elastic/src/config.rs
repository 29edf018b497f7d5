//! What a job is asked to do.

use std::path::PathBuf;
use std::time::Duration;

use rankwise_collectives::{Compression, Options};
use rankwise_settings::elastic::JOIN;
use rankwise_transport::net::HostPort;

use crate::error::{Error, Result};

/// The least that a rank waits for a majority, or to be let in.
const LEAST_PATIENCE: Duration = Duration::from_secs(600);
/// A batch's indices are held in memory.
const MAX_BATCH_SIZE: usize = 1 << 28;

/// The samples of a job, its checkpoints, and how its ranks connect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The number of samples in the data set.
    pub samples: usize,
    /// The number of samples in a step, over all ranks. At most 2²⁸.
    pub batch_size: usize,
    /// Cuts every step into batches of this size, which are then the same whoever computes them.
    /// By default a rank's whole share is one batch.
    pub micro_batch_size: Option<usize>,
    /// Chooses the order of the samples, and the batches' seeds. 0 by default.
    pub seed: u64,
    /// Whether each epoch has an order of its own. On by default.
    pub shuffle: bool,
    /// Leaves out the samples that don't fill an epoch's last step. By default that step goes on
    /// into the next epoch.
    pub drop_last: bool,
    /// A folder that the job saves its state in, and resumes from.
    ///
    /// Rank 0 copies the state between two steps, writes it in the background, and keeps the latest
    /// two files. A job resumes from the latest whole file that any of its hosts has, on any number
    /// of ranks, but `samples`, `batch_size`, `seed`, `shuffle` and `drop_last` must be unchanged.
    /// If files exist and all are damaged, the job doesn't start. A checkpoint that can't be
    /// written is only a warning, except for the last one.
    pub checkpoints: Option<PathBuf>,
    /// The time from one checkpoint to the next. By default it is 50 times what the last one took,
    /// and at least a second.
    pub checkpoint_interval: Option<Duration>,
    /// Compresses the sums between hosts, with error feedback: those of `f32`, `bf16` and `f16`
    /// gradients that are not [rare](crate::Gradient::rare), or with `local_steps`, the outer steps'.
    ///
    /// Each rank keeps its rounding error in a residual, which takes two more `f32` copies of the
    /// gradients. A failed step leaves the residuals unchanged. A rank that leaves hands its
    /// residual over, whereas that of a dead rank is lost. A checkpoint holds their sum. A residual
    /// that is far larger than the new gradients is dropped, so a clipped spike doesn't come back.
    pub compress: Option<Compression>,
    /// Makes each rank train alone, on its share of each step. After every so many steps, an *outer
    /// step* applies the mean of their progress, with Nesterov momentum. This is DiLoCo.
    ///
    /// The [`State`](crate::State) must give its [`weights`](crate::State::weights).
    ///
    /// The result depends on the number of ranks. The optimiser's state is each rank's own, and a
    /// rank keeps five `f32` copies of the weights, and up to four more during an outer step. Ranks
    /// join and leave only at outer steps, so the samples that a dead rank had since the last one
    /// are not trained on. The timeout must be longer than this many steps of the slowest rank.
    pub local_steps: Option<u64>,
    /// The steps that an outer step runs beside, before ranks wait for it and merge its result.
    /// At most `local_steps`, and by default half of that.
    ///
    /// Choose it so that these steps take as long as an outer step's transfer. With fewer, ranks
    /// wait, and with more, they train on older weights for no gain.
    pub merge_after: Option<u64>,
    /// The outer steps' learning rate. 0.7 by default.
    pub outer_lr: f32,
    /// The outer steps' Nesterov momentum. 0.5 by default; a higher one needs many outer steps.
    /// With 0, and an `outer_lr` of 1, an outer step is a plain mean.
    pub outer_momentum: f32,
    /// Where to find the job if it is running already, which makes this process a newcomer.
    /// `RANKWISE_JOIN`.
    pub join: Vec<HostPort>,
    /// The groups' options. A rank that keeps the others waiting for `timeout` is left out.
    pub options: Options,
}

impl Config {
    /// A job on a data set of `samples`, whose steps take `batch_size` of them over all ranks. The
    /// other fields have their defaults, changed by whichever `RANKWISE_*` variables are set.
    pub fn new(samples: usize, batch_size: usize) -> Result<Self> {
        let addresses = |list: &str| list.split(',').map(|it| it.parse().ok()).collect();
        let join = JOIN.read().unless_off().parse("HOST:PORT, or several with commas", addresses);
        Ok(Self {
            samples,
            batch_size,
            micro_batch_size: None,
            seed: 0,
            shuffle: true,
            drop_last: false,
            checkpoints: None,
            checkpoint_interval: None,
            compress: None,
            local_steps: None,
            merge_after: None,
            outer_lr: 0.7,
            outer_momentum: 0.5,
            join: join.map_err(rankwise_collectives::Error::from)?.unwrap_or_default(),
            options: Options::from_env()?,
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { samples, batch_size, local_steps, outer_lr, outer_momentum, .. } = *self;
        let problem = match () {
            () if samples == 0 => "the data set is empty".into(),
            () if !(1..=MAX_BATCH_SIZE).contains(&batch_size) => {
                format!("the batch size is {batch_size}, but must be from 1 to {MAX_BATCH_SIZE}")
            }
            () if self.micro_batch_size == Some(0) => "the micro-batch size is 0".into(),
            () if self.drop_last && samples < batch_size => {
                format!("drop_last leaves nothing of {samples} samples in batches of {batch_size}")
            }
            () if local_steps == Some(0) => "local_steps is 0".into(),
            () if local_steps.is_none() && self.merge_after.is_some() => {
                "merge_after needs local_steps".into()
            }
            () if self.merge_after > local_steps => {
                let (delay, steps) = (self.merge_delay(), local_steps.unwrap_or(0));
                format!("merge_after is {delay}, but can't be more than local_steps, {steps}")
            }
            () if !(outer_lr > 0.0 && outer_lr.is_finite()) => {
                format!("outer_lr is {outer_lr}, but must be finite and above 0")
            }
            () if !(0.0..1.0).contains(&outer_momentum) => {
                format!("outer_momentum is {outer_momentum}, but must be from 0 to below 1")
            }
            () => return Ok(()),
        };
        Err(Error::Usage(problem))
    }

    /// What decides the samples of each step.
    pub(crate) fn sampling(&self) -> String {
        let Self { samples, batch_size, seed, shuffle, drop_last, .. } = self;
        format!(
            "samples={samples} batch_size={batch_size} seed={seed} shuffle={shuffle} drop_last={drop_last}"
        )
    }

    /// What else all ranks must agree on, though a job that resumes may change it.
    pub(crate) fn stepping(&self) -> String {
        let micro = self.micro_batch_size.map_or("none".into(), |size| size.to_string());
        let compress = self.compress.map_or(String::new(), |form| format!(" compress={form}"));
        let local = self.local_steps.map_or(String::new(), |steps| {
            let (delay, rate, momentum) = (self.merge_delay(), self.outer_lr, self.outer_momentum);
            format!(
                " local_steps={steps} merge_after={delay} outer_lr={rate} outer_momentum={momentum}"
            )
        });
        format!("micro_batch_size={micro}{compress}{local}")
    }

    pub(crate) fn merge_delay(&self) -> u64 {
        self.merge_after.or(self.local_steps.map(|steps| steps / 2)).unwrap_or(0)
    }

    /// How long a rank waits for a majority, or to be let in.
    pub(crate) fn patience(&self) -> Duration {
        self.options.timeout.max(LEAST_PATIENCE)
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        match self.options.interrupt.is_some_and(|ask| ask()) {
            true => Err(Error::Interrupted),
            false => Ok(()),
        }
    }
}
