//! `cargo xtask semver`: what cargo-semver-checks finds broken since the first release.
//!
//! Every break must be in [`ACCEPTED`]. One that the first release's manual shows also needs an
//! upgrade step in `CHANGELOG.md`. This needs the repository's history.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::lab::peers;
use crate::shell::{cargo, root, run};

const FIRST_RELEASE: &str = "e77bc4e";
const ACCEPTED: &str = "xtask/first-release/breaks.txt";
/// It reads rustdoc's JSON, which changes with Rust, so a newer Rust may need a newer version.
const TOOL_VERSION: &str = "0.51.0";
/// The libraries of the first release.
const LIBRARIES: [&str; 9] =
    ["candle", "collectives", "debugger", "devices", "jit", "onnx", "runtime", "transport", "wire"];

pub fn main() -> Result<()> {
    let tool = install()?;
    let folder = root().join("target/semver");
    // Outside the checkout, which cargo would take for its workspace.
    let source = tempfile::tempdir()?;
    let unpack = ["-c", "git archive \"$0\" | tar -xC \"$1\"", FIRST_RELEASE];
    run(Command::new("sh").current_dir(root()).args(unpack).arg(source.path()))?;
    describe(source.path(), &folder, "first")?;
    describe(root(), &folder, "now")?;

    let mut found = BTreeSet::new();
    for library in LIBRARIES {
        let [first, now] = ["first", "now"].map(|it| folder.join(format!("{it}-{library}.json")));
        let mut check = Command::new(&tool);
        // By their versions alone, 0.2.0 may break anything.
        check.args(["semver-checks", "--release-type=minor", "--color=never"]);
        let done = check
            .arg("--baseline-rustdoc")
            .arg(first)
            .arg("--current-rustdoc")
            .arg(now)
            .output()?;
        let (report, log) = (String::from_utf8(done.stdout)?, String::from_utf8(done.stderr)?);
        let breaks = breaks(&report);
        ensure!(done.status.success() || !breaks.is_empty(), "cannot check {library}: {log}");
        println!("rankwise-{library}: {} breaks", breaks.len());
        found.extend(breaks.into_iter().map(|it| format!("{library}: {it}")));
    }

    let accepted = fs::read_to_string(root().join(ACCEPTED))?;
    let accepted = accepted.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let accepted = BTreeSet::from_iter(accepted.map(str::to_owned));
    found.difference(&accepted).for_each(|line| println!("+ {line}"));
    accepted.difference(&found).for_each(|line| println!("- {line}"));
    ensure!(found == accepted, "the breaks differ from those in {ACCEPTED}");
    Ok(())
}

fn install() -> Result<PathBuf> {
    let folder = peers::cache().join("semver-checks");
    let mut install = cargo();
    // Optimising it would take longer than all the checks.
    install.args(["install", "cargo-semver-checks", "--locked", "--debug", "--quiet"]);
    install.env("CARGO_PROFILE_DEV_DEBUG", "false").args(["--version", TOOL_VERSION]);
    run(install.arg("--root").arg(&folder))?;
    Ok(folder.join("bin/cargo-semver-checks"))
}

/// Writes `folder/NAME-LIBRARY.json` for each library. The tool could, but would build the
/// dependencies anew for each.
fn describe(workspace: &Path, folder: &Path, name: &str) -> Result<()> {
    let mut doc = cargo();
    doc.current_dir(workspace).args(["doc", "--locked", "--all-features", "--no-deps", "--quiet"]);
    doc.args(LIBRARIES.map(|library| format!("--package=rankwise-{library}")));
    let json = "-Zunstable-options --output-format=json --document-private-items \
                --document-hidden-items --cap-lints=allow";
    doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", json);
    run(doc.arg("--target-dir").arg(folder))?;
    for library in LIBRARIES {
        let written = folder.join(format!("doc/rankwise_{library}.json"));
        fs::rename(written, folder.join(format!("{name}-{library}.json")))?;
    }
    Ok(())
}

/// Each finding of a report as `LINT: ITEM`, without its place in the source.
fn breaks(report: &str) -> Vec<String> {
    let mut found = Vec::new();
    for section in report.split("--- failure ").skip(1) {
        let lint = section.split(':').next().unwrap_or_default();
        let items = section.split_once("Failed in:\n").map_or("", |it| it.1);
        for line in items.lines().take_while(|line| line.starts_with("  ")) {
            let is_filler = |word: &&str| ["in", "at", "file", "previously"].contains(word);
            let words = line.split_whitespace().filter(|word| !word.contains(".rs:"));
            let mut words = Vec::from_iter(words);
            while words.pop_if(|word| is_filler(word)).is_some() {}
            found.push(format!("{lint}: {}", words.join(" ").trim_end_matches(',')));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_is_known_without_its_place() {
        let report = "\n--- failure struct_missing: pub struct removed or renamed ---\n\n\
                      Description:\nIt cannot be imported.\n        ref: a link\n\nFailed in:\n  \
                      struct a::B, previously in file /tmp/x/src/lib.rs:3\n  \
                      struct a::C, previously in file src/c.rs:9\n\n";
        assert_eq!(breaks(report), ["struct_missing: struct a::B", "struct_missing: struct a::C"]);
    }
}
