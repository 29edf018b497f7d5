//! The JIT's elementwise operations, as methods and as Rust's operators.

use std::ops;

use rankwise_devices::DType;
use rankwise_jit::{Op, Scalar};

use super::operation::Operation;
use super::{Graph, Value};
use crate::codec::Real;

/// A value, or a number that takes the dtype and device of the value beside it.
pub trait Operand {
    /// This as a value. A number becomes a literal in the graph of `other`.
    #[track_caller]
    fn beside(self, other: &Value) -> Value;
}

impl Operand for Value {
    fn beside(self, _: &Value) -> Value {
        self
    }
}

impl Operand for &Value {
    fn beside(self, _: &Value) -> Value {
        self.clone()
    }
}

impl<T: Into<Scalar>> Operand for T {
    fn beside(self, other: &Value) -> Value {
        let Ok(fact) = other.fact() else { return other.clone() };
        other.graph.literal_on(fact.device, self.into(), other.dtype_or_default())
    }
}

impl Graph {
    /// Any of the JIT's operations.
    #[track_caller]
    pub fn apply(&self, op: Op, operands: &[&Value]) -> Value {
        self.add(Operation::Elementwise(op), operands)
    }
}

macro_rules! methods {
    ($($method:ident $op:ident),*; $($binary_method:ident $binary:ident),*) => {
        impl Value {
            $(
                #[doc = concat!("Applies [`Op::", stringify!($op), "`].")]
                #[track_caller]
                pub fn $method(&self) -> Value {
                    self.graph.apply(Op::$op, &[self])
                }
            )*
            $(
                #[doc = concat!("Applies [`Op::", stringify!($binary), "`].")]
                #[track_caller]
                pub fn $binary_method(&self, other: impl Operand) -> Value {
                    self.with(Op::$binary, other)
                }
            )*
        }
    };
}

methods! {
    relu Relu, abs Abs, sign Sign, ceil Ceil, floor Floor, round Round, trunc Trunc, sqrt Sqrt,
    rsqrt Rsqrt, reciprocal Reciprocal, exp Exp, expm1 Expm1, log Log, log1p Log1p, sin Sin,
    cos Cos, asin Asin, acos Acos, tanh Tanh, sigmoid Sigmoid, erf Erf, erfc Erfc, gelu Gelu,
    silu Silu, h_swish HSwish, is_nan IsNan, is_inf IsInf;
    floor_div FloorDiv, pow Pow, maximum Max, minimum Min, atan2 Atan2, log_add_exp LogAddExp,
    lt Lt, le Le, gt Gt, ge Ge, eq Eq, ne Ne
}

impl Value {
    /// `if_true` where this `bool` holds, and `if_false` elsewhere.
    #[track_caller]
    pub fn select(&self, if_true: &Value, if_false: impl Operand) -> Value {
        self.graph.apply(Op::Select, &[self, if_true, &if_false.beside(if_true)])
    }

    /// Limits each element to `low..=high`.
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Value {
        self.maximum(low).minimum(high)
    }

    /// A fixed power. Small exponents become products and square roots.
    #[track_caller]
    pub fn pow_const(&self, exponent: f64) -> Value {
        self.then(Operation::Power(Real::new(exponent)), &[])
    }

    /// Converts each element, as Rust's `as` does.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Value {
        self.then(Operation::Cast(dtype), &[])
    }

    #[track_caller]
    pub(crate) fn with(&self, op: Op, other: impl Operand) -> Value {
        self.graph.apply(op, &[self, &other.beside(self)])
    }
}

macro_rules! binary_operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        binary_operators!(@ $trait $method $op, Value);
        binary_operators!(@ $trait $method $op, &Value);
    )*};
    (@ $trait:ident $method:ident $op:ident, $value:ty) => {
        impl<T: Operand> ops::$trait<T> for $value {
            type Output = Value;

            #[track_caller]
            fn $method(self, other: T) -> Value {
                self.with(Op::$op, other)
            }
        }
        // One float and one integer type, so that a literal on the left needs no suffix.
        binary_operators!(@ $trait $method $op, $value, f64);
        binary_operators!(@ $trait $method $op, $value, i64);
    };
    (@ $trait:ident $method:ident $op:ident, $value:ty, $number:ty) => {
        impl ops::$trait<$value> for $number {
            type Output = Value;

            #[track_caller]
            fn $method(self, other: $value) -> Value {
                self.beside(&other).with(Op::$op, other)
            }
        }
    };
}

binary_operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Mod,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr
}

macro_rules! unary_operators {
    ($($trait:ident $method:ident $op:ident $value:ty),*) => {$(
        impl ops::$trait for $value {
            type Output = Value;

            #[track_caller]
            fn $method(self) -> Value {
                self.then(Operation::Elementwise(Op::$op), &[])
            }
        }
    )*};
}

unary_operators!(Neg neg Negate Value, Neg neg Negate &Value, Not not Not Value, Not not Not &Value);
