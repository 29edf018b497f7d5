//! SIGTERM, which is how a spot machine or a scheduler gives notice.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

static IS_GIVEN: AtomicBool = AtomicBool::new(false);
static OWNER: AtomicI32 = AtomicI32::new(0);

pub(crate) fn is_given() -> bool {
    IS_GIVEN.load(Relaxed)
}

/// Catches the signal while it lives.
#[derive(Debug)]
pub(crate) struct Catch(());

impl Catch {
    /// `None` if the program handles or ignores the signal itself.
    pub(crate) fn new() -> Option<Self> {
        OWNER.store(std::process::id() as i32, Relaxed);
        replace(libc::SIG_DFL, handler()).then(|| Self(()))
    }
}

impl Drop for Catch {
    fn drop(&mut self) {
        replace(handler(), libc::SIG_DFL);
    }
}

fn handler() -> libc::sighandler_t {
    extern "C" fn handle(signal: c_int) {
        // SAFETY: all three calls are async-signal-safe.
        unsafe {
            // A forked child has no step to finish.
            if libc::getpid() != OWNER.load(Relaxed) {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
        IS_GIVEN.store(true, Relaxed);
    }
    handle as extern "C" fn(c_int) as libc::sighandler_t
}

/// Installs `new` if `old` is installed, and says whether it was.
fn replace(old: libc::sighandler_t, new: libc::sighandler_t) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and `new` is the default or `handler`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, ptr::null(), &mut action);
        let is_old = action.sa_sigaction == old;
        (action.sa_sigaction, action.sa_flags) = (new, libc::SA_RESTART);
        is_old && libc::sigaction(libc::SIGTERM, &action, ptr::null_mut()) == 0
    }
}
