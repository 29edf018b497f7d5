//! Runs a plan: each rank's control thread and program, one event at a time.

use std::time::{Duration, Instant};

use fastrand::Rng;
use rankwise_transport::mesh::Departure;

use super::checker::{Checker, Violation};
use super::network::{Event, Input, Network};
use super::plan::{Disruption, Plan, Sabotage, between, millis};
use super::program::{Next, Outside, Program};
use crate::membership::job::Output;
use crate::membership::notice::{Notice, Vote};

/// Whoever still waits after so many steps for each rank, or after this long, waits for ever.
const MAX_STEPS: usize = 100_000;
const MAX_TIME: Duration = Duration::from_secs(3600);

/// What ends a thread's sleep early.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Wake {
    Never,
    OnChange,
    OnInput,
}

struct Process {
    program: Program,
    /// When its thread runs next.
    due: Option<Duration>,
    wake: Wake,
    frozen_until: Duration,
}

pub(super) struct World {
    outside: Outside,
    /// `None` once it has ended.
    processes: Vec<Option<Process>>,
    steps: usize,
    is_traced: bool,
}

impl World {
    pub(super) fn new(plan: Plan, random: Rng, is_traced: bool) -> Self {
        let (network, checker) = (Network::new(&plan, random), Checker::new(&plan));
        let (start, (calls, to_wake)) = (Instant::now(), Default::default());
        let mut outside = Outside { plan, network, checker, start, calls, to_wake };
        let processes = (0..outside.plan.size).map(|rank| {
            let (program, zero) = (Program::new(rank, &outside), Duration::ZERO);
            outside.network.schedule(zero, Event::Run(rank));
            Some(Process { program, due: Some(zero), wake: Wake::Never, frozen_until: zero })
        });
        Self { processes: processes.collect(), outside, steps: 0, is_traced }
    }

    /// Returns what the ranks were told, and after how many steps.
    pub(super) fn run(mut self) -> Result<(Checker, usize), Violation> {
        while let Some(event) = self.outside.network.next_event()
            && self.steps < MAX_STEPS * self.processes.len()
            && self.outside.network.now < MAX_TIME
        {
            self.steps += 1;
            if matches!(event, Event::Heal(_)) {
                self.outside.to_wake.extend(0..self.processes.len());
            }
            if let Some(rank) = self.outside.network.handle(event) {
                self.serve(rank);
                self.run_thread(rank)?;
            }
            while let Some(rank) = self.outside.to_wake.pop() {
                self.wake(rank, Wake::OnChange);
            }
        }
        if let Some(rank) = (0..self.processes.len()).find(|&rank| self.running(rank).is_some()) {
            return Err(Violation::Stuck { rank });
        }
        self.outside.checker.check_blame(&self.outside.plan)?;
        Ok((self.outside.checker, self.steps))
    }

    fn trace(&self, rank: usize, what: &dyn std::fmt::Debug) {
        if self.is_traced {
            println!("{:>11.6} rank {rank}: {what:?}", self.outside.network.now.as_secs_f64());
        }
    }

    fn running(&mut self, rank: usize) -> Option<&mut Process> {
        self.processes[rank].as_mut().filter(|it| it.frozen_until <= self.outside.network.now)
    }

    /// The control thread.
    fn serve(&mut self, rank: usize) {
        let now = self.outside.now();
        while self.running(rank).is_some()
            && let Some(input) = self.outside.network.receive(rank)
        {
            self.trace(rank, &input);
            let membership = &mut self.running(rank).unwrap().program.membership;
            match input {
                Input::Notice(origin, id, notice) => {
                    membership.handle_notice(now, origin, id, notice)
                }
                Input::Departure(other, how) => membership.handle_departure(now, other, how),
                Input::Comeback(other) => membership.handle_comeback(other),
            }
            self.wake(rank, Wake::OnInput);
            self.dispatch(rank);
        }
        self.outside.network.flush(rank);
    }

