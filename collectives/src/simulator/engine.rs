//! The execution model of steps, as a queue of timed events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::time::Duration;

use super::memory::{self, Memory, Value, mix};
use super::network::{Network, Pair, time_for};
use super::operation::{Buffers, Plan};
use super::outcome::{Failure, Report};
use super::simulation::Simulation;
use crate::Algorithm;
use crate::schedule::{self, Depth, Span, Step, Topology};

/// The steps that all ranks together hold. A rank that uses up its share emits its schedule again.
const HELD_STEPS: usize = 1 << 21;

/// Gives the steps of a rank to a sink.
type Schedule<'a> = &'a dyn Fn(usize, &mut dyn FnMut(Step));

pub(super) fn run(
    simulation: &Simulation,
    plan: &Plan,
    topology: &Topology,
    algorithm: Algorithm,
    schedule: Schedule,
) -> Result<Report, Failure> {
    let ranks: Vec<Rank> = (0..plan.ranks).map(|rank| Rank::new(plan.buffers(rank))).collect();
    let memory = |rank: usize| Memory::new(rank, &ranks[rank].buffers, simulation.elements());
    let checked =
        if simulation.check_results && simulation.compression.is_none() { plan.ranks } else { 0 };
    let mut engine = Engine {
        simulation,
        topology,
        depth: schedule::depth(&simulation.collective(plan, 0), topology),
        schedule,
        memories: (0..checked).map(memory).collect::<Result<_, _>>()?,
        ranks,
        network: Network::new(simulation.network, simulation.shared_memory, topology),
        channels: HashMap::new(),
        events: BinaryHeap::new(),
        now: Duration::ZERO,
        random: mix(simulation.seed),
        messages: 0,
    };
    (0..plan.ranks).for_each(|rank| engine.occupy(rank, Duration::ZERO));
    while let Some(Reverse((time, event))) = engine.events.pop() {
        engine.now = time;
        engine.handle(event)?;
    }
    engine.check_all_done()?;
    memory::check_outputs(plan, &engine.memories, algorithm == Algorithm::Pairwise)?;
    let [sent_bytes, received_bytes] = engine.network.host_bytes();
    Ok(Report {
        algorithm,
        time: engine.now,
        messages: engine.messages,
        sent_bytes,
        received_bytes,
        network_bytes_of_ranks: engine.ranks.iter().map(|it| it.network_bytes).collect(),
        digest: memory::digest(&engine.memories),
    })
}

/// A transfer is known by its step's number in its rank's schedule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Resume { rank: usize },
    Leaving { pair: Pair, number: usize },
    Sent { rank: usize, number: usize },
    Arrived { pair: Pair, number: usize },
}

struct Rank {
    buffers: Buffers,
    upcoming: VecDeque<Step>,
    issued: usize,
    /// The length of the schedule, once it has been emitted.
    total: usize,
    pending: Vec<(usize, Step)>,
    busy: bool,
    network_bytes: u64,
}

impl Rank {
    fn new(buffers: Buffers) -> Self {
        let (upcoming, pending) = (VecDeque::new(), Vec::new());
        Self {
            buffers,
            upcoming,
            issued: 0,
            total: usize::MAX,
            pending,
            busy: false,
            network_bytes: 0,
        }
    }
}

struct Message {
    number: usize,
    from: Span,
    values: Vec<Value>,
    /// Whether it left before it was asked for.
    buffered: bool,
    arrived: bool,
}

/// The transfers from one rank to another that have not been delivered.
#[derive(Default)]
struct Channel {
    messages: VecDeque<Message>,
    /// How many of `messages` are on their way or have arrived.
    started: usize,
    buffered_bytes: usize,
    receives: VecDeque<(usize, Span)>,
}

struct Engine<'a> {
    simulation: &'a Simulation,
    topology: &'a Topology,
    depth: Depth,
    schedule: Schedule<'a>,
    ranks: Vec<Rank>,
    /// Empty unless results are checked.
    memories: Vec<Memory>,
    network: Network<'a>,
    channels: HashMap<Pair, Channel>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    now: Duration,
    random: u64,
    messages: u64,
}

