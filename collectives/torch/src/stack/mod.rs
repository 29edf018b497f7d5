//! Tells the library which line of Python has made a call, and where the program is.
//!
//! Both read the interpreter's frames straight from memory. PyTorch enters the backend without the
//! GIL, which can take milliseconds to get back, and a rank that hangs may hold it for ever.
//! Having `faulthandler` dump the stack would take a signal, which interrupts system calls.
//!
//! The frames' layout is found at import, and is used only if it gives the stack that Python
//! reports. A thread reads its own frames with plain loads. It reads another's through a pipe,
//! where a stale address is an error and no crash.

mod discovery;
mod frames;
mod layout;
mod libraries;
mod lines;
mod memory;
mod sites;
mod threads;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use frames::Reader;
use layout::Layout;
use libraries::Libraries;
use memory::{Checked, OwnThread};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use rankwise_collectives::site::{self, Caller, Interpreter};
use sites::Found;

/// The address of the main thread's state.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);

struct Cpython {
    /// `None` in an interpreter whose frames are not understood.
    layout: Option<Layout>,
    libraries: Libraries,
    unknown: Option<Caller>,
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    static CPYTHON: OnceLock<Cpython> = OnceLock::new();
    let py = module.py();
    let (layout, libraries) = (Layout::discover(py).ok().flatten(), Libraries::find(py));
    let unknown = Caller::at("<unknown>", 0);
    site::set_interpreter(CPYTHON.get_or_init(|| Cpython { layout, libraries, unknown }));
    find_main_thread();
    let find_again = wrap_pyfunction!(find_main_thread, module)?;
    let hooks = [("after_in_child", find_again)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks)).map(drop)
}

#[pyfunction]
fn find_main_thread() {
    let oldest = Checked::new().map(|memory| threads::oldest(&memory, memory::thread_state()));
    MAIN_THREAD.store(oldest.unwrap_or(memory::thread_state()), Ordering::Relaxed);
}

impl Cpython {
    fn find_caller(&self, layout: &Layout) -> Option<Caller> {
        let (thread, main) = (memory::thread_state(), MAIN_THREAD.load(Ordering::Relaxed));
        let look_at = |thread| {
            let memory = &Checked::new().ok()?;
            sites::find_again(Reader { layout, memory }, &self.libraries, thread)
        };
        let found = match OwnThread::new() {
            Some(memory) => {
                sites::find(Reader { layout, memory: &memory }, &self.libraries, thread)
            }
            None => look_at(thread),
        };
        match found {
            Some(Found { caller, is_own: true, .. }) => Some(caller),
            _ if thread == main => Some(found?.caller),
            // Autograd's threads, and those that run futures' callbacks, work for the main thread.
            _ => Some(look_at(main).or(found)?.caller),
        }
    }
}

impl Interpreter for Cpython {
    fn caller(&self) -> Option<Caller> {
        self.layout.as_ref().and_then(|layout| self.find_caller(layout)).or(self.unknown)
    }

    fn stack(&self, max_bytes: usize, deadline: Instant) -> String {
        match (&self.layout, &Checked::new()) {
            (None, _) => "rankwise cannot read the frames of this version of Python".into(),
            (_, Err(error)) => format!("cannot make a pipe to read Python's frames with: {error}"),
            (Some(layout), Ok(memory)) => {
                let main = MAIN_THREAD.load(Ordering::Relaxed);
                let reader = Reader { layout, memory };
                threads::describe(reader, &self.libraries, main, max_bytes, deadline)
            }
        }
    }
}
