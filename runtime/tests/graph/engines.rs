//! The engine operator on a saved graph. The network is that of MegEngine's tests of the same
//! operator, but smaller: `first = relu(conv3x3(image) + bias)` and `second = first + other`.

use std::sync::Arc;

use rankwise_runtime::engine::{Format, Model, Output};
use rankwise_runtime::*;

use crate::support::*;

const CHANNELS: usize = 4;

fn eighths() -> Quantization {
    Quantization::new(QuantizedKind::I8, 0.125, 0).unwrap()
}

fn image_shape() -> Vec<Dimension> {
    shape!["batch", "height", "width", CHANNELS]
}

fn weights() -> (Tensor, Tensor) {
    (random(&[9 * CHANNELS, CHANNELS], 1), random(&[CHANNELS], 2))
}

fn saved_network(image_type: ElementType) -> Vec<u8> {
    let graph = Graph::new();
    let image = graph.input("image", image_type, image_shape());
    let other = graph.input("other", DType::F32, image_shape());
    let image = if image_type.dtype().is_none() { image.dequantize() } else { image };
    let shifts = |x: &Value, axis| {
        let zeros = x.slice(axis, ..1) * 0.0;
        let padded = graph.concat(&[&zeros, x, &zeros], axis);
        [padded.slice(axis, ..-2), x.clone(), padded.slice(axis, 2..)]
    };
    let patches = Vec::from_iter(shifts(&image, 1).iter().flat_map(|row| shifts(row, 2)));
    let patches = graph.concat(&Vec::from_iter(&patches), -1);
    let (filter, bias) =
        (graph.parameter("filter", weights().0), graph.parameter("bias", weights().1));
    let first = (patches.matmul(&filter) + bias).relu();
    graph.define("main", &[("first", &first), ("second", &(&first + other))], &[]).unwrap();
    graph.to_bytes().unwrap()
}

/// The network by its definition.
fn expected(image: &Tensor, other: &Tensor) -> [Vec<f32>; 2] {
    let &[_, height, width, _] = image.shape() else { panic!() };
    let (image, filter, bias) = (floats(image), floats(&weights().0), floats(&weights().1));
    let element = |at: usize| {
        let (pixel, out) = (at / CHANNELS, at % CHANNELS);
        let mut sum = bias[out];
        for (tap, channel) in (0..9 * CHANNELS).map(|at| (at / CHANNELS, at % CHANNELS)) {
            let (y, x) = (pixel / width % height + tap / 3, pixel % width + tap % 3);
            if (1..=height).contains(&y) && (1..=width).contains(&x) {
                let source = pixel + tap / 3 * width + tap % 3 - width - 1;
                sum += image[source * CHANNELS + channel]
                    * filter[(tap * CHANNELS + channel) * CHANNELS + out];
            }
        }
        sum.max(0.0)
    };
    let first = Vec::from_iter((0..image.len()).map(element));
    let second = first.iter().zip(floats(other)).map(|(a, b)| a + b).collect();
    [first, second]
}

/// A graph that is one engine node, after `route` has been applied on the way in and out.
fn hosting(image_type: ElementType, route: fn(&Value) -> Value) -> Graph {
    let graph = Graph::new();
    let image = route(&graph.input("image", image_type, image_shape()));
    let other = route(&graph.input("other", DType::F32, image_shape()));
    let call = graph.engine_from_bytes(&GraphFormat, &saved_network(image_type)).unwrap();
    let outputs =
        call.named("network").call_by_name(&[("other", &other), ("image", &image)]).unwrap();
    let (first, second) = (route(&outputs["first"]), route(&outputs["second"]));
    graph.define("main", &[("first", &first), ("second", &second)], &[]).unwrap();
    graph
}

#[track_caller]
fn check(session: &mut Session<'_>, image: &Tensor) {
    let other = random(image.shape(), 4);
    let got = session.run("main", &feeds!["image" => image, "other" => &other]).unwrap();
    let [first, second] = expected(&image.dequantize().unwrap_or(image.clone()), &other);
    assert!(got.iter().all(|(_, output)| output.shape() == image.shape()));
    assert_close(&floats(&got["first"]), &first, 1e-4);
    assert_close(&floats(&got["second"]), &second, 1e-4);
}

