//! Every operation and cast, on every dtype that takes it.

use fastrand::Rng;
use rankwise_jit::{DTYPES, DType, DeviceId, Expr, Op, Program};

use crate::array::Number::{self, Float, Whole};
use crate::array::{Array, Call, edges, run};
use crate::{INTERPRETED, Target, reference};

on_every_device! {
    small_floats: [&COMPILED, &PLAIN],
    large_floats: [&COMPILED, &PLAIN],
    integers_and_bools: [&COMPILED, &PLAIN],
    every_cast_rounds_once_wraps_or_saturates: [&COMPILED, &PLAIN],
    fixed_powers: [&COMPILED, &PLAIN],
}

fn program(outputs: impl IntoIterator<Item = Expr>) -> Program {
    outputs.into_iter().fold(Program::builder(), |builder, it| builder.output(it)).build().unwrap()
}

/// The interpreter's results, once each target's compiled code has given the same bits.
fn agreed<T: std::fmt::Debug>(
    targets: &[&Target],
    program: &Program,
    names: &[T],
    inputs: &[Array],
) -> Vec<Array> {
    let expected = run(&INTERPRETED, program, inputs);
    for (index, target) in targets.iter().enumerate() {
        assert!(
            target.device.id() != DeviceId::Cpu || target.kernel(program).unwrap().is_compiled()
        );
        for ((found, expected), name) in
            run(target, program, inputs).iter().zip(&expected).zip(names)
        {
            found.assert_same(expected, (name, "on target", index));
        }
    }
    expected
}

/// How far a float may be from the reference, or `None` if the reference doesn't settle it.
fn tolerance(op: Op, dtype: DType, operands: &[f64], exact: f64) -> Option<f64> {
    use Op::*;
    let inner = if dtype == DType::F64 { dtype } else { DType::F32 };
    let is_modest = operands.iter().all(|it| *it == 0.0 || (1e-6..50.0).contains(&it.abs()));
    let ulps = |count: f64, at: f64| {
        count * reference::ulp(at, inner) + reference::ulp(exact, dtype) * f64::from(dtype != inner)
    };
    match op {
        Exp | Expm1 | Log | Log1p | Sin | Cos | Asin | Acos | Tanh | Sigmoid | Erf | Erfc | Pow
        | Atan2 | Rsqrt => Some(ulps(6.0, exact)),
        FuseMulAdd3 | FloorDiv => Some(ulps(2.0, exact)),
        // These round more than once, so their parts may cancel or overflow.
        Gelu | Silu | HSwish if is_modest || !operands[0].is_finite() => {
            Some(ulps(8.0, exact.abs().max(1.0)))
        }
        LogAddExp | SigmoidGrad | TanhGrad | HSwishGrad | GeluGrad | FuseAddSigmoid
        | FuseAddTanh | FuseAddHSwish | FuseMulAdd4 | Gelu | Silu | HSwish => {
            let scale = operands.iter().fold(exact.abs().max(1.0), |most, it| most.max(it * it));
            is_modest.then(|| ulps(8.0, scale))
        }
        _ => Some(0.0),
    }
}

