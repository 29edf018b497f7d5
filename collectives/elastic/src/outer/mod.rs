//! DiLoCo's outer optimiser, and how a rank's own weights relate to it.
//!
//! A rank's weights are the job's plus the progress that the job has not had from it yet. An outer
//! step takes that progress. When its result is merged, the progress made meanwhile stays on top.

pub(crate) mod exchange;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::state::{State, StateError};

#[derive(Debug)]
pub(crate) struct Outer {
    /// The job's weights, which have the same bits on all ranks, as has the momentum.
    pub(crate) weights: Vec<f32>,
    pub(crate) momentum: Vec<f32>,
    /// This rank's weights without its progress. They have the rounding of the program's dtypes.
    anchor: Vec<f32>,
}

/// The program's weights.
pub(crate) fn read(state: &mut dyn State) -> Result<Vec<f32>> {
    let mut weights = Vec::new();
    state.weights(&mut weights).map_err(Error::State)?;
    Ok(weights)
}

impl Outer {
    /// Begins at these weights of the program's.
    pub(crate) fn new(weights: Vec<f32>) -> Self {
        Self { momentum: vec![0.0; weights.len()], anchor: weights.clone(), weights }
    }

    fn read(&self, state: &mut dyn State) -> Result<Vec<f32>> {
        let (mut weights, before) = (Vec::with_capacity(self.weights.len()), self.weights.len());
        state.weights(&mut weights).map_err(Error::State)?;
        if weights.len() != before {
            let now = weights.len();
            return Err(Error::Usage(format!("the state had {before} weights, and now has {now}")));
        }
        Ok(weights)
    }

    /// The progress since the last call.
    pub(crate) fn take_progress(&mut self, state: &mut dyn State) -> Result<Vec<f32>> {
        let (weights, progress) = self.progress(state)?;
        self.anchor = weights;
        Ok(progress)
    }

    /// The program's weights, and the progress in them.
    pub(crate) fn progress(&self, state: &mut dyn State) -> Result<(Vec<f32>, Vec<f32>)> {
        let weights = self.read(state)?;
        let progress = weights.iter().zip(&self.anchor).map(|(now, then)| now - then).collect();
        Ok((weights, progress))
    }

    /// A step of Nesterov's method along the ranks' `mean` progress.
    pub(crate) fn step(&mut self, mean: impl Iterator<Item = f32>, config: &Config) {
        let (rate, decay) = (config.outer_lr, config.outer_momentum);
        for ((weight, momentum), mean) in self.weights.iter_mut().zip(&mut self.momentum).zip(mean)
        {
            *momentum = decay * *momentum + mean;
            *weight += rate * (mean + decay * *momentum);
        }
    }

    /// The last step goes to the mean of the ranks' weights, as nothing could correct an overshoot.
    pub(crate) fn last_step(&mut self, mean: impl Iterator<Item = f32>) {
        self.weights.iter_mut().zip(mean).for_each(|(weight, mean)| *weight += mean);
    }

    /// Gives the program the job's weights, with its progress on top.
    pub(crate) fn merge(&mut self, state: &mut dyn State) -> Result<()> {
        let (mut merged, progress) = self.progress(state)?;
        for ((merged, weight), progress) in merged.iter_mut().zip(&self.weights).zip(&progress) {
            *merged = weight + progress;
        }
        state.set_weights(&merged).map_err(Error::State)?;
        drop(merged);
        self.anchor = self.read(state)?;
        self.anchor.iter_mut().zip(progress).for_each(|(anchor, progress)| *anchor -= progress);
        Ok(())
    }

    /// Gives the program just the job's weights.
    pub(crate) fn impose(&mut self, state: &mut dyn State) -> Result<()> {
        state.set_weights(&self.weights).map_err(Error::State)?;
        self.anchor = self.read(state)?;
        Ok(())
    }
}

/// What a newcomer is sent: the program's state, and then the outer optimiser's.
pub(crate) struct WithOuter<'a>(pub(crate) &'a mut dyn State, pub(crate) &'a mut Outer);

impl State for WithOuter<'_> {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        self.0.save(bytes)?;
        self.1.weights.save(bytes)?;
        self.1.momentum.save(bytes)
    }

    fn load(&mut self, mut bytes: &[u8]) -> Result<(), StateError> {
        for floats in [&mut self.1.momentum, &mut self.1.weights] {
            let start = bytes.len().checked_sub(size_of_val(&floats[..]));
            let (rest, theirs) = bytes.split_at(start.ok_or("it lacks the job's weights")?);
            floats.load(theirs)?;
            bytes = rest;
        }
        self.0.load(bytes)
    }
}
