//! Carries out a schedule's steps over the group's links.

use super::links::Links;
use super::{Context, Task};
use crate::reduce::{Pointers, Reducer};
use crate::schedule::{self, Collective, Space, Span, Step, Topology};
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
    algorithm: Algorithm,
    topology: &Topology,
    links: &mut Links,
    pointers: &mut Pointers,
) -> Result<(), Error> {
    if let (Collective::AllGather { parts }, false) = (collective, input.is_empty()) {
        output[parts.range(context.rank)].copy_from_slice(input);
    }
    links.with_scratch(|links, scratch| {
        let memory = &mut Memory { input, output, scratch };
        let element_size = reducer.map_or(1, Reducer::element_size);
        let mut result = Ok(());
        schedule::emit(&collective, algorithm, topology, context.rank, element_size, &mut |step| {
            if result.is_ok() {
                result = links.clear_way(context, memory, &step).and_then(|()| match step {
                    Step::Send { to: peer, from: span }
                    | Step::Receive { from: peer, into: span } => {
                        links.post(context, memory, step, peer, span)
                    }
                    local => {
                        compute(local, memory, reducer, pointers);
                        Ok(())
                    }
                });
            }
        });
        result.and_then(|()| links.drain(context, memory))
    })
}

fn compute(
    step: Step,
    memory: &mut Memory<'_>,
    reducer: Option<&Reducer>,
    pointers: &mut Pointers,
) {
    match (step, reducer) {
        (Step::Copy { from, into }, _) => {
            let (from, into) = memory.pair(from, into);
            into.copy_from_slice(from);
        }
        (Step::Reduce { from, into }, Some(reducer)) => {
            let (from, into) = memory.pair(from, into);
            reducer.combine(into, from, false);
        }
        (Step::Fold { first, count, into }, Some(reducer)) if into.len > 0 => {
            let (pieces, into) = memory.pair(Span { len: first.len * count, ..first }, into);
            reducer.fold(into, pieces.chunks(first.len).map(Some), pointers);
        }
        (Step::Prepare(span), Some(reducer)) => reducer.prepare(memory.write(span)),
        (Step::Finish(span), Some(reducer)) => reducer.finish(memory.write(span)),
        _ => {}
    }
}
