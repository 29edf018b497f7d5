//! Tells when a CUDA graph's replay is inside one of the group's collectives.
//!
//! A replay makes no call of ours. So the graph itself writes a number to host memory before each
//! collective, and zero after it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use rankwise_devices::{Counter, Device, Result, Stream};

use crate::{Call, lock};

/// Collectives take these in turn, so that those on a graph's different branches don't share one.
const WORDS: usize = 64;
/// So many captured calls are remembered, for errors to name.
const CALLS: usize = 1 << 14;
/// Added to a word by the host. The graph's next write shows that it has moved.
const SEEN: u32 = 1 << 31;

#[derive(Debug)]
pub(super) struct Replays {
    words: Vec<Counter>,
    captured: AtomicUsize,
    /// How many calls have been noted, and the latest.
    calls: Mutex<(usize, Vec<Call>)>,
}

/// A replay that was found in a collective.
pub(super) struct Inside<'a> {
    pub(super) call: Call,
    word: &'a Counter,
    value: u32,
}

impl Inside<'_> {
    pub(super) fn has_moved(&self) -> bool {
        self.word.get() != self.value
    }
}

impl Replays {
    /// Nothing can be allocated during a capture, so this comes before.
    pub(super) fn new(device: &Device) -> Result<Self> {
        let words = (0..WORDS).map(|_| Counter::new(device)).collect::<Result<_>>()?;
        Ok(Self { words, captured: AtomicUsize::new(0), calls: Mutex::default() })
    }

    /// Whether a graph may refer to the communicator.
    pub(super) fn are_possible(&self) -> bool {
        self.captured.load(Ordering::SeqCst) > 0
    }

    /// Whether a program has been told that a capture has succeeded.
    pub(super) fn are_expected(&self) -> bool {
        lock(&self.calls).0 > 0
    }

    /// Surrounds what `capture` adds to the graph.
    pub(super) fn mark<T>(&self, stream: &Stream, capture: impl FnOnce() -> T) -> Result<T> {
        let number = self.captured.fetch_add(1, Ordering::SeqCst);
        let word = &self.words[number % WORDS];
        stream.set_counter(word, (number % CALLS) as u32 + 1)?;
        let outcome = capture();
        stream.set_counter(word, 0).map(|()| outcome)
    }

    /// Takes each captured call, in their order.
    pub(super) fn note(&self, call: Call) {
        let (count, calls) = &mut *lock(&self.calls);
        match calls.get_mut(*count % CALLS) {
            Some(oldest) => *oldest = call,
            None => calls.push(call),
        }
        *count += 1;
    }

    pub(super) fn find(&self) -> Option<Inside<'_>> {
        self.words.iter().find_map(|word| {
            let value = word.get();
            let call = *lock(&self.calls).1.get((value & !SEEN).checked_sub(1)? as usize)?;
            word.replace(value, value | SEEN).then_some(Inside { call, word, value: value | SEEN })
        })
    }
}

impl Drop for Replays {
    fn drop(&mut self) {
        // A graph may outlive its group.
        let used = self.words.len().min(*self.captured.get_mut());
        self.words.drain(..used).for_each(std::mem::forget);
    }
}
