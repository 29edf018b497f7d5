//! One question and its answer, encrypted under the job's token.
//!
//! ```text
//! server  the protocol's name and version
//! both    the cipher's handshake, which the client begins
//! client  the question
//! server  the answer
//! ```

use std::io::{self, ErrorKind, Read, Write};

use rankwise_wire::{Encoder, WireRead};

use crate::cipher::{self, Stream};
use crate::net::Timed;

/// The last byte is the version.
const MAGIC: [u8; 8] = *b"rankjoi\x02";
const MESSAGE_LIMIT: usize = 16 << 10;

/// What the members of a job and its newcomers have in common.
#[derive(Clone, Debug)]
pub struct Key(cipher::Key);

impl Key {
    /// The key of the job with this token and this `RANKWISE_JOB`.
    pub fn new(token: &str, job: Option<&str>) -> Self {
        Self(cipher::Key::new(token, &format!("contact {}", job.unwrap_or_default())))
    }

    pub(super) fn call(&self, mut stream: Timed<'_>, question: &[u8]) -> io::Result<Vec<u8>> {
        let mut magic = [0; MAGIC.len()];
        stream.read_exact(&mut magic)?;
        if magic != MAGIC {
            return Err(io::Error::other("it is no contact point of this version of rankwise"));
        }
        let mut stream = Stream::connect(stream, &self.0, &MAGIC).map_err(|error| {
            if cipher::Error::of(&error) != Some(cipher::Error::OtherKey) {
                return error;
            }
            let reason = "its job has another RANKWISE_TOKEN or RANKWISE_JOB";
            io::Error::new(ErrorKind::PermissionDenied, reason)
        })?;
        stream.write_all(Encoder::new().vec(question).as_bytes())?;
        stream.recv_vec(MESSAGE_LIMIT).map_err(io::Error::other)
    }

    pub(super) fn respond(
        &self,
        mut stream: Timed<'_>,
        answer: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> io::Result<()> {
        stream.write_all(&MAGIC)?;
        let mut stream = Stream::accept(stream, &self.0, &MAGIC)?;
        let question: Vec<u8> = stream.recv_vec(MESSAGE_LIMIT).map_err(io::Error::other)?;
        stream.write_all(Encoder::new().vec(&answer(&question)).as_bytes())
    }
}
