//! The folder of entries.
//!
//! Files are reached through the descriptor of the folder that was checked, so it does not matter
//! who can write the folders above it.
//!
//! Each version has a subfolder, such as `v1`, and ignores the others. Removing any file is safe at
//! any time.
//!
//! | File | Holds |
//! |---|---|
//! | `KEY.entry` | An [`entry`] |
//! | `KEY.draft` | An entry that is being built. Its builder holds a `flock` on it, and renames it when it is whole |
//! | `tally` | One byte for each 4 KiB stored, so that the folder is listed only when the limit is near |

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Dir, Mode, OFlags};

use super::entry;
use crate::native::{Error, Key, Result, trust, unique_name, work_folder};

/// Has one byte for each block that has been stored, so that a store need not list the folder.
const TALLY: &str = "tally";
const BLOCK_BYTES: u64 = 4096;
/// A hit renews an entry's time only if that is older than this, which spares a file server.
const FRESH: Duration = Duration::from_secs(60);
/// A draft of this age has been abandoned.
const ABANDONED: Duration = Duration::from_secs(3600);

pub(super) struct Entries {
    path: PathBuf,
    folder: File,
}

/// A file that will become an entry. It is removed if it does not.
pub(super) struct Draft {
    entries: Entries,
    name: String,
    file: File,
    is_published: bool,
}

/// What an entry with this payload counts for against the limit.
pub(super) fn footprint(payload: &[u8]) -> u64 {
    ((entry::HEADER_BYTES + payload.len()) as u64).next_multiple_of(BLOCK_BYTES)
}

