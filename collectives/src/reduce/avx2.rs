//! Float lanes for x86-64 with AVX2 and F16C. They give the same bits as the portable ones.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::kernel::{self, Chunk, Kernel, Lanes, MAX, MIN, PRODUCT, SUM, Scaling, Target};
use super::portable::{NAN_32, NAN_64};

/// Its kernels may run only if [`has_avx2`](super::vectors::has_avx2).
pub(super) struct Avx2;

impl Target for Avx2 {
    type F16 = F16x16;
    type BF16 = Bf16x16;
    type F32 = F32x8;
    type F64 = F64x4;

    fn kernel<L: Lanes, const OP: u8, const SCALED: bool>() -> Kernel {
        fold::<L, OP, SCALED>
    }
}

// Never inlined, so that other crates share these copies and compile none of their own.
#[inline(never)]
#[target_feature(enable = "avx2,f16c")]
unsafe fn fold<L: Lanes, const OP: u8, const SCALED: bool>(
    sources: &[*const u8],
    targets: &[*mut u8],
    bytes: usize,
    scaling: &Scaling,
) {
    // SAFETY: the caller's contract, passed on.
    unsafe { kernel::fold::<L, OP, SCALED>(sources, targets, bytes, scaling) }
}

macro_rules! native_lanes {
    ($name:ident($vector:ty) of $float:ty, $nan:expr;
     $add:ident $mul:ident $div:ident $min:ident $max:ident
     $and:ident $or:ident $compare:ident $blend:ident $splat:ident) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name($vector);

        impl $name {
            #[inline(always)]
            unsafe fn canonical(self) -> $vector {
                // SAFETY: the caller has AVX2.
                unsafe { $blend(self.0, $splat($nan), $compare::<_CMP_UNORD_Q>(self.0, self.0)) }
            }
        }

        impl Lanes for $name {
            const ELEMENT: usize = size_of::<$float>();

            #[inline(always)]
            unsafe fn widen(chunk: Chunk) -> Self {
                // SAFETY: any bytes are a vector.
                Self(unsafe { transmute::<Chunk, $vector>(chunk) })
            }

            #[inline(always)]
            unsafe fn combine<const OP: u8>(self, other: Self) -> Self {
                let (a, b) = (self.0, other.0);
                // Given two zeros or a NaN, min and max return their second operand. So both orders
                // are merged: or keeps a sign bit and a NaN, and `and` drops the sign bit.
                // SAFETY: the caller has AVX2.
                Self(unsafe {
                    match OP {
                        SUM => $add(a, b),
                        PRODUCT => $mul(a, b),
                        MIN => $or($min(a, b), $min(b, a)),
                        MAX => $or($and($max(a, b), $max(b, a)), $compare::<_CMP_UNORD_Q>(a, b)),
                        _ => unreachable!("floats have no bitwise kernels"),
                    }
                })
            }

            #[inline(always)]
            unsafe fn scale(self, scaling: Scaling) -> Self {
                // SAFETY: the caller has AVX2.
                Self(unsafe {
                    match scaling {
                        Scaling::Multiply(by) => $mul(self.0, $splat(by as $float)),
                        Scaling::Divide(by) => $div(self.0, $splat(by as $float)),
                    }
                })
            }

            #[inline(always)]
            unsafe fn narrow(self) -> Chunk {
                // SAFETY: the caller has AVX2, and a vector is plain bytes.
                unsafe { transmute::<$vector, Chunk>(self.canonical()) }
            }
        }
    };
}

native_lanes! {
    F32x8(__m256) of f32, NAN_32;
    _mm256_add_ps _mm256_mul_ps _mm256_div_ps _mm256_min_ps _mm256_max_ps
    _mm256_and_ps _mm256_or_ps _mm256_cmp_ps _mm256_blendv_ps _mm256_set1_ps
}

native_lanes! {
    F64x4(__m256d) of f64, NAN_64;
    _mm256_add_pd _mm256_mul_pd _mm256_div_pd _mm256_min_pd _mm256_max_pd
    _mm256_and_pd _mm256_or_pd _mm256_cmp_pd _mm256_blendv_pd _mm256_set1_pd
}

