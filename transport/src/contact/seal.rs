//! One question and its answer, each of which proves the job's token.
//!
//! ```text
//! server  the protocol's name and version, a fresh nonce
//! client  a fresh nonce, the question, a MAC of both nonces and the question
//! server  the answer and its MAC, or nothing if the question's was wrong
//! ```

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};

use hmac_sha256::HMAC;
use rankwise_wire::{Encoder, WireRead};

use crate::net::Timed;
use crate::sys::host::random_bytes;

/// The last byte is the version.
const MAGIC: [u8; 8] = *b"rankjoi\x01";
const MESSAGE_LIMIT: usize = 16 << 10;

/// What the members of a job and its newcomers have in common.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// The key of the job with this token and this `RANKWISE_JOB`.
    pub fn new(token: &str, job: Option<&str>) -> Self {
        let name = Encoder::new().str("contact").str(job.unwrap_or_default()).into_bytes();
        Self(HMAC::mac(name, token))
    }

    pub(super) fn call(&self, mut stream: Timed<'_>, question: &[u8]) -> io::Result<Vec<u8>> {
        let mut greeting = [0; 24];
        stream.read_exact(&mut greeting)?;
        let stranger = || io::Error::other("it is no contact point of this version of rankwise");
        let theirs = greeting.strip_prefix(&MAGIC).ok_or_else(stranger)?;
        let ours: [u8; 16] = random_bytes()?;
        let nonces = [theirs, &ours].concat();
        stream.write_all(&[&ours[..], &self.seal(&nonces, "question", question)].concat())?;
        self.open(&mut stream, &nonces, "answer")
    }

    pub(super) fn respond(
        &self,
        mut stream: Timed<'_>,
        answer: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> io::Result<()> {
        let (ours, mut theirs): ([u8; 16], _) = (random_bytes()?, [0; 16]);
        stream.write_all(&[&MAGIC[..], &ours].concat())?;
        stream.read_exact(&mut theirs)?;
        let nonces = [ours, theirs].concat();
        let reply = match self.open(&mut stream, &nonces, "question") {
            Ok(question) => self.seal(&nonces, "answer", &answer(&question)),
            // Well formed but with no proof, so that the caller can tell what is wrong.
            Err(_) => Encoder::new().vec::<u8>(&[]).value([0u8; 32]).into_bytes(),
        };
        stream.write_all(&reply)
    }

    fn signed(nonces: &[u8], role: &str, body: &[u8]) -> Vec<u8> {
        Encoder::new().bytes(nonces).str(role).bytes(body).into_bytes()
    }

    fn seal(&self, nonces: &[u8], role: &str, body: &[u8]) -> Vec<u8> {
        let mac = HMAC::mac(Self::signed(nonces, role, body), self.0);
        Encoder::new().vec(body).value(mac).into_bytes()
    }

    fn open(&self, stream: &mut Timed<'_>, nonces: &[u8], role: &str) -> io::Result<Vec<u8>> {
        let body: Vec<u8> = stream.recv_vec(MESSAGE_LIMIT).map_err(io::Error::other)?;
        let mac: [u8; 32] = stream.recv_value().map_err(io::Error::other)?;
        if !HMAC::verify(Self::signed(nonces, role, &body), self.0, &mac) {
            let reason = "its job has another RANKWISE_TOKEN or RANKWISE_JOB";
            return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
        }
        Ok(body)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}
