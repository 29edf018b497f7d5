//! Finding a NaN or an infinity among elements.

use rankwise_devices::{DType, Element, ElementVisitor, Number};

/// The index and value of the first element that is not finite.
pub(crate) fn first_not_finite(dtype: DType, bytes: &[u8]) -> Option<(usize, Number)> {
    dtype.visit(Search(bytes))
}

struct Search<'a>(&'a [u8]);

impl ElementVisitor for Search<'_> {
    type Output = Option<(usize, Number)>;

    fn visit<T: Element>(self) -> Self::Output {
        let values = self.0.chunks_exact(size_of::<T>()).map(|bytes| T::DTYPE.read(bytes));
        values.enumerate().find(|(_, value)| !value.is_finite())
    }
}
