//! Blocking sends and receives that can end at once, without handing their buffer to the mailbox.

use std::sync::Arc;

use rankwise_devices::{View, ViewMut};
use rankwise_transport::mailbox::Attempt;

use super::{Guard, Messages, Received, Request};
use crate::health::Pace;
use crate::lock;

/// How many times a receive looks for its message before it posts itself.
const LOOKS: usize = 64;

impl Messages {
    /// The state, unless something calls for the full treatment.
    #[inline]
    fn untroubled(&self, peer: usize) -> Option<Guard<'_>> {
        let is_plain = peer < self.health.members.len() && !self.health.is_alarmed();
        is_plain.then(|| lock(&self.state)).filter(|state| state.trace().is_none())
    }

    #[inline]
    pub(super) fn try_send(self: &Arc<Self>, data: View<'_>, to: usize, tag: u64) -> bool {
        let Some(mut state) = self.untroubled(to) else { return false };
        let sent = state
            .mailbox
            .as_mut()
            .is_some_and(|it| it.try_send(to, tag, data.dtype().code(), data.bytes()));
        if sent {
            let call = Request::Send { to, tag }.call().of(data.dtype(), data.len());
            state.last_send = self.health.begin_message(call);
            self.delegate(state);
        }
        sent
    }

    #[inline]
    pub(super) fn try_recv(
        self: &Arc<Self>,
        data: &mut ViewMut<'_>,
        from: usize,
        tag: u64,
    ) -> Option<Received> {
        let (dtype, capacity) = (data.dtype(), data.len());
        let (state, bytes) = data.write(|into| {
            for _ in 0..if self.pace == Pace::Eager { LOOKS } else { 1 } {
                let mut state = self.untroubled(from)?;
                match state.mailbox.as_mut()?.try_receive(from, tag, dtype.code(), into) {
                    Attempt::Received(bytes) => return Some((state, bytes)),
                    Attempt::Nothing => {}
                    Attempt::Post => break,
                }
            }
            None
        })?;
        self.health
            .begin_message(Request::Receive { from: Some(from), tag }.call().of(dtype, capacity));
        self.delegate(state);
        Some(Received { source: from, len: bytes >> dtype.size().trailing_zeros() })
    }
}
