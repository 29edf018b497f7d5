//! Deadlines, and pauses and reads that keep to them.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// The moment `timeout` from now. A timeout over 30 years counts as 30 years, so that
/// `Duration::MAX` is safe.
pub fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(FOREVER)
}

pub(crate) fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Pauses that grow by half each time, up to a limit.
#[derive(Debug)]
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// The length of the next pause, or `None` once the deadline has passed.
    pub(crate) fn next(&mut self, deadline: Instant) -> Option<Duration> {
        let pause = self.next.min(time_left(deadline));
        self.next = (self.next * 3 / 2).min(self.longest);
        (!pause.is_zero()).then_some(pause)
    }

    /// Sleeps, or returns false once the deadline has passed.
    pub(crate) fn pause(&mut self, deadline: Instant) -> bool {
        self.next(deadline).map(std::thread::sleep).is_some()
    }
}

/// A blocking stream whose calls fail with `TimedOut` at one deadline. A plain socket timeout
/// would start again with every byte and every signal.
#[derive(Debug)]
pub(crate) struct Timed<'a>(pub(crate) &'a TcpStream, pub(crate) Instant);

impl Timed<'_> {
    fn run<T>(&self, call: impl FnOnce(Option<Duration>) -> io::Result<T>) -> io::Result<T> {
        // Zero is not a valid socket timeout, and data that is ready should still be taken.
        let left = time_left(self.1).max(Duration::from_micros(1));
        call(Some(left)).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let mut stream = self.0;
        self.run(|left| stream.set_read_timeout(left).and_then(|()| stream.read(room)))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut stream = self.0;
        self.run(|left| stream.set_write_timeout(left).and_then(|()| stream.write(bytes)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
