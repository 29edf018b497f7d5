//! Long exchanges that each rank copies once, through the kernel, where that is allowed and faster.
//!
//! Whether it is faster depends on the processor, the kernel and the length. Moving data can't change
//! its bits, so a group times both ways in its first calls of each length, and keeps the better.
//!
//! The copy is `process_vm_readv`. On AMD's cores the arena wins, while on a Xeon Open MPI's single
//! copy beat it twofold. Where the kernel refuses, as under Yama's `ptrace_scope=1`, the group
//! keeps the arena.

use std::io;
use std::time::Instant;

use rankwise_transport::shm::{Loan, Ticket};

use super::{SharedMemory, Stop};
use crate::carrier::small::all_agree;
use crate::carrier::{Context, Pass};
use crate::kind::Kind;

/// For a shorter part, the system calls cost more than the second copy.
pub(super) const MIN_PART_BYTES: usize = 32 << 10;
/// The calls that are timed, through the arena and through the kernel in turn.
pub(super) const TRIAL_CALLS: usize = 6;
/// The kernel has to win by more than chance.
const MARGIN: f64 = 0.95;

/// What a group knows of the two ways. Its ranks always choose alike.
#[derive(Debug, Default)]
pub(super) struct Trials {
    /// For each collective, and power of two of its longest part.
    trials: Vec<((Kind, u32), Trial)>,
    /// Some rank could not read another's memory.
    pub(super) is_denied: bool,
    /// Peers' process numbers are known to mean the same here.
    pub(super) knows_peers: bool,
}

#[derive(Clone, Copy, Debug)]
enum Trial {
    /// With each way's least time for a byte.
    Open {
        calls: usize,
        best: [f64; 2],
    },
    Decided {
        uses_kernel: bool,
    },
}

impl Trials {
    fn of(&mut self, kind: Kind, longest: usize) -> &mut Trial {
        let key = (kind, longest.ilog2());
        let index = self.trials.iter().position(|it| it.0 == key).unwrap_or_else(|| {
            self.trials.push((key, Trial::Open { calls: 0, best: [f64::INFINITY; 2] }));
            self.trials.len() - 1
        });
        &mut self.trials[index].1
    }
}

impl SharedMemory {
    #[inline(never)]
    pub(super) fn exchange_long(
        &mut self,
        context: &Context<'_>,
        pass: &mut Pass<'_>,
        longest: usize,
    ) -> Result<(), Stop> {
        let kind = pass.collective.kind;
        let (calls, mut best) = match *self.trials.of(kind, longest) {
            Trial::Open { calls, best } => (calls, best),
            Trial::Decided { uses_kernel } => {
                return self.exchange_by(context, pass, longest, uses_kernel);
            }
        };
        // A late rank must not count.
        self.publish(context, 0);
        self.wait_for_data(context)?;
        let (start, way) = (Instant::now(), calls % 2);
        self.exchange_by(context, pass, longest, way == 1)?;
        best[way] = best[way].min(start.elapsed().as_secs_f64() / longest as f64);
        *self.trials.of(kind, longest) = if calls + 1 < TRIAL_CALLS {
            Trial::Open { calls: calls + 1, best }
        } else {
            Trial::Decided { uses_kernel: all_agree(self, context, best[1] < MARGIN * best[0])? }
        };
        Ok(())
    }

    fn exchange_by(
        &mut self,
        context: &Context<'_>,
        pass: &mut Pass<'_>,
        longest: usize,
        uses_kernel: bool,
    ) -> Result<(), Stop> {
        if uses_kernel && self.copy_once(context, pass)? {
            return Ok(());
        }
        self.trials.is_denied |= uses_kernel;
        self.exchange(context, &pass.collective, longest, pass.input, pass.output)
    }

    /// Says whether all ranks got their data. Either way, what they give is unchanged.
    fn copy_once(
        &mut self,
        context: &Context<'_>,
        Pass { collective, input, output, .. }: &mut Pass<'_>,
    ) -> Result<bool, Stop> {
        let Context { rank, size, .. } = *context;
        let place = collective.target(rank, rank);
        let (before, rest) = output.split_at_mut(place.start);
        let (ours, after) = rest.split_at_mut(place.len());
        let (given, ours) = if input.is_empty() { (&*ours, None) } else { (*input, Some(ours)) };

        let mut loan = Loan::new().ok();
        for peer in context.peers() {
            let part = &given[collective.source(rank, peer)];
            let ticket = loan.as_mut().map_or(Ticket::default(), |loan| loan.ticket(part));
            let ticket = bytemuck::bytes_of(&ticket);
            self.arena.outgoing(Some(peer), ticket.len()).copy_from_slice(ticket);
        }
        self.publish(context, 0);
        if let Some(ours) = ours {
            ours.copy_from_slice(&given[collective.source(rank, rank)]);
        }
        self.wait_for_data(context)?;

        // Each starts with another peer, as readers of one process compete for its page tables.
        let read = (rank + 1..size).chain(0..rank).try_for_each(|peer| -> io::Result<()> {
            let ticket = self.arena.incoming(peer, false, size_of::<Ticket>());
            let (ticket, target) =
                (bytemuck::pod_read_unaligned(ticket), collective.target(peer, rank));
            // A stranger's bytes must not reach the output.
            if !self.trials.knows_peers {
                Loan::check(ticket)?;
            }
            let into = match target.start.checked_sub(place.end) {
                Some(start) => &mut after[start..][..target.len()],
                None => &mut before[target],
            };
            Loan::read(ticket, into)
        });
        self.trials.knows_peers |= read.is_ok();
        let read = read.inspect_err(|error| log::debug!("cannot read a peer's memory: {error}"));
        Ok(all_agree(self, context, read.is_ok())?)
    }
}
