//! How much a lack of cores has held up this rank's program.

use std::time::Duration;

use rankwise_transport::RunDelays;

/// These threads wake often beside the program, and hold it up only while it is blocked on them.
const BACKGROUND: [&str; 4] =
    ["rankwise-work", "rankwise-send", "rankwise-mesh", "rankwise-status"];

#[derive(Debug, Default)]
pub(super) struct Load {
    threads: RunDelays,
    blocked: Duration,
    total: Duration,
}

impl Load {
    /// The run delay so far, given for how long the program has been `blocked` on progress threads.
    pub(super) fn run_delay(&mut self, blocked: Duration) -> Duration {
        let delays = self.threads.read();
        let longest = |is_background| {
            let threads = delays.iter().filter(|it| BACKGROUND.contains(&&*it.0) == is_background);
            threads.map(|it| it.1).max().unwrap_or_default()
        };
        let newly_blocked = blocked.saturating_sub(std::mem::replace(&mut self.blocked, blocked));
        self.total += longest(false) + longest(true).min(newly_blocked);
        self.total
    }
}
