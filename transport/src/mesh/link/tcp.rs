//! A link over TCP. Bytes are complete once the kernel has them.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use mio::{Registry, Token};

use super::interface::Link;
use crate::mesh::socket::Socket;
use crate::sys::os;

#[derive(Debug)]
pub(super) struct Tcp(pub(super) Arc<Socket>);

impl Link for Tcp {
    fn attach(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.0.register(registry, token)
    }

    fn send(&mut self, head: &[u8], body: &[u8], _: bool) -> io::Result<usize> {
        self.0.write(head, body)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], _: bool) -> io::Result<usize> {
        self.0.read(head, body)
    }

    fn wake_only_for(&self, bytes: usize) {
        os::set_low_water_mark(self.0.as_fd(), bytes);
    }

    fn is_in_flight(&self) -> bool {
        // What is written to a connection that has been reset stays unacknowledged for good.
        os::unacknowledged(self.0.as_fd()) > 0 && self.0.is_connected()
    }
}
