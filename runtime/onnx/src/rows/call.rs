//! One node with what is known of its inputs.

use std::cell::Cell;

use super::value::{Axis, Element, Found, Index, Int, Shape, UNCLEAR, Value, no_rows, place};
use crate::file::graph::Attribute;

/// The shapes of the first outputs. Any further output is in doubt, unless all inputs are shared.
pub(super) type Shapes = Found<Vec<Shape>>;

pub(super) type Attributes<'a> = [(&'a str, &'a Attribute<'a>)];

/// A rule answers for an input's rows by asking for its [`shape`](Self::shape), and for its count
/// of rows by asking for its [`sizes`](Self::sizes). Any other input must be shared.
pub(super) struct Call<'a> {
    /// With its domain, unless that is ONNX's own.
    pub(super) operator: &'a str,
    /// From 1, and no other call has it.
    pub(super) number: usize,
    pub(super) opset: u64,
    pub(super) inputs: &'a [Option<&'a Value>],
    pub(super) outputs: usize,
    attributes: &'a Attributes<'a>,
    pub(super) answered: Vec<Cell<Answered>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Answered {
    pub(super) rows: bool,
    pub(super) count: bool,
    pub(super) index: bool,
}

impl<'a> Call<'a> {
    pub(super) fn new(
        operator: &'a str,
        number: usize,
        opset: u64,
        inputs: &'a [Option<&'a Value>],
        outputs: usize,
        attributes: &'a Attributes<'a>,
    ) -> Self {
        let answered = vec![Cell::default(); inputs.len()];
        Self { operator, number, opset, inputs, outputs, attributes, answered }
    }

    pub(super) fn input(&self, index: usize) -> Option<&'a Value> {
        *self.inputs.get(index)?
    }

    pub(super) fn has(&self, index: usize) -> bool {
        self.input(index).is_some()
    }

    pub(super) fn shape(&self, index: usize) -> Found<Shape> {
        let shape = self.input(index).and_then(|input| input.shape.clone()).ok_or(UNCLEAR)?;
        self.answered[index].update(|it| Answered { rows: true, ..it });
        Ok(shape)
    }

    /// The shape of an input that must be shared.
    pub(super) fn weight(&self, index: usize) -> Found<&'a [Axis]> {
        self.input(index).and_then(|input| input.shape.as_deref()).ok_or(UNCLEAR)
    }

    pub(super) fn sizes(&self, index: usize) -> Found<&'a [Element]> {
        let elements = self.elements(index).ok_or(UNCLEAR)?;
        self.answered[index].update(|it| Answered { count: true, ..it });
        Ok(elements)
    }

    /// Checks that an input of indices takes nothing on these axes from another row.
    pub(super) fn stays_in_row(
        &self,
        index: usize,
        axes: &[Axis],
        picks_own: impl Fn(&Index) -> bool,
    ) -> Found<()> {
        if !self.input(index).is_some_and(|input| picks_own(&input.index)) {
            return no_rows(axes);
        }
        self.answered[index].update(|it| Answered { index: true, ..it });
        Ok(())
    }

    pub(super) fn elements(&self, index: usize) -> Option<&'a [Element]> {
        self.input(index)?.elements.as_deref()
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&'a Attribute<'a>> {
        self.attributes.iter().find(|it| it.0 == name).map(|it| it.1)
    }

    pub(super) fn integer(&self, name: &str, default: Int) -> Int {
        self.attribute(name).map_or(default, |it| it.integer.into())
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        self.integer(name, 0) != 0
    }

    pub(super) fn integers(&self, name: &str) -> Option<Vec<Int>> {
        Some(self.attribute(name)?.integers.iter().map(|&it| it.into()).collect())
    }

    pub(super) fn text(&self, name: &str) -> &'a [u8] {
        self.attribute(name).map_or(b"", |it| it.text)
    }

    /// The place of the attribute `axis`.
    pub(super) fn axis(&self, default: Int, rank: usize) -> Found<usize> {
        place(self.integer("axis", default), rank)
    }

    /// A list that old versions of the operator take as an attribute, and new ones as an input.
    pub(super) fn list(&self, name: &str, index: usize) -> Found<Option<Vec<Element>>> {
        match self.integers(name) {
            Some(integers) => Ok(Some(integers.into_iter().map(Element::Integer).collect())),
            None if self.has(index) => Ok(Some(self.elements(index).ok_or(UNCLEAR)?.into())),
            None => Ok(None),
        }
    }

    /// Such a list of axes, as places.
    pub(super) fn axes(&self, index: usize, rank: usize) -> Found<Option<Vec<usize>>> {
        let place = |axis: Element| place(axis.integer().ok_or(UNCLEAR)?, rank);
        self.list("axes", index)?.map(|axes| axes.into_iter().map(place).collect()).transpose()
    }
}
