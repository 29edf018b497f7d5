//! The services by which a launcher passes a few bytes from rank 0 to the others.

use std::ffi::CStr;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::{LaunchError, pmi};
use crate::net::time_left;
use crate::sys;

/// The launcher's daemon on this host knows the job's size, and need ask nobody.
const SIZE_PATIENCE: Duration = Duration::from_secs(60);

/// A launcher's service for passing a few bytes between ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Messenger {
    /// PMI-1, on this inherited descriptor.
    Pmi(i32),
    /// PMIx, through the launcher's own library.
    Pmix,
}

impl fmt::Display for Messenger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Pmix { "PMIx" } else { "PMI" })
    }
}

impl Messenger {
    /// Passes rank 0's `text` to all ranks, each of which must call this, and with PMI only once.
    /// With PMIx, a later call or program gets the first text on the same `topic`.
    /// `meanwhile` is called during the wait, and returns when to be called again.
    pub(crate) fn broadcast(
        &self,
        topic: &'static CStr,
        text: String,
        deadline: Instant,
        meanwhile: impl Fn() -> Instant,
    ) -> Result<String, LaunchError> {
        let exchange = match *self {
            Self::Pmi(descriptor) => apart(move || {
                let socket = sys::launcher::inherited_socket(descriptor)?;
                pmi::broadcast(&socket.into(), Some(text).filter(|it| !it.is_empty()), deadline)
            }),
            Self::Pmix => apart(move || sys::launcher::pmix_broadcast(topic, &text)),
        };
        let outcome = exchange.and_then(|answer| {
            loop {
                match answer.recv_timeout(time_left(meanwhile().min(deadline))) {
                    Ok(outcome) => return outcome,
                    Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                    Err(_) => return Err(io::ErrorKind::TimedOut.into()),
                }
            }
        });
        outcome.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => LaunchError::MessengerTimeout(self.clone()),
            _ => LaunchError::Messenger { messenger: self.clone(), reason: error.to_string() },
        })
    }
}

/// The number of ranks in this process's PMIx job, and on its host.
pub(super) fn pmix_sizes() -> Result<[usize; 2], String> {
    static SIZES: OnceLock<Result<[usize; 2], String>> = OnceLock::new();
    let ask = || {
        let answer = apart(sys::launcher::pmix_sizes)?;
        answer.recv_timeout(SIZE_PATIENCE).map_err(|_| io::ErrorKind::TimedOut)?
    };
    SIZES.get_or_init(|| ask().map_err(|error: io::Error| error.to_string())).clone()
}

/// PMIx's calls block without limit, so they run on a thread that can be left behind.
fn apart<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<mpsc::Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    let builder = std::thread::Builder::new().name("rankwise-pmi".into());
    builder.spawn(move || _ = sender.send(call()))?;
    Ok(receiver)
}
