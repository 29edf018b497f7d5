//! The one loop behind every reduction.

use std::ptr;

// The binary operations, as constants that a type can be generic over.
pub(super) const SUM: u8 = 0;
pub(super) const PRODUCT: u8 = 1;
pub(super) const MIN: u8 = 2;
pub(super) const MAX: u8 = 3;
pub(super) const AND: u8 = 4;
pub(super) const OR: u8 = 5;
pub(super) const XOR: u8 = 6;

/// The bytes of one vector of elements as they lie in memory.
pub(super) type Chunk = [u8; CHUNK];
const CHUNK: usize = 32;
/// How far ahead sources are fetched. A kernel with much arithmetic leaves the CPU too little room
/// to find its next misses by itself.
const PREFETCH_BYTES: usize = 2048;

/// What turns a sum into its result.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    /// For floats only.
    Multiply(f64),
    /// By at least 1.
    Divide(u64),
}

/// A chunk's elements in the form in which they accumulate.
///
/// The methods are unsafe because they may use instructions that the CPU must have. They are
/// `#[inline(always)]`, so that they are compiled with the features of the kernel that calls them.
pub(super) trait Lanes: Copy {
    /// Bytes an element takes in memory.
    const ELEMENT: usize;

    unsafe fn widen(chunk: Chunk) -> Self;
    unsafe fn combine<const OP: u8>(self, other: Self) -> Self;
    unsafe fn scale(self, scaling: Scaling) -> Self;
    /// Makes NaN canonical, for lanes whose `narrow` does not.
    #[inline(always)]
    unsafe fn canonicalise(_block: &mut [Self]) {}
    /// Rounds to nearest even.
    unsafe fn narrow(self) -> Chunk;
}

/// Takes sources, targets and bytes, under the contract of `Reducer::fold_raw`.
pub(super) type Kernel = unsafe fn(&[*const u8], &[*mut u8], usize, &Scaling);

/// The body of every [`Kernel`].
#[inline(always)]
pub(super) unsafe fn fold<L: Lanes, const OP: u8, const SCALED: bool>(
    sources: &[*const u8],
    targets: &[*mut u8],
    bytes: usize,
    scaling: &Scaling,
) {
    let Some((&first, rest)) = sources.split_first() else { return };
    let scaling = SCALED.then_some(*scaling);
    let mut pass = Pass { first, rest, targets, done: 0, bytes, scaling };
    // SAFETY: the caller's contract. Every width used is a whole number of elements.
    unsafe {
        if L::ELEMENT == 2 && OP == SUM {
            match (rest, targets) {
                (&[second], &[one]) => pass.advance_pair::<L, OP>(second, &[one]),
                (&[second], &[one, two]) => pass.advance_pair::<L, OP>(second, &[one, two]),
                _ => {}
            }
        }
        pass.advance::<L, OP, 4>(CHUNK);
        pass.advance::<L, OP, 1>(CHUNK);
        pass.advance::<L, OP, 1>(L::ELEMENT.max(8));
        if L::ELEMENT < 8 {
            pass.advance::<L, OP, 1>(L::ELEMENT);
        }
    }
}

struct Pass<'a> {
    first: *const u8,
    rest: &'a [*const u8],
    targets: &'a [*mut u8],
    done: usize,
    bytes: usize,
    scaling: Option<Scaling>,
}

impl Pass<'_> {
    /// The long blocks of a fold of two sources, as straight-line code. Widening and rounding keep
    /// the CPU so busy that the loops over sources and targets would add a sixth.
    #[inline(always)]
    unsafe fn advance_pair<L: Lanes, const OP: u8>(
        &mut self,
        second: *const u8,
        targets: &[*mut u8],
    ) {
        let mut pair = Pass { rest: &[second], targets, ..*self };
        // SAFETY: the same operands, held where the compiler can count them.
        unsafe { pair.advance::<L, OP, 4>(CHUNK) };
        self.done = pair.done;
    }

    /// Folds blocks of `N` vectors, each filled with `width` bytes, for as long as one fits.
    ///
    /// A block is read from all sources before any of it is written, so a target may be a source.
    #[inline(always)]
    unsafe fn advance<L: Lanes, const OP: u8, const N: usize>(&mut self, width: usize) {
        while self.bytes - self.done >= N * width {
            // SAFETY: the block lies within `bytes`, and `width` is at most a chunk.
            unsafe {
                let ahead = self.done + PREFETCH_BYTES;
                let prefetch = |source: *const u8| {
                    if N > 1 && ahead < self.bytes {
                        (0..N * width)
                            .step_by(64)
                            .for_each(|line| prefetch(source.wrapping_add(ahead + line)));
                    }
                };
                prefetch(self.first);
                let mut block = [L::widen([0; CHUNK]); N];
                for (i, lanes) in block.iter_mut().enumerate() {
                    *lanes = load(self.first.add(self.done + i * width), width);
                }
                for source in self.rest {
                    keep_loop_rolled();
                    prefetch(*source);
                    for (i, lanes) in block.iter_mut().enumerate() {
                        *lanes =
                            lanes.combine::<OP>(load(source.add(self.done + i * width), width));
                    }
                }
                if let Some(scaling) = self.scaling {
                    for lanes in &mut block {
                        *lanes = lanes.scale(scaling);
                    }
                }
                L::canonicalise(&mut block);
                let mut results = [[0; CHUNK]; N];
                for (result, lanes) in results.iter_mut().zip(block) {
                    *result = lanes.narrow();
                }
                for target in self.targets {
                    keep_loop_rolled();
                    for (i, result) in results.iter().enumerate() {
                        let place = target.add(self.done + i * width);
                        ptr::copy_nonoverlapping(result.as_ptr(), place, width);
                    }
                }
            }
            self.done += N * width;
        }
    }
}

/// The loops over sources and targets mostly run once or twice. Unrolled, they take longer to
/// enter than to run, and the kernels grow several times over.
#[inline(always)]
fn keep_loop_rolled() {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

#[inline(always)]
unsafe fn load<L: Lanes>(source: *const u8, width: usize) -> L {
    let mut chunk = [0; CHUNK];
    // SAFETY: the caller gives `width` readable bytes, at most a chunk, and a CPU that suits `L`.
    unsafe {
        ptr::copy_nonoverlapping(source, chunk.as_mut_ptr(), width);
        L::widen(chunk)
    }
}

/// An instruction set: how it holds each float type, and how a kernel is compiled for it.
pub(super) trait Target {
    type F16: Lanes;
    type BF16: Lanes;
    type F32: Lanes;
    type F64: Lanes;

    fn kernel<L: Lanes, const OP: u8, const SCALED: bool>() -> Kernel;
}
