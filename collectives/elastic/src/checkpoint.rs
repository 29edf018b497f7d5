//! Snapshots on disk.
//!
//! A file is named `step-N.ckpt`, with N in nine digits. It is written under a name that ends in
//! `.draft`, and renamed once it is on disk. Integers are little-endian. `tests/elastic/samples`
//! has a file of each version.
//!
//! | Field | Contents |
//! |---|---|
//! | 8 bytes | `RWELASTC` |
//! | `u32` | The version |
//! | `u64`, and that many bytes | The settings that decide each step's samples, as text |
//! | 16 bytes | XXH3-128 of that text and all that follows this field |
//! | The rest, but for the fields below | The program's state |
//! | `u64`, `u64` | The number of rounds, and the number of steps |
//! | List | The sum of the ranks' residuals, in the order of the gradients, or with local steps, of the weights |
//! | List | The job's weights after an outer step, which replace those in the program's state |
//! | List | The outer momentum |
//!
//! A list is its `f32` elements and then their number as a `u64`, so the file is read from its end.
//! A list that the job has no use for is empty. Version 1 ends before the lists.
//!
//! The order of the [samples](crate::samples) is part of the format, and so are the programs'
//! states. A graph's state is a safetensors file of its parameters. A candle model's is a line of
//! text for each tensor, with its name, dtype and shape, then a zero byte, the tensors' elements,
//! and the learning rate as an `f64`. `_elastic/state.py` in the Python package describes a PyTorch
//! program's.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rankwise_collectives::warn;
use rankwise_wire::{Encoder, WireRead};
use xxhash_rust::xxh3::Xxh3;

use crate::carried::Carried;
use crate::error::{Error, Result};
use crate::snapshot::{self, Position};
use crate::state::State;

const MAGIC: [u8; 8] = *b"RWELASTC";
const VERSION: u32 = 2;
const SETTINGS_LIMIT: usize = 4 << 10;
/// So that saving takes a fiftieth of the time at most, of which little holds up the steps.
const INTERVAL_PER_COST: u32 = 50;
const LEAST_INTERVAL: Duration = Duration::from_secs(1);
const SUFFIX: &str = ".ckpt";

#[derive(Debug)]
pub(crate) struct Checkpoints {
    folder: PathBuf,
    /// What a job that resumes must have too.
    settings: String,
    interval: Option<Duration>,
    /// When the last was begun, and how long it took.
    last: Option<(Instant, Duration)>,
    snapshot_cost: Duration,
    saving: Option<JoinHandle<(Instant, Duration)>>,
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |reason| Error::Checkpoint { path: path.into(), reason }
}

impl Checkpoints {
    pub(crate) fn open(
        folder: &Path,
        settings: String,
        interval: Option<Duration>,
    ) -> Result<Self> {
        // The program may change its folder, and should hear now if this one is of no use.
        let folder = std::path::absolute(folder).map_err(at(folder))?;
        let usable = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        usable.map_err(at(&folder))?;
        Ok(Self {
            folder,
            settings,
            interval,
            last: None,
            snapshot_cost: Duration::ZERO,
            saving: None,
        })
    }

    /// The step of the latest that is whole, and its snapshot with what is [`Carried`].
    pub(crate) fn latest(&self) -> Result<Option<(u64, Vec<u8>)>> {
        let mut damage = None;
        for (step, path) in list(&self.folder, SUFFIX).map_err(at(&self.folder))?.iter().rev() {
            match read(path).map_err(at(path)) {
                Ok((theirs, _)) if theirs != self.settings => {
                    let (other, ours) = (path.display().to_string(), self.settings.clone());
                    return Err(Error::Mismatch { other, theirs, ours });
                }
                Ok((_, snapshot)) => {
                    damage.inspect(|error| warn(format_args!("{error}; resuming at step {step}")));
                    return Ok(Some((*step, snapshot)));
                }
                Err(Error::Checkpoint { path, reason })
                    if reason.kind() == io::ErrorKind::InvalidData =>
                {
                    damage.get_or_insert(Error::Checkpoint { path, reason });
                }
                Err(error) => return Err(error),
            }
        }
        damage.map_or(Ok(None), Err)
    }

    /// Whether it is time for another.
    pub(crate) fn is_due(&mut self) -> bool {
        if self.saving.as_ref().is_some_and(|it| !it.is_finished()) {
            return false;
        }
        self.wait();
        let usual = |cost: Duration| LEAST_INTERVAL.max(cost * INTERVAL_PER_COST);
        self.last
            .is_none_or(|(since, cost)| since.elapsed() >= self.interval.unwrap_or(usual(cost)))
    }

