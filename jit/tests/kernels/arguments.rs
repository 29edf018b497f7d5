//! Mistakes, and programs at the limits.

use std::time::Duration;

use rankwise_devices::{Device, DeviceId, Quantization, QuantizedKind, Tensor};
use rankwise_jit::DType::{Bool, F32, F64, I8, I32};
use rankwise_jit::Reduction::{Max, Mean, Sum};
use rankwise_jit::{Error, Expr, Jit, Layout, Op, Options, Program, Scalar, TensorMut, TensorRef};

use crate::array::{Array, run};
use crate::{COMPILED, INTERPRETED, compiler, jit};

#[test]
fn a_faulty_program_is_refused_with_its_first_fault() {
    let (x, n) = (Expr::input(0, F32), Expr::input(1, I8));
    let one = |output: Expr| Program::builder().output(output);
    for (builder, message) in [
        (one((&x + &n).exp() & &x), "add takes numbers of one dtype, but got f32, i8"),
        (one(n.exp()), "exp takes floats of one dtype, but got i8"),
        (
            one(x.select(&x, 0)),
            "select takes a bool, then operands of one dtype, but got f32, f32, f32",
        ),
        (one(Expr::apply(Op::Add, &[])), "add takes 2 operands, but got 0"),
        (one(&n + 200), "i8 can't hold 200"),
        (one(&n * 0.5), "i8 can't hold 0.5"),
        (one(n.pow_const(-1.0)), "pow takes floats of one dtype, but got i8, i8"),
        (one(n.reduce(Mean)), "there is no mean of i8; cast it first"),
        (one(x.cast(Bool).reduce(Sum)), "there is no sum of bool; cast it first"),
        (one(x.clone()).output(Expr::input(0, F64)), "input 0 is used both as f32 and as f64"),
        (Program::builder().update(0, x.cast(I32)), "input 0 is used both as f32 and as i32"),
        (Program::builder().update(0, -&x).update(0, x.abs()), "input 0 is updated twice"),
        (Program::builder(), "a program needs an output or an update"),
        (one(Expr::input(usize::MAX, F32)), "a program has at most 1024 inputs"),
        (one(Expr::scalar(1024, F32)), "a program has at most 1024 scalars"),
    ] {
        assert_eq!(builder.build().unwrap_err().to_string(), message);
    }
    assert_eq!(
        "swish".parse::<Op>().unwrap_err().to_string(),
        "there is no operation named \"swish\""
    );
}

#[test]
fn a_faulty_call_is_refused_and_writes_nothing() {
    let sum = Expr::input(0, F32) + Expr::input(1, F32) + Expr::scalar(0, I8).cast(F32);
    let program = Program::builder().axis(1).output(sum.reduce(Max)).build().unwrap();
    let kernel = COMPILED.kernel(&program).unwrap();
    let floats = |shape: &[usize]| {
        let layout = Layout::new(shape, &vec![0; shape.len()], 0).unwrap();
        TensorRef::from_slice(&[1f32], &[1]).unwrap().with_layout(layout).unwrap()
    };
    let refuse = |inputs: &[TensorRef<'_>], scalars: &[Scalar], shape: &[usize]| {
        let mut output = [7f32; 2];
        let error =
            kernel.run(inputs, scalars, &mut [TensorMut::from_slice(&mut output, shape).unwrap()]);
        assert_eq!(output, [7.0; 2]);
        error.unwrap_err().to_string()
    };
    let (x, one) = (floats(&[2, 3]), &[1.into()]);
    let doubles = TensorRef::from_slice(&[1f64], &[]).unwrap();
    let quantized = Quantization::new(QuantizedKind::I4, 1.0, 0).unwrap();
    let quantized = Tensor::zeros(&Device::cpu(), quantized, &[3]).unwrap();
    for (found, expected) in [
        (refuse(&[x], one, &[2, 1]), "wrong number of inputs: the kernel takes 2, but got 1"),
        (refuse(&[x, x], &[], &[2, 1]), "wrong number of scalars: the kernel takes 1, but got 0"),
        (refuse(&[x, x], &[128.into()], &[2, 1]), "i8 can't hold 128"),
        (refuse(&[x, doubles], one, &[2, 1]), "input 1 must be f32, but is f64"),
        (refuse(&[x, quantized.as_ref()], one, &[2, 1]), "input 1 must be f32, but is "),
        (
            refuse(&[x, floats(&[2])], one, &[2, 1]),
            "input 1 has shape [2], which doesn't broadcast with [2, 3]",
        ),
        (refuse(&[x, x], one, &[2]), "output 0 must have shape [2, 1], but has [2]"),
        (refuse(&[floats(&[2]); 2], one, &[2]), "shape [2] has no axis 1"),
        (refuse(&[floats(&[2, 0]); 2], one, &[2, 1]), "axis 1 of shape [2, 0] is empty"),
        (
            refuse(&[floats(&[1 << 40, 1]), floats(&[1 << 40])], one, &[2]),
            "the inputs broadcast to [",
        ),
    ] {
        assert!(found.starts_with(expected), "{found}");
    }
    assert!(matches!(kernel.run(&[x, x], one, &mut []), Err(Error::Count { what: "outputs", .. })));
    let mut whole = [0; 2];
    let found =
        kernel.run(&[x, x], one, &mut [TensorMut::from_slice(&mut whole, &[2, 1]).unwrap()]);
    assert_eq!(found.unwrap_err().to_string(), "output 0 must be f32, but is i32");
    assert!(program.output_shapes(&[&[1; 13], &[]]).is_err());
    assert_eq!(program.output_shapes(&[&[4, 1, 3], &[5, 1]]).unwrap(), [[4, 1, 3]]);
}

