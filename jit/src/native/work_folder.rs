//! A folder for sources, objects and libraries.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rankwise_settings::{Place, jit};

use super::leftovers::{self, Temporary};
use super::{Error, Result, settings, trust, unique_name};

/// Where private work folders are made, and whether they stay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkOptions {
    /// The folder in which they are made. By default it is the first that will do of `TMPDIR`,
    /// `/tmp`, `XDG_RUNTIME_DIR`, `/var/tmp` and `/dev/shm`.
    pub parent: Option<PathBuf>,
    /// Leave sources and libraries behind, to be read, debugged or profiled.
    pub keep: bool,
}

impl WorkOptions {
    /// Reads `RANKWISE_JIT_WORK` and `RANKWISE_JIT_KEEP`.
    ///
    /// # Errors
    /// [`Error::Variable`].
    pub fn from_env() -> Result<Self> {
        let parent = match jit::WORK.read().place() {
            Some(Place::At(parent)) => Some(parent),
            None | Some(Place::Off | Place::Usual) => None,
        };
        Ok(Self {
            parent,
            keep: jit::KEEP.read().switch().map_err(Error::variable)?.unwrap_or(false),
        })
    }

    /// Runs `work` in a new folder, and again in the next place if that one has no room.
    pub(super) fn attempt<T>(&self, mut work: impl FnMut(WorkFolder) -> Result<T>) -> Result<T> {
        if let Some(parent) = &self.parent {
            return work(WorkFolder::inside(&create(parent)?, self.keep)?);
        }
        let named = |name| settings::variable(name).map(PathBuf::from);
        let fixed = |path: &str| Some(PathBuf::from(path));
        let first = named("TMPDIR").unwrap_or_else(|| "/tmp".into());
        let mut attempt = |parent: &Path| match WorkFolder::inside(parent, self.keep).map(&mut work)
        {
            Ok(Err(error)) if error.is_disk_full() => Err(error),
            outcome => outcome,
        };
        attempt(&first).or_else(|error| {
            log::info!("looking for another temporary folder: {error}");
            let others =
                [fixed("/tmp"), named("XDG_RUNTIME_DIR"), fixed("/var/tmp"), fixed("/dev/shm")];
            let mut others = others.into_iter().flatten().filter(|other| *other != first);
            others.find_map(|other| attempt(&other).ok()).ok_or(error)
        })?
    }
}

/// A folder that no other user can write. Names of its files cannot lead out of it.
///
/// A folder is refused if another user could write it, or could replace a folder on the way to it.
/// A sticky parent such as `/tmp` is fine, and so is a group whose only member is the user.
///
/// If a process is killed while it has a private folder, the next process of that user and host
/// that compiles there removes the folder.
#[derive(Debug)]
pub struct WorkFolder {
    /// Absolute, so that no compiler takes a file's path for a flag.
    path: PathBuf,
    temporary: Option<Temporary>,
}

impl WorkFolder {
    /// A new private folder, which is removed on drop.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn temporary() -> Result<WorkFolder> {
        Self::new(&WorkOptions::default())
    }

    /// A new private folder, as [`WorkOptions::from_env`] says.
    ///
    /// # Errors
    /// As [`new`](Self::new), or [`Error::Variable`].
    pub fn from_env() -> Result<WorkFolder> {
        Self::new(&WorkOptions::from_env()?)
    }

    /// A new private folder, which is removed on drop or at exit, unless it is to be kept.
    ///
    /// # Errors
    /// [`Error::Io`], or [`Error::UnsafeFolder`] if another user could replace it.
    pub fn new(options: &WorkOptions) -> Result<WorkFolder> {
        options.attempt(|folder| Ok(folder.swept()))
    }

    /// The folder at `path`, which is made if need be. Several processes may share it, so neither
    /// it nor its files are removed on drop.
    ///
    /// # Errors
    /// [`Error::Io`], or [`Error::UnsafeFolder`] if another user could write or replace it.
    pub fn at(path: impl AsRef<Path>) -> Result<WorkFolder> {
        let path = create(path.as_ref())?;
        let metadata = fs::metadata(&path).map_err(|error| Error::io("inspect", &path, error))?;
        trust::check_folder(&path, &metadata)?;
        trust::check_route(&path)?;
        Ok(Self { path, temporary: None })
    }

    fn inside(parent: &Path, keep: bool) -> Result<WorkFolder> {
        let refuse = |error| Error::io("make a folder in", parent, error);
        let real = fs::canonicalize(parent).map_err(refuse)?;
        trust::check_route(&real)?;
        let path = real.join(unique_name(&leftovers::prefix()));
        DirBuilder::new().mode(0o700).create(&path).map_err(refuse)?;
        if keep {
            log::info!("keeping {path:?}");
        }
        Ok(Self { temporary: (!keep).then(|| Temporary::new(&path)), path })
    }

    /// Removes what killed processes left beside it. That lists the parent, which may be large, so
    /// a process does it once, and not for a hit in the cache.
    pub(super) fn swept(self) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        if let Some(parent) = self.path.parent() {
            let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(parent);
            if LAST.swap(id, Ordering::Relaxed) != id {
                leftovers::sweep(parent);
            }
        }
        self
    }

    /// Leaves the folder and its files in place on drop.
    pub fn keep(&mut self) {
        if let Some(temporary) = self.temporary.take() {
            temporary.keep();
        }
    }

    /// The folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of the file `name`, which need not exist.
    ///
    /// # Errors
    /// [`Error::BadName`] if `name` is empty, `.` or `..`, or contains a slash or a NUL.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        if ["", ".", ".."].contains(&name) || name.contains(['/', '\0']) {
            return Err(Error::BadName { name: name.to_owned() });
        }
        Ok(self.path.join(name))
    }

    /// Writes a file all at once, and returns its path. A file or link of that name is replaced.
    ///
    /// # Errors
    /// [`Error::BadName`] or [`Error::Io`].
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let (path, draft) = (self.file(name)?, self.draft());
        let file = File::options().write(true).create_new(true).mode(0o644).open(&draft);
        let written = file.and_then(|mut file| file.write_all(contents.as_ref()));
        if let Err(error) = written.and_then(|()| fs::rename(&draft, &path)) {
            let _ = fs::remove_file(draft);
            return Err(Error::io("write", &path, error));
        }
        Ok(path)
    }

    /// Removes a file, and tells whether it was there.
    ///
    /// # Errors
    /// [`Error::BadName`] or [`Error::Io`].
    pub fn remove(&self, name: &str) -> Result<bool> {
        let path = self.file(name)?;
        match fs::remove_file(&path) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(Error::io("remove", &path, error)),
        }
    }

    /// A path for a file that will be renamed when it is whole.
    pub(super) fn draft(&self) -> PathBuf {
        self.path.join(unique_name("draft"))
    }
}

/// Makes a private folder, with its parents, unless it exists. Returns its real path.
pub(super) fn create(path: &Path) -> Result<PathBuf> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.and_then(|()| fs::canonicalize(path)).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Error::io("make the folder", path, ErrorKind::NotADirectory),
        _ => Error::io("make the folder", path, error),
    })
}
