//! A file that the job reads, held open so that it stays the same file.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::Xxh3Default;

use super::source::Span;

#[derive(Debug)]
pub struct Opened {
    pub path: PathBuf,
    file: Rc<File>,
    /// From when it was opened.
    metadata: Metadata,
}

impl Opened {
    pub fn new(path: &Path) -> Result<Self> {
        let is_file = fs::metadata(path)?.is_file();
        ensure!(is_file, "it is not a regular file, which an input must be to be read in batches");
        let file = File::open(path)?;
        Ok(Self { path: path.into(), metadata: file.metadata()?, file: file.into() })
    }

    pub fn bytes(&self) -> Span {
        Span::new(self.file.clone(), self.metadata.len())
    }

    /// Whether `path` leads to this file, through links of either kind.
    pub fn is_at(&self, path: &Path) -> bool {
        let place = |metadata: &Metadata| (metadata.dev(), metadata.ino());
        fs::metadata(path).is_ok_and(|other| place(&other) == place(&self.metadata))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let version = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        let is_same = version(&self.file.metadata()?) == version(&self.metadata);
        ensure!(is_same, "it was changed while it was being read");
        Ok(())
    }

    /// Equal for two processes of one host only if they have the same file.
    pub fn identity(&self) -> String {
        let it = &self.metadata;
        format!("{:?}", (it.dev(), it.ino(), it.len(), it.mtime(), it.mtime_nsec()))
    }

    /// A hash of the contents.
    pub fn digest(&self) -> io::Result<String> {
        let (mut source, mut hash) =
            (BufReader::with_capacity(1 << 20, self.bytes()), Xxh3Default::new());
        while let len @ 1.. = source.fill_buf()?.len() {
            hash.update(source.buffer());
            source.consume(len);
        }
        Ok(hash.digest128().to_string())
    }
}