#[test]
fn scratch_space_that_no_machine_has_is_an_error() {
    let e = Expr::input(0, F32).exp();
    let kernel =
        INTERPRETED.kernel(&Program::new((&e - e.reduce(Mean)).reduce(Sum)).unwrap()).unwrap();
    let layout = Layout::new(&[1 << 55], &[0], 0).unwrap();
    let input = TensorRef::from_slice(&[1f32], &[1]).unwrap().with_layout(layout).unwrap();
    let found = kernel.run(&[input], &[], &mut [TensorMut::from_slice(&mut [0f32], &[1]).unwrap()]);
    assert!(matches!(found, Err(Error::OutOfMemory { .. })), "{found:?}");
}

#[test]
fn deep_and_wide_expressions_need_little_stack() {
    let chain = |length| (0..length).fold(Expr::input(0, F32), |sum, _| sum + 1);
    let work = move || {
        let error = Program::new(chain(1_000_000)).unwrap_err();
        assert_eq!(error.to_string(), "a program has at most 65536 distinct subexpressions");

        let (deep, input) = (Program::new(chain(60_000)).unwrap(), [Array::f32(&[2], &[0.0, 5.0])]);
        assert!(!COMPILED.kernel(&deep).unwrap().is_compiled());
        assert_eq!(run(&COMPILED, &deep, &input)[0].floats(), [60_000.0, 60_005.0]);

        // As a tree, this would have 2^100 leaves.
        let doubled = (0..100).fold(Expr::input(0, F32), |sum, _| &sum + &sum);
        let found = run(&COMPILED, &Program::new(doubled).unwrap(), &input);
        assert_eq!(found[0].floats(), [0.0, 5.0 * 2f64.powi(100)]);

        let staged = (0..1024).fold(Expr::input(0, F32), |x, _| &x - x.reduce(Mean) + 1);
        assert_eq!(
            run(&INTERPRETED, &Program::new(staged).unwrap(), &input)[0].floats(),
            [-1.5, 3.5]
        );

        for (jit, count) in [(&*COMPILED, 100), (&*INTERPRETED, Program::MAX_ARGUMENTS)] {
            let wide =
                (0..count).map(|index| Expr::input(index, F32)).reduce(|a, b| a + b).unwrap();
            let found = run(jit, &Program::new(wide).unwrap(), &vec![input[0].clone(); count]);
            assert_eq!(found[0].floats(), [0.0, 5.0 * count as f64]);
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn programs_that_are_built_alike_share_a_kernel() {
    let square = || Expr::input(0, F32).exp() * Expr::input(0, F32).exp();
    let shared = Expr::input(0, F32).exp();
    let jit = jit(|options| options.interpret = true);
    for output in [square(), square(), &shared * &shared, &shared + &shared] {
        jit.kernel(&Program::new(output).unwrap()).unwrap();
    }
    let stats = jit.stats();
    assert_eq!((stats.kernels, stats.reused, stats.interpreted, stats.compilations), (2, 2, 2, 0));
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    let program = Program::new(Expr::input(0, F32)).unwrap();
    let error = COMPILED.kernel_for(&program, DeviceId::Cuda(999)).unwrap_err();
    assert!(matches!(error, Error::Device(_)) && error.to_string().contains("cuda:999"), "{error}");
}

#[test]
fn a_call_on_the_cpus_stream_takes_its_turn() {
    let kernel = INTERPRETED.kernel(&Program::new(-Expr::scalar(0, I32)).unwrap()).unwrap();
    let (cpu, mut output) = (Device::cpu(), [0]);
    let earlier = cpu.stream().enqueue(|| std::thread::sleep(Duration::from_millis(50)));
    let outputs = &mut [TensorMut::from_slice(&mut output, &[]).unwrap()];
    kernel.run_on(cpu.stream(), &[], &[3usize.into()], outputs).unwrap();
    assert!(earlier.is_completed() && output == [-3]);
}

#[test]
fn bad_settings_are_errors() {
    let mut options = Options::default();
    options.threads = Some(0);
    let error = Jit::new(options).unwrap_err().to_string();
    assert_eq!(error, "the number of threads is 0, but must be from 1 to 1024");

    let broken = jit(|options| options.compiler = Some(compiler().flags(["--no-such-option"])));
    let error = broken.kernel(&Program::new(Expr::input(0, F32)).unwrap()).unwrap_err();
    assert!(
        matches!(error, Error::Native(_)) && error.to_string().contains("no-such-option"),
        "{error}"
    );
}
