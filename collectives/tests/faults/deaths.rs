//! A rank is killed, and everyone who waits is told within a second.

use std::thread::sleep;
use std::time::Duration;

use rankwise_collectives::{Cause, ReduceOp};

use crate::common::*;
use rankwise_harness::{Job, clock, wait_until};

#[test]
fn a_rank_killed_mid_operation_is_named() {
    for (victim, len) in [(2, 1), (2, 1 << 20), (0, 1024)] {
        Job::new(4).run(|me| {
            let world = join(me);
            if me.rank == victim {
                die_during(me, || sum_until_error(&world, len));
            }
            assert_died(me, sum_until_error(&world, len), victim);
            // Nobody may have been released by another survivor's exit.
            me.meet("told", (0..4).filter(|&rank| rank != victim));
        });
    }
}

#[test]
fn the_group_then_refuses_everything_with_the_same_error() {
    Job::new(4).run(|me| {
        let world = join(me);
        if me.rank == 2 {
            die_during(me, || ());
        }
        let queued: Vec<_> =
            (0..3).map(|_| world.start_all_reduce(vec![7u8; 100], ReduceOp::Max)).collect();
        let first =
            assert_blames(me, world.barrier(), Cause::Died, 2, "in operation 1, all_reduce");
        let mut errors = vec![
            world.error().unwrap(),
            world.send(&[0u8], 0, 0).unwrap_err(),
            world.recv(&mut [0u8], 0, 0).unwrap_err(),
            world.split(0, 0).unwrap_err(),
            world.start_barrier().wait().unwrap_err().into(),
        ];
        for work in queued {
            let failed = work.wait().unwrap_err();
            errors.push(failed.error().clone());
            assert_eq!(failed.into_buffer().unwrap().len(), 100);
        }
        errors.push(world.close().unwrap_err());
        errors.iter().for_each(|error| assert_eq!(error.to_string(), first.to_string()));
    });
}

#[test]
fn ranks_with_no_connection_to_the_dead_one_are_told() {
    // Rank 8 of 16 has neither data nor control connections to ranks 1, 3, 5, 11, 13 and 15.
    Job::new(16).run(|me| {
        let world = join(me);
        if me.rank == 8 {
            die_during(me, || ());
        }
        let source = if me.rank == 0 { 1 } else { 0 };
        assert_died(me, world.recv(&mut [0u8], source, 0), 8);
        me.meet("told", (0..16).filter(|&rank| rank != 8));
    });
}

#[test]
fn survivors_that_exit_at_once_are_not_blamed() {
    Job::new(8).run(|me| {
        let world = join(me);
        match me.rank {
            5 => die_during(me, || ()),
            // It looks only when all the others are gone.
            0 => me.wait_for("told", [1, 2, 3, 4, 6, 7]),
            _ => {}
        }
        assert_blames(me, world.barrier(), Cause::Died, 5, "rank 5 died");
        me.reach("told");
        std::process::exit(0);
    });
}

#[test]
fn a_dead_peer_ends_receives_and_blocked_sends() {
    for kind in ["recv", "recv_any", "send", "posted"] {
        Job::new(2).label(kind).run(|me| {
            let world = join(me);
            if me.rank == 1 {
                die_during(me, || ());
            }
            let result = match kind {
                "recv" => world.recv(&mut [0u8], 1, 0).map(drop),
                "recv_any" => world.recv_any(&mut [0u8], 0).map(drop),
                "send" => world.send(&vec![0u8; 8 << 20], 1, 0),
                _ => {
                    let posted = world.start_recv(vec![0u8], 1, 0);
                    wait_until(|| posted.is_completed());
                    posted.wait().map(drop).map_err(Into::into)
                }
            };
            assert_died(me, result, 1);
        });
    }
}

#[test]
fn a_message_sent_just_before_a_death_arrives() {
    Job::new(2).run(|me| {
        let world = join(me);
        if me.rank == 1 {
            world.send(&[42u8], 0, 0).unwrap();
            me.die();
        }
        me.read("death");
        sleep(MOMENT);
        let mut message = [0u8];
        world.recv(&mut message, 1, 0).unwrap();
        assert_eq!(message, [42]);
        assert_died(me, world.recv(&mut message, 1, 0), 1);
    });
}

