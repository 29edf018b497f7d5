//! The two ways from a call into its group's queue, and the operations that take no buffers.

use std::sync::Arc;

use rankwise_devices::{Buffer, BufferMut, DType, Element, View, ViewMut};

use super::ProcessGroup;
use crate::device::Operands;
use crate::engine::Engine;
use crate::kind::Kind;
use crate::operation::{Buffers, Checked, Operation, Plan};
use crate::shared_buffer::Memory;
use crate::site::Caller;
use crate::{ArgumentError, Call, Error, SharedBuffer, Work};

impl ProcessGroup {
    /// Every blocking collective. Inlined, the checks of a known kind and dtype come to nearly nothing.
    #[inline(always)]
    #[track_caller]
    pub(super) fn run(
        &self,
        operation: Operation<'_>,
        mut buffers: Buffers<'_, impl Buffer, impl BufferMut>,
    ) -> Result<(), Error> {
        match Operands::of(&mut buffers) {
            None => {
                let caller = Caller::here();
                buffers.with_views(
                    #[inline(always)]
                    |views| {
                        let plan = Plan::new(&operation, &views, self.rank, self.size());
                        self.run_on_host(caller, &plan, views)
                    },
                )
            }
            // Waking the progress thread would only take the operation from this one.
            Some(operands) => {
                self.queue_on_device(&operation, operands, (), 0).outlast(&self.health)
            }
        }
    }

    /// Apart from `run`, so that it is compiled once and not for each type of buffer.
    fn run_on_host(
        &self,
        caller: Caller,
        plan: &Checked<Plan>,
        views: Buffers<'_, View<'_>, ViewMut<'_>>,
    ) -> Result<(), Error> {
        self.check_call()?;
        self.queue.run_for(caller, |engine| engine.run(plan, views))
    }

    /// Every asynchronous collective. `borrow` finds the buffers in what it owns.
    #[track_caller]
    pub(super) fn start<B: Send + 'static, I: Buffer, O: BufferMut>(
        &self,
        operation: Operation<'_>,
        mut owned: B,
        borrow: impl Fn(&mut B) -> Buffers<'_, I, O> + Send + 'static,
    ) -> Work<B> {
        if let Some(operands) = Operands::of(&mut borrow(&mut owned)) {
            return self.queue_on_device(&operation, operands, owned, usize::MAX);
        }
        let (operation, bytes) = (operation.into_owned(), borrow(&mut owned).bytes());
        self.start_with_engine(owned, bytes, move |engine, owned| {
            // A buffer may give another view each time, so only the one that is used is checked.
            borrow(owned).with_views(|views| engine.check_and_run(&operation, views))
        })
    }

    /// Runs `body` on this thread, in the group's order.
    #[inline]
    #[track_caller]
    pub(crate) fn with_engine<T>(
        &self,
        body: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_call()?;
        self.queue.run(body)
    }

    /// Queues `body`, which moves about `bytes` bytes.
    #[track_caller]
    pub(super) fn start_with_engine<B: Send + 'static>(
        &self,
        buffers: B,
        bytes: usize,
        body: impl FnMut(&mut Engine, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        match self.check_call() {
            Ok(()) => self.queue.start(buffers, bytes, body),
            Err(error) => Work::failed(error, buffers, self.queue.clone()),
        }
    }

    /// Starts an operation of your own. `task` runs in the group's order, and the blocking
    /// collectives that it calls take its place there, so one may depend on the result of another.
    ///
    /// They must be on host buffers, and the task cannot start further ones. `bytes` is roughly how
    /// much it moves, which decides whether a thread is woken for it.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use rankwise_collectives::{ProcessGroup, ReduceOp};
    /// let world = Arc::new(ProcessGroup::from_env()?);
    /// let scaled = world.start_task(vec![1f32, 4.0], 8, |world, data| {
    ///     let mut largest = [data.iter().copied().fold(0.0, f32::max)];
    ///     world.all_reduce(&mut largest, ReduceOp::Max)?;
    ///     data.iter_mut().for_each(|it| *it /= largest[0]);
    ///     world.all_reduce(data, ReduceOp::Avg)
    /// });
    /// assert_eq!(scaled.wait()?, [0.25, 1.0]);
    /// # Ok::<(), rankwise_collectives::Error>(())
    /// ```
    #[track_caller]
    pub fn start_task<B: Send + 'static>(
        self: &Arc<Self>,
        buffers: B,
        bytes: usize,
        mut task: impl FnMut(&Self, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Work<B> {
        if let Err(error) = self.check_call() {
            return Work::failed(error, buffers, self.queue.clone());
        }
        let group = self.clone();
        self.queue.start_task(buffers, bytes, move |buffers| task(&group, buffers))
    }

    /// Waits until every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<(), Error> {
        self.with_engine(|engine| engine.barrier(Call::new(Kind::Barrier)))
    }

    /// Starts [`barrier`](Self::barrier).
    #[track_caller]
    pub fn start_barrier(&self) -> Work<()> {
        self.start_with_engine((), 0, |engine, ()| engine.barrier(Call::new(Kind::Barrier)))
    }

    /// Makes a zeroed buffer of `len` elements on which this group's collectives copy nothing.
    ///
    /// This is a collective, with the same `T` and `len` on every rank. It is far slower than an
    /// allocation, so make a few large buffers and pass slices of them.
    #[track_caller]
    pub fn shared_buffer<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>, Error> {
        self.shared_memory(T::DTYPE, len).map(|memory| SharedBuffer::new(memory, len, self.size()))
    }

    #[track_caller]
    fn shared_memory(&self, dtype: DType, len: usize) -> Result<Memory, Error> {
        let limit = isize::MAX as usize / 2 / self.size() / dtype.size();
        self.with_engine(|engine| {
            if len > limit {
                let what = "the length of a shared buffer";
                return Err(engine.refuse(ArgumentError::Limit { what, limit }));
            }
            engine.operate(Call::new(Kind::SharedBuffer).of(dtype, len), |context, carriers| {
                carriers.host.shared_buffer(context, dtype, len)
            })
        })
    }
}
