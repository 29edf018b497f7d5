//! How a newcomer finds a job that is running, and asks to be let in.
//!
//! Every member serves a [`ContactPoint`], and so may a launcher. Each answers with the job's
//! [`Status`], which lists the members' contact points. A newcomer applies at the first of those
//! until it gets an [`Invitation`]. A question and its answer are one connection, encrypted under
//! the job's token, so nothing is held open for a peer that may freeze.
//!
//! A contact point keeps up to 64 connections open, for 5 s each, and drops the oldest beyond that.

mod key;
mod message;
mod point;

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub use key::Key;
pub use message::{Answer, Directory, Invitation, MAX_CONTACTS, Status};
pub use point::{ContactPoint, MAX_APPLICANTS};

use crate::net::{Timed, deadline_after, time_left};

/// Asks the contact point at `address` about its job, and takes `limit` at most. With an
/// `applicant`, a random number that stands for this process, it also applies to join.
///
/// The error is `PermissionDenied` if that job has another token or name.
pub fn ask(
    address: SocketAddr,
    key: &Key,
    applicant: Option<u64>,
    limit: Duration,
) -> io::Result<Answer> {
    let deadline = deadline_after(limit);
    let question = applicant.map_or(Vec::new(), |id| id.to_le_bytes().to_vec());
    let call = |limit| {
        let stream = TcpStream::connect_timeout(&address, limit)?;
        stream.set_nodelay(true)?;
        key.call(Timed(&stream, deadline), &question)
    };
    // A handshake that was altered on its way looks like another key, but only once.
    let answer = call(limit).or_else(|error| match time_left(deadline) {
        left if is_other_key(&error) && !left.is_zero() => call(left),
        _ => Err(error),
    });
    let mut answer = Answer::decode(&answer?)?;
    if let Status::Running(directory) = &mut answer.status {
        // By loopback the answer means its own host.
        let local = directory.contacts.iter_mut().filter(|it| it.ip().to_canonical().is_loopback());
        local.for_each(|contact| contact.set_ip(address.ip()));
    }
    Ok(answer)
}

/// Whether an error of [`ask`] says that no contact point of this job is at that address, as opposed
/// to one that doesn't answer or may not be called.
pub fn is_absent(error: &io::Error) -> bool {
    is_other_key(error) || error.kind() == io::ErrorKind::ConnectionRefused
}

/// The system's own error of this kind is a firewall's.
fn is_other_key(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}
