//! Complex numbers, laid out as in C, NumPy, PyTorch and the crate `num-complex`.

use bytemuck::{Pod, Zeroable};
use half::f16;

macro_rules! complex {
    ($($name:ident of $float:ident),*) => {$(
        #[doc = concat!("A complex number of two `", stringify!($float), "`s.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        #[allow(non_camel_case_types, reason = "it is named like `f16`")]
        pub struct $name {
            /// The real part.
            pub re: $float,
            /// The imaginary part.
            pub im: $float,
        }
    )*};
}

complex!(complex32 of f16, complex64 of f32, complex128 of f64);
