//! Error feedback: what rounding leaves out of one call's `f32` values is added to the next one's.

use super::blocks::vectorised;

/// Moves `residual` into `values`.
pub(crate) fn take_residual(residual: &mut [u8], values: &mut [u8]) {
    vectorised(
        #[inline(always)]
        || {
            for (residual, value) in
                residual.as_chunks_mut().0.iter_mut().zip(values.as_chunks_mut().0)
            {
                *value = (f32::from_ne_bytes(*value) + f32::from_ne_bytes(*residual)).to_ne_bytes();
                *residual = [0; 4];
            }
        },
    );
}

/// Turns the `rounded` values into what they lack of the `exact` ones. A NaN or an infinity lacks
/// nothing, or it would come back in every later call. A subnormal lack is dropped too: no integer
/// can carry it, so it would stay, and slow the arithmetic of every later call.
pub(crate) fn keep_residual(exact: &[u8], rounded: &mut [u8]) {
    vectorised(
        #[inline(always)]
        || {
            for (exact, rounded) in exact.as_chunks().0.iter().zip(rounded.as_chunks_mut().0) {
                let lack = f32::from_ne_bytes(*exact) - f32::from_ne_bytes(*rounded);
                let is_normal = (f32::MIN_POSITIVE..=f32::MAX).contains(&lack.abs());
                *rounded = (if is_normal { lack } else { 0.0 }).to_ne_bytes();
            }
        },
    );
}
