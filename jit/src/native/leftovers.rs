//! Removes work folders that are never dropped: as their process exits, or after it was killed.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Error, Key, sys, trust};

pub(super) const PREFIX: &str = "rankwise_jit";

/// The duty to remove a folder, which a drop carries out.
///
/// The folder has a marker file, which is locked for as long as its process lives. One with no
/// marker is being made or is meant to be kept.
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
        // A file system with no locks has no markers.
        Self { folder: folder.to_owned(), lock: mark(folder).ok(), remover: Some(process::id()) }
    }

    pub(super) fn keep(mut self) {
        let _it_may_have_none = fs::remove_file(marker(&self.folder));
        self.remover = None;
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        // NFS would keep an open file, and with it the folder.
        drop(self.lock.take());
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

/// Named after the host, since a shared file system's locks may not reach the others.
fn marker(folder: &Path) -> PathBuf {
    let host = Key::new("host").with(rustix::system::uname().nodename().to_bytes());
    folder.join(format!(".lock-{host:.16}"))
}

fn mark(folder: &Path) -> io::Result<File> {
    // It gets its name only when it is locked.
    let draft = folder.join(".lock");
    let file = File::create_new(&draft)?;
    file.try_lock()?;
    fs::rename(draft, marker(folder))?;
    Ok(file)
}

/// Removes the folders in `parent` that this user's dead processes left on this host.
pub(super) fn sweep(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|it| it.file_name().as_bytes().starts_with(PREFIX.as_bytes())) {
        let is_ours = entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == trust::user());
        let marker = marker(&entry.path());
        let is_free = || {
            let file = File::options().write(true).open(&marker);
            // Its owner may have chosen to keep it since it was opened.
            file.is_ok_and(|file| file.try_lock().is_ok() && marker.exists())
        };
        if is_ours && is_free() {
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
