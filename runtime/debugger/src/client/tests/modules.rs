//! A probe that is told of operations, as a framework's hooks tell it.

use std::sync::atomic::AtomicBool;

use rankwise_watch::{Operation, Phase};

use super::*;
use crate::Probe;
use crate::model::Point;
use crate::proto::{GraphProto, NodeProto};

/// Reports one number at a time, each at a place of its own.
struct Model(Probe, u64);

impl Model {
    fn report(&mut self, name: &str, phase: Phase, value: f32, reads: &[(&str, Option<f32>)]) {
        fn tensor(number: &f32) -> TensorRef<'_> {
            TensorRef::from_slice(std::slice::from_ref(number), &[1]).unwrap()
        }
        let reads = Vec::from_iter(reads.iter().map(|it| (it.0, it.1.as_ref().map(tensor))));
        let mut operation = Operation::new(name, "Linear", phase, ("model.py", 7));
        self.1 += 1;
        (operation.reads, operation.place) = (&reads, self.1);
        self.0.report_operation(&operation, tensor(&value)).unwrap();
    }

    /// `head.weight` grows by 1 in each step. From step 3 there is a branch, which makes a NaN in step 4.
    fn step(&mut self, step: u8) {
        let (weight, made) = (f32::from(step) - 1.0, if step >= 4 { f32::NAN } else { 1.0 });
        let mut last = "Net:input0";
        self.report(last, Phase::Input, 5.0, &[]);
        if step == 3 || step == 4 {
            self.report("side.0", Phase::Forward, made, &[(last, None), ("scale", Some(-2.0))]);
            last = "side.0";
        }
        self.report("head.weight", Phase::Parameter, if step == 5 { made } else { weight }, &[]);
        self.report("head", Phase::Forward, made, &[(last, None), ("head.weight", None)]);
        self.report("gradients/head", Phase::Backward, made, &[("head", None)]);
        self.report("gradients/head.weight", Phase::Gradient, made, &[("gradients/head", None)]);
        self.report(
            "head.weight",
            Phase::Update,
            weight + made,
            &[("gradients/head.weight", None)],
        );
        self.1 = 0;
        self.0.end_step().unwrap();
    }
}

fn train(server: &Server, options: Options, steps: u8) -> JoinHandle<()> {
    let options = Options { server: Some(server.address.clone()), ..options };
    let mut model = Model(Debugger::new(options).unwrap().probe(), 0);
    thread::spawn(move || (1..=steps).for_each(|step| model.step(step)))
}

/// Each node with those that it reads.
fn edges(graph: &GraphProto) -> Vec<String> {
    let nodes = graph.node.iter().map(|it| (it.name(), it.full_name()));
    let names =
        Vec::from_iter(nodes.chain(graph.parameters.iter().map(|it| (it.name(), it.full_name()))));
    let name = |id: &str| names.iter().find(|it| it.0 == id).unwrap().1;
    let inputs =
        |it: &NodeProto| Vec::from_iter(it.input.iter().map(|it| name(it.name()))).join(" ");
    graph.node.iter().map(|it| format!("{} < {}", it.full_name(), inputs(it))).collect()
}

fn absence(server: &Server, name: &str) -> String {
    let Call::Tensors(found) = server.view(name, "", Level::Value) else { panic!() };
    found[0].absent().into()
}

/// Runs to the next stop, before which the graph changes.
fn run_and_grow(server: &Server, level: &str) -> (Vec<String>, Vec<WatchpointHit>) {
    server.say(run(level));
    let Call::Graphs(graphs, ..) = server.next() else { panic!("the graph is as it was") };
    (edges(&graphs[0]), server.stop().0)
}

#[test]
fn modules_are_scopes_and_stops_and_a_later_branch_takes_its_place() {
    let server = Server::start(true);
    let job = train(&server, Options::default(), 3);
    let first = server.greet().remove(0);
    let expected = [
        "inputs/Net:input0 < ",
        "head/output < inputs/Net:input0 head/weight",
        "gradients/head/output < head/output",
        "gradients/head/weight < gradients/head/output",
        "optimizer/head/weight < gradients/head/weight head/weight",
    ];
    assert_eq!(edges(&first), expected);
    assert!(first.node[1].source_address().contains("model.py:7"));
    let weights = || ["", "prev"].map(|it| server.floats("head/weight", it));
    assert_eq!(weights(), [[1.0], [0.0]]);

    assert_eq!(server.run("node").1.cur_node, "head/output");
    assert_eq!(absence(&server, "gradients/head/output"), "step 2 has not come to it");
    assert_eq!(weights(), [[1.0], [0.0]]);
    assert_eq!([(); 2].map(|()| server.run("node").1.cur_node), ["gradients/head/output", ""]);
    assert_eq!(weights(), [[2.0], [1.0]]);

    assert_eq!(run_and_grow(&server, "node").0.len(), 6);
    assert_eq!(weights(), [[2.0], [1.0]], "though this step has yet to use it");
    let grown = run_and_grow(&server, "step").0;
    assert_eq!(grown[1], "side/0/output < inputs/Net:input0");
    assert_eq!(grown[2], "head/output < inputs/Net:input0 head/weight side/0/output");
    server.say(run("step"));
    job.join().unwrap();
}

