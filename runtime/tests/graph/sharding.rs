//! The rewrite of an all-reduce and its update into one operation. Ranks are threads, unless one dies.

use rankwise_collectives::{Cause, Transport};
use rankwise_devices::bf16;
use rankwise_harness::Job;
use rankwise_runtime::optimizer::{Adam, AdamW};
use rankwise_runtime::*;

use crate::support::*;

const MEAN: &str = "optimizer/layer0/weights/mean";

fn with_adam() -> Graph {
    let graph = Graph::new();
    let loss = network(&graph, 2, 5);
    let weights = graph.parameters();
    let gradients = loss.gradients(&weights).unwrap();
    let gradients = Vec::from_iter(gradients.iter().map(|it| it.all_reduce(ReduceOp::Avg)));
    let updates = AdamW::new().updates(&weights, &gradients, &graph.scalar("rate", DType::F32));
    graph.define("train", &[("loss", &loss.all_reduce(ReduceOp::Avg))], &updates.unwrap()).unwrap();
    graph.define("evaluate", &[("loss", &loss)], &[]).unwrap();
    graph
}

fn train(session: &mut Session<'_>, world: &ProcessGroup, rate: f32) -> Result<Vec<f32>> {
    let x = random(&[2 + world.rank(), 5], world.rank() as u64);
    Ok(floats(&session.run("train", &feeds!["x" => &x, "rate" => rate])?["loss"]))
}

fn sharding<'a>(graph: &Graph) -> SessionBuilder<'a> {
    builder(graph).shard_updates(true)
}

/// Sessions with and without the rewrite.
fn both<'a>(graph: &Graph, world: &'a ProcessGroup) -> [Session<'a>; 2] {
    [true, false].map(|it| builder(graph).world(world).shard_updates(it).build().unwrap())
}

#[test]
fn it_gives_the_bits_of_the_graph_as_written() {
    let graph = with_adam();
    for (size, transport) in [(2, Transport::Auto), (7, Transport::Auto), (3, Transport::Tcp)] {
        let mut options = rankwise_collectives::Options::default();
        (options.transport, options.reproducible) = (transport, true);
        ranks_with(size, &options, |world| {
            let jit = if size == 2 { jit(false, 1) } else { interpreter() };
            let mut sharded = sharding(&graph).world(world).jit(jit).build().unwrap();
            let mut plain = builder(&graph).world(world).build().unwrap();
            for round in 0..2 {
                for rate in [0.1, 0.05] {
                    let loss = train(&mut sharded, world, rate).unwrap();
                    assert_eq!(loss, train(&mut plain, world, rate).unwrap());
                }
                let counts = [&sharded, &plain]
                    .map(|it| (it.summary().collectives, it.summary().sharded_updates));
                assert_eq!(counts, [(5, 4), (5, 0)]);
                assert_eq!(all_parameters(&mut sharded), all_parameters(&mut plain), "{round}");
            }
        });
    }
}

#[test]
fn long_weights_keep_those_bits_in_every_piece() {
    // Each of three shards is longer than a piece, for either dtype.
    const LEN: usize = 800_003;
    let graph = Graph::new();
    let [w, m] = [("w", 1), ("optimizer/w/momentum", 2)]
        .map(|it| graph.parameter(it.0, random(&[LEN], it.1)));
    let half = graph.parameter("half", tensor(&vec![bf16::ONE; LEN], &[LEN]));
    let (g, rate) = (graph.input("g", DType::F32, [LEN]), graph.literal(0.1, DType::F32));
    let mask = graph.constant(random(&[LEN], 3)).gt(0.0);
    let masked = momentum(&w, &m, &mask.select(&g.all_reduce(ReduceOp::Sum), 0.0));
    let narrow = g.cast(DType::BF16).all_reduce(ReduceOp::Avg);
    let adam = Adam::new().updates(&[half], &[narrow], &rate).unwrap();
    graph.define("train", &[], &Vec::from_iter(masked.into_iter().chain(adam))).unwrap();
    let jit = jit(false, 1);
    ranks(3, |world| {
        let gradient = random(&[LEN], 10 + world.rank() as u64);
        let [sharded, plain] = [true, false].map(|shard| {
            let builder = builder(&graph).world(world).jit(jit.clone());
            let mut session = builder.shard_updates(shard).build().unwrap();
            for _ in 0..2 {
                session.run("train", &feeds!["g" => &gradient]).unwrap();
            }
            assert_eq!(session.summary().sharded_updates, if shard { 2 } else { 0 });
            all_parameters(&mut session)
        });
        assert!(sharded == plain);
    });
}

