//! Compiles the C++ backend for a PyTorch that the wheel has no library for.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rankwise_jit::native::{self, Cache, CacheOptions, Compiler, Language};

use crate::exit;

/// How long to wait for another rank that is compiling, before compiling too.
const MAX_WAIT: Duration = Duration::from_secs(15 * 60);
const POLL: Duration = Duration::from_millis(100);

fn cache() -> native::Result<Cache> {
    let mut options = CacheOptions::from_env()?;
    options.max_wait = MAX_WAIT;
    match Cache::from_env()?.folder() {
        Some(folder) => Cache::open(folder, options),
        None => Ok(Cache::disabled(options)),
    }
}

/// Loads what `source` compiles to. The one process that compiles it prints `notice`.
#[pyfunction]
pub(super) fn compile_and_load(
    py: Python<'_>,
    source: String,
    flags: Vec<OsString>,
    notice: &str,
) -> PyResult<()> {
    let failure = |error: native::Error| PyRuntimeError::new_err(error.to_string());
    let compiler = Compiler::from_env(Language::Cpp).map_err(failure)?.flags(flags);
    let cache = Arc::new(cache().map_err(failure)?);
    let (sender, mut loaded) = mpsc::channel();
    let loading = cache.clone();
    // On a thread, so that this one can heed Ctrl-C.
    thread::Builder::new().spawn(move || {
        // SAFETY: the source is this package's, and only registers operators when it is loaded.
        let library = unsafe { loading.load(&compiler, &source) };
        // PyTorch keeps pointers into it.
        let _the_caller_was_interrupted = sender.send(library.map(std::mem::forget));
    })?;
    let mut notice = Some(notice);
    loop {
        let loaded = &mut loaded;
        match py.detach(move || loaded.recv_timeout(POLL)) {
            Ok(result) => return result.map_err(failure),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(error) => return Err(PyRuntimeError::new_err(error.to_string())),
        }
        notice.take_if(|_| cache.stats().compilations > 0).into_iter().for_each(exit::say);
    }
}
