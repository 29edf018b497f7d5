//! Operators that measure a shape, fill one, or lay the same elements out in another.

use crate::rows::call::{Call, Shapes};
use crate::rows::value::{
    Axis, COUNTS, Element, Found, Int, MIXES, Shape, Spread, UNCLEAR, broadcast, merge, no_rows,
    place, product,
};

/// The axes that `Shape` gives the lengths of.
pub(in crate::rows) fn measured(call: &Call) -> Found<Shape> {
    let shape = call.shape(0)?;
    let rank = shape.len() as Int;
    let bound = |at: Int| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let (start, end) = (bound(call.integer("start", 0)), bound(call.integer("end", rank)));
    Ok(shape.get(start..end).unwrap_or_default().into())
}

pub(super) fn shape(call: &Call) -> Shapes {
    Ok(vec![vec![Axis::of(measured(call)?.len() as Int)]])
}

fn target(call: &Call, index: usize) -> Found<Shape> {
    call.sizes(index)?.iter().map(|size| size.axis()).collect()
}

pub(super) fn filled(call: &Call) -> Shapes {
    Ok(vec![target(call, 0)?])
}

pub(super) fn range(call: &Call) -> Shapes {
    if let [
        Some([Element::Integer(0)]),
        Some([Element::Count(rows)]),
        Some([Element::Integer(1)]),
    ] = [0, 1, 2].map(|index| call.elements(index))
    {
        call.sizes(1)?;
        return Ok(vec![vec![Axis::Rows(Spread::new(1, rows.each())?)]]);
    }
    let len = || {
        let [start, end, step] = [0, 1, 2].map(|index| call.elements(index)?.first()?.integer());
        steps(start?, end?, step?)
    };
    Ok(vec![vec![len().map_or(Axis::Unknown, Axis::of)]])
}

/// How many of `start`, `start + step` and so on come before `end`.
pub(super) fn steps(start: Int, end: Int, step: Int) -> Option<Int> {
    Some((end - start + step - step.signum()).checked_div(step)?.max(0))
}

pub(super) fn reshape(call: &Call) -> Shapes {
    let (old, sizes) = (call.shape(0)?, call.sizes(1)?);
    let axis = |(at, size): (usize, &Element)| match size {
        Element::Integer(0) if !call.is_set("allowzero") => old.get(at).copied().ok_or(UNCLEAR),
        // It could be a 0, which would copy the rows.
        Element::Unknown if old.get(at).is_some_and(|axis| axis.is_rows()) => Err(UNCLEAR),
        size => size.axis(),
    };
    let mut new = sizes.iter().enumerate().map(axis).collect::<Found<Shape>>()?;
    if let Some(rest) = sizes.iter().position(|&size| size == Element::Integer(-1)) {
        new[rest] = Axis::Fixed(1);
        let has_rows = |shape: &[Axis]| no_rows(shape).is_err();
        let quotient = || {
            let (all, others) = (for_one_row(&old)?, for_one_row(&new)?);
            (all.checked_rem(others)? == 0).then(|| all / others)
        };
        new[rest] = match has_rows(&old) && !has_rows(&new) {
            true => Axis::Rows(Spread::new(1, quotient().ok_or(UNCLEAR)?)?),
            false => quotient().map_or(Axis::Unknown, Axis::of),
        };
    }
    match (find_rows(&old), find_rows(&new)) {
        (None, None) => {}
        (Some((from, before)), Some((to, after))) => {
            // As many runs of all rows follow each other in memory as did before.
            let runs = product(&old[..from]).ok_or(UNCLEAR)? * before.outer;
            let leading = product(&new[..to]).ok_or(UNCLEAR)?;
            let outer = runs.checked_div(leading).filter(|outer| outer * leading == runs);
            let outer = outer.filter(|&it| after.each().checked_rem(it) == Some(0)).ok_or(MIXES)?;
            new[to] = Axis::Rows(Spread::new(outer, after.each() / outer)?);
        }
        _ => return Err(MIXES),
    }
    Ok(vec![new])
}

