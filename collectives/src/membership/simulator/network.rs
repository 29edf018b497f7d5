//! The virtual clock, and the control channel as the transport builds it.
//!
//! Broadcasts are flooded over a ring with chords. Each link keeps its order but has delays of its
//! own, and a message to one rank may overtake or fall behind any other. A cut holds messages up
//! until it heals. A frozen rank forwards nothing. A death is the last word on each of its links.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use rankwise_transport::mesh::Departure;

use super::plan::{Cut, FOR_EVER, Plan, Sabotage, between, millis};
use crate::membership::notice::Notice;

/// How long a cut lasts before the hosts behind it count as silent.
const SILENCE: Duration = millis(20_000);

/// What the transport tells a rank.
#[derive(Clone, Debug)]
pub(super) enum Input {
    Notice(usize, u64, Notice),
    Departure(usize, Departure),
    Comeback(usize),
}

#[derive(Debug)]
enum Arrival {
    /// By its place among all broadcasts.
    Flooded(u32),
    Direct(Input),
}

#[derive(Debug)]
pub(super) enum Event {
    /// A link delivers its sender's log, up to this length.
    Transfer(usize, usize),
    /// From one rank to another.
    Deliver(usize, usize, Input),
    /// A rank finds the hosts behind a cut silent, or back.
    Presence(usize, usize),
    Heal(usize),
    Thaw(usize),
    /// A rank's thread runs, unless it has been given another time since.
    Run(usize),
}

#[derive(Debug)]
struct Link {
    from: usize,
    to: usize,
    delivered: usize,
    is_busy: bool,
}

#[derive(Debug, Default)]
struct Node {
    /// The broadcasts that it has made or forwarded, in order.
    log: Vec<u32>,
    has_seen: Vec<bool>,
    inbox: VecDeque<Arrival>,
    links: Vec<usize>,
    departed: BTreeMap<usize, Departure>,
    /// How its process ended.
    end: Option<Departure>,
}

pub(super) struct Network {
    pub(super) now: Duration,
    pub(super) random: Rng,
    /// By time, and then in the order of their making.
    events: BTreeMap<(Duration, u64), Event>,
    made: u64,
    latency: Duration,
    sabotage: Option<Sabotage>,
    broadcasts: Vec<Input>,
    nodes: Vec<Node>,
    links: Vec<Link>,
    /// With whether each still holds.
    cuts: Vec<(Cut, bool)>,
    held: Vec<Event>,
}

impl Cut {
    fn blocks(&self, from: usize, to: usize) -> bool {
        match (self.ranks.contains(&from), self.ranks.contains(&to)) {
            (true, false) => self.outward,
            (false, true) => self.inward,
            _ => false,
        }
    }
}

impl Network {
    pub(super) fn new(plan: &Plan, random: Rng) -> Self {
        let (now, events, made, broadcasts, links, cuts, held) = Default::default();
        let nodes = (0..plan.size).map(|_| Node::default()).collect();
        let Plan { size, latency, sabotage, .. } = *plan;
        let mut network = Self {
            now,
            random,
            events,
            made,
            latency,
            sabotage,
            broadcasts,
            nodes,
            links,
            cuts,
            held,
        };
        for step in [1, 2, 4, 16, 64, 256].into_iter().filter(|&step| step < size) {
            (0..size).for_each(|rank| network.connect(rank, (rank + step) % size));
        }
        network
    }

    pub(super) fn schedule(&mut self, delay: Duration, event: Event) {
        if delay < FOR_EVER {
            self.made += 1;
            self.events.insert((self.now + delay, self.made), event);
        }
    }

