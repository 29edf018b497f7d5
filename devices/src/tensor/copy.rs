//! Copying between any two layouts of one shape, in host memory.

use std::cmp::Reverse;

use crate::{Layout, MAX_RANK};

/// The side of the squares in which a transposition is done, so that both sides stay in cache.
const TILE: usize = 32;

/// An axis, with its stride in the target and in the source.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) size: usize,
    pub(super) to: usize,
    pub(super) from: usize,
}

const UNIT: Axis = Axis { size: 1, to: 1, from: 1 };

/// Copies elements of `bits` bits. Each slice starts at the byte of its layout's first element.
pub(super) fn copy(bits: usize, target: &mut [u8], to: &Layout, source: &[u8], from: &Layout) {
    if to.is_empty() {
        return;
    }
    let (axes, rank) = simplify(to, from);
    let axes = &axes[..rank];
    match bits {
        4 => copy_halves(target, to.offset() % 2, source, from.offset() % 2, axes),
        8 => copy_whole::<1>(target, source, axes),
        16 => copy_whole::<2>(target, source, axes),
        32 => copy_whole::<4>(target, source, axes),
        64 => copy_whole::<8>(target, source, axes),
        _ => copy_whole::<16>(target, source, axes),
    }
}

/// At least two axes, as few as possible: last the one along which the target is densest, and
/// before it the one of the rest along which the source is.
pub(super) fn simplify(to: &Layout, from: &Layout) -> ([Axis; MAX_RANK], usize) {
    let mut sorted = [UNIT; MAX_RANK];
    for (axis, &size) in to.shape().iter().enumerate() {
        sorted[axis] = Axis { size, to: to.strides()[axis], from: from.strides()[axis] };
    }
    sorted.sort_unstable_by_key(|axis| Reverse(axis.to));
    let (mut axes, mut rank) = ([UNIT; MAX_RANK], 0usize);
    for axis in sorted.into_iter().filter(|axis| axis.size > 1) {
        match axes[..rank].last_mut() {
            Some(outer)
                if (outer.to, outer.from) == (axis.to * axis.size, axis.from * axis.size) =>
            {
                *outer = Axis { size: outer.size * axis.size, ..axis };
            }
            _ => (axes[rank], rank) = (axis, rank + 1),
        }
    }
    if rank < 2 {
        axes.swap(0, 1);
        return (axes, 2);
    }
    let densest =
        (0..rank - 1).filter(|&axis| axes[axis].from > 0).min_by_key(|&axis| axes[axis].from);
    if let Some(densest) = densest.filter(|&axis| axes[axis].from < axes[rank - 1].from) {
        axes.swap(densest, rank - 2);
    }
    (axes, rank)
}

/// Calls `visit` with the positions in target and source of every index of `axes`.
pub(super) fn for_each_index(
    axes: &[Axis],
    to: usize,
    from: usize,
    visit: &mut impl FnMut(usize, usize),
) {
    let Some((axis, inner)) = axes.split_first() else { return visit(to, from) };
    for index in 0..axis.size {
        for_each_index(inner, to + index * axis.to, from + index * axis.from, visit);
    }
}

fn copy_whole<const N: usize>(target: &mut [u8], source: &[u8], axes: &[Axis]) {
    let (target, source) = (target.as_chunks_mut::<N>().0, source.as_chunks::<N>().0);
    let [outer @ .., rows, columns] = axes else { return };
    let transposes = rows.size > 1 && (1..columns.from).contains(&rows.from);
    let (height, width) = if transposes { (TILE, TILE) } else { (rows.size, columns.size) };
    for_each_index(outer, 0, 0, &mut |to, from| {
        for top in (0..rows.size).step_by(height) {
            for left in (0..columns.size).step_by(width) {
                let run = Axis { size: width.min(columns.size - left), ..*columns };
                let (to, from) = (to + left * run.to, from + left * run.from);
                for row in top..rows.size.min(top + height) {
                    let (to, from) = (to + row * rows.to, from + row * rows.from);
                    copy_run(&mut target[to..], &source[from..], run);
                }
            }
        }
    });
}

#[inline]
fn copy_run<T: Copy>(target: &mut [T], source: &[T], Axis { size, to, from }: Axis) {
    match (to, from) {
        (1, 1) => target[..size].copy_from_slice(&source[..size]),
        (1, 0) => target[..size].fill(source[0]),
        _ => (0..size).for_each(|index| target[index * to] = source[index * from]),
    }
}

fn copy_halves(target: &mut [u8], to: usize, source: &[u8], from: usize, axes: &[Axis]) {
    let [outer @ .., run] = axes else { return };
    for_each_index(outer, to, from, &mut |to, from| {
        let in_step = (run.to, run.from, to % 2, from % 2) == (1, 1, 0, 0);
        let bytes = if in_step { run.size / 2 } else { 0 };
        target[to / 2..][..bytes].copy_from_slice(&source[from / 2..][..bytes]);
        for index in bytes * 2..run.size {
            let (to, from) = (to + index * run.to, from + index * run.from);
            let (half, shift) = (source[from / 2] >> (from % 2 * 4) & 15, to % 2 * 4);
            target[to / 2] = target[to / 2] & !(15 << shift) | half << shift;
        }
    });
}