#[test]
fn an_origin_is_named_once_and_its_operands_are_held_beyond_the_limit() {
    let server = Server::start(true);
    let job = train(&server, Options { hold_limit: 0, ..Options::default() }, 5);
    server.greet();
    server.watch(1, Some(condition(Kind::Nan, &[])), &["*"]);
    assert_eq!(server.run("step").0, []);
    assert_eq!(run_and_grow(&server, "step").1, []);
    let hits = run_and_grow(&server, "step").1;
    assert_eq!(names(&hits), [("side/0/output", Cause::Origin)]);
    assert_eq!(hits[0].inputs[1].node_name(), "side/0/output reads scale");
    assert_eq!(server.floats("side/0/output reads scale", ""), [-2.0]);
    assert!(absence(&server, "inputs/Net:input0").contains("over what the job may hold"));

    // The parameter has its NaN from the step before, and is no second origin.
    let mut later = Vec::new();
    loop {
        let (hits, place) = server.run("step");
        later.extend(hits);
        if place.position == Some(Point::end_of(5).into()) {
            break;
        }
    }
    assert!(later.len() > 8 && later.iter().all(|it| it.cause() == Cause::PassedOn), "{later:?}");
    assert_eq!(absence(&server, "side/0/output"), "step 5 did not compute it");
    server.say(run("step"));
    job.join().unwrap();
}

#[test]
fn parameters_are_tested_as_they_began_and_as_they_change() {
    let server = Server::start(true);
    let job = train(&server, Options::default(), 2);
    server.greet();
    let zero = condition(Kind::TensorInitialization, &[("zero_percentage_ge", 100.0)]);
    server.watch(1, Some(zero), &["*"]);
    let change = condition(Kind::TensorChangeTooSmall, &[("abs_mean_update_ratio_lt", 2.0)]);
    server.watch(2, Some(change), &["*"]);
    for (level, id) in [("recheck", 1), ("step", 2)] {
        let hits = server.run(level).0;
        assert_eq!((names(&hits), hits[0].id), (vec![("head/weight", Cause::Unknown)], id));
    }
    drop(server);
    job.join().unwrap();
}

#[test]
fn a_loss_scalers_overflow_is_no_hit_and_adds_no_operator_to_the_graph() {
    let server = Server::start(true);
    let mut probe = debugger(&server).probe();
    let job = thread::spawn(move || {
        for name in ["gradients/head:MulBackward0:7:0:0", "gradients/head"] {
            let mut operation = Operation::new(name, "Linear", Phase::Backward, ("model.py", 7));
            operation.loss_scale = Some(65536.0);
            let tensor = TensorRef::from_slice(&[f32::INFINITY], &[1])?;
            probe.report_operation(&operation, tensor)?;
        }
        probe.end_step()
    });
    assert_eq!(edges(&server.greet()[0]), ["gradients/head/output < "]);
    server.watch(1, Some(condition(Kind::TensorGeneralOverflow, &[])), &["*"]);
    server.watch(2, Some(condition(Kind::TensorTooLarge, &[("max_gt", 5.0)])), &["*"]);
    assert_eq!(server.run("recheck").0, []);
    server.say(run("step"));
    job.join().unwrap().unwrap();
}

#[test]
fn an_interrupt_ends_a_pause_and_the_server_is_told() {
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    let server = Server::start(true);
    let interrupt = Some((|| IS_DUE.load(Ordering::SeqCst)) as fn() -> bool);
    let job = train(&server, Options { interrupt, ..Options::default() }, 3);
    server.greet();
    IS_DUE.store(true, Ordering::SeqCst);
    assert!(matches!(server.next(), Call::Metadata(it) if it.failure == "it was interrupted"));
    job.join().unwrap();
}
