//! The job's side of debugging: it connects, and at each stop does what the server says.
//!
//! Nothing that the server does or fails to do is an error, except that it may end the job.

mod attachment;
mod held;
mod lease;
mod modules;
mod outline;
mod progress;
pub(crate) mod protocol;
mod reports;
#[cfg(test)]
mod tests;
mod watchpoints;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rankwise_collectives::{self as collectives, Brake, warn};
use rankwise_watch::Error;
use rankwise_watch::inspect::Membership;

pub(crate) use self::attachment::Attachment;
use self::held::{Graph, Held};
use self::lease::Lease;
use self::outline::Dialect;
pub(crate) use self::outline::Entry;
use self::protocol::{Command, Remote, Until};
use self::reports::Reports;
use self::watchpoints::{Hit, Observed, Watchpoints};
use crate::options::Options;
use crate::sync::lock;

/// After this many failed or empty waits in a row, the job goes on alone, or slows down.
const RETRIES: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The rest of a failure's text is in the job's own output.
const MAX_FAILURE_CHARS: usize = 4096;
const INTERRUPTED: &str = "it was interrupted";

enum State {
    Unopened,
    Open(Box<Remote>),
    Closed,
}

/// What only the running thread knows of a graph.
#[derive(Default)]
struct Track {
    seen: Vec<Observed>,
    /// The nodes that its session has been asked to keep out of fusions.
    split: HashSet<usize>,
    reports: Reports,
    /// Its session or probe has been dropped.
    is_free: bool,
}

pub(crate) struct Client {
    address: String,
    options: Options,
    member: Membership,
    state: State,
    held: Arc<Mutex<Held>>,
    tracks: Vec<Track>,
    watchpoints: Watchpoints,
    until: Until,
    has_stopped: bool,
    failure: String,
    /// A forked child has no thread that drives the link.
    pid: u32,
}

impl Client {
    pub fn new(address: String, options: &Options) -> Self {
        Self {
            address,
            options: options.clone(),
            member: Membership::default(),
            state: State::Unopened,
            held: Arc::default(),
            tracks: Vec::new(),
            watchpoints: Watchpoints::default(),
            until: Until::EndOfStep,
            has_stopped: false,
            failure: String::new(),
            pid: std::process::id(),
        }
    }

    /// Whether there is still a server to work for.
    fn is_open(&mut self) -> Result<bool, Error> {
        if lock(&self.held).is_ended {
            self.member.brake.iter().for_each(|brake| brake.ask_to_end(Error::Ended.to_string()));
            return Err(Error::Ended);
        }
        if let State::Open(server) = &self.state
            && let Some(loss) = server.loss()
        {
            self.leave(&loss);
        }
        Ok(matches!(self.state, State::Open(_)))
    }

    fn leave(&mut self, reason: &str) {
        let (address, rank) = (&self.address, self.member.rank);
        warn(format_args!("rank {rank} goes on without the debugger at {address}: {reason}"));
        if let State::Open(server) = std::mem::replace(&mut self.state, State::Closed) {
            server.close();
        }
        self.watchpoints = Watchpoints::default();
        lock(&self.held).graphs.iter_mut().for_each(Graph::forget);
    }

    /// The probe has another group, whose deadlines a pause must stop. The server knows the rank
    /// by the number with which it attached.
    pub fn regrouped(&mut self, member: &Membership) {
        if matches!(self.state, State::Unopened) {
            self.member = member.clone();
        }
        self.member.brake.clone_from(&member.brake);
        lock(&self.held).brake.clone_from(&member.brake);
    }

    /// Whether a server may still look, or has ended the job.
    pub fn is_attached(&self) -> bool {
        !matches!(self.state, State::Closed) || lock(&self.held).is_ended
    }

    pub fn note_failure(&mut self, failure: Option<&str>) {
        self.failure = failure.unwrap_or_default().chars().take(MAX_FAILURE_CHARS).collect();
    }

    /// Connects, the first time. Returns whether it has just done so.
    fn open(&mut self) -> bool {
        if !matches!(self.state, State::Unopened) {
            return false;
        }
        self.greet().inspect_err(|reason| self.leave(reason)).is_ok()
    }

