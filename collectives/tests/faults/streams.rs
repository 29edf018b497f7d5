//! Failures of operations on a stream's buffers, which must also let every stream go on.
//!
//! These have two ranks, and rank 1 is at fault.

use rankwise_collectives::ReduceOp::{Sum, Xor};
use rankwise_collectives::{Cause, DType, Error, ProcessGroup};
use rankwise_harness::{Job, Rank};

use crate::common::{MOMENT, TIMEOUT, assert_blames, join};
use crate::mirror::{Mirror, Placement, has_nccl};

/// Enough to go through every slot of the staging.
const LEN: usize = 5 << 18;

crate::on_streams! {
    staged: a_death_releases_the_streams_that_wait, a_stuck_stream_is_blamed_on_its_rank,
        a_frozen_rank_is_named, calls_that_differ_are_a_mismatch, uneven_counts_must_agree,
        a_value_that_is_not_finite_is_placed, a_send_from_a_stuck_stream_has_a_deadline,
        nothing_succeeds_after_a_stream_has_gone_on_with_bad_data,
        an_operation_under_way_fails_with_the_one_that_feeds_it;
    nccl: a_death_releases_the_streams_that_wait, a_stuck_stream_is_blamed_on_its_rank,
        a_frozen_rank_is_named, calls_that_differ_are_a_mismatch, uneven_counts_must_agree,
        a_value_that_is_not_finite_is_placed,
        nothing_succeeds_after_a_stream_has_gone_on_with_bad_data,
        an_operation_under_way_fails_with_the_one_that_feeds_it;
}

/// Joins, and makes a first operation, which allocates and chooses the carrier.
pub fn warm_up(me: &Rank, placement: Placement) -> (ProcessGroup, Mirror<u32>) {
    let (world, data) = (join(me), Mirror::new(placement(me.rank), LEN));
    for op in [Sum, Xor] {
        world.all_reduce(&mut data.lend(), op).unwrap();
    }
    assert_eq!(world.uses_nccl(), has_nccl(placement));
    me.meet("warm", 0..me.size);
    (world, data)
}

/// Rank 1 makes the call, but its stream never comes to it. Then it does its `action`.
fn hold_up_rank_0(
    me: &Rank,
    placement: Placement,
    action: impl FnOnce(),
    cause: Cause,
    words: &str,
) {
    let (world, mut data) = warm_up(me, placement);
    let _hold = (me.rank == 1).then(|| data.hold());
    let (_buffer, first) = world.start_all_reduce(data.lend(), Sum).synchronize().unwrap();
    if me.rank == 1 {
        me.wait_for("queued", [0]);
        return action();
    }
    let (_buffer, second) = world.start_all_reduce(data.lend(), Xor).synchronize().unwrap();
    let mark = data.stream.record().unwrap();
    std::thread::sleep(MOMENT);
    assert!(!mark.is_completed());
    if cause != Cause::Died {
        world.set_timeout(TIMEOUT).unwrap();
    }
    me.reach("queued");
    // Nothing but the group's own thread can end this.
    data.read();
    for work in [first, second] {
        assert_blames(me, work.wait(), cause, 1, words);
    }
    assert_blames(me, world.start_all_reduce(data.lend(), Sum).synchronize(), cause, 1, words);

    let alone = world.subgroup_among(&[0], 0, crate::common::LONG).unwrap();
    data.write(&[7]);
    alone.all_reduce(&mut data.lend(), Sum).unwrap();
    assert_eq!(data.read_first(1), [7]);
}

fn a_death_releases_the_streams_that_wait(placement: Placement) {
    Job::new(2).run(|me| hold_up_rank_0(me, placement, || me.die(), Cause::Died, "rank 1 died"));
}

fn a_frozen_rank_is_named(placement: Placement) {
    let words = "rank 1 doesn't answer";
    Job::new(2).run(|me| hold_up_rank_0(me, placement, || me.freeze(), Cause::Unresponsive, words));
}

fn a_stuck_stream_is_blamed_on_its_rank(placement: Placement) {
    for impatient in [0, 1] {
        Job::new(2).run(|me| {
            let (world, mut data) = warm_up(me, placement);
            let hold = (me.rank == 1).then(|| data.hold());
            let work = world.start_all_reduce(data.lend(), Sum);
            me.meet("started", 0..2);
            if me.rank == impatient {
                world.set_timeout(TIMEOUT).unwrap();
            }
            let words = "rank 1 has made the call, but its device's stream has not come to it";
            assert_blames(me, work.wait(), Cause::Late, 1, words);
            drop(hold);
            data.read();
        });
    }
}

