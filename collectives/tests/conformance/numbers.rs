//! Rounding, overflow, NaN, and which results have the same bits.

use std::fmt::Debug;

use rankwise_collectives::devices::Number;
use rankwise_collectives::testing::run;
use rankwise_collectives::{Algorithm, Element, Options, Piece, ProcessGroup, ReduceOp};
use rankwise_collectives::{Cause, DType, HostBuffer};
use rankwise_collectives::{
    Transport, bf16, complex32, complex64, complex128, f8e4m3, f8e5m2, f16,
};

use crate::cluster::{TRANSPORTS, options};

/// Values of many magnitudes, so that the order of additions shows. A longer list starts the same.
fn values(rank: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u32(0..8)) as f32).collect()
}

fn reproducible(transport: Transport) -> Options {
    let mut options = options(transport);
    options.reproducible = true;
    options
}

fn every_way() -> Vec<Options> {
    let mut ways = Vec::new();
    for transport in TRANSPORTS {
        ways.extend([options(transport), reproducible(transport)]);
        for &algorithm in Algorithm::ALL {
            let mut forced = options(transport);
            forced.algorithm = Some(algorithm);
            ways.push(forced);
        }
    }
    ways
}

fn rounds_once<T: Element + PartialEq>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
    const SIZE: usize = 5;
    const LEN: usize = SIZE * 30_001;
    let inputs: Vec<Vec<T>> =
        (0..SIZE).map(|rank| values(rank, LEN).into_iter().map(narrow).collect()).collect();
    let column = |index: usize| inputs.iter().map(move |input| input[index]);
    let once: Vec<T> = (0..LEN).map(|index| narrow(column(index).map(widen).sum())).collect();
    let each_time = |index| column(index).reduce(|a, b| narrow(widen(a) + widen(b))).unwrap();
    assert!((0..LEN).filter(|&index| each_time(index) != once[index]).count() > LEN / 5);

    for options in
        [options(Transport::Auto), reproducible(Transport::Auto), reproducible(Transport::Tcp)]
    {
        run(SIZE, &options, |group| {
            let (rank, mut shared) = (group.rank(), group.shared_buffer::<T>(LEN).unwrap());
            for len in [SIZE, 20 * SIZE, LEN] {
                let (input, once) = (&inputs[rank][..len], &once[..len]);
                for data in [&mut input.to_vec()[..], &mut shared[..len]] {
                    data.copy_from_slice(input);
                    let mut part = input[..len / SIZE].to_vec();
                    group.reduce_scatter(data, &mut part, ReduceOp::Sum).unwrap();
                    assert!(part == once[rank * part.len()..][..part.len()], "{len}, {options:?}");
                    group.all_reduce(data, ReduceOp::Sum).unwrap();
                    assert!(data == once, "{len}, {options:?}");
                    data.copy_from_slice(input);
                    group.reduce(data, ReduceOp::Sum, 3).unwrap();
                    assert!(data == if rank == 3 { once } else { input }, "{len}, {options:?}");
                }
            }
        });
    }
}

#[test]
fn a_bf16_sum_is_rounded_once() {
    rounds_once(bf16::from_f32, bf16::to_f32);
}

#[test]
fn an_f16_sum_is_rounded_once() {
    rounds_once(f16::from_f32, f16::to_f32);
}

#[test]
fn an_8_bit_sum_is_rounded_once() {
    rounds_once(f8e4m3::from_f32, f8e4m3::to_f32);
    rounds_once(f8e5m2::from_f32, f8e5m2::to_f32);
}

