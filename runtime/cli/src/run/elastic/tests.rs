//! The policy and the agreement, on nodes that share a log and a clock.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwise_transport::contact::{Directory, Status};

use super::policy::{Action, Policy, Terms};
use crate::run::blame::{Ending, Evidence, Failure};
use crate::run::event::{Finding, Message, Notice};

const TIMEOUT: u64 = 600;
const DESERTED: Finding = Finding::Deserted { is_attended: false };

struct Node {
    policy: Policy,
    running: BTreeSet<usize>,
    /// What it has done since a test last looked.
    deeds: Vec<String>,
    unsent: Vec<Message>,
    heard: usize,
    is_cut_off: bool,
    is_done: bool,
}

/// Each node has ranks 0 and 1.
struct Job {
    nodes: Vec<Node>,
    log: Vec<Message>,
    now: Duration,
}

fn directory(progress: u64) -> Directory {
    Directory { progress, contacts: Vec::new(), settings: String::new() }
}

impl Job {
    fn start(replacements: &[usize], is_guest: bool) -> Self {
        let node = |(node, &spare)| {
            let (nodes, timeout) = (replacements.len(), Duration::from_secs(TIMEOUT));
            let mut policy =
                Policy::new(Terms { node, nodes, replacements: spare, is_guest, timeout });
            policy.begin(&[0, 1]);
            let (deeds, unsent, heard, is_cut_off, is_done) = Default::default();
            Node { policy, running: [0, 1].into(), deeds, unsent, heard, is_cut_off, is_done }
        };
        let nodes = replacements.iter().enumerate().map(node).collect();
        Self { nodes, log: Vec::new(), now: Duration::ZERO }
    }

    fn formed(replacements: &[usize]) -> Self {
        let mut job = Self::start(replacements, false);
        job.form();
        job
    }

    fn form(&mut self) {
        for node in 0..self.nodes.len() {
            [0, 1]
                .into_iter()
                .for_each(|rank| self.report(node, rank, Status::Running(directory(0))));
        }
    }

    fn report(&mut self, node: usize, rank: usize, status: Status) {
        self.nodes[node].policy.report(rank, status);
        self.wait(0);
    }

    fn exit(&mut self, node: usize, rank: usize, code: u8) {
        let Node { policy, running, .. } = &mut self.nodes[node];
        assert!(running.remove(&rank));
        let ending = Ending::Exited(code);
        let failure = Failure { rank, host: "h".into(), pid: 7, ending, is_suspect: true };
        policy.reaped(
            Vec::from_iter((code > 0).then_some(failure)),
            &Vec::from_iter(running.clone()),
        );
        self.wait(0);
    }

    fn lose_ranks(&mut self, node: usize) {
        [0, 1].into_iter().for_each(|rank| self.exit(node, rank, 9));
    }

    fn find(&mut self, node: usize, finding: Finding) {
        let policy = &mut self.nodes[node].policy;
        policy.surveyed(policy.generation(), finding);
        self.wait(0);
    }

    fn cut_off(&mut self, node: usize, is_cut_off: bool) {
        self.nodes[node].is_cut_off = is_cut_off;
        self.nodes[node].policy.set_hub_away(is_cut_off);
        let back = Message::Elastic(Notice::Present { node, ip: [127, 0, 0, 1].into() });
        self.log.push(if is_cut_off { Message::Lost { node } } else { back });
        self.wait(0);
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        for _ in 0..8 {
            for (number, node) in self.nodes.iter_mut().enumerate() {
                node.turn(number, &mut self.log, self.now);
            }
        }
    }

    #[track_caller]
    fn did(&mut self, deeds: &[&str]) {
        let done = self.nodes.iter_mut().map(|node| std::mem::take(&mut node.deeds).join(", "));
        assert_eq!(Vec::from_iter(done), deeds);
    }

    fn settled(&self) -> Vec<bool> {
        self.nodes.iter().map(|node| node.is_done && node.policy.is_settled()).collect()
    }

    fn failures_told(&self) -> usize {
        let count = |message: &Message| match message {
            Message::Done { evidence, .. } => evidence.failures.len(),
            _ => 0,
        };
        self.log.iter().map(count).sum()
    }
}

