//! Exit statuses, and errors as they reach the user.

use std::fmt;
use std::io::{self, Write};

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const BAD_USAGE: u8 = 2;

/// What a shell reports for a process that this signal killed.
pub fn of_signal(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(FAILURE)
}

/// Arguments that parse but can't work.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Prints the error and returns its exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    // A reader that has seen enough, such as `head`, wants no complaint.
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return of_signal(libc::SIGPIPE);
    }
    // One write, so that the messages of several ranks don't mix.
    let _ = io::stderr().write_all(format!("rankwise: {error:#}\n").as_bytes());
    if error.is::<Usage>() { BAD_USAGE } else { FAILURE }
}
