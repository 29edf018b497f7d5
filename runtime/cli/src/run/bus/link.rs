//! A connection between two launchers that carries only what a holder of the token has written.
//!
//! Each side sends the greeting and a random nonce. The rest is frames: a `u32` length, that much
//! JSON, and an HMAC-SHA256 of the sender's side, the frame's number and the JSON, under a key made
//! from the token and both nonces. An empty frame is a sign of life. The hub seals nothing until
//! the caller has proved itself, so calling it yields nothing to test guesses against.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use hmac_sha256::HMAC;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::run::awake;
use crate::sys;

/// The last byte is the protocol's version. No request to a store begins with the first.
pub const GREETING: &[u8] = b"rankwise run\x02";
const NONCE_BYTES: usize = 16;
const SEAL_BYTES: usize = 32;
/// The longest frame from a peer that has not proved itself, and from one that has.
const FIRST_FRAME_BYTES: usize = 16 << 10;
const FRAME_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 64 << 10;
const BEAT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Caller,
    Hub,
}

/// Why a link is of no more use. It prints as what the other side did.
#[derive(Debug)]
pub enum Break {
    OtherToken,
    OtherVersion,
    Gibberish,
    Closed,
    Io(io::Error),
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherToken => f.write_str("has another RANKWISE_TOKEN"),
            Self::OtherVersion => f.write_str("is another version of rankwise"),
            Self::Gibberish => f.write_str("does not speak as `rankwise run` does"),
            Self::Closed => f.write_str("closed the connection"),
            Self::Io(error) => write!(f, "was cut off: {error}"),
        }
    }
}

pub struct Link {
    stream: TcpStream,
    side: Side,
    nonce: [u8; NONCE_BYTES],
    /// Made from the token alone until the peer has greeted.
    key: [u8; 32],
    is_greeted: bool,
    sent: u64,
    received: u64,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Frames that wait for the peer's nonce.
    early: Vec<Vec<u8>>,
    last_sent: Duration,
    last_heard: Duration,
}

