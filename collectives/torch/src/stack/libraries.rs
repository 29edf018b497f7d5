//! Which files are not the user's.

use pyo3::prelude::*;

/// Code that Python and PyTorch make up.
const GENERATED: [&str; 2] = ["<frozen ", "<eval_with_key>"];

/// Folders, each with a slash at its end.
#[derive(Debug)]
pub(super) struct Libraries {
    packages: Vec<String>,
    standard: Option<String>,
    /// Where installed packages have their commands.
    scripts: Option<String>,
}

impl Libraries {
    pub(super) fn find(py: Python<'_>) -> Self {
        let package = |name| -> PyResult<String> {
            let spec = py.import("importlib.util")?.call_method1("find_spec", (name,))?;
            spec.getattr("origin")?.extract()
        };
        let folder = |file: PyResult<String>| Some(format!("{}/", file.ok()?.rsplit_once('/')?.0));
        let packages = ["torch", "rankwise", "rankwise_autoload"].map(package);
        let scripts = || -> PyResult<String> {
            py.import("sysconfig")?.call_method1("get_path", ("scripts",))?.extract()
        };
        Self {
            scripts: scripts().ok().map(|folder| folder + "/"),
            packages: packages.into_iter().filter_map(folder).collect(),
            standard: folder(py.import("os").and_then(|os| os.getattr("__file__")?.extract())),
        }
    }

    #[inline]
    pub(super) fn contain(&self, file: &str) -> bool {
        let is_standard = |rest: &str| !rest.starts_with("site-packages/");
        self.packages.iter().any(|folder| file.starts_with(folder))
            || self.in_standard(file).is_some_and(is_standard)
            || GENERATED.iter().any(|start| file.starts_with(start))
            // It wraps PyTorch's deprecated functions.
            || file.ends_with("/typing_extensions.py")
            || is_compiled(file)
    }

    /// Whether a line in `file` says more than one in an installed package that it has called.
    pub(super) fn is_program(&self, file: &str) -> bool {
        // A dataclass's methods have that name, and so has the start of a spawned process.
        file != "<string>"
            && in_package(file).is_none()
            && !self.scripts.as_ref().is_some_and(|folder| file.starts_with(folder))
    }

    /// Whether a stack that begins in `file` is that of a thread which Python code has started.
    pub(super) fn starts_threads(&self, file: &str) -> bool {
        self.in_standard(file) == Some("threading.py")
    }

    fn in_standard<'a>(&self, file: &'a str) -> Option<&'a str> {
        file.strip_prefix(self.standard.as_deref()?)
    }
}

/// The rest of the path, if `file` is in an installed package.
pub(super) fn in_package(file: &str) -> Option<&str> {
    let (folder, rest) = file.rsplit_once("-packages/")?;
    (folder.ends_with("/site") || folder.ends_with("/dist")).then_some(rest)
}

/// Wherever `torch.compile` has its cache, it names a file by `c` and 51 digits of base 32.
fn is_compiled(file: &str) -> bool {
    let name = file.strip_suffix(".py").and_then(|stem| stem.as_bytes().last_chunk::<53>());
    let is_digit = |byte: &u8| matches!(byte, b'a'..=b'z' | b'2'..=b'7');
    matches!(name, Some([b'/', b'c', digits @ ..]) if digits.iter().all(is_digit))
}
