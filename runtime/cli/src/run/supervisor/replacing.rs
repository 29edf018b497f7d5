//! Feeds the policy of an elastic job, and does what it says.

use std::time::Duration;

use rankwise_transport::net::HostPort;
use rustix::process::{Pid, Signal};

use super::{Cause, Supervisor};
use crate::exit::{self, FAILURE};
use crate::run::blame::Failure;
use crate::run::elastic::{Action, Policy};
use crate::run::event::{Event, Message, Notice};
use crate::run::job::CONTACT_PORT;
use crate::run::ranks::kill_group;
use crate::run::shutdown::{GRACE, Phase, Shutdown};
use crate::run::{awake, guard};

/// How often the policy gets to look at its clocks.
pub(super) const TICK: Duration = Duration::from_millis(250);
/// How long a launcher answers that the job has finished. Every survey comes round sooner.
const LINGER: Duration = Duration::from_secs(3);

impl Supervisor {
    /// `None` in an ordinary job, and until the ranks have been started.
    pub(super) fn policy(&mut self) -> Option<&mut Policy> {
        Some(&mut self.elastic.as_mut().filter(|_| self.placement.is_some())?.policy)
    }

    pub(super) fn say_how_to_join(&self) {
        let Some(elastic) = self.elastic.as_ref().filter(|it| it.is_shared()) else { return };
        let is_master = self.job.node == 0 && self.job.join.is_none();
        let host = if is_master { self.job.master.host() } else { &self.me.host };
        if let (false, Ok(place)) =
            (elastic.address().ip().is_loopback(), HostPort::new(host, elastic.address().port()))
        {
            let place =
                if place.port() == CONTACT_PORT { host.to_owned() } else { place.to_string() };
            self.relay.note(format!(
                "to add a node, run with the same RANKWISE_TOKEN: rankwise run -n N --join {place} \
                 -- PROGRAM"
            ));
        }
    }

    /// Says whether that is all there is to do about the message.
    pub(super) fn hear_elastic(&mut self, message: &Message) -> bool {
        if let (Message::Elastic(Notice::Present { node, ip }), Some(elastic)) =
            (message, &self.elastic)
            && *node != self.job.node
            && let Some(port) = self.roster.contact_port(*node)
        {
            // The hub sees its own host at whatever address that host calls it by.
            let is_at_hub = *node == 0 || ip.is_loopback();
            let host = if is_at_hub { self.job.master.host().to_owned() } else { ip.to_string() };
            HostPort::new(&host, port).into_iter().for_each(|launcher| elastic.meet(launcher));
        }
        if let Message::Elastic(Notice::Present { node, .. }) = message
            && self.silent.remove(node)
        {
            self.relay.note(format!("{} answers again", self.roster.name(*node)));
        }
        let here = self.job.node;
        let Some(policy) = self.policy() else { return false };
        policy.hear(message);
        match *message {
            Message::Stop { node, ref reason } if node != here && !policy.is_stopped() => {
                self.relay.note(format!("{} is leaving: {reason}", self.roster.name(node)));
            }
            Message::Lost { node } if node == here => {}
            Message::Lost { node } => {
                self.silent.insert(node);
                self.relay.note(format!("{} has stopped answering", self.roster.name(node)));
            }
            _ => return false,
        }
        true
    }

