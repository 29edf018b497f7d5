//! Compressed gradients. Over TCP, the ranks of one host count as several hosts.
//!
//! The weights here are the sum of all steps' means, so they lack just the residuals of being exact.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use rankwise_collectives::store::FileStore;
use rankwise_collectives::{Options, ProcessGroup, Transport};
use rankwise_elastic::{Compression, Config, Error};
use rankwise_harness::{Board, Job};

use crate::bowl::{Bowl, WEIGHTS, distance};
use crate::trainer::config;

/// The rounding of `f32` in these sums, which is far below that of `int4`.
const EXACT: f32 = 1e-4;

fn compressed(folder: &Path) -> Config {
    let mut config = config();
    (config.compress, config.checkpoints) = (Some(Compression::Int4), Some(folder.into()));
    config
}

fn sum_up(bowl: &mut Bowl, steps: u64) -> Result<(), Error> {
    while bowl.job.step() < steps {
        bowl.step_with(1.0, |_, point| point)?;
    }
    Ok(())
}

/// Returns the step that it ends at.
fn sum_up_until_whole(bowl: &mut Bowl, size: usize) -> u64 {
    while bowl.job.group().is_none_or(|group| group.size() < size) {
        sum_up(bowl, bowl.job.step() + 1).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    bowl.job.step()
}

/// What the weights in a step's checkpoint lack, and the residual in it.
fn saved(board: &Board, step: u64) -> [Vec<f32>; 2] {
    let file = fs::read(board.path(format!("saved/step-{step:09}.ckpt"))).unwrap();
    let floats = |after: usize| {
        let bytes = &file[file.len() - after - 4 * WEIGHTS..file.len() - after];
        Vec::from_iter(bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)))
    };
    let (weights, residual) = (floats(24 + 4 * WEIGHTS + 16), floats(24));
    let mut exact = Bowl::alone(config());
    sum_up(&mut exact, step).unwrap();
    [exact.weights.iter().zip(weights).map(|(exact, it)| exact - it).collect(), residual]
}

fn check_nothing_is_lost(board: &Board, step: u64) {
    let [lacking, residual] = saved(board, step);
    assert!(distance(&lacking, &[0.0; WEIGHTS]) > 100.0 * EXACT, "nothing was rounded");
    assert!(distance(&lacking, &residual) < EXACT, "at step {step}");
}

#[test]
fn residuals_follow_through_departures_joins_and_checkpoints() {
    Job::new(4).only("tcp").run(|rank| {
        let config = || compressed(&rank.path("saved"));
        if rank.rank == 3 {
            rank.wait_for("shrunk", [1]);
        } else {
            let mut bowl = Bowl::of(rank, "first", 3, config());
            sum_up(&mut bowl, 2).unwrap();
            if rank.rank == 0 {
                bowl.job.leave();
                assert!(matches!(sum_up(&mut bowl, 9), Err(Error::Left(3))));
                drop(bowl);
                check_nothing_is_lost(rank, 1);
                rank.reach("left");
            } else {
                sum_up(&mut bowl, 3).unwrap();
                rank.wait_for("left", [0]);
                sum_up(&mut bowl, 6).unwrap();
                bowl.job.leave();
                assert!(matches!(sum_up(&mut bowl, 9), Err(Error::Left(7))));
                rank.reach("shrunk");
            }
            rank.wait_for("shrunk", [1]);
            check_nothing_is_lost(rank, 7);
            rank.meet("checked", 0..3);
        }
        let mut bowl = Bowl::of(rank, "second", 3, config());
        let step = sum_up_until_whole(&mut bowl, 4);
        bowl.finish();
        let [lacking, residual] = saved(rank, step);
        // The sums grow with the steps that the join has taken, and so does their rounding.
        assert!(distance(&lacking, &residual) < EXACT * step as f32);
    });
}

/// The survivor's first attempt at that step works on a copy of its residual.
#[test]
fn a_death_costs_only_the_dead_ranks_residual() {
    Job::new(2).only("tcp").run(|rank| {
        let mut bowl = Bowl::of(rank, "job", 2, compressed(&rank.path("saved")));
        sum_up(&mut bowl, 30).unwrap();
        rank.meet("trained", 0..2);
        if rank.rank == 1 {
            rank.die();
        }
        sum_up(&mut bowl, 32).unwrap();
        bowl.finish();
        let [lacking, residual] = saved(rank, 32);
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>();
        let lost = squares(&mut lacking.iter().zip(&residual).map(|(all, own)| all - own));
        assert!(lost < 0.9 * squares(&mut lacking.iter().copied()));
        assert!(distance(&lacking, &[0.0; WEIGHTS]) < 1.0, "the errors have added up");
    });
}

#[test]
fn one_host_sums_exactly_and_keeps_no_residual() {
    Job::new(2).only("auto").run(|rank| {
        for local_steps in [None, Some(2)] {
            let [exact, asked] = [None, Some(Compression::Int4)].map(|compress| {
                let name = format!("{local_steps:?}-{compress:?}");
                let mut config = compressed(&rank.path(&name));
                (config.compress, config.local_steps) = (compress, local_steps);
                let mut bowl = Bowl::of(rank, &name, 2, config);
                sum_up(&mut bowl, 5).unwrap();
                bowl.finish();
                fs::read(rank.path(format!("{name}/step-000000005.ckpt"))).unwrap()
            });
            assert!(exact == asked, "checkpoints of {} and {} bytes", exact.len(), asked.len());
        }
    });
}

/// The founder has a residual from its checkpoint, and the newcomer has never needed one.
#[test]
fn a_residual_outlasts_steps_on_one_host() {
    Job::new(2).only("auto").run(|rank| {
        let config = || compressed(&rank.path("saved"));
        let store = FileStore::open(rank.path("store")).unwrap();
        let mut options = Options::from_env().unwrap();
        options.transport = Transport::Tcp;
        let group = ProcessGroup::from_store(&store, rank.rank, 2, options).unwrap();
        let mut bowl = Bowl::start(Some(Arc::new(group)), config()).unwrap();
        sum_up(&mut bowl, 3).unwrap();
        bowl.finish();
        let [_, before] = saved(rank, 3);
        assert!(distance(&before, &[0.0; WEIGHTS]) > 100.0 * EXACT, "nothing was rounded");
        rank.meet("read", 0..2);

        let mut bowl = Bowl::of(rank, "second", 1, config());
        let step = sum_up_until_whole(&mut bowl, 2);
        bowl.finish();
        assert_eq!(saved(rank, step)[1], before);
    });
}
