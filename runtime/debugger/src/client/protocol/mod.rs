//! The job's edge of MindSpore's protocol. Nothing else in the client knows its messages.

mod commands;
mod conditions;
pub(crate) mod connection;
mod graph;
mod link;
mod tensors;

use std::collections::HashMap;
use std::sync::Mutex;

use rankwise_collectives::{Brake, Status};
use rankwise_watch::inspect::Membership;

pub(super) use self::commands::{Command, Until, View};
pub(super) use self::graph::{Encoded, encode};
use self::link::{Link, Tick};
use super::held::Held;
use super::outline::Dialect;
use super::watchpoints::Hit;
use crate::options::Options;
use crate::proto::event_reply::Cmd;
use crate::proto::{Health, Member, Metadata, WatchCondition};
use crate::sync::lock;

/// MindInsight takes no other version or, for watchpoints on nodes, backend.
const VERSION: &str = "2.3.0";
const BACKEND: &str = "GPU";

/// A server, as the job calls it. `held` is locked only to be read, and never during a call.
#[derive(Clone)]
pub(super) struct Remote {
    link: Link,
    rank: usize,
    pub dialect: Dialect,
    /// Each watchpoint's condition as it came, since a hit must repeat it.
    conditions: HashMap<i32, WatchCondition>,
}

impl Remote {
    pub fn connect(address: &str, options: &Options, tick: Tick<'_>) -> Result<Self, String> {
        let link = Link::open(address, options.token.as_deref(), options.patience, tick)?;
        Ok(Self { link, rank: 0, dialect: Dialect::MindInsight, conditions: HashMap::new() })
    }

    /// Why the server is gone, if it is.
    pub fn loss(&self) -> Option<String> {
        self.link.loss()
    }

    pub fn close(&self) {
        self.link.close();
    }

    /// Says who this is, and learns the server's dialect.
    pub fn greet(
        &mut self,
        me: &Membership,
        held: &Mutex<Held>,
        tick: Tick<'_>,
    ) -> Result<(), String> {
        if me.size > 1 && me.rank > 0 {
            // A hello would make MindInsight drop the session of rank 0. It lacks this call.
            let reply =
                self.link.call(tick, |mut it| async move { it.listen(Metadata::default()).await });
            if reply.is_err_and(|reason| reason.starts_with("Unimplemented")) {
                return Err("it knows only one process, which is rank 0".into());
            }
        }
        self.rank = me.rank;
        let member = Member {
            rank: me.rank as u32,
            world_size: me.size as u32,
            job: me.brake.as_ref().map_or("", Brake::job).into(),
            host: me.brake.as_ref().map_or("", Brake::host).into(),
            pid: std::process::id(),
            program: std::env::args_os().next().unwrap_or_default().to_string_lossy().into(),
        };
        let hello = Metadata { member: Some(member), ..self.metadata(held) };
        let reply = self.link.call(tick, |mut it| async move { it.send_metadata(hello).await })?;
        if reply.cmd != Some(Cmd::VersionMatched(true)) {
            return Err("it speaks another version of the protocol".into());
        }
        self.dialect = if reply.extended { Dialect::Extended } else { Dialect::MindInsight };
        Ok(())
    }

    /// Says that the rank has ended, and why it failed if it did.
    pub fn say_goodbye(&self, held: &Mutex<Held>, failure: String) {
        let goodbye = Metadata { training_done: true, failure, ..self.metadata(held) };
        let _nobody_may_be_left =
            self.link.call(&mut || (), |mut it| async move { it.send_metadata(goodbye).await });
    }

    /// Says that the rank has stopped, and waits for a command.
    pub fn wait(&mut self, held: &Mutex<Held>, tick: Tick<'_>) -> Result<Option<Command>, String> {
        let here = self.metadata(held);
        let reply = self.link.call(tick, |mut it| async move { it.wait_cmd(here).await })?;
        Ok(reply.cmd.map(|cmd| commands::read(cmd, &mut self.conditions)))
    }

    /// Says where the running rank is, and takes a command that can't wait.
    pub fn listen(&mut self, held: &Mutex<Held>) -> Result<Option<Command>, String> {
        let here = self.metadata(held);
        let reply = self.link.call(&mut || (), |mut it| async move { it.listen(here).await })?;
        Ok(reply.cmd.map(|cmd| commands::read(cmd, &mut self.conditions)))
    }

    pub fn send_graphs(&self, graphs: Vec<Encoded>, tick: Tick<'_>) -> Result<(), String> {
        graph::send(&self.link, graphs, tick).map(drop)
    }

    pub fn send_hits(&self, hits: &[Hit], tick: Tick<'_>) -> Result<(), String> {
        let write =
            |hit: &Hit| conditions::write(hit, self.conditions.get(&hit.watchpoint), self.dialect);
        let sent = self.link.stream(
            tick,
            |mut client, hits| async move { client.send_watchpoint_hits(hits).await },
            |send| hits.iter().map(write).try_for_each(send),
        );
        sent.map(drop)
    }

    pub fn answer(&self, view: &View, held: &Mutex<Held>, tick: Tick<'_>) -> Result<(), String> {
        tensors::answer(&self.link, &view.0, held, self.dialect, tick).map(drop)
    }

    fn metadata(&self, held: &Mutex<Held>) -> Metadata {
        let brake = lock(held).brake.clone().filter(|_| self.dialect == Dialect::Extended);
        let health = brake.and_then(|brake| brake.status()).map(health);
        let held = lock(held);
        Metadata {
            health,
            device_name: format!("{}:0", self.rank),
            cur_step: held.at.step.try_into().unwrap_or(i32::MAX),
            backend: BACKEND.into(),
            cur_node: held.node.clone(),
            graph_num: held.graphs.len() as i32,
            ms_version: VERSION.into(),
            position: Some(held.at.into()),
            collective: held.collectives.front().cloned().unwrap_or_default(),
            ..Metadata::default()
        }
    }
}

fn health(status: Status) -> Health {
    Health {
        elapsed: status.elapsed.as_secs_f64(),
        waited: status.waited.as_secs_f64(),
        call: status.call.map(|call| call.to_string()).unwrap_or_default(),
        site: status.site.map(|site| site.to_string()).unwrap_or_default(),
        waiting: status.waiting.as_secs_f64(),
        waits_for: status.waits_for.iter().map(|&rank| rank as u32).collect(),
    }
}
