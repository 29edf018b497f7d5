//! Local steps, and the outer steps beside them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rankwise_collectives::ReduceOp;
use rankwise_elastic::{Compression, Config, Elastic, Error};
use rankwise_harness::{Job, wait_until};

use crate::bowl::{Bowl, WEIGHTS, distance, has_checkpoint, point};
use crate::trainer::{BATCH, Model, SAMPLES, Trainer, check_replicas, config, group_of_one};

const PERIOD: u64 = 4;

fn local(merge_after: u64) -> Config {
    let mut config = config();
    (config.local_steps, config.merge_after) = (Some(PERIOD), Some(merge_after));
    (config.shuffle, config.outer_lr, config.outer_momentum) = (false, 0.7, 0.5);
    config
}

fn compressed(merge_after: u64) -> Config {
    let mut config = local(merge_after);
    config.compress = Some(Compression::Int8);
    config
}

/// One weight of an undisturbed job, whose ranks have so many samples in a step.
fn by_the_book(at: usize, shares: &[usize], merge_after: u64, steps: u64) -> f32 {
    let (mut shared, mut momentum) = (0.0, 0.0);
    // Each rank's weight, and its progress since it last gave that.
    let mut ranks = vec![(0.0, 0.0); shares.len()];
    let take_mean = |ranks: &mut [(f32, f32)]| {
        let weighted = ranks.iter_mut().zip(shares);
        weighted.map(|(it, &n)| std::mem::take(&mut it.1) * n as f32 / BATCH as f32).sum::<f32>()
    };
    let mut merge_at = None;
    for step in 0..steps {
        let merge = |ranks: &mut [(f32, f32)], shared, merge_at| {
            let due = ranks.iter_mut().filter(|_| merge_at == Some(step));
            due.for_each(|(weight, progress)| *weight = shared + *progress);
        };
        merge(&mut ranks, shared, merge_at);
        if step > 0 && step % PERIOD == 0 {
            let mean = take_mean(&mut ranks);
            momentum = 0.5 * momentum + mean;
            shared += 0.7 * (mean + 0.5 * momentum);
            merge_at = Some(step + merge_after);
            merge(&mut ranks, shared, merge_at);
        }
        let mut samples = (step as usize * BATCH..).map(|it| point(it % SAMPLES, at));
        for ((weight, progress), &share) in ranks.iter_mut().zip(shares) {
            let change = 0.1 * (samples.by_ref().take(share).sum::<f32>() / share as f32 - *weight);
            (*weight, *progress) = (*weight + change, *progress + change);
        }
    }
    shared + take_mean(&mut ranks)
}

fn expected(shares: &[usize], merge_after: u64, steps: u64) -> Vec<f32> {
    (0..WEIGHTS).map(|at| by_the_book(at, shares, merge_after, steps)).collect()
}

/// Whether the weights are near the mean of all samples' points.
fn has_converged(weights: &[f32]) -> bool {
    let mean = |at| (0..SAMPLES).map(|it| point(it, at)).sum::<f32>() / SAMPLES as f32;
    distance(weights, &Vec::from_iter((0..WEIGHTS).map(mean))) < 0.2
}

#[test]
fn the_result_is_that_of_the_method_whenever_the_program_calls_collectives() {
    Job::new(3).run_and_check(
        |rank| {
            let mut all = Vec::new();
            for (merge_after, steps) in [(0, 12), (2, 13), (PERIOD, 18)] {
                let [quiet, talking] = [false, true].map(|talks| {
                    let name = format!("{merge_after}-{talks}");
                    let mut bowl = Bowl::of(rank, &name, 3, local(merge_after));
                    while bowl.job.step() < steps {
                        let mut count = [bowl.step().unwrap().len() as u64];
                        if talks {
                            bowl.job.all_reduce(&mut count, ReduceOp::Sum).unwrap();
                            assert_eq!(count, [BATCH as u64]);
                        }
                    }
                    bowl.finish()
                });
                assert_eq!(quiet, talking);
                assert!(distance(&quiet, &expected(&[6, 5, 5], merge_after, steps)) < 1e-5);
                all.push(quiet);
            }
            rank.post(format!("model-{}", rank.rank), format!("{all:?}"));
        },
        |board| check_replicas(board, &[0, 1, 2]),
    );
}

#[test]
fn local_steps_wait_for_nobody() {
    Job::new(2).run(|rank| {
        let mut bowl = Bowl::of(rank, "job", 2, compressed(3));
        if rank.rank == 0 {
            rank.wait_until_frozen(1);
            bowl.run(PERIOD + 3).unwrap();
            rank.thaw(1);
        } else {
            rank.freeze();
        }
        bowl.run(10).unwrap();
        assert!(distance(&bowl.finish(), &expected(&[8, 8], 3, 10)) < 0.05);
    });
}

