//! The exit status of a process that has computed on the output of a failed operation.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use super::ledger::Ledger;

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

pub(crate) fn call_at_exit(handler: extern "C" fn()) {
    atexit(handler);
}

/// Ends the process with status 1 if it has never been shown one of the ledger's failures.
pub(super) fn fail_if_unseen(ledger: &Ledger) {
    let mut is_unseen = false;
    ledger.settle(u64::MAX);
    ledger.for_each_loss(|loss| {
        loss.complain();
        is_unseen = true;
    });
    if is_unseen {
        // SAFETY: null stands for every stream.
        unsafe { fflush(std::ptr::null_mut()) };
        // `exit` cannot be called from its own handler.
        _exit(1);
    }
}