/// Defines `train` from a weight, its state, and the reduced gradient. It may define more.
type Writer = fn(&Graph, &Value, &Value, &Value) -> Result<()>;

fn momentum(w: &Value, m: &Value, g: &Value) -> Vec<Update> {
    let faster = m * 0.9 + g;
    vec![m.assign(&faster), w.assign(&(w - faster * 0.1))]
}

fn with_average(w: &Value, g: &Value) -> (Value, Vec<Update>) {
    let (average, next) = (w.graph().parameter("average", counting(&[3, 5])), w - g * 0.1);
    let updates = vec![average.assign(&(&average * 0.9 + &next * 0.1)), w.assign(&next)];
    (average, updates)
}

#[test]
fn the_weight_stays_whole_beside_its_average() {
    let graph = Graph::new();
    let w = graph.parameter("w", counting(&[3, 5]));
    graph.define("train", &[], &with_average(&w, &w.sin().all_reduce(ReduceOp::Sum)).1).unwrap();
    ranks(2, |world| {
        let mut session = sharding(&graph).world(world).build().unwrap();
        session.run("train", &[]).unwrap();
        let is_whole = ["w", "average"].map(|name| session.parameter(name).is_ok());
        assert_eq!(is_whole, [true, false]);
    });
}

#[test]
fn hand_written_updates_are_rewritten_only_where_that_is_safe() {
    fn only(graph: &Graph, update: Update) -> Result<()> {
        graph.define("train", &[], &[update])
    }
    fn and(
        graph: &Graph,
        outputs: &[(&str, &Value)],
        updates: &[Update],
        w: &Value,
        m: &Value,
        g: &Value,
    ) -> Result<()> {
        graph.define("train", &[], &momentum(w, m, g))?;
        graph.define("other", outputs, updates)
    }
    let cases: [(&str, usize, Writer); 22] = [
        ("momentum", 1, |graph, w, m, g| graph.define("train", &[], &momentum(w, m, g))),
        ("a weight that is not read", 1, |graph, w, _, g| only(graph, w.assign(&g.sign()))),
        ("half precision", 1, |graph, w, _, _| {
            let half = graph.parameter("half", tensor(&[bf16::ONE; 15], &[3, 5]));
            let next = w - (graph.value("g")? * half.cast(DType::F32)).all_reduce(ReduceOp::Sum);
            graph.define(
                "train",
                &[("half", &half)],
                &[w.assign(&next), half.assign(&next.cast(DType::BF16))],
            )
        }),
        ("a mask", 1, |graph, w, _, g| {
            only(
                graph,
                w.assign(&(w - graph.constant(random(&[5, 3], 1)).t().gt(0.0).select(g, 0.0))),
            )
        }),
        ("a reduced count", 1, |graph, w, _, g| {
            let count = (graph.rank(WORLD, DType::F32) + 1.0).all_reduce(ReduceOp::Sum);
            only(graph, w.assign(&(w - g / count)))
        }),
        ("the old weight as an output", 1, |graph, w, m, g| {
            graph.define("train", &[("w", &w.t()), ("all", &w.all_gather())], &momentum(w, m, g))
        }),
        ("the weight as its own gradient", 1, |graph, w, _, _| {
            only(graph, w.assign(&(w.all_reduce(ReduceOp::Sum) * 0.25 + w)))
        }),
        ("weights that read each other", 2, |graph, w, m, g| {
            let other = g.graph().value("g")?.exp().all_reduce(ReduceOp::Max);
            graph.define("train", &[], &[w.assign(&(w - g * m)), m.assign(&(m - other * w))])
        }),
        ("two functions that both train", 1, |graph, w, m, g| {
            and(graph, &[], &momentum(w, m, &graph.value("g")?.all_reduce(ReduceOp::Min)), w, m, g)
        }),
        ("another function that sets the weight", 1, |graph, w, m, g| {
            and(graph, &[], &[w.assign(&(w * 2.0))], w, m, g)
        }),
        ("an average of a weight that nothing else reads", 0, |graph, w, _, g| {
            graph.define("train", &[], &with_average(w, g).1)
        }),
        ("another function that reads only that average", 0, |graph, w, _, g| {
            let (average, updates) = with_average(w, g);
            graph.define("train", &[], &updates)?;
            graph.define("other", &[("average", &average)], &[])
        }),
        ("no update to speak of", 0, |graph, w, _, g| only(graph, w.assign(g))),
        ("the gradient as an output", 0, |graph, w, m, g| {
            graph.define("train", &[("g", g)], &momentum(w, m, g))
        }),
        ("clipping by the norm", 0, |graph, w, _, g| {
            only(graph, w.assign(&(w - g / (g * g).sum_all().sqrt())))
        }),
        ("the new weight as an output", 0, |graph, w, _, g| {
            let next = w - g;
            graph.define("train", &[("w", &next)], &[w.assign(&next)])
        }),
        ("another function that reads both", 0, |graph, w, m, g| {
            and(graph, &[("sum", &(w + m))], &[], w, m, g)
        }),
        ("another function that resets the state", 0, |graph, w, m, g| {
            and(graph, &[("w", w)], &[m.assign(&(w * 0.0))], w, m, g)
        }),
        ("the rank", 0, |graph, w, _, g| {
            only(graph, w.assign(&(w - g * graph.rank(WORLD, DType::F32))))
        }),
        ("the rank's own gradient", 0, |graph, w, _, g| {
            only(graph, w.assign(&(w - g + graph.value("g")?)))
        }),
        ("a row that is broadcast", 0, |graph, w, _, g| {
            only(graph, w.assign(&(w - g * graph.constant(counting(&[5])))))
        }),
        ("a view in between", 0, |graph, w, _, g| only(graph, w.assign(&(w - g.t().t())))),
    ];
    ranks(2, |world| {
        let gradient = random(&[3, 5], 10 + world.rank() as u64);
        for (case, expected, write) in cases {
            let graph = Graph::new();
            let [m, w] = [("optimizer/w/momentum", 1), ("w", 2)]
                .map(|it| graph.parameter(it.0, random(&[3, 5], it.1)));
            let g = graph.input("g", DType::F32, [3, 5]).all_reduce(ReduceOp::Sum);
            write(&graph, &w, &m, &g).unwrap();
            let [sharded, plain] = both(&graph, world).map(|mut session| {
                let mut outputs = Vec::new();
                for function in
                    [graph.functions(), graph.functions(), vec!["train".into()]].concat()
                {
                    let got = session.run(&function, &feeds!["g" => &gradient]).unwrap();
                    outputs.extend(got.into_vec().iter().map(bytes));
                }
                (session.summary().sharded_updates, outputs, all_parameters(&mut session))
            });
            assert_eq!((sharded.0, plain.0), (expected, 0), "{case}");
            assert_eq!((sharded.1, sharded.2), (plain.1, plain.2), "{case}");
        }
    });
}

