//! What a seed does to a job. It keeps to the faults that a job is promised to survive.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::lab::network::Shape;

pub const FAULTS_A_SEED: usize = 20;
const MAX_PROCESSES: usize = 7;
/// A rank that doesn't answer is blamed so long after the deadline.
const CENSUS: Duration = Duration::from_secs(1);
/// Kernels have given up on a host by then.
const LONG_OUTAGE: Duration = Duration::from_secs(25);

/// Processes are numbered in the order in which they start.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Kill(usize),
    Terminate(usize),
    /// For a time, or else until the burst's end.
    Freeze(usize, Option<Duration>),
    /// On this host.
    Join(usize),
    /// Parts these hosts, the first or the last ones, from the others until the burst's end.
    Cut(Range<usize>),
}

#[derive(Clone, Copy, Debug)]
pub enum Wait {
    For(Duration),
    /// Until a member saves its state for a newcomer, and then for this time.
    Transfer(Duration),
    /// Until the job has gone on.
    Progress,
}

/// Faults that overlap. Before and after, every living process is a member.
#[derive(Clone, Debug)]
pub struct Burst {
    pub faults: Vec<(Wait, Fault)>,
    /// Before frozen processes thaw and the network heals.
    pub hold: Wait,
}

#[derive(Debug)]
pub struct Plan {
    pub founders: Shape,
    pub transport: &'static str,
    pub samples: usize,
    /// More arguments for `probe train`.
    pub program: Vec<&'static str>,
    pub local_steps: Option<u64>,
    pub timeout: Duration,
    pub bursts: Vec<Burst>,
}

/// What a burst has done to a process.
#[derive(Clone, Copy, Debug, Default)]
struct Fate {
    number: usize,
    host: usize,
    is_new: bool,
    is_lost: bool,
    /// Frozen or cut off. It may have been left out, and counts towards a majority even if it dies.
    is_silent: bool,
}

impl Fate {
    fn is_sound(&self) -> bool {
        !(self.is_new || self.is_lost || self.is_silent)
    }
}

#[derive(Clone, Debug)]
struct Cast {
    processes: Vec<Fate>,
    started: usize,
    is_cut: bool,
}

impl Cast {
    fn count(&self, is_counted: impl Fn(&Fate) -> bool) -> usize {
        self.processes.iter().filter(|it| is_counted(it)).count()
    }

    fn has_majority(&self) -> bool {
        self.count(Fate::is_sound) > self.count(|it| it.is_silent)
    }

    /// A member lives, and a majority is there or will come back.
    fn can_survive(&self) -> bool {
        let may_be_missed = |it: &Fate| it.is_lost && (it.is_silent || self.is_cut);
        self.count(Fate::is_sound) > 0 && (self.has_majority() || self.count(may_be_missed) == 0)
    }

    fn after(&self, fault: &Fault) -> Self {
        let mut next = self.clone();
        for it in &mut next.processes {
            match fault {
                Fault::Kill(number) | Fault::Terminate(number) => {
                    it.is_lost |= it.number == *number
                }
                Fault::Freeze(number, _) => it.is_silent |= it.number == *number,
                Fault::Cut(hosts) => it.is_silent |= hosts.contains(&it.host),
                Fault::Join(_) => {}
            }
        }
        next.is_cut |= matches!(fault, Fault::Cut(_));
        if let &Fault::Join(host) = fault {
            next.processes.push(Fate {
                number: next.started,
                host,
                is_new: true,
                ..Fate::default()
            });
            next.started += 1;
        }
        next
    }
}

fn up_to(rng: &mut Rng, limit: Duration) -> Duration {
    limit.mul_f64(rng.f64())
}

