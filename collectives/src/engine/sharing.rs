//! How a group's ranks come to share memory: its arena, and its shared buffers.
//!
//! Rank 0 makes a segment and the others fetch it. Then all vote, so that if any rank could not map
//! it, all go without.

use std::io;
use std::sync::Arc;

use rankwise_transport::shm::{Arena, Segment, Window};

use super::direct::{Direct, outbox_bytes};
use super::{Context, Engine, in_place};
use crate::call::Kind;
use crate::{ArgumentError, Call, Cause, Element, Error, SharedBuffer};

impl Engine {
    /// The group's first operation, which also waits for all its ranks.
    pub(crate) fn set_up(&mut self) -> Result<(), Error> {
        let (rank, size) = (self.rank, self.size);
        let is_local = self.job.all_share_memory(&self.health.members);
        let wants_arena = is_local && size > 1 && self.job.options.algorithm.is_none();
        self.operate(Call::new(Kind::SetUp), |engine| {
            // Ranks may differ in what they can see of the host's limits, but must cut pieces alike.
            let crowded = !engine.all_agree(!engine.job.mesh.is_crowded())?;
            if !wants_arena {
                return Ok(());
            }
            let capacity = outbox_bytes(size, crowded);
            #[allow(unsafe_code)]
            // SAFETY: the segment is new, and goes only to this group's ranks, which all do this.
            let attach = |segment| unsafe { Arena::attach(&segment, rank, size, capacity) };
            if let Some(arena) = engine.share(Arena::segment_len(size, capacity), attach)? {
                let waker = arena.waker();
                engine.health.on_news(move || waker.wake());
                engine.direct = Some(Direct { arena, windows: Vec::new() });
                engine.links.release_scratch();
            }
            Ok(())
        })
    }

    /// Gives every rank a new segment of `len` bytes to `attach`, or gives none of them one.
    fn share<T>(
        &mut self,
        len: usize,
        attach: impl FnOnce(Segment) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        self.segments += 1;
        let serial = self.segments;
        let segment = if self.rank == 0 {
            let segment = Segment::create(len);
            self.links.channel.offer_segment(serial, segment.as_ref().ok().cloned());
            segment
        } else {
            let Self { call, pace, rank, size, .. } = *self;
            self.links.channel.request_segment(0, serial, len);
            let context = Context { health: &self.health, call, pace, rank, size };
            let segment =
                self.links.wait_for(&context, 0, |channel| channel.take_segment(serial))?;
            segment.ok_or_else(|| io::Error::other("the group's first rank could not pass it"))
        };
        let attached = segment.and_then(attach);
        let attached = attached
            .inspect_err(|error| log::warn!("going without {len} bytes of shared memory: {error}"));
        let everyone = self.all_agree(attached.is_ok());
        self.links.channel.offer_segment(serial, None);
        everyone.map(|everyone| attached.ok().filter(|_| everyone))
    }

    pub(crate) fn shared_buffer<T: Element>(
        &mut self,
        len: usize,
    ) -> Result<SharedBuffer<T>, Error> {
        let (rank, size, dtype) = (self.rank, self.size, T::DTYPE);
        let limit = isize::MAX as usize / 2 / size / dtype.size();
        if len > limit {
            return Err(
                self.refuse(ArgumentError::Limit { what: "the length of a shared buffer", limit })
            );
        }
        let bytes = len * dtype.size();
        self.operate(Call::new(Kind::SharedBuffer).of(dtype, len), |engine| {
            engine.run_empty()?;
            let shareable =
                engine.direct.is_some() && in_place::has_places(engine.segments + 1, bytes);
            let window = match Window::segment_len(size, bytes).filter(|_| shareable) {
                Some(total) => {
                    engine.share(total, |segment| Window::attach(segment, rank, size, bytes))?
                }
                None => None,
            };
            let (Some(window), Some(direct)) = (window.map(Arc::new), &mut engine.direct) else {
                let failed = |error| {
                    engine.give_up(
                        Cause::Aborted,
                        format_args!("has no memory for a shared buffer: {error}"),
                    )
                };
                return SharedBuffer::private(len).map_err(failed);
            };
            direct.windows.retain(|(_, window)| window.strong_count() > 0);
            direct.windows.push((engine.segments, Arc::downgrade(&window)));
            Ok(SharedBuffer::in_window(window, len))
        })
    }
}
