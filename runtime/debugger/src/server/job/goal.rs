//! Where the ranks have been told to run.

use crate::model::Point;

/// How far the ranks may run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Run,
    Until(Point),
    Exit,
}

impl Goal {
    pub const START: Self = Self::Until(Point::end_of(0));
}

/// A node to run to, which may lie beyond the goal.
#[derive(Clone)]
pub(super) struct Errand {
    /// It is empty for the next node.
    pub node: String,
    /// The step in which it is looked for.
    pub step: u64,
    /// Whether all of that step was still to run.
    pub is_whole_step: bool,
}
