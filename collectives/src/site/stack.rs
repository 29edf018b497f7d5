//! What a rank answers when it is asked where it is.

use std::time::{Duration, Instant};

use super::caller::{Caller, interpreter};
use super::text::printable;

pub(crate) const MAX_STACK_BYTES: usize = 16 << 10;
const STACK_LIMIT: Duration = Duration::from_millis(250);

/// Where this process is. With no interpreter, all that is known is its `last` call.
pub(crate) fn stack(last: Option<Caller>) -> String {
    let text = match (interpreter(), last) {
        (Some(it), _) => it.stack(MAX_STACK_BYTES, Instant::now() + STACK_LIMIT),
        (None, Some(last)) => format!("its last call was at {}", last.site()),
        (None, None) => "it has made no call".into(),
    };
    printable(&text, MAX_STACK_BYTES)
}
