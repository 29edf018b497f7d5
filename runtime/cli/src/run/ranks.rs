//! This node's rank processes.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rankwise_settings::host::{self, Share};
use rankwise_settings::{elastic::JOIN, group::TOKEN, launcher::CHANNEL};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

use super::blame::{Ending, Failure};
use super::relay::{Relay, Sink};
use super::reports::Reports;
use super::roster::Placement;
use super::{Job, Labels};
use crate::sys::{self, Process, Reaped};

/// Failures this close to the first are not told apart by time.
const SAME_MOMENT: Duration = Duration::from_millis(50);
/// Descriptors that the launcher needs whatever the number of ranks.
const OWN_DESCRIPTORS: usize = 32;

/// What a rank is told that joins a running job.
#[derive(Debug)]
pub struct Newcomer {
    pub contact: SocketAddr,
    pub store: SocketAddr,
}

impl Newcomer {
    fn variables(&self) -> [(&'static str, String); 3] {
        [
            (JOIN.name(), self.contact.to_string()),
            ("MASTER_ADDR", self.store.ip().to_string()),
            ("MASTER_PORT", self.store.port().to_string()),
        ]
    }
}

#[derive(Debug)]
pub struct Ranks {
    running: HashMap<Pid, usize>,
    /// When the first failure was seen, and who was dying then.
    first_failure: Option<(Instant, Vec<Pid>)>,
    /// The limit that the user set, which the ranks get back.
    descriptors: Rlimit,
    /// By local rank, so a replacement gets the same. Empty unless ranks are pinned.
    shares: Vec<Share>,
    any_process_left: bool,
    /// The ranks that exited with status 0, and their pids.
    succeeded: Vec<(usize, Pid)>,
}

impl Ranks {
    /// Makes room for the descriptors of `job`'s ranks.
    pub fn prepare(job: &Job) -> Result<Self> {
        let descriptors = process::getrlimit(Resource::Nofile);
        let raised = Rlimit { current: descriptors.maximum, ..descriptors };
        let limit = process::setrlimit(Resource::Nofile, raised).map_or(descriptors, |()| raised);
        let pipes = match job.labels {
            Labels::Both => 2,
            Labels::Stderr => 1,
            Labels::Neither => 0,
        };
        // Each rank also connects to the store.
        let needed = job.ranks * (pipes + 1) + OWN_DESCRIPTORS;
        let allowed = limit.current.unwrap_or(u64::MAX);
        ensure!(
            needed as u64 <= allowed,
            "{} ranks need {needed} file descriptors but the limit is {allowed}; \
             raise it with `ulimit -n`",
            job.ranks
        );
        let shares = if job.pin { host::shares(job.ranks) } else { Vec::new() };
        ensure!(
            !job.pin || !shares.is_empty(),
            "--pin: the system does not say which CPUs it allows"
        );
        let (running, succeeded, first_failure) = Default::default();
        Ok(Self { running, succeeded, first_failure, descriptors, shares, any_process_left: false })
    }

