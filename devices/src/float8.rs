//! The two 8-bit floats of the Open Compute Project, converted as PyTorch converts them.
//!
//! The conversions choose between values instead of branching, so that loops of them vectorise.

use std::fmt;

use bytemuck::{Pod, Zeroable};

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
const F32_INFINITY: u32 = 0x7f80_0000;

macro_rules! float8 {
    (
        $(#[$doc:meta])*
        $name:ident: fraction_bits = $fraction:literal, greatest = $greatest:literal,
        overflow = $overflow:literal
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        #[allow(non_camel_case_types, reason = "it is named like `f16`")]
        pub struct $name(u8);

        impl $name {
            /// The greatest finite value.
            pub const MAX: Self = Self($greatest);

            /// How many more bits of fraction an `f32` has.
            const SHIFT: u32 = 23 - $fraction;
            const BIAS: u32 = (1 << (6 - $fraction)) - 1;
            /// What turns its exponent into that of an `f32`, in place.
            const REBIAS: u32 = (127 - Self::BIAS) << 23;
            const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
            /// An `f32` whose last bit is worth as much as a subnormal's. Adding it rounds to that.
            const ALIGNER: f32 = f32::from_bits(Self::LEAST_NORMAL + (Self::SHIFT << 23));

            /// The float that has these bits.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Whether it is a NaN.
            #[inline(always)]
            pub const fn is_nan(self) -> bool {
                self.0 & !SIGN > $overflow
            }

            /// The nearest value. Ties go to even.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                let (size, sign) = (value.abs().to_bits(), (value.to_bits() >> 24) & u32::from(SIGN));
                let subnormal = (value.abs() + Self::ALIGNER).to_bits() - Self::ALIGNER.to_bits();
                let half = (1 << (Self::SHIFT - 1)) - 1 + ((size >> Self::SHIFT) & 1);
                let normal = (size + half).wrapping_sub(Self::REBIAS) >> Self::SHIFT;
                let rounded = if size < Self::LEAST_NORMAL { subnormal } else { normal.min($overflow) };
                Self((sign | if size > F32_INFINITY { NAN.into() } else { rounded }) as u8)
            }

            /// Its exact value.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                let bits = u32::from(self.0);
                let (size, sign) = (bits & u32::from(!SIGN), (bits & u32::from(SIGN)) << 24);
                let subnormal = f32::from_bits(Self::ALIGNER.to_bits() + size) - Self::ALIGNER;
                let normal = (size << Self::SHIFT) + Self::REBIAS;
                let finite = if size < 1 << $fraction { subnormal.to_bits() } else { normal };
                let other = if size > $overflow { f32::NAN.to_bits() } else { F32_INFINITY };
                f32::from_bits(sign | if size > $greatest { other } else { finite })
            }
        }

        impl From<$name> for f32 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32().into()
            }
        }

        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float8! {
    /// PyTorch's `float8_e4m3fn`: 4 bits of exponent and 3 of fraction.
    ///
    /// It has no infinity. Anything beyond ±448 converts to that, as in PyTorch 2.14.
    f8e4m3: fraction_bits = 3, greatest = 0x7e, overflow = 0x7e
}

float8! {
    /// PyTorch's `float8_e5m2`: 5 bits of exponent and 2 of fraction.
    ///
    /// It reaches ±57,344, and overflows to infinity.
    f8e5m2: fraction_bits = 2, greatest = 0x7b, overflow = 0x7c
}
