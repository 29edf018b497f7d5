//! Messages that nobody asks for, or that never come: back-pressure, limits and deadlines.

use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{ArgumentError, Cause, Error};

use crate::cluster::{TRANSPORTS, in_parallel, noise, options, over_both, with_gates};
use rankwise_harness::wait_until;

const SHORT: usize = 64 << 10;
const MAX_PENDING: usize = 16_384;

#[test]
fn short_messages_do_not_wait_for_their_receives() {
    for len in [0, 1_000, SHORT] {
        with_gates(2, |group, sent: &[_; 6]| {
            let (peer, count) = (1 - group.rank(), (1 << 20) / (len + 128));
            // Later rounds run on credit that has come back.
            for sent in sent.chunks(2) {
                (0..count).for_each(|it| group.send(&noise(it, len), peer, 0).unwrap());
                sent[group.rank()].open();
                sent[peer].wait();
                let mut buffer = vec![0u8; len];
                for index in 0..count {
                    group.recv(&mut buffer, peer, 0).unwrap();
                    assert!(buffer == noise(index, len));
                }
                // This follows the credit, which is therefore back before the next round.
                group.send(&[0u8], peer, 1).unwrap();
                group.recv(&mut [0u8], peer, 1).unwrap();
            }
        });
    }
}

#[test]
fn unasked_messages_are_bounded_yet_stand_in_no_other_tags_way() {
    with_gates(2, |group, [counted]| {
        if group.rank() == 0 {
            let sends: Vec<_> =
                (0..300).map(|it| group.start_send(noise(it, SHORT), 1, 0)).collect();
            group.send(&[1u8], 1, 1).unwrap();
            group.send(&noise(0, 1 << 20), 1, 2).unwrap();
            let gone = sends.iter().filter(|send| send.is_completed()).count();
            assert!((16..=32).contains(&gone), "{gone} messages have left");
            counted.open();
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        } else {
            let mut buffer = vec![0u8; 1 << 20];
            assert_eq!(group.recv(&mut buffer, 0, 1).unwrap().len, 1);
            group.recv_any(&mut buffer, 2).unwrap();
            assert!(buffer == noise(0, 1 << 20));
            counted.wait();
            for index in 0..300 {
                group.recv(&mut buffer, 0, 0).unwrap();
                assert!(buffer[..SHORT] == noise(index, SHORT));
            }
        }
    });
}

#[test]
fn one_request_too_many_is_refused_and_harms_none_of_the_others() {
    with_gates(2, |group, [refused]| {
        if group.rank() == 1 {
            refused.wait();
            return (0..MAX_PENDING).for_each(|it| group.send(&[it as u32], 0, 0).unwrap());
        }
        let receives: Vec<_> = (0..MAX_PENDING).map(|_| group.start_recv([0u32], 1, 0)).collect();
        let failed = group.start_recv([5u32], 1, 0).wait().unwrap_err();
        for error in [failed.error(), &group.recv(&mut [0u8], 1, 0).unwrap_err()] {
            let is_limit =
                matches!(error, Error::Argument(ArgumentError::Limit { limit: MAX_PENDING, .. }));
            assert!(is_limit, "{error}");
        }
        assert_eq!(failed.into_buffer(), Some([5]));
        refused.open();
        let values = receives.into_iter().map(|receive| receive.wait().unwrap().0[0]);
        assert!(values.eq(0..MAX_PENDING as u32));
    });
}

#[test]
fn a_receive_that_only_this_rank_could_satisfy_has_a_deadline() {
    let mut options = options(TRANSPORTS[0]);
    options.timeout = Duration::from_millis(300);
    for any in [false, true] {
        run(1, &options, |group| {
            let result =
                if any { group.recv_any(&mut [0u8], 0) } else { group.recv(&mut [0u8], 0, 0) };
            assert_eq!(result.unwrap_err().failure().unwrap().ranks(), [0]);
        });
    }
}

#[test]
fn traffic_with_one_rank_does_not_put_off_the_deadline_of_another() {
    let ways = TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)]);
    in_parallel(ways, |(transport, blocking)| {
        let mut options = options(transport);
        options.timeout = Duration::from_secs(5);
        run(3, &options, |group| {
            let chat = |peer| {
                wait_until(|| {
                    group
                        .send(&[0u8], peer, 0)
                        .and_then(|()| group.recv(&mut [0u8], peer, 0))
                        .is_err()
                });
            };
            match group.rank() {
                0 if blocking => std::thread::scope(|scope| {
                    scope.spawn(|| group.recv(&mut [0u8], 2, 0).unwrap_err());
                    chat(1);
                }),
                0 => {
                    let receive = group.start_recv([0u8], 2, 0);
                    chat(1);
                    receive.wait().unwrap_err();
                }
                1 => chat(0),
                _ => wait_until(|| group.error().is_some()),
            }
            let error = group.error().unwrap();
            let failure = error.failure().unwrap();
            assert_eq!((failure.cause(), failure.ranks()), (Cause::Late, &[2][..]), "{error}");
        });
    });
}

#[test]
fn an_endless_timeout_is_allowed() {
    for transport in TRANSPORTS {
        let mut options = options(transport);
        options.timeout = Duration::MAX;
        run(2, &options, |group| {
            let receive = group.start_recv([0u8], 1 - group.rank(), 0);
            std::thread::sleep(Duration::from_millis(300 * group.rank() as u64));
            group.start_barrier().wait_timeout(Duration::MAX).unwrap().unwrap();
            group.send(&[3u8], 1 - group.rank(), 0).unwrap();
            assert_eq!(receive.wait_timeout(Duration::MAX).unwrap().unwrap().0, [3]);
            group.close().unwrap();
        });
    }
}

#[test]
fn two_ranks_that_flood_each_other_both_get_through() {
    over_both(2, |group| {
        let peer = 1 - group.rank();
        let sends: Vec<_> =
            (0..3_000u32).map(|it| group.start_send(vec![it; 1_000], peer, 0)).collect();
        let mut buffer = vec![0u32; 1_000];
        for index in 0..3_000 {
            group.recv(&mut buffer, peer, 0).unwrap();
            assert_eq!(buffer, [index; 1_000]);
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    });
}
