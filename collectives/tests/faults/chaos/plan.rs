//! What a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use rankwise_collectives::{Algorithm, Cause, Options, Transport};

use crate::common::{LONG, TIMEOUT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    // These strike from another thread, after `Plan::delay`.
    Kill,
    Freeze,
    Abort,
    // These come at the first step from `Plan::step` on that suits them.
    Exit,
    Leave,
    Panic,
    Dawdle,
    Disagree,
    Poison,
}

impl Fault {
    pub fn cause(self) -> Cause {
        match self {
            Self::Kill | Self::Exit => Cause::Died,
            Self::Freeze => Cause::Unresponsive,
            Self::Abort | Self::Panic => Cause::Aborted,
            Self::Leave => Cause::Left,
            Self::Dawdle => Cause::Late,
            Self::Disagree => Cause::Mismatch,
            Self::Poison => Cause::NotFinite,
        }
    }

    pub fn spares_the_victim(self) -> bool {
        matches!(self, Self::Abort | Self::Disagree | Self::Poison)
    }
}

/// What a rank does once it has an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reaction {
    Exit,
    Close,
    Panic,
    Shrink,
}

#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    pub size: usize,
    pub fault: Fault,
    pub victim: usize,
    pub delay: Duration,
    pub step: usize,
    /// A part has up to `2^bits` elements.
    pub bits: u32,
    pub reactions: Vec<Reaction>,
    transports: Vec<Transport>,
    algorithm: Option<Algorithm>,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        use Fault::*;
        let random = &mut Rng::with_seed(seed);
        // Faults that show only at the deadline take a hundred times as long, so they are rarer.
        let faults = [
            Kill, Kill, Kill, Kill, Abort, Exit, Leave, Leave, Panic, Disagree, Disagree, Disagree,
            Poison, Freeze, Dawdle,
        ];
        let (fault, size) = (random.choice(faults).unwrap(), random.usize(2..=7));
        let may_shrink = fault != Dawdle && (fault, size) != (Freeze, 2);
        let shrinks = random.u8(..3) == 0 && may_shrink;
        let endings = [Reaction::Exit, Reaction::Close, Reaction::Panic];
        let reactions = (0..size)
            .map(|_| if shrinks { Reaction::Shrink } else { random.choice(endings).unwrap() });
        let reactions = reactions.collect();
        let tcp_in_four = random.choice([0, 0, 1, 4, 4]).unwrap();
        let transport =
            |_| if random.u8(..4) < tcp_in_four { Transport::Tcp } else { Transport::Auto };
        let transports = (0..size).map(transport).collect();
        let algorithm = ["tree", "halving", "ring", "pairwise"].get(random.usize(..12));
        let longest_delay = 1 << random.u32(8..18);
        Self {
            seed,
            size,
            fault,
            victim: random.usize(..size),
            delay: Duration::from_micros(random.u64(..longest_delay)),
            step: random.usize(..120),
            bits: random.choice([8, 14, 18]).unwrap(),
            reactions,
            transports,
            algorithm: algorithm.map(|name| name.parse().unwrap()),
        }
    }

    pub fn options(&self, rank: usize) -> Options {
        let mut options = Options::default();
        // Any other fault that waited for the deadline would count as a hang.
        let needs_deadline = matches!(self.fault, Fault::Freeze | Fault::Dawdle);
        options.timeout = if needs_deadline { TIMEOUT } else { LONG };
        options.transport = self.transports[rank];
        // A token has TCP encrypted.
        options.token = (!self.seed.is_multiple_of(3)).then(|| "sesame".into());
        options.algorithm = self.algorithm;
        options.check_finite = self.fault == Fault::Poison;
        crate::fabric::substitute(&mut options);
        options
    }
}
