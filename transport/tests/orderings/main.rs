//! The memory orderings of the shared-memory protocols, checked with loom.
//!
//! The primitives are the library's own source. The arena and the ring around them are models,
//! because loom cannot see into a mapping: keep them in step with `src/shm` and `src/mesh/link/local.rs`.

mod arena;
mod atomic;
#[path = "../../src/shm/protocol.rs"]
mod protocol;
mod ring;

use std::panic::catch_unwind;

use loom::cell::UnsafeCell;

/// Plain shared memory. Loom fails any two accesses that nothing orders.
#[derive(Debug, Default)]
struct Data(UnsafeCell<u64>);

#[allow(unsafe_code)]
// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Data {}

#[allow(unsafe_code)]
impl Data {
    fn get(&self) -> u64 {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { *value })
    }

    fn replace(&self, new: u64) -> u64 {
        // SAFETY: as in `get`.
        self.0.with_mut(|value| unsafe { value.replace(new) })
    }
}

/// Runs `model` in every schedule with up to this many preemptions.
fn explore(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

/// Checks that `model` holds, and returns the orderings that can be relaxed without its failing.
fn spare_orderings(preemptions: usize, model: fn()) -> Vec<atomic::Site> {
    explore(preemptions, model);
    let sites = atomic::sites();
    assert!(sites.len() >= 4, "a release, an acquire and two fences at least: {sites:?}");
    let is_spare = |&site: &atomic::Site| {
        atomic::weaken(site);
        catch_unwind(|| explore(preemptions, model)).is_ok()
    };
    sites.into_iter().filter(is_spare).collect()
}

#[test]
fn two_ranks_meet_often_enough_to_reuse_their_outboxes() {
    // A signal's acquire is spare here, because the bell's fence always follows it.
    let spare = spare_orderings(3, arena::rounds::<2, 3>);
    assert_eq!(spare.len(), 1, "{spare:?}");
}

#[test]
fn three_ranks_wake_each_other() {
    explore(2, arena::rounds::<3, 1>);
    explore(1, arena::rounds::<3, 3>);
}

#[test]
fn a_round_in_a_tree_needs_every_ordering() {
    explore(1, arena::tree::<3>);
    let spare = spare_orderings(2, arena::tree::<1>);
    assert!(spare.is_empty(), "{spare:?}");
}

#[test]
fn an_interruption_is_never_slept_through() {
    explore(4, arena::interruption);
}

#[test]
fn a_ring_that_wraps_around_while_both_ends_sleep_needs_every_ordering() {
    let spare = spare_orderings(3, ring::stream);
    assert!(spare.is_empty(), "{spare:?}");
}
