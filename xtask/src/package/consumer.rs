//! A program that depends on one package, made of the first example in that package's README.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::installed::{VERSION, git_url};
use super::registry::Registry;
use crate::shell::{output, run};

/// Where a program gets our crates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    Packages,
    Git,
}

fn dependencies(package: &str, source: Source) -> String {
    let ours = |name: &str| match source {
        Source::Packages => format!("{name} = \"{VERSION}\"\n"),
        Source::Git => format!("{name}.git = {:?}\n", git_url()),
    };
    // The user of a package that extends another library has that one already.
    let extended = match package {
        "rankwise-candle" => "candle-core = \"0.11\"\ncandle-nn = \"0.11\"\n".into(),
        "rankwise-debugger" | "rankwise-onnx" | "rankwise-watch" => ours("rankwise-runtime"),
        _ => String::new(),
    };
    ours(package) + &extended
}

pub(super) struct Consumer<'a> {
    registry: &'a Registry,
    name: String,
    source: Source,
}

impl<'a> Consumer<'a> {
    pub fn new(registry: &'a Registry, package: &str, source: Source) -> Result<Self> {
        let name = format!("uses-{package}-from-{source:?}").to_lowercase();
        let folder = registry.folder.join(&name);
        fs::create_dir_all(folder.join("src"))?;
        let manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n\n[dependencies]\n{}",
            dependencies(package, source)
        );
        fs::write(folder.join("Cargo.toml"), manifest)?;
        let readme = fs::read_to_string(registry.source(package).join("README.md"))?;
        let program = program(&readme).with_context(|| format!("{package} has no example"))?;
        fs::write(folder.join("src/main.rs"), program)?;
        let consumer = Self { registry, name, source };
        run(&mut consumer.cargo("fetch"))?;
        Ok(consumer)
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = match self.source {
            Source::Packages => self.registry.patched_cargo(subcommand),
            Source::Git => self.registry.cargo(subcommand),
        };
        cargo.current_dir(self.registry.folder.join(&self.name));
        cargo
    }

    /// How many of our crates it compiles, and how many others. Two versions count as two.
    pub fn count_crates(&self) -> Result<(usize, usize)> {
        let tree = output(self.cargo("tree").args(["--edges=normal,build", "--prefix=none"]))?;
        let crates =
            BTreeSet::from_iter(tree.lines().skip(1).filter_map(|it| it.split(" (").next()));
        let ours = crates.iter().filter(|name| name.starts_with("rankwise")).count();
        Ok((ours, crates.len() - ours))
    }

    /// Returns the program.
    pub fn build(&self, profile: &str) -> Result<PathBuf> {
        run(self.cargo("build").args(["--profile", profile]))?;
        let folder = if profile == "dev" { "debug" } else { profile };
        Ok(self.registry.folder.join("target").join(folder).join(&self.name))
    }
}

/// Makes a whole program of the first example, as rustdoc would.
fn program(readme: &str) -> Option<String> {
    let example = readme.split_once("```rust")?.1.split_once('\n')?.1.split_once("\n```")?.0;
    let lines = example.lines().map(|line| line.strip_prefix("# ").unwrap_or(line));
    let body = Vec::from_iter(lines).join("\n");
    if body.contains("fn main(") {
        return Some(body);
    }
    let returns = if body.ends_with("(())") { "-> Result<(), impl std::fmt::Debug> " } else { "" };
    Some(format!("fn main() {returns}{{\n{body}\n}}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_example_becomes_main() {
        let readme = "```rust,no_run\ngo()?;\n# Ok::<(), E>(())\n```\n```rust\nno();\n```\n";
        let main = "fn main() -> Result<(), impl std::fmt::Debug> {\ngo()?;\nOk::<(), E>(())\n}\n";
        assert_eq!(program(readme).unwrap(), main);
        assert_eq!(program("```rust\ngo();\n```").unwrap(), "fn main() {\ngo();\n}\n");
        assert_eq!(program("```rust\nfn main() {}\n```").unwrap(), "fn main() {}");
        assert_eq!(program("No example."), None);
    }
}
