//! The life of one link over the fabric: how it opens, carries bytes and ends.
//!
//! Once the ends have greeted each other, the one with the lower name sends an empty message, and
//! the other answers it. A provider thus never has to settle two connections that cross.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use mio::Waker;

use super::endpoint::{Endpoint, SLOT_BYTES};
use super::stream::{HEADER_BYTES, Header, Stream};
use super::tether::{Greeting, Heard, Tether};

/// A link fails if its peer answers this many pings, a second apart, before the fabric connects.
/// Counting answers in place of time keeps a peer that is merely stopped from failing it.
const OPENING_PINGS: u32 = 10;

#[derive(Debug)]
pub(super) struct Line {
    lane: usize,
    pub(super) tether: Tether,
    stream: Stream,
    /// The peer's number for this link, and whether this end speaks first.
    remote: Option<(u64, bool)>,
    has_spoken: bool,
    has_heard: bool,
    answers: u32,
    /// An error of the fabric, which counts only if the peer turns out to be there.
    suspicion: Option<String>,
    end: Option<End>,
    waker: Arc<Waker>,
    pub(super) has_sleeper: bool,
}

#[derive(Debug)]
enum End {
    /// As over TCP, what the peer has not taken by then is dropped without an error.
    Closed(ErrorKind),
    Broken(String),
}

impl Line {
    pub(super) fn new(lane: usize, tether: Tether, waker: Arc<Waker>) -> Self {
        Self {
            lane,
            tether,
            stream: Stream::default(),
            remote: None,
            has_spoken: false,
            has_heard: false,
            answers: 0,
            suspicion: None,
            end: None,
            waker,
            has_sleeper: false,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.has_heard && self.remote.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub(super) fn is_in_flight(&self) -> bool {
        !self.has_ended() && self.stream.incomplete() > 0
    }

    pub(super) fn send(
        &mut self,
        endpoint: &mut Endpoint,
        mut head: &[u8],
        mut body: &[u8],
    ) -> io::Result<usize> {
        self.check()?;
        let Some((link, _)) = self.remote.filter(|_| self.is_open()) else { return Ok(0) };
        let mut total = 0;
        loop {
            let len = self.stream.credit().min(SLOT_BYTES - HEADER_BYTES);
            let len = len.min(head.len() + body.len());
            if len == 0 || !endpoint.has_room(self.lane) {
                return Ok(total);
            }
            let (first, second);
            (first, head) = head.split_at(len.min(head.len()));
            (second, body) = body.split_at(len - first.len());
            endpoint.enqueue(self.lane, [&self.stream.send(link, len).encode(), first, second]);
            total += len;
        }
    }

    pub(super) fn receive(&mut self, head: &mut [u8], body: &mut [u8]) -> io::Result<usize> {
        match self.stream.read(head) + self.stream.read(body) {
            0 => self.check().map(|()| 0),
            count => Ok(count),
        }
    }

    pub(super) fn incomplete(&self) -> io::Result<usize> {
        match (&self.end, self.stream.incomplete()) {
            (Some(End::Closed(_)), _) | (_, 0) => Ok(0),
            (_, count) => self.check().map(|()| count),
        }
    }

    fn check(&self) -> io::Result<()> {
        match &self.end {
            None => Ok(()),
            Some(End::Closed(kind)) => Err((*kind).into()),
            Some(End::Broken(reason)) => Err(io::Error::other(reason.clone())),
        }
    }

    pub(super) fn accept(&mut self, header: Header, bytes: &[u8]) {
        if !self.has_ended() {
            self.has_heard = true;
            if let Err(error) = self.stream.accept(header, bytes) {
                self.fail(error.to_string());
            }
        }
    }

    /// Enqueues the empty message that is due, if one is and there is room.
    pub(super) fn acknowledge(&mut self, endpoint: &mut Endpoint) {
        let Some((link, is_first)) = self.remote.filter(|_| !self.has_ended()) else { return };
        let is_due = match self.has_spoken {
            true => self.stream.owes_acknowledgement(),
            false => is_first || self.has_heard,
        };
        if is_due && endpoint.has_room(self.lane) {
            self.has_spoken = true;
            endpoint.enqueue(self.lane, [&self.stream.send(link, 0).encode(), &[], &[]]);
        }
    }

    /// Reads the tether. Its end is returned, for the caller to [`close`](Self::close) the link with
    /// once it has taken in the last messages.
    pub(super) fn listen(&mut self, endpoint: &mut Endpoint) -> io::Result<()> {
        while !self.has_ended() {
            match self.tether.listen()? {
                None => break,
                Some(Heard::Greeting(theirs)) => {
                    if let Err(error) = self.meet(endpoint, &theirs) {
                        self.fail(error.to_string());
                    }
                }
                Some(Heard::Failure(reason)) => self.fail(reason),
                Some(Heard::Answer) => {
                    self.answers += 1;
                    if let Some(reason) = self.suspicion.take() {
                        self.fail(reason);
                    } else if !self.is_open() && self.answers >= OPENING_PINGS {
                        let (provider, device) = (endpoint.info.provider(), endpoint.info.device());
                        self.fail(format!(
                            "the peer answers by TCP, but not by {provider} on {device}; \
                             RANKWISE_FABRIC_DEVICE chooses another device"
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    fn meet(&mut self, endpoint: &mut Endpoint, theirs: &Greeting) -> io::Result<()> {
        let provider = endpoint.info.provider();
        if theirs.provider != provider || theirs.name.len() != endpoint.name.len() {
            return Err(io::Error::other(format!(
                "one end uses libfabric's {provider}, with addresses of {} bytes, and the other {}, \
                 with {}; give them the same libfabric and FI_PROVIDER",
                endpoint.name.len(),
                theirs.provider,
                theirs.name.len(),
            )));
        }
        endpoint.direct(self.lane, &theirs.name, theirs.tag)?;
        self.remote = Some((theirs.link, endpoint.name < theirs.name));
        Ok(())
    }

    /// A provider also fails transfers when the peer has merely finished and left.
    pub(super) fn suspect(&mut self, error: &io::Error) {
        self.suspicion.get_or_insert_with(|| error.to_string());
        self.tether.ping();
    }

    pub(super) fn close(&mut self, how: ErrorKind) {
        self.end.get_or_insert(End::Closed(how));
        self.wake();
    }

    fn fail(&mut self, reason: String) {
        self.tether.fail(&reason);
        self.end.get_or_insert(End::Broken(reason));
        self.wake();
    }

    pub(super) fn wake(&mut self) {
        if std::mem::take(&mut self.has_sleeper) {
            // Sleeps are bounded, so a lost wake-up only delays.
            let _ = self.waker.wake();
        }
    }
}
