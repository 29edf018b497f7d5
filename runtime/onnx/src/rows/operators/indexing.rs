//! Operators that choose, join or add elements by their places.

use super::layout::steps;
use crate::rows::call::{Call, Shapes};
use crate::rows::value::Element::{self, Count, Float, Integer};
use crate::rows::value::{Axis, COUNTS, Found, Int, MIXES, UNCLEAR, merge, no_rows, place};

/// Of two axes that an operator needs to be equally long.
pub(super) fn same(a: Axis, b: Axis) -> Found<Axis> {
    if a != b {
        no_rows(&[a, b])?;
    }
    Ok(if a == Axis::Unknown { b } else { a })
}

/// The parts are every `step`th input from `first` on.
pub(super) fn concat(call: &Call, first: usize, step: usize) -> Shapes {
    let mut shape = call.shape(first)?;
    let along = call.axis(0, shape.len())?;
    for index in (first + step..call.inputs.len()).step_by(step) {
        let next = Some(call.shape(index)?).filter(|it| it.len() == shape.len()).ok_or(UNCLEAR)?;
        for (at, (axis, next)) in shape.iter_mut().zip(next).enumerate() {
            *axis = match at == along {
                true => no_rows(&[next]).and(axis.resized(|len| Some(len + next.len()?)))?,
                false => same(*axis, next)?,
            };
        }
    }
    Ok(vec![shape])
}

pub(super) fn split(call: &Call) -> Shapes {
    let (shape, sizes) = (call.shape(0)?, call.list("split", 1)?.filter(|it| !it.is_empty()));
    let (axis, parts) = (call.axis(0, shape.len())?, call.outputs as Int);
    let part = |index: usize| {
        let mut shape = shape.clone();
        shape[axis] = shape[axis].resized(|len| match &sizes {
            Some(sizes) => sizes.get(index)?.integer(),
            None => steps(0, len, parts).map(|each| each.min(len - each * index as Int)),
        })?;
        Ok(shape)
    };
    (0..call.outputs).map(part).collect()
}

/// What `Slice` does to one axis.
pub(in crate::rows) struct Cut {
    pub(in crate::rows) axis: usize,
    start: Element,
    end: Element,
    step: Element,
}

impl Cut {
    /// The first index, the step and the number of indices, for an axis of this length.
    pub(in crate::rows) fn of(&self, len: Int) -> Option<(Int, Int, Int)> {
        let (start, end, step) = (self.start.integer()?, self.end.integer()?, self.step.integer()?);
        // ONNX Runtime reads the largest integer as "to the end" going backwards too. ONNX doesn't.
        if len == 0 || (step < 0 && end >= i32::MAX.into()) {
            return None;
        }
        let [start, end] = [start, end].map(|it| if it < 0 { it + len } else { it });
        let (start, end) = match step > 0 {
            true => (start.clamp(0, len), end.clamp(0, len)),
            false => (start.clamp(0, len - 1), end.clamp(-1, len - 1)),
        };
        Some((start, step, steps(start, end, step)?))
    }

    fn keeps_all(&self, axis: Axis) -> bool {
        let reaches_end = match (self.end, axis) {
            (Count(end), Axis::Rows(rows)) => end.each() >= rows.each(),
            (end, _) => end.integer().is_some_and(|end| end >= i32::MAX.into()),
        };
        (self.start, self.step) == (Integer(0), Integer(1)) && reaches_end
    }
}

pub(in crate::rows) fn cuts(call: &Call) -> Found<Vec<Cut>> {
    let rank = call.weight(0)?.len();
    let (starts, ends) = call.list("starts", 1)?.zip(call.list("ends", 2)?).ok_or(UNCLEAR)?;
    let axes = call.axes(3, rank)?.unwrap_or_else(|| (0..starts.len()).collect());
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![Integer(1); starts.len()]);
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] || starts.len() > rank {
        return Err(UNCLEAR);
    }
    let cut = |at| Cut { axis: axes[at], start: starts[at], end: ends[at], step: steps[at] };
    Ok((0..starts.len()).map(cut).collect())
}

pub(super) fn slice(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    if call.has(2) {
        call.sizes(2)?;
    }
    for cut in cuts(call)? {
        let axis = &mut shape[cut.axis];
        if cut.keeps_all(*axis) {
            continue;
        } else if cut.end.counts() {
            return Err(COUNTS);
        }
        *axis = axis.resized(|len| Some(cut.of(len)?.2))?;
    }
    Ok(vec![shape])
}

pub(super) fn pad(call: &Call) -> Shapes {
    let (mut shape, pads) = (call.shape(0)?, call.list("pads", 1)?.ok_or(UNCLEAR)?);
    let axes = call.axes(3, shape.len())?.unwrap_or_else(|| (0..shape.len()).collect());
    if pads.len() != 2 * axes.len() {
        return Err(UNCLEAR);
    }
    for ((&axis, before), after) in axes.iter().zip(&pads).zip(&pads[axes.len()..]) {
        if [*before, *after] != [Integer(0); 2] {
            let padded = |len| Some(len + before.integer()? + after.integer()?);
            shape[axis] = shape[axis].resized(padded)?;
        }
    }
    Ok(vec![shape])
}

