//! Writing a file whole or not at all, and reading one with its name in every error.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use rankwise_devices::Tensor;
use tempfile::NamedTempFile;

use super::container::Draft;
use crate::{Error, Result};

/// A file that is written beside its place, and deleted unless it is finished.
pub struct Unfinished {
    pub writer: BufWriter<NamedTempFile>,
    path: PathBuf,
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

impl Unfinished {
    pub fn beside(path: &Path) -> io::Result<Self> {
        // Not tempfile's own way to open it, which would leave the file for its owner alone.
        let file = tempfile::Builder::new().make_in(folder(path), |it| File::create_new(it))?;
        Ok(Self { writer: BufWriter::new(file), path: path.into() })
    }

    /// Renames it once all is on the disk.
    pub fn finish(self) -> io::Result<()> {
        let file = self.writer.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        File::open(folder(&self.path))?.sync_all()
    }
}

pub fn save(path: &Path, named: Vec<(String, Tensor)>, version: Option<u32>) -> Result<()> {
    let draft = Draft::new(named, version)?;
    let write = || {
        let mut file = Unfinished::beside(path)?;
        draft.write(&mut file.writer)?;
        file.finish()
    };
    write().map_err(|error| Error::File { action: "write", path: path.into(), error })
}

pub fn open(path: &Path) -> io::Result<File> {
    match fs::metadata(path)?.is_file() {
        true => File::open(path),
        // A device or a pipe may never end.
        false => Err(io::Error::other("it is not a regular file")),
    }
}

pub fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    |error| Error::File { action: "read", path: path.to_owned(), error }
}

/// Puts a file's name into what is wrong with its contents.
pub fn name_file(path: &Path, error: Error) -> Error {
    match error {
        Error::Format(reason) => Error::Format(format!("cannot load {}: {reason}", path.display())),
        error => error,
    }
}

/// Reads a whole file for `parse`.
pub fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    open(path).and_then(|mut file| file.read_to_end(&mut bytes)).map_err(unreadable(path))?;
    parse(&bytes).map_err(|error| name_file(path, error))
}
