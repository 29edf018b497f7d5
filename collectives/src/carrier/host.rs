//! The carrier of a group's host memory, and how its ranks come to share memory.
//!
//! Rank 0 makes a segment and the others fetch it. Then all vote, so that if any rank could not map
//! it, all go without.

use std::io;
use std::sync::Arc;

use rankwise_transport::mesh::{Channel, Sleeper};
use rankwise_transport::shm::{ArenaWaker, Segment, Window};

use super::interface::{Carrier, Context, Pass};
use super::links::Schedules;
use super::shared_memory::{MAX_LANES, Resources, SharedMemory, has_places};
use super::small::{all_agree, least};
use super::update::Update;
use crate::compression::Lossy;
use crate::health::Health;
use crate::schedule::{Depth, Topology};
use crate::shared_buffer::Memory;
use crate::{Algorithm, Cause, DType, Error, HostBuffer};

#[derive(Debug)]
pub(crate) struct Host {
    schedules: Schedules,
    /// Carries everything, once the ranks have it.
    pub(super) shared: Option<SharedMemory>,
    /// How many segments the group has shared.
    segments: u64,
}

impl Carrier<Pass<'_>> for Host {
    #[inline]
    fn run(&mut self, context: &Context<'_>, pass: Pass<'_>) -> Result<(), Error> {
        match &mut self.shared {
            Some(shared) => shared.run(context, pass),
            None => self.schedules.run(context, pass),
        }
    }
}

impl Host {
    pub(crate) fn new(
        (channel, sleeper): (Channel, Sleeper),
        topology: Topology,
        forced: Option<Algorithm>,
    ) -> Self {
        let schedules = Schedules::new(channel, sleeper, topology, forced);
        Self { schedules, shared: None, segments: 0 }
    }

    pub(super) fn has_arena(&self) -> bool {
        self.shared.is_some()
    }

    /// Waits for all ranks, and compares their calls.
    #[inline]
    pub(crate) fn barrier(&mut self, context: &Context<'_>) -> Result<(), Error> {
        match &mut self.shared {
            Some(shared) => shared.barrier(context),
            None => all_agree(&mut self.schedules, context, true).map(drop),
        }
    }

    /// Runs a sum that is compressed between hosts. Shared memory carries it exactly.
    pub(crate) fn run_compressed(
        &mut self,
        context: &Context<'_>,
        pass: Pass<'_>,
        residual: &mut [f32],
    ) -> Result<(), Error> {
        match &mut self.shared {
            Some(shared) => shared.run(context, pass),
            None => self.schedules.run_with_residual(context, pass, residual),
        }
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.schedules.topology
    }

    pub(crate) fn update(
        &mut self,
        context: &Context<'_>,
        update: Update<'_>,
        lossy: Option<Lossy<'_>>,
    ) -> Result<(), Error> {
        match &mut self.shared {
            _ if update.gradients.is_empty() => self.barrier(context),
            Some(shared) => shared.update(context, update),
            None if context.size == 1 => update.run_alone(context),
            None => update.run_in_passes(&mut self.schedules, context, lossy),
        }
    }

    /// Waits until peers have accepted everything that this rank sent them.
    pub(crate) fn confirm_delivery(&self, health: &Health) -> Result<(), Error> {
        self.schedules.links.last_sent().try_for_each(|(peer, call)| health.confirm(peer, call))
    }

    /// The group's first operation.
    pub(crate) fn set_up(
        &mut self,
        context: &Context<'_>,
        wants_arena: bool,
        ours: Resources,
    ) -> Result<(), Error> {
        // Ranks may differ in what they can see of the host's limits, but must cut pieces alike.
        let offer = [u8::from(!ours.is_crowded), ours.lanes.clamp(1, MAX_LANES) as u8];
        let [is_roomy, lanes] = least(self, context, offer)?;
        if self.topology().host_count() > 1 {
            // That exchange has linked all ranks together, so some link has crossed any long distance.
            let ours = Depth::of_link(self.schedules.links.channel.longest_round_trip());
            let [inverted] = least(self, context, [!(ours.batches() as u8)])?;
            self.schedules.topology.depth = Depth::of(!inverted);
        }
        if !wants_arena {
            return Ok(());
        }
        let all = Resources { is_crowded: is_roomy == 0, lanes: lanes.max(1).into(), ..ours };
        #[allow(unsafe_code)]
        // SAFETY: the segment is new, and goes only to this group's ranks, which all do this.
        let attach = |segment| unsafe { SharedMemory::attach(&segment, context.rank, &all) };
        if let Some(shared) = self.share(context, all.segment_len(), attach)? {
            let wakers = shared.wakers();
            context.health.on_news(move || wakers.iter().for_each(ArenaWaker::wake));
            self.shared = Some(shared);
            self.schedules.links.release_scratch();
        }
        Ok(())
    }

    pub(crate) fn shared_buffer(
        &mut self,
        context: &Context<'_>,
        dtype: DType,
        len: usize,
    ) -> Result<Memory, Error> {
        let (Context { rank, size, .. }, bytes) = (*context, len * dtype.size());
        self.barrier(context)?;
        let is_shareable = self.shared.is_some() && has_places(self.segments + 1, bytes);
        let attach = |segment| Window::attach(segment, rank, size, bytes);
        let window = match Window::segment_len(size, bytes).filter(|_| is_shareable) {
            Some(total) => self.share(context, total, attach)?.map(Arc::new),
            None => None,
        };
        if let (Some(window), Some(shared)) = (window, &mut self.shared) {
            shared.windows.add(self.segments, &window);
            return Ok(Memory::Shared(window));
        }
        HostBuffer::zeroed(dtype, len).map(Memory::Private).map_err(|error| {
            context.fail(Cause::Aborted, format_args!("has no memory for a shared buffer: {error}"))
        })
    }

    /// Gives every rank a new segment of `len` bytes to `attach`, or gives none of them one.
    fn share<T>(
        &mut self,
        context: &Context<'_>,
        len: usize,
        attach: impl FnOnce(Segment) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        self.segments += 1;
        let (serial, links) = (self.segments, &mut self.schedules.links);
        let segment = if context.rank == 0 {
            let segment = Segment::create(len);
            links.channel.offer_segment(serial, segment.as_ref().ok().cloned());
            segment
        } else {
            links.channel.request_segment(0, serial, len);
            let segment = links.wait_for(context, 0, |channel| channel.take_segment(serial))?;
            segment.ok_or_else(|| io::Error::other("the group's first rank could not pass it"))
        };
        let attached = segment
            .and_then(attach)
            .inspect_err(|error| log::warn!("going without {len} bytes of shared memory: {error}"));
        let everyone = all_agree(self, context, attached.is_ok());
        self.schedules.links.channel.offer_segment(serial, None);
        everyone.map(|everyone| attached.ok().filter(|_| everyone))
    }
}
