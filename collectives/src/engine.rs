//! Runs one group's collectives, one at a time, on whichever thread holds it.
//!
//! It numbers and traces each, and hands it to a carrier.

use std::sync::Arc;

use rankwise_devices::{DType, View, ViewMut};
use rankwise_transport::mesh::{Channel, Sleeper};

use crate::call::Purpose;
use crate::carrier::{
    Carrier, Context, Gpu, Host, List, Packing, Pass, may_be_chunked, sum_buffer, sum_list,
};
use crate::collective::Collective;
use crate::compression::Lossy;
use crate::device::Transfer;
use crate::health::{Health, Pace};
use crate::job::Job;
use crate::kind::Kind;
use crate::operation::{Buffers, Checked, Operation, Plan, check_len, reducer};
use crate::schedule::tuning::MAX_COMPRESSED_RANKS;
use crate::site::Caller;
use crate::{ArgumentError, Call, Error, ReduceOp, trace};

#[derive(Debug)]
pub(crate) struct Carriers {
    pub(crate) host: Host,
    gpu: Gpu,
    /// For packed tensors and reduced gradients. It has a bound.
    pub(crate) scratch: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Engine {
    job: Arc<Job>,
    health: Arc<Health>,
    rank: usize,
    pub(crate) size: usize,
    /// Set by whoever takes the engine.
    pub(crate) pace: Pace,
    pub(crate) caller: Caller,
    pub(crate) purpose: Option<Purpose>,
    pub(crate) carriers: Carriers,
}

impl Engine {
    pub(crate) fn new(
        job: Arc<Job>,
        health: Arc<Health>,
        rank: usize,
        channel: (Channel, Sleeper),
    ) -> Self {
        let (size, pace, waker) = (health.members.len(), job.pace(), channel.0.waker());
        health.on_news(move || waker.wake());
        let host =
            Host::new(channel, job.topology(&health.members), job.options.forced_algorithm());
        let carriers = Carriers { host, gpu: Gpu::default(), scratch: Vec::new() };
        Self { job, health, rank, size, pace, caller: Caller::here(), purpose: None, carriers }
    }

    /// Runs a collective on host memory, or refuses it.
    #[inline]
    pub(crate) fn run(
        &mut self,
        plan: &Checked<Plan>,
        buffers: Buffers<'_, View<'_>, ViewMut<'_>>,
    ) -> Result<(), Error> {
        let plan = plan.as_ref().map_err(|reason| self.refuse(reason.clone()))?;
        let (Buffers { inputs, outputs, .. }, reducer) = (buffers, plan.reducer.as_ref());
        self.operate(plan.call, |context, Carriers { host, scratch, .. }| {
            if context.checks_finite && reducer.is_some() {
                for (index, output) in outputs.iter().enumerate() {
                    let fed = inputs.get(index).map_or(output.bytes(), |input| input.bytes());
                    context.check_finite(
                        plan.dtype,
                        fed,
                        0,
                        plan.list.is_some().then_some(index),
                    )?;
                }
            }
            match outputs {
                [] => host.barrier(context),
                [output] => output.write(|output| {
                    if may_be_chunked(plan, output.len()) && plan.list.is_none() {
                        return sum_buffer(host, context, plan, output);
                    }
                    let input = inputs.first().map_or(&[][..], View::bytes);
                    host.run(
                        context,
                        Pass { collective: plan.collective(), reducer, input, output },
                    )
                }),
                _ => ViewMut::write_all(outputs, |outputs| {
                    Packing { inner: host, scratch }.run(context, List { plan, inputs, outputs })
                }),
            }
        })
    }

    /// Sums a list, times `factor`, under the call of one buffer that is as long.
    pub(crate) fn run_concatenated(
        &mut self,
        buffers: Buffers<'_, View<'_>, ViewMut<'_>>,
        factor: f64,
    ) -> Result<(), Error> {
        let operation = Operation::new(Kind::AllReduce).reducing(ReduceOp::Sum);
        let plan = &self.or_refuse(Plan::new(&operation, &buffers, self.rank, self.size))?;
        let scaler = &self.or_refuse(reducer(plan.dtype, ReduceOp::ScaledSum(factor), 1))?;
        let len = buffers.outputs.iter().map(ViewMut::len).sum();
        let call = Call::new(Kind::AllReduce).of(plan.dtype, len).reducing(ReduceOp::Sum).rooted(0);
        self.operate(call, |context, Carriers { host, scratch, .. }| {
            let mut offset = 0;
            for bytes in
                buffers.outputs.iter().map(ViewMut::bytes).filter(|_| context.checks_finite)
            {
                context.check_finite(plan.dtype, bytes, offset, None)?;
                offset += bytes.len();
            }
            ViewMut::write_all(buffers.outputs, |outputs| {
                sum_list(host, context, List { plan, inputs: &[], outputs }, scaler, scratch)
            })
        })
    }

