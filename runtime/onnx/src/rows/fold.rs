//! The elements of small tensors, for the arithmetic with which a graph works out its shapes.

use super::call::Call;
use super::operators::{indexing, layout};
use super::value::Element::{self, Count, Float, Integer, Unknown, Varies};
use super::value::{Axis, Int, Spread, Value, merge, place};

/// Those of the first output, which has this shape.
pub(super) fn elements(call: &Call, shape: &[Axis]) -> Option<Vec<Element>> {
    let len = Value::of(shape.into()).elements?.len();
    let each = |element: &dyn Fn(&[usize]) -> Option<Element>| {
        let lens = lens(shape)?;
        (0..len).map(|at| element(&coordinates(at, &lens))).collect::<Option<Vec<_>>>()
    };
    let input = |index, at: &[usize]| element(call.input(index)?, at);
    let elements = match call.operator {
        "Shape" => layout::measured(call).ok()?.into_iter().map(Element::from).collect(),
        "Size" => vec![merge(call.weight(0).ok()?).map_or(Varies, Element::from)],
        "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => call.elements(0)?.into(),
        "Expand" => each(&|at| input(0, at))?,
        "ConstantOfShape" => {
            let value = Value::constant(call.attribute("value")?.tensor.as_ref()?);
            vec![*value.elements?.first()?; len]
        }
        "Transpose" => {
            let order = layout::order(call, shape.len()).ok()?;
            each(&|at| {
                let mut from = at.to_vec();
                order.iter().zip(at).for_each(|(&axis, &index)| from[axis] = index);
                input(0, &from)
            })?
        }
        "Concat" => {
            let axis = call.axis(0, shape.len()).ok()?;
            each(&|at| {
                let mut at = at.to_vec();
                for index in 0..call.inputs.len() {
                    match at[axis].checked_sub(lens(call.weight(index).ok()?)?[axis]) {
                        Some(rest) => at[axis] = rest,
                        None => return input(index, &at),
                    }
                }
                None
            })?
        }
        "Gather" => {
            let (data, rank) = (lens(call.weight(0).ok()?)?, call.weight(1).ok()?.len());
            let axis = call.axis(0, data.len()).ok()?;
            each(&|at| {
                let index = place(input(1, &at[axis..axis + rank])?.integer()?, data[axis]).ok()?;
                input(0, &[&at[..axis], &[index], &at[axis + rank..]].concat())
            })?
        }
        "Slice" => {
            let (data, cuts) = (call.weight(0).ok()?, indexing::cuts(call).ok()?);
            each(&|at| {
                let mut from = at.to_vec();
                for cut in &cuts {
                    let (start, step, _) = cut.of(data[cut.axis].len()?)?;
                    from[cut.axis] = usize::try_from(start + step * at[cut.axis] as Int).ok()?;
                }
                input(0, &from)
            })?
        }
        "Range" => {
            let (start, step) = (input(0, &[])?.integer()?, input(2, &[])?.integer()?);
            (0..len as Int).map(|at| Integer(start + at * step)).collect()
        }
        "ReduceProd" if len == 1 => {
            vec![call.elements(0)?.iter().copied().reduce(|a, b| binary("Mul", a, b))?]
        }
        "Where" => each(&|at| match input(0, at)? {
            Integer(0) => input(2, at),
            Integer(_) => input(1, at),
            other => Some(opaque(&[other, input(1, at)?, input(2, at)?])),
        })?,
        "Cast" | "Neg" | "Abs" | "Not" | "Floor" | "Ceil" => {
            call.elements(0)?.iter().map(|&it| unary(call, it)).collect()
        }
        "Add" | "Sub" | "Mul" | "Div" | "Mod" | "Min" | "Max" | "And" | "Or" | "Equal" | "Less"
        | "Greater" | "LessOrEqual" | "GreaterOrEqual"
            if call.inputs.len() == 2 =>
        {
            each(&|at| Some(binary(call.operator, input(0, at)?, input(1, at)?)))?
        }
        _ => return None,
    };
    // With no element computed, nothing has looked at the inputs, whose values may be the cause.
    let is_explained = len > 0 || call.inputs.iter().skip(1).flatten().all(|it| it.is_shared());
    (elements.len() == len && is_explained).then_some(elements)
}

fn lens(shape: &[Axis]) -> Option<Vec<usize>> {
    shape.iter().map(|axis| usize::try_from(axis.len()?).ok()).collect()
}

