//! Delivers every node's messages to every node, in one order.
//!
//! The messages form a log in node 0's store, so the launchers need no port beside it:
//!
//! | Key | Value |
//! |---|---|
//! | `log/I` | Message number I, as JSON. A writer takes the first free number. |
//! | `beat/K` | A counter that node K raises while it lives. |
//! | `left/K` | Present once node K has no more use for the store. |

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use rankwise_transport::net::{self, HostPort, deadline_after};
use rankwise_transport::store::{PrefixStore, Store, StoreServer, TcpStore};

use super::roster::Message;
use super::{Event, Job};

const PREFIX: &str = "rankwise-run/1";
const POLL: Duration = Duration::from_millis(100);
const BEAT: Duration = Duration::from_millis(500);
/// A node or store that is silent for this long, or for the job's timeout if less, is lost.
const SILENCE: Duration = Duration::from_secs(60);
/// How long node 0 keeps the store, at the end, for nodes that have yet to read the last messages.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Bus {
    events: Sender<Event>,
    /// To the thread that talks to the store. A lone node has none.
    outbox: Option<Sender<Message>>,
    _server: Option<StoreServer>,
}

impl Bus {
    /// On node 0, starts the store and records its port in `job`.
    pub fn open(job: &mut Job, events: Sender<Event>) -> Result<Self> {
        let server = (job.node == 0)
            .then(|| StoreServer::bind((listening_ip(&job.master), job.master.port()).into()))
            .transpose()
            .context("cannot serve the store (--master-port chooses its port)")?;
        if let Some(server) = &server {
            job.master = HostPort::new(job.master.host(), server.local_addr().port())?;
        }
        let mut outbox = None;
        if job.nodes > 1 {
            let (sender, unsent) = crossbeam_channel::unbounded();
            outbox = Some(sender);
            let (master, node, timeout) = (job.master.clone(), job.node, job.timeout);
            let events = events.clone();
            thread::Builder::new().name("bus".into()).spawn(move || {
                let served = Log::open(&master, node, timeout, events.clone())
                    .context("cannot reach node 0")
                    .and_then(|log| log.follow(&unsent).context("lost contact with node 0"));
                if let Err(error) = served {
                    let _ = events.send(Event::BusFailed(format!("{error:#}")));
                }
                unsent.iter().for_each(drop);
                let _ = events.send(Event::BusClosed);
            })?;
        }
        Ok(Self { events, outbox, _server: server })
    }

    /// The message comes back as [`Event::Heard`], here and on every other node.
    pub fn post(&self, message: Message) {
        match &self.outbox {
            Some(outbox) => drop(outbox.send(message)),
            None => drop(self.events.send(Event::Heard(message))),
        }
    }

    /// Delivers what has been posted, then sends [`Event::BusClosed`].
    pub fn close(&mut self) {
        if self.outbox.take().is_none() {
            let _ = self.events.send(Event::BusClosed);
        }
    }
}

/// A name gets every interface, since a host's own name often resolves to loopback on that host
/// and to something else on the others.
fn listening_ip(master: &HostPort) -> IpAddr {
    match master.ip() {
        Some(ip) if ip.to_canonical().is_loopback() => ip,
        None if master.host().eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    }
}

struct Log {
    store: PrefixStore<TcpStore>,
    events: Sender<Event>,
    node: usize,
    silence: Duration,
    next: u64,
    /// Whether this launcher was the first to claim its node; `None` until anyone has.
    is_member: Option<bool>,
    /// On node 0, the other nodes: their last beat, and when it was first seen.
    others: BTreeMap<usize, (i64, Instant)>,
}

impl Log {
    fn open(
        master: &HostPort,
        node: usize,
        timeout: Duration,
        events: Sender<Event>,
    ) -> Result<Self> {
        let (deadline, silence) = (deadline_after(timeout), timeout.min(SILENCE));
        loop {
            // Node 0 may start as late as the timeout allows, but must then answer sooner.
            net::connect(master, deadline)?;
            let store = PrefixStore::new(PREFIX, TcpStore::connect(master, silence)?);
            // In a script of several jobs, the previous one's store may not have closed yet.
            if let Ok(false) = store.check(&[&format!("left/{node}")]) {
                let others = BTreeMap::new();
                return Ok(Self { store, events, node, silence, next: 0, is_member: None, others });
            }
            ensure!(Instant::now() < deadline, "an earlier job still holds {master}");
            thread::sleep(POLL);
        }
    }

    fn follow(mut self, unsent: &Receiver<Message>) -> Result<()> {
        let mut last_beat = Instant::now();
        loop {
            match unsent.recv_timeout(POLL) {
                Ok(message) => self.post(&message)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.leave(),
            }
            while let Some(entry) = self.store.get(&format!("log/{}", self.next))? {
                self.deliver(&entry, false)?;
            }
            if last_beat.elapsed() >= BEAT && self.is_member == Some(true) {
                last_beat = Instant::now();
                self.store.add(&format!("beat/{}", self.node), 1)?;
                self.report_silent_nodes()?;
            }
        }
    }

    fn post(&mut self, message: &Message) -> Result<()> {
        let ours = serde_json::to_vec(message)?;
        loop {
            let entry = self.store.compare_set(&format!("log/{}", self.next), b"", &ours)?;
            self.deliver(&entry, entry == ours)?;
            if entry == ours {
                return Ok(());
            }
        }
    }

    fn deliver(&mut self, entry: &[u8], is_ours: bool) -> Result<()> {
        let message = serde_json::from_slice(entry)
            .with_context(|| format!("its store holds an unreadable message {}", self.next))?;
        self.next += 1;
        match &message {
            Message::Join(member) if member.node == self.node => {
                self.is_member.get_or_insert(is_ours);
            }
            Message::Join(member) if self.node == 0 => {
                self.others.entry(member.node).or_insert((0, Instant::now()));
            }
            _ => {}
        }
        let _ = self.events.send(Event::Heard(message));
        Ok(())
    }

    fn report_silent_nodes(&mut self) -> Result<()> {
        let mut silent = Vec::new();
        for (&node, last) in &mut self.others {
            let beat = self.store.add(&format!("beat/{node}"), 0)?;
            if beat != last.0 {
                *last = (beat, Instant::now());
            } else if last.1.elapsed() > self.silence {
                silent.push(node);
            }
        }
        for node in silent {
            self.others.remove(&node);
            if !self.store.check(&[&format!("left/{node}")])? {
                self.post(&Message::Lost { node })?;
            }
        }
        Ok(())
    }

    fn leave(self) -> Result<()> {
        if self.is_member == Some(true) {
            self.store.set(&format!("left/{}", self.node), b"1")?;
            let keys: Vec<_> = self.others.keys().map(|node| format!("left/{node}")).collect();
            if !keys.is_empty() {
                self.store.wait(&keys.iter().map(String::as_str).collect::<Vec<_>>(), LINGER)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_on_loopback_listens_on_loopback() {
        for (host, ip) in [
            ("127.0.0.1", "127.0.0.1"),
            ("localhost", "127.0.0.1"),
            ("[::1]", "::1"),
            ("node-0", "::"),
            ("192.0.2.1", "::"),
        ] {
            assert_eq!(listening_ip(&HostPort::new(host, 1).unwrap()).to_string(), ip);
        }
    }
}
