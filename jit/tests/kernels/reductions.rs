//! Reductions: their values, their order, and what is fused around them.

use fastrand::Rng;
use rankwise_devices::Tensor;
use rankwise_jit::Reduction::{self, Max, Mean, Min, Sum};
use rankwise_jit::{DTYPES, DType, Expr, Layout, Op, Program};

use crate::array::Number::{self, Float};
use crate::array::{Array, Call, positions, run};
use crate::layouts::SHAPES;
use crate::{INTERPRETED, Target, jit, reference};

on_every_device! {
    every_axis_and_layout_follows_the_stated_order: [&COMPILED, &INTERPRETED],
    every_dtype_reduces: [&COMPILED, &INTERPRETED],
    a_long_sum_stays_accurate: [&COMPILED],
    an_empty_axis_sums_to_zero: [&COMPILED],
    an_operand_is_broadcast_before_it_is_reduced: [&COMPILED],
}

/// The order that the manual states.
fn fold(values: &[Number], combine: &impl Fn(Number, Number) -> Number) -> Number {
    if values.len() > 2048 {
        let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
        return combine(fold(left, combine), fold(right, combine));
    }
    let partial =
        |first: usize| values[first..].iter().copied().step_by(32).reduce(combine).unwrap();
    let mut partials = Vec::from_iter((0..values.len().min(32)).map(partial));
    for half in [16, 8, 4, 2, 1] {
        for (index, upper) in partials.split_off(half.min(partials.len())).into_iter().enumerate() {
            partials[index] = combine(partials[index], upper);
        }
    }
    partials[0]
}

fn expected(input: &Array, axis: usize, reduction: Reduction) -> Array {
    let inner =
        if matches!(input.dtype, DType::F16 | DType::BF16) { DType::F32 } else { input.dtype };
    let apply = |op, a, b| reference::cast(reference::apply(op, inner, &[a, b]), inner);
    let op = [(Max, Op::Max), (Min, Op::Min)]
        .iter()
        .find(|it| it.0 == reduction)
        .map_or(Op::Add, |it| it.1);
    let layout = Layout::contiguous(&input.shape).unwrap();
    let (firsts, length) = (layout.slice(axis, 0..1, 1).unwrap(), input.shape[axis]);
    let values = Vec::from_iter(positions(&firsts).map(|first| {
        let line =
            Vec::from_iter((0..length).map(|at| input.values[first + at * layout.strides()[axis]]));
        let total = fold(&line, &|a, b| apply(op, a, b));
        let total =
            if reduction == Mean { apply(Op::Div, total, Float(length as f64)) } else { total };
        reference::cast(total, input.dtype)
    }));
    Array { dtype: input.dtype, shape: firsts.shape().to_vec(), values }
}

fn check(dtype: DType, shape: &[usize], targets: &[&Target], rng: &mut Rng) {
    let reductions =
        Vec::from_iter(Reduction::ALL.iter().copied().filter(|it| it.result_dtype(dtype).is_ok()));
    let mut inputs = [Array::random(dtype, shape, rng)];
    if dtype.is_float() && inputs[0].values.len() < 10_000 {
        *rng.choice(&mut inputs[0].values).unwrap() = Float(f64::NAN);
    }
    for axis in 0..shape.len().min(4) {
        let outputs = reductions.iter().map(|&it| Expr::input(0, dtype).reduce(it));
        let program =
            outputs.fold(Program::builder().axis(axis as isize), |all, it| all.output(it));
        let program = program.build().unwrap();
        let expected = Vec::from_iter(reductions.iter().map(|&it| expected(&inputs[0], axis, it)));
        for (target, scatter) in targets.iter().flat_map(|it| [(it, None), (it, Some(rng.u64(..)))])
        {
            let found = Call { inputs: &inputs, scatter, ..Call::default() }.run(target, &program);
            for ((found, expected), reduction) in found.iter().zip(&expected).zip(&reductions) {
                found.assert_same(expected, (reduction, axis, shape, scatter));
            }
        }
    }
}

fn every_axis_and_layout_follows_the_stated_order(targets: &[&Target]) {
    let mut rng = Rng::with_seed(5);
    for shape in SHAPES.iter().filter(|shape| !shape.is_empty() && !shape.contains(&0)) {
        check(DType::F32, shape, targets, &mut rng);
    }
}

fn every_dtype_reduces(targets: &[&Target]) {
    let mut rng = Rng::with_seed(6);
    for &dtype in DTYPES {
        check(dtype, &[2100, 3], targets, &mut rng);
        check(dtype, &[77], targets, &mut rng);
    }
}