fn coordinates(mut at: usize, lens: &[usize]) -> Vec<usize> {
    let mut found = vec![0; lens.len()];
    for (coordinate, len) in found.iter_mut().zip(lens).rev() {
        (*coordinate, at) = (at % len, at / len);
    }
    found
}

/// The element at these coordinates of the tensor, or of a shape that it is broadcast to.
fn element(value: &Value, at: &[usize]) -> Option<Element> {
    let (elements, lens) = (value.elements.as_ref()?, lens(value.shape.as_ref()?)?);
    let at = &at[at.len().checked_sub(lens.len())?..];
    let mut axes = lens.iter().zip(at);
    let index = axes.try_fold(0, |index, (&len, at)| Some(index * len + at.checked_rem(len)?))?;
    elements.get(index).copied()
}

/// The result of arithmetic that is not followed.
fn opaque(operands: &[Element]) -> Element {
    if operands.iter().any(|it| it.counts()) { Varies } else { Unknown }
}

/// The type may be `int32`, in which a larger result would wrap around.
fn narrow(integer: Int) -> Element {
    if i32::try_from(integer).is_ok() { Integer(integer) } else { Unknown }
}

fn unary(call: &Call, element: Element) -> Element {
    const FLOAT: Int = 1;
    const INT32: Int = 6;
    const INT64: Int = 7;
    const BOOL: Int = 9;
    match (call.operator, call.integer("to", 0), element) {
        ("Cast", INT64, Integer(_)) | ("Cast", FLOAT, Float(_)) => element,
        ("Cast", INT32 | INT64, Count(_)) | ("Abs", _, Count(_)) => element,
        ("Cast", INT32, Integer(it)) => narrow(it),
        ("Cast", INT32 | INT64, Float(it)) if it.is_finite() => narrow(it as Int),
        ("Cast", FLOAT, Integer(it)) => Float(it as f32),
        ("Cast", BOOL, Integer(it)) => Integer((it != 0).into()),
        ("Not", _, Integer(it)) => Integer((it == 0).into()),
        ("Neg", _, Integer(it)) => narrow(-it),
        ("Abs", _, Integer(it)) => narrow(it.abs()),
        ("Floor", _, Float(it)) => Float(it.floor()),
        ("Ceil", _, Float(it)) => Float(it.ceil()),
        _ => opaque(&[element]),
    }
}

fn binary(operator: &str, a: Element, b: Element) -> Element {
    let count = |outer, inner| Spread::new(outer, inner).map_or(Varies, Count);
    match (operator, a, b) {
        (_, Integer(a), Integer(b)) => integers(operator, a, b).map_or(Unknown, narrow),
        ("Add", Float(a), Float(b)) => Float(a + b),
        ("Sub", Float(a), Float(b)) => Float(a - b),
        ("Mul", Float(a), Float(b)) => Float(a * b),
        ("Div", Float(a), Float(b)) => Float(a / b),
        ("Mul", Count(rows), Integer(by)) | ("Mul", Integer(by), Count(rows)) => {
            count(rows.outer, rows.inner * by)
        }
        ("Div", Count(rows), Integer(by @ 1..)) if rows.each() % by == 0 => {
            count(1, rows.each() / by)
        }
        ("Div", Count(a), Count(b)) => narrow(a.each() / b.each()),
        ("Equal", Count(a), Count(b)) => Integer((a.each() == b.each()).into()),
        // A batch has at least one row.
        ("Equal", Count(rows), Integer(it)) | ("Equal", Integer(it), Count(rows))
            if it < rows.each() =>
        {
            Integer(0)
        }
        ("Max", Count(rows), Integer(it)) | ("Max", Integer(it), Count(rows))
            if it <= rows.each() =>
        {
            Count(rows)
        }
        _ => opaque(&[a, b]),
    }
}

fn integers(operator: &str, a: Int, b: Int) -> Option<Int> {
    Some(match operator {
        "Add" => a + b,
        "Sub" => a - b,
        "Mul" => a * b,
        "Div" => a.checked_div(b)?,
        // Its two kinds agree on these.
        "Mod" if a >= 0 && b > 0 => a % b,
        "Min" | "And" => a.min(b),
        "Max" | "Or" => a.max(b),
        "Equal" => (a == b).into(),
        "Less" => (a < b).into(),
        "Greater" => (a > b).into(),
        "LessOrEqual" => (a <= b).into(),
        "GreaterOrEqual" => (a >= b).into(),
        _ => return None,
    })
}
