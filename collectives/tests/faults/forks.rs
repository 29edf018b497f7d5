//! A rank forks, as a data loader does.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwise_collectives::{Error, ReduceOp};

use crate::common::*;
use rankwise_harness::Job;

/// Runs `child` in a forked process, and returns its pid.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child never returns into the test.
    match unsafe { libc::fork() } {
        0 => {
            let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: always safe.
            unsafe { libc::_exit(failed.into()) }
        }
        pid => pid,
    }
}

fn assert_succeeds(child: i32) {
    let mut status = -1;
    // SAFETY: `status` is a valid place for the result.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    for victim in [2, 0] {
        Job::new(4).run(|me| {
            let world = join(me);
            sum(&world, 100_000).unwrap();
            me.meet("summed", 0..4);
            if me.rank == victim {
                fork(|| {
                    me.reach("forked");
                    me.wait_for("told", me.others());
                    me.reach("outlived");
                });
                me.wait_for("forked", [victim]);
                me.die();
            }
            assert_died(me, sum(&world, 100_000), victim);
            me.reach("told");
            me.wait_for("outlived", [victim]);
        });
    }
}

#[test]
fn a_childs_use_of_the_group_is_an_error_and_its_exit_disturbs_nothing() {
    Job::new(4).run(|me| {
        let mut world = Some(join(me));
        let group = world.as_ref().unwrap();
        let mut buffer = group.shared_buffer::<f32>(10_000).unwrap();
        let (next, previous) = ((me.rank + 1) % 4, (me.rank + 3) % 4);
        let mut posted = Some(group.start_recv(vec![0u8], previous, 0));
        group.start_barrier().wait().unwrap();

        for closes in [true, false] {
            assert_succeeds(fork(|| {
                let world = world.take().unwrap();
                world.abort("a child cannot");
                let mut errors = vec![
                    world.error().unwrap(),
                    sum(&world, 1).unwrap_err(),
                    world.send(&[0u8], next, 0).unwrap_err(),
                    world.start_barrier().wait().unwrap_err().into(),
                    world.start_recv(vec![0u8], next, 0).wait().unwrap_err().into(),
                    world.split(0, 0).unwrap_err(),
                    world.shrink(LONG).unwrap_err(),
                    posted.take().unwrap().wait().unwrap_err().into(),
                ];
                errors.extend(closes.then(|| world.close().unwrap_err()));
                assert!(errors.iter().all(|error| matches!(error, Error::Forked)), "{errors:?}");
            }));
        }

        let world = world.unwrap();
        world.send(&[me.rank as u8], next, 0).unwrap();
        assert_eq!(posted.unwrap().wait().unwrap().0, [previous as u8]);
        buffer.fill(1.0);
        world.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert!(buffer.iter().all(|&value| value == 4.0));
        world.close().unwrap();
    });
}

#[test]
fn a_forked_child_may_form_a_group_of_its_own() {
    Job::new(2).run(|me| {
        let world = join(me);
        assert_succeeds(fork(|| {
            let mut options = world.options().clone();
            options.store_file = Some(me.path("children"));
            let children = rankwise_collectives::ProcessGroup::from_env_with(options);
            if world.fabric().is_some_and(|provider| provider.starts_with("verbs")) {
                return assert_mentions(children.unwrap_err(), "cannot use a card; spawn it");
            }
            let children = children.unwrap();
            sum(&children, 1000).unwrap();
            children.close().unwrap();
        }));
        sum(&world, 1000).unwrap();
    });
}
