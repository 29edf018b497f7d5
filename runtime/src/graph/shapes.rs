//! Arithmetic on shapes of which parts may be named or unknown.

use std::collections::HashMap;

use rankwise_devices::MAX_RANK;

use super::Fact;
use super::operation::Extent;
use crate::engine::Dimension::{self, Fixed, Named, Unknown};
use crate::engine::ShapeText;
use crate::error::require;

pub type Shape = Vec<Dimension>;

pub fn text(shape: &[Dimension]) -> ShapeText<'_> {
    ShapeText(Some(shape))
}

/// The place of `axis` among `rank` axes.
pub fn axis(axis: isize, rank: usize) -> Result<usize, String> {
    let place = usize::try_from(axis).ok().or(rank.checked_add_signed(axis));
    place.filter(|&place| place < rank).ok_or_else(|| format!("there is no axis {axis} in {rank}"))
}

/// The one size that both must be. Whether different names agree is seen at the run.
pub fn unify(a: &Dimension, b: &Dimension) -> Option<Dimension> {
    match (a, b) {
        (Fixed(a), Fixed(b)) if a != b => None,
        (Unknown, known) | (_, known @ Fixed(_)) | (known, _) => Some(known.clone()),
    }
}

pub fn unify_all(a: &[Dimension], b: &[Dimension]) -> Option<Shape> {
    (a.len() == b.len()).then(|| a.iter().zip(b).map(|(a, b)| unify(a, b)).collect())?
}

/// NumPy's rule. A size that is not fixed may turn out to be 1.
pub fn broadcast(a: &[Dimension], b: &[Dimension]) -> Result<Shape, String> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = long.to_vec();
    for (size, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        *size = match (&*size, other) {
            (Fixed(1), size) | (size, Fixed(1)) => size.clone(),
            (size, other) if size == other => continue,
            (Fixed(_), Fixed(_)) => {
                return Err(format!("the shapes {} and {} don't broadcast", text(a), text(b)));
            }
            (Fixed(size), _) | (_, Fixed(size)) => Fixed(*size),
            _ => Unknown,
        };
    }
    Ok(shape)
}

/// Checks that `from` can be repeated to fill `to`.
pub fn expand(from: &[Dimension], to: &[Dimension]) -> Result<(), String> {
    let fits = |(from, to): (&Dimension, _)| *from == Fixed(1) || unify(from, to).is_some();
    let all_fit = from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(fits);
    require!(all_fit, "{} can't be broadcast to {}", text(from), text(to));
    Ok(())
}

/// The sizes that `extents` name. The rest is unknown.
pub fn resolve(extents: &[Extent], operands: &[&Fact]) -> Result<Shape, String> {
    let rank = extents.len();
    require!(rank <= MAX_RANK, "it has {rank} axes; the limit is {MAX_RANK}");
    let size = |extent: &Extent| match *extent {
        Extent::Fixed(size) => Some(Fixed(size)),
        Extent::Rest => Some(Unknown),
        Extent::Of(operand, axis) => operands.get(operand)?.shape.as_ref()?.get(axis).cloned(),
    };
    let shape: Option<Shape> = extents.iter().map(size).collect();
    shape.ok_or_else(|| "the shape takes a size from an axis that doesn't exist".into())
}

/// Works out the size at `rest` so that `to` has as many elements as `from`, as far as is known.
pub fn reshape(from: &[Dimension], mut to: Shape, rest: Option<usize>) -> Result<Shape, String> {
    let mut others = to.clone();
    if let Some(rest) = rest {
        others.remove(rest);
    }
    let (have, want) = (fixed_product(from)?, fixed_product(&others)?);
    let mut open: Vec<&Dimension> = from.iter().filter(|size| size.fixed().is_none()).collect();
    let mut has_names = false;
    for size in others.iter().filter(|size| size.fixed().is_none()) {
        match open.iter().position(|&open| open == size && *size != Unknown) {
            Some(equal) => drop(open.remove(equal)),
            None => return Ok(to),
        }
        has_names = true;
    }
    let refuse = |to: &Shape| Err(format!("{} can't be reshaped to {}", text(from), text(to)));
    match (rest, &open[..]) {
        (None, []) if have != want => return refuse(&to),
        (Some(_), _) if want == 0 => return refuse(&to),
        (Some(_), []) if have % want != 0 && (has_names || have != 0) => return refuse(&to),
        (Some(rest), []) => to[rest] = Fixed(have / want),
        (Some(rest), [name]) if have == want => to[rest] = (*name).clone(),
        _ => {}
    }
    Ok(to)
}

pub fn fixed_product(shape: &[Dimension]) -> Result<usize, String> {
    let product = shape.iter().filter_map(Dimension::fixed).try_fold(1, usize::checked_mul);
    product.ok_or_else(|| format!("{} has too many elements", text(shape)))
}

/// What the names in declared shapes stand for in one call.
#[derive(Debug, Default)]
pub struct Bindings<'a>(HashMap<&'a str, Dimension>);

impl<'a> Bindings<'a> {
    /// Checks one more shape against its declaration. The error completes a sentence, or is empty.
    pub fn bind(&mut self, declared: &'a [Dimension], given: &[Dimension]) -> Result<(), String> {
        require!(unify_all(declared, given).is_some(), "");
        for (declared, given) in declared.iter().zip(given) {
            if let Named(name) = declared {
                let known = self.0.entry(name).or_insert(Unknown);
                let both = unify(known, given);
                *known = both.ok_or_else(|| format!(", where {name} is already {known}"))?;
            }
        }
        Ok(())
    }

    /// A declared shape in the caller's terms.
    pub fn apply(&self, declared: &[Dimension]) -> Shape {
        let size = |size: &Dimension| match size {
            Named(name) => self.0.get(name.as_str()).cloned().unwrap_or(Unknown),
            size => size.clone(),
        };
        declared.iter().map(size).collect()
    }
}
