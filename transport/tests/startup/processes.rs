//! Rendezvous among real processes, each started with a launcher's variables.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use rankwise_transport::rendezvous::{Config, from_env, from_store};
use rankwise_transport::store::{Store, TcpStore};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

/// In a child, plays one rank and returns true. It reports `formed JOB RANK/SIZE` or its error.
pub fn play_rank() -> bool {
    if !is_child() {
        return false;
    }
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let limit = Rlimit { current: number("DESCRIPTORS").or(Some(1024)), maximum: Some(1024) };
    setrlimit(Resource::Nofile, limit).unwrap();
    if let Some(user) = number("USER_ID") {
        // Threads that this one starts inherit the user.
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user as u32)).unwrap();
    }
    let mut config = Config::default();
    (config.token, config.job) = (std::env::var("TOKEN").ok(), std::env::var("JOB").ok());
    if number("WARNINGS").is_some() {
        config.warn = |message| report(message);
    }
    config.timeout = number("SECONDS").map_or(LONG, Duration::from_secs);
    config.store_file = std::env::var_os("FILE").map(Into::into);
    let mut last = None;
    for _ in 0..number("ATTEMPTS").unwrap_or(1) {
        if last.take().is_some() {
            report("next");
        }
        let outcome = match number("GIVEN_STORE") {
            Some(port) => {
                let store = TcpStore::connect(&loopback(port as u16).into(), LONG).unwrap();
                let [rank, size] = ["RANK", "WORLD_SIZE"].map(|it| number(it).unwrap() as usize);
                from_store(&store, rank, size, &config)
            }
            None => from_env(&config),
        };
        match &outcome {
            Ok(roster) => {
                let hosted = roster.hosted.as_ref().map(|server| server.local_addr());
                let bound = hosted.into_iter().chain(roster.listener.local_addr());
                assert!(bound.into_iter().all(|address| address.ip().is_loopback()));
                let job = u128::from_le_bytes(roster.job);
                report(format!("formed {job:x} {}/{}", roster.rank, roster.members.len()));
            }
            Err(error) => report(error),
        }
        stay();
        last = Some(outcome);
    }
    true
}

pub fn rank(rank: usize, size: usize, port: u16) -> Command {
    let mut command = child_command();
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
    command
}

pub fn start(commands: impl IntoIterator<Item = Command>) -> Vec<Child> {
    commands.into_iter().map(|mut command| Child::start(&mut command)).collect()
}

