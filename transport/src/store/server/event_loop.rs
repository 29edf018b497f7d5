//! The server's thread: accepts, reads and writes, and keeps every client within its limits.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rankwise_wire::Fill;

use super::request::Parser;
use super::service::{Client, Service};
use crate::hints::Hints;
use crate::lock;
use crate::net::{UserCheck, time_left};
use crate::store::MAX_STORE_BYTES;
use crate::store::protocol::READY;

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);

/// A stranger is a connection that has not sent the greeting.
const STRANGER_LIMIT: usize = 256;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// The pause before accepting again when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A client's requests are left unread while it is owed this much.
const OWED_LIMIT: usize = 1 << 20;
/// Accepts, reads or requests in one turn, after which the others get theirs.
const TURN_STEPS: usize = 64;

/// Asks the server's thread to stop once it has no clients.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stop {
    pub(super) latest: Instant,
    pub(super) admits_more: bool,
}

pub(super) type SharedStop = Arc<Mutex<Option<Stop>>>;

struct Connection {
    stream: TcpStream,
    parser: Parser,
    owed: VecDeque<u8>,
    /// Its part of [`EventLoop::held_bytes`].
    held_bytes: usize,
}

impl Connection {
    fn flush(&mut self) -> io::Result<()> {
        while !self.owed.is_empty() {
            match self.stream.write(self.owed.as_slices().0) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => drop(self.owed.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.owed.shrink_to(2 * self.owed.len().max(512));
        Ok(())
    }
}

/// How a connection's turn ended.
enum Turn {
    Blocked,
    Unfinished,
    Closed,
}

pub(super) struct EventLoop {
    poll: Poll,
    stop: SharedStop,
    listener: Option<TcpListener>,
    adopted: Receiver<std::net::TcpStream>,
    user_check: UserCheck,
    hints: Hints,
    accept_at: Option<Instant>,
    service: Service,
    connections: HashMap<Client, Connection>,
    next_client: Client,
    /// Each with its deadline. Clients are numbered in order, so the first is the oldest.
    strangers: BTreeMap<Client, Instant>,
    runnable: BTreeSet<Client>,
    held_bytes: usize,
}

impl EventLoop {
    pub(super) fn new(
        listener: Option<std::net::TcpListener>,
        adopted: Receiver<std::net::TcpStream>,
        user_check: UserCheck,
        hints: Hints,
        stop: SharedStop,
    ) -> io::Result<(Self, Waker)> {
        listener.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let mut listener = listener.map(TcpListener::from_std);
        let poll = Poll::new()?;
        if let Some(listener) = &mut listener {
            poll.registry().register(listener, LISTENER, Interest::READABLE)?;
        }
        let waker = Waker::new(poll.registry(), WAKER)?;
        let event_loop = Self {
            poll,
            stop,
            listener,
            adopted,
            user_check,
            hints,
            accept_at: None,
            service: Service::default(),
            connections: HashMap::new(),
            next_client: WAKER.0 + 1,
            strangers: BTreeMap::new(),
            runnable: BTreeSet::new(),
            held_bytes: 0,
        };
        Ok((event_loop, waker))
    }

    pub(super) fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        loop {
            let stop = *lock(&self.stop);
            if let Some(stop) = stop {
                self.listener.take_if(|_| !stop.admits_more);
                if self.connections.len() == self.strangers.len() || Instant::now() >= stop.latest {
                    return;
                }
            }
            let busy = (!self.runnable.is_empty()).then(Instant::now);
            let alarms = [
                busy,
                stop.map(|stop| stop.latest),
                self.accept_at,
                self.strangers.values().next().copied(),
            ];
            let timeout = alarms.into_iter().flatten().min().map(time_left);
            match self.poll.poll(&mut events, timeout) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return log::error!("the store server stops: {error}"),
            }
            for event in &events {
                match event.token() {
                    LISTENER => self.accept_at = Some(Instant::now()),
                    WAKER => {}
                    Token(client) => _ = self.runnable.insert(client),
                }
            }
            while let Ok(stream) = self.adopted.try_recv() {
                if stream.set_nonblocking(true).is_ok() {
                    self.admit(TcpStream::from_std(stream));
                }
            }
            for client in std::mem::take(&mut self.runnable) {
                self.serve(client);
            }
            if self.accept_at.is_some_and(|at| at <= Instant::now()) {
                self.accept();
            }
            while let Some((&client, &deadline)) = self.strangers.first_key_value()
                && (deadline <= Instant::now() || self.strangers.len() > STRANGER_LIMIT)
            {
                self.close(client);
            }
        }
    }