impl Engine<'_> {
    fn handle(&mut self, event: Event) -> Result<(), Failure> {
        match event {
            Event::Resume { rank } => {
                self.ranks[rank].busy = false;
                self.advance(rank)
            }
            Event::Leaving { pair, number } => {
                let &mut Message { from, buffered, .. } = self.message(pair, number);
                let (passed, arrival) = self.network.enter(self.now, pair, from.len);
                if !buffered {
                    self.events.push(Reverse((passed, Event::Sent { rank: pair.0, number })));
                }
                let arrival = arrival.saturating_add(self.delay());
                self.events.push(Reverse((arrival, Event::Arrived { pair, number })));
                Ok(())
            }
            Event::Sent { rank, number } => {
                self.ranks[rank].pending.retain(|pending| pending.0 != number);
                self.advance(rank)
            }
            Event::Arrived { pair, number } => {
                self.message(pair, number).arrived = true;
                self.serve(pair)?;
                self.advance(pair.1)
            }
        }
    }

    /// Issues steps until one has to wait.
    fn advance(&mut self, rank: usize) -> Result<(), Failure> {
        while !self.ranks[rank].busy {
            let Some(step) = self.peek(rank) else { break };
            let state = &mut self.ranks[rank];
            let is_transfer = matches!(step, Step::Send { .. } | Step::Receive { .. });
            if (is_transfer && state.pending.len() >= self.depth.window())
                || state.pending.iter().any(|(_, transfer)| step.conflicts_with(transfer))
            {
                break;
            }
            let number = state.issued;
            state.issued += 1;
            state.upcoming.pop_front();
            if is_transfer {
                state.pending.push((number, step));
            }
            self.issue(rank, number, step)?;
        }
        Ok(())
    }

    fn peek(&mut self, rank: usize) -> Option<Step> {
        let share = HELD_STEPS / self.ranks.len();
        let state = &mut self.ranks[rank];
        if state.upcoming.is_empty() && state.issued < state.total {
            state.total = 0;
            (self.schedule)(rank, &mut |step| {
                if (state.issued..state.issued + share).contains(&state.total) {
                    state.upcoming.push_back(step);
                }
                state.total += 1;
            });
        }
        state.upcoming.front().copied()
    }

    fn issue(&mut self, rank: usize, number: usize, step: Step) -> Result<(), Failure> {
        let bad = |problem| bad_step(rank, step, problem);
        memory::check_step(&step, &self.ranks[rank].buffers, self.simulation, self.depth)
            .map_err(bad)?;
        let mut busy = Duration::ZERO;
        match step {
            Step::Send { to: peer, .. } | Step::Receive { from: peer, .. }
                if peer == rank || peer >= self.ranks.len() =>
            {
                return Err(bad("its peer is not another rank"));
            }
            Step::Send { to, from } => {
                let message =
                    Message { number, from, values: Vec::new(), buffered: false, arrived: false };
                self.channels.entry((rank, to)).or_default().messages.push_back(message);
                self.messages += 1;
                self.serve((rank, to))?;
            }
            Step::Receive { from, into } => {
                self.channels.entry((from, rank)).or_default().receives.push_back((number, into));
                self.serve((from, rank))?;
            }
            _ => {
                // Finishing takes no time, as for a plain sum.
                let computed = step.reads().map_or(0, |span| span.len);
                busy = time_for(computed, self.simulation.memory_bytes_per_second);
                if let Some(memory) = self.memories.get_mut(rank) {
                    memory.compute(&step).map_err(bad)?;
                }
            }
        }
        if let Step::Send { to: peer, from: span } | Step::Receive { from: peer, into: span } = step
            && self.topology.host_of(peer) != self.topology.host_of(rank)
        {
            self.ranks[rank].network_bytes += span.len as u64;
            busy = time_for(span.len, self.simulation.socket_bytes_per_second);
        }
        if !busy.is_zero() || !self.simulation.max_delay.is_zero() {
            self.occupy(rank, busy);
        }
        Ok(())
    }

    /// Delivers the messages that have arrived and been asked for, and starts those that may leave.
    fn serve(&mut self, pair @ (sender, receiver): Pair) -> Result<(), Failure> {
        let channel = self.channels.entry(pair).or_default();
        while let Some(message) = channel.messages.front().filter(|message| message.arrived)
            && let Some((number, into)) = channel.receives.pop_front()
        {
            if message.from.len != into.len {
                let step = Step::Receive { from: sender, into };
                return Err(bad_step(receiver, step, "the matching send has another length"));
            }
            if let Some(memory) = self.memories.get_mut(receiver) {
                memory.write(into, &message.values);
            }
            self.ranks[receiver].pending.retain(|pending| pending.0 != number);
            channel.buffered_bytes -= if message.buffered { into.len } else { 0 };
            channel.messages.pop_front();
            channel.started -= 1;
        }

        while let Some(message) = channel.messages.get_mut(channel.started) {
            let Message { number, from, .. } = *message;
            if channel.started >= channel.receives.len() {
                // Strictly less, so that without a buffer even an empty message waits.
                if channel.buffered_bytes + from.len >= self.simulation.buffer_bytes {
                    break;
                }
                message.buffered = true;
                channel.buffered_bytes += from.len;
            }
            if let Some(memory) = self.memories.get(sender) {
                let bad = |problem| bad_step(sender, Step::Send { to: receiver, from }, problem);
                message.values = memory.read(from).map_err(bad)?;
            }
            let (start, end) = self.network.leave(self.now, pair, from.len);
            self.events.push(Reverse((start, Event::Leaving { pair, number })));
            if message.buffered {
                self.events.push(Reverse((end, Event::Sent { rank: sender, number })));
            }
            channel.started += 1;
        }
        if channel.messages.is_empty() && channel.receives.is_empty() {
            self.channels.remove(&pair);
        }
        Ok(())
    }

    fn message(&mut self, pair: Pair, number: usize) -> &mut Message {
        let messages = &mut self.channels.entry(pair).or_default().messages;
        let index = messages.partition_point(|message| message.number < number);
        &mut messages[index]
    }

    /// Keeps a rank from issuing steps for `time`, and a random delay.
    fn occupy(&mut self, rank: usize, time: Duration) {
        let until = self.now.saturating_add(time).saturating_add(self.delay());
        self.ranks[rank].busy = true;
        self.events.push(Reverse((until, Event::Resume { rank })));
    }

    /// Mostly short and sometimes long, so that some ranks run far ahead of others.
    fn delay(&mut self) -> Duration {
        self.random = self.random.wrapping_add(1);
        let bits = mix(self.random);
        (self.simulation.max_delay / 256 * (bits >> 56) as u32) / (1 << ((bits >> 32) % 12))
    }

    fn check_all_done(&self) -> Result<(), Failure> {
        let mut stuck =
            self.ranks.iter().enumerate().filter(|(_, state)| !state.pending.is_empty());
        if let Some((rank, state)) = stuck.next() {
            let waiting_for = format!("{:?}", state.pending[0].1);
            return Err(Failure::Deadlock { stuck: 1 + stuck.count(), rank, waiting_for });
        }
        // With no transfer pending, a channel can only hold messages that were buffered.
        match self.channels.iter().min_by_key(|(pair, _)| **pair) {
            Some((&(rank, to), channel)) => {
                let step = Step::Send { to, from: channel.messages[0].from };
                Err(bad_step(rank, step, "nobody receives it"))
            }
            None => Ok(()),
        }
    }
}

fn bad_step(rank: usize, step: Step, problem: &'static str) -> Failure {
    Failure::BadStep { rank, step: format!("{step:?}"), problem }
}
