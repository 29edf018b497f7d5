//! `mpi_bench.c` for each MPI and for oneCCL, and all three packed for another machine.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::peers::{MPICH, ONECCL, ONECCL_GPU, OPEN_MPI, Peer};
use super::programs::peer_source;
use crate::shell::{output, run, strip};

const BENCH: &str = "mpi_bench";

/// What a peer needs on one host, beside the libraries that its programs are linked to.
struct Files {
    peer: Peer,
    /// Launchers, and libraries that are opened at run time.
    programs: &'static [&'static str],
    /// Settings and messages, as patterns for the shell.
    data: &'static [&'static str],
}

const PACKED: [Files; 3] = [
    Files {
        peer: OPEN_MPI,
        programs: &["bin/mpirun", "bin/prte", "bin/prterun", "bin/prted"],
        data: &["etc/*.conf", "share/openmpi", "share/pmix", "share/prte"],
    },
    Files { peer: MPICH, programs: &["bin/mpirun", "bin/hydra_pmi_proxy"], data: &[] },
    Files {
        peer: ONECCL,
        programs: &[
            "bin/mpiexec",
            "bin/hydra_bstrap_proxy",
            "bin/hydra_pmi_proxy",
            "lib/libfabric.so.1",
        ],
        data: &["opt/mpi/etc/tuning_*_shm.dat"],
    },
];

/// The benchmark for `peer`: the one that was packed with it, or else one compiled into `scratch`.
pub fn bench(peer: Peer, scratch: &Path) -> Result<PathBuf> {
    let (packed, program) = (peer.program(BENCH), scratch.join(peer.name));
    if packed.exists() {
        return Ok(packed);
    }
    if !program.exists() {
        compile(peer, &program, &peer.folder().join("lib"))?;
    }
    Ok(program)
}

/// Where `peer`'s libraries are, as a value for `LD_LIBRARY_PATH`.
pub fn library_path(peer: Peer) -> Result<OsString> {
    let peers = [peer].into_iter().chain((peer == ONECCL).then_some(ONECCL_GPU));
    Ok(env::join_paths(peers.map(|peer| peer.folder().join("lib")))?)
}

fn compile(peer: Peer, program: &Path, rpath: &Path) -> Result<()> {
    let (folder, mut cc) = (peer.folder(), Command::new("cc"));
    // Below -O3, GCC would not vectorise the loop that writes fresh data.
    cc.arg("-O3").arg(peer_source("mpi_bench.c")).arg("-o").arg(program);
    cc.arg("-I").arg(folder.join("include")).arg("-L").arg(folder.join("lib"));
    cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(rpath);
    cc.args(["-Xlinker", "-rpath-link", "-Xlinker"]).arg(library_path(peer)?);
    if peer == ONECCL {
        cc.arg("-DONECCL").arg(peer_source("oneccl.cpp")).args(["-lccl", "-lstdc++"]);
    }
    run(cc.arg("-lmpi"))
}

/// Puts the MPIs, oneCCL and their benchmarks into `peers`, with only the files that they use.
/// The path must be absolute.
pub fn pack(peers: &Path) -> Result<()> {
    ONECCL_GPU.install()?;
    for Files { peer, programs, data } in PACKED {
        peer.install()?;
        let (from, to) = (peer.folder(), peers.join(peer.name));
        fs::create_dir_all(to.join("lib"))?;
        fs::create_dir_all(to.join("bin"))?;
        for program in programs {
            strip(&from.join(program), &to.join(program))?;
        }
        for pattern in data {
            let script = format!(r#"cp -RL --parents {pattern} "$0""#);
            run(Command::new("sh").current_dir(&from).args(["-c", &script]).arg(&to))?;
        }
        let bench = to.join("bin").join(BENCH);
        compile(peer, &bench, Path::new("$ORIGIN/../lib"))?;

        let linked = programs.iter().map(|program| from.join(program)).chain([bench]);
        for library in libraries(peer, linked)? {
            let name = library.file_name().context("a library has no name")?;
            let copy = to.join("lib").join(name);
            // 30 MB of Unicode tables, which come with the XML parser and are never read.
            match name.to_string_lossy().strip_prefix("libicudata.so.") {
                Some(version) => stand_in(&copy, &format!("char icudt{version}_dat[64];"))?,
                None => strip(&library, &copy)?,
            }
        }
    }
    Ok(())
}

/// The libraries of `peer`'s own that `programs` are linked to.
fn libraries(peer: Peer, programs: impl Iterator<Item = PathBuf>) -> Result<BTreeSet<PathBuf>> {
    let own = library_path(peer)?;
    let listed = output(Command::new("ldd").env("LD_LIBRARY_PATH", &own).args(programs))?;
    let names = listed.lines().filter_map(|line| Some(line.split_once(" => ")?.0.trim()));
    let find = |name| env::split_paths(&own).map(|it| it.join(name)).find(|path| path.exists());
    Ok(names.filter_map(find).collect())
}

fn stand_in(library: &Path, source: &str) -> Result<()> {
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&file, source)?;
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(library).arg(file.path()))
}
