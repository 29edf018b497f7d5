//! Operations as a whole group sees them, and what each should leave in its outputs.

use std::ops::Range;

use super::outcome::{Failure, require};
use crate::schedule::{Collective, Parts};

/// The longest buffer, so that sums and products of lengths cannot overflow.
const MAX_BYTES: usize = usize::MAX >> 20;

/// A collective operation. Lengths are in bytes, and `parts` has the length of each rank's part.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are described above")]
pub enum Operation {
    /// Every rank gets the sum.
    AllReduce { len: usize },
    /// Every rank gets the root's tensor.
    Broadcast { len: usize, root: usize },
    /// The root gets the sum.
    Reduce { len: usize, root: usize },
    /// Every rank gets all parts.
    AllGather { parts: Vec<usize> },
    /// The root gets all parts.
    Gather { parts: Vec<usize>, root: usize },
    /// Every rank gets its part from the root.
    Scatter { parts: Vec<usize>, root: usize },
    /// Every rank gets its part of the sum.
    ReduceScatter { parts: Vec<usize> },
    /// Every rank sends `len` bytes to each.
    AllToAll { len: usize },
    /// Rank `i` sends `parts[i][j]` bytes to rank `j`.
    UnevenAllToAll { parts: Vec<Vec<usize>> },
}

/// [`Parts`] that own their offsets.
enum Division {
    Even(usize),
    Uneven(Vec<usize>),
}

impl Division {
    fn new(lens: &[usize]) -> Self {
        if lens.iter().all(|&len| len == lens[0]) {
            return Self::Even(lens[0]);
        }
        let mut offsets = vec![0];
        lens.iter().for_each(|len| offsets.push(offsets[offsets.len() - 1] + len));
        Self::Uneven(offsets)
    }

    fn parts(&self) -> Parts<'_> {
        match self {
            Self::Even(len) => Parts::Even(*len),
            Self::Uneven(offsets) => Parts::Uneven(offsets),
        }
    }
}

/// A checked operation.
pub(super) struct Plan<'a> {
    operation: &'a Operation,
    pub(super) ranks: usize,
    /// That of `parts`; for an uneven all-to-all, of each rank's input and then of each output.
    divisions: Vec<Division>,
}

/// The buffers of one rank.
pub(super) struct Buffers {
    pub(super) input_len: usize,
    pub(super) output_len: usize,
    pub(super) output_is_read_only: bool,
    /// Where the output starts with the rank's own values.
    pub(super) given: Range<usize>,
}

