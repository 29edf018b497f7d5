//! Keeps the process from exiting under a thread that is freeing a communicator.
//!
//! NCCL and CUDA tear themselves down in exit handlers, and a call that is under way may then crash.

use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};
use rankwise_transport::mesh::Birth;

use crate::device::call_at_exit;
use crate::lock;

/// One whose graphs the program never drops is never freed.
const EXIT_LIMIT: Duration = Duration::from_secs(2);

struct Entry {
    birth: Birth,
    is_due: Box<dyn Fn() -> bool + Send>,
    gone: Receiver<()>,
}

static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// Has the exit wait until `gone` disconnects, if the freeing `is_due` by then. NCCL must have been
/// started, so that its own handlers run later.
pub(super) fn await_at_exit(gone: Receiver<()>, is_due: impl Fn() -> bool + Send + 'static) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| call_at_exit(at_exit));
    let mut entries = lock(&ENTRIES);
    entries.retain(|it| it.gone.try_recv() != Err(TryRecvError::Disconnected));
    entries.push(Entry { birth: Birth::now(), is_due: Box::new(is_due), gone });
}

extern "C" fn at_exit() {
    // In a forked child, its holder is gone.
    let Ok(entries) = ENTRIES.try_lock() else { return };
    let deadline = Instant::now() + EXIT_LIMIT;
    for entry in entries.iter().filter(|it| !it.birth.is_inherited() && (it.is_due)()) {
        let _freed_or_given_up = entry.gone.recv_deadline(deadline);
    }
}
