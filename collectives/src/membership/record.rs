//! The last calls of a rank, written without a lock and readable from any thread.
//!
//! A call that goes well touches nothing else, so it costs the state machine nothing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Call;
use crate::site::{AtomicCaller, Caller, Site};

const DEPTH: u64 = 256;

#[derive(Debug)]
pub(crate) struct Record {
    calls: Box<[[AtomicU64; 4]; DEPTH as usize]>,
    callers: Box<[AtomicCaller; DEPTH as usize]>,
    len: AtomicU64,
    ended: AtomicU64,
}

impl Record {
    pub(crate) fn new() -> Self {
        Self {
            calls: Box::new(std::array::from_fn(|_| Default::default())),
            callers: Box::new(std::array::from_fn(|_| Default::default())),
            len: AtomicU64::new(0),
            ended: AtomicU64::new(0),
        }
    }

    /// How many calls there have ever been.
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.len.load(Acquire)
    }

    /// Only one thread at a time may push.
    #[inline]
    pub(crate) fn push(&self, call: Call, caller: Caller) {
        let index = self.len.load(Relaxed);
        self.callers[(index % DEPTH) as usize].set(caller);
        for (word, value) in self.calls[(index % DEPTH) as usize].iter().zip(call.0) {
            word.store(value, Release);
        }
        self.len.store(index + 1, Release);
    }

    /// Notes that a collective has succeeded, and so have all before it.
    #[inline]
    pub(crate) fn end(&self, call: Call) {
        self.ended.store(call.sequence() + 1, Relaxed);
    }

    pub(crate) fn ended(&self) -> u64 {
        self.ended.load(Relaxed)
    }

    /// The call that was pushed as number `index`, unless it has been overwritten.
    pub(crate) fn get(&self, index: u64) -> Option<Call> {
        if index >= self.len() {
            return None;
        }
        let call =
            Call(self.calls[(index % DEPTH) as usize].each_ref().map(|word| word.load(Acquire)));
        (self.len() - index < DEPTH).then_some(call)
    }

    /// Where the call number `index` was made, unless it has been overwritten.
    pub(crate) fn site(&self, index: u64) -> Option<Site> {
        if index >= self.len() {
            return None;
        }
        let caller = self.callers[(index % DEPTH) as usize].get()?;
        (self.len() - index < DEPTH).then(|| caller.site())
    }

    /// Up to `count` calls that end with number `last`, or with the latest if that is earlier.
    pub(crate) fn up_to(&self, last: u64, count: u64) -> Vec<Call> {
        let end = self.len().min(last.saturating_add(1));
        (end.saturating_sub(count.min(DEPTH))..end).filter_map(|index| self.get(index)).collect()
    }
}
