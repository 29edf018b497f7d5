//! Ranks that were given different parameters.

use rankwise_collectives::{Cause, Transport};
use rankwise_runtime::optimizer::Sgd;
use rankwise_runtime::*;

use crate::support::*;

/// Two weights, of which `w` is drawn from `seed`, and a `total` of each rank's own inputs.
fn graph(seed: usize, group: &str) -> Graph {
    let graph = Graph::new();
    let weights =
        [("w", seed as u64), ("b", 9)].map(|it| graph.parameter(it.0, random(&[4], it.1)));
    let (x, total) = (graph.input("x", DType::F32, [4]), graph.parameter("total", counting(&[4])));
    let loss = (&x * &weights[0] + &weights[1]).pow_const(2.0).sum_all();
    let average = |it: &Value| it.collective(Collective::AllReduce(ReduceOp::Avg), group);
    let gradients = Vec::from_iter(loss.gradients(&weights).unwrap().iter().map(average));
    let rate = graph.literal(0.1, DType::F32);
    let updates = Sgd::new().momentum(0.5).updates(&weights, &gradients, &rate).unwrap();
    graph.define("train", &[], &[updates, vec![total.assign(&(&total + &x))]].concat()).unwrap();
    graph.define("evaluate", &[("loss", &loss)], &[]).unwrap();
    graph.define("synchronize", &[], &weights.map(|it| it.assign(&it.broadcast_from(0)))).unwrap();
    graph
}

fn run(session: &mut Session<'_>, function: &str, world: &ProcessGroup) -> Result<()> {
    session.run(function, &feeds!["x" => &random(&[4], 20 + world.rank() as u64)]).map(drop)
}

#[track_caller]
fn divergence(outcome: Result<()>) -> (Vec<String>, Vec<usize>) {
    let Err(Error::Diverged(it)) = outcome else { panic!("{outcome:?}") };
    (it.names, it.ranks)
}

fn weight(session: &Session<'_>) -> Vec<f32> {
    floats(&session.parameter("w").unwrap())
}

fn calls(world: &ProcessGroup) -> u64 {
    world.history().last().map_or(0, |call| call.sequence())
}

#[test]
fn different_first_weights_are_named_on_every_rank_until_they_are_broadcast() {
    for (shard, by_function) in [(false, false), (true, false), (false, true)] {
        let weights = ranks(4, |world| {
            let graph = graph(usize::from(world.rank() == 2), WORLD);
            let mut session = builder(&graph).world(world).shard_updates(shard).build().unwrap();
            let first = weight(&session);
            assert_says(
                run(&mut session, "train", world).unwrap_err(),
                "the ranks differ in: w; the values on rank 2 are not those on ranks 0, 1, 3;",
            );
            assert_eq!(divergence(run(&mut session, "train", world)), (vec!["w".into()], vec![2]));
            assert_eq!(weight(&session), first);
            if by_function {
                run(&mut session, "synchronize", world).unwrap();
            } else {
                session.broadcast_parameters(WORLD, 2).unwrap();
            }
            assert_eq!(weight(&session), floats(&random(&[4], u64::from(!by_function))));
            run(&mut session, "train", world).unwrap();
            weight(&session)
        });
        assert!(weights.iter().all(|it| *it == weights[0]));
    }
}

#[test]
fn different_values_that_are_set_or_loaded_later_are_found_too() {
    let folder = tempfile::tempdir().unwrap();
    for shard in [false, true] {
        ranks(3, |world| {
            let path = folder.path().join(world.rank().to_string());
            let other = session(&graph(1 + usize::from(world.rank() == 1), WORLD));
            other.save_checkpoint(&path).unwrap();
            for way in 0..3 {
                let builder = builder(&graph(0, WORLD)).world(world);
                let mut session = builder.shard_updates(shard).build().unwrap();
                run(&mut session, "train", world).unwrap();
                match way {
                    0 => session.set_parameter("w", &other.parameter("w").unwrap()).unwrap(),
                    1 => session.load_weights(&path).unwrap(),
                    _ => session.load_checkpoint(&path).unwrap(),
                }
                let found = divergence(run(&mut session, "train", world));
                assert_eq!(found, (vec!["w".into()], vec![1]));
                session.set_parameter("w", &counting(&[4])).unwrap();
                run(&mut session, "train", world).unwrap();
            }
        });
    }
}