#[test]
fn ranks_that_differ_go_back_to_the_graph_as_written() {
    let graph = with_adam();
    let (bias, other) = ("layer1/bias", random(&[5], 9));
    ranks(3, |world| {
        let is_odd = world.rank() == 1;
        for (case, step) in
            ["rate", "weight", "the same weight"].into_iter().flat_map(|it| [(it, 0), (it, 2)])
        {
            let [sharded, plain] = [true, false].map(|shard| {
                let builder = builder(&graph).world(world).shard_updates(shard);
                let differs = |name: &str| case == "rate" || name == bias && case == "weight";
                let mut session = builder.may_differ(WORLD, differs).build().unwrap();
                for now in 0..4 {
                    let differs = is_odd && now == step;
                    match case {
                        "weight" if differs => session.set_parameter(bias, &other).unwrap(),
                        "the same weight" if differs => {
                            session.set_parameter(bias, &session.parameter(bias).unwrap()).unwrap()
                        }
                        _ => {}
                    }
                    train(&mut session, world, if differs && case == "rate" { 0.2 } else { 0.1 })
                        .unwrap();
                }
                (session.summary().sharded_updates, all_parameters(&mut session))
            });
            assert_eq!(sharded.0, if case == "the same weight" { 4 } else { 0 }, "{case}");
            assert_eq!(sharded.1, plain.1, "{case} at step {step}");
        }
    });
}

