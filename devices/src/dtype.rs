//! The table of dtypes. Every other crate derives what it knows of one from its row here.

use std::fmt;

use half::{bf16, f16};

use crate::complex::{complex32, complex64, complex128};
use crate::float8::{f8e4m3, f8e5m2};
use crate::number::{Convert, Number};

/// Dtypes of one class differ only in size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DTypeClass {
    /// `bool`.
    Bool,
    /// Integers in two's complement.
    Signed,
    /// Integers from 0 up.
    Unsigned,
    /// The binary floats of IEEE 754.
    Float,
    /// `bf16`.
    BFloat,
    /// `f8e4m3`.
    E4M3,
    /// `f8e5m2`.
    E5M2,
    /// Two floats: the real part, and then the imaginary one.
    Complex,
}

/// A Rust type that has a [`DType`]. The trait is sealed.
pub trait Element:
    sealed::Sealed + Copy + Default + PartialEq + fmt::Debug + Send + Sync + 'static
{
    /// The run-time name of this type.
    const DTYPE: DType;

    /// Its exact value.
    fn to_number(self) -> Number;

    /// The element for `number`. Floats round, and integers wrap.
    fn from_number(number: Number) -> Self;
}

mod sealed {
    /// Views rely on this: an element has no padding, and, `bool` apart, any bytes are a value.
    pub trait Sealed {}
}

/// Generic code that [`DType::visit`] runs for a dtype that is known only at run time.
pub trait ElementVisitor {
    /// What it returns.
    type Output;

    /// Runs it for the Rust type `T`.
    fn visit<T: Element>(self) -> Self::Output;
}

macro_rules! table {
    ($(
        $(#[$doc:meta])*
        $dtype:ident = $code:literal, $element:ident, $long_name:literal, $class:ident,
        $digits:literal, $accumulator:ident;
    )*) => {
        /// The type of a tensor's elements. It prints as the Rust type's name, such as `f32`, and
        /// parses from that or from its [long name](Self::long_name).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DType {
            $($(#[$doc])* $dtype = $code,)*
        }

        impl DType {
            /// Every dtype, in the order of their codes.
            pub const ALL: &[DType] = &[$(Self::$dtype),*];

            pub(crate) const fn name(self) -> &'static str {
                match self { $(Self::$dtype => stringify!($element),)* }
            }

            /// What NumPy and PyTorch call it, such as `float32`.
            pub const fn long_name(self) -> &'static str {
                match self { $(Self::$dtype => $long_name,)* }
            }

            /// The size of one element in bytes, which is a power of two.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$dtype => size_of::<$element>(),)* }
            }

            #[inline]
            pub(crate) const fn alignment(self) -> usize {
                match self { $(Self::$dtype => align_of::<$element>(),)* }
            }

            /// What kind of number it is.
            #[inline]
            pub const fn class(self) -> DTypeClass {
                match self { $(Self::$dtype => DTypeClass::$class,)* }
            }

            /// Its precision: it holds every integer from 0 to `2^digits - 1`.
            #[inline]
            pub const fn digits(self) -> u32 {
                match self { $(Self::$dtype => $digits,)* }
            }

            /// The dtype in which its sums and products are computed before they are rounded.
            #[inline]
            pub const fn accumulator(self) -> DType {
                match self { $(Self::$dtype => Self::$accumulator,)* }
            }

            /// Runs `visitor` for its Rust type.
            #[inline(always)]
            pub fn visit<V: ElementVisitor>(self, visitor: V) -> V::Output {
                match self { $(Self::$dtype => visitor.visit::<$element>(),)* }
            }

            /// The value of one element, in the machine's byte order. Any `bool` but 0 is 1.
            ///
            /// # Panics
            /// If `bytes` is not one element long.
            #[inline]
            pub fn read(self, bytes: &[u8]) -> Number {
                use bytemuck::checked::pod_read_unaligned;
                match (self, bytes) {
                    (Self::Bool, &[byte]) => (byte != 0).number(),
                    $((Self::$dtype, _) => pod_read_unaligned::<$element>(bytes).number(),)*
                }
            }

            /// Stores `number` as [`Element::from_number`] converts it.
            ///
            /// # Panics
            /// If `bytes` is not one element long.
            #[inline]
            pub fn write(self, number: Number, bytes: &mut [u8]) {
                use bytemuck::bytes_of;
                match self {
                    $(Self::$dtype => bytes.copy_from_slice(bytes_of(&$element::nearest(number))),)*
                }
            }
        }

        $(
            const _: () = assert!(DType::ALL[$code] as u8 == $code);
            const _: () = assert!(size_of::<$element>().is_power_of_two());

            impl sealed::Sealed for $element {}
            impl Element for $element {
                const DTYPE: DType = DType::$dtype;

                #[inline]
                fn to_number(self) -> Number {
                    self.number()
                }

                #[inline]
                fn from_number(number: Number) -> Self {
                    Self::nearest(number)
                }
            }
        )*
    };
}

