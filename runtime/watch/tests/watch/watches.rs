//! Which node a watch blames, in one process.

use rankwise_runtime::{DType, Device, Graph, Op, Reduction, Session, Tensor, Value, feeds};
use rankwise_watch::{Options, Watch};

use crate::support::*;

#[test]
fn a_nan_is_traced_into_its_fusion_with_the_line_and_the_inputs() {
    let line = line!() + 1;
    let mut job = Watched::new("nan", |_, x| {
        ((x - 1.0).named("less") / x.abs()).named("ratio").sqrt().named("root") + 1.0
    });
    job.passes(&[1.0, 2.0]);
    assert_eq!(job.session.summary().kernels, 1);
    let found = job.blames(&[2.0, 0.5], "root", "made a NaN from finite inputs");
    assert_eq!((found.step, &*found.kind, &*found.tensors[0].name), (2, "sqrt", "ratio"));
    assert!(
        (line..line + 3).any(|line| found.location.starts_with(&format!("{}:{line}:", file!())))
    );
    assert_eq!(saved(&found, 0), [0.5, -1.0]);
}

#[test]
fn an_overflow_is_blamed_once_it_becomes_a_nan_kernels_later() {
    let build = |_: &Graph, x: &Value| {
        let power = x.exp().named("power").unsqueeze(0);
        let product = power.matmul(&x.unsqueeze(1)).named("product");
        (&product - product.maximum(0.0)).named("difference")
    };
    let what = "made an infinity from finite inputs, which became a NaN in difference";
    let mut job = Watched::new("nan", build);
    let found = job.blames(&[1.0, 100.0], "power", what);
    assert_eq!(saved(&found, 0), [1.0, 100.0], "as it was, though its memory has been reused");
    Watched::new("inf", build).blames(&[100.0], "power", "made an infinity from finite inputs");
}

#[test]
fn an_infinity_that_does_no_harm_stops_only_a_watch_for_infinities() {
    for (watch, stops) in [("nan", false), ("inf", true), ("overflow", true)] {
        assert_eq!(Watched::new(watch, |_, x| x.exp()).run(&[100.0]).is_some(), stops);
    }
}

#[test]
fn what_a_fusion_selects_away_stops_no_watch() {
    let guards: [fn(&Value) -> Value; 7] = [
        |x| x.gt(0.0).select(&x.sqrt(), x),
        |x| x.gt(0.0).select(&(1.0 / x).tanh(), x),
        |x| x.gt(0.0).select(&x.log().cast(DType::I32).cast(DType::F32), x),
        |x| x.graph().apply(Op::And, &[&x.gt(0.0), &x.sqrt().gt(1.0)]).cast(DType::F32),
        |x| x.sqrt().is_nan().select(x, x.sqrt().gt(1.0).cast(DType::F32)),
        |x| x.log().abs().lt(f64::INFINITY).select(&x.log(), x),
        |x| x.abs().log().maximum(-100.0).tanh(),
    ];
    for guard in guards {
        let mut job = Watched::new("nan, inf, max>100", |_, x| guard(x));
        job.passes(&[-1.0, 0.0, 4.0]);
        assert_eq!(job.session.summary().kernels, 1);
    }
}

#[test]
fn a_nan_that_decides_a_finite_result_is_found_inside_its_fusion() {
    let readers: [fn(&Value, &Value) -> Value; 5] = [
        |root, x| root.gt(1.0).select(x, 0.0),
        |root, _| (root * 2.0).cast(DType::I32),
        |root, x| x.lt(3.0).select(&root.lt(1.0).cast(DType::F32), x),
        |root, x| (x * 0.0 + 1.0).pow(root),
        |root, x| root.reduce(Reduction::Sum, 0).gt(x),
    ];
    for reader in readers {
        let mut job = Watched::new("nan", |_, x| reader(&x.sqrt().named("root"), x));
        job.passes(&[1.0, 4.0]);
        assert_eq!(job.session.summary().kernels, 1);
        let found = job.blames(&[4.0, -1.0], "root", "made a NaN from finite inputs");
        assert_eq!(saved(&found, 0), [4.0, -1.0]);
    }
    let mut job = Watched::new("nan", |_, x| (x.exp().named("power") * 0.0).named("y").gt(0.0));
    job.blames(&[100.0], "power", "made an infinity from finite inputs, which became a NaN in y");
}