    /// A snapshot for the next checkpoint, whose cost includes the time for this.
    pub(crate) fn snapshot(
        &mut self,
        state: &mut dyn State,
        position: Position,
    ) -> Result<Vec<u8>> {
        self.wait();
        let since = Instant::now();
        let snapshot = snapshot::take(state, position);
        self.snapshot_cost = since.elapsed();
        snapshot
    }

    /// Saves in the background. A full disk is no reason to stop training, so it gives a warning.
    pub(crate) fn save_later(
        &mut self,
        step: u64,
        snapshot: Vec<u8>,
        carried: Carried<'_>,
    ) -> Result<()> {
        let (since, earlier) = (Instant::now(), self.snapshot_cost + carried.cost);
        let body = carried.append_to(snapshot);
        let (folder, settings) = (self.folder.clone(), self.settings.clone());
        let save = move || {
            if let Err(error) = write(&folder, &settings, step, &body).map_err(at(&folder)) {
                warn(format_args!("step {step} has no checkpoint: {error}"));
            }
            (since, earlier + since.elapsed())
        };
        self.saving = Some(thread::Builder::new().name("rankwise-save".into()).spawn(save)?);
        Ok(())
    }

    pub(crate) fn save(&self, step: u64, snapshot: Vec<u8>, carried: Carried<'_>) -> Result<()> {
        let body = carried.append_to(snapshot);
        write(&self.folder, &self.settings, step, &body).map_err(at(&self.folder))
    }

    pub(crate) fn wait(&mut self) {
        self.last = self.saving.take().and_then(|it| it.join().ok()).or(self.last);
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.wait();
    }
}

/// The files `step-N` with this suffix, by step.
fn list(folder: &Path, suffix: &str) -> io::Result<Vec<(u64, PathBuf)>> {
    let step_of = |name: &str| {
        name.strip_prefix("step-")?.strip_suffix(suffix)?.split('.').next()?.parse().ok()
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        files.extend(entry.file_name().to_str().and_then(step_of).map(|it| (it, entry.path())));
    }
    files.sort();
    Ok(files)
}

fn hash(settings: &str, snapshot: &[u8]) -> [u8; 16] {
    let mut hash = Xxh3::new();
    [settings.as_bytes(), snapshot].into_iter().for_each(|part| hash.update(part));
    hash.digest128().to_le_bytes()
}

fn write(folder: &Path, settings: &str, step: u64, snapshot: &[u8]) -> io::Result<()> {
    let (name, mut head) = (format!("step-{step:09}"), Encoder::new());
    head.value(MAGIC).value(VERSION).str(settings).value(hash(settings, snapshot));
    rankwise_transport::limits::check_file_size((head.as_bytes().len() + snapshot.len()) as u64)?;
    let prefix = format!("{name}.");
    let mut draft = tempfile::Builder::new();
    let mut draft =
        draft.prefix(&prefix).suffix(".draft").make_in(folder, |path| File::create_new(path))?;
    draft.write_all(head.as_bytes())?;
    draft.write_all(snapshot)?;
    draft.as_file().sync_all()?;
    draft.persist(folder.join(name + SUFFIX))?;
    File::open(folder)?.sync_all()?;

    // The one before stays, in case this one is damaged later. Drafts are of ranks that died.
    for (suffix, kept) in [(SUFFIX, 1), (".draft", 0)] {
        for (_, path) in list(folder, suffix)?.iter().rev().filter(|it| it.0 < step).skip(kept) {
            let _another_rank_may_have = fs::remove_file(path);
        }
    }
    Ok(())
}

/// The settings and the snapshot. A damaged file is `InvalidData`.
fn read(path: &Path) -> io::Result<(String, Vec<u8>)> {
    let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is damaged or incomplete");
    let mut file = File::open(path)?;
    let (Ok(MAGIC), Ok(version)) = (file.recv_value(), file.recv_value::<u32>()) else {
        return Err(damaged());
    };
    if !(1..=VERSION).contains(&version) {
        let reason = format!("it has version {version}, and this rankwise reads up to {VERSION}");
        return Err(io::Error::other(reason));
    }
    let (Ok(settings), Ok(expected)) =
        (file.recv_string(SETTINGS_LIMIT), file.recv_value::<[u8; 16]>())
    else {
        return Err(damaged());
    };
    let mut snapshot = Vec::new();
    file.read_to_end(&mut snapshot)?;
    if hash(&settings, &snapshot) != expected {
        return Err(damaged());
    }
    Ok((settings, if version == 1 { Carried::NOTHING.append_to(snapshot) } else { snapshot }))
}
