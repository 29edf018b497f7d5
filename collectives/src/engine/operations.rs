//! Each collective: its arguments checked, its signature made, and its task run.
//!
//! `counts` gives each rank's element count for the uneven form, and is `None` for the even one.

use rankwise_devices::{DType, View, ViewMut};

use super::{Engine, Task};
use crate::call::Kind;
use crate::reduce::Reducer;
use crate::schedule::{Collective, Parts};
use crate::{ArgumentError, Call, Error, ReduceOp};

type Checked<T> = Result<T, ArgumentError>;

/// A buffer's name in messages, its dtype and its element count.
type Described = (&'static str, DType, usize);

/// How a long buffer is divided among the ranks.
#[derive(Debug)]
struct Division<'a> {
    dtype: DType,
    /// Elements in this rank's part, and in all parts.
    own: usize,
    total: usize,
    counts: Option<&'a [usize]>,
    offsets: Vec<usize>,
}

impl Division<'_> {
    #[inline]
    fn parts(&self) -> Parts<'_> {
        match self.counts {
            Some(_) => Parts::Uneven(&self.offsets),
            None => Parts::Even(self.own * self.dtype.size()),
        }
    }

    #[inline]
    fn call(&self, kind: Kind) -> Call {
        match self.counts {
            Some(counts) => Call::new(kind).of(self.dtype, self.total).uneven(counts),
            None => Call::new(kind).of(self.dtype, self.own),
        }
    }
}

#[inline]
pub(super) fn check_len(what: &'static str, len: usize, expected: usize) -> Checked<()> {
    if len == expected { Ok(()) } else { Err(ArgumentError::Length { what, len, expected }) }
}

#[inline]
pub(super) fn check_dtype(what: &'static str, dtype: DType, expected: DType) -> Checked<()> {
    if dtype == expected { Ok(()) } else { Err(ArgumentError::DType { what, dtype, expected }) }
}

impl Engine {
    #[inline]
    pub(super) fn or_refuse<T>(&mut self, checked: Checked<T>) -> Result<T, Error> {
        checked.map_err(|reason| self.refuse(reason))
    }

    #[inline]
    pub(super) fn check_root(&self, root: usize) -> Checked<()> {
        let size = self.size;
        if root < size {
            Ok(())
        } else {
            Err(ArgumentError::RankOutOfRange { role: "root", rank: root, size })
        }
    }

    #[inline]
    pub(super) fn reducer(&self, dtype: DType, op: ReduceOp) -> Checked<Reducer> {
        Reducer::new(dtype, op, self.size).ok_or(ArgumentError::ReduceOp { op, dtype })
    }

