//! The operations, each in its blocking and its asynchronous form.
//!
//! `counts` is `None` where the parts are even.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise_collectives::{ProcessGroup, ReduceOp};

use crate::group::Group;
use crate::pending::{Operation, Pending};
use crate::span::Span;

/// `None` after a blocking call.
type Launched = PyResult<Option<Pending>>;
type Counts = Vec<usize>;

/// A reduction, from PyTorch's number for it and the factor of a `PREMUL_SUM`.
struct Op(ReduceOp);

impl<'py> FromPyObject<'_, 'py> for Op {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        use ReduceOp::*;
        let (code, factor): (usize, f64) = object.extract()?;
        let ops = [Sum, Avg, Product, Min, Max, And, Or, Xor, ScaledSum(factor)];
        let unknown = || PyValueError::new_err(format!("ReduceOp number {code} is not supported"));
        ops.get(code).copied().map(Self).ok_or_else(unknown)
    }
}

/// Runs a group's collectives to their end if it is `blocking`, and otherwise starts them.
#[pyclass(frozen, module = "rankwise._native")]
#[derive(Debug)]
pub(crate) struct Launcher {
    group: Py<Group>,
    blocking: bool,
}

impl Launcher {
    fn start<W: Operation + 'static>(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&ProcessGroup) -> W + Send,
    ) -> PyResult<Pending> {
        let group = self.group.get();
        let work = Box::new(group.run(py, |group| Ok(start(group)))?);
        Ok(Pending { work, group: group.identity.clone() })
    }
}

/// Calls one form or the other, with the buffers before the semicolon and the rest after it.
macro_rules! launch {
    ($self:ident, $py:ident, $run:ident / $start:ident ($($buffer:ident),*; $($rest:expr),*)) => {
        if $self.blocking {
            $(let mut $buffer = $buffer;)*
            let call = |group: &ProcessGroup| group.$run($(&mut $buffer,)* $($rest),*);
            $self.group.get().run($py, call).map(|()| None)
        } else {
            $self.start($py, |group| group.$start($($buffer,)* $($rest),*)).map(Some)
        }
    };
}

#[pymethods]
#[allow(clippy::unnecessary_mut_passed, reason = "`launch!` lends inputs and outputs alike")]
impl Launcher {
    #[new]
    fn new(group: Py<Group>, blocking: bool) -> Self {
        Self { group, blocking }
    }

    fn barrier(&self, py: Python<'_>) -> Launched {
        launch!(self, py, barrier / start_barrier(;))
    }

    fn broadcast(&self, py: Python<'_>, data: Span, root: usize) -> Launched {
        launch!(self, py, broadcast / start_broadcast(data; root))
    }

    fn all_reduce(&self, py: Python<'_>, data: Span, op: Op) -> Launched {
        launch!(self, py, all_reduce / start_all_reduce(data; op.0))
    }

    fn all_reduce_coalesced(&self, py: Python<'_>, data: Vec<Span>, op: Op) -> Launched {
        launch!(self, py, all_reduce_coalesced / start_all_reduce_coalesced(data; op.0))
    }

    fn reduce(&self, py: Python<'_>, data: Span, op: Op, root: usize) -> Launched {
        launch!(self, py, reduce / start_reduce(data; op.0, root))
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        input: Span,
        output: Span,
        counts: Option<Counts>,
    ) -> Launched {
        let Some(counts) = counts else {
            return launch!(self, py, all_gather / start_all_gather(input, output;));
        };
        launch!(self, py, all_gather_uneven / start_all_gather_uneven(input, output; &counts))
    }

    fn all_gather_in_place(&self, py: Python<'_>, data: Span) -> Launched {
        launch!(self, py, all_gather_in_place / start_all_gather_in_place(data;))
    }

    fn all_gather_coalesced(
        &self,
        py: Python<'_>,
        input: Vec<Span>,
        output: Vec<Span>,
    ) -> Launched {
        launch!(self, py, all_gather_coalesced / start_all_gather_coalesced(input, output;))
    }

    fn gather(&self, py: Python<'_>, input: Span, output: Span, root: usize) -> Launched {
        launch!(self, py, gather / start_gather(input, output; root))
    }

    fn scatter(&self, py: Python<'_>, input: Span, output: Span, root: usize) -> Launched {
        launch!(self, py, scatter / start_scatter(input, output; root))
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        input: Span,
        output: Span,
        counts: Option<Counts>,
        op: Op,
    ) -> Launched {
        let Some(counts) = counts else {
            return launch!(self, py, reduce_scatter / start_reduce_scatter(input, output; op.0));
        };
        launch!(
            self, py,
            reduce_scatter_uneven / start_reduce_scatter_uneven(input, output; &counts, op.0)
        )
    }

    fn reduce_scatter_coalesced(
        &self,
        py: Python<'_>,
        input: Vec<Span>,
        output: Vec<Span>,
        op: Op,
    ) -> Launched {
        launch!(
            self, py,
            reduce_scatter_coalesced / start_reduce_scatter_coalesced(input, output; op.0)
        )
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        input: Span,
        output: Span,
        counts: Option<(Counts, Counts)>,
    ) -> Launched {
        let Some((sent, received)) = counts else {
            return launch!(self, py, all_to_all / start_all_to_all(input, output;));
        };
        launch!(
            self, py,
            all_to_all_uneven / start_all_to_all_uneven(input, output; &sent, &received)
        )
    }

    /// PyTorch has no blocking form of a message. Its tags may be negative.
    fn send(&self, py: Python<'_>, data: Span, to: usize, tag: i64) -> PyResult<Pending> {
        self.start(py, |group| group.start_send(data, to, tag.cast_unsigned()))
    }

    fn recv(
        &self,
        py: Python<'_>,
        data: Span,
        source: Option<usize>,
        tag: i64,
    ) -> PyResult<Pending> {
        self.start(py, |group| match source {
            Some(source) => group.start_recv(data, source, tag.cast_unsigned()),
            None => group.start_recv_any(data, tag.cast_unsigned()),
        })
    }
}
