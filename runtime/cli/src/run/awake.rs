//! A clock that stands still while this process is suspended, so that a pause uses up no deadline.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(250);
/// A longer gap between two readings was a suspension, and counts as this much.
const LONGEST_GAP: Duration = Duration::from_millis(500);

static CLOCK: LazyLock<Mutex<(Instant, Duration)>> =
    LazyLock::new(|| Mutex::new((Instant::now(), Duration::ZERO)));

/// Keeps the clock going between the readings of others.
pub fn start() -> std::io::Result<()> {
    let tick = || {
        loop {
            now();
            thread::sleep(TICK);
        }
    };
    thread::Builder::new().name("clock".into()).spawn(tick).map(drop)
}

pub fn now() -> Duration {
    let mut clock = CLOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let reading = Instant::now();
    *clock = (reading, clock.1 + (reading - clock.0).min(LONGEST_GAP));
    clock.1
}

/// How long ago `then` was.
pub fn since(then: Duration) -> Duration {
    now().saturating_sub(then)
}