#[test]
pub fn basic() {
    let (device, tracker) = tracked_device();
    let mut session =
        builder(&hosting(DType::F32.into(), Value::clone)).device(device).build().unwrap();
    let image = random(&[4, 8, 8, CHANNELS], 3);
    check(&mut session, &image);
    let (summary, stats) = (session.summary(), tracker.stats());
    assert_eq!((summary.engines, summary.copies, summary.kernels), (1, 0, 0));
    assert!(summary.arena_bytes > 9 * 4096, "the workspace holds the patches: {summary:?}");
    let uploads = if DEVICE.get() == DeviceId::Cpu { 0 } else { 2 };
    assert_eq!(stats.allocations - uploads, 5, "two weights, two outputs, and the arena");
    check(&mut session, &image);
    assert_eq!(tracker.stats(), stats);
    drop(session);
    assert_eq!(tracker.leaks(), []);
}

#[test]
pub fn quantised_input() {
    let image = random(&[2, 5, 5, CHANNELS], 3).quantize(eighths()).unwrap();
    check(&mut session(&hosting(eighths().into(), Value::clone)), &image);
}

#[test]
pub fn shapes_change_in_a_live_graph() {
    let mut session = session(&hosting(DType::F32.into(), Value::clone));
    // The second moves the workspace, and the last two come back to plans that were kept.
    for (batch, side) in [(1, 8), (32, 8), (7, 4), (0, 4), (1, 8), (32, 8)] {
        check(&mut session, &random(&[batch, side, side + 1, CHANNELS], 3));
    }
    assert_eq!(session.stats().plans_made, 4);
}

#[test]
pub fn a_saved_graph_holds_its_model_and_runs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hosting.graph");
    hosting(DType::F32.into(), Value::clone).save(&path).unwrap();
    check(&mut session(&Graph::load(&path, &[]).unwrap()), &random(&[2, 3, 4, CHANNELS], 3));
}

#[test]
pub fn profiling() {
    let mut session = session(&hosting(DType::F32.into(), Value::clone));
    session.start_profile();
    (0..2).for_each(|_| check(&mut session, &random(&[2, 3, 4, CHANNELS], 3)));
    let json: serde_json::Value =
        serde_json::from_str(&session.finish_profile().to_json()).unwrap();
    let [entry] = &json.as_array().unwrap()[..] else { panic!("{json}") };
    assert_eq!((entry["node"].as_str(), entry["calls"].as_u64()), (Some("network"), Some(2)));
    assert!(entry["total_ns"].as_u64().unwrap() > 0);
    assert_says(&entry["location"], file!());
}

#[test]
fn copies_between_devices() {
    // The feeds are in the memory of another device than the session's, though both are CPUs.
    let (device, tracker) = tracked_device();
    let graph = hosting(DType::F32.into(), |value| value.to_device(DeviceId::Cpu));
    let mut session = builder(&graph).device(device).build().unwrap();
    check(&mut session, &random(&[2, 3, 4, CHANNELS], 3));
    assert_eq!((session.summary().copies, tracker.stats().allocations), (4, 5));
}

#[test]
fn the_engine_really_uses_the_workspace_and_checks_what_it_is_given() {
    let (device, tracker) = tracked_device();
    let model = GraphFormat.load(&saved_network(DType::F32.into())).unwrap();
    let mut context = model.engine(&device).unwrap().context().unwrap();
    let (image, shape) = (random(&[1, 3, 3, CHANNELS], 3), [1, 3, 3, CHANNELS]);
    let bytes = context.prepare(&[&shape, &shape]).unwrap().workspace_bytes.unwrap();
    let mut run = |workspace: &mut Tensor, shape: &[usize]| {
        let mut results = [(); 2].map(|()| random(shape, 0));
        let mut outputs = results.each_mut().map(|it| Output::Bound(it.as_mut().unwrap()));
        context.run(
            &[image.as_ref(); 2],
            &mut outputs,
            workspace.as_mut().ok(),
            device.stream(),
        )?;
        Ok::<_, engine::EngineError>(floats(&results[1]))
    };
    let dirty = vec![0xA5u8; bytes];
    let (mut workspace, weights_only) = (tensor(&dirty, &[bytes]), tracker.stats());
    assert_close(&run(&mut workspace, &shape).unwrap(), &expected(&image, &image)[1], 1e-4);
    assert_ne!(workspace.to_vec::<u8>().unwrap(), dirty);
    assert_eq!(tracker.stats(), weights_only);
    assert_says(run(&mut tensor(&[0u8], &[1]), &shape).unwrap_err(), "and needs");
    assert_says(run(&mut workspace, &[36]).unwrap_err(), "can't be bound to first");
    assert_says(context.prepare(&[&shape]).unwrap_err(), "has 2 inputs, not 1");
    assert_says(GraphFormat.load(b"no model at all").unwrap_err(), "cannot load the model");
}