impl Link {
    pub fn new(stream: TcpStream, side: Side, token: &str) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let (nonce, now) = (sys::random()?.to_le_bytes(), awake::now());
        Ok(Self {
            stream,
            side,
            nonce,
            key: HMAC::mac(GREETING, token),
            is_greeted: false,
            sent: 0,
            received: 0,
            input: Vec::new(),
            output: [GREETING, &nonce].concat(),
            early: Vec::new(),
            last_sent: now,
            last_heard: now,
        })
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// What to wait for before the next [`Self::receive`] and [`Self::flush`].
    pub fn interest(&self) -> PollFd<'_> {
        let out = if self.output.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.stream, PollFlags::IN | out)
    }

    /// When the last sealed frame came, or else when the link was made.
    pub fn last_heard(&self) -> Duration {
        self.last_heard
    }

    pub fn is_proven(&self) -> bool {
        self.received > 0
    }

    pub fn send(&mut self, frame: &impl Serialize) {
        let json = serde_json::to_vec(frame).expect("frames hold nothing that JSON lacks");
        if self.is_greeted { self.seal(&json) } else { self.early.push(json) }
    }

    /// Writes what the socket takes now. If that fails, so does the next [`Self::receive`].
    pub fn flush(&mut self) {
        if self.is_proven() && self.output.is_empty() && awake::since(self.last_sent) >= BEAT {
            self.seal(&[]);
        }
        if !self.output.is_empty()
            && let Ok(length) = self.stream.write(&self.output)
        {
            self.output.drain(..length);
        }
    }

    /// Reads once, and returns the frames that this completes.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, Break> {
        use io::ErrorKind::{Interrupted, WouldBlock};

        let mut buffer = [0; READ_BYTES];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(Break::Closed),
            Ok(length) => self.input.extend(&buffer[..length]),
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
            Err(error) => return Err(Break::Io(error)),
        }
        let mut frames = Vec::new();
        while self.take_greeting()?
            && let Some(json) = self.take_frame()?
        {
            if !json.is_empty() {
                frames.push(serde_json::from_slice(&json).map_err(|_| Break::Gibberish)?);
            }
        }
        Ok(frames)
    }

    /// Says whether the peer has greeted.
    fn take_greeting(&mut self) -> Result<bool, Break> {
        if self.is_greeted || self.input.len() < GREETING.len() + NONCE_BYTES {
            return Ok(self.is_greeted);
        }
        if !self.input.starts_with(GREETING) {
            let is_ours = self.input.starts_with(&GREETING[..GREETING.len() - 1]);
            return Err(if is_ours { Break::OtherVersion } else { Break::Gibberish });
        }
        let theirs = &self.input[GREETING.len()..][..NONCE_BYTES];
        let mut nonces = [&self.nonce[..], theirs];
        nonces.rotate_left(self.side as usize);
        self.key = HMAC::mac(nonces.concat(), self.key);
        self.input.drain(..GREETING.len() + NONCE_BYTES);
        self.is_greeted = true;
        std::mem::take(&mut self.early).iter().for_each(|json| self.seal(json));
        Ok(true)
    }

    fn take_frame(&mut self) -> Result<Option<Vec<u8>>, Break> {
        let Some((length, rest)) = self.input.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > if self.is_proven() { FRAME_BYTES } else { FIRST_FRAME_BYTES } {
            return Err(Break::Gibberish);
        }
        let Some(frame) = rest.get(..length + SEAL_BYTES) else { return Ok(None) };
        let (json, seal) = frame.split_at(length);
        let sender = if self.side == Side::Hub { Side::Caller } else { Side::Hub };
        let expected = self.seal_of(sender, self.received, json);
        // Every byte is compared, so the time taken says nothing.
        if seal.iter().zip(expected).fold(0, |sum, (a, b)| sum | (a ^ b)) != 0 {
            if self.is_proven() {
                return Err(Break::Gibberish);
            }
            // A frame with no valid seal is how the peer finds out too.
            self.output.extend([0; size_of::<u32>() + SEAL_BYTES]);
            self.flush();
            return Err(Break::OtherToken);
        }
        let json = json.to_vec();
        self.input.drain(..size_of::<u32>() + length + SEAL_BYTES);
        (self.received, self.last_heard) = (self.received + 1, awake::now());
        Ok(Some(json))
    }

    fn seal(&mut self, json: &[u8]) {
        self.output.extend((json.len() as u32).to_le_bytes());
        self.output.extend(json);
        self.output.extend(self.seal_of(self.side, self.sent, json));
        (self.sent, self.last_sent) = (self.sent + 1, awake::now());
    }

    fn seal_of(&self, sender: Side, number: u64, json: &[u8]) -> [u8; SEAL_BYTES] {
        let mut seal = HMAC::new(self.key);
        seal.update([sender as u8]);
        seal.update(number.to_le_bytes());
        seal.update(json);
        seal.finalize()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// A caller that has sealed the frame `7`, and the hub's end.
    fn greeted(token: &str) -> (Link, Link) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut caller = Link::new(stream, Side::Caller, token).unwrap();
        let mut hub = Link::new(listener.accept().unwrap().0, Side::Hub, "secret").unwrap();
        caller.send(&7);
        caller.flush();
        hub.flush();
        while !caller.is_greeted {
            caller.receive::<u8>().unwrap();
        }
        (caller, hub)
    }

    fn next(link: &mut Link) -> Result<Vec<u8>, Break> {
        std::iter::repeat_with(|| link.receive())
            .find(|it| !matches!(it.as_deref(), Ok([])))
            .unwrap()
    }

    #[test]
    fn both_sides_learn_that_their_tokens_differ() {
        let (mut caller, mut hub) = greeted("guess");
        caller.flush();
        assert!(matches!(next(&mut hub), Err(Break::OtherToken)));
        assert!(matches!(next(&mut caller), Err(Break::OtherToken)));
    }

    #[test]
    fn a_frame_is_good_once_in_one_direction_on_one_link() {
        let (mut caller, mut hub) = greeted("secret");
        let frame = caller.output.clone();
        caller.flush();
        assert_eq!(next(&mut hub).unwrap(), [7]);
        hub.stream.write_all(&frame).unwrap();
        caller.stream.write_all(&frame).unwrap();
        assert!(next(&mut hub).is_err() && next(&mut caller).is_err());

        let (mut caller, mut hub) = greeted("secret");
        caller.stream.write_all(&frame).unwrap();
        assert!(matches!(next(&mut hub), Err(Break::OtherToken)));
    }
}