fn check_operations(targets: &[&Target], dtype: DType) {
    let (edges, mut rng) = (edges(dtype), Rng::with_seed(1));
    let pairs = edges.len().pow(2);
    let dtypes = [dtype, dtype, dtype, dtype, DType::Bool];
    let inputs = [0, 1, 2, 3, 4].map(|input| {
        let mut array = Array::random(dtypes[input], &[pairs + 1001], &mut rng);
        for (index, value) in array.values[..pairs + 300].iter_mut().enumerate() {
            match input {
                0 if index < pairs => *value = edges[index % edges.len()],
                1 if index < pairs => *value = edges[index / edges.len()],
                _ => *value = Number::from_bits(rng.u64(..), dtypes[input]),
            }
        }
        array
    });
    let arguments =
        |op: Op| if op == Op::Select { vec![4, 0, 1] } else { Vec::from_iter(0..op.arity()) };
    let takes = |op: &Op| {
        op.result_dtype(&Vec::from_iter(arguments(*op).iter().map(|&at| dtypes[at]))).is_ok()
    };
    let ops = Vec::from_iter(Op::ALL.iter().copied().filter(takes));
    let program = program(ops.iter().map(|&op| {
        Expr::apply(
            op,
            &Vec::from_iter(arguments(op).iter().map(|&at| Expr::input(at, dtypes[at]))),
        )
    }));
    let mut faults = Vec::new();
    for (&op, results) in ops.iter().zip(agreed(targets, &program, &ops, &inputs)) {
        for (index, &found) in results.values.iter().enumerate() {
            let operands = Vec::from_iter(arguments(op).iter().map(|&at| inputs[at].values[index]));
            let is_right = match reference::apply(op, dtype, &operands) {
                Float(exact) => {
                    let floats = Vec::from_iter(operands.iter().map(|operand| operand.float()));
                    let rounded = reference::round(exact, dtype);
                    let is_near = |most: f64| most > 0.0 && (found.float() - exact).abs() <= most;
                    found == Float(rounded)
                        || tolerance(op, dtype, &floats, exact).is_none_or(is_near)
                }
                exact => found == exact,
            };
            if !is_right {
                let exact = reference::apply(op, dtype, &operands);
                faults.push(format!("{op} of {dtype} {operands:?} is {exact:?}, not {found:?}"));
                break;
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn small_floats(targets: &[&Target]) {
    [DType::F16, DType::BF16].into_iter().for_each(|it| check_operations(targets, it));
}

fn large_floats(targets: &[&Target]) {
    [DType::F32, DType::F64].into_iter().for_each(|it| check_operations(targets, it));
}

fn integers_and_bools(targets: &[&Target]) {
    DTYPES
        .iter()
        .copied()
        .filter(|dtype| !dtype.is_float())
        .for_each(|it| check_operations(targets, it));
}

fn every_cast_rounds_once_wraps_or_saturates(targets: &[&Target]) {
    let mut rng = Rng::with_seed(2);
    for &from in DTYPES {
        let mut values = edges(from);
        // Powers of two, their neighbours, and what lies just off a tie of each float format.
        for (power, tie, off) in
            (0..65).flat_map(|power| (0..15).map(move |it| (power, it / 3, it % 3 - 1)))
        {
            let whole = (1i128 << power) + (1 << power >> [99, 8, 11, 24, 53][tie as usize]) + off;
            let float = whole as f64 * [1.0, 2f64.powi(-40), 2f64.powi(-170)][rng.usize(..3)];
            values.extend([1, -1].map(|sign| match from.is_float() {
                true => Number::near(float * sign as f64, from),
                false => Number::from_bits((whole * sign) as u64, from),
            }));
        }
        let patterns = if from.size() == 2 {
            Vec::from_iter(0..1 << 16)
        } else {
            Vec::from_iter((0..3000).map(|_| rng.u64(..)))
        };
        values.extend(patterns.into_iter().map(|bits| Number::from_bits(bits, from)));
        let input = [Array { dtype: from, shape: vec![values.len()], values }];
        // Without 64-bit values the vectors are of another kind.
        for widest in [4, 8].into_iter().filter(|&size| size >= from.size()) {
            let dtypes = Vec::from_iter(DTYPES.iter().copied().filter(|to| to.size() <= widest));
            let program = program(dtypes.iter().map(|&to| Expr::input(0, from).cast(to)));
            for found in agreed(targets, &program, &dtypes, &input) {
                let expected = Array::new(found.dtype, &found.shape, |at| {
                    reference::cast(input[0].values[at], found.dtype)
                });
                found.assert_same(&expected, from);
            }
        }
    }
}

#[test]
fn constants_and_scalars_round_as_casts_do() {
    // Just above a tie of f16, and of bf16, by less than an f32 can tell.
    let doubles = [
        1.0 + 2f64.powi(-11) + 2f64.powi(-40),
        1.0 + 2f64.powi(-8) + 2f64.powi(-40),
        -1e300,
        1e-300,
        -0.0,
        f64::NAN,
    ];
    for &dtype in DTYPES {
        let mut values = edges(dtype);
        values.extend(doubles.map(Float).into_iter().filter(|_| dtype.is_float()));
        values.extend(Some(Whole((1 << 60) + (1 << 52) + 1)).filter(|_| dtype.is_float()));
        let constants = values.iter().map(|value| Expr::constant(value.scalar(), dtype));
        let program = program(constants.chain((0..values.len()).map(|at| Expr::scalar(at, dtype))));
        let scalars = &Vec::from_iter(values.iter().map(|value| value.scalar()));
        let results = Call { scalars, ..Call::default() }.run(&INTERPRETED, &program);
        for (found, &value) in results.iter().zip(values.iter().cycle()) {
            assert_eq!(found.values, [reference::cast(value, dtype)], "{value:?} as {dtype}");
        }
    }
}

fn fixed_powers(targets: &[&Target]) {
    let exponents = [0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.5, -0.5, 1.0 / 3.0, 7.25];
    let bases = [0.0, 0.3, 1.0, 2.0, -2.0, 9.0, f32::NAN];
    let powers = program(exponents.map(|exponent| Expr::input(0, DType::F32).pow_const(exponent)));
    for (found, exponent) in
        agreed(targets, &powers, &exponents, &[Array::f32(&[7], &bases)]).iter().zip(exponents)
    {
        for (found, base) in found.floats().into_iter().zip(bases) {
            let exact = f64::from(base).powf(exponent);
            assert!(
                Float(found) == Float(exact) || (found / exact - 1.0).abs() < 1e-6,
                "{base}^{exponent}"
            );
        }
    }
    let (exponents, bases) = ([0, 1, 2, 5, 1000], [-3i16, 0, 1, 7]);
    let powers =
        program(exponents.map(|exponent| Expr::input(0, DType::I16).pow_const(exponent.into())));
    let input = Array::new(DType::I16, &[4], |at| Whole(bases[at].into()));
    for (found, exponent) in agreed(targets, &powers, &exponents, &[input]).iter().zip(exponents) {
        assert_eq!(found.values, bases.map(|base| Whole(base.wrapping_pow(exponent).into())));
    }
}

#[test]
fn operators_and_methods_build_what_they_say() {
    let [a, b] = [0, 1].map(|index| Expr::input(index, DType::I32));
    let (two, pair) = (Expr::constant(2, DType::I32), [a.clone(), b.clone()]);
    let built = [
        &a + &b,
        &a - &b,
        &a * &b,
        &a / &b,
        &a % &b,
        &a & &b,
        &a | &b,
        &a ^ &b,
        &a << &b,
        &a >> &b,
        a.le(&b),
        a.ge(&b),
        a.ne(&b),
    ];
    let names = "add sub mul div mod and or xor shl shr le ge ne".split(' ');
    assert_eq!(
        program(built),
        program(names.map(|name| Expr::apply(name.parse().unwrap(), &pair)))
    );
    assert_eq!(program([2 - &a, &a - 2.0]), program([&two - &a, &a - &two]));
    assert_ne!(program([-&a]), program([!&a]));
    assert!(Op::ALL.iter().all(|op| op.name().parse::<Op>().unwrap() == *op));
}

/// Lanes that are handled one by one would show as scalar instructions.
#[test]
#[cfg(target_arch = "x86_64")]
fn float_kernels_have_no_scalar_arithmetic() {
    let folder = tempfile::tempdir().unwrap();
    let program = |dtype| {
        let [a, b] = [0, 1].map(|index| Expr::input(index, dtype));
        program([
            (&a + &b).gelu().maximum(a.exp().sqrt().floor()),
            a.lt(&b).select(&a.log(), b.tanh() / &a),
        ])
    };
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let path = folder.path().join("kernel.c");
        std::fs::write(&path, INTERPRETED.kernel(&program(dtype)).unwrap().source()).unwrap();
        let mut command = std::process::Command::new(crate::compiler().program());
        let output =
            command.args(["-O1", "-march=haswell", "-S", "-o", "-"]).arg(path).output().unwrap();
        let assembly = String::from_utf8(output.stdout).unwrap();
        let names = Vec::from_iter(
            assembly.lines().filter_map(|line| line.strip_prefix('\t')?.split_whitespace().next()),
        );
        assert!(names.iter().any(|name| name.starts_with("vfmadd")), "{assembly}");
        let is_scalar = |name: &&&str| {
            let is_single = name.starts_with('v') && (name.ends_with("ss") || name.ends_with("sd"));
            is_single && !["vmov", "vbroadcast", "vp"].iter().any(|start| name.starts_with(start))
                || ["call", "vpextr", "vpinsr"].iter().any(|start| name.starts_with(start))
        };
        assert_eq!(names.iter().find(is_scalar), None, "{dtype}");
    }
}

#[test]
fn a_dtype_that_kernels_lack_is_refused_wherever_it_stands() {
    for &dtype in DType::ALL.iter().filter(|it| !DTYPES.contains(it)) {
        let (x, plain) = (Expr::input(0, dtype), Expr::input(0, DType::F32));
        let outputs = [
            x.clone(),
            &x + 1,
            x.pow_const(2.0),
            x.cast(DType::F32),
            plain.cast(dtype).cast(DType::F32),
            Expr::scalar(0, dtype),
            Expr::constant(1, dtype),
        ];
        let unread = Program::builder().input(1, dtype).output(plain).build();
        for refused in outputs.map(Program::new).into_iter().chain([unread]) {
            let error = refused.unwrap_err();
            assert!(matches!(error, rankwise_jit::Error::UnsupportedDType { .. }), "{error}");
        }
    }
}
