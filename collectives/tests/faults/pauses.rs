//! A debugger's lease holds up the deadlines, and its stop names the earliest finding.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rankwise_collectives::{Brake, Cause, Claim, ProcessGroup};

use crate::common::*;
use rankwise_harness::Job;

fn stay_paused(brake: &Brake, time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        brake.pause(TIMEOUT);
        sleep(MOMENT);
    }
}

#[test]
fn a_lease_holds_up_the_deadlines_of_collectives_subgroups_and_messages() {
    impatient(4).run(|me| {
        let world = join(me);
        // Rank 0 waits for rank 1, which waits for the paused rank in a group without rank 0.
        let pair = world.subgroup(&[1, 2]).unwrap();
        me.meet("split", 0..4);
        if me.rank == 2 {
            stay_paused(&world.brake(), TIMEOUT * 3 / 2);
            world.brake().resume();
            world.send(&[7u8][..], 3, 0).unwrap();
        } else if me.rank == 3 {
            world.recv(&mut [0u8][..], 2, 0).unwrap();
        }
        pair.iter().for_each(|pair| sum(pair, 10).unwrap());
        sum(&world, 10).unwrap();
    });
}

#[test]
fn a_lease_lapses_when_its_rank_freezes_or_stops_renewing_it() {
    for cause in [Cause::Unresponsive, Cause::Late] {
        impatient(2).only("tcp").run(|me| {
            let world = join(me);
            if me.rank == 1 {
                stay_paused(&world.brake(), TIMEOUT / 4);
                if cause == Cause::Unresponsive {
                    me.freeze();
                }
                me.wait_for("told", [0]);
            } else {
                let start = Instant::now();
                assert_blames(me, sum(&world, 10), cause, 1, "no progress for 2.0s");
                assert!(start.elapsed() > TIMEOUT * 3 / 2, "{:?}", start.elapsed());
                me.reach("told");
                if cause == Cause::Unresponsive {
                    me.thaw(1);
                }
            }
        });
    }
}

#[test]
fn a_death_is_noticed_during_a_pause() {
    Job::new(3).run(|me| {
        let world = join(me);
        world.brake().pause(LONG);
        match me.rank {
            2 => die_during(me, || ()),
            _ => drop(assert_died(me, sum(&world, 10), 2)),
        }
    });
}

fn claim(world: &ProcessGroup, place: u64) -> Option<Claim> {
    let account = format!("rank {} found something at {place}", world.rank());
    world.brake().stop(Claim::new([7, place], account, place.to_string()))
}

#[test]
fn the_earliest_claim_wins_even_if_it_comes_last() {
    Job::new(4).run(|me| {
        let world = join(me);
        let pair = world.subgroup(&[0, 2]).unwrap();
        me.meet("split", 0..4);
        let words = "rank 2 found something at 3";
        let verdict = match me.rank {
            0 => {
                assert_blames(me, pair.unwrap().barrier(), Cause::Aborted, 2, words);
                world.brake().verdict()
            }
            1 => claim(&world, 5),
            2 => {
                rankwise_harness::wait_until(|| world.brake().first_claim() == Some(([7, 3], 3)));
                sleep(4 * MOMENT);
                claim(&world, 3)
            }
            _ => claim(&world, 3),
        };
        assert_eq!(verdict.unwrap().details, "3");
        assert_blames(me, world.barrier(), Cause::Aborted, 2, words);
    });
}

#[test]
fn a_job_that_ignores_the_debuggers_variables_says_so() {
    Job::new(1).only("tcp").env("RANKWISE_WATCH", "nan").run(|me| {
        ProcessGroup::from_env().unwrap().close().unwrap();
        assert_mentions(me.output(0), "RANKWISE_WATCH is set, but this program has not attached");
    });
}
