//! Warnings that reach the user whether or not the program logs.

use std::io::Write;

/// Logs what a user must not miss, on standard error if the program has no logger.
pub fn warn(message: std::fmt::Arguments<'_>) {
    if log::max_level() == log::LevelFilter::Off {
        // One write, so that ranks' lines don't mingle.
        let line = format!("rankwise: {message}\n");
        let _nowhere_else_to_say_it = std::io::stderr().write_all(line.as_bytes());
    } else {
        log::warn!("{message}");
    }
}
