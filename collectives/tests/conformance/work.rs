//! The handle of an asynchronous operation, and the order in which operations run.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{Cause, Error, Failed, ProcessGroup, ReduceOp, SharedBuffer, Work};

use crate::cluster::{Gate, TRANSPORTS, options, over_both, with_gates};
use rankwise_harness::wait_until;

const MAX_QUEUED: u32 = 16_384;

const _: () = {
    const fn can_cross_threads<T: Send + Sync>() {}
    can_cross_threads::<ProcessGroup>();
    can_cross_threads::<Work<Vec<f32>>>();
    can_cross_threads::<Failed<Vec<f32>>>();
    can_cross_threads::<SharedBuffer<f32>>();
    can_cross_threads::<Error>();
};

struct Notifier(mpsc::Sender<()>);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

/// Polls with a new waker, and returns where that reports.
fn poll<F: Future + Unpin>(future: &mut F) -> (Poll<F::Output>, mpsc::Receiver<()>) {
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Notifier(sender)));
    (Pin::new(future).poll(&mut Context::from_waker(&waker)), woken)
}

#[test]
fn work_advances_with_nobody_looking() {
    with_gates(2, |group, [done]| {
        // The first starts the progress thread, and the pause lets it fall asleep.
        group.start_barrier().wait().unwrap();
        std::thread::sleep(Duration::from_millis(100));
        let work = group.start_all_reduce([1u8], ReduceOp::Sum);
        if group.rank() == 0 {
            done.wait();
            wait_until(|| work.is_completed());
            assert!(work.error().is_none());
        }
        assert_eq!(work.wait().unwrap(), [2]);
        done.open();
    });
}

#[test]
fn a_wait_that_times_out_returns_the_work_and_fails_nothing() {
    with_gates(2, |group, [expired]| {
        if group.rank() == 1 {
            expired.wait();
        }
        let mut work = group.start_all_reduce(vec![1.0f32; 10], ReduceOp::Sum);
        if group.rank() == 0 {
            for limit in [Duration::ZERO, Duration::from_millis(30)] {
                work = work.wait_timeout(limit).unwrap_err();
                assert!(!work.is_completed() && work.error().is_none() && group.error().is_none());
            }
            expired.open();
        }
        assert_eq!(work.wait_timeout(Duration::from_secs(60)).unwrap().unwrap(), [2.0; 10]);
    });
}

#[test]
fn a_future_wakes_the_task_that_polled_it_last() {
    fn check<F: Future + Unpin>(mut future: F, polled: &Gate) -> F::Output {
        let [(first, replaced), (second, woken)] = [(); 2].map(|()| poll(&mut future));
        assert!(first.is_pending() && second.is_pending());
        polled.open();
        woken.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(replaced.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        let Poll::Ready(output) = poll(&mut future).0 else { panic!("woken too early") };
        output
    }
    with_gates(2, |group, [sum_polled, receive_polled]| {
        if group.rank() == 0 {
            let sum = Box::pin(async { group.start_all_reduce([1], ReduceOp::Sum).await });
            assert_eq!(check(sum, sum_polled).unwrap(), [3]);
            assert_eq!(check(group.start_recv([0], 1, 0), receive_polled).unwrap().0, [8]);
        } else {
            sum_polled.wait();
            group.all_reduce(&mut [2], ReduceOp::Sum).unwrap();
            receive_polled.wait();
            group.send(&[8], 0, 0).unwrap();
        }
    });
}

#[test]
fn a_failure_reaches_all_work_and_gives_the_buffers_back() {
    for transport in TRANSPORTS {
        let started = Gate::default();
        run(2, &options(transport), |group| {
            if group.rank() == 1 {
                started.wait();
                return group.abort("enough");
            }
            let running = group.start_all_gather(vec![1u8; 3], vec![0u8; 6]);
            let queued = group.start_broadcast(vec![2u8; 4], 0);
            let send = group.start_send(vec![3u8; 1 << 20], 1, 0);
            let mut receive = group.start_recv(vec![4u8; 5], 1, 0);
            let woken = poll(&mut receive).1;
            started.open();

            woken.recv_timeout(Duration::from_secs(60)).unwrap();
            wait_until(|| queued.error().is_some());
            for error in [queued.error(), receive.error(), running.error()] {
                let error = error.unwrap();
                let failure = error.failure().unwrap();
                assert_eq!((failure.cause(), failure.rank()), (Cause::Aborted, 1));
            }
            assert_eq!(receive.received(), None);
            let (input, output) = running.wait().unwrap_err().into_buffer().unwrap();
            assert_eq!((input, output.len()), (vec![1; 3], 6));
            assert_eq!(queued.wait().unwrap_err().into_buffer().unwrap(), [2; 4]);
            assert_eq!(send.wait().unwrap_err().into_buffer().unwrap(), vec![3; 1 << 20]);
            assert_eq!(receive.wait().unwrap_err().into_buffer().unwrap().len(), 5);

            let late = group.start_all_reduce([5u8], ReduceOp::Sum).wait().unwrap_err();
            assert!(late.to_string().contains("enough"), "{late}");
            assert_eq!(late.into_buffer(), Some([5]));
            assert_eq!(group.start_send([6u8], 1, 0).wait().unwrap_err().into_buffer(), Some([6]));
        });
    }
}

#[test]
fn operations_run_in_the_order_of_their_calls_whoever_waits_for_what() {
    over_both(3, |group| {
        let mut rng = fastrand::Rng::with_seed(group.rank() as u64);
        let mut works = Vec::new();
        let sum = |index: usize| vec![3 * index as u32; index * index % 20_000];
        for index in 0..400 {
            let mut data = vec![index as u32; sum(index).len()];
            match rng.u8(..4) {
                0 => {
                    group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
                    assert_eq!(data, sum(index));
                }
                _ => works.push((index, group.start_all_reduce(data, ReduceOp::Sum))),
            }
            while !works.is_empty() && (index == 399 || rng.u8(..3) == 0) {
                let (index, work) = works.swap_remove(rng.usize(..works.len()));
                assert_eq!(work.wait().unwrap(), sum(index));
            }
        }
    });
}

#[test]
fn a_wait_is_not_held_up_by_later_work() {
    over_both(2, |group| {
        // Long enough that the progress thread is woken and races the waiter for it.
        let mut data = vec![0u8; 32 << 10];
        for _ in 0..1_500 {
            if group.rank() == 0 {
                let (first, second) = (group.start_broadcast(data, 1), group.start_barrier());
                std::thread::yield_now();
                data = first.wait().unwrap();
                group.send(&[0u8], 1, 0).unwrap();
                second.wait().unwrap();
            } else {
                group.broadcast(&mut data, 1).unwrap();
                group.recv(&mut [0u8], 0, 0).unwrap();
                group.barrier().unwrap();
            }
        }
    });
}

#[test]
fn past_the_limit_of_the_queue_a_start_waits_for_room() {
    with_gates(2, |group, [full, overfull]| {
        let start = |index| group.start_all_reduce([index], ReduceOp::Sum);
        if group.rank() == 1 {
            full.wait();
            std::thread::sleep(Duration::from_millis(100));
            assert!(!overfull.is_open());
        }
        let mut works: Vec<_> = (0..MAX_QUEUED).map(start).collect();
        full.open();
        works.extend((MAX_QUEUED..MAX_QUEUED + 2).map(start));
        overfull.open();
        let sums = works.into_iter().map(|work| work.wait().unwrap()[0]);
        assert!(sums.eq((0..MAX_QUEUED + 2).map(|index| 2 * index)));
    });
}
