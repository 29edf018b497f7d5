//! A stand-in for crates.io.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::installed::{COMMAND, VERSION};
use crate::shell::{cargo, output, run};

/// Cargo takes its paths as relative to the folder above its own.
const PATCHES: &str = "settings/patches.toml";

/// The packages, unpacked in a folder outside the checkout, where they stand in for crates.io.
pub(super) struct Registry {
    pub folder: PathBuf,
    pub names: Vec<String>,
}

impl Registry {
    pub fn pack(folder: &Path) -> Result<Self> {
        let metadata = output(cargo().args(["metadata", "--format-version=1", "--no-deps"]))?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let mut names = Vec::new();
        for package in metadata["packages"].as_array().context("cargo lists no packages")? {
            if package["publish"].is_null() {
                names.push(check_manifest(package)?);
            }
        }
        let registry = Self { folder: folder.into(), names };

        let mut package = cargo();
        package.args(["package", "--locked", "--no-verify", "--allow-dirty", "--quiet"]);
        package.arg("--target-dir").arg(folder);
        run(package.args(registry.names.iter().map(|name| format!("--package={name}"))))?;
        let mut patches = String::from("[patch.crates-io]\n");
        for name in &registry.names {
            let archive = folder.join(format!("package/{name}-{VERSION}.crate"));
            run(Command::new("tar").arg("-xf").arg(archive).current_dir(folder))?;
            for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(
                    registry.source(name).join(file).is_file(),
                    "{name} is packed without {file}"
                );
            }
            patches += &format!("{name}.path = \"{name}-{VERSION}\"\n");
        }
        fs::create_dir(folder.join("settings"))?;
        fs::write(folder.join(PATCHES), patches)?;
        Ok(registry)
    }

    pub fn source(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}-{VERSION}"))
    }

    /// A cargo that sees neither the checkout nor its settings.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = cargo();
        cargo.current_dir(&self.folder).env("CARGO_TARGET_DIR", self.folder.join("target"));
        cargo.args([subcommand, "--quiet"]);
        cargo
    }

    /// One that finds our crates here.
    pub fn patched_cargo(&self, subcommand: &str) -> Command {
        let mut cargo = self.cargo(subcommand);
        cargo.arg("--config").arg(self.folder.join(PATCHES));
        cargo
    }

    /// Runs a `cargo install` of the command into the folder `name`. Returns the program.
    pub fn install(&self, name: &str, install: &mut Command) -> Result<PathBuf> {
        run(install.arg("--root").arg(self.folder.join(name)))?;
        Ok(self.folder.join(name).join("bin").join(COMMAND))
    }
}

/// Returns the package's name.
fn check_manifest(package: &Value) -> Result<String> {
    let name = package["name"].as_str().context("a package has no name")?;
    for field in ["description", "license", "rust_version", "readme"] {
        ensure!(package[field].is_string(), "{name}'s manifest has no {field}");
    }
    let keywords = package["keywords"].as_array().map_or(0, Vec::len);
    ensure!((1..=5).contains(&keywords), "{name} has {keywords} keywords, not 1 to 5");
    Ok(name.to_owned())
}
