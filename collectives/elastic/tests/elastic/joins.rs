//! Newcomers, and ranks that come back.

use std::time::Duration;

use rankwise_elastic::{Config, Error};
use rankwise_harness::{Job, Rank, wait_until};

use crate::trainer::{Model, Point, Trainer, check_replicas, config, group_of_one};

fn impatient() -> Config {
    let mut config = config();
    config.options.timeout = Duration::from_secs(2);
    config
}

fn with_ballast(rank: &Rank, founders: usize) -> Trainer {
    let mut model = Model::new();
    // Of a newcomer's three blocks only the second is right.
    let byte =
        |place: usize| if rank.rank < founders || place >> 22 == 1 { place % 251 } else { 0 };
    model.ballast = (0..9 << 20).map(|place| byte(place) as u8).collect();
    Trainer::of(rank, founders, config(), model).unwrap()
}

fn post_step(rank: &Rank) -> impl FnMut(Point, u64) {
    |point, step| _ = (point == Point::AfterStep && rank.rank == 1).then(|| rank.post("step", step))
}

/// Lets the members get ahead of this newcomer.
fn fall_behind(rank: &Rank, trainer: &Trainer, steps: u64) {
    wait_until(|| rank.read("step").parse::<u64>().unwrap() > trainer.job.step() + steps);
}

#[test]
fn newcomers_carry_on_a_job_whose_founders_all_die() {
    Job::new(4).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 2, config(), Model::new()).unwrap();
            if rank.rank >= 2 {
                assert!(
                    trainer.job.step() > 0
                        && trainer.job.rank() >= 2
                        && trainer.job.group().is_none()
                );
                assert!(matches!(trainer.job.barrier(), Err(Error::Outside)));
            }
            let mut has_been_whole = false;
            while !has_been_whole || trainer.job.size() > 2 {
                trainer
                    .step(|point, _| _ = (point == Point::AfterBatch).then(|| rank.reach("in")))
                    .unwrap();
                if rank.rank < 2 && [2, 3].iter().all(|it| rank.peek(format!("in-{it}")).is_some())
                {
                    rank.die();
                }
                has_been_whole = rank.rank >= 2;
            }
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[2, 3]),
    );
}

#[test]
fn a_slow_newcomer_follows_the_steps_that_it_missed_while_the_others_go_on() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = with_ballast(rank, 2);
            if rank.rank == 2 {
                fall_behind(rank, &trainer, 5);
                trainer.raises_flag = true;
            }
            let mut at = post_step(rank);
            let mut ends = None;
            while ends.is_none_or(|step| trainer.job.step() < step) {
                trainer.step(&mut at).unwrap();
                // The program's own collectives are replayed too.
                let mut words = [trainer.job.step(), u64::from(trainer.job.has_mean(2))];
                trainer.job.all_reduce(&mut words, rankwise_collectives::ReduceOp::Max).unwrap();
                assert_eq!(words[0], trainer.job.step());
                ends = ends.or((words[1] == 1).then_some(words[0] + 3));
                // Or the results would soon be more to send than the state.
                std::thread::sleep(Duration::from_millis(2));
            }
            assert_eq!(trainer.idle_steps > 5, rank.rank == 2, "{}", trainer.idle_steps);
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 1, 2]),
    );
}

#[test]
fn a_slow_newcomer_skips_the_steps_if_the_state_is_less_to_send() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 2, config(), Model::new()).unwrap();
            if rank.rank == 2 {
                fall_behind(rank, &trainer, 5);
                trainer.raises_flag = true;
            }
            trainer.run_until_flag(post_step(rank)).unwrap();
            assert_eq!(trainer.idle_steps, 0);
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 1, 2]),
    );
}

#[test]
fn a_death_during_an_admission_only_delays_it() {
    for victim in [0, 3] {
        Job::new(5).label(victim).run_and_check(
            |rank| {
                if rank.rank == 4 {
                    rank.read("death");
                }
                let mut trainer = with_ballast(rank, 3);
                if rank.rank == 3 {
                    fall_behind(rank, &trainer, 5);
                    rank.reach("behind");
                    rank.read(if victim == 3 { "behind-3" } else { "death" });
                }
                trainer.raises_flag = rank.rank == 4;
                let mut post = post_step(rank);
                let strike = |point, step| {
                    post(point, step);
                    _ = (rank.rank == victim && rank.peek("behind-3").is_some())
                        .then(|| rank.die());
                };
                // The earlier newcomer may miss the end.
                if trainer.run_until_flag(strike).is_ok() && rank.rank != 3 {
                    trainer.finish_and_post(rank);
                }
            },
            |board| check_replicas(board, if victim == 0 { &[1, 2, 4] } else { &[0, 1, 2, 4] }),
        );
    }
}

