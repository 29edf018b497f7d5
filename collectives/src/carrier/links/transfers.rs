//! The pending sends and receives of a schedule, and the loop that moves them.
//!
//! The first transfer of an operation on a link, and every long one, starts with a header: the call,
//! and that transfer's length. Everything else is bare data, read straight into its place.

use std::time::Duration;

use rankwise_transport::mesh::{Channel, Region, Sleeper};

use crate::carrier::Context;
use crate::health::{Awaited, Pace, Wait};
use crate::schedule::tuning::PIECE_BYTES;
use crate::schedule::{Depth, Memory, Span, Step};
use crate::{Call, Error};

/// A whole cache line. On AMD's cores the kernel's copy is ten times slower when the target lies 1 to
/// 31 bytes further into its page than the source. Socket buffers start on a page and `malloc`'s
/// large blocks 16 bytes into one, so a shorter header slows the sender, and none the receiver.
const HEADER: usize = 64;
const LONG_BYTES: usize = 16 << 10;
/// A sleeper is woken for this much of a long transfer, not for every packet.
const WAKING_BYTES: usize = PIECE_BYTES / 2;
/// How long a progress thread may leave a header unread. A wrong one may have nothing behind it.
const HEADER_DELAY: Duration = Duration::from_millis(20);
/// Keeps scratch memory clear of the slow copies described at [`HEADER`].
const SCRATCH_ALIGNMENT: usize = 4096;

#[derive(Debug)]
struct Posted {
    step: Step,
    peer: usize,
    sending: bool,
    span: Span,
    header: [u8; HEADER],
    /// Bytes moved, counting the header, which is skipped by starting past it.
    moved: usize,
    /// How many of the bytes sent the link has yet to complete, once all are posted.
    incomplete: usize,
    /// How many earlier transfers are pending on the same link in the same direction.
    ahead: usize,
}

#[derive(Debug)]
pub(crate) struct Links {
    pub(crate) channel: Channel,
    sleeper: Sleeper,
    pending: Vec<Posted>,
    /// The most that may be pending in this operation.
    window: usize,
    /// For each peer, the last operation whose header went to it, and came from it.
    sent: Vec<Option<Call>>,
    received: Vec<Option<u64>>,
    scratch: Vec<u8>,
}

impl Links {
    pub(super) fn new(channel: Channel, sleeper: Sleeper) -> Self {
        let (sent, received) = (vec![None; channel.size()], vec![None; channel.size()]);
        Self {
            channel,
            sleeper,
            pending: Vec::with_capacity(Depth::LEAST.window()),
            window: 0,
            sent,
            received,
            scratch: Vec::new(),
        }
    }

