//! The connections of one rank to the rest of its job.
//!
//! A [`Mesh`] runs one service thread, which makes every connection and serves the control
//! channel. Data never passes through it: a [`Channel`] is read and written by its owner.
//!
//! Strangers and frozen peers can use up only so much. A rank keeps 128 more unproven connections
//! than the job has ranks, for 10 s each, and drops the oldest beyond that. It keeps 16 MiB of
//! control messages for a peer that doesn't read them, and drops later ones.

mod acceptor;
mod channel;
mod connection;
mod control;
mod departure;
mod dialler;
mod frame;
mod handshake;
mod inbox;
mod link;
mod locality;
mod overlay;
mod presence;
mod service;
mod shared;
mod socket;
mod tokens;
mod tripwire;

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

pub use channel::{Channel, ChannelWaker, Sleeper};
pub use control::{Control, Observer};
pub use departure::Departure;
pub use frame::MAX_CONTROL_BYTES;
pub use link::{Provider, Providers, Region};
pub use locality::Locality;
use shared::{Command, Shared};

use crate::cipher::Key;
use crate::lock;
use crate::net::UserCheck;
use crate::rendezvous::Roster;
use crate::shm::Domain;
pub use crate::sys::fork::Birth;

/// One rank's connections. Dropping it says goodbye to the others.
#[derive(Debug)]
pub struct Mesh {
    control: Control,
    crowded: bool,
    own_cores: usize,
    domains: Vec<Domain>,
    shares_memory: Vec<bool>,
    connected: Mutex<mpsc::Receiver<()>>,
    service: Option<JoinHandle<()>>,
}

impl Mesh {
    /// Starts connecting. Every rank must have joined the roster with its
    /// [`Locality::attachment`]. A store that the roster hosts is dropped.
    pub fn start(
        roster: Roster,
        mut locality: Locality,
        observer: Arc<dyn Observer>,
    ) -> io::Result<Self> {
        let Roster { rank, members, job, key, is_encrypted, users, listener, .. } = roster;
        let survey = locality.survey(rank, &members);
        let poll = mio::Poll::new()?;
        let (commands, queue) = mpsc::channel();
        let shared = Arc::new(Shared {
            rank,
            members,
            job,
            key: Key::new(key, "mesh"),
            is_encrypted,
            fabric: locality.fabric.take(),
            users,
            user_check: UserCheck::new(users)?,
            birth: Birth::now(),
            commands,
            waker: mio::Waker::new(poll.registry(), tokens::WAKER)?,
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
        let locality::Survey { crowded, own_cores, domains, .. } = survey;
        Ok(Self { control, crowded, own_cores, domains, shares_memory, connected, service })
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

    /// Whether the job's TCP connections are encrypted. All ranks give the same answer.
    pub fn is_encrypted(&self) -> bool {
        self.control.0.is_encrypted
    }

    /// The provider and the device, if [libfabric](Locality::use_fabric) takes the place of TCP.
    pub fn fabric(&self) -> Option<&Provider> {
        self.control.0.fabric.as_ref().map(link::Fabric::provider)
    }

    /// Whether this host runs more ranks than they have cores, so that spinning would be harmful.
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// How many cores this rank has to itself, and at least one.
    pub fn own_cores(&self) -> usize {
        self.own_cores
    }

    /// Where on this host `rank` is pinned. All of the host's ranks give the same answer.
    pub fn domain_of(&self, rank: usize) -> Domain {
        self.domains[rank]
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

    /// Closes every connection with no goodbye, as the end of this process would, so that the other
    /// ranks see [`Departure::Died`]. It is for tests, and not for use by an [`Observer`].
    pub fn sever(&self) {
        if !self.control.0.birth.is_inherited() {
            let (done, waiting) = mpsc::channel();
            self.control.0.command(Command::Sever(done));
            let _ends_when_dropped = waiting.recv();
        }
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