#[test]
fn a_frozen_rank_is_left_out_and_comes_back_by_itself() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 3, impatient(), Model::new()).unwrap();
            let freeze = |point, step| {
                _ = ((rank.rank, point, step) == (0, Point::BetweenGradients, 2))
                    .then(|| rank.freeze())
            };
            trainer.run(2, |_, _| {}).unwrap();
            trainer.step(freeze).unwrap();
            trainer.raises_flag = rank.rank == 0;
            if rank.rank == 1 {
                assert_eq!((trainer.job.rank(), trainer.job.size()), (0, 2));
                rank.thaw(0);
            }
            trainer.run_until_flag(|_, _| {}).unwrap();
            assert_eq!(trainer.job.rank(), [2, 0, 1][rank.rank]);
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 1, 2]),
    );
}

#[test]
fn a_newcomer_that_stalls_and_fails_at_a_replay_holds_up_nobody_and_the_next_skips_it() {
    Job::new(4).only("auto").run_and_check(
        |rank| {
            if rank.rank == 3 {
                rank.read("death");
            }
            let mut trainer = with_ballast(rank, 2);
            if rank.rank >= 2 {
                fall_behind(rank, &trainer, 5);
            }
            if rank.rank == 2 {
                trainer.step(|_, _| {}).unwrap();
                fall_behind(rank, &trainer, 50);
                rank.die();
            }
            trainer.raises_flag = rank.rank == 3;
            trainer.run_until_flag(post_step(rank)).unwrap();
            assert_eq!(trainer.idle_steps, 0);
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 1, 3]),
    );
}

#[test]
fn a_rank_that_wakes_after_all_others_have_gone_says_so() {
    Job::new(3).only("auto").run(|rank| {
        let mut trainer = Trainer::of(rank, 3, impatient(), Model::new()).unwrap();
        let freeze = |point, step| {
            _ = ((rank.rank, point, step) == (2, Point::AfterStep, 1)).then(|| rank.freeze())
        };
        let ended = trainer.run(5, freeze);
        if rank.rank == 2 {
            return assert!(matches!(ended, Err(Error::Unreachable(_))), "{ended:?}");
        }
        trainer.finish();
        rank.meet("gone", 0..2);
        _ = (rank.rank == 0).then(|| rank.thaw(2));
    });
}

#[test]
fn half_of_the_ranks_wait_for_the_other_half() {
    Job::new(2).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 2, impatient(), Model::new()).unwrap();
            std::thread::scope(|scope| {
                if rank.rank == 0 {
                    scope.spawn(|| {
                        rank.wait_until_frozen(1);
                        // Past the deadline, the census and a whole shrink.
                        std::thread::sleep(Duration::from_secs(6));
                        rank.reach("thaw");
                        rank.thaw(1);
                    });
                }
                let freeze = |point, step| match (rank.rank, point, step) {
                    (1, Point::AfterStep, 1) => rank.freeze(),
                    (0, Point::AfterStep, 2) => assert!(rank.peek("thaw-0").is_some()),
                    _ => {}
                };
                trainer.run(5, freeze).unwrap();
            });
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 1]),
    );
}

#[test]
fn a_newcomer_is_told_what_keeps_it_out() {
    let mut first = Trainer::start(Some(group_of_one()), config(), Model::new()).unwrap();
    let address = first.job.address();
    let join = |change: fn(&mut Config)| {
        let mut config = config();
        config.join = vec![address.into()];
        change(&mut config);
        Trainer::start(None, config, Model::new()).err().unwrap()
    };
    let error = join(|config| config.batch_size = 5).to_string();
    assert_eq!(error, "the job has batch_size=16, but this rank has batch_size=5");
    let error = join(|config| config.options.token = Some("guess".into())).to_string();
    assert!(error.ends_with("its job has another RANKWISE_TOKEN or RANKWISE_JOB"), "{error}");
    assert!(matches!(join(|config| config.options.token = None), Error::Usage(_)));

    first.job.finish(&mut first.model).unwrap();
    assert!(matches!(join(|_| {}), Error::Finished));
}
