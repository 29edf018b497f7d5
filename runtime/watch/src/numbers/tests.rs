use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_devices::{
    DType, Device, Element, Error, Quantization, QuantizedKind, Tensor, TensorRef, bf16, complex64,
    f8e4m3, f8e5m2, f16,
};

use super::*;

fn tensor<T: Element>(numbers: &[f64], shape: &[usize], convert: fn(f64) -> T) -> Tensor {
    Tensor::from_slice(&Device::cpu(), &Vec::from_iter(numbers.iter().map(|&x| convert(x))), shape)
        .unwrap()
}

/// The numbers, which every float type holds exactly, in each of them.
fn floats(numbers: &[f64], shape: &[usize]) -> [Tensor; 4] {
    [
        tensor(numbers, shape, f16::from_f64),
        tensor(numbers, shape, bf16::from_f64),
        tensor(numbers, shape, |x| x as f32),
        tensor(numbers, shape, |x| x),
    ]
}

#[track_caller]
fn assert_describes(tensor: &Tensor, numbers: &[f64]) {
    let found = Statistics::of(tensor.as_ref()).unwrap();
    let count = |test: fn(f64) -> bool| numbers.iter().filter(|&&x| test(x)).count() as u64;
    assert_eq!(
        [found.count, found.nan, found.negative_infinite, found.positive_infinite, found.zero],
        [|_| true, f64::is_nan, |x| x < f64::MIN, |x| x > f64::MAX, |x| x == 0.0].map(count)
    );
    assert_eq!(found.negative, count(|x| x < 0.0 && x.is_finite()));
    assert_eq!(is_finite(tensor.as_ref()).unwrap(), count(|x| !x.is_finite()) == 0);
    assert_eq!(find_non_finite(tensor.as_ref()).unwrap(), found.non_finite());
    let finite = || numbers.iter().copied().filter(|x| x.is_finite());
    let len = finite().count() as f64;
    let mean = finite().sum::<f64>() / len;
    let variance = finite().map(|x| (x - mean).powi(2)).sum::<f64>() / (len - 1.0).max(1.0);
    for (found, expected) in [
        (found.min, finite().fold(f64::NAN, f64::min)),
        (found.max, finite().fold(f64::NAN, f64::max)),
        (found.mean, mean),
        (found.abs_mean, finite().map(f64::abs).sum::<f64>() / len),
        (found.sd(), variance.sqrt() + 0.0 * mean),
    ] {
        let is_close = (found - expected).abs() <= 1e-9 * expected.abs().max(1.0);
        assert!(is_close || found.is_nan() && expected.is_nan(), "{found} is not {expected}");
    }
}

#[test]
fn narrow_floats_and_complex_numbers_are_searched_too() {
    fn finds<T: Element>(elements: &[T]) -> bool {
        is_finite(TensorRef::from_slice(elements, &[elements.len()]).unwrap()).unwrap()
    }
    fn kinds<T: Element>(elements: &[T]) -> NonFinite {
        find_non_finite(TensorRef::from_slice(elements, &[elements.len()]).unwrap()).unwrap()
    }
    for bits in 0..=u8::MAX {
        let (e4m3, e5m2) = (f8e4m3::from_bits(bits), f8e5m2::from_bits(bits));
        assert_eq!(finds(&[e4m3; 9]), e4m3.to_f32().is_finite(), "{bits:#x}");
        assert_eq!(finds(&[e5m2; 9]), e5m2.to_f32().is_finite(), "{bits:#x}");
        assert_eq!(kinds(&[e4m3; 9]), NonFinite::of(e4m3.to_f32().into()), "{bits:#x}");
        assert_eq!(kinds(&[e5m2; 9]), NonFinite::of(e5m2.to_f32().into()), "{bits:#x}");
    }
    assert!(finds(&[complex64 { re: 1.0, im: f32::MAX }]));
    assert!(!finds(&[complex64 { re: 1.0, im: f32::NAN }]));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_floats_under_any_strides_are_described_as_a_plain_loop_would(
        whole in prop::collection::vec(-100i8..100, 0..2500),
        non_finite in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize), 0..3),
        columns in 1..9usize,
    ) {
        let mut numbers = Vec::from_iter(whole.iter().map(|&x| f64::from(x) / 4.0));
        numbers.truncate(numbers.len() / columns * columns);
        let len = numbers.len();
        for (place, kind) in non_finite.into_iter().filter(|_| len > 0) {
            numbers[place.index(len)] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][kind];
        }
        let first_column = Vec::from_iter(numbers.iter().copied().step_by(columns));
        for tensor in floats(&numbers, &[len / columns, columns]) {
            assert_describes(&tensor, &numbers);
            assert_describes(&tensor.permute(&[1, 0]).unwrap(), &numbers);
            assert_describes(&tensor.slice(1, 0..1, 1).unwrap(), &first_column);
        }
    }

    #[test]
    fn pieces_are_bounded_and_in_order(shape in [1..6usize, 1..6, 1..6], max_len in 1..40usize) {
        let numbers = Vec::from_iter((0..shape.iter().product::<usize>()).map(|x| x as f64));
        let narrow = tensor(&numbers, &shape, bf16::from_f64).permute(&[2, 0, 1]).unwrap();
        let mut all = Vec::new();
        for_each_piece::<Error>(narrow.as_ref(), false, 4 * max_len, |piece| {
            assert!(piece.layout().len() <= max_len);
            all.extend(piece.as_slice::<f32>()?.iter().map(|&x| bf16::from_f32(x)));
            Ok(())
        }).unwrap();
        prop_assert_eq!(all, narrow.to_vec::<bf16>().unwrap());
    }
}

#[test]
fn every_half_is_widened_and_checked_rightly() {
    let halves = Vec::from_iter((0..=u16::MAX).map(f16::from_bits));
    for part in halves.chunks(256) {
        let numbers = Vec::from_iter(part.iter().map(|x| x.to_f64()));
        assert_describes(&Tensor::from_slice(&Device::cpu(), part, &[256]).unwrap(), &numbers);
    }
}

#[test]
fn integers_bools_and_quantised_values_are_numbers_too() {
    let numbers = [1.0, 0.0, 1.0];
    for dtype in DType::ALL.iter().copied().filter(|&it| it.is_integer() || it == DType::Bool) {
        let bytes = numbers.map(|x| (x as u64).to_le_bytes()[..dtype.size()].to_vec()).concat();
        assert_describes(
            &Tensor::from_bytes(&Device::cpu(), dtype, &[3], &bytes).unwrap(),
            &numbers,
        );
    }
    let (numbers, halves) = ([-1.5, 0.0, 2.0], Quantization::new(QuantizedKind::I4, 0.5, 0));
    let quantised = tensor(&numbers, &[3], |x| x as f32).quantize(halves.unwrap()).unwrap();
    assert_describes(&quantised.slice(0, 1..3, 1).unwrap(), &numbers[1..]);
}

#[test]
fn large_numbers_lose_neither_their_mean_nor_their_spread() {
    let of = |numbers: &[f64]| {
        Statistics::of(TensorRef::from_slice(numbers, &[numbers.len()]).unwrap()).unwrap()
    };
    assert!((of(&[1e308; 3000]).mean / 1e308 - 1.0).abs() < 1e-12);
    assert!((of(&[1e12 - 1.0, 1e12 + 1.0].repeat(2000)).sd() - 1.0).abs() < 1e-3);
}
