//! The optimisers' formulas, names and checks.

use std::collections::HashMap;

use rankwise_devices::bf16;
use rankwise_runtime::optimizer::{Adam, AdamW, Sgd};
use rankwise_runtime::*;

use crate::support::*;

/// `xtask/peers/tests/optimizer_numbers.py` takes the same steps.
const TORCH: &str = include_str!("samples/torch-optim.json");

fn updates(case: &str, w: &[&Value], g: &[Value], rate: &Value) -> Result<Vec<Update>> {
    match case {
        "sgd" => Sgd::new().updates(w, g, rate),
        "momentum" => Sgd::new().momentum(0.9).updates(w, g, rate),
        "nesterov" => Sgd::new().momentum(0.5).nesterov(true).weight_decay(0.1).updates(w, g, rate),
        "adam" => Adam::new().updates(w, g, rate),
        "adam, other settings" => {
            Adam::new().betas(0.5, 0.9).epsilon(1e-2).weight_decay(0.3).updates(w, g, rate)
        }
        "adamw" => AdamW::new().updates(w, g, rate),
        _ => AdamW::new().betas(0.5, 0.9).epsilon(1e-2).weight_decay(0.3).updates(w, g, rate),
    }
}

#[test]
fn they_take_pytorchs_steps_alone_and_sharded() {
    let mut cases: HashMap<String, Vec<f64>> = serde_json::from_str(TORCH).unwrap();
    let start = cases.remove("start").unwrap();
    assert_eq!(cases.len(), 7);
    let narrow = Vec::from_iter(start.iter().map(|&it| it as f32));
    for (case, expected) in &cases {
        for (start, tolerance) in [(tensor(&start, &[7]), 1e-11), (tensor(&narrow, &[7]), 1e-5)] {
            let graph = Graph::new();
            let w = graph.parameter("w", start);
            let loss = (w.pow_const(4.0) / 4.0 + (&w * 3.0).sin()).sum_all();
            let gradient = loss.gradients(&[&w]).unwrap()[0].all_reduce(ReduceOp::Avg);
            let rate = graph.scalar("rate", DType::F64);
            graph.define("train", &[], &updates(case, &[&w], &[gradient], &rate).unwrap()).unwrap();
            graph.define("read", &[("w", &w.cast(DType::F64))], &[]).unwrap();
            for size in [1, 2] {
                ranks(size, |world| {
                    let mut session =
                        builder(&graph).world(world).shard_updates(true).build().unwrap();
                    for step in 1..=25 {
                        session
                            .run("train", &feeds!["rate" => 0.1 / f64::from(step).sqrt()])
                            .unwrap();
                    }
                    assert_eq!(session.summary().sharded_updates, size - 1, "{case}");
                    let got = session.run("read", &[]).unwrap()["w"].to_vec::<f64>().unwrap();
                    let is_close = got.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance);
                    assert!(is_close, "{case}: {got:?}, and not {expected:?}");
                });
            }
        }
    }
}

#[test]
fn half_weights_have_wide_state_which_two_functions_share() {
    let graph = Graph::new();
    let _scope = graph.scope("layer");
    let w = graph.parameter("w", tensor(&[bf16::ONE; 2], &[2]));
    for (name, slope) in [("up", -1.0), ("down", 3.0)] {
        let gradient = graph.literal(slope, DType::BF16).broadcast_like(&w);
        let updates = Adam::new().updates(&[&w], &[gradient], &graph.literal(0.25, DType::F32));
        graph.define(name, &[], &updates.unwrap()).unwrap();
    }
    let describe = |it: &Value| format!("{} {}", it.name().unwrap(), it.fact().unwrap());
    let state = ["remainder f32[2]", "mean f32[2]", "square f32[2]", "steps i64[]"]
        .map(|it| format!("optimizer/layer/w/{it}"));
    assert_eq!(Vec::from_iter(graph.parameters().iter().map(describe))[1..], state);

    let mut session = session(&graph);
    session.run("up", &[]).unwrap();
    assert_eq!(
        session.parameter("layer/w").unwrap().to_vec::<bf16>().unwrap(),
        [bf16::from_f32(1.25); 2]
    );
    session.run("down", &[]).unwrap();
    assert_eq!(session.parameter("optimizer/layer/w/steps").unwrap().to_vec::<i64>().unwrap(), [2]);
    assert_close(&floats(&session.parameter("optimizer/layer/w/mean").unwrap()), &[0.21; 2], 1e-6);
}

