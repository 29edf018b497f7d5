//! Survivors agree on who is left, and go on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rankwise_collectives::{Cause, Error, ProcessGroup};

use crate::common::*;
use rankwise_harness::Job;

#[track_caller]
fn assert_works(group: &ProcessGroup, world_ranks: &[usize]) {
    assert_eq!(group.world_ranks(), world_ranks);
    sum(group, 100_000).unwrap();
    let (rank, size) = (group.rank(), group.size());
    group.send(&[rank as u8], (rank + 1) % size, 0).unwrap();
    assert_eq!(group.recv_any(&mut [0u8], 0).unwrap().source, (rank + size - 1) % size);
    sum(&group.split(0, 0).unwrap(), 10).unwrap();
}

#[track_caller]
fn assert_excluded(result: Result<ProcessGroup, Error>) {
    let error = result.unwrap_err();
    assert!(matches!(&error, Error::Excluded { survivors } if *survivors == SURVIVORS), "{error}");
    assert_mentions(error, "ranks 0-1,3 went on without this rank");
}

#[test]
fn survivors_go_on_without_waiting_for_the_dead_even_if_that_is_rank_0() {
    for victim in [2, 0] {
        Job::new(4).run(|me| {
            let world = join(me);
            if me.rank == victim {
                die_during(me, || sum_until_error(&world, 1000));
            }
            assert_died(me, sum_until_error(&world, 1000), victim);
            let began = Instant::now();
            let smaller = world.shrink(LONG).unwrap();
            assert_within(10, began.elapsed());
            drop(world);
            assert_works(&smaller, &Vec::from_iter((0..4).filter(|&rank| rank != victim)));
            smaller.close().unwrap();
        });
    }
}

#[test]
fn a_group_shrinks_again_and_again_down_to_one() {
    Job::new(4).run(|me| {
        let mut group = join(me);
        for victim in 0..3 {
            me.meet(&format!("round {victim}"), victim..4);
            if me.rank == victim {
                me.die();
            }
            assert_blames(me, group.barrier(), Cause::Died, victim, "died");
            group = group.shrink(LONG).unwrap();
            assert_works(&group, &Vec::from_iter(victim + 1..4));
        }
    });
}

#[test]
fn the_proven_dead_do_not_count_towards_the_majority() {
    // Nor do they take the control channel with them: ranks 0 and 7 were no neighbours.
    secluded(12).run(|me| {
        let world = join(me);
        if me.rank % 7 != 0 {
            me.die();
        }
        assert_eq!(world.barrier().unwrap_err().failure().unwrap().cause(), Cause::Died);
        assert_works(&world.shrink(LONG).unwrap(), &[0, 7]);
    });
}

#[test]
fn a_death_during_the_shrink_is_survived() {
    let cases = [(0, 0), (0, 300), (0, 1000), (0, 3000), (3, 100), (3, 700), (3, 2000)];
    for (second, microseconds) in cases {
        Job::new(5).label(format!("rank {second} after {microseconds} µs")).run(|me| {
            let mut group = join(me);
            if me.rank == 2 {
                me.die();
            }
            assert_died(me, group.barrier(), 2);
            if me.rank == second {
                // It comes last, so that the shrink is under way when it dies.
                me.wait_for("shrinking", me.others().filter(|&rank| rank != 2));
                me.excuse();
                std::thread::scope(|scope| {
                    scope.spawn(|| (group.shrink(LONG), sleep(LONG)));
                    sleep(Duration::from_micros(microseconds));
                    me.die()
                });
            }
            me.reach("shrinking");
            group = group.shrink(LONG).unwrap();
            if group.size() == 4 {
                assert_blames(me, group.barrier(), Cause::Died, second, "died");
                group = group.shrink(LONG).unwrap();
            }
            assert_works(
                &group,
                &Vec::from_iter([0, 1, 3, 4].into_iter().filter(|&it| it != second)),
            );
        });
    }
}

