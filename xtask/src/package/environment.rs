//! A user's new Python environment, and what must work in it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::installed::{COMMAND, VERSION, main_job, two_ranks};
use super::prebuilt::Torch;
use crate::lab::job::reports;
use crate::lab::peer_source;
use crate::lab::peers::Peer;
use crate::shell::{forget_own_package, output, run};

/// A rank that tells what it has inherited, and fails.
const INHERITED: &str = "/bin/grep -E '^Sig(Ign|Blk)' /proc/self/status; exit 7";

pub(super) struct Environment {
    folder: PathBuf,
    python: Peer,
}

impl Environment {
    pub fn new(python: Peer, folder: PathBuf) -> Result<Self> {
        run(python.command("python").args(["-m", "venv", "--without-pip"]).arg(&folder))?;
        Ok(Self { folder, python })
    }

    /// One that borrows the packages of `torch`.
    pub fn with_torch(torch: &Torch, folder: PathBuf) -> Result<Self> {
        let environment = Self::new(torch.peer, folder)?;
        let ask = "import sysconfig; print(sysconfig.get_path('platlib'), end='')";
        let packages = output(environment.command("python").args(["-c", ask]))?;
        let lines = String::from_iter(torch.path.iter().map(|it| format!("{}\n", it.display())));
        fs::write(Path::new(&packages).join("torch.pth"), lines)?;
        Ok(environment)
    }

    fn program(&self, name: &str) -> PathBuf {
        self.folder.join("bin").join(name)
    }

    /// One of its programs, with no other on the path, so no Rust and no compiler.
    fn command(&self, name: &str) -> Command {
        self.confine(Command::new(self.program(name)))
    }

    fn confine(&self, mut command: Command) -> Command {
        command.env_clear().env("PATH", self.folder.join("bin")).env("HOME", &self.folder);
        command.current_dir(&self.folder);
        command
    }

    fn python_m(&self) -> Command {
        let mut python = self.command("python");
        python.args(["-m", COMMAND]);
        python
    }

    fn pip_in(&self, mut python: Command) -> Command {
        python.args(["-m", "pip", "--python"]).arg(self.program("python"));
        python.args(["install", "--quiet", "--root-user-action=ignore"]);
        python
    }

    /// `pip install` with this machine's tools and index, lacking only what to install.
    pub fn pip_install(&self) -> Command {
        let mut python = self.python.command("python");
        forget_own_package(&mut python);
        self.pip_in(python)
    }

    /// Installs a wheel with no tools and no index.
    pub fn install_wheel(&self, wheel: &Path) -> Result<()> {
        run(self.pip_in(self.confine(self.python.command("python"))).arg("--no-index").arg(wheel))
    }

    /// `python -m` finds the command after `pip install --target` too, whose record is wrong.
    pub fn check_target(&self, wheel: &Path) -> Result<()> {
        let target = self.folder.join("elsewhere/target");
        run(self.pip_install().arg("--target").arg(&target).arg(wheel))?;
        run(self.python_m().arg("--version").env("PYTHONPATH", target))
    }

    /// The command works under both of its names, and behaves the same.
    pub fn check_command(&self) -> Result<()> {
        let mut endings = Vec::new();
        for start in [|it: &Self| it.command(COMMAND), Self::python_m] {
            let version = output(start(self).arg("--version"))?;
            ensure!(version.trim() == format!("{COMMAND} {VERSION}"), "it is {version}");
            let ending =
                start(self).args(["run", "-n", "1", "--", "/bin/sh", "-c", INHERITED]).output()?;
            let signals = String::from_utf8(ending.stdout)?;
            ensure!(signals.contains("SigIgn"), "the rank said {signals:?}");
            ensure!(ending.status.code() == Some(7), "the job ended with {}", ending.status);
            endings.push(signals);
        }
        ensure!(endings[0] == endings[1], "the ranks' signals differ: {endings:?}");
        Ok(())
    }

    /// The command starts copies of itself.
    pub fn check_benchmark(&self) -> Result<()> {
        main_job(self.command(COMMAND))?;
        main_job(self.python_m())
    }

    /// The command finds the ONNX Runtime of its environment, which nobody has activated.
    pub fn check_infer(&self, model: &Path) -> Result<()> {
        let python = |code: &str| output(self.command("python").args(["-c", code]));
        python("import numpy; numpy.save('x.npy', numpy.float32([[5, 7, 1, 2]]))")?;
        let mut infer = self.command(COMMAND);
        infer.env_remove("PATH").arg("infer").arg(model).args(["--input=x=x.npy", "--out=out"]);
        run(&mut infer)?;
        let logits = python("import numpy; print(numpy.load('out/logits.npy').tolist())")?;
        ensure!(logits.trim() == "[[4.0, 5.0]]", "the model gave {logits}");
        Ok(())
    }

    pub fn check_numpy(&self) -> Result<()> {
        self.expect_job("wheel_numpy.py", &json!({"sum": [1.0, 3.0, 5.0], "has_torch": false}))
    }

    /// DDP runs on the library that the wheel has for this PyTorch.
    pub fn check_ddp(&self, torch: &Torch) -> Result<()> {
        let expected = json!({"sum": 3.0, "gradient": 1.5, "prebuilt": [torch.library()]});
        self.expect_job("wheel_ddp.py", &expected).with_context(|| format!("on {torch:?}"))
    }

    fn expect_job(&self, script: &str, expected: &Value) -> Result<()> {
        let mut job = two_ranks(self.command(COMMAND));
        let script = peer_source("tests").join(script);
        let found = reports(job.args([OsStr::new("python"), script.as_os_str()]))?;
        let is_right = found.len() == 2 && found.iter().all(|report| report == expected);
        ensure!(is_right, "the ranks reported {}, not {expected}", Value::from(found));
        Ok(())
    }
}
