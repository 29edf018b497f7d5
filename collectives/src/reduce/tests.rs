//! Both sets of kernels against an oracle that handles one element at a time.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_devices::{DType, DTypeClass, bf16, f8e4m3, f8e5m2, f16};

use super::convert::{narrow, widen};
use super::op::ReduceOp::{self, *};
use super::reducer::{Pointers, Reducer};
use super::table::Kernels;

const OPS: [ReduceOp; 10] =
    [Sum, Avg, Product, Min, Max, And, Or, Xor, ScaledSum(0.3), ScaledSum(-7.0)];

/// The fastest reducer and the portable one, if the reduction exists.
fn reducers(dtype: DType, op: ReduceOp, ranks: usize) -> impl Iterator<Item = Reducer> {
    let portable = Kernels::portable(dtype, op).map(|k| Reducer::with_kernels(k, dtype, op, ranks));
    Reducer::new(dtype, op, ranks).into_iter().chain(portable)
}

macro_rules! float_oracle {
    ($float:ident, $values:expr, $op:expr, $ranks:expr, $finish:expr) => {{
        let folded = $values.reduce(|a: $float, b: $float| match $op {
            _ if a.is_nan() || b.is_nan() => $float::NAN,
            Product => a * b,
            Min => std::cmp::min_by(a, b, $float::total_cmp),
            Max => std::cmp::max_by(a, b, $float::total_cmp),
            _ => a + b,
        });
        let result = match $op {
            Avg if $finish => folded.unwrap() / $ranks as $float,
            ScaledSum(scale) if $finish => folded.unwrap() * scale as $float,
            _ => folded.unwrap(),
        };
        Some(result).filter(|result| !result.is_nan())
    }};
}

/// One element's result, with elements given as their bits.
fn oracle(dtype: DType, op: ReduceOp, ranks: usize, finish: bool, elements: &[u64]) -> u64 {
    let bits = elements.iter().copied();
    let in_f32 =
        |widen: fn(u64) -> f32| float_oracle!(f32, bits.clone().map(widen), op, ranks, finish);
    match dtype {
        DType::F16 => in_f32(|x| f16::from_bits(x as u16).to_f32_const())
            .map_or(0x7e00, |x| f16::from_f32_const(x).to_bits().into()),
        DType::BF16 => in_f32(|x| bf16::from_bits(x as u16).to_f32())
            .map_or(0x7fc0, |x| bf16::from_f32(x).to_bits().into()),
        DType::F8E4M3 => in_f32(|x| f8e4m3::from_bits(x as u8).to_f32())
            .map_or(0x7f, |x| f8e4m3::from_f32(x).to_bits().into()),
        DType::F8E5M2 => in_f32(|x| f8e5m2::from_bits(x as u8).to_f32())
            .map_or(0x7f, |x| f8e5m2::from_f32(x).to_bits().into()),
        DType::F32 => {
            in_f32(|x| f32::from_bits(x as u32)).map_or(0x7fc0_0000, |x| x.to_bits().into())
        }
        DType::F64 => float_oracle!(f64, bits.map(f64::from_bits), op, ranks, finish)
            .map_or(0x7ff8 << 48, f64::to_bits),
        DType::Bool => {
            let set = bits.filter(|&byte| byte != 0).count();
            u64::from(match op {
                Sum | Max | Or => set > 0,
                Xor => set % 2 == 1,
                _ => set == elements.len(),
            })
        }
        _ => {
            let unused = 128 - 8 * dtype.size();
            let wrap = |x: i128| match dtype.to_string().starts_with('i') {
                true => x << unused >> unused,
                false => ((x as u128) << unused >> unused) as i128,
            };
            let folded = bits.map(|x| wrap(x.into())).reduce(|a, b| match op {
                Product => wrap(a.wrapping_mul(b)),
                Min => a.min(b),
                Max => a.max(b),
                And => a & b,
                Or => a | b,
                Xor => a ^ b,
                _ => wrap(a + b),
            });
            (folded.unwrap() / if op == Avg && finish { ranks as i128 } else { 1 }) as u64
        }
    }
}

/// One part of a product of complex numbers, each given as the bits of its two parts.
fn product_oracle(float: DType, part: usize, factors: impl Iterator<Item = [u64; 2]>) -> u64 {
    // One operation on two `f32`s, done in `f64` and rounded, gives what `f32` itself would.
    let round = |x: f64| if float == DType::F64 { x } else { f64::from(x as f32) };
    let value = |bits: u64| float.read(&bits.to_le_bytes()[..float.size()]).to_f64();
    let product = factors.map(|it| it.map(value)).reduce(|[a, b], [c, d]| {
        [round(round(a * c) - round(b * d)), round(round(a * d) + round(b * c))]
    });
    let bits = match (float, product.unwrap()[part]) {
        (DType::F16, x) => f16::from_f32_const(x as f32).to_bits().into(),
        (DType::F32, x) => (x as f32).to_bits().into(),
        (_, x) => x.to_bits(),
    };
    oracle(float, Sum, 1, false, &[bits])
}