    /// Checks and runs a compressed all-reduce or reduce-scatter.
    pub(crate) fn run_compressed(
        &mut self,
        (kind, op): (Kind, ReduceOp),
        buffers: Buffers<'_, View<'_>, ViewMut<'_>>,
        lossy: Lossy<'_>,
    ) -> Result<(), Error> {
        let plan = Plan::new(&Operation::new(kind).reducing(op), &buffers, self.rank, self.size);
        let plan = &self.or_refuse(plan)?;
        let (input, output) = (buffers.inputs.first(), &mut buffers.outputs[0]);
        self.check_lossy(&lossy, op, plan.dtype, input.map_or(output.len(), View::len))?;
        let compression = Some(lossy.compression);
        self.operate(plan.call.compressed(compression), |context, Carriers { host, .. }| {
            if context.checks_finite {
                context.check_finite(
                    plan.dtype,
                    input.map_or(output.bytes(), View::bytes),
                    0,
                    None,
                )?;
            }
            let collective = Collective { compression, ..plan.collective() };
            let (reducer, input) = (plan.reducer.as_ref(), input.map_or(&[][..], View::bytes));
            output.write(|output| {
                let pass = Pass { collective, reducer, input, output };
                host.run_compressed(context, pass, lossy.residual.unwrap_or_default())
            })
        })
    }

    /// Refuses to compress `op` of `len` elements, unless that can be done.
    pub(crate) fn check_lossy(
        &mut self,
        lossy: &Lossy<'_>,
        op: ReduceOp,
        dtype: DType,
        len: usize,
    ) -> Result<(), Error> {
        let topology = self.carriers.host.topology();
        let is_sum = matches!(op, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::ScaledSum(_));
        let checked = if !is_sum || !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
            Err(ArgumentError::Compression { op, dtype })
        } else if self.job.options.reproducible {
            Err(ArgumentError::CompressionNotReproducible)
        } else if topology.host_count() * topology.widest_host() > MAX_COMPRESSED_RANKS {
            let what = "in a compressed sum, the number of hosts times the most ranks on one";
            Err(ArgumentError::Limit { what, limit: MAX_COMPRESSED_RANKS })
        } else {
            check_len("the residual", lossy.residual.as_ref().map_or(len, |it| it.len()), len)
        };
        self.or_refuse(checked)
    }

    /// Checks and runs one that has waited in the queue.
    pub(crate) fn check_and_run(
        &mut self,
        operation: &Operation<'_>,
        buffers: Buffers<'_, View<'_>, ViewMut<'_>>,
    ) -> Result<(), Error> {
        self.run(&Plan::new(operation, &buffers, self.rank, self.size), buffers)
    }

    /// Runs one on device buffers.
    pub(crate) fn run_on_device(&mut self, transfer: &Arc<Transfer>) -> Result<(), Error> {
        // The computation is on the device, so a progress thread takes no core from it.
        if self.pace == Pace::Background {
            self.pace = Pace::Polite;
        }
        self.operate(transfer.call(), |context, Carriers { host, gpu, .. }| {
            gpu.run(context, host, transfer)
        })
    }

    /// Waits until all ranks have made `call`.
    pub(crate) fn barrier(&mut self, call: Call) -> Result<(), Error> {
        self.operate(call, |context, carriers| carriers.host.barrier(context))
    }

    /// Runs `body` as the group's next operation.
    #[inline(always)]
    pub(crate) fn operate<T>(
        &mut self,
        call: Call,
        body: impl FnOnce(&Context<'_>, &mut Carriers) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let call = self.purpose.map_or(call, |purpose| call.made_for(purpose));
        let call = call.numbered(self.health.next_sequence());
        self.health.begin(call, self.caller).map_err(|error| self.trace_unbegun(call, error))?;
        let Self { ref job, ref health, rank, size, pace, .. } = *self;
        let context =
            Context { health, call, pace, rank, size, checks_finite: job.options.check_finite };
        let began = job.trace.is_some().then(trace::now);
        let result = body(&context, &mut self.carriers);
        if result.is_ok() {
            health.end(call);
        }
        if let (Some(trace), Some(began)) = (&job.trace, began) {
            trace.add(health.id, call, began, result.as_ref().err());
        }
        result
    }

    #[cold]
    fn trace_unbegun(&self, call: Call, error: Error) -> Error {
        if let Some(trace) = &self.job.trace {
            trace.add(self.health.id, call, trace::now(), Some(&error));
        }
        error
    }

    #[inline]
    pub(crate) fn or_refuse<T>(&mut self, checked: Checked<T>) -> Result<T, Error> {
        checked.map_err(|reason| self.refuse(reason))
    }

    /// Spends a sequence number on a call that cannot be made, so that peers who made theirs notice.
    #[cold]
    pub(crate) fn refuse(&mut self, reason: ArgumentError) -> Error {
        let had_failed = self.health.has_failed();
        match self.operate(Call::new(Kind::Refused), |_, _| Ok(())) {
            Err(error) if had_failed => error,
            // If this very refusal ends the group, its reason is what the caller needs first.
            _ => reason.into(),
        }
    }
}
