//! Lanes as plain arrays, which the compiler vectorises for whichever CPU the kernel is built for.

use rankwise_devices::{bf16, complex64, complex128, f16};

use super::kernel::{
    AND, Chunk, Kernel, Lanes, MAX, MIN, OR, PRODUCT, SUM, Scaling, Target, XOR, fold,
};

/// Whatever the compiler may assume of every CPU that the build is for.
pub(super) struct Baseline;

impl Target for Baseline {
    type F16 = Array<f16, 16>;
    type BF16 = Array<bf16, 16>;
    type F32 = Array<f32, 8>;
    type F64 = Array<f64, 4>;

    fn kernel<L: Lanes, const OP: u8, const SCALED: bool>() -> Kernel {
        fold::<L, OP, SCALED>
    }
}

/// `N` elements that fill a chunk.
#[derive(Clone, Copy)]
pub(super) struct Array<S: Scalar, const N: usize>([S::Wide; N]);

impl<S: Scalar, const N: usize> Lanes for Array<S, N> {
    const ELEMENT: usize = size_of::<S>();

    #[inline(always)]
    unsafe fn widen(chunk: Chunk) -> Self {
        const { assert!(size_of::<[S; N]>() == size_of::<Chunk>()) };
        // SAFETY: the sizes are equal, and any bytes are a valid `Scalar`.
        let elements: [S; N] = unsafe { std::mem::transmute_copy(&chunk) };
        let mut lanes = [S::Wide::default(); N];
        for (lane, element) in lanes.iter_mut().zip(&elements) {
            *lane = element.widen();
        }
        Self(lanes)
    }

    #[inline(always)]
    unsafe fn combine<const OP: u8>(mut self, other: Self) -> Self {
        for (lane, other) in self.0.iter_mut().zip(&other.0) {
            *lane = lane.combine::<OP>(*other);
        }
        self
    }

    #[inline(always)]
    unsafe fn scale(mut self, scaling: Scaling) -> Self {
        S::Wide::scale(&mut self.0, scaling);
        self
    }

    #[inline(always)]
    unsafe fn narrow(self) -> Chunk {
        let mut elements = [S::default(); N];
        for (element, lane) in elements.iter_mut().zip(&self.0) {
            *element = S::narrow(*lane);
        }
        // SAFETY: `widen` checks the sizes, and a `Scalar` has no padding.
        unsafe { std::mem::transmute_copy(&elements) }
    }
}

/// An element as it lies in memory.
///
/// # Safety
/// It has no padding, and any bytes are a valid value.
pub(super) unsafe trait Scalar: Copy + Default {
    type Wide: Accumulator;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

/// A type that arithmetic is done in.
pub(super) trait Accumulator: Copy + Default {
    fn combine<const OP: u8>(self, other: Self) -> Self;
    fn scale(lanes: &mut [Self], scaling: Scaling);
}

/// A `bool` that may have come from anywhere: every byte but 0 is true.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Flag(u8);

macro_rules! scalar {
    ($scalar:ty => $wide:ty, $widen:expr, $narrow:expr) => {
        // SAFETY: a number, or a transparent wrapper of one.
        unsafe impl Scalar for $scalar {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    };
}

/// The NaN that results have. It narrows to the same NaN of `f16` and `bf16`.
pub(super) const NAN_32: f32 = f32::from_bits(0x7fc0_0000);
pub(super) const NAN_64: f64 = f64::from_bits(0x7ff8_0000_0000_0000);

scalar!(f64 => f64, f64::from, |wide: f64| if wide.is_nan() { NAN_64 } else { wide });
scalar!(f32 => f32, f32::from, |wide: f32| if wide.is_nan() { NAN_32 } else { wide });
scalar!(f16 => f32, f16::to_f32, |wide| f16::from_f32(f32::narrow(wide)));
scalar!(bf16 => f32, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16), round_to_bf16);
scalar!(Flag => u8, |flag: Flag| flag.0.min(1), Flag);

/// `bf16::from_f32` without its branches, so that it vectorises.
#[inline(always)]
fn round_to_bf16(wide: f32) -> bf16 {
    let bits = f32::narrow(wide).to_bits();
    bf16::from_bits((bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
}

macro_rules! floats {
    ($($float:ident),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn combine<const OP: u8>(self, other: Self) -> Self {
                let (a, b) = (self, other);
                // Each pair is the same value twice, unless there are two zeros or a NaN.
                let pick = |first: bool| if first { a.to_bits() } else { b.to_bits() };
                let least = [pick(a < b), pick(!b.lt(&a))];
                let most = [pick(a > b), pick(!b.gt(&a))];
                match OP {
                    SUM => a + b,
                    PRODUCT => a * b,
                    MIN => Self::from_bits(least[0] | least[1]),
                    MAX if a.is_nan() | b.is_nan() => Self::NAN,
                    MAX => Self::from_bits(most[0] & most[1]),
                    _ => unreachable!("floats have no bitwise kernels"),
                }
            }

            #[inline(always)]
            fn scale(lanes: &mut [Self], scaling: Scaling) {
                match scaling {
                    Scaling::Multiply(by) => lanes.iter_mut().for_each(|lane| *lane *= by as Self),
                    Scaling::Divide(by) => lanes.iter_mut().for_each(|lane| *lane /= by as Self),
                }
            }
        }
    )*};
}

floats!(f32, f64);

/// Only for products. A sum of complex numbers is a sum of floats.
macro_rules! complex {
    ($($complex:ident of $float:ident),*) => {$(
        scalar!($complex => $complex, Self::from, |$complex { re, im }| $complex {
            re: $float::narrow(re),
            im: $float::narrow(im),
        });

        impl Accumulator for $complex {
            /// A fused multiply-add would round one product and not the other, and so not commute.
            #[inline(always)]
            fn combine<const OP: u8>(self, other: Self) -> Self {
                let (a, b) = (self, other);
                match OP {
                    PRODUCT => Self { re: a.re * b.re - a.im * b.im, im: a.re * b.im + a.im * b.re },
                    _ => unreachable!("only products have a kernel"),
                }
            }

            fn scale(_: &mut [Self], _: Scaling) {
                unreachable!("products are not scaled")
            }
        }
    )*};
}

complex!(complex64 of f32, complex128 of f64);

macro_rules! integers {
    ($($integer:ident),* => $widest:ident) => {$(
        scalar!($integer => $integer, Self::from, Self::from);

        impl Accumulator for $integer {
            #[inline(always)]
            fn combine<const OP: u8>(self, other: Self) -> Self {
                match OP {
                    SUM => self.wrapping_add(other),
                    PRODUCT => self.wrapping_mul(other),
                    MIN => self.min(other),
                    MAX => self.max(other),
                    AND => self & other,
                    OR => self | other,
                    XOR => self ^ other,
                    _ => unreachable!("not an operation"),
                }
            }

            // No CPU divides integer vectors, so inlining would only add code.
            #[inline(never)]
            fn scale(lanes: &mut [Self], scaling: Scaling) {
                let Scaling::Divide(ranks) = scaling else { unreachable!("not for integers") };
                // The number of ranks need not fit the element's type.
                for lane in lanes {
                    *lane = ($widest::from(*lane) / ranks as $widest) as Self;
                }
            }
        }
    )*};
}

integers!(i8, i16, i32, i64 => i64);
integers!(u8, u16, u32, u64 => u64);