/// Random bits, rich in zeros, infinities, NaNs, subnormals and values of like size.
fn element(dtype: DType, rng: &mut fastrand::Rng) -> u64 {
    let width = 8 * dtype.size() as u32;
    let (infinity, one) = match dtype {
        DType::F16 => (0x7c00, 0x3c00),
        DType::BF16 => (0x7f80, 0x3f80),
        DType::F8E4M3 => (0x7f, 0x38),
        DType::F8E5M2 => (0x7c, 0x3c),
        DType::F32 => (0x7f80 << 16, 0x3f80 << 16),
        DType::F64 => (0x7ff0 << 48, 0x3ff0 << 48),
        _ => (u64::MAX >> (65 - width), 1),
    };
    let any = rng.u64(..) >> (64 - width);
    let sign = u64::from(rng.bool()) << (width - 1);
    sign | match rng.u8(..12) {
        0 | 1 => 0,
        2 => infinity - rng.u64(..2),
        3 => infinity | any,
        4 => rng.u64(..4),
        5..9 => one ^ (any >> 5),
        _ => any,
    }
}

fn to_bytes(dtype: DType, elements: impl Iterator<Item = u64>) -> Vec<u8> {
    elements.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size())).collect()
}

/// Folds unaligned `rows` into one of themselves and into a fresh buffer with guard bytes. A complex
/// element takes two places in a row.
fn check(dtype: DType, op: ReduceOp, ranks: usize, finish: bool, rows: &[Vec<u64>], own: usize) {
    let component = dtype.component();
    let result = |i: usize| match op {
        Product if component != dtype => {
            product_oracle(component, i % 2, rows.iter().map(|row| [row[i & !1], row[i | 1]]))
        }
        _ => oracle(component, op, ranks, finish, &Vec::from_iter(rows.iter().map(|row| row[i]))),
    };
    for reducer in reducers(dtype, op, ranks) {
        let guarded = |bytes: Vec<u8>| [&[0xaa], &bytes[..], &[0xaa; 32]].concat();
        let expected = guarded(to_bytes(component, (0..rows[0].len()).map(result)));
        let bytes = rows[0].len() * component.size();
        let mut buffers: Vec<_> =
            rows.iter().map(|row| guarded(to_bytes(component, row.iter().copied()))).collect();
        let mut fresh = guarded(vec![0; bytes]);
        let starts: Vec<_> = buffers.iter_mut().map(|buffer| buffer[1..].as_mut_ptr()).collect();
        let sources: Vec<_> = starts.iter().map(|start| start.cast_const()).collect();
        // SAFETY: separate buffers, each with `bytes` bytes after its first.
        unsafe {
            reducer.fold_raw(&sources, &[starts[own], fresh[1..].as_mut_ptr()], bytes, finish);
        }
        for actual in [&buffers[own], &fresh] {
            let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "first wrong byte of {op} on {dtype}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_kernel_matches_the_oracle(
        sources in 1..6usize,
        len in 0..180usize,
        ranks in prop::sample::select(&[1usize, 2, 3, 8, 300][..]),
        finish: bool,
        seed: u64,
    ) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for &dtype in DType::ALL {
            let numbers = len * dtype.size() / dtype.component().size();
            let row = |_| (0..numbers).map(|_| element(dtype.component(), &mut rng)).collect();
            let rows: Vec<Vec<u64>> = (0..sources).map(row).collect();
            for op in OPS {
                check(dtype, op, ranks, finish, &rows, rng.usize(..sources));
            }
        }
    }
}

#[test]
fn every_16_bit_float_rounds_like_the_oracle_in_either_order() {
    let mut rng = fastrand::Rng::with_seed(3);
    let every: Vec<u64> = (0..1 << 16).collect();
    for dtype in [DType::F16, DType::BF16] {
        let near: Vec<u64> = every.iter().map(|bits| bits ^ rng.u64(..1 << 11)).collect();
        for op in [Sum, Avg, Product, Min, Max] {
            check(dtype, op, 3, true, &[every.clone(), near.clone()], 0);
            check(dtype, op, 3, true, &[near.clone(), every.clone()], 0);
        }
    }
}

