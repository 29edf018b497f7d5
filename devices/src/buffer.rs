//! The traits through which operations take their tensors.

use std::sync::Arc;

use crate::{Element, Result, StreamView, View, ViewMut};

/// Contiguous elements that can be read, in host memory or [on a stream](Self::on_stream).
///
/// The trait is safe to implement. Users of a buffer must trust only the view that they hold:
/// another call may return other memory, another length or another dtype.
pub trait Buffer {
    /// The element's Rust type, or [`Dynamic`]. It lets a signature demand that two buffers agree.
    type Element;

    /// Borrows the elements. The view is [unusable](View::check) if the host cannot read them.
    fn view(&self) -> View<'_>;

    /// `None` for elements that the host can read now. Otherwise where they lie, or why they cannot
    /// be used at all, as those of a strided or quantised tensor.
    ///
    /// By default, elements that the host cannot read are refused. A wrapper that is to work on a
    /// GPU passes this call on to its tensor.
    #[inline]
    fn on_stream(&self) -> Option<Result<StreamView<'_>>> {
        self.view().check().err().map(Err)
    }
}

/// A [`Buffer`] that can also be written.
pub trait BufferMut: Buffer {
    /// Borrows the elements for writing. The view is [unusable](ViewMut::check) if the host cannot
    /// write them.
    fn view_mut(&mut self) -> ViewMut<'_>;

    /// [`on_stream`](Buffer::on_stream) for writing.
    #[inline]
    fn on_stream_mut(&mut self) -> Option<Result<StreamView<'_>>> {
        let refusal = self.view_mut().check().err();
        Self::on_stream(self).or(refusal.map(Err))
    }
}

/// The [`Buffer::Element`] of a buffer whose dtype is known only at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dynamic {}

macro_rules! sequences {
    ($([$($generics:tt)*] $sequence:ty),*) => {$(
        impl<T: Element, $($generics)*> Buffer for $sequence {
            type Element = T;

            #[inline]
            fn view(&self) -> View<'_> {
                View::from(&self[..])
            }
        }

        impl<T: Element, $($generics)*> BufferMut for $sequence {
            #[inline]
            fn view_mut(&mut self) -> ViewMut<'_> {
                ViewMut::from(&mut self[..])
            }
        }
    )*};
}

sequences!([][T], [] Vec<T>, [const N: usize] [T; N]);

macro_rules! pointers {
    (read: $($shared:ty),*; write: $($exclusive:ty),*) => {
        $(impl<B: Buffer + ?Sized> Buffer for $shared {
            type Element = B::Element;

            #[inline]
            fn view(&self) -> View<'_> {
                (**self).view()
            }

            #[inline]
            fn on_stream(&self) -> Option<Result<StreamView<'_>>> {
                (**self).on_stream()
            }
        })*

        $(impl<B: BufferMut + ?Sized> BufferMut for $exclusive {
            #[inline]
            fn view_mut(&mut self) -> ViewMut<'_> {
                (**self).view_mut()
            }

            #[inline]
            fn on_stream_mut(&mut self) -> Option<Result<StreamView<'_>>> {
                (**self).on_stream_mut()
            }
        })*
    };
}

pointers!(read: &B, &mut B, Box<B>, Arc<B>; write: &mut B, Box<B>);

impl Buffer for View<'_> {
    type Element = Dynamic;

    #[inline]
    fn view(&self) -> View<'_> {
        *self
    }
}

impl Buffer for ViewMut<'_> {
    type Element = Dynamic;

    #[inline]
    fn view(&self) -> View<'_> {
        self.shared()
    }
}

impl BufferMut for ViewMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.reborrow()
    }
}