    /// Starts one of this node's ranks.
    pub fn spawn(
        &mut self,
        rank: usize,
        (job, at, newcomer): (&Job, &Placement, Option<&Newcomer>),
        relay: &Relay,
        reports: &Reports,
    ) -> io::Result<()> {
        let piped = |yes| if yes { Stdio::piped() } else { Stdio::inherit() };
        let local_rank = rank - at.first_rank;
        let share = self.shares.get(local_rank);
        let mut command = Command::new(&job.program);
        if job.replacements.is_some() {
            command.env_remove(JOIN.name());
        }
        command
            .args(&job.arguments)
            .envs(shared_variables(job, at, share))
            .envs(newcomer.into_iter().flat_map(Newcomer::variables))
            .envs(["RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())))
            .env("LOCAL_RANK", local_rank.to_string())
            .env(CHANNEL.name(), reports.invite(rank, at.world_size))
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .stdout(piped(job.labels == Labels::Both))
            .stderr(piped(job.labels != Labels::Neither))
            .process_group(0);
        sys::tie_to_this_thread(&mut command, self.descriptors);
        if let Some(share) = share {
            sys::pin(&mut command, &share.cpus);
        }
        let child = command.spawn()?;
        self.running.insert(Pid::from_child(&child), rank);
        self.any_process_left = true;
        let label = format!("[{rank:>width$}] ", width = (at.world_size - 1).to_string().len());
        child.stdout.into_iter().for_each(|pipe| relay.follow(pipe, &label, Sink::Stdout));
        child.stderr.into_iter().for_each(|pipe| relay.follow(pipe, &label, Sink::Stderr));
        Ok(())
    }

    /// The ranks that have not ended, in order.
    pub fn running(&self) -> Vec<usize> {
        let mut ranks: Vec<usize> = self.running.values().copied().collect();
        ranks.sort_unstable();
        ranks
    }

    /// Whether a rank, or anything that a rank started, was left at the last [`Self::reap`].
    pub fn any_process_left(&self) -> bool {
        self.any_process_left
    }

    /// Collects every process that has ended, and returns the ranks among them that failed.
    pub fn reap(&mut self) -> Vec<Failure> {
        let mut failures = Vec::new();
        let last = loop {
            let (pid, status) = match sys::reap() {
                Reaped::Child(pid, status) => (pid, status),
                last => break last,
            };
            let Some(rank) = self.running.remove(&pid) else { continue };
            let Some(ending) = Ending::of(status) else {
                self.succeeded.push((rank, pid));
                continue;
            };
            let (since, dying) = self.note_first_failure();
            let is_suspect = since.elapsed() < SAME_MOMENT || dying.contains(&pid);
            let (host, pid) = (host::name(), pid.as_raw_pid());
            failures.push(Failure { rank, host, pid, ending, is_suspect });
        };
        self.any_process_left = matches!(last, Reaped::AllRunning);
        failures
    }

    /// Records the moment at which a failure, here or on another node, was first seen.
    pub fn note_first_failure(&mut self) -> &(Instant, Vec<Pid>) {
        self.first_failure.get_or_insert_with(|| {
            let is_dying = |pid: &Pid| Process::find(*pid).is_some_and(|found| found.is_exiting);
            let dying = self.running.keys().copied().filter(is_dying).collect();
            (Instant::now(), dying)
        })
    }

    /// The job has survived its failures so far, so the next is a first again.
    pub fn forget_first_failure(&mut self) {
        self.first_failure = None;
    }

    /// The ranks that exited with status 0 only because they never saw an error.
    /// Each is returned once.
    pub fn take_unaware(&mut self, reports: &Reports) -> Vec<Failure> {
        let failure = |(rank, pid): (usize, Pid)| {
            let ending = Ending::Unaware(reports.unseen(rank)?.clone());
            let (host, pid) = (host::name(), pid.as_raw_pid());
            Some(Failure { rank, host, pid, ending, is_suspect: false })
        };
        let mut failures = Vec::from_iter(self.succeeded.drain(..).filter_map(failure));
        failures.sort_by_key(|failure| failure.rank);
        failures
    }

    /// Kills a rank that is running, and the processes in its group.
    pub fn kill(&self, rank: usize) {
        self.running.iter().filter(|&(_, &it)| it == rank).for_each(|(&pid, _)| kill_group(pid));
    }

    /// [`Self::kill`], if a signal has stopped one of those processes.
    pub fn kill_if_frozen(&self, rank: usize) {
        let frozen = sys::descendants(&[]).into_iter().filter(|process| process.is_stopped);
        if frozen.filter_map(|it| self.running.get(&it.group?)).any(|&it| it == rank) {
            self.kill(rank);
        }
    }

    pub fn signal_ranks_only(&self, signal: Signal) {
        for &rank in self.running.keys() {
            let _ = process::kill_process(rank, signal);
        }
    }

    /// Signals every rank and everything that a rank has started, once each.
    pub fn signal(&self, signal: Signal) {
        let descendants = sys::descendants(&[]);
        // Failures only mean that the process has just ended.
        for &group in self.running.keys() {
            let _ = process::kill_process_group(group, signal);
        }
        for stray in descendants {
            if !stray.group.is_some_and(|group| self.running.contains_key(&group)) {
                let _ = process::kill_process(stray.pid, signal);
            }
        }
    }
}

/// Kills the processes that are in a rank's group, as its data loaders are.
pub fn kill_group(rank: Pid) {
    let _it_may_be_empty = process::kill_process_group(rank, Signal::KILL);
}

/// What torchrun sets alike for all of a node's workers, and the job's token.
fn shared_variables(
    job: &Job,
    at: &Placement,
    share: Option<&Share>,
) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("WORLD_SIZE", at.world_size.to_string()),
        ("LOCAL_WORLD_SIZE", job.ranks.to_string()),
        ("GROUP_RANK", at.node.to_string()),
        ("GROUP_WORLD_SIZE", at.nodes.to_string()),
        ("ROLE_NAME", "default".into()),
        ("ROLE_WORLD_SIZE", at.world_size.to_string()),
        ("MASTER_ADDR", job.master.host().to_owned()),
        ("MASTER_PORT", job.master.port().to_string()),
        ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
        ("TORCHELASTIC_RUN_ID", at.run_id.clone()),
        ("TORCHELASTIC_RESTART_COUNT", at.restarts.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", job.replacements.unwrap_or(0).to_string()),
    ];
    let mut unless_set = |name, value| {
        if std::env::var_os(name).is_none_or(|set| set.is_empty()) {
            variables.push((name, value));
        }
    };
    unless_set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into());
    // Python holds back what it prints to a pipe, and loses it when it is stopped.
    unless_set("PYTHONUNBUFFERED", "1".into());
    if let Some(threads) = share.map(|it| it.threads).or((job.ranks > 1).then_some(1)) {
        unless_set("OMP_NUM_THREADS", threads.to_string());
    }
    if TOKEN.read().text().is_none() {
        variables.push((TOKEN.name(), job.token.clone()));
    }
    variables
}
