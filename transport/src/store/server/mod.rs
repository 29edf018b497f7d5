//! The server of PyTorch's TCPStore protocol: `request` parses, `service` answers, and
//! `event_loop` owns the sockets.

mod event_loop;
mod request;
mod service;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::Waker;

use super::StoreError;
use crate::hints::Hints;
use crate::lock;
use crate::net::{self, UserCheck, Users, deadline_after};
use event_loop::{EventLoop, SharedStop, Stop};

/// Serves a store to [`TcpStore`](super::TcpStore) and PyTorch clients, on a thread of its own,
/// until it is dropped.
///
/// It turns away other users of this host, unless [`behind`](Self::behind) is told otherwise.
/// The protocol has no authentication, so whoever reaches the port from another host can read and
/// change every key. What they can use up is bounded:
///
/// | Resource | Limit | Beyond it |
/// |---|---|---|
/// | A key; a value; keys in a request | 8 KiB; 8 MiB; 131,072 | That connection is closed |
/// | Keys, values and queues | 256 MiB | That connection is closed |
/// | Unfinished requests and unsent replies | 256 MiB | The largest holder is closed |
/// | Connections that have not greeted | 256, for 10 s | The oldest is closed |
/// | Descriptors | The process's | Likewise; if there is none, new clients wait |
#[derive(Debug)]
pub struct StoreServer {
    address: SocketAddr,
    stop: SharedStop,
    adopted: mpsc::Sender<TcpStream>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl StoreServer {
    /// Starts serving an empty store. The address means what it does to [`net::listen`].
    pub fn bind(address: SocketAddr) -> Result<Self, StoreError> {
        Self::serve(net::listen(address)?)
    }

    /// Starts serving an empty store on a listener that is already bound.
    pub fn serve(listener: TcpListener) -> Result<Self, StoreError> {
        Self::serve_to(listener, Users::Own, Hints::default())
    }

    /// `hints` hears why a client was not served.
    pub(crate) fn serve_to(
        listener: TcpListener,
        users: Users,
        hints: Hints,
    ) -> Result<Self, StoreError> {
        Self::start(listener.local_addr(), Some(listener), users, hints)
    }

    /// Starts serving an empty store to the connections that it is given to [`adopt`](Self::adopt).
    /// The caller listens on `address`, and decides who may use the store, among `users` of this
    /// host and anyone on another.
    pub fn behind(address: SocketAddr, users: Users) -> Result<Self, StoreError> {
        Self::start(Ok(address), None, users, Hints::default())
    }

    /// Serves a connection that the caller has accepted, and from which it has read nothing.
    pub fn adopt(&self, stream: TcpStream) {
        // Either failure means that the server has stopped, which closes the connection.
        let _ = self.adopted.send(stream);
        let _ = self.waker.wake();
    }

    fn start(
        address: io::Result<SocketAddr>,
        listener: Option<TcpListener>,
        users: Users,
        hints: Hints,
    ) -> Result<Self, StoreError> {
        let start = || {
            let (address, stop) = (address?, SharedStop::default());
            let (adopted, arrivals) = mpsc::channel();
            let (event_loop, waker) =
                EventLoop::new(listener, arrivals, UserCheck::new(users)?, hints, stop.clone())?;
            let builder = thread::Builder::new().name("rankwise-store".into());
            let thread = Some(builder.spawn(|| event_loop.run())?);
            Ok(Self { address, stop, adopted, waker, thread })
        };
        start()
            .map_err(|error: io::Error| StoreError::Other(format!("cannot start serving: {error}")))
    }

    /// The address that is being listened on, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Frees the port, serves the present clients until they leave or `timeout` passes, and stops.
    pub fn drain(mut self, timeout: Duration) {
        self.stop(timeout, false);
    }

    /// Like [`drain`](Self::drain), but takes new clients as long as it has any.
    pub(crate) fn serve_until_idle(mut self, timeout: Duration) {
        self.stop(timeout, true);
    }

    fn stop(&mut self, timeout: Duration, admits_more: bool) {
        let Some(thread) = self.thread.take() else { return };
        *lock(&self.stop) = Some(Stop { latest: deadline_after(timeout), admits_more });
        if self.waker.wake().is_ok() {
            let _ = thread.join();
        }
    }
}

impl Drop for StoreServer {
    fn drop(&mut self) {
        self.stop(Duration::ZERO, false);
    }
}
