//! The table of operations, each in its blocking and its asynchronous form.
#![expect(clippy::too_many_arguments, reason = "a method has one for each of Python's")]

use pyo3::prelude::*;

use super::arguments::{Compress, Counts, FIRST_RANK, Op, Rank, SUM, Tag, USUAL_TAG};
use super::collectives::Call;
use super::memory::Holds;
use super::messages::Received;
use super::operations::Operations;
use super::signature::{Given, Named, Surplus, bind, shown};
use super::work::PyWork;

impl Operations {
    #[inline]
    fn begin(&self) -> Call {
        Call { rank: self.group.rank(), size: self.group.size(), holds: Holds::default() }
    }
}

/// Makes two methods of each collective, from the method of [`Call`] that has its name.
///
/// PyO3 takes one block of methods for a class, so the others pass through here.
macro_rules! methods {
    (
        $(
            $(#[doc = $doc:literal])*
            $run:ident / $start:ident ($($name:ident: $type:ty $(= $default:ident)?),*);
        )*
        { $($others:tt)* }
    ) => {
        #[pymethods]
        impl Operations {
            $(
                #[doc = shown!($run($($name $(= $default)?),*))]
                $(#[doc = $doc])*
                #[pyo3(signature = ($($name = Given(None),)* /, *surplus, **named))]
                #[pyo3(text_signature = None)]
                fn $run<'py>(
                    &self, $($name: Given<'py>,)*
                    surplus: Surplus<'_, 'py>, named: Option<Named<'_, 'py>>,
                ) -> PyResult<Py<PyAny>> {
                    bind!(self, surplus, named; $run($($name: $type $(= $default)?),*));
                    let mut call = self.begin();
                    let job = call.$run($($name),*);
                    self.run(surplus.py(), job, call.holds)
                }

                #[doc = shown!($start($($name $(= $default)?),*))]
                $(#[doc = $doc])*
                ///
                /// This form only starts the operation, and returns its `Work`.
                #[pyo3(signature = ($($name = Given(None),)* /, *surplus, **named))]
                #[pyo3(text_signature = None)]
                fn $start<'py>(
                    this: &Bound<'py, Self>,
                    $($name: Given<'py>,)*
                    surplus: Surplus<'_, 'py>, named: Option<Named<'_, 'py>>,
                ) -> PyResult<PyWork> {
                    bind!(this.get(), surplus, named; $start($($name: $type $(= $default)?),*));
                    let mut call = this.get().begin();
                    let job = call.$run($($name),*);
                    Self::start(this, job, call.holds)
                }
            )*
            $($others)*
        }
    };
}

type Any<'py> = Bound<'py, PyAny>;

methods! {
    /// Waits until every rank has called it.
    barrier / start_barrier();
    /// Copies the root's `data` to every other rank's.
    broadcast / start_broadcast(data: &Any<'_>, root: Rank = FIRST_RANK);
    /// `broadcast` of each array in a list of one dtype, as one operation.
    broadcast_coalesced / start_broadcast_coalesced(arrays: &Any<'_>, root: Rank = FIRST_RANK);
    /// Replaces `data` by the reduction of all ranks', element by element. All get the same bits.
    ///
    /// `compress` names the form in which a sum crosses between hosts. What that leaves out goes to
    /// `residual`, a `float32` for each element that this rank gives, and is added in the next call.
    all_reduce / start_all_reduce(
        data: &Any<'_>, op: Op = SUM, compress: Compress = None, residual: Option<&Any<'_>> = None
    );
    /// `all_reduce` of each array in a list of one dtype, as one operation.
    all_reduce_coalesced / start_all_reduce_coalesced(arrays: &Any<'_>, op: Op = SUM);
    /// Reduces `gradients`, calls `update` for each `Piece` of this rank's `shard`, and gives every
    /// rank all the new `weights`.
    all_reduce_update / start_all_reduce_update(
        gradients: &Any<'_>, weights: &Any<'_>, op: Op, update: &Any<'_>,
        compress: Compress = None, residual: Option<&Any<'_>> = None
    );
    /// Replaces the root's `data` by the reduction of all ranks'. The others' stays as it is.
    reduce / start_reduce(data: &Any<'_>, op: Op = SUM, root: Rank = FIRST_RANK);
    /// Fills every rank's `output` with all ranks' `input`, in rank order.
    all_gather / start_all_gather(input: &Any<'_>, output: &Any<'_>);
    /// `all_gather` where rank `r` gives `counts[r]` elements.
    all_gather_uneven / start_all_gather_uneven(input: &Any<'_>, output: &Any<'_>, counts: Counts);
    /// `all_gather` where each rank's part is in `data` already.
    all_gather_in_place / start_all_gather_in_place(data: &Any<'_>);
    /// `all_gather` of each input into its output, as one operation.
    all_gather_coalesced / start_all_gather_coalesced(inputs: &Any<'_>, outputs: &Any<'_>);
    /// Fills the root's `output` with all ranks' `input`. On other ranks it may be `None`.
    gather / start_gather(input: &Any<'_>, output: &Any<'_>, root: Rank = FIRST_RANK);
    /// `gather` where rank `r` gives `counts[r]` elements.
    gather_uneven / start_gather_uneven(
        input: &Any<'_>, output: &Any<'_>, counts: Counts, root: Rank = FIRST_RANK
    );
    /// Fills each rank's `output` with its part of the root's `input`, which elsewhere may be `None`.
    scatter / start_scatter(input: &Any<'_>, output: &Any<'_>, root: Rank = FIRST_RANK);
    /// `scatter` where rank `r` gets `counts[r]` elements.
    scatter_uneven / start_scatter_uneven(
        input: &Any<'_>, output: &Any<'_>, counts: Counts, root: Rank = FIRST_RANK
    );
    /// Fills each rank's `output` with its part of the reduction of all ranks' `input`.
    reduce_scatter / start_reduce_scatter(
        input: &Any<'_>, output: &Any<'_>, op: Op = SUM,
        compress: Compress = None, residual: Option<&Any<'_>> = None
    );
    /// `reduce_scatter` where rank `r` gets `counts[r]` elements.
    reduce_scatter_uneven / start_reduce_scatter_uneven(
        input: &Any<'_>, output: &Any<'_>, counts: Counts, op: Op = SUM
    );
    /// `reduce_scatter` of each input into its output, as one operation.
    reduce_scatter_coalesced / start_reduce_scatter_coalesced(
        inputs: &Any<'_>, outputs: &Any<'_>, op: Op = SUM
    );
    /// Sends part `r` of `input` to rank `r`, and fills part `r` of `output` from rank `r`.
    all_to_all / start_all_to_all(input: &Any<'_>, output: &Any<'_>);
    /// `all_to_all` with this rank's own counts for each peer.
    all_to_all_uneven / start_all_to_all_uneven(
        input: &Any<'_>, output: &Any<'_>, send_counts: Counts, recv_counts: Counts
    );
    /// Returns a copy of the root's `obj` on every rank.
    broadcast_object / start_broadcast_object(obj: &Any<'_>, root: Rank = FIRST_RANK);
    /// Returns the list of all ranks' objects.
    all_gather_object / start_all_gather_object(obj: &Any<'_>);
    /// Returns the list of all ranks' objects on the root, and `None` elsewhere.
    gather_object / start_gather_object(obj: &Any<'_>, root: Rank = FIRST_RANK);
    /// Returns this rank's item of the root's `objects`, which elsewhere may be `None`.
    scatter_object / start_scatter_object(objects: &Any<'_>, root: Rank = FIRST_RANK);
    /// Sends `objects[r]` to rank `r`, and returns the list of what each rank sent to this one.
    all_to_all_object / start_all_to_all_object(objects: &Any<'_>);
    {
        /// Sends `data` to rank `to`. A long message waits for its receive.
        #[pyo3(signature = (data, to, tag = USUAL_TAG))]
        fn send(&self, data: &Any<'_>, to: Rank, tag: Tag) -> PyResult<()> {
            self.send_array(data, to, tag)
        }

        /// Starts `send`, and returns its `Work`.
        #[pyo3(signature = (data, to, tag = USUAL_TAG))]
        fn start_send(
            this: &Bound<'_, Self>, data: &Any<'_>, to: Rank, tag: Tag,
        ) -> PyResult<PyWork> {
            Self::start_sending_array(this, data, to, tag)
        }

        /// Receives the next message with `tag` from rank `source` into the start of `data`.
        #[pyo3(signature = (data, source, tag = USUAL_TAG))]
        fn recv(&self, data: &Any<'_>, source: Rank, tag: Tag) -> PyResult<Received> {
            self.receive_array(data, Some(source), tag)
        }

        /// Starts `recv`, and returns its `Work`.
        #[pyo3(signature = (data, source, tag = USUAL_TAG))]
        fn start_recv(
            this: &Bound<'_, Self>, data: &Any<'_>, source: Rank, tag: Tag,
        ) -> PyResult<PyWork> {
            Self::start_receiving_array(this, data, Some(source), tag)
        }

        /// `recv` from whichever rank sends first.
        #[pyo3(signature = (data, tag = USUAL_TAG))]
        fn recv_any(&self, data: &Any<'_>, tag: Tag) -> PyResult<Received> {
            self.receive_array(data, None, tag)
        }

        /// Starts `recv_any`, and returns its `Work`.
        #[pyo3(signature = (data, tag = USUAL_TAG))]
        fn start_recv_any(this: &Bound<'_, Self>, data: &Any<'_>, tag: Tag) -> PyResult<PyWork> {
            Self::start_receiving_array(this, data, None, tag)
        }

        /// Sends `obj` to rank `to`. A long pickle waits for its receive.
        #[pyo3(signature = (obj, to, tag = USUAL_TAG))]
        fn send_object(&self, obj: &Any<'_>, to: Rank, tag: Tag) -> PyResult<()> {
            self.send_pickle(obj, to, tag)
        }

        /// Starts `send_object`, and returns its `Work`.
        #[pyo3(signature = (obj, to, tag = USUAL_TAG))]
        fn start_send_object(
            this: &Bound<'_, Self>, obj: &Any<'_>, to: Rank, tag: Tag,
        ) -> PyResult<PyWork> {
            Self::start_sending_pickle(this, obj, to, tag)
        }

        /// Returns the next object with `tag` from rank `source`.
        #[pyo3(signature = (source, tag = USUAL_TAG))]
        fn recv_object(&self, py: Python<'_>, source: Rank, tag: Tag) -> PyResult<Py<PyAny>> {
            Ok(self.receive_pickle(py, Some(source), tag)?.0)
        }

        /// Returns the next object with `tag` from whichever rank sends first, and that rank.
        #[pyo3(signature = (tag = USUAL_TAG))]
        fn recv_any_object(&self, py: Python<'_>, tag: Tag) -> PyResult<(Py<PyAny>, usize)> {
            self.receive_pickle(py, None, tag)
        }

        /// Returns a zeroed NumPy array on which this group's collectives copy nothing.
        ///
        /// This is a collective, and far slower than an allocation.
        #[pyo3(signature = (shape = Given(None), dtype = Given(None), /, *surplus, **named))]
        #[pyo3(text_signature = "($self, shape, dtype=None)")]
        fn shared_buffer<'py>(
            &self,
            shape: Given<'py>, dtype: Given<'py>,
            surplus: Surplus<'_, 'py>, named: Option<Named<'_, 'py>>,
        ) -> PyResult<Any<'py>> {
            bind!(self, surplus, named; shared_buffer(shape: &Any, dtype: Option<&Any> = None));
            self.share(shape, dtype)
        }
    }
}
