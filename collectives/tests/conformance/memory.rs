//! What operations allocate.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rankwise_collectives::testing::run;
use rankwise_collectives::{Algorithm, ProcessGroup, ReduceOp, Transport};

use crate::cluster::options;
use rankwise_harness::Job;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_small_blocking_collective_over_shared_memory_allocates_nothing() {
    for size in [2, 3] {
        run(size, &options(Transport::Auto), |group| {
            let mut shared = group.shared_buffer::<f32>(2_048).unwrap();
            let (mut short, mut long) = ([0f32; 2], [0f32; 256]);
            let mut calls: [&mut dyn FnMut() -> _; 4] = [
                &mut || group.all_reduce(&mut short, ReduceOp::Sum),
                &mut || group.all_reduce(&mut long, ReduceOp::Avg),
                &mut || group.all_reduce(&mut shared, ReduceOp::Sum),
                &mut || group.barrier(),
            ];
            for (index, call) in calls.iter_mut().enumerate() {
                // A rank that has to sleep may allocate, and on a busy machine any call may sleep.
                let allocations = (0..500).map(|_| {
                    let before = ALLOCATIONS.get();
                    call().unwrap();
                    ALLOCATIONS.get() - before
                });
                assert_eq!(allocations.min(), Some(0), "call {index} of {size} ranks");
            }
        });
    }
    let before = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(0)));
    assert!(ALLOCATIONS.get() > before, "the allocator does not count");
}

/// The most memory that this process has ever had resident, shared pages included, in MiB.
fn peak() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
}

/// libfabric's pools would otherwise grow by 16 MiB at a time.
fn job(size: usize) -> Job {
    Job::new(size).env("FI_OFI_RXM_BUFFER_SIZE", "1024")
}

#[test]
fn scratch_memory_does_not_grow_with_the_tensor() {
    // A copy of even one rank's part would be over the bound.
    const LEN: usize = 48 << 20;
    let body = |me: &rankwise_harness::Rank| {
        let group = ProcessGroup::from_env().unwrap();
        let (mut whole, mut part) = (vec![1u8; LEN], vec![1u8; LEN / 3]);
        let before = peak();
        group.all_reduce(&mut whole, ReduceOp::Sum).unwrap();
        group.reduce(&mut whole, ReduceOp::Max, 1).unwrap();
        group.reduce_scatter(&whole, &mut part, ReduceOp::Sum).unwrap();
        if group.options().algorithm.is_none() {
            group.all_gather(&part, &mut whole).unwrap();
            group.all_to_all(&whole[..LEN / 4], &mut part[..LEN / 4]).unwrap();
            let mut tensors: Vec<&mut [u8]> = whole.chunks_mut(50_000).collect();
            group.broadcast_coalesced(&mut tensors, 2).unwrap();
            match me.rank {
                0 => group.send(&whole, 1, 0).unwrap(),
                1 => _ = group.recv(&mut whole, 0, 0).unwrap(),
                _ => {}
            }
        }
        assert_eq!(part[LEN / 3 - 1], 9);
        assert!(peak() - before < 16, "{} MiB of scratch", peak() - before);
        group.close().unwrap();
    };
    job(3).run(body);
    for &algorithm in Algorithm::ALL {
        let job = Job::new(3).only("auto").label(algorithm);
        job.env("RANKWISE_ALGORITHM", algorithm.to_string()).run(body);
    }
}

#[test]
fn an_update_never_holds_a_whole_shard_of_reduced_gradients() {
    const LEN: usize = 6 << 20;
    job(2).run(|_| {
        let group = ProcessGroup::from_env().unwrap();
        let (gradients, mut weights) = (vec![1u64; LEN], vec![1u64; LEN]);
        let before = peak();
        let outcome = group.all_reduce_update(&gradients, &mut weights, ReduceOp::Sum, |piece| {
            let (gradients, weights) = piece.into_slices();
            weights.copy_from_slice(gradients);
            Ok(())
        });
        outcome.unwrap();
        assert_eq!((weights[0], weights[LEN - 1]), (2, 2));
        assert!(peak() - before < 12, "{} MiB of scratch", peak() - before);
        group.close().unwrap();
    });
}
