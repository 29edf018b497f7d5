//! The module `testing`: ranks as threads, their kills and their panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rankwise_collectives::testing::{kill, run};
use rankwise_collectives::{Cause, Error, ReduceOp};
use rankwise_harness::wait_until;

use crate::cluster::{TRANSPORTS, options};

const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
fn assert_died(error: Error, rank: usize) {
    let failure = error.failure().unwrap_or_else(|| panic!("{error}"));
    assert_eq!((failure.cause(), failure.ranks()), (Cause::Died, &[rank][..]), "{error}");
}

fn panic_of(body: impl FnOnce()) -> String {
    let panic = catch_unwind(AssertUnwindSafe(body)).unwrap_err();
    panic.downcast::<String>().map_or_else(|_| "no text".into(), |text| *text)
}

#[test]
fn a_killed_rank_has_died_in_all_its_groups_and_the_others_go_on() {
    for (transport, victim) in TRANSPORTS.into_iter().flat_map(|it| [(it, 0), (it, 3)]) {
        let (formed, done) = (Barrier::new(4), Barrier::new(4));
        let sums = run(4, &options(transport), |world| {
            let other = world.split(0, 0).unwrap();
            formed.wait();
            if world.rank() == victim {
                kill(&other);
            }
            assert_died(world.all_reduce(&mut [0u8; 100_000], ReduceOp::Sum).unwrap_err(), victim);
            assert_died(other.recv(&mut [0u8], victim, 0).unwrap_err(), victim);
            let sum = world.shrink(PATIENCE).ok().map(|survivors| {
                let mut sum = [world.rank() as u32];
                survivors.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
                sum[0] as usize
            });
            // The victim keeps its groups until here, so only the kill can have closed anything.
            done.wait();
            sum
        });
        assert_eq!(sums, Vec::from_iter((0..4).map(|rank| (rank != victim).then_some(6 - victim))));
    }
}

#[test]
fn another_thread_kills_a_rank_within_an_operation() {
    for transport in TRANSPORTS {
        let killed = Barrier::new(2);
        run(2, &options(transport), |group| {
            if group.rank() == 0 {
                killed.wait();
                return assert_died(group.recv(&mut [0u8], 1, 0).unwrap_err(), 1);
            }
            thread::scope(|scope| {
                scope.spawn(|| {
                    wait_until(|| !group.history().is_empty());
                    kill(&group);
                    killed.wait();
                });
                assert_died(group.barrier().unwrap_err(), 1);
            });
        });
    }
}

#[test]
fn a_kill_that_nobody_looks_at_is_not_reported() {
    const CHILD: &str = "KILL_UNSEEN";
    if std::env::var_os(CHILD).is_some() {
        run(3, &options(TRANSPORTS[0]), |group| {
            let work = (group.rank() != 2).then(|| group.start_barrier());
            match work {
                Some(work) => wait_until(|| work.is_completed()),
                None => kill(&group),
            }
        });
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "1");
    let output = child.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn the_first_panic_is_the_tests_though_others_end_sooner() {
    struct Slow<'a>(&'a Barrier);
    impl Drop for Slow<'_> {
        fn drop(&mut self) {
            self.0.wait();
        }
    }

    let unwinding = Barrier::new(3);
    let text = panic_of(|| {
        run(3, &options(TRANSPORTS[0]), |group| {
            // Dropped after the group, so all ranks are unwinding before any has been caught.
            let (_slow, group) = (Slow(&unwinding), group);
            assert!(group.rank() != 2, "rank {} is broken", group.rank());
            group.barrier().unwrap();
        });
    });
    assert_eq!(text, "rank 2 is broken");
}

#[test]
fn a_panic_releases_the_others_even_if_its_group_is_never_dropped() {
    let (kept, mut options) = (std::sync::OnceLock::new(), options(TRANSPORTS[0]));
    options.timeout = Duration::from_secs(3600);
    let text = panic_of(|| {
        run(2, &options, |group| {
            if group.rank() == 1 {
                panic!("rank {} is broken", kept.get_or_init(|| group).rank());
            }
            group.barrier().unwrap();
        });
    });
    assert_eq!(text, "rank 1 is broken");
}

#[test]
fn options_that_form_no_group_are_named() {
    let mut options = options(TRANSPORTS[0]);
    options.timeout = Duration::ZERO;
    let text = panic_of(|| drop(run(2, &options, drop)));
    assert!(text.starts_with("cannot form a group of 2: ") && text.contains("timeout"), "{text}");
}
