//! The three messages that lead to a session.

use std::fmt;

use hmac_sha256::HMAC;
use snow::{Builder, HandshakeState, TransportState};

use super::error::Error;
use super::session::Session;

/// The protocol's name in Noise's terms.
pub const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// The initiator's first message.
pub type Greeting = [u8; 48];
/// The responder's only message.
pub type Reply = [u8; 48];
/// The initiator's second message.
pub type Proof = [u8; 16];

/// What both ends must have.
#[derive(Clone)]
pub struct Key([u8; 32]);

/// The end that speaks first, while it waits for the reply.
#[derive(Debug)]
pub struct Initiator(Box<HandshakeState>);

/// The other end, while it waits for the proof. It may be hearing a recording.
#[derive(Debug)]
pub struct Responder(Box<TransportState>);

impl Key {
    /// The key of `secret` for one `purpose`, which fits no other.
    ///
    /// Whoever has seen a greeting can test guesses at the secret, so that has to be random.
    pub fn new(secret: impl AsRef<[u8]>, purpose: &str) -> Self {
        Self(HMAC::mac(purpose, secret))
    }

    fn builder<'a>(&'a self, context: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
        Builder::new(PROTOCOL.parse()?).psk(0, &self.0)?.prologue(context)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

impl Initiator {
    /// Begins a handshake. It succeeds only with a responder that has the same `context`, which is
    /// the place for whatever the ends have said in the clear.
    pub fn greet(key: &Key, context: &[u8]) -> Result<(Self, Greeting), Error> {
        let mut noise = key.builder(context).and_then(Builder::build_initiator).map_err(failed)?;
        let mut greeting = [0; size_of::<Greeting>()];
        noise.write_message(&[], &mut greeting).map_err(failed)?;
        Ok((Self(Box::new(noise)), greeting))
    }

    /// Checks the reply. The proof must be sent before any record.
    pub fn finish(mut self, reply: &Reply) -> Result<(Session, Proof), Error> {
        self.0.read_message(reply, &mut []).map_err(failed)?;
        let mut noise = self.0.into_transport_mode().map_err(failed)?;
        let mut proof = Proof::default();
        noise.write_message(&[], &mut proof).map_err(failed)?;
        Ok((Session::new(Box::new(noise)), proof))
    }
}

impl Responder {
    /// Checks a greeting, and answers it.
    pub fn reply(key: &Key, context: &[u8], greeting: &Greeting) -> Result<(Self, Reply), Error> {
        let mut noise = key.builder(context).and_then(Builder::build_responder).map_err(failed)?;
        noise.read_message(greeting, &mut []).map_err(failed)?;
        let mut reply = [0; size_of::<Reply>()];
        noise.write_message(&[], &mut reply).map_err(failed)?;
        Ok((Self(Box::new(noise.into_transport_mode().map_err(failed)?)), reply))
    }

    /// Checks the proof, which shows that the initiator has the key and is there now.
    pub fn finish(mut self, proof: &Proof) -> Result<Session, Error> {
        self.0.read_message(proof, &mut []).map_err(failed)?;
        Ok(Session::new(self.0))
    }
}

/// The protocol and the sizes are fixed, which leaves two ways to fail.
fn failed(error: snow::Error) -> Error {
    if error == snow::Error::Rng { Error::NoRandomness } else { Error::OtherKey }
}