    /// Takes the place of ending the job for the ranks that have failed.
    pub(super) fn tend_elastic(&mut self, mut failures: Vec<Failure>) {
        let is_stopping = self.shutdown.phase() >= Phase::Asked;
        // After reaping, so that the last words of those ranks are in.
        self.reports.read(is_stopping);
        failures
            .extend(self.ranks.take_unaware(&self.reports).into_iter().filter(|_| !is_stopping));
        let Some(elastic) = &mut self.elastic else { return };
        for (rank, status) in self.reports.take_statuses() {
            elastic.policy.report(rank, status);
            self.ranks.forget_first_failure();
        }
        elastic.policy.reaped(failures, &self.ranks.running());
        elastic.publish();
        for action in elastic.policy.decide(awake::now()) {
            self.act(action);
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Note(text) => self.relay.note(text),
            Action::Post(message) => {
                // The hub may be out of reach.
                if let Message::Failing { .. } = message {
                    self.begin_grace();
                }
                self.bus.post(message);
            }
            Action::Kill(rank) => self.ranks.kill(rank),
            Action::KillIfFrozen(rank) => self.ranks.kill_if_frozen(rank),
            Action::Sweep(pid) => Pid::from_raw(pid).into_iter().for_each(kill_group),
            Action::StartNewcomer(rank) => {
                self.reports.forget(Some(rank));
                if let Err(error) = self.spawn(&[rank], true) {
                    self.relay
                        .note(format!("cannot start {}: {error}", self.job.program.display()));
                }
            }
            Action::Clear { first_node } => {
                self.cause = self.cause.or(first_node.map(|node| Cause::RankFailed { node }));
                self.ranks.note_first_failure();
                // Founders may have errors to print, but newcomers only wait.
                let grace = if first_node.is_some() { GRACE } else { Duration::ZERO };
                self.shutdown.advance(Phase::Grace, Some(grace));
            }
            Action::Restart(nodes) => self.restart(&nodes),
            Action::Abandon => _ = self.cause.get_or_insert(Cause::NoMember),
            Action::GiveUp(reason) => {
                self.is_alone = true;
                self.stop(reason, FAILURE, Signal::TERM);
            }
        }
    }

    fn restart(&mut self, nodes: &[usize]) {
        self.roster.restart(nodes);
        self.reports.forget(None);
        self.ranks.forget_first_failure();
        self.evidence.clear();
        (self.cause, self.shutdown) = (None, Shutdown::new());
        match self.bus.renew_store() {
            Ok(()) => self.start_ranks(),
            Err(error) => self.stop_everywhere(format!("{error:#}"), FAILURE, Signal::TERM),
        }
    }

    pub(super) fn track_hub(&mut self, is_away: bool) {
        let Some(elastic) = &mut self.elastic else { return };
        elastic.policy.set_hub_away(is_away);
        if std::mem::replace(&mut self.is_hub_away, is_away) != is_away {
            let change = if is_away { "has stopped answering" } else { "answers again" };
            self.relay.note(format!("{} {change}", self.roster.name(0)));
        }
    }

    /// Lets this node's ranks finish their step and leave. Says whether that is what SIGTERM means.
    pub(super) fn give_notice(&mut self) -> bool {
        if !self.policy().is_some_and(|policy| policy.has_ever_formed())
            || self.is_hurried
            || !self.shutdown.advance(Phase::Asked, Some(self.job.notice))
        {
            return false;
        }
        self.ranks.signal_ranks_only(Signal::TERM);
        self.ranks.signal(Signal::CONT);
        self.is_on_notice = true;
        let reason = "got SIGTERM; this node's ranks leave at the end of their step";
        self.hurry(reason.into(), exit::of_signal(libc::SIGTERM), Signal::TERM);
        true
    }

    /// Another signal has come, which doesn't wait for the step's end.
    pub(super) fn end_notice(&mut self, signal: Signal) {
        if std::mem::take(&mut self.is_on_notice) {
            self.ranks.signal(signal);
            self.shutdown.end_within(self.job.kill_after);
        }
    }

    /// Stays for the launchers that have no member to tell them of the end.
    pub(super) fn linger(&mut self) {
        let is_needed =
            self.elastic.as_ref().is_some_and(|it| it.is_shared() && it.policy.is_finished());
        if !is_needed || self.is_hurried {
            return;
        }
        let end = awake::now() + LINGER;
        loop {
            match self.next_event(Some(end.saturating_sub(awake::now()))) {
                None | Some(Event::GuardDied) => return,
                Some(Event::Signal { number, .. }) if guard::FATAL.contains(&number) => return,
                Some(_) => {}
            }
        }
    }
}
