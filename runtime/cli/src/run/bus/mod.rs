//! Delivers every node's messages to every node, in one order.
//!
//! Node 0 runs the *hub*, which keeps the log of messages. Every launcher, node 0's too, calls it
//! over a link that is encrypted under the job's token. The log and each caller's messages are counted,
//! so a caller whose link breaks calls again and goes on where it was. The hub's *acceptor* shares the
//! port between launchers and the store.

mod acceptor;
mod caller;
mod hub;
mod link;
mod protocol;

use std::io::{self, PipeWriter, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use rankwise_transport::net::{self, HostPort};
use rankwise_transport::store::StoreServer;

use self::caller::Caller;
use self::hub::Hub;
use super::Job;
use super::event::{Event, Message};
use super::roster::Member;

const NO_STORE: &str = "cannot serve the store (--master-port chooses its port)";

#[derive(Debug)]
pub struct Bus {
    events: Sender<Event>,
    /// To the thread that calls the hub, with a pipe to wake it. A job on loopback alone has none.
    outbox: Option<(Sender<Message>, PipeWriter)>,
    /// Such a job's store, and its port, which stays bound between one store and the next.
    store: Option<(TcpListener, Option<StoreServer>)>,
}

impl Bus {
    /// Posts the joining of `me`. On node 0, starts the store and records its port in `job`.
    pub fn open(job: &mut Job, me: &Member, events: Sender<Event>) -> Result<Self> {
        let address = SocketAddr::new(Job::listening_ip(&job.master), job.master.port());
        if job.is_local() {
            let listener = net::listen(address).context(NO_STORE)?;
            job.master = HostPort::new(job.master.host(), listener.local_addr()?.port())?;
            let _ = events.send(Event::Heard(Message::Join(me.clone())));
            let mut bus = Self { events, outbox: None, store: Some((listener, None)) };
            return bus.renew_store().map(|()| bus);
        }
        let hub = if job.node == 0 { Some(start_hub(address, job, me, &events)?) } else { None };
        let (sender, unsent) = crossbeam_channel::unbounded();
        let (woken, waker) = io::pipe()?;
        rustix::io::ioctl_fionbio(&waker, true)?;
        let (caller, own_events) = (Caller::new(job, me, events.clone()), events.clone());
        thread::Builder::new().name("bus".into()).spawn(move || {
            match caller.run(&unsent, &woken) {
                Ok(()) => drop(hub.map(thread::JoinHandle::join)),
                Err(reason) => drop(own_events.send(Event::BusFailed(reason))),
            }
            unsent.iter().for_each(drop);
            let _ = own_events.send(Event::BusClosed);
        })?;
        Ok(Self { events, outbox: Some((sender, waker)), store: None })
    }

    /// Empties the store for a restart. A hub does so itself, before any node hears of the restart.
    pub fn renew_store(&mut self) -> Result<()> {
        if let Some((listener, server)) = &mut self.store {
            *server = None;
            *server = Some(StoreServer::serve(listener.try_clone()?).context(NO_STORE)?);
        }
        Ok(())
    }

    /// The message comes back as [`Event::Heard`], here and on every other node.
    pub fn post(&self, message: Message) {
        match &self.outbox {
            // Neither failure matters: the thread has ended, or is being woken already.
            Some((outbox, waker)) => drop((outbox.send(message), (&*waker).write(&[0]))),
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

fn start_hub(
    address: SocketAddr,
    job: &mut Job,
    me: &Member,
    events: &Sender<Event>,
) -> Result<thread::JoinHandle<()>> {
    let listener = net::listen(address).map_err(|error| {
        // A job there that has our token could take our other nodes for its own, so it must know.
        let is_taken = error.io_kind() == Some(io::ErrorKind::AddrInUse) && job.nodes > 1;
        let is_rival = is_taken && Caller::new(job, me, events.clone()).probe();
        let rival = "two launchers have --node-rank 0 and one token, and the other has the port";
        anyhow::Error::new(error).context(if is_rival { rival } else { NO_STORE })
    })?;
    job.master = HostPort::new(job.master.host(), listener.local_addr()?.port())?;
    let hub = Hub::new(listener, job, me, events.clone())?;
    Ok(thread::Builder::new().name("hub".into()).spawn(|| hub.run())?)
}
