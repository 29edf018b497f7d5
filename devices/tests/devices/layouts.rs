//! Layouts, against lists of positions.

use std::collections::HashSet;

use proptest::prelude::*;
use rankwise_devices::{Error, Layout, MAX_RANK, broadcast_shapes};

use crate::{positions, seeded};

/// Any strides, overlapping ones included.
fn arbitrary() -> impl Strategy<Value = Layout> {
    (prop::collection::vec((0..5usize, 0..13usize), 0..5), 0..4usize).prop_map(|(axes, offset)| {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        Layout::new(&shape, &strides, offset).unwrap()
    })
}

/// `shape`, cut with steps from a larger block whose axes lie in any order.
pub fn carved(shape: Vec<usize>) -> impl Strategy<Value = Layout> {
    let rank = shape.len();
    let order = Just(Vec::from_iter(0..rank)).prop_shuffle();
    let cut = prop_oneof![2 => Just((0, 1)), 1 => (0..2usize, 1..3usize)];
    (order, prop::collection::vec(cut, rank)).prop_map(move |(order, cuts)| {
        let mut block = vec![0; rank];
        for (axis, (start, step)) in cuts.iter().enumerate() {
            block[order[axis]] = start + shape[axis] * step;
        }
        let whole = Layout::contiguous(&block).unwrap().permute(&order).unwrap();
        cuts.iter().enumerate().fold(whole, |layout, (axis, &(start, step))| {
            layout.slice(axis, start..layout.shape()[axis], step).unwrap()
        })
    })
}

/// Every way to write `len` as a product of `rank` sizes.
fn factorings(len: usize, rank: usize) -> Vec<Vec<usize>> {
    if rank == 1 {
        return vec![vec![len]];
    }
    let divisors = (1..=len).filter(|size| len.is_multiple_of(*size));
    let with = |size| {
        factorings(len / size, rank - 1).into_iter().map(move |rest| [rest, vec![size]].concat())
    };
    divisors.flat_map(with).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_layouts_summary_agrees_with_its_positions(layout in arbitrary()) {
        let all = positions(&layout);
        prop_assert_eq!(layout.len(), all.len());
        prop_assert_eq!(layout.span().end, all.iter().max().map_or(layout.offset(), |last| last + 1));
        prop_assert_eq!(layout.is_contiguous(), all.windows(2).all(|pair| pair[1] == pair[0] + 1));
        prop_assert!(!layout.is_writable() || HashSet::<&usize>::from_iter(&all).len() == all.len());
    }

    #[test]
    fn what_is_carved_can_be_written(
        layout in prop::collection::vec(0..5usize, 0..5).prop_flat_map(carved),
    ) {
        prop_assert!(layout.is_writable());
    }

    #[test]
    fn a_reshape_succeeds_exactly_if_strides_exist(
        layout in prop_oneof![arbitrary(), prop::collection::vec(1..5usize, 0..4).prop_flat_map(carved)],
    ) {
        let all = positions(&layout);
        for shape in factorings(all.len(), 3) {
            let dense = Layout::contiguous(&shape).unwrap();
            let stride = |&step: &usize| all.get(step).map_or(0, |next| next - all[0]);
            let strides = Vec::from_iter(dense.strides().iter().map(stride));
            let exists = positions(&Layout::new(&shape, &strides, all[0]).unwrap()) == all;
            let found = layout.reshape(&shape).map(|new| positions(&new)).ok();
            prop_assert_eq!(found, exists.then(|| all.clone()), "to {:?}", shape);
        }
    }

    #[test]
    fn huge_numbers_are_errors_and_never_wrap(
        axes in prop::collection::vec([(0..64u32, 0..3usize), (0..64u32, 0..3usize)], 0..4),
        step: usize,
    ) {
        let number = |(shift, less): (u32, usize)| (usize::MAX >> shift).saturating_sub(less);
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().map(|[a, b]| (number(*a), number(*b))).unzip();
        if let Ok(layout) = Layout::new(&shape, &strides, 1) {
            prop_assert_eq!(layout.len() as u128, shape.iter().map(|&size| size as u128).product::<u128>());
            let reversed = Vec::from_iter(shape.iter().rev().copied());
            let end = shape.first().copied().unwrap_or(0);
            for derived in [layout.reshape(&reversed), layout.slice(0, end / 2..end, step)].iter().flatten() {
                prop_assert!(derived.is_empty() || derived.span().end <= layout.span().end);
            }
            prop_assert!(!layout.is_writable() || layout.len() <= layout.span().len());
        }
    }
}

#[test]
fn permuting_slicing_and_broadcasting_name_the_right_elements() {
    let matrix = Layout::contiguous(&[2, 3]).unwrap();
    assert_eq!(positions(&matrix.permute(&[1, 0]).unwrap()), [0, 3, 1, 4, 2, 5]);
    assert_eq!(positions(&matrix.slice(1, 0..3, 2).unwrap()), [0, 2, 3, 5]);
    let column = matrix.slice(1, 1..2, 1).unwrap();
    assert_eq!(positions(&column.broadcast_to(&[2, 2, 2]).unwrap()), [1, 1, 4, 4, 1, 1, 4, 4]);
    assert_eq!(positions(&Layout::contiguous(&[]).unwrap()), [0]);
    assert_eq!(broadcast_shapes(&[3, 1], &[2, 1, 0]).unwrap(), [2, 3, 0]);
}

#[test]
fn refusals_name_the_values() {
    let matrix = Layout::contiguous(&[2, 3]).unwrap();
    for (outcome, expected) in [
        (matrix.reshape(&[4]), "cannot reshape [2, 3] to [4]"),
        (matrix.permute(&[1, 0]).unwrap().reshape(&[6]), "needs a copy"),
        (matrix.permute(&[0, 0]), "[0, 0] is not an order"),
        (matrix.slice(2, 0..1, 1), "axis 2 of [2, 3]"),
        (matrix.slice(1, 0..4, 1), "0..4"),
        (matrix.slice(1, 0..1, 0), "steps of 0"),
        (matrix.broadcast_to(&[3]), "cannot broadcast [2, 3] to [3]"),
        (matrix.broadcast_to(&[4, 3]), "cannot broadcast [2, 3] to [4, 3]"),
        (Layout::new(&[2], &[], 0), "strides [] do not fit"),
        (Layout::contiguous(&[0, usize::MAX]), "too large"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(broadcast_shapes(&[2], &[3]).is_err() && Layout::contiguous(&[1; MAX_RANK]).is_ok());
    assert_eq!(Layout::contiguous(&[1; 13]), Err(Error::TooManyAxes { rank: 13 }));
}
