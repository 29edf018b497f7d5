//! The server that answers newcomers.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::key::Key;
use super::message::{Answer, Invitation, Status};
use crate::lock;
use crate::net::{Timed, deadline_after};
use crate::sys::fork::{self, Birth};

/// The most newcomers that wait at once. Others get their turn later.
pub const MAX_APPLICANTS: usize = 4096;
/// An applicant that has not asked again for this long is taken to have gone.
const APPLICATION_LIFE: Duration = Duration::from_secs(1);
/// Past this many open connections the oldest is dropped, so strangers can't keep newcomers out.
const MAX_CALLERS: usize = 64;
const CALL_LIMIT: Duration = Duration::from_secs(5);
/// How soon to accept again after running out of descriptors.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Contents {
    status: Status,
    /// When each last asked.
    applicants: BTreeMap<u64, Instant>,
    invitations: BTreeMap<u64, Invitation>,
}

#[derive(Debug)]
struct Shared {
    listener: TcpListener,
    key: Key,
    contents: Mutex<Contents>,
    is_closed: AtomicBool,
}

/// Tells whoever has the job's key about the job, and notes who applies. Dropping it stops that.
#[derive(Debug)]
pub struct ContactPoint {
    shared: Arc<Shared>,
    address: SocketAddr,
    birth: Birth,
}

impl ContactPoint {
    /// Starts answering, at first with [`Status::Unknown`].
    pub fn serve(listener: TcpListener, key: Key) -> io::Result<Self> {
        let address = listener.local_addr()?;
        // Or a data loader would hold the port for a rank that has died, and never answer.
        fork::register(listener.as_raw_fd());
        let (applicants, invitations, is_closed) = Default::default();
        let contents = Mutex::new(Contents { status: Status::Unknown, applicants, invitations });
        let shared = Arc::new(Shared { listener, key, contents, is_closed });
        let served = shared.clone();
        thread::Builder::new().name("rankwise-contact".into()).spawn(move || served.accept())?;
        Ok(Self { shared, address, birth: Birth::now() })
    }

    /// What its listener is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Changes what it answers.
    pub fn publish(&self, change: impl FnOnce(&mut Status)) {
        change(&mut lock(&self.shared.contents).status);
    }

    /// The newcomers that are waiting here and have no invitation.
    pub fn applicants(&self) -> Vec<u64> {
        let mut contents = lock(&self.shared.contents);
        contents.forget_gone();
        contents.applicants.keys().copied().collect()
    }

    /// Invites these applicants, and withdraws the invitations that have not been fetched.
    pub fn invite(&self, invitations: impl IntoIterator<Item = (u64, Invitation)>) {
        let Contents { applicants, invitations: open, .. } = &mut *lock(&self.shared.contents);
        *open = invitations.into_iter().collect();
        applicants.retain(|id, _| !open.contains_key(id));
    }
}

impl Drop for ContactPoint {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.shared.is_closed.store(true, Ordering::Relaxed);
            let _ends_the_accept =
                rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        fork::unregister(self.listener.as_raw_fd());
    }
}

impl Shared {
    fn accept(self: Arc<Self>) {
        let mut callers: VecDeque<Weak<TcpStream>> = VecDeque::new();
        while !self.is_closed.load(Ordering::Relaxed) {
            let Ok((stream, _)) = self.listener.accept() else {
                thread::sleep(RETRY);
                continue;
            };
            callers.retain(|caller| caller.strong_count() > 0);
            if callers.len() >= MAX_CALLERS
                && let Some(oldest) = callers.pop_front().and_then(|it| it.upgrade())
            {
                let _may_have_ended = oldest.shutdown(Shutdown::Both);
            }
            let (stream, shared) = (Arc::new(stream), self.clone());
            callers.push_back(Arc::downgrade(&stream));
            let _the_caller_tries_again = thread::Builder::new().spawn(move || {
                let answer = |question: &[u8]| lock(&shared.contents).answer(question).encode();
                shared.key.respond(Timed(&stream, deadline_after(CALL_LIMIT)), answer)
            });
        }
    }
}

impl Contents {
    fn answer(&mut self, question: &[u8]) -> Answer {
        let applicant = question.try_into().ok().map(u64::from_le_bytes);
        let invitation = applicant.and_then(|id| self.invitations.remove(&id));
        if let (Some(id), None) = (applicant, invitation) {
            self.forget_gone();
            if self.applicants.len() < MAX_APPLICANTS || self.applicants.contains_key(&id) {
                self.applicants.insert(id, Instant::now());
            }
        }
        Answer { status: self.status.clone(), invitation }
    }

    fn forget_gone(&mut self) {
        self.applicants.retain(|_, asked| asked.elapsed() < APPLICATION_LIFE);
    }
}
