//! Ranks disagree about a call, and are shown the calls side by side.

use std::time::Instant;

use rankwise_collectives::Compression::{Int4, Int8};
use rankwise_collectives::ReduceOp::{Max, ScaledSum, Sum};
use rankwise_collectives::{ArgumentError, Cause, DType, Error, ProcessGroup};

use crate::common::*;
use rankwise_harness::{Job, wait_until};

type Operation = fn(&ProcessGroup) -> Result<(), Error>;

/// Rank 2 makes the `odd` call as operation 3. With `all_wait`, no rank's call may succeed.
#[track_caller]
fn assert_shown(usual: (Operation, &str), odd: (Operation, &str), all_wait: bool) {
    Job::new(4).label(odd.1).run(|me| {
        let world = join(me);
        (0..2).for_each(|_| sum(&world, 10).unwrap());
        me.meet("ready", 0..4);
        let began = Instant::now();
        let result = if me.rank == 2 { odd.0(&world) } else { usual.0(&world) };
        let result = if all_wait { result } else { result.and_then(|()| world.barrier()) };
        assert_within(3, began.elapsed());
        let words = format!("operation 3: ranks 0-1,3 called {}", usual.1);
        let error = assert_blames(me, result, Cause::Mismatch, 2, &words);
        assert_mentions(&error, &format!("; rank 2 called {}", odd.1));
        assert_eq!(error.failure().unwrap().ranks(), [2]);
    });
}

const SUM: (Operation, &str) = (|group| sum(group, 1024), "all_reduce(sum, f32 x 1024)");

#[test]
fn another_length() {
    assert_shown(SUM, (|it| sum(it, 1023), "all_reduce(sum, f32 x 1023)"), true);
    assert_shown(SUM, (|it| sum(it, 0), "all_reduce(sum, f32 x 0)"), true);
    // Long enough for another algorithm, with other partners.
    assert_shown(SUM, (|it| sum(it, 1 << 20), "all_reduce(sum, f32 x 1048576)"), true);
}

#[test]
fn another_dtype_of_the_same_size() {
    let odd: Operation = |it| it.all_reduce(&mut [0i32; 1024], Sum);
    assert_shown(SUM, (odd, "all_reduce(sum, i32 x 1024)"), true);
}

#[test]
fn another_reduce_op_or_scale() {
    let odd: Operation = |it| it.all_reduce(&mut [0f32; 1024], Max);
    assert_shown(SUM, (odd, "all_reduce(max, f32 x 1024)"), true);
    assert_shown(
        (|it| it.all_reduce(&mut [0f32], ScaledSum(0.5)), "all_reduce(sum scaled by 0.5, f32 x 1)"),
        (|it| it.all_reduce(&mut [0f32], ScaledSum(0.25)), "all_reduce(sum scaled by 0.25,"),
        true,
    );
}

#[test]
fn another_compression() {
    let int8: Operation = |it| it.all_reduce_compressed(&mut [0f32; 1024], Sum, Int8, None);
    let int4: Operation = |it| it.all_reduce_compressed(&mut [0f32; 1024], Sum, Int4, None);
    let int8 = (int8, "all_reduce(sum, f32 x 1024, compressed to int8)");
    assert_shown(SUM, int8, true);
    assert_shown(int8, (int4, "all_reduce(sum, f32 x 1024, compressed to int4)"), true);
}

#[test]
fn another_collective() {
    assert_shown(SUM, (ProcessGroup::barrier, "barrier()"), true);
    let odd: Operation = |it| it.broadcast(&mut [0f32; 1024], 0);
    assert_shown(SUM, (odd, "broadcast(f32 x 1024, root 0)"), true);
}

#[test]
fn another_root() {
    let usual: (Operation, _) = (|it| it.broadcast(&mut [0u8], 0), "broadcast(u8 x 1, root 0)");
    assert_shown(usual, (|it| it.broadcast(&mut [0u8], 1), "broadcast(u8 x 1, root 1)"), false);
    assert_shown(usual, (|it| it.broadcast(&mut [0u8], 2), "broadcast(u8 x 1, root 2)"), false);
}

