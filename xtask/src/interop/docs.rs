//! Runs the manual's examples, as [`crate::manual`] reads them, in a new folder for each page.
//!
//! `PAGES="README.md docs/elastic.md"` picks pages. In the examples, `../rankwise/` is the checkout,
//! and `rankwise`, `python` and `torchrun` are the lab's.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use super::torch::{BACKEND, PROFILE};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, Need, backend, job};
use crate::manual::{self, Example, Shown};
use crate::shell::{cargo, forget_own_package, output, root};

pub const NEEDS: &[Need] = &[Need::Peer(TORCH), BACKEND, Need::Crates];

/// Where the manual has its reader's clone.
const CLONE: &str = "../rankwise/";
/// A block may be the first to compile our crates.
const BLOCK_LIMIT: Duration = Duration::from_secs(400);

pub fn examples(lab: &Lab) -> Result<()> {
    let picked = env::var("PAGES").unwrap_or_default();
    let mut pages = Vec::from_iter(picked.split_whitespace().map(|page| root().join(page)));
    if pages.is_empty() {
        pages = manual::pages()?;
    }
    let mut failed = Vec::new();
    for page in &pages {
        let name = page.strip_prefix(root()).unwrap_or(page).display().to_string();
        let start = Instant::now();
        match run_page(lab, page) {
            Ok(()) => println!("{name} ... ok ({:.1?})", start.elapsed()),
            Err(error) => failed.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    Ok(())
}

fn run_page(lab: &Lab, page: &Path) -> Result<()> {
    let text = fs::read_to_string(page)?.replace(CLONE, &format!("{}/", root().display()));
    let folder = new_folder(lab)?;
    for (line, example) in manual::examples(&text)? {
        run_example(lab, &folder, example).with_context(|| format!("line {line}"))?;
    }
    Ok(())
}

/// It has our lock file, so that cargo takes the versions that are at hand.
fn new_folder(lab: &Lab) -> Result<PathBuf> {
    let folder = tempfile::tempdir_in(&lab.scratch)?.keep().join("example");
    fs::create_dir(&folder)?;
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(folder)
}

fn run_example(lab: &Lab, folder: &Path, example: Example) -> Result<()> {
    let run = |folder: &Path, command: &str| run_commands(shell(lab, folder)?, &[command.into()]);
    match example {
        Example::File { name, text } => save(&folder.join(name), &text),
        Example::Commands(commands) => run_commands(shell(lab, folder)?, &commands),
        Example::Python(program) => {
            save(&folder.join("example.py"), &program)?;
            run(folder, "python example.py")
        }
        Example::Rust(program) => {
            let folder = new_folder(lab)?;
            save(&folder.join("Cargo.toml"), &manifest(&program)?)?;
            save(&folder.join("src/main.rs"), &program)?;
            run(&folder, if program.contains("#[test]") { "cargo test" } else { "cargo run" })
        }
    }
}

fn save(file: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(file.parent().context("a file needs a name")?)?;
    Ok(fs::write(file, text)?)
}

/// A `Cargo.toml` with the crates that `program` names, out of those that the workspace knows.
fn manifest(program: &str) -> Result<String> {
    let metadata = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut sources = BTreeMap::new();
    for package in list(&metadata["packages"]) {
        for it in list(&package["dependencies"]).iter().filter(|it| it["path"].is_null()) {
            let (version, defaults) = (&it["req"], &it["uses_default_features"]);
            let source = format!("version = {version}, default-features = {defaults}");
            sources.insert(it["name"].as_str().context("no name")?.to_owned(), source);
        }
        let folder = package["manifest_path"].as_str().and_then(|it| Path::new(it).parent());
        let source = format!("path = {:?}", folder.context("no manifest")?);
        sources.insert(package["name"].as_str().context("no name")?.to_owned(), source);
    }
    let paths = program.split(|it: char| !it.is_alphanumeric() && !"_:".contains(it));
    let named = Vec::from_iter(paths.filter_map(|it| Some(it.split_once("::")?.0)));
    sources.retain(|name, _| named.contains(&&*name.replace('-', "_")));
    let lines =
        String::from_iter(sources.iter().map(|(name, it)| format!("{name} = {{ {it} }}\n")));
    Ok(format!("[package]\nname = \"example\"\nedition = \"2024\"\n\n[dependencies]\n{lines}"))
}

fn shell(lab: &Lab, folder: &Path) -> Result<Command> {
    let mut path = vec![lab.programs().to_owned(), TORCH.folder().join("bin")];
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let mut shell = backend::offer(Command::new("bash"), PROFILE);
    forget_own_package(&mut shell);
    shell.current_dir(folder).env("PATH", env::join_paths(path)?);
    // The pages show what happens by default.
    shell.env_remove("RANKWISE_TIMEOUT").env_remove("CARGO_TARGET_DIR");
    // Each project keeps its own `target`, but what they have in common is compiled once.
    shell.env("CARGO_BUILD_BUILD_DIR", root().join("target/docs"));
    shell.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
    shell.envs([("CARGO_NET_OFFLINE", "true"), ("GLOO_SOCKET_IFNAME", "lo")]);
    Ok(shell)
}

/// Runs a block in one shell, so that `cd`, `export` and `&` work, and checks each command.
fn run_commands(mut shell: Command, commands: &[Shown]) -> Result<()> {
    let logs = tempfile::tempdir()?;
    let log = |index: usize| logs.path().join(index.to_string());
    let script = commands.iter().enumerate().map(|(index, Shown { command, fails, .. })| {
        let (log, test) = (log(index), if *fails { "-ne" } else { "-eq" });
        format!("exec >{log:?} 2>&1\n{command}\n[ $? {test} 0 ] || exit 1\n")
    });
    let mut child = shell.arg("-c").arg(String::from_iter(script)).process_group(0).spawn()?;
    let status = job::wait(&mut child, BLOCK_LIMIT);
    let _nothing_may_be_left = kill_process_group(Pid::from_child(&child), Signal::TERM);
    for (index, shown) in commands.iter().enumerate() {
        let printed = String::from_utf8_lossy(&fs::read(log(index))?).into_owned();
        let is_last = !log(index + 1).exists();
        let fault = match (&status, shown.missing(&printed)) {
            (Err(error), _) if is_last => format!("is {error}"),
            (Ok(status), _) if is_last && !status.success() => {
                if shown.fails { "should have failed" } else { "failed" }.into()
            }
            (_, Some(line)) => format!("did not print `{line}`"),
            (_, None) => continue,
        };
        eprintln!("$ {}\n{printed}", shown.command);
        bail!("`{}` {fault}", shown.command);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(info: &str, block: &str) -> Result<()> {
        let page = format!("```{info}\n{block}\n```");
        let (_, Example::Commands(commands)) = manual::examples(&page)?.remove(0) else { panic!() };
        run_commands(Command::new("bash"), &commands)
    }

    #[test]
    fn a_block_passes_only_if_each_command_does_as_shown() {
        run("console", "$ x=1\n$ echo a $x >&2\na 1").unwrap();
        run("console fails", "$ true\n$ echo no; false\nno").unwrap();
        for (info, block, reason) in [
            ("console", "$ echo a\n$ echo b\na", "`echo b` did not print `a`"),
            ("console", "$ echo a; false\na\n$ true", "`echo a; false` failed"),
            ("console fails", "$ true", "`true` should have failed"),
            ("console fails", "$ false\n$ false", "`false` failed"),
            ("sh", "false\ntrue", "failed"),
        ] {
            let error = run(info, block).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }

    #[test]
    fn a_program_depends_on_the_crates_that_it_names() {
        let manifest = manifest("use rankwise_wire::x; half::f16::ONE; std::libc::y").unwrap();
        let lines = manifest.lines().skip_while(|line| *line != "[dependencies]").skip(1);
        let names = Vec::from_iter(lines.filter_map(|line| line.split(' ').next()));
        assert_eq!(names, ["half", "rankwise-wire"]);
    }
}
