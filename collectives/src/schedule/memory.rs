//! A rank's real buffers, and the steps that need no other rank.

use super::codec;
use super::elements::Elements;
use super::step::{Space, Span, Step};
use crate::reduce::{Pointers, Reducer, keep_residual, take_residual};

/// The spaces that steps refer to.
#[derive(Debug)]
pub(crate) struct Memory<'a> {
    pub(crate) input: &'a [u8],
    pub(crate) output: &'a mut [u8],
    pub(crate) scratch: &'a mut [u8],
    pub(crate) residual: &'a mut [u8],
}

impl Memory<'_> {
    pub(crate) fn read(&self, span: Span) -> &[u8] {
        match span.space {
            Space::Input => &self.input[span.range()],
            Space::Output => &self.output[span.range()],
            Space::Scratch => &self.scratch[span.range()],
            Space::Residual => &self.residual[span.range()],
        }
    }

    pub(crate) fn write(&mut self, span: Span) -> &mut [u8] {
        &mut self.writable(span.space).0[span.range()]
    }

    /// A space to write, and the other one that its steps may read beside the input.
    fn writable(&mut self, space: Space) -> (&mut [u8], &[u8]) {
        match space {
            Space::Input => unreachable!("no step writes the input"),
            Space::Output => (self.output, self.scratch),
            Space::Scratch => (self.scratch, self.output),
            Space::Residual => (self.residual, self.scratch),
        }
    }

    /// Two disjoint spans at once.
    fn pair(&mut self, from: Span, into: Span) -> (&[u8], &mut [u8]) {
        let input = self.input;
        let (target, other) = self.writable(into.space);
        if from.space != into.space {
            let source = if from.space == Space::Input { input } else { other };
            (&source[from.range()], &mut target[into.range()])
        } else if from.start < into.start {
            let (low, high) = target.split_at_mut(into.start);
            (&low[from.range()], &mut high[..into.len])
        } else {
            let (low, high) = target.split_at_mut(from.start);
            (&high[..from.len], &mut low[into.range()])
        }
    }
}

/// How one operation's elements are combined.
pub(crate) struct Arithmetic<'a> {
    pub(crate) elements: Elements,
    of_elements: Option<&'a Reducer>,
    /// That of the partial sums, where those are wider than the elements.
    of_sums: Option<Reducer>,
    pointers: &'a mut Pointers,
}

impl<'a> Arithmetic<'a> {
    #[inline]
    pub(crate) fn new(
        reducer: Option<&'a Reducer>,
        ranks: usize,
        pointers: &'a mut Pointers,
    ) -> Self {
        let wide = reducer.and_then(Reducer::widened);
        let elements = reducer.map_or(Elements::BYTES, |it| Elements {
            size: it.element_size(),
            codec: wide.is_some().then(|| codec::of_float(it.dtype().component())),
        });
        // A rank that is alone finishes its elements as they are.
        Self { elements, of_elements: reducer, of_sums: wide.filter(|_| ranks > 1), pointers }
    }

    /// Carries out a step other than a transfer.
    pub(crate) fn compute(&mut self, step: Step, memory: &mut Memory<'_>) {
        let reducers = self.of_elements.map(|it| (it, self.of_sums.as_ref().unwrap_or(it)));
        match (step, reducers) {
            (Step::Copy { from, into }, _) => {
                let (from, into) = memory.pair(from, into);
                into.copy_from_slice(from);
            }
            (Step::Encode { codec, from, into }, _) => {
                let (from, into) = memory.pair(from, into);
                codec.encode(from, into);
            }
            (Step::Decode { codec, from, into }, _) => {
                let (from, into) = memory.pair(from, into);
                codec.decode(from, into);
            }
            (Step::TakeResidual { from, into }, _) => {
                debug_assert_eq!(into.space, Space::Scratch);
                take_residual(
                    &mut memory.residual[from.range()],
                    &mut memory.scratch[into.range()],
                );
            }
            (Step::KeepResidual { from, into }, _) => {
                let (from, into) = memory.pair(from, into);
                keep_residual(from, into);
            }
            (Step::Reduce { from, into }, Some((_, of_sums))) => {
                let (from, into) = memory.pair(from, into);
                of_sums.combine(into, from, false);
            }
            (Step::Finish(span), Some((_, of_sums))) => of_sums.finish(memory.write(span)),
            (Step::Fold { first, count, into }, Some((reducer, _))) if into.len > 0 => {
                let (pieces, into) = memory.pair(Span { len: first.len * count, ..first }, into);
                reducer.fold(into, pieces.chunks(first.len).map(Some), self.pointers);
            }
            _ => {}
        }
    }
}