fn a_send_from_a_stuck_stream_has_a_deadline(placement: Placement) {
    Job::new(2).run(|me| {
        let (world, data) = warm_up(me, placement);
        let pass = || match me.rank {
            0 => world.recv(&mut data.lend(), 1, 0).map(drop),
            _ => world.send(&data.lend(), 0, 0),
        };
        pass().unwrap();
        me.meet("passed", 0..2);
        let _hold = (me.rank == 1).then(|| {
            world.set_timeout(TIMEOUT).unwrap();
            data.hold()
        });
        assert_blames(me, pass(), Cause::Late, 1, "its device's stream has not come to it");
    });
}

fn calls_that_differ_are_a_mismatch(placement: Placement) {
    let on_device = "rank 0 called all_reduce(sum, u32 x 8) on a device";
    for is_on_host in [false, true] {
        Job::new(2).run(|me| {
            let (world, mut data) = warm_up(me, placement);
            let result = match (me.rank, is_on_host) {
                (1, true) => world.all_reduce(&mut [0u32; 8], Sum),
                (rank, _) => {
                    let work = world.start_all_reduce(data.lend_as(0..8 + rank, DType::U32), Sum);
                    work.synchronize().map_err(Into::into).and_then(|(_, rest)| Ok(rest.wait()?))
                }
            };
            assert_blames(me, result, Cause::Mismatch, 1, on_device);
            data.read();
        });
    }
}

/// The ranks' calls differ, and each goes on to its next step without having looked.
fn nothing_succeeds_after_a_stream_has_gone_on_with_bad_data(placement: Placement) {
    type Next = fn(&ProcessGroup, &Mirror<u32>) -> Result<(), Error>;
    let nexts: [Next; 4] = [
        |group, _| group.barrier(),
        |group, _| group.start_all_reduce(vec![1u8], Sum).wait().map(drop).map_err(Into::into),
        |group, _| group.send(&[1u8], 1 - group.rank(), 0),
        |group, data| group.all_reduce(&mut data.lend(), Sum),
    ];
    for (index, next) in nexts.into_iter().enumerate() {
        Job::new(2).only("auto").label(index).run(|me| {
            let (world, mut data) = warm_up(me, placement);
            let [other, spare] = [(); 2].map(|()| world.subgroup(&[0, 1]).unwrap().unwrap());
            other.all_reduce(&mut data.lend(), Sum).unwrap();
            let gate = me.rank == 1;
            gate.then(|| me.wait_for("synchronized", [0]));
            let work = world.start_all_reduce(data.lend_as(0..8 + me.rank, DType::U32), Sum);
            let early = work.synchronize();
            me.reach("synchronized");
            // The later rank may be told at once, and then has nothing to answer for.
            if !gate {
                let _unseen = early.unwrap();
                data.read();
                assert_blames(me, next(&other, &data), Cause::Mismatch, 1, "u32 x 9");
                assert!(world.has_spoiled_a_stream());
            } else {
                assert!(early.map_or(true, |(_, rest)| rest.wait().is_err()));
            }
            me.meet("told", 0..2);
            spare.barrier().unwrap();
        });
    }
}

/// The peer has been told of the first failure, and so never comes to the second operation.
fn an_operation_under_way_fails_with_the_one_that_feeds_it(placement: Placement) {
    Job::new(2).only("auto").run(|me| {
        let (world, data) = warm_up(me, placement);
        let other = world.subgroup(&[0, 1]).unwrap().unwrap();
        other.all_reduce(&mut data.lend(), Sum).unwrap();
        if me.rank == 1 {
            me.wait_for("queued", [0]);
            world.abort("it has had enough");
            return me.wait_for("told", [0]);
        }
        let _unseen = world.start_all_reduce(data.lend(), Sum).synchronize().unwrap();
        let later = other.start_all_reduce(data.lend(), Sum);
        std::thread::sleep(MOMENT);
        me.reach("queued");
        assert_blames(me, later.wait(), Cause::Aborted, 1, "it has had enough");
        me.reach("told");
    });
}

fn uneven_counts_must_agree(placement: Placement) {
    Job::new(2).run(|me| {
        let (world, data) = warm_up(me, placement);
        let sent = [2 + me.rank, 2];
        let input = data.lend_as(0..sent[0] + sent[1], DType::U32);
        let result =
            world.all_to_all_uneven(&input, &mut data.lend_as(8..12, DType::U32), &sent, &[2, 2]);
        assert_blames(
            me,
            result,
            Cause::Mismatch,
            1,
            "rank 1 sends 3 elements to rank 0, which expects 2",
        );
    });
}

fn a_value_that_is_not_finite_is_placed(placement: Placement) {
    Job::new(2).env("RANKWISE_CHECK_FINITE", "1").run(|me| {
        let (world, mut data) = (join(me), Mirror::new(placement(me.rank), LEN));
        let mut values = vec![1f32; LEN];
        values[LEN - 2] = if me.rank == 1 { f32::NAN } else { 1.0 };
        data.write(&values);
        let mut list = [0..10, 10..LEN].map(|range| data.lend_as(range, DType::F32));
        let words = format!("fed NaN at index {} of tensor 1", LEN - 12);
        assert_blames(me, world.all_reduce_coalesced(&mut list, Sum), Cause::NotFinite, 1, &words);
    });
}

