//! Building for the systems that PyTorch's own wheels run on, whatever this one is.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::lab::backend;
use crate::lab::peers::{MANYLINUX, MANYLINUX_RUNTIME};
use crate::shell::{forget_own_package, root, run};

const TAG: &str = "manylinux_2_28_x86_64";
const TOOL_PREFIX: &str = "x86_64-conda-linux-gnu-";
/// `import torch` has loaded them before any library of ours needs them.
const OF_TORCH: [&str; 2] = ["libtorch_cpu.so", "libc10.so"];

pub(super) fn install() -> Result<()> {
    MANYLINUX.install()?;
    MANYLINUX_RUNTIME.install()
}

/// Where builds are kept between runs.
pub(super) fn target() -> PathBuf {
    root().join("target/manylinux")
}

fn tool(name: &str) -> PathBuf {
    MANYLINUX.program(&format!("{TOOL_PREFIX}{name}"))
}

/// `python -m module`.
pub(super) fn python(module: &str) -> Command {
    let mut python = MANYLINUX.command("python");
    forget_own_package(&mut python);
    python.args(["-m", module]);
    python
}

/// Builds the extension and the command, and unpacks their wheel into `folder`.
pub(super) fn unpacked_wheel(folder: &Path) -> Result<PathBuf> {
    let (packed, unpacked) = (folder.join("untagged"), folder.join("unpacked"));
    let mut build = python("build");
    build.env("CARGO_TARGET_DIR", target()).env("MATURIN_PEP517_ARGS", "--locked");
    build.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", tool("gcc")).env("CC", tool("gcc"));
    build.env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    // These also displace the builder's own flags, such as a `target-cpu`.
    let home = std::env::home_dir().context("there is no home folder")?;
    let cargo_home = std::env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from);
    let remap = format!("--remap-path-prefix={}=cargo", cargo_home.display());
    build.env("CARGO_ENCODED_RUSTFLAGS", remap);
    run(build.args(["--wheel", "--outdir"]).arg(&packed).arg(backend::source()))?;
    run(python("wheel").args(["unpack", "--dest"]).arg(&unpacked).arg(only_entry(&packed)?))?;
    only_entry(&unpacked)
}

/// Compiles and links a C++ library, lacking only `-o`.
///
/// The old libstdc++ gives all that it has. What the compiler's headers need beyond that comes from
/// the compiler's archive, and is not exported.
pub(super) fn cxx(source: &Path, flags: &[String]) -> Command {
    let mut gcc = Command::new(tool("gcc"));
    gcc.arg(source).arg(MANYLINUX_RUNTIME.folder().join("lib/libstdc++.so.6"));
    // Before PyTorch's libraries, since only some of their builds export the newer symbols.
    gcc.arg("-l:libstdc++.a").args(flags);
    gcc.args(["-lm", "-pthread", "-shared", "-shared-libgcc", "-fPIC", "-s"]);
    gcc.arg("-Wl,--exclude-libs=ALL,--no-undefined");
    gcc
}

/// Packs a wheel into `folder`, and tags it. auditwheel refuses one that needs a newer system.
pub(super) fn pack(unpacked: &Path, folder: &Path) -> Result<PathBuf> {
    let (packed, tagged) = (folder.join("packed"), folder.join("tagged"));
    remove_rpaths(unpacked)?;
    fs::create_dir(&packed)?;
    run(python("wheel").args(["pack", "--dest-dir"]).arg(&packed).arg(unpacked))?;
    let mut audit = python("auditwheel");
    audit.env("PATH", MANYLINUX.folder().join("bin"));
    audit.args(["repair", "--only-plat", "--plat", TAG]);
    audit.args(OF_TORCH.map(|library| format!("--exclude={library}")));
    run(audit.arg("--wheel-dir").arg(&tagged).arg(only_entry(&packed)?))?;
    only_entry(&tagged)
}

/// The compiler names its own folder in all that it links. That may be anybody's on another host.
fn remove_rpaths(path: &Path) -> Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| remove_rpaths(&entry?.path()))
    } else if fs::read(path)?.starts_with(b"\x7fELF") {
        run(MANYLINUX.command("patchelf").arg("--remove-rpath").arg(path))
    } else {
        Ok(())
    }
}

pub(super) fn only_entry(folder: &Path) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    ensure!(entries.len() == 1, "{} has {} entries, not one", folder.display(), entries.len());
    Ok(entries.remove(0).path())
}