#[test]
fn ranks_that_were_given_different_state_are_told() {
    let graph = with_adam();
    ranks(2, |world| {
        let mut session = sharding(&graph).world(world).build().unwrap();
        train(&mut session, world, 0.1).unwrap();
        session.set_parameter(MEAN, &random(&[5, 5], world.rank() as u64)).unwrap();
        assert_says(train(&mut session, world, 0.1).unwrap_err(), &format!("differ in: {MEAN};"));
    });
}

#[test]
fn ranks_that_choose_differently_are_told() {
    let graph = with_adam();
    ranks(3, |world| {
        let builder = builder(&graph).world(world).shard_updates(world.rank() != 2);
        let error = train(&mut builder.build().unwrap(), world, 0.1).unwrap_err();
        assert_eq!(error.failure().map(|it| (it.cause(), it.rank())), Some((Cause::Mismatch, 2)));
    });
}

#[test]
fn a_rank_holds_only_its_share_of_the_state() {
    const LEN: usize = 30_000;
    let graph = Graph::new();
    let w = graph.parameter("w", counting(&[LEN]));
    let gradient = graph.input("g", DType::F32, [LEN]).all_reduce(ReduceOp::Sum);
    let updates = Adam::new().updates(&[w], &[gradient], &graph.literal(0.1, DType::F32));
    graph.define("train", &[], &updates.unwrap()).unwrap();
    let (folder, gradient) = (tempfile::tempdir().unwrap(), counting(&[LEN]));
    ranks(3, |world| {
        let (device, tracker) = tracked_device();
        let mut session = sharding(&graph).world(world).device(device).build().unwrap();
        let allocations = [(); 3].map(|()| {
            session.run("train", &feeds!["g" => &gradient]).unwrap();
            tracker.stats().allocations
        });
        assert_eq!(allocations[1], allocations[2]);
        // The weights, and a third of each moment.
        let needed = 4 * (LEN + 2 * LEN / 3);
        assert!(
            (needed..needed * 9 / 8).contains(&tracker.stats().peak_bytes),
            "{:?}",
            tracker.stats()
        );
        session.save_checkpoint(folder.path().join("file")).unwrap();
        session.load_checkpoint(folder.path().join("file")).unwrap();
        assert!(tracker.stats().live_bytes < needed * 9 / 8, "{:?}", tracker.stats());
    });
}

