//! What becomes of the operations that are under way when a rank closes its group.

use rankwise_collectives::testing::run;
use rankwise_collectives::{ArgumentError, Cause, Error, ProcessGroup, ReduceOp};

use crate::cluster::{Gate, TRANSPORTS, noise, options};
use rankwise_harness::Job;

const LONG: usize = 1 << 20;

/// Runs two ranks that own their groups, over each transport.
fn pair(body: impl Fn(ProcessGroup, &Gate) + Sync) {
    for transport in TRANSPORTS {
        let gate = Gate::default();
        run(2, &options(transport), |group| body(group, &gate));
    }
}

#[test]
fn short_messages_outlive_the_process_that_sent_them() {
    Job::new(2).run(|me| {
        let group = ProcessGroup::from_env().unwrap();
        if me.rank == 0 {
            me.wait_for("sent", [1]);
            (0..5).for_each(|tag| group.send(&noise(tag, 5_000), 1, tag as u64).unwrap());
            group.close().unwrap();
            return me.reach("closed");
        }
        // Closing a socket with unread data resets the connection.
        group.send(&[0u8], 0, 0).unwrap();
        me.reach("sent");
        me.wait_for("closed", [0]);
        let mut buffer = vec![0u8; 5_000];
        for tag in (0..5).rev() {
            group.recv_any(&mut buffer, tag as u64).unwrap();
            assert!(buffer == noise(tag, 5_000));
        }
        group.close().unwrap();
    });
}

#[test]
fn close_delivers_what_was_sent_and_not_waited_for() {
    let len = |index: usize| if index % 20 == 19 { LONG } else { 60_000 };
    pair(|group, closing| {
        if group.rank() == 0 {
            (0..80).for_each(|it| drop(group.start_send(noise(it, len(it)), 1, 0)));
            closing.open();
        } else {
            closing.wait();
            let mut buffer = vec![0u8; LONG];
            for index in 0..80 {
                let received = group.recv(&mut buffer, 0, 0).unwrap();
                assert!(buffer[..received.len] == noise(index, len(index)));
            }
        }
        group.close().unwrap();
    });
}

#[test]
fn close_finishes_collectives_and_cancels_unmatched_receives() {
    pair(|group, closed| {
        if group.rank() == 1 {
            (0..5).for_each(|it| group.all_reduce(&mut [it], ReduceOp::Sum).unwrap());
            closed.wait();
            return group.close().unwrap();
        }
        let receive = group.start_recv([4u8], 1, 0);
        let sums: Vec<_> = (0..5).map(|it| group.start_all_reduce([it], ReduceOp::Sum)).collect();
        group.close().unwrap();
        closed.open();
        assert!(receive.is_completed() && sums.iter().all(|sum| sum.is_completed()));
        assert!(sums.into_iter().map(|sum| sum.wait().unwrap()[0]).eq([0, 2, 4, 6, 8]));
        let failed = receive.wait().unwrap_err();
        assert!(matches!(failed.error(), Error::Closed), "{failed}");
        assert_eq!(failed.into_buffer(), Some([4]));
    });
}

#[test]
fn two_ranks_that_close_with_long_messages_for_each_other_do_not_hang() {
    pair(|group, _| {
        let send = group.start_send(noise(0, LONG), 1 - group.rank(), 0);
        group.barrier().unwrap();
        let error = group.close().unwrap_err();
        assert_eq!(error.failure().unwrap().cause(), Cause::Left, "{error}");
        assert!(send.wait().unwrap_err().into_buffer() == Some(noise(0, LONG)));
    });
}

#[test]
fn short_messages_that_nobody_receives_do_not_hold_up_a_close() {
    pair(|group, _| {
        group.send(&[1u8; 100], 1 - group.rank(), 0).unwrap();
        group.barrier().unwrap();
        group.close().unwrap();
    });
}

#[test]
fn credit_that_goes_back_to_a_closed_sender_fails_nothing() {
    // The ninth message brings the receiver to a quarter of the credit, which it then returns.
    let len = |index: usize| if index < 8 { 65_000 } else { 4_000 };
    pair(|group, closed| {
        if group.rank() == 0 {
            for index in 0..11 {
                if index == 8 {
                    // `close` waits for the receiver's kernel, which has room once it is empty.
                    group.recv(&mut [0u8], 1, 1).unwrap();
                }
                group.send(&noise(index, len(index)), 1, 0).unwrap();
            }
            group.close().unwrap();
            return closed.open();
        }
        for index in 0..11 {
            if index == 8 {
                group.send(&[0u8], 0, 1).unwrap();
                closed.wait();
            }
            let mut buffer = vec![0u8; len(index)];
            group.recv(&mut buffer, 0, 0).unwrap();
            assert!(buffer == noise(index, len(index)));
        }
        group.close().unwrap();
    });
}

#[test]
fn a_receive_that_has_been_matched_completes_before_the_close() {
    pair(|group, _| {
        if group.rank() == 0 {
            let send = group.start_send(noise(0, 16 * LONG), 1, 0);
            group.send(&[0u8], 1, 1).unwrap();
            send.wait().unwrap();
            group.close().unwrap();
        } else {
            group.recv(&mut [0u8], 0, 1).unwrap();
            let receive = group.start_recv(vec![0u8; 16 * LONG], 0, 0);
            group.close().unwrap();
            assert!(receive.wait().unwrap().0 == noise(0, 16 * LONG));
        }
    });
}

#[test]
fn close_returns_the_refusal_of_work_that_nobody_waited_for() {
    for get_rid_of in [drop, std::mem::forget] {
        pair(|world, _| {
            let part = world.split(0, 0).unwrap();
            get_rid_of(part.start_broadcast([0u8], 9));
            // The error belongs to its own group.
            world.close().unwrap();
            let error = part.close().unwrap_err();
            let is_root = matches!(error, Error::Argument(ArgumentError::RankOutOfRange { .. }));
            assert!(is_root, "{error}");
        });
    }
}

#[test]
fn close_returns_the_error_of_a_receive_that_was_too_short() {
    pair(|group, closed| {
        if group.rank() == 0 {
            group.send(&[1u8; 8], 1, 0).unwrap();
            closed.wait();
            return group.close().unwrap();
        }
        let receive = group.start_recv([0u8; 4], 0, 0);
        assert!(receive.wait_completed(None));
        drop(receive);
        let closing = group.close();
        closed.open();
        assert!(matches!(closing, Err(Error::Unfit { .. })), "{closing:?}");
    });
}

#[test]
fn close_does_not_repeat_a_refusal_that_was_seen_or_dismissed() {
    pair(|group, _| {
        // More than are listed one by one.
        let many: Vec<_> = (0..1100).map(|_| group.start_send([0u8], 9, 0)).collect();
        many.into_iter().for_each(|work| drop(work.wait().unwrap_err()));
        assert!(group.start_recv([0u8], 9, 0).error().is_some());
        group.start_send([0u8], 9, 0).dismiss();
        group.start_broadcast([0u8], 9).dismiss();
        group.broadcast(&mut [0u8], 9).unwrap_err();
        group.close().unwrap();
    });
}

#[test]
fn a_shared_group_that_is_closed_refuses_work() {
    pair(|group, _| {
        group.start_barrier().wait().unwrap();
        group.close_shared().unwrap();
        assert!(matches!(group.barrier(), Err(Error::Closed)));
        assert!(matches!(group.send(&[0u8], 0, 0), Err(Error::Closed)));
        assert!(matches!(group.start_barrier().error(), Some(Error::Closed)));
        group.close().unwrap();
    });
}