pub fn with(mut command: Command, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Command {
    command.env(name, value);
    command
}

/// Checks that `ranks`, in order, formed one job, and returns its name.
#[track_caller]
pub fn assert_formed(ranks: &mut [Child]) -> String {
    let reports: Vec<String> = ranks.iter_mut().map(Child::report).collect();
    let job = reports[0].split(' ').nth(1).unwrap();
    for (rank, report) in reports.iter().enumerate() {
        assert_eq!(*report, format!("formed {job} {rank}/{}", reports.len()));
    }
    job.to_owned()
}

#[track_caller]
pub fn assert_all_mention(ranks: &mut [Child], parts: &[&str]) {
    ranks.iter_mut().for_each(|rank| assert_mentions(rank.report(), parts));
}

#[test]
fn with_no_launcher_a_process_is_a_job_of_one() {
    if play_rank() {
        return;
    }
    assert_formed(&mut start([child_command()]));
}

#[test]
fn loopback_may_be_spelt_in_any_way_and_rank_0_may_come_last() {
    if play_rank() {
        return;
    }
    let mut spellings = vec!["localhost", " 127.0.0.1\r", "127.0.1.1"];
    if TcpListener::bind("[::1]:0").is_ok() {
        spellings.extend(["::1", "[::1]"]);
    }
    for spelling in spellings {
        let reserved = reserve_port();
        let mut ranks =
            start([2, 1, 0].map(|r| with(rank(r, 3, reserved.port), "MASTER_ADDR", spelling)));
        ranks.reverse();
        assert_formed(&mut ranks);
    }
}

#[test]
fn a_job_of_256_forms_within_1024_descriptors() {
    if play_rank() {
        return;
    }
    // Each child costs this process two descriptors, beside those of other tests.
    let limit = rustix::process::getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let reserved = reserve_port();
    assert_formed(&mut start((0..256).map(|r| rank(r, 256, reserved.port))));
}

#[test]
fn ranks_form_again_while_the_old_server_goes_away() {
    use std::io::Write;
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let mut ranks = start((0..3).map(|r| with(rank(r, 3, reserved.port), "ATTEMPTS", "4")));
    let mut job = assert_formed(&mut ranks);
    for order in [[2, 1, 0], [0, 1, 2], [1, 0, 2]] {
        for rank in order {
            ranks[rank].process.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
            assert_eq!(ranks[rank].report(), "next");
            std::thread::sleep(SHORT);
        }
        let previous = std::mem::replace(&mut job, assert_formed(&mut ranks));
        assert_ne!(job, previous);
    }
}

#[test]
fn a_restart_forms_in_the_launchers_store_after_a_death_during_set_up() {
    if play_rank() {
        return;
    }
    let server = server();
    let worker =
        |r| with(rank(r, 3, server.local_addr().port()), "TORCHELASTIC_USE_AGENT_STORE", "True");
    let doomed = start([0, 1].map(worker));
    let store = client(&server);
    assert!(store.wait(&["job/rankwise/attempt"], LONG).unwrap());
    let attempt = store.get("job/rankwise/attempt").unwrap().unwrap().try_into().unwrap();
    let log = format!("job/rankwise/{:032x}/log", u128::from_be_bytes(attempt));
    assert!(store.wait(&[&log], LONG).unwrap());
    drop(doomed);

    for _ in 0..2 {
        let followers = start([1, 2].map(worker));
        std::thread::sleep(SHORT);
        let mut ranks = start([worker(0)]);
        ranks.extend(followers);
        assert_formed(&mut ranks);
    }
}

#[test]
fn a_file_serves_in_place_of_an_address() {
    if play_rank() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let lost = |r| with(rank(r, 4, 1), "MASTER_ADDR", "");
    assert_all_mention(&mut start([lost(1)]), &["MASTER_ADDR", "store file"]);
    assert_formed(&mut start((0..4).map(|r| with(lost(r), "FILE", folder.path().join("store")))));
}

#[test]
fn a_rank_that_never_joins_is_named() {
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let mut ranks = start([0, 1, 3].map(|r| with(rank(r, 4, reserved.port), "SECONDS", "8")));
    assert_all_mention(&mut ranks, &["rank 2 of 4 did not join within 8s"]);
    let mut ranks = start([with(rank(1, 2, reserved.port), "SECONDS", "0")]);
    assert_all_mention(&mut ranks, &["rank 0 of 2 did not join", &reserved.port.to_string()]);
}

#[test]
fn two_claims_to_one_rank_name_both_processes() {
    if play_rank() {
        return;
    }
    for twice in [1, 0] {
        let reserved = reserve_port();
        let mut ranks = start([0, 1, twice, 3].map(|r| rank(r, 4, reserved.port)));
        let [one, other] = [twice, 2].map(|index| format!("pid {} on", ranks[index].process.id()));
        assert_all_mention(&mut ranks, &[&format!("claim rank {twice}"), &one, &other]);
    }
}

#[test]
fn a_replaced_rank_0_keeps_serving_for_a_latecomer() {
    if play_rank() {
        return;
    }
    let reserved = reserve_port();
    let mut ranks = start([rank(0, 4, reserved.port)]);
    let store = TcpStore::connect(&loopback(reserved.port).into(), LONG).unwrap();
    assert!(store.wait(&["job/rankwise/attempt"], LONG).unwrap());
    drop(store);
    ranks.extend(start([rank(0, 4, reserved.port)]));
    for late in [1, 3] {
        assert_all_mention(&mut start([rank(late, 4, reserved.port)]), &["claim rank 0"]);
    }
    assert_all_mention(&mut ranks, &["claim rank 0"]);
}

#[test]
fn another_world_size_is_shown_to_all() {
    if play_rank() {
        return;
    }
    for (odd, size) in [(2, 5), (2, 3), (0, 2), (0, 5)] {
        let reserved = reserve_port();
        let mut ranks =
            start((0..4).map(|r| rank(r, if r == odd { size } else { 4 }, reserved.port)));
        assert_all_mention(&mut ranks, &["world size 4", &format!("world size {size}")]);
    }
}

#[test]
fn a_silent_program_on_the_port_is_named() {
    if play_rank() {
        return;
    }
    let silent = TcpListener::bind(loopback(0)).unwrap();
    let port = silent.local_addr().unwrap().port();
    let mut ranks = start((0..3).map(|r| with(rank(r, 3, port), "SECONDS", "2")));
    assert_all_mention(&mut ranks, &[&format!("127.0.0.1:{port} is not a store"), "silent"]);
}

#[test]
fn a_stale_pmi_descriptor_is_left_alone() {
    if play_rank() {
        return;
    }
    let mut command = child_command();
    command.envs([("PMI_RANK", "1"), ("PMI_SIZE", "2"), ("PMI_FD", "1")]);
    assert_all_mention(
        &mut start([command]),
        &["descriptor 1 is not the launcher's", "MASTER_ADDR"],
    );
}
