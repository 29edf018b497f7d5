//! Compiles, caches and loads any C or C++.
//!
//! ```
//! use rankwise_jit::native::{Cache, Compiler, Language, Template};
//!
//! let template = Template::new("int scale(int x) { return ${factor} * x; }");
//! let source = template.render(&[("factor", &3)])?;
//! let compiler = Compiler::from_env(Language::C)?;
//! # let parent = tempfile::tempdir().unwrap();
//! # let folder = parent.path().join("cache");
//! let cache = Cache::open(&folder, Default::default())?; // or Cache::from_env()
//!
//! // SAFETY: the source runs nothing when it is loaded, and `scale` has this type.
//! let library = unsafe { cache.load(&compiler, &source)? };
//! let scale = unsafe { library.symbol::<extern "C" fn(i32) -> i32>("scale")? };
//! assert_eq!(scale(14), 42);
//! # Ok::<(), rankwise_jit::native::Error>(())
//! ```
//!
//! [`Compiler::compile`] and [`Compiler::link`] take the same steps one at a time, in a
//! [`WorkFolder`].
//!
//! To read generated source, or to see kernels in `perf` or `gdb`, set `RANKWISE_JIT_KEEP=1`,
//! `RANKWISE_JIT_CACHE=off` and `RANKWISE_JIT_WORK`.

mod cache;
mod command;
mod compiler;
mod error;
mod inputs;
mod key;
mod leftovers;
#[allow(unsafe_code)]
mod library;
mod names;
mod process;
mod settings;
#[allow(unsafe_code)]
mod sys;
mod template;
mod trust;
mod work_folder;

#[cfg(feature = "cuda")]
pub(crate) use cache::Built;
pub use cache::{Cache, CacheOptions, CacheStats};
pub use compiler::{Compiler, Language, Object};
pub use error::{Error, Result};
pub use key::Key;
pub use library::{Library, Symbol};
pub use names::unique_name;
pub use template::Template;
pub use work_folder::{WorkFolder, WorkOptions};

/// Logs a warning, or prints it if the program has no logger.
pub(crate) fn warn(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    if log::max_level() == log::LevelFilter::Off {
        let _ = std::io::stderr().write_all(format!("rankwise: {message}\n").as_bytes());
    } else {
        log::warn!("{message}");
    }
}
