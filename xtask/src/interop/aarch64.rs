//! Tests that are built for aarch64, and run under qemu-user on a model of Graviton 2's core.
//!
//! That shows wrong instructions, flags and assumptions about C's types. It shows nothing of speed,
//! nor of the processor's weak memory model: the emulated threads keep the host's ordering.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::lab::peers::OLDEST_RUST;
use crate::lab::{Lab, Need};
use crate::shell::{forget_own_package, root, run};

pub const NEEDS: &[Need] = &[
    Need::Tool("qemu-aarch64", "qemu-user"),
    Need::Tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"),
    Need::Hosts,
    Need::Peer(OLDEST_RUST),
];

const CPU: &str = "neoverse-n1";

/// qemu 7.2 ignores advice about huge pages, and aborts when a forked child starts a thread.
const BEYOND_QEMU: [&str; 2] = ["large_blocks_ask_for_huge_pages", "a_forked_child_gets_a_thread"];

/// Runs its arguments where the kernel hands aarch64 programs to qemu, since tests start themselves
/// again as ranks. The rule belongs to a new user namespace and ends with it. That needs Linux 6.7,
/// and an older one refuses the mount. The pattern is the start of an ELF file for machine 183.
const EMULATE: &str = r#"mount -t binfmt_misc none "$0" &&
printf %s ':aarch64:M::\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00:'\
'\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff:'\
"$(command -v qemu-aarch64):F" > "$0/register" && exec "$@""#;

/// Gives each test of a program its own process. qemu 7.2 keeps memory for every thread that has
/// ended, and the conformance suite in one process took over 22 GiB.
const RUNNER: &str = r#"set -o pipefail
PATH=$(dirname "$0"):$PATH
"$@" --list --format=terse | sed -n 's/: test$//p' | xargs -d '\n' -n 1 -P "$(nproc)" "$1" --exact"#;

pub fn conformance(lab: &Lab) -> Result<()> {
    test(lab, &["--test=conformance"])
}

pub fn jit(lab: &Lab) -> Result<()> {
    test(lab, &["--test=kernels", "--test=native"])
}

/// Among them are the reductions, the JIT's mathematics, and the control of the float mode.
pub fn units(lab: &Lab) -> Result<()> {
    test(lab, &["--lib", "--test=devices"])
}

fn test(lab: &Lab, targets: &[&str]) -> Result<()> {
    let (rules, tools) = (lab.scratch.join("binfmt"), lab.scratch.join("tools"));
    fs::create_dir(&rules)?;
    fs::create_dir(&tools)?;
    write_script(&tools.join("cc"), &compiler("gcc"))?;
    write_script(&tools.join("c++"), &compiler("g++"))?;
    let runner = tools.join("run-tests");
    write_script(&runner, RUNNER)?;

    let mut cargo = Command::new("unshare");
    cargo.args(["--map-root-user", "--mount", "sh", "-c", EMULATE]).arg(rules);
    cargo.arg(OLDEST_RUST.program("cargo")).env("RUSTC", OLDEST_RUST.program("rustc"));
    forget_own_package(&mut cargo);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    cargo.env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu").env("QEMU_CPU", CPU);
    cargo.args(["test", "--offline", "--locked", "--no-fail-fast"]);
    cargo.args(["collectives", "devices", "jit"].map(|name| format!("--package=rankwise-{name}")));
    cargo.arg("--target=aarch64-unknown-linux-gnu").args(targets).current_dir(root());
    cargo.arg("--target-dir").arg(root().join("target/oldest-rust"));
    run(cargo.arg("--").args(BEYOND_QEMU.map(|name| format!("--skip={name}"))))
}

/// What the tests take for the system's compiler. A cross compiler has no `native` processor.
fn compiler(name: &str) -> String {
    format!(
        r#"for word; do
  shift
  [ "$word" = -mcpu=native ] && word=-mcpu={CPU}
  set -- "$@" "$word"
done
exec aarch64-linux-gnu-{name} "$@""#
    )
}

fn write_script(path: &Path, text: &str) -> Result<()> {
    fs::write(path, format!("#!/bin/bash\n{text}\n"))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
