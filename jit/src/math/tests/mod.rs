//! Holds every function to the bound that the documentation of `Op` states.
//!
//! The reference is the C library in a wider type: `double` for `f32`, and `long double` for `f64`.
//! The ignored tests take many more arguments, and print the worst errors. Without `--skip`, one of
//! them tries all 2^32 values of `f32`.
//!
//! ```sh
//! cargo test --release -p rankwise-jit --lib math -- --ignored --nocapture --skip every_single
//! ```

mod reference;
mod samples;

use reference::{LongDouble, Truth};
use samples::Samples;

use crate::math;

struct Function {
    name: &'static str,
    /// In ulp, for `f32` and for `f64`.
    bounds: [f64; 2],
    single: fn(f32, f32) -> f32,
    double: fn(f64, f64) -> f64,
    /// The truth for `single`.
    reference: fn(f64, f64) -> f64,
}

macro_rules! unary {
    ($name:ident, $bounds:expr, $reference:expr) => {
        Function {
            name: stringify!($name),
            bounds: $bounds,
            single: |x, _| math::$name(x),
            double: |x, _| math::$name(x),
            reference: |x, _| ($reference as fn(f64) -> f64)(x),
        }
    };
}

macro_rules! binary {
    ($name:ident, $bounds:expr, $reference:expr) => {
        Function {
            name: stringify!($name),
            bounds: $bounds,
            single: math::$name,
            double: math::$name,
            reference: $reference,
        }
    };
}

const UNARY: [Function; 13] = [
    unary!(exp, [2.0, 2.0], f64::exp),
    unary!(expm1, [2.0, 2.0], f64::exp_m1),
    unary!(log, [1.5, 2.0], f64::ln),
    unary!(log1p, [1.5, 2.0], f64::ln_1p),
    unary!(sin, [1.5, 1.5], f64::sin),
    unary!(cos, [1.5, 1.5], f64::cos),
    unary!(asin, [2.5, 2.5], f64::asin),
    unary!(acos, [1.5, 1.5], f64::acos),
    unary!(tanh, [3.0, 3.0], f64::tanh),
    unary!(sigmoid, [4.0, 4.0], |x| 1.0 / (1.0 + (-x).exp())),
    unary!(erf, [1.5, 1.5], |x| reference::erf(x)),
    unary!(erfc, [3.0, 3.0], |x| reference::erfc(x)),
    unary!(gelu, [5.0, 4.0], reference::gelu),
];

const BINARY: [Function; 5] = [
    binary!(atan2, [2.0, 2.0], f64::atan2),
    binary!(pow, [1.5, 1.5], f64::powf),
    binary!(log_add_exp, [6.0, 6.0], reference::log_add_exp),
    binary!(fmod, [0.0, 0.0], |x, y| x % y),
    binary!(floor_div, [0.0, 0.0], reference::floor_div),
];

/// The bound of `f32` gelu below zero.
const NEGATIVE_SINGLE_GELU: f64 = 9.0;

/// The largest error under each bound of a function, and the arguments that gave it.
#[derive(Default)]
struct Worst(Vec<(f64, f64, [f64; 2])>);

impl Worst {
    fn judge(&mut self, function: &Function, double: bool, [x, y]: [f64; 2], truth: Truth) {
        let got = match double {
            true => (function.double)(x, y),
            false => (function.single)(x as f32, y as f32).into(),
        };
        let at_least = if function.name == "log_add_exp" { x.max(y).abs() } else { 0.0 };
        let error = truth.error(got, double, at_least);
        let bound = match function.name {
            "gelu" if !double && x < 0.0 => NEGATIVE_SINGLE_GELU,
            _ => function.bounds[usize::from(double)],
        };
        assert!(!error.is_nan(), "{}({x:e}, {y:e}) = {got:e}, not {truth:?}", function.name);
        match self.0.iter_mut().find(|entry| entry.0 == bound) {
            Some(entry) if error > entry.1 => *entry = (bound, error, [x, y]),
            Some(_) => {}
            None => self.0.push((bound, error, [x, y])),
        }
    }

    fn judge_single(&mut self, function: &Function, [x, y]: [f64; 2]) {
        let truth = Truth { nearest: (function.reference)(x, y), residue: 0.0 };
        self.judge(function, false, [x, y], truth);
    }
}

/// Measures and prints all of `functions`, then fails if any broke a bound.
fn check<'a>(
    functions: impl IntoIterator<Item = &'a Function>,
    measure: impl Fn(&Function, &mut Worst),
) {
    let mut broken = Vec::new();
    for function in functions {
        let mut worst = Worst::default();
        measure(function, &mut worst);
        for (bound, error, [x, y]) in worst.0 {
            println!("{}: {error:.2} ulp of {bound} at {x:e}, {y:e}", function.name);
            broken.extend((error > bound).then_some(function.name));
        }
    }
    assert!(broken.is_empty(), "beyond their bounds: {broken:?}");
}

const BATCH: usize = 100_000;

