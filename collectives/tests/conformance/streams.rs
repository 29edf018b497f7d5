//! When operations on a stream's buffers begin and end, and what the host waits for.

use std::time::Duration;

use rankwise_collectives::ReduceOp::{Sum, Xor};
use rankwise_collectives::{ArgumentError, DType, Error, ProcessGroup, Tensor, Work};
use rankwise_devices::{Device, DeviceId};
use rankwise_harness::{Job, Rank};

use crate::cluster::{noise, over_both};
use crate::mirror::{Mirror, Placement, has_nccl};

/// Enough `u32`s to go through every slot of the staging twice.
const LONG: usize = (7 << 18) + 5;
/// Long enough for anything that wrongly goes ahead to do so.
const MOMENT: Duration = Duration::from_millis(50);

crate::on_streams! {
    staged: an_operation_starts_after_what_its_stream_has_queued,
        synchronizing_holds_back_the_stream_and_not_the_host,
        operations_keep_their_order_across_groups,
        messages_pass_a_collective_that_waits,
        messages_arrive_whole_and_write_nothing_else,
        later_sends_do_not_overtake_one_that_waits_for_its_stream,
        a_sender_that_runs_far_ahead_waits,
        tensors_are_buffers;
    nccl: an_operation_starts_after_what_its_stream_has_queued,
        synchronizing_holds_back_the_stream_and_not_the_host,
        operations_keep_their_order_across_groups,
        tensors_are_buffers,
        one_rank_can_decline_nccl_for_all,
        nccl_keeps_the_order_of_what_another_thread_started;
}

fn ramp(factor: usize) -> Vec<u32> {
    (0..LONG).map(|index| (index * factor) as u32).collect()
}

/// Runs `body` on two ranks, after a first operation, which allocates and chooses the carrier.
pub fn in_pairs(placement: Placement, body: impl FnOnce(&Rank, &ProcessGroup, &mut Mirror<u32>)) {
    Job::new(2).run(|me| {
        let (group, mut data) =
            (ProcessGroup::from_env().unwrap(), Mirror::new(placement(me.rank), LONG));
        group.all_reduce(&mut data.lend(), Sum).unwrap();
        assert_eq!(group.uses_nccl(), has_nccl(placement));
        body(me, &group, &mut data);
        group.barrier().unwrap();
        group.close().unwrap();
    });
}

fn an_operation_starts_after_what_its_stream_has_queued(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        let hold = (me.rank == 1).then(|| data.hold());
        data.write(&ramp(1 + me.rank));
        let work = group.start_all_reduce(data.lend(), Sum);
        me.meet("started", 0..2);
        assert!(!work.wait_completed(Some(MOMENT)));
        me.meet("looked", 0..2);
        drop(hold);
        work.wait().unwrap();
        assert!(data.read() == ramp(3));
    });
}

fn synchronizing_holds_back_the_stream_and_not_the_host(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        let other = Device::of(&data.stream).new_stream().unwrap();
        // The operation cannot end until both hosts have come past `synchronize`.
        let hold = (me.rank == 1).then(|| data.hold());
        data.write(&ramp(1 + me.rank));
        let work = group.start_all_reduce(data.lend(), Sum);
        work.synchronize_stream(&other).unwrap();
        let (_buffer, rest) = work.synchronize().unwrap();
        let marks = [&data.stream, &other].map(|stream| stream.record().unwrap());
        data.start_reading(LONG);
        std::thread::sleep(MOMENT);
        assert!(!rest.is_completed() && !marks.iter().any(|mark| mark.is_completed()));
        me.meet("looked", 0..2);
        drop(hold);
        assert!(data.finish_reading() == ramp(3));
        other.synchronize().unwrap();
        rest.wait().unwrap();
    });
}

/// Only the last is synchronized, and a peer comes late, so the earlier ones are still to run.
fn operations_keep_their_order_across_groups(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        let second = group.subgroup(&[0, 1]).unwrap().unwrap();
        let mut aside = Mirror::new(placement(me.rank), LONG);
        second.all_reduce(&mut aside.lend(), Sum).unwrap();
        aside.write(&ramp(1 + me.rank));
        data.write(&ramp(1 + me.rank));
        let early = match me.rank {
            0 => Some(second.start_all_reduce(aside.lend(), Sum)),
            _ => {
                std::thread::sleep(MOMENT);
                second.all_reduce(&mut aside.lend(), Sum).unwrap();
                None
            }
        };
        drop(group.start_all_reduce(data.lend(), Sum));
        // NCCL has no such reduction. Equal bits give zero.
        drop(group.start_all_reduce(data.lend_as(0..1000, DType::U32), Xor));
        drop(group.start_barrier());
        let (_buffer, rest) = group.start_all_reduce(data.lend(), Sum).synchronize().unwrap();
        let mut expected = ramp(6);
        expected[..1000].fill(0);
        assert!(data.read() == expected);
        rest.wait().unwrap();
        early.map(Work::wait).transpose().unwrap();
        assert!(aside.read() == ramp(3));
    });
}

