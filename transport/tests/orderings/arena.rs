//! The arena's rounds. Sleeps have no time limit here, so a lost wake-up is a deadlock.

use std::array;
use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering};
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::Data;
use crate::protocol::{Bell, Counter, Signal};

/// A bell, and the kernel's queue for its word.
#[derive(Default)]
struct Futex {
    bell: Bell,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Futex {
    fn wait(&self, value: u32) {
        let queue = self.queue.lock().unwrap();
        if self.bell.0.load(Ordering::Relaxed) == value {
            drop(self.woken.wait(queue));
        }
    }

    fn wake(&self) {
        if self.bell.ring() {
            drop(self.queue.lock());
            self.woken.notify_all();
        }
    }
}

struct Arena<const RANKS: usize> {
    outboxes: [[(Signal, Data); 2]; RANKS],
    slots: [[Data; RANKS]; RANKS],
    futexes: [Futex; 2],
}

fn turn(round: u64) -> usize {
    round as usize % 2
}

impl<const RANKS: usize> Arena<RANKS> {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            outboxes: array::from_fn(|_| Default::default()),
            slots: array::from_fn(|_| array::from_fn(|_| Data::default())),
            futexes: Default::default(),
        })
    }

    /// A pair swaps its two slots in every round.
    fn slot(&self, from: usize, to: usize, round: u64) -> &Data {
        if turn(round) == 0 { &self.slots[from][to] } else { &self.slots[to][from] }
    }

    /// Goes through a round, unless `interrupted` says to give up.
    fn meet(&self, rank: usize, round: u64, interrupted: impl Fn() -> bool) {
        let peers = (0..RANKS).filter(|&peer| peer != rank);
        let (outbox, futex) =
            (|rank: usize| &self.outboxes[rank][turn(round)], &self.futexes[turn(round)]);
        let shown = |rank: usize| 10 * round + rank as u64;
        peers.clone().for_each(|peer| _ = self.slot(rank, peer, round).replace(shown(rank)));
        outbox(rank).1.replace(shown(rank));
        outbox(rank).0.publish(round);

        let mut absent = peers.clone().peekable();
        let mut all_arrived = || {
            while absent.next_if(|&peer| outbox(peer).0.read() == round).is_some() {}
            absent.peek().is_none()
        };
        while !all_arrived() {
            let value = futex.bell.listen();
            if interrupted() {
                return;
            } else if !all_arrived() {
                futex.wait(value);
            }
        }
        futex.wake();

        for peer in peers {
            assert_eq!(outbox(peer).1.get(), shown(peer));
            assert_eq!(self.slot(peer, rank, round).replace(0), shown(peer));
        }
    }
}

pub fn rounds<const RANKS: usize, const ROUNDS: u64>() {
    let arena = Arena::<RANKS>::new();
    let attend = |rank| {
        let arena = arena.clone();
        move || (1..=ROUNDS).for_each(|round| arena.meet(rank, round, || false))
    };
    (1..RANKS).for_each(|rank| drop(thread::spawn(attend(rank))));
    attend(0)();
}

/// Ranks 0 and 1 meet at one node, and the later of them meets rank 2 at the root.
pub fn tree<const ROUNDS: u64>() {
    let shared = (Arena::<3>::new(), <[Counter; 2]>::default(), <[(Signal, Data); 2]>::default());
    let shared = Arc::new(shared);
    let attend = |rank: usize| {
        let shared = shared.clone();
        move || {
            let (arena, counters, closings) = &*shared;
            for round in 1..=ROUNDS {
                let (futex, (signal, sum)) = (&arena.futexes[turn(round)], &closings[turn(round)]);
                let shown = |rank: usize| &arena.outboxes[rank][turn(round)].1;
                shown(rank).replace(round);
                let climb = |agrees, counter: &Counter| counter.arrive(2, agrees);
                let dissents = (rank, round) == (0, 1);
                if let Some(all) = counters[rank / 2..].iter().try_fold(!dissents, climb) {
                    assert_eq!(all, round != 1);
                    sum.replace((0..3).map(|rank| shown(rank).get()).sum());
                    signal.publish(round);
                    futex.wake();
                }
                while signal.read() != round {
                    let value = futex.bell.listen();
                    if signal.read() != round {
                        futex.wait(value);
                    }
                }
                assert_eq!((sum.get(), shown((rank + 1) % 3).get()), (3 * round, round));
            }
        }
    };
    (1..3).for_each(|rank| drop(thread::spawn(attend(rank))));
    attend(0)();
}

/// A rank waits for one that never comes, and another thread tells it so.
pub fn interruption() {
    let (arena, news) = (Arena::<2>::new(), Arc::new(AtomicBool::new(false)));
    let waker = (arena.clone(), news.clone());
    thread::spawn(move || {
        // A wake-up for another rank comes first, and takes the mark that says somebody sleeps.
        waker.0.futexes.iter().for_each(Futex::wake);
        waker.1.store(true, Ordering::Relaxed);
        waker.0.futexes.iter().for_each(Futex::wake);
    });
    arena.meet(0, 1, || news.load(Ordering::Relaxed));
}
