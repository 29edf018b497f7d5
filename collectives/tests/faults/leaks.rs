//! Long use leaves memory, threads and descriptors flat.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use rankwise_collectives::ProcessGroup;

use crate::chaos::step::Step;
use crate::common::*;
use rankwise_harness::{Job, Rank};

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug)]
struct Usage {
    heap_kib: usize,
    resident_kib: usize,
    segments: usize,
    threads: usize,
    descriptors: usize,
}

impl Usage {
    fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let field = |name| status.split(name).nth(1)?.split_whitespace().next()?.parse().ok();
        Self {
            resident_kib: field("VmRSS:").unwrap(),
            threads: field("Threads:").unwrap(),
            segments: fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            heap_kib: HEAP.0.load(Relaxed) / 1024,
        }
    }

    /// The least of several looks, since a connection or a thread may be just ending.
    fn settled(me: &Rank, point: &str) -> Self {
        me.meet(point, 0..me.size);
        let look = |_| (std::thread::sleep(MOMENT), Self::now()).1;
        let usage = (0..4).map(look).min_by_key(|it| it.descriptors + it.threads + it.segments);
        me.meet(&format!("{point} measured"), 0..me.size);
        usage.unwrap()
    }
}

/// Calls `round` `count` times, and compares the end with the state after the first fifth.
fn assert_flat(what: &str, count: u64, round: impl Fn(&Rank, &ProcessGroup, u64)) {
    let body = |me: &Rank| {
        let world = join(me);
        (0..count / 5).for_each(|number| round(me, &world, number));
        let before = Usage::settled(me, "warm");
        (count / 5..count).for_each(|number| round(me, &world, number));
        let after = Usage::settled(me, "done");
        let report = format!("{before:?}\n  to {after:?}");
        // The bounded queues of notices may still be filling, and the allocator keeps freed scratch.
        assert!(after.heap_kib <= before.heap_kib + 512, "{report}");
        assert!(after.resident_kib <= before.resident_kib + (32 << 10), "{report}");
        assert!(after.threads <= before.threads && after.segments <= before.segments, "{report}");
        assert!(after.descriptors <= before.descriptors, "{report}");
        me.post(
            "report",
            format!("{count} {what}, {:?}:\nfrom {report}", world.options().transport),
        );
    };
    let mut job = Job::new(3).limit(Duration::from_secs(3600));
    if rankwise_harness::is_over_fabric() {
        // glibc would keep a closed endpoint's pools, of 16 MiB each, in its threads' arenas.
        job = job.env("MALLOC_MMAP_THRESHOLD_", (4 << 20).to_string());
    }
    job.run_and_check(body, |board| println!("{}", board.read("report")));
}

#[test]
fn over_many_mixed_operations() {
    assert_flat("operations", setting("SOAK_OPERATIONS", 10_000), |me, world, number| {
        let mut step = Step::random(&mut Rng::with_seed(number), me.size, 11);
        step.asynchronous = (number + me.rank as u64).is_multiple_of(4);
        step.perform(world, None).unwrap();
    });
}

#[test]
fn over_many_groups_made_and_dropped() {
    assert_flat("groups", setting("SOAK_GROUPS", 150), |me, world, number| {
        let mut group = match number % 5 {
            0 => ProcessGroup::from_env().unwrap(),
            _ => world.split(0, (me.rank as i64 + number as i64) % 3).unwrap(),
        };
        if number % 5 == 1 {
            world.barrier().unwrap();
            group = group.shrink(LONG).unwrap();
        }
        let mut shared = group.shared_buffer(1 << 12).unwrap();
        let mut random = Rng::with_seed(number);
        for asynchronous in [false, true, false, true] {
            let step = Step { asynchronous, ..Step::random(&mut random, me.size, 12) };
            step.perform(&group, Some(&mut shared)).unwrap();
        }
    });
}
