//! Turning off the library's telemetry, which only a variable can do before it starts.
//!
//! `setenv` may free the list of variables while C code on another thread reads it. So this
//! publishes a new list, as POSIX lets a program do, and leaves the old one as it is for good.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, ptr};

const NAME: &str = "ORT_DISABLE_TELEMETRY";

type List = *mut *const c_char;

// SAFETY: C declares it as `char **`, which has this layout.
unsafe extern "C" {
    safe static environ: AtomicPtr<*const c_char>;
}

pub(super) fn turn_off() {
    if env::var_os(NAME).is_some_and(|value| value == "1") {
        return;
    }
    let prefix = format!("{NAME}=");
    let old = entries(environ.load(Ordering::Acquire));
    let kept = old.iter().filter(|entry| !entry.to_bytes().starts_with(prefix.as_bytes()));
    // A constant would be gone once a shared library that holds this crate is unloaded.
    let entry = format!("{prefix}1\0").leak().as_ptr().cast();
    let new = kept.map(|entry| entry.as_ptr()).chain([entry, ptr::null()]);
    environ.store(Vec::from_iter(new).leak().as_mut_ptr(), Ordering::Release);
}

/// `list` is a value of `environ`.
fn entries<'a>(list: List) -> Vec<&'a CStr> {
    // SAFETY: the list is null, or holds C strings and then null. Whoever changes variables must
    // see to it that no thread reads them meanwhile, so this is as safe as `getenv`.
    let entry = |at| unsafe {
        let entry = *list.as_ref().map(|_| list.add(at))?;
        (!entry.is_null()).then(|| CStr::from_ptr(entry))
    };
    (0..).map_while(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_reading_the_variables_keeps_a_whole_list() {
        let held = environ.load(Ordering::Acquire);
        let before = entries(held);
        turn_off();
        assert_eq!(entries(held), before);
        assert_eq!(env::var(NAME).unwrap(), "1");
        let after = entries(environ.load(Ordering::Acquire));
        let is_ours = |entry: &CStr| entry.to_bytes().starts_with(NAME.as_bytes());
        assert!(before.iter().all(|entry| is_ours(entry) || after.contains(entry)));
    }
}
