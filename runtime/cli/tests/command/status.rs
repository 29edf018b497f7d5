//! `rankwise status`, and the warning about a slow rank. Each test's ranks are that test, run again.

use std::path::Path;
use std::process::exit;
use std::time::{Duration, Instant};
use std::{env, thread};

use rankwise_collectives::{Options, ProcessGroup, ReduceOp, testing};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

/// In a rank, runs `body` and exits.
fn as_rank(body: impl FnOnce(ProcessGroup)) {
    if env::var("RANKWISE_LAUNCHER").is_ok() {
        let world = ProcessGroup::from_env().unwrap();
        if world.rank() == 0 {
            println!("job <{}>", world.brake().job());
        }
        body(world);
        exit(0);
    }
}

/// The launcher, and the job's name. Other tests have jobs too.
fn start(options: &str) -> (Running, String) {
    let job = Running::start(&mut launcher(options));
    job.wait_for("stdout", ">\n", 1);
    let printed = job.read("stdout");
    let name = printed.split_once("job <").unwrap().1.split_once('>').unwrap().0.to_owned();
    (job, name)
}

/// Asks until the ranks have these states, and all that wait know for whom.
#[track_caller]
fn ranks_once(name: &str, states: &[&str]) -> Vec<Value> {
    let mut ranks = Vec::new();
    eventually(&format!("{states:?}"), || {
        let printed = finish(&mut rankwise(&format!("status --json {name}"))).exits(0).stdout;
        let job: Value = serde_json::from_str(&printed).unwrap();
        ranks = job["ranks"].as_array().unwrap().clone();
        let is_settled = |it: &Value| it["state"] != "waiting" || it["waits_for"] != json!([]);
        ranks.iter().map(|it| &it["state"]).eq(states) && ranks.iter().all(is_settled)
    });
    ranks
}

/// Asks until the table has all of `texts`, since a busy machine can make a rank miss its turn.
fn table_once(arguments: &str, texts: &[&str]) -> String {
    let mut table = String::new();
    eventually(&format!("{texts:?}"), || {
        table = finish(&mut rankwise(&format!("status {arguments}"))).exits(0).stdout;
        texts.iter().all(|text| table.contains(text)) && !table.contains("unresponsive")
    });
    table
}

fn signal(rank: &Value, signal: Signal) {
    kill_process(Pid::from_raw(rank["pid"].as_i64().unwrap() as i32).unwrap(), signal).unwrap();
}

fn hang() {
    thread::sleep(Duration::from_secs(900));
}

#[test]
fn a_hung_job_is_shown_whichever_of_its_ranks_are_stopped_or_dead() {
    const LINE: u32 = line!() + 6;
    as_rank(|world| {
        let trio = world.subgroup(&[0, 1, 3]).unwrap();
        world.count_step();
        match (world.rank(), &trio) {
            (0 | 3, Some(trio)) => {
                drop(trio.all_reduce(&mut [0f32; 3], ReduceOp::Sum));
            }
            (1, _) => drop(world.recv(&mut [0u8], 2, 7)),
            _ => {}
        }
        hang();
    });
    let (_job, name) = start("-n 4 --keep-going");
    let mut ranks = Vec::new();
    eventually("the calls", || {
        ranks = ranks_once(&name, &["waiting", "waiting", "running", "waiting"]);
        ranks.iter().all(|it| it["steps"] == 1) && ranks[0]["waits_for"] == json!([1])
    });
    assert_eq!(ranks[0]["call"], "all_reduce(sum, f32 x 3)");
    assert_eq!((&ranks[0]["file"], &ranks[0]["line"]), (&json!(file!()), &json!(LINE)));
    assert!(ranks[0]["waited_s"].as_f64() >= ranks[0]["waiting_s"].as_f64());
    assert!(ranks[0]["waiting_s"].as_f64() > Some(0.0));
    assert_eq!(ranks[1]["call"], "recv(u8 x 1, from 2, tag 7)");
    assert_eq!((&ranks[1]["line"], &ranks[1]["waits_for"]), (&json!(LINE + 2), &json!([2])));
    assert_eq!((&ranks[2]["call"], &ranks[2]["waiting_s"]), (&Value::Null, &json!(0.0)));
    let heading = format!("job {name}, 4 ranks: ");
    let call = format!("all_reduce(sum, f32 x 3) at {}:{LINE}\n", file!());
    table_once(
        &name[..10].to_uppercase(),
        &[&heading, &call, "\nrank 2:\n  its last call was at "],
    );

    signal(&ranks[0], Signal::STOP);
    ranks_once(&name, &["stopped", "waiting", "running", "waiting"]);
    signal(&ranks[0], Signal::CONT);
    signal(&ranks[2], Signal::KILL);
    ranks_once(&name, &["waiting", "failed", "dead", "waiting"]);
    [0, 1, 3].into_iter().for_each(|rank| signal(&ranks[rank], Signal::STOP));
    ranks_once(&name, &["stopped", "stopped", "unresponsive", "stopped"]);

    [0, 1, 3].into_iter().for_each(|rank| signal(&ranks[rank], Signal::KILL));
    let ask = || finish(&mut rankwise(&format!("status {name}")));
    eventually("the job to be gone", || ask().stdout.is_empty());
    ask().exits(1).complains(&format!("you have no job called \"{name}\""));
}

