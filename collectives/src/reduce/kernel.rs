//! The one loop behind every reduction, and the table of its instances.

use std::ptr;

use rankwise_devices::{DType, bf16, f16};

use super::ReduceOp;
use super::portable::{Array, Flag};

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
        pass.advance::<L, OP, 1>(8);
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

/// Whatever the compiler may assume of every CPU that the build is for.
struct Baseline;

impl Target for Baseline {
    type F16 = Array<f16, 16>;
    type BF16 = Array<bf16, 16>;
    type F32 = Array<f32, 8>;
    type F64 = Array<f64, 4>;

    fn kernel<L: Lanes, const OP: u8, const SCALED: bool>() -> Kernel {
        fold::<L, OP, SCALED>
    }
}

/// The kernels of one reduction, fit to run on this CPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernels {
    pub(super) plain: Kernel,
    /// Present if the reduction ends with a [`Scaling`].
    pub(super) scaled: Option<Kernel>,
}

impl Kernels {
    #[inline]
    pub(super) fn fastest(dtype: DType, op: ReduceOp) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if super::avx2::is_available() {
            return Self::select::<super::avx2::Avx2>(dtype, op);
        }
        Self::portable(dtype, op)
    }

    pub(super) fn portable(dtype: DType, op: ReduceOp) -> Option<Self> {
        Self::select::<Baseline>(dtype, op)
    }

    #[inline]
    fn select<T: Target>(dtype: DType, op: ReduceOp) -> Option<Self> {
        match dtype {
            DType::F16 => Self::float::<T, T::F16>(op),
            DType::BF16 => Self::float::<T, T::BF16>(op),
            DType::F32 => Self::float::<T, T::F32>(op),
            DType::F64 => Self::float::<T, T::F64>(op),
            DType::I8 => Self::integer::<T, Array<i8, 32>, Array<u8, 32>>(op),
            DType::I16 => Self::integer::<T, Array<i16, 16>, Array<u16, 16>>(op),
            DType::I32 => Self::integer::<T, Array<i32, 8>, Array<u32, 8>>(op),
            DType::I64 => Self::integer::<T, Array<i64, 4>, Array<u64, 4>>(op),
            DType::U8 => Self::integer::<T, Array<u8, 32>, Array<u8, 32>>(op),
            DType::U16 => Self::integer::<T, Array<u16, 16>, Array<u16, 16>>(op),
            DType::U32 => Self::integer::<T, Array<u32, 8>, Array<u32, 8>>(op),
            DType::U64 => Self::integer::<T, Array<u64, 4>, Array<u64, 4>>(op),
            DType::Bool => Self::boolean::<T, Array<Flag, 32>>(op),
            _ => None,
        }
    }

    fn float<T: Target, L: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum => Self::plain::<T, L, SUM>(),
            ReduceOp::Avg | ReduceOp::ScaledSum(_) => Self::scaled_sum::<T, L, L>(),
            ReduceOp::Product => Self::plain::<T, L, PRODUCT>(),
            ReduceOp::Min => Self::plain::<T, L, MIN>(),
            ReduceOp::Max => Self::plain::<T, L, MAX>(),
            ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => return None,
        })
    }

    /// Types share a kernel wherever sign or width makes no difference.
    fn integer<T: Target, L: Lanes, Unsigned: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum => Self::plain::<T, Unsigned, SUM>(),
            ReduceOp::Avg => Self::scaled_sum::<T, Unsigned, L>(),
            ReduceOp::Product => Self::plain::<T, Unsigned, PRODUCT>(),
            ReduceOp::Min => Self::plain::<T, L, MIN>(),
            ReduceOp::Max => Self::plain::<T, L, MAX>(),
            ReduceOp::And => Self::plain::<T, Array<u8, 32>, AND>(),
            ReduceOp::Or => Self::plain::<T, Array<u8, 32>, OR>(),
            ReduceOp::Xor => Self::plain::<T, Array<u8, 32>, XOR>(),
            ReduceOp::ScaledSum(_) => return None,
        })
    }

    fn boolean<T: Target, L: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => Self::plain::<T, L, OR>(),
            ReduceOp::Product | ReduceOp::Min | ReduceOp::And => Self::plain::<T, L, AND>(),
            ReduceOp::Xor => Self::plain::<T, L, XOR>(),
            ReduceOp::Avg | ReduceOp::ScaledSum(_) => return None,
        })
    }

    fn plain<T: Target, L: Lanes, const OP: u8>() -> Self {
        Self { plain: T::kernel::<L, OP, false>(), scaled: None }
    }

    fn scaled_sum<T: Target, Plain: Lanes, Scaled: Lanes>() -> Self {
        let scaled = Some(T::kernel::<Scaled, SUM, true>());
        Self { plain: T::kernel::<Plain, SUM, false>(), scaled }
    }
}
