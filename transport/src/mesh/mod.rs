//! The connections of one rank to the rest of its job.
//!
//! A [`Mesh`] runs one service thread, which makes every connection and serves the control
//! channel. Data never passes through it: a [`Channel`] is read and written by its owner.

mod acceptor;
mod channel;
mod control;
mod dialler;
mod frame;
mod handshake;
mod link;
mod locality;
mod presence;
mod service;
mod socket;
mod tripwire;

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fmt, io};

use channel::Inbox;
pub use channel::{Channel, ChannelWaker, Sleeper};
use handshake::{Exchange, Purpose};
pub use locality::Locality;

use crate::lock;
use crate::net::{Door, Users};
use crate::rendezvous::{Member, Roster};
#[doc(hidden)]
pub use crate::sys::fork::Birth;
use crate::sys::os;

/// The longest control message. Longer ones are dropped.
pub const MAX_CONTROL_BYTES: usize = 1 << 20;

/// How a rank went out of reach.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// It dropped its mesh.
    Goodbye,
    /// A connection to it was closed with no goodbye, which happens when its process ends.
    Died,
    /// All its addresses keep refusing connections. A firewall can do that too, so this is no proof.
    Refused,
    /// Its host has answered no rank's probes for 20 s. It may only be cut off, so this is no
    /// proof, and it may [come back](Observer::comeback).
    Silent,
}

/// Receives what arrives on the control channel. It runs on the service thread and must not block.
pub trait Observer: Send + Sync + 'static {
    /// A message from [`Control::send`] or [`Control::broadcast`] on rank `origin`.
    fn message(&self, control: &Control, origin: usize, bytes: &[u8]);

    /// A rank has gone. What it broadcast before has been delivered.
    fn departure(&self, rank: usize, how: Departure);

    /// The host of a rank that was [`Departure::Silent`] answers again.
    fn comeback(&self, _rank: usize) {}
}

#[derive(Debug)]
enum Command {
    Dial(usize, Purpose),
    Send(usize, Vec<u8>),
    Broadcast(Vec<u8>),
    /// Dropped once everything before it has been written.
    Flush(mpsc::Sender<()>),
    Stop,
}

/// What the service thread shares with the rest of the rank.
struct Shared {
    rank: usize,
    members: Vec<Member>,
    job: [u8; 16],
    key: [u8; 32],
    users: Users,
    door: Door,
    birth: Birth,
    commands: mpsc::Sender<Command>,
    waker: mio::Waker,
    inboxes: Mutex<HashMap<u64, Arc<Inbox>>>,
    /// Why the last attempt to reach a rank failed, until one succeeds.
    obstacles: Mutex<HashMap<usize, String>>,
    linked_by_tcp: Mutex<HashSet<usize>>,
    /// Since when a link that is wanted has had no file descriptor.
    short_since: Mutex<Option<Instant>>,
}

impl Shared {
    fn command(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _only_fails_when_already_awake = self.waker.wake();
        }
    }

    /// Without a token the key may be no secret from this host's other users.
    fn check_user(&self, exchange: &Exchange) -> io::Result<()> {
        let socket = exchange.socket.as_fd();
        if !exchange.is_local {
            // Not `PermissionDenied`, which a dialler takes for a firewall.
            return self.door.check(socket).map_err(io::Error::other);
        }
        let is_let_in = self.users == Users::All || os::peer_is_same_user(socket);
        if is_let_in { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
    }

    fn inbox(&self, purpose: Purpose) -> Option<Arc<Inbox>> {
        lock(&self.inboxes).get(&purpose.channel()?).cloned()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").field("rank", &self.rank).finish_non_exhaustive()
    }
}

/// Sends short messages that never wait for data traffic or for the receiver's own threads.
///
/// Sending never blocks. A peer that stops reading loses what exceeds 16 MiB of backlog.
#[derive(Clone, Debug)]
pub struct Control(Arc<Shared>);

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

/// One rank's connections. Dropping it says goodbye to the others.
#[derive(Debug)]
pub struct Mesh {
    control: Control,
    crowded: bool,
    shares_memory: Vec<bool>,
    connected: Mutex<mpsc::Receiver<()>>,
    service: Option<JoinHandle<()>>,
}

impl Mesh {
    /// Starts connecting. Every rank must have joined the roster with its
    /// [`Locality::attachment`]. A store that the roster hosts is dropped.
    pub fn start(
        roster: Roster,
        locality: Locality,
        observer: Arc<dyn Observer>,
    ) -> io::Result<Self> {
        let Roster { rank, members, job, key, users, listener, .. } = roster;
        let survey = locality.survey(rank, &members);
        let poll = mio::Poll::new()?;
        let (commands, queue) = mpsc::channel();
        let shared = Arc::new(Shared {
            rank,
            members,
            job,
            key,
            users,
            door: Door::new(users)?,
            birth: Birth::now(),
            commands,
            waker: mio::Waker::new(poll.registry(), service::WAKER)?,
            inboxes: Mutex::default(),
            obstacles: Mutex::default(),
            linked_by_tcp: Mutex::default(),
            short_since: Mutex::default(),
        });
        let shares_memory = survey.shares_memory.clone();
        let acceptor = acceptor::Acceptor::new(
            poll.registry(),
            listener,
            locality.into_listener(),
            shared.members.len(),
        )?;
        let (settled, connected) = mpsc::channel();
        let control = Control(shared);
        let dialler = dialler::Dialler::new(survey.names, survey.shares_memory);
        let service = service::Service::new(control.clone(), poll, acceptor, dialler, observer);
        let thread = std::thread::Builder::new().name("rankwise-mesh".into());
        let service = Some(thread.spawn(move || service.run(&queue, settled))?);
        let connected = Mutex::new(connected);
        Ok(Self { control, crowded: survey.crowded, shares_memory, connected, service })
    }

    /// Waits up to `limit` until each neighbour on the control channel is connected or gone, and
    /// says whether that happened. From then on this rank's death is noticed at once.
    pub fn wait_connected(&self, limit: Duration) -> bool {
        lock(&self.connected).recv_timeout(limit) != Err(mpsc::RecvTimeoutError::Timeout)
    }

    /// The control channel.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Whether this host runs more ranks than they have cores, so that spinning would be harmful.
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// Whether links to `rank` try shared memory first. That rank gives the same answer.
    pub fn offers_memory_to(&self, rank: usize) -> bool {
        self.shares_memory.get(rank) == Some(&true)
    }

    /// Whether they do, and none has had to fall back on TCP.
    pub fn shares_memory_with(&self, rank: usize) -> bool {
        self.offers_memory_to(rank) && !lock(&self.control.0.linked_by_tcp).contains(&rank)
    }

    /// Opens a channel between `members`, each of which opens it under the same `id`, at any time.
    pub fn open(&self, id: u64, members: Arc<[usize]>) -> io::Result<(Channel, Sleeper)> {
        let size = self.control.members().len();
        if let Some(rank) = members.iter().find(|&&rank| rank >= size) {
            let message = format!("rank {rank} is not in a job of {size}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Channel::open(self.control.0.clone(), id, members)
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        let Some(service) = self.service.take() else { return };
        if self.control.0.birth.is_inherited() {
            // The thread exists only in the parent.
            std::mem::forget(service);
        } else {
            self.control.0.command(Command::Stop);
            if service.thread().id() != std::thread::current().id() {
                let _panic_was_printed = service.join();
            }
        }
    }
}
