//! PyTorch beside our store and launcher, and the checks of this repository's Python.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::expect::expect;
use crate::lab::job::{Job, reports};
use crate::lab::peers::{LINTERS, TORCH};
use crate::lab::{Lab, peer_source};
use crate::shell::{output, root, run};

pub fn lint(_: &Lab) -> Result<()> {
    let mut git = Command::new("git");
    git.current_dir(root()).args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let listed = output(git.args(["*.py", "*.pyi"]))?;
    let files: Vec<&str> = listed.split_terminator('\0').collect();
    for check in [&["check"][..], &["format", "--diff"]] {
        run(LINTERS
            .command("ruff")
            .current_dir(root())
            .args(check)
            .arg("--no-cache")
            .args(&files))?;
    }
    let sources = files.iter().filter(|file| !file.contains("tests/"));
    let mut mypy = LINTERS.command("mypy");
    mypy.current_dir(root()).arg("--python-executable").arg(TORCH.program("python"));
    // PyTorch leaves some of its functions without types, and exports others only implicitly.
    mypy.args(["--strict", "--untyped-calls-exclude=torch", "--implicit-reexport"]);
    run(mypy.arg("--cache-dir").arg(LINTERS.folder().join("mypy-cache")).args(sources))
}

/// PyTorch's client against our server, then our client against both of PyTorch's servers.
pub fn stores(lab: &Lab) -> Result<()> {
    let torch = |args: &[&str]| {
        let mut command = TORCH.command("python");
        command.arg(peer_source("tests/torch_store.py")).args(args);
        command
    };
    let mut server = Job::start(Command::new(lab.probe()).arg("store-server"))?;
    let port = server.report()?["port"].to_string();
    reports(&mut torch(&["client", &port]))?;
    server.proceed()?;
    server.finish()?;

    for backend in ["libuv", "classic"] {
        let mut server = Job::start(&mut torch(&["server", backend]))?;
        let port = server.report()?["port"].to_string();
        reports(Command::new(lab.probe()).args(["store-client", &port]))?;
        server.proceed()?;
        server.finish()?;
    }
    Ok(())
}

/// A Gloo job under `rankwise run`.
pub fn job(lab: &Lab) -> Result<()> {
    let mut launcher = lab.run(3);
    launcher.arg(TORCH.program("python")).arg(peer_source("tests/torch_job.py"));
    let mut found = reports(launcher.env("GLOO_SOCKET_IFNAME", "lo"))?;
    found.sort_by_key(|report| report["rank"].as_u64());
    let expected = (0..3).map(|rank| json!({"rank": rank, "local_rank": rank, "sum": 6.0}));
    expect(&found.into(), &expected.collect())
}
