//! What the server asks of one rank.

use crate::model::{Name, Point};
use crate::server::watchpoint::{Covered, Watchpoint};

pub enum Command {
    /// Run to the end of a step, or to this point in it.
    Step {
        stop_at: Option<Point>,
    },
    /// Run to the node of this name, or to the next if it is empty.
    RunTo(String),
    Recheck,
    Watch {
        id: i32,
        watchpoint: Watchpoint,
        covered: Vec<Covered>,
    },
    Unwatch(i32),
    /// A value of over `max_bytes` is sent without its elements.
    View {
        name: Name,
        is_previous: bool,
        only_statistics: bool,
        max_bytes: usize,
    },
    StopAt(Point),
    Exit,
}
