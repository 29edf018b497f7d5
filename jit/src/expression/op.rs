//! The operations, and the dtypes that each takes.

use std::fmt;
use std::str::FromStr;

use rankwise_devices::DType;

use crate::{Error, Result};

/// Which dtypes an operation takes. All its operands have the same one, a condition aside.
#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Floats,
    Numbers,
    Integers,
    Bits,
    Any,
    /// Floats, giving `bool`.
    FloatTest,
    /// Anything, giving `bool`.
    Comparison,
    /// A `bool`, then anything.
    Choice,
}

macro_rules! operations {
    ($($(#[$doc:meta])* $op:ident $name:literal $arity:literal $takes:ident,)*) => {
        /// An elementwise operation. Its operands are called `a`, `b`, `c` and `d`.
        ///
        /// Integers wrap. `f16` and `bf16` are computed in `f32`, and the result is rounded.
        ///
        /// Cast to `f32` first to round only at the end. `a * b + c` is rounded twice, as written,
        /// and [`FuseMulAdd3`](Op::FuseMulAdd3) rounds once. A kernel rounds to nearest and keeps
        /// denormals, whatever mode its caller's thread is in.
        ///
        /// All operands have one dtype, so use [`Expr::cast`](crate::Expr::cast) to combine others.
        /// Quantised tensors must be dequantised first.
        ///
        /// # Accuracy
        ///
        /// Each transcendental function is a fixed sequence of exactly rounded operations, so its
        /// result doesn't depend on the C library. NaN, infinities, signed zeros and arguments
        /// outside the domain give what C99's Annex F says, but nothing sets `errno`, and the
        /// floating-point exception flags mean nothing.
        ///
        /// These bounds on the error are in ulp of the true value, over the whole range, denormals
        /// included. They come from measurement and not from proof, and the tests assert them.
        ///
        /// | Function | `f32` | `f64` |
        /// |---|---:|---:|
        /// | `pow`, `sin`, `cos`, `acos`, `erf` | 1.5 | 1.5 |
        /// | `log`, `log1p` | 1.5 | 2 |
        /// | `exp`, `expm1`, `atan2` | 2 | 2 |
        /// | `asin` | 2.5 | 2.5 |
        /// | `tanh`, `erfc` | 3 | 3 |
        /// | `sigmoid` | 4 | 4 |
        /// | `gelu` | 5, and 9 below zero | 4 |
        /// | `log_add_exp` | 6 | 6 |
        ///
        /// - The result of `log_add_exp` can cancel to zero, so its error is in ulp of the result
        ///   or of the greater operand, whichever has the larger magnitude.
        /// - `mod` and `floor_div` are exact. As in Python, the floor division of 1 by 0.1 is 9. A
        ///   quotient beyond 2^24 in `f32`, or 2^53 in `f64`, is just `a / b`.
        /// - `sin` and `cos` take a slower path beyond 2^16 in `f32`, or 2^40 in `f64`.
        /// - `silu` and `gelu_grad` are composed of other functions, and are tested only to an
        ///   absolute error, which says little far down their tails.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Op {
            $($(#[$doc])* $op,)*
        }

        impl Op {
            /// Every operation.
            pub const ALL: &[Op] = &[$(Self::$op),*];

            /// The name by which it prints and parses. It stays the same in later versions.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$op => $name,)* }
            }

            /// How many operands it takes.
            pub const fn arity(self) -> usize {
                match self { $(Self::$op => $arity,)* }
            }

            const fn takes(self) -> Takes {
                match self { $(Self::$op => Takes::$takes,)* }
            }
        }
    };
}

operations! {
    /// `max(a, 0)`. NaN stays NaN.
    Relu "relu" 1 Numbers,
    /// `|a|`.
    Abs "abs" 1 Numbers,
    /// `-a`.
    Negate "negate" 1 Numbers,
    /// 1 above zero, -1 below it, and otherwise `a`.
    Sign "sign" 1 Numbers,
    /// The integer at or above `a`.
    Ceil "ceil" 1 Floats,
    /// The integer at or below `a`.
    Floor "floor" 1 Floats,
    /// The nearest integer, ties to even.
    Round "round" 1 Floats,
    /// The next integer towards zero.
    Trunc "trunc" 1 Floats,
    /// The square root.
    Sqrt "sqrt" 1 Floats,
    /// `1 / sqrt(a)`.
    Rsqrt "rsqrt" 1 Floats,
    /// `1 / a`.
    Reciprocal "reciprocal" 1 Floats,
    /// The exponential.
    Exp "exp" 1 Floats,
    /// `exp(a) - 1`, accurate near zero.
    Expm1 "expm1" 1 Floats,
    /// The natural logarithm.
    Log "log" 1 Floats,
    /// `log(1 + a)`, accurate near zero.
    Log1p "log1p" 1 Floats,
    /// The sine.
    Sin "sin" 1 Floats,
    /// The cosine.
    Cos "cos" 1 Floats,
    /// The inverse sine.
    Asin "asin" 1 Floats,
    /// The inverse cosine.
    Acos "acos" 1 Floats,
    /// The hyperbolic tangent.
    Tanh "tanh" 1 Floats,
    /// `1 / (1 + exp(-a))`.
    Sigmoid "sigmoid" 1 Floats,
    /// The error function.
    Erf "erf" 1 Floats,
    /// `1 - erf(a)`, accurate for large `a`.
    Erfc "erfc" 1 Floats,
    /// `a * (1 + erf(a / sqrt(2))) / 2`.
    Gelu "gelu" 1 Floats,
    /// `a * sigmoid(a)`.
    Silu "silu" 1 Floats,
    /// `a * min(max(a + 3, 0), 6) / 6`.
    HSwish "h_swish" 1 Floats,
    /// Whether `a` is NaN.
    IsNan "is_nan" 1 FloatTest,
    /// Whether `a` is an infinity.
    IsInf "is_inf" 1 FloatTest,
    /// `!a`.
    Not "not" 1 Bits,

    /// `a + b`.
    Add "add" 2 Numbers,
    /// `a - b`.
    Sub "sub" 2 Numbers,
    /// `a * b`.
    Mul "mul" 2 Numbers,
    /// `a / b`. Integers round towards zero, and give 0 if `b` is 0.
    Div "div" 2 Numbers,
    /// `a / b`, rounded down. Integers give 0 if `b` is 0.
    FloorDiv "floor_div" 2 Numbers,
    /// Rust's `a % b`, which has the sign of `a`. Integers give 0 if `b` is 0.
    Mod "mod" 2 Numbers,
    /// `a` to the power of `b`.
    Pow "pow" 2 Floats,
    /// The greater operand, or NaN if either is.
    Max "max" 2 Any,
    /// The lesser operand, or NaN if either is.
    Min "min" 2 Any,
    /// The angle of the point with ordinate `a` and abscissa `b`.
    Atan2 "atan2" 2 Floats,
    /// `log(exp(a) + exp(b))`, without overflow.
    LogAddExp "log_add_exp" 2 Floats,
    /// `a < b`.
    Lt "lt" 2 Comparison,
    /// `a <= b`.
    Le "le" 2 Comparison,
    /// `a > b`.
    Gt "gt" 2 Comparison,
    /// `a >= b`.
    Ge "ge" 2 Comparison,
    /// `a == b`.
    Eq "eq" 2 Comparison,
    /// `a != b`.
    Ne "ne" 2 Comparison,
    /// `a & b`.
    And "and" 2 Bits,
    /// `a | b`.
    Or "or" 2 Bits,
    /// `a ^ b`.
    Xor "xor" 2 Bits,
    /// `a << b`. A `b` that is negative or too large shifts every bit out.
    Shl "shl" 2 Integers,
    /// `a >> b`, keeping the sign. A `b` that is negative or too large shifts every bit out.
    Shr "shr" 2 Integers,
    /// `b` if `a > 0`, else 0: the gradient of relu.
    SwitchGt0 "switch_gt0" 2 Numbers,
    /// `b` if `a > 0`, else `-b`.
    AbsGrad "abs_grad" 2 Numbers,
    /// `a * (1 - a) * b`, where `a` is the sigmoid's result.
    SigmoidGrad "sigmoid_grad" 2 Floats,
    /// `(1 - a * a) * b`, where `a` is the hyperbolic tangent's result.
    TanhGrad "tanh_grad" 2 Floats,
    /// `b` times the slope of h_swish at `a`.
    HSwishGrad "h_swish_grad" 2 Floats,
    /// `b` times the slope of gelu at `a`.
    GeluGrad "gelu_grad" 2 Floats,
    /// `relu(a + b)`.
    FuseAddRelu "fuse_add_relu" 2 Numbers,
    /// `sigmoid(a + b)`.
    FuseAddSigmoid "fuse_add_sigmoid" 2 Floats,
    /// `tanh(a + b)`.
    FuseAddTanh "fuse_add_tanh" 2 Floats,
    /// `h_swish(a + b)`.
    FuseAddHSwish "fuse_add_h_swish" 2 Floats,

    /// `b` if `a`, else `c`.
    Select "select" 3 Choice,
    /// `c` if `a <= b`, else 0.
    CondLeqMov "cond_leq_mov" 3 Numbers,
    /// `c` if `a < b`, else 0.
    CondLtMov "cond_lt_mov" 3 Numbers,
    /// `a * b + c`, where the product is not rounded.
    FuseMulAdd3 "fuse_mul_add3" 3 Numbers,
    /// `a * b + c * d`, where the first product is not rounded.
    FuseMulAdd4 "fuse_mul_add4" 4 Numbers,
}

/// The dtypes that kernels compute in: those up to `bool`. A program with another is refused.
pub const DTYPES: &[DType] = DType::ALL.split_at(DType::Bool as usize + 1).0;

pub(super) fn supported(dtype: DType) -> Result<DType> {
    if DTYPES.contains(&dtype) { Ok(dtype) } else { Err(Error::UnsupportedDType { dtype }) }
}

impl Op {
    /// The dtype that it gives for these operands, if it takes them. Nothing is promoted.
    pub fn result_dtype(self, operands: &[DType]) -> Result<DType> {
        if operands.len() != self.arity() {
            return Err(Error::Arity { op: self, found: operands.len() });
        }
        let takes = self.takes();
        let alike = &operands[usize::from(takes == Takes::Choice)..];
        let dtype = supported(alike[0])?;
        let (fits, expected) = match takes {
            Takes::Floats | Takes::FloatTest => (dtype.is_float(), "floats of one dtype"),
            Takes::Numbers => (dtype != DType::Bool, "numbers of one dtype"),
            Takes::Integers => (dtype != DType::Bool && !dtype.is_float(), "integers of one dtype"),
            Takes::Bits => (!dtype.is_float(), "bools, or integers of one dtype"),
            Takes::Any | Takes::Comparison => (true, "operands of one dtype"),
            Takes::Choice => (operands[0] == DType::Bool, "a bool, then operands of one dtype"),
        };
        if !fits || alike.iter().any(|&other| other != dtype) {
            return Err(Error::Operands { op: self, expected, found: operands.to_vec() });
        }
        Ok(if matches!(takes, Takes::FloatTest | Takes::Comparison) { DType::Bool } else { dtype })
    }
}

/// How the elements along an axis become one.
///
/// `f16` and `bf16` add up in `f32` and are rounded once, and integer sums wrap in their own dtype.
/// Blocks of 2,048 elements are added pairwise, so the rounding error grows only with the logarithm
/// of a long axis. An empty axis has the sum 0 and the mean NaN, and its maximum or minimum is an
/// error.
///
/// A program reduces along one axis. To reduce several, reshape them into one or use a kernel for
/// each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Of numbers. Integers wrap; `f16` and `bf16` add up in `f32` and are rounded once.
    Sum,
    /// Of floats: the sum over the length, and NaN for an empty axis.
    Mean,
    /// NaN if any element is. An empty axis is an error.
    Max,
    /// NaN if any element is. An empty axis is an error.
    Min,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: &[Reduction] = &[Self::Sum, Self::Mean, Self::Max, Self::Min];

    /// The name by which it prints and parses. It stays the same in later versions.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
        }
    }

    /// The dtype that it gives, which is its operand's, if it takes that.
    pub fn result_dtype(self, dtype: DType) -> Result<DType> {
        let fits = match self {
            Self::Sum => dtype != DType::Bool,
            Self::Mean => dtype.is_float(),
            Self::Max | Self::Min => true,
        };
        if fits { supported(dtype) } else { Err(Error::Reduction { reduction: self, dtype }) }
    }
}

macro_rules! named {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                let found = Self::ALL.iter().copied().find(|known| known.name() == name);
                found.ok_or_else(|| Error::UnknownOp { name: name.to_owned() })
            }
        }
    )*};
}

named!(Op, Reduction);
