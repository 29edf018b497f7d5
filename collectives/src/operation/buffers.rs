//! One form for the buffers of every call, and the ways into it.

use std::slice;

use rankwise_devices::{Buffer, BufferMut, View, ViewMut};

pub(crate) struct Buffers<'a, I, O> {
    /// Empty for an operation in place.
    pub(crate) inputs: &'a [I],
    pub(crate) outputs: &'a mut [O],
    /// Whether the call is a `_coalesced` one. Otherwise each side has at most one buffer.
    pub(crate) is_list: bool,
}

#[inline]
pub(crate) fn input<B>(data: &B) -> Buffers<'_, B, [u8; 0]> {
    Buffers { inputs: slice::from_ref(data), outputs: &mut [], is_list: false }
}

#[inline]
pub(crate) fn one<B>(data: &mut B) -> Buffers<'_, B, B> {
    Buffers { inputs: &[], outputs: slice::from_mut(data), is_list: false }
}

#[inline]
pub(crate) fn pair<I, O>((input, output): &mut (I, O)) -> Buffers<'_, I, O> {
    Buffers { inputs: slice::from_ref(input), outputs: slice::from_mut(output), is_list: false }
}

#[inline]
pub(crate) fn list<B>(tensors: &mut impl AsMut<[B]>) -> Buffers<'_, B, B> {
    Buffers { inputs: &[], outputs: tensors.as_mut(), is_list: true }
}

#[inline]
pub(crate) fn lists<I, O>(both: &mut (impl AsRef<[I]>, impl AsMut<[O]>)) -> Buffers<'_, I, O> {
    Buffers { inputs: both.0.as_ref(), outputs: both.1.as_mut(), is_list: true }
}

impl<I: Buffer, O: BufferMut> Buffers<'_, I, O> {
    /// Whether all are plain host memory, which for slices and vectors is known at compile time.
    #[inline]
    pub(crate) fn are_on_host(&mut self) -> bool {
        self.inputs.iter().all(|it| it.on_stream().is_none())
            && self.outputs.iter_mut().all(|it| it.on_stream_mut().is_none())
    }

    /// The bytes in all of them. They must be on the host.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        let views = self.inputs.iter().map(I::view).chain(self.outputs.iter().map(O::view));
        views.map(|view| view.bytes().len()).sum()
    }

    /// Gives `body` their views, allocating only for a list.
    #[inline(always)]
    pub(crate) fn with_views<T>(
        self,
        body: impl FnOnce(Buffers<'_, View<'_>, ViewMut<'_>>) -> T,
    ) -> T {
        let (mut inputs, mut outputs) =
            (self.inputs.iter().map(I::view), self.outputs.iter_mut().map(O::view_mut));
        if self.is_list {
            return body(lists(&mut (Vec::from_iter(inputs), Vec::from_iter(outputs))));
        }
        let (input, mut output) = (inputs.next(), outputs.next());
        body(Buffers { inputs: input.as_slice(), outputs: output.as_mut_slice(), is_list: false })
    }
}
