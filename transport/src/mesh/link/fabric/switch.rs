//! All of a rank's links on its one endpoint.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use mio::Waker;

use super::endpoint::Endpoint;
use super::line::Line;
use super::stream::Header;
use super::tether::{Greeting, Tether};
use crate::mesh::socket::Socket;
use crate::sys::host;

/// How many looks in a row must find nothing before a link's end counts. A provider may take in only
/// one part of a message at each.
const LAST_LOOKS: usize = 32;

#[derive(Debug)]
pub(super) struct Switch {
    endpoint: Endpoint,
    /// By the peer's rank.
    lanes: HashMap<usize, usize>,
    /// For each lane, its links by number.
    lines: Vec<HashMap<u64, Line>>,
    lane_of: HashMap<u64, usize>,
    /// The lanes that have something to take in or to post.
    due: BTreeSet<usize>,
    next_number: u64,
}

impl Switch {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        let (lanes, lines, lane_of, due) = Default::default();
        Self { endpoint, lanes, lines, lane_of, due, next_number: 0 }
    }

    /// Starts a link with the rank `peer`, and returns its number.
    pub(super) fn add(
        &mut self,
        peer: usize,
        socket: Arc<Socket>,
        waker: Arc<Waker>,
    ) -> io::Result<u64> {
        if !self.lanes.contains_key(&peer) {
            let lane = self.endpoint.add_lane(u64::from_le_bytes(host::random_bytes()?))?;
            self.lanes.insert(peer, lane);
            self.lines.push(HashMap::new());
        }
        let (lane, link) = (self.lanes[&peer], self.next_number);
        self.next_number += 1;
        let (provider, name) = (self.endpoint.info.provider(), self.endpoint.name.clone());
        let greeting = Greeting { provider, name, tag: self.endpoint.tag(lane), link };
        let tether = Tether::new(socket);
        tether.greet(&greeting);
        self.lines[lane].insert(link, Line::new(lane, tether, waker));
        self.lane_of.insert(link, lane);
        self.flush(lane);
        Ok(link)
    }

    pub(super) fn remove(&mut self, link: u64) {
        if let Some(lane) = self.lane_of.remove(&link) {
            self.lines[lane].remove(&link);
        }
    }

    pub(super) fn line(&mut self, link: u64) -> Option<(&mut Line, &mut Endpoint)> {
        Some((self.lines[*self.lane_of.get(&link)?].get_mut(&link)?, &mut self.endpoint))
    }

    /// Posts what a call on `link` has left to post.
    pub(super) fn flush_for(&mut self, link: u64) {
        if let Some(&lane) = self.lane_of.get(&link) {
            self.flush(lane);
        }
    }

    /// Lets the provider work, takes in what has come, and says whether anything completed.
    pub(super) fn progress(&mut self) -> bool {
        let Self { endpoint, lines, due, .. } = self;
        let outcome = endpoint.progress(|lane, outcome| {
            due.insert(lane);
            if let Err(error) = outcome {
                lines[lane].values_mut().for_each(|line| line.suspect(&error));
            }
        });
        if let Err(error) = &outcome {
            self.all_lines().for_each(|line| line.suspect(error));
        }
        let has_completed = outcome.unwrap_or(false);
        for lane in std::mem::take(&mut self.due) {
            while let Some(message) = self.endpoint.take(lane) {
                // One for a link that has been dropped is of no use to anybody.
                if let Some((header, bytes)) = Header::split(message)
                    && let Some(line) = self.lines[lane].get_mut(&header.link)
                {
                    line.accept(header, bytes);
                }
            }
            self.flush(lane);
            if has_completed {
                self.lines[lane].values_mut().for_each(Line::wake);
            }
        }
        has_completed
    }

    fn flush(&mut self, lane: usize) {
        let (endpoint, lines) = (&mut self.endpoint, &mut self.lines[lane]);
        if lines.values().all(Line::has_ended) {
            // The provider would go on dialling a peer that may be gone.
            endpoint.discard_unsent(lane);
        }
        lines.values_mut().for_each(|line| line.acknowledge(endpoint));
        match endpoint.post(lane) {
            Ok(true) => {}
            Ok(false) => _ = self.due.insert(lane),
            Err(error) => {
                endpoint.discard_unsent(lane);
                lines.values_mut().for_each(|line| line.suspect(&error));
            }
        }
    }

    /// Takes in what has come on a link's tether.
    pub(super) fn listen(&mut self, link: u64) {
        if let Some(Err(end)) = self.line(link).map(|(line, endpoint)| line.listen(endpoint)) {
            let mut quiet = 0;
            // The bound is for other peers' traffic, which need never pause.
            for _ in 0..LAST_LOOKS * LAST_LOOKS {
                quiet = if self.progress() { 0 } else { quiet + 1 };
                if quiet == LAST_LOOKS {
                    break;
                }
            }
            self.line(link).into_iter().for_each(|(line, _)| line.close(end.kind()));
        }
        self.flush_for(link);
    }

    /// Pings the peers of the links that have yet to open.
    pub(super) fn ping(&mut self) {
        let opening = self.all_lines().filter(|line| !line.is_open() && !line.has_ended());
        opening.for_each(|line| line.tether.ping());
    }

    pub(super) fn is_in_flight(&mut self) -> bool {
        self.all_lines().any(|line| line.is_in_flight())
    }

    pub(super) fn may_sleep(&mut self) -> bool {
        self.endpoint.may_sleep()
    }

    /// Closes the endpoint, and returns the links, whose tethers stay open.
    pub(super) fn into_lines(self) -> impl Sized {
        self.lines
    }

    fn all_lines(&mut self) -> impl Iterator<Item = &mut Line> {
        self.lines.iter_mut().flat_map(HashMap::values_mut)
    }
}
