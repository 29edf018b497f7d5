//! Expressions as their user builds them: shared, and not yet checked.

use std::fmt;
use std::sync::Arc;

use rankwise_devices::DType;

use super::{Op, Reduction, Scalar};

/// A value for each element of a kernel's iteration shape. Cloning is cheap.
///
/// Build one with Rust's operators and the methods here; a plain number takes the dtype of the
/// other operand. Building never fails: a fault is reported when the [`Program`](crate::Program)
/// is built.
#[derive(Clone)]
#[must_use]
pub struct Expr(pub(super) Arc<Term>);

pub(super) struct Term {
    pub kind: Kind,
    pub operands: Vec<Expr>,
    /// Only a guess if the expression is faulty.
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Input(usize),
    Scalar(usize),
    Constant(Scalar),
    Apply(Op),
    Cast,
    Reduce(Reduction),
}

impl Expr {
    /// The tensor at `index` among a call's inputs.
    pub fn input(index: usize, dtype: DType) -> Self {
        Self::new(Kind::Input(index), &[], dtype)
    }

    /// The number at `index` among a call's scalars. A new value needs no new kernel.
    pub fn scalar(index: usize, dtype: DType) -> Self {
        Self::new(Kind::Scalar(index), &[], dtype)
    }

    /// A number that is compiled into the kernel.
    pub fn constant(value: impl Into<Scalar>, dtype: DType) -> Self {
        Self::new(Kind::Constant(value.into()), &[], dtype)
    }

    /// Any operation.
    pub fn apply(op: Op, operands: &[Expr]) -> Self {
        let dtypes = Vec::from_iter(operands.iter().map(Self::dtype));
        let guess = dtypes.last().copied().unwrap_or(DType::F32);
        Self::new(Kind::Apply(op), operands, op.result_dtype(&dtypes).unwrap_or(guess))
    }

    /// Converts as Rust's `as` does: to a float by rounding to nearest, from a float to an integer
    /// towards zero and saturating, with 0 for NaN, and between integers by wrapping. To `bool`
    /// it is `!= 0`.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        Self::new(Kind::Cast, std::slice::from_ref(self), dtype)
    }

    /// A fixed power. Exponents ±1, ±2, ±3 and ±1/2 become products, quotients and square roots.
    /// An integer takes any exponent that is a `u32`.
    pub fn pow_const(&self, exponent: f64) -> Self {
        let dtype = self.dtype();
        if !dtype.is_float() && f64::from(exponent as u32) == exponent {
            return self.repeated_product(exponent as u32);
        }
        let x = if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype };
        let x = self.cast(x);
        let power = match exponent.abs() {
            0.5 if dtype.is_float() => x.sqrt(),
            1.0 | 2.0 | 3.0 if dtype.is_float() => x.repeated_product(exponent.abs() as u32),
            _ => return x.pow(exponent).cast(dtype),
        };
        if exponent < 0.0 { power.reciprocal() } else { power }.cast(dtype)
    }

    /// Reduces along the program's axis, which is kept with size 1 so that the result broadcasts
    /// back. The operand is first broadcast to the whole iteration shape.
    pub fn reduce(&self, reduction: Reduction) -> Self {
        Self::new(Kind::Reduce(reduction), std::slice::from_ref(self), self.dtype())
    }

    /// The dtype of its values.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    fn new(kind: Kind, operands: &[Expr], dtype: DType) -> Self {
        Self(Arc::new(Term { kind, operands: operands.to_vec(), dtype }))
    }

    fn repeated_product(&self, count: u32) -> Self {
        // One, but still dependent on `self`, which decides an output's shape.
        let Some(top) = count.checked_ilog2() else { return self.eq(self).cast(self.dtype()) };
        (0..top).rev().fold(self.clone(), |power, bit| {
            let square = &power * &power;
            if count >> bit & 1 == 1 { square * self } else { square }
        })
    }
}

/// Shows one level, since an expression may be very deep. A program shows all.
impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr({:?}: {})", self.0.kind, self.0.dtype)
    }
}

/// Takes a chain apart in a loop, where the derived drop would overflow the stack.
impl Drop for Term {
    fn drop(&mut self) {
        while let Some(operand) = self.operands.pop() {
            if let Some(mut term) = Arc::into_inner(operand.0) {
                self.operands.append(&mut term.operands);
            }
        }
    }
}
