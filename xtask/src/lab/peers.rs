//! Outside programs, installed from conda-forge and PyPI into `$PEERS` (`~/.cache/rankwise-peers`).

use std::path::{self, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell::run;

/// Lists a peer's packages, and is written once an installation has run to its end.
const RECEIPT: &str = "rankwise-packages.txt";

/// A conda environment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    pub name: &'static str,
    packages: &'static [&'static str],
    pypi: &'static [&'static str],
    /// If there is one, this is a virtual environment that also sees that peer's packages.
    base: Option<&'static Peer>,
}

pub const OPEN_MPI: Peer = Peer::conda("openmpi", &["openmpi>=5"]);
pub const LIBFABRIC: Peer = Peer::conda("libfabric", &["libfabric>=2"]);
pub const MPICH: Peer = Peer::conda("mpich", &["mpich>=5"]);
pub const MPI4PY_OPEN_MPI: Peer =
    Peer::conda("mpi4py-openmpi", &["python=3.13", "numpy", "mpi4py", "openmpi>=5"]);
pub const MPI4PY_MPICH: Peer =
    Peer::conda("mpi4py-mpich", &["python=3.13", "numpy", "mpi4py", "mpich>=5"]);
/// The oldest Python that the wheel serves, without PyTorch.
pub const NUMPY: Peer =
    Peer::conda("numpy", &["python=3.10", "numpy", "pytest", "ml_dtypes", "pip"]);
/// The package reads Python's frames, which change with each version.
pub const NEWEST_PYTHON: Peer = Peer::conda("python-newest", &["python=3.15", "numpy", "pytest"]);
pub const CUDA_HEADERS: Peer = Peer::conda("cuda-headers", &["cuda-cudart-dev_linux-64=13.0"]);
pub const OLDEST_RUST: Peer = Peer::conda(
    "rust-oldest",
    &[concat!("rust=", env!("CARGO_PKG_RUST_VERSION")), "rust-std-aarch64-unknown-linux-gnu"],
);
/// PyTorch's own tests import the two packages from PyPI.
pub const TORCH: Peer =
    Peer::conda("torch", &["python=3.13", "pytorch=2.14.*=cpu*", "numpy", "pytest", "pip"])
        .with_pypi(&["expecttest", "hypothesis"]);
/// The ends of the range that our backend supports. Each takes about 5 GB, mostly for CUDA.
pub const OLDEST_TORCH: Peer = Peer::conda("torch-oldest", &["python=3.11", "pip"]).with_pypi(&[
    "torch==2.11.*",
    "numpy",
    "pytest",
    "expecttest",
    "hypothesis",
]);
pub const NEWEST_TORCH: Peer = Peer::conda("torch-newest", &["python=3.13", "pip"]).with_pypi(&[
    "torch==2.16.*",
    "numpy",
    "pytest",
    "expecttest",
    "hypothesis",
]);
pub const FRAMEWORKS: Peer = Peer::on_top_of("frameworks", &TORCH).with_pypi(&[
    "transformers==5.27.*",
    "accelerate==1.16.*",
    "lightning==2.6.*",
]);
/// It does not import with OpenTelemetry 1.46. Its own tests import `parameterized`.
pub const TORCHFT: Peer = Peer::on_top_of("torchft", &TORCH).with_pypi(&[
    "torchft==0.2.0",
    "opentelemetry-sdk==1.39.*",
    "opentelemetry-exporter-otlp-proto-http==1.39.*",
    "parameterized",
]);
/// It compiles its operator at first use.
pub const DEEPSPEED: Peer = Peer::on_top_of("deepspeed", &TORCH).with_pypi(&["deepspeed==0.20.4"]);
/// Intel's build for CPUs, over Intel MPI. Both ask for a `libfabric` that PyPI lacks.
pub const ONECCL: Peer = Peer::conda("oneccl", &["python=3.13", "pip", "libfabric"]).with_pypi(&[
    "--no-deps",
    "oneccl-cpu==2022.2.0",
    "oneccl-cpu-devel==2022.2.0",
    "impi-rt==2021.19.0",
    "impi-devel==2021.19.0",
]);
/// That build needs `libccl.so.2`, which comes only with this one for GPUs. In one environment, each
/// would overwrite the other's `libccl.so.1`.
pub const ONECCL_GPU: Peer =
    Peer::on_top_of("oneccl-gpu", &TORCH).with_pypi(&["--no-deps", "oneccl==2022.2.0"]);
/// The releases between those ends, for which the wheel has a compiled backend too. They borrow
/// what they depend on from the ends, and so take about 1 GB each.
pub const MIDDLE_TORCHES: [Peer; 6] = [
    Peer::python("torch-2.12.0", &["--no-deps", "--no-compile", "torch==2.12.0"]),
    Peer::python("torch-2.12.1", &["--no-deps", "--no-compile", "torch==2.12.1"]),
    Peer::python("torch-2.13.0", &["--no-deps", "--no-compile", "torch==2.13.0"]),
    Peer::python("torch-2.14.0", &["--no-deps", "--no-compile", "torch==2.14.0"]),
    Peer::python("torch-2.14.1", &["--no-deps", "--no-compile", "torch==2.14.1"]),
    Peer::python("torch-2.15.0", &["--no-deps", "--no-compile", "torch==2.15.0"]),
];
/// What builds the wheel: a compiler for glibc 2.28, and the oldest Python that we support.
pub const MANYLINUX: Peer = Peer::conda(
    "manylinux",
    &["python=3.10", "pip", "gxx_impl_linux-64=12", "sysroot_linux-64=2.28", "patchelf"],
)
.with_pypi(&["auditwheel", "build", "twine", "wheel"]);
/// The newest C++ library that manylinux_2_28 allows.
pub const MANYLINUX_RUNTIME: Peer = Peer::conda("manylinux-runtime", &["libstdcxx-ng=7.5"]);
/// Later versions of `onnx` come without the node tests.
pub const ONNX: Peer = Peer::conda("onnx", &["python=3.13", "pip"]).with_pypi(&[
    "onnx==1.22.0",
    "onnxruntime",
    "huggingface_hub",
    "safetensors",
]);
/// NVIDIA's compiler, which needs no driver.
pub const NVRTC: Peer =
    Peer::conda("nvrtc", &["python=3.13", "pip"]).with_pypi(&["nvidia-cuda-nvrtc==13.0.*"]);
