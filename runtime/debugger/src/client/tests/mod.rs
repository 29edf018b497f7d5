mod modules;
mod ranks;
pub(super) mod server;

use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rankwise_devices::bf16;
use rankwise_runtime::{DType, Device, Graph, Result, Session, Tensor, TensorRef, feeds};

use self::server::{Call, Server, condition, floats, run, view};
use crate::proto::WatchpointHit;
use crate::proto::event_reply::Cmd;
use crate::proto::view_cmd::Level;
use crate::proto::watch_condition::Condition as Kind;
use crate::proto::watchpoint_hit::Cause;
use crate::{Debugger, Error, Options};

fn debugger(server: &Server) -> Debugger {
    Debugger::new(Options { server: Some(server.address.clone()), ..Options::default() }).unwrap()
}

/// `y` is one kernel, and `w` grows by 1 in each step.
fn small() -> Graph {
    let (graph, cpu) = (Graph::new(), Device::cpu());
    let x = graph.input("x", DType::F32, [2]);
    let _scope = graph.scope("net");
    let w = graph.parameter("w", Tensor::from_slice(&cpu, &[0.0f32, 1.0], &[2]).unwrap());
    let sum = (&x + &w).named("sum");
    let y = (sum.exp().named("power") * 0.0).named("y");
    graph.define("f", &[("y", &y)], &[w.assign(&(&w + 1.0).named("next"))]).unwrap();
    graph
}

/// Feeds `[step * size, 0]`, and returns the number of kernels of each step.
fn job(debugger: Debugger, steps: u8, size: f32) -> JoinHandle<Result<Vec<usize>>> {
    thread::spawn(move || {
        let mut session = Session::new(&small())?;
        debugger.attach(&mut session);
        let mut step = |step| {
            let x = [f32::from(step) * size, 0.0];
            session.run("f", &feeds! { "x" => TensorRef::from_slice(&x, &[2])? })?;
            Ok(session.summary().kernels)
        };
        (1..=steps).map(&mut step).collect()
    })
}

fn names(hits: &[WatchpointHit]) -> Vec<(&str, Cause)> {
    hits.iter().map(|hit| (hit.tensor.as_ref().unwrap().node_name(), hit.cause())).collect()
}

#[test]
fn a_token_does_not_keep_a_job_from_its_users_own_mindinsight() {
    let server = Server::start(false);
    let (address, token) = (Some(server.address.clone()), Some("0123456789abcdef".into()));
    let options = Options { server: address, token, ..Options::default() };
    let job = job(Debugger::new(options).unwrap(), 1, 10.0);
    server.greet();
    drop(server);
    job.join().unwrap().unwrap();
}

#[test]
fn this_steps_values_and_the_last_can_be_viewed_even_inside_a_fusion() {
    let server = Server::start(true);
    let job = job(debugger(&server), 2, 10.0);
    assert_eq!(server.greet()[0].parameters[0].full_name(), "net/w");
    assert_eq!(server.floats("net/w", ""), [0.0, 1.0]);
    assert_eq!([1, 2].map(|_| server.run("step").1.cur_step), [1, 2]);
    assert_eq!(["", "prev"].map(|it| server.floats("net/sum", it)), [[21.0, 2.0], [10.0, 1.0]]);
    assert_eq!(["", "prev"].map(|it| server.floats("net/w", it)), [[2.0, 3.0], [1.0, 2.0]]);
    let Call::Summaries(found) = server.view("x", "", Level::Statistics) else { panic!() };
    let statistics = found[0].statistics.unwrap();
    assert_eq!((statistics.max_value, statistics.zero_count, statistics.count), (20.0, 1, 2));
    let Call::Bases(found) = server.view("net/y", "", Level::Base) else { panic!() };
    assert_eq!((found[0].data_type, &found[0].shape[..], found[0].data_size), (11, &[2][..], 8));
    let Call::Tensors(found) = server.view("nothing", "", Level::Value) else { panic!() };
    assert_eq!((found[0].absent(), found[0].finished()), ("the job has no such node", true));
    server.say(run("step"));
    job.join().unwrap().unwrap();
    assert!(
        matches!(server.next(), Call::Metadata(it) if it.training_done && it.failure.is_empty())
    );
}