#[test]
fn a_value_that_one_rank_alone_sets_fails_the_run_on_all() {
    ranks(3, |world| {
        let mut session = builder(&graph(0, WORLD)).world(world).build().unwrap();
        run(&mut session, "train", world).unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            session.set_parameter("b", &counting(&[4])).unwrap();
        }
        let error = run(&mut session, "train", world).unwrap_err();
        assert_eq!(error.failure().unwrap().cause(), Cause::Mismatch);
        assert_says(&error, "rank 1 called compare_parameters()");
        // One side is the line that runs the graph, and the other the line that made its node.
        let [ran, made] = error.failure().unwrap().calls() else { panic!("{error}") };
        let source = Vec::from_iter(include_str!("replicas.rs").lines());
        for (side, code) in [(ran, ".run("), (made, ".collective(")] {
            assert_eq!(side.site.file(), file!());
            assert!(source[side.site.line() as usize - 1].contains(code), "{error}");
        }
        if world.rank() == 1 {
            assert_eq!(divergence(Err(error)), (vec!["b".into()], vec![1]));
        }
    });
}

#[test]
fn a_steady_step_compares_nothing_and_a_rank_can_try_other_weights_alone() {
    let folder = tempfile::tempdir().unwrap();
    ranks(2, |world| {
        let mut session = builder(&graph(0, WORLD)).world(world).build().unwrap();
        let path = folder.path().join("file");
        for comparisons in [2, 0, 0] {
            let before = calls(world);
            if world.rank() == 0 {
                session.save_weights(&path).unwrap();
                session.set_parameter("w", &counting(&[4])).unwrap();
                run(&mut session, "evaluate", world).unwrap();
                session.load_weights(&path).unwrap();
            }
            run(&mut session, "train", world).unwrap();
            assert_eq!(calls(world) - before, 2 + comparisons);
        }
        // Only `total` changes, and only on rank 1. The graph itself says that it differs.
        session.save_checkpoint_allowing(&path, |name| name == "total").unwrap();
        session.load_checkpoint(&path).unwrap();
        run(&mut session, "train", world).unwrap();
    });
}

#[test]
fn ranks_update_by_the_same_numbers_and_compare_only_new_ones() {
    let with_decay = |decay: f64| {
        let graph = Graph::new();
        let w = graph.parameter("w", counting(&[2]));
        let [rate, share] = ["rate", "share"].map(|name| graph.scalar(name, DType::F32));
        let next = &w * decay - rate * (&w * share).all_reduce(ReduceOp::Sum);
        graph.define("train", &[], &[w.assign(&next)]).unwrap();
        graph
    };
    ranks(3, |world| {
        let (share, odd) = (world.rank() as f64, f64::from(world.rank() == 2));
        let train = |session: &mut Session<'_>, rate: f64| {
            session.run("train", &feeds!["rate" => rate, "share" => share]).map(drop)
        };
        let mut session = builder(&with_decay(1.0 - odd / 8.0)).world(world).build().unwrap();
        assert_says(train(&mut session, 0.1).unwrap_err(), "the ranks differ in: literal#");

        let mut session = builder(&with_decay(1.0)).world(world).build().unwrap();
        assert_eq!(divergence(train(&mut session, 0.1 + odd)), (vec!["rate".into()], vec![2]));
        for (rate, comparisons) in [(0.1, 1), (0.1, 0), (0.2, 1), (0.2, 0)] {
            let before = calls(world);
            train(&mut session, rate).unwrap();
            assert_eq!(calls(world) - before, 1 + comparisons);
        }
        let before = weight(&session);
        world.barrier().unwrap();
        let error = train(&mut session, 0.2 + odd).unwrap_err();
        assert_says(&error, "rank 2 called compare_scalars()");
        assert_eq!(error.to_string().starts_with("the ranks differ in: rate;"), world.rank() == 2);
        assert_eq!(weight(&session), before);
    });
}

