//! Who is let into a job, and what the ranks say while they wait.

use std::process::Command;

use rankwise_transport::mesh::{Control, Departure, Locality, Mesh, Observer};
use rankwise_transport::net::{self, Users};
use rankwise_transport::rendezvous::{Config, from_store};
use rankwise_transport::store::{MemoryStore, Store, StoreServer, TcpStore};

use crate::processes::*;
use crate::support::*;

const OTHER_USER: &str = "12345";

fn with_all(mut command: Command, settings: &str) -> Command {
    command.envs(settings.split(' ').filter_map(|pair| pair.split_once('=')));
    command
}

/// A store that stays up and serves everyone, as PyTorch's does. Returns its port.
fn open_store() -> u16 {
    let listener = net::listen(loopback(0)).unwrap();
    let address = listener.local_addr().unwrap();
    let server = StoreServer::behind(address, Users::All).unwrap();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|it| server.adopt(it)));
    address.port()
}

/// The variables that make a rank use the store on `port` through `from_env`, and `from_store`.
fn ways_in(port: u16) -> [String; 2] {
    ["TORCHELASTIC_USE_AGENT_STORE=True".into(), format!("GIVEN_STORE={port}")]
}

/// Starts impatient ranks until one fails with all of `parts`, which takes rank 0 to be waiting.
#[track_caller]
fn assert_refused(command: impl Fn() -> Command, parts: &[&str]) {
    let deadline = net::deadline_after(LONG);
    loop {
        let error = start([with(command(), "SECONDS", "1")])[0].report();
        assert!(!error.starts_with("formed"), "{error}");
        if parts.iter().all(|part| error.contains(part)) {
            return;
        }
        assert!(std::time::Instant::now() < deadline, "{error}");
    }
}

#[test]
fn a_rank_of_another_job_is_told_so_and_leaves_its_place_free() {
    if play_rank() {
        return;
    }
    let cases = [
        ("TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b", "came for the job \"a\", but this is"),
        ("JOB=a", "", "but this is a job with no name"),
        ("SLURM_JOB_ID=5", "SLURM_JOB_ID=6", "its SLURM_JOB_ID is \"6\", but rank 0's is \"5\""),
        ("PBS_JOBID=5.a TOKEN=t", "PBS_JOBID=6.a TOKEN=t", "its PBS_JOBID"),
    ];
    std::thread::scope(|scope| {
        let name = std::thread::current().name().unwrap().to_owned();
        for ((ours, theirs, reason), way) in cases.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let case = move || {
                let port = open_store();
                let member =
                    |r, job| with_all(with_all(rank(r, 2, port), job), &ways_in(port)[way]);
                let mut ranks = start([member(0, ours)]);
                assert_refused(|| member(1, theirs), &["rank 0 of 2 did not join", reason]);
                ranks.extend(start([member(1, ours)]));
                assert_formed(&mut ranks);
            };
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, case).unwrap();
        }
    });
}

#[test]
fn a_job_may_span_allocations_by_name_and_have_ranks_that_lack_their_ids() {
    if play_rank() {
        return;
    }
    for pair in [["SLURM_JOB_ID=5", ""], ["SLURM_JOB_ID=5 JOB=a", "SLURM_JOB_ID=6 JOB=a"]] {
        let reserved = reserve_port();
        assert_formed(&mut start([0, 1].map(|r| with_all(rank(r, 2, reserved.port), pair[r]))));
    }
}

#[test]
fn an_empty_token_opens_no_door() {
    let mut config = Config::default();
    config.token = Some(String::new());
    assert_eq!(from_store(&MemoryStore::new(), 0, 1, &config).unwrap().users, Users::Own);
}

#[test]
fn a_torchrun_of_one_runs_alone_only_inside_the_other_launcher() {
    if play_rank() {
        return;
    }
    let torchrun = "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a";
    for other in [
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=1 PMI_SIZE=2",
        "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2",
    ] {
        for (outer, inner, said) in
            [(other, torchrun, "formed"), (torchrun, other, "started 2 processes")]
        {
            // The shell stays, as a launcher does.
            let (child, mut shell) = (child_command(), Command::new("/bin/sh"));
            shell.args(["-c", &format!("{inner} \"$@\"; true"), "sh"]).arg(child.get_program());
            shell.args(child.get_args()).env_clear();
            shell.envs(child.get_envs().filter_map(|(name, value)| Some((name, value?))));
            let output = with_all(shell, outer).output().unwrap().stdout;
            assert_mentions(String::from_utf8_lossy(&output), &[said]);
        }
    }
}

#[test]
fn bare_ranks_may_differ_in_their_command_lines_but_not_in_silence() {
    if play_rank() {
        return;
    }
    for name in ["", "JOB=a"] {
        let reserved = reserve_port();
        let mut pair = [0, 1].map(|r| with_all(rank(r, 2, reserved.port), name));
        pair[0].env("WARNINGS", "1");
        pair[1].arg("--test-threads=1");
        let mut ranks = start(pair);
        let mut reports = std::iter::repeat_with(|| ranks[0].report());
        let first = reports.find(|line| !line.contains("has waited")).unwrap();
        assert_eq!(first.contains("command line of rank 1"), name.is_empty(), "{first}");
        assert!(ranks[1].report().starts_with("formed"));
    }
}

