//! Groups whose ranks are threads of the test.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{Options, ProcessGroup, Transport};

use rankwise_harness::wait_until;

pub const TRANSPORTS: [Transport; 2] = [Transport::Auto, Transport::Tcp];

/// With a token, so that TCP is encrypted.
pub fn options(transport: Transport) -> Options {
    let mut options = Options::default();
    options.transport = transport;
    options.timeout = Duration::from_secs(60);
    options.token = Some("sesame".into());
    if transport == Transport::Tcp {
        crate::fabric::substitute(&mut options);
    }
    options
}

/// Runs `body` on a thread for each item, and returns the results in order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, T>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

/// Runs `body` over each transport, and checks that the group is still well afterwards.
pub fn over_both(size: usize, body: impl Fn(&ProcessGroup) + Sync) {
    for transport in TRANSPORTS {
        println!("{size} ranks over {transport:?}");
        run(size, &options(transport), |group| {
            let is_shared = group.shares_memory_with((group.rank() + 1) % size);
            assert!(size == 1 || is_shared == (transport == Transport::Auto));
            body(&group);
            group.barrier().unwrap();
            group.close().unwrap();
        });
    }
}

/// Lets ranks wait for each other apart from the group under test.
#[derive(Debug, Default)]
pub struct Gate(AtomicBool);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    #[track_caller]
    pub fn wait(&self) {
        wait_until(|| self.is_open());
    }
}

/// [`over_both`] with gates that start shut for each transport.
pub fn with_gates<const N: usize>(size: usize, body: impl Fn(&ProcessGroup, &[Gate; N]) + Sync) {
    let gates = TRANSPORTS.map(|_| std::array::from_fn(|_| Gate::default()));
    over_both(size, |group| {
        body(group, &gates[usize::from(group.options().transport != Transport::Auto)]);
    });
}

/// Bytes that differ from those of another `seed`, and from themselves at any other offset.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
