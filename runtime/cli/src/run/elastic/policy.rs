//! What a launcher does when the ranks of an elastic job come and go. There is no I/O here.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_transport::contact::{Directory, Status};

use super::agreement::{Agreement, Outcome, Stage};
use crate::run::blame::{Ending, Failure};
use crate::run::event::{Finding, Message, Notice};
use crate::run::shutdown::GRACE;
use crate::text;

/// How long a living member may take to report what the others have, and how long it takes to be
/// sure that members who refuse every call are gone.
const DOUBT: Duration = Duration::from_secs(10);

/// What a rank's process is to the job.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// It was started with the job, and has not reported yet.
    Founder,
    /// It used up a replacement, and has not been a member yet.
    Replacement,
    /// It came with `--join`, or has found that the job ended without it.
    Outsider,
    /// It was left out, or its loop ended before the others' and it runs the rest of its program.
    Former,
    Member {
        progress: u64,
    },
    /// It was a member at the end, and runs the rest of its program.
    Finisher,
}

#[derive(Debug)]
pub enum Action {
    Note(String),
    Post(Message),
    /// Kill this rank's process, and what it started.
    Kill(usize),
    /// The same, but only if a signal has stopped it.
    KillIfFrozen(usize),
    /// Kill what the failed rank with this pid has left behind.
    Sweep(i32),
    StartNewcomer(usize),
    /// End this node's processes, as the attempt is over. A rank failed first on this node, if any.
    Clear {
        first_node: Option<usize>,
    },
    Restart(Vec<usize>),
    /// The job has failed, and every launcher knows.
    Abandon,
    /// Leave, without knowing what becomes of the job.
    GiveUp(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub node: usize,
    pub nodes: usize,
    pub replacements: usize,
    /// This launcher came with `--join`, so it never founds the job.
    pub is_guest: bool,
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct Policy {
    terms: Terms,
    spare: usize,
    agreement: Agreement,
    is_hub_away: bool,
    /// This launcher is on its way out.
    is_halted: bool,
    /// Grows whenever an earlier finding stops counting.
    generation: u64,
    attempt: Attempt,
    actions: Vec<Action>,
}

/// This node's part in one attempt.
#[derive(Debug, Default)]
struct Attempt {
    roles: BTreeMap<usize, Role>,
    directory: Option<Directory>,
    /// The progress at the latest change of membership that a rank of this node has reported.
    reported: u64,
    has_formed: bool,
    is_finished: bool,
    is_over: bool,
    /// The ranks that failed and have not been dealt with, as the job may not have formed.
    unreplaced: Vec<Failure>,
    /// Since the job last showed life: the failures, and whether a member exited with status 0.
    failures: Vec<Failure>,
    has_clean_exit: bool,
    finding: Option<Finding>,
    has_said_vacant: bool,
    is_done: bool,
    is_decided: bool,
    deserted: Stopwatch,
    adrift: Stopwatch,
    dead: Stopwatch,
    finished_at: Option<Duration>,
}

/// How long something has been true without a break.
#[derive(Debug, Default)]
struct Stopwatch(Option<Duration>);

impl Stopwatch {
    fn exceeds(&mut self, limit: Duration, is_true: bool, now: Duration) -> bool {
        self.0 = self.0.or(Some(now)).filter(|_| is_true);
        self.0.is_some_and(|since| now - since >= limit)
    }
}

impl Policy {
    pub fn new(terms: Terms) -> Self {
        Self {
            terms,
            spare: terms.replacements,
            agreement: Agreement::new(terms.nodes),
            is_hub_away: false,
            is_halted: false,
            generation: 0,
            attempt: Attempt::default(),
            actions: Vec::new(),
        }
    }

    /// The node's ranks have been started, for the first time or after [`Action::Restart`].
    pub fn begin(&mut self, ranks: &[usize]) {
        let role = if self.terms.is_guest { Role::Outsider } else { Role::Founder };
        self.attempt.roles = ranks.iter().map(|&rank| (rank, role)).collect();
    }

    pub fn report(&mut self, rank: usize, status: Status) {
        let Some(role) = self.attempt.roles.get_mut(&rank) else { return };
        *role = match (&status, *role) {
            // Whatever job it forms next is part of the rest of its program.
            (_, Role::Finisher) => Role::Finisher,
            (Status::Running(directory), _) => Role::Member { progress: directory.progress },
            (Status::Unknown, Role::Member { .. }) => Role::Former,
            (Status::Finished, Role::Former) => Role::Outsider,
            (Status::Finished, Role::Founder | Role::Member { .. }) => Role::Finisher,
            (_, role) => role,
        };
        if let Role::Member { progress } = *role {
            self.attempt.reported = self.attempt.reported.max(progress);
        }
        self.forget_finding();
        self.learn(status);
    }

    /// Takes news of the job, unless it is older than what is known.
    pub fn learn(&mut self, status: Status) {
        match status {
            Status::Unknown => {}
            Status::Running(directory) if directory.progress < self.progress() => {}
            Status::Running(directory) => self.note_life(Some(directory)),
            Status::Finished => self.note_life(None),
        }
    }

    pub fn surveyed(&mut self, generation: u64, finding: Finding) {
        match &finding {
            _ if generation != self.generation => return,
            // Its progress may be less than was known, if the job has resumed from a checkpoint.
            Finding::Alive(directory) => self.note_life(Some(directory.clone())),
            Finding::Finished => self.note_life(None),
            Finding::Deserted { .. } | Finding::Unsure => {}
        }
        self.attempt.finding = Some(finding);
    }

    /// Takes the ranks that have failed since the last call, and those that are still `running`.
    pub fn reaped(&mut self, failures: Vec<Failure>, running: &[usize]) {
        failures.into_iter().for_each(|failure| self.fail(failure));
        let gone = self.attempt.roles.keys().filter(|rank| running.binary_search(rank).is_err());
        for rank in Vec::from_iter(gone.copied()) {
            let role = self.attempt.roles.remove(&rank);
            let counts = !self.attempt.is_over && !self.is_halted;
            self.attempt.has_clean_exit |= counts && matches!(role, Some(Role::Member { .. }));
            self.forget_finding();
        }
    }

    pub fn hear(&mut self, message: &Message) {
        self.agreement.hear(message);
        if let Message::Elastic(Notice::Restart { nodes }) = message
            && !self.is_halted
        {
            self.restart(nodes);
        }
        match self.agreement.stage() {
            Stage::Running => self.attempt.has_formed = true,
            Stage::Finished if !self.attempt.is_finished => {
                self.attempt.is_finished = true;
                self.attempt.failures.clear();
                self.attempt.unreplaced.clear();
            }
            Stage::Over if !self.attempt.is_over => self.clear(match *message {
                Message::Elastic(Notice::FalseStart { node }) => Some(node),
                _ => None,
            }),
            _ => {}
        }
    }

    pub fn set_hub_away(&mut self, is_away: bool) {
        self.is_hub_away = is_away;
    }

    /// From now on nothing is started.
    pub fn halt(&mut self) {
        self.is_halted = true;
    }

    /// This node has no process left. Returns what to post before its `Done`, and the failures
    /// that the job has not got over.
    pub fn done(&mut self) -> (Option<Message>, Vec<Failure>) {
        self.attempt.is_done = true;
        let failures = std::mem::take(&mut self.attempt.failures);
        if self.is_halted {
            return (None, if self.is_finished() { failures } else { Vec::new() });
        }
        let (node, has_clean_exit) = (self.terms.node, self.attempt.has_clean_exit);
        let standby = Notice::Standby { node, has_spare: self.spare > 0, has_clean_exit };
        (Some(Message::Elastic(standby)), failures)
    }

    /// What to do about all that has happened. Call it several times a second.
    pub fn decide(&mut self, now: Duration) -> Vec<Action> {
        if !self.is_halted {
            if self.is_finished() {
                self.dismiss(now);
            } else {
                if self.is_live() {
                    self.replace();
                    self.declare_vacancy(now);
                }
                self.conclude();
                self.check_bearings(now);
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// What this launcher's contact point should answer.
    pub fn status(&self) -> Status {
        match &self.attempt.directory {
            _ if self.is_finished() => Status::Finished,
            Some(directory) => Status::Running(directory.clone()),
            None => Status::Unknown,
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether this attempt has formed, so that its ranks may have been renumbered.
    pub fn has_formed(&self) -> bool {
        self.terms.is_guest || self.attempt.has_formed
    }

    /// Whether the job can go on without this node.
    pub fn has_ever_formed(&self) -> bool {
        self.has_formed() || self.agreement.has_ever_formed()
    }

    pub fn is_stopped(&self) -> bool {
        self.agreement.is_stopped()
    }

    pub fn is_finished(&self) -> bool {
        self.attempt.is_finished && !self.attempt.is_over
    }

    /// Whether the launcher must stay in the job, even with no process.
    pub fn is_waiting(&self) -> bool {
        !self.is_halted && (self.is_live() || !self.attempt.unreplaced.is_empty())
    }

    /// Whether a launcher that is done may exit.
    pub fn is_settled(&self) -> bool {
        let is_quiet = self.is_hub_away || self.agreement.is_quiet();
        match self.agreement.outcome() {
            _ if self.is_halted => is_quiet || self.has_ever_formed(),
            _ if self.is_finished() => is_quiet,
            outcome => matches!(outcome, Some(Outcome::Success | Outcome::Failure)),
        }
    }

    fn is_live(&self) -> bool {
        self.has_formed() && !self.attempt.is_finished && !self.attempt.is_over
    }

    fn progress(&self) -> u64 {
        self.attempt.directory.as_ref().map_or(0, |directory| directory.progress)
    }

    fn post(&mut self, notice: Notice) {
        if !self.attempt.is_done {
            self.actions.push(Action::Post(Message::Elastic(notice)));
        }
    }

    fn forget_finding(&mut self) {
        (self.generation, self.attempt.finding) = (self.generation + 1, None);
        self.attempt.deserted = Stopwatch::default();
    }

    /// The job has outlived every failure so far. With no directory, it has finished.
    fn note_life(&mut self, directory: Option<Directory>) {
        if self.attempt.is_over || self.attempt.is_finished {
            return;
        }
        if !std::mem::replace(&mut self.attempt.has_formed, true) {
            self.post(Notice::Formed);
        }
        self.attempt.failures.clear();
        self.attempt.has_clean_exit = false;
        self.attempt.is_finished = directory.is_none();
        self.attempt.directory = directory;
        if self.attempt.is_finished {
            self.attempt.unreplaced.clear();
            self.post(Notice::Finished);
        }
    }

    fn fail(&mut self, failure: Failure) {
        let Some(role) = self.attempt.roles.remove(&failure.rank) else { return };
        let node = self.terms.node;
        self.forget_finding();
        if self.is_finished() {
            if role != Role::Finisher {
                let Failure { rank, ending, .. } = failure;
                let note = format!("rank {rank} failed as the job finished: {ending}");
                return self
                    .actions
                    .extend(matches!(role, Role::Member { .. }).then_some(Action::Note(note)));
            }
            // As in any job, an unseen error leaves the others to finish.
            if !matches!(failure.ending, Ending::Unaware(_)) {
                self.actions.push(Action::Post(Message::Failing { node }));
            }
        } else if !self.attempt.is_over {
            if !self.has_formed() && self.attempt.unreplaced.is_empty() {
                self.post(Notice::FalseStart { node });
            }
            self.attempt.unreplaced.push(failure.clone());
        }
        self.attempt.failures.push(failure);
    }

    fn replace(&mut self) {
        for Failure { rank, ending, pid, .. } in std::mem::take(&mut self.attempt.unreplaced) {
            self.actions.push(Action::Sweep(pid));
            let sequel = match self.spare {
                0 => "no replacement is left".into(),
                _ => format!("starting a new process ({})", self.next_replacement()),
            };
            self.actions.push(Action::Note(format!("rank {rank} failed: {ending}; {sequel}")));
            if self.spare > 0 {
                self.spare -= 1;
                self.attempt.roles.insert(rank, Role::Replacement);
                self.actions.push(Action::StartNewcomer(rank));
            }
        }
    }

    fn next_replacement(&self) -> String {
        let all = self.terms.replacements;
        format!("replacement {} of {all}", all - self.spare + 1)
    }

    /// Tells the other launchers whether this one knows of a member anywhere.
    fn declare_vacancy(&mut self, now: Duration) {
        let is_deserted = matches!(self.attempt.finding, Some(Finding::Deserted { .. }));
        let is_sure = self.attempt.deserted.exceeds(DOUBT, is_deserted, now);
        let latest = self.progress();
        // A frozen process can't report that it has been left out, but its reports fall behind.
        let is_occupied = self.attempt.roles.values().any(|role| match *role {
            Role::Member { progress } => progress >= latest || !is_sure,
            role => role == Role::Founder && !is_sure,
        });
        let (node, is_vacant) = (self.terms.node, is_deserted && !is_occupied);
        let has_said = std::mem::replace(&mut self.attempt.has_said_vacant, is_vacant);
        if is_vacant != has_said && !self.terms.is_guest {
            self.post(if is_vacant { Notice::Vacant { node } } else { Notice::Occupied { node } });
        }
    }

    fn clear(&mut self, first_node: Option<usize>) {
        let attempt = &mut self.attempt;
        // They were started for a job that was already dead.
        self.spare += attempt.roles.values().filter(|&&role| role == Role::Replacement).count();
        for Failure { rank, ending, .. } in attempt.unreplaced.drain(..) {
            self.actions.push(Action::Note(format!("rank {rank} failed: {ending}")));
        }
        (attempt.is_over, attempt.directory) = (true, None);
        self.forget_finding();
        if !self.is_halted {
            self.actions.push(Action::Clear { first_node });
        }
    }

    fn conclude(&mut self) {
        let Some(outcome) = self.agreement.outcome() else { return };
        match outcome {
            Outcome::Restart(nodes) if self.terms.node == 0 && !self.attempt.is_decided => {
                self.attempt.is_decided = true;
                self.actions.push(Action::Post(Message::Elastic(Notice::Restart { nodes })));
            }
            Outcome::Failure => {
                let note = "the job has no member, and no replacement is left to start it again";
                let gone = "the job has no member, and can't start again without node 0";
                let is_gone = self.agreement.missing().is_some();
                self.actions.push(Action::Note(if is_gone { gone } else { note }.into()));
                self.actions.push(Action::Abandon);
                self.is_halted = true;
            }
            Outcome::Restart(_) | Outcome::Success => {}
        }
    }

    fn restart(&mut self, nodes: &[usize]) {
        let cost = if self.spare > 0 {
            self.next_replacement()
        } else {
            "another node's replacement".into()
        };
        let place = match nodes.len() < self.terms.nodes {
            true => format!(" on {}", text::numbered("node", nodes)),
            false => String::new(),
        };
        let note = format!("the job has no member; starting it again{place} ({cost})");
        self.actions.extend([Action::Note(note), Action::Restart(nodes.to_vec())]);
        self.spare = self.spare.saturating_sub(1);
        self.attempt = Attempt::default();
        self.forget_finding();
    }

    /// Gives up if neither a member nor the other launchers have been heard from for too long.
    fn check_bearings(&mut self, now: Duration) {
        let Attempt { roles, finding, unreplaced, has_said_vacant, is_over, .. } = &self.attempt;
        let missing = if self.is_hub_away { Some(0) } else { self.agreement.missing() };
        let is_cut_off = missing.is_some() || self.terms.is_guest;
        let has_hope = roles.values().any(|it| matches!(it, Role::Founder | Role::Member { .. }));
        let (is_adrift, is_dead) = match finding {
            _ if *is_over => (is_cut_off, true),
            _ if !self.has_formed() => (is_cut_off && !(has_hope && unreplaced.is_empty()), false),
            Some(Finding::Deserted { is_attended }) => {
                (is_cut_off && *has_said_vacant, !is_attended)
            }
            Some(Finding::Alive(_)) => (false, false),
            _ => (!has_hope, false),
        };
        let timeout = self.terms.timeout;
        let is_late = self.attempt.adrift.exceeds(timeout, is_adrift, now);
        let is_sure = self.attempt.dead.exceeds(DOUBT, is_adrift && is_dead, now);
        if is_late || is_sure {
            let what = match is_dead {
                true => "the job has no member".to_owned(),
                false => format!("no member of the job has answered for {timeout:?}"),
            };
            let why = missing.map(|node| format!(", and it can't start again without node {node}"));
            self.actions.push(Action::GiveUp(what + &why.unwrap_or_default()));
            self.is_halted = true;
        }
    }

    /// Ends the processes that came too late or are frozen, once the members have exited.
    fn dismiss(&mut self, now: Duration) {
        let since = now - *self.attempt.finished_at.get_or_insert(now);
        let is_awaited = |role: &Role| match role {
            Role::Finisher => true,
            Role::Member { progress } if *progress < self.attempt.reported => since < GRACE,
            Role::Founder | Role::Member { .. } => since < DOUBT,
            Role::Replacement | Role::Outsider | Role::Former => false,
        };
        if !self.attempt.roles.values().any(is_awaited) {
            // A former member finds out and exits by itself, or else may be saving its results.
            self.actions.extend(self.attempt.roles.iter().map(|(&rank, &role)| match role {
                Role::Former => Action::KillIfFrozen(rank),
                _ => Action::Kill(rank),
            }));
            self.attempt.roles.retain(|_, role| *role == Role::Former);
        }
    }
}
