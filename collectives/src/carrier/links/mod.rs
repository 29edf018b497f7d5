//! Carries collectives over the group's links, by the steps of a [schedule](crate::schedule).

mod transfers;

use rankwise_transport::mesh::{Channel, Sleeper};
use transfers::Links;

use super::interface::{Carrier, Context, Pass};
use super::small::all_agree;
use crate::collective::Collective;
use crate::kind::Kind;
use crate::reduce::Pointers;
use crate::schedule::{self, Arithmetic, Step, Topology};
use crate::{Algorithm, Error};

#[derive(Debug)]
pub(super) struct Schedules {
    pub(super) links: Links,
    pub(super) topology: Topology,
    /// Takes the place of the cost model's choice.
    forced: Option<Algorithm>,
    pointers: Pointers,
}

impl Schedules {
    pub(super) fn new(
        channel: Channel,
        sleeper: Sleeper,
        topology: Topology,
        forced: Option<Algorithm>,
    ) -> Self {
        let pointers = Pointers::with_capacity(channel.size());
        Self { links: Links::new(channel, sleeper), topology, forced, pointers }
    }

    /// `residual` is that of a compressed sum, or empty.
    pub(super) fn run_with_residual(
        &mut self,
        context: &Context<'_>,
        pass: Pass<'_>,
        residual: &mut [f32],
    ) -> Result<(), Error> {
        let (Pass { collective, reducer, input, output }, rank) = (pass, context.rank);
        let collective = &Collective { has_residual: !residual.is_empty(), ..collective };
        // Even nothing has to be agreed on. In an all-to-all, every pair checks its own counts.
        if collective.kind != Kind::AllToAll && collective.parts.total(context.size) == 0 {
            return all_agree(self, context, true).map(drop);
        } else if collective.kind == Kind::AllGather && !input.is_empty() {
            output[collective.parts.range(rank)].copy_from_slice(input);
        }
        let Self { links, topology, forced, pointers } = self;
        let mut arithmetic = Arithmetic::new(reducer, context.size, pointers);
        let elements = arithmetic.elements;
        let algorithm = forced.unwrap_or_else(|| schedule::choose(collective, topology, elements));
        let buffers = (input, output, bytemuck::cast_slice_mut(residual));
        links.with_memory(schedule::depth(collective, topology), buffers, |links, memory| {
            let mut result = Ok(());
            schedule::emit(collective, algorithm, topology, rank, elements, &mut |step| {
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
}

impl Carrier<Pass<'_>> for Schedules {
    #[inline]
    fn run(&mut self, context: &Context<'_>, pass: Pass<'_>) -> Result<(), Error> {
        self.run_with_residual(context, pass, &mut [])
    }
}