/// The arithmetic of sixteen 16-bit floats, held as two vectors of `f32`.
macro_rules! paired_arithmetic {
    () => {
        const ELEMENT: usize = 2;

        #[inline(always)]
        unsafe fn combine<const OP: u8>(self, other: Self) -> Self {
            // SAFETY: the caller has AVX2.
            unsafe { Self(self.0.combine::<OP>(other.0), self.1.combine::<OP>(other.1)) }
        }

        #[inline(always)]
        unsafe fn scale(self, scaling: Scaling) -> Self {
            // SAFETY: the caller has AVX2.
            unsafe { Self(self.0.scale(scaling), self.1.scale(scaling)) }
        }

        /// These kernels are short of arithmetic units and NaN is rare, so it pays to look first.
        #[inline(always)]
        unsafe fn canonicalise(block: &mut [Self]) {
            // SAFETY: the caller has AVX2.
            unsafe {
                let mut nans = _mm256_setzero_ps();
                for pair in &*block {
                    nans = _mm256_or_ps(nans, _mm256_cmp_ps::<_CMP_UNORD_Q>(pair.0.0, pair.1.0));
                }
                if _mm256_movemask_ps(nans) != 0 {
                    for pair in block {
                        *pair = Self(F32x8(pair.0.canonical()), F32x8(pair.1.canonical()));
                    }
                }
            }
        }
    };
}

/// The first eight elements, and the last eight.
#[derive(Clone, Copy)]
pub(super) struct F16x16(F32x8, F32x8);

impl Lanes for F16x16 {
    paired_arithmetic!();

    #[inline(always)]
    unsafe fn widen(chunk: Chunk) -> Self {
        // SAFETY: the caller has F16C, and any bytes are a vector.
        unsafe {
            let [low, high] = transmute::<Chunk, [__m128i; 2]>(chunk);
            Self(F32x8(_mm256_cvtph_ps(low)), F32x8(_mm256_cvtph_ps(high)))
        }
    }

    #[inline(always)]
    unsafe fn narrow(self) -> Chunk {
        // SAFETY: the caller has AVX2 and F16C, and a vector is plain bytes.
        unsafe {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0.0);
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.1.0);
            transmute::<__m256i, Chunk>(whole(_mm256_set_m128i(high, low)))
        }
    }
}

/// Keeps the compiler from storing a vector as two halves, which doubles the stores.
#[inline]
#[target_feature(enable = "avx2")]
fn whole(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(pure, nomem, nostack)) };
    vector
}

/// The even elements, and the odd ones. Unlike halves, these come apart without a shuffle.
#[derive(Clone, Copy)]
pub(super) struct Bf16x16(F32x8, F32x8);

impl Lanes for Bf16x16 {
    paired_arithmetic!();

    #[inline(always)]
    unsafe fn widen(chunk: Chunk) -> Self {
        // SAFETY: the caller has AVX2, and any bytes are a vector.
        unsafe {
            let pairs = transmute::<Chunk, __m256i>(chunk);
            let even = _mm256_slli_epi32::<16>(pairs);
            let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
            Self(F32x8(_mm256_castsi256_ps(even)), F32x8(_mm256_castsi256_ps(odd)))
        }
    }

    #[inline(always)]
    unsafe fn narrow(self) -> Chunk {
        const ODD: i32 = 0b1010_1010;
        // SAFETY: the caller has AVX2, and a vector is plain bytes.
        unsafe {
            // Adding half a unit rounds to nearest, and ties away from zero.
            let half = _mm256_set1_epi32(0x8000);
            let even = _mm256_add_epi32(_mm256_castps_si256(self.0.0), half);
            let odd = _mm256_add_epi32(_mm256_castps_si256(self.1.0), half);
            let kept = _mm256_blend_epi16::<ODD>(_mm256_srli_epi32::<16>(even), odd);
            let dropped = _mm256_blend_epi16::<ODD>(even, _mm256_slli_epi32::<16>(odd));
            // A tie has dropped exactly 0. Any other saturates this mask and keeps its last bit.
            let to_even = _mm256_adds_epu16(dropped, _mm256_set1_epi16(!1));
            transmute::<__m256i, Chunk>(_mm256_and_si256(kept, to_even))
        }
    }
}