#[test]
fn a_frozen_rank_is_left_out_and_told_so_when_it_wakes() {
    impatient(4).run(|me| {
        let world = join(me);
        if me.rank == 2 {
            me.freeze();
            return assert_excluded(world.shrink(LONG));
        }
        me.wait_until_frozen(2);
        assert_blames(me, world.barrier(), Cause::Unresponsive, 2, "doesn't answer");
        let smaller = world.shrink(LONG).unwrap();
        drop(world);
        assert_works(&smaller, &SURVIVORS);
        if me.rank == 0 {
            me.thaw(2);
        }
        sum(&smaller, 10).unwrap();
    });
}

#[test]
fn a_rank_that_comes_too_late_is_told_that_it_is_left_out() {
    Job::new(4).run(|me| {
        let world = join(me);
        if me.rank == 2 {
            me.wait_for("done", SURVIVORS);
            assert_blames(me, world.barrier(), Cause::Aborted, 0, "rank 0 began to shrink");
            return assert_excluded(world.shrink(LONG));
        }
        if me.rank != 0 {
            world.barrier().unwrap_err();
        }
        assert_works(&world.shrink(Duration::from_secs(1)).unwrap(), &SURVIVORS);
        me.reach("done");
    });
}

#[test]
fn a_rank_that_comes_within_the_patience_is_kept() {
    Job::new(4).run(|me| {
        let world = join(me);
        let failed = sum(&world, if me.rank == 2 { 1 } else { 2 });
        assert_blames(me, failed, Cause::Mismatch, 2, "");
        if me.rank == 2 {
            sleep(Duration::from_millis(700));
        }
        assert_works(&world.shrink(Duration::MAX).unwrap(), &[0, 1, 2, 3]);
    });
}

#[test]
fn half_of_the_ranks_are_no_majority_until_more_come() {
    Job::new(4).run(|me| {
        let world = join(me);
        if me.rank >= 2 {
            me.freeze();
        } else {
            (2..4).for_each(|rank| me.wait_until_frozen(rank));
            let error = world.shrink(Duration::from_secs(1)).unwrap_err();
            assert!(matches!(error, Error::NoMajority { possible: 4, .. }), "{error}");
            assert_mentions(error, "only ranks 0-1 came to shrink the group");
            me.meet("refused", 0..2);
            if me.rank == 0 {
                me.thaw(3);
            }
        }
        assert_works(&world.shrink(Duration::from_secs(1)).unwrap(), &SURVIVORS);
    });
}

#[test]
fn an_abort_releases_a_shrink_that_waits_for_more_ranks() {
    Job::new(2).run(|me| {
        let world = join(me);
        if me.rank == 0 {
            std::thread::scope(|scope| {
                let shrinking = scope.spawn(|| world.shrink(Duration::MAX));
                while !shrinking.is_finished() {
                    std::thread::sleep(MOMENT);
                    world.abort("enough");
                }
                let error = shrinking.join().unwrap().unwrap_err();
                assert_eq!(error.failure().unwrap().cause(), Cause::Aborted);
            });
        }
        me.meet("released", 0..2);
    });
}

#[test]
fn a_subgroup_shrinks_by_itself() {
    Job::new(4).run(|me| {
        let world = join(me);
        let group = world.subgroup(&[3, 2, 0]).unwrap();
        me.meet("split", 0..4);
        if me.rank == 2 {
            me.die();
        }
        if let Some(group) = group {
            assert_died(me, group.barrier(), 2);
            assert_works(&group.shrink(LONG).unwrap(), &[3, 0]);
        }
    });
}

#[test]
fn a_second_shrink_of_one_group_is_refused_without_harm() {
    Job::new(2).run(|me| {
        let world = join(me);
        let first = world.shrink(LONG).unwrap();
        assert_mentions(world.shrink(LONG).unwrap_err(), "has been shrunk already");
        assert_works(&first, &[0, 1]);
        first.close().unwrap();
        world.shrink(LONG).unwrap_err();
    });
}

#[test]
fn ranks_that_have_closed_a_group_do_not_each_go_on_alone() {
    Job::new(2).run(|me| {
        let world = join(me);
        world.close_shared().unwrap();
        me.meet("closed", 0..2);
        assert!(matches!(world.shrink(LONG), Err(Error::Closed)));
    });
}