impl Plan {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let shapes: [Shape; 4] = [&[4], &[2, 2, 1], &[4], &[1, 1, 1, 1]];
        let options = ["--ballast=13000000", "--all-reduce", "--micro-batch-size=4"];
        let mut plan = Self {
            founders: shapes[seed as usize % 4],
            transport: if seed % 4 == 2 { "tcp" } else { "auto" },
            samples: if rng.bool() { 100 } else { 40_000 },
            program: options.into_iter().filter(|_| rng.bool()).collect(),
            local_steps: None,
            timeout: Duration::from_secs(1),
            bursts: Vec::new(),
        };
        let hosts = plan.founders.iter().enumerate().flat_map(|(host, &count)| vec![host; count]);
        let founder = |(number, host)| Fate { number, host, ..Fate::default() };
        let mut processes = Vec::from_iter(hosts.enumerate().map(founder));
        let (mut started, mut left) = (processes.len(), FAULTS_A_SEED);
        while left > 0 {
            let count = rng.usize(1..=4).min(left);
            let (burst, cast) = plan.burst(rng, Cast { processes, started, is_cut: false }, count);
            let living = cast.processes.into_iter().filter(|it| !it.is_lost);
            processes = living.map(|it| founder((it.number, it.host))).collect();
            (started, left) = (cast.started, left - burst.faults.len());
            plan.bursts.push(burst);
        }
        plan
    }

    fn burst(&self, rng: &mut Rng, mut cast: Cast, count: usize) -> (Burst, Cast) {
        let (mut faults, mut cut) = (Vec::<(Wait, Fault)>::new(), 0..0);
        let deadline = self.timeout + CENSUS;
        let is_lasting =
            |it: &(Wait, Fault)| matches!(it.1, Fault::Freeze(_, None) | Fault::Cut(_));
        for _ in 0..count {
            let candidates = std::iter::repeat_with(|| self.fault(rng, &cast)).take(100);
            let Some(fault) = candidates.flatten().find(|it| cast.after(it).can_survive()) else {
                break;
            };
            let scale = Duration::from_micros(300 << rng.u32(0..10));
            let wait = match faults.last() {
                Some((_, Fault::Join(_))) if !cast.is_cut && rng.u8(0..3) > 0 => {
                    Wait::Transfer(up_to(rng, scale))
                }
                Some(last) if is_lasting(last) && rng.bool() => {
                    Wait::For(deadline.mul_f64(0.95) + up_to(rng, scale))
                }
                _ => Wait::For(up_to(rng, scale)),
            };
            cast = cast.after(&fault);
            if let Fault::Cut(hosts) = &fault {
                cut = hosts.clone();
            }
            // That includes one that starts behind the cut.
            cast.processes.iter_mut().for_each(|it| it.is_silent |= cut.contains(&it.host));
            faults.push((wait, fault));
        }
        let hold = match rng.u8(0..12) {
            _ if !faults.iter().any(is_lasting) => Wait::For(Duration::ZERO),
            0 if cast.is_cut => Wait::For(LONG_OUTAGE),
            0..6 if cast.has_majority() => Wait::Progress,
            _ => Wait::For(up_to(rng, 2 * deadline)),
        };
        (Burst { faults, hold }, cast)
    }

    fn fault(&self, rng: &mut Rng, cast: &Cast) -> Option<Fault> {
        let living = Vec::from_iter(cast.processes.iter().filter(|it| !it.is_lost));
        // Rank 0, which is mostly the oldest process, has the most to do.
        let victim = living[if rng.u8(0..4) == 0 { 0 } else { rng.usize(..living.len()) }].number;
        let hosts = self.founders.len();
        if rng.usize(1..MAX_PROCESSES) >= living.len() && rng.u8(0..4) > 0 {
            let is_safe = !cast.is_cut || cast.count(|it| it.is_lost) == 0;
            return is_safe.then(|| Fault::Join(rng.usize(..hosts)));
        }
        match rng.u8(0..16) {
            0..4 => Some(Fault::Kill(victim)),
            4..6 => Some(Fault::Terminate(victim)),
            6 => Some(Fault::Freeze(victim, Some(up_to(rng, self.timeout)))),
            7..9 => Some(Fault::Freeze(victim, None)),
            _ if hosts == 1 || cast.is_cut => None,
            _ => {
                let border = rng.usize(1..hosts);
                Some(Fault::Cut(if rng.bool() { 0..border } else { border..hosts }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_has_its_number_of_faults() {
        for seed in 0..200 {
            let counts = Plan::random(seed).bursts.into_iter().map(|it| it.faults.len());
            assert_eq!(counts.sum::<usize>(), FAULTS_A_SEED);
        }
    }
}
