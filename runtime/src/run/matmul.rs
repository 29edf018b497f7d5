//! Matrix products on the CPU, which read their operands under any strides.

use std::sync::{Mutex, PoisonError};

use rankwise_devices::{DType, DeviceId, Element, Layout, TensorMut, TensorRef};
use rankwise_jit::Jit;

use crate::Fault;
use crate::error::require;

/// The multiply-adds that are worth another thread, which packs the right operand again: about a millisecond's.
const WORK_PER_THREAD: usize = 1 << 25;

/// `matrixmultiply`'s signature: sizes, then each matrix with its row and column strides.
#[rustfmt::skip]
type Gemm<T> = unsafe fn(
    usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize,
);

pub fn matmul(
    a: TensorRef<'_>,
    b: TensorRef<'_>,
    product: &mut TensorMut<'_>,
    jit: &Jit,
) -> Result<(), Fault> {
    let fits = |x: TensorRef<'_>| {
        x.device() == DeviceId::Cpu && x.element_type() == product.element_type()
    };
    require!(fits(a) && fits(b), "it can't multiply {a:?} by {b:?}");
    match product.element_type().dtype() {
        Some(DType::F64) => run::<f64>(matrixmultiply::dgemm, a, b, product, jit),
        _ => run::<f32>(matrixmultiply::sgemm, a, b, product, jit),
    }
}

fn run<T: Element + From<u8>>(
    gemm: Gemm<T>,
    a: TensorRef<'_>,
    b: TensorRef<'_>,
    product: &mut TensorMut<'_>,
    jit: &Jit,
) -> Result<(), Fault> {
    let whole = *product.layout();
    let (&[ref batch @ .., rows, columns], &[.., inner]) = (whole.shape(), a.shape()) else {
        return Err(format!("it can't multiply {a:?} by {b:?}").into());
    };
    let elements = product.as_mut_slice::<T>()?;
    if elements.is_empty() || inner == 0 {
        elements.fill(0.into());
        return Ok(());
    }
    let (left, right) = arrange([a, b], batch, [rows, inner, columns], |_| true)?;
    let product = Product { gemm, a: a.with_layout(left)?, b: b.with_layout(right)? };

    // Each row is summed in the same order whoever computes it, so threads change no bit.
    let tasks = (elements.len().saturating_mul(inner) / WORK_PER_THREAD).clamp(1, jit.threads());
    let share = (elements.len() / columns).div_ceil(tasks);
    let parts = Mutex::new(elements.chunks_mut(share * columns).enumerate());
    jit.parallel_for(tasks, |_| {
        let part = parts.lock().unwrap_or_else(PoisonError::into_inner).next();
        if let Some((index, rows)) = part {
            product.compute(index * share, rows);
        }
    });
    Ok(())
}

/// The operands' layouts over the whole batch. Many matrices times one become a single tall
/// product, which packs the one only once, if the many allow it and the tall matrix `fits`.
pub(super) fn arrange(
    [a, b]: [TensorRef<'_>; 2],
    batch: &[usize],
    [rows, inner, columns]: [usize; 3],
    fits: impl Fn(&Layout) -> bool,
) -> rankwise_devices::Result<(Layout, Layout)> {
    let spread =
        |x: TensorRef<'_>, last: [usize; 2]| x.layout().broadcast_to(&[batch, &last].concat());
    let (left, right) = (spread(a, [rows, inner])?, spread(b, [inner, columns])?);
    let is_shared = (0..batch.len()).all(|axis| batch[axis] == 1 || right.strides()[axis] == 0);
    if is_shared
        && let Ok(tall) = left.reshape(&[left.len() / inner, inner])
        && fits(&tall)
    {
        let one = Layout::new(&[inner, columns], &right.strides()[batch.len()..], right.offset())?;
        return Ok((tall, one));
    }
    Ok((left, right))
}

/// Host operands of `T` with the same batch axes, whose inner sizes agree and are not zero.
#[derive(Clone, Copy)]
struct Product<'a, T> {
    gemm: Gemm<T>,
    a: TensorRef<'a>,
    b: TensorRef<'a>,
}

impl<T: Element + From<u8>> Product<'_, T> {
    /// Fills `target` with whole rows of the result, from `row` on, counted over all batches.
    fn compute(self, mut row: usize, mut target: &mut [T]) {
        let (a, b) = (self.a.layout(), self.b.layout());
        let axis = a.rank() - 2;
        let (rows, inner, columns) = (a.shape()[axis], a.shape()[axis + 1], b.shape()[axis + 1]);
        let stride = |layout: &Layout, at: usize| layout.strides()[axis + at] as isize;
        while !target.is_empty() {
            let count = (rows - row % rows).min(target.len() / columns);
            let (mut matrix, mut left, mut right) = (row / rows, row % rows * a.strides()[axis], 0);
            for (axis, size) in a.shape()[..axis].iter().enumerate().rev() {
                left += matrix % size * a.strides()[axis];
                right += matrix % size * b.strides()[axis];
                matrix /= size;
            }
            let (part, rest) = target.split_at_mut(count * columns);
            // SAFETY: the offsets and strides name elements of the two layouts, which lie in their
            // borrows, and `part` has `count` contiguous rows.
            #[rustfmt::skip]
            unsafe {
                (self.gemm)(
                    count, inner, columns, 1.into(),
                    self.a.as_ptr().cast::<T>().add(left), stride(a, 0), stride(a, 1),
                    self.b.as_ptr().cast::<T>().add(right), stride(b, 0), stride(b, 1),
                    0.into(), part.as_mut_ptr(), columns as isize, 1,
                );
            };
            (row, target) = (row + count, rest);
        }
    }
}