#[test]
fn sharded_state_is_read_by_the_shard_or_after_a_gather() {
    let (graph, folder) = (with_adam(), tempfile::tempdir().unwrap());
    ranks(2, |world| {
        let [mut session, mut plain] = both(&graph, world);
        assert_eq!(floats(&session.parameter(MEAN).unwrap()), [0.0; 25]);
        train(&mut session, world, 0.1).unwrap();
        train(&mut plain, world, 0.1).unwrap();
        let path = folder.path().join(world.rank().to_string());
        for error in [
            session.parameter(MEAN).err(),
            session.to_graph().err(),
            session.save_weights(&path).err(),
        ] {
            assert!(matches!(error, Some(Error::Unavailable(_))));
            assert_says(error.unwrap(), "call gather_state on every rank first");
        }
        let (whole, (range, shard)) =
            (plain.parameter(MEAN).unwrap(), session.parameter_shard(MEAN).unwrap());
        assert_eq!(range, [0..13, 13..25][world.rank()]);
        assert_eq!(floats(&shard), floats(&whole)[range]);
        assert_eq!(session.parameter_shard("layer0/bias").unwrap().0, 0..5);

        session.save_some_weights(&path, ["layer0/bias", "layer0/bias"]).unwrap();
        let mut fresh = builder(&graph).build().unwrap();
        fresh.load_some_weights(&path, ["layer0/bias"]).unwrap();
        assert_eq!(
            bytes(&fresh.parameter("layer0/bias").unwrap()),
            bytes(&plain.parameter("layer0/bias").unwrap())
        );

        // A function without the update needs no other rank.
        if world.rank() == 0 {
            let feeds = feeds!["x" => &whole];
            let losses = [&mut session, &mut plain]
                .map(|it| floats(&it.run("evaluate", &feeds).unwrap()[0]));
            assert_eq!(losses[0], losses[1]);
        }
        session.gather_state().unwrap();
        assert_eq!(bytes(&session.parameter(MEAN).unwrap()), bytes(&whole));
        for session in [&mut session, &mut plain] {
            train(session, world, 0.1).unwrap();
            session.set_parameter(MEAN, &counting(&[5, 5])).unwrap();
            train(session, world, 0.1).unwrap();
        }
        assert_eq!(session.summary().sharded_updates, 4);
        assert_eq!(all_parameters(&mut session), all_parameters(&mut plain));
    });
}

/// Notes whether each collective's gradient and results were finite, and stops where it is told to.
#[derive(Default)]
struct Finiteness {
    seen: Vec<(bool, bool)>,
    stops_after: Option<usize>,
}

impl Observer for Finiteness {
    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let is_finite =
            |it: &Seen<'_>| it.tensor.to_vec::<f32>().unwrap().iter().all(|it| it.is_finite());
        if event.node().is_collective() && event.outputs().len() == 3 {
            assert_eq!(event.inputs()[0].values[0], event.node().inputs()[0]);
            self.seen.push((is_finite(&event.inputs()[0]), is_finite(&event.outputs()[0])));
        }
        if Some(self.seen.len()) == self.stops_after { Err("stop".into()) } else { Ok(()) }
    }
}

#[test]
fn an_observer_sees_whose_gradient_was_not_finite() {
    let graph = with_adam();
    ranks(3, |world| {
        let mut observer = Finiteness::default();
        let mut session = sharding(&graph).world(world).observer(&mut observer).build().unwrap();
        let x = tensor(&[if world.rank() == 1 { f32::NAN } else { 1.0 }; 5], &[1, 5]);
        session.run("train", &feeds!["x" => &x, "rate" => 0.1]).unwrap();
        drop(session);
        assert_eq!(observer.seen, [(world.rank() != 1, false); 4]);
    });
}

#[test]
fn a_run_that_its_observer_stops_has_changed_nothing() {
    let graph = with_adam();
    ranks(2, |world| {
        let observer = Finiteness { stops_after: Some(2), ..Finiteness::default() };
        let mut session = sharding(&graph).world(world).observer(observer).build().unwrap();
        assert_says(train(&mut session, world, 0.1).unwrap_err(), "stop");
        for node in graph.nodes().iter().filter(|node| node.is_parameter()) {
            let (range, now) = session.parameter_shard(&node.name()).unwrap();
            let first = node.tensor().unwrap().contiguous().unwrap();
            let first = first.reshape(&[first.layout().len()]).unwrap().slice(0, range, 1).unwrap();
            assert_eq!(bytes(&now), bytes(&first));
        }
    });
}

