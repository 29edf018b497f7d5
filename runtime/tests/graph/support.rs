use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use rankwise_collectives::testing;
use rankwise_devices::{Element, TrackingAllocator};
use rankwise_runtime::*;

thread_local! {
    /// Where [`builder`] puts a test's graphs. The module `gpu` runs tests again with another.
    pub static DEVICE: Cell<DeviceId> = const { Cell::new(DeviceId::Cpu) };
}

/// Compiling each of these tests' kernels would take minutes, and gives the same bits.
pub fn interpreter() -> Jit {
    static JIT: LazyLock<Jit> = LazyLock::new(|| jit(true, 1));
    JIT.clone()
}

pub fn jit(interpret: bool, threads: usize) -> Jit {
    let mut options = rankwise_jit::Options::default();
    (options.interpret, options.threads) = (interpret, Some(threads));
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels");
    let cache = || rankwise_jit::native::Cache::open(folder, Default::default()).unwrap();
    options.cache = (!interpret).then(cache);
    Jit::new(options).unwrap()
}

pub fn builder<'a>(graph: &Graph) -> SessionBuilder<'a> {
    match DEVICE.get() {
        DeviceId::Cpu => Session::builder(graph).jit(interpreter()),
        gpu => Session::builder(&graph.to_device(gpu)).jit(interpreter()),
    }
}

pub fn session(graph: &Graph) -> Session<'static> {
    builder(graph).build().unwrap()
}

pub fn tracked_device() -> (Device, Arc<TrackingAllocator>) {
    let device = Device::open(DEVICE.get()).unwrap();
    let tracker = Arc::new(TrackingAllocator::new(device.allocator().clone()));
    (device.with_allocator(tracker.clone()).unwrap(), tracker)
}

pub fn limited_device(bytes: usize) -> Device {
    let device = Device::open(DEVICE.get()).unwrap();
    let limited = TrackingAllocator::new(device.allocator().clone()).with_limit(bytes);
    device.with_allocator(Arc::new(limited)).unwrap()
}

pub fn tensor<T: Element>(elements: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(&Device::cpu(), elements, shape).unwrap()
}

/// Uniform in -1..1.
pub fn noise(shape: &[usize], seed: u64) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..shape.iter().product()).map(|_| 2.0 * random.f64() - 1.0).collect()
}

pub fn random(shape: &[usize], seed: u64) -> Tensor {
    tensor(&Vec::from_iter(noise(shape, seed).into_iter().map(|x| x as f32)), shape)
}

/// 0, 1, 2 and so on.
pub fn counting(shape: &[usize]) -> Tensor {
    tensor(&Vec::from_iter((0..shape.iter().product()).map(|x: usize| x as f32)), shape)
}

pub fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

pub fn bytes(tensor: &Tensor) -> (Vec<usize>, Vec<u8>) {
    let host = tensor.to_device(&Device::cpu()).unwrap();
    (tensor.shape().to_vec(), host.as_ref().bytes().unwrap().to_vec())
}

/// Defines a function under a new name, which it returns. Its outputs are named 0, 1 and so on.
#[track_caller]
pub fn define(values: &[&Value], updates: &[Update], graph: &Graph) -> String {
    let name = format!("f{}", graph.functions().len());
    let names = Vec::from_iter((0..values.len()).map(|at| at.to_string()));
    let outputs = Vec::from_iter(names.iter().map(String::as_str).zip(values.iter().copied()));
    graph.define(&name, &outputs, updates).unwrap();
    name
}

/// Runs with and without optimisation, and requires the same bits.
#[track_caller]
pub fn compute_all(values: &[&Value], feeds: &[(&str, Feed<'_>)]) -> (Vec<Tensor>, Summary) {
    let graph = values[0].graph();
    let name = define(values, &[], graph);
    let (mut fast, mut plain) = (session(graph), builder(graph).optimize(false).build().unwrap());
    let [got, expected] =
        [&mut fast, &mut plain].map(|it| it.run(&name, feeds).unwrap().into_vec());
    assert!(got.iter().map(bytes).eq(expected.iter().map(bytes)), "optimising changed the result");
    (got, fast.summary())
}

#[track_caller]
pub fn compute(value: &Value, feeds: &[(&str, Feed<'_>)]) -> Tensor {
    compute_all(&[value], feeds).0.remove(0)
}

/// The message of the error that running `value` gives.
#[track_caller]
pub fn failure(value: &Value, feeds: &[(&str, Feed<'_>)]) -> String {
    let name = define(&[value], &[], value.graph());
    session(value.graph()).run(&name, feeds).unwrap_err().to_string()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let is_close = (got - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(is_close, "element {at} is {got}, and not {expected}");
    }
}

#[track_caller]
pub fn assert_says(message: impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "{message:?} doesn't say {part:?}");
}

/// Layers of `tanh(x W + b)` on the input `x`, and the mean square of the result.
pub fn network(graph: &Graph, layers: u64, width: usize) -> Value {
    let mut x = graph.input("x", DType::F32, shape!["batch", width]);
    for layer in 0..layers {
        let _scope = graph.scope(&format!("layer{layer}"));
        let weights = graph.parameter("weights", random(&[width, width], layer));
        let bias = graph.parameter("bias", random(&[width], 100 + layer));
        x = (x.matmul(&weights).named("product") + bias).named("sum").tanh();
    }
    (&x * &x).mean_all()
}

/// One step of gradient descent, at the scalar `rate`.
pub fn descend(loss: &Value, combine: impl Fn(&Value) -> Value) -> Vec<Update> {
    let (parameters, rate) = (loss.graph().parameters(), loss.graph().scalar("rate", DType::F32));
    let gradients = loss.gradients(&parameters).unwrap();
    parameters.iter().zip(&gradients).map(|(w, g)| w.assign(&(w - &rate * combine(g)))).collect()
}

/// A group of one.
pub fn alone() -> ProcessGroup {
    testing::run(1, &Default::default(), |group| group).remove(0)
}

/// Runs `body` as each rank of a new group, on threads, and gives their results.
pub fn ranks<T: Send>(size: usize, body: impl Fn(&ProcessGroup) -> T + Sync) -> Vec<T> {
    ranks_with(size, &Default::default(), body)
}

pub fn ranks_with<T: Send>(
    size: usize,
    options: &rankwise_collectives::Options,
    body: impl Fn(&ProcessGroup) -> T + Sync,
) -> Vec<T> {
    testing::run(size, options, |group| body(&group))
}

/// The name and the bytes of every parameter. It is a collective.
pub fn all_parameters(session: &mut Session<'_>) -> Vec<(String, Vec<u8>)> {
    session.gather_state().unwrap();
    let nodes = session.to_graph().unwrap().nodes();
    let parameters = nodes.iter().filter(|node| node.is_parameter());
    parameters.map(|node| (node.name(), bytes(node.tensor().unwrap()).1)).collect()
}