    fn greet(&mut self) -> Result<(), String> {
        let mut lease = Lease::new(&self.member.brake);
        let mut server = Remote::connect(&self.address, &self.options, &mut || lease.renew())?;
        let greeted = server.greet(&self.member, &self.held, &mut || lease.renew());
        self.state = State::Open(Box::new(server.clone()));
        greeted?;
        lock(&self.held).dialect = server.dialect;
        if server.dialect == Dialect::Extended {
            let held = self.held.clone();
            let listener = thread::Builder::new().name("rankwise-listen".into());
            listener.spawn(move || listen(server, &held)).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Sends the graphs that are new, or have grown.
    fn send_graphs(&mut self) {
        let mut held = lock(&self.held);
        let (dialect, mut graphs) = (held.dialect, Vec::new());
        for Graph { outline, .. } in &mut held.graphs {
            if std::mem::take(&mut outline.has_changed) {
                outline.name_new(dialect);
                graphs.push(protocol::encode(outline, dialect));
            }
        }
        if !graphs.is_empty() {
            self.watchpoints.resolve(&held);
            drop(held);
            let mut lease = Lease::new(&self.member.brake);
            self.send("its graph", |server| server.send_graphs(graphs, &mut || lease.renew()));
        }
    }

    fn send(&self, what: &str, call: impl FnOnce(&Remote) -> Result<(), String>) {
        if let State::Open(server) = &self.state
            && let Err(reason) = call(server)
        {
            warn(format_args!("the job could not send {what} to the debugger: {reason}"));
        }
    }

    /// Reports the hits, and serves the debugger until it says to go on.
    fn stop(&mut self, hits: Vec<Hit>) -> Result<(), Error> {
        if !std::mem::replace(&mut self.has_stopped, true) && self.member.rank == 0 {
            warn(format_args!("the job waits for the debugger at {} to say run", self.address));
        }
        self.send_graphs();
        let mut lease = Lease::new(&self.member.brake);
        self.report(hits, &mut lease);
        let (mut failures, mut idle) = (0, 0);
        while self.is_open()? {
            let State::Open(server) = &mut self.state else { break };
            // Dropped before asking: a new stop may overtake the answer, and must not be lost.
            lock(&self.held).stop_at = None;
            lease.renew();
            let mut interrupt = self.options.interrupt.map(|is_due| (is_due, server.clone()));
            let command = server.wait(&self.held, &mut || {
                lease.renew();
                if let Some((_, server)) = interrupt.take_if(|(is_due, _)| is_due()) {
                    server.say_goodbye(&self.held, INTERRUPTED.into());
                    server.close();
                }
            });
            if interrupt.is_none() && self.options.interrupt.is_some() {
                self.leave(INTERRUPTED);
                break;
            }
            failures = if command.is_ok() { 0 } else { failures + 1 };
            idle = if matches!(command, Ok(Some(_))) { 0 } else { idle + 1 };
            match command {
                Ok(Some(Command::Run { until, stop_at })) => {
                    let mut held = lock(&self.held);
                    (self.until, held.stop_at) = (until, stop_at.or(held.stop_at));
                    break;
                }
                Ok(Some(Command::Recheck)) => {
                    let hits = self.recheck();
                    self.report(hits, &mut lease);
                }
                Ok(Some(Command::Watch { id, condition, nodes, scopes })) => {
                    self.watchpoints.set(id, condition, nodes, scopes, &lock(&self.held));
                }
                Ok(Some(Command::Unwatch(id))) => self.watchpoints.remove(id),
                Ok(Some(Command::View(view))) => {
                    self.send("a tensor", |it| it.answer(&view, &self.held, &mut || lease.renew()));
                }
                Ok(Some(Command::Exit)) => lock(&self.held).is_ended = true,
                Ok(Some(Command::NewSession)) => self.leave("it has started a new session"),
                Err(reason) if failures > RETRIES => self.leave(&reason),
                Err(reason) => {
                    if failures == 1 {
                        warn(format_args!(
                            "the job could not get the debugger's command: {reason}"
                        ));
                    }
                    thread::sleep(RETRY_PAUSE);
                }
                Ok(_) if idle > RETRIES => thread::sleep(RETRY_PAUSE),
                Ok(_) => {}
            }
        }
        Ok(())
    }

    fn report(&self, mut hits: Vec<Hit>, lease: &mut Lease) {
        if !hits.is_empty() {
            hits.sort_by_key(|hit| hit.at.order);
            self.send("its hits", |server| server.send_hits(&hits, &mut || lease.renew()));
        }
    }

    /// Tells the server how the rank has ended, and leaves it.
    pub fn say_goodbye(&mut self) {
        let (State::Open(server), true) = (&self.state, self.pid == std::process::id()) else {
            return;
        };
        let status = self.member.brake.as_ref().and_then(Brake::status);
        let has_failed = status.is_some_and(|it| it.state == collectives::State::Failed);
        let failure = match self.failure.clone() {
            _ if thread::panicking() => "it panicked".into(),
            none if none.is_empty() && has_failed => "its group has failed".into(),
            failure => failure,
        };
        server.say_goodbye(&self.held, failure);
        server.close();
        self.state = State::Closed;
    }

    fn recheck(&mut self) -> Vec<Hit> {
        let (held, mut hits) = (lock(&self.held), Vec::new());
        self.watchpoints.forget_hits();
        for (graph, track) in self.tracks.iter().enumerate() {
            self.watchpoints.check(&held, graph, &track.seen, &[], &mut hits);
        }
        hits
    }
}

/// Serves what can't wait until the rank stops, as it may be blocked in a collective.
fn listen(mut server: Remote, held: &Mutex<Held>) {
    while server.loss().is_none() {
        let start = Instant::now();
        match server.listen(held) {
            Ok(Some(Command::StopAt(stop))) => lock(held).stop_at = Some(stop),
            Ok(Some(Command::View(view))) => {
                if let Err(reason) = server.answer(&view, held, &mut || ()) {
                    log::warn!("the job could not send a tensor to the debugger: {reason}");
                }
            }
            Ok(Some(Command::Exit)) => return lock(held).is_ended = true,
            _ => thread::sleep(RETRY_PAUSE.saturating_sub(start.elapsed())),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.say_goodbye();
    }
}
