//! Removes work folders that are never dropped: as their process exits, or after it was killed.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::trust::STICKY;
use super::{Error, Key, sys, trust, warn};

/// How the folders' names start. It tells the host, since a shared file system's locks may not reach
/// the others.
pub(super) fn prefix() -> String {
    let host = Key::new("host").with(rankwise_settings::host::name().as_bytes());
    format!("rankwise_jit_{host:.16}")
}

/// The duty to remove a folder, which a drop carries out.
///
/// The folder is locked for as long as its process lives, and marked by its sticky bit, which is
/// cheaper than a file. One with no mark is being made or is meant to be kept.
#[derive(Debug)]
pub(super) struct Temporary {
    folder: PathBuf,
    lock: Option<File>,
    /// The process that removes it. A forked child must not.
    remover: Option<u32>,
}

impl Temporary {
    pub(super) fn new(folder: &Path) -> Self {
        if let Some(mut live) = live() {
            live.push(folder.to_owned());
        }
        // A file system with no locks has no marks.
        Self { folder: folder.to_owned(), lock: mark(folder).ok(), remover: Some(process::id()) }
    }

    pub(super) fn keep(mut self) {
        if let Some(Err(error)) = self.lock.as_ref().map(|it| set_mark(it, false)) {
            warn(format_args!("{}", Error::io("keep", &self.folder, error)));
        }
        self.remover = None;
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if self.remover == Some(process::id()) {
            remove(&self.folder);
        }
        if let Some(mut live) = live() {
            live.retain(|folder| *folder != self.folder);
        }
    }
}

/// The folders to remove at exit. A forked child, whose copy may be locked for ever, gets none.
fn live() -> Option<MutexGuard<'static, Vec<PathBuf>>> {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    extern "C" fn remove_all() {
        live().iter().flat_map(|live| live.iter()).for_each(|folder| remove(folder));
    }
    let me = process::id();
    match OWNER.compare_exchange(0, me, Ordering::Relaxed, Ordering::Relaxed) {
        Ok(_) => sys::at_exit(remove_all),
        Err(owner) if owner == me => {}
        Err(_) => return None,
    }
    Some(LIVE.lock().unwrap_or_else(PoisonError::into_inner))
}

fn mark(path: &Path) -> io::Result<File> {
    let folder = File::open(path)?;
    folder.try_lock()?;
    set_mark(&folder, true)?;
    Ok(folder)
}

fn set_mark(folder: &File, is_marked: bool) -> io::Result<()> {
    folder.set_permissions(Permissions::from_mode(if is_marked { 0o700 | STICKY } else { 0o700 }))
}

/// Removes the folders in `parent` that this user's dead processes left on this host.
pub(super) fn sweep(parent: &Path) {
    let (entries, prefix) = (fs::read_dir(parent).into_iter().flatten().flatten(), prefix());
    let is_marked =
        |it: Metadata| it.is_dir() && it.uid() == trust::user() && it.mode() & STICKY != 0;
    for entry in entries.filter(|it| it.file_name().as_bytes().starts_with(prefix.as_bytes())) {
        // The mark is read again under the lock: its owner may have chosen to keep it meanwhile.
        if entry.metadata().is_ok_and(is_marked)
            && let Ok(folder) = File::open(entry.path())
            && folder.try_lock().is_ok()
            && folder.metadata().is_ok_and(is_marked)
        {
            remove(&entry.path());
        }
    }
}

fn remove(folder: &Path) {
    // A compiler that is still running may add a file meanwhile.
    if let Err(error) = fs::remove_dir_all(folder).or_else(|_| fs::remove_dir_all(folder)) {
        log::debug!("{}", Error::io("remove", folder, error));
    }
}