#[test]
fn a_rank_killed_while_frozen_is_named_as_dead() {
    secluded(4).run(|me| {
        let world = join(me);
        match me.rank {
            2 => me.freeze(),
            _ => me.wait_until_frozen(2),
        }
        let waiting = world.start_barrier();
        if me.rank == 0 {
            // By then it has unread questions, so its connections are reset instead of closed.
            sleep(Duration::from_millis(400));
            me.post("death", clock().as_nanos());
            let pid = rustix::process::Pid::from_raw(me.pid(2)).unwrap();
            rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
        }
        assert_died(me, waiting.wait(), 2);
    });
}

#[test]
fn a_subgroups_peer_that_dies_before_first_contact_is_named_by_its_world_rank() {
    Job::new(4).run(|me| {
        let world = join(me);
        let pair = world.split(me.rank as u64 / 2, 0).unwrap();
        me.meet("split", 0..4);
        match me.rank {
            2 => me.die(),
            3 => {
                me.read("death");
                assert_died(me, pair.recv(&mut [0u8], 0, 0), 2);
                me.reach("told");
            }
            _ => {
                me.wait_for("told", [3]);
                sum(&pair, 100).expect("a group without the dead rank goes on");
                assert_blames(me, world.barrier(), Cause::Died, 2, "rank 2 died");
            }
        }
    });
}

#[test]
fn a_rank_that_dies_instead_of_making_a_subgroup_is_named() {
    Job::new(4).run(|me| {
        let world = join(me);
        if me.rank == 2 {
            die_during(me, || ());
        }
        assert_died(me, world.subgroup(&[1, 2]), 2);
    });
}

#[test]
fn blame_passes_through_a_rank_that_stops_because_of_another_group() {
    for ending in ["close", "exit", "panic"] {
        Job::new(3).label(ending).run(|me| {
            let world = join(me);
            let [near, far] = [[1, 2], [0, 1]].map(|ranks| world.subgroup(&ranks).unwrap());
            me.meet("split", 0..3);
            match me.rank {
                2 => me.die(),
                1 => {
                    assert_died(me, near.unwrap().barrier(), 2);
                    match ending {
                        "close" => drop(far),
                        "exit" => std::process::exit(0),
                        _ => panic_holding(far),
                    }
                }
                _ => {
                    let words = "in another group, rank 2 died; then rank 1";
                    assert_blames(me, far.unwrap().barrier(), Cause::Died, 2, words);
                }
            }
        });
    }
}

#[test]
fn a_failure_that_a_rank_never_saw_or_got_over_is_no_excuse() {
    for story in ["unseen", "collective", "message"] {
        Job::new(4).label(story).run(|me| {
            let world = join(me);
            let [near, far] = [&[1, 2, 3][..], &[0, 1]].map(|ranks| world.subgroup(ranks).unwrap());
            me.meet("split", 0..4);
            match me.rank {
                2 => me.die(),
                3 => _ = assert_died(me, near.as_ref().unwrap().barrier(), 2),
                1 if story != "unseen" => _ = assert_died(me, near.as_ref().unwrap().barrier(), 2),
                _ => {}
            }
            me.meet("failed", [0, 1, 3]);
            if let Some(far) = far {
                match (story, me.rank) {
                    ("collective", _) => sum(&far, 10).unwrap(),
                    ("message", 1) => far.send(&[0u8], 0, 0).unwrap(),
                    ("message", _) => drop(far.recv(&mut [0u8], 1, 0).unwrap()),
                    _ => {}
                }
                if me.rank == 0 {
                    assert_blames(me, far.barrier(), Cause::Left, 1, "rank 1 left");
                }
            }
            me.meet("done", [0, 1, 3]);
        });
    }
}

#[test]
#[ignore = "a measurement; run it with --ignored --nocapture"]
fn time_to_detect_a_death() {
    for transport in ["auto", "tcp"] {
        let mut times: Vec<u64> = Vec::new();
        for _ in 0..50 {
            Job::new(4).only(transport).run_and_check(
                |me| {
                    let world = join(me);
                    if me.rank == 2 {
                        die_during(me, || sum_until_error(&world, 1024));
                    }
                    let taken = assert_died(me, sum_until_error(&world, 1024), 2);
                    me.post(format!("taken-{}", me.rank), taken.as_micros());
                },
                |board| {
                    let taken = |rank| board.read(format!("taken-{rank}")).parse::<u64>().unwrap();
                    times.extend(SURVIVORS.map(taken).into_iter().max());
                },
            );
        }
        times.sort_unstable();
        if let (Some(median), Some(worst)) = (times.get(times.len() / 2), times.last()) {
            println!("{transport}: the last survivor knows after {median} µs, at worst {worst} µs");
        }
    }
}
