//! Loaded code.

use std::error::Error as _;
use std::ffi::c_void;
use std::fs::{self, File};
use std::io::Write;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{fmt, mem};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use super::cache::Built;
use super::inputs::{self, Inputs};
use super::{Cache, Compiler, Error, Result, WorkOptions, sys, warn};

/// A shared library in this process. Its symbols are private to it, and all that it needs from
/// others was found when it was loaded. Dropping it is [`unload`](Self::unload).
#[derive(Debug)]
pub struct Library {
    /// Taken only to close it.
    handle: Option<Handle>,
    path: PathBuf,
    /// The file in memory that `path` names, if it is one.
    memory: Option<File>,
}

impl Library {
    /// Loads the library at `path`.
    ///
    /// # Errors
    /// [`Error::Loader`], which says so if the file system is mounted `noexec`.
    ///
    /// # Safety
    /// The library's initialisers run now and its finalisers when it is unloaded; both must be
    /// sound. The file must not be changed in place while it is loaded.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Library> {
        // The loader would search for a bare name.
        let path = path.as_ref();
        let path = path::absolute(path).map_err(|error| Error::io("find", path, error))?;
        if is_rewritten(&path) {
            let image = fs::read(&path).map_err(|error| Error::io("read", &path, error))?;
            // SAFETY: the caller's promise.
            return unsafe { Self::from_memory(&image) };
        }
        // SAFETY: the caller's promise.
        unsafe { Self::open_as_named(path) }
    }

    /// Loads a library from the bytes of its file. Each call gives a copy with its own statics.
    ///
    /// # Errors
    /// [`Error::Loader`].
    ///
    /// # Safety
    /// As [`open`](Self::open), and the image is whole: the loader crashes on a truncated one.
    pub unsafe fn from_bytes(image: &[u8], work: &WorkOptions) -> Result<Library> {
        let from_file = work.attempt(|folder| {
            let path = folder.write("kernel.so", image)?;
            // SAFETY: the caller's promise. The file is ours alone, and is only ever unlinked.
            (!sys::is_noexec(&path)).then(|| unsafe { Self::open(path) }).transpose()
        });
        // Memory comes second, because it takes a descriptor for as long as the library is loaded.
        let obstacle = match from_file {
            Ok(Some(library)) => return Ok(library),
            Ok(None) => "the work folder is mounted noexec".to_owned(),
            Err(error) => error.to_string(),
        };
        // SAFETY: the caller's promise.
        unsafe { Self::from_memory(image) }.map_err(|error| Error::Loader {
            action: "load",
            path: "kernel.so".into(),
            reason: format!("{obstacle}; and from memory: {error}"),
        })
    }

    unsafe fn from_memory(image: &[u8]) -> Result<Library> {
        let refuse = |error| Error::io("write", Path::new("memfd"), error);
        let (mut file, path) = sys::memory_file().map_err(refuse)?;
        file.write_all(image).map_err(refuse)?;
        // SAFETY: the caller's promise. No other loaded library has this path, because a
        // descriptor stays open for as long as its library is mapped.
        let mut library = unsafe { Self::open_as_named(path)? };
        library.memory = Some(file);
        Ok(library)
    }

    unsafe fn open_as_named(path: PathBuf) -> Result<Library> {
        // SAFETY: the caller's promise. Binding now makes a missing symbol an error here, where
        // lazy binding would end the process at the first call.
        let open = || unsafe { Handle::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL) };
        // With `-ffast-math`, GCC before 13 adds an initialiser that turns denormals off.
        match sys::keeping_float_mode(open) {
            Ok(handle) => Ok(Self { handle: Some(handle), path, memory: None }),
            Err(error) => {
                let cause =
                    if sys::is_noexec(&path) { " (its file system is mounted noexec)" } else { "" };
                Err(Error::Loader { action: "load", path, reason: describe(&error) + cause })
            }
        }
    }

    /// Where it was loaded from. The file may be gone by now.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Finds a function, or the address of a variable. `T` must have the size of a pointer.
    ///
    /// The symbol borrows the library:
    /// ```compile_fail,E0505
    /// # fn example(library: rankwise_jit::native::Library) {
    /// let run = unsafe { library.symbol::<extern "C" fn()>("run") }.unwrap();
    /// drop(library);
    /// run();
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSymbol`].
    ///
    /// # Safety
    /// `T` is the symbol's true type, and no copy of the pointer is used after the library is
    /// unloaded.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<Symbol<'_, T>> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>(), "a symbol is a pointer") };
        // SAFETY: any symbol can be taken as an address.
        let found =
            self.handle.as_ref().and_then(|handle| unsafe { handle.get::<*mut c_void>(name) }.ok());
        let address = found.map(|symbol| *symbol).filter(|address| !address.is_null());
        let missing = || Error::NoSymbol { name: name.to_owned(), path: self.path.clone() };
        // SAFETY: the sizes are equal, and the caller vouches for the type.
        let value = unsafe { mem::transmute_copy(&address.ok_or_else(missing)?) };
        Ok(Symbol { value, library: PhantomData })
    }

    /// Unloads the library, and tells whether it has left the address space. If it stays, which
    /// C++'s inline statics and thread-local destructors can cause, a warning is logged.
    ///
    /// # Errors
    /// [`Error::Loader`].
    pub fn unload(mut self) -> Result<bool> {
        self.close()
    }

    fn close(&mut self) -> Result<bool> {
        let Some(handle) = self.handle.take() else { return Ok(true) };
        let closed = handle.close();
        // SAFETY: with this flag nothing is loaded, so nothing runs.
        let stays =
            unsafe { Handle::open(Some(self.path.as_os_str()), RTLD_NOW | libc::RTLD_NOLOAD) }
                .is_ok();
        if stays {
            warn(format_args!("{:?} stays mapped after it was unloaded", self.path));
            mem::forget(self.memory.take());
        }
        let path = self.path.clone();
        closed.map_err(|error| Error::Loader {
            action: "unload",
            path,
            reason: describe(&error),
        })?;
        Ok(!stays)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            warn(format_args!("{error}"));
        }
    }
}

impl Cache {
    /// Loads the library that `compiler` makes of `source`. A hit starts no process. It is a miss
    /// if a header or a library has changed, or if another would be found in its place.
    ///
    /// What is loaded is a private copy of checked bytes, so nothing that later happens to the
    /// cache can harm it.
    ///
    /// The files that a build has read are compared by their contents, so a `touch` costs no build.
    /// Programs, and system libraries of over 256 KiB, are compared by size and modification time.
    /// If the compiler doesn't say what it has read, or the flags name further sources, the library
    /// is built every time, with one warning. The cache doesn't see what a wrapper script reads for
    /// itself.
    ///
    /// # Errors
    /// As [`Compiler::build`], [`get_or_build`](Self::get_or_build) and [`Library::from_bytes`].
    ///
    /// # Safety
    /// The source's initialisers run now and its finalisers when the library is unloaded; both
    /// must be sound. Nothing else may have been stored under a key made from [`Compiler::key`].
    pub unsafe fn load(&self, compiler: &Compiler, source: &str) -> Result<Library> {
        let work = &self.options().work;
        let key = compiler.key(source).with(inputs::FORMAT);
        let is_current = |entry: &[u8]| Inputs::decode(entry).is_some_and(|it| it.0.are_current());
        let entry = self.get_or_rebuild(&key, &is_current, || {
            work.attempt(|folder| {
                let folder = folder.swept();
                let (image, inputs) = if self.folder().is_some() {
                    compiler.build_traced(&folder, source)?
                } else {
                    (compiler.build_image(&folder, source)?, Ok(Inputs::default()))
                };
                let unfit = inputs.as_ref().err().copied();
                Ok(Built { payload: inputs.unwrap_or_default().encode(&image), unfit })
            })
        })?;
        let image = Inputs::decode(&entry).map_or(&[][..], |(_, image)| image);
        // SAFETY: these are the compiler's bytes, and the caller vouches for the source.
        unsafe { Library::from_bytes(image, work) }
    }

    /// As [`load`](Self::load), for source that includes nothing and links nothing in. Its key says
    /// all, so a hit checks no file, and the compiler need not say what it reads.
    pub(crate) unsafe fn load_self_contained(
        &self,
        compiler: &Compiler,
        source: &str,
    ) -> Result<Library> {
        let work = &self.options().work;
        let build = || work.attempt(|folder| compiler.build_image(&folder.swept(), source));
        let image = self.get_or_build(&compiler.key(source), build)?;
        // SAFETY: as in `load`.
        unsafe { Library::from_bytes(&image, work) }
    }
}

/// Whether the loader would take part of the path for one of its variables.
fn is_rewritten(path: &Path) -> bool {
    let mut pieces = path.as_os_str().as_bytes().split(|&byte| byte == b'$').skip(1);
    let starts = ["{", "ORIGIN", "LIB", "PLATFORM"];
    pieces.any(|piece| starts.iter().any(|start| piece.starts_with(start.as_bytes())))
}

fn describe(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

/// A pointer into a [`Library`], which it borrows. It dereferences to `T`.
#[derive(Clone, Copy)]
pub struct Symbol<'library, T> {
    value: T,
    library: PhantomData<&'library Library>,
}

impl<T> Deref for Symbol<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> fmt::Debug for Symbol<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Symbol<{}>", std::any::type_name::<T>())
    }
}
