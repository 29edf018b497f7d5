//! A list that is summed as one buffer, beside peers that have the buffer.

use rankwise_collectives::{ArgumentError, Error, ReduceOp, bf16};

use crate::cluster::over_both;

const FACTOR: f32 = 1.0 / 3.0;

fn values(rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * 7 + rank * 13) % 1009) as f32 - 500.0).collect()
}

/// Each rank cuts at other places: inside chunks, on their bounds, and into empty parts.
fn cut<T: Clone>(data: &[T], rank: usize) -> Vec<Vec<T>> {
    let mut rest = data;
    let lengths = [[3, 0, 98_301, 1, 300_000], [196_608, 5, 5, 0, 70_001]][rank % 2];
    let mut take = |len: usize| rest.split_off(..len.min(rest.len())).unwrap().to_vec();
    lengths.into_iter().chain([usize::MAX]).map(&mut take).collect()
}

#[test]
fn any_mix_of_lists_and_buffers_gives_the_bits_of_a_plain_sum() {
    for size in [1, 3] {
        over_both(size, |group| {
            let rank = group.rank();
            for len in [0, 1000, 262_144, 262_145, 1_100_003] {
                let scaled = Vec::from_iter(values(rank, len).iter().map(|it| it * FACTOR));
                let mut expected = scaled.clone();
                group.all_reduce(&mut expected, ReduceOp::Sum).unwrap();
                for lists in [0b111, 0b101, 0b010] {
                    let mut found = scaled.clone();
                    if lists >> rank & 1 == 1 {
                        let mut parts = cut(&values(rank, len), rank);
                        group.all_reduce_concatenated(&mut parts, FACTOR.into()).unwrap();
                        found = parts.concat();
                    } else {
                        group.all_reduce(&mut found, ReduceOp::Sum).unwrap();
                    }
                    assert!(found == expected, "{len} elements, lists on {lists:03b}");
                }
            }
        });
    }
}

#[test]
fn a_list_of_narrow_floats_matches_a_shared_buffer() {
    over_both(2, |group| {
        let (len, narrow) = (600_001, |it: f32| bf16::from_f32(it));
        let of = |rank| values(rank, len).into_iter().map(narrow);
        let scaled = |rank| of(rank).map(|it| narrow(it.to_f32() * FACTOR));
        let mut shared = group.shared_buffer::<bf16>(len).unwrap();
        if group.rank() == 0 {
            let mut parts = cut(&Vec::from_iter(of(0)), 0);
            group.all_reduce_concatenated(&mut parts, FACTOR.into()).unwrap();
            shared.copy_from_slice(&parts.concat());
        } else {
            shared.copy_from_slice(&Vec::from_iter(scaled(1)));
            group.all_reduce(&mut shared, ReduceOp::Sum).unwrap();
        }
        let sums = scaled(0).zip(scaled(1)).map(|(a, b)| narrow(a.to_f32() + b.to_f32()));
        assert!(sums.eq(shared.iter().copied()));
    });
}

#[test]
fn integers_are_refused() {
    over_both(2, |group| {
        let outcome = group.all_reduce_concatenated(&mut [[1i32]], 0.5);
        assert!(matches!(outcome, Err(Error::Argument(ArgumentError::ReduceOp { .. }))));
    });
}
