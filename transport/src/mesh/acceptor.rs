//! Takes incoming connections as far as the proof that they come from this job.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::handshake::{Exchange, Hello, frame, message};
use super::shared::Shared;
use super::socket::Socket;
use super::tokens::{LISTENERS, Tokens};
use crate::cipher::Responder;
use crate::limits;
use crate::sys::os;

/// Past this many unproven connections, and one more for each that peers may make at once, the oldest is dropped. A real
/// peer dials again, but if peers alone could pass the limit they would evict each other for ever.
const MAX_UNPROVEN: usize = 128;
const PROOF_LIMIT: Duration = Duration::from_secs(10);
/// How soon to accept again after running out of descriptors.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Unproven {
    exchange: Exchange,
    /// Once a hello has been answered, which may be a recording.
    greeted: Option<(Hello, Responder)>,
    deadline: Instant,
}

#[derive(Debug)]
pub(super) struct Acceptor {
    /// The TCP listener, then the local one if there is one.
    listeners: Vec<Socket>,
    /// Tokens only grow, so the first is the oldest.
    unproven: BTreeMap<Token, Unproven>,
    max_unproven: usize,
    retry: Option<Instant>,
    /// Whether a connection waits for a descriptor.
    is_short: bool,
}

impl Acceptor {
    pub(super) fn new(
        registry: &Registry,
        tcp: TcpListener,
        local: Option<Socket>,
        ranks: usize,
    ) -> io::Result<Self> {
        tcp.set_nonblocking(true)?;
        let listeners: Vec<_> = [Socket::new(tcp.into())].into_iter().chain(local).collect();
        for listener in &listeners {
            listener.register_for_reading(registry, LISTENERS)?;
        }
        let max_unproven = MAX_UNPROVEN + ranks;
        Ok(Self {
            listeners,
            unproven: BTreeMap::new(),
            max_unproven,
            retry: None,
            is_short: false,
        })
    }

    /// Allows for this many connections of peers at once.
    pub(super) fn expect(&mut self, connections: usize) {
        self.max_unproven = self.max_unproven.max(MAX_UNPROVEN + connections);
    }

    pub(super) fn is_short_of_descriptors(&self) -> bool {
        self.is_short
    }

    /// Whether it holds descriptors that will soon be free or put to use.
    pub(super) fn has_unproven(&self) -> bool {
        !self.unproven.is_empty()
    }

    /// Accepts a bounded number of connections, so that a flood cannot starve the service thread.
    pub(super) fn accept(&mut self, registry: &Registry, tokens: &mut Tokens) {
        let was_short = std::mem::take(&mut self.is_short);
        self.retry = None;
        for index in 0..self.listeners.len() {
            let more =
                (0..MAX_UNPROVEN / 4).all(|_| match os::accept(self.listeners[index].as_fd()) {
                    Ok(socket) => {
                        let _dropped_on_error =
                            self.admit(Socket::new(socket), index > 0, registry, tokens);
                        true
                    }
                    Err(error) => {
                        // A lack of descriptors is reported even if nobody waits.
                        if error.kind() != ErrorKind::WouldBlock
                            && self.listeners[index].is_readable()
                        {
                            if !was_short {
                                log::warn!("cannot accept a connection: {error}");
                            }
                            self.is_short |= limits::is_out_of_descriptors(&error);
                            self.retry = Some(Instant::now() + RETRY);
                        }
                        false
                    }
                });
            if more {
                self.retry = Some(Instant::now());
            }
        }
    }

    fn admit(
        &mut self,
        socket: Socket,
        is_local: bool,
        registry: &Registry,
        tokens: &mut Tokens,
    ) -> io::Result<()> {
        if !is_local {
            socket.send_at_once()?;
        }
        let token = tokens.next();
        socket.register(registry, token)?;
        let (exchange, deadline) = (Exchange::new(socket, is_local), Instant::now() + PROOF_LIMIT);
        self.unproven.insert(token, Unproven { exchange, greeted: None, deadline });
        if self.unproven.len() > self.max_unproven {
            self.unproven.pop_first();
        }
        Ok(())
    }

    /// Goes on with a connection, if it is one of ours, and hands it over once it is proven.
    pub(super) fn advance(&mut self, token: Token, shared: &Shared) -> Option<(Hello, Exchange)> {
        let outcome = self.unproven.get_mut(&token)?.advance(shared).transpose()?;
        let exchange = self.unproven.remove(&token)?.exchange;
        let hello =
            outcome.inspect_err(|error| log::debug!("dropped a connection: {error}")).ok()?;
        Some((hello, exchange))
    }

    /// Does what is due, and returns when to be called again.
    pub(super) fn tick(&mut self, registry: &Registry, tokens: &mut Tokens) -> Option<Instant> {
        let now = Instant::now();
        if self.retry.is_some_and(|retry| retry <= now) {
            self.accept(registry, tokens);
        }
        self.unproven.retain(|_, connection| connection.deadline > now);
        let oldest = self.unproven.values().next().map(|connection| connection.deadline);
        oldest.into_iter().chain(self.retry).min()
    }
}

impl Unproven {
    fn advance(&mut self, shared: &Shared) -> io::Result<Option<Hello>> {
        let stranger = || io::Error::other("it is not from this job");
        while let Some(heard) = self.exchange.receive()? {
            if let Some((hello, responder)) = self.greeted.take() {
                self.exchange.session = Some(responder.finish(message(&heard)?)?);
                return Ok(Some(hello));
            }
            let first = Hello::decode(&heard).filter(|(hello, _)| {
                let (from, to) = (hello.from as usize, hello.to as usize);
                hello.job == shared.job
                    && to == shared.rank
                    && from != to
                    && from < shared.members.len()
            });
            let (hello, greeting) = first.ok_or_else(stranger)?;
            shared.check_user(&self.exchange)?;
            let (responder, reply) = Responder::reply(&shared.key, &hello.encode(), &greeting)?;
            self.exchange.reply(&frame(&[&reply]), None)?;
            self.greeted = Some((hello, responder));
        }
        Ok(None)
    }
}