impl Entries {
    /// Opens this version's folder in `root`, and makes either if it is missing.
    pub(super) fn open(root: &Path) -> Result<Entries> {
        let inspect =
            |path, found: io::Result<_>| found.map_err(|error| Error::io("open", path, error));
        if !root.is_dir() {
            work_folder::create(root)?;
        }
        trust::check_folder(root, &inspect(root, fs::metadata(root))?)?;

        let path = root.join(format!("v{}", entry::VERSION));
        if !path.exists()
            && let Err(error) = DirBuilder::new().mode(0o755).create(&path)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(Error::io("make the folder", &path, error));
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&path, flags, Mode::empty());
        let folder = File::from(opened.map_err(|error| Error::io("open", &path, error))?);
        let metadata = inspect(&path, folder.metadata())?;
        if !trust::is_private(&metadata) {
            return Err(trust::refusal(&path, &metadata));
        }
        Ok(Self { path, folder })
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<(File, Metadata)> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::openat(&self.folder, name, flags, Mode::from(0o644))?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || !trust::is_private(&metadata) {
            return Err(io::Error::other("it is not a file that only this user can write"));
        }
        Ok((file, metadata))
    }

    fn remove(&self, name: &str) -> bool {
        rustix::fs::unlinkat(&self.folder, name, AtFlags::empty()).is_ok()
    }

    /// The payload under `key`, if there is an entry. One that cannot be trusted is an error.
    pub(super) fn read(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        let name = format!("{key}.entry");
        let read = || {
            let (mut file, metadata) = self.open_file(&name, OFlags::RDONLY)?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let payload =
                entry::decode(key, bytes).ok_or_else(|| io::Error::other("it is damaged"))?;
            if metadata.modified()?.elapsed().is_ok_and(|age| age > FRESH) {
                let _ = file.set_modified(SystemTime::now());
            }
            io::Result::Ok(payload)
        };
        match read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => {
                found.map(Some).map_err(|error| Error::io("use", &self.path.join(name), error))
            }
        }
    }

    /// Takes the right to build `key`, unless someone else has it. The lock is on the draft
    /// itself, so it ends with its holder's process, and the next holder reuses what was left.
    pub(super) fn claim(self, key: &Key) -> io::Result<Option<Draft>> {
        let name = format!("{key}.draft");
        let (file, metadata) = self.open_file(&name, OFlags::RDWR | OFlags::CREATE)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => {
                self.remove(&name);
                return Err(error);
            }
        }
        // The last holder may have published or removed this file since we opened it.
        let is_current = self.names(&name, &metadata);
        Ok(is_current.then(|| Draft { entries: self, name, file, is_published: false }))
    }

    fn names(&self, name: &str, file: &Metadata) -> bool {
        let found = rustix::fs::statat(&self.folder, name, AtFlags::SYMLINK_NOFOLLOW);
        found.is_ok_and(|found| found.st_ino == file.ino())
    }

    /// A draft that needs no lock.
    pub(super) fn private_draft(self) -> Result<Draft> {
        let name = format!("{}.draft", unique_name("private"));
        let opened = self.open_file(&name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL);
        let (file, _) = opened.map_err(|error| Error::io("write in", &self.path, error))?;
        Ok(Draft { entries: self, name, file, is_published: false })
    }

    /// Removes abandoned drafts, then the entries that were used least recently until `goal`
    /// bytes are left, but never `spared`. Returns how many entries went.
    pub(super) fn trim(&self, goal: u64, spared: Option<&str>) -> Result<u64> {
        let refuse = |error| Error::io("list", &self.path, error);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let (mut entries, mut total) = (Vec::new(), 0);
        for item in Dir::read_from(&self.folder).map_err(refuse)? {
            let name = item.map_err(refuse)?.file_name().to_string_lossy().into_owned();
            let Ok(file) = rustix::fs::statat(&self.folder, &name, AtFlags::SYMLINK_NOFOLLOW)
            else {
                continue;
            };
            let bytes = file.st_size.unsigned_abs().next_multiple_of(BLOCK_BYTES);
            let is_old = now.saturating_sub(file.st_mtime) > ABANDONED.as_secs() as i64;
            if name.ends_with(".entry") {
                total += bytes;
                entries.push(((file.st_mtime, file.st_mtime_nsec), name, bytes));
            } else if name.ends_with(".draft") && !(is_old && self.remove(&name)) {
                total += bytes;
            }
        }
        entries.sort_unstable();
        let mut removed = 0;
        for (_, name, bytes) in entries {
            if total > goal && spared != Some(&name) {
                removed += u64::from(self.remove(&name));
                total -= bytes;
            }
        }
        let tally = self.open_file(TALLY, OFlags::WRONLY | OFlags::CREATE);
        let counted = tally.and_then(|(tally, _)| tally.set_len(total / BLOCK_BYTES));
        counted.map_err(|error| Error::io("write in", &self.path, error))?;
        Ok(removed)
    }

    /// Adds to the tally, and returns the total, unless the tally is lost or new.
    fn count(&self, bytes: u64) -> Option<u64> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE;
        let (mut tally, before) = self.open_file(TALLY, flags).ok()?;
        tally.write_all(&vec![0; (bytes / BLOCK_BYTES) as usize]).ok()?;
        let blocks = tally.metadata().ok()?.len();
        (before.len() > 0).then_some(blocks.saturating_mul(BLOCK_BYTES))
    }
}

impl Draft {
    pub(super) fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Makes it the entry for `key`, and returns how many others went to make room. There is no
    /// `fsync`: after a power cut, the digest tells.
    pub(super) fn publish(mut self, key: &Key, payload: &[u8], max_bytes: u64) -> Result<u64> {
        let (name, folder) = (format!("{key}.entry"), &self.entries.folder);
        let mut write = || {
            self.file.set_len(0)?;
            self.file.write_all(&entry::header(key, payload))?;
            self.file.write_all(payload)?;
            io::Result::Ok(rustix::fs::renameat(folder, &self.name, folder, &name)?)
        };
        write().map_err(|error| Error::io("write in", &self.entries.path, error))?;
        self.is_published = true;
        match self.entries.count(footprint(payload)) {
            Some(total) if total <= max_bytes => Ok(0),
            // Going below the limit leaves room for many stores before the next listing.
            Some(_) => self.entries.trim(max_bytes - max_bytes / 8, Some(&name)),
            None => self.entries.trim(max_bytes, Some(&name)),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            self.entries.remove(&self.name);
        }
        // Closing is not enough if a forked child has the descriptor too.
        let _ = self.file.unlock();
    }
}
