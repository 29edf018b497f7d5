//! Loading the library, once in a process.

use std::error::Error;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fmt, ptr};

use libloading::Library;

use super::api::{self, Api, ApiBase, Object, Text};
use super::telemetry;
use crate::{Result, search};

const LOG_WARNINGS: c_int = 2;

/// C++'s `operator new`.
pub(super) type New = unsafe extern "C-unwind" fn(usize) -> Object;

/// ONNX Runtime's library. It stays loaded until the process ends.
pub struct Runtime {
    pub(super) api: Api,
    pub(super) base: &'static ApiBase,
    /// Locked while a session is made, since that picks up whichever allocator is registered.
    pub(super) environment: Mutex<Object>,
    pub(super) host_memory: Object,
    pub(super) operator_new: Option<New>,
    version: String,
    path: PathBuf,
}

// SAFETY: an environment may be used from any thread, and the memory's description is only read.
unsafe impl Send for Runtime {}
// SAFETY: as above.
unsafe impl Sync for Runtime {}

impl Runtime {
    /// Loads the library, as making the first engine would: from `ORT_DYLIB_PATH` if that is set,
    /// and otherwise from the system or the `onnxruntime` package of Python.
    ///
    /// `ORT_DISABLE_TELEMETRY=1` is added to the environment first, as nothing else keeps the
    /// library from sending telemetry. Other threads may read the environment meanwhile.
    ///
    /// `ORT_DYLIB_PATH` names the library, or a folder that has it, itself or under `lib` or
    /// `capi`. Without that variable, the search goes through the system's loader, then `lib` in
    /// `$VIRTUAL_ENV`, `$CONDA_PREFIX` and this program's own environment, and then the package of
    /// their Python or of the one on `PATH`. The library must have version 1.14 or later. Its
    /// warnings go to the `log` crate.
    ///
    /// # Errors
    /// [`Unavailable`](rankwise_runtime::engine::EngineError::Unavailable), which says how to get it.
    pub fn load() -> Result<&'static Self> {
        static LOADED: Mutex<Option<&Runtime>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(runtime) = *loaded {
            return Ok(runtime);
        }
        telemetry::turn_off();
        Ok(loaded.insert(Box::leak(Box::new(search::first(Self::open)?))))
    }

    /// Its version, such as `1.30.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Its file, or the bare name under which the system found it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn open(path: &Path) -> Result<Self, String> {
        let cause = |error: libloading::Error| {
            error.source().map_or(error.to_string(), ToString::to_string)
        };
        // SAFETY: the user vouches for the library by installing or naming it. It is never unloaded,
        // and the two symbols have these signatures.
        let (base, operator_new) = unsafe {
            let library = Box::leak(Box::new(Library::new(path).map_err(cause)?));
            let base = library.get::<unsafe extern "C" fn() -> &'static ApiBase>(b"OrtGetApiBase");
            (base.map_err(cause)?(), library.get::<New>(b"_Znwm").ok().map(|symbol| *symbol))
        };
        // SAFETY: the calls are as the header declares them, and the table is checked for null.
        unsafe {
            let version = api::string((base.get_version_string)());
            let table = (base.get_api)(api::VERSION);
            if table.is_null() {
                return Err(format!("it is version {version}, older than 1.{}", api::VERSION));
            }
            let (api, null) = (Api::read(table), ptr::null_mut());
            let name = c"rankwise".as_ptr();
            let environment = api.get(null, |out| {
                (api.create_env_with_custom_logger)(forward_log, null, LOG_WARNINGS, name, out)
            })?;
            api.check((api.disable_telemetry_events)(environment))?;
            let host_memory = api.get(null, |out| (api.create_cpu_memory_info)(0, 0, out))?;
            let (environment, path) = (Mutex::new(environment), path.to_owned());
            Ok(Self { api, base, environment, host_memory, operator_new, version, path })
        }
    }
}

/// Errors are returned as well, so even they are only warnings here.
unsafe extern "C" fn forward_log(_: Object, _: c_int, _: Text, _: Text, _: Text, message: Text) {
    // SAFETY: the library passes a C string.
    log::warn!("ONNX Runtime: {}", unsafe { api::string(message) });
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ONNX Runtime {} from {:?}", self.version, self.path)
    }
}
