//! A cache on disk, shared by ranks and runs.

mod entry;
mod folder;

use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use folder::{Draft, Entries};
use rankwise_settings::{Place, jit};

use super::{Error, Key, Result, WorkOptions, settings, warn};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The settings of a [`Cache`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheOptions {
    /// Past this size, the entries that were used least recently go. The default is 1 GiB.
    pub max_bytes: u64,
    /// How long to wait for another process that is building the same entry, before building it
    /// too. The default is a minute.
    pub max_wait: Duration,
    /// Where the compiler works.
    pub work: WorkOptions,
}

impl Default for CacheOptions {
    fn default() -> Self {
        Self { max_bytes: 1 << 30, max_wait: Duration::from_secs(60), work: WorkOptions::default() }
    }
}

impl CacheOptions {
    /// The defaults, changed by `RANKWISE_JIT_CACHE_SIZE` and [`WorkOptions::from_env`].
    ///
    /// # Errors
    /// [`Error::Variable`].
    pub fn from_env() -> Result<Self> {
        let defaults = Self::default();
        let max_bytes = jit::CACHE_SIZE
            .read()
            .size()
            .map_err(Error::variable)?
            .map_or(defaults.max_bytes, |it| it as u64);
        Ok(Self { max_bytes, work: WorkOptions::from_env()?, ..defaults })
    }
}

/// What a [`Cache`] and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Requests that an entry answered, with or without waiting for it.
    pub hits: u64,
    /// Requests that needed a build, whether or not that succeeded.
    pub compilations: u64,
    /// Entries that were built again because they were damaged or could not be trusted.
    pub rejected: u64,
    /// Builds whose result could not be stored.
    pub failed_stores: u64,
    /// Entries that were removed to stay within the limit.
    pub evictions: u64,
}

/// Built artefacts on disk, by [`Key`]. Any number of threads and processes may share the folder,
/// and those that want the same entry at the same time build it once.
///
/// A folder that is full, read-only or gone costs only speed: the artefact is built and returned,
/// with one warning. A folder that other users can write is an error.
///
/// An entry that is damaged, or that another user owns or can write, is built again. If a builder
/// is killed, a process that waits for it takes over. On a file system without locks, each process
/// builds for itself. Hosts with different processors can share a folder.
///
/// Root is trusted, so a container image can hold a read-only cache that root has filled. Where the
/// folders are mounted `noexec`, libraries are loaded from memory, which takes a descriptor for
/// each.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<PathBuf>,
    options: CacheOptions,
    stats: Arc<Mutex<CacheStats>>,
}

pub(crate) struct Built {
    pub payload: Vec<u8>,
    /// Why it must not be stored: nothing could tell when it is out of date.
    pub unfit: Option<&'static str>,
}

enum Lookup {
    Found(Vec<u8>),
    Missing(Option<Draft>),
}

impl Cache {
    /// The cache in `RANKWISE_JIT_CACHE`, or else in `~/.cache/rankwise/jit`. If that default
    /// folder is refused, there is a warning and nothing is stored.
    ///
    /// # Errors
    /// As [`open`](Self::open), or [`Error::Variable`].
    pub fn from_env() -> Result<Cache> {
        let options = CacheOptions::from_env()?;
        match jit::CACHE.read().place().unwrap_or(Place::Usual) {
            Place::Off => Ok(Self::disabled(options)),
            Place::At(folder) => Self::open(folder, options),
            Place::Usual => Self::open(settings::usual_cache(), options.clone()).or_else(|error| {
                warn(format_args!("kernels will not be cached: {error}"));
                Ok(Self::disabled(options))
            }),
        }
    }

    /// The cache in `folder`, which is made if need be.
    ///
    /// # Errors
    /// [`Error::UnsafeFolder`], or [`Error::Io`] if the path cannot be that of a folder.
    pub fn open(folder: impl AsRef<Path>, options: CacheOptions) -> Result<Cache> {
        let folder = folder.as_ref();
        let folder = path::absolute(folder).map_err(|error| Error::io("open", folder, error))?;
        match Entries::open(&folder) {
            Err(error @ Error::UnsafeFolder { .. }) => Err(error),
            Err(error) if error.io_kind() == Some(ErrorKind::NotADirectory) => Err(error),
            _ => Ok(Self { folder: Some(folder), ..Self::disabled(options) }),
        }
    }

    /// A cache that stores nothing, so that every request is a build.
    pub fn disabled(options: CacheOptions) -> Cache {
        Self { folder: None, options, stats: Arc::default() }
    }