#[test]
fn a_long_wait_is_explained_before_the_timeout() {
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let member = |r, settings| with_all(rank(r, 3, reserved.port), settings);
    let mut alone = start([member(1, "WARNINGS=1 SECONDS=1")]);
    assert_all_mention(&mut alone, &["rank 1 has waited", "for rank 0 of 3 to join", "connect"]);

    let mut ranks = start([member(0, "TOKEN=a"), member(2, "TOKEN=b")]);
    let store = TcpStore::connect(&loopback(reserved.port).into(), LONG).unwrap();
    let is_listed = |list: &[u8], rank: &Child| {
        list.windows(4).any(|bytes| bytes == rank.process.id().to_le_bytes())
    };
    while !store
        .get("job/rankwise/visitors")
        .unwrap()
        .is_some_and(|list| is_listed(&list, &ranks[1]))
    {
        std::thread::sleep(SHORT);
    }
    drop(store);
    let mut waiting = start([member(1, "WARNINGS=1 TOKEN=a SECONDS=8")]);
    let hint = "came with a different token";
    assert_all_mention(&mut waiting, &["rank 1 has waited", "for rank 2 of 3 to join", hint]);
    assert_mentions(ranks[0].report(), &["rank 2 of 3 did not join", hint]);
}

#[test]
fn rank_0_says_that_its_store_is_on_loopback() {
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let alone = with_all(rank(0, 2, reserved.port), "MASTER_ADDR=localhost SECONDS=1 WARNINGS=1");
    let mut ranks = start([alone]);
    let hint = "loopback, since rank 0's MASTER_ADDR is localhost";
    let mut said = ranks[0].report();
    // A rank that was held up for its whole timeout has only the error to tell.
    if said.contains("has waited") {
        assert_mentions(said, &["for rank 1 of 2 to join", hint]);
        said = ranks[0].report();
    }
    assert_mentions(said, &["rank 1 of 2 did not join", hint]);
}

#[test]
fn a_lack_of_descriptors_is_in_rank_0s_error() {
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let _others = start((1..12).map(|r| rank(r, 12, reserved.port)));
    let mut ranks = start([with_all(rank(0, 12, reserved.port), "DESCRIPTORS=9 SECONDS=5")]);
    assert_all_mention(&mut ranks, &["Too many open files"]);
}

#[test]
#[ignore = "needs root, to be two users"]
fn two_users_form_a_job_only_with_a_token() {
    if play_rank() {
        return;
    }
    let other = |command| with(command, "USER_ID", OTHER_USER);

    // In a store that rank 0 serves.
    let reserved = reserve_port();
    let mut ranks = start([rank(0, 2, reserved.port)]);
    for (r, token) in [(1, ""), (0, ""), (1, "TOKEN=t")] {
        let stranger = || other(with_all(rank(r, 2, reserved.port), token));
        assert_refused(stranger, &["belongs to user 0"]);
    }
    ranks.extend(start([rank(1, 2, reserved.port)]));
    assert_formed(&mut ranks);
    drop(ranks);
    let trusting = |r| with(rank(r, 2, reserved.port), "TOKEN", "t");
    assert_formed(&mut start([trusting(0), other(trusting(1))]));

    // In a store that serves anyone.
    let port = open_store();
    let member = |r| with(rank(r, 2, port), "GIVEN_STORE", port.to_string());
    let mut ranks = start([member(0)]);
    assert_refused(|| other(member(1)), &["runs as user 12345, but rank 0 as user 0"]);
    ranks.extend(start([member(1)]));
    assert_formed(&mut ranks);

    // In a file that the other user has put there.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::os::unix::fs::chown(&file, OTHER_USER.parse().ok(), None).unwrap();
    let mut ranks = start([with(rank(0, 2, 1), "FILE", file.path())]);
    assert_all_mention(&mut ranks, &["belongs to user 12345"]);
}

#[test]
#[ignore = "needs root, to be two users"]
fn another_user_who_knows_the_key_gets_no_connection() {
    struct Quiet;
    impl Observer for Quiet {
        fn message(&self, _: &Control, _: usize, _: &[u8]) {}
        fn departure(&self, _: usize, _: Departure) {}
    }
    let store = MemoryStore::new();
    let join = |rank, user| {
        let (locality, mut config) = (Locality::new(true), Config::default());
        config.attachment = locality.attachment();
        let roster = from_store(&store, rank, 2, &config).unwrap();
        // Only this thread, and those that it starts.
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user)).unwrap();
        Mesh::start(roster, locality, std::sync::Arc::new(Quiet)).unwrap()
    };
    let [ours, _theirs] = std::thread::scope(|scope| {
        [(0, 0), (1, 12345)]
            .map(|(r, user)| scope.spawn(move || join(r, user)))
            .map(|it| it.join().unwrap())
    });
    while ours.control().obstacle(1).is_none() {
        assert!(!ours.wait_connected(SHORT));
    }
}
