//! What becomes of groups that are still open when the process ends.
//!
//! Exit handlers and destructors may make a last call, so the groups are closed only once Python
//! has gone. The exit status is known by then too.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use rankwise_debugger::Debugger;
use rankwise_transport::mesh::Birth;

use crate::group::{self, Closed, GRACE};
use crate::sync::lock;

/// How long an ending group or process waits for the callbacks of futures.
pub(crate) const CALLBACK_GRACE: Duration = Duration::from_secs(10);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static OPERATIONS: AtomicUsize = AtomicUsize::new(0);
static CALLBACKS: AtomicUsize = AtomicUsize::new(0);
static HAS_MISSED_ERROR: AtomicBool = AtomicBool::new(false);
static DEBUGGER: Mutex<Option<Debugger>> = Mutex::new(None);

unsafe extern "C" {
    /// `atexit`, with the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(close_groups, module)?)?;
    let py = module.py();
    let hooks = [("after_in_child", wrap_pyfunction!(forget_parent, module)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks))?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(begin, module)?,)).map(drop)
}

/// A forked child neither waits nor answers for its parent's operations.
#[pyfunction]
fn forget_parent() {
    OPERATIONS.store(0, Ordering::SeqCst);
    CALLBACKS.store(0, Ordering::SeqCst);
    HAS_MISSED_ERROR.store(false, Ordering::Relaxed);
}

/// Whether Python is about to go, after which no other thread may take the GIL.
pub(crate) fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::SeqCst)
}

/// Keeps Python from going while it lives, for a limited time.
#[derive(Debug)]
pub(crate) struct Delay(&'static AtomicUsize, Birth);

impl Delay {
    /// For an operation whose callback will need Python.
    pub(crate) fn for_operation() -> Self {
        Self::new(&OPERATIONS)
    }

    pub(crate) fn for_callback() -> Self {
        Self::new(&CALLBACKS)
    }

    fn new(count: &'static AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count, Birth::now())
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            self.0.fetch_sub(1, Ordering::SeqCst);
        }
    }
}

/// Keeps a debugger beyond Python's end, so that its server learns how the process has ended.
pub(crate) fn close_last(debugger: Debugger) {
    *lock(&DEBUGGER) = Some(debugger);
}

/// A forked child may have a copy of its parent's, which says nothing.
fn close_debugger(failure: Option<&str>) {
    if let Some(debugger) = DEBUGGER.try_lock().ok().and_then(|mut it| it.take()) {
        debugger.close(failure);
    }
}

/// Prints a line. It is one write, so that ranks' lines don't mingle.
pub(crate) fn say(message: impl std::fmt::Display) {
    let line = format!("rankwise: {message}\n");
    let _nowhere_else_to_say_it = std::io::stderr().write_all(line.as_bytes());
}

/// Reports what closing a group showed, where no exception can. A loss makes the exit status 1.
pub(crate) fn report(closed: Closed) {
    match closed {
        Closed::Well => {}
        Closed::AfterFailure(error) => say(format_args!("the group had failed: {error}")),
        Closed::WithLoss(error) => {
            say(format_args!("an operation that nobody waited for has failed: {error}"));
            HAS_MISSED_ERROR.store(true, Ordering::Relaxed);
        }
    }
}

/// The exception that this thread is handling or that has ended the program, as its last line.
pub(crate) fn current_error(py: Python<'_>) -> Option<String> {
    let sys = py.import("sys").ok()?;
    let handled = sys.call_method0("exc_info").and_then(|it| it.get_item(1)).ok()?;
    if handled.is_none() { uncaught(&sys) } else { describe(&handled) }
}

fn uncaught(sys: &Bound<'_, PyModule>) -> Option<String> {
    // At a prompt, an exception ends nothing.
    let is_interactive = sys.hasattr("ps1").ok()?;
    describe(&sys.getattr("last_value").ok().filter(|_| !is_interactive)?)
}

pub(crate) fn describe(exception: &Bound<'_, PyAny>) -> Option<String> {
    let is_success = exception.is_instance_of::<PySystemExit>()
        && !exception.getattr("code").and_then(|code| code.is_truthy()).ok()?;
    if is_success {
        return None;
    }
    let kind = exception.get_type().qualname().ok()?;
    Some(match exception.str().map(|text| text.to_string_lossy().into_owned()) {
        Ok(text) if !text.is_empty() => format!("{kind}: {text}"),
        _ => kind.to_string(),
    })
}

/// Python's exit handler.
#[pyfunction]
fn begin(py: Python<'_>) -> PyResult<()> {
    if HAS_BEGUN.swap(true, Ordering::SeqCst) {
        return Ok(());
    }
    let (error, open) = (uncaught(&py.import("sys")?), group::all_open());
    py.detach(|| {
        if let Some(error) = error {
            // After Ctrl-C, Python ends by the signal, and runs no later handler.
            close_debugger(Some(&error));
            open.iter().for_each(|group| group.abort(&error));
        }
        let start = Instant::now();
        let delays = |(count, limit): &(&AtomicUsize, Duration)| {
            count.load(Ordering::SeqCst) > 0 && start.elapsed() < *limit
        };
        while [(&OPERATIONS, GRACE), (&CALLBACKS, CALLBACK_GRACE)].iter().any(delays) {
            thread::sleep(Duration::from_millis(1));
        }
    });
    // Registered last, it runs before CUDA and PyTorch are torn down.
    // SAFETY: Python never unloads an extension, so the handler outlives the call.
    unsafe { on_exit(finish, ptr::null_mut()) };
    Ok(())
}

/// Both handlers, for a process that is about to leave without them.
#[pyfunction]
fn close_groups(py: Python<'_>, status: c_int) -> PyResult<()> {
    begin(py)?;
    py.detach(|| finish(status, ptr::null_mut()));
    Ok(())
}

extern "C" fn finish(status: c_int, _: *mut c_void) {
    let open = group::all_open();
    if status != 0 {
        let reason = format!("it exited with status {status}");
        close_debugger(Some(&reason));
        open.iter().for_each(|group| group.abort(&reason));
    }
    open.iter().rev().for_each(|group| report(group.interpret(group.close(None))));
    let has_missed_error = HAS_MISSED_ERROR.load(Ordering::Relaxed);
    close_debugger(has_missed_error.then_some("an operation that nobody waited for has failed"));
    if status == 0 && has_missed_error {
        // SAFETY: both take no memory of ours. `exit` cannot be called from its own handler.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(1);
        }
    }
}