/// Steps take next to no time, so these deaths fall within outer steps and recoveries.
#[test]
fn deaths_at_any_moment_leave_the_others_with_the_same_weights() {
    for seed in 0..3 {
        Job::new(6).label(seed).run_and_check(
            |rank| {
                let mut bowl = Bowl::of(rank, "job", 6, compressed(seed * 2));
                let delay = fastrand::Rng::with_seed(seed * 6 + rank.rank as u64).u64(..150_000);
                std::thread::scope(|scope| {
                    if [0, 2, 3].contains(&rank.rank) {
                        scope.spawn(|| {
                            std::thread::sleep(Duration::from_micros(delay));
                            rank.die()
                        });
                    }
                    let mut members = [6u32];
                    while members[0] > 3 {
                        bowl.run(bowl.job.step() + 11).unwrap();
                        let (mut root, own) = ([rank.rank as u64], bowl.job.rank());
                        match bowl.job.broadcast(&mut root, 0) {
                            Ok(()) => assert_eq!(root[0] == rank.rank as u64, own == 0),
                            Err(error) => assert!(matches!(error, Error::RootLost(0)), "{error}"),
                        }
                        members = [1];
                        bowl.job.all_reduce(&mut members, ReduceOp::Sum).unwrap();
                    }
                });
                bowl.run(bowl.job.step() + 40).unwrap();
                assert!(has_converged(&bowl.finish_and_post(rank)));
            },
            |board| check_replicas(board, &[1, 4, 5]),
        );
    }
}

#[test]
fn a_death_loses_only_the_dead_ranks_progress() {
    Job::new(2).run(|rank| {
        let mut bowl = Bowl::of(rank, "job", 2, local(2));
        bowl.run(3).unwrap();
        rank.meet("trained", 0..2);
        if rank.rank == 0 {
            rank.die();
        }
        let own = bowl.weights.clone();
        assert_eq!(bowl.finish(), own);
    });
}

/// Trains until `size` ranks have had samples in one step, and then until the weights have settled.
fn train_until_whole(bowl: &mut Bowl, size: u32) {
    let mut working = [0];
    while working != [size] {
        working = [u32::from(!bowl.step().unwrap().is_empty())];
        match bowl.job.all_reduce(&mut working, ReduceOp::Sum) {
            Ok(()) | Err(Error::Outside) => std::thread::sleep(Duration::from_millis(1)),
            Err(error) => panic!("{error}"),
        }
    }
    bowl.run(bowl.job.step() + 41).unwrap();
}

#[test]
fn a_newcomer_enters_at_an_outer_step_and_a_rank_leaves_at_one() {
    Job::new(3).run_and_check(
        |rank| {
            let mut bowl = Bowl::of(rank, "job", 2, compressed(2));
            if rank.rank == 2 {
                assert!(bowl.job.step() > 0 && bowl.job.step().is_multiple_of(PERIOD));
            }
            train_until_whole(&mut bowl, 3);
            let end = bowl.job.step() + 3 * PERIOD;
            if rank.rank == 0 {
                let next = bowl.job.step().next_multiple_of(PERIOD);
                bowl.job.leave();
                return assert!(matches!(bowl.run(end), Err(Error::Left(step)) if step == next));
            }
            bowl.run(end).unwrap();
            assert_eq!(bowl.job.size(), 2);
            assert!(has_converged(&bowl.finish_and_post(rank)));
        },
        |board| check_replicas(board, &[1, 2]),
    );
}

#[test]
fn a_frozen_rank_is_left_out_and_comes_back_with_the_majoritys_weights() {
    Job::new(3).only("tcp").run_and_check(
        |rank| {
            let mut config = compressed(2);
            config.options.timeout = Duration::from_secs(1);
            let mut bowl = Bowl::of(rank, "job", 3, config);
            bowl.run(PERIOD - 1).unwrap();
            if rank.rank == 0 {
                bowl.weights.fill(f32::NAN);
                rank.freeze();
            } else {
                bowl.run(3 * PERIOD).unwrap();
                assert_eq!(bowl.job.size(), 2);
                (rank.rank == 1).then(|| rank.thaw(0));
            }
            train_until_whole(&mut bowl, 3);
            assert!(has_converged(&bowl.finish_and_post(rank)));
        },
        |board| check_replicas(board, &[0, 1, 2]),
    );
}