fn find_rows(shape: &[Axis]) -> Option<(usize, Spread)> {
    shape.iter().enumerate().find_map(|(at, axis)| match axis {
        Axis::Rows(spread) => Some((at, *spread)),
        _ => None,
    })
}

/// The number of elements if there is one row.
fn for_one_row(shape: &[Axis]) -> Option<Int> {
    match merge(shape).ok()? {
        Axis::Rows(spread) => Some(spread.each()),
        other => other.len(),
    }
}

pub(super) fn flatten(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    let is_last = call.integer("axis", 1) == shape.len() as Int;
    let (left, right) =
        shape.split_at(if is_last { shape.len() } else { call.axis(1, shape.len())? });
    Ok(vec![vec![merge(left)?, merge(right)?]])
}

pub(super) fn squeeze(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    match call.axes(1, shape.len())?.filter(|axes| !axes.is_empty()) {
        Some(axes) => {
            let kept = shape.iter().enumerate().filter(|(at, _)| !axes.contains(at));
            shape = kept.map(|(_, &axis)| axis).collect();
        }
        // A batch of one row would lose that axis too.
        None if no_rows(&shape).is_err() => return Err(COUNTS),
        None if shape.contains(&Axis::Unknown) => return Err(UNCLEAR),
        None => shape.retain(|&axis| axis != Axis::Fixed(1)),
    }
    Ok(vec![shape])
}

pub(super) fn unsqueeze(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    let rank = shape.len() + call.list("axes", 1)?.ok_or(UNCLEAR)?.len();
    let (axes, mut old) = (call.axes(1, rank)?.ok_or(UNCLEAR)?, shape.into_iter());
    let axis = |at| if axes.contains(&at) { Some(Axis::Fixed(1)) } else { old.next() };
    Ok(vec![(0..rank).map(axis).collect::<Option<_>>().ok_or(UNCLEAR)?])
}

/// For each axis of a transposed tensor, the input's axis.
pub(in crate::rows) fn order(call: &Call, rank: usize) -> Found<Vec<usize>> {
    match call.integers("perm") {
        Some(order) if order.len() == rank => order.into_iter().map(|it| place(it, rank)).collect(),
        Some(_) => Err(UNCLEAR),
        None => Ok((0..rank).rev().collect()),
    }
}

pub(super) fn transpose(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    Ok(vec![order(call, shape.len())?.into_iter().map(|axis| shape[axis]).collect()])
}

pub(super) fn expand(call: &Call) -> Shapes {
    let (shape, mut target) = (call.shape(0)?, target(call, 1)?);
    for (wanted, &axis) in target.iter_mut().rev().zip(shape.iter().rev()) {
        // A length doesn't say how the rows lie.
        if matches!((*wanted, axis), (Axis::Rows(a), Axis::Rows(b)) if a.each() == b.each()) {
            *wanted = axis;
        }
    }
    Ok(vec![broadcast(&shape, &target)?])
}

pub(super) fn tile(call: &Call) -> Shapes {
    let (shape, repeats) = (call.shape(0)?, target(call, 1)?);
    if shape.len() != repeats.len() {
        return Err(UNCLEAR);
    }
    let axes = repeats.into_iter().zip(shape).map(|(repeats, axis)| merge(&[repeats, axis]));
    Ok(vec![axes.collect::<Found<_>>()?])
}

/// `DepthToSpace` and its inverse.
pub(super) fn blocks(call: &Call) -> Shapes {
    let [samples, channels, height, width] = call.shape(0)?[..] else { return Err(UNCLEAR) };
    let side = call.integer("blocksize", 0);
    let scaled = |axis: Axis, by: Int, grows: bool| {
        axis.resized(|len| if grows { len.checked_mul(by) } else { len.checked_div(by) })
    };
    let spreads = call.operator == "DepthToSpace";
    let channels = scaled(channels, side * side, !spreads)?;
    Ok(vec![vec![samples, channels, scaled(height, side, spreads)?, scaled(width, side, spreads)?]])
}