#[test]
fn a_watchpoint_splits_its_fusion_stops_at_once_and_can_be_rechecked_and_deleted() {
    let server = Server::start(true);
    let job = job(debugger(&server), 4, 10.0);
    server.greet();
    server.run("step");
    let above = |limit| Some(condition(Kind::TensorTooLarge, &[("max_gt", limit)]));
    server.watch(1, above(5.0), &["net/sum"]);
    assert_eq!(names(&server.run("recheck").0), [("net/sum", Cause::Unknown)]);
    server.watch(1, above(25.0), &["net/sum"]);
    assert_eq!(server.run("recheck").0, []);
    assert_eq!(server.run("step").0, []);
    let (hits, place) = server.run("step");
    assert_eq!((place.cur_step, &*place.cur_node, hits[0].id), (3, "net/sum", 1));
    assert_eq!(hits[0].watch_condition.as_ref().unwrap().params[0].actual_value, 32.0);
    assert_eq!(server.floats("net/y", "").len(), 0, "it has not run yet");
    server.watch(1, None, &[]);
    assert_eq!([3, 4].map(|_| server.run("step").0.len()), [0, 0]);
    server.say(run("step"));
    assert_eq!(job.join().unwrap().unwrap(), [2, 3, 3, 2]);
}

#[test]
fn watching_everything_for_nan_splits_nothing_and_names_the_overflow() {
    let server = Server::start(true);
    let job = job(debugger(&server), 2, 50.0);
    server.greet();
    server.watch(7, Some(condition(Kind::Nan, &[])), &["*"]);
    assert_eq!(server.run("step").0, []);
    let hits = server.run("step").0;
    assert_eq!(names(&hits), [("net/power", Cause::Origin), ("net/y", Cause::PassedOn)]);
    assert_eq!(server.floats(hits[0].inputs[0].node_name(), ""), [101.0, 2.0]);
    server.run("step");
    assert_eq!(names(&server.run("recheck").0), names(&hits));
    server.say(run("step"));
    assert_eq!(job.join().unwrap().unwrap(), [2, 2]);
}

#[test]
fn a_threshold_on_a_scope_is_hit_inside_a_fusion_and_splits_none() {
    for hold_limit in [0, 1 << 20] {
        let server = Server::start(true);
        let options =
            Options { server: Some(server.address.clone()), hold_limit, ..Options::default() };
        let job = job(Debugger::new(options).unwrap(), 2, 1.0);
        server.greet();
        server.watch(1, Some(condition(Kind::TensorTooLarge, &[("max_gt", 4.0)])), &["net/"]);
        assert_eq!(server.run("step").0, []);
        let hits = server.run("step").0;
        assert_eq!(names(&hits), [("net/power", Cause::Unknown)]);
        assert_eq!(hits[0].watch_condition.as_ref().unwrap().params[0].actual_value.round(), 20.0);
        drop(server);
        assert_eq!(job.join().unwrap().unwrap(), [2, 2]);
    }
}

