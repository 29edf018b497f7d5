//! Carries out a schedule's steps over the group's links.

use super::links::Links;
use super::{Context, Task};
use crate::reduce::Pointers;
use crate::schedule::{self, Arithmetic, Collective, Step, Topology};
use crate::{Algorithm, Error};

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
    let mut arithmetic = Arithmetic::new(reducer, context.size, pointers);
    let elements = arithmetic.elements;
    let algorithm = forced.unwrap_or_else(|| schedule::choose(&collective, topology, elements));
    links.with_memory(input, output, |links, memory| {
        let mut result = Ok(());
        schedule::emit(&collective, algorithm, topology, context.rank, elements, &mut |step| {
            if result.is_ok() {
                result = links.clear_way(context, memory, &step).and_then(|()| match step {
                    Step::Send { to: peer, from: span }
                    | Step::Receive { from: peer, into: span } => {
                        links.post(context, memory, step, peer, span)
                    }
                    local => {
                        arithmetic.compute(local, memory);
                        Ok(())
                    }
                });
            }
        });
        result.and_then(|()| links.drain(context, memory))
    })
}
