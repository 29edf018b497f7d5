//! Where the service thread leaves what it has obtained for a channel.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use mio::Waker;
use rustix::net::Shutdown;

use super::link::{self, Link};
use super::socket::Socket;
use crate::lock;
use crate::shm::Segment;
use crate::sys::os;

#[derive(Debug)]
pub(super) struct Inbox {
    contents: Mutex<Contents>,
    has_links: AtomicBool,
    pub(super) waker: Arc<Waker>,
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    /// By the job's rank. A peer stays in `linked` after its link is taken.
    links: Vec<(usize, Box<dyn Link>)>,
    pub(super) linked: HashMap<usize, Vec<Weak<Socket>>>,
    /// The links that lack some of their connections.
    unfinished: HashMap<usize, Vec<Option<Box<dyn Link>>>>,
    pub(super) longest_round_trip: Duration,
    /// What peers may fetch, by serial number. `None` tells them that there is nothing.
    pub(super) offered: Option<(u64, Option<Segment>)>,
    pub(super) fetched: Option<(u64, Option<Segment>)>,
}

impl Inbox {
    pub(super) fn new(waker: Waker) -> Self {
        let waker = Arc::new(waker);
        Self { contents: Mutex::default(), has_links: AtomicBool::new(false), waker }
    }

    pub(super) fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    /// Makes room for the connections of a new link.
    pub(super) fn begin_link(&self, peer: usize, connections: u8) {
        self.contents().unfinished.insert(peer, (0..connections).map(|_| None).collect());
    }

    /// Whether the link to `peer` waits for the connection with this index.
    pub(super) fn lacks(&self, peer: usize, index: u64) -> bool {
        let contents = self.contents();
        matches!(contents.unfinished.get(&peer).and_then(|it| it.get(index as usize)), Some(None))
    }

    /// Takes in a connection that a link lacks. The channel gets the link with its last one.
    pub(super) fn deliver(
        &self,
        peer: usize,
        index: u64,
        link: Box<dyn Link>,
        socket: &Arc<Socket>,
    ) {
        let contents = &mut *self.contents();
        let Some(links) = contents.unfinished.get_mut(&peer) else { return };
        links[index as usize] = Some(link);
        contents.linked.entry(peer).or_default().push(Arc::downgrade(socket));
        contents.longest_round_trip =
            contents.longest_round_trip.max(os::round_trip(socket.as_fd()));
        if links.iter().any(Option::is_none) {
            return;
        }
        let links = contents.unfinished.remove(&peer).into_iter().flatten().flatten();
        contents.links.push((peer, link::join(links.collect())));
        self.has_links.store(true, Ordering::Release);
        self.wake();
    }

    #[inline]
    pub(super) fn take_links(&self) -> Vec<(usize, Box<dyn Link>)> {
        if !self.has_links.load(Ordering::Acquire) {
            return Vec::new();
        }
        self.has_links.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.contents().links)
    }

    /// Also those that have been taken.
    pub(super) fn shut_down_links(&self) {
        for socket in self.contents().linked.values().flatten().filter_map(Weak::upgrade) {
            socket.shut_down(Shutdown::Both);
        }
    }

    pub(super) fn deliver_segment(&self, serial: u64, segment: Option<Segment>) {
        self.contents().fetched = Some((serial, segment));
        self.wake();
    }

    pub(super) fn wake(&self) {
        // Sleeps are bounded, so a lost wake-up only delays.
        let _ = self.waker.wake();
    }
}
