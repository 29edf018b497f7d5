//! Operations that move or select elements. Most are views, and copy nothing.

use std::ops::{Bound, RangeBounds};

use super::operation::{Cut, Extent, Operation};
use super::{Graph, Value};
use crate::engine::Dimension;

impl Value {
    /// The same elements in another shape. A name is that of an input's axis, and one size may be
    /// `..`, which takes what is left.
    #[track_caller]
    pub fn reshape(&self, shape: impl IntoIterator<Item: Into<Dimension>>) -> Self {
        self.with_shape(Operation::Reshape, shape.into_iter().map(Into::into).collect())
    }

    /// Repeats the value to fill `shape`. A name is that of an input's axis.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl IntoIterator<Item: Into<Dimension>>) -> Self {
        self.with_shape(Operation::Broadcast, shape.into_iter().map(Into::into).collect())
    }

    /// Repeats the value to fill the shape of `other`.
    #[track_caller]
    pub fn broadcast_like(&self, other: &Self) -> Self {
        self.then(Operation::BroadcastLike, &[other])
    }

    #[track_caller]
    fn with_shape(&self, operation: fn(Vec<Extent>) -> Operation, shape: Vec<Dimension>) -> Self {
        let Ok(fact) = self.fact() else { return self.clone() };
        let (mut extents, mut others) = (Vec::new(), Vec::new());
        for size in &shape {
            let own_axis = fact.shape.iter().flatten().position(|own| own == size);
            extents.push(match (size, own_axis) {
                (Dimension::Fixed(size), _) => Extent::Fixed(*size),
                (Dimension::Unknown, _) => Extent::Rest,
                (Dimension::Named(_), Some(axis)) => Extent::Of(0, axis),
                (Dimension::Named(name), None) => {
                    let Some((input, axis)) = self.graph.definition().size_named(name) else {
                        let reason = format!("no input has an axis named {name:?}");
                        return self.graph.refuse(operation(extents), reason);
                    };
                    others.push(self.graph.value_of(input.into()));
                    Extent::Of(others.len(), axis)
                }
            });
        }
        self.then(operation(extents), &Vec::from_iter(&others))
    }

    /// Exchanges two axes.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Self {
        self.then(Operation::Transpose(a, b), &[])
    }

    /// Exchanges the last two axes.
    #[track_caller]
    pub fn t(&self) -> Self {
        self.transpose(-2, -1)
    }

    /// Axis `i` of the result is axis `order[i]` of the value.
    #[track_caller]
    pub fn permute(&self, order: &[usize]) -> Self {
        self.then(Operation::Permute(order.to_vec()), &[])
    }

    /// Drops an axis of size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Self {
        self.then(Operation::Squeeze(axis), &[])
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Self {
        self.then(Operation::Unsqueeze(axis), &[])
    }

    /// A range of one axis. Negative places count from its end, and none may lie outside it.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<isize>) -> Self {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`th place of a [`slice`](Self::slice).
    #[track_caller]
    pub fn slice_by(&self, axis: isize, range: impl RangeBounds<isize>, step: usize) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(-1) | Bound::Unbounded => None,
            Bound::Included(&last) => Some(last.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
        };
        self.then(Operation::Slice(Cut { axis, start, end, step }), &[])
    }

    /// An embedding: the rows of this table that `indices` name, in the shape of `indices`.
    ///
    /// An index out of range fails the run.
    #[track_caller]
    pub fn lookup(&self, indices: &Self) -> Self {
        self.then(Operation::Lookup, &[indices])
    }

    /// One element from each row along the last axis. `indices` has the shape of the other axes.
    ///
    /// An index out of range fails the run.
    #[track_caller]
    pub fn pick(&self, indices: &Self) -> Self {
        self.then(Operation::Pick, &[indices])
    }
}

impl Graph {
    /// Joins values along `axis`.
    #[track_caller]
    pub fn concat(&self, parts: &[&Value], axis: isize) -> Value {
        self.add(Operation::Concat(axis), parts)
    }
}
