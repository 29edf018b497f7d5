use rankwise_runtime::*;

use crate::support::*;

#[test]
fn shapes_and_dtypes_are_known_before_a_run_and_keep_their_names() {
    let graph = Graph::new();
    let ids = graph.input("ids", DType::I32, shape!["batch", "time"]);
    let x = graph.parameter("table", random(&[9, 6], 0)).lookup(&ids);
    let facts = [
        (x.clone(), "f32[batch, time, 6]"),
        (x.reshape(shape!["batch", "time", 2, ..]), "f32[batch, time, 2, 3]"),
        (x.reshape(shape!["time", .., 6]), "f32[time, batch, 6]"),
        (x.reshape(shape![.., 6]), "f32[?, 6]"),
        (x.matmul(&x.t()), "f32[batch, time, time]"),
        (x.slice(1, 1..3).gt(0.0), "bool[batch, 2, 6]"),
        (x.slice(1, -1..).cast(DType::F16), "f16[batch, ?, 6]"),
        (graph.concat(&[&x, &x], -1).sum(0), "f32[time, 12]"),
        (graph.literal(1, DType::U8).broadcast_to(shape!["time", 2]), "u8[time, 2]"),
        (x.cross_entropy(&ids), "f32[batch, time]"),
        (x.all_gather(), "f32[?, time, 6]"),
    ];
    for (value, fact) in facts {
        assert_eq!(value.fact().unwrap().to_string(), fact);
    }
}

#[test]
fn an_error_names_the_first_bad_node_and_the_line_that_built_it() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2, 3]);
    let scope = graph.scope("block");
    let (bad, line) = (x.softmax(-1) + x.t(), line!());
    drop(scope);
    let error = graph.define("main", &[("y", &bad.tanh().sum_all())], &[]).unwrap_err();
    let Error::Node { node, location, fault } = &error else { panic!("{error}") };
    assert!(node.starts_with("block/add#"), "{node}");
    assert_eq!((&*location.file, location.line), (file!(), line));
    assert_eq!(fault.to_string(), "the shapes [2, 3] and [3, 2] don't broadcast");

    // Helpers and numbers give the user's line too, and the graph is still of use.
    assert!(graph.nodes().iter().all(|node| node.location().file == file!()));
    assert_eq!(
        floats(&compute(&(1.0 + &x).sum(1), &feeds!["x" => &counting(&[2, 3])])),
        [6.0, 15.0]
    );
}

#[test]
fn every_mistake_in_building_is_an_error_that_says_what_it_is() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2, 3]);
    let n = graph.input("n", DType::U8, [2]);
    let far = graph.input_on(DeviceId::Cuda(1), "far", DType::F32, [3]);
    let mistakes = [
        (&x + x.cast(DType::F64), "but got f32, f64"),
        (&x + &far, "on cpu and cuda:1; copy one with to_device"),
        (&x + Graph::new().input("x", DType::F32, [3]), "another graph"),
        (&n + 0.5, "0.5 is not a value of u8"),
        (&n + 256, "256 is not a value of u8"),
        (n.mean(0), "no mean of u8"),
        (n.matmul(&n), "takes floats"),
        (x.matmul(&x), "[2, 3] can't be multiplied by [2, 3]"),
        (x.reshape([4]), "can't be reshaped to [4]"),
        (x.reshape(shape![4, ..]), "can't be reshaped"),
        (x.reshape(shape![.., ..]), "only one size"),
        (x.reshape(shape!["rows", ..]), "no input has an axis named \"rows\""),
        (x.reshape([1; 13]), "the limit is 12"),
        (x.broadcast_to([usize::MAX, 2, 3]), "too many elements"),
        (x.broadcast_to([3, 3]), "can't be broadcast"),
        (x.sum(2), "f32[2, 3] has no axis 2"),
        (x.slice(0, 0..0).max(0), "is empty"),
        (x.permute(&[0, 0]), "not an order"),
        (x.squeeze(0), "not of size 1"),
        (x.slice(1, 1..4), "1..4 is not within an axis of 3"),
        (x.slice_by(1, .., 0), "step"),
        (graph.concat(&[&x, &x.t()], 0), "can't be joined"),
        (graph.concat(&[], 0), "1 or more operands"),
        (graph.apply(Op::Add, &[&x]), "takes 2 operands, not 1"),
        (x.lookup(&x), "indices must be integers"),
        (x.t().pick(&n), "one index for each row"),
        (x.dequantize(), "not quantised"),
        (x.sum_all().all_gather(), "needs an axis"),
        (graph.input("x", DType::F32, [1]), "already taken at runtime/tests/graph/building.rs"),
        (x.tanh().named("a#1"), "a name can't be"),
        (x.clone().named("y"), "it has a name"),
    ];
    for (value, reason) in mistakes {
        assert_says(value.id().expect_err(reason), reason);
    }
}

