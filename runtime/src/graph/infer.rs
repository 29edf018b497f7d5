//! The types, shapes and devices of a node's outputs.
//!
//! The same rules run twice: on declared shapes when the node is built, and on real ones when a
//! plan is made.

use rankwise_devices::{DType, DeviceId, ElementType, MAX_RANK, QuantizedKind};
use rankwise_jit::{Expr, Program, Reduction};

use super::operation::{Collective, Extent, Number, Operation};
use super::shapes::{self, Bindings, Shape, text};
use super::{Fact, Node};
use crate::engine::Dimension::{self, Fixed, Named, Unknown};
use crate::engine::{Model, Port};
use crate::error::{choices, require};

/// In bytes. Every value that has the axis holds a copy.
const MAX_AXIS_NAME: usize = 64;

/// `ranks` is the size of a collective's group, once that is known.
pub fn infer(node: &Node, operands: &[&Fact], ranks: Option<usize>) -> Result<Vec<Fact>, String> {
    let operation = &node.operation;
    let facts = if let Operation::Engine { device, outputs } = operation {
        let model = node.model().ok_or("it has no model")?;
        engine(&**model, *device, outputs, operands)?
    } else {
        check_count(operation, operands.len())?;
        match operation.source() {
            Some(fact) => vec![source(node, fact)?],
            None => vec![Fact {
                element_type: element_type(operation, operands)?,
                device: device(operation, operands)?,
                shape: shape(operation, operands, ranks)?,
            }],
        }
    };
    for dtype in facts.iter().filter_map(|fact| fact.element_type.dtype()) {
        require!(rankwise_jit::DTYPES.contains(&dtype), "graphs do not compute in {dtype}");
    }
    for shape in facts.iter().filter_map(|fact| fact.shape.as_ref()) {
        require!(shape.len() <= MAX_RANK, "it has {} axes; the limit is {MAX_RANK}", shape.len());
        shapes::fixed_product(shape)?;
        let is_long = |size: &Dimension| matches!(size, Named(name) if name.len() > MAX_AXIS_NAME);
        require!(!shape.iter().any(is_long), "an axis has a name over {MAX_AXIS_NAME} bytes");
    }
    Ok(facts)
}

fn check_count(operation: &Operation, count: usize) -> Result<(), String> {
    use Operation::*;
    let (least, is_exact) = match operation {
        _ if operation.source().is_some() => (0, true),
        Elementwise(op) => (op.arity(), true),
        Matmul | Lookup | Pick | ReshapeLike | BroadcastLike | SumLike | Unslice(_) => (2, true),
        Scatter => (3, true),
        Reshape(_) | Broadcast(_) | Concat(_) => (1, false),
        Part { index, .. } => (index.saturating_add(2), false),
        _ => (1, true),
    };
    let or_more = if is_exact { "" } else { " or more" };
    let fits = count == least || (count > least && !is_exact);
    require!(fits, "it takes {least}{or_more} operands, not {count}");
    Ok(())
}

fn source(node: &Node, fact: &Fact) -> Result<Fact, String> {
    match &node.operation {
        Operation::Input(_) => require!(fact.shape.is_some(), "an input needs a shape"),
        Operation::Parameter(_) | Operation::Constant(_) => {
            let given = node.tensor().map(Fact::of).ok_or("it has no tensor")?;
            let fits = (given.element_type, &given.shape) == (fact.element_type, &fact.shape);
            require!(fits, "it is {fact}, but its tensor is {given}");
        }
        number => {
            let dtype = fact.dtype()?;
            require!(fact.rank() == Some(0), "a number can't be {fact}");
            if let Operation::Literal(number, _) = number {
                Number::new(number.scalar(), dtype)?;
            }
        }
    }
    Ok(fact.clone())
}

fn device(operation: &Operation, operands: &[&Fact]) -> Result<DeviceId, String> {
    if let Operation::Copy(device) = operation {
        return Ok(*device);
    }
    let first = operands[0].device;
    for (index, Fact { device, .. }) in operands.iter().enumerate() {
        let is_apart = operation.reads(index) && *device != first;
        require!(!is_apart, "its operands are on {first} and {device}; copy one with to_device");
    }
    Ok(first)
}

/// The integers that a quantised type holds.
pub fn integers(kind: QuantizedKind) -> DType {
    if matches!(kind, QuantizedKind::I8 | QuantizedKind::I4) { DType::I8 } else { DType::U8 }
}

