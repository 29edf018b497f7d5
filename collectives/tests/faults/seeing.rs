//! The record of calls, the search for NaNs, and the timeline.

use std::collections::BTreeMap;
use std::fs;

use rankwise_collectives::{Call, Cause, Error, Options, ProcessGroup, ReduceOp, bf16};
use serde_json::Value;

use crate::common::*;
use rankwise_harness::{Board, Job, Rank};

#[test]
fn the_last_calls_go_with_the_error() {
    Job::new(2).run(|me| {
        let world = join(me);
        (1..=300).for_each(|len| sum(&world, len).unwrap());
        world.send(&[0u8], me.rank, 9).unwrap();
        let result = sum(&world, 7 + me.rank);
        let error = assert_blames(me, result, Cause::Mismatch, 1, "operation 301");
        let failure = error.failure().unwrap();
        assert_eq!(failure.history(), world.history());
        assert_eq!(failure.history().last().copied(), failure.operation());
        let calls: Vec<String> = failure.history().iter().map(Call::to_string).collect();
        assert_eq!(calls.len(), 32);
        assert_eq!(
            calls[29..31],
            ["all_reduce(sum, f32 x 300)", &format!("send(u8 x 1, to {}, tag 9)", me.rank)]
        );
        assert_mentions(format!("{error:?}"), "#300 all_reduce(sum, f32 x 300)");
    });
}

#[test]
fn a_value_that_is_not_finite_is_traced_to_its_rank_and_index() {
    type Feed = fn(&ProcessGroup, f32) -> Result<(), Error>;
    let cases: [(Feed, f32, &str); 3] = [
        (
            |group, bad| group.all_reduce(&mut [1.0, 2.0, bad], ReduceOp::Sum),
            f32::NAN,
            "rank 2 fed NaN at index 2 to operation 2, all_reduce(sum, f32 x 3)",
        ),
        (
            |group, bad| {
                let input = [0.0, bad, 0.0, 0.0].map(bf16::from_f32);
                group.reduce_scatter(&input, &mut [bf16::ZERO], ReduceOp::Avg)
            },
            f32::INFINITY,
            "rank 2 fed inf at index 1 to operation 2, reduce_scatter(avg, bf16 x 1)",
        ),
        (
            |group, bad| group.all_reduce_coalesced(&mut [vec![0.0], vec![bad]], ReduceOp::Max),
            f32::NEG_INFINITY,
            "rank 2 fed -inf at index 0 of tensor 1",
        ),
    ];
    for (feed, bad, words) in cases {
        Job::new(4).env("RANKWISE_CHECK_FINITE", "1").run(|me| {
            let world = join(me);
            world.broadcast(&mut [bad], 0).expect("only reductions are checked");
            me.meet("ready", 0..4);
            let result = feed(&world, if me.rank == 2 { bad } else { 1.0 });
            assert_blames(me, result, Cause::NotFinite, 2, words);
        });
    }
}

fn join_traced(me: &Rank) -> ProcessGroup {
    // `RANKWISE_TRACE` is relative, so that each run has a folder of its own.
    std::env::set_current_dir(me.path("")).unwrap();
    join(me)
}

fn events(board: &Board) -> Vec<Value> {
    let files: Vec<_> = fs::read_dir(board.path("my traces")).unwrap().flatten().collect();
    assert_eq!(files.len(), 1, "all ranks share one file");
    let text = fs::read_to_string(files[0].path()).unwrap();
    if let Some(copy) = std::env::var_os("KEEP_TRACE") {
        fs::write(copy, &text).unwrap();
    }
    serde_json::from_str(&(text + "]")).unwrap()
}

fn of_rank<'a>(events: &'a [Value], rank: usize, name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["pid"] == rank + 1 && event["name"] == name).collect()
}

#[test]
fn the_trace_has_every_operation_of_every_rank() {
    let body = |me: &Rank| {
        let world = join_traced(me);
        (0..1000).for_each(|_| sum(&world, 1).unwrap());
        world.split(me.rank as u64 % 2, 0).unwrap().barrier().unwrap();
        let posted: Vec<_> = me.others().map(|from| world.start_recv(vec![0u8], from, 0)).collect();
        me.others().for_each(|to| world.send(&[0u8], to, 0).unwrap());
        posted.into_iter().for_each(|work| drop(work.wait().unwrap()));
    };
    Job::new(4).env("RANKWISE_TRACE", "my traces").run_and_check(body, |board| {
        let events = events(board);
        for rank in 0..4 {
            let name = &of_rank(&events, rank, "process_name")[0]["args"]["name"];
            assert_mentions(name, &format!("rank {rank} on "));
            for (name, count) in [("all_reduce", 1000), ("barrier", 1), ("send", 3), ("recv", 3)] {
                assert_eq!(of_rank(&events, rank, name).len(), count, "{name}");
            }
        }
        // Perfetto drops slices that overlap on one track.
        let mut ends = BTreeMap::new();
        for event in events.iter().filter(|event| event["ph"] == "X") {
            let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
            let track = ["pid", "tid"].map(|key| event[key].as_u64().unwrap());
            assert!(ends.insert(track, start + length).is_none_or(|end| end <= start), "{event}");
        }
    });
}

#[test]
fn the_trace_of_a_job_that_failed_shows_how() {
    let body = |me: &Rank| {
        let world = join_traced(me);
        sum(&world, 1).unwrap();
        me.meet("summed", 0..4);
        if me.rank == 2 {
            me.die();
        }
        world.barrier().unwrap_err();
        std::process::exit(0);
    };
    Job::new(4).env("RANKWISE_TRACE", "my traces").run_and_check(body, |board| {
        let events = events(board);
        assert_eq!(of_rank(&events, 2, "process_name").len(), 1);
        for rank in SURVIVORS {
            assert_eq!(of_rank(&events, rank, "all_reduce").len(), 1);
            assert_mentions(&of_rank(&events, rank, "barrier")[0]["args"]["error"], "rank 2 died");
        }
    });
}

#[test]
fn a_trace_folder_that_cannot_be_written_is_named_to_all() {
    Job::new(3).run(|me| {
        let mut options = Options::from_env().unwrap();
        options.trace = (me.rank == 2).then(|| "/dev/null/traces".into());
        let error = ProcessGroup::from_env_with(options).unwrap_err();
        assert_mentions(error, "cannot write the trace /dev/null/traces/rankwise-");
    });
}

#[test]
fn a_dropped_group_reports_an_unseen_failure_whatever_the_logger_takes() {
    struct Errors;
    impl log::Log for Errors {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.level() == log::Level::Error
        }
        fn log(&self, record: &log::Record<'_>) {
            eprintln!("logged: {}", record.args());
        }
        fn flush(&self) {}
    }
    let body = |me: &Rank| {
        let world = join(me);
        if me.rank == 1 {
            log::set_logger(&Errors).unwrap();
            log::set_max_level(log::LevelFilter::Error);
        }
        me.meet("joined", 0..3);
        match me.rank {
            0 => world.abort("a bad batch"),
            _ => assert!(world.start_barrier().wait_completed(None)),
        }
    };
    Job::new(3).run_and_check(body, |board| {
        let words = "a group was dropped with a failure that no call returned: rank 0 aborted";
        assert!(!board.output(0).contains(words));
        assert_mentions(board.output(1), &format!("logged: {words}"));
        assert_mentions(board.output(2), &format!("rankwise: {words}"));
    });
}
