//! NVIDIA's libraries, loaded at run time. A missing library or function is an error, never a panic.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{Library as Handle, RTLD_LAZY};

use super::search::{FOLDERS, chosen_folders, entries, usual_folders};
use crate::{Error, Result};

/// The major versions of the toolkit that serve, best first.
const TOOLKITS: [u32; 2] = [13, 12];

/// One of NVIDIA's libraries. It is looked for once, and stays loaded.
///
/// The first of these that has it wins: the folders in `RANKWISE_CUDA_LIBRARIES`, what the process
/// has loaded already, the loader's path, `CUDA_HOME`, `CUDA_PATH`, `CONDA_PREFIX`, pip's `nvidia`
/// folders, and `/usr/local/cuda`. One from a later major version than the driver's is passed over.
///
/// pip's folders are looked for under `VIRTUAL_ENV`, `CONDA_PREFIX`, the environment whose `bin`
/// holds this program, `~/.local` and `/usr/local`. NVRTC and cuBLAS may be of CUDA 13 or 12.
#[derive(Debug)]
pub struct Library {
    name: &'static str,
    handle: Handle,
    path: PathBuf,
}

struct Wanted {
    name: &'static str,
    files: Vec<String>,
    /// A function that every version has.
    known_function: &'static CStr,
    /// The stem of a library beside it that it loads by name, where the loader may not look.
    dependency: Option<&'static str>,
    source: &'static str,
}

impl Library {
    /// `libcuda`. Its functions may be called once a [`Card`](super::Card) has been found.
    ///
    /// # Errors
    /// [`Error::MissingLibrary`], as for the others.
    pub fn driver() -> Result<&'static Library> {
        static FOUND: OnceLock<Result<Library>> = OnceLock::new();
        Self::once(&FOUND, || Wanted {
            name: "the CUDA driver",
            files: vec!["libcuda.so.1".into()],
            known_function: c"cuInit",
            dependency: None,
            source: "NVIDIA's display or data-centre driver",
        })
    }

    /// `libnvrtc`, which compiles CUDA C, and needs no driver.
    ///
    /// # Errors
    /// [`Error::MissingLibrary`].
    pub fn nvrtc() -> Result<&'static Library> {
        static FOUND: OnceLock<Result<Library>> = OnceLock::new();
        Self::once(&FOUND, || Wanted {
            name: "NVRTC",
            files: toolkit_files("libnvrtc"),
            known_function: c"nvrtcVersion",
            dependency: Some("libnvrtc-builtins"),
            source: "the CUDA toolkit, or pip's nvidia-cuda-nvrtc",
        })
    }

    /// `libcublas`.
    ///
    /// # Errors
    /// [`Error::MissingLibrary`].
    pub fn cublas() -> Result<&'static Library> {
        static FOUND: OnceLock<Result<Library>> = OnceLock::new();
        Self::once(&FOUND, || Wanted {
            name: "cuBLAS",
            files: toolkit_files("libcublas"),
            known_function: c"cublasCreate_v2",
            dependency: Some("libcublasLt"),
            source: "the CUDA toolkit, or pip's nvidia-cublas",
        })
    }

    /// `libnccl`.
    ///
    /// # Errors
    /// [`Error::MissingLibrary`].
    pub fn nccl() -> Result<&'static Library> {
        static FOUND: OnceLock<Result<Library>> = OnceLock::new();
        Self::once(&FOUND, || Wanted {
            name: "NCCL",
            files: vec!["libnccl.so.2".into()],
            known_function: c"ncclGetVersion",
            dependency: None,
            source: "pip's nvidia-nccl-cu13 or nvidia-nccl-cu12",
        })
    }

    fn once(
        found: &'static OnceLock<Result<Library>>,
        wanted: fn() -> Wanted,
    ) -> Result<&'static Library> {
        found.get_or_init(|| wanted().find()).as_ref().map_err(Error::clone)
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A function of the library. Its address stays valid for the life of the process.
    ///
    /// # Errors
    /// [`Error::MissingLibrary`] if this version lacks it.
    ///
    /// # Safety
    /// `F` is the `extern "C"` function pointer type of `name`.
    pub unsafe fn symbol<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the caller's promise. The library is never unloaded.
        unsafe { self.handle.get::<F>(name) }.map(|function| *function).map_err(|_| {
            let (path, name) = (self.path.display(), name.to_string_lossy());
            let reason = format!("{path} has no function {name}, and is probably too old");
            Error::MissingLibrary { name: self.name, reason }
        })
    }
}