#[test]
fn every_pair_of_8_bit_floats_reduces_like_the_oracle() {
    let rows = [0, 8].map(|shift| Vec::from_iter((0..1 << 16).map(|pair| pair >> shift & 0xff)));
    for dtype in [DType::F8E4M3, DType::F8E5M2] {
        OPS.into_iter().for_each(|op| check(dtype, op, 3, true, &rows, 1));
    }
}

#[test]
fn a_complex_product_has_the_same_bits_in_either_order() {
    let mut rng = fastrand::Rng::with_seed(4);
    for dtype in [DType::Complex32, DType::Complex64, DType::Complex128] {
        let float = dtype.component();
        let [a, b] = [(); 2].map(|()| to_bytes(float, (0..9002).map(|_| element(float, &mut rng))));
        for reducer in reducers(dtype, Product, 2) {
            let (mut ab, mut ba) = (a.clone(), b.clone());
            reducer.combine(&mut ab, &b, true);
            reducer.combine(&mut ba, &a, true);
            assert!(ab == ba, "{dtype}");
        }
    }
}

#[test]
fn only_meaningless_reductions_are_refused() {
    for (dtype, op) in DType::ALL.iter().copied().flat_map(|dtype| OPS.map(|op| (dtype, op))) {
        let meaningful = match op {
            And | Or | Xor => !dtype.component().is_float(),
            ScaledSum(_) => dtype.component().is_float(),
            Min | Max => dtype.class() != DTypeClass::Complex,
            Avg => dtype != DType::Bool,
            _ => true,
        };
        assert_eq!(reducers(dtype, op, 2).count(), if meaningful { 2 } else { 0 }, "{op} {dtype}");
    }
}

#[test]
fn fold_takes_the_target_at_its_place_in_the_order() {
    let bytes = |x: f32| x.to_ne_bytes();
    let (large, mut pointers) = ([bytes(1e20), bytes(-1e20)], Pointers::with_capacity(3));
    let reducer = Reducer::new(DType::F32, Avg, 3).unwrap();
    let mut target = bytes(6.0);

    let last = [Some(&large[0][..]), Some(&large[1]), None];
    reducer.fold(&mut target, last.into_iter(), &mut pointers);
    assert_eq!(target, bytes(2.0));

    reducer.fold(&mut target, last.into_iter().rev(), &mut pointers);
    assert_eq!(target, bytes(0.0));

    for (only, expected) in [(None, [2.0; 3]), (Some(1), [1e20, 2.0, 6.0])] {
        let mut all = [1e20, -1e20, 6.0].map(bytes);
        reducer.fold_in_place(all.iter_mut().map(|one| &mut one[..]), only, &mut pointers);
        assert_eq!(all, expected.map(bytes));
    }
}

#[test]
fn widening_is_exact_and_narrowing_rounds_as_a_fold_does() {
    let every: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    // An odd offset and count, so that nothing is aligned and the last block is short.
    let mut shuffled = every.as_chunks::<2>().0.to_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let (first, second) = (&every[4..], &shuffled.as_flattened()[1..][..every.len() - 4]);
    for (dtype, op) in (DType::ALL.iter().copied().filter(|&it| it.accumulator() != it))
        .flat_map(|dtype| [Sum, Avg, ScaledSum(-0.3), Product].map(|op| (dtype, op)))
    {
        let reducer = Reducer::new(dtype, op, 3).unwrap();
        let mut folded = first.to_vec();
        reducer.combine(&mut folded, second, true);

        let [mut sums, theirs] = [first, second].map(|narrow| {
            let mut wide = vec![0; narrow.len() / dtype.size() * dtype.accumulator().size()];
            widen(dtype, narrow, &mut wide);
            wide
        });
        let wide = reducer.widened().unwrap();
        wide.combine(&mut sums, &theirs, false);
        wide.finish(&mut sums);
        let mut rounded = vec![0; first.len()];
        narrow(dtype, &sums, &mut rounded);
        assert!(rounded == folded, "{op} of {dtype}");
    }
}

#[test]
#[should_panic(expected = "a partial element")]
fn a_partial_element_never_reaches_a_kernel() {
    Reducer::new(DType::F32, Sum, 2).unwrap().combine(&mut [0; 6], &[0; 6], false);
}

#[test]
fn codes_name_their_operations() {
    let names = OPS.map(|op| ReduceOp::name_of(op.code())).join(",");
    assert_eq!(names, "sum,avg,product,min,max,and,or,xor,scaled sum,scaled sum");
    assert_eq!(ReduceOp::name_of(200), "unknown");
    assert_eq!(format!("{Xor}, {}", ScaledSum(0.5)), "xor, sum scaled by 0.5");
}