#[test]
fn parameters_may_differ_in_the_group_that_the_user_names() {
    let folder = tempfile::tempdir().unwrap();
    ranks(4, |world| {
        // Ranks 0 and 2 hold one part of the model, and ranks 1 and 3 the other.
        let part = world.rank() % 2;
        let replicas = world.split(part as u64, 0).unwrap();
        let build = |seed| {
            let graph = graph(seed, "replicas");
            let whole = graph.value("w").unwrap().all_gather();
            graph.define("whole", &[("w", &whole)], &[]).unwrap();
            builder(&graph).world(world).group("replicas", &replicas)
        };
        let mut session = build(part).build().unwrap();
        assert_eq!(divergence(run(&mut session, "whole", world)).1, [1, 3]);
        assert_says(build(0).may_differ("wrold", |_| true).build().unwrap_err(), "no group named");

        let mut session = build(world.rank()).may_differ(WORLD, |it| it == "w").build().unwrap();
        run(&mut session, "whole", world).unwrap();
        assert_eq!(divergence(run(&mut session, "train", world)).1, [2 + part]);
        session.broadcast_parameters("replicas", 0).unwrap();
        run(&mut session, "train", world).unwrap();
        let own = ["w", "optimizer/w/momentum"];
        let before = own.map(|name| bytes(&session.parameter(name).unwrap()));
        session.broadcast_parameters(WORLD, 0).unwrap();
        assert_eq!(own.map(|name| bytes(&session.parameter(name).unwrap())), before);

        let shared = folder.path().join("file");
        assert_says(session.save_checkpoint(&shared).unwrap_err(), "a path of its own");
        assert!(!shared.exists());
        session.save_checkpoint(folder.path().join(part.to_string())).unwrap();
    });
}

#[test]
fn parts_without_replicas_are_not_saved_over_each_other() {
    let folder = tempfile::tempdir().unwrap();
    ranks(2, |world| {
        let graph = Graph::new();
        let _w = graph.parameter("w", random(&[4], world.rank() as u64));
        let builder = builder(&graph).group("parts", world).may_differ("parts", |_| true);
        let (session, shared) = (builder.build().unwrap(), folder.path().join("file"));
        assert_says(session.save_checkpoint(&shared).unwrap_err(), "a path of its own");
        assert!(!shared.exists());
        session.save_checkpoint(folder.path().join(world.rank().to_string())).unwrap();
    });
}

#[test]
fn a_call_that_one_rank_alone_makes_is_named_on_every_rank() {
    let folder = tempfile::tempdir().unwrap();
    let calls = [
        ("save_checkpoint", false, Transport::Auto),
        ("save_checkpoint", true, Transport::Tcp),
        ("gather_state", true, Transport::Auto),
        ("broadcast_parameters", false, Transport::Tcp),
        ("recover", false, Transport::Auto),
    ];
    for (call, shard, transport) in calls {
        let mut options = rankwise_collectives::Options::default();
        options.transport = transport;
        ranks_with(2, &options, |world| {
            let builder = builder(&graph(0, WORLD)).world(world);
            let mut session = builder.shard_updates(shard).build().unwrap();
            run(&mut session, "train", world).unwrap();
            world.barrier().unwrap();
            let outcome = match call {
                _ if world.rank() == 1 => run(&mut session, "train", world),
                "save_checkpoint" => session.save_checkpoint(folder.path().join("file")),
                "gather_state" => session.gather_state(),
                "recover" => session.recover(WORLD, world).map(drop),
                _ => session.broadcast_parameters(WORLD, 1),
            };
            let error = outcome.unwrap_err();
            assert_eq!(error.failure().unwrap().cause(), Cause::Mismatch);
            assert_says(&error, &format!("rank 0 called {call}()"));
            assert_says(
                &error,
                if shard { "rank 1 called run()" } else { "1 called all_reduce(avg" },
            );
        });
    }
}

#[test]
fn a_broadcast_carries_every_type_and_refuses_what_it_cannot_make_equal() {
    let quantization = Quantization::new(QuantizedKind::I4, 0.25, 1).unwrap();
    let values = |seed: u64| {
        let (flags, floats) = (tensor(&[seed == 0; 3], &[3]), random(&[3, 5], seed));
        [
            flags,
            floats.permute(&[1, 0]).unwrap(),
            floats.quantize(quantization).unwrap(),
            counting(&[0]),
        ]
    };
    ranks(2, |world| {
        let graph = Graph::new();
        let names = ["flags", "strided", "packed", "empty"];
        names
            .iter()
            .zip(values(world.rank() as u64))
            .for_each(|it| drop(graph.parameter(it.0, it.1)));
        let mut session = builder(&graph).world(world).build().unwrap();
        assert_says(session.broadcast_parameters(WORLD, 2).unwrap_err(), "out of range");
        session.broadcast_parameters(WORLD, 1).unwrap();
        let got = names.map(|name| bytes(&session.parameter(name).unwrap()));
        assert_eq!(got, values(1).each_ref().map(bytes));

        let mut session =
            builder(&self::graph(0, WORLD)).world(world).shard_updates(true).build().unwrap();
        run(&mut session, "train", world).unwrap();
        assert_says(session.broadcast_parameters(WORLD, 0).unwrap_err(), "no whole parameters");

        let graph = Graph::new();
        let _w = graph.parameter("w", counting(&[1 + world.rank()]));
        let mut session = builder(&graph).world(world).build().unwrap();
        let error = session.broadcast_parameters(WORLD, 0).and_then(|()| Ok(world.barrier()?));
        assert_says(error.unwrap_err(), "broadcast_parameters() on other data");
    });
}