    fn accept(&mut self) {
        self.accept_at = None;
        for _ in 0..TURN_STEPS {
            let Some(listener) = &self.listener else { return };
            match listener.accept() {
                Ok((stream, _)) => self.admit(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.hints.add(format!("the store cannot accept a connection: {error}"));
                    // The newest stranger is spared: it may be a client whose greeting is on its way.
                    if self.strangers.len() > 1
                        && let Some((oldest, _)) = self.strangers.pop_first()
                    {
                        self.close(oldest);
                    } else {
                        self.accept_at = Some(Instant::now() + ACCEPT_PAUSE);
                        return;
                    }
                }
            }
        }
        self.accept_at = Some(Instant::now());
    }

    fn admit(&mut self, mut stream: TcpStream) {
        let client = self.next_client;
        self.next_client += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        let prepared = (self.user_check.check(stream.as_fd()))
            .and_then(|()| stream.set_nodelay(true))
            .and_then(|()| Ok(rustix::net::sockopt::set_socket_keepalive(&stream, true)?))
            .and_then(|()| self.poll.registry().register(&mut stream, Token(client), interest));
        if let Err(error) = prepared {
            if error.kind() == io::ErrorKind::PermissionDenied {
                self.hints.add(format!("the store {error}"));
            }
            return log::debug!("the store server drops a new connection: {error}");
        }
        let connection =
            Connection { stream, parser: Parser::default(), owed: VecDeque::new(), held_bytes: 0 };
        self.connections.insert(client, connection);
        self.strangers.insert(client, Instant::now() + STRANGER_PATIENCE);
        self.serve(client);
    }

    fn serve(&mut self, client: Client) {
        match self.take_turn(client) {
            Ok(Turn::Blocked) => {}
            Ok(Turn::Unfinished) => _ = self.runnable.insert(client),
            Ok(Turn::Closed) => self.close(client),
            Err(error) => {
                log::debug!("the store server closes a connection: {error}");
                self.close(client);
            }
        }
        let Some(connection) = self.connections.get_mut(&client) else { return };
        if connection.parser.greeted() {
            self.strangers.remove(&client);
        }
        self.held_bytes -= connection.held_bytes;
        connection.held_bytes = connection.parser.held_bytes()
            + connection.owed.len()
            + self.service.held_bytes(client);
        self.held_bytes += connection.held_bytes;
        while self.held_bytes > MAX_STORE_BYTES
            && let Some((&largest, _)) = self.connections.iter().max_by_key(|(_, c)| c.held_bytes)
        {
            log::warn!("the store server is out of buffer space and closes a connection");
            self.close(largest);
        }
    }

    fn take_turn(&mut self, client: Client) -> io::Result<Turn> {
        for _ in 0..TURN_STEPS {
            let Some(connection) = self.connections.get_mut(&client) else { break };
            connection.flush()?;
            if connection.owed.len() > OWED_LIMIT {
                return Ok(Turn::Blocked);
            }
            let Some(request) = connection.parser.next()? else {
                match connection.parser.input.fill_from(&mut connection.stream)? {
                    Fill::Read(_) => continue,
                    Fill::WouldBlock => return Ok(Turn::Blocked),
                    Fill::Closed => return Ok(Turn::Closed),
                }
            };
            let reply = self.service.handle(client, request).map_err(|error| {
                log::warn!("the store server refuses a request: {error}");
                io::Error::other(error)
            })?;
            connection.owed.extend(reply);
            for woken in self.service.woken.drain(..) {
                if let Some(connection) = self.connections.get_mut(&woken) {
                    connection.owed.push_back(READY);
                    // Sent before this client's next reply, after which it may stop the server.
                    if connection.flush().is_err() {
                        self.runnable.insert(woken);
                    }
                }
            }
        }
        Ok(if self.connections.contains_key(&client) { Turn::Unfinished } else { Turn::Closed })
    }

    fn close(&mut self, client: Client) {
        self.strangers.remove(&client);
        self.service.forget(client);
        if let Some(mut connection) = self.connections.remove(&client) {
            self.held_bytes -= connection.held_bytes;
            let _ = self.poll.registry().deregister(&mut connection.stream);
        }
    }
}
