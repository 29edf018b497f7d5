//! Every collective in every form, against the serial reference.
//!
//! `CONFORMANCE_SEED` picks other cases, and `CONFORMANCE_SCALE` multiplies their number.

mod arithmetic;
mod case;
mod devices;
mod player;
mod reference;

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use case::{Case, Kind, MAX_BYTES, OPERATIONS, cases, reductions};
use player::Player;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankwise_collectives::{Algorithm, Options, ProcessGroup, Transport};
use rankwise_devices::DeviceId;
use reference::{judge, scripts};

use crate::cluster::{self, in_parallel};
use crate::mirror::Placement;
use rankwise_harness::Job;

fn setting(name: &str) -> Option<u32> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn runner(cases: u32, seed: impl Hash) -> TestRunner {
    TestRunner::new(Config {
        cases: cases * setting("CONFORMANCE_SCALE").unwrap_or(1),
        rng_seed: RngSeed::Fixed(digest((setting("CONFORMANCE_SEED"), seed))),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })
}

/// A group of threads that plays one case after another.
struct Troupe {
    size: usize,
    options: Options,
    device: Option<DeviceId>,
    players: RefCell<Vec<Player>>,
}

impl Troupe {
    fn new(size: usize, options: Options, device: Option<DeviceId>) -> Self {
        Self { size, options, device, players: RefCell::default() }
    }

    fn play(&self, case: &Case) -> Result<(), String> {
        // A failed case may have ended the group, so only one that passes puts it back.
        let mut players = self.players.take();
        if players.is_empty() {
            let device = self.device;
            players = rankwise_collectives::testing::run(self.size, &self.options, |it| {
                Player::new(it, device)
            });
        }
        let scripts = scripts(case);
        let outputs =
            in_parallel(players.iter_mut().zip(&scripts), |(it, script)| it.play(case, script));
        let outputs = outputs.into_iter().collect::<Result<Vec<_>, _>>()?;
        for (rank, ours) in outputs.iter().enumerate() {
            if rank == 0 || case.kind != Kind::AllReduce {
                judge(case, rank, &scripts[rank], ours, players[rank].folds_in_rank_order())?;
            } else if *ours != outputs[0] {
                return Err(format!("ranks 0 and {rank} have different bits"));
            }
        }
        self.players.replace(players);
        Ok(())
    }

    fn check(&self, mut runner: TestRunner, cases: impl Strategy<Value = Case>) {
        if let Err(error) = runner.run(&cases, |case| self.play(&case).map_err(TestCaseError::fail))
        {
            panic!("{} ranks with {:?}: {error}", self.size, self.options);
        }
    }

    /// Plays `rounds` cases of every operation, and says whether NCCL carried them.
    fn conform(self, rounds: u32, seed: impl Hash + Copy) -> bool {
        let size = self.size;
        for (index, operation) in OPERATIONS.into_iter().enumerate() {
            self.check(
                runner(rounds, (seed, index)),
                cases(operation, size, reductions(), MAX_BYTES),
            );
        }
        // Every reduction at every size, taking turns among the operations that reduce.
        let reducing = OPERATIONS.into_iter().filter(|(kind, _)| kind.reduces()).cycle().skip(size);
        for (index, (reduction, operation)) in reductions().into_iter().zip(reducing).enumerate() {
            self.check(runner(1, (seed, index)), cases(operation, size, vec![reduction], 32 << 10));
        }
        let uses_nccl = self.players.borrow()[0].group.uses_nccl();
        in_parallel(self.players.take(), |player| player.group.close().unwrap());
        uses_nccl
    }
}

fn conform(transport: Transport, algorithm: Option<Algorithm>, reproducible: bool) {
    let mut options = cluster::options(transport);
    (options.algorithm, options.reproducible) = (algorithm, reproducible);
    let is_default = algorithm.is_none() && !reproducible;
    for size in 1..=9 {
        let seed = (transport == Transport::Tcp, algorithm, reproducible, size);
        Troupe::new(size, options.clone(), None).conform(if is_default { 8 } else { 2 }, seed);
    }
}

#[test]
fn over_tcp_in_the_clear() {
    let mut options = cluster::options(Transport::Tcp);
    options.encrypt = Some(false);
    for size in [2, 5] {
        Troupe::new(size, options.clone(), None).conform(4, ("clear", size));
    }
}

macro_rules! suites {
    ($($name:ident: $algorithm:expr, $reproducible:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn over_shared_memory() {
                conform(Transport::Auto, $algorithm, $reproducible);
            }

            #[test]
            fn over_tcp() {
                conform(Transport::Tcp, $algorithm, $reproducible);
            }
        }
    )*

        #[test]
        fn every_algorithm_has_a_suite() {
            let forced: [Option<Algorithm>; _] = [$($algorithm),*];
            assert!(forced.into_iter().flatten().eq(Algorithm::ALL.iter().copied()));
        }
    };
}

suites! {
    automatic: None, false;
    reproducible: None, true;
    tree: Some(Algorithm::Tree), false;
    halving: Some(Algorithm::Halving), false;
    ring: Some(Algorithm::Ring), false;
    pairwise: Some(Algorithm::Pairwise), false;
}

/// Two ranks have paths of their own, and are the only ones that have a core each on most machines.
#[test]
fn pairs_get_more_cases() {
    for transport in cluster::TRANSPORTS {
        let troupe = Troupe::new(2, cluster::options(transport), None);
        for (index, operation) in OPERATIONS.into_iter().enumerate() {
            troupe.check(runner(40, index), cases(operation, 2, reductions(), MAX_BYTES));
        }
    }
}

/// Plays `rounds` cases of every operation in each of a job's processes, and with `devices` every
/// reduction too. That gives each rank's device, and whether NCCL should carry the cases.
fn conform_in_processes(job: Job, rounds: usize, devices: Option<(Placement, bool)>) {
    let body = |me: &rankwise_harness::Rank| {
        let (size, device) = (me.size, devices.map(|(device, _)| device(me.rank)));
        let mut player = Player::new(ProcessGroup::from_env().unwrap(), device);
        let (mut runner, mut sums) = (runner(1, size), Vec::new());
        let any = OPERATIONS.repeat(rounds).into_iter().map(|it| (it, reductions(), MAX_BYTES));
        let reducing = OPERATIONS.into_iter().filter(|(kind, _)| kind.reduces()).cycle();
        let each =
            reducing.zip(reductions()).map(|(it, reduction)| (it, vec![reduction], 32 << 10));
        for (operation, reductions, most) in any.chain(each.filter(|_| device.is_some())) {
            let strategy = cases(operation, size, reductions, most);
            let case = strategy.new_tree(&mut runner).unwrap().current();
            let script = &scripts(&case)[me.rank];
            let judged = player.play(&case, script).and_then(|outputs| {
                if case.kind == Kind::AllReduce {
                    sums.push(digest(&outputs));
                }
                judge(&case, me.rank, script, &outputs, player.folds_in_rank_order())
            });
            judged.unwrap_or_else(|error| panic!("{error} in {case:?}"));
        }
        assert_eq!(player.group.uses_nccl(), devices.is_some_and(|(_, uses_nccl)| uses_nccl));
        player.group.close().unwrap();
        me.post(format!("sums-{}", me.rank), digest(sums));
    };
    job.run_and_check(body, |board| {
        (1..board.size)
            .for_each(|rank| assert_eq!(board.read(format!("sums-{rank}")), board.read("sums-0")));
    });
}

#[test]
fn in_real_processes() {
    for (size, rounds) in [(2, 6), (3, 3), (5, 2)] {
        conform_in_processes(Job::new(size), rounds, None);
    }
}
