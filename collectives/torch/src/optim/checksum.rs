//! Tells whether ranks hold the same bytes, as fast as memory delivers them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use pyo3::prelude::*;
use rankwise_devices::simd::widest;

use super::cores;

/// What a thread takes at a time.
const BLOCK_BYTES: usize = 1 << 20;
/// A core gets more from memory on several streams than on one.
const STREAMS: usize = 4;
const LINE: usize = 64;

/// SplitMix64's finaliser.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// It is one-to-one, so a change in a single word always shows, and it depends on the order.
#[inline(always)]
fn absorb(lanes: &mut [u64; LINE / 8], line: &[u8; LINE]) {
    for (lane, word) in lanes.iter_mut().zip(line.as_chunks().0) {
        let sum = lane.wrapping_add(u64::from_le_bytes(*word));
        let spread = sum ^ sum >> 29;
        *lane = spread.wrapping_add(spread << 13);
    }
}

pub(super) fn of(bytes: &[u8], seed: u64) -> u64 {
    let lines = bytes.as_chunks::<LINE>().0;
    let len = lines.len() / STREAMS;
    let streams: [_; STREAMS] = std::array::from_fn(|it| &lines[it * len..][..len]);
    let lanes = widest(
        #[inline(always)]
        || {
            let mut lanes = [[1; LINE / 8]; STREAMS];
            for at in 0..len {
                for (lanes, stream) in lanes.iter_mut().zip(streams) {
                    absorb(lanes, &stream[at]);
                }
            }
            lanes
        },
    );
    let rest = bytes[STREAMS * len * LINE..].iter().map(|&byte| byte.into());
    lanes.into_iter().flatten().chain(rest).fold(mix(seed), |sum, word| mix(sum ^ word))
}

/// Each span is the address and the length of bytes that the caller leaves alone meanwhile.
#[pyfunction]
pub(super) fn checksums(py: Python<'_>, spans: Vec<(usize, usize)>, threads: usize) -> Vec<u64> {
    let blocks = Vec::from_iter(spans.iter().enumerate().flat_map(|(index, &(_, len))| {
        (0..len).step_by(BLOCK_BYTES).map(move |start| (index, start))
    }));
    let sums = Vec::from_iter(spans.iter().map(|_| AtomicU64::new(0)));
    let add = |block: usize| {
        let (index, start) = blocks[block];
        let (address, len) = spans[index];
        let first = ptr::with_exposed_provenance(address + start);
        // SAFETY: only this package makes spans, and it keeps to the above.
        let bytes = unsafe { slice::from_raw_parts(first, BLOCK_BYTES.min(len - start)) };
        sums[index].fetch_add(of(bytes, start as u64), Ordering::Relaxed);
    };
    py.detach(|| cores::share(blocks.len(), spans.iter().map(|it| it.1).sum(), threads, add));
    sums.into_iter().map(AtomicU64::into_inner).collect()
}
