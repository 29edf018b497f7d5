//! Each rank here is a process.

use rankwise_runtime::*;

use crate::support::*;
use rankwise_harness::{Job, wait_until};

#[test]
pub fn every_collective_gives_the_right_values_and_gradients() {
    Job::new(3).run(|me| {
        let world = ProcessGroup::from_env().unwrap();
        let pair = world.split(u64::from(me.rank == 2), 0).unwrap();
        let graph = Graph::new();
        let (rank, r) = (graph.rank(WORLD, DType::F32), me.rank as f32);
        // Rank r has 10 r + [0, 1, 2], through a view that is not contiguous.
        let x = (graph.constant(counting(&[3, 1])) + &rank * 10.0)
            .broadcast_to([3, 2])
            .slice(1, ..1)
            .squeeze(1);
        let in_pair =
            if me.rank == 2 { ([20.0, 21.0, 22.0], 3.0) } else { ([10.0, 12.0, 14.0], 3.0) };
        // Rank r's objective is r + 1 times the sum of its result.
        let cases: [(Value, &[f32], [f32; 3]); 10] = [
            (x.all_reduce(ReduceOp::Sum), &[30.0, 33.0, 36.0], [6.0; 3]),
            (x.all_reduce(ReduceOp::Avg), &[10.0, 11.0, 12.0], [2.0; 3]),
            (x.all_reduce(ReduceOp::ScaledSum(2.0)), &[60.0, 66.0, 72.0], [12.0; 3]),
            (x.broadcast_from(1), &[10.0, 11.0, 12.0], [if me.rank == 1 { 6.0 } else { 0.0 }; 3]),
            (x.all_gather(), &[0.0, 1.0, 2.0, 10.0, 11.0, 12.0, 20.0, 21.0, 22.0], [6.0; 3]),
            (x.reduce_scatter(ReduceOp::Sum), &[30.0 + 3.0 * r], [1.0, 2.0, 3.0]),
            (x.reduce_scatter(ReduceOp::Avg), &[10.0 + r], [1.0 / 3.0, 2.0 / 3.0, 1.0]),
            (x.reduce_scatter(ReduceOp::ScaledSum(2.0)), &[60.0 + 6.0 * r], [2.0, 4.0, 6.0]),
            (x.all_to_all(), &[r, 10.0 + r, 20.0 + r], [1.0, 2.0, 3.0]),
            (
                x.collective(Collective::AllReduce(ReduceOp::Sum), "pair"),
                &in_pair.0,
                [in_pair.1; 3],
            ),
        ];
        for (y, expected, slope) in cases {
            let gradient = (y.sum_all() * (&rank + 1.0)).gradients(&[&x]).unwrap().remove(0);
            let name = define(&[&y, &gradient], &[], &graph);
            let loaded = Graph::from_bytes(&graph.to_bytes().unwrap(), &[]).unwrap();
            let mut session = builder(&loaded).world(&world).group("pair", &pair).build().unwrap();
            let got = session.run(&name, &[]).unwrap();
            assert_eq!((&*floats(&got[0]), &*floats(&got[1])), (expected, &slope[..]), "{y:?}");
        }

        let name = define(&[&x.slice(0, 1..).all_to_all()], &[], &graph);
        let error = builder(&graph).world(&world).build().unwrap().run(&name, &[]).unwrap_err();
        assert_says(error, "a first axis of 2 can't be split among 3 ranks");
        assert_says(failure(&x.all_gather(), &[]), "no group named \"world\"");
        world.barrier().unwrap();
    });
}

fn data_parallel(width: usize) -> Graph {
    let graph = Graph::new();
    let loss = network(&graph, 3, width);
    let updates = descend(&loss, |gradient| gradient.all_reduce(ReduceOp::Avg));
    graph.define("train", &[("loss", &loss)], &updates).unwrap();
    graph
}

fn weights(session: &Session<'_>) -> Vec<f32> {
    let graph = session.to_graph().unwrap();
    graph.nodes().iter().filter_map(Node::tensor).flat_map(floats).collect()
}

#[test]
fn ranks_agree_on_the_order_whatever_their_shapes_and_settings() {
    struct WatchAll;
    impl Observer for WatchAll {
        fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
            step.order().iter().for_each(|&node| step.watch(node));
            Ok(())
        }
    }
    Job::new(3).run(|me| {
        let (world, (device, tracker)) = (ProcessGroup::from_env().unwrap(), tracked_device());
        let builder = builder(&data_parallel(8)).world(&world).device(device);
        let builder = match me.rank {
            0 => builder,
            1 => builder.optimize(false),
            _ => builder.observer(WatchAll),
        };
        // The mean of equal rows is the same for any number of them.
        let rows = Vec::from_iter((0..3).map(|rank| floats(&random(&[8], rank))));
        let share = tensor(&rows[me.rank].repeat(1 << me.rank), &[1 << me.rank, 8]);
        let (mut together, whole) = (builder.build().unwrap(), tensor(&rows.concat(), &[3, 8]));
        let graph = Graph::new();
        let loss = network(&graph, 3, 8);
        graph.define("train", &[], &descend(&loss, Value::clone)).unwrap();
        let mut alone = session(&graph);
        let allocations = [(); 5].map(|()| {
            together.run("train", &feeds!["x" => &share, "rate" => 0.1]).unwrap();
            alone.run("train", &feeds!["x" => &whole, "rate" => 0.1]).unwrap();
            tracker.stats().allocations
        });
        // An observed run makes new parameters beside the old, which takes a second set.
        let steady = &allocations[usize::from(me.rank == 2)..];
        assert!(steady.iter().all(|count| *count == steady[0]), "{allocations:?}");
        assert_close(&weights(&together), &weights(&alone), 1e-5);
        assert_eq!(together.summary().collectives, 6);
    });
}

