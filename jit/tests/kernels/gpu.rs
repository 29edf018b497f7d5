//! What only a GPU has: streams, variants of a kernel, and modules. The checks that it shares with
//! the CPU are in the other files.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use rankwise_devices::cuda::Library;
use rankwise_devices::{Counter, Device, DeviceId, Tensor};
use rankwise_jit::DType::{self, BF16, F16, F32, F64, I8, I64, U8, U32};
use rankwise_jit::Reduction::{Max, Mean, Min, Sum};
use rankwise_jit::cuda::Module;
use rankwise_jit::native::{self, Cache};
use rankwise_jit::{Error, Expr, Jit, Kernel, Layout, Options, Program, TensorRef};

use crate::array::{Array, Call, Number, run};
use crate::processes::child;
use crate::reductions::{layer_norm, softmax};
use crate::{INTERPRETED, Target};

/// With the usual cache, so that another run, such as one under a sanitizer, compiles little.
pub static GPU: LazyLock<Target> = LazyLock::new(|| gpu(Cache::from_env().unwrap()));

fn gpu(cache: Cache) -> Target {
    let mut options = Options::default();
    (options.interpret, options.cache) = (true, Some(cache));
    Target { jit: Jit::new(options).unwrap(), device: Device::open(DeviceId::Cuda(0)).unwrap() }
}

pub fn kernel(output: Expr) -> Kernel {
    GPU.kernel_for(&Program::new(output).unwrap(), GPU.device.id()).unwrap()
}

