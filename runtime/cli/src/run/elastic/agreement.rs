//! What the launchers of an elastic job conclude from the hub's log, which is the same for all.
//!
//! A node's messages about one attempt all come before its `Done`, and a restart comes after every
//! node's `Done`. So no message needs to name its attempt, and no two attempts ever run at once.

use std::collections::{BTreeMap, BTreeSet};

use crate::run::event::{Message, Notice};

/// How far one attempt has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    Starting,
    Running,
    Finished,
    /// It failed to form, or has no member left. Every node ends its processes.
    Over,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Success,
    Failure,
    /// On these nodes.
    Restart(Vec<usize>),
}

#[derive(Debug, Default)]
pub struct Agreement {
    attempt: Attempt,
    /// The launchers that have exited.
    left: BTreeSet<usize>,
    /// Those that the hub doesn't hear from, which may come back.
    silent: BTreeSet<usize>,
    has_ever_formed: bool,
    is_stopped: bool,
}

#[derive(Debug, Default)]
struct Attempt {
    stage: Stage,
    /// The nodes that may still have processes.
    busy: BTreeSet<usize>,
    vacant: BTreeSet<usize>,
    /// The nodes that would start again, and whether each has a replacement left.
    standby: BTreeMap<usize, bool>,
    has_failure: bool,
    has_clean_exit: bool,
}

impl Agreement {
    pub fn new(nodes: usize) -> Self {
        Self {
            attempt: Attempt { busy: (0..nodes).collect(), ..Attempt::default() },
            ..Self::default()
        }
    }

    pub fn hear(&mut self, message: &Message) {
        let attempt = &mut self.attempt;
        match *message {
            Message::Elastic(Notice::Formed) if attempt.stage == Stage::Starting => {
                (attempt.stage, self.has_ever_formed) = (Stage::Running, true);
            }
            Message::Elastic(Notice::Finished) if attempt.stage != Stage::Over => {
                attempt.stage = Stage::Finished;
            }
            Message::Elastic(Notice::FalseStart { .. }) => attempt.end_unless_formed(),
            Message::Elastic(Notice::Vacant { node }) => _ = attempt.vacant.insert(node),
            Message::Elastic(Notice::Occupied { node }) => _ = attempt.vacant.remove(&node),
            Message::Elastic(Notice::Standby { node, has_spare, has_clean_exit }) => {
                attempt.standby.insert(node, has_spare);
                attempt.has_clean_exit |= has_clean_exit;
            }
            Message::Elastic(Notice::Restart { ref nodes }) => {
                let busy = nodes.iter().copied().filter(|node| !self.left.contains(node)).collect();
                *attempt = Attempt { busy, ..Attempt::default() };
                if attempt.busy.len() < nodes.len() {
                    attempt.stage = Stage::Over;
                }
            }
            Message::Elastic(Notice::Present { node, .. }) => _ = self.silent.remove(&node),
            Message::Lost { node } => _ = self.silent.insert(node),
            Message::Elastic(Notice::Left { node }) => {
                attempt.end_unless_formed();
                attempt.busy.remove(&node);
                attempt.standby.remove(&node);
                self.left.insert(node);
            }
            Message::Stop { .. } => {
                self.is_stopped |= !self.has_ever_formed;
                attempt.end_unless_formed();
            }
            Message::Done { node, ref evidence } => {
                attempt.busy.remove(&node);
                attempt.has_failure |= !evidence.failures.is_empty();
            }
            _ => {}
        }
        if attempt.stage == Stage::Running && attempt.busy.is_subset(&attempt.vacant) {
            attempt.stage = Stage::Over;
        }
    }

    pub fn stage(&self) -> Stage {
        self.attempt.stage
    }

    pub fn has_ever_formed(&self) -> bool {
        self.has_ever_formed
    }

    /// Whether a launcher was stopped before the job ever formed, which stops them all.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// A node without which nothing can be decided, and which says nothing.
    pub fn missing(&self) -> Option<usize> {
        let hub = self.left.get(&0);
        hub.or(self.attempt.busy.intersection(&self.silent).next()).copied()
    }

    /// Whether every node that can be heard has no process left.
    pub fn is_quiet(&self) -> bool {
        self.left.contains(&0) || self.attempt.busy.is_subset(&self.silent)
    }

    /// `None` while any node may have processes.
    pub fn outcome(&self) -> Option<Outcome> {
        let Attempt { stage, ref busy, ref standby, has_failure, has_clean_exit, .. } =
            self.attempt;
        let is_clean = !has_failure && (stage == Stage::Starting || has_clean_exit);
        let can_restart = standby.contains_key(&0) && standby.values().any(|&has_spare| has_spare);
        busy.is_empty().then(|| match () {
            () if self.is_stopped => Outcome::Failure,
            () if stage == Stage::Finished || is_clean => Outcome::Success,
            () if can_restart => Outcome::Restart(standby.keys().copied().collect()),
            () => Outcome::Failure,
        })
    }
}

impl Attempt {
    fn end_unless_formed(&mut self) {
        if self.stage == Stage::Starting && !self.busy.is_empty() {
            self.stage = Stage::Over;
        }
    }
}
