//! Compressed sums. Over TCP, each rank counts as a host.

use rankwise_collectives::Compression::{self, Int4, Int8};
use rankwise_collectives::ReduceOp::{Avg, Max, ScaledSum, Sum};
use rankwise_collectives::testing::run;
use rankwise_collectives::{ArgumentError, Error, Piece, ProcessGroup, Transport, bf16};

use crate::cluster::options;

/// More segments than are under way at once, and a last block that is short and odd.
const LONG: usize = 2_400_001;

fn on_hosts<T: Send>(size: usize, body: impl Fn(ProcessGroup) -> T + Sync) -> Vec<T> {
    run(size, &options(Transport::Tcp), body)
}

/// From -1 to 1.
fn values(rank: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn exact_mean(group: &ProcessGroup, len: usize) -> Vec<f32> {
    let mut mean = values(group.rank(), len);
    group.all_reduce(&mut mean, Avg).unwrap();
    mean
}

fn distance(left: &[f32], right: &[f32]) -> f32 {
    assert!(left.len() == right.len() && left.iter().chain(right).all(|it| it.is_finite()));
    left.iter().zip(right).map(|(left, right)| (left - right).abs()).fold(0.0, f32::max)
}

#[test]
fn all_ranks_get_the_same_bits_within_a_bound_that_their_number_does_not_change() {
    for size in [2, 3, 8] {
        let results = on_hosts(size, |group| {
            let mut results = Vec::new();
            for len in [0, 1, 127, 129, 5000, if size == 2 { LONG } else { 70_001 }] {
                let exact = exact_mean(&group, len);
                for &compression in Compression::ALL {
                    let mut mean = values(group.rank(), len);
                    group.all_reduce_compressed(&mut mean, Avg, compression, None).unwrap();
                    let error = distance(&mean, &exact) / compression.rounding_error();
                    assert!(
                        error <= 2.1 && (len < 100 || error > 0.05),
                        "{compression} x {len}: {error}"
                    );
                    results.push(mean);
                }
            }
            results
        });
        assert!(results.iter().all(|it| *it == results[0]));
    }
}

#[test]
fn with_a_residual_the_errors_of_many_calls_do_not_add_up() {
    const LEN: usize = 999;
    on_hosts(3, |group| {
        let exact = exact_mean(&group, LEN);
        let mean_of_calls = |mut residual: Option<Vec<f32>>| {
            let mut total = vec![0.0; LEN];
            for _ in 0..100 {
                let mut mean = values(group.rank(), LEN);
                group.all_reduce_compressed(&mut mean, Avg, Int4, residual.as_deref_mut()).unwrap();
                total.iter_mut().zip(mean).for_each(|(total, mean)| *total += mean / 100.0);
            }
            distance(&total, &exact)
        };
        assert!(mean_of_calls(None) > 0.05);
        assert!(mean_of_calls(Some(vec![0.0; LEN])) < 0.002);
    });
}

#[test]
fn the_residual_of_values_that_have_become_zero_ends_as_zero() {
    on_hosts(2, |group| {
        for &compression in Compression::ALL {
            let mut residual = values(group.rank(), 300);
            for _ in 0..60 {
                let zeros = &mut [0f32; 300];
                group.all_reduce_compressed(zeros, Avg, compression, Some(&mut residual)).unwrap();
            }
            assert!(residual == [0.0; 300], "{compression}");
        }
    });
}

#[test]
fn nan_and_infinity_arrive_in_their_places_and_leave_no_trace() {
    const LEN: usize = 1000;
    on_hosts(3, |group| {
        for &compression in Compression::ALL {
            let (mut data, mut residual) = (values(group.rank(), LEN), vec![0.0; LEN]);
            for index in (group.rank()..LEN).step_by(97) {
                data[index] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][group.rank()];
            }
            data[500] = if group.rank() == 0 { f32::NEG_INFINITY } else { f32::INFINITY };
            let mut exact = data.clone();
            group.all_reduce(&mut exact, Avg).unwrap();
            group.all_reduce_compressed(&mut data, Avg, compression, Some(&mut residual)).unwrap();
            for (got, exact) in data.into_iter().zip(exact) {
                let is_near = (got - exact).abs() <= 2.1 * compression.rounding_error();
                assert!(
                    is_near || got == exact || got.is_nan() && exact.is_nan(),
                    "{got}, {exact}"
                );
            }
            assert!(residual.iter().all(|it| it.is_finite()));
        }
    });
}