/// The latest version of CUDA that the driver supports, such as `(13, 0)`. It starts nothing.
///
/// # Errors
/// If there is no driver.
pub fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: the function has this type, and may be called before `cuInit`.
    let code = unsafe {
        let name = c"cuDriverGetVersion";
        Library::driver()?.symbol::<unsafe extern "C" fn(*mut u32) -> i32>(name)?(&mut version)
    };
    // Not `check`, which needs the driver's functions, which are loaded only if its version suits.
    let reason = || format!("the CUDA driver gave error {code}");
    match code {
        0 => Ok((version / 1000, version % 1000 / 10)),
        _ => Err(Error::Cuda { call: "cuDriverGetVersion", code, reason: reason() }),
    }
}

fn toolkit_files(stem: &str) -> Vec<String> {
    let newest = driver_version().map_or(u32::MAX, |(major, _)| major.max(12));
    let usable = TOOLKITS.into_iter().filter(|&major| major <= newest);
    usable.map(|major| format!("{stem}.so.{major}")).collect()
}

impl Wanted {
    fn find(&self) -> Result<Library> {
        let within = |folders: Vec<PathBuf>| {
            let paths =
                folders.into_iter().flat_map(|it| self.files.iter().map(move |f| it.join(f)));
            paths.filter(|path| path.exists()).map(|path| (path, 0))
        };
        let by_name = |flags| self.files.iter().map(move |file| (PathBuf::from(file), flags));
        let usual = std::iter::once_with(usual_folders).flat_map(within);
        let places = within(chosen_folders()).chain(by_name(libc::RTLD_NOLOAD)).chain(by_name(0));
        let mut refusal = None;
        for (path, flags) in places.chain(usual) {
            match self.open(&path, flags) {
                Ok(library) => return Ok(library),
                Err(why) if flags == 0 && !why.starts_with(&absent(&path)) => {
                    refusal.get_or_insert(why);
                }
                Err(_) => {}
            }
        }
        let reason = refusal.unwrap_or_else(|| {
            let (files, source) = (self.files.join(" or "), self.source);
            let usual = usual_folders().into_iter().filter(|folder| folder.is_dir());
            let folders = chosen_folders().into_iter().chain(usual);
            let folders = String::from_iter(folders.map(|it| format!(" or {}", it.display())));
            format!(
                "{files} was not found in the loader's path{folders}; install {source}, or name \
                 its folder in {FOLDERS}"
            )
        });
        Err(Error::MissingLibrary { name: self.name, reason })
    }

    fn open(&self, path: &Path, flags: c_int) -> Result<Library, String> {
        self.load_dependencies(path);
        let handle = load(path, flags)?;
        // SAFETY: the function is not called. All zeros are a valid `Dl_info`, whose name is a C
        // string if `dladdr` succeeds.
        let path = unsafe {
            let function = handle.get::<*const c_void>(self.known_function);
            let mut info: libc::Dl_info = std::mem::zeroed();
            if !function.is_ok_and(|address| libc::dladdr(*address, &mut info) != 0) {
                let name = self.known_function.to_string_lossy();
                return Err(format!("{} has no function {name}", path.display()));
            }
            PathBuf::from(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
        };
        self.load_dependencies(&path);
        Ok(Library { name: self.name, handle, path })
    }

    /// Once it is loaded, the library finds it by name.
    fn load_dependencies(&self, path: &Path) {
        let (Some(stem), Some(folder)) = (self.dependency, path.parent()) else { return };
        let major = path.extension().unwrap_or_default().to_string_lossy();
        let dependencies = entries(folder, &format!("{stem}.so.{major}"));
        dependencies.iter().for_each(|path| drop(load(path, 0)));
    }
}

/// How the loader starts to say that there is no such file.
fn absent(path: &Path) -> String {
    format!("{}: cannot open shared object file", path.display())
}

fn load(path: &Path, flags: c_int) -> Result<Handle, String> {
    // SAFETY: NVIDIA's libraries are sound to initialise, and dropping the handle unloads nothing.
    let handle = unsafe { Handle::open(Some(path), RTLD_LAZY | libc::RTLD_NODELETE | flags) };
    handle.map_err(|error| error.source().map_or_else(|| absent(path), ToString::to_string))
}