pub fn softmax(axis: isize) -> Program {
    let x = Expr::input(0, DType::F32);
    let e = (&x - x.reduce(Max)).exp();
    let total = e.reduce(Sum);
    Program::builder().axis(axis).update(0, e / &total).output(total.log()).build().unwrap()
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let mut rng = Rng::with_seed(7);
    let jits = [2, 3, 7].map(|threads| {
        jit(|options| (options.threads, options.interpret) = (Some(threads), threads != 3))
    });
    for (shape, axis) in [
        (&[333_333][..], 0),
        (&[5, 70_001], 1),
        (&[70_001, 5], 0),
        (&[601, 599], 0),
        (&[601, 599], 1),
    ] {
        let inputs = [Array::random(DType::F32, shape, &mut rng)];
        let call = Call { inputs: &inputs, updates: Some(0), ..Call::default() };
        let alone = call.run(&INTERPRETED, &softmax(axis));
        for jit in &jits {
            for (found, expected) in call.run(jit, &softmax(axis)).iter().zip(&alone) {
                found.assert_same(expected, (shape, axis, jit.threads()));
            }
        }
    }
}

pub fn layer_norm(axis: isize) -> Program {
    let [x, gain, bias] = [0, 1, 2].map(|index| Expr::input(index, DType::F32));
    let centred = &x - x.reduce(Mean);
    let scale = ((&centred * &centred).reduce(Mean) + 1e-5).rsqrt();
    Program::builder().axis(axis).output(centred * scale * gain + bias).build().unwrap()
}

#[test]
fn softmax_and_layer_norm_are_one_kernel_each() {
    let (jit, mut rng) = (jit(|_| {}), Rng::with_seed(8));
    for width in [1, 10, 768, 5000] {
        let inputs = [&[9, width][..], &[width], &[width]]
            .map(|shape| Array::random(DType::F32, shape, &mut rng));
        let [x, gain, bias] = inputs.each_ref().map(Array::floats);
        let normed = run(&jit, &layer_norm(-1), &inputs)[0].floats();
        let call = Call { inputs: &inputs[..1], updates: Some(0), ..Call::default() };
        let weights = call.run(&jit, &softmax(-1))[0].floats();
        for (row, x) in x.chunks(width).enumerate() {
            let total: f64 = x.iter().map(|x| x.exp()).sum();
            let mean = x.iter().sum::<f64>() / width as f64;
            let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
            for (at, x) in x.iter().enumerate() {
                let exact = (x - mean) / (variance + 1e-5).sqrt() * gain[at] + bias[at];
                assert!((normed[row * width + at] - exact).abs() < 1e-5);
                assert!((weights[row * width + at] * total / x.exp() - 1.0).abs() < 1e-6);
            }
        }
    }
    assert_eq!(jit.stats().compilations, 2);
}

#[test]
fn softmax_computes_each_exponential_once() {
    let products = |program| {
        let source = INTERPRETED.kernel(&program).unwrap().source();
        source.lines().filter(|line| line.contains("_0 = (f32n)(fma_f32n(")).count()
    };
    let x = Expr::input(0, DType::F32);
    let (once, e) = (products(Program::new(x.exp()).unwrap()), (&x - x.reduce(Max)).exp());
    assert!(once > 0);
    assert_eq!(products(Program::new(&e / e.reduce(Sum)).unwrap()), once);
}

fn a_long_sum_stays_accurate(targets: &[&Target]) {
    // Added one by one, the sum would stop growing at two thirds of its value.
    let Target { jit, device } = targets[0];
    let program = Program::new(Expr::input(0, DType::F32).reduce(Sum)).unwrap();
    let tenth = Tensor::from_slice(device, &[0.1f32], &[1]).unwrap();
    let tenths = tenth.broadcast_to(&[30_000_000]).unwrap();
    let mut sum = Tensor::zeros(device, DType::F32, &[1]).unwrap();
    let kernel = jit.kernel_for(&program, device.id()).unwrap();
    kernel.run(&[tenths.as_ref()], &[], &mut [sum.as_mut().unwrap()]).unwrap();
    let sum = sum.to_vec::<f32>().unwrap();
    assert!((sum[0] / 3e6 - 1.0).abs() < 1e-6, "{sum:?}");
}

fn an_empty_axis_sums_to_zero(targets: &[&Target]) {
    let x = Expr::input(0, DType::F32);
    let program = Program::builder().output((&x + 1).reduce(Sum)).output(x.reduce(Mean)).output(x);
    let found = run(targets[0], &program.build().unwrap(), &[Array::f32(&[2, 0], &[])]);
    found[0].assert_same(&Array::f32(&[2, 1], &[0.0; 2]), "sum");
    found[1].assert_same(&Array::f32(&[2, 1], &[f32::NAN; 2]), "mean");
}

fn an_operand_is_broadcast_before_it_is_reduced(targets: &[&Target]) {
    let (x, one) = (Expr::input(0, DType::F32), Expr::constant(1, DType::F32));
    let program = Program::builder().output(one.reduce(Sum)).output(x.reduce(Max).reduce(Sum));
    let program = program.output(one).input(1, DType::U8).build().unwrap();
    let inputs =
        [Array::f32(&[2, 1], &[1.0, 5.0]), Array::new(DType::U8, &[3], |_| Number::Whole(0))];
    let found = Vec::from_iter(run(targets[0], &program, &inputs).iter().map(Array::floats));
    assert_eq!(found, [vec![3.0, 3.0], vec![3.0, 15.0], vec![1.0; 6]]);
}