/// Faults that only the model in `xtask/peers/cuda` can be told to have.
#[cfg(feature = "cuda")]
mod injected {
    use rankwise_collectives::ReduceOp::Product;
    use rankwise_devices::{Counter, Device, DeviceId};

    use super::*;
    use crate::common::assert_mentions;
    use crate::mirror::Hold;

    const CARDS: Placement = |rank| DeviceId::Cuda(rank as u32);

    fn suffering(fault: &str) -> Job {
        Job::new(2).only("auto").env("CUDA_MODEL_FAULT", fault).label(fault)
    }

    /// Rank 1's GPU faults once the result has been dropped.
    fn doom(me: &Rank, data: &Mirror<u32>) -> Option<Hold> {
        (me.rank == 1).then(|| {
            let (counter, hold) = (Counter::new(&Device::of(&data.stream)).unwrap(), data.hold());
            data.stream.wait_counter(&counter, 0xdead).unwrap();
            hold
        })
    }

    #[test]
    #[ignore = "needs the model of NVIDIA's libraries"]
    fn all_ranks_stage_if_nccl_fails_to_start_on_one() {
        for (fault, rank) in [("nccl-id", 0), ("nccl-start", 1), ("nccl-connect", 1)] {
            let body = |me: &Rank| {
                let (world, mut data) = (join(me), Mirror::new(CARDS(me.rank), LEN));
                data.write(&vec![1 + me.rank as u32; LEN]);
                let (_buffer, rest) =
                    world.start_all_reduce(data.lend(), Sum).synchronize().unwrap();
                assert!(data.read() == vec![3; LEN] && !world.uses_nccl());
                rest.wait().unwrap();
            };
            suffering(fault).run_and_check(body, |board| {
                assert_mentions(board.output(rank), "for want of NCCL");
            });
        }
    }

    #[test]
    #[ignore = "needs the model of NVIDIA's libraries"]
    fn a_late_error_of_nccls_fails_the_group_and_releases_the_streams() {
        for fault in ["nccl-launch", "nccl-run"] {
            suffering(fault).run(|me| {
                let (world, mut data) = warm_up(me, CARDS);
                let early = world.start_all_reduce(data.lend(), Product).synchronize();
                data.read();
                let result = early.map_err(Error::from).and_then(|(_, rest)| Ok(rest.wait()?));
                let error = assert_blames(me, result, Cause::Aborted, 1, "failed on cuda:1: ");
                assert_mentions(&error, "gave failed (code 2)");
            });
        }
    }

    #[test]
    #[ignore = "needs the model of NVIDIA's libraries"]
    fn an_abort_that_never_returns_holds_up_neither_the_error_nor_the_end() {
        suffering("nccl-abort").run(|me| {
            let (world, data) = warm_up(me, CARDS);
            if me.rank == 0 {
                me.die();
            }
            // Its launch waits for the peer, to connect.
            assert_blames(me, world.reduce(&mut data.lend(), Sum, 0), Cause::Died, 0, "died");
            assert!(world.close().is_err());
        });
    }

    #[test]
    #[ignore = "needs the model of NVIDIA's libraries"]
    fn a_gpus_fault_after_synchronizing_fails_the_group() {
        // NCCL carries the one, and the other is staged.
        for op in [Sum, Xor] {
            suffering("gpu").label(op).run(|me| {
                let (world, mut data) = warm_up(me, CARDS);
                let doom = doom(me, &data);
                let (_buffer, rest) =
                    world.start_all_reduce(data.lend(), op).synchronize().unwrap();
                me.meet("synchronized", 0..2);
                drop(doom);
                if me.rank == 0 {
                    data.read();
                }
                assert_blames(me, rest.wait(), Cause::Aborted, 1, "CUDA_ERROR_ILLEGAL_ADDRESS");
            });
        }
    }

    #[test]
    #[ignore = "needs the model of NVIDIA's libraries"]
    fn a_gpus_fault_under_a_send_fails_the_group() {
        suffering("gpu").run(|me| {
            let (world, data) = warm_up(me, CARDS);
            let result = match doom(me, &data) {
                None => world.recv(&mut data.lend(), 1, 0).map(drop),
                Some(doom) => {
                    let (_buffer, rest) =
                        world.start_send(data.lend(), 0, 0).synchronize().unwrap();
                    drop(doom);
                    rest.wait().map_err(Into::into)
                }
            };
            assert_blames(me, result, Cause::Aborted, 1, "CUDA_ERROR_ILLEGAL_ADDRESS");
        });
    }
}