    /// Moves the clock to the next event.
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        Some(event)
    }

    pub(super) fn delay(&mut self) -> Duration {
        between(&mut self.random, self.latency / 64, self.latency)
    }

    pub(super) fn is_cut(&self, from: usize, to: usize) -> bool {
        self.cuts.iter().any(|(cut, holds)| *holds && cut.blocks(from, to))
    }

    pub(super) fn has_ended(&self, rank: usize) -> bool {
        self.nodes[rank].end.is_some()
    }

    fn is_linked(&self, from: usize, to: usize) -> bool {
        self.nodes[from].links.iter().any(|&link| self.links[link].to == to)
    }

    /// A new link repeats what was flooded before it.
    fn connect(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            if !self.is_linked(from, to) {
                self.nodes[from].links.push(self.links.len());
                self.links.push(Link { from, to, delivered: 0, is_busy: false });
                self.flush(from);
            }
        }
    }

    /// Starts what `rank` has logged on its way.
    pub(super) fn flush(&mut self, rank: usize) {
        let len = self.nodes[rank].log.len();
        for index in 0..self.nodes[rank].links.len() {
            let index = self.nodes[rank].links[index];
            let link = &mut self.links[index];
            if link.delivered < len && !std::mem::replace(&mut link.is_busy, true) {
                let delay = self.delay();
                self.schedule(delay, Event::Transfer(index, len));
            }
        }
    }

    pub(super) fn broadcast(&mut self, rank: usize, input: Input) {
        if self.sabotage == Some(Sabotage::LostCensus)
            && matches!(input, Input::Notice(0, _, Notice::Census { .. }))
        {
            return;
        }
        if self.sabotage == Some(Sabotage::LostStack)
            && matches!(input, Input::Notice(.., Notice::Stack(_)))
        {
            return;
        }
        let (node, index) = (&mut self.nodes[rank], self.broadcasts.len());
        self.broadcasts.push(input);
        node.has_seen.resize(index + 1, false);
        node.has_seen[index] = true;
        node.log.push(index as u32);
    }

    pub(super) fn send(&mut self, from: usize, to: usize, input: Input) {
        let how = self.nodes[from].departed.get(&to);
        if from != to && how.is_none_or(|how| *how == Departure::Silent) {
            let delay = self.delay();
            self.schedule(delay, Event::Deliver(from, to, input));
        }
    }

    /// Ends the process of `rank`.
    pub(super) fn end(&mut self, rank: usize, how: Departure) {
        self.broadcast(rank, Input::Departure(rank, how.clone()));
        self.flush(rank);
        self.nodes[rank].end = Some(how);
        (0..self.nodes.len()).for_each(|to| self.leak_death(rank, to));
    }

    /// Through a long cut, the proof of a death may get where its last words never will.
    fn leak_death(&mut self, rank: usize, to: usize) {
        if self.nodes[rank].end == Some(Departure::Died)
            && self.nodes[to].departed.get(&rank) == Some(&Departure::Silent)
            && self.random.bool()
        {
            let death = Arrival::Direct(Input::Departure(rank, Departure::Died));
            self.nodes[to].inbox.push_front(death);
        }
    }

    pub(super) fn cut(&mut self, cut: Cut) {
        let (index, length) = (self.cuts.len(), cut.length);
        self.cuts.push((cut, true));
        self.schedule(length, Event::Heal(index));
        if length > SILENCE {
            self.tell_presence(index, SILENCE);
            self.tell_presence(index, length);
        }
    }

    fn tell_presence(&mut self, cut: usize, after: Duration) {
        for rank in 0..self.nodes.len() {
            let delay = after + between(&mut self.random, millis(1), millis(2000));
            self.schedule(delay, Event::Presence(rank, cut));
        }
    }

    /// Does the network's part of an event, and returns the rank that may have something to receive.
    pub(super) fn handle(&mut self, event: Event) -> Option<usize> {
        match event {
            Event::Transfer(link, _) if self.is_cut(self.links[link].from, self.links[link].to) => {
                self.held.push(event);
            }
            Event::Deliver(from, to, _) if self.is_cut(from, to) => self.held.push(event),
            Event::Transfer(link, len) => return Some(self.transfer(link, len)),
            Event::Deliver(_, to, input) => {
                self.nodes[to].inbox.push_back(Arrival::Direct(input));
                return Some(to);
            }
            Event::Presence(rank, cut) => {
                let (cut, holds) = &self.cuts[cut];
                let is_lie = self.sabotage == Some(Sabotage::SilenceIsDeath);
                for other in (0..self.nodes.len()).filter(|&other| cut.blocks(other, rank)) {
                    self.nodes[rank].inbox.push_back(Arrival::Direct(match holds {
                        true if is_lie => Input::Departure(other, Departure::Died),
                        true => Input::Departure(other, Departure::Silent),
                        false => Input::Comeback(other),
                    }));
                }
                return Some(rank);
            }
            Event::Heal(cut) => {
                self.cuts[cut].1 = false;
                for event in std::mem::take(&mut self.held) {
                    let delay = self.delay();
                    self.schedule(delay, event);
                }
            }
            Event::Thaw(rank) | Event::Run(rank) => return Some(rank),
        }
        None
    }

    fn transfer(&mut self, link: usize, len: usize) -> usize {
        let Link { from, to, delivered, .. } = self.links[link];
        self.links[link] = Link { from, to, delivered: len, is_busy: false };
        let [sender, receiver] = self.nodes.get_disjoint_mut([from, to]).unwrap();
        receiver.has_seen.resize(self.broadcasts.len(), false);
        for &index in &sender.log[delivered..len] {
            if !std::mem::replace(&mut receiver.has_seen[index as usize], true) {
                receiver.inbox.push_back(Arrival::Flooded(index));
            }
        }
        self.flush(from);
        to
    }

    /// The next input for `rank`, which it has forwarded by then if it was a broadcast.
    pub(super) fn receive(&mut self, rank: usize) -> Option<Input> {
        loop {
            let node = &mut self.nodes[rank];
            let input = match node.inbox.pop_front()? {
                Arrival::Direct(input) => input,
                Arrival::Flooded(index) => {
                    node.log.push(index);
                    self.broadcasts[index as usize].clone()
                }
            };
            let (other, how) = match &input {
                Input::Notice(..) => return Some(input),
                Input::Departure(other, how) => (*other, Some(how.clone())),
                Input::Comeback(other) => (*other, None),
            };
            // Proof replaces a guess, and only silence is taken back.
            let is_news = match (node.departed.get(&other), &how) {
                (None, how) => how.is_some(),
                (Some(Departure::Silent), how) => *how != Some(Departure::Silent),
                (Some(Departure::Refused), Some(Departure::Died | Departure::Goodbye)) => true,
                _ => false,
            };
            if is_news {
                match how {
                    Some(how) => node.departed.insert(other, how),
                    None => node.departed.remove(&other),
                };
                self.close_ring(rank);
                self.leak_death(other, rank);
                return Some(input);
            }
        }
    }

    /// Keeps those who remain connected, however many go.
    fn close_ring(&mut self, rank: usize) {
        let size = self.nodes.len();
        let mut after = (1..size).map(|step| (rank + step) % size);
        match after.find(|other| !self.nodes[rank].departed.contains_key(other)) {
            Some(next) if self.has_ended(next) && !self.is_linked(next, rank) => {
                let delay = millis(1000) + self.delay();
                let refusal = Input::Departure(next, Departure::Refused);
                self.schedule(delay, Event::Deliver(next, rank, refusal));
            }
            Some(next) => self.connect(rank, next),
            None => {}
        }
    }
}
