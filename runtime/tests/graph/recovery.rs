//! What the survivors of a failure keep, and how they go on.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use rankwise_harness::Job;
use rankwise_runtime::optimizer::Adam;
use rankwise_runtime::*;

use crate::support::*;

const LEN: usize = 3000;
const PATIENCE: Duration = Duration::from_secs(100);

/// Adam on three weights, towards sums of the ranks' `x`. `seen` adds up this rank's own.
fn graph() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [LEN]);
    let weights = [1, 2, 3].map(|seed| graph.parameter(&format!("w{seed}"), random(&[LEN], seed)));
    let gradients =
        [0, 1, 2].map(|at| &weights[at] - (&x * (at + 1) as f64).all_reduce(ReduceOp::Sum));
    let updates = Adam::new().updates(&weights, &gradients, &graph.literal(0.01, DType::F32));
    let seen = graph.parameter("seen", tensor(&[0f32], &[]));
    let updates = [updates.unwrap(), vec![seen.assign(&(&seen + x.max(0)))]].concat();
    graph.define("train", &[("ranks", &graph.ranks(WORLD, DType::F32))], &updates).unwrap();
    graph
}

/// Feeds the sum of these ranks' data. Those are whole numbers, whose sums have no order.
fn train(session: &mut Session<'_>, step: usize, ranks: &[usize]) -> Result<usize> {
    let sum = |at: usize| ranks.iter().map(|rank| ((at + step) % 7 + rank) as f32).sum::<f32>();
    let x = tensor(&Vec::from_iter((0..LEN).map(sum)), &[LEN]);
    Ok(floats(&session.run("train", &feeds!["x" => &x])?["ranks"])[0] as usize)
}

/// Requires the weights and the state of one process that had each step's ranks' data.
fn assert_trained_by(session: &mut Session<'_>, steps: &[Vec<usize>]) {
    let world = alone();
    let mut model = builder(&graph()).world(&world).build().unwrap();
    steps.iter().enumerate().for_each(|(step, ranks)| _ = train(&mut model, step, ranks).unwrap());
    for (got, expected) in all_parameters(session).into_iter().zip(all_parameters(&mut model)) {
        assert!(got == expected || got.0 == "seen", "{} after {} steps", got.0, steps.len());
    }
}

#[test]
fn survivors_of_kills_at_random_moments_go_on_as_if_no_step_had_failed() {
    for seed in 0..10 {
        Job::new(4).label(seed).run(|me| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut victims = [0, 1, 2, 3];
            random.shuffle(&mut victims);
            // The second may die while the others recover from the first.
            let fates = [(2, random.f64()), (2 + random.usize(..2), random.f64())];
            let fate = victims.iter().zip(fates).find(|it| *it.0 == me.rank).map(|it| it.1);

            let mut world = Arc::new(ProcessGroup::from_env().unwrap());
            let mut session = builder(&graph()).world(world.clone()).build().unwrap();
            let (mut steps, mut end) = (Vec::new(), usize::MAX);
            std::thread::scope(|scope| {
                let mut fate = fate;
                while steps.len() < end {
                    let start = std::time::Instant::now();
                    match train(&mut session, steps.len(), &[me.rank]) {
                        Ok(ranks) => {
                            assert_eq!(ranks, world.size());
                            steps.push(world.world_ranks().to_vec());
                        }
                        Err(error) => {
                            assert!(error.failure().is_some(), "{error}");
                            let old = world.world_ranks().to_vec();
                            assert_trained_by(&mut session, &steps);
                            let done = loop {
                                world = Arc::new(world.shrink(PATIENCE).unwrap());
                                match session.recover(WORLD, world.clone()) {
                                    Ok(done) => break done as usize,
                                    Err(error) => assert!(error.failure().is_some(), "{error}"),
                                }
                            };
                            assert!((steps.len()..steps.len() + 2).contains(&done));
                            steps.resize(done, old);
                            end = if world.size() == 2 { done + 3 } else { end };
                        }
                    }
                    if let Some((_, share)) = fate.take_if(|it| steps.len() >= it.0) {
                        let delay = start.elapsed().mul_f64(2.0 * share);
                        scope.spawn(move || {
                            std::thread::sleep(delay);
                            me.die()
                        });
                    }
                }
            });
            assert_trained_by(&mut session, &steps);
            world.barrier().unwrap();
        });
    }
}