/// Its last release. With NumPy 2 it starts, but can't show a tensor.
pub const MINDINSIGHT: Peer = Peer::conda("mindinsight", &["python=3.11", "pip"]).with_pypi(&[
    "mindinsight==2.3.1",
    "numpy==1.26.4",
    "gunicorn==23.0.0",
    "protobuf==3.20.1",
    "grpcio==1.86.1",
    "scipy==1.13.1",
    "pandas==2.3.3",
    "scikit-learn==1.6.1",
    "Flask==3.1.3",
    "Werkzeug==3.1.9",
]);
pub const LINTERS: Peer = Peer::conda("lint", &["python=3.13", "ruff", "mypy"]);
/// Firefox, which needs the system's GTK, and Playwright, which drives it and the Chromium on `PATH`.
/// Playwright 1.66 sends a command that this Firefox lacks.
pub const BROWSERS: Peer = Peer::conda("browsers", &["python=3.13", "pip", "firefox=157"])
    .with_pypi(&["playwright==1.63.0", "numpy", "pytest"]);
pub const PAGE_LINTERS: Peer = Peer::conda("page-lint", &["biome=2.4", "typescript=5"]);

/// The folder of all that is installed.
pub fn cache() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let cache = variable("PEERS").map(PathBuf::from).unwrap_or_else(|| {
        PathBuf::from(variable("HOME").unwrap_or_default()).join(".cache/rankwise-peers")
    });
    path::absolute(&cache).unwrap_or(cache)
}

impl Peer {
    const fn conda(name: &'static str, packages: &'static [&'static str]) -> Self {
        Self { name, packages, pypi: &[], base: None }
    }

    const fn on_top_of(name: &'static str, base: &'static Peer) -> Self {
        Self { base: Some(base), ..Self::conda(name, base.packages) }
    }

    const fn python(name: &'static str, pypi: &'static [&'static str]) -> Self {
        Self::conda(name, &["python=3.13", "pip"]).with_pypi(pypi)
    }

    /// Adds packages from PyPI. Its conda packages must include `pip`.
    const fn with_pypi(self, pypi: &'static [&'static str]) -> Self {
        Self { pypi, ..self }
    }

    pub fn folder(self) -> PathBuf {
        cache().join(self.name)
    }

    pub fn program(self, name: &str) -> PathBuf {
        self.folder().join("bin").join(name)
    }

    pub fn command(self, name: &str) -> Command {
        Command::new(self.program(name))
    }

    fn receipt(self) -> String {
        format!("conda: {}\npypi: {}\n", self.packages.join(" "), self.pypi.join(" "))
    }

    /// Whether it has been installed with the packages that it has now.
    pub fn is_installed(self) -> bool {
        fs::read_to_string(self.folder().join(RECEIPT)).is_ok_and(|found| found == self.receipt())
    }

    /// Makes the environment afresh, unless it is up to date.
    pub fn install(self) -> Result<()> {
        if self.is_installed() {
            return Ok(());
        }
        let folder = self.folder();
        fs::create_dir_all(folder.parent().context("the peers have no folder")?)?;
        // Several checkouts may share the folder.
        let lock = fs::File::create(folder.with_file_name(format!("{}.lock", self.name)))?;
        lock.lock()?;
        if self.is_installed() {
            return Ok(());
        }
        if let Some(base) = self.base {
            base.install()?;
            let venv = ["-m", "venv", "--clear", "--system-site-packages"];
            run(base.command("python").args(venv).arg(&folder))?;
        } else {
            let mut create = Command::new("micromamba");
            create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
            run(create.arg("--prefix").arg(&folder).args(self.packages))?;
        }
        if !self.pypi.is_empty() {
            run(self.pip_install().args(self.pypi))?;
        }
        Ok(fs::write(folder.join(RECEIPT), self.receipt())?)
    }

    /// `pip install`, lacking only what to install.
    pub fn pip_install(self) -> Command {
        let mut pip = self.command("python");
        pip.args(["-m", "pip", "install", "--quiet", "--root-user-action=ignore"]);
        pip
    }

    /// The installed version of one of its packages.
    pub fn version(self, package: &str) -> Result<String> {
        let exact = self.pypi.iter().find_map(|it| it.strip_prefix(package)?.strip_prefix("=="));
        if let Some(version) = exact.filter(|version| !version.contains('*')) {
            return Ok(version.to_owned());
        }
        let mut records = fs::read_dir(self.folder().join("conda-meta"))?.flatten();
        let version = records.find_map(|record| {
            let file = record.file_name().into_string().ok()?;
            let (name, version) = file.rsplit_once('-')?.0.rsplit_once('-')?;
            (name == package).then(|| version.to_owned())
        });
        version.with_context(|| format!("{package} is not in {}", self.folder().display()))
    }
}