    /// Runs one operation's steps, with its operands and the scratch memory registered with the
    /// links. The scratch memory's pages cost nothing until they are used.
    #[inline]
    #[allow(unsafe_code)]
    pub(super) fn with_memory<T>(
        &mut self,
        depth: Depth,
        (input, output, residual): (&[u8], &mut [u8], &mut [u8]),
        body: impl FnOnce(&mut Self, &mut Memory<'_>) -> T,
    ) -> T {
        struct Registered<'a>(&'a mut Links, Vec<u8>);
        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.0.channel.deregister();
                self.0.scratch = std::mem::take(&mut self.1);
            }
        }

        let mut scratch = std::mem::take(&mut self.scratch);
        if scratch.len() < depth.scratch_bytes() + SCRATCH_ALIGNMENT {
            scratch = vec![0; depth.scratch_bytes() + SCRATCH_ALIGNMENT];
        }
        self.window = depth.window();
        let skew = scratch.as_ptr().addr().wrapping_neg() % SCRATCH_ALIGNMENT;
        let Registered(links, scratch) = &mut Registered(self, scratch);
        let scratch = &mut scratch[skew..];
        let regions =
            [Region::readable(input), Region::writable(output), Region::writable(scratch)];
        // SAFETY: the guard deregisters however this call ends. Until then a step waits for the
        // pending transfers that it conflicts with, and a transfer is pending until it is complete.
        unsafe { links.channel.register(&regions) };
        body(links, &mut Memory { input, output, scratch, residual })
    }

    /// Frees the scratch memory until it is next needed.
    pub(crate) fn release_scratch(&mut self) {
        self.scratch = Vec::new();
    }

    /// The peers that have been sent anything since the set-up, and in which call last.
    pub(crate) fn last_sent(&self) -> impl Iterator<Item = (usize, Call)> {
        let sent = self.sent.iter().enumerate().filter_map(|(peer, call)| Some((peer, (*call)?)));
        sent.filter(|(_, call)| call.sequence() > 0)
    }

    /// Waits until `step` may be issued.
    #[inline]
    pub(super) fn clear_way(
        &mut self,
        context: &Context<'_>,
        memory: &mut Memory<'_>,
        step: &Step,
    ) -> Result<(), Error> {
        let room =
            self.window - usize::from(matches!(step, Step::Send { .. } | Step::Receive { .. }));
        let is_clear = |pending: &[Posted]| {
            pending.len() <= room && !pending.iter().any(|it| step.conflicts_with(&it.step))
        };
        if is_clear(&self.pending) { Ok(()) } else { self.wait(context, memory, is_clear) }
    }

    pub(super) fn drain(
        &mut self,
        context: &Context<'_>,
        memory: &mut Memory<'_>,
    ) -> Result<(), Error> {
        self.wait(context, memory, <[Posted]>::is_empty)
    }

    /// Adds a transfer of `span` with `peer`. A send is tried at once.
    pub(super) fn post(
        &mut self,
        context: &Context<'_>,
        memory: &mut Memory<'_>,
        step: Step,
        peer: usize,
        span: Span,
    ) -> Result<(), Error> {
        let (call, sending) = (context.call, matches!(step, Step::Send { .. }));
        let is_first = match sending {
            true => self.sent[peer].replace(call) != Some(call),
            false => self.received[peer].replace(call.sequence()) != Some(call.sequence()),
        };
        if !is_first && span.len == 0 {
            return Ok(());
        }
        let ahead =
            self.pending.iter().filter(|it| it.peer == peer && it.sending == sending).count();
        let has_header = is_first || span.len >= LONG_BYTES;
        let (header, moved) = (header(call, span.len), if has_header { 0 } else { HEADER });
        let mut transfer =
            Posted { step, peer, sending, span, header, moved, incomplete: 0, ahead };
        if sending && ahead == 0 {
            transfer.advance(&mut self.channel, context, memory)?;
        }
        if !transfer.is_done() {
            self.pending.push(transfer);
        }
        Ok(())
    }

    /// Tries every transfer that is first in its line, and says whether any moved.
    fn advance(&mut self, context: &Context<'_>, memory: &mut Memory<'_>) -> Result<bool, Error> {
        let (mut index, mut moved) = (0, false);
        while let Some(transfer) = self.pending.get_mut(index) {
            moved |= transfer.ahead == 0 && transfer.advance(&mut self.channel, context, memory)?;
            if transfer.is_done() {
                let Posted { peer, sending, .. } = self.pending.remove(index);
                let behind = self.pending[index..]
                    .iter_mut()
                    .filter(|it| it.peer == peer && it.sending == sending);
                behind.for_each(|transfer| transfer.ahead -= 1);
            } else {
                index += 1;
            }
        }
        Ok(moved)
    }

    fn wait(
        &mut self,
        context: &Context<'_>,
        memory: &mut Memory<'_>,
        is_ready: impl Fn(&[Posted]) -> bool,
    ) -> Result<(), Error> {
        let (mut wait, mut has_slept) = (Wait::new(context.health, context.pace), false);
        while !is_ready(&self.pending) {
            if self.advance(context, memory)? {
                wait.progressed();
                has_slept = false;
            } else if context.health.has_failed() || !wait.back_off() {
                let awaited = |it: &Posted| {
                    if it.sending { Awaited::Taker(it.peer) } else { Awaited::Message(it.peer) }
                };
                let limit = wait
                    .check(context.call, &self.pending.iter().map(awaited).collect::<Vec<_>>())?;
                self.channel.set_sleepy();
                if self.advance(context, memory)? {
                    wait.progressed();
                    has_slept = false;
                } else {
                    let limit = limit.min(self.batch_wake_ups(context.pace, has_slept));
                    self.sleeper.sleep(limit);
                    has_slept = true;
                }
                self.channel.wake_up(&mut self.sleeper);
            }
        }
        Ok(())
    }

    /// Has long transfers end a sleep only when much has come, and says how long it may last.
    ///
    /// Only once its header has been checked is the rest of a transfer sure to come. But each time
    /// a progress thread wakes, it interrupts the user's computation. So it sleeps through a whole
    /// piece, header and all, unless it `has_slept` in vain already.
    fn batch_wake_ups(&mut self, pace: Pace, has_slept: bool) -> Duration {
        let is_background = pace == Pace::Background;
        let most = if is_background { HEADER + PIECE_BYTES } else { WAKING_BYTES };
        let mut limit = Duration::MAX;
        for it in self.pending.iter().filter(|it| !it.sending && it.ahead == 0) {
            let (rest, is_sure) = (HEADER + it.span.len - it.moved, it.moved > HEADER);
            if rest >= LONG_BYTES && (is_sure || is_background && !has_slept) {
                self.channel.wake_only_for(it.peer, rest.min(most));
                limit = if is_sure { limit } else { HEADER_DELAY };
            }
        }
        limit
    }

    /// Waits for something that `peer` owes and that ends a sleep on the channel when it comes.
    pub(crate) fn wait_for<T>(
        &mut self,
        context: &Context<'_>,
        peer: usize,
        poll: impl Fn(&Channel) -> Option<T>,
    ) -> Result<T, Error> {
        let mut wait = Wait::new(context.health, context.pace);
        loop {
            if let Some(value) = poll(&self.channel) {
                return Ok(value);
            }
            self.sleeper.sleep(wait.check(context.call, &[Awaited::Message(peer)])?);
            self.channel.wake_up(&mut self.sleeper);
        }
    }
}

