//! A failure whose operation's output a stream has gone on with.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::error_log::ErrorLog;
use super::handle::Health;
use crate::Cause;
use crate::membership::Fault;

#[derive(Debug)]
pub(crate) struct Loss {
    fault: Fault,
    /// The group that has failed, and then those that it has taken with it, with their jobs' logs.
    groups: Vec<(Arc<ErrorLog>, u64)>,
}

impl Health {
    /// Returns the loss if it is news, both to this group and to the program.
    pub(crate) fn note_spoiled_stream(&self) -> Option<Loss> {
        let fault = self.with(|it| it.fault().cloned())?;
        let is_first = !self.has_spoiled_a_stream.swap(true, Ordering::SeqCst);
        let loss = Loss { fault, groups: vec![(self.errors.clone(), self.id)] };
        (is_first && !loss.is_seen()).then_some(loss)
    }

    pub(crate) fn has_spoiled_a_stream(&self) -> bool {
        self.has_spoiled_a_stream.load(Ordering::SeqCst)
    }
}

impl Loss {
    /// Whether the program has been shown it, by any of the groups.
    pub(crate) fn is_seen(&self) -> bool {
        self.groups.iter().any(|(errors, group)| !errors.unseen(*group).0)
    }

    /// Fails another group with it.
    pub(crate) fn pass_to(&mut self, health: &Health) {
        if health.has_failed() {
            return;
        } else if Arc::ptr_eq(&self.groups[0].0, &health.errors) {
            health.declare(self.fault.clone());
        } else {
            // Its ranks have other numbers.
            let action = format_args!("has gone on with bad data, since in another job {self}");
            health.blame_self(Cause::Aborted, action);
        }
        if health.errors.unseen(health.id).0 {
            self.groups.push((health.errors.clone(), health.id));
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn complain(&self) {
        super::unseen::complain(&format!("an operation that nobody waited for has failed: {self}"));
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fault.account)
    }
}
