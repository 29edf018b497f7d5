//! Starting the command and watching what it does.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rankwise_transport::net::HostPort;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

pub const TOKEN: &str = "RANKWISE_TOKEN";

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

/// Shell code that prints its pid and that of a grandchild in a new session, and then waits.
pub const FAMILY: &str = r#"setsid sh -c 'echo pid $$; exec sleep 900' & echo pid $$; wait"#;

/// The command with these space-separated arguments.
pub fn rankwise(arguments: &str) -> Command {
    let mut command = isolated(RANKWISE);
    command.args(arguments.split_whitespace());
    command
}

/// `rankwise run OPTIONS -- sh -c SCRIPT`.
pub fn run_script(options: &str, script: &str) -> Command {
    let mut command = rankwise(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// A shell script in which `$0` is the command.
pub fn shell(script: &str) -> Command {
    let mut command = isolated("sh");
    command.args(["-c", script, RANKWISE]);
    command
}

/// Keeps out the variables of any launcher that the tests themselves run under.
fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(Stdio::null()).process_group(0);
    command
}

pub fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// A command at work in a folder of its own.
pub struct Running {
    child: Child,
    folder: TempDir,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command.current_dir(&folder).stdout(file("stdout")).stderr(file("stderr"));
        Self { child: command.spawn().unwrap(), folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Creates a file that a script waits for.
    pub fn touch(&self, name: &str) {
        fs::write(self.path(name), "").unwrap();
    }

    /// Waits until `file` holds `text` that many times.
    pub fn wait_for(&self, file: &str, text: &str, times: usize) {
        eventually(text, || self.read(file).matches(text).count() >= times);
    }

    /// Waits for that many lines `pid N`.
    pub fn pids(&self, count: usize) -> Vec<Pid> {
        eventually("pids", || pids_in(&self.read("stdout")).len() >= count);
        pids_in(&self.read("stdout"))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn finish(mut self) -> Finished {
        eventually("the command to end", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        Finished { status, stdout: self.read("stdout"), stderr: self.read("stderr") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!(
                "stdout:\n{:.4000}\nstderr:\n{:.4000}",
                self.read("stdout"),
                self.read("stderr")
            );
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in:\n{}", self.stdout);
        self
    }

    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn pids_in(output: &str) -> Vec<Pid> {
    let lines = output.split_inclusive('\n');
    let numbers = lines.filter_map(|line| line.split_once("pid ")?.1.strip_suffix('\n'));
    numbers.map(|number| Pid::from_raw(number.parse().unwrap()).unwrap()).collect()
}

/// The kernel's letter for what the process is doing, such as `T` for stopped.
pub fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

pub fn all_gone(pids: &[Pid]) -> bool {
    pids.iter().all(|&pid| matches!(state(pid), None | Some('Z' | 'X')))
}

/// The launcher's second process.
pub fn supervisor_of(rank: Pid) -> Pid {
    let status = fs::read_to_string(format!("/proc/{rank}/status")).unwrap();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
    Pid::from_raw(parent.trim().parse().unwrap()).unwrap()
}

/// A loopback port for node 0. Being bound, it is given to nobody else; as nothing listens on it,
/// the launcher can still take it.
pub struct Port {
    pub number: u16,
    _socket: OwnedFd,
}

impl Port {
    pub fn reserve() -> Self {
        let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
        let socket = net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let bound = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
        Self { number: bound.port(), _socket: socket }
    }

    /// The options of one node of a job that meets here.
    pub fn node(&self, node: usize, nodes: usize) -> String {
        let port = self.number;
        format!("--nnodes {nodes} --node-rank {node} --master-addr 127.0.0.1 --master-port {port}")
    }
}

/// One for each test, so that none takes another's launcher for its own.
pub fn token() -> String {
    format!("{}-{}", thread::current().name().unwrap(), std::process::id())
}

/// Its ranks are the calling test, run again.
pub fn launcher(options: &str) -> Command {
    let mut command = rankwise(&format!("run {options} --"));
    command.arg(env::current_exe().unwrap()).args(["--nocapture", "--exact"]);
    command.arg(thread::current().name().unwrap());
    command
}

/// A launcher that others can join, and where.
pub fn shared(options: &str) -> (Running, SocketAddr) {
    let node = Running::start(launcher(&format!("{options} --contact-port 0")).env(TOKEN, token()));
    node.wait_for("stderr", " -- PROGRAM", 1);
    let advice = node.read("stderr");
    let place = advice.split_once("--join ").unwrap().1.split_once(' ').unwrap().0;
    (node, ([127, 0, 0, 1], place.parse::<HostPort>().unwrap().port()).into())
}

pub fn two_nodes(port: &Port, options: &str) -> [(Running, SocketAddr); 2] {
    [0, 1].map(|node| shared(&format!("{} {options}", port.node(node, 2))))
}
