//! A job's connection to `rankwise debug`, under the [cipher](rankwise_transport::cipher).
//!
//! Each side sends the preamble, and then its part of the handshake. What is sealed is HTTP/2.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use rankwise_transport::cipher::{Error, Initiator, Key, MAX_RECORD_BYTES, Session};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

/// The last byte is the version. HTTP/2 does not begin with the first.
pub const PREAMBLE: [u8; 15] = *b"rankwise debug\x01";

/// Tells whether a connection was tampered with, which the errors of HTTP/2 no longer do.
#[derive(Clone, Default)]
pub struct Alarm(Arc<AtomicBool>);

impl Alarm {
    pub fn reason(&self) -> Option<String> {
        self.0.load(Ordering::SeqCst).then(|| Error::Tampered.to_string())
    }
}

pub struct Encrypted {
    stream: TcpStream,
    session: Session,
    alarm: Alarm,
}

impl Encrypted {
    /// `None` if the server does not take up the cipher.
    pub async fn connect(
        mut stream: TcpStream,
        token: &str,
        alarm: Alarm,
    ) -> io::Result<Option<Self>> {
        let (initiator, greeting) = Initiator::greet(&key(token), &PREAMBLE)?;
        stream.write_all(&[&PREAMBLE[..], &greeting].concat()).await?;
        if receive(&mut stream).await.ok() != Some(PREAMBLE) {
            return Ok(None);
        }
        let (session, proof) = initiator.finish(&receive(&mut stream).await?)?;
        stream.write_all(&proof).await?;
        Ok(Some(Self { stream, session, alarm }))
    }

    /// A caller with another token is told so, or if it `may_do_without`, is left to try that.
    #[cfg(feature = "server")]
    pub async fn accept(
        mut stream: TcpStream,
        token: &str,
        may_do_without: bool,
        alarm: Alarm,
    ) -> io::Result<Self> {
        use rankwise_transport::cipher::{Reply, Responder};

        if receive(&mut stream).await? != PREAMBLE {
            return Err(ErrorKind::InvalidData.into());
        }
        let replied = Responder::reply(&key(token), &PREAMBLE, &receive(&mut stream).await?);
        if replied.is_ok() || !may_do_without {
            let reply = replied.as_ref().map_or([0; size_of::<Reply>()], |(_, reply)| *reply);
            stream.write_all(&[&PREAMBLE[..], &reply].concat()).await?;
        }
        let session = replied?.0.finish(&receive(&mut stream).await?)?;
        Ok(Self { stream, session, alarm })
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.stream);
        let sink = |bytes: &[u8]| would_block(stream.as_mut().poll_write(context, bytes));
        ready!(pending(self.session.flush(sink)))?;
        Poll::Ready(if self.session.unsent() == 0 {
            Ok(())
        } else {
            Err(ErrorKind::WriteZero.into())
        })
    }
}

fn key(token: &str) -> Key {
    Key::new(token, "debugger")
}

async fn receive<const LEN: usize>(stream: &mut TcpStream) -> io::Result<[u8; LEN]> {
    let mut message = [0; LEN];
    stream.read_exact(&mut message).await.map(|_| message)
}

/// A session takes no `Poll`, so `Pending` passes through it as an error.
fn would_block<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

fn pending<T>(outcome: io::Result<T>) -> Poll<io::Result<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        outcome => Poll::Ready(outcome),
    }
}

impl AsyncRead for Encrypted {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, session, alarm } = self.get_mut();
        let into = buffer.initialize_unfilled_to(buffer.remaining().min(MAX_RECORD_BYTES));
        let outcome = session.read(into, |room| {
            let mut room = ReadBuf::new(room);
            would_block(Pin::new(&mut *stream).poll_read(context, &mut room))?;
            Ok(room.filled().len())
        });
        if outcome.as_ref().is_err_and(|error| Error::of(error) == Some(Error::Tampered)) {
            alarm.0.store(true, Ordering::SeqCst);
        }
        pending(outcome).map_ok(|count| buffer.advance(count))
    }
}

impl AsyncWrite for Encrypted {
    /// Holds less than two records until they are flushed.
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.session.unsent() >= MAX_RECORD_BYTES {
            ready!(self.poll_drain(context))?;
        }
        let count = bytes.len().min(MAX_RECORD_BYTES);
        self.session.seal(&bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_drain(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
