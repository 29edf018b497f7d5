//! One process of the job.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::sync::watch;

use super::goal::{Errand, Goal};
use super::health::{Health, Sample};
use super::hits::Hit;
use super::view::{Purpose, View};
use crate::model::Point;
use crate::server::graph::Graph;
use crate::server::limits;

/// A rank that listens calls twice a second.
const SILENT_AFTER: Duration = Duration::from_secs(10);

/// A connection's claim to be a rank.
#[derive(Clone, Copy, PartialEq)]
pub struct RankId {
    pub rank: u32,
    connection: u64,
}

impl RankId {
    pub fn new(rank: u32) -> Self {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        Self { rank, connection: CONNECTIONS.fetch_add(1, Ordering::Relaxed) }
    }
}

/// What a process says of itself when it attaches.
pub struct Process {
    /// The same on all ranks. It may be empty.
    pub job: String,
    pub world_size: u32,
    pub host: String,
    pub pid: u32,
    pub program: String,
    /// It says where in a step it is, listens while it runs, and takes scopes. MindSpore doesn't.
    pub is_extended: bool,
}

/// Where a rank says that it is.
pub struct Status {
    pub at: Point,
    /// The node that has just run.
    pub node: String,
    /// The oldest collective that has started and not ended.
    pub collective: String,
    pub health: Option<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Presence {
    Running,
    /// In its loop of commands.
    Stopped,
    Finished,
    Failed,
    /// It left after being told to.
    Exited,
    /// Its connection closed without a word.
    Lost,
}

pub struct Rank {
    pub id: RankId,
    pub process: Process,
    pub graphs: Vec<Arc<Graph>>,
    pub presence: Presence,
    pub at: Point,
    pub node: String,
    /// The collective in which it has been the last two times that it listened.
    pub blocked_in: String,
    /// Why it failed, or what of it was refused.
    pub trouble: String,
    /// A hit keeps it stopped until the user's next order.
    pub is_held: bool,
    pub health: Health,
    /// Makes its open calls look for a command again.
    pub waker: watch::Sender<()>,
    heard: Instant,
    /// The last step that it has been let into.
    pub(super) granted: u64,
    /// The node that it runs to, whatever the goal, and where it set out from.
    pub(super) errand: Option<(Errand, Point)>,
    pub(super) needs_recheck: bool,
    /// Where it should stop, and whether it has been told.
    pub(super) stop: Option<(Point, bool)>,
    pub(super) was_told_to_exit: bool,
    /// Those that it has, and whether each is up to date.
    pub(super) watchpoints: BTreeMap<i32, bool>,
    pub(super) views: VecDeque<View>,
    pub(super) asked: Option<View>,
    /// For other hits and for origins: a step, and how many there have been in it.
    pub(super) captures: [(u64, usize); 2],
    /// A plain client's hits, until its next call gives their step.
    pub(super) unplaced: Vec<Hit>,
}

impl Rank {
    pub fn new(id: RankId, process: Process, at: Point) -> Self {
        Self {
            id,
            process,
            graphs: Vec::new(),
            presence: Presence::Running,
            at,
            node: String::new(),
            blocked_in: String::new(),
            trouble: String::new(),
            is_held: false,
            health: Health::default(),
            waker: watch::Sender::new(()),
            heard: Instant::now(),
            granted: 0,
            errand: None,
            needs_recheck: false,
            stop: None,
            was_told_to_exit: false,
            watchpoints: BTreeMap::new(),
            views: VecDeque::new(),
            asked: None,
            captures: [(0, 0); 2],
            unplaced: Vec::new(),
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.presence, Presence::Running | Presence::Stopped)
    }

    /// Whether it seems frozen, or cut off.
    pub fn is_silent(&self) -> bool {
        self.process.is_extended && self.is_live() && self.heard.elapsed() > SILENT_AFTER
    }

    /// Whether it will get further with no other order, and with no help from its peers.
    pub(super) fn is_moving(&self, goal: Goal) -> bool {
        match self.presence {
            Presence::Running => self.blocked_in.is_empty() && !self.is_silent(),
            Presence::Stopped => !self.is_paused(goal),
            _ => false,
        }
    }

    /// Whether it waits for the user's next order.
    pub(super) fn is_paused(&self, goal: Goal) -> bool {
        let is_there = matches!(goal, Goal::Until(goal) if self.at >= goal);
        self.presence == Presence::Stopped && (self.is_held || is_there && self.errand.is_none())
    }

    pub fn wake(&self) {
        self.waker.send_replace(());
    }

    pub(super) fn stop_at(&mut self, status: Status) {
        (self.presence, self.heard, self.stop) = (Presence::Stopped, Instant::now(), None);
        (self.at, self.node) = (status.at, status.node);
        self.blocked_in.clear();
    }

    /// Takes in what it says as it listens, and returns whether that was news.
    pub(super) fn hear(&mut self, Status { at, node, collective, .. }: Status) -> bool {
        let was_silent = self.is_silent();
        self.heard = Instant::now();
        // It may have been overtaken by a WaitCMD.
        if self.presence == Presence::Stopped || at < self.at {
            return was_silent;
        }
        let blocked_in = if at == self.at { collective } else { String::new() };
        let has_news = was_silent || at != self.at || blocked_in != self.blocked_in;
        (self.at, self.node, self.blocked_in) = (at, node, blocked_in);
        has_news
    }

    pub(super) fn queue(&mut self, view: View) -> Result<(), String> {
        self.views.retain(|it| !matches!(&it.purpose, Purpose::Page(page) if page.is_closed()));
        if self.views.len() == limits::QUEUED_VIEWS {
            return Err(format!("{} requests are waiting for the rank", limits::QUEUED_VIEWS));
        }
        self.views.push_back(view);
        self.wake();
        Ok(())
    }

    pub(super) fn leave(&mut self, presence: Presence) {
        (self.presence, self.is_held, self.asked) = (presence, false, None);
        self.views.clear();
        self.blocked_in.clear();
        self.wake();
    }
}
