//! What `ulimit` denies a rank is done without, or named.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rankwise_collectives::{Cause, ProcessGroup, ReduceOp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::*;
use rankwise_harness::Job;

/// Returns the limit that there was.
fn limit(resource: Resource, current: Option<u64>) -> Option<u64> {
    let old = getrlimit(resource);
    setrlimit(resource, Rlimit { current, ..old }).unwrap();
    old.current
}

#[test]
fn a_limit_on_file_size_kills_no_rank() {
    for (bytes, limited) in [(16 << 10, 0..3), (16 << 10, 1..2), (1 << 20, 0..3), (8 << 20, 0..1)] {
        Job::new(3).only("auto").label(format!("{bytes} bytes on {limited:?}")).run(|me| {
            if limited.contains(&me.rank) {
                limit(Resource::Fsize, Some(bytes));
            }
            let world = ProcessGroup::from_env().unwrap();
            sum(&world, 1 << 18).unwrap();
            world.send(&[me.rank as u8], (me.rank + 1) % 3, 0).unwrap();
            assert_eq!(world.recv_any(&mut [0u8], 0).unwrap().source, (me.rank + 2) % 3);
            let mut buffer = world.shared_buffer::<u32>(1 << 20).unwrap();
            buffer.fill(1);
            world.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
            assert!(!buffer.is_shared() && buffer.iter().all(|&value| value == 3));
            world.close().unwrap();
        });
    }
}

#[test]
fn a_trace_is_private_and_ends_whole_at_the_limit_on_file_size() {
    Job::new(2).env("RANKWISE_TRACE", "traces").run_and_check(
        |me| {
            std::env::set_current_dir(me.path("")).unwrap();
            limit(Resource::Fsize, Some(128 << 10));
            let world = ProcessGroup::from_env().unwrap();
            (0..2000).for_each(|_| sum(&world, 1).unwrap());
            world.close().unwrap();
        },
        |board| {
            assert_mentions(board.output(0), "on a file's size (ulimit -f)");
            let trace = fs::read_dir(board.path("traces")).unwrap().next().unwrap().unwrap();
            assert_eq!(trace.metadata().unwrap().permissions().mode() & 0o077, 0);
            let text = fs::read_to_string(trace.path()).unwrap() + "]";
            assert!(serde_json::from_str::<Vec<serde_json::Value>>(&text).unwrap().len() > 2);
        },
    );
}

#[test]
fn a_store_file_past_the_limit_on_file_size_is_an_error() {
    use rankwise_collectives::store::{FileStore, Store};

    Job::new(1).only("auto").run(|me| {
        let store = FileStore::open(me.path("store")).unwrap();
        limit(Resource::Fsize, Some(16 << 10));
        assert_mentions(store.set("long", &[0; 32 << 10]).unwrap_err(), "ulimit -f");
        store.set("short", b"fits").unwrap();
    });
}

#[test]
fn a_rank_with_no_descriptor_for_a_later_link_is_named_with_the_cause() {
    // It either dials, or has to accept.
    for names_its_peer in [true, false] {
        Job::new(2).label(names_its_peer).run(|me| {
            let world = join(me);
            let old = (me.rank == 1).then(|| limit(Resource::Nofile, Some(3)));
            world.barrier().unwrap();
            let result = match me.rank {
                0 => world.send(&vec![0u8; 8 << 20], 1, 0),
                _ if names_its_peer => world.recv(&mut [0u8], 0, 0).map(drop),
                _ => world.recv_any(&mut [0u8], 0).map(drop),
            };
            old.into_iter().for_each(|old| _ = limit(Resource::Nofile, old));
            assert_blames(me, result, Cause::Aborted, 1, "too many open files (raise ulimit -n)");
        });
    }
}