impl Posted {
    fn is_done(&self) -> bool {
        self.is_posted() && self.incomplete == 0
    }

    fn is_posted(&self) -> bool {
        self.moved == HEADER + self.span.len
    }

    /// Reads or writes once, so that the two directions take turns.
    fn advance(
        &mut self,
        channel: &mut Channel,
        context: &Context<'_>,
        memory: &mut Memory<'_>,
    ) -> Result<bool, Error> {
        let (head, body) = (self.moved.min(HEADER), self.moved.saturating_sub(HEADER));
        let lost = |reason| context.health.link_lost(self.peer, &reason, context.call);
        let count = if self.is_posted() {
            Ok(0)
        } else if self.sending {
            channel.write(self.peer, &self.header[head..], &memory.read(self.span)[body..])
        } else {
            channel.read(self.peer, &mut self.header[head..], &mut memory.write(self.span)[body..])
        };
        let (count, incomplete) = (count.map_err(lost)?, self.incomplete);
        self.moved += count;
        if self.sending && self.is_posted() {
            self.incomplete = channel.poll(self.peer).map_err(lost)?;
        }
        let has_new_header = !self.sending && head < HEADER && self.moved >= HEADER;
        if has_new_header && self.header != header(context.call, self.span.len) {
            return Err(self.object(context));
        }
        Ok(count > 0 || self.incomplete < incomplete)
    }

    #[cold]
    fn object(&self, context: &Context<'_>) -> Error {
        let word = |index: usize| u64::from_le_bytes(self.header.as_chunks().0[index]);
        match Call(std::array::from_fn(word)) {
            theirs if theirs != context.call => {
                context.health.disagreement(context.call, self.peer, theirs)
            }
            _ => context.health.counts_differ(context.call, self.peer, word(4), self.span.len),
        }
    }
}

#[inline]
fn header(call: Call, len: usize) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    for (bytes, word) in
        header.as_chunks_mut().0.iter_mut().zip(call.0.into_iter().chain([len as u64]))
    {
        *bytes = word.to_le_bytes();
    }
    header
}
