//! A link for tests, which wraps another and takes every liberty that the interface gives.
//!
//! It moves as little as a byte at a time, completes in later calls, and uses registered memory
//! between calls as a fabric's card would. In unit tests it wraps every link.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::{ptr, slice};

use mio::{Registry, Token};

use super::interface::{Link, Region};

#[derive(Debug)]
pub(super) struct Late {
    /// `None` once it was closed to free registered memory.
    inner: Option<Box<dyn Link>>,
    random: fastrand::Rng,
    memory: Vec<Region>,
    /// The addresses of the bytes still to be sent, in registered memory or in `bounce`.
    sending: Range<usize>,
    bounce: Option<Vec<u8>>,
    /// The addresses of a posted receive, and how much has come there.
    receiving: Option<(Range<usize>, usize)>,
}

impl Late {
    pub(super) fn new(inner: Box<dyn Link>) -> Self {
        let (memory, sending, bounce, receiving) = Default::default();
        let random = fastrand::Rng::with_seed(5);
        Self { inner: Some(inner), random, memory, sending, bounce, receiving }
    }

    fn inner(&mut self) -> io::Result<&mut Box<dyn Link>> {
        self.inner.as_mut().ok_or(ErrorKind::ConnectionAborted.into())
    }

    /// Nothing would wake a sleeper for work that was put off.
    fn gets_to_work(&mut self, sleepy: bool) -> bool {
        sleepy || self.random.u8(..16) > 0
    }

    fn some_of(&mut self, len: usize) -> usize {
        len.min(1 << self.random.u32(..17))
    }

    fn is_registered(&self, bytes: &Region) -> bool {
        let Range { start, end } = bytes.addresses;
        let holds = |it: &Region| {
            it.addresses.start <= start
                && end <= it.addresses.end
                && it.is_writable >= bytes.is_writable
        };
        self.memory.iter().any(holds)
    }

    fn fill(&mut self, sleepy: bool) -> io::Result<()> {
        if let Some((into, 0)) = self.receiving.clone() {
            let start = ptr::with_exposed_provenance_mut(into.start);
            // SAFETY: it is registered, and its user leaves it alone while it is posted.
            let bytes = unsafe { slice::from_raw_parts_mut(start, into.len()) };
            self.receiving = Some((into, self.inner()?.receive(&mut [], bytes, sleepy)?));
        }
        Ok(())
    }
}

impl Link for Late {
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.inner.iter().try_for_each(|inner| inner.attach(registry, token))
    }

    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        if self.poll(sleepy)? > 0 {
            return Ok(0);
        }
        let len = self.some_of(head.len() + body.len());
        let head = &head[..len.min(head.len())];
        let body = &body[..len - head.len()];
        let is_in_place = head.is_empty() && self.is_registered(&Region::readable(body));
        self.bounce = (!is_in_place).then(|| [head, body].concat());
        self.sending = Region::readable(self.bounce.as_deref().unwrap_or(body)).addresses;
        Ok(len)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize> {
        if let Some((posted, _)) = &self.receiving {
            assert!(head.is_empty() && posted.start == body.as_ptr().addr(), "another receive");
        } else {
            let len = self.some_of(head.len() + body.len());
            let in_head = len.min(head.len());
            let (head, body) = (&mut head[..in_head], &mut body[..len - in_head]);
            let posted = Region::writable(body);
            if !head.is_empty() || !self.is_registered(&posted) {
                return self.inner()?.receive(head, body, sleepy);
            }
            self.receiving = Some((posted.addresses, 0));
        }
        if self.gets_to_work(sleepy) {
            self.fill(sleepy)?;
        }
        Ok(self.receiving.take_if(|(_, count)| *count > 0).map_or(0, |(_, count)| count))
    }

    fn poll(&mut self, sleepy: bool) -> io::Result<usize> {
        self.inner()?;
        if !sleepy {
            // An error comes again in `receive`.
            let _ = self.fill(false);
        }
        while !self.sending.is_empty() && self.gets_to_work(sleepy) {
            let start = ptr::with_exposed_provenance(self.sending.start);
            // SAFETY: it is `bounce`, or is registered and stays as it is until it is complete.
            let bytes = unsafe { slice::from_raw_parts(start, self.sending.len()) };
            match self.inner()?.send(&[], bytes, sleepy)? {
                0 => break,
                count => self.sending.start += count,
            }
        }
        Ok(self.sending.len() + self.inner()?.poll(sleepy)?)
    }

    fn register(&mut self, memory: &[Region]) -> io::Result<()> {
        assert!(self.memory.is_empty(), "registered twice");
        self.memory = memory.to_vec();
        Ok(())
    }

    fn deregister(&mut self) {
        self.memory.clear();
        if self.receiving.take().is_some() || (!self.sending.is_empty() && self.bounce.is_none()) {
            (self.inner, self.sending) = (None, 0..0);
        }
    }

    fn wake_only_for(&self, bytes: usize) {
        self.inner.iter().for_each(|inner| inner.wake_only_for(bytes));
    }

    fn woken(&mut self) {
        self.inner.iter_mut().for_each(|inner| inner.woken());
    }

    fn is_in_flight(&self) -> bool {
        !self.sending.is_empty() || self.inner.as_ref().is_some_and(|inner| inner.is_in_flight())
    }
}

/// The tests of real links, again.
#[path = "../../../tests/links"]
mod tests {
    mod channel;
    mod mailbox;
    #[allow(dead_code, reason = "it also serves the control channel's tests")]
    mod support;

    use super::{ErrorKind, Region};

    #[test]
    fn a_link_gives_up_registered_memory_whatever_is_posted() {
        let ranks = support::job([true; 2]);
        let [mut ours, mut theirs] = ranks.each_ref().map(|rank| rank.open(0));
        channel::write_all(&mut theirs, 0, &[1]);
        channel::read_exact(&mut ours, 1, 1);

        let mut into = [0; 8];
        // SAFETY: `into` is left alone until it is deregistered.
        unsafe { ours.0.register(&[Region::writable(&mut into)]) };
        assert_eq!(ours.0.read(1, &mut [], &mut into).unwrap(), 0);
        channel::write_all(&mut theirs, 0, &[2; 8]);
        ours.0.deregister();
        assert_eq!(ours.0.poll(1).unwrap_err().kind(), ErrorKind::ConnectionAborted);
        assert_eq!(into, [0; 8]);
    }
}
