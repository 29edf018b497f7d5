//! A store in a file, for processes that share a folder.

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, io};

use super::journal::{Change, Journal};
use super::table::Table;
use super::{Store, StoreError};
use crate::lock;
use crate::net::{Backoff, deadline_after};

/// A holder needs the lock for one read and one write, so one that keeps it this long is frozen.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// A store in one file, on any file system with working `flock`.
///
/// A writer that is killed leaves the store as it was before or after its call. The file only
/// grows, up to 1 GiB; it may be deleted whenever no job is starting. It is not PyTorch's file format.
pub struct FileStore {
    path: PathBuf,
    journal: Mutex<Journal>,
}

impl FileStore {
    /// Opens the file, or creates it in an existing folder, for this user alone. A file of another
    /// kind is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let path = path.as_ref();
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let store = Self { path, journal: Mutex::default() };
        store.read(|_| ())?;
        Ok(store)
    }

    /// Opens the file anew, since that is when a network file system looks for others' changes.
    fn open_locked(&self, exclusive: bool) -> io::Result<Locked> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let file = options.open(&self.path)?;
        let deadline = deadline_after(LOCK_PATIENCE);
        let mut backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(20));
        loop {
            match if exclusive { file.try_lock() } else { file.try_lock_shared() } {
                Ok(()) => return Ok(Locked(file)),
                Err(TryLockError::WouldBlock) if backoff.pause(deadline) => {}
                Err(TryLockError::WouldBlock) => {
                    let reason = format!("another process kept it locked for {LOCK_PATIENCE:?}");
                    return Err(io::Error::other(reason));
                }
                Err(TryLockError::Error(error)) => {
                    return Err(io::Error::other(format!("it cannot be locked: {error}")));
                }
            }
        }
    }

    fn failed(&self, error: io::Error) -> StoreError {
        StoreError::File { path: self.path.clone(), reason: error.to_string() }
    }

    fn read<T>(&self, look: impl FnOnce(&Table) -> T) -> Result<T, StoreError> {
        let mut journal = lock(&self.journal);
        let file = self.open_locked(false).map_err(|error| self.failed(error))?;
        journal.catch_up(&file.0).map_err(|error| self.failed(error))?;
        Ok(look(&journal.table))
    }

    /// Lets `change` edit the table, and writes down what it says it did.
    fn write<'a>(
        &self,
        key: &str,
        change: impl FnOnce(&mut Table) -> Result<Option<Change<'a>>, StoreError>,
    ) -> Result<(), StoreError> {
        let mut journal = lock(&self.journal);
        let file = self.open_locked(true).map_err(|error| self.failed(error))?;
        journal.catch_up(&file.0).map_err(|error| self.failed(error))?;
        let Some(change) = change(&mut journal.table)? else { return Ok(()) };
        journal.record(&file.0, key, change).map_err(|error| {
            // The table is ahead of the file now.
            *journal = Journal::default();
            self.failed(error)
        })
    }
}

/// Unlocks by name, since closing would not while a forked child has a copy of the descriptor.
struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FileStore").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.write(key, |table| table.set(key.as_bytes(), value).map(|()| Some(Change::Set(value))))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.read(|table| table.get(key.as_bytes()).map(<[u8]>::to_vec))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        let (mut total, text) = (0, std::cell::OnceCell::new());
        self.write(key, |table| {
            total = table.add(key.as_bytes(), delta)?;
            Ok(Some(Change::Set(text.get_or_init(|| total.to_string()).as_bytes())))
        })?;
        Ok(total)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        let mut reply = Vec::new();
        self.write(key, |table| {
            let stored;
            (stored, reply) = table.compare_set(key.as_bytes(), old, new)?;
            Ok(stored.then_some(Change::Set(new)))
        })?;
        Ok(reply)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.write(key, |table| {
            table.append(key.as_bytes(), value)?;
            Ok(Some(Change::Append(value)))
        })
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        let mut existed = false;
        self.write(key, |table| {
            existed = table.delete(key.as_bytes());
            Ok(existed.then_some(Change::Delete))
        })?;
        Ok(existed)
    }

    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.read(|table| table.has_all(keys))
    }
}