/// Fails the run once its collectives have ended, and the other ranks have finished theirs.
struct FailsLast<'a>(usize, &'a Barrier);

impl Observer for FailsLast<'_> {
    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.0 -= usize::from(event.node().is_collective());
        if self.0 > 0 {
            return Ok(());
        }
        self.1.wait();
        Err("it gave up".into())
    }
}

#[test]
fn a_rank_that_missed_the_last_step_catches_up() {
    let finished = Barrier::new(3);
    ranks(3, |world| {
        let mut session = builder(&graph()).world(world).build().unwrap();
        let me = [world.rank()];
        train(&mut session, 0, &me).unwrap();
        if me == [0] {
            session.set_observer(Some(Box::new(FailsLast(3, &finished))));
            assert_says(train(&mut session, 1, &me).unwrap_err(), "it gave up");
            session.set_observer(None);
        } else {
            train(&mut session, 1, &me).unwrap();
            finished.wait();
            assert_eq!(train(&mut session, 2, &me).unwrap_err().failure().unwrap().rank(), 0);
        }
        assert_says(session.recover("wrold", world).unwrap_err(), "no group named \"wrold\"");
        assert_eq!(session.recover(WORLD, world.shrink(PATIENCE).unwrap()).unwrap(), 2);
        assert_eq!(floats(&session.parameter("seen").unwrap()), [[14.0, 14.0, 16.0][me[0]]]);
        train(&mut session, 2, &me).unwrap();
        assert_trained_by(&mut session, &vec![vec![0, 1, 2]; 3]);
    });
}

#[test]
fn a_rank_that_missed_an_update_by_fed_gradients_catches_up() {
    let graph = Graph::new();
    let (w, fed) = (graph.parameter("w", counting(&[4])), graph.input("fed", DType::F32, [4]));
    graph.define("gradient", &[("it", &(&w * 2.0).all_reduce(ReduceOp::Avg))], &[]).unwrap();
    graph.define("apply", &[], &[w.assign(&(&w - fed))]).unwrap();
    ranks(2, |world| {
        let mut session = builder(&graph).world(world).build().unwrap();
        let gradient = session.run("gradient", &[]).unwrap();
        if world.rank() == 1 {
            session.run("apply", &feeds!["fed" => &gradient["it"]]).unwrap();
        }
        session.recover(WORLD, world).unwrap();
        let expected = Vec::from_iter(floats(&counting(&[4])).iter().map(|it| -it));
        assert_eq!(floats(&session.parameter("w").unwrap()), expected);
    });
}

#[test]
fn a_new_rank_can_take_a_dead_ones_place() {
    ranks(3, |world| {
        let (first, me) = (world.split(u64::from(world.rank() == 0), 0).unwrap(), [world.rank()]);
        let mut session = builder(&graph()).world(first).build().unwrap();
        if me != [0] {
            train(&mut session, 0, &me).unwrap();
        }
        assert_eq!(session.recover(WORLD, world).unwrap(), 1);
        train(&mut session, 1, &me).unwrap();
        assert_trained_by(&mut session, &[vec![1, 2], vec![0, 1, 2]]);
    });
}