impl Node {
    /// What the supervisor does, with processes that end as soon as they are told to.
    fn turn(&mut self, node: usize, log: &mut Vec<Message>, now: Duration) {
        if !self.is_cut_off {
            log.append(&mut self.unsent);
            let news = &log[std::mem::replace(&mut self.heard, log.len())..];
            news.iter().for_each(|message| self.policy.hear(message));
        }
        for action in self.policy.decide(now) {
            match action {
                Action::Post(message) => self.unsent.push(message),
                Action::Kill(rank) => {
                    self.running.remove(&rank);
                    self.deeds.push(format!("kill {rank}"));
                }
                Action::StartNewcomer(rank) => {
                    self.running.insert(rank);
                    self.deeds.push(format!("new {rank}"));
                }
                Action::Clear { .. } => self.running.clear(),
                Action::Restart(nodes) => {
                    (self.running, self.is_done) = ([0, 1].into(), false);
                    self.policy.begin(&[0, 1]);
                    self.deeds.push(format!("restart {nodes:?}"));
                }
                Action::Abandon => self.deeds.push("abandon".into()),
                Action::GiveUp(_) => self.deeds.push("give up".into()),
                Action::Note(_) | Action::Sweep(_) | Action::KillIfFrozen(_) => {}
            }
        }
        self.policy.reaped(Vec::new(), &Vec::from_iter(self.running.clone()));
        if self.running.is_empty() && !self.policy.is_waiting() && !self.is_done {
            let (standby, failures) = self.policy.done();
            let evidence = Evidence { failures, ..Evidence::default() };
            self.unsent.extend(standby.into_iter().chain([Message::Done { node, evidence }]));
            self.is_done = true;
        }
    }
}

#[test]
fn replacements_run_out_and_the_job_still_succeeds() {
    let mut job = Job::formed(&[1]);
    job.exit(0, 1, 9);
    job.find(0, DESERTED);
    job.exit(0, 1, 9);
    job.did(&["new 1"]);
    job.report(0, 0, Status::Finished);
    job.exit(0, 0, 0);
    job.did(&[""]);
    assert_eq!((job.settled(), job.failures_told()), (vec![true], 0));
}

#[test]
fn losing_every_rank_costs_one_replacement() {
    let mut job = Job::formed(&[2]);
    for sequel in ["new 0, new 1, restart [0]", "new 0, restart [0]", "abandon"] {
        job.form();
        job.lose_ranks(0);
        job.find(0, DESERTED);
        job.did(&[sequel]);
        assert_eq!(job.nodes[0].policy.status(), Status::Unknown);
    }
    assert_eq!(job.settled(), [true]);
}

#[test]
fn a_failure_before_the_job_forms_restarts_it_on_any_node_s_replacement() {
    let mut job = Job::start(&[0, 1], false);
    job.exit(0, 1, 1);
    job.did(&["restart [0, 1]"; 2]);
    job.exit(1, 0, 1);
    job.did(&["abandon"; 2]);
}

#[test]
fn a_founder_is_replaced_if_the_log_says_first_that_the_job_formed() {
    let mut job = Job::start(&[1, 1], false);
    job.cut_off(1, true);
    job.exit(1, 0, 9);
    job.report(0, 0, Status::Running(directory(0)));
    job.did(&["", ""]);
    job.cut_off(1, false);
    job.did(&["", "new 0"]);
}

#[test]
fn ranks_that_all_exit_cleanly_are_a_success_without_saying_so() {
    for mut job in [Job::start(&[1, 1], false), Job::formed(&[1, 1])] {
        for node in [0, 1] {
            assert_eq!(job.settled(), [false; 2]);
            [0, 1].into_iter().for_each(|rank| job.exit(node, rank, 0));
            job.find(node, DESERTED);
        }
        job.did(&["", ""]);
        assert_eq!(job.settled(), [true; 2]);
    }
}

#[test]
fn nothing_restarts_until_every_node_has_found_no_member() {
    let mut job = Job::formed(&[0, 1]);
    job.lose_ranks(0);
    job.find(0, DESERTED);
    job.find(0, Finding::Alive(directory(5)));
    job.lose_ranks(1);
    job.find(1, DESERTED);
    job.find(0, Finding::Unsure);
    job.did(&["", "new 0"]);
    job.find(0, DESERTED);
    job.did(&["restart [0, 1]"; 2]);
}

#[test]
fn a_finding_from_before_the_last_change_is_ignored() {
    let mut job = Job::formed(&[0]);
    let generation = job.nodes[0].policy.generation();
    job.lose_ranks(0);
    job.nodes[0].policy.surveyed(generation, DESERTED);
    job.wait(60);
    job.did(&[""]);
}

