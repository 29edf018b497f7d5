//! Links through libfabric, for InfiniBand, RoCE and EFA.
//!
//! Endpoints are costly, so a rank has one, which its links share:
//!
//! ```text
//! port      the lock, and the thread that makes progress between calls
//! switch    hands messages to their links
//! line      one link: its stream of bytes, and its tether, the TCP connection that it replaces
//! endpoint  a lane of registered bounce buffers for each peer
//! ```
//!
//! The provider never sees a caller's memory, so these links ignore registrations.
//!
//! No provider that this has run on demands `FI_MR_ENDPOINT` or lacks a descriptor to sleep on, so
//! the code for those cases has never run. `TEST_TRANSPORT=fabric` runs any test of
//! `rankwise-collectives` over libfabric in place of TCP.

mod abi;
mod choice;
#[allow(unsafe_code)]
mod endpoint;
#[allow(unsafe_code)]
mod library;
mod line;
mod port;
mod stream;
mod switch;
mod tether;

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::JoinHandle;

pub use choice::{Provider, Providers};
use line::Line;
use mio::{Registry, Token, Waker};
use port::Port;
use tether::Tether;

use super::interface::Link;
use crate::mesh::socket::Socket;
use crate::rendezvous::Roster;

/// A rank's endpoint, and its thread.
#[derive(Debug)]
pub(in crate::mesh) struct Fabric {
    port: Arc<Port>,
    thread: Option<JoinHandle<()>>,
    provider: Provider,
}

impl Fabric {
    /// Loads libfabric and opens an endpoint, unless the job is to have none.
    pub(in crate::mesh) fn open(
        roster: &Roster,
        device: Option<&str>,
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<Option<Self>> {
        let Some(endpoint) = choice::open(roster, device, ports)? else { return Ok(None) };
        let info = &endpoint.info;
        let (name, devices, is_rdma) = (info.provider(), vec![info.device()], !info.is_sockets());
        let (port, thread) = Port::start(endpoint)?;
        Ok(Some(Self { port, thread: Some(thread), provider: Provider { name, devices, is_rdma } }))
    }

    /// The provider, with the one device that is used.
    pub(in crate::mesh) fn provider(&self) -> &Provider {
        &self.provider
    }

    /// Makes a link to the rank `peer` out of a connection that has passed the handshake. Its
    /// events go to `waker`. If it cannot be made, its calls say why.
    pub(in crate::mesh) fn link(&self, peer: usize, socket: Arc<Socket>, waker: Arc<Waker>) -> Tie {
        let number = self.port.add(peer, socket.clone(), waker).map_err(|error| error.to_string());
        let number = number.inspect_err(|reason| Tether::new(socket).fail(reason));
        Tie { port: self.port.clone(), number }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.port.birth.is_inherited() {
            // The thread exists only in the parent, and its share keeps the port from closing.
            std::mem::forget(thread);
        } else {
            self.port.close();
            let _panic_was_printed = thread.map(JoinHandle::join);
        }
    }
}

/// A channel's hold on its link.
#[derive(Debug)]
pub(in crate::mesh) struct Tie {
    port: Arc<Port>,
    number: Result<u64, String>,
}

impl Tie {
    fn number(&self) -> io::Result<u64> {
        self.number.clone().map_err(io::Error::other)
    }

    fn look(&self, look: fn(&Line) -> bool) -> bool {
        self.number.as_ref().is_ok_and(|&number| self.port.look(number, look))
    }
}

impl Link for Tie {
    fn attach(&self, _: &Registry, _: Token) -> io::Result<()> {
        Ok(())
    }

    fn send(&mut self, head: &[u8], body: &[u8], sleepy: bool) -> io::Result<usize> {
        let is_waiting = |count| count == 0;
        self.port.call(self.number()?, sleepy, is_waiting, |line, to| line.send(to, head, body))
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], sleepy: bool) -> io::Result<usize> {
        let is_waiting = |count| count == 0;
        self.port.call(self.number()?, sleepy, is_waiting, |line, _| line.receive(head, body))
    }

    fn poll(&mut self, sleepy: bool) -> io::Result<usize> {
        self.port.call(self.number()?, sleepy, |count| count > 0, |line, _| line.incomplete())
    }

    fn is_open(&self) -> bool {
        self.look(Line::is_open)
    }

    fn is_in_flight(&self) -> bool {
        self.look(Line::is_in_flight)
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        if let Ok(number) = self.number
            && !self.port.birth.is_inherited()
        {
            self.port.remove(number);
        }
    }
}
