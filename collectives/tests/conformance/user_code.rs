//! Work that is dropped or forgotten, and buffers, wakers and callers that misbehave.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{Buffer, BufferMut, Cause, Error, ReduceOp, View, ViewMut};
use rankwise_devices::StreamView;

use crate::cluster::{Gate, TRANSPORTS, options, over_both, with_gates};
use rankwise_harness::wait_until;

const LEN: usize = 100_000;

type Hook = Box<dyn FnMut(&[u8]) + Send>;

/// A buffer of ones that calls back when it is viewed for writing, and when it is dropped.
struct Hooked {
    data: Vec<u8>,
    on_view: fn(),
    on_drop: Hook,
}

fn on_drop(hook: impl FnMut(&[u8]) + Send + 'static) -> Hooked {
    Hooked { data: vec![1; LEN], on_view: || (), on_drop: Box::new(hook) }
}

fn unviewable() -> Hooked {
    Hooked { data: vec![1; LEN], on_view: || panic!("in a view"), on_drop: Box::new(|_| ()) }
}

impl Buffer for Hooked {
    type Element = u8;

    fn view(&self) -> View<'_> {
        self.data.view()
    }
}

impl BufferMut for Hooked {
    fn view_mut(&mut self) -> ViewMut<'_> {
        (self.on_view)();
        self.data.view_mut()
    }

    /// Without this, the call that starts the work would be the first to view the buffer.
    fn on_stream_mut(&mut self) -> Option<rankwise_devices::Result<StreamView<'_>>> {
        None
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        (self.on_drop)(&self.data);
    }
}

#[track_caller]
fn assert_aborted_by(rank: usize, error: &Error) {
    let failure = error.failure().unwrap();
    assert_eq!((failure.cause(), failure.rank()), (Cause::Aborted, rank), "{error}");
}

#[test]
fn dropped_work_does_its_part_and_only_then_drops_its_buffer() {
    with_gates(2, |group, [dropped]| {
        if group.rank() == 1 {
            dropped.wait();
            let mut data = vec![2u8; LEN];
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            return group.send(&data, 0, 0).unwrap();
        }
        let (sender, last_seen) = mpsc::channel();
        let buffer = || {
            let sender = sender.clone();
            on_drop(move |data| sender.send(data.to_vec()).unwrap())
        };
        drop(group.start_all_reduce(buffer(), ReduceOp::Sum));
        drop(group.start_recv(buffer(), 1, 0));
        assert!(last_seen.try_recv().is_err());
        dropped.open();
        for _ in 0..2 {
            assert!(last_seen.recv_timeout(Duration::from_secs(60)).unwrap() == [3; LEN]);
        }
    });
}

#[test]
fn forgotten_work_does_its_part() {
    over_both(2, |group| {
        let mut data = vec![1u8; LEN];
        if group.rank() == 0 {
            std::mem::forget(group.start_all_reduce(data.clone(), ReduceOp::Sum));
            std::mem::forget(group.start_recv(data.clone(), 1, 0));
            std::mem::forget(group.start_send(data, 1, 0));
        } else {
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert!(data == [2; LEN]);
            group.send(&data, 0, 0).unwrap();
            group.recv(&mut data, 0, 0).unwrap();
            assert!(data == [1; LEN]);
        }
    });
}

#[test]
fn a_panic_with_work_in_flight_aborts_the_group_and_drops_the_buffers() {
    for transport in TRANSPORTS {
        let drops = Arc::new(AtomicUsize::new(0));
        run(2, &options(transport), |group| {
            if group.rank() == 1 {
                return assert_aborted_by(0, &group.recv(&mut [0u8], 0, 9).unwrap_err());
            }
            let buffer = || {
                let drops = drops.clone();
                on_drop(move |_| _ = drops.fetch_add(1, Ordering::Relaxed))
            };
            let panicked = catch_unwind(AssertUnwindSafe(|| {
                let group = group;
                let _sums = [(); 2].map(|()| group.start_all_reduce(buffer(), ReduceOp::Sum));
                let _messages =
                    (group.start_send(buffer(), 1, 0), group.start_recv(buffer(), 1, 0));
                panic!("in the caller");
            }));
            assert!(panicked.is_err());
            assert_eq!(drops.load(Ordering::Relaxed), 4);
        });
    }
}

