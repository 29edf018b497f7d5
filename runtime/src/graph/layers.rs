//! Products, reductions, and the usual layers that are made of them.

use rankwise_devices::{DType, ElementType, Quantization};
use rankwise_jit::Reduction;

use super::infer::integers;
use super::operation::Operation;
use super::{Operand, Value};
use crate::engine::Dimension;

impl Value {
    /// The matrix product of floats, with NumPy's rules for batches and vectors.
    ///
    /// Transposed, sliced and broadcast operands are read where they lie. `f16` and `bf16` are
    /// multiplied as `f32`.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        let (is_row, is_column) = (self.rank() == Some(1), other.rank() == Some(1));
        let left = if is_row { self.unsqueeze(0) } else { self.clone() };
        let right = if is_column { other.unsqueeze(1) } else { other.clone() };
        let product = left.then(Operation::Matmul, &[&right]);
        let product = if is_row { product.squeeze(-2) } else { product };
        if is_column { product.squeeze(-1) } else { product }
    }

    /// Reduces along `axis`, which is kept with size 1 so that the result broadcasts back.
    #[track_caller]
    pub fn reduce(&self, reduction: Reduction, axis: isize) -> Self {
        self.then(Operation::Reduce(reduction, axis), &[])
    }

    /// Reduces all elements to one number.
    #[track_caller]
    pub fn reduce_all(&self, reduction: Reduction) -> Self {
        // Flattening first would keep a whole temporary out of the kernel that makes it.
        let flat = match self.rank() {
            Some(1) => self.clone(),
            Some(2..) if !self.is_half() => {
                self.reduce(reduction, -1).reshape([Dimension::Unknown])
            }
            _ => self.reshape([Dimension::Unknown]),
        };
        flat.reduce(reduction, 0).squeeze(0)
    }

    /// The sum along `axis`, which is dropped.
    #[track_caller]
    pub fn sum(&self, axis: isize) -> Self {
        self.reduce(Reduction::Sum, axis).squeeze(axis)
    }

    /// The mean along `axis`, which is dropped.
    #[track_caller]
    pub fn mean(&self, axis: isize) -> Self {
        self.reduce(Reduction::Mean, axis).squeeze(axis)
    }

    /// The greatest element along `axis`, which is dropped.
    #[track_caller]
    pub fn max(&self, axis: isize) -> Self {
        self.reduce(Reduction::Max, axis).squeeze(axis)
    }

    /// The least element along `axis`, which is dropped.
    #[track_caller]
    pub fn min(&self, axis: isize) -> Self {
        self.reduce(Reduction::Min, axis).squeeze(axis)
    }

    /// The sum of all elements.
    #[track_caller]
    pub fn sum_all(&self) -> Self {
        self.reduce_all(Reduction::Sum)
    }

    /// The mean of all elements.
    #[track_caller]
    pub fn mean_all(&self) -> Self {
        self.reduce_all(Reduction::Mean)
    }

    /// Probabilities along `axis`, from these logits.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Self {
        let wide = self.widened();
        let powers = (&wide - wide.peak(axis)).exp();
        self.narrow(&powers / powers.reduce(Reduction::Sum, axis))
    }

    /// The logarithm of [`softmax`](Self::softmax), which doesn't underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Self {
        let wide = self.widened();
        let shifted = &wide - wide.peak(axis);
        self.narrow(&shifted - shifted.exp().reduce(Reduction::Sum, axis).log())
    }

    /// Each example's loss, from logits along the last axis and the right class of each.
    ///
    /// A class out of range fails the run.
    #[track_caller]
    pub fn cross_entropy(&self, classes: &Self) -> Self {
        let (right, wide) = (self.pick(classes).unsqueeze(-1).widened(), self.widened());
        let peak = wide.peak(-1);
        let total = (wide - &peak).exp().reduce(Reduction::Sum, -1);
        self.narrow(peak - right + total.log()).squeeze(-1)
    }

    fn is_half(&self) -> bool {
        matches!(self.dtype_or_default(), DType::F16 | DType::BF16)
    }

    /// Half precision as `f32`, since a layer's squares and sums may overflow where its result doesn't.
    #[track_caller]
    fn widened(&self) -> Self {
        if self.is_half() { self.cast(DType::F32) } else { self.clone() }
    }

    /// What was computed from the [`widened`](Self::widened) value, in this one's dtype.
    #[track_caller]
    fn narrow(&self, wide: Self) -> Self {
        if self.is_half() { wide.cast(self.dtype_or_default()) } else { wide }
    }

    /// What to subtract to keep exponentials finite. It cancels out, so it has no gradient.
    #[track_caller]
    fn peak(&self, axis: isize) -> Self {
        self.reduce(Reduction::Max, axis).stop_gradient()
    }

    /// Gives each row along the last axis mean 0 and variance 1, and then a scale and a bias.
    #[track_caller]
    pub fn layer_norm(&self, scale: &Self, bias: &Self, epsilon: f64) -> Self {
        let wide = self.widened();
        let centred = &wide - wide.reduce(Reduction::Mean, -1);
        let variance = (&centred * &centred).reduce(Reduction::Mean, -1);
        self.narrow(centred * (variance + epsilon).rsqrt()) * scale + bias
    }

    /// The nearest quantised value to each of these floats. No gradient flows through it.
    #[track_caller]
    pub fn quantize(&self, quantization: Quantization) -> Self {
        let range = quantization.kind().range();
        let steps = (self.cast(DType::F32) / quantization.scale()).round();
        let steps = steps.is_nan().select(&0.0.beside(&steps), &steps) + quantization.zero_point();
        let stored = steps.clamp(*range.start(), *range.end()).cast(integers(quantization.kind()));
        stored.then(Operation::Retype(quantization.into()), &[])
    }

    /// The `f32`s that a quantised value stands for.
    #[track_caller]
    pub fn dequantize(&self) -> Self {
        match self.fact().map(|fact| fact.element_type) {
            Ok(ElementType::Quantized(quantization)) => {
                let stored = Operation::Retype(integers(quantization.kind()).into());
                (self.then(stored, &[]).cast(DType::F32) - quantization.zero_point())
                    * quantization.scale()
            }
            Ok(plain) => {
                self.graph.refuse(Operation::Retype(plain), format!("{plain} is not quantised"))
            }
            Err(_) => self.clone(),
        }
    }
}
