//! Allocators, alone and stacked.

use std::sync::{Arc, Mutex};
use std::{fs, thread};

use proptest::prelude::*;
use rankwise_devices::{
    Allocator, Block, CachingAllocator, DType, Device, DeviceId, Error, SystemAllocator, Tensor,
    TrackingAllocator,
};

fn tracking() -> TrackingAllocator {
    TrackingAllocator::new(Arc::new(SystemAllocator))
}

fn cached(inner: TrackingAllocator, cap: usize) -> (CachingAllocator, Arc<TrackingAllocator>) {
    let inner = Arc::new(inner);
    (CachingAllocator::new(inner.clone(), cap), inner)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_cache_gives_sound_blocks_and_keeps_its_cap(
        cap in 0..20_000usize,
        calls in prop::collection::vec((0..6000usize, 0..13u32, any::<Option<prop::sample::Index>>()), 0..40),
    ) {
        let (cache, system) = cached(tracking(), cap);
        let mut live: Vec<Block> = Vec::new();
        for (bytes, power, freed) in calls {
            let block = cache.allocate(bytes, 1 << power).unwrap();
            prop_assert!((bytes..=bytes + bytes / 8 + 64).contains(&block.len()));
            prop_assert_eq!(block.address() % (1 << power), 0);
            let apart = |a: &Block, b: &Block| a.address() + a.len().max(1) <= b.address();
            prop_assert!(live.iter().all(|other| apart(other, &block) || apart(&block, other)));
            live.push(block);
            if let Some(freed) = freed {
                cache.free(live.swap_remove(freed.index(live.len())));
            }
            prop_assert!(cache.cached_bytes() <= cap);
            let out: usize = live.iter().map(Block::len).sum();
            prop_assert_eq!(system.stats().live_bytes, out + cache.cached_bytes());
        }
        live.into_iter().for_each(|block| cache.free(block));
        drop(cache);
        prop_assert_eq!(system.leaks(), []);
    }
}

#[test]
fn bad_requests_are_errors() {
    let all: [&dyn Allocator; 3] =
        [&SystemAllocator, &tracking(), &cached(tracking(), usize::MAX).0];
    for allocator in all {
        for alignment in [0, 3, 96] {
            assert_eq!(
                allocator.allocate(8, alignment).unwrap_err(),
                Error::BadAlignment { alignment }
            );
        }
        for (bytes, alignment) in [(usize::MAX, 1), (1 << 60, 64), (1, 1 << 63), (1, 1 << 60)] {
            assert!(allocator.allocate(bytes, alignment).unwrap_err().is_out_of_memory());
        }
    }
    let error = Tensor::zeros(&Device::cpu(), DType::F32, &[1 << 30, 1 << 28]).unwrap_err();
    assert!(
        error.to_string().starts_with("out of memory on cpu: cannot allocate 1152921504606846976")
    );
}

#[test]
fn large_blocks_ask_for_huge_pages() {
    let block = SystemAllocator.allocate(8 << 20, 64).unwrap();
    assert_eq!(block.address() % (2 << 20), 0);
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let start = format!("{:x}-", block.address());
    let mut lines = maps.lines().skip_while(|line| !line.starts_with(&start));
    let advised =
        lines.find(|line| line.starts_with("VmFlags")).is_some_and(|line| line.contains(" hg"));
    assert_eq!(advised, fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap());
}

#[test]
fn a_cache_reuses_blocks_evicts_the_oldest_and_yields_when_memory_is_short() {
    let (cache, system) = cached(tracking().with_limit(8192), 3072);
    let blocks = [1024, 2048, 512].map(|bytes| cache.allocate(bytes, 8).unwrap());
    let second = blocks[1].address();
    blocks.into_iter().for_each(|block| cache.free(block));
    assert_eq!(cache.cached_bytes(), 2560);
    let again = cache.allocate(2000, 8).unwrap();
    assert_eq!((again.address(), system.stats().allocations), (second, 3));
    cache.free(again);

    cache.free(cache.allocate(8192, 8).unwrap());
    assert_eq!((cache.cached_bytes(), system.stats().live_bytes), (0, 0));
    assert!(cache.allocate(8193, 8).unwrap_err().to_string().contains("the limit is 8192"));
}