#[test]
fn a_view_that_panics_in_the_background_aborts_the_group() {
    for transport in TRANSPORTS {
        run(2, &options(transport), |group| {
            if group.rank() == 0 {
                return assert_aborted_by(
                    1,
                    &group.all_reduce(&mut [0u8; LEN], ReduceOp::Sum).unwrap_err(),
                );
            }
            let (work, next) =
                (group.start_all_reduce(unviewable(), ReduceOp::Sum), group.start_barrier());
            let failed = work.wait().err().unwrap();
            assert_aborted_by(1, failed.error());
            assert!(failed.into_buffer().is_some());
            assert_aborted_by(1, next.wait().unwrap_err().error());
        });
    }
}

#[test]
fn a_view_that_panics_before_the_call_begins_leaves_the_group_alone() {
    over_both(2, |group| {
        let panics = |call: &dyn Fn()| assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
        if group.rank() == 0 {
            panics(&|| drop(group.all_reduce(&mut unviewable(), ReduceOp::Sum)));
            panics(&|| drop(group.recv(&mut unviewable(), 1, 0)));
            panics(&|| drop(group.start_recv(unviewable(), 1, 0)));
            group.recv(&mut [0u8], 1, 0).unwrap();
        } else {
            group.send(&[0u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn a_destructor_or_waker_that_panics_stops_no_other_work() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }
    with_gates(2, |group, [armed]| {
        if group.rank() == 1 {
            armed.wait();
            for _ in 0..2 {
                group.all_reduce(&mut [1u8; LEN], ReduceOp::Sum).unwrap();
                group.send(&[5u8], 0, 0).unwrap();
            }
            return;
        }
        drop(group.start_all_reduce(on_drop(|_| panic!("in a destructor")), ReduceOp::Sum));
        drop(group.start_recv(on_drop(|_| panic!("in a destructor")), 1, 0));
        let mut sum = group.start_all_reduce(vec![1u8; LEN], ReduceOp::Sum);
        let mut receive = group.start_recv([0u8], 1, 0);
        let waker = Waker::from(Arc::new(Bomb));
        assert!(Pin::new(&mut sum).poll(&mut Context::from_waker(&waker)).is_pending());
        assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
        armed.open();
        assert!(sum.wait().unwrap() == [2; LEN]);
        assert_eq!(receive.wait().unwrap().0, [5]);
    });
}

#[test]
fn a_buffer_may_hold_the_last_reference_to_its_group() {
    for (transport, is_message) in TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (released, closed) = (Gate::default(), Arc::new(Gate::default()));
        run(2, &options(transport), |group| {
            if group.rank() == 1 {
                released.wait();
                let data = &mut [1u8; LEN];
                if is_message { group.send(data, 0, 0) } else { group.broadcast(data, 1) }.unwrap();
                return group.close().unwrap();
            }
            let group = Arc::new(group);
            let (mut last, signal) = (Some(group.clone()), closed.clone());
            let buffer = on_drop(move |_| {
                Arc::into_inner(last.take().unwrap()).unwrap().close().unwrap();
                signal.open();
            });
            if is_message {
                drop(group.start_recv(buffer, 1, 0))
            } else {
                drop(group.start_broadcast(buffer, 1))
            }
            drop(group);
            released.open();
            closed.wait();
        });
    }
}

/// Channels and executors park their thread, and so use up a wake-up that was meant for its loop.
#[test]
fn a_destructor_that_parks_the_progress_thread_does_not_hang_a_close() {
    for is_message in [false, true] {
        let (released, dropping) = (Gate::default(), Arc::new(Gate::default()));
        run(2, &options(TRANSPORTS[0]), |group| {
            if group.rank() == 1 {
                released.wait();
                let data = &mut [1u8; LEN];
                return if is_message { group.send(data, 0, 0) } else { group.broadcast(data, 1) }
                    .unwrap();
            }
            let signal = dropping.clone();
            let buffer = on_drop(move |_| {
                signal.open();
                let (_sender, nothing) = mpsc::channel::<()>();
                nothing.recv_timeout(Duration::from_millis(500)).unwrap_err();
            });
            if is_message {
                drop(group.start_recv(buffer, 1, 0))
            } else {
                drop(group.start_broadcast(buffer, 1))
            }
            released.open();
            dropping.wait();
            let closing = std::thread::spawn(|| group.close());
            wait_until(|| closing.is_finished());
            closing.join().unwrap().unwrap();
        });
    }
}
