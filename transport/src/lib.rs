#![doc = include_str!("../README.md")]

pub mod launch;
pub mod mailbox;
pub mod mesh;
pub mod net;
pub mod rendezvous;
pub mod shm;
pub mod store;
mod sys;