#[track_caller]
fn assert_as_interpreted(call: Call<'_>, program: &Program) {
    for (found, expected) in call.run(&GPU, program).iter().zip(call.run(&INTERPRETED, program)) {
        found.assert_same(&expected, (&call.inputs[0].shape, call.scatter));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lines_of_every_length_have_the_interpreters_bits() {
    let mut rng = Rng::with_seed(9);
    let rows =
        [1, 2, 7, 24, 100, 256, 500, 1000, 2048, 2049, 12_000, 40_000].map(|it| ([5, it], 1));
    let columns =
        [[3, 150], [40, 33], [500, 40], [2000, 9], [900, 70], [4100, 67]].map(|it| (it, 0));
    for (shape, axis) in rows.into_iter().chain(columns) {
        let inputs = &[&shape[..], &shape[1..], &[]].map(|it| Array::random(F32, it, &mut rng));
        let call = Call { inputs, ..Call::default() };
        assert_as_interpreted(call, &layer_norm(axis));
        let call = Call { inputs: &inputs[..1], updates: Some(0), ..call };
        assert_as_interpreted(call, &softmax(axis));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_lines_and_every_width_of_load() {
    let mut rng = Rng::with_seed(10);
    for (dtype, shape) in [
        (U8, [70, 48]),
        (I8, [600, 4096]),
        (F16, [300, 1000]),
        (BF16, [200, 6000]),
        (F32, [17_000, 2]),
        (F32, [150, 600]),
        (F64, [1, 300_002]),
        (I64, [300, 70]),
    ] {
        let [x, y] = [0, 1].map(|index| Expr::input(index, dtype));
        let inputs = &[shape, [shape[0], 1]].map(|it| Array::random(dtype, &it, &mut rng));
        let folds = Program::builder().output((&x * &y).reduce(Sum)).output(x.reduce(Min));
        for program in [folds.build(), Program::new((&x + y).cast(F32))] {
            assert_as_interpreted(Call { inputs, ..Call::default() }, &program.unwrap());
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn equal_zeros_are_chosen_as_on_the_cpu() {
    let mut rng = Rng::with_seed(11);
    let x = Expr::input(0, F32);
    for (shape, axis) in [([40, 64], 1), ([9, 5000], 1), ([70, 50], 0)] {
        let zeros = Array::new(F32, &shape, |_| Number::Float(if rng.bool() { 0.0 } else { -0.0 }));
        let program =
            Program::builder().axis(axis).output(x.reduce(Min)).output(&x * x.reduce(Max));
        assert_as_interpreted(
            Call { inputs: &[zeros], ..Call::default() },
            &program.build().unwrap(),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn offsets_have_64_bits() {
    const STEP: usize = (1 << 31) + 16;
    const WIDTH: usize = 4112;
    let whole = Tensor::for_overwrite(&GPU.device, U8, &[2 * STEP + WIDTH]).unwrap();
    let mut far = whole.with_layout(Layout::new(&[3, WIDTH], &[STEP, 1], 0).unwrap()).unwrap();
    drop(whole);
    let value = |row: usize, column: usize| (row * 80 + column % 71) as u8;
    let values = Vec::from_iter((0..3 * WIDTH).map(|at| value(at / WIDTH, at % WIDTH)));
    let near = Tensor::from_slice(&GPU.device, &values, &[3, WIDTH]).unwrap();
    let x = Expr::input(0, U8);
    kernel(&x + 1).run(&[near.as_ref()], &[], &mut [far.as_mut().unwrap()]).unwrap();
    let columns =
        (far.permute(&[1, 0]).unwrap(), Vec::from_iter((0..WIDTH).map(|it| value(2, it) + 1)));
    for (tensor, expected) in [(far.clone(), vec![71, 151, 231]), columns] {
        let mut most = Tensor::zeros(&GPU.device, U8, &[expected.len(), 1]).unwrap();
        kernel(x.reduce(Max)).run(&[tensor.as_ref()], &[], &mut [most.as_mut().unwrap()]).unwrap();
        assert_eq!(most.to_vec::<u8>().unwrap(), expected);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_returns_at_once_and_keeps_the_order_of_every_tensors_stream() {
    child("hold_a_stream", &[]);
}

/// While it holds a stream, another test that loaded code would wait for the whole GPU, and might
/// keep this one out of the driver.
pub fn hold_a_stream() {
    let [writer, runner, reader] = [(); 3].map(|()| Device::open(GPU.device.id()).unwrap());
    let total = Expr::input(0, U32).reduce(Sum);
    let fill = Program::builder().update(0, Expr::scalar(0, U32)).build().unwrap();
    let (total, fill) = (kernel(total), GPU.kernel_for(&fill, writer.id()).unwrap());
    let mut values = Tensor::zeros(&writer, U32, &[10_000]).unwrap();
    let mut sum = Tensor::zeros(&reader, U32, &[1]).unwrap();
    let gate = Counter::new(&writer).unwrap();
    for round in 0..6u32 {
        // The first two rounds are not held: they load code and allocate, which may wait.
        writer.stream().wait_counter(&gate, round.saturating_sub(1)).unwrap();
        fill.run(&[], &[round.into()], &mut [values.as_mut().unwrap()]).unwrap();
        let (inputs, outputs) = (&[values.as_ref()], &mut [sum.as_mut().unwrap()]);
        match round % 2 {
            0 => total.run(inputs, &[], outputs).unwrap(),
            _ => total.run_on(runner.stream(), inputs, &[], outputs).unwrap(),
        }
        fill.run(&[], &[77.into()], &mut [values.as_mut().unwrap()]).unwrap();
        assert!(round < 2 || !reader.stream().record().unwrap().is_completed());
        gate.set(round.saturating_sub(1));
        assert_eq!(sum.to_vec::<u32>().unwrap(), [round * 10_000]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn new_sizes_and_scalars_compile_nothing_and_cubins_are_stored() {
    let folder = tempfile::tempdir().unwrap();
    let target = gpu(Cache::open(folder.path().join("cache"), Default::default()).unwrap());
    let program = Program::new(Expr::input(0, F32) * Expr::scalar(0, F32) + 0.8125).unwrap();
    for length in [2, 1001, 4096, 300_003] {
        let inputs = &[Array::new(F32, &[length], |at| Number::Float(at as f64 % 9.0))];
        let found =
            Call { inputs, scalars: &[length.into()], ..Call::default() }.run(&target, &program);
        let expected = inputs[0].floats().into_iter().map(|x| (x * length as f64 + 0.8125) as f32);
        assert!(found[0].floats().into_iter().eq(expected.map(f64::from)));
    }
    assert_eq!(target.stats().compilations, 1);
    let entries = std::fs::read_dir(folder.path().join("cache/v1")).unwrap().flatten();
    assert_eq!(entries.filter(|it| it.path().extension() == Some("entry".as_ref())).count(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_elsewhere_is_refused() {
    let negate = kernel(-Expr::input(0, F32));
    let mut output = Tensor::zeros(&GPU.device, F32, &[1]).unwrap();
    let (inputs, outputs) =
        (&[TensorRef::from_slice(&[1f32], &[1]).unwrap()], &mut [output.as_mut().unwrap()]);
    let error = negate.run(inputs, &[], outputs).unwrap_err();
    assert_eq!(error.to_string(), "input 0 is on cpu, but the call runs on cuda:0");
    let error = negate.run_on(Device::cpu().stream(), inputs, &[], outputs).unwrap_err();
    assert_eq!(error.to_string(), "output 0 is on cuda:0, but the call runs on cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn programs_at_the_limits() {
    let sum = |count| (0..count).map(|index| Expr::input(index, F32)).reduce(|a, b| a + b).unwrap();
    let input = Array::f32(&[2], &[0.0, 5.0]);
    let found = run(&GPU, &Program::new(sum(300)).unwrap(), &vec![input.clone(); 300]);
    assert_eq!(found[0].floats(), [0.0, 1500.0]);

    let staged = |count| (0..count).fold(Expr::input(0, F32), |x, _| &x - x.reduce(Mean) + 1);
    assert_eq!(run(&GPU, &Program::new(staged(30)).unwrap(), &[input])[0].floats(), [-1.5, 3.5]);
    let error = GPU.kernel_for(&Program::new(staged(1024)).unwrap(), GPU.device.id()).unwrap_err();
    assert!(matches!(error, Error::TooLargeForGpu { .. }), "{error}");

    let mut cubes = [(); 2].map(|()| Tensor::zeros(&GPU.device, F32, &[2, 2, 2]).unwrap());
    let turned = cubes[0].permute(&[2, 1, 0]).unwrap();
    let inputs = vec![turned.as_ref(); 1024];
    let error = kernel(sum(1024)).run(&inputs, &[], &mut [cubes[1].as_mut().unwrap()]).unwrap_err();
    assert!(error.to_string().contains("at most 32764 bytes of pointers"), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn your_own_source_is_compiled_and_launched() {
    let source = r#"extern "C" __global__ void ramp(int *to, int step) {
        to[blockIdx.y * blockDim.x + threadIdx.x] = (blockIdx.y * blockDim.x + threadIdx.x) * step;
    }"#;
    let Target { jit, device } = &*GPU;
    let module = Module::compile(jit, device.id(), source).unwrap();
    let mut numbers = Tensor::zeros(device, DType::I32, &[6]).unwrap();
    let (ramp, to, step) =
        (module.function("ramp").unwrap(), numbers.as_mut().unwrap().as_mut_ptr(), 3);
    let parameters = &[(&raw const to).cast(), (&raw const step).cast()];
    // SAFETY: these are the kernel's parameters, and it writes six numbers on their own stream.
    let launch = |stream, block| unsafe { ramp.launch(stream, [1, 2, 1], block, parameters) };
    launch(device.stream(), [3, 1, 1]).unwrap();
    assert_eq!(numbers.to_vec::<i32>().unwrap(), [0, 3, 6, 9, 12, 15]);

    let cpu = Device::cpu();
    assert!(launch(cpu.stream(), [3, 1, 1]).is_err() && launch(device.stream(), [0; 3]).is_err());
    assert!(matches!(module.function("slope"), Err(Error::NoFunction { .. })));
    let error = Module::compile(jit, device.id(), "int x = undeclared_name;").unwrap_err();
    assert!(
        matches!(&error, Error::Nvrtc { log, .. } if log.contains("undeclared_name")),
        "{error}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_compilation_that_never_ends_is_given_up() {
    child("compile_for_ever", &[("RANKWISE_JIT_TIMEOUT", "300ms")]);
}

/// The header is a pipe that nobody writes, as on a file system that has stopped answering.
pub fn compile_for_ever() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe.h");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let source = format!("#include {pipe:?}\n");
    let error = Module::compile(&GPU.jit, GPU.device.id(), &source).unwrap_err();
    // Lets the compiler go on.
    drop(std::fs::File::options().read(true).write(true).open(pipe).unwrap());
    assert!(matches!(error, Error::Native(native::Error::Timeout { .. })), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn dropped_kernels_still_run_and_are_unloaded_later() {
    child("drop_kernels", &[]);
}

/// Each kernel is dropped while its stream is held, so a drop that waited would never return.
pub fn drop_kernels() {
    // SAFETY: the model's function has this type. A real driver has none.
    let count = unsafe {
        Library::driver().unwrap().symbol::<extern "C" fn() -> usize>(c"model_loaded_modules")
    };
    let (device, gate) = (&GPU.device, Counter::new(&GPU.device).unwrap());
    let mut total = Tensor::zeros(device, U32, &[1]).unwrap();
    let adder = |amount: u32| {
        let program = Program::builder().update(0, Expr::input(0, U32) + amount).build().unwrap();
        gpu(Cache::from_env().unwrap()).kernel_for(&program, device.id()).unwrap()
    };
    let mut run = |kernel: &Kernel| kernel.run(&[], &[], &mut [total.as_mut().unwrap()]).unwrap();
    let (kept, others) = (adder(1000), Vec::from_iter((1..=32).map(adder)));
    others.iter().chain([&kept]).for_each(&mut run);
    device.stream().wait_counter(&gate, 1).unwrap();
    others.into_iter().for_each(|kernel| run(&kernel));
    // So that the next load finds them still queued.
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(2));
        gate.set(1);
    });
    run(&adder(33));
    assert_eq!(count.map_or(2, |count| count()), 2);
    run(&adder(1));
    run(&kept);
    assert_eq!(total.to_vec::<u32>().unwrap(), [2000 + 32 * 33 + 34]);
}
