//! Every collective that only moves data, through an arena.

use rankwise_transport::shm::Destination;

use super::{SharedMemory, Stop};
use crate::carrier::Context;
use crate::collective::{Collective, Parts};
use crate::cut::{rounds, within};
use crate::kind::{Flow, Kind, Shape};

impl SharedMemory {
    pub(super) fn exchange(
        &mut self,
        context: &Context<'_>,
        collective: &Collective<'_>,
        longest: usize,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Stop> {
        if collective.kind == Kind::Broadcast {
            // A short one is a tenth faster in a copy of the code that knows its shape.
            let known =
                Collective::new(Kind::Broadcast, collective.root, Parts::Even(output.len()));
            return self.move_pieces(context, &known, output.len(), &[], output);
        }
        self.move_pieces(context, collective, longest, input, output)
    }

    #[inline(always)]
    fn move_pieces(
        &mut self,
        context: &Context<'_>,
        collective: &Collective<'_>,
        longest: usize,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Stop> {
        let (rank, Shape { flow, scatters, .. }) = (context.rank, collective.kind.shape());
        let senders = collective.senders(context.size);
        let (gives, gets) = (senders.contains(&rank), collective.writes(rank));
        let (source, target) = (collective.source(rank, rank), collective.target(rank, rank));
        let is_in_output = input.is_empty() && !source.is_empty();
        let destination = Destination::of_output(output.len());
        for piece in rounds(longest, if scatters { self.slot_piece() } else { self.piece() }) {
            let (source, target) = (within(source.clone(), &piece), within(target.clone(), &piece));
            if !gives || flow == Flow::ToRoot && gets {
                self.publish(context, 0);
            } else if scatters {
                self.show_each(context, input, collective.parts, &piece);
            } else if is_in_output {
                self.show_all(context, &output[target.clone()]);
            } else {
                self.show_all(context, &input[source.clone()]);
            }
            if gives && gets && !is_in_output {
                destination.copy(&input[source], &mut output[target]);
            }
            self.wait_for_data(context)?;
            for peer in senders.clone().filter(|&peer| gets && peer != rank) {
                let theirs = &mut output[within(collective.target(peer, rank), &piece)];
                if flow == Flow::All {
                    destination.copy(self.arena.incoming(peer, !scatters, theirs.len()), theirs);
                } else {
                    self.arena.take(peer, !scatters, theirs, destination);
                }
            }
        }
        Ok(())
    }
}