#[test]
pub fn a_head_trains_on_a_frozen_model_that_came_from_a_trained_graph() {
    let inner = Graph::new();
    let loss = network(&inner, 2, 4);
    let features = inner.value("layer1/sum").unwrap() * inner.scalar("gain", DType::F32);
    inner.define("train", &[], &descend(&loss, Value::clone)).unwrap();
    inner.define("features", &[("a", &features), ("again", &features)], &[]).unwrap();
    let (mut trainer, x) = (session(&inner), random(&[3, 4], 5));
    trainer.run("train", &feeds!["x" => &x, "rate" => 0.5]).unwrap();
    let direct = trainer.run("features", &feeds!["x" => &x, "gain" => 0.5]).unwrap();
    assert_says(GraphModel::new(&inner, "train").unwrap_err(), "as it has updates");
    assert_says(
        GraphFormat.load(&inner.untrained().to_bytes().unwrap()).unwrap_err(),
        "has: train, features",
    );
    let model =
        GraphModel::new(&trainer.to_graph().unwrap(), "features").unwrap().with_jit(interpreter());
    assert_eq!(
        Vec::from_iter(model.inputs().iter().map(|it| it.to_string())),
        ["x: f32[batch, 4]", "gain: f32[]"]
    );

    let graph = Graph::new();
    let input = graph.input("x", DType::F32, shape!["rows", 4]);
    let features =
        graph.engine(Arc::new(model)).call(&[&input, &graph.literal(0.5, DType::F32)]).unwrap();
    assert_eq!(features["a"].fact().unwrap().to_string(), "f32[rows, 4]");
    assert_eq!(floats(&compute(&features["again"], &feeds!["x" => &x])), floats(&direct["a"]));
    let loss = (features["a"].matmul(&graph.parameter("head", random(&[4], 6))) - 1.0)
        .pow_const(2.0)
        .mean_all();
    assert_says(loss.gradients(&[&input]).unwrap_err(), "it has no gradient");
    graph.define("train", &[("loss", &loss)], &descend(&loss, Value::clone)).unwrap();
    let mut session = session(&graph);
    let losses = [(); 50]
        .map(|()| floats(&session.run("train", &feeds!["x" => &x, "rate" => 0.2]).unwrap()[0])[0]);
    assert!(losses[49] < losses[0] / 4.0, "{losses:?}");
}

#[test]
fn a_hosted_graph_keeps_its_scales() {
    let (inner, halves) = (Graph::new(), Quantization::new(QuantizedKind::I8, 0.5, 0).unwrap());
    let y = inner.input("x", eighths(), [2]).dequantize().quantize(halves);
    inner.define("main", &[("y", &y)], &[]).unwrap();
    let model = Arc::new(GraphModel::new(&inner, "main").unwrap().with_jit(interpreter()));

    let graph = Graph::new();
    let (call, x) = (graph.engine(model), graph.constant(counting(&[2])));
    let (right, wrong) = (x.quantize(eighths()), x.quantize(halves));
    assert_says(call.call(&[&wrong]).unwrap_err(), "the model takes x: qi8(scale 0.125");
    let misread = call.clone().quantized_output("y", eighths()).call(&[&right]);
    assert_says(misread.unwrap_err(), "the model gives y: qi8(scale 0.5");
    assert_eq!(floats(&compute(&call.call(&[&right]).unwrap()["y"].dequantize(), &[])), [0.0, 1.0]);
}