#[test]
fn an_overflow_that_a_fusion_absorbs_stops_only_a_watch_for_infinities() {
    let norm = |_: &Graph, x: &Value| x * (x * x).named("square").reduce(Reduction::Sum, 0).rsqrt();
    Watched::new("nan", norm).passes(&[1e30, 1.0]);
    let mut job = Watched::new("inf", norm);
    job.passes(&[3.0, 4.0]);
    assert_eq!(job.session.summary().kernels, 1);
    job.blames(&[1e30, 1.0], "square", "made an infinity from finite inputs");
}

#[test]
fn masks_are_let_through_and_never_take_the_blame() {
    let attention = |mask: fn(&Graph) -> Value| {
        move |graph: &Graph, x: &Value| {
            // The view puts the masked scores into memory.
            let scores = (mask(graph) + (x * x).named("square")).unsqueeze(0);
            scores.softmax(-1).named("weights")
        }
    };
    let constant = attention(|graph| graph.constant(row(&[0.0, -INF])).named("mask"));
    let logarithm = attention(|graph| graph.constant(row(&[1.0, 0.0])).log());
    for mut job in [
        Watched::new("nan", constant),
        Watched::new("overflow", constant),
        Watched::new("nan", logarithm),
    ] {
        job.passes(&[1.0, 2.0]);
        job.passes(&[3.0, 2.0]);
        assert_eq!(job.run(&[1e30, 2.0]).unwrap().node, "square");
    }
    let unshifted = |graph: &Graph, x: &Value| {
        (x + graph.constant(row(&[0.0, -INF]))).exp().named("power") * 0.0
    };
    assert_eq!(Watched::new("nan", unshifted).run(&[100.0, 0.0]).unwrap().node, "power");
}

#[test]
fn an_overflow_to_minus_infinity_is_told_from_the_mask_in_its_fusion() {
    let mut job = Watched::new("inf", |graph, x| {
        (x * 1e30).named("scores") + graph.constant(row(&[0.0, -INF]))
    });
    job.passes(&[1.0, 2.0]);
    job.passes(&[3.0, 2.0]);
    job.blames(&[-1e30, 2.0], "scores", "made an infinity from finite inputs");

    let mut padded = Watched::new("inf", |_, x| x * 2.0);
    for x in [[0.0, 0.0, -INF], [0.0, -INF, -INF], [-INF, -INF, -INF]] {
        padded.passes(&x);
    }
    padded.blames(&[-INF, -3e38, -INF], "mul#2", "made an infinity from finite inputs");

    // The overflow lies under the mask, so the output is as it always was.
    job.blames(&[1.0, -1e30], "scores", "made an infinity from finite inputs");
}

#[test]
fn a_row_that_is_all_masked_blames_the_node_and_names_the_mask() {
    let mut job = Watched::new("nan", |_, x| x.softmax(-1));
    job.passes(&[0.0, -INF]);
    let found = job.run(&[-INF, -INF]).unwrap();
    assert_eq!((&*found.kind, &*found.deed), ("sub", "made a NaN from the infinities of x"));
}

#[test]
fn a_nan_that_was_fed_or_loaded_is_blamed_on_its_source() {
    let mut job = Watched::new("nan", |_, x| x.slice(0, 1..).tanh());
    let found = job.blames(&[0.0, f32::NAN], "x", "was fed a NaN");
    assert!(saved(&found, 0)[0].is_nan());
    let loaded = |graph: &Graph, x: &Value| x + graph.parameter("w", row(&[f32::NAN]));
    Watched::new("nan", loaded).blames(&[0.0], "w", "held a NaN when the step began");
    Watched::new("nan", |_, x| x.is_nan().select(&x.gt(0.0).cast(DType::F32), x))
        .passes(&[f32::NAN]);

    let mut job = Watched::new("nan", |graph, x| x * graph.scalar("rate", DType::F32));
    let error = job.session.run("f", &feeds! { "x" => &row(&[1.0]), "rate" => f32::NAN });
    assert_says(error.unwrap_err(), "rate (scalar, at ");
}

fn descent() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2]);
    let _scope = graph.scope("layer");
    let w = graph.parameter("w", row(&[0.0, 4.0]));
    let step = ((&x * 2.0).named("double") * 2.0).named("step");
    graph.define("f", &[], &[w.assign(&(&w - step).named("next"))]).unwrap();
    graph
}

#[test]
fn an_infinity_is_kept_out_of_the_parameters() {
    let mut job = Watched::of("nan", &descent());
    let what = "made an infinity from finite inputs, which was about to enter layer/w";
    job.blames(&[1e38, 0.0], "layer/step", what);
    job.blames(&[-INF, 0.0], "x", "was fed an infinity, which was about to enter layer/w");
    assert_eq!(job.session.parameter("layer/w").unwrap().to_vec::<f32>().unwrap(), [0.0, 4.0]);
}

