//! Variables that do nothing unless the program makes a call, and whether it has.

use std::fmt::Arguments;
use std::time::Duration;

use crate::table::OPT_IN;
use crate::value::Variable;

/// A program may load a model between joining its job and making the call.
const GRACE: Duration = Duration::from_secs(30);

/// Warns, once, of each variable that is set, needs a call by the program, and has not been read.
pub fn warn_of_unread(warn: fn(Arguments<'_>)) {
    for (variable, advice) in OPT_IN {
        if is_waiting(variable) && variable.note_read() {
            warn(format_args!("{variable} is set, but {advice}"));
        }
    }
}

/// The same in 30 s, for a program that may run for days.
pub fn warn_of_unread_later(warn: fn(Arguments<'_>)) {
    if OPT_IN.iter().any(|(variable, _)| is_waiting(*variable)) {
        let _it_also_warns_at_the_end = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(GRACE);
            warn_of_unread(warn);
        });
    }
}

fn is_waiting(variable: Variable) -> bool {
    !variable.is_read() && variable.peek().unless_off().os_str().is_some()
}
