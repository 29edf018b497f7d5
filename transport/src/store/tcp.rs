//! The client of PyTorch's TCPStore protocol.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rankwise_wire::{Encoder, Error as WireError, WireRead, WireWrite};

use super::error::{check_entry, check_size};
use super::protocol::{CANCELLED, KEYS_LIMIT, MAGIC, READY, op};
use super::{MAX_STORE_BYTES, Route, Store, StoreError};
use crate::lock;
use crate::net::{self, Backoff, HostPort, Timed, Users, deadline_after, time_left};

/// A store answers the greeting at once, so a program that is silent this long is something else.
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
/// However short the caller's timeout, a busy server gets this long for a reply.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
const PING_NONCE: u32 = u32::from_le_bytes(*b"rkws");

/// A client of a [`StoreServer`](super::StoreServer) or of PyTorch's `TCPStore`, with which it
/// shares keys.
///
/// Each thread that is inside a call has a connection to itself, so a wait holds up nobody else.
#[derive(Debug)]
pub struct TcpStore {
    address: HostPort,
    peer: SocketAddr,
    route: Route,
    patience: Duration,
    idle: Mutex<Vec<TcpStream>>,
}

impl TcpStore {
    /// Connects, retrying for `timeout` since the server may start later. The same time, but at
    /// least 2 s, is allowed for each later reply.
    pub fn connect(address: &HostPort, timeout: Duration) -> Result<Self, StoreError> {
        Self::connect_by(address, deadline_after(timeout), timeout, Users::All)
    }

    /// Like [`connect`](Self::connect), with retries that end at `deadline`, to a server of `users`.
    pub(crate) fn connect_by(
        address: &HostPort,
        deadline: Instant,
        patience: Duration,
        users: Users,
    ) -> Result<Self, StoreError> {
        let patience = patience.max(LEAST_PATIENCE);
        let stream = open(address, deadline, patience, users)?;
        let ends = stream.local_addr().and_then(|local| Ok((local, stream.peer_addr()?)));
        let (local, peer) = ends.map_err(|error| lost(address, error.into()))?;
        let mut route =
            Route { local: local.ip().to_canonical(), remote: peer.ip().to_canonical() };
        // This host reaches all its own addresses, which does not show which of them others reach.
        let is_one_of_several = || address.resolve().is_ok_and(|all| all.len() > 1);
        if route.local == route.remote && !route.local.is_loopback() && is_one_of_several() {
            route = Route { local: Ipv4Addr::LOCALHOST.into(), remote: Ipv4Addr::LOCALHOST.into() };
        }
        Ok(Self { address: address.clone(), peer, route, patience, idle: Mutex::new(vec![stream]) })
    }

    /// Counts this process as a worker, and returns the count. A PyTorch server that was given a
    /// world size waits until each of its ranks has done so, once.
    pub fn count_as_worker(&self) -> Result<i64, StoreError> {
        self.call(Encoder::new().value(op::ADD).str("init/").value(1i64), |reply| {
            reply.recv_value()
        })
    }

    /// Sends a request and reads its reply. A connection that failed is not used again.
    fn call<T>(
        &self,
        request: &Encoder,
        read_reply: impl FnOnce(&mut Timed) -> Result<T, WireError>,
    ) -> Result<T, StoreError> {
        let idle = lock(&self.idle).pop();
        let stream = match idle {
            Some(stream) => stream,
            None => open(&self.peer.into(), Instant::now(), self.patience, Users::All)?,
        };
        let mut timed = Timed(&stream, deadline_after(self.patience));
        let reply = timed.send_bytes(request.as_bytes()).and_then(|()| read_reply(&mut timed));
        let reply = reply.map_err(|error| lost(&self.address, error))?;
        lock(&self.idle).push(stream);
        Ok(reply)
    }