fn element_type(operation: &Operation, operands: &[&Fact]) -> Result<ElementType, String> {
    use Operation::*;
    let first = operands[0];
    match operation {
        Size(_, dtype) => return Ok((*dtype).into()),
        Positions => return Ok(DType::I64.into()),
        Cast(dtype) => return first.dtype().map(|_| (*dtype).into()),
        Elementwise(op) => {
            let dtypes: Result<Vec<_>, _> = operands.iter().map(|fact| fact.dtype()).collect();
            return op.result_dtype(&dtypes?).map(Into::into).map_err(|error| error.to_string());
        }
        Retype(to) => {
            let holds = |outer, inner| match outer {
                ElementType::Quantized(outer) => {
                    inner == ElementType::Plain(integers(outer.kind()))
                }
                _ => false,
            };
            let fits = holds(*to, first.element_type) || holds(first.element_type, *to);
            require!(fits, "{first} can't be read as {to}");
            return Ok(*to);
        }
        Power(exponent) => {
            let power = Expr::input(0, first.dtype()?).pow_const(exponent.get());
            Program::new(power).map_err(|error| error.to_string())?;
        }
        Reduce(reduction, _) => {
            reduction.result_dtype(first.dtype()?).map_err(|error| error.to_string())?;
        }
        Matmul | Concat(_) => {
            if let Some(other) = operands.iter().find(|it| it.element_type != first.element_type) {
                return Err(format!("its operands are {first} and {other}; cast one"));
            }
        }
        Collective { .. } => drop(first.dtype()?),
        _ => {}
    }
    if matches!(operation, Matmul | SumLike | Scatter) {
        require!(first.is_float(), "it takes floats, not {first}");
    }
    if matches!(operation, Lookup | Pick | Scatter) {
        first.dtype()?;
        let is_integer = operands[1].dtype().is_ok_and(DType::is_integer);
        require!(is_integer, "indices must be integers, not {}", operands[1]);
    }
    Ok(first.element_type)
}

fn shape(
    operation: &Operation,
    operands: &[&Fact],
    ranks: Option<usize>,
) -> Result<Option<Shape>, String> {
    let known: Option<Vec<&[Dimension]>> = operands.iter().map(|it| it.shape.as_deref()).collect();
    match (operation, known) {
        (_, Some(known)) => known_shape(operation, operands, &known, ranks).map(Some),
        (Operation::Size(..), None) => Ok(Some(Vec::new())),
        (Operation::Reshape(extents) | Operation::Broadcast(extents), None) => {
            shapes::resolve(extents, operands).map(Some)
        }
        (_, None) => Ok(None),
    }
}

fn known_shape(
    operation: &Operation,
    operands: &[&Fact],
    known: &[&[Dimension]],
    ranks: Option<usize>,
) -> Result<Shape, String> {
    use Operation::*;
    let mut shape = known[0].to_vec();
    let rank = shape.len();
    let axis = |axis: isize| {
        shapes::axis(axis, rank).map_err(|_| format!("{} has no axis {axis}", operands[0]))
    };
    match operation {
        Size(along, _) => {
            axis(*along)?;
            shape.clear();
        }
        Positions => drop(shape.drain(..axis(-1)?)),
        Elementwise(_) => {
            for other in &known[1..] {
                shape = shapes::broadcast(&shape, other)?;
            }
        }
        Reduce(reduction, along) => {
            let is_empty = std::mem::replace(&mut shape[axis(*along)?], Fixed(1)) == Fixed(0);
            let needs_one = matches!(reduction, Reduction::Max | Reduction::Min);
            require!(!(is_empty && needs_one), "axis {along} of {} is empty", operands[0]);
        }
        Matmul => shape = matmul(known[0], known[1])?,
        Reshape(extents) => {
            let mut rests = (0..extents.len()).filter(|&at| matches!(extents[at], Extent::Rest));
            let rest = rests.next();
            require!(rests.next().is_none(), "only one size of a new shape can be left open");
            shape = shapes::reshape(&shape, shapes::resolve(extents, operands)?, rest)?;
        }
        ReshapeLike => shape = shapes::reshape(&shape, known[1].to_vec(), None)?,
        Broadcast(extents) => {
            let is_open = extents.iter().any(|extent| matches!(extent, Extent::Rest));
            require!(!is_open, "no size of a broadcast can be left open");
            shape = shapes::resolve(extents, operands)?;
            shapes::expand(known[0], &shape)?;
        }
        BroadcastLike => shape = shapes::expand(&shape, known[1]).map(|()| known[1].to_vec())?,
        SumLike => shape = shapes::expand(known[1], &shape).map(|()| known[1].to_vec())?,
        Permute(order) => {
            let is_order = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
            require!(is_order, "{order:?} is not an order of the axes of {}", operands[0]);
            shape = order.iter().map(|&axis| shape[axis].clone()).collect();
        }
        Transpose(a, b) => shape.swap(axis(*a)?, axis(*b)?),
        Squeeze(along) => {
            let is_one = shapes::unify(&shape.remove(axis(*along)?), &Fixed(1)).is_some();
            require!(is_one, "axis {along} of {} is not of size 1", operands[0]);
        }
        Unsqueeze(along) => shape.insert(shapes::axis(*along, rank + 1)?, Fixed(1)),
        Slice(cut) => {
            require!(cut.step > 0, "a slice's step can't be 0");
            let size = &mut shape[axis(cut.axis)?];
            *size = match (&*size, cut.start, cut.end) {
                (&Fixed(size), ..) => Fixed(cut.range(size)?.len().div_ceil(cut.step)),
                (_, start @ 0.., Some(end)) if end >= start => {
                    Fixed(end.abs_diff(start).div_ceil(cut.step))
                }
                _ => Unknown,
            };
        }
        Unslice(cut) => {
            let part = known_shape(&Slice(*cut), &operands[1..], &known[1..], ranks)?;
            agree(&shape, &part)?;
            shape = known[1].to_vec();
        }
        Concat(along) => shape = concat(known, axis(*along)?)?,
        Part { axis: along, index } => {
            agree(&shape, &concat(&known[1..], axis(*along)?)?)?;
            shape = known[index + 1].to_vec();
        }
        Lookup => shape = [known[1], &shape[axis(0)? + 1..]].concat(),
        Scatter => {
            require!(!known[2].is_empty(), "a table needs an axis");
            agree(&shape, &[known[1], &known[2][1..]].concat())?;
            shape = known[2].to_vec();
        }
        Pick => {
            shape = shapes::unify_all(&shape[..axis(-1)?], known[1]).ok_or_else(|| {
                format!("{} is not one index for each row of {}", operands[1], operands[0])
            })?;
        }
        Collective { kind, .. } => exchange(*kind, &mut shape, ranks)?,
        _ => {}
    }
    Ok(shape)
}