pub(super) fn gather(call: &Call) -> Shapes {
    let (data, indices) = (call.shape(0)?, call.shape(1)?);
    let axis = call.axis(0, data.len())?;
    call.stays_in_row(1, &[data[axis]], |index| index.picks_own(data[axis]))?;
    Ok(vec![[&data[..axis], &indices, &data[axis + 1..]].concat()])
}

pub(super) fn gather_elements(call: &Call) -> Shapes {
    let (data, indices) = (call.shape(0)?, call.shape(1)?);
    let axis = call.axis(0, data.len())?;
    no_rows(&[data[axis]])?;
    // On every other axis, an element's own place is its index.
    let mut others = data.iter().zip(&indices).enumerate().filter(|(at, _)| *at != axis);
    others.try_for_each(|(_, (&a, &b))| same(a, b).map(drop))?;
    Ok(vec![indices])
}

pub(super) fn scatter_elements(call: &Call) -> Shapes {
    let data = call.shape(0)?;
    no_rows(&[data[call.axis(0, data.len())?]])?;
    for other in [call.shape(1)?, call.shape(2)?] {
        data.iter().zip(other).try_for_each(|(&a, b)| same(a, b).map(drop))?;
    }
    Ok(vec![data])
}

pub(super) fn gather_nd(call: &Call) -> Shapes {
    let (data, mut shape) = (call.shape(0)?, call.shape(1)?);
    let batch = place(call.integer("batch_dims", 0), data.len())?;
    let depth = shape.pop().and_then(|it| usize::try_from(it.len()?).ok()).ok_or(UNCLEAR)?;
    data[..batch].iter().zip(&shape).try_for_each(|(&a, &b)| same(a, b).map(drop))?;
    let (indexed, rest) = data[batch..].split_at_checked(depth).ok_or(UNCLEAR)?;
    call.stays_in_row(1, indexed, |index| index.picks_own_among(indexed))?;
    Ok(vec![[&shape, rest].concat()])
}

pub(super) fn scatter_nd(call: &Call) -> Shapes {
    // The updates are what `GatherND` would take from those places.
    let (places, updates) = (gather_nd(call)?.concat(), call.shape(2)?);
    if places.len() != updates.len() || places.iter().filter(|axis| axis.is_rows()).count() > 1 {
        return Err(UNCLEAR);
    }
    places.into_iter().zip(updates).try_for_each(|(a, b)| same(a, b).map(drop))?;
    Ok(vec![call.shape(0)?])
}

pub(super) fn one_hot(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    let depth = call.elements(1).and_then(|it| it.first()?.integer());
    shape.insert(call.axis(-1, shape.len() + 1)?, depth.map_or(Axis::Unknown, Axis::of));
    Ok(vec![shape])
}

pub(super) fn encode_categories(call: &Call) -> Shapes {
    let categories = call.integers("cats_int64s").map(|it| Axis::of(it.len() as Int));
    Ok(vec![[call.shape(0)?, vec![categories.unwrap_or(Axis::Unknown)]].concat()])
}

pub(super) fn extract_features(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    no_rows(&[shape.pop().ok_or(UNCLEAR)?])?;
    if shape.is_empty() {
        shape.push(Axis::Fixed(1));
    }
    shape.push(merge(&call.shape(1)?)?);
    Ok(vec![shape])
}

pub(super) fn resize(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    // Even at a scale of 1, these can move an element.
    let shifts = match call.text("coordinate_transformation_mode") {
        b"tf_crop_and_resize" => true,
        b"tf_half_pixel_for_nn" => call.text("nearest_mode") != b"floor",
        _ => false,
    };
    if shifts || !matches!(call.text("keep_aspect_ratio_policy"), b"" | b"stretch") {
        return Err(UNCLEAR);
    }
    let axes = call.axes(usize::MAX, shape.len())?.unwrap_or_else(|| (0..shape.len()).collect());
    let has_sizes = call.elements(3).is_some_and(|sizes| !sizes.is_empty());
    let wanted = match call.attribute("scales") {
        Some(scales) => scales.floats.iter().map(|&it| Float(it)).collect(),
        None if has_sizes => call.sizes(3)?.to_vec(),
        None => call.elements(if call.opset < 11 { 1 } else { 2 }).ok_or(UNCLEAR)?.to_vec(),
    };
    if wanted.len() != axes.len() {
        return Err(UNCLEAR);
    }
    for (axis, wanted) in axes.into_iter().zip(wanted) {
        shape[axis] = match (shape[axis], wanted) {
            (old, Float(1.0)) => old,
            (old @ Axis::Rows(rows), Count(size)) if rows.each() == size.each() => old,
            (_, size) if size.counts() => return Err(MIXES),
            (old, Float(scale)) => old.resized(|len| Some((len as f32 * scale) as Int))?,
            (old, size) => no_rows(&[old]).and(size.axis())?,
        };
    }
    Ok(vec![shape])
}
