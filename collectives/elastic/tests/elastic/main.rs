//! Elastic jobs of real processes. Each checks every step against the undisturbed job's.

mod bowl;
mod checkpoints;
mod collectives;
mod compression;
mod deaths;
mod gradients;
mod joins;
mod local_steps;
mod trainer;
