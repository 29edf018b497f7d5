//! Encrypted and authenticated byte streams between holders of one secret.
//!
//! The protocol is [Noise](https://noiseprotocol.org/noise.html), as [`PROTOCOL`] names it, from the
//! crate `snow`. Only [`Stream`] does any I/O.
//!
//! ```text
//! initiator  Greeting  a fresh public key, under the secret
//! responder  Reply     another, from which on a later leak of the secret opens nothing
//! initiator  Proof     the first transport message, as anyone can repeat a greeting
//! both       records   a sealed length, then that many sealed bytes
//! ```
//!
//! ```
//! use rankwise_transport::cipher::{Initiator, Key, Responder};
//!
//! let key = Key::new("a long random token", "example");
//! let (initiator, greeting) = Initiator::greet(&key, b"")?;
//! let (responder, reply) = Responder::reply(&key, b"", &greeting)?;
//! let (mut ours, proof) = initiator.finish(&reply)?;
//! let mut theirs = responder.finish(&proof)?;
//!
//! let (mut wire, mut heard) = (std::collections::VecDeque::new(), [0; 5]);
//! ours.seal(b"hello");
//! ours.flush(|bytes| std::io::Write::write(&mut wire, bytes))?;
//! theirs.read(&mut heard, |room| std::io::Read::read(&mut wire, room))?;
//! assert_eq!(&heard, b"hello");
//! # std::io::Result::Ok(())
//! ```
//!
//! The pre-shared key is an HMAC-SHA256 of its purpose, keyed by the secret. Between ranks, that
//! secret is derived from the token and the rendezvous, so it fits one run of one job, and the
//! handshake covers the job, both ranks and the connection's purpose. The length of a record is
//! sealed apart from its data, so an altered length is an error and can't leave the reader waiting.
//! Each direction changes its key after 65,536 messages, by Noise's `Rekey`.
//!
//! An eavesdropper still sees who talks, when and how much, and can delay or close a connection,
//! which can pass for a rank's death. Whoever learns the secret can stand between two ends as they
//! connect, but can't open traffic that was only recorded. A processor without AES instructions is
//! far slower; [`speed()`] measures this one. Nobody outside the project has reviewed this use of
//! the protocol.

mod error;
mod handshake;
mod queue;
mod session;
mod speed;
mod stream;
#[cfg(test)]
mod tests;

pub use error::Error;
pub use handshake::{Greeting, Initiator, Key, PROTOCOL, Proof, Reply, Responder};
pub use session::{MAX_RECORD_BYTES, RECORD_OVERHEAD, Session};
pub use speed::speed;
pub use stream::Stream;