    /// Sends a request that has no reply, with a ping behind it to learn that it was carried out.
    fn put(&self, opcode: u8, key: &str, value: &[u8]) -> Result<(), StoreError> {
        check_entry(&[], value)?;
        let mut request = keyed(opcode, key)?;
        request.vec(value).value(op::PING).value(PING_NONCE);
        self.call(&request, |reply| reply.recv_value::<u32>().map(drop))
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.put(op::SET, key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        // GET cannot tell an absent key from an empty value, and PyTorch's older server fails on one.
        if !self.check(&[key])? {
            return Ok(None);
        }
        let value =
            self.call(&keyed(op::GET, key)?, |reply| reply.recv_vec::<u8>(MAX_STORE_BYTES))?;
        Ok((!value.is_empty() || self.check(&[key])?).then_some(value))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64, StoreError> {
        self.call(keyed(op::ADD, key)?.value(delta), |reply| reply.recv_value())
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        check_entry(&[], old).and(check_entry(&[], new))?;
        self.call(keyed(op::COMPARE_SET, key)?.vec(old).vec(new), |reply| {
            reply.recv_vec(MAX_STORE_BYTES)
        })
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.put(op::APPEND, key, value)
    }

    fn delete(&self, key: &str) -> Result<bool, StoreError> {
        self.call(&keyed(op::DELETE, key)?, |reply| Ok(reply.recv_value::<i64>()? == 1))
    }

    fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.call(&listed(op::CHECK, keys)?, |reply| Ok(reply.recv_value::<u8>()? == READY))
    }

    fn wait(&self, keys: &[&str], timeout: Duration) -> Result<bool, StoreError> {
        let deadline = deadline_after(timeout);
        self.call(&listed(op::WAIT, keys)?, |stream| {
            stream.1 = deadline;
            match stream.recv_value::<u8>() {
                Err(error) if timed_out(&error) => {}
                reply => return reply.map(|_| true),
            }
            stream.1 = deadline_after(self.patience);
            stream.send_value(op::CANCEL_WAIT)?;
            // The wait's own reply may have crossed the cancellation.
            let ready = stream.recv_value::<u8>()? != CANCELLED;
            if ready {
                stream.recv_value::<u8>()?;
            }
            Ok(ready)
        })
    }

    fn route(&self) -> Option<Route> {
        Some(self.route)
    }
}

/// Connects and greets. A connection that breaks is tried again: it may have reached a server
/// that was closing, or a proxy with no server behind it yet.
fn open(
    address: &HostPort,
    deadline: Instant,
    patience: Duration,
    users: Users,
) -> Result<TcpStream, StoreError> {
    let greeting = Encoder::new()
        .value(op::VALIDATE)
        .value(MAGIC)
        .value(op::PING)
        .value(PING_NONCE)
        .into_bytes();
    let not_a_store = |reason| StoreError::NotAStore { address: address.clone(), reason };
    let patience = patience.min(GREETING_PATIENCE);
    let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(500));
    loop {
        let stream = net::connect(address, deadline)?;
        let stranger = net::other_listener(&stream);
        let mut timed = Timed(&stream, deadline_after(patience));
        let answer = timed.send_bytes(&greeting).and_then(|()| timed.recv_value::<u32>());
        // Not sooner, so that the server sees who came.
        if let (Some(user), Users::Own) = (stranger, users) {
            return Err(StoreError::OtherUser { address: address.clone(), user });
        }
        match answer {
            Ok(PING_NONCE) => return Ok(stream),
            Ok(other) => {
                let answer = other.to_le_bytes().escape_ascii().to_string();
                return Err(not_a_store(format!("its answer began with \"{answer}\"")));
            }
            Err(error) if timed_out(&error) => {
                return Err(not_a_store(format!("it stayed silent for {patience:.0?}")));
            }
            Err(error) if time_left(deadline).is_zero() => {
                let Some(user) = stranger else { return Err(lost(address, error)) };
                let reason = format!("it belongs to user {user}, and turned this one away");
                return Err(StoreError::Disconnected { address: address.clone(), reason });
            }
            Err(_) => _ = backoff.pause(deadline),
        }
    }
}

fn timed_out(error: &WireError) -> bool {
    matches!(error, WireError::Io(error) if error.kind() == io::ErrorKind::TimedOut)
}

fn lost(address: &HostPort, error: WireError) -> StoreError {
    let reason = match error {
        WireError::Closed => "it closed the connection".to_owned(),
        _ if timed_out(&error) => "it stopped answering".to_owned(),
        _ => error.to_string(),
    };
    StoreError::Disconnected { address: address.clone(), reason }
}

fn keyed(opcode: u8, key: &str) -> Result<Encoder, StoreError> {
    let mut request = Encoder::new();
    push_key(request.value(opcode), key)?;
    Ok(request)
}

fn listed(opcode: u8, keys: &[&str]) -> Result<Encoder, StoreError> {
    check_size("the number of keys", keys.len(), KEYS_LIMIT)?;
    let mut request = Encoder::new();
    request.value(opcode).value(keys.len() as u64);
    keys.iter().try_for_each(|key| push_key(&mut request, key))?;
    Ok(request)
}

/// PyTorch's client puts a slash before every user's key.
fn push_key(request: &mut Encoder, key: &str) -> Result<(), StoreError> {
    let key = format!("/{key}");
    check_entry(key.as_bytes(), &[])?;
    request.str(&key);
    Ok(())
}
