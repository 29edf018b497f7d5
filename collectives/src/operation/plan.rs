//! The checker, which holds a collective's arguments against its [shape](Shape), and what it makes.

use std::ops::Range;

use rankwise_devices::{DType, View, ViewMut};

use super::Operation;
use super::buffers::Buffers;
use super::layout::Layout;
use crate::collective::{Collective, Division};
use crate::kind::{Flow, Kind, Shape};
use crate::reduce::Reducer;
use crate::{ArgumentError, Call, ReduceOp};

pub(crate) type Checked<T> = Result<T, ArgumentError>;

/// A buffer, on the host or not, as far as the checker cares.
pub(crate) trait Extent {
    /// Its dtype and element count.
    fn extent(&self) -> (DType, usize);
}

impl Extent for View<'_> {
    #[inline]
    fn extent(&self) -> (DType, usize) {
        (self.dtype(), self.len())
    }
}

impl Extent for ViewMut<'_> {
    #[inline]
    fn extent(&self) -> (DType, usize) {
        (self.dtype(), self.len())
    }
}

/// A buffer's name in messages, and its extent.
type Named = (&'static str, (DType, usize));

/// A collective whose arguments have been checked.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) call: Call,
    pub(crate) kind: Kind,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) root: usize,
    pub(crate) dtype: DType,
    pub(crate) reduction: Option<ReduceOp>,
    /// `None` also for an empty list.
    pub(crate) reducer: Option<Reducer>,
    /// Each rank's part, of all tensors together.
    parts: Division,
    /// What an uneven all-to-all receives.
    received: Option<Division>,
    /// For a list, the bytes in one part of each tensor.
    pub(crate) list: Option<Vec<usize>>,
    /// If not, what the rank gives lies in its outputs.
    pub(crate) has_inputs: bool,
}

impl Plan {
    /// Unless they are a list, `buffers` has one output.
    #[inline(always)]
    pub(crate) fn new(
        operation: &Operation<'_>,
        buffers: &Buffers<'_, impl Extent, impl Extent>,
        rank: usize,
        size: usize,
    ) -> Checked<Self> {
        let Operation { kind, root, reduction, .. } = *operation;
        check_root(root, size)?;
        let (checker, mut list) = (Checker { shape: kind.shape(), rank, size, root }, None);
        let (call, dtype, parts, received) = if buffers.is_list {
            let (dtype, lengths) = checker.list(buffers)?;
            let total: usize = lengths.iter().sum();
            let call = Call::new(kind).of(dtype, total).coalesced(lengths.iter().copied());
            list = Some(lengths.into_iter().map(|len| len * dtype.size()).collect());
            (call, dtype, Division::Even(total * dtype.size()), None)
        } else {
            let input = buffers.inputs.first().map(Extent::extent);
            checker.single(operation, input, buffers.outputs[0].extent())?
        };
        let call = reduction.map_or(call, |op| call.reducing(op)).rooted(root);
        let reducer = match reduction {
            Some(op) if !buffers.outputs.is_empty() => Some(reducer(dtype, op, size)?),
            _ => None,
        };
        let has_inputs = !buffers.inputs.is_empty();
        Ok(Self {
            call,
            kind,
            rank,
            size,
            root,
            dtype,
            reduction,
            reducer,
            parts,
            received,
            list,
            has_inputs,
        })
    }

    #[inline]
    pub(crate) fn collective(&self) -> Collective<'_> {
        let parts = self.parts.parts();
        let received = self.received.as_ref().map_or(parts, Division::parts);
        Collective { received, ..Collective::new(self.kind, self.root, parts) }
    }

    /// Where what this rank gives lies in its tensors.
    pub(crate) fn sources(&self) -> Layout<'_> {
        let (collective, shape) = (self.collective(), self.kind.shape());
        let gives = collective.senders(self.size).contains(&self.rank);
        let is_divided = shape.scatters || shape.gathers && !self.has_inputs;
        let ranks = self.ranks(gives, shape.scatters);
        Layout::new(collective.parts, self.list.as_deref(), ranks, is_divided)
    }

    /// Where what it gets belongs.
    pub(crate) fn targets(&self) -> Layout<'_> {
        let (collective, gathers) = (self.collective(), self.kind.shape().gathers);
        let ranks = self.ranks(collective.writes(self.rank), gathers);
        Layout::new(collective.received, self.list.as_deref(), ranks, gathers)
    }

    fn ranks(&self, any: bool, all: bool) -> Range<usize> {
        match (any, all) {
            (false, _) => 0..0,
            (true, false) => self.rank..self.rank + 1,
            (true, true) => 0..self.size,
        }
    }
}

#[derive(Clone, Copy)]
struct Checker {
    shape: Shape,
    rank: usize,
    size: usize,
    root: usize,
}

