//! An encrypted connection between two launchers that have the same token.
//!
//! Each side sends the preamble, and then its part of the [cipher]'s
//! handshake. What is sealed is frames: a `u32` length, and that much JSON. An empty frame is a sign
//! of life. The hub seals nothing for a caller without the token, so calling it yields nothing to
//! test guesses against.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rankwise_transport::cipher::{
    self, Greeting, Initiator, Key, Proof, Reply, Responder, Session,
};
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::run::awake;

/// The last byte is the protocol's version. No request to a store begins with the first.
pub const PREAMBLE: &[u8] = b"rankwise run\x03";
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
    Tampered,
    Closed,
    Io(io::Error),
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherToken => f.write_str("has another RANKWISE_TOKEN"),
            Self::OtherVersion => f.write_str("is another version of rankwise"),
            Self::Gibberish => f.write_str("does not speak as `rankwise run` does"),
            Self::Tampered => write!(f, "was cut off: {}", cipher::Error::Tampered),
            Self::Closed => f.write_str("closed the connection"),
            Self::Io(error) => write!(f, "was cut off: {error}"),
        }
    }
}

impl From<io::Error> for Break {
    fn from(error: io::Error) -> Self {
        match cipher::Error::of(&error) {
            Some(cipher::Error::OtherKey) => Self::OtherToken,
            Some(cipher::Error::Tampered) => Self::Tampered,
            _ => Self::Io(error),
        }
    }
}

/// What a link waits for.
enum Stage {
    Greeting(Key),
    Reply(Initiator),
    Proof(Responder),
    Frames(Session),
    Broken,
}

pub struct Link {
    stream: TcpStream,
    stage: Stage,
    /// Bytes as they are on the wire.
    input: Vec<u8>,
    output: Vec<u8>,
    /// Frames in the clear: the start of one that is arriving, and those to be sent.
    opened: Vec<u8>,
    unsealed: Vec<u8>,
    last_sent: Duration,
    last_heard: Duration,
}

impl Link {
    pub fn new(stream: TcpStream, side: Side, token: &str) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let key = Key::new(token, "launchers");
        let (stage, output) = match side {
            Side::Hub => (Stage::Greeting(key), PREAMBLE.to_vec()),
            Side::Caller => {
                let (initiator, greeting) = Initiator::greet(&key, PREAMBLE)?;
                (Stage::Reply(initiator), [PREAMBLE, &greeting].concat())
            }
        };
        let ((input, opened, unsealed), now) = (Default::default(), awake::now());
        Ok(Self { stream, stage, input, output, opened, unsealed, last_sent: now, last_heard: now })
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

    pub fn send(&mut self, frame: &impl Serialize) {
        let json = serde_json::to_vec(frame).expect("frames hold nothing that JSON lacks");
        self.unsealed.extend((json.len() as u32).to_le_bytes());
        self.unsealed.extend(json);
    }

