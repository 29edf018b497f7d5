//! Tensors as [`Buffer`]s.

use crate::view::Unusable;
use crate::{Buffer, BufferMut, DType, Dynamic, Error, Result, StreamView};
use crate::{Tensor, TensorMut, TensorRef, View, ViewMut};

/// What a view still says of a tensor whose bytes it cannot have.
#[derive(Clone, Copy)]
struct Outline {
    len: usize,
    dtype: DType,
}

impl Outline {
    #[inline]
    fn of(tensor: TensorRef<'_>) -> Self {
        let dtype = tensor.element_type().stored_as().unwrap_or(DType::U8);
        Self { len: tensor.layout().len(), dtype }
    }

    #[cold]
    fn because(self, error: &Error) -> Unusable {
        let reason = match error {
            Error::Shared { .. } => "its memory has other handles; drop them, or call `make_mut`",
            Error::WrongElementType { .. } => "it is quantised",
            Error::BadLayout { .. } => "it is not contiguous",
            _ => Unusable::ON_A_STREAM,
        };
        Unusable { len: self.len, reason }
    }

    fn unreadable<'a>(self, error: &Error) -> View<'a> {
        View::unusable(self.because(error), self.dtype)
    }

    fn unwritable<'a>(self, error: &Error) -> ViewMut<'a> {
        ViewMut::unusable(self.because(error), self.dtype)
    }
}

fn view_of(tensor: TensorRef<'_>) -> View<'_> {
    tensor.view().unwrap_or_else(|error| Outline::of(tensor).unreadable(&error))
}

fn view_mut_of(tensor: TensorMut<'_>) -> ViewMut<'_> {
    let outline = Outline::of(tensor.as_ref());
    tensor.into_view().unwrap_or_else(|error| outline.unwritable(&error))
}

impl<'a> StreamView<'a> {
    /// `None` if the tensor has a [`View`](crate::View).
    fn of(tensor: TensorRef<'a>) -> Option<Result<Self>> {
        tensor.view().is_err().then(|| {
            let (dtype, start) = (tensor.packed_dtype()?, tensor.as_ptr().cast_mut());
            let stream = tensor.stream().ok_or(Error::NoStream { device: tensor.device() })?;
            Ok(Self::new(stream, start, tensor.layout().len(), dtype))
        })
    }

    fn of_mut(tensor: TensorMut<'a>) -> Option<Result<Self>> {
        Self::of(tensor.into_ref()).map(|view| view.map(Self::writable))
    }
}

macro_rules! tensors {
    ($($tensor:ty: |$this:ident| $borrow:expr;)*) => {$(
        impl Buffer for $tensor {
            type Element = Dynamic;

            #[inline]
            fn view(&self) -> View<'_> {
                let $this = self;
                view_of($borrow)
            }

            #[inline]
            fn on_stream(&self) -> Option<Result<StreamView<'_>>> {
                let $this = self;
                StreamView::of($borrow)
            }
        }
    )*};
}

tensors! {
    Tensor: |tensor| tensor.as_ref();
    TensorRef<'_>: |tensor| *tensor;
    TensorMut<'_>: |tensor| tensor.as_ref();
}

impl BufferMut for TensorMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        view_mut_of(self.reborrow())
    }

    #[inline]
    fn on_stream_mut(&mut self) -> Option<Result<StreamView<'_>>> {
        StreamView::of_mut(self.reborrow())
    }
}

/// It can be written only while it [is unique](Tensor::is_unique).
impl BufferMut for Tensor {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        let outline = Outline::of(self.as_ref());
        self.as_mut().map_or_else(|error| outline.unwritable(&error), view_mut_of)
    }

    #[inline]
    fn on_stream_mut(&mut self) -> Option<Result<StreamView<'_>>> {
        self.as_mut().map_or_else(|error| Some(Err(error)), StreamView::of_mut)
    }
}
