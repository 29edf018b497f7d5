//! Keeps NCCL off the network in a job that has only one host.
//!
//! NCCL's sockets are open to anyone who can reach them. It takes their interface from a variable
//! alone, which it reads once in a process.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
const SETTING: &CStr = c"NCCL_SOCKET_IFNAME=lo";

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Says whether NCCL can serve a group that `spans_hosts`. The first call is for a job that may be
/// `on_one_host`, and decides for the process.
pub(super) fn confine(on_one_host: bool, spans_hosts: bool) -> Result<(), String> {
    static IS_CONFINED: OnceLock<bool> = OnceLock::new();
    let is_confined = *IS_CONFINED.get_or_init(|| {
        let is_due = on_one_host && std::env::var_os(VARIABLE).is_none_or(|it| it.is_empty());
        is_due.then(add_setting).is_some()
    });
    if is_confined && spans_hosts {
        return Err(format!(
            "it began on one host, and so on loopback; set {VARIABLE} to span hosts"
        ));
    }
    Ok(())
}

/// `setenv` may free the list of variables while another thread reads it. This leaves it in place.
fn add_setting() {
    // SAFETY: the list is null or ends with null, and whoever changes it must see to it that nobody
    // reads it meanwhile. The new one is never freed.
    unsafe {
        let old = environ.load(Ordering::Acquire);
        let entries =
            (0..).map_while(|at| old.wrapping_add(at).as_ref().filter(|it| !it.is_null()));
        let new =
            Vec::from_iter([SETTING.as_ptr()].iter().chain(entries).chain(&[null()]).copied());
        environ.store(new.leak().as_mut_ptr(), Ordering::Release);
    }
}