#[test]
fn functions_are_checked_when_they_are_defined() {
    let graph = Graph::new();
    let (w, x) = (graph.parameter("w", counting(&[2])), graph.input("x", DType::F32, [3]));
    let refusal = |outputs: &[_], updates: &[_]| graph.define("f", outputs, updates).unwrap_err();
    assert_says(refusal(&[], &[w.assign(&x)]), "w is f32[2], and can't be given f32[3]");
    assert_says(refusal(&[], &[x.assign(&x)]), "x is not a parameter");
    assert_says(refusal(&[], &[w.assign(&w), w.assign(&w)]), "updates w twice");
    assert_says(refusal(&[("a", &w), ("a", &x)], &[]), "two outputs are named \"a\"");
    graph.define("f", &[], &[]).unwrap();
    assert_says(refusal(&[], &[]), "exists already");
}

#[test]
fn scopes_nest_and_nodes_are_found_by_name() {
    let graph = Graph::new();
    let x = {
        let (_outer, inner) = (graph.scope("a"), graph.scope("b"));
        let w = graph.parameter("w", counting(&[1]));
        drop(inner);
        w.exp().named("y").abs()
    };
    assert_eq!(x.log().name().unwrap(), "log#3");
    assert_eq!(
        Vec::from_iter(graph.nodes().iter().map(Node::name))[..3],
        ["a/b/w", "a/y", "a/abs#2"]
    );
    assert_eq!(floats(&compute(&graph.value("a/y").unwrap(), &[])), [1.0]);
    assert_says(graph.value("y").unwrap_err(), "no node is named \"y\"");
}

#[test]
fn a_device_that_is_absent_is_named_with_its_node() {
    let graph = Graph::new();
    let _far = graph.input("x", DType::F32, [1]).to_device(DeviceId::Cuda(99)).named("far");
    let error = builder(&graph).build().unwrap_err();
    assert_says(&error, "node far, built at");
    assert_says(&error, "cuda:99");
}

/// A small stack shows that nothing recurses, and a step of quadratic cost would take minutes.
#[test]
fn a_very_deep_graph_builds_differentiates_runs_and_saves() {
    let deep = || {
        let graph = Graph::new();
        let x = graph.input("x", DType::F64, [1, 1]);
        let one = graph.constant(tensor(&[1.0f64], &[1, 1]));
        let step = |y: Value, at| if at % 100 == 0 { y.matmul(&one) + &x } else { y + &x };
        let y = (0..30_000).fold(x.clone(), step).sum_all();
        graph.define("f", &[("y", &y), ("dx", &y.gradients(&[&x]).unwrap()[0])], &[]).unwrap();
        let graph = Graph::from_bytes(&graph.to_bytes().unwrap(), &[]).unwrap();
        let mut session = session(&graph);
        let outputs = session.run("f", &feeds!["x" => &tensor(&[2.0f64], &[1, 1])]).unwrap();
        assert_eq!(outputs["y"].to_vec::<f64>().unwrap(), [60_002.0]);
        assert_eq!(outputs["dx"].to_vec::<f64>().unwrap(), [30_001.0]);
        assert!(session.summary().kernels < 1500, "{:?}", session.summary());
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(deep).unwrap().join().unwrap();
}
