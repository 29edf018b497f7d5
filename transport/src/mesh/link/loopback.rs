//! A link from a rank to itself.

use std::collections::VecDeque;
use std::io::{self, Read};

use mio::{Registry, Token};

use super::interface::Link;

const CAPACITY: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Loopback(VecDeque<u8>);

impl Link for Loopback {
    fn attach(&self, _: &Registry, _: Token) -> io::Result<()> {
        Ok(())
    }

    fn send(&mut self, head: &[u8], body: &[u8], _: bool) -> io::Result<usize> {
        let before = self.0.len();
        for part in [head, body] {
            self.0.extend(&part[..part.len().min(CAPACITY - self.0.len())]);
        }
        Ok(self.0.len() - before)
    }

    fn receive(&mut self, head: &mut [u8], body: &mut [u8], _: bool) -> io::Result<usize> {
        self.0.read(if head.is_empty() { body } else { head })
    }
}
