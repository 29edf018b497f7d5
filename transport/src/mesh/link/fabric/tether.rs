//! The TCP connection of a link over the fabric, which carries no data.
//!
//! Each end first sends a [`Greeting`] on it. Then it tells whether the peer is there: its end is
//! the link's, and a ping that is answered shows that a failure is the fabric's own.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use rankwise_wire::{Encoder, WireRead};
use rustix::net::Shutdown;

use super::endpoint::MAX_NAME_BYTES;
use crate::mesh::socket::Socket;

/// So few frames are sent that the socket always has room for a whole one.
const FRAME_BYTES: usize = 512;
const MAX_TEXT_BYTES: usize = FRAME_BYTES - 16;

const GREETING: u8 = 1;
const PING: u8 = 2;
const ANSWER: u8 = 3;
const FAILURE: u8 = 4;

/// How to reach one end of a link.
#[derive(Debug)]
pub(super) struct Greeting {
    pub(super) provider: String,
    pub(super) name: Vec<u8>,
    pub(super) tag: u64,
    pub(super) link: u64,
}

#[derive(Debug)]
pub(super) enum Heard {
    Greeting(Greeting),
    Answer,
    /// Why the peer has given the link up.
    Failure(String),
}

#[derive(Debug)]
pub(super) struct Tether {
    socket: Arc<Socket>,
    /// As much of a frame as has come.
    partial: Vec<u8>,
    awaits_answer: bool,
}

impl Tether {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, partial: Vec::new(), awaits_answer: false }
    }

    pub(super) fn greet(&self, ours: &Greeting) {
        self.send(GREETING, |frame| {
            frame.vec(ours.provider.as_bytes()).vec(&ours.name).value(ours.tag).value(ours.link)
        });
    }

    /// Asks for an answer, unless one is awaited.
    pub(super) fn ping(&mut self) {
        if !std::mem::replace(&mut self.awaits_answer, true) {
            self.send(PING, |frame| frame);
        }
    }

    /// Ends the connection, so that the peer's error has the same reason as this end's.
    pub(super) fn fail(&self, reason: &str) {
        self.send(FAILURE, |frame| {
            frame.vec(&reason.as_bytes()[..reason.len().min(MAX_TEXT_BYTES)])
        });
        self.socket.shut_down(Shutdown::Both);
    }

    fn send(&self, kind: u8, fill: impl FnOnce(&mut Encoder) -> &mut Encoder) {
        let mut frame = Encoder::new();
        fill(frame.value(kind));
        let mut frame = frame.into_bytes();
        frame.resize(FRAME_BYTES, 0);
        // An error shows when the socket is read.
        if self.socket.write(&[], &frame).is_ok_and(|count| count < FRAME_BYTES) {
            self.socket.shut_down(Shutdown::Both);
        }
    }

    /// Answers pings, and returns the next thing that has come. The end is an error.
    pub(super) fn listen(&mut self) -> io::Result<Option<Heard>> {
        let mut bytes = [0; FRAME_BYTES];
        loop {
            match self.socket.read(&mut [], &mut bytes[self.partial.len()..])? {
                0 => return Ok(None),
                count => self.partial.extend(&bytes[self.partial.len()..][..count]),
            }
            if self.partial.len() < FRAME_BYTES {
                continue;
            }
            let frame = std::mem::take(&mut self.partial);
            let rest = &mut &frame[1..];
            let heard = match frame[0] {
                PING => {
                    self.send(ANSWER, |frame| frame);
                    continue;
                }
                ANSWER => std::mem::take(&mut self.awaits_answer).then_some(Heard::Answer),
                GREETING => greeting(rest).map(Heard::Greeting),
                FAILURE => text(rest).map(Heard::Failure),
                _ => None,
            };
            return heard.map(Some).ok_or(ErrorKind::InvalidData.into());
        }
    }
}

fn text(rest: &mut &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(&rest.recv_vec(MAX_TEXT_BYTES).ok()?).into_owned())
}

fn greeting(rest: &mut &[u8]) -> Option<Greeting> {
    let (provider, name) = (text(rest)?, rest.recv_vec(MAX_NAME_BYTES).ok()?);
    Some(Greeting { provider, name, tag: rest.recv_value().ok()?, link: rest.recv_value().ok()? })
}
