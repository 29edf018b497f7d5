//! Which crate may depend on which.
//!
//! ```text
//! wire <- transport <- collectives <- runtime <- onnx, debugger <- cli
//!                                     runtime <- watch <- debugger <- torch
//!         devices   <- collectives <- elastic <- candle, runtime
//!         devices   <- jit         <- runtime
//! settings <- transport, devices
//! ```
//!
//! A crate may use whatever its arrows lead to, in any number of steps. Crates are known by their
//! folders, and the rules hold for optional, build and dev dependencies too.

mod graph;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use anyhow::{Result, ensure};

use self::graph::Graph;

/// Every crate's folder, with the folders directly beneath it.
const LAYERS: &[(&str, &[&str])] = &[
    ("wire", &[]),
    ("wire/settings", &[]),
    ("devices", &["wire/settings"]),
    ("transport", &["wire", "wire/settings"]),
    ("collectives", &["transport", "devices"]),
    ("collectives/elastic", &["collectives"]),
    ("collectives/torch", &["runtime/debugger"]),
    ("collectives/candle", &["collectives/elastic"]),
    ("jit", &["devices"]),
    ("runtime", &["collectives/elastic", "jit"]),
    ("runtime/onnx", &["runtime"]),
    ("runtime/watch", &["runtime"]),
    ("runtime/debugger", &["runtime/watch"]),
    ("runtime/cli", &["runtime/onnx", "runtime/debugger"]),
    ("xtask", &["wire/settings"]),
    ("xtask/first-release", &["collectives/candle", "runtime/onnx", "runtime/debugger"]),
    (HARNESS, &[]),
    ("xtask/probe", &["collectives/elastic", "jit"]),
];

/// Any crate's tests may use it.
const HARNESS: &str = "xtask/harness";

/// Outside packages that only one folder may bring in.
const CONFINED: &[(&str, &str)] = &[("tokio", "runtime/debugger")];

/// The folder of every crate.
pub fn folders() -> impl Iterator<Item = &'static str> {
    LAYERS.iter().map(|(folder, _)| *folder)
}

/// Fails with every breach of the layering in the workspace at `root`.
pub fn check(root: &Path) -> Result<()> {
    let breaches = breaches(&Graph::load(root)?);
    ensure!(breaches.is_empty(), "the layering is broken:\n  {}", breaches.join("\n  "));
    Ok(())
}

fn breaches(graph: &Graph) -> Vec<String> {
    let mut found = Vec::new();
    for (member, package) in graph.packages.iter().enumerate() {
        let Some(folder) = package.folder.as_deref() else { continue };
        if !LAYERS.iter().any(|(known, _)| *known == folder) {
            found.push(format!("{folder} has no place in xtask/src/layering/crates/mod.rs"));
            continue;
        }
        for &used in &package.dependencies {
            // A crate may name itself as a dev dependency, to turn on a feature for its tests.
            if let Some(other) = graph.packages[used].folder.as_deref()
                && ![folder, HARNESS].contains(&other)
                && !is_above(folder, other)
            {
                found.push(format!("{folder} must not depend on {other}"));
            }
        }
        for &(name, home) in CONFINED {
            if folder != home
                && let Some(chain) = chain_to(graph, member, name)
            {
                found.push(format!("{name} must stay inside {home}: {folder}{chain}"));
            }
        }
    }
    found
}

fn is_above(upper: &str, lower: &str) -> bool {
    let mut beneath = LAYERS.iter().filter(|(folder, _)| *folder == upper).flat_map(|row| row.1);
    beneath.any(|next| *next == lower || is_above(next, lower))
}

/// The shortest way from `member` to the package `name`. Other members answer for themselves, so
/// the search doesn't pass through them.
fn chain_to(graph: &Graph, member: usize, name: &str) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut queue = VecDeque::from([(member, String::new())]);
    while let Some((current, chain)) = queue.pop_front() {
        for &next in &graph.packages[current].dependencies {
            let package = &graph.packages[next];
            if package.folder.is_none() && seen.insert(next) {
                let chain = format!("{chain} -> {}", package.name);
                if package.name == name {
                    return Some(chain);
                }
                queue.push_back((next, chain));
            }
        }
    }
    None
}
