//! Segments that run side by side, and the pipeline that keeps several such batches under way.
//!
//! A link is full only while its rate times its round trip is on the way. So a group has one batch
//! under way for each 0.5 ms of its longest round trip, from 2 to 64, and four times as many in a
//! compressed sum, up to the same 64. That suits 4 Gbit/s up to a round trip of 64 ms. Each further
//! batch may use 3 MiB of scratch memory. `reduce` and `all_reduce_update` still wait for a round
//! trip after every few pieces.

use std::ops::Range;

use super::emitter::Emitter;
use super::tuning::most_splits;
use crate::cut::Cut;

/// An operation's segments, in batches.
#[derive(Clone, Copy)]
pub(super) struct Batches {
    pub(super) count: usize,
    cut: Cut,
}

impl Batches {
    pub(super) fn new(segments: usize, count: usize) -> Self {
        Self { count, cut: Cut::new(0..segments, count, 1) }
    }

    /// None beyond the last batch.
    pub(super) fn segments(&self, batch: usize) -> Range<usize> {
        self.cut.share(batch)
    }
}

/// Into how many to split each of `segments`, whose messages have `len` bytes, so that every leader
/// has a segment in each bank.
pub(super) fn splits(e: &Emitter, segments: usize, len: usize) -> usize {
    match e.nodes.leaders {
        1 => 1,
        leaders => (2 * leaders).div_ceil(segments).min(most_splits(e.piece, len)),
    }
}

/// Calls `turn(e, round)` in each batch for each round in `0..=rounds`, a [depth](super::Depth) of batches at a time. A
/// turn uses what the batch's previous turn received, then starts new transfers; the last starts
/// none. While one batch's turn waits, the others' transfers keep the link busy.
pub(super) fn pipeline<'a>(
    e: &mut Emitter<'a>,
    segments: usize,
    rounds: usize,
    mut turn: impl FnMut(&mut Emitter<'a>, usize),
) {
    let count = segments.div_ceil(e.nodes.longest_batch()).next_multiple_of(2).min(segments);
    let (batches, depth) = (Batches::new(segments, count), e.depth.batches());
    let mut turn = |batch, round| {
        e.enter(batch, batches.segments(batch));
        turn(e, round);
    };
    for first in (0..count).step_by(depth) {
        for round in 0..rounds {
            for batch in first..count.min(first + depth) {
                if round == 0 && batch >= depth {
                    turn(batch - depth, rounds);
                }
                turn(batch, round);
            }
        }
    }
    for batch in count.saturating_sub(depth)..count {
        turn(batch, rounds);
    }
}