impl Checker {
    /// The call so far, the dtype, the parts, and those that an all-to-all receives.
    #[inline(always)]
    fn single(
        self,
        operation: &Operation<'_>,
        input: Option<(DType, usize)>,
        output: (DType, usize),
    ) -> Checked<(Call, DType, Division, Option<Division>)> {
        let (counts, received) =
            (operation.counts.as_deref(), operation.received_counts.as_deref());
        let Shape { flow, scatters, gathers, .. } = self.shape;
        // Where there is a root, only its long buffer counts.
        let long = |name, roots_name, extent| match flow {
            Flow::All => Some((name, extent)),
            _ => (self.rank == self.root).then_some((roots_name, extent)),
        };
        let (part, whole) = match input {
            None if !gathers => (("the buffer", output), None),
            None => (self.own_part(("the buffer", output), counts)?, Some(("the buffer", output))),
            Some(input) if !scatters => {
                (("the input", input), long("the output", "the root's output", output))
            }
            Some(input) if !gathers => {
                (("the output", output), long("the input", "the root's input", input))
            }
            Some(input) => {
                (self.own_part(("the input", input), counts)?, Some(("the input", input)))
            }
        };
        let (_, (dtype, own)) = part;
        let parts = self.divide(part, whole, counts)?;
        let kept = ("the part that this rank sends to itself", (dtype, own));
        let received = match scatters && gathers {
            true => Some(self.divide(kept, Some(("the output", output)), received)?),
            false => None,
        };
        let call = Call::new(operation.kind);
        let call = match counts {
            None => call.of(dtype, own),
            // Each rank has counts of its own.
            Some(_) if received.is_some() => call.of(dtype, 0).uneven(&[]),
            Some(counts) => call.of(dtype, counts.iter().sum()).uneven(counts),
        };
        Ok((call, dtype, parts, received))
    }

    /// This rank's part of `whole`, where there is no separate buffer to go by.
    #[inline(always)]
    fn own_part(self, (what, (dtype, len)): Named, counts: Option<&[usize]>) -> Checked<Named> {
        let own = match counts {
            Some(counts) => counts.get(self.rank).copied().unwrap_or(0),
            None if len.is_multiple_of(self.size) => len / self.size,
            None => return Err(ArgumentError::Indivisible { what, len, size: self.size }),
        };
        Ok((what, (dtype, own)))
    }

    /// The division that has `part` as this rank's share of `whole`, if this rank has the whole.
    #[inline(always)]
    fn divide(
        self,
        (what, (dtype, own)): Named,
        whole: Option<Named>,
        counts: Option<&[usize]>,
    ) -> Checked<Division> {
        let total = match counts {
            None => own.saturating_mul(self.size),
            Some(counts) => {
                let total = check_counts(counts, dtype, self.size)?;
                check_len(what, own, counts[self.rank]).map(|()| total)?
            }
        };
        if let Some((what, (whole_dtype, len))) = whole {
            check_dtype(what, whole_dtype, dtype)?;
            check_len(what, len, total)?;
        }
        Ok(match counts {
            None => Division::Even(own * dtype.size()),
            Some(counts) => Division::uneven(counts.iter().map(|count| count * dtype.size())),
        })
    }

    /// The dtype, and the elements in one part of each tensor. An empty list counts as bytes.
    #[inline(never)]
    fn list(
        self,
        Buffers { inputs, outputs, .. }: &Buffers<'_, impl Extent, impl Extent>,
    ) -> Checked<(DType, Vec<usize>)> {
        let Self { shape, size, .. } = self;
        let (given, taken) =
            (inputs.iter().map(Extent::extent), outputs.iter().map(Extent::extent));
        if !shape.is_in_place() {
            check_len("the list of outputs", outputs.len(), inputs.len())?;
        }
        for ((_, input), (_, output)) in given.clone().zip(taken.clone()) {
            if shape.gathers {
                check_len("an output of the list", output, input.saturating_mul(size))?;
            } else {
                check_len("an input of the list", input, output.saturating_mul(size))?;
            }
        }
        let mut dtypes = given.clone().chain(taken.clone()).map(|(dtype, _)| dtype);
        let dtype = dtypes.next().unwrap_or(DType::U8);
        dtypes.try_for_each(|other| check_dtype("a tensor of the list", other, dtype))?;
        let len = |(_, len)| len;
        Ok((dtype, if shape.gathers { given.map(len).collect() } else { taken.map(len).collect() }))
    }
}

/// Returns their sum.
fn check_counts(counts: &[usize], dtype: DType, size: usize) -> Checked<usize> {
    check_len("the list of counts", counts.len(), size)?;
    let limit = isize::MAX as usize / dtype.size();
    let total = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
    total
        .filter(|&it| it <= limit)
        .ok_or(ArgumentError::Limit { what: "the sum of the counts", limit })
}

#[inline]
pub(crate) fn check_root(root: usize, size: usize) -> Checked<()> {
    if root < size {
        return Ok(());
    }
    Err(ArgumentError::RankOutOfRange { role: "root", rank: root, size })
}

#[inline]
pub(crate) fn check_len(what: &'static str, len: usize, expected: usize) -> Checked<()> {
    if len == expected { Ok(()) } else { Err(ArgumentError::Length { what, len, expected }) }
}

#[inline]
fn check_dtype(what: &'static str, dtype: DType, expected: DType) -> Checked<()> {
    if dtype == expected { Ok(()) } else { Err(ArgumentError::DType { what, dtype, expected }) }
}

#[inline]
pub(crate) fn reducer(dtype: DType, op: ReduceOp, size: usize) -> Checked<Reducer> {
    Reducer::new(dtype, op, size).ok_or(ArgumentError::ReduceOp { op, dtype })
}
