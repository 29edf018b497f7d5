//! Carries out a schedule's steps over the group's links.

use super::links::Links;
use super::{Context, Task};
use crate::reduce::{self, Pointers, Reducer};
use crate::schedule::{self, Collective, Elements, Space, Span, Step, Topology};
use crate::{Algorithm, Error};

/// The three spaces that steps refer to.
#[derive(Debug)]
pub(super) struct Memory<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
    scratch: &'a mut [u8],
}

impl Memory<'_> {
    pub(super) fn read(&self, span: Span) -> &[u8] {
        match span.space {
            Space::Input => &self.input[span.range()],
            Space::Output => &self.output[span.range()],
            Space::Scratch => &self.scratch[span.range()],
        }
    }

    pub(super) fn write(&mut self, span: Span) -> &mut [u8] {
        debug_assert_ne!(span.space, Space::Input);
        &mut (if span.space == Space::Output { &mut self.output } else { &mut self.scratch })
            [span.range()]
    }

    /// Two disjoint spans at once.
    fn pair(&mut self, from: Span, into: Span) -> (&[u8], &mut [u8]) {
        let (target, other) = match into.space {
            Space::Output => (&mut *self.output, &*self.scratch),
            _ => (&mut *self.scratch, &*self.output),
        };
        if from.space != into.space {
            let source = if from.space == Space::Input { self.input } else { other };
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

pub(super) fn run(
    context: &Context<'_>,
    Task { collective, reducer, input, output }: Task<'_>,
    forced: Option<Algorithm>,
    topology: &Topology,
    links: &mut Links,
    pointers: &mut Pointers,
) -> Result<(), Error> {
    if let (Collective::AllGather { parts }, false) = (collective, input.is_empty()) {
        output[parts.range(context.rank)].copy_from_slice(input);
    }
    let wide = reducer.and_then(Reducer::widened);
    let elements = reducer
        .map_or(Elements::BYTES, |it| Elements { size: it.element_size(), widen: wide.is_some() });
    let algorithm = forced.unwrap_or_else(|| schedule::choose(&collective, topology, elements));
    // A rank that is alone finishes its elements as they are.
    let of_sums = wide.as_ref().filter(|_| context.size > 1).or(reducer);
    links.with_scratch(|links, scratch| {
        let memory = &mut Memory { input, output, scratch };
        let mut result = Ok(());
        schedule::emit(&collective, algorithm, topology, context.rank, elements, &mut |step| {
            if result.is_ok() {
                result = links.clear_way(context, memory, &step).and_then(|()| match step {
                    Step::Send { to: peer, from: span }
                    | Step::Receive { from: peer, into: span } => {
                        links.post(context, memory, step, peer, span)
                    }
                    local => {
                        compute(local, memory, reducer.zip(of_sums), pointers);
                        Ok(())
                    }
                });
            }
        });
        result.and_then(|()| links.drain(context, memory))
    })
}

/// `reducers` are those of the elements, and of their partial sums.
fn compute(
    step: Step,
    memory: &mut Memory<'_>,
    reducers: Option<(&Reducer, &Reducer)>,
    pointers: &mut Pointers,
) {
    match (step, reducers) {
        (Step::Copy { from, into }, _) => {
            let (from, into) = memory.pair(from, into);
            into.copy_from_slice(from);
        }
        (Step::Reduce { from, into }, Some((_, of_sums))) => {
            let (from, into) = memory.pair(from, into);
            of_sums.combine(into, from, false);
        }
        (Step::Finish(span), Some((_, of_sums))) => of_sums.finish(memory.write(span)),
        (Step::Fold { first, count, into }, Some((reducer, _))) if into.len > 0 => {
            let (pieces, into) = memory.pair(Span { len: first.len * count, ..first }, into);
            reducer.fold(into, pieces.chunks(first.len).map(Some), pointers);
        }
        (Step::Widen { from, into }, Some((reducer, _))) => {
            let (from, into) = memory.pair(from, into);
            reduce::widen(reducer.dtype(), from, into);
        }
        (Step::Narrow { from, into }, Some((reducer, _))) => {
            let (from, into) = memory.pair(from, into);
            reduce::narrow(reducer.dtype(), from, into);
        }
        _ => {}
    }
}