    /// Writes what the socket takes now. If that fails, so does the next [`Self::receive`].
    pub fn flush(&mut self) {
        if let Stage::Frames(session) = &mut self.stage {
            if self.output.is_empty() && awake::since(self.last_sent) >= BEAT {
                self.unsealed.extend(0u32.to_le_bytes());
            }
            if !self.unsealed.is_empty() {
                session.seal(&std::mem::take(&mut self.unsealed));
                let _a_vector_takes_all = session.flush(|bytes| self.output.write(bytes));
                self.last_sent = awake::now();
            }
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
        self.shake_hands()?;
        if let Stage::Frames(session) = &mut self.stage {
            // All is opened now, as `poll` would not tell of what the session held back.
            let mut sealed = &std::mem::take(&mut self.input)[..];
            while let length @ 1.. = session.read(&mut buffer, |room| sealed.read(room))? {
                self.opened.extend(&buffer[..length]);
            }
        }
        self.take_frames()
    }

    /// Takes the peer's next part of the handshake, if that has come.
    fn shake_hands(&mut self) -> Result<(), Break> {
        let preamble = match self.stage {
            Stage::Greeting(_) | Stage::Reply(_) => PREAMBLE,
            _ => &[],
        };
        let Some((theirs, rest)) = self.input.split_at_checked(preamble.len()) else {
            return Ok(());
        };
        if theirs != preamble {
            let is_ours = theirs.starts_with(&PREAMBLE[..PREAMBLE.len() - 1]);
            return Err(if is_ours { Break::OtherVersion } else { Break::Gibberish });
        }
        let (stage, taken) = match std::mem::replace(&mut self.stage, Stage::Broken) {
            Stage::Greeting(key) if rest.len() >= size_of::<Greeting>() => {
                let replied = Responder::reply(&key, PREAMBLE, &first(rest));
                // A reply of zeros is how the peer finds out too.
                self.output.extend(replied.as_ref().map_or([0; size_of::<Reply>()], |it| it.1));
                self.flush();
                (replied.map(|(responder, _)| Stage::Proof(responder)), size_of::<Greeting>())
            }
            Stage::Reply(initiator) if rest.len() >= size_of::<Reply>() => {
                let finished = initiator.finish(&first(rest));
                self.output.extend(finished.iter().flat_map(|(_, proof)| proof));
                (finished.map(|(session, _)| Stage::Frames(session)), size_of::<Reply>())
            }
            Stage::Proof(responder) if rest.len() >= size_of::<Proof>() => {
                (responder.finish(&first(rest)).map(Stage::Frames), size_of::<Proof>())
            }
            stage => {
                self.stage = stage;
                return Ok(());
            }
        };
        self.stage = stage.map_err(io::Error::from)?;
        self.input.drain(..preamble.len() + taken);
        Ok(())
    }

    fn take_frames<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, Break> {
        let (mut frames, mut rest) = (Vec::new(), &self.opened[..]);
        while let Some((length, body)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > FRAME_BYTES {
                return Err(Break::Gibberish);
            }
            let Some((json, next)) = body.split_at_checked(length) else { break };
            if !json.is_empty() {
                frames.push(serde_json::from_slice(json).map_err(|_| Break::Gibberish)?);
            }
            (rest, self.last_heard) = (next, awake::now());
        }
        self.opened.drain(..self.opened.len() - rest.len());
        Ok(frames)
    }
}

fn first<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    std::array::from_fn(|index| bytes[index])
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn pair(token: &str) -> (Link, Link) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let caller = Link::new(stream, Side::Caller, token).unwrap();
        (caller, Link::new(listener.accept().unwrap().0, Side::Hub, "secret").unwrap())
    }

    /// What `to` hears next, while `from` does its part.
    fn next(from: &mut Link, to: &mut Link) -> Result<Vec<String>, Break> {
        loop {
            from.flush();
            to.flush();
            let _ = from.receive::<String>();
            match to.receive() {
                Ok(frames) if frames.is_empty() => {}
                outcome => return outcome,
            }
        }
    }

    #[test]
    fn both_sides_learn_that_their_tokens_differ() {
        let (mut caller, mut hub) = pair("guess");
        assert!(matches!(next(&mut caller, &mut hub), Err(Break::OtherToken)));
        assert!(matches!(next(&mut hub, &mut caller), Err(Break::OtherToken)));
    }

    #[test]
    fn another_version_is_told_from_another_token() {
        let (mut caller, mut hub) = pair("secret");
        caller.output[PREAMBLE.len() - 1] += 1;
        assert!(matches!(next(&mut caller, &mut hub), Err(Break::OtherVersion)));
    }

    #[test]
    fn a_frame_of_many_records_arrives_whole() {
        let ((mut caller, mut hub), text) = (pair("secret"), "long".repeat(READ_BYTES));
        caller.send(&text);
        assert!(next(&mut caller, &mut hub).unwrap() == [text]);
    }
}
