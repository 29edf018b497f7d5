//! Proof that processes share a host, which here means a kernel and a network namespace.
//!
//! Nothing that a process can read proves it: the clones of a virtual machine have one boot id, one
//! name and the same inodes. But the name of an abstract socket is seen on its own host alone.

use std::io;
use std::os::fd::OwnedFd;

use super::{host, os};
use crate::limits::is_out_of_descriptors;

/// The id where there are no abstract sockets. It can be ruled out nowhere.
const UNLIT: u64 = 0;

/// A mark on this host, which lasts until it is dropped.
#[derive(Debug)]
pub(crate) struct Beacon {
    pub(crate) id: u64,
    _socket: Option<OwnedFd>,
}

impl Beacon {
    pub(crate) fn new() -> io::Result<Self> {
        let id = u64::from_le_bytes(host::random_bytes()?) | 1;
        let socket = unless_denied(os::hold_name(&name(id)))?;
        Ok(Self { id: if socket.is_some() { id } else { UNLIT }, _socket: socket })
    }

    /// Whether the beacon with this id is on another host, or is no more.
    pub(crate) fn is_elsewhere(id: u64) -> io::Result<bool> {
        Ok(id != UNLIT && unless_denied(os::is_name_held(&name(id)))? == Some(false))
    }
}

fn name(id: u64) -> Vec<u8> {
    format!("rankwise-beacon-{id:016x}").into_bytes()
}

/// `None` if this system or its sandbox has no such call.
fn unless_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_out_of_descriptors(&error) => Err(error),
        result => Ok(result.ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_beacon_that_was_made_here_is_found_here() {
        let beacon = Beacon::new().unwrap();
        assert!(!Beacon::is_elsewhere(beacon.id).unwrap());
        assert!(Beacon::is_elsewhere(beacon.id ^ 2).unwrap());
    }
}