/// Assigns what `new` makes of a row `x` of two to the parameter `w`.
fn assigning(shape: &[usize], new: fn(&Value) -> Value) -> Watched {
    let graph = Graph::new();
    let zeros = vec![0f32; shape.iter().product()];
    let w = graph.parameter("w", Tensor::from_slice(&Device::cpu(), &zeros, shape).unwrap());
    graph.define("f", &[], &[w.assign(&new(&graph.input("x", DType::F32, [2])))]).unwrap();
    Watched::of("nan", &graph)
}

#[test]
fn an_infinity_is_kept_out_of_a_parameter_that_takes_it_through_views() {
    fn power(x: &Value) -> Value {
        x.exp().named("power")
    }
    let what = "made an infinity from finite inputs, which was about to enter w";
    for mut job in [
        assigning(&[2, 1], |x| power(x).reshape([2, 1])),
        assigning(&[2, 1], |x| power(x).slice(0, 0..2).unsqueeze(0).t()),
        assigning(&[1, 2], |x| power(&x.unsqueeze(0))),
        assigning(&[], |x| power(x).sum_all()),
        assigning(&[1], |x| power(x).slice(0, 1..)),
    ] {
        job.passes(&[0.0, 1.0]);
        assert_eq!(job.blames(&[0.0, 100.0], "power", what).step, 2);
    }
    assigning(&[1], |x| power(x).slice(0, 1..)).passes(&[100.0, 0.0]);

    let what = "was fed an infinity, which was about to enter w";
    for infinity in [INF, -INF] {
        assigning(&[2], Value::clone).blames(&[0.0, infinity], "x", what);
        assigning(&[2, 1], |x| x.unsqueeze(1)).blames(&[0.0, infinity], "x", what);
    }
}

#[test]
fn thresholds_watch_outputs_inputs_parameters_and_named_values_inside_fusions() {
    for (watch, x, node, what) in [
        ("max>5", [6.0, 0.0], "x", "has max 6.0"),
        ("min<-5@layer", [2.0, 0.0], "layer/next", "has min -8.4"),
        ("abs_mean>=3@layer/double", [2.0, -1.0], "layer/double", "has abs_mean 3.0"),
        ("max>7@layer", [2.0, 0.0], "layer/step", "has max 8.0"),
        ("max>7", [2.0, 0.0], "layer/step", "has max 8.0"),
        ("range=-1..9@layer/w", [1.0, 0.0], "layer/w", "has range_percentage 50.0"),
        ("max>9@layer/step", [1e38, 0.0], "layer/step", "has an infinity, so it can't be compared"),
        ("all_zero", [0.0, 0.0], "x", "has zero_percentage 100.0"),
        ("not_changed", [0.0, 0.0], "layer/w", "has not changed"),
        ("change_too_large=0.5", [0.0, 1.0], "layer/w", "has abs_mean_update_ratio 1.0"),
        ("change_too_small", [0.0, 0.0], "layer/w", "has abs_mean_update_ratio 0.0"),
    ] {
        let mut job = Watched::of(watch, &descent());
        job.passes(&[0.1, 0.1]);
        assert_eq!(job.blames(&x, node, what).watch, watch);
    }
    let found = Watched::of("initialization=50", &descent()).run(&[1.0, 1.0]).unwrap();
    assert_eq!((found.step, &*found.node), (0, "layer/w"));
}

#[test]
fn a_threshold_on_a_scope_covers_its_views_and_splits_no_fusion() {
    let mut job = Watched::new("max>5@last", |graph, x| {
        let y = (x + 1.0) * 2.0;
        let _scope = graph.scope("last");
        y.slice(0, 1..).named("tail").tanh().exp()
    });
    job.passes(&[9.0, 0.0]);
    assert_eq!(job.session.summary().kernels, 2);
    job.blames(&[0.0, 9.0], "last/tail", "has max 20.0");
}

#[test]
fn with_nothing_asked_for_the_session_keeps_its_plans() {
    let mut session = Session::new(&descent()).unwrap();
    session.run("f", &feeds! { "x" => &row(&[1.0, 1.0]) }).unwrap();
    Watch::new(Options::default()).unwrap().attach(&mut session);
    Watch::new(options("off", "")).unwrap().attach(&mut session);
    session.run("f", &feeds! { "x" => &row(&[1.0, 1.0]) }).unwrap();
    assert_eq!(session.stats().plans_made, 1);
}
