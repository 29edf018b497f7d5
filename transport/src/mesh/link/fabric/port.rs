//! The switch behind its lock, and the thread that keeps it going while no call does.
//!
//! Most providers move data and accept connections only inside calls to them, whereas bytes that
//! were sent must go on by themselves, and be taken in by a rank that is busy elsewhere.

use std::io;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use super::endpoint::Endpoint;
use super::library;
use super::line::Line;
use super::switch::Switch;
use crate::lock;
use crate::mesh::socket::Socket;
use crate::sys::fork::Birth;

const WAKER: Token = Token(usize::MAX);
const QUEUE: Token = Token(usize::MAX - 1);
/// Not all of a provider's work shows on its descriptor, so the thread's sleeps are short at
/// first. They grow with the time since anything happened.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// For a provider that has no descriptor.
const LONGEST_BLIND_SLEEP: Duration = Duration::from_millis(4);
/// How often in a row a provider may claim to have work, and show none, before the thread sleeps.
const IDLE_ROUNDS: u32 = 64;
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// How long a process that exits waits for its last bytes to be acknowledged.
const EXIT_LIMIT: Duration = Duration::from_secs(1);

/// The ports to close before libfabric's destructor frees what they use.
static OPEN: Mutex<Vec<Weak<Port>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(super) struct Port {
    state: Mutex<State>,
    registry: Registry,
    waker: Waker,
    pub(super) birth: Birth,
}

#[derive(Debug)]
struct State {
    /// `None` once the port has closed.
    switch: Option<Switch>,
    /// Whether anything has moved since the thread last looked.
    is_active: bool,
    /// Whether the thread sleeps for longer than the shortest time.
    is_dozing: bool,
}

impl Port {
    pub(super) fn start(endpoint: Endpoint) -> io::Result<(Arc<Self>, JoinHandle<()>)> {
        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        let mut longest = LONGEST_BLIND_SLEEP;
        if let Some(fd) = endpoint.wait {
            registry.register(&mut SourceFd(&fd), QUEUE, Interest::READABLE)?;
            longest = LONGEST_SLEEP;
        }
        let switch = Some(Switch::new(endpoint));
        let state = Mutex::new(State { switch, is_active: false, is_dozing: false });
        let waker = Waker::new(&registry, WAKER)?;
        let port = Arc::new(Self { state, registry, waker, birth: Birth::now() });

        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| library::before_unloading(close_all));
        let mut open = lock(&OPEN);
        open.retain(|port| port.strong_count() > 0);
        open.push(Arc::downgrade(&port));
        drop(open);

        let (thread, served) =
            (thread::Builder::new().name("rankwise-fabric".into()), port.clone());
        Ok((port, thread.spawn(move || served.serve(poll, longest))?))
    }

    pub(super) fn add(
        &self,
        peer: usize,
        socket: Arc<Socket>,
        waker: Arc<Waker>,
    ) -> io::Result<u64> {
        let mut state = lock(&self.state);
        let switch = state.switch.as_mut().ok_or_else(closed)?;
        let link = switch.add(peer, socket.clone(), waker)?;
        let token = Token(link as usize);
        socket.register_for_reading(&self.registry, token).inspect_err(|_| switch.remove(link))?;
        Ok(link)
    }

    pub(super) fn remove(&self, link: u64) {
        lock(&self.state).switch.iter_mut().for_each(|switch| switch.remove(link));
    }

    pub(super) fn look(&self, link: u64, look: fn(&Line) -> bool) -> bool {
        let mut state = lock(&self.state);
        state.switch.as_mut().and_then(|switch| switch.line(link)).is_some_and(|it| look(it.0))
    }

    /// Makes progress, and then `call` on a link. If its result `is_waiting` and the caller is
    /// `sleepy`, whatever next happens to the link wakes the caller.
    pub(super) fn call(
        &self,
        link: u64,
        sleepy: bool,
        is_waiting: fn(usize) -> bool,
        call: impl FnOnce(&mut Line, &mut Endpoint) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let state = &mut *lock(&self.state);
        let switch = state.switch.as_mut().ok_or_else(closed)?;
        let has_completed = switch.progress();
        let (line, endpoint) = switch.line(link).ok_or_else(closed)?;
        let count = call(line, endpoint)?;
        line.has_sleeper |= sleepy && is_waiting(count);
        let has_moved = count > 0 && !is_waiting(count);
        if has_moved {
            switch.flush_for(link);
        }
        state.is_active |= has_completed || has_moved;
        if state.is_active && std::mem::take(&mut state.is_dozing) {
            let _sleeps_are_bounded = self.waker.wake();
        }
        Ok(count)
    }

    /// Closes the endpoint, and ends the thread.
    pub(super) fn close(&self) {
        lock(&self.state).switch = None;
        let _sleeps_are_bounded = self.waker.wake();
    }

    fn serve(&self, mut poll: Poll, longest: Duration) {
        let mut events = Events::with_capacity(64);
        let (mut active_at, mut pinged_at, mut idle_rounds) = (Instant::now(), Instant::now(), 0);
        loop {
            let mut guard = lock(&self.state);
            let State { switch: Some(switch), is_active, is_dozing } = &mut *guard else { return };
            for token in events.iter().map(|event| event.token()) {
                if token != WAKER && token != QUEUE {
                    switch.listen(token.0 as u64);
                    *is_active = true;
                }
            }
            let (has_completed, now) = (switch.progress(), Instant::now());
            if now >= pinged_at + PING_INTERVAL {
                switch.ping();
                pinged_at = now;
            }
            if std::mem::take(is_active) || has_completed {
                (active_at, idle_rounds) = (now, 0);
            }
            let mut limit = ((now - active_at) / 8).clamp(SHORTEST_SLEEP, longest);
            if !has_completed && switch.may_sleep() {
                idle_rounds = 0;
            } else if idle_rounds < IDLE_ROUNDS {
                (limit, idle_rounds) = (Duration::ZERO, idle_rounds + 1);
            } else {
                limit = limit.min(LONGEST_BLIND_SLEEP);
            }
            *is_dozing = limit > SHORTEST_SLEEP;
            drop(guard);
            let _only_interrupted = poll.poll(&mut events, Some(limit));
        }
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "this rank's endpoint has closed")
}

/// Does for a process that exits what the kernel does for its TCP connections.
extern "C" fn close_all() {
    let deadline = Instant::now() + EXIT_LIMIT;
    // In a forked child, the lock's holder may not exist.
    let open = loop {
        match OPEN.try_lock() {
            Ok(open) => break Vec::from_iter(open.iter().filter_map(Weak::upgrade)),
            Err(_) if Instant::now() < deadline => thread::sleep(SHORTEST_SLEEP),
            Err(_) => return,
        }
    };
    for port in open.iter().filter(|port| !port.birth.is_inherited()) {
        let is_in_flight = || lock(&port.state).switch.as_mut().is_some_and(Switch::is_in_flight);
        while is_in_flight() && Instant::now() < deadline {
            thread::sleep(SHORTEST_SLEEP);
        }
        // The tethers close with the control channel, so that peers see a death and no broken link.
        std::mem::forget(lock(&port.state).switch.take().map(Switch::into_lines));
    }
}
