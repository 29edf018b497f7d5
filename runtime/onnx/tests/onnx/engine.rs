//! The engine called directly, with no graph around it.

use std::sync::Arc;

use rankwise_devices::{DType, Device, SystemAllocator, Tensor, TrackingAllocator};
use rankwise_onnx::{OnnxModel, Options, Runtime};
use rankwise_runtime::engine::{Context, EngineError, Model, Output};

use crate::build::{self, BOOL, F32, I64, STRING, input, node, output, untyped_output, weight};
use crate::{assert_fails, floats, load, tracked};

/// Binds the outputs whose shapes are known, in memory that `device` doesn't count.
fn run_context(
    model: &dyn Model,
    context: &mut dyn Context,
    inputs: &[&Tensor],
) -> Result<Vec<Tensor>, EngineError> {
    let (host, shapes) = (Device::cpu(), Vec::from_iter(inputs.iter().map(|it| it.shape())));
    let shapes = context.prepare(&shapes)?.output_shapes;
    let memory = shapes.iter().zip(model.outputs()).map(|(shape, port)| {
        shape.as_ref().map(|shape| Tensor::zeros(&host, port.element_type, shape).unwrap())
    });
    let mut memory: Vec<Option<Tensor>> = memory.collect();
    let outputs = memory.iter_mut().map(|slot| match slot {
        Some(tensor) => Output::Bound(tensor.as_mut().unwrap()),
        None => Output::Dynamic(slot),
    });
    let inputs = Vec::from_iter(inputs.iter().map(|it| Tensor::as_ref(it)));
    context.run(&inputs, &mut Vec::from_iter(outputs), None, host.stream())?;
    Ok(memory.into_iter().map(Option::unwrap).collect())
}

pub fn run(
    model: &dyn Model,
    device: &Device,
    inputs: &[&Tensor],
) -> Result<Vec<Tensor>, EngineError> {
    run_context(model, &mut *model.engine(device)?.context()?, inputs)
}