#[test]
fn wrong_settings_and_operands_are_errors() {
    let graph = Graph::new();
    let (w, rate) = (graph.parameter("w", counting(&[2])), graph.scalar("rate", DType::F32));
    let (x, whole) = (graph.input("x", DType::F32, [3]), graph.parameter("n", tensor(&[1], &[1])));
    let stranger = Graph::new().parameter("s", counting(&[2]));
    let cases = [
        (Sgd::new().momentum(-0.1).updates(&[&w], &[&w], &rate), "the momentum is -0.1"),
        (Adam::new().betas(0.9, 1.0).updates(&[&w], &[&w], &rate), "is 1, and must be in 0..1"),
        (AdamW::new().epsilon(f64::NAN).updates(&[&w], &[&w], &rate), "the epsilon is NaN"),
        (Adam::new().updates(&[&w], &[&w, &w], &rate), "1 weights and 2 gradients"),
        (Adam::new().updates(&[&w], &[&x], &rate), "can't have a gradient of f32[3]"),
        (Adam::new().updates(&[&x], &[&x], &rate), "x is not a parameter of floats"),
        (Adam::new().updates(&[&whole], &[&whole], &rate), "n is not a parameter of floats"),
        (Adam::new().updates(&[&w], &[&w], &w), "must be one float, and not f32[2]"),
        (Adam::new().updates(&[&stranger], &[&w], &rate), "s belongs to another graph"),
        (Adam::new().updates(&[&w], &[&stranger], &rate), "belongs to another graph"),
    ];
    cases.into_iter().for_each(|(outcome, words)| assert_says(outcome.unwrap_err(), words));
}

/// A session that steps `w` down a slope of 1, in steps that are too small for half precision.
fn small_steps<'a>(case: &str, dtype: DType, world: &'a ProcessGroup) -> Session<'a> {
    let graph = Graph::new();
    let w = graph.parameter("w", in_type(&[1.0, 256.0], dtype));
    let gradient = graph.constant(in_type(&[1.0; 2], dtype)).all_reduce(ReduceOp::Avg);
    let updates = updates(case, &[&w], &[gradient], &graph.literal(1e-4, DType::F32));
    graph.define("train", &[], &updates.unwrap()).unwrap();
    builder(&graph).world(world).shard_updates(true).build().unwrap()
}

fn in_type(numbers: &[f32], dtype: DType) -> Tensor {
    compute(&Graph::new().constant(tensor(numbers, &[numbers.len()])).cast(dtype), &[])
}

#[test]
fn half_weights_are_those_of_f32_rounded_however_small_the_steps() {
    for (case, size) in [("sgd", 1), ("nesterov", 2), ("adam", 2), ("adamw", 1)] {
        ranks(size, |world| {
            let [wide, halves @ ..] = [DType::F32, DType::F16, DType::BF16].map(|dtype| {
                let mut session = small_steps(case, dtype, world);
                (0..100).for_each(|_| drop(session.run("train", &[]).unwrap()));
                assert_eq!(session.summary().sharded_updates, size - 1);
                (dtype, session.parameter("w").unwrap())
            });
            assert!(floats(&wide.1)[0] < 0.991);
            for (dtype, half) in halves {
                assert_eq!(bytes(&half), bytes(&in_type(&floats(&wide.1), dtype)), "{case}");
            }
        });
    }
}

#[test]
fn a_remainder_does_not_outlive_its_weight_and_a_file_may_lack_it() {
    let (world, folder) = (alone(), tempfile::tempdir().unwrap());
    let (mut session, path) = (small_steps("sgd", DType::BF16, &world), folder.path().join("file"));
    let remainder = |it: &Session<'_>| floats(&it.parameter("optimizer/w/remainder").unwrap());
    (0..10).for_each(|_| drop(session.run("train", &[]).unwrap()));
    assert_close(&remainder(&session), &[-1e-3; 2], 1e-4);
    session.set_parameter("w", &in_type(&[0.0; 2], DType::BF16)).unwrap();
    session.run("train", &[]).unwrap();
    assert_eq!(bytes(&session.parameter("w").unwrap()), bytes(&in_type(&[-1e-4; 2], DType::BF16)));

    let plain = Graph::new();
    let _w = plain.parameter("w", in_type(&[3.0; 2], DType::BF16));
    builder(&plain).build().unwrap().save_checkpoint(&path).unwrap();
    for as_weights in [true, false] {
        session.run("train", &[]).unwrap();
        if as_weights { session.load_weights(&path) } else { session.load_checkpoint(&path) }
            .unwrap();
        assert_eq!(remainder(&session), [0.0; 2]);
    }
}
