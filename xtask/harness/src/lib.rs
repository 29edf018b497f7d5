//! Runs a closure as the ranks of a job, each a real process with a launcher's variables.
//!
//! A rank is this test binary again, running the same test. It skips that test's earlier jobs, runs
//! its own and exits. So code outside the closures runs in every process, and must come to the same
//! jobs in the same order in each.
#![allow(unsafe_code, missing_docs, reason = "only tests use it")]

mod relay;

use std::cell::Cell;
use std::ffi::OsString;
use std::fmt::{Display, Write as _};
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

pub use self::relay::{Relay, Tap};

const JOB: &str = "TEST_JOB";
const FOLDER: &str = "TEST_FOLDER";
const DEVICE: &str = "RANKWISE_FABRIC_DEVICE";
const FOREIGN: [&str; 7] = ["RANKWISE_", "SLURM_", "OMPI_", "PMI", "TORCH", "LOCAL_", "GROUP_"];
const POLL: Duration = Duration::from_millis(2);

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

/// Whether this process is a rank, as opposed to the test that starts them.
pub fn is_rank() -> bool {
    env::var_os(JOB).is_some()
}

/// Whether `TEST_TRANSPORT=fabric` has put libfabric in the place of TCP.
pub fn is_over_fabric() -> bool {
    env::var("TEST_TRANSPORT").is_ok_and(|transport| transport == "fabric")
}

/// A time that compares between processes.
pub fn clock() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap()
}

/// How to start a job. By default it runs twice at once, over shared memory and over encrypted TCP.
#[derive(Clone, Debug)]
pub struct Job {
    size: usize,
    transports: Vec<&'static str>,
    variables: Vec<(String, OsString)>,
    limit: Duration,
    label: String,
}

impl Job {
    pub fn new(size: usize) -> Self {
        let transports = if is_over_fabric() { vec!["fabric"] } else { vec!["auto", "tcp"] };
        let limit = Duration::from_secs(120);
        Self { size, transports, variables: Vec::new(), limit, label: String::new() }
    }

    /// Runs with this value of `RANKWISE_TRANSPORT` alone.
    pub fn only(self, transport: &'static str) -> Self {
        let transport = if transport == "tcp" && is_over_fabric() { "fabric" } else { transport };
        Self { transports: vec![transport], ..self }
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// How long the job may take before it counts as hung.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Tells this job from the test's others in a failure.
    pub fn label(self, label: impl Display) -> Self {
        Self { label: label.to_string(), ..self }
    }

    /// Fails unless `body` returns on every rank that has not been [excused](Rank::excuse).
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&Rank)) {
        self.run_and_check(body, |_| {});
    }

    /// Then gives `check` what each run left behind.
    #[track_caller]
    pub fn run_and_check(&self, body: impl FnOnce(&Rank), mut check: impl FnMut(&Board)) {
        let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1);
        if is_rank() {
            if env::var(JOB) == Ok(number.to_string()) {
                body(&Rank::from_env());
                std::process::exit(0);
            }
            return;
        }
        let deadline = Instant::now() + self.limit;
        let runs: Vec<Run> = self.transports.iter().map(|it| self.start(number, it)).collect();
        for (run, transport) in runs.iter().zip(&self.transports) {
            if let Err(problem) = run.wait(deadline) {
                panic!("job {number} {} over {transport}: {problem}\n{}", self.label, run.output());
            }
            check(&run.board);
        }
    }

    fn start(&self, number: usize, transport: &str) -> Run {
        // In memory if possible, so that a busy disk does not delay what a test times.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let board = Board { folder: folder.path().into(), size: self.size };
        let (port, _port) = reserve_port();
        let mut run = Run { board, ranks: Vec::new(), _folder: folder, _port };
        for rank in 0..self.size {
            let log = File::create(run.board.path(format!("output-{rank}"))).unwrap();
            let mut command = Command::new(env::current_exe().unwrap());
            command.arg(thread::current().name().unwrap());
            command.args(["--exact", "--nocapture", "--include-ignored", "--quiet"]);
            for (name, _) in env::vars_os() {
                if FOREIGN.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                    command.env_remove(name);
                }
            }
            command.env(JOB, number.to_string()).env(FOLDER, &run.board.folder);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.size.to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.envs((transport == "tcp").then_some(("RANKWISE_TOKEN", "sesame")));
            command.envs(env::var_os(DEVICE).map(|device| (DEVICE, device)));
            command.env("RANKWISE_TRANSPORT", transport).envs(self.variables.iter().cloned());
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
            let die_with_test =
                || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
            // SAFETY: the closure makes one system call, and neither locks nor allocates.
            unsafe { command.process_group(0).pre_exec(die_with_test) };
            let child = command.spawn().unwrap();
            run.board.post(format!("pid-{rank}"), child.id());
            run.ranks.push(child);
        }
        run
    }
}

/// A port that the kernel gives to nobody else, but on which rank 0 can listen.
pub fn reserve_port() -> (u16, OwnedFd) {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let socket = socket.unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    (SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap().port(), socket)
}

struct Run {
    board: Board,
    ranks: Vec<Child>,
    _folder: tempfile::TempDir,
    _port: OwnedFd,
}