#[test]
fn other_boundaries_counts_or_members() {
    assert_shown(
        (|it| it.all_reduce_coalesced(&mut [vec![0u8; 3], vec![0; 5]], Sum), "all_reduce_coal"),
        (|it| it.all_reduce_coalesced(&mut [vec![0u8; 5], vec![0; 3]], Sum), "all_reduce_coal"),
        true,
    );
    fn gather(group: &ProcessGroup, counts: [usize; 4]) -> Result<(), Error> {
        group.all_gather_uneven(&vec![0u8; counts[group.rank()]], &mut [0u8; 6], &counts)
    }
    assert_shown(
        (|it| gather(it, [1, 2, 1, 2]), "all_gather_uneven(u8 x 6, digest"),
        (|it| gather(it, [2, 1, 1, 2]), "all_gather_uneven(u8 x 6, digest"),
        true,
    );
    assert_shown(
        (|it| it.subgroup(&[0, 2]).map(drop), "subgroup(2 ranks"),
        (|it| it.subgroup(&[2, 0]).map(drop), "subgroup(2 ranks"),
        true,
    );
}

#[test]
fn two_ranks_that_each_wait_for_the_other_find_out_within_three_seconds() {
    Job::new(2).run(|me| {
        let world = join(me);
        let began = Instant::now();
        let result = world.broadcast(&mut [0u8], 1 - me.rank);
        assert_within(3, began.elapsed());
        let words = "operation 1: rank 0 called broadcast(u8 x 1, root 1); \
                     rank 1 called broadcast(u8 x 1, root 0)";
        let error = assert_blames(me, result, Cause::Mismatch, 1, words);
        assert_eq!(error.failure().unwrap().ranks(), [1, 0], "neither has a majority");
    });
}

#[test]
fn ranks_that_only_sent_learn_of_it_from_close() {
    Job::new(2).run(|me| {
        let world = join(me);
        let mut data = [me.rank as u8];
        let sent = world.broadcast(&mut data, me.rank);
        assert_eq!(sent.is_ok(), me.is_tcp, "over shared memory a root meets its peers");
        assert_eq!(data, [me.rank as u8]);
        let words =
            "rank 0 called broadcast(u8 x 1, root 0); rank 1 called broadcast(u8 x 1, root 1)";
        assert_blames(me, world.close(), Cause::Mismatch, 1, words);
    });
}

#[test]
fn a_root_that_is_far_ahead_is_still_shown() {
    Job::new(3).only("tcp").run(|me| {
        let world = join(me);
        let result = if me.rank == 0 {
            (0..1000).for_each(|_| world.broadcast(&mut [0u8], 0).unwrap());
            me.reach("ahead");
            world.close()
        } else {
            me.wait_for("ahead", [0]);
            let mut data = vec![0u8; me.rank];
            world.broadcast(&mut data, 0).and_then(|()| {
                loop {
                    world.broadcast(&mut data, 0)?;
                    std::thread::sleep(MOMENT);
                }
            })
        };
        assert_blames(me, result, Cause::Mismatch, 2, "rank 2 called broadcast(u8 x 2, root 0)");
    });
}

#[test]
fn a_mismatch_does_not_wait_for_a_rank_that_has_yet_to_call() {
    Job::new(4).run(|me| {
        let world = join(me);
        if me.rank == 3 {
            me.wait_for("told", 0..3);
        }
        let began = Instant::now();
        let result = sum(&world, if me.rank == 2 { 9 } else { 10 });
        assert_within(3, began.elapsed());
        let words = "ranks 0-1 called all_reduce(sum, f32 x 10); rank 2 called";
        assert_blames(me, result, Cause::Mismatch, 2, words);
        me.reach("told");
    });
}

#[test]
fn a_mismatch_in_a_subgroup_names_world_ranks_and_spares_the_parent() {
    Job::new(4).run(|me| {
        let world = join(me);
        if let Some(group) = world.subgroup(&[3, 2, 1]).unwrap() {
            let result = sum(&group, if me.rank == 2 { 9 } else { 10 });
            assert_blames(me, result, Cause::Mismatch, 2, "operation 1: ranks 1,3 called");
        }
        sum(&world, 10).unwrap();
        world.close().unwrap();
    });
}