#[test]
fn the_largest_and_the_smallest_magnitudes_stay_finite_and_zero_stays_zero() {
    on_hosts(2, |group| {
        for (value, compression) in [f32::MAX, -f32::MAX, 1e-30, 1e-42, 0.0]
            .into_iter()
            .flat_map(|it| [(it, Int8), (it, Int4)])
        {
            let own = if group.rank() == 0 { value } else { 0.0 };
            let mut data = [own, 0.0].repeat(200);
            group.all_reduce_compressed(&mut data, Sum, compression, None).unwrap();
            let tolerance = (value.abs() * 1e-6).max(f32::MIN_POSITIVE);
            assert!(
                data.chunks(2).all(|it| (it[0] - value).abs() <= tolerance && it[1] == 0.0),
                "{value}"
            );
        }
    });
}

#[test]
fn a_reduce_scatter_and_an_update_round_once() {
    const PART: usize = 150_001;
    on_hosts(3, |group| {
        let (input, exact, own) =
            (values(group.rank(), 3 * PART), exact_mean(&group, 3 * PART), group.shard(3 * PART));
        let (mut part, mut residual) = (vec![0.0; PART], vec![0.0; 3 * PART]);
        group.reduce_scatter_compressed(&input, &mut part, Avg, Int8, Some(&mut residual)).unwrap();
        assert!((0.001..Int8.rounding_error()).contains(&distance(&part, &exact[own.clone()])));

        let (mut weights, mut second) = (vec![0.0; 3 * PART], vec![0.0; 3 * PART]);
        let copy = |piece: Piece<'_, f32, f32>| {
            let (gradients, weights) = piece.into_slices();
            weights.copy_from_slice(gradients);
            Ok(())
        };
        group
            .all_reduce_update_compressed(&input, &mut weights, Avg, Int8, Some(&mut second), copy)
            .unwrap();
        assert!(weights[own] == part && second == residual);
        group.all_reduce(&mut residual, Avg).unwrap();
        weights.iter_mut().zip(residual).for_each(|(weight, owed)| *weight += owed);
        assert!(distance(&weights, &exact) < 1e-6);
    });
}

#[test]
fn half_precision_is_summed_in_f32_and_scaled() {
    on_hosts(3, |group| {
        let mut data = vec![bf16::from_f32([256.0, 1.0, 1.0][group.rank()]); 777];
        group.all_reduce_compressed(&mut data, ScaledSum(0.5), Int8, None).unwrap();
        assert!(data.iter().all(|it| it.to_f32() == 129.0));
    });
}

#[test]
fn one_host_sums_exactly_and_keeps_the_residual() {
    for size in [1, 3] {
        run(size, &options(Transport::Auto), |group| {
            let (mut mean, mut residual) = (values(group.rank(), 5000), vec![0.25; 5000]);
            group.all_reduce_compressed(&mut mean, Avg, Int4, Some(&mut residual)).unwrap();
            assert!(mean == exact_mean(&group, 5000) && residual == [0.25; 5000]);
        });
    }
}

#[test]
fn what_cannot_be_compressed_is_refused_and_the_group_goes_on() {
    let refusal = |result: Result<(), Error>| match result {
        Err(Error::Argument(reason)) => reason,
        other => panic!("{other:?}"),
    };
    on_hosts(2, |group| {
        let wrong_op = refusal(group.all_reduce_compressed(&mut [1f32], Max, Int8, None));
        let wrong_dtype = refusal(group.all_reduce_compressed(&mut [1i32], Sum, Int8, None));
        assert!(
            wrong_op.to_string().ends_with("not max of f32")
                && wrong_dtype.to_string().ends_with("not sum of i32")
        );
        let short = group.reduce_scatter_compressed(
            &[1f32; 4],
            &mut [0f32; 2],
            Sum,
            Int8,
            Some(&mut [0.0; 2]),
        );
        assert_eq!(refusal(short).to_string(), "the residual has 2 elements, but must have 4");
        group.barrier().unwrap();
    });
    let mut reproducible = options(Transport::Auto);
    reproducible.reproducible = true;
    run(2, &reproducible, |group| {
        let reason = refusal(group.all_reduce_compressed(&mut [1f32], Sum, Int8, None));
        assert!(matches!(reason, ArgumentError::CompressionNotReproducible));
    });
}