/// Checks every reduction of one value from each rank, at a short and a long length.
fn reduces_to<T: Element + PartialEq + Debug>(
    group: &ProcessGroup,
    op: ReduceOp,
    inputs: &[T],
    expected: T,
) {
    let (rank, size) = (group.rank(), group.size());
    for len in [size, size * 20_001] {
        let input = vec![inputs[rank]; len];
        let (mut all, mut rooted, mut updated) = (input.clone(), input.clone(), input.clone());
        let mut part = input[..len / size].to_vec();
        group.all_reduce(&mut all, op).unwrap();
        group.reduce(&mut rooted, op, 1).unwrap();
        group.reduce_scatter(&input, &mut part, op).unwrap();
        let keep = |piece: Piece<'_, T, T>| {
            let (reduced, weights) = piece.into_slices();
            weights.copy_from_slice(reduced);
            Ok(())
        };
        group.all_reduce_update(&input, &mut updated, op, keep).unwrap();
        let rooted = &rooted[..if rank == 1 { len } else { 0 }];
        let off = [&all, rooted, &part, &updated].map(|it| it.iter().find(|&it| *it != expected));
        assert_eq!(off, [None; 4], "{op} of {inputs:?} x {len} with {:?}", group.options());
    }
}

#[test]
fn half_precision_keeps_all_that_f32_would() {
    use ReduceOp::{Avg, Product, ScaledSum, Sum};
    for options in every_way() {
        run(3, &options, |group| {
            for (op, inputs, expected) in [
                (Avg, [6e-8; 3], 6e-8),
                (Avg, [65_504.0; 3], 65_504.0),
                (Sum, [60_000.0, 60_000.0, -60_000.0], 60_000.0),
                (ScaledSum(0.25), [60_000.0; 3], 45_000.0),
                (Product, [1024.0, 1024.0, 1.0 / 1024.0], 1024.0),
            ] {
                reduces_to(&group, op, &inputs.map(f16::from_f32), f16::from_f32(expected));
            }
            reduces_to(&group, Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
        });
    }
}

#[test]
fn only_the_result_of_8_bit_floats_overflows() {
    use ReduceOp::{Avg, Product, Sum};
    for options in every_way() {
        run(3, &options, |group| {
            for (op, inputs, expected) in [
                (Avg, [448.0; 3], 448.0),
                (Sum, [448.0, 448.0, -448.0], 448.0),
                (Sum, [16.0, 1.0, 1.0], 18.0),
                (Product, [256.0, 256.0, 1.0 / 512.0], 128.0),
                (Sum, [-448.0; 3], -448.0),
            ] {
                reduces_to(&group, op, &inputs.map(f8e4m3::from_f32), f8e4m3::from_f32(expected));
            }
            reduces_to(&group, Avg, &[f8e5m2::MAX; 3], f8e5m2::MAX);
            reduces_to(&group, Sum, &[f8e5m2::MAX; 3], f8e5m2::from_f32(f32::INFINITY));
        });
    }
}

#[test]
fn complex_numbers_multiply_as_such() {
    fn check<T: Element>(group: &ProcessGroup) {
        let complex = |(re, im)| T::from_number(Number::Complex(re, im));
        let inputs = [(1.0, 2.0), (3.0, -4.0), (-1.0, 8.0)].map(complex);
        reduces_to(group, ReduceOp::Product, &inputs, complex((-27.0, 86.0)));
        reduces_to(group, ReduceOp::Avg, &inputs, complex((1.0, 2.0)));
    }
    for options in every_way() {
        run(3, &options, |group| {
            check::<complex32>(&group);
            check::<complex64>(&group);
            check::<complex128>(&group);
            // The partial product would overflow in `f16`.
            let imaginary = |im: f32| complex32 { re: f16::ZERO, im: f16::from_f32(im) };
            let inputs = [1024.0, 1024.0, 1.0 / 1024.0].map(imaginary);
            reduces_to(&group, ReduceOp::Product, &inputs, imaginary(-1024.0));
        });
    }
}

#[test]
fn dtypes_of_the_same_bytes_are_told_apart() {
    use DType::{Complex64, F8E4M3, F8E5M2, F32, U8};
    for transport in TRANSPORTS {
        for dtypes in [[F8E4M3, F8E5M2], [F8E4M3, U8], [U8, F8E5M2], [Complex64, F32]] {
            run(2, &options(transport), |group| {
                let dtype = dtypes[group.rank()];
                let mut data = HostBuffer::zeroed(dtype, 16 / dtype.size()).unwrap();
                let error = group.all_reduce(&mut data, ReduceOp::Sum).unwrap_err();
                assert_eq!(error.failure().unwrap().cause(), Cause::Mismatch);
                assert!(
                    dtypes.iter().all(|it| error.to_string().contains(&it.to_string())),
                    "{error}"
                );
            });
        }
    }
}

#[test]
fn the_error_of_half_precision_does_not_grow_with_the_ranks() {
    // Sums of these are exact in f32 in any order, and few of them in bf16.
    let inputs: Vec<bf16> =
        (0..13).map(|rank| bf16::from_f32(129.0 + 10.0 * rank as f32)).collect();
    let expected = bf16::from_f32(inputs.iter().map(|it| it.to_f32()).sum());
    for options in every_way().iter().filter(|it| it.transport != Transport::Auto) {
        run(inputs.len(), options, |group| reduces_to(&group, ReduceOp::Sum, &inputs, expected));
    }
}

#[test]
fn min_and_max_keep_a_nan_from_any_rank() {
    fn check<T: Element>(group: &ProcessGroup, narrow: fn(f32) -> T, is_nan: fn(T) -> bool) {
        // Each rank has a NaN in one of every five elements, and nobody in the fifth.
        let value = |index: usize| if index % 5 == group.rank() { f32::NAN } else { index as f32 };
        for (len, op) in
            [5, 20_003].into_iter().flat_map(|it| [(it, ReduceOp::Min), (it, ReduceOp::Max)])
        {
            let mut data: Vec<T> = (0..len).map(value).map(narrow).collect();
            group.all_reduce(&mut data, op).unwrap();
            let wrong = (0..len).find(|&index| is_nan(data[index]) != (index % 5 < 4));
            assert_eq!(wrong, None, "{op} of {} x {len} with {:?}", T::DTYPE, group.options());
        }
    }
    for options in every_way() {
        run(4, &options, |group| {
            check(&group, f16::from_f32, f16::is_nan);
            check(&group, bf16::from_f32, bf16::is_nan);
            check(&group, f8e4m3::from_f32, f8e4m3::is_nan);
            check(&group, f8e5m2::from_f32, f8e5m2::is_nan);
            check(&group, f32::from, f32::is_nan);
            check(&group, f64::from, f64::is_nan);
        });
    }
}

/// Each rank's sum, for each length.
fn sums(size: usize, options: &Options, lengths: &[usize]) -> Vec<Vec<Vec<u32>>> {
    run(size, options, |group| {
        let sum = |&len: &usize| {
            let mut data = values(group.rank(), len);
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            data.into_iter().map(f32::to_bits).collect()
        };
        lengths.iter().map(sum).collect()
    })
}

#[test]
fn reproducible_bits_depend_on_neither_length_nor_transport() {
    let (size, lengths) = (6, [1, 100, 4_097, 70_001, 300_000]);
    let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    let folded = (0..size).map(|rank| values(rank, 300_000)).reduce(add).unwrap();
    let folded: Vec<u32> = folded.into_iter().map(f32::to_bits).collect();
    for transport in TRANSPORTS {
        let mut options = reproducible(transport);
        for algorithm in [None, Some(Algorithm::Ring)] {
            options.algorithm = algorithm;
            for sum in sums(size, &options, &lengths).iter().flatten() {
                assert!(folded.starts_with(sum), "{} elements with {options:?}", sum.len());
            }
        }
    }
}

#[test]
fn a_second_run_has_the_same_bits_on_every_rank() {
    for options in every_way() {
        let [first, second] = [(); 2].map(|()| sums(5, &options, &[3, 1_000, 100_001]));
        assert!(first.iter().chain(&second).all(|sums| *sums == first[0]), "{options:?}");
    }
}
