//! Loom's atomics, with a switch that relaxes the ordering at one place in the source.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;

pub use loom::sync::atomic::Ordering;

pub type Site = &'static Location<'static>;

// All of a model's threads run on the test's own.
thread_local! {
    static SITES: RefCell<BTreeSet<Site>> = RefCell::default();
    static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
}

/// Every place that has asked for more than a relaxed ordering.
pub fn sites() -> BTreeSet<Site> {
    SITES.take()
}

pub fn weaken(site: Site) {
    WEAKENED.set(Some(site));
}

#[track_caller]
fn granted(order: Ordering) -> Ordering {
    let site = Location::caller();
    if order != Ordering::Relaxed {
        SITES.with_borrow_mut(|sites| sites.insert(site));
    }
    if WEAKENED.get() == Some(site) { Ordering::Relaxed } else { order }
}

#[track_caller]
pub fn fence(order: Ordering) {
    if granted(order) != Ordering::Relaxed {
        loom::sync::atomic::fence(order);
    }
}

#[derive(Debug, Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    #[track_caller]
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(granted(order))
    }

    #[track_caller]
    pub fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, granted(order));
    }

    #[track_caller]
    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_add(value, granted(order))
    }
}

#[derive(Debug, Default)]
pub struct AtomicU32(loom::sync::atomic::AtomicU32);

impl AtomicU32 {
    #[track_caller]
    pub fn load(&self, order: Ordering) -> u32 {
        self.0.load(granted(order))
    }

    #[track_caller]
    pub fn fetch_or(&self, bits: u32, order: Ordering) -> u32 {
        self.0.fetch_or(bits, granted(order))
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: u32,
        new: u32,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u32, u32> {
        self.0.compare_exchange(old, new, granted(success), failure)
    }
}
