//! Where the service thread leaves what it has obtained for a channel.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use mio::Waker;
use rustix::net::Shutdown;

use super::link::Link;
use super::socket::Socket;
use crate::lock;
use crate::shm::Segment;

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
    pub(super) linked: HashMap<usize, Weak<Socket>>,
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

    pub(super) fn deliver_link(&self, peer: usize, link: Box<dyn Link>, socket: &Arc<Socket>) {
        let mut contents = self.contents();
        contents.linked.insert(peer, Arc::downgrade(socket));
        contents.links.push((peer, link));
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
        for socket in self.contents().linked.values().filter_map(Weak::upgrade) {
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
