//! Every rank of a job tells the same story. The ranks are processes, set up by the environment.

use std::fs;

use rankwise_harness::{Job, Rank};
use rankwise_runtime::{DType, Graph, ProcessGroup, ReduceOp, Session, Value, feeds};
use rankwise_watch::{Finding, Probe, Watch, attach};
use tempfile::TempDir;

use crate::support::*;

/// Runs `body` on each rank with `RANKWISE_WATCH=nan`, and returns the dumps that are left.
fn watched(size: usize, body: impl FnOnce(&Rank, &ProcessGroup)) -> Vec<(usize, String)> {
    let dumps = (!rankwise_harness::is_rank()).then(|| TempDir::new().unwrap());
    let folder = dumps.as_ref().map(|dumps| dumps.path().to_owned()).unwrap_or_default();
    let job = Job::new(size).only("auto").env("RANKWISE_WATCH", "nan");
    job.env("RANKWISE_WATCH_DIR", &folder).run(|me| body(me, &ProcessGroup::from_env().unwrap()));
    let found = fs::read_dir(folder).unwrap().map(|it| Finding::load(it.unwrap().path()).unwrap());
    found.map(|finding| (finding.rank, finding.node)).collect()
}

/// Runs a function of `x` until it fails. Each rank feeds 1, but `bad` at the second step.
fn fail(world: &ProcessGroup, bad: &[f32], build: impl FnOnce(&Value) -> Value) -> Finding {
    let graph = Graph::new();
    graph.define("f", &[("y", &build(&graph.input("x", DType::F32, [1])))], &[]).unwrap();
    let mut session = Session::builder(&graph).world(world).build().unwrap();
    attach(&mut session).unwrap();
    let steps = [1.0, bad[world.rank()]].into_iter().chain(std::iter::repeat(1.0));
    let mut errors = steps.filter_map(|x| session.run("f", &feeds! { "x" => &row(&[x]) }).err());
    finding(&errors.next().unwrap())
}

#[test]
fn of_several_ranks_the_earliest_node_wins_and_then_the_lowest_rank() {
    let dumps = watched(4, |_, world| {
        let found = fail(world, &[0.25, 1.0, -1.0, -2.0], |x| {
            (x.sqrt().named("first") - 0.75).sqrt().named("second").all_reduce(ReduceOp::Sum)
        });
        assert_eq!((found.rank, found.step, &*found.node), (2, 2, "first"));
    });
    assert_eq!(dumps, [(2, "first".into())]);
}

#[test]
fn an_infinity_is_stopped_before_a_sum_spreads_it() {
    watched(2, |_, world| {
        let found = fail(world, &[1.0, 100.0], |x| {
            let power = x.exp().named("power").all_reduce(ReduceOp::Max).named("max");
            power.all_reduce(ReduceOp::Sum).named("sum")
        });
        assert_eq!((found.rank, &*found.node), (1, "power"));
        assert_says(found, "which was about to enter sum");
    });
}

#[test]
fn an_infinity_that_was_gathered_is_traced_to_the_rank_that_made_it() {
    watched(3, |_, world| {
        let found = fail(world, &[1.0, 1.0, 100.0], |x| x.exp().named("power").all_gather() * 0.0);
        assert_eq!((found.rank, &*found.node), (2, "power"));
    });
}

#[test]
fn a_sum_that_overflows_is_itself_to_blame() {
    watched(2, |_, world| {
        let found = fail(world, &[3e38, 3e38], |x| x.all_reduce(ReduceOp::Sum).named("sum") * 0.0);
        assert_eq!((found.rank, &*found.node), (0, "sum"));
        assert_says(found, "either the reduction overflowed");
    });
}

#[test]
fn ranks_that_never_communicate_stop_too() {
    watched(2, |_, world| assert_eq!(fail(world, &[1.0, -1.0], Value::sqrt).rank, 1));
}

#[test]
fn a_probe_knows_its_rank_with_no_group_given_or_formed() {
    let report = || {
        let dumps = TempDir::new().unwrap();
        let mut probe = Watch::new(options("nan", &dumps)).unwrap().probe();
        let error = probe.report("x", &row(&[f32::NAN])).unwrap_err();
        error.finding().unwrap().rank
    };
    Job::new(2).only("auto").run(|me| {
        assert_eq!(report(), me.rank);
        let _world = ProcessGroup::from_env().unwrap();
        assert_eq!(report(), 0, "now they agree on one finding");
    });
}

#[test]
fn a_nan_made_by_the_optimiser_is_not_hidden_in_a_sharded_update() {
    watched(2, |_, world| {
        let graph = Graph::new();
        let (x, w) = (graph.input("x", DType::F32, [2]), graph.parameter("w", row(&[1.0, 1.0])));
        let gradient = (&x * &w).all_reduce(ReduceOp::Sum);
        graph
            .define("f", &[], &[w.assign(&(&w - (&gradient / gradient.abs()).named("sign")))])
            .unwrap();
        let mut session =
            Session::builder(&graph).world(world).shard_updates(true).build().unwrap();
        attach(&mut session).unwrap();
        let error = session.run("f", &feeds! { "x" => &row(&[0.0, 1.0]) }).unwrap_err();
        assert_eq!(finding(&error).node, "sign");
    });
}

#[test]
fn probes_name_the_rank_whose_gradient_overflowed_a_step_before_the_nan() {
    watched(2, |me, world| {
        let (mut probe, mut weight) = (Probe::from_env(Some(world)).unwrap(), [1.0f32]);
        let mut step = |step| -> Result<(), Box<dyn std::error::Error>> {
            let mut gradient = [if (me.rank, step) == (1, 3) { INF } else { weight[0] }];
            probe.report_slice("gradient", &gradient, &[1])?;
            world.all_reduce(&mut gradient, ReduceOp::Avg)?;
            weight[0] -= 0.1 * gradient[0];
            probe.report_slice("weight", &weight, &[1])?;
            Ok(probe.end_step()?)
        };
        assert_says(
            (1..9).try_for_each(&mut step).unwrap_err(),
            "rank 1, step 3: gradient (report",
        );
    });
}

#[test]
fn a_variable_that_is_wrong_or_has_no_effect_is_reported() {
    let session = || {
        let graph = Graph::new();
        graph.define("f", &[("y", &graph.constant(row(&[1.0])))], &[]).unwrap();
        Session::new(&graph).unwrap()
    };
    let job = |name, value| Job::new(1).only("auto").env(name, value);
    job("RANKWISE_WATCH", "nan").run(|me| {
        session().run("f", &[]).unwrap();
        assert_says(me.output(0), "RANKWISE_WATCH is set, but this program has not attached");
    });
    job("RANKWISE_DEBUGGER", "127.0.0.1:50051").run(|me| {
        let mut session = session();
        attach(&mut session).unwrap();
        session.run("f", &[]).unwrap();
        assert_says(me.output(0), "RANKWISE_DEBUGGER is set, but this program has not attached");
    });
    job("RANKWISE_WATCH", "nan@lyaer").run(|me| {
        let mut session = session();
        attach(&mut session).unwrap();
        session.run("f", &[]).unwrap();
        assert_says(me.output(0), "the watch \"nan@lyaer\" covers no node of this graph");
        assert!(!me.output(0).contains("has not attached"));
    });
    job("RANKWISE_WATCH", "nna").run(|_| {
        assert_says(
            attach(&mut session()).unwrap_err(),
            "RANKWISE_WATCH is \"nna\", but \"nna\" is no",
        );
    });
}
