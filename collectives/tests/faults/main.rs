//! What happens when ranks die, freeze, lag or disagree, shown with real processes.

mod harness;
#[path = "../support/processes.rs"]
mod processes;