#[test]
fn a_cache_fills_a_cap_that_lies_between_two_size_classes() {
    let (cache, _) = cached(tracking(), 17 << 10);
    let blocks = [(); 17].map(|()| cache.allocate(1024, 8).unwrap());
    blocks.into_iter().for_each(|block| cache.free(block));
    assert_eq!(cache.cached_bytes(), 17 << 10);
}

#[test]
fn a_block_is_reused_even_if_memory_was_too_short_to_round_it_up() {
    for limit in [1001, 1100] {
        let (cache, inner) = cached(tracking().with_limit(limit), 4096);
        cache.free(cache.allocate(500, 1).unwrap());
        (0..3).for_each(|_| cache.free(cache.allocate(1000, 1).unwrap()));
        assert_eq!(inner.stats().allocations, 2);
        assert!(cache.allocate(1001, 1).map(|block| cache.free(block)).is_ok());
    }
}

#[test]
fn reused_memory_is_cleared_where_that_matters() {
    let (cache, system) = cached(tracking(), 4096);
    let device = Device::cpu().with_allocator(Arc::new(cache)).unwrap();
    drop(Tensor::from_slice(&device, &[7u8; 100], &[100]).unwrap());
    assert_eq!(
        Tensor::zeros(&device, DType::I32, &[25]).unwrap().to_vec::<i32>().unwrap(),
        [0; 25]
    );
    drop(Tensor::from_slice(&device, &[7u8; 100], &[100]).unwrap());
    let flags = Tensor::for_overwrite(&device, DType::Bool, &[100]).unwrap();
    assert_eq!(flags.as_ref().bytes().unwrap(), [0; 100]);
    assert_eq!(system.stats().allocations, 1);
}

#[test]
fn a_tensor_refuses_a_block_that_is_too_small() {
    #[derive(Debug)]
    struct Stingy;
    impl Allocator for Stingy {
        fn device(&self) -> DeviceId {
            DeviceId::Cpu
        }
        fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block, Error> {
            SystemAllocator.allocate(bytes / 2, alignment)
        }
        fn free(&self, _: Block) {}
    }
    let device = Device::cpu().with_allocator(Arc::new(Stingy)).unwrap();
    let error = Tensor::zeros(&device, DType::U8, &[64]).unwrap_err();
    assert!(error.to_string().contains("the allocator gave Block(32 bytes"), "{error}");
}

#[test]
fn tracking_adds_up_across_threads() {
    let tracker = Arc::new(tracking());
    let device = Device::cpu().with_allocator(tracker.clone()).unwrap();
    let barrier = std::sync::Barrier::new(4);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..500).for_each(|len| drop(Tensor::zeros(&device, DType::U8, &[len]).unwrap()));
                let _held = Tensor::zeros(&device, DType::F32, &[250]).unwrap();
                barrier.wait();
            });
        }
    });
    let stats = tracker.stats();
    assert_eq!((stats.live_bytes, stats.peak_bytes), (0, 4000));
    assert_eq!((stats.allocations, stats.frees, tracker.leaks().len()), (2004, 2004, 0));
}

#[test]
fn tracking_logs_calls_and_lists_leaks() {
    struct Lines(Mutex<Vec<String>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Info);

    let tracker = tracking().with_logging(log::Level::Info);
    tracker.free(tracker.allocate(11, 2).unwrap());
    tracker.free(SystemAllocator.allocate(12, 1).unwrap());
    // These are dropped, so they probably share an address, but each is a leak.
    (0..3).for_each(|_| drop(tracker.allocate(13, 1).unwrap()));
    let leaks = Vec::from_iter(tracker.leaks().iter().map(|leak| (leak.number, leak.bytes)));
    assert_eq!((leaks, tracker.stats().foreign_frees), (vec![(1, 13), (2, 13), (3, 13)], 1));
    drop(tracker);

    let lines = LINES.0.lock().unwrap().join("\n");
    for expected in
        ["allocate(11, 2)", "free(Block(11 bytes", "did not give it out", "3 blocks with 39 bytes"]
    {
        assert!(lines.contains(expected), "{lines}");
    }
}
