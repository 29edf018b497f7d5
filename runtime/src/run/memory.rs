//! Cuts a run's few tensors into the operands of each step, and starts collectives on some.
//!
//! Safety rests on `plan::verify`, which every [`Plan`] has passed: taken in order, no step writes
//! memory that it also reads or that is in flight, and each reads only what was written before.
//!
//! On a GPU that order is the session's stream's, which is the home of every operand.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rankwise_collectives::{ProcessGroup, Work};
use rankwise_devices::{DType, DeviceId, RawBuffer, Stream, TensorMut, TensorRef};

use super::feed::number;
use super::update::{self, UpdateWork};
use crate::error::require;
use crate::packed::is_packed;
use crate::plan::Plan;
use crate::plan::item::{Item, ItemId};
use crate::plan::memory::Block;
use crate::plan::steps::Step;
use crate::plan::update::UpdateKernel;
use crate::{Collective, Error, Fault, Feed};

/// The tensor for one of a plan's blocks. It must be contiguous.
pub enum Binding<'a> {
    Shared(TensorRef<'a>),
    Exclusive(TensorMut<'a>),
}

struct Span {
    start: *mut u8,
    bytes: usize,
    device: DeviceId,
    is_bool: bool,
}

enum Pending {
    One(Work<RawBuffer>),
    Two(Work<(RawBuffer, RawBuffer)>),
    Update(UpdateWork),
}

/// Steps must be taken in the plan's order, and none after one has failed.
pub struct Memory<'a> {
    plan: &'a Plan,
    spans: Vec<Span>,
    /// One for each of the session's GPUs.
    streams: &'a [Stream],
    in_flight: BTreeMap<ItemId, Pending>,
    borrows: PhantomData<Binding<'a>>,
}

impl<'a> Memory<'a> {
    /// Calls `run` with the memory. It cannot keep or forget it, so every collective ends in time.
    pub fn with<T>(
        plan: &'a Plan,
        bindings: Vec<Binding<'a>>,
        streams: &'a [Stream],
        run: impl FnOnce(&mut Self) -> T,
    ) -> crate::Result<T> {
        let mut homes = Vec::new();
        let spans = Self::spans(plan, bindings, &mut homes).map_err(unbound)?;
        let run = || {
            run(&mut Self {
                plan,
                spans,
                streams,
                in_flight: BTreeMap::new(),
                borrows: PhantomData,
            })
        };
        Ok(borrowing(streams, &homes, run)?)
    }

    fn spans(
        plan: &Plan,
        bindings: Vec<Binding<'a>>,
        homes: &mut Vec<&'a Stream>,
    ) -> Result<Vec<Span>, String> {
        let blocks = &plan.placement().blocks;
        require!(bindings.len() == blocks.len(), "a block has no tensor");
        let span = |(binding, block): (Binding<'a>, &Block)| {
            let (start, tensor) = match binding {
                Binding::Exclusive(mut tensor) => (tensor.as_mut_ptr(), tensor.into_ref()),
                Binding::Shared(tensor) => {
                    require!(matches!(block, Block::Source(_)), "{block:?} can't be written");
                    (tensor.as_ptr().cast_mut(), tensor)
                }
            };
            require!(is_packed(tensor), "{tensor:?} is not contiguous");
            let is_ordered = tensor.device() == DeviceId::Cpu || tensor.stream().is_some();
            require!(is_ordered, "{tensor:?} has no stream");
            homes.extend(tensor.stream());
            let element_type = tensor.element_type();
            let bytes = element_type.bytes(tensor.layout().len()).unwrap_or(0);
            let is_bool = element_type == DType::Bool.into();
            require!(!(is_bool && matches!(block, Block::Arena(..))), "an arena can't be bool");
            Ok(Span { start, bytes, device: tensor.device(), is_bool })
        };
        bindings.into_iter().zip(blocks).map(span).collect()
    }

