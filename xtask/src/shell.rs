//! Running other programs.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Cargo's arguments for the whole workspace.
pub const EVERYTHING: [&str; 3] = ["--workspace", "--all-features", "--locked"];

/// The workspace's top folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// The cargo that started this task, set to run in the workspace's top folder.
pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root());
    forget_own_package(&mut command);
    command
}

/// `cargo run` describes xtask's own package in some variables. Build scripts that watch them would
/// be rerun on every switch between `cargo xtask` and plain cargo.
pub fn forget_own_package(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
}

/// Shows the command, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", describe(command));
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs the command and returns its standard output, or fails if it does.
pub fn output(command: &mut Command) -> Result<String> {
    let shown = describe(command);
    let done = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start `{shown}`"))?;
    ensure!(done.status.success(), "`{shown}` failed ({})", done.status);
    String::from_utf8(done.stdout).with_context(|| format!("the output of `{shown}`"))
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Copies a program or a library, without the symbols that only a debugger reads.
pub fn strip(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg("-o").arg(to).arg(from))
}

pub fn has_tool(name: &str) -> bool {
    let mut lookup = Command::new("sh");
    lookup.args(["-c", "command -v \"$0\"", name]).stdout(Stdio::null());
    lookup.status().is_ok_and(|status| status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_command_is_an_error_that_names_it() {
        let error = run(Command::new("sh").args(["-c", "exit 3"])).unwrap_err();
        assert_eq!(error.to_string(), "`sh -c exit 3` failed (exit status: 3)");
    }
}