    /// The division that has `part` as this rank's share of `whole`, if this rank has the whole.
    #[inline]
    fn divide<'a>(
        &self,
        part: Described,
        whole: Option<Described>,
        counts: Option<&'a [usize]>,
    ) -> Checked<Division<'a>> {
        let (what, dtype, own) = part;
        let division = match counts {
            Some(counts) => self.divide_unevenly(dtype, counts)?,
            None => Division {
                dtype,
                own,
                total: own.saturating_mul(self.size),
                counts,
                offsets: Vec::new(),
            },
        };
        check_len(what, own, division.own)?;
        if let Some((what, whole_dtype, len)) = whole {
            check_dtype(what, whole_dtype, dtype)?;
            check_len(what, len, division.total)?;
        }
        Ok(division)
    }

    fn divide_unevenly<'a>(&self, dtype: DType, counts: &'a [usize]) -> Checked<Division<'a>> {
        check_len("the list of counts", counts.len(), self.size)?;
        let limit = isize::MAX as usize / dtype.size();
        let mut offsets = vec![0];
        let mut total: usize = 0;
        for &count in counts {
            let sum = total.checked_add(count).filter(|&sum| sum <= limit);
            total = sum.ok_or(ArgumentError::Limit { what: "the sum of the counts", limit })?;
            offsets.push(total * dtype.size());
        }
        Ok(Division { dtype, own: counts[self.rank], total, counts: Some(counts), offsets })
    }

    /// The division of `whole`, where there is no separate part to go by.
    #[inline]
    fn divide_whole<'a>(
        &self,
        whole: Described,
        counts: Option<&'a [usize]>,
    ) -> Checked<Division<'a>> {
        let (what, dtype, len) = whole;
        let own = match counts {
            Some(counts) => counts.get(self.rank).copied().unwrap_or(0),
            None if len.is_multiple_of(self.size) => len / self.size,
            None => return Err(ArgumentError::Indivisible { what, len, size: self.size }),
        };
        self.divide((what, dtype, own), Some(whole), counts)
    }

    /// Runs an operation of one task.
    #[inline]
    fn perform(
        &mut self,
        call: Call,
        collective: Collective<'_>,
        reducer: Option<&Reducer>,
        input: &[u8],
        mut output: ViewMut<'_>,
    ) -> Result<(), Error> {
        self.operate(call, |engine| {
            if reducer.is_some() && engine.job.options.check_finite {
                let in_place = !matches!(collective, Collective::ReduceScatter { .. });
                engine.check_finite(
                    output.dtype(),
                    if in_place { output.bytes() } else { input },
                    None,
                )?;
            }
            output.write(|output| engine.run(Task { collective, reducer, input, output }))
        })
    }

    #[inline]
    pub(crate) fn barrier(&mut self) -> Result<(), Error> {
        self.meet(Call::new(Kind::Barrier))
    }

    /// A barrier under another name.
    #[inline]
    pub(crate) fn meet(&mut self, call: Call) -> Result<(), Error> {
        self.operate(call, Self::run_empty)
    }

    #[inline]
    pub(super) fn run_empty(&mut self) -> Result<(), Error> {
        let collective = Collective::Broadcast { len: 0, root: 0 };
        self.run(Task { collective, reducer: None, input: &[], output: &mut [] })
    }

    pub(crate) fn broadcast(&mut self, data: ViewMut<'_>, root: usize) -> Result<(), Error> {
        self.or_refuse(self.check_root(root))?;
        let call = Call::new(Kind::Broadcast).of(data.dtype(), data.len()).rooted(root);
        self.perform(call, Collective::Broadcast { len: data.bytes().len(), root }, None, &[], data)
    }

    pub(crate) fn all_reduce(&mut self, data: ViewMut<'_>, op: ReduceOp) -> Result<(), Error> {
        let reducer = self.or_refuse(self.reducer(data.dtype(), op))?;
        let call = Call::new(Kind::AllReduce).of(data.dtype(), data.len()).reducing(op);
        self.perform(
            call,
            Collective::AllReduce { len: data.bytes().len() },
            Some(&reducer),
            &[],
            data,
        )
    }

    pub(crate) fn reduce(
        &mut self,
        data: ViewMut<'_>,
        op: ReduceOp,
        root: usize,
    ) -> Result<(), Error> {
        let reducer = self.or_refuse(self.check_root(root).and(self.reducer(data.dtype(), op)))?;
        let call = Call::new(Kind::Reduce).of(data.dtype(), data.len()).reducing(op).rooted(root);
        self.perform(
            call,
            Collective::Reduce { len: data.bytes().len(), root },
            Some(&reducer),
            &[],
            data,
        )
    }

    /// Without `input`, the rank's part is in `output` already.
    pub(crate) fn all_gather(
        &mut self,
        input: Option<View<'_>>,
        output: ViewMut<'_>,
        counts: Option<&[usize]>,
    ) -> Result<(), Error> {
        let (dtype, len) = (output.dtype(), output.len());
        let division = self.or_refuse(match input {
            Some(input) => self.divide(
                ("the input", input.dtype(), input.len()),
                Some(("the output", dtype, len)),
                counts,
            ),
            None => self.divide_whole(("the buffer", dtype, len), counts),
        })?;
        let collective = Collective::AllGather { parts: division.parts() };
        let input = input.map_or(&[][..], |input| input.bytes());
        self.perform(division.call(Kind::AllGather), collective, None, input, output)
    }

    /// An all-gather for the group's own use.
    pub(crate) fn exchange(&mut self, call: Call, ours: &[u64]) -> Result<Vec<u64>, Error> {
        let (input, mut all) = (View::from(ours).bytes(), vec![0; ours.len() * self.size]);
        let collective = Collective::AllGather { parts: Parts::Even(input.len()) };
        self.perform(call, collective, None, input, ViewMut::from(&mut all[..]))?;
        Ok(all)
    }

    /// The number of the last operation.
    pub(crate) fn sequence(&self) -> u64 {
        self.call.sequence()
    }

    pub(crate) fn gather(
        &mut self,
        input: View<'_>,
        output: ViewMut<'_>,
        counts: Option<&[usize]>,
        root: usize,
    ) -> Result<(), Error> {
        let whole =
            (self.rank == root).then(|| ("the root's output", output.dtype(), output.len()));
        let division = self.divide(("the input", input.dtype(), input.len()), whole, counts);
        let division = self.or_refuse(self.check_root(root).and(division))?;
        let collective = Collective::Gather { parts: division.parts(), root };
        self.perform(
            division.call(Kind::Gather).rooted(root),
            collective,
            None,
            input.bytes(),
            output,
        )
    }

    pub(crate) fn scatter(
        &mut self,
        input: View<'_>,
        output: ViewMut<'_>,
        counts: Option<&[usize]>,
        root: usize,
    ) -> Result<(), Error> {
        let whole = (self.rank == root).then(|| ("the root's input", input.dtype(), input.len()));
        let division = self.divide(("the output", output.dtype(), output.len()), whole, counts);
        let division = self.or_refuse(self.check_root(root).and(division))?;
        let collective = Collective::Scatter { parts: division.parts(), root };
        self.perform(
            division.call(Kind::Scatter).rooted(root),
            collective,
            None,
            input.bytes(),
            output,
        )
    }

    pub(crate) fn reduce_scatter(
        &mut self,
        input: View<'_>,
        output: ViewMut<'_>,
        counts: Option<&[usize]>,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let whole = Some(("the input", input.dtype(), input.len()));
        let division = self.or_refuse(self.divide(
            ("the output", output.dtype(), output.len()),
            whole,
            counts,
        ))?;
        let reducer = self.or_refuse(self.reducer(division.dtype, op))?;
        let collective = Collective::ReduceScatter { parts: division.parts() };
        let call = division.call(Kind::ReduceScatter).reducing(op);
        self.perform(call, collective, Some(&reducer), input.bytes(), output)
    }

    /// `counts` holds what is sent to each rank, and what is received from each.
    pub(crate) fn all_to_all(
        &mut self,
        input: View<'_>,
        output: ViewMut<'_>,
        counts: Option<(&[usize], &[usize])>,
    ) -> Result<(), Error> {
        let (dtype, (send, receive)) = (input.dtype(), counts.unzip());
        let checked = self.divide_whole(("the input", dtype, input.len()), send).and_then(|send| {
            let whole = Some(("the output", output.dtype(), output.len()));
            Ok((
                self.divide(
                    ("the part that this rank sends to itself", dtype, send.own),
                    whole,
                    receive,
                )?,
                send,
            ))
        });
        let (receive, send) = self.or_refuse(checked)?;
        let call = match counts {
            Some(_) => Call::new(Kind::AllToAll).of(dtype, 0).uneven(&[]),
            None => send.call(Kind::AllToAll),
        };
        let collective = Collective::AllToAll { send: send.parts(), receive: receive.parts() };
        self.perform(call, collective, None, input.bytes(), output)
    }
}
