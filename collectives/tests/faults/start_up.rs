//! Start-up faults as a process group shows them. The transport crate tests their many variants.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use rankwise_collectives::store::{FileStore, Store};
use rankwise_collectives::{Error, Options, ProcessGroup, ReduceOp};

use crate::common::*;
use rankwise_harness::{Job, Rank};

fn form(me: &Rank, rank: usize, size: usize, options: Options) -> Result<ProcessGroup, Error> {
    let store: &dyn Store = &FileStore::open(me.path("store")).unwrap();
    me.wait_for("started", 0..me.size);
    ProcessGroup::from_store(store, rank, size, options)
}

#[test]
fn a_rank_that_never_joins_is_named() {
    impatient(4).only("auto").run(|me| {
        me.wait_for("started", 0..4);
        if me.rank != 2 {
            let error = ProcessGroup::from_env().unwrap_err();
            assert!(matches!(error, Error::Rendezvous(_)));
            assert_mentions(error, "rank 2 of 4 did not join");
        }
    });
}

#[test]
fn two_claims_to_one_rank_name_both_processes() {
    Job::new(4).only("auto").run(|me| {
        let error = form(me, [0, 1, 1, 3][me.rank], 4, Options::default()).unwrap_err();
        assert_mentions(&error, "claim rank 1");
        (1..3).for_each(|rank| assert_mentions(&error, &format!("pid {} on", me.pid(rank))));
    });
}

#[test]
fn another_size_or_other_settings_are_shown_side_by_side() {
    Job::new(4).only("auto").run(|me| {
        let error = form(me, me.rank, [4, 4, 5, 4][me.rank], Options::default()).unwrap_err();
        ["world size 4", "world size 5"].into_iter().for_each(|it| assert_mentions(&error, it));
    });
    Job::new(4).only("auto").run(|me| {
        let mut options = Options::default();
        options.reproducible = me.rank == 2;
        let error = form(me, me.rank, 4, options).unwrap_err();
        ["reproducible=0", "reproducible=1"].into_iter().for_each(|it| assert_mentions(&error, it));
    });
}

#[test]
fn ranks_that_disagree_on_encryption_do_not_start() {
    Job::new(3).only("tcp").run(|me| {
        let mut options = Options::from_env().unwrap();
        options.encrypt = [None, Some(true), Some(false)][me.rank];
        let error = form(me, me.rank, 3, options).unwrap_err();
        assert_mentions(&error, &format!("but rank 2 (pid {} on ", me.pid(2)));
        assert_mentions(&error, " RANKWISE_ENCRYPT=0`");
    });
}

#[test]
fn two_named_jobs_form_side_by_side_in_one_store() {
    Job::new(4).only("auto").run(|me| {
        let mut options = Options::default();
        options.job = Some(format!("job {}", me.rank / 2));
        let group = form(me, me.rank % 2, 2, options).unwrap();
        let mut members = [1u32 << me.rank];
        group.all_reduce(&mut members, ReduceOp::Sum).unwrap();
        assert_eq!(members, [0b11 << (me.rank / 2 * 2)]);
        group.close().unwrap();
    });
}

#[test]
fn the_address_may_be_spelt_in_any_way() {
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    for address in ["localhost", " 127.0.0.1\r", "127.0.1.1", "[::1]", "::1"] {
        if has_ipv6 || !address.contains(':') {
            Job::new(3).env("MASTER_ADDR", address).label(address).run(|me| {
                sum(&join(me), 10).unwrap();
            });
        }
    }
}

#[test]
fn a_death_at_any_moment_of_the_set_up_is_named() {
    for (victim, microseconds) in [(2, 0), (2, 500), (2, 2000), (0, 0), (0, 500), (0, 2000)] {
        secluded(4).label(format!("rank {victim} after {microseconds} µs")).run(|me| {
            let join = || form(me, me.rank, 4, Options::from_env().unwrap());
            if me.rank == victim {
                std::thread::scope(|scope| {
                    scope.spawn(|| (join(), std::thread::sleep(LONG)));
                    // The mesh's thread starts as soon as the rendezvous is over.
                    let began = Instant::now();
                    while !has_thread("rankwise-mesh") {
                        assert!(began.elapsed() < LONG);
                        std::thread::sleep(Duration::from_micros(100));
                    }
                    std::thread::sleep(Duration::from_micros(microseconds));
                    me.die()
                });
            }
            let error = join().and_then(|world| world.barrier()).unwrap_err();
            assert_died(me, Err::<(), _>(error), victim);
        });
    }
}

fn has_thread(name: &str) -> bool {
    std::fs::read_dir("/proc/self/task").unwrap().flatten().any(|thread| {
        std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.trim() == name)
    })
}

#[test]
fn a_lack_of_descriptors_is_named_even_under_a_short_timeout() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    Job::new(2).run(|me| {
        let world = join(me);
        let old = getrlimit(Resource::Nofile);
        if me.rank == 1 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..old }).unwrap();
        }
        world.barrier().unwrap();
        let error = if me.rank == 0 {
            world.recv(&mut [0u8], 1, 0).unwrap_err()
        } else {
            world.set_timeout(Duration::from_secs(2)).unwrap();
            world.send(&vec![0u8; 8 << 20], 0, 0).unwrap_err()
        };
        setrlimit(Resource::Nofile, old).unwrap();
        assert_mentions(error, "too many open files");
    });
}