#[test]
fn both_sides_of_a_partition_give_up_rather_than_restart() {
    for (finding, patience) in [(DESERTED, 10), (Finding::Unsure, TIMEOUT)] {
        let mut job = Job::formed(&[5, 5]);
        job.cut_off(1, true);
        for node in [0, 1] {
            job.lose_ranks(node);
            job.find(node, finding.clone());
        }
        job.wait(patience - 1);
        job.did(&["new 0, new 1"; 2]);
        job.wait(1);
        job.did(&["give up"; 2]);
    }
}

#[test]
fn a_node_that_comes_back_takes_part_in_a_restart() {
    let mut job = Job::formed(&[1, 0]);
    job.cut_off(1, true);
    job.wait(10 * TIMEOUT);
    job.cut_off(1, false);
    for node in [0, 1] {
        job.lose_ranks(node);
        job.find(node, DESERTED);
    }
    job.did(&["new 0, restart [0, 1]", "restart [0, 1]"]);
}

#[test]
fn the_job_restarts_without_a_node_that_left_unless_it_is_node_0() {
    for (leaver, deeds) in [(1, ["new 0, restart [0]", ""]), (0, ["", "new 0, abandon"])] {
        let mut job = Job::formed(&[1, 1]);
        job.nodes[leaver].policy.halt();
        job.log.push(Message::Stop { node: leaver, reason: String::new() });
        job.lose_ranks(leaver);
        job.log.push(Message::Elastic(Notice::Left { node: leaver }));
        job.lose_ranks(1 - leaver);
        job.find(1 - leaver, DESERTED);
        job.did(&deeds);
    }
}

#[test]
fn a_frozen_rank_that_was_left_out_keeps_no_dead_job_alive() {
    let mut job = Job::formed(&[1]);
    job.report(0, 0, Status::Running(directory(7)));
    job.exit(0, 0, 9);
    job.find(0, DESERTED);
    job.wait(9);
    job.did(&["new 0"]);
    job.wait(1);
    job.did(&["restart [0]"]);
}

#[test]
fn a_suspended_job_is_waited_for() {
    let mut job = Job::formed(&[1]);
    job.find(0, Finding::Alive(directory(7)));
    job.find(0, Finding::Unsure);
    job.wait(10 * TIMEOUT);
    job.did(&[""]);
}

#[test]
fn after_the_end_only_a_member_can_fail() {
    let mut job = Job::formed(&[3, 3]);
    job.report(1, 0, Status::Unknown);
    job.report(0, 0, Status::Finished);
    job.report(1, 1, Status::Finished);
    job.exit(1, 0, 1);
    job.exit(1, 1, 1);
    job.exit(0, 0, 0);
    job.wait(9);
    job.did(&["", ""]);
    job.wait(1);
    job.did(&["kill 1", ""]);
    assert_eq!((job.settled(), job.failures_told()), (vec![true; 2], 1));
}

#[test]
fn a_guest_follows_a_restart_and_never_founds_the_job() {
    let mut job = Job::start(&[1], true);
    job.form();
    job.find(0, Finding::Alive(directory(50)));
    job.lose_ranks(0);
    job.find(0, Finding::Deserted { is_attended: true });
    job.wait(60);
    job.find(0, Finding::Alive(directory(3)));
    assert_eq!(job.nodes[0].policy.status(), Status::Running(directory(3)));
    job.did(&["new 0"]);
    job.find(0, DESERTED);
    job.wait(10);
    job.did(&["give up"]);
}

#[test]
fn a_second_job_is_the_rest_of_the_program() {
    let mut job = Job::formed(&[1]);
    for status in [Status::Finished, Status::Running(directory(0))] {
        [0, 1].into_iter().for_each(|rank| job.report(0, rank, status.clone()));
    }
    job.wait(60);
    assert_eq!(job.nodes[0].running.len(), 2);
}

#[test]
fn a_member_has_time_to_report_however_old_the_last_finding_is() {
    let mut job = Job::formed(&[1]);
    let survey = |job: &mut Job| {
        let policy = &mut job.nodes[0].policy;
        policy.surveyed(policy.generation(), DESERTED);
    };
    survey(&mut job);
    job.wait(60);
    let policy = &mut job.nodes[0].policy;
    policy.report(0, Status::Running(directory(5)));
    policy.reaped(Vec::new(), &[1]);
    job.nodes[0].running.remove(&0);
    survey(&mut job);
    job.wait(1);
    assert!(job.nodes[0].running.contains(&1));
}
