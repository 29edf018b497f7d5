//! The control channel, as its user sees it.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::departure::Departure;
use super::shared::{Command, Shared};
use crate::lock;
use crate::rendezvous::Member;

/// Receives what arrives on the control channel. It runs on the service thread and must not block.
pub trait Observer: Send + Sync + 'static {
    /// A message from [`Control::send`], [`Control::relay`] or [`Control::broadcast`] on rank `origin`.
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]);

    /// A rank has gone. What it broadcast before has been delivered.
    fn departure(&self, rank: usize, how: Departure);

    /// The host of a rank that was [`Departure::Silent`] answers again.
    fn comeback(&self, _rank: usize) {}

    /// Bytes from rank `from` to rank `to` were altered on their way, so messages of any rank may
    /// have been lost. Every rank is told, and the two connect again.
    fn tampering(&self, _control: &Control, _from: usize, _to: usize) {}
}

/// Sends short messages that never wait for data traffic or for the receiver's own threads.
///
/// Sending never blocks. A peer that stops reading loses what exceeds 16 MiB of backlog.
#[derive(Clone, Debug)]
pub struct Control(pub(super) Arc<Shared>);

impl Control {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// Every rank of the job.
    pub fn members(&self) -> &[Member] {
        &self.0.members
    }

    /// Sends to one other rank, connecting to it if need be.
    pub fn send(&self, rank: usize, bytes: Vec<u8>) {
        self.0.command(Command::Send(rank, bytes));
    }

    /// Sends to one other rank over the connections that exist, so that a rank can hear from all
    /// others without a descriptor for each. A dead or frozen rank on the way loses the message.
    pub fn relay(&self, rank: usize, bytes: Vec<u8>) {
        self.0.command(Command::Relay(rank, bytes));
    }

    /// Sends to every other rank, by every path, so that dead and frozen ranks do not stop it.
    pub fn broadcast(&self, bytes: Vec<u8>) {
        self.0.command(Command::Broadcast(bytes));
    }

    /// Waits up to a second until what was sent has left this process, which may then exit.
    /// Not for use by an [`Observer`].
    pub fn flush(&self) {
        let (done, waiting) = mpsc::channel();
        self.0.command(Command::Flush(done));
        let _ = waiting.recv_timeout(Duration::from_secs(1));
    }

    /// Why `rank` could not be reached, if the last attempt failed.
    pub fn obstacle(&self, rank: usize) -> Option<String> {
        lock(&self.0.obstacles).get(&rank).cloned()
    }

    /// Whether this process has for `patience` had no file descriptor for a link that is wanted.
    pub fn is_out_of_descriptors(&self, patience: Duration) -> bool {
        lock(&self.0.short_since).is_some_and(|since| since.elapsed() >= patience)
    }
}
