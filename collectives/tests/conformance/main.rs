//! What a healthy process group does: every operation against a serial reference, and the rest of
//! its interface.

mod cluster;
mod huge;
mod numbers;
mod operations;
#[path = "../support/processes.rs"]
mod processes;