fn messages_pass_a_collective_that_waits(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        let mut message = Mirror::new(placement(me.rank), LONG);
        data.write(&ramp(1 + me.rank));
        if me.rank == 0 {
            let work = group.start_all_reduce(data.lend(), Sum);
            std::thread::sleep(MOMENT);
            message.write(&ramp(7));
            group.send(&message.lend(), 1, 0).unwrap();
            work.wait().unwrap();
        } else {
            group.recv_any(&mut message.lend(), 0).unwrap();
            group.all_reduce(&mut data.lend(), Sum).unwrap();
        }
        assert!(message.read() == ramp(7) && data.read() == ramp(3));
    });
}

fn messages_arrive_whole_and_write_nothing_else(placement: Placement) {
    in_pairs(placement, |me, group, _| {
        let peer = 1 - me.rank;
        for len in [0, 1, 65_537, 3_000_001] {
            let [mut sent, mut taken] =
                [len, len + 3].map(|len| Mirror::new(placement(me.rank), len));
            sent.write(&noise(me.rank + len, len));
            taken.write(&vec![9; len + 3]);
            let receiving = group.start_recv(taken.lend(), peer, 1);
            let (_buffer, sending) = group.start_send(sent.lend(), peer, 1).synchronize().unwrap();
            let ((_buffer, received), _) = receiving.synchronize().unwrap();
            assert_eq!((received.source, received.len), (peer, len));
            assert!(taken.read() == [noise(peer + len, len), vec![9; 3]].concat(), "{len}");
            sending.wait().unwrap();

            // The other end need not be on a device.
            let on_host = group.start_recv(vec![0u8; len], peer, 2);
            group.send(&sent.lend(), peer, 2).unwrap();
            assert!(on_host.wait().unwrap().0 == noise(peer + len, len), "{len}");
        }
        let mut short = Mirror::<u8>::new(placement(me.rank), 2);
        group.send(&[1u8, 2, 3], peer, 3).unwrap();
        assert!(matches!(group.recv(&mut short.lend(), peer, 3), Err(Error::Unfit { .. })));
        assert_eq!(short.read(), [0, 0]);
        assert_eq!(group.recv(&mut [0u8; 3], peer, 3).unwrap().len, 3);
        assert!(matches!(group.send(&short.lend(), 2, 0), Err(Error::Argument(_))));
    });
}

fn later_sends_do_not_overtake_one_that_waits_for_its_stream(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        if me.rank == 1 {
            for expected in [0u32, 1, 2, 3] {
                let mut message = [9u32];
                group.recv(&mut message, 0, 0).unwrap();
                assert_eq!(message, [expected]);
            }
            return;
        }
        let first = data.lend_as(0..1, DType::U32);
        group.send(&first, 1, 0).unwrap();
        let hold = data.hold();
        data.write(&[1]);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                std::thread::sleep(MOMENT);
                drop(hold);
            });
            drop(group.start_send(first, 1, 0));
            drop(group.start_send([2u32], 1, 0));
            group.send(&[3u32], 1, 0).unwrap();
        });
    });
}

fn a_sender_that_runs_far_ahead_waits(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        // Too long to go unasked. Each counts as 256 KiB.
        let message = || data.lend_as(0..17 << 10, DType::U32);
        if me.rank == 1 {
            me.wait_for("ahead", [0]);
            std::thread::sleep(MOMENT);
            me.reach("receiving");
            let mut taken = vec![0u32; 17 << 10];
            return (0..1025).for_each(|_| _ = group.recv(&mut taken, 0, 0).unwrap());
        }
        (0..1024).for_each(|_| drop(group.start_send(message(), 1, 0).synchronize().unwrap()));
        me.reach("ahead");
        let (_buffer, rest) = group.start_send(message(), 1, 0).synchronize().unwrap();
        assert!(me.peek("receiving-1").is_some());
        rest.wait().unwrap();
    });
}

#[track_caller]
pub fn assert_refused(result: Result<(), Error>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Argument(_)) && error.to_string().contains(words), "{error}");
}