#[test]
fn the_ranks_of_a_large_job_are_reached_through_each_other_and_share_rows() {
    const SIZE: usize = 40;
    testing::run(SIZE, &Options::default(), |world| {
        if world.rank() == 23 {
            let (name, mut states) = (world.brake().job().to_owned(), ["waiting"; SIZE]);
            states[23] = "running";
            eventually("the barrier", || {
                let ranks = ranks_once(&name, &states);
                ranks.iter().filter(|it| it["call"] == "barrier()").count() == SIZE - 1
            });
            table_once(&name, &["\n0-22,24-39  ", "\n23  ", "--all shows"]);
            let whole = table_once(&format!("{name} --all"), &[]);
            assert_eq!(whole.matches("  barrier() at ").count(), SIZE - 1);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn each_rank_that_holds_a_lease_is_shown_as_paused() {
    testing::run(3, &Options::default(), |world| {
        // The second lease is no news to the job.
        for rank in 0..2 {
            if world.rank() == rank {
                world.brake().pause(Duration::from_secs(60));
            }
            world.barrier().unwrap();
        }
        if world.rank() == 1 {
            let brake = world.brake();
            ranks_once(brake.job(), &["waiting", "paused", "waiting"]);
            brake.resume();
            ranks_once(brake.job(), &["waiting", "running", "waiting"]);
        }
        world.barrier().unwrap();
    });
}

/// Sums in the background while rank `slow` dawdles, until there is a file `enough`.
fn train(group: &ProcessGroup, slow: usize, has_steps: bool) {
    let mut last_step = Duration::ZERO;
    loop {
        let is_slow = group.world_ranks()[group.rank()] == slow;
        if is_slow {
            // However long a busy machine takes over the rest of a step, this is most of it.
            thread::sleep(Duration::from_millis(10) + 3 * last_step);
        }
        let start = Instant::now();
        let ends = vec![u8::from(Path::new("enough").exists()); 64 << 10];
        let sum = group.start_all_reduce(ends, ReduceOp::Max);
        thread::sleep(Duration::from_millis(1));
        if sum.wait().unwrap()[0] != 0 {
            return;
        }
        last_step = start.elapsed();
        if has_steps {
            group.count_step();
        }
    }
}

/// Lets the job end once it has warned, and gives its lines about slow ranks.
fn warnings(job: Running) -> Vec<String> {
    job.wait_for("stderr", " slow: ", 1);
    job.touch("enough");
    let printed = job.finish().exits(0).stderr;
    let lines = printed.lines().filter(|line| line.contains(" slow: "));
    lines.map(|line| line.split_once("rankwise: ").unwrap().1.to_owned()).collect()
}

#[track_caller]
fn assert_names(warnings: &[String], rank: usize, unit: &str) {
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    for (line, verb) in warnings.iter().zip(["is", "was"]) {
        let start = format!("rank {rank} {verb} slow: it kept the others waiting for ");
        let end = format!("{unit} [rank {rank} is pid ");
        assert!(line.starts_with(&start) && line.contains(&end), "{line}");
    }
}

#[test]
fn a_slow_rank_is_named_once_and_at_the_end() {
    as_rank(|world| train(&world, 1, true));
    assert_names(&warnings(start("-n 3").0), 1, " steps");
}

#[test]
fn a_slow_rank_is_named_in_a_shrunk_job_without_steps() {
    as_rank(|world| {
        if world.rank() == 0 {
            return;
        }
        world.barrier().unwrap_err();
        train(&world.shrink(Duration::from_secs(900)).unwrap(), 2, false);
    });
    assert_names(&warnings(start("-n 3 --keep-going").0), 2, " calls");
}