    /// Its folder, unless it is disabled.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Its settings.
    pub fn options(&self) -> &CacheOptions {
        &self.options
    }

    /// What it has done so far.
    pub fn stats(&self) -> CacheStats {
        self.count(|_| ())
    }

    /// Removes every entry. Libraries that are loaded are not affected.
    ///
    /// # Errors
    /// [`Error::UnsafeFolder`] or [`Error::Io`].
    pub fn clear(&self) -> Result<()> {
        self.folder().map_or(Ok(()), |folder| Entries::open(folder)?.trim(0, None).map(drop))
    }

    /// The bytes stored under `key`, or else those that `build` returns, which are then stored.
    /// A failed build is not remembered.
    ///
    /// # Errors
    /// Whatever `build` returns, or [`Error::UnsafeFolder`].
    pub fn get_or_build<E: From<Error>>(
        &self,
        key: &Key,
        build: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        self.get_or_rebuild(key, &|_| true, || Ok(Built { payload: build()?, unfit: None }))
    }

    /// As [`get_or_build`](Self::get_or_build), but an entry that is not current is replaced.
    pub(crate) fn get_or_rebuild<E: From<Error>>(
        &self,
        key: &Key,
        is_current: &dyn Fn(&[u8]) -> bool,
        build: impl FnOnce() -> Result<Built, E>,
    ) -> Result<Vec<u8>, E> {
        let draft = match self.look_up(key, is_current)? {
            Lookup::Found(payload) => {
                self.count(|stats| stats.hits += 1);
                return Ok(payload);
            }
            Lookup::Missing(draft) => draft,
        };
        self.count(|stats| stats.compilations += 1);
        let Built { payload, unfit } = build()?;
        let failure = match unfit {
            Some(reason) => self.folder().map(|_| reason.to_owned()),
            None => self.store(key, &payload, draft).err().map(|error| error.to_string()),
        };
        if let Some(error) = failure
            && self.count(|stats| stats.failed_stores += 1).failed_stores == 1
        {
            warn(format_args!("a kernel was not cached, and will be compiled again: {error}"));
        }
        Ok(payload)
    }

    /// Waits until there is an entry, or it is our turn to build it.
    fn look_up(&self, key: &Key, is_current: &dyn Fn(&[u8]) -> bool) -> Result<Lookup> {
        let Some(folder) = self.folder() else { return Ok(Lookup::Missing(None)) };
        let read =
            |entries: &Entries| Ok::<_, Error>(entries.read(key)?.filter(|it| is_current(it)));
        let start = Instant::now();
        loop {
            // Opened anew each time, since the folder may be wiped at any moment.
            let entries = match Entries::open(folder) {
                Ok(entries) => entries,
                Err(error @ Error::UnsafeFolder { .. }) => return Err(error),
                Err(_) => return Ok(Lookup::Missing(None)),
            };
            let mut found = read(&entries);
            if let Ok(Some(payload)) = found {
                return Ok(Lookup::Found(payload));
            }
            let draft = match entries.claim(key) {
                Ok(None) if start.elapsed() < self.options.max_wait => {
                    thread::sleep((start.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
                    continue;
                }
                // A frozen builder, a read-only folder, or a file system without locks.
                Ok(None) | Err(_) => None,
                Ok(Some(draft)) => {
                    // The last builder may have finished since we looked.
                    found = read(draft.entries());
                    Some(draft)
                }
            };
            return Ok(match found {
                Ok(Some(payload)) => Lookup::Found(payload),
                Ok(None) => Lookup::Missing(draft),
                Err(error) => {
                    log::warn!("{error}; building it again");
                    self.count(|stats| stats.rejected += 1);
                    Lookup::Missing(draft)
                }
            });
        }
    }

    fn store(&self, key: &Key, payload: &[u8], draft: Option<Draft>) -> Result<()> {
        let (Some(folder), limit) = (self.folder(), self.options.max_bytes) else { return Ok(()) };
        if folder::footprint(payload) > limit {
            let reason = format!("{} bytes exceed the cache's limit of {limit}", payload.len());
            return Err(Error::io("write in", folder, std::io::Error::other(reason)));
        }
        let evicted = match draft.map(|draft| draft.publish(key, payload, limit)) {
            Some(Ok(evicted)) => evicted,
            // There was no lock to be had, or the folder was wiped during the build.
            _ => Entries::open(folder)?.private_draft()?.publish(key, payload, limit)?,
        };
        self.count(|stats| stats.evictions += evicted);
        Ok(())
    }

    fn count(&self, change: impl FnOnce(&mut CacheStats)) -> CacheStats {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut stats);
        *stats
    }
}
