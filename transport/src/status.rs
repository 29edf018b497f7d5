//! The Unix sockets through which a user's tools find and ask that user's ranks on this host.
//!
//! Their names are abstract, so they end with their process and leave nothing behind. Anybody can
//! connect to such a name or take one, so each end checks who is at the other.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, RecvFlags};

use crate::sys::{fork, host, os, process};

fn prefix() -> String {
    format!("rankwise-status-{}-", rustix::process::geteuid().as_raw())
}

/// A non-blocking socket that a forked child doesn't hold open.
#[derive(Debug)]
struct Socket(OwnedFd);

impl Socket {
    fn new(fd: OwnedFd) -> Self {
        fork::register(fd.as_raw_fd());
        Self(fd)
    }

    fn is_ready(&self, flags: PollFlags, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).ok();
        rustix::event::poll(&mut [PollFd::new(&self.0, flags)], limit.as_ref()) == Ok(1)
    }

    /// Repeats `call` for as long as it would block.
    fn retry(
        &self,
        flags: PollFlags,
        deadline: Instant,
        mut call: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(it) if matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
            let left = deadline.checked_duration_since(Instant::now());
            self.is_ready(flags, left.ok_or(ErrorKind::TimedOut)?);
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        fork::unregister(self.0.as_raw_fd());
    }
}

/// A rank's socket.
#[derive(Debug)]
pub struct Listener(Socket);

impl Listener {
    /// Listens as `rank` of the `size` ranks of `job`, which is a name of letters and digits.
    pub fn new(job: &str, rank: usize, size: usize) -> io::Result<Self> {
        // So that nobody can take the name first.
        let salt = u64::from_le_bytes(host::random_bytes()?);
        let name = format!("{}{job}-{rank}-{size}-{salt:016x}", prefix());
        Ok(Self(Socket::new(os::listen_local(name.as_bytes())?)))
    }

    /// Waits up to `limit` for a connection. Another user's is closed unread.
    ///
    /// After an error, as when no descriptor is free, calling it again at once would spin.
    pub fn accept(&self, limit: Duration) -> io::Result<Option<Connection>> {
        if !self.0.is_ready(PollFlags::IN, limit) {
            return Ok(None);
        }
        Ok(Connection::checked(os::accept(self.0.0.as_fd())?))
    }

    /// Refuses further connections, and ends a wait in [`accept`](Self::accept).
    pub fn shut_down(&self) {
        let _the_wait_has_a_limit = net::shutdown(&self.0.0, net::Shutdown::Both);
    }
}

/// A socket whose name says that it is a rank's of this user. Only connecting proves that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Address {
    /// The name of the rank's job.
    pub job: String,
    /// The rank.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    name: String,
}

impl Address {
    /// All on this host, by job and rank.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::from_iter(os::local_listeners()?.into_iter().filter_map(Self::parse));
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    fn parse(name: String) -> Option<Self> {
        let mut fields = name.strip_prefix(&prefix())?.split('-');
        let job = fields.next().filter(|it| it.bytes().all(|it| it.is_ascii_alphanumeric()))?;
        let (job, rank, size) =
            (job.into(), fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        (rank < size).then_some(Self { job, rank, size, name })
    }

    /// It never waits, and gives `None` if the socket is another user's.
    pub fn connect(&self) -> io::Result<Option<Connection>> {
        Ok(Connection::checked(os::connect_local(self.name.as_bytes())?))
    }
}

/// A connection to a process of this user.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    fn checked(socket: OwnedFd) -> Option<Self> {
        os::peer_is_same_user(socket.as_fd()).then(|| Self(Socket::new(socket)))
    }

    /// The other process, unless it is outside this one's PID namespace.
    pub fn pid(&self) -> Option<u32> {
        os::peer_pid(self.0.0.as_fd())
    }

    /// Whether a signal or a debugger has stopped the other process.
    pub fn is_stopped(&self) -> bool {
        self.pid().is_some_and(process::is_stopped)
    }

    /// Whether something has come, or the other end has closed.
    pub fn is_readable(&self) -> bool {
        self.0.is_ready(PollFlags::IN, Duration::ZERO)
    }

    /// Sends one message.
    pub fn send(&self, message: &[u8], deadline: Instant) -> io::Result<()> {
        for mut rest in [&(message.len() as u64).to_le_bytes(), message] {
            while !rest.is_empty() {
                let send = || os::send(self.0.0.as_fd(), &[io::IoSlice::new(rest)], None);
                rest = &rest[self.0.retry(PollFlags::OUT, deadline, send)?..];
            }
        }
        Ok(())
    }

    /// Receives one message, of `max_bytes` at most.
    pub fn receive(&self, max_bytes: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        let mut len = [0; 8];
        self.fill(&mut len, deadline)?;
        let len = usize::try_from(u64::from_le_bytes(len)).ok().filter(|&len| len <= max_bytes);
        let mut message = vec![0; len.ok_or(ErrorKind::InvalidData)?];
        self.fill(&mut message, deadline).map(|()| message)
    }

    fn fill(&self, mut rest: &mut [u8], deadline: Instant) -> io::Result<()> {
        while !rest.is_empty() {
            let receive = || Ok(net::recv(&self.0.0, &mut *rest, RecvFlags::empty())?.0);
            let count = self.0.retry(PollFlags::IN, deadline, receive)?;
            rest = &mut rest[count..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_listed_while_it_listens_and_carries_messages() {
        let job = format!("{:x}", fastrand::u64(..));
        let ours =
            || Vec::from_iter(Address::all().unwrap().into_iter().filter(|it| it.job == job));
        let listener = Listener::new(&job, 2, 3).unwrap();
        let client = ours()[0].connect().unwrap().unwrap();
        let server = listener.accept(Duration::MAX).unwrap().unwrap();
        assert_eq!(Vec::from_iter(ours().iter().map(|it| (it.rank, it.size))), [(2, 3)]);
        assert_eq!((client.pid(), client.is_stopped()), (Some(std::process::id()), false));

        let soon = Instant::now() + Duration::from_millis(1);
        assert_eq!(server.receive(9, soon).unwrap_err().kind(), ErrorKind::TimedOut);
        (0..2).for_each(|_| client.send(b"hello", soon).unwrap());
        assert_eq!(server.receive(5, soon).unwrap(), b"hello");
        assert_eq!(server.receive(4, soon).unwrap_err().kind(), ErrorKind::InvalidData);
        drop(listener);
        assert_eq!(ours(), []);
    }
}