#[test]
fn a_nan_inside_a_fusion_is_a_hit_unless_it_is_selected_away() {
    let server = Server::start(true);
    let debugger = debugger(&server);
    let job = thread::spawn(move || {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, [1]);
        let guarded = x.gt(0.0).select(&x.sqrt(), &x);
        graph.define("f", &[("y", &(x + 2.0).log().named("log").lt(&guarded))], &[]).unwrap();
        let mut session = Session::new(&graph).unwrap();
        debugger.attach(&mut session);
        for x in [[-1f32], [-3.0]] {
            session.run("f", &feeds! { "x" => TensorRef::from_slice(&x, &[1]).unwrap() }).unwrap();
        }
        session.summary().kernels
    });
    server.greet();
    server.watch(1, Some(condition(Kind::Nan, &[])), &["*"]);
    server.watch(2, Some(condition(Kind::TensorTooLarge, &[("max_gt", 4.0)])), &["*"]);
    assert_eq!(server.run("step").0, []);
    let hits = server.run("step").0;
    assert_eq!(names(&hits), [("log", Cause::Origin), ("log", Cause::Unknown)]);
    assert_eq!(names(&server.run("recheck").0), names(&hits));
    drop(server);
    assert_eq!(job.join().unwrap(), 1);
}

#[test]
fn a_value_that_is_too_large_to_hold_is_still_watched() {
    let server = Server::start(true);
    let options =
        Options { server: Some(server.address.clone()), hold_limit: 4, ..Options::default() };
    let job = job(Debugger::new(options).unwrap(), 1, 100.0);
    server.greet();
    server.watch(1, Some(condition(Kind::Nan, &[])), &["net/"]);
    assert_eq!(names(&server.run("step").0)[0], ("net/power", Cause::Origin));
    assert_eq!(
        [server.floats("net/sum", "")[0], server.floats("net/power", "")[0]],
        [100.0, f32::INFINITY]
    );
    let Call::Tensors(found) = server.view("net/y", "", Level::Value) else { panic!() };
    assert!(found[0].absent().contains("over what the job may hold"));
    drop(server);
    job.join().unwrap().unwrap();
}

#[test]
fn mindinsight_gets_its_own_names_and_a_stop_for_each_node() {
    let server = Server::start(false);
    let job = job(debugger(&server), 9, 1.0);
    assert_eq!(server.greet()[0].parameters[0].name(), "net.w.weight");
    let moved = "Default/net/net.w.weight";
    let zero = condition(Kind::TensorInitialization, &[("min_lt", 0.5)]);
    server.watch(1, Some(zero), &[moved]);
    let change = [("abs_mean_update_ratio_lt", 0.5)];
    server.watch(2, Some(condition(Kind::TensorChangeTooSmall, &change)), &[moved]);
    assert_eq!(Vec::from_iter(server.run("recheck").0.iter().map(|hit| hit.id)), [1]);
    let nodes = [(); 6].map(|()| server.run("node").1.cur_node.replace("Default/", ""));
    assert_eq!(nodes, ["x", "net/sum", "net/power", "net/y", "net/next", ""]);
    assert_eq!(server.run("step").0, []);
    let (hits, place) = server.run("step");
    assert_eq!((names(&hits)[0].0, hits[0].id, place.cur_step), (moved, 2, 3));
    server.say(Cmd::Exit(true));
    assert!(matches!(Error::of(&job.join().unwrap().unwrap_err()), Some(Error::Ended)));
}

#[test]
fn large_graphs_and_tensors_travel_in_chunks_and_bf16_as_f32() {
    const LEN: usize = 1 << 20;
    let server = Server::start(false);
    let debugger = debugger(&server);
    let job = thread::spawn(move || {
        let wide = Graph::new();
        let _scope = wide.scope(&"a".repeat(400));
        let x = wide.input("x", DType::F32, [1]);
        (0..4000).for_each(|_| drop(x.exp()));
        let graph = Graph::new();
        let numbers = Vec::from_iter((0..LEN).map(|it| bf16::from(it as u8)));
        let table = Tensor::from_slice(&Device::cpu(), &numbers, &[LEN / 256, 256])?;
        graph.define("f", &[("y", &graph.parameter("w", table).t().named("<t>"))], &[])?;
        let mut sessions = [Session::new(&graph)?, Session::new(&wide)?];
        sessions.iter_mut().for_each(|session| debugger.attach(session));
        sessions[0].run("f", &[]).map(drop)
    });
    assert!(matches!(server.next(), Call::Metadata(hello) if hello.graph_num == 2));
    let Call::Graphs(graphs, chunks, true) = server.next() else { panic!("not several graphs") };
    assert_eq!((graphs[0].node.len(), graphs[1].node.len(), chunks), (1, 4001, 3));
    server.stop();
    server.run("step");
    let answer = server.view("Default/_t_", "", Level::Value);
    assert!(matches!(&answer, Call::Tensors(it) if it.len() == 2 && it[1].dims == [256, 4096]));
    assert!(floats(answer).into_iter().eq((0..LEN).map(|it| (it / 4096) as f32)));

    server.faults.refuses_tensors.store(true, Ordering::SeqCst);
    server.say(view("Default/_t_", "", Level::Value));
    server.stop();
    server.say(run("step"));
    job.join().unwrap().unwrap();
}

