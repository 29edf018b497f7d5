//! Where ONNX Runtime's library may be.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rankwise_runtime::engine::EngineError;

use crate::Result;

const VARIABLE: &str = "ORT_DYLIB_PATH";
const SYSTEM_NAMES: [&str; 2] = ["libonnxruntime.so.1", "libonnxruntime.so"];
const ADVICE: &str = "Install it with `pip install onnxruntime`, or set ORT_DYLIB_PATH to \
    libonnxruntime.so from https://github.com/microsoft/onnxruntime/releases";
const PYTHON_LIMIT: Duration = Duration::from_secs(30);
/// Names the package's folder without importing it, and never one in the working directory.
const FIND_PACKAGE: &str = "import sys
sys.path = [p for p in sys.path if p]
import importlib.util, os
sys.stdout.buffer.write(os.fsencode(os.path.dirname(importlib.util.find_spec('onnxruntime').origin)))";

/// What `open` gives for the first library that it accepts.
pub(crate) fn first<T>(open: impl Fn(&Path) -> Result<T, String>) -> Result<T> {
    let unavailable = |problem: String| EngineError::Unavailable(format!("{problem}. {ADVICE}"));
    if let Some(given) = variable(VARIABLE) {
        let folders = [given.clone(), given.join("lib"), given.join("capi")];
        let path = folders.iter().find_map(|folder| library_in(folder)).unwrap_or(given);
        // The loader would look for a bare name anywhere but here.
        let path = if path.exists() { Path::new(".").join(path) } else { path };
        return open(&path).map_err(|reason| {
            unavailable(format!("cannot load ONNX Runtime from {VARIABLE}={path:?}: {reason}"))
        });
    }
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let prefixes: Vec<PathBuf> = prefixes.chain(own_prefix()).collect();
    let pythons = prefixes.iter().map(|prefix| prefix.join("bin/python"));
    let pythons = pythons.chain(["python3", "python"].map(PathBuf::from));
    let candidates = (SYSTEM_NAMES.map(PathBuf::from).into_iter())
        .chain(prefixes.iter().filter_map(|prefix| library_in(&prefix.join("lib"))))
        .chain(pythons.filter_map(|python| library_in(&package_of(&python)?.join("capi"))));
    let mut problem =
        "ONNX Runtime is not among the system's libraries or Python's packages".into();
    for path in candidates {
        match open(&path) {
            Ok(library) => return Ok(library),
            Err(reason) if reason.starts_with(&format!("{}: cannot open", path.display())) => {}
            Err(reason) => problem = format!("cannot load ONNX Runtime from {path:?}: {reason}"),
        }
    }
    Err(unavailable(problem))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The environment that this program is installed in, which need not have been activated.
fn own_prefix() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    Some(program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?.into())
}

/// A wheel has the library only under its full version.
fn library_in(folder: &Path) -> Option<PathBuf> {
    let files = fs::read_dir(folder).ok()?.flatten();
    let found =
        files.filter(|file| file.file_name().to_string_lossy().starts_with(SYSTEM_NAMES[1]));
    found.map(|file| file.path()).min()
}

fn package_of(python: &Path) -> Option<PathBuf> {
    let mut command = Command::new(python);
    command.args(["-c", FIND_PACKAGE]).stdin(Stdio::null()).stderr(Stdio::null());
    let mut child = command.stdout(Stdio::piped()).spawn().ok()?;
    let start = Instant::now();
    while child.try_wait().ok()?.is_none() {
        if start.elapsed() > PYTHON_LIMIT {
            let _it_may_have_ended = child.kill().and_then(|()| child.wait());
            return None;
        }
        thread::sleep(Duration::from_millis(2));
    }
    let mut folder = Vec::new();
    child.stdout.take()?.read_to_end(&mut folder).ok()?;
    (!folder.is_empty()).then(|| OsString::from_vec(folder).into())
}
