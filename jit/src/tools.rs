//! What a `Jit` shares with its kernels.

use std::sync::OnceLock;

use crate::Result;
use crate::cpu::Pool;
use crate::native::{Cache, Compiler};

/// What kernels need for as long as they live.
#[derive(Debug)]
pub(crate) struct Tools {
    pub compiler: Option<Compiler>,
    pub pool: Pool,
    pub cache: OnceLock<Cache>,
}

impl Tools {
    /// The default one is opened only when there is something to compile.
    pub fn cache(&self) -> Result<&Cache> {
        once(&self.cache, || Ok(Cache::from_env()?))
    }
}

/// Fills a cell unless it is full. A failure leaves it empty, and racing threads may each `make`.
pub(crate) fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