// Files and messages hold the codes, so a new row goes last.
table! {
    // Code, Rust type, long name, class, digits, accumulator.

    /// IEEE 754 half precision.
    F16 = 0, f16, "float16", Float, 11, F32;
    /// The upper 16 bits of an `f32`.
    BF16 = 1, bf16, "bfloat16", BFloat, 8, F32;
    /// IEEE 754 single precision.
    F32 = 2, f32, "float32", Float, 24, F32;
    /// IEEE 754 double precision.
    F64 = 3, f64, "float64", Float, 53, F64;
    /// Signed, 8 bits.
    I8 = 4, i8, "int8", Signed, 7, I8;
    /// Signed, 16 bits.
    I16 = 5, i16, "int16", Signed, 15, I16;
    /// Signed, 32 bits.
    I32 = 6, i32, "int32", Signed, 31, I32;
    /// Signed, 64 bits.
    I64 = 7, i64, "int64", Signed, 63, I64;
    /// Unsigned, 8 bits.
    U8 = 8, u8, "uint8", Unsigned, 8, U8;
    /// Unsigned, 16 bits.
    U16 = 9, u16, "uint16", Unsigned, 16, U16;
    /// Unsigned, 32 bits.
    U32 = 10, u32, "uint32", Unsigned, 32, U32;
    /// Unsigned, 64 bits.
    U64 = 11, u64, "uint64", Unsigned, 64, U64;
    /// One byte, 0 or 1.
    Bool = 12, bool, "bool", Bool, 1, Bool;
    /// A float of 8 bits that reaches ±448, and has no infinity.
    F8E4M3 = 13, f8e4m3, "float8_e4m3fn", E4M3, 4, F32;
    /// The upper 8 bits of an `f16`.
    F8E5M2 = 14, f8e5m2, "float8_e5m2", E5M2, 3, F32;
    /// A complex number of two `f16`s.
    Complex32 = 15, complex32, "complex32", Complex, 11, Complex64;
    /// A complex number of two `f32`s.
    Complex64 = 16, complex64, "complex64", Complex, 24, Complex64;
    /// A complex number of two `f64`s.
    Complex128 = 17, complex128, "complex128", Complex, 53, Complex128;
}

impl DType {
    /// The dtype of `class` that has `size` bytes, if there is one.
    #[inline]
    pub fn of(class: DTypeClass, size: usize) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.class() == class && dtype.size() == size)
    }

    /// The dtype of each part of a complex number. Any other dtype is its own.
    #[inline]
    pub fn component(self) -> Self {
        let is_complex = self.class() == DTypeClass::Complex;
        is_complex.then(|| Self::of(DTypeClass::Float, self.size() / 2)).flatten().unwrap_or(self)
    }

    /// Whether this is a floating-point type, which a complex one is not.
    #[inline]
    pub const fn is_float(self) -> bool {
        use DTypeClass::*;
        matches!(self.class(), Float | BFloat | E4M3 | E5M2)
    }

    /// Whether this is a signed or unsigned integer, which `bool` is not.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.class(), DTypeClass::Signed | DTypeClass::Unsigned)
    }

    /// A number for messages and files. A dtype keeps its code in later versions.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The dtype with this [`code`](Self::code), if there is one.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    /// How many elements `bytes` holds, without a division.
    #[inline]
    pub(crate) const fn count(self, bytes: usize) -> usize {
        bytes >> self.size().trailing_zeros()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