impl Run {
    fn wait(&self, deadline: Instant) -> Result<(), String> {
        loop {
            let mut running = Vec::new();
            for (rank, child) in self.ranks.iter().enumerate() {
                // Left unreaped, so that its number is still its own when its group is killed.
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
                let status = process::waitid(WaitId::Pid(Pid::from_child(child)), options).unwrap();
                let excused = self.board.peek(format!("excused-{rank}")).is_some();
                match status.map(|it| (it.exit_status(), it.terminating_signal())) {
                    None if !excused => running.push(rank),
                    None => {}
                    Some((Some(code), _)) if code == self.board.expected_status(rank) => {}
                    Some((_, Some(libc::SIGKILL))) if excused => {}
                    Some((Some(code), _)) => return Err(format!("rank {rank} exited with {code}")),
                    Some((_, signal)) => return Err(format!("rank {rank} got signal {signal:?}")),
                }
            }
            if running.is_empty() {
                let started = |rank| self.board.peek(format!("started-{rank}")).is_some();
                let all_started = (0..self.ranks.len()).all(started);
                return all_started.then_some(()).ok_or("a rank never came to its job".into());
            } else if Instant::now() > deadline {
                return Err(format!("ranks {running:?} hang"));
            }
            thread::sleep(2 * POLL);
        }
    }

    fn output(&self) -> String {
        (0..self.ranks.len()).fold(String::new(), |mut all, rank| {
            for line in self.board.output(rank).lines().filter(|line| !line.is_empty()) {
                writeln!(all, "[{rank}] {line}").unwrap();
            }
            all
        })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        for child in &self.ranks {
            let _already_gone = process::kill_process_group(Pid::from_child(child), Signal::KILL);
        }
        self.ranks.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// A folder through which ranks and their test talk, apart from the library under test.
#[derive(Debug)]
pub struct Board {
    folder: PathBuf,
    pub size: usize,
}

impl Board {
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    pub fn post(&self, key: impl AsRef<Path>, value: impl Display) {
        let draft = tempfile::NamedTempFile::new_in(&self.folder).unwrap();
        fs::write(&draft, value.to_string()).unwrap();
        draft.persist(self.path(key)).unwrap();
    }

    pub fn peek(&self, key: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.path(key)).ok()
    }

    /// Waits until `key` has been posted.
    pub fn read(&self, key: impl AsRef<Path>) -> String {
        wait_until(|| self.peek(&key).is_some());
        self.peek(key).unwrap()
    }

    /// What a rank has printed so far, on either stream.
    pub fn output(&self, rank: usize) -> String {
        let bytes = fs::read(self.path(format!("output-{rank}"))).unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    fn expected_status(&self, rank: usize) -> i32 {
        self.peek(format!("status-{rank}")).map_or(0, |code| code.parse().unwrap())
    }

    pub fn pid(&self, rank: usize) -> i32 {
        self.read(format!("pid-{rank}")).parse().unwrap()
    }
}

/// One process of a job.
#[derive(Debug)]
pub struct Rank {
    pub rank: usize,
    /// Or over the fabric that takes its place.
    pub is_tcp: bool,
    board: Board,
}

impl std::ops::Deref for Rank {
    type Target = Board;

    fn deref(&self) -> &Board {
        &self.board
    }
}

impl Rank {
    fn from_env() -> Self {
        let number = |name| env::var(name).unwrap().parse().unwrap();
        let board =
            Board { folder: env::var_os(FOLDER).unwrap().into(), size: number("WORLD_SIZE") };
        let (rank, is_tcp) = (number("RANK"), env::var("RANKWISE_TRANSPORT").unwrap() != "auto");
        board.post(format!("started-{rank}"), "");
        Self { rank, is_tcp, board }
    }

    /// Tells [`wait_for`](Self::wait_for) that this rank has come to `point`.
    pub fn reach(&self, point: &str) {
        self.post(format!("{point}-{}", self.rank), "");
    }

    pub fn wait_for(&self, point: &str, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| drop(self.read(format!("{point}-{rank}"))));
    }

    /// A barrier among `ranks`, which can be used once.
    pub fn meet(&self, point: &str, ranks: impl IntoIterator<Item = usize>) {
        self.reach(point);
        self.wait_for(point, ranks);
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// From now on this rank may be killed, and the job does not wait for it.
    pub fn excuse(&self) {
        self.reach("excused");
    }

    /// From now on this rank must exit with `code`, and not with 0.
    pub fn expect_status(&self, code: i32) {
        self.post(format!("status-{}", self.rank), code);
    }

    /// Ends this process with `SIGKILL`, and posts the [`clock`] in nanoseconds as `death`.
    pub fn die(&self) -> ! {
        self.excuse();
        self.post("death", clock().as_nanos());
        process::kill_process(process::getpid(), Signal::KILL).unwrap();
        unreachable!("SIGKILL cannot be survived")
    }

    /// Stops this process until another rank [thaws](Self::thaw) it, if one does.
    pub fn freeze(&self) {
        self.excuse();
        // SAFETY: a plain system call. Unlike `kill`, it does not return before the stop.
        unsafe { libc::raise(libc::SIGSTOP) };
    }

    pub fn wait_until_frozen(&self, rank: usize) {
        let threads = format!("/proc/{}/task", self.pid(rank));
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        wait_until(|| fs::read_dir(&threads).unwrap().flatten().all(is_stopped));
    }

    /// Lets a frozen rank go on, and makes the job wait for it again.
    pub fn thaw(&self, rank: usize) {
        self.wait_until_frozen(rank);
        fs::remove_file(self.path(format!("excused-{rank}"))).unwrap();
        process::kill_process(Pid::from_raw(self.pid(rank)).unwrap(), Signal::CONT).unwrap();
    }
}

#[track_caller]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(100);
    while !ready() {
        assert!(Instant::now() < deadline, "what the test waits for never happened");
        thread::sleep(POLL);
    }
}
