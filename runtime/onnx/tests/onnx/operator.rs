//! ONNX models as nodes of a graph.

use std::sync::Arc;

use rankwise_devices::{DType, Device, Quantization, QuantizedKind, Tensor, f16};
use rankwise_onnx::{OnnxFormat, OnnxModel, Options};
use rankwise_runtime::{Graph, Session, feeds};

use crate::build::{self, F16, F32, I4, I8, I64, U4, input, node, output, weight};
use crate::engine::values;
use crate::files::folder_with_weights;
use crate::{assert_fails, floats, load, tracked};

#[test]
#[ignore = "needs ONNX Runtime"]
fn one_model_serves_two_nodes_on_strided_inputs_whose_shapes_change() {
    let model =
        Arc::new(load(&[input("x", F32, "r c"), node("Relu x -> y"), output("y", F32, "r c")]));
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, ["a", "b"]);
    let first = graph.engine(model.clone()).call(&[&x.t()]).unwrap();
    let second = graph.engine(model).call(&[&(&first["y"] - 2.0)]).unwrap();
    graph.define("run", &[("y", &second["y"])], &[]).unwrap();

    let (device, allocator) = tracked();
    let mut session = Session::builder(&graph).device(device).build().unwrap();
    let mut run =
        |x: &Tensor| values(&session.run("run", &feeds! { "x" => x }).unwrap().into_vec());
    let (square, row) = (floats(&[3., -4., 5., 6.], &[2, 2]), floats(&[1., 7., 9.], &[1, 3]));
    assert_eq!(run(&square), [[1., 3., 0., 4.]]);
    assert_eq!(run(&row), [[0., 5., 7.]]);
    run(&square);
    let before = allocator.stats().allocations;
    assert_eq!(run(&square), [[1., 3., 0., 4.]]);
    assert_eq!(allocator.stats().allocations, before);
    drop(session);
    assert!(allocator.leaks().is_empty());
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn nodes_after_an_output_that_depends_on_the_data_follow_its_shape() {
    let model = load(&[input("x", F32, "n"), node("NonZero x -> y"), output("y", I64, "1 found")]);
    let graph = Graph::new();
    let places =
        graph.engine(Arc::new(model)).call(&[&graph.input("x", DType::F32, ["n"])]).unwrap();
    graph.define("run", &[("y", &(places[0].cast(DType::F32) * 10.0))], &[]).unwrap();
    let mut session = Session::new(&graph).unwrap();
    for (x, wanted) in
        [([0., 1., 1.], &[10., 20.][..]), ([0., 0., 0.], &[]), ([0., 0., 4.], &[20.])]
    {
        let found = session.run("run", &feeds! { "x" => &floats(&x, &[3]) }).unwrap();
        assert_eq!(values(&found.into_vec()), [wanted]);
    }
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn half_precision_and_quantised_tensors_pass_both_ways() {
    let model = Arc::new(load(&[
        [input("q", I4, "n"), input("b", I8, "n"), input("h", F16, "n")].concat(),
        weight("half", F32, &[], &build::floats(&[0.5])),
        weight("eight", U4, &[], &[8]),
        ["DequantizeLinear q half -> x", "QuantizeLinear x half eight -> u"].map(node).concat(),
        ["Neg b -> c", "Neg h -> g"].map(node).concat(),
        [output("u", U4, "n"), output("c", I8, "n"), output("g", F16, "n")].concat(),
    ]));
    let scale = |kind, zero_point| Quantization::new(kind, 0.5, zero_point).unwrap();
    let (nibbles, bytes) = (scale(QuantizedKind::I4, 0), scale(QuantizedKind::I8, 0));
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, ["n"]);
    let inputs = [&x.quantize(nibbles), &x.quantize(bytes), &x.cast(DType::F16)];
    assert_fails(graph.engine(model.clone()).call(&inputs), "give its scale");
    let call = graph.engine(model).quantized_output("u", scale(QuantizedKind::U4, 8));
    let found = call.quantized_output("c", bytes).call(&inputs).unwrap();
    let results =
        [("u", &found["u"].dequantize()), ("c", &found["c"].dequantize()), ("g", &found["g"])];
    graph.define("run", &results, &[]).unwrap();

    let x = floats(&[-4., 0.5, 3.5], &[3]);
    let found = Session::new(&graph).unwrap().run("run", &feeds! { "x" => &x }).unwrap().into_vec();
    assert_eq!(values(&found[..2]), [[-4., 0.5, 3.5], [4., -0.5, -3.5]]);
    assert_eq!(found[2].to_vec::<f16>().unwrap(), [4., -0.5, -3.5].map(f16::from_f32));
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn a_saved_graph_runs_once_its_models_files_are_gone() {
    let folder = folder_with_weights();
    let model = OnnxModel::open(folder.path().join("it's here/model.onnx"), &Options::default());
    let graph = Graph::new();
    let y = graph
        .engine(Arc::new(model.unwrap()))
        .call(&[&graph.input("x", DType::F32, [1, 2])])
        .unwrap();
    graph.define("run", &[("y", &(&y[0] + 1.0))], &[]).unwrap();
    let saved = graph.to_bytes().unwrap();
    drop(folder);

    assert_fails(Graph::from_bytes(&saved, &[]), "onnx");
    let graph = Graph::from_bytes(&saved, &[&OnnxFormat::default()]).unwrap();
    let x = Tensor::from_slice(&Device::cpu(), &[5f32, 7.], &[1, 2]).unwrap();
    let found = Session::new(&graph).unwrap().run("run", &feeds! { "x" => &x }).unwrap();
    assert_eq!(values(&found.into_vec()), [[11., 22.]]);
}
