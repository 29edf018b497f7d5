//! Elastic jobs of real processes. Each checks every step against the undisturbed job's.

mod checkpoints;
mod collectives;
mod deaths;
mod gradients;
mod joins;
mod trainer;