fn agree(a: &[Dimension], b: &[Dimension]) -> Result<Shape, String> {
    shapes::unify_all(a, b).ok_or_else(|| format!("the shapes {} and {} differ", text(a), text(b)))
}

fn matmul(a: &[Dimension], b: &[Dimension]) -> Result<Shape, String> {
    if let ([a_batch @ .., rows, inner], [b_batch @ .., other, columns]) = (a, b)
        && shapes::unify(inner, other).is_some()
    {
        return Ok(
            [shapes::broadcast(a_batch, b_batch)?, vec![rows.clone(), columns.clone()]].concat()
        );
    }
    Err(format!("{} can't be multiplied by {}", text(a), text(b)))
}

fn concat(parts: &[&[Dimension]], axis: usize) -> Result<Shape, String> {
    let mut shape = parts[0].to_vec();
    let mut total = Some(0usize);
    for part in parts {
        let refusal = || format!("{} and {} can't be joined", text(parts[0]), text(part));
        let size = part.get(axis).ok_or_else(refusal)?;
        shape[axis] = Unknown;
        shape = shapes::unify_all(&shape, part).ok_or_else(refusal)?;
        total = total.zip(size.fixed()).map(|(total, size)| total.saturating_add(size));
    }
    shape[axis] = total.map_or(Unknown, Fixed);
    Ok(shape)
}

fn exchange(kind: Collective, shape: &mut Shape, ranks: Option<usize>) -> Result<(), String> {
    if let (Collective::Broadcast(root), Some(ranks)) = (kind, ranks) {
        require!(root < ranks, "there is no rank {root} in a group of {ranks}");
    }
    if kind.has_one_buffer() {
        return Ok(());
    }
    let first = shape.first_mut().ok_or("it needs an axis to work along")?;
    *first = match (kind, first.fixed().zip(ranks)) {
        (Collective::AllGather, Some((size, ranks))) => Fixed(size.saturating_mul(ranks)),
        (_, Some((size, ranks))) if size % ranks != 0 => {
            return Err(format!("a first axis of {size} can't be split among {ranks} ranks"));
        }
        (Collective::AllToAll, _) => first.clone(),
        (_, Some((size, ranks))) => Fixed(size / ranks),
        (_, None) => Unknown,
    };
    Ok(())
}

/// Checks the operands against the model's inputs, and gives its outputs in their terms.
fn engine(
    model: &dyn Model,
    device: DeviceId,
    types: &[ElementType],
    operands: &[&Fact],
) -> Result<Vec<Fact>, String> {
    let (inputs, outputs, given) = (model.inputs(), model.outputs(), operands.len());
    require!(given == inputs.len(), "the model takes {}, but got {given} inputs", list(inputs));
    let mut bindings = Bindings::default();
    for (port, operand) in inputs.iter().zip(operands) {
        let (name, place) = (&port.name, operand.device);
        require!(place == device, "the engine is on {device}, but its input {name} is on {place}");
        require!(port.accepts(operand.element_type), "the model takes {port}, not {operand}");
        if let (Some(declared), Some(shape)) = (&port.shape, &operand.shape) {
            let bound = bindings.bind(declared, shape);
            bound.map_err(|why| format!("the model takes {port}, not {operand}{why}"))?;
        }
    }
    require!(!outputs.is_empty(), "the model has no outputs");
    require!(types.len() == outputs.len(), "the node doesn't give {}", list(outputs));
    let fact = |(port, &element_type): (&Port, _)| {
        require!(port.accepts(element_type), "the model gives {port}, not {element_type}");
        let shape = port.shape.as_ref().map(|declared| bindings.apply(declared));
        Ok(Fact { element_type, shape, device })
    };
    outputs.iter().zip(types).map(fact).collect()
}

pub fn list(ports: &[Port]) -> String {
    format!("({})", choices(ports))
}