#[test]
fn the_job_goes_on_if_the_debugger_is_absent_dies_or_freezes() {
    let (port, _reserved) = rankwise_harness::reserve_port();
    let absent = Options { server: Some(format!("127.0.0.1:{port}")), ..Options::default() };
    assert_eq!(job(Debugger::new(absent).unwrap(), 2, 1.0).join().unwrap().unwrap(), [2, 2]);

    let server = Server::start(true);
    let paused = job(debugger(&server), 3, 1.0);
    server.greet();
    server.watch(1, Some(condition(Kind::Nan, &[])), &["net/sum"]);
    server.run("node");
    drop(server);
    assert_eq!(paused.join().unwrap().unwrap(), [3, 2, 2]);

    let server = Server::start(false);
    let (address, patience) = (Some(server.address.clone()), Duration::from_secs(2));
    let options = Options { server: address, patience, ..Options::default() };
    let paused = job(Debugger::new(options).unwrap(), 3, 1.0);
    server.greet();
    server.faults.is_frozen.store(true, Ordering::SeqCst);
    assert_eq!(paused.join().unwrap().unwrap(), [2, 2, 2]);
}

#[test]
fn a_job_may_run_on_a_thread_of_its_own_async_runtime() {
    let server = Server::start(true);
    let mut probe = debugger(&server).probe();
    let job = thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { probe.report_slice("a", &[1.0f32], &[1]).and(probe.end_step()) })
    });
    server.greet();
    assert_eq!(server.floats("a", ""), [1.0]);
    server.say(run("step"));
    job.join().unwrap().unwrap();
}

#[test]
fn a_new_session_takes_the_place_of_one_that_was_dropped_and_its_watchpoints() {
    let server = Server::start(true);
    let debugger = debugger(&server);
    let jobs = thread::spawn(move || [1.0, 100.0].map(|it| job(debugger.clone(), 1, it).join()));
    let first = server.greet();
    server.watch(1, Some(condition(Kind::Inf, &[])), &["net/power"]);
    assert_eq!(server.run("step").0, []);
    server.say(run("step"));
    assert!(matches!(server.next(), Call::Graphs(second, ..) if second == first));
    assert_eq!(names(&server.stop().0), [("net/power", Cause::Origin)]);
    drop(server);
    assert_eq!(jobs.join().unwrap().map(|it| it.unwrap().unwrap()), [[3], [3]]);
}

#[test]
fn a_probes_reports_are_nodes_and_its_graph_grows() {
    let server = Server::start(true);
    let mut probe = debugger(&server).probe();
    let job = thread::spawn(move || {
        for step in 1..=3u8 {
            if step == 2 {
                probe.report_slice("late", &[f32::NAN], &[])?;
            }
            probe.report_slice("layer/out", &[1.0 / (2.0 - f32::from(step))], &[1])?;
            probe.end_step()?;
        }
        Ok::<_, Error>(())
    });
    assert!(server.greet()[0].node[0].source_address().contains("tests/mod.rs:"));
    server.watch(1, Some(condition(Kind::TensorGeneralOverflow, &[])), &["*"]);
    server.say(run("step"));
    assert!(matches!(server.next(), Call::Graphs(graphs, ..) if graphs[0].node.len() == 2));
    assert_eq!(names(&server.stop().0)[0].0, "late");
    let (hits, place) = server.run("step");
    assert_eq!((names(&hits)[0].0, place.cur_step), ("layer/out", 2));
    assert_eq!(["", "prev"].map(|it| server.floats("layer/out", it)), [[f32::INFINITY], [1.0]]);
    assert_eq!(names(&server.run("recheck").0)[1..], names(&hits));
    server.say(Cmd::Exit(true));
    assert!(matches!(job.join().unwrap(), Err(Error::Ended)));
}

