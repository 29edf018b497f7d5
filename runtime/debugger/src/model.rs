//! What a job and a server both speak of.

use serde::{Deserialize, Serialize};

/// A point in a job's run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    /// The step that is in progress or has just ended. It is 0 before the first.
    pub step: u64,
    /// How many of its kernels have run.
    pub order: u64,
}

impl Point {
    pub const fn end_of(step: u64) -> Self {
        Self { step, order: u64::MAX }
    }

    pub fn is_inside_a_step(self) -> bool {
        self.order != u64::MAX
    }
}

impl Default for Point {
    fn default() -> Self {
        Self::end_of(0)
    }
}

/// One output of a node.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Name {
    pub node: String,
    #[serde(default)]
    pub slot: u32,
}