#[test]
fn ranks_may_add_to_their_own_totals_unevenly_before_the_first_collective() {
    let graph = Graph::new();
    let (x, total) = (graph.input("x", DType::F32, [4]), graph.parameter("total", counting(&[4])));
    graph.define("add", &[], &[total.assign(&(&total + x))]).unwrap();
    graph.define("report", &[("sum", &total.all_reduce(ReduceOp::Sum))], &[]).unwrap();
    ranks(3, |world| {
        let half = world.split(u64::from(world.rank() == 0), 0).unwrap();
        let mut session = builder(&graph).world(half).build().unwrap();
        if world.rank() == 1 {
            run(&mut session, "add", world).unwrap();
        }
        if world.rank() > 0 {
            run(&mut session, "report", world).unwrap();
        }
        // Rank 0 is new, and has compared nothing yet.
        session.recover(WORLD, world).unwrap();
        run(&mut session, "report", world).unwrap();
    });
}

#[test]
fn what_a_function_without_collectives_sets_is_compared_like_any_other_value() {
    let graph = Graph::new();
    let [w, average] = [1, 2].map(|it| graph.parameter(&format!("w{it}"), random(&[4], it)));
    let rate = graph.parameter("rate", tensor(&[0.5f32], &[]));
    let gradient = (&w * graph.input("x", DType::F32, [4])).all_reduce(ReduceOp::Avg);
    graph.define("train", &[], &[w.assign(&(&w - &rate * gradient))]).unwrap();
    graph.define("swap", &[], &[w.assign(&average), average.assign(&w)]).unwrap();
    graph.define("decay", &[], &[rate.assign(&(&rate * 0.5))]).unwrap();
    graph.define("clip", &[], &[w.assign(&w.tanh())]).unwrap();
    ranks(2, |world| {
        let mut session = builder(&graph).world(world).build().unwrap();
        run(&mut session, "train", world).unwrap();
        let before = calls(world);
        if world.rank() == 0 {
            let shared = session.parameter("w1").unwrap();
            for function in ["swap", "swap", "swap"] {
                run(&mut session, function, world).unwrap();
            }
            session.set_parameter("w1", &shared).unwrap();
        }
        run(&mut session, "clip", world).unwrap();
        run(&mut session, "train", world).unwrap();
        assert_eq!(calls(world) - before, 1);

        run(&mut session, "decay", world).unwrap();
        run(&mut session, "train", world).unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            run(&mut session, "decay", world).unwrap();
        }
        let error = run(&mut session, "train", world).unwrap_err();
        assert_says(&error, "rank 1 called compare_parameters()");
        assert_eq!(error.to_string().starts_with("the ranks differ in: rate;"), world.rank() == 1);
    });
}

#[test]
fn first_weights_are_compared_where_only_their_stored_gradients_meet() {
    ranks(2, |world| {
        let graph = Graph::new();
        let w = graph.parameter("w", random(&[4], world.rank() as u64));
        let (x, sum) = (graph.input("x", DType::F32, [4]), graph.parameter("sum", counting(&[4])));
        graph.define("add", &[], &[sum.assign(&(&sum + &w * x))]).unwrap();
        graph.define("reduce", &[], &[sum.assign(&sum.all_reduce(ReduceOp::Avg))]).unwrap();
        graph.define("apply", &[], &[w.assign(&(&w - &sum))]).unwrap();
        let mut session = builder(&graph).world(world).build().unwrap();
        run(&mut session, "add", world).unwrap();
        assert_eq!(divergence(run(&mut session, "reduce", world)), (vec!["w".into()], vec![1]));
        session.broadcast_parameters(WORLD, 0).unwrap();
        for function in ["add", "reduce", "apply"].repeat(2) {
            run(&mut session, function, world).unwrap();
        }
    });
}
