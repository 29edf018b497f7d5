//! The oldest Rust that the manifests promise, for the two processors that are meant to work.

use anyhow::Result;

use crate::lab::Lab;
use crate::lab::peers::OLDEST_RUST;
use crate::shell::{forget_own_package, root, run};

/// Nothing is linked or run. candle states no oldest Rust of its own, and builds C++.
pub fn check(_: &Lab) -> Result<()> {
    let mut cargo = OLDEST_RUST.command("cargo");
    forget_own_package(&mut cargo);
    cargo.current_dir(root()).env("RUSTC", OLDEST_RUST.program("rustc"));
    cargo
        .args(["check", "--offline", "--keep-going"])
        .args(crate::shell::EVERYTHING)
        .arg("--exclude=rankwise-candle");
    cargo.args(["--target=x86_64-unknown-linux-gnu", "--target=aarch64-unknown-linux-gnu"]);
    run(cargo.arg("--target-dir").arg(root().join("target/oldest-rust")))
}