pub fn values(tensors: &[Tensor]) -> Vec<Vec<f32>> {
    tensors.iter().map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn telemetry_is_off_once_the_library_is_loaded() {
    assert!(Runtime::load().unwrap().version().starts_with("1."));
    assert_eq!(std::env::var("ORT_DISABLE_TELEMETRY").unwrap(), "1");
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn shapes_are_known_beforehand_and_bound_memory_is_not_copied() {
    let model = load(&[input("x", F32, "n 3"), node("Transpose x -> y"), output("y", F32, "? ?")]);
    let (device, allocator) = tracked();
    let mut context = model.engine(&device).unwrap().context().unwrap();
    assert_eq!(context.prepare(&[&[7, 3]]).unwrap().output_shapes, [Some(vec![3, 7])]);
    assert_fails(context.prepare(&[&[7, 4]]), "takes x: f32[n, 3], not [7, 4]");
    assert_fails(context.prepare(&[]), "has 1 inputs, not 0");

    let before = allocator.stats().allocations;
    let x = floats(&[1., 2., 3., 4., 5., 6.], &[2, 3]);
    assert_eq!(
        values(&run_context(&model, &mut *context, &[&x]).unwrap()),
        [[1., 4., 2., 5., 3., 6.]]
    );
    assert_eq!(allocator.stats().allocations, before);
    let integers = x.with_element_type(DType::I32).unwrap();
    assert_fails(run_context(&model, &mut *context, &[&integers]), "x: f32[n, 3], not i32");
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn an_output_that_depends_on_the_data_is_handed_over_without_a_copy() {
    let model = load(&[input("x", F32, "n"), node("NonZero x -> y"), output("y", I64, "1 found")]);
    let (device, allocator) = tracked();
    let mut context = model.engine(&device).unwrap().context().unwrap();
    assert_eq!(context.prepare(&[&[4]]).unwrap().output_shapes, [None]);
    let before = allocator.stats().allocations;
    let found = run_context(&model, &mut *context, &[&floats(&[0., 5., 0., 7.], &[4])]).unwrap();
    assert_eq!(allocator.stats().allocations, before + 1);
    let none = run_context(&model, &mut *context, &[&floats(&[0.; 4], &[4])]).unwrap();
    drop(context);
    assert_eq!((found[0].to_vec::<i64>().unwrap(), none[0].shape()), (vec![1, 3], &[1, 0][..]));
    drop((found, none));
    assert!(allocator.leaks().is_empty());
}

fn chain() -> OnnxModel {
    let nodes = ["Neg x -> a", "Concat a a -> b axis=0", "Abs b -> y"].map(node);
    load(&[input("x", F32, "n"), nodes.concat(), output("y", F32, "m")])
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn each_engine_allocates_from_its_own_device_and_leaks_nothing() {
    let (model, devices) = (chain(), [tracked(), tracked()]);
    let engines = devices.each_ref().map(|(device, _)| model.engine(device).unwrap());
    std::thread::scope(|scope| {
        for (engine, len) in [(0, 1000), (0, 2000), (1, 100_000)] {
            let (model, mut context) = (&model, engines[engine].clone().context().unwrap());
            scope.spawn(move || {
                for round in 0..20 {
                    let x = floats(&vec![round as f32; len], &[len]);
                    let y = run_context(model, &mut *context, &[&x]).unwrap();
                    assert_eq!(values(&y), [vec![round as f32; 2 * len]]);
                }
            });
        }
    });
    drop(engines);
    let [small, large] = devices.each_ref().map(|(_, allocator)| allocator.stats().peak_bytes);
    assert!((16_000..400_000).contains(&small) && large >= 1_200_000, "{small} {large}");
    assert!(devices.iter().all(|(_, allocator)| allocator.leaks().is_empty()));
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn running_out_of_memory_is_an_error_after_which_the_engine_works() {
    let allocator = Arc::new(TrackingAllocator::new(Arc::new(SystemAllocator)).with_limit(1 << 16));
    let (model, device) = (chain(), Device::cpu().with_allocator(allocator.clone()).unwrap());
    let mut context = model.engine(&device).unwrap().context().unwrap();
    let result = run_context(&model, &mut *context, &[&floats(&[1.; 10_000], &[10_000])]);
    assert!(matches!(&result, Err(EngineError::Device(it)) if it.is_out_of_memory()), "{result:?}");
    assert_eq!(
        values(&run_context(&model, &mut *context, &[&floats(&[2.], &[1])]).unwrap()),
        [[2., 2.]]
    );
    drop(context);
    assert!(allocator.leaks().is_empty());
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn outputs_that_are_inputs_weights_or_repeated_are_all_filled() {
    let file = build::model(&[
        input("x", F32, "2"),
        weight("w", F32, &[2], &build::floats(&[8., 9.])),
        ["Neg x -> y", "Neg w -> folded", "Identity x -> same"].map(node).concat(),
        ["x", "w", "y", "y", "folded", "same"].map(|name| output(name, F32, "2")).concat(),
    ]);
    for trust_shapes in [true, false] {
        let (mut options, (device, allocator)) = (Options::default(), tracked());
        options.trust_shapes = trust_shapes;
        let model = OnnxModel::from_bytes(&file[..], &options).unwrap();
        let found = values(&run(&model, &device, &[&floats(&[1., 2.], &[2])]).unwrap());
        assert_eq!(found, [[1., 2.], [8., 9.], [-1., -2.], [-1., -2.], [-8., -9.], [1., 2.]]);
        assert!(allocator.leaks().is_empty());
    }
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn a_falsely_declared_shape_is_an_error_that_names_the_way_out() {
    let file = build::model(&[
        input("x", F32, "n"),
        node("Concat x x -> y axis=0"),
        output("y", F32, "n"),
    ]);
    let (mut options, x) = (Options::default(), floats(&[1., 2.], &[2]));
    let run_with =
        |options: &Options| run(&OnnxModel::from_bytes(&file[..], options)?, &Device::cpu(), &[&x]);
    assert_fails(run_with(&options), "trust_shapes");
    options.trust_shapes = false;
    assert_eq!(values(&run_with(&options).unwrap()), [[1., 2., 1., 2.]]);
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn an_untyped_output_gets_its_type_and_one_of_strings_is_left_out() {
    let nodes = ["Cast x -> text to=8", "Neg x -> y"].map(node).concat();
    let model =
        load(&[input("x", F32, "1"), nodes, output("text", STRING, "1"), untyped_output("y")]);
    assert_eq!(model.outputs_left_out(), [r#"the output "text" is a tensor of strings"#]);
    assert_eq!(values(&run(&model, &Device::cpu(), &[&floats(&[3.], &[1])]).unwrap()), [[-3.]]);
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn a_bool_comes_out_as_zero_or_one_whatever_the_model_holds() {
    let model = load(&[weight("w", BOOL, &[2], &[0, 7]), output("w", BOOL, "2")]);
    let found = run(&model, &Device::cpu(), &[]).unwrap();
    assert_eq!(found[0].as_ref().bytes().unwrap(), [0, 1]);
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn a_broken_graph_or_a_failing_node_gives_the_librarys_message() {
    let unknown = load(&[input("x", F32, "1"), node("Frobnicate x -> y"), output("y", F32, "1")]);
    assert_fails(unknown.engine(&Device::cpu()), "Frobnicate");
    let sum = load(&[
        input("a", F32, "n"),
        input("b", F32, "m"),
        node("Add a b -> y"),
        output("y", F32, "?"),
    ]);
    assert_fails(
        run(&sum, &Device::cpu(), &[&floats(&[0.; 2], &[2]), &floats(&[0.; 3], &[3])]),
        "Add",
    );
}
