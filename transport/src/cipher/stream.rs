//! A session over a blocking stream.

use std::io::{self, ErrorKind, Read, Write};

use super::handshake::{Initiator, Key, Reply, Responder};
use super::session::{MAX_RECORD_BYTES, Session};

/// Encrypts what is written to a blocking stream, and checks what is read from it.
///
/// Deadlines are the inner stream's. A read that has timed out can be tried again.
#[derive(Debug)]
pub struct Stream<S> {
    inner: S,
    session: Session,
}

impl<S: Read + Write> Stream<S> {
    /// Makes the handshake as the initiator. See [`Initiator::greet`] for `context`.
    pub fn connect(mut inner: S, key: &Key, context: &[u8]) -> io::Result<Self> {
        let (initiator, greeting) = Initiator::greet(key, context)?;
        send(&mut inner, &greeting)?;
        let (session, proof) = initiator.finish(&receive(&mut inner)?)?;
        send(&mut inner, &proof)?;
        Ok(Self { inner, session })
    }

    /// Makes the handshake as the responder. If the keys differ, both ends get
    /// [`Error::OtherKey`](super::Error::OtherKey).
    pub fn accept(mut inner: S, key: &Key, context: &[u8]) -> io::Result<Self> {
        let replied = Responder::reply(key, context, &receive(&mut inner)?);
        let reply = replied.as_ref().map_or([0; size_of::<Reply>()], |(_, reply)| *reply);
        let sent = send(&mut inner, &reply);
        let (responder, _) = replied?;
        sent?;
        Ok(Self { session: responder.finish(&receive(&mut inner)?)?, inner })
    }
}

impl<S> Stream<S> {
    /// The inner stream, for its settings.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }
}

impl<S: Read> Read for Stream<S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.session.read(into, |room| self.inner.read(room))? {
            0 if !into.is_empty() && self.session.is_within_record() => {
                Err(ErrorKind::UnexpectedEof.into())
            }
            count => Ok(count),
        }
    }
}

/// Each write is a record, and is passed on at once. One that fails may have been sent in part, so
/// it must not be tried again.
impl<S: Write> Write for Stream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(MAX_RECORD_BYTES);
        self.session.seal(&bytes[..count]);
        self.session.flush(|sealed| self.inner.write_all(sealed).map(|()| sealed.len()))?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

fn send(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(message).and_then(|()| stream.flush())
}

fn receive<const LEN: usize>(stream: &mut impl Read) -> io::Result<[u8; LEN]> {
    let mut message = [0; LEN];
    stream.read_exact(&mut message).map(|()| message)
}
