//! A link that seals what it gives to another, and checks what it gets from that.

use std::io;

use mio::{Registry, Token};

use super::interface::Link;
use crate::cipher::{MAX_RECORD_BYTES, Session};

/// The most that is sealed at once. It is still in the cache when the kernel copies it.
const BATCH_BYTES: usize = 2 * MAX_RECORD_BYTES;
/// Up to here a head and its body share a record, since copying them costs less than a second.
const JOINED_BYTES: usize = 2 << 10;

/// It copies all that it moves, so neither it nor the inner link uses registered memory.
#[derive(Debug)]
pub(super) struct Encrypted {
    inner: Box<dyn Link>,
    session: Session,
    /// The length of the last send. A send waits until the inner link has taken the one before.
    batch: usize,
    /// What is unsent will stay so.
    is_broken: bool,
}

impl Encrypted {
    pub(super) fn new(inner: Box<dyn Link>, session: Session) -> Self {
        Self { inner, session, batch: 0, is_broken: false }
    }

    fn flush(&mut self, sleepy: bool) -> io::Result<()> {
        let flushed = self.session.flush(|sealed| self.inner.send(&[], sealed, sleepy));
        flushed.inspect_err(|_| self.is_broken = true)
    }
}

impl Link for Encrypted {
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.inner.attach(registry, token)
    }

    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        self.flush(sleepy)?;
        if self.session.unsent() > 0 {
            return Ok(0);
        }
        let head = &head[..head.len().min(BATCH_BYTES)];
        let body = &body[..body.len().min(BATCH_BYTES - head.len())];
        self.batch = head.len() + body.len();
        if !head.is_empty() && self.batch <= JOINED_BYTES {
            let mut joined = [0; JOINED_BYTES];
            joined[..head.len()].copy_from_slice(head);
            joined[head.len()..self.batch].copy_from_slice(body);
            self.session.seal(&joined[..self.batch]);
        } else {
            self.session.seal(head);
            self.session.seal(body);
        }
        self.flush(sleepy).map(|()| self.batch)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize> {
        let into = if head.is_empty() { body } else { head };
        self.session.read(into, |room| self.inner.receive(&mut [], room, sleepy))
    }

    fn poll(&mut self, sleepy: bool) -> io::Result<usize> {
        self.flush(sleepy)?;
        Ok(match self.inner.poll(sleepy)? {
            0 => self.session.unsent().min(self.batch),
            // Sealed bytes are more than their contents, so this errs on the safe side.
            beneath => beneath + self.session.unsent(),
        })
    }

    fn wake_only_for(&self, bytes: usize) {
        self.inner.wake_only_for(bytes.saturating_sub(self.session.held()).max(1));
    }

    fn woken(&mut self) {
        self.inner.woken();
    }

    fn is_in_flight(&self) -> bool {
        self.session.unsent() > 0 && !self.is_broken || self.inner.is_in_flight()
    }
}