    fn run_thread(&mut self, rank: usize) -> Result<(), Violation> {
        let now = self.outside.network.now;
        let is_due =
            |it: &&mut Process| it.frozen_until <= now && it.due.is_some_and(|due| due <= now);
        let Some(process) = self.processes[rank].as_mut().filter(is_due) else { return Ok(()) };
        let next = process.program.run(&mut self.outside)?;
        let (wake, sleep) = match next {
            Next::Work(time) => (Wake::Never, Some(time)),
            Next::Sleep(time) => (Wake::OnChange, Some(time)),
            Next::Poll(_) if self.outside.plan.sabotage == Some(Sabotage::NoTimers) => {
                (Wake::OnInput, None)
            }
            Next::Poll(until) => (Wake::OnInput, Some(until - self.outside.now())),
            Next::Inject(_) | Next::Exit(_) => (Wake::Never, Some(Duration::ZERO)),
        };
        (process.wake, process.due) = (wake, sleep.map(|sleep| now + sleep));
        sleep.inspect(|&sleep| self.outside.network.schedule(sleep, Event::Run(rank)));
        self.dispatch(rank);
        self.outside.network.flush(rank);
        match next {
            Next::Inject(disruption) => self.inject(rank, disruption),
            Next::Exit(how) => self.end(rank, how),
            _ => {}
        }
        Ok(())
    }

    /// A thread takes a moment to wake, in which more may happen.
    fn wake(&mut self, rank: usize, cause: Wake) {
        let Some(process) = self.processes[rank].as_mut().filter(|it| it.wake >= cause) else {
            return;
        };
        let network = &mut self.outside.network;
        let lag = between(&mut network.random, millis(1) / 16, millis(4));
        process.wake = Wake::Never;
        if process.due.is_none_or(|due| due > network.now + lag) {
            process.due = Some(network.now + lag);
            network.schedule(lag, Event::Run(rank));
        }
    }

    fn dispatch(&mut self, rank: usize) {
        let mut has_voted = false;
        while let Some(process) = &mut self.processes[rank]
            && let Some(output) = process.program.membership.poll_output()
        {
            let (to, id, notice) = match output {
                Output::Send(to, id, notice) => (Some(to), id, notice),
                Output::Broadcast(id, notice) => (None, id, notice),
                Output::Changed(key) if key == process.program.key => {
                    self.wake(rank, Wake::OnChange);
                    continue;
                }
                Output::StackWanted(id) => {
                    process.program.membership.share_stack(
                        self.outside.now(),
                        id,
                        rank.to_string(),
                    );
                    self.wake(rank, Wake::OnInput);
                    continue;
                }
                _ => continue,
            };
            self.trace(rank, &format_args!("sends to {to:?} in group {id}: {notice:?}"));
            has_voted |=
                matches!(&notice, Notice::Vote(vote) if !matches!(vote, Vote::Volunteer { .. }));
            let (id, notice) = Notice::decode(&notice.encode(id), self.processes.len()).unwrap();
            match to {
                Some(to) => self.outside.network.send(rank, to, Input::Notice(rank, id, notice)),
                None => self.outside.network.broadcast(rank, Input::Notice(rank, id, notice)),
            }
        }
        let Outside { plan, network, .. } = &mut self.outside;
        if has_voted && plan.vote_disruptions > 0 && network.random.usize(..plan.size) < 2 {
            plan.vote_disruptions -= 1;
            let disruption = plan.sudden_disruption(&mut network.random, rank);
            self.inject(rank, disruption);
        }
    }

    fn inject(&mut self, rank: usize, disruption: Disruption) {
        self.trace(rank, &disruption);
        let network = &mut self.outside.network;
        match (disruption, &mut self.processes[rank]) {
            (Disruption::Cut(cut), _) => network.cut(cut),
            (Disruption::Freeze(length), Some(process)) => {
                process.frozen_until = network.now + length;
                network.schedule(length, Event::Thaw(rank));
            }
            _ => self.end(rank, Departure::Died),
        }
    }

    fn end(&mut self, rank: usize, how: Departure) {
        if self.processes[rank].take().is_some() {
            self.outside.checker.outcomes[rank].has_ended = true;
            self.outside.network.end(rank, how);
            self.outside.to_wake.push((rank + 1) % self.processes.len());
        }
    }
}
