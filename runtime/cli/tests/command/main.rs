//! The `rankwise` command, run as a user runs it.

mod bench;
mod debug;
mod doctor;
mod elastic;
mod nodes;
mod outer;
mod output;
mod pinning;
mod readme;
mod run;
mod status;
mod stopping;
mod support;
mod training;
mod verdicts;
