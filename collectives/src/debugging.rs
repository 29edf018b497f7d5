//! What `rankwise-debugger` needs of a job: a way to pause and stop it, and to speak to its user.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankwise_settings::{Variable, debugger};

use crate::Brake;
pub use crate::health::Claim;

/// These do nothing unless the program attaches a debugger, which this crate can't do.
const REQUESTS: [Variable; 2] = [debugger::SERVER, debugger::WATCH];
/// A program may load a model between joining its job and attaching.
const GRACE: Duration = Duration::from_secs(30);

static IS_SETTLED: AtomicBool = AtomicBool::new(false);
static LAUNCHED: Mutex<Option<Brake>> = Mutex::new(None);

/// The brake of the last group that this process formed from its launcher's variables.
pub fn launched() -> Option<Brake> {
    crate::lock(&LAUNCHED).clone()
}

pub(crate) fn note_launched(world: &crate::ProcessGroup) {
    *crate::lock(&LAUNCHED) = Some(world.brake());
}

/// Says that this process has acted on `RANKWISE_DEBUGGER` and `RANKWISE_WATCH`.
pub fn note_attached() {
    IS_SETTLED.store(true, Ordering::Relaxed);
}

/// Warns, once in a process, if one of those variables is set and nothing has acted on it.
pub fn warn_if_unattached() {
    if let Some(name) = open_request()
        && !IS_SETTLED.swap(true, Ordering::Relaxed)
    {
        warn(format_args!(
            "{name} is set, but this program has not attached a debugger, so nothing is watched. \
             It must call rankwise_debugger::attach on its session, or report to a Probe"
        ));
    }
}

/// For a job that may run for days, and never make a session.
pub(crate) fn warn_later_if_unattached() {
    if open_request().is_some() {
        let _it_also_warns_at_the_end = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(GRACE);
            warn_if_unattached();
        });
    }
}

fn open_request() -> Option<Variable> {
    let is_set = |variable: &Variable| variable.read().unless_off().os_str().is_some();
    REQUESTS.into_iter().filter(|_| !IS_SETTLED.load(Ordering::Relaxed)).find(is_set)
}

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
