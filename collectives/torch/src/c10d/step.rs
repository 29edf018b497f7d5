//! One operation on PyTorch's memory, in its blocking and its asynchronous form.

use rankwise_collectives::{Error, ProcessGroup, RawBuffer, ReduceOp};

use super::part::Part;

/// `RwKind`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
#[expect(dead_code, reason = "C++ makes them")]
pub(super) enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    AllGatherInPlace,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Send,
    Recv,
}

#[derive(Debug)]
pub(super) enum Operands {
    /// An input and an output, of which one that the operation lacks is empty.
    One(RawBuffer, RawBuffer),
    Coalesced(Vec<RawBuffer>, Vec<RawBuffer>),
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) kind: Kind,
    pub(super) op: ReduceOp,
    /// Out of range for a receive from anyone.
    pub(super) peer: usize,
    pub(super) tag: u64,
    pub(super) operands: Operands,
    pub(super) counts: Vec<usize>,
}

/// Both forms of each collective from one table. Buffers come before the semicolon.
macro_rules! collective {
    ($step:ident, $form:ident) => {{
        use Kind::*;
        let Step { kind, op, peer: root, operands, counts, .. } = $step;
        let (sent, received) = counts.split_at(counts.len() / 2);
        #[allow(unused_mut, reason = "only the blocking form borrows")]
        match operands {
            Operands::Coalesced(mut i, mut o) => match kind {
                AllGather => $form!(all_gather_coalesced / start_all_gather_coalesced(i, o;)),
                ReduceScatter => {
                    $form!(reduce_scatter_coalesced / start_reduce_scatter_coalesced(i, o; op))
                }
                _ => $form!(all_reduce_coalesced / start_all_reduce_coalesced(o; op)),
            },
            Operands::One(mut i, mut o) => match (kind, counts.is_empty()) {
                (Barrier | Send | Recv, _) => $form!(barrier / start_barrier(;)),
                (Broadcast, _) => $form!(broadcast / start_broadcast(o; root)),
                (AllReduce, _) => $form!(all_reduce / start_all_reduce(o; op)),
                (Reduce, _) => $form!(reduce / start_reduce(o; op, root)),
                (AllGather, true) => $form!(all_gather / start_all_gather(i, o;)),
                (AllGather, false) => {
                    $form!(all_gather_uneven / start_all_gather_uneven(i, o; &counts))
                }
                (AllGatherInPlace, _) => {
                    $form!(all_gather_in_place / start_all_gather_in_place(o;))
                }
                (Gather, _) => $form!(gather / start_gather(i, o; root)),
                (Scatter, _) => $form!(scatter / start_scatter(i, o; root)),
                (ReduceScatter, true) => $form!(reduce_scatter / start_reduce_scatter(i, o; op)),
                (ReduceScatter, false) => {
                    $form!(reduce_scatter_uneven / start_reduce_scatter_uneven(i, o; &counts, op))
                }
                // A rank whose own parts are even can't know that its peers' are.
                (AllToAll, _) => {
                    $form!(all_to_all_uneven / start_all_to_all_uneven(i, o; sent, received))
                }
            },
        }
    }};
}

impl Step {
    /// Messages have no blocking form in PyTorch, so this is a collective.
    #[inline]
    #[allow(clippy::unnecessary_mut_passed, reason = "inputs and outputs are passed alike")]
    pub(super) fn run(self, group: &ProcessGroup) -> Result<(), Error> {
        macro_rules! run {
            ($run:ident / $start:ident ($($buffer:ident),*; $($rest:expr),*)) => {
                group.$run($(&mut $buffer,)* $($rest),*)
            };
        }
        collective!(self, run)
    }

    pub(super) fn start(self, group: &ProcessGroup) -> Box<dyn Part> {
        macro_rules! start {
            ($run:ident / $start:ident ($($buffer:ident),*; $($rest:expr),*)) => {
                Box::new(group.$start($($buffer,)* $($rest),*)) as Box<dyn Part>
            };
        }
        match self {
            Self { kind: Kind::Send, operands: Operands::One(data, _), peer, tag, .. } => {
                Box::new(group.start_send(data, peer, tag))
            }
            Self { kind: Kind::Recv, operands: Operands::One(_, data), peer, tag, .. } => {
                Box::new(match peer < group.size() {
                    true => group.start_recv(data, peer, tag),
                    false => group.start_recv_any(data, tag),
                })
            }
            step => collective!(step, start),
        }
    }
}