/// Calls a function before each node, with `false`, and after it, with `true`.
struct Around<F>(F);

impl<F: FnMut(&Node, bool) -> Result<(), Stop> + Send> Observer for Around<F> {
    fn before(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.0(event.node(), false)
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.0(event.node(), true)
    }
}

fn is_first_layers_gradient(node: &Node) -> bool {
    node.scope() == "gradients/layer0" && node.kind() == "matmul"
}

/// Rank 0 comes to the end of its backward pass while rank 1 has not begun, so it waited for no
/// collective. It stays there until rank 1 has the results of four, so they run without its help.
#[test]
fn collectives_overlap_the_backward_pass() {
    Job::new(2).run(|me| {
        let (world, graph) = (ProcessGroup::from_env().unwrap(), data_parallel(128));
        let (nodes, mut started, mut ended) = (graph.nodes(), Vec::new(), 0);
        let observer = Around(|node: &Node, has_run: bool| {
            match (node.is_collective(), has_run) {
                (true, false) => started.push(nodes[node.inputs()[0].node.0].scope()),
                (true, true) => ended += 1,
                _ => {}
            }
            if me.rank == 0 && is_first_layers_gradient(node) {
                me.reach("backward");
                me.wait_for("reduced", [1]);
            } else if me.rank == 1 && ended == 4 {
                me.reach("reduced");
            } else if me.rank == 1 {
                me.wait_for("backward", [0]);
            }
            Ok(())
        });
        let mut session = builder(&graph).world(&world).observer(observer).build().unwrap();
        session.run("train", &feeds!["x" => &random(&[4, 128], 0), "rate" => 0.1]).unwrap();
        drop(session);
        assert_eq!(started, [2, 2, 1, 1, 0, 0].map(|layer| format!("gradients/layer{layer}")));
    });
}

#[test]
pub fn a_rank_that_fails_between_collectives_is_named_and_no_parameter_changes() {
    Job::new(2).run(|me| {
        let world = ProcessGroup::from_env().unwrap();
        let mut session = builder(&data_parallel(8)).world(&world).build().unwrap();
        let before = weights(&session);
        if me.rank == 1 {
            let stop = |node: &Node, _| {
                if is_first_layers_gradient(node) { Err("gave up".into()) } else { Ok(()) }
            };
            session.set_observer(Some(Box::new(Around(stop))));
        }
        let error =
            session.run("train", &feeds!["x" => &random(&[4, 8], 0), "rate" => 0.1]).unwrap_err();
        assert_says(&error, "gave up");
        if me.rank == 0 {
            let Some(Fault::Collective(cause)) = error.fault() else { panic!("{error}") };
            assert_eq!(cause.failure().unwrap().rank(), 1);
            assert_says(&error, "node all_reduce#");
        }
        assert_eq!(weights(&session), before);
        wait_until(|| world.error().is_some());
    });
}

#[test]
pub fn replicas_never_drift_apart_unnoticed() {
    Job::new(2).run(|me| {
        let (world, graph) = (ProcessGroup::from_env().unwrap(), Graph::new());
        // Only with two rows does the bias's gradient need a sum, which must not change the order.
        let x = graph.constant(counting(&[me.rank + 1, 1]));
        let [w, b] = ["w", "b"].map(|name| graph.parameter(name, counting(&[1, 1])));
        let y = (x.matmul(&w) + &b).sum_all();
        let gradients = y.gradients(&[&w, &b]).unwrap();
        let dw = gradients[0].all_reduce(ReduceOp::Sum);
        let db = gradients[1].all_reduce(ReduceOp::Sum);
        let late = w.lookup(&graph.input("id", DType::U8, [1]));
        graph.define("train", &[("late", &late)], &[w.assign(&dw), b.assign(&db)]).unwrap();
        let mut session = builder(&graph).world(&world).build().unwrap();
        session.run("train", &feeds!["id" => &tensor(&[0u8], &[1])]).unwrap();
        assert_eq!(weights(&session).split_off(me.rank + 1), [1.0, 3.0]);
        world.barrier().unwrap();
        me.meet("trained", 0..2);

        // Rank 1 fails after its last collective has started. Rank 0 learns of it, now or next.
        let id = tensor(&[me.rank as u8], &[1]);
        let error = (0..2).find_map(|_| session.run("train", &feeds!["id" => &id]).err());
        assert_says(error.unwrap(), "index 1, at place 0, is not in 0..1");
    });
}
