//! Ranks that die, leave or disagree.

use std::time::Duration;

use rankwise_collectives::Cause;
use rankwise_elastic::Error;
use rankwise_harness::Job;
use rustix::process::{Signal, getpid, kill_process};

use crate::trainer::{Model, Point, Trainer, check_replicas, config};

#[test]
fn the_last_rank_finishes_what_five_began() {
    use Point::*;
    let deaths = [(BeforeBatch, 0), (BetweenGradients, 3), (AfterBatch, 3), (AfterStep, 9)];
    for micro_batch_size in [None, Some(3)] {
        Job::new(5).label(format!("{micro_batch_size:?}")).run_and_check(
            |rank| {
                let mut config = config();
                config.micro_batch_size = micro_batch_size;
                let mut trainer = Trainer::of(rank, 5, config, Model::new()).unwrap();
                rank.meet("formed", 0..5);
                let strike = |point, step| {
                    _ = (deaths.get(rank.rank) == Some(&(point, step))).then(|| rank.die())
                };
                trainer.run(10, strike).unwrap();
                trainer.finish_and_post(rank);
            },
            |board| check_replicas(board, &[4]),
        );
    }
}

/// The steps are nearly all collectives, so these deaths fall within them and within recoveries.
#[test]
fn deaths_at_any_moment_lose_and_repeat_nothing() {
    for seed in 0..4 {
        Job::new(7).label(seed).run_and_check(
            |rank| {
                let mut trainer = Trainer::of(rank, 7, config(), Model::new()).unwrap();
                rank.meet("formed", 0..7);
                let delay = fastrand::Rng::with_seed(seed * 7 + rank.rank as u64).u64(..60_000);
                let victims = [0, 2, 3, 6];
                std::thread::scope(|scope| {
                    if victims.contains(&rank.rank) {
                        scope.spawn(|| {
                            std::thread::sleep(Duration::from_micros(delay));
                            rank.die()
                        });
                    }
                    while trainer.job.size() > 3 {
                        trainer.step(|_, _| {}).unwrap();
                    }
                });
                trainer.run(trainer.job.step() + 2, |_, _| {}).unwrap();
                trainer.finish_and_post(rank);
            },
            |board| check_replicas(board, &[1, 4, 5]),
        );
    }
}

#[test]
fn sigterm_makes_a_rank_leave_once_its_step_is_complete() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 3, config(), Model::new()).unwrap();
            let mut batches = 0;
            let ended = trainer.run(8, |point, step| {
                batches += usize::from(point == Point::BeforeBatch && step <= 4);
                if (rank.rank, point, step) == (0, Point::BeforeBatch, 4) {
                    kill_process(getpid(), Signal::TERM).unwrap();
                    // Any thread may get the signal.
                    rankwise_harness::wait_until(|| {
                        std::fs::read_to_string("/proc/self/status")
                            .unwrap()
                            .contains("ShdPnd:\t0000000000000000")
                    });
                }
            });
            assert_eq!(batches, 5, "nothing was computed twice");
            match rank.rank {
                0 => assert!(matches!(ended, Err(Error::Left(5 | 6))), "{ended:?}"),
                _ => {
                    assert_eq!((ended.unwrap(), trainer.job.size()), ((), 2));
                    trainer.finish_and_post(rank);
                }
            }
        },
        |board| check_replicas(board, &[1, 2]),
    );
}

#[test]
fn a_rank_that_ends_early_or_panics_is_done_without() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 3, config(), Model::new()).unwrap();
            trainer.run([3, 8, 5][rank.rank], |_, _| {}).unwrap();
            match rank.rank {
                0 => drop(trainer.finish()),
                1 => trainer.finish_and_post(rank),
                _ => {
                    let fail = move || trainer.step(|_, _| panic!("out of memory"));
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(fail)).unwrap_err();
                }
            }
        },
        |board| check_replicas(board, &[1]),
    );
}

#[test]
fn ranks_that_disagree_all_fail() {
    Job::new(2).run(|rank| {
        let mut config = config();
        config.seed = rank.rank as u64;
        let error = Trainer::of(rank, 2, config, Model::new()).err().unwrap().to_string();
        // The first to see it ends the group.
        assert!(error.contains("seed=0") && error.contains("seed=1"), "{error}");
    });
    Job::new(2).run(|rank| {
        let mut trainer = Trainer::of(rank, 2, config(), Model::new()).unwrap();
        let ended = if rank.rank == 0 { trainer.job.barrier() } else { trainer.step(|_, _| {}) };
        let Err(Error::Group(error)) = ended else { panic!("{ended:?}") };
        assert_eq!(error.failure().unwrap().cause(), Cause::Mismatch);
        let files = error.failure().unwrap().calls().iter().map(|it| it.site.file());
        assert!(files.eq([file!(), &file!().replace("deaths", "trainer")]), "{error}");
    });
}
