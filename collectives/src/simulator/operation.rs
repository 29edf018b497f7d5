//! Operations as a whole group sees them, and what each should leave in its outputs.

use std::ops::Range;

use super::outcome::{Failure, require};
use crate::collective::{Collective, Division, Parts};
use crate::kind::Kind;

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
            lens.iter().try_for_each(check_len)?;
            let is_even = lens.iter().all(|&len| len == lens[0]);
            Ok(if is_even {
                Division::Even(lens[0])
            } else {
                Division::uneven(lens.iter().copied())
            })
        };
        let divisions = match operation {
            Operation::AllReduce { len }
            | Operation::Broadcast { len, .. }
            | Operation::Reduce { len, .. }
            | Operation::AllToAll { len } => check_len(len).map(|()| vec![Division::Even(*len)])?,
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
        let (kind, root) = match *self.operation {
            Operation::AllReduce { .. } => (Kind::AllReduce, 0),
            Operation::Broadcast { root, .. } => (Kind::Broadcast, root),
            Operation::Reduce { root, .. } => (Kind::Reduce, root),
            Operation::AllGather { .. } => (Kind::AllGather, 0),
            Operation::Gather { root, .. } => (Kind::Gather, root),
            Operation::Scatter { root, .. } => (Kind::Scatter, root),
            Operation::ReduceScatter { .. } => (Kind::ReduceScatter, 0),
            Operation::AllToAll { .. } => (Kind::AllToAll, 0),
            Operation::UnevenAllToAll { .. } => {
                let (parts, received) = (parts(rank), parts(self.ranks + rank));
                return Collective { received, ..Collective::new(Kind::AllToAll, 0, parts) };
            }
        };
        Collective::new(kind, root, parts(0))
    }

    pub(super) fn buffers(&self, rank: usize) -> Buffers {
        let Collective { kind, root, parts, received, .. } = self.collective(rank);
        let (len, total) = (parts.range(rank).len(), parts.total(self.ranks));
        let on_root = |len: usize| if rank == root { len } else { 0 };
        let (input_len, output_len, given, output_is_read_only) = match kind {
            Kind::AllReduce => (0, len, 0..len, false),
            Kind::Broadcast => (0, len, 0..on_root(len), rank == root),
            Kind::Reduce => (0, len, 0..len, rank != root),
            Kind::AllGather => (0, total, parts.range(rank), false),
            Kind::Gather => (len, on_root(total), 0..0, false),
            Kind::Scatter => (on_root(total), len, 0..0, false),
            Kind::ReduceScatter => (total, len, 0..0, false),
            _ => (total, received.total(self.ranks), 0..0, false),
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
        let Collective { kind, root, parts, received, .. } = self.collective(rank);
        let len = parts.range(rank).len();
        match kind {
            Kind::AllReduce => whole(None, 0..len),
            Kind::Broadcast => whole(Some(root), 0..len),
            Kind::Reduce => whole((rank != root).then_some(rank), 0..len),
            Kind::AllGather => each(parts, &|from| parts.range(from).start),
            Kind::Gather if rank == root => each(parts, &|_| 0),
            Kind::Gather => Vec::new(),
            Kind::Scatter => whole(Some(root), parts.range(rank)),
            Kind::ReduceScatter => whole(None, parts.range(rank)),
            _ => each(received, &|from| self.collective(from).parts.range(rank).start),
        }
    }
}
