//! The TCP connection of a link over the fabric, which carries no data.
//!
//! Each end first sends a [`Greeting`] on it. Then it tells whether the peer is there: its end is
//! the link's, and a ping that is answered shows that a failure is the fabric's own.

use std::io;
use std::sync::Arc;

use rankwise_wire::{Encoder, WireRead};

use super::endpoint::MAX_NAME_BYTES;
use crate::mesh::socket::Socket;

const GREETING_BYTES: usize = 512;
const MAX_PROVIDER_BYTES: usize = 128;
const PING: u8 = 1;
const ANSWER: u8 = 2;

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
}

#[derive(Debug)]
pub(super) struct Tether {
    pub(super) socket: Arc<Socket>,
    /// As much of the peer's greeting as has come.
    greeting: Vec<u8>,
    awaits_answer: bool,
}

impl Tether {
    pub(super) fn new(socket: Arc<Socket>, ours: &Greeting) -> io::Result<Self> {
        let mut encoder = Encoder::new();
        encoder.vec(ours.provider.as_bytes()).vec(&ours.name).value(ours.tag).value(ours.link);
        let mut bytes = encoder.into_bytes();
        bytes.resize(GREETING_BYTES, 0);
        // A new socket has room. A closed one shows when it is read.
        if socket.write(&[], &bytes).is_ok_and(|count| count < GREETING_BYTES) {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(Self { socket, greeting: Vec::new(), awaits_answer: false })
    }

    /// Asks for an answer, unless one is awaited.
    pub(super) fn ping(&mut self) {
        if !std::mem::replace(&mut self.awaits_answer, true) {
            let _shows_when_read = self.socket.write(&[], &[PING]);
        }
    }

    /// Answers pings, and returns the next thing that has come. The end is an error.
    pub(super) fn listen(&mut self) -> io::Result<Option<Heard>> {
        let mut bytes = [0; GREETING_BYTES];
        loop {
            let missing = GREETING_BYTES - self.greeting.len();
            match self.socket.read(&mut [], &mut bytes[..missing.max(1)])? {
                0 => return Ok(None),
                count if missing > 0 => {
                    self.greeting.extend(&bytes[..count]);
                    if count == missing {
                        let greeting = decode(&self.greeting).ok_or(io::ErrorKind::InvalidData)?;
                        return Ok(Some(Heard::Greeting(greeting)));
                    }
                }
                _ if bytes[0] == PING => _ = self.socket.write(&[], &[ANSWER]),
                _ if bytes[0] == ANSWER && self.awaits_answer => {
                    self.awaits_answer = false;
                    return Ok(Some(Heard::Answer));
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }
}

fn decode(mut rest: &[u8]) -> Option<Greeting> {
    let provider = String::from_utf8(rest.recv_vec(MAX_PROVIDER_BYTES).ok()?).ok()?;
    let name = rest.recv_vec(MAX_NAME_BYTES).ok()?;
    Some(Greeting { provider, name, tag: rest.recv_value().ok()?, link: rest.recv_value().ok()? })
}