#[test]
fn sharded_state_that_is_lost_is_never_used_and_a_checkpoint_replaces_it() {
    let folder = tempfile::tempdir().unwrap();
    let (path, saved) = (folder.path().join("file"), Barrier::new(3));
    ranks(3, |world| {
        let mut session = builder(&graph()).world(world).shard_updates(true).build().unwrap();
        let me = [world.rank()];
        train(&mut session, 0, &me).unwrap();
        assert_eq!(session.summary().sharded_updates, 3);
        session.save_checkpoint_allowing(&path, |name| name == "seen").unwrap();
        train(&mut session, 1, &me).unwrap();
        let survivors = world.subgroup(&[0, 2]).unwrap();
        saved.wait();
        let Some(survivors) = survivors else { return };
        assert_says(session.recover(WORLD, survivors).unwrap_err(), "load a checkpoint");
        assert_says(train(&mut session, 2, &me).unwrap_err(), "optimizer/w1/mean");
        session.load_checkpoint(&path).unwrap();
        train(&mut session, 1, &me).unwrap();
        assert_trained_by(&mut session, &[vec![0, 1, 2], vec![0, 2]]);
    });
}

#[test]
fn a_session_moves_to_a_larger_group_and_then_to_a_smaller() {
    for shards in [false, true] {
        ranks(3, |world| {
            let (own, me) = (world.split(world.rank() as u64, 0).unwrap(), [world.rank()]);
            // Rank 0 has trained alone, where nothing is sharded, and the others start in the world.
            let builder = builder(&graph()).shard_updates(shards);
            let mut session = builder.world(if me == [0] { &own } else { world }).build().unwrap();
            if me == [0] {
                train(&mut session, 0, &me).unwrap();
                session.move_to(WORLD, world).unwrap();
            }
            session.broadcast_parameters(WORLD, 0).unwrap();
            assert_eq!(train(&mut session, 1, &me).unwrap(), 3);
            assert_eq!(session.summary().sharded_updates, if shards { 3 } else { 0 });
            if shards {
                assert_says(session.move_to(WORLD, &own).unwrap_err(), "call gather_state");
                session.gather_state().unwrap();
            }
            let Some(pair) = world.subgroup(&[1, 2]).unwrap() else { return };
            let pair = Arc::new(pair);
            session.move_to(WORLD, pair.clone()).unwrap();
            assert_eq!(train(&mut session, 2, &me).unwrap(), 2);
            assert_trained_by(&mut session, &[vec![0], vec![0, 1, 2], vec![1, 2]]);
            assert_eq!(session.recover(WORLD, pair).unwrap(), 3);
        });
    }
}

#[test]
fn a_move_keeps_the_plans_that_still_hold_and_compares_the_parameters() {
    let graph = Graph::new();
    let w = graph.parameter("w", tensor(&[1f32], &[1]));
    let (rank, size) = (graph.rank(WORLD, DType::F32), graph.ranks(WORLD, DType::F32));
    let values = [-&w, w.all_reduce(ReduceOp::Sum), w.all_gather(), rank, size];
    let functions = values.map(|value| define(&[&value], &[], &graph));
    ranks(3, |world| {
        let first = world.split(u64::from(world.rank() == 2), 0).unwrap();
        let (again, own) =
            (world.split(0, 0).unwrap(), world.split(world.rank() as u64, 0).unwrap());
        let mut session = builder(&graph).world(&first).build().unwrap();
        let plans_for = |session: &mut Session<'_>, group: &ProcessGroup| {
            let (before, size) = (session.stats().plans_made, group.size());
            let found = functions.iter().flat_map(|it| floats(&session.run(it, &[]).unwrap()[0]));
            let expected =
                [vec![-1.0, size as f32], vec![1.0; size], vec![group.rank() as f32, size as f32]];
            assert_eq!(Vec::from_iter(found), expected.concat());
            session.stats().plans_made - before
        };
        assert_eq!(plans_for(&mut session, &first), 5);
        session.move_to(WORLD, world).unwrap();
        assert_eq!(plans_for(&mut session, world), [2, 2, 3][world.rank()]);
        session.move_to(WORLD, &again).unwrap();
        assert_eq!(plans_for(&mut session, &again), 0);

        session.move_to(WORLD, &own).unwrap();
        session.set_parameter("w", &tensor(&[world.rank() as f32], &[1])).unwrap();
        session.move_to(WORLD, world).unwrap();
        assert_says(session.run(&functions[1], &[]).unwrap_err(), "the ranks differ in: w");
    });
}