#[test]
fn a_threshold_passes_over_masks_unless_the_server_is_mindinsight() {
    const MASK: [f32; 2] = [0.0, f32::NEG_INFINITY];
    for is_extended in [true, false] {
        let server = Server::start(is_extended);
        let debugger = debugger(&server);
        let job = thread::spawn(move || {
            let graph = Graph::new();
            let [kept, mask] = ["kept", "mask"].map(|name| graph.input(name, DType::F32, [2]));
            graph.define("f", &[("y", &(kept.log() + mask).named("y"))], &[]).unwrap();
            let mut session = Session::new(&graph).unwrap();
            debugger.attach(&mut session);
            let [kept, mask] =
                [&[0.0, 1.0], &MASK].map(|it| TensorRef::from_slice(it, &[2]).unwrap());
            session.run("f", &feeds! { "kept" => kept, "mask" => mask }).unwrap();
            let mut probe = debugger.probe();
            probe.report("report", mask).and(probe.end_step()).unwrap();
        });
        server.greet();
        let above = condition(Kind::TensorTooLarge, &[("max_gt", 5.0)]);
        server.watch(1, Some(above), &["*", if is_extended { "mask" } else { "Default/mask" }]);
        let codes = error_codes_until_done(&server);
        assert_eq!(codes, if is_extended { &[][..] } else { &[2; 3] });
        job.join().unwrap();
    }
}

#[test]
fn a_command_may_be_larger_than_4_mib() {
    let server = Server::start(true);
    let job = job(debugger(&server), 1, 100.0);
    server.greet();
    let others = Vec::from_iter((0..5 << 10).map(|number| format!("{number:01024}")));
    let nodes = Vec::from_iter(others.iter().map(String::as_str).chain(["net/power"]));
    server.watch(1, Some(condition(Kind::Inf, &[])), &nodes);
    assert_eq!(names(&server.run("step").0), [("net/power", Cause::Origin)]);
    drop(server);
    job.join().unwrap().unwrap();
}

#[test]
fn a_threshold_is_hit_by_an_overflow_in_every_step() {
    let server = Server::start(true);
    let debugger = debugger(&server);
    let job = thread::spawn(move || {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, [1]);
        graph.define("f", &[("y", &(x * -1e30).named("y"))], &[]).unwrap();
        let mut session = Session::new(&graph).unwrap();
        debugger.attach(&mut session);
        let feeds = feeds! { "x" => TensorRef::from_slice(&[1e30f32], &[1]).unwrap() };
        (0..3).for_each(|_| drop(session.run("f", &feeds).unwrap()));
    });
    server.greet();
    server.watch(1, Some(condition(Kind::TensorTooLarge, &[("max_gt", 5.0)])), &["y"]);
    assert_eq!(error_codes_until_done(&server), [2; 3]);
    job.join().unwrap();
}

fn error_codes_until_done(server: &Server) -> Vec<i32> {
    let mut codes = Vec::new();
    server.say(run("step"));
    loop {
        match server.next() {
            Call::Hits(hits) => codes.extend(hits.iter().map(|hit| hit.error_code)),
            Call::Wait(_) => server.say(run("step")),
            Call::Metadata(it) if it.training_done => return codes,
            _ => {}
        }
    }
}