/// Where a stretch of an output comes from.
pub(super) struct Origin {
    pub(super) output: Range<usize>,
    /// One rank, or `None` for the sum over all.
    pub(super) rank: Option<usize>,
    /// Where it starts among that rank's own values.
    pub(super) start: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        operation: &'a Operation,
        ranks: usize,
        element_size: usize,
    ) -> Result<Self, Failure> {
        let check_len = |&len: &usize| {
            require(len <= MAX_BYTES && len.is_multiple_of(element_size), || {
                format!("{len} bytes is not a multiple of {element_size} up to {MAX_BYTES}")
            })
        };
        let check_count =
            |count: usize| require(count == ranks, || format!("{count} parts for {ranks} ranks"));
        let divide = |lens: &[usize]| {
            check_count(lens.len())?;
            lens.iter().try_for_each(check_len).map(|()| Division::new(lens))
        };
        let divisions = match operation {
            Operation::AllReduce { len }
            | Operation::Broadcast { len, .. }
            | Operation::Reduce { len, .. }
            | Operation::AllToAll { len } => check_len(len).map(|()| Vec::new())?,
            Operation::AllGather { parts }
            | Operation::Gather { parts, .. }
            | Operation::Scatter { parts, .. }
            | Operation::ReduceScatter { parts } => vec![divide(parts)?],
            Operation::UnevenAllToAll { parts } => {
                check_count(parts.len())?;
                let rows = parts.iter().map(|row| divide(row));
                let column = |to: usize| parts.iter().map(|row| row[to]).collect::<Vec<_>>();
                rows.chain((0..ranks).map(|to| divide(&column(to)))).collect::<Result<_, _>>()?
            }
        };
        let plan = Self { operation, ranks, divisions };
        let root = plan.collective(0).root().unwrap_or(0);
        require(root < ranks, || format!("root {root} is not one of {ranks} ranks"))?;
        Ok(plan)
    }

    pub(super) fn collective(&self, rank: usize) -> Collective<'_> {
        let parts = |index: usize| self.divisions[index].parts();
        match *self.operation {
            Operation::AllReduce { len } => Collective::AllReduce { len },
            Operation::Broadcast { len, root } => Collective::Broadcast { len, root },
            Operation::Reduce { len, root } => Collective::Reduce { len, root },
            Operation::AllGather { .. } => Collective::AllGather { parts: parts(0) },
            Operation::Gather { root, .. } => Collective::Gather { parts: parts(0), root },
            Operation::Scatter { root, .. } => Collective::Scatter { parts: parts(0), root },
            Operation::ReduceScatter { .. } => Collective::ReduceScatter { parts: parts(0) },
            Operation::AllToAll { len } => {
                Collective::AllToAll { send: Parts::Even(len), receive: Parts::Even(len) }
            }
            Operation::UnevenAllToAll { .. } => {
                Collective::AllToAll { send: parts(rank), receive: parts(self.ranks + rank) }
            }
        }
    }

    pub(super) fn buffers(&self, rank: usize) -> Buffers {
        let (own, total) = (|p: Parts| p.range(rank).len(), |p: Parts| p.total(self.ranks));
        let on_root = |root: usize, len: usize| if rank == root { len } else { 0 };
        let (input_len, output_len, given, output_is_read_only) = match self.collective(rank) {
            Collective::AllReduce { len } => (0, len, 0..len, false),
            Collective::Broadcast { len, root } => (0, len, 0..on_root(root, len), rank == root),
            Collective::Reduce { len, root } => (0, len, 0..len, rank != root),
            Collective::AllGather { parts } => (0, total(parts), parts.range(rank), false),
            Collective::Gather { parts, root } => {
                (own(parts), on_root(root, total(parts)), 0..0, false)
            }
            Collective::Scatter { parts, root } => {
                (on_root(root, total(parts)), own(parts), 0..0, false)
            }
            Collective::ReduceScatter { parts } => (total(parts), own(parts), 0..0, false),
            Collective::AllToAll { send, receive } => (total(send), total(receive), 0..0, false),
        };
        Buffers { input_len, output_len, output_is_read_only, given }
    }

    /// What the output of `rank` should hold at the end.
    pub(super) fn origins(&self, rank: usize) -> Vec<Origin> {
        let whole = |from: Option<usize>, source: Range<usize>| {
            vec![Origin { output: 0..source.len(), rank: from, start: source.start }]
        };
        let each = |parts: Parts, start: &dyn Fn(usize) -> usize| {
            let origin =
                |from| Origin { output: parts.range(from), rank: Some(from), start: start(from) };
            (0..self.ranks).map(origin).collect()
        };
        match self.collective(rank) {
            Collective::AllReduce { len } => whole(None, 0..len),
            Collective::Broadcast { len, root } => whole(Some(root), 0..len),
            Collective::Reduce { len, root } => whole((rank != root).then_some(rank), 0..len),
            Collective::AllGather { parts } => each(parts, &|from| parts.range(from).start),
            Collective::Gather { parts, root } if rank == root => each(parts, &|_| 0),
            Collective::Gather { .. } => Vec::new(),
            Collective::Scatter { parts, root } => whole(Some(root), parts.range(rank)),
            Collective::ReduceScatter { parts } => whole(None, parts.range(rank)),
            Collective::AllToAll { receive, .. } => {
                each(receive, &|from| match self.collective(from) {
                    Collective::AllToAll { send, .. } => send.range(rank).start,
                    _ => unreachable!("all ranks run the same operation"),
                })
            }
        }
    }
}