#[test]
fn all_to_all_counts_that_do_not_pair_up() {
    for expected in [0, 3] {
        Job::new(4).run(|me| {
            let world = join(me);
            let receives = if me.rank == 1 { [2, 2, expected, 2] } else { [2; 4] };
            let mut output = vec![0u32; receives.iter().sum()];
            let result = world.all_to_all_uneven(&[0u32; 8], &mut output, &[2; 4], &receives);
            assert!(me.rank != 1 || result.is_err());
            let words = format!("rank 2 sends 2 elements to rank 1, which expects {expected}");
            assert_blames(me, result.and_then(|()| world.barrier()), Cause::Mismatch, 2, &words);
        });
    }
}

/// It sleeps until a whole piece has come, and here none will.
#[test]
fn a_progress_thread_sees_that_a_long_part_comes_short() {
    const LONG: usize = 100_000;
    Job::new(2).run(|me| {
        let world = join(me);
        sum(&world, 10).unwrap();
        let receives = [[2, 2], [LONG, 2]][me.rank];
        let output = vec![0u32; receives.iter().sum()];
        if me.rank == 0 {
            me.wait_for("expecting", [1]);
        }
        let work = world.start_all_to_all_uneven(vec![0u32; 4], output, &[2, 2], &receives);
        me.reach("expecting");
        // A waiter would run the operation itself.
        wait_until(|| work.is_completed());
        let result = work.wait().map_err(Error::from).and_then(|_| world.barrier());
        let words = format!("rank 0 sends 2 elements to rank 1, which expects {LONG}");
        assert_blames(me, result, Cause::Mismatch, 0, &words);
    });
}

#[test]
fn arguments_refused_on_all_ranks_fail_nothing() {
    Job::new(4).run(|me| {
        let world = join(me);
        let refused = world.broadcast(&mut [0u8], 4 + me.rank);
        assert!(matches!(refused, Err(Error::Argument(ArgumentError::RankOutOfRange { .. }))));
        let refused = world.start_all_gather(vec![0u8; 2], vec![0u8; 7]).wait().unwrap_err();
        assert_mentions(refused, "the output has 7 elements, but must have 8");
        sum(&world, 10).unwrap();
        assert_eq!(world.history().last().unwrap().sequence(), 3);
        world.close().unwrap();
    });
}

#[test]
fn arguments_refused_on_one_rank_are_a_mismatch() {
    // If the refusal took no number, its next call would pass for the others' first.
    let refuse_then_sum: Operation = |group| {
        assert!(matches!(group.broadcast(&mut [0u8], 9), Err(Error::Argument(_))));
        sum(group, 1024)
    };
    assert_shown(SUM, (refuse_then_sum, "a collective with arguments that were refused"), true);
}

#[test]
fn a_refusal_is_a_mismatch_even_if_that_rank_makes_no_other_call() {
    Job::new(2).run(|me| {
        let world = join(me);
        let result = world.broadcast(&mut [0u8], [9, 0][me.rank]);
        if me.rank == 1 {
            let words = "rank 0 called a collective with arguments that were refused";
            assert_blames(me, result, Cause::Mismatch, 0, words);
        }
        me.meet("told", 0..2);
    });
}

#[test]
fn a_receive_buffer_that_is_too_small_is_told_both_lengths() {
    Job::new(2).run(|me| {
        let world = join(me);
        for len in [10, 1 << 20] {
            if me.rank == 0 {
                world.send(&vec![1f32; len], 1, 7).unwrap();
                continue;
            }
            let mut data = vec![0f32; len];
            let error = world.recv(&mut data[1..], 0, 7).unwrap_err();
            assert!(matches!(error, Error::Unfit { message: (DType::F32, n), .. } if n == len));
            assert_mentions(error, &format!("f32 x {len}, but the buffer is f32 x {}", len - 1));
            assert!(data.iter().all(|&value| value == 0.0));
            assert_eq!(world.recv(&mut data, 0, 7).unwrap().len, len);
        }
        world.close().unwrap();
    });
}