    fn stream(&self, device: DeviceId) -> Option<&'a Stream> {
        self.streams.iter().find(|stream| stream.device() == device)
    }

    /// The item, with the start and length of its storage, and whether that is in an arena.
    #[inline]
    fn locate(&self, id: ItemId) -> Result<(&'a Item, *mut u8, usize, bool), Fault> {
        let (flow, placement) = (self.plan.flow(), self.plan.placement());
        let storage = flow.storage(id);
        let (item, bytes) = (&flow.items[id], flow.items[storage].bytes());
        let place = placement.places[storage].ok_or_else(|| "it has no memory".to_owned())?;
        let span = &self.spans[place.block];
        let is_arena = matches!(placement.blocks[place.block], Block::Arena(..));
        let fits = place.offset.checked_add(bytes).is_some_and(|end| end <= span.bytes)
            && span.device == item.device
            && (is_arena || span.is_bool == (item.element_type == DType::Bool.into()));
        require!(fits, "its memory doesn't fit {}{:?}", item.element_type, item.shape());
        Ok((item, span.start.wrapping_add(place.offset), bytes, is_arena))
    }

    /// An item that the current step reads or has written.
    #[inline(always)]
    pub fn read(&self, id: ItemId) -> Result<TensorRef<'_>, Fault> {
        let (&Item { device, element_type, layout, .. }, start, bytes, _) = self.locate(id)?;
        // SAFETY: the bytes lie in a borrowed tensor, and hold the item's elements. Writing them
        // needs `&mut self`, and a collective only writes what no step reads until it has ended.
        Ok(unsafe {
            match self.stream(device) {
                Some(home) => {
                    TensorRef::from_raw_parts_on(home, start, bytes, element_type, layout)?
                }
                None => TensorRef::from_raw_parts(device, start, bytes, element_type, layout)?,
            }
        })
    }

    /// What `step` reads, and what it writes.
    pub fn operands(
        &mut self,
        step: &Step,
    ) -> Result<(Vec<TensorRef<'_>>, Vec<TensorMut<'_>>), Fault> {
        let write = |&id: &ItemId| -> Result<_, Fault> {
            let (&Item { device, element_type, layout, .. }, start, bytes, is_arena) =
                self.locate(id)?;
            let is_fresh = is_arena && step.replaces.iter().all(|&(new, _)| new != id);
            if is_fresh && element_type == DType::Bool.into() && device == DeviceId::Cpu {
                // SAFETY: host memory that is this step's alone. It may have held another type.
                unsafe { start.write_bytes(0, bytes) };
            }
            // SAFETY: the bytes lie in an exclusively borrowed tensor, apart from the step's other
            // operands and from those in flight. Any `bool`s in host memory are valid.
            Ok(unsafe {
                match self.stream(device) {
                    Some(home) => {
                        TensorMut::from_raw_parts_on(home, start, bytes, element_type, layout)?
                    }
                    None => TensorMut::from_raw_parts(device, start, bytes, element_type, layout)?,
                }
            })
        };
        // Loops, since collecting results would copy each of these large views several times.
        let mut reads = Vec::with_capacity(step.reads.len());
        let mut writes = Vec::with_capacity(step.writes.len());
        for id in &step.writes {
            writes.push(write(id)?);
        }
        for &id in &step.reads {
            reads.push(self.read(id)?);
        }
        Ok((reads, writes))
    }

    /// Starts the collective of a `Start` step.
    pub fn start(
        &mut self,
        step: &Step,
        kind: Collective,
        group: &ProcessGroup,
    ) -> Result<(), Fault> {
        let (inputs, mut outputs) = self.operands(step)?;
        let (input, output) = (inputs.first(), &mut outputs[0]);
        if let Some(input) = input.filter(|_| kind.has_one_buffer()) {
            output.copy_from(*input)?;
        }
        let start = output.as_mut_ptr();
        // SAFETY: no step uses it before `finish`, and dropping `self` waits for the operation too.
        let output = unsafe { raw_buffer(output.as_ref(), start)? };
        let input = || {
            let input = input.ok_or_else(|| "it has no operand".to_owned())?;
            // SAFETY: as above, except that other steps may read it. The operation only reads.
            unsafe { raw_buffer(*input, input.as_ptr().cast_mut()) }
        };
        let pending = match kind {
            Collective::AllReduce(op) => Pending::One(group.start_all_reduce(output, op)),
            Collective::Broadcast(root) => Pending::One(group.start_broadcast(output, root)),
            Collective::AllGather => Pending::Two(group.start_all_gather(input()?, output)),
            Collective::AllToAll => Pending::Two(group.start_all_to_all(input()?, output)),
            Collective::ReduceScatter(op) => {
                Pending::Two(group.start_reduce_scatter(input()?, output, op))
            }
        };
        self.in_flight.insert(step.item(), pending);
        Ok(())
    }

    /// Starts the sharded update of a `Start` step.
    pub fn start_update(
        &mut self,
        step: &Step,
        call: &Arc<UpdateKernel>,
        feeds: &[Feed<'_>],
        group: &ProcessGroup,
        written: &Arc<AtomicBool>,
    ) -> Result<(), Fault> {
        let scalars = call.scalars.iter().map(|it| number(it, feeds)).collect();
        // SAFETY: no step writes its reads or uses its writes before `finish`, and dropping `self`
        // waits for the operation too.
        let work = unsafe { update::start(group, call, scalars, self.operands(step)?, written)? };
        self.in_flight.extend(work.map(|work| (step.item(), Pending::Update(work))));
        Ok(())
    }

    /// Waits for a collective. On a GPU too the host waits, since no parameter may be written
    /// before the outcome is known.
    pub fn finish(&mut self, id: ItemId) -> Result<(), rankwise_collectives::Error> {
        match self.in_flight.remove(&id) {
            Some(Pending::One(work)) => _ = work.wait()?,
            Some(Pending::Two(work)) => _ = work.wait()?,
            Some(Pending::Update(work)) => _ = work.wait()?,
            None => {}
        }
        Ok(())
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        while let Some((&id, _)) = self.in_flight.first_key_value() {
            let _the_run_has_failed_already = self.finish(id);
        }
    }
}

/// # Safety
/// `start` is the first element of `like`, which may be used as the result is while that lives.
unsafe fn raw_buffer(like: TensorRef<'_>, start: *mut u8) -> Result<RawBuffer, Fault> {
    let dtype = like.element_type().dtype().filter(|_| is_packed(like));
    let dtype = dtype.ok_or_else(|| format!("{like:?} is strided or quantised"))?;
    // SAFETY: that many contiguous elements: on the host, or on a GPU in their home stream's order.
    Ok(unsafe {
        match like.stream() {
            Some(home) => RawBuffer::on(home.clone(), start, like.layout().len(), dtype),
            None => RawBuffer::new(start, like.layout().len(), dtype),
        }
    })
}

/// Runs `run` with each of `streams` after the `homes` on its device, and those after it again.
fn borrowing<T>(
    streams: &[Stream],
    homes: &[&Stream],
    run: impl FnOnce() -> T,
) -> rankwise_devices::Result<T> {
    let Some((stream, others)) = streams.split_first() else { return Ok(run()) };
    let beside = homes.iter().copied().filter(|home| home.device() == stream.device());
    stream.borrowing(beside, || borrowing(others, homes, run))?
}

pub fn unbound(problem: String) -> Error {
    Error::Unsound { pass: "binding memory", problem }
}