fn check_singles(batches: u64) {
    check(UNARY.iter().chain(&BINARY), |function, worst| {
        for pair in (0..batches).flat_map(|seed| Samples::pairs(function.name, false, BATCH, seed))
        {
            worst.judge_single(function, pair);
        }
    });
}

fn check_doubles(batches: u64) {
    let reference = LongDouble::build();
    check(UNARY.iter().chain(&BINARY), |function, worst| {
        for seed in 0..batches {
            let pairs = Samples::pairs(function.name, true, BATCH, seed);
            for (&pair, truth) in pairs.iter().zip(reference.evaluate(function.name, &pairs)) {
                worst.judge(function, true, pair, truth);
            }
        }
    });
}

fn check_patterns(patterns: impl Iterator<Item = u32> + Clone) {
    check(&UNARY, |function, worst| {
        for bits in patterns.clone() {
            worst.judge_single(function, [f32::from_bits(bits).into(), 0.0]);
        }
    });
}

#[test]
fn singles_keep_their_bounds() {
    check_singles(2);
    check_patterns((0..=u32::MAX).step_by(20_011));
}

#[test]
fn doubles_keep_their_bounds() {
    check_doubles(1);
}

#[test]
#[ignore = "takes minutes in a release build"]
fn twenty_million_singles_keep_their_bounds() {
    check_singles(200);
}

#[test]
#[ignore = "takes minutes in a release build"]
fn three_million_doubles_keep_their_bounds() {
    check_doubles(30);
}

#[test]
#[ignore = "takes minutes in a release build"]
fn a_dense_sweep_of_singles_keeps_its_bounds() {
    let middle = (1.0f32 / 64.0).to_bits()..128f32.to_bits();
    let both_signs = middle.flat_map(|bits| [bits, bits | 1 << 31]);
    check_patterns(both_signs.chain((0..=u32::MAX).step_by(61)));
}

#[test]
#[ignore = "takes about an hour in a release build"]
fn every_single_keeps_its_bound() {
    check_patterns(0..=u32::MAX);
}

/// Users count on these, and an error of one ulp would pass the other tests.
#[test]
fn exact_values_are_exact() {
    macro_rules! exact {
        ($float:ident) => {
            let (zero, infinity): ($float, $float) = (0.0, $float::INFINITY);
            let at_zero = [math::exp, math::cos, math::erfc].map(|f| f(zero));
            let at_infinity = [math::tanh, math::sigmoid, math::erf].map(|f| f(infinity));
            assert_eq!([at_zero, at_infinity], [[1.0; 3]; 2]);
            assert_eq!([math::sigmoid(zero), math::erfc(-infinity)], [0.5, 2.0]);
            assert_eq!([math::expm1(-infinity), math::gelu(zero + 20.0)], [-1.0, 20.0]);
            assert_eq!(math::floor_div(zero + 1.0, 0.1), 9.0);
            assert_eq!(math::log_add_exp(-infinity, 3.0), 3.0);
            for exponent in -149..128 {
                let power = 2f64.powi(exponent) as $float;
                assert_eq!(math::pow(2.0, exponent as $float), power);
            }
            for base in (-100i32..=100).map(|base| base as $float) {
                let powers = [0.0, 1.0, 2.0, 3.0].map(|exponent| math::pow(base, exponent));
                assert_eq!(powers, [1.0, base, base * base, base * base * base]);
                assert_eq!(math::pow(base * base, 0.5), base.abs());
            }
        };
    }
    exact!(f32);
    exact!(f64);
}

#[test]
fn bounded_functions_stay_in_their_ranges() {
    for function in &UNARY {
        let range = match function.name {
            "sin" | "cos" | "tanh" | "erf" => -1.0..=1.0,
            "sigmoid" => 0.0..=1.0,
            "erfc" => 0.0..=2.0,
            _ => continue,
        };
        for [x, _] in Samples::pairs(function.name, true, BATCH / 4, 0) {
            let results = [(function.double)(x, 0.0), (function.single)(x as f32, 0.0).into()];
            let inside = results.iter().all(|y| y.is_nan() || range.contains(y));
            assert!(inside, "{}({x:e}) = {results:?}", function.name);
        }
    }
}

#[test]
fn the_measure_counts_ulp_and_rejects_wrong_kinds() {
    let exactly = |nearest| Truth { nearest, residue: 0.0 };
    assert_eq!(exactly(1.0).error(1f64.next_up().next_up(), true, 0.0), 2.0);
    assert_eq!(exactly(1.5).error(1.5f32.next_down().into(), false, 0.0), 1.0);
    assert_eq!(exactly(0.0).error(f64::from_bits(3), true, 0.0), 3.0);
    assert_eq!(Truth { nearest: 1.0, residue: -f64::EPSILON / 8.0 }.error(1.0, true, 0.0), 0.25);
    for (truth, got) in [(0.0, -0.0), (1.0, f64::NAN), (f64::NAN, 1.0), (f64::INFINITY, f64::MAX)] {
        assert_eq!(exactly(truth).error(got, true, 0.0), f64::INFINITY);
    }
}
