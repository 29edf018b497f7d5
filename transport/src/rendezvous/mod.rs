//! How the ranks of a job find each other, and agree that they are one job.
//!
//! Rank 0 *leads* an *attempt*, named by a fresh random number, and the others *follow*. In each
//! of two rounds the followers append *entries* to the attempt's log in the store, and the leader
//! publishes a *verdict*. The first round settles who is on which host. The second shares where
//! each rank listens, which depends on the first.
//!
//! A store may hold any number of old attempts. A follower believes only a verdict that names its
//! own random id, and otherwise waits for the next attempt.
//!
//! Jobs with different names or secrets have different keys, so they share a store undisturbed.
//! Among ranks with the same keys, the leader turns away those of another scheduler's job and,
//! where there is no token, those of another user of its host.

mod address;
mod admission;
mod attempt;
mod config;
mod env;
mod error;
mod follower;
mod join;
mod leader;
mod participant;
mod progress;
mod record;
mod roster;
mod secret;
#[cfg(test)]
mod tests;
mod waiters;

pub use config::{Config, MAX_FIELD_BYTES, MAX_RANKS};
pub use env::{from_env, from_launch};
pub use error::{Claimant, RendezvousError};
pub use join::from_store;
pub use roster::{Member, Roster};
