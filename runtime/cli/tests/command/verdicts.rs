//! What the launcher makes of its ranks' reports. Each test's ranks are that test, run again.

use std::process::{Command, exit};
use std::time::Duration;
use std::{env, thread};

use rankwise_collectives::{ProcessGroup, ReduceOp};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::*;

const CASE: &str = "CASE";

/// In a rank, runs `body` with the case's name, and exits.
fn as_rank(body: impl FnOnce(ProcessGroup, &str)) {
    if let (Ok(case), Ok(_)) = (env::var(CASE), env::var("RANKWISE_LAUNCHER")) {
        body(ProcessGroup::from_env().unwrap(), &case);
        exit(0);
    }
}

/// The ranks run behind a wrapper that passes on no descriptor of the launcher's.
fn launch(options: &str, case: &str) -> Command {
    let wrapper = r#"exec "$@" 3<&- 4<&- 5<&- 6<&- 7<&- 8<&- 9<&-"#;
    let mut command = run_script(options, wrapper);
    command.arg("sh").arg(env::current_exe().unwrap()).args(["--nocapture", "--exact"]);
    command.arg(thread::current().name().unwrap()).env(CASE, case).env(TOKEN, "secret");
    command
}

fn hang() {
    thread::sleep(Duration::from_secs(900));
}

#[track_caller]
fn ends_with(done: Finished, words: &[&str]) -> Finished {
    let last = done.stderr.lines().last().unwrap_or_default();
    assert!(words.iter().all(|words| last.contains(words)), "{}", done.stderr);
    done
}

#[test]
fn a_rank_that_hangs_is_named_on_every_node() {
    as_rank(|world, _| {
        world.barrier().unwrap();
        if world.rank() == 1 {
            hang();
        }
        world.set_timeout(Duration::from_secs(2)).unwrap();
        world.barrier().unwrap_err();
        exit(7);
    });
    let port = Port::reserve();
    let nodes =
        [0, 1, 2].map(|node| Running::start(&mut launch(&(port.node(node, 3) + " -n 1"), "")));
    for node in nodes {
        let words = ["rankwise: the group's verdict: no progress", "(rank 1 is on "];
        let done = ends_with(node.finish().exits(7), &words);
        assert!(!done.stderr.contains("failed first"), "{}", done.stderr);
    }
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let rank = r#"[ $RANK = 1 ] && exec sleep 900; exec "$0" bench barrier"#;
    let done = finish(run_script("-n 3", rank).arg(RANKWISE).env("RANKWISE_TIMEOUT", "3s"));
    ends_with(done.exits(1), &["the group's verdict: rank", "did not join"]);
}

#[test]
fn the_rank_that_a_verdict_blames_gives_the_exit_status() {
    as_rank(|world, _| {
        let odd = usize::from(world.rank() == 2);
        world.all_reduce(&mut vec![0u8; 1 + odd], ReduceOp::Sum).and(world.barrier()).unwrap_err();
        // The innocent rank 0 stands out by its status.
        exit(if world.rank() == 0 { 9 } else { 5 });
    });
    let done = finish(&mut launch("-n 3 --keep-going", "")).exits(5);
    ends_with(done, &["rank 2 failed first: exited with status 5", "rank 2 called all_reduce"]);
}

#[test]
fn a_failure_that_the_job_survived_does_not_explain_a_later_one() {
    as_rank(|world, case| {
        let group = if case == "shrink" {
            world.barrier().ok();
            if world.rank() == 2 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            world.barrier().unwrap_err();
            world.shrink(Duration::from_secs(60)).unwrap()
        } else {
            let part = world.split(0, 0).unwrap();
            if world.rank() == 2 {
                part.abort("a bad batch");
            }
            part.barrier().unwrap_err();
            world
        };
        group.barrier().unwrap();
        let rank = group.rank();
        group.close().unwrap();
        exit(if rank == 1 { 3 } else { 0 });
    });
    let done = finish(&mut launch("-n 3 --keep-going", "shrink")).exits(3);
    ends_with(done, &["rank 1 failed next: exited with status 3"])
        .complains("rank 2 failed, and the job went on: killed by SIGKILL");
    let done = finish(&mut launch("-n 3 --keep-going", "subgroup")).exits(3);
    assert!(!ends_with(done, &["rank 1 failed first"]).stderr.contains("bad batch"));
}

#[test]
fn an_error_that_a_rank_never_saw_fails_the_job() {
    as_rank(|world, case| {
        let part = world.split(0, 0).unwrap();
        match (case, world.rank()) {
            ("dropped", 1) => drop(part.start_send([0u8], 9, 0)),
            ("never closed", 1) => {
                std::mem::forget(part.start_recv([0u8], 9, 0));
                world.close().unwrap();
                exit(0);
            }
            ("failed", 0) => part.abort("a bad batch"),
            ("failed", 1) => assert!(part.start_barrier().wait_completed(None)),
            _ => {}
        }
    });
    for (case, error) in [
        ("dropped", "destination 9 is out of range"),
        ("never closed", "source 9 is out of range"),
        ("failed", "rank 0 aborted the group: a bad batch"),
    ] {
        let done = finish(&mut launch("-n 2", case)).exits(1);
        let done = ends_with(done, &[error]).complains("rank 1 failed");
        done.complains(&format!("exited with status 0, but never saw this error: {error}"));
    }
}

#[test]
fn errors_that_were_seen_leave_the_job_a_success() {
    as_rank(|world, _| {
        world.start_broadcast([0u8], 9).wait().unwrap_err();
        let [closed, outlived, waited, asked] = [(); 4].map(|()| world.split(0, 0).unwrap());
        drop(closed.start_send([0u8], 9, 0));
        closed.close().unwrap_err();
        let late = outlived.start_send([0u8], 9, 0);
        drop(outlived);
        late.wait().unwrap_err();
        world.barrier().unwrap();
        if world.rank() == 0 {
            waited.abort("one reason");
            asked.abort("another");
        } else {
            waited.recv(&mut [0u8], 0, 0).unwrap_err();
            eventually("the failure", || asked.error().is_some());
        }
        let _the_abort_may_overtake_it = world.barrier();
        if world.rank() == 0 {
            world.abort("a third");
        }
        world.shrink(Duration::from_secs(60)).unwrap().barrier().unwrap();
    });
    finish(&mut launch("-n 2", "")).exits(0);
}

#[test]
fn cancelled_receives_and_a_group_left_open_leave_the_job_a_success() {
    as_rank(|world, _| {
        let mut part = Some(world.split(0, 0).unwrap());
        if let Some(part) = part.take_if(|_| world.rank() == 0) {
            drop((part.start_recv([0u8], 1, 0), part.start_recv_any([0u8], 0)));
        }
        world.barrier().unwrap();
        // Rank 0 has mostly gone by then, but either order must do.
        thread::sleep(Duration::from_millis(500) * world.rank() as u32);
        exit(0);
    });
    finish(&mut launch("-n 2", "")).exits(0);
}
