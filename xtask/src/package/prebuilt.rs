//! The C++ backend, compiled ahead for releases of PyTorch.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};

use super::manylinux;
use crate::lab::peers::{MANYLINUX, MIDDLE_TORCHES, NEWEST_TORCH, OLDEST_TORCH, Peer};
use crate::shell::{output, run};

const LOCATE: &str = "import importlib.metadata as m, json, sysconfig
print(json.dumps([m.version('torch').partition('+')[0], sysconfig.get_path('platlib')]))";
const FLAGS: &str = "import json, pathlib, sys
from rankwise._library import flags
print(json.dumps(flags(pathlib.Path(sys.argv[1]))))";

/// An installed PyTorch.
#[derive(Debug)]
pub struct Torch {
    pub(super) peer: Peer,
    pub(super) release: String,
    /// The folders of packages that it needs, its own first.
    pub(super) path: Vec<PathBuf>,
}

impl Torch {
    pub fn install(peer: Peer) -> Result<Self> {
        peer.install()?;
        let found = output(peer.command("python").args(["-I", "-c", LOCATE]))?;
        let (release, packages): (String, PathBuf) = serde_json::from_str(&found)?;
        let mut path = vec![packages];
        if MIDDLE_TORCHES.contains(&peer) {
            path.extend(Self::install(NEWEST_TORCH)?.path);
            // For cuRAND, which the newest does without.
            path.extend(Self::install(OLDEST_TORCH)?.path);
        }
        Ok(Self { peer, release, path })
    }

    /// The name of the backend for it.
    pub(super) fn library(&self) -> String {
        format!("torch-{}.so", self.release)
    }
}

/// Adds a backend for each of `torches` to the package `rankwise` in `folder`, from its own source.
pub fn add(folder: &Path, torches: &[Torch]) -> Result<()> {
    manylinux::install()?;
    let waiting = Mutex::new(torches.iter());
    let next = || waiting.lock().expect("nothing panics under it").next();
    let work = || std::iter::from_fn(next).try_for_each(|torch| add_one(folder, torch));
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker does not panic"))
    })
}

fn add_one(folder: &Path, torch: &Torch) -> Result<()> {
    let sources = folder.join("rankwise/c10d");
    let mut python = MANYLINUX.command("python");
    python.current_dir(folder).args(["-B", "-c", FLAGS]).arg(torch.path[0].join("torch"));
    let flags: Vec<String> = serde_json::from_str(&output(&mut python)?)?;
    let mut compile = manylinux::cxx(Path::new("backend.cpp"), &flags);

    let mut inputs = DefaultHasher::new();
    (format!("{compile:?}"), MANYLINUX.version("gxx_impl_linux-64")?).hash(&mut inputs);
    files_in(&sources)?.hash(&mut inputs);
    let cache = manylinux::target().join(format!("c10d/{:016x}", inputs.finish()));
    let library = cache.join(torch.library());
    if !library.exists() {
        fs::create_dir_all(&cache)?;
        let unfinished = library.with_extension("part");
        run(compile.current_dir(&sources).arg("-o").arg(&unfinished))?;
        fs::rename(unfinished, &library)?;
    }
    fs::create_dir_all(sources.join("prebuilt"))?;
    fs::copy(library, sources.join("prebuilt").join(torch.library()))?;
    Ok(())
}

fn files_in(folder: &Path) -> Result<BTreeMap<std::ffi::OsString, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))? {
        let entry = entry?;
        if entry.path().is_file() {
            files.insert(entry.file_name(), fs::read(entry.path())?);
        }
    }
    Ok(files)
}