#[test]
fn a_bad_feed_is_refused_before_any_update_and_can_be_fed_again() {
    let graph = Graph::new();
    let w = graph.parameter("w", counting(&[4]));
    let picked = w.lookup(&graph.input("id", DType::U8, [1]));
    let next = &w - (&w + 1.0).all_reduce(ReduceOp::Sum);
    graph.define("train", &[("picked", &picked)], &[w.assign(&next)]).unwrap();
    ranks(2, |world| {
        let mut session = sharding(&graph).world(world).build().unwrap();
        let mut run = |id: u8| session.run("train", &feeds!["id" => &tensor(&[id], &[1])]);
        if world.rank() == 1 {
            assert_says(run(9).unwrap_err(), "index 9");
        }
        assert_eq!(floats(&run(3).unwrap()["picked"]), [3.0]);
        assert_eq!(floats(&session.parameter("w").unwrap()), [-2.0, -3.0, -4.0, -5.0]);
    });
}

#[test]
fn a_retry_with_other_numbers_is_compared_again() {
    let graph = Graph::new();
    let w = graph.parameter("w", counting(&[2]));
    let gradient = w.lookup(&graph.input("ids", DType::U8, [2])).all_reduce(ReduceOp::Sum);
    let next = &w - graph.scalar("rate", DType::F32) * gradient;
    graph.define("train", &[], &[w.assign(&next)]).unwrap();
    for all_fail in [true, false] {
        ranks(2, |world| {
            let builder = sharding(&graph).world(world).may_differ(WORLD, |_| true);
            let mut session = builder.build().unwrap();
            let mut run = |id: u8, rate: usize| {
                session
                    .run("train", &feeds!["ids" => &tensor(&[id; 2], &[2]), "rate" => rate as f32])
            };
            if all_fail || world.rank() == 1 {
                assert_says(run(9, 1).unwrap_err(), "index 9");
            }
            let outcome = run(1, 1 + world.rank() + usize::from(all_fail));
            if !all_fail {
                return assert_says(outcome.unwrap_err(), "called all_reduce_update");
            }
            let expected = [[-4.0, -3.0], [-6.0, -5.0]][world.rank()];
            assert_eq!(floats(&session.parameter("w").unwrap()), expected);
        });
    }
}

/// Ends the process when it is about to start the update of this number.
struct DiesAt(usize, Box<dyn Fn() + Send>);

impl Observer for DiesAt {
    fn before(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        if event.node().is_collective() && event.inputs().len() > 1 {
            self.0 = self.0.checked_sub(1).unwrap_or_else(|| {
                self.1();
                std::process::exit(0)
            });
        }
        Ok(())
    }
}

#[test]
fn a_death_in_mid_step_leaves_no_torn_parameter_in_use() {
    for updates in [0, 2] {
        Job::new(2).label(updates).only("auto").run(|_| {
            let world = std::sync::Arc::new(ProcessGroup::from_env().unwrap());
            let (graph, folder) = (with_adam(), tempfile::tempdir().unwrap());
            let path = folder.path().join("checkpoint");
            let mut session = sharding(&graph).world(world.clone()).build().unwrap();
            train(&mut session, &world, 0.1).unwrap();
            session.save_checkpoint(&path).unwrap();
            let before = bytes(&session.parameter("layer1/bias").unwrap());
            if world.rank() == 1 {
                // A call that is refused still waits for the collectives before it.
                let (group, _) = (world.clone(), folder.close());
                let finish = move || _ = group.broadcast(&mut [0u8], 9);
                session.set_observer(Some(Box::new(DiesAt(updates, Box::new(finish)))));
            }
            assert_says(train(&mut session, &world, 0.1).unwrap_err(), "rank 1");
            if updates > 0 {
                let x = random(&[1, 5], 0);
                let errors = [
                    session.parameter("layer1/bias").err(),
                    session.run("evaluate", &feeds!["x" => &x]).err(),
                    session.save_checkpoint(&path).err(),
                ];
                errors.into_iter().for_each(|it| assert_says(it.unwrap(), "partly updated"));
                session.load_checkpoint(&path).unwrap();
                session.run("evaluate", &feeds!["x" => &x]).unwrap();
            }
            assert_eq!(bytes(&session.parameter("layer1/bias").unwrap()), before);
        });
    }
}
