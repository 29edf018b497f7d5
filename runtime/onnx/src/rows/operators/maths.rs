//! Arithmetic on elements, along axes, and on matrices.

use std::collections::HashMap;

use crate::rows::call::{Call, Shapes};
use crate::rows::value::{
    Axis, Element, Found, Int, MIXES, Shape, UNCLEAR, broadcast, no_rows, place, product,
};

pub(super) fn unary(call: &Call) -> Shapes {
    Ok(vec![call.shape(0)?])
}

pub(super) fn elementwise(call: &Call) -> Shapes {
    let mut given = (0..call.inputs.len()).filter(|&index| call.has(index));
    Ok(vec![given.try_fold(Vec::new(), |shape, index| broadcast(&shape, &call.shape(index)?))?])
}

pub(super) fn quantize(call: &Call) -> Shapes {
    let (shape, scale) = (call.shape(0)?, call.weight(1)?);
    if call.is_set("block_size") {
        no_rows(&shape)?;
    } else if product(scale) != Some(1) {
        no_rows(&[shape[call.axis(1, shape.len())?]])?;
    }
    Ok(vec![shape])
}

pub(super) fn reduce(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    match call.axes(1, shape.len())?.filter(|axes| !axes.is_empty()) {
        Some(axes) => reduced(call, &shape, &axes),
        None if call.is_set("noop_with_empty_axes") => Ok(vec![shape]),
        None => reduced(call, &shape, &Vec::from_iter(0..shape.len())),
    }
}

pub(super) fn arg_extreme(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    reduced(call, &shape, &[call.axis(0, shape.len())?])
}

fn reduced(call: &Call, shape: &[Axis], axes: &[usize]) -> Shapes {
    axes.iter().try_for_each(|&axis| no_rows(&[shape[axis]]))?;
    let left = (call.integer("keepdims", 1) != 0).then_some(Axis::Fixed(1));
    let axis = |(at, &axis)| if axes.contains(&at) { left } else { Some(axis) };
    Ok(vec![shape.iter().enumerate().filter_map(axis).collect()])
}

pub(super) fn top_k(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    let k = call.attribute("k").map(|it| it.integer.into());
    let axis = call.axis(-1, shape.len())?;
    shape[axis] = shape[axis].resized(|_| k.or_else(|| call.elements(1)?.first()?.integer()))?;
    Ok(vec![shape; 2])
}

pub(super) fn softmax(call: &Call, opset: Int) -> Shapes {
    if opset >= 13 {
        return along_axis(call);
    }
    let shape = call.shape(0)?;
    no_rows(&shape[call.axis(1, shape.len())?..])?;
    Ok(vec![shape])
}

pub(super) fn along_axis(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    no_rows(&[shape[call.axis(-1, shape.len())?]])?;
    Ok(vec![shape])
}

pub(super) fn cumulative(call: &Call) -> Shapes {
    let (shape, Some(&[Element::Integer(axis)])) = (call.shape(0)?, call.elements(1)) else {
        return Err(UNCLEAR);
    };
    no_rows(&[shape[place(axis, shape.len())?]])?;
    Ok(vec![shape])
}

pub(super) fn triangle(call: &Call) -> Shapes {
    let shape = call.shape(0)?;
    no_rows(&shape[place(-2, shape.len())?..])?;
    Ok(vec![shape])
}

/// `second` is the place of the right operand among the inputs.
pub(super) fn matmul(call: &Call, second: usize) -> Shapes {
    if call.is_set("transBatchA") || call.is_set("transBatchB") {
        return Err(UNCLEAR);
    }
    Ok(vec![multiply(operand(call, 0, "transA")?, operand(call, second, "transB")?)?])
}

pub(super) fn gemm(call: &Call, second: usize, addend: usize) -> Shapes {
    let shape = multiply(operand(call, 0, "transA")?, operand(call, second, "transB")?)?;
    Ok(vec![if call.has(addend) { broadcast(&shape, &call.shape(addend)?)? } else { shape }])
}

pub(super) fn packed_matmul(call: &Call) -> Shapes {
    let weights = ["K", "N"].map(|name| Axis::of(call.integer(name, -1)));
    Ok(vec![multiply(call.shape(0)?, weights.into())?])
}

fn operand(call: &Call, index: usize, transposed: &str) -> Found<Shape> {
    let mut shape = call.shape(index)?;
    if let (true, [.., rows, columns]) = (call.is_set(transposed), &mut shape[..]) {
        std::mem::swap(rows, columns);
    }
    Ok(shape)
}

fn multiply(mut a: Shape, mut b: Shape) -> Found<Shape> {
    let columns = if b.len() > 1 { b.pop() } else { None };
    no_rows(&[a.pop().ok_or(UNCLEAR)?, b.pop().ok_or(UNCLEAR)?])?;
    let rows = a.pop();
    Ok(broadcast(&a, &b)?.into_iter().chain(rows).chain(columns).collect())
}

pub(super) fn einsum(call: &Call) -> Shapes {
    let equation =
        String::from_utf8_lossy(call.text("equation")).replace(' ', "").replace("...", ".");
    let (terms, result) = equation.split_once("->").ok_or(UNCLEAR)?;
    // The dot stands for any number of axes, and each letter for one.
    let mut labels = HashMap::<char, Shape>::new();
    for (index, term) in terms.split(',').enumerate() {
        let shape = call.shape(index)?;
        let dotted = (shape.len() + 1).checked_sub(term.len()).ok_or(UNCLEAR)?;
        let mut rest = &shape[..];
        for label in term.chars() {
            let axes = rest.split_off(..if label == '.' { dotted } else { 1 }).ok_or(UNCLEAR)?;
            if term.matches(label).count() > 1 || !result.contains(label) {
                no_rows(axes)?;
            }
            let known = labels.entry(label).or_default();
            *known = broadcast(known, axes)?;
        }
        if !rest.is_empty() {
            return Err(MIXES);
        }
    }
    Ok(vec![result.chars().filter_map(|label| labels.get(&label)).flatten().copied().collect()])
}