fn tensors_are_buffers(placement: Placement) {
    in_pairs(placement, |me, group, _| {
        let device = Device::open(placement(me.rank)).unwrap();
        let tensor = |values: &[f32]| Tensor::from_slice(&device, values, &[values.len()]).unwrap();
        let own = tensor(&[me.rank as f32, 5.0]);
        let ((_, mut all), rest) =
            group.start_all_gather(own.clone(), tensor(&[0.0; 4])).synchronize().unwrap();
        group.all_reduce(&mut all, Sum).unwrap();
        assert_eq!(all.to_vec::<f32>().unwrap(), [0.0, 10.0, 2.0, 10.0]);
        rest.wait().unwrap();
        // Nobody waits for this one, and the group drops its tensor.
        drop(group.start_all_reduce(tensor(&[1.0; 1000]), Sum));

        assert_refused(group.all_reduce(&mut own.clone(), Sum), "cannot be used as it is");
        let strided = all.slice(0, 0..4, 2).unwrap();
        assert_refused(group.all_gather(&strided, &mut tensor(&[0.0; 4])), "not contiguous");
        assert_refused(group.send(&strided, 0, 0), "not contiguous");
        drop(strided);
        assert_refused(group.all_gather(&own, &mut tensor(&[0.0; 3])), "must have 4");
        assert_refused(group.all_reduce(&mut all, Xor), "xor cannot reduce f32");
        assert_refused(group.broadcast(&mut all, 2), "root 2 is out of range");
    });
}

#[test]
fn a_call_takes_host_buffers_beside_a_streams_only_if_they_are_empty() {
    over_both(2, |group| {
        let (part, whole) =
            (Mirror::<u8>::new(DeviceId::Cpu, 1), Mirror::<u8>::new(DeviceId::Cpu, 2));
        let on_host = |len| Tensor::zeros(&Device::cpu(), DType::U8, &[len]).unwrap();
        let error = group.all_gather(&part.lend(), &mut on_host(2)).unwrap_err();
        assert!(matches!(error, Error::Argument(ArgumentError::Device { .. })), "{error}");
        let update = group.all_reduce_update(&part.lend(), &mut [0u8], Sum, |_| Ok(()));
        assert_refused(update, "only buffers that the host can read");
        match group.rank() {
            0 => group.gather(&part.lend(), &mut whole.lend(), 0).unwrap(),
            _ => group.gather(&part.lend(), &mut on_host(0), 0).unwrap(),
        }
    });
}

#[test]
fn synchronizing_host_buffers_waits() {
    over_both(2, |group| {
        let (sum, rest) = group.start_all_reduce(vec![1u32; 9], Sum).synchronize().unwrap();
        assert!(sum == [2; 9] && rest.is_completed() && rest.wait().is_ok());
    });
}

#[cfg(feature = "cuda")]
fn one_rank_can_decline_nccl_for_all(placement: Placement) {
    Job::new(2).run(|me| {
        let mut options = rankwise_collectives::Options::from_env().unwrap();
        options.nccl = me.rank == 0;
        let group = ProcessGroup::from_env_with(options).unwrap();
        let mut data = Mirror::new(placement(me.rank), LONG);
        data.write(&ramp(1 + me.rank));
        let (_buffer, rest) = group.start_all_reduce(data.lend(), Sum).synchronize().unwrap();
        assert!(data.read() == ramp(3));
        rest.wait().unwrap();
        assert!(!group.uses_nccl());
    });
}

/// A peer's stream is late, so the first operation is half staged when NCCL's turn comes.
#[cfg(feature = "cuda")]
fn nccl_keeps_the_order_of_what_another_thread_started(placement: Placement) {
    in_pairs(placement, |me, group, data| {
        let second = group.subgroup(&[0, 1]).unwrap().unwrap();
        let [mut next, aside] = [LONG, 8].map(|len| Mirror::<u32>::new(placement(me.rank), len));
        second.all_reduce(&mut aside.lend(), Sum).unwrap();
        group.all_reduce(&mut data.lend(), Xor).unwrap();
        data.write(&ramp(3 * me.rank));
        next.write(&ramp(5 * me.rank));
        let (hold, buffer) = ((me.rank == 1).then(|| data.hold()), data.lend());
        // NCCL has no such reduction, so these two go through the same slots.
        let start = |buffer| group.start_all_reduce(buffer, Xor);
        let first = std::thread::scope(|scope| scope.spawn(|| start(buffer)).join().unwrap());
        let works = [first, start(next.lend()), second.start_all_reduce(aside.lend(), Sum)];
        me.meet("started", 0..2);
        std::thread::sleep(4 * MOMENT);
        drop(hold);
        for work in works {
            work.wait().unwrap();
        }
        assert!(data.read() == ramp(3) && next.read() == ramp(5));
    });
}
