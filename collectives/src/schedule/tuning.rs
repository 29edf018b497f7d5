//! Sizes and limits, and the layout of scratch memory. All ranks must agree on every value here.

use std::time::Duration;

use super::elements::Elements;
use crate::reduce::BLOCK;

const KIB: usize = 1024;

/// The usual length of a message in a long operation. A piece should still be in the cache when
/// it has been received, reduced and sent on.
pub(crate) const PIECE_BYTES: usize = 256 * KIB;

/// Pieces in a segment of the halving family, whose messages shrink by half each round.
const HALVING_SEGMENT_PIECES: usize = 4;

/// A pipelined tree makes its pieces no smaller than this.
const MIN_TREE_PIECE_BYTES: usize = 16 * KIB;

/// How many bytes could be sent in the time that starting a message takes.
const MESSAGE_WORTH_BYTES: usize = 8 * KIB;

/// The most ranks of a host that lead segments. Each has connections of its own to other hosts.
pub(crate) const MAX_LEADERS: usize = 8;

/// The most bytes of a segment's sums that the ranks of a host combine at a time.
pub(super) const TEAM_PIECE_BYTES: usize = 128 * KIB;

/// The most transfers that a rank has pending at the least depth. Schedules need one more than there are leaders, and
/// any beyond that only add overlap.
pub(crate) const WINDOW: usize = 32;

/// The largest group. A segment holds an element for each rank, however small the pieces are.
pub(crate) const MAX_RANKS: usize = 65_536;

/// The largest piece that the layout below has room for.
pub(crate) const MAX_PIECE_BYTES: usize = 512 * KIB;

/// Cutting each part on the boundaries of 8-byte elements can make a segment this much longer than
/// planned. Segments of longer elements are planned shorter.
const ROUNDING_BYTES: usize = MAX_RANKS * 8;
const MAX_HALVING_SEGMENT_BYTES: usize = 2 * MAX_PIECE_BYTES;

/// Scratch memory is two banks, a spare slot, and then the banks of a greater depth. A bank is three slots for a ring, or two
/// halves for halving. The spare slot holds a piece, or a team's piece of each segment in a batch
/// and one that arrives.
pub(crate) const SCRATCH_BYTES: usize = SPARE_SLOT + (MAX_LEADERS + 1) * TEAM_PIECE_BYTES;
pub(super) const SPARE_SLOT: usize = 2 * BANK_BYTES;
pub(super) const BANK_BYTES: usize = 3 * SLOT_BYTES;
pub(super) const SLOT_BYTES: usize = MAX_PIECE_BYTES + ROUNDING_BYTES;

const _: () = assert!(2 * (MAX_HALVING_SEGMENT_BYTES + ROUNDING_BYTES) <= BANK_BYTES);
const _: () = assert!(SPARE_SLOT + MAX_PIECE_BYTES <= SCRATCH_BYTES);
const _: () = assert!(is_valid_piece(PIECE_BYTES) && WINDOW > MAX_LEADERS);

pub(crate) const fn is_valid_piece(bytes: usize) -> bool {
    bytes > 0 && bytes.is_multiple_of(8) && bytes <= MAX_PIECE_BYTES
}

/// A compressed sum works in these two stretches of scratch memory, each for a host's slices as
/// `f32`. Its encoded slices lie this far into each bank.
pub(super) const COMPRESSED_WORK: [usize; 2] = [0, BANK_BYTES];
pub(super) const COMPRESSED_SLOTS: usize = COMPRESSED_SEGMENT_VALUES * size_of::<f32>() / 2;
const COMPRESSED_SEGMENT_VALUES: usize = 256 * KIB;

/// The most hosts times ranks on the widest one in a compressed sum, whose segments have a slice for each.
pub(crate) const MAX_COMPRESSED_RANKS: usize = 16_384;

// A segment's values are in a bank twice, at two bytes each or less.
const _: () = assert!(COMPRESSED_SLOTS + 4 * COMPRESSED_SEGMENT_VALUES <= BANK_BYTES);

/// The values in each of a compressed segment's `slices`: whole blocks, if there is room for one.
pub(super) fn compressed_slice(piece: usize, slices: usize) -> usize {
    let values = (piece.min(COMPRESSED_SEGMENT_VALUES) / slices).max(1);
    if values < BLOCK { values } else { values / BLOCK * BLOCK }
}

