//! What the closure of an all-reduce with an update sees: shards, and the pieces of one.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use rankwise_devices::{DType, Element};

use crate::cut::Cut;

/// Why an update gave up. Its text reaches every rank.
pub type UpdateError = Box<dyn std::error::Error + Send + Sync>;

/// The elements that `rank` owns when `size` ranks share `len` of them.
///
/// Shards follow each other in rank order. The first `len % size` have `len / size + 1` elements,
/// and the others `len / size`. Nothing else has a say, and no release will change it. A rank that
/// is out of range owns nothing.
///
/// ```
/// use rankwise_collectives::shard;
///
/// assert_eq!([0, 1, 2].map(|rank| shard(11, rank, 3)), [0..4, 4..8, 8..11]);
/// ```
#[inline]
pub fn shard(len: usize, rank: usize, size: usize) -> Range<usize> {
    if rank < size { Cut::new(0..len, size, 1).share(rank) } else { len..len }
}

/// Some of the elements that this rank owns: their reduced gradients, and their weights.
///
/// `G` and `W` are the [elements](crate::Buffer::Element) of the two buffers.
pub struct Piece<'a, G, W> {
    pub(crate) bytes: Bytes<'a>,
    pub(crate) elements: PhantomData<fn() -> (G, W)>,
}

/// A [`Piece`] as the engine knows it.
pub(crate) struct Bytes<'a> {
    pub(crate) range: Range<usize>,
    pub(crate) shard_start: usize,
    pub(crate) dtypes: [DType; 2],
    /// Aligned, and valid elements.
    pub(crate) gradients: &'a [u8],
    /// Valid elements, inside [`ViewMut::write`](crate::ViewMut::write).
    pub(crate) weights: &'a mut [u8],
}

impl<'a, G, W> Piece<'a, G, W> {
    /// Its place in the whole buffers, in elements. It is never empty.
    pub fn range(&self) -> Range<usize> {
        self.bytes.range.clone()
    }

    /// Its place in this rank's [`shard`], and so in any state that is kept for the shard alone.
    pub fn range_in_shard(&self) -> Range<usize> {
        let Bytes { range, shard_start, .. } = &self.bytes;
        range.start - shard_start..range.end - shard_start
    }

    /// The gradients and the weights as bytes, for buffers whose dtype is known only at run time.
    /// The gradients are aligned for their dtype, and the weights are if their buffer is.
    pub fn into_bytes(self) -> (&'a [u8], &'a mut [u8]) {
        (self.bytes.gradients, self.bytes.weights)
    }
}

impl<'a, G: Element, W: Element> Piece<'a, G, W> {
    /// The gradients and the weights.
    ///
    /// # Panics
    /// If a [`Buffer`](crate::Buffer) of your own gave a view of other elements than it declares.
    #[allow(unsafe_code)]
    pub fn into_slices(self) -> (&'a [G], &'a mut [W]) {
        let Bytes { dtypes, gradients, weights, .. } = self.bytes;
        assert_eq!(dtypes, [G::DTYPE, W::DTYPE], "a buffer's view is not of its `Element`");
        let (from, into) = (gradients.as_ptr().cast::<G>(), weights.as_mut_ptr().cast::<W>());
        assert!(from.is_aligned() && into.is_aligned(), "a buffer's view is not aligned");
        // SAFETY: the same memory under the same borrows. It is aligned, and holds valid elements
        // of these dtypes, which have no padding.
        unsafe {
            (
                std::slice::from_raw_parts(from, gradients.len() / size_of::<G>()),
                std::slice::from_raw_parts_mut(into, weights.len() / size_of::<W>()),
            )
        }
    }
}

impl<G, W> fmt::Debug for Piece<'_, G, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bytes { range, dtypes: [gradients, weights], .. } = &self.bytes;
        write!(f, "Piece({range:?} of {gradients} gradients and {weights} weights)")
    }
}
