//! The program's own collectives.

use rankwise_collectives::ReduceOp;
use rankwise_elastic::Error;
use rankwise_harness::Job;

use crate::trainer::{Model, Trainer, check_replicas, config};

#[test]
fn they_go_on_among_the_survivors() {
    Job::new(5).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 5, config(), Model::new()).unwrap();
            let die = |victim| {
                rank.meet(&format!("before-{victim}"), victim..5);
                _ = (rank.rank == victim).then(|| rank.die());
            };
            let mut data = [1u32 << rank.rank];
            trainer.run(1, |_, _| {}).unwrap();
            die(0);
            trainer.job.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert_eq!(
                (data, trainer.job.rank(), trainer.job.size()),
                ([0b11110], rank.rank - 1, 4)
            );

            let passed_on = trainer.job.broadcast(&mut data, 0);
            assert!(matches!(passed_on, Err(Error::RootLost(0))), "{passed_on:?}");

            trainer.run(2, |_, _| {}).unwrap();
            die(1);
            data = [rank.rank as u32];
            trainer.job.broadcast(&mut data, 2).unwrap();
            assert_eq!(data, [3], "the root is the one that had that rank at the call");

            trainer.run(3, |_, _| {}).unwrap();
            die(2);
            let lost = trainer.job.broadcast(&mut data, 0);
            assert!(matches!(lost, Err(Error::RootLost(0))), "{lost:?}");
            let refused = trainer.job.all_reduce(&mut [1f32], ReduceOp::Xor);
            assert!(refused.unwrap_err().to_string().contains("cannot reduce"));
            trainer.run(5, |_, _| {}).unwrap();
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[3, 4]),
    );
}

#[test]
fn the_group_itself_fails_until_the_next_step() {
    Job::new(3).run_and_check(
        |rank| {
            let mut trainer = Trainer::of(rank, 3, config(), Model::new()).unwrap();
            trainer.run(1, |_, _| {}).unwrap();
            rank.meet("stepped", 0..3);
            _ = (rank.rank == 1).then(|| rank.die());
            let gather = |trainer: &Trainer| {
                trainer.job.group().unwrap().all_gather_bytes(&[rank.rank as u8])
            };
            assert_eq!(gather(&trainer).unwrap_err().failure().unwrap().ranks(), [1]);
            trainer.run(2, |_, _| {}).unwrap();
            assert_eq!(gather(&trainer).unwrap(), [[0], [2]]);
            trainer.finish_and_post(rank);
        },
        |board| check_replicas(board, &[0, 2]),
    );
}
