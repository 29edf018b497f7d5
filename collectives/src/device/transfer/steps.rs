//! What a staged transfer puts on its group's side stream.
//!
//! Staging `n` pieces takes `n + 1` *steps*. The first waits for the caller's streams, and fetches
//! as many pieces as there are slots. Step `i + 1` waits until the host has handled piece `i`,
//! stores it, and fetches another into its slot. The stream's tick is `i + 1` once piece `i` has
//! been fetched, and `n + 1` at the end.

use std::ops::Range;

use rankwise_devices::Result;

use super::Transfer;
use crate::Error;
use crate::device::side_stream::SLOTS;

impl Transfer {
    /// What a piece takes of each part.
    pub(crate) fn range(&self, piece: usize) -> Range<usize> {
        piece * self.width..(piece + 1) * self.width
    }

    #[allow(unsafe_code)]
    fn fetch(&self, piece: usize) -> Result<()> {
        let (side, [input, output]) = (&self.side, self.side.slot(piece));
        let packed = if self.plan.kind.shape().is_in_place() { output } else { input };
        for (slice, at) in self.plan.sources().packed(self.range(piece)) {
            // SAFETY: a piece fits its slot, which the host leaves alone until the tick below. The
            // buffers are held until the side stream is past this, or until their streams wait for that.
            unsafe {
                side.stream.copy_raw(packed.add(at.start), self.addresses.source(&slice), at.len())
            }?;
        }
        side.stream.set_counter(&side.reached, self.tick(piece + 1))
    }

    #[allow(unsafe_code)]
    fn store(&self, piece: usize) -> Result<()> {
        let (side, [_, packed]) = (&self.side, self.side.slot(piece));
        if !side.handled.has_reached(self.tick(piece + 1)) {
            side.stream.wait_counter(&side.handled, self.tick(piece + 1))?;
        }
        for (slice, at) in self.plan.targets().packed(self.range(piece)) {
            // SAFETY: as in `fetch`. The host is done with the slot, and the targets are exclusive.
            unsafe {
                side.stream.copy_raw(self.addresses.target(&slice), packed.add(at.start), at.len())
            }?;
        }
        Ok(())
    }

    pub(super) fn submit(&self, submitted: &mut usize, steps: usize) -> Result<(), Error> {
        let step = |step: usize| match step.checked_sub(1) {
            None => {
                self.side.make_slots()?;
                self.begin()?;
                (0..self.pieces.min(SLOTS)).try_for_each(|piece| self.fetch(piece))
            }
            Some(piece) if piece + SLOTS < self.pieces => {
                self.store(piece).and_then(|()| self.fetch(piece + SLOTS))
            }
            Some(piece) if step < self.pieces => self.store(piece),
            Some(piece) => self.store(piece).and_then(|()| self.seal()),
        };
        while *submitted < steps {
            if self.health.has_failed() {
                return Err(self.health.error(None));
            }
            *submitted += 1;
            step(*submitted - 1).map_err(|error| self.failure(error))?;
        }
        Ok(())
    }

    /// For the thread that runs it: tells the side stream that `handled` pieces are done, and submits what
    /// can then go ahead.
    pub(crate) fn advance(&self, handled: usize) -> Result<(), Error> {
        self.side.handled.set(self.tick(handled));
        // Anyone else who holds the lock is submitting everything, and may be waiting for this thread.
        match self.submitted.try_lock() {
            Ok(mut submitted) => self.submit(&mut submitted, handled + 1),
            Err(_) => Ok(()),
        }
    }
}