/// How many batches are under way at a time. It changes the order of transfers, and never a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Depth(u8);

impl Depth {
    pub(crate) const LEAST: Self = Self(2);
    const MOST: Self = Self(64);
    /// How much of a round trip one piece covers, on a link of 4 Gbit/s.
    const PIECE_TIME: Duration = Duration::from_micros(500);

    /// What keeps a link with this round trip full.
    pub(crate) fn of_link(round_trip: Duration) -> Self {
        Self::of(
            (round_trip.as_micros() / Self::PIECE_TIME.as_micros()).try_into().unwrap_or(u8::MAX),
        )
    }

    pub(crate) fn of(batches: u8) -> Self {
        Self(batches.clamp(Self::LEAST.0, Self::MOST.0))
    }

    /// For messages that are a fraction of a piece.
    pub(super) fn compressed(self) -> Self {
        Self::of(self.0.saturating_mul(4))
    }

    #[inline]
    pub(crate) fn batches(self) -> usize {
        self.0.into()
    }

    /// The most transfers that a rank has pending.
    #[inline]
    pub(crate) fn window(self) -> usize {
        WINDOW / 2 * self.batches()
    }

    #[inline]
    pub(crate) fn scratch_bytes(self) -> usize {
        SCRATCH_BYTES + (self.batches() - 2) * BANK_BYTES
    }

    /// Where the bank of the batch with this number starts in scratch memory.
    pub(super) fn bank(self, batch: usize) -> usize {
        match batch % self.batches() {
            bank @ 0..2 => bank * BANK_BYTES,
            bank => SCRATCH_BYTES + (bank - 2) * BANK_BYTES,
        }
    }
}

/// How many segments of at most `limit` bytes to cut `len` into. Unless they would be small, the
/// number is even, which keeps both banks busy to the end.
pub(super) fn segment_count(len: usize, limit: usize) -> usize {
    if len <= limit / 2 { 1 } else { len.div_ceil(limit).next_multiple_of(2) }
}

/// Into how many a message of `len` bytes may be split, so that more ranks lead some of it.
pub(super) fn most_splits(piece: usize, len: usize) -> usize {
    (len / piece.div_ceil(4)).max(1)
}

pub(super) fn halving_segment_bytes(piece: usize, nodes: usize, elements: Elements) -> usize {
    let room = MAX_HALVING_SEGMENT_BYTES / elements.growth() / elements.size.div_ceil(8);
    (piece * nodes.min(HALVING_SEGMENT_PIECES)).min(room)
}

/// The piece for a tree that takes `lag` pieces' time to fill. Small pieces fill it sooner but
/// start more messages, and the sum of the two costs is least at their geometric mean.
pub(super) fn tree_piece_bytes(piece: usize, len: usize, lag: usize) -> usize {
    if lag == 0 || len <= MIN_TREE_PIECE_BYTES {
        return piece;
    }
    let best = (len / lag).saturating_mul(MESSAGE_WORTH_BYTES).isqrt();
    best.next_multiple_of(64).max(MIN_TREE_PIECE_BYTES).min(piece)
}

/// The piece for a fold, which holds one from every rank in a bank.
pub(super) fn fold_piece_bytes(piece: usize, ranks: usize, element_size: usize) -> usize {
    let unit = element_size.max(8);
    if piece * ranks <= BANK_BYTES { piece } else { BANK_BYTES / ranks / unit * unit }
}

/// Whether a pairwise reduction sends whole tensors in one round rather than blocks in two.
pub(super) fn folds_whole(piece: usize, len: usize, ranks: usize) -> bool {
    ranks <= 8 && len <= piece && len * (ranks - 1) <= piece / 8
}

/// Whether a halving all-gather goes through scratch memory to have one message a round. In place,
/// it has one for each run of adjacent parts: at most two, unless hosts' ranks are `interleaved`.
pub(super) fn packs_parts(piece: usize, total: usize, ranks: usize, interleaved: bool) -> bool {
    ranks > 3 && total <= if interleaved { 8 * piece } else { piece / 4 }
}
