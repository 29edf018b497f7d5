//! A group's dealings with the error log, which see to it that no error passes in silence.

use std::io::Write;
use std::sync::atomic::Ordering;

use super::error_log::UnseenError;
use super::handle::Health;
use crate::Error;

impl Health {
    /// Notes the error of an operation that nobody may ever wait for.
    pub(crate) fn note_unseen(&self, error: &Error) -> Option<UnseenError> {
        self.errors.enter(self.id, error)
    }

    /// Notes that a call returns `error` to the program.
    #[cold]
    pub(crate) fn note_shown(&self, error: &Error) {
        if error.failure().is_some() {
            self.note_failure_known();
        }
    }

    /// Notes that the program knows of the group's failure, having seen or caused it.
    pub(crate) fn note_failure_known(&self) {
        self.errors.see_failure(self.id);
    }

    /// Notes that the program has shrunk the group to these world ranks.
    pub(crate) fn note_survivors(&self, survivors: &[usize]) {
        let culprits = self.with(|it| it.fault().map_or(Vec::new(), |fault| fault.ranks.clone()));
        let left_out = self.members.iter().copied().filter(|rank| !survivors.contains(rank));
        self.errors.note_recovery(&culprits, left_out.collect());
    }

    /// A collective that succeeds shows that the program has got over the failures that it has seen.
    #[inline]
    pub(super) fn note_success(&self) {
        let seen = self.errors.failures_seen();
        if seen != self.failures_outlived.load(Ordering::Relaxed) {
            self.outlive(seen);
        }
    }

    #[cold]
    fn outlive(&self, seen: u64) {
        self.failures_outlived.store(seen, Ordering::Relaxed);
        // A rank that only sends can succeed though its peers are dead.
        if !self.has_failed() && self.with(|it| it.casualties().next().is_none()) {
            self.errors.note_success(&self.members);
        }
    }

    /// What `close` returns, given how the group ended.
    pub(crate) fn account_for_close(&self, ended: Result<(), Error>) -> Result<(), Error> {
        let (_, refusals) = self.errors.unseen(self.id);
        self.errors.see_all(self.id);
        let Some((error, count)) = refusals else { return ended };
        // Only one error can be returned.
        if ended.is_err() || count > 1 {
            complain_of_refusals(&error, count);
        }
        ended.and(Err(error))
    }

    /// Says what the program has not seen. The launcher knows it already.
    pub(crate) fn account_for_drop(&self, ended: Result<(), Error>) {
        let (is_unseen, refusals) = self.errors.unseen(self.id);
        if let Some((error, count)) = refusals {
            complain_of_refusals(&error, count);
        }
        if let (Err(error), true) = (ended, is_unseen) {
            complain(&format!("a group was dropped with a failure that no call returned: {error}"));
        }
    }
}

fn complain_of_refusals(first: &Error, count: usize) {
    complain(&match count {
        1 => format!("an operation that nobody waited for has failed: {first}"),
        _ => format!("{count} operations that nobody waited for have failed, the first: {first}"),
    });
}

/// No logger's filter may swallow this.
pub(super) fn complain(message: &str) {
    if log::log_enabled!(log::Level::Error) {
        log::error!("{message}");
    } else {
        // One write, so that ranks' lines don't mingle.
        let line = format!("rankwise: {message}\n");
        let _nowhere_else_to_say_it = std::io::stderr().write_all(line.as_bytes());
    }
}
