//! What a rank says of itself.

use std::fmt;
use std::time::Duration;

use super::registry::Registry;
use crate::membership::OpenGroup;
use crate::site::Site;
use crate::{Call, lock};

/// What a rank is doing. A rank itself tells only the first five.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its program is not waiting for a peer, though an asynchronous operation may be.
    Running,
    /// Its program is waiting for a peer.
    Waiting,
    /// It has [paused](crate::Brake::pause) the job's deadlines, as in the debugger.
    Paused,
    /// It has got a group's error and has called no other group since, or all its groups have failed.
    Failed,
    /// It has closed all its groups.
    Left,
    /// It ended without closing them.
    Dead,
    /// Its process is stopped, by a signal or a debugger. Only its own host can tell.
    Stopped,
    /// It doesn't answer, so it is stopped, cut off or gone with its host.
    Unresponsive,
}

/// The name in lower case.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Paused => "paused",
            Self::Failed => "failed",
            Self::Left => "left",
            Self::Dead => "dead",
            Self::Stopped => "stopped",
            Self::Unresponsive => "unresponsive",
        })
    }
}

/// One rank at one moment, in all groups of its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// What it is doing.
    pub state: State,
    /// The collective that is under way, or a send or a receive that has stood still for 20 ms.
    pub call: Option<Call>,
    /// Where that call was made.
    pub site: Option<Site>,
    /// The world ranks for which its operations have stood still for 20 ms, in ascending order.
    pub waits_for: Vec<usize>,
    /// For how long its program has been waiting. It is zero unless that is its state.
    pub waiting: Duration,
    /// For how long its program has waited for peers in all, the present wait included.
    pub waited: Duration,
    /// The time since it joined the job.
    pub elapsed: Duration,
    /// The [steps](crate::ProcessGroup::count_step) that it has made in that time.
    pub steps: u64,
}

impl Registry {
    pub(crate) fn open_groups(&self) -> Vec<OpenGroup> {
        self.with(|it, _| it.open_groups())
    }

    pub(crate) fn status(&self) -> Status {
        let (groups, waits_for, is_paused) =
            self.with(|it, now| (it.open_groups(), it.awaits(), it.is_paused(now)));
        let times = self.activity.times();
        let state = match times.waiting {
            Some(_) => State::Waiting,
            None if groups.is_empty() => State::Left,
            None if self.is_halted() || groups.iter().all(|it| it.has_failed) => State::Failed,
            None if is_paused => State::Paused,
            None => State::Running,
        };
        let under_way = groups.iter().filter(|it| !it.has_failed).filter_map(|it| {
            let index = it.record.len().checked_sub(1).filter(|&last| last >= it.record.ended())?;
            Some((it.record.get(index)?, it.record.site(index), &it.members))
        });
        // Of several, the one that can explain the most of what the rank waits for.
        let collective = under_way.max_by_key(|(.., members)| {
            members.iter().filter(|rank| waits_for.binary_search(rank).is_ok()).count()
        });
        let (call, site) = collective
            .map(|(call, site, _)| (call, site))
            .or_else(|| lock(&self.activity.stalled_message).clone())
            .unzip();
        Status {
            state,
            call,
            site: site.flatten(),
            waits_for,
            waiting: times.waiting.unwrap_or_default(),
            waited: times.waited.iter().sum(),
            elapsed: times.elapsed,
            steps: self.activity.steps(),
        }
    }
}
