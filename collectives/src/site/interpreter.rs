//! The hook by which a binding for another language supplies sites and stacks.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::{Caller, printable};

pub(crate) const MAX_STACK_BYTES: usize = 16 << 10;
const STACK_LIMIT: Duration = Duration::from_millis(100);

static INTERPRETER: OnceLock<&'static dyn Interpreter> = OnceLock::new();

/// What runs the user's code, in a process where that is not Rust.
pub trait Interpreter: Sync {
    /// The line of the user's code for which this thread is making a call. Every call asks.
    fn caller(&self) -> Option<Caller>;

    /// Where the program is now, in at most `max_bytes` of text, or else why that is not known.
    ///
    /// The thread that answers other ranks asks, while the program may be stuck with any lock held.
    /// So this must take none of them, must not call a group, and must return by `deadline`.
    fn stack(&self, max_bytes: usize, deadline: Instant) -> String;
}

/// Has all groups of this process ask `interpreter`. Only the first counts.
pub fn set_interpreter(interpreter: &'static dyn Interpreter) {
    INTERPRETER.get_or_init(|| interpreter);
}

#[inline]
pub(super) fn interpreter() -> Option<&'static dyn Interpreter> {
    INTERPRETER.get().copied()
}

/// Where this process is. With no interpreter, all that is known is its `last` call.
pub(crate) fn stack(last: Option<Caller>) -> String {
    let text = match (interpreter(), last) {
        (Some(it), _) => it.stack(MAX_STACK_BYTES, Instant::now() + STACK_LIMIT),
        (None, Some(last)) => format!("its last call was at {}", last.site()),
        (None, None) => "it has made no call".into(),
    };
    printable(&text, MAX_STACK_BYTES)
}