#[test]
fn half_of_the_ranks_merge_nothing_alone() {
    Job::new(2).only("tcp").run(|rank| {
        let mut config = local(2);
        config.options.timeout = Duration::from_millis(500);
        let mut bowl = Bowl::of(rank, "job", 2, config);
        std::thread::scope(|scope| {
            if rank.rank == 0 {
                scope.spawn(|| {
                    rank.wait_until_frozen(1);
                    // Past the deadline, the census and a whole shrink.
                    std::thread::sleep(Duration::from_secs(5));
                    rank.reach("thaw");
                    rank.thaw(1);
                });
            } else {
                rank.freeze();
            }
            bowl.run(PERIOD + 3).unwrap();
            assert!(rank.peek("thaw-0").is_some());
        });
        bowl.run(10).unwrap();
        assert!(distance(&bowl.finish(), &expected(&[8, 8], 2, 10)) < 1e-5);
    });
}

#[test]
fn a_rank_that_finishes_early_is_done_without() {
    Job::new(3).run_and_check(
        |rank| {
            let mut bowl = Bowl::of(rank, "job", 3, local(2));
            bowl.run(if rank.rank == 0 { PERIOD + 1 } else { 50 }).unwrap();
            match rank.rank {
                0 => drop(bowl.finish()),
                _ => assert!(has_converged(&bowl.finish_and_post(rank))),
            }
        },
        |board| check_replicas(board, &[1, 2]),
    );
}

fn saving_in(folder: &Path, mut config: Config) -> Config {
    config.checkpoints = Some(folder.into());
    config
}

/// With no overlap, ranks have no progress of their own when a checkpoint's outer step is merged.
#[test]
fn a_job_that_resumes_goes_on_as_it_would_have() {
    for leaves in [false, true] {
        Job::new(2).label(leaves).run(|rank| {
            let config = || saving_in(&rank.path("saved"), local(0));
            let mut bowl = Bowl::of(rank, "first", 2, config());
            bowl.run(PERIOD + 1).unwrap();
            if leaves {
                bowl.job.leave();
                assert!(matches!(bowl.run(99), Err(Error::Left(8))));
            }
            let step = if leaves { 2 * PERIOD } else { PERIOD };
            wait_until(|| has_checkpoint(rank, step));
            rank.meet("saved", 0..2);
            drop(bowl);

            let mut bowl = Bowl::of(rank, "second", 2, config());
            assert_eq!(bowl.job.step(), step);
            bowl.run(18).unwrap();
            let weights = bowl.finish();
            assert!(distance(&weights, &expected(&[8, 8], 0, 18)) < 1e-5);
            assert_eq!(Bowl::alone(config()).weights, weights);
        });
    }
}

/// Two ranks left it at step 8, with `compressed(0)`.
#[test]
fn version_2_resumes_with_or_without_local_steps() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "step-000000008.ckpt");
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/elastic/samples").join(name);
    fs::copy(sample, folder.path().join(name)).unwrap();
    let mut synchronous = config();
    synchronous.shuffle = false;
    let first = Bowl::alone(saving_in(folder.path(), synchronous)).weights;

    let mut bowl = Bowl::alone(saving_in(folder.path(), compressed(0)));
    assert_eq!((bowl.job.step(), &bowl.weights), (8, &first));
    bowl.run(18).unwrap();
    // The weights' mean follows the same course on any number of ranks, as a step is linear.
    assert!(distance(&bowl.finish(), &expected(&[8, 8], 0, 18)) < 0.01);
}

#[test]
fn what_cannot_work_is_refused() {
    let refusal = |change: fn(&mut Config)| {
        let mut config = local(2);
        change(&mut config);
        Bowl::start(Some(group_of_one()), config).err().unwrap().to_string()
    };
    assert_eq!(refusal(|it| it.local_steps = Some(0)), "local_steps is 0");
    assert_eq!(refusal(|it| it.local_steps = None), "merge_after needs local_steps");
    assert!(refusal(|it| it.merge_after = Some(5)).ends_with("more than local_steps, 4"));
    assert!(refusal(|it| it.outer_lr = f32::NAN).starts_with("outer_lr is NaN"));
    assert!(refusal(|it| it.outer_momentum = 1.0).starts_with("outer_momentum is 1"));
    let error = Trainer::start(Some(group_of_one()), local(2), Model::new()).err().unwrap();
    assert!(error.to_string().ends_with("has `weights` and `set_weights`"), "{error}");
    let error = Elastic::start_in(group_of_one(), local(2), &[], &mut vec![0f64]).unwrap_err();
    assert!(error.to_string().contains("of `f32` weights"), "{error}");
}
