//! Operations of the user's own, made of blocking collectives.

use std::sync::{Arc, Barrier};

use rankwise_collectives::testing::run;
use rankwise_collectives::{ArgumentError, Cause, Error, ProcessGroup, ReduceOp};

use crate::cluster::{TRANSPORTS, options};

fn on_each_rank(body: impl Fn(Arc<ProcessGroup>) + Sync) {
    for transport in TRANSPORTS {
        // A rank that fails the group must not do so while others are forming it.
        let formed = Barrier::new(3);
        run(3, &options(transport), |group| {
            formed.wait();
            body(Arc::new(group));
        });
    }
}

#[test]
fn a_task_keeps_its_place_and_matches_plain_calls() {
    on_each_rank(|group| {
        let gather = |group: &ProcessGroup, all: &mut Vec<u64>| {
            let mut total = [group.rank() as u64];
            group.all_reduce(&mut total, ReduceOp::Sum)?;
            all.resize(total[0] as usize, 0);
            group.all_gather(&[group.rank() as u64 + 10], all)
        };
        let before = group.start_all_reduce([1u8], ReduceOp::Sum);
        let mut all = Vec::new();
        let task = (group.rank() > 0).then(|| group.start_task(Vec::new(), 0, gather));
        if task.is_none() {
            gather(&group, &mut all).unwrap();
        }
        group.barrier().unwrap();
        assert_eq!(task.map_or(all, |task| task.wait().unwrap()), [10, 11, 12]);
        assert_eq!(before.wait().unwrap(), [3]);
    });
}

#[test]
fn what_would_wait_for_the_task_is_refused() {
    on_each_rank(|group| {
        let task = group.start_task((), 0, |group, ()| {
            let started = group.start_barrier().wait().map_err(Error::from);
            for outcome in [started, group.close_shared()] {
                assert!(matches!(outcome, Err(Error::Argument(ArgumentError::InsideTask))));
            }
            group.barrier()
        });
        task.wait().unwrap();
        group.close_shared().unwrap();
    });
}

#[test]
fn a_panic_fails_the_group() {
    on_each_rank(|group| {
        let task = group.start_task((), 0, |group, ()| {
            assert_ne!(group.rank(), 1, "on purpose");
            group.barrier()
        });
        let error = Error::from(task.wait().unwrap_err());
        let failure = error.failure().unwrap();
        assert_eq!((failure.cause(), failure.rank()), (Cause::Aborted, 1));
        assert!(group.barrier().is_err());
    });
}

#[test]
fn an_error_that_nobody_waited_for_comes_from_close() {
    on_each_rank(|group| {
        drop(group.start_task((), 0, |group, ()| group.broadcast(&mut [0u8], 9)));
        group.barrier().unwrap();
        let error = group.close_shared().unwrap_err();
        assert!(matches!(error, Error::Argument(ArgumentError::RankOutOfRange { rank: 9, .. })));
    });
}
