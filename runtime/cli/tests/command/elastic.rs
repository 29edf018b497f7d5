//! `--replace` and `--join`. Each test's ranks are that test, run again, and say what it dictates.

use std::net::{SocketAddr, TcpListener};
use std::process::{Command, exit};
use std::time::Duration;
use std::{env, fs, thread};

use rankwise_transport::contact::{ContactPoint, Directory, Key, Status, ask};
use rankwise_transport::net::HostPort;
use rankwise_transport::report::{Report, Reporter};
use rankwise_transport::store::{Store, TcpStore};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const SHOWN: [&str; 6] = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
    "RANKWISE_JOIN",
];
const LIMIT: Duration = Duration::from_secs(60);

/// In a rank, serves a contact point and obeys the files `PID-0`, `PID-1` and so on.
fn as_rank() {
    let Ok(invitation) = env::var("RANKWISE_LAUNCHER") else { return };
    let variable = |name| env::var(name).unwrap_or("-".into());
    let (reporter, pid) = (Reporter::new(&invitation).unwrap(), std::process::id());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let point = ContactPoint::serve(listener, Key::new(&variable(TOKEN), None)).unwrap();
    let master = HostPort::new(&variable("MASTER_ADDR"), variable("MASTER_PORT").parse().unwrap());
    let visits =
        TcpStore::connect(&master.unwrap(), LIMIT).unwrap().add(&variable("RANK"), 1).unwrap();
    println!("\nup {pid} {} {visits} {}", point.address(), SHOWN.map(variable).join(" "));
    let mut point = Some(point);
    for number in 0.. {
        let path = format!("{pid}-{number}");
        eventually("an order", || fs::exists(&path).unwrap());
        let order = fs::read_to_string(&path).unwrap();
        let announce = |status: Status| {
            point.iter().for_each(|it| it.publish(|published| *published = status.clone()));
            reporter.send(&Report::Elastic(status)).unwrap();
        };
        match Vec::from_iter(order.split(' '))[..] {
            ["running", progress, ref contacts @ ..] => announce(Status::Running(Directory {
                progress: progress.parse().unwrap(),
                contacts: contacts.iter().map(|contact| contact.parse().unwrap()).collect(),
                settings: String::new(),
            })),
            ["finished"] => announce(Status::Finished),
            ["unknown"] => announce(Status::Unknown),
            ["deaf"] => point = None,
            ["err"] => {
                let verdict = Report::Verdict { ranks: vec![0], account: "renumbered".into() };
                reporter.send(&verdict).unwrap();
                reporter.send(&Report::Unseen { source: 1, error: Some("old".into()) }).unwrap();
            }
            ["stopped", by] => {
                let (is_origin, account) = (by == "here", "a NaN".into());
                reporter.send(&Report::Stopped { is_origin, account }).unwrap();
                announce(Status::Finished);
            }
            ["spawn"] => {
                #[expect(clippy::zombie_processes)]
                let loader = Command::new("sleep").arg("900").spawn().unwrap();
                println!("pid {}", loader.id());
            }
            ["trap"] => {
                let mut signals = signal_hook::iterator::Signals::new([libc::SIGTERM]).unwrap();
                thread::spawn(move || signals.forever().for_each(|_| println!("got notice")));
            }
            ["exit", code] => exit(code.parse().unwrap()),
            _ => panic!("{order}"),
        }
        fs::write(path + "-done", "").unwrap();
    }
}

struct Rank<'a> {
    node: &'a Running,
    pid: Pid,
    contact: SocketAddr,
    /// How many processes of its rank have used its store, and then [`SHOWN`].
    facts: Vec<String>,
}

impl Rank<'_> {
    fn tell(&self, order: &str) {
        let mut names = (0..).map(|number| format!("{}-{number}", self.pid));
        let name = names.find(|name| !self.node.path(name).exists()).unwrap();
        fs::write(self.node.path("draft"), order).unwrap();
        fs::rename(self.node.path("draft"), self.node.path(&name)).unwrap();
        eventually(order, || {
            self.node.path(&format!("{name}-done")).exists() || all_gone(&[self.pid])
        });
    }

    fn kill(&self) {
        kill_process(self.pid, Signal::KILL).unwrap();
    }

    /// Its visits to the store, `RANK`, `LOCAL_RANK`, `WORLD_SIZE` and the number of restarts.
    fn place(&self) -> String {
        self.facts[..5].join(" ")
    }

    fn launcher(&self) -> Option<SocketAddr> {
        self.facts[6].parse().ok()
    }
}

/// The `N` latest processes, by rank, that have started as `founders` after `restarts`, or else
/// as newcomers.
fn ranks<const N: usize>(node: &Running, restarts: usize, are_founders: bool) -> [Rank<'_>; N] {
    let find = || {
        let output = node.read("stdout");
        let lines = output
            .split_inclusive('\n')
            .filter_map(|it| it.split_once("] up ")?.1.strip_suffix('\n'));
        let ranks = lines.map(|line| {
            let mut words = line.split(' ');
            let pid = Pid::from_raw(words.next().unwrap().parse().unwrap()).unwrap();
            let contact = words.next().unwrap().parse().unwrap();
            Rank { node, pid, contact, facts: words.map(str::to_owned).collect() }
        });
        let is_wanted = |it: &Rank| {
            it.facts[4] == restarts.to_string() && it.launcher().is_none() == are_founders
        };
        Vec::from_iter(ranks.filter(is_wanted))
    };
    eventually("ranks to start", || find().len() >= N);
    let mut found = find();
    found.sort_by_key(|rank| rank.facts[1].clone());
    found.try_into().ok().unwrap()
}

fn founders<const N: usize>(node: &Running, restarts: usize) -> [Rank<'_>; N] {
    ranks(node, restarts, true)
}

fn newcomers<const N: usize>(node: &Running) -> [Rank<'_>; N] {
    ranks(node, 0, false)
}

fn form(progress: u64, members: &[&Rank]) {
    let contacts = Vec::from_iter(members.iter().map(|member| member.contact.to_string()));
    members.iter().for_each(|it| it.tell(&format!("running {progress} {}", contacts.join(" "))));
}

fn end(members: &[&Rank]) {
    for order in ["finished", "exit 0"] {
        members.iter().for_each(|member| member.tell(order));
    }
}

fn await_members(launcher: SocketAddr, members: &[&Rank]) {
    let contacts = Vec::from_iter(members.iter().map(|member| member.contact));
    eventually("the directory", || {
        let status = ask(launcher, &Key::new(&token(), None), None, LIMIT).unwrap().status;
        matches!(status, Status::Running(directory) if directory.contacts == contacts)
    });
}

#[test]
fn a_failed_rank_is_replaced_and_its_errors_die_with_it() {
    as_rank();
    let node = Running::start(&mut launcher("-n 3 --replace 1"));
    let [zero, one, two] = founders(&node, 0);
    form(0, &[&zero, &one, &two]);
    one.tell("spawn");
    one.tell("err");
    let loader = node.pids(1);
    one.kill();
    let [new] = newcomers(&node);
    assert_eq!(new.place(), "1 1 1 3 0");
    assert!(new.launcher().unwrap().ip().is_loopback());
    eventually("its child to go", || all_gone(&loader));
    two.tell("exit 3");
    node.wait_for("stderr", "no replacement", 1);
    form(1, &[&zero, &new]);
    end(&[&zero, &new]);
    assert_eq!(
        node.finish().exits(0).stderr,
        "rankwise: rank 1 failed: killed by SIGKILL; starting a new process (replacement 1 of 1)\n\
         rankwise: rank 2 failed: exited with status 3; no replacement is left\n"
    );
}

#[test]
fn frozen_and_late_processes_are_ended_quietly() {
    as_rank();
    let node = Running::start(&mut launcher("-n 3 --replace 1"));
    let [zero, one, two] = founders(&node, 0);
    form(0, &[&zero, &one, &two]);
    kill_process(one.pid, Signal::STOP).unwrap();
    two.kill();
    let [late] = newcomers(&node);
    form(1, &[&zero]);
    end(&[&zero]);
    let pids = [one.pid, late.pid];
    assert_eq!(node.finish().exits(0).stderr.lines().count(), 1);
    assert!(all_gone(&pids));
}

#[test]
fn a_rank_whose_loop_ended_early_may_finish_its_program() {
    as_rank();
    let node = Running::start(&mut launcher("-n 3 --replace 0"));
    let [early, frozen, last] = founders(&node, 0);
    form(0, &[&early, &frozen, &last]);
    [&early, &frozen].iter().for_each(|rank| rank.tell("unknown"));
    kill_process(frozen.pid, Signal::STOP).unwrap();
    end(&[&last]);
    eventually("the frozen rank to go", || all_gone(&[frozen.pid]));
    early.tell("spawn");
    let child = node.pids(1);
    kill_process(child[0], Signal::KILL).unwrap();
    early.tell("exit 0");
    node.finish().exits(0);
}

#[test]
fn a_member_that_fails_after_the_end_fails_the_job() {
    as_rank();
    let node = Running::start(&mut launcher("-n 2 --replace 5"));
    let [zero, one] = founders(&node, 0);
    form(0, &[&zero, &one]);
    [&zero, &one].iter().for_each(|rank| rank.tell("finished"));
    one.tell("err");
    one.tell("exit 7");
    let done = node.finish().exits(7).complains("rank 1 failed first: exited with status 7");
    assert!(!done.stderr.contains("renumbered") && !done.stderr.contains("new process"));
}

#[test]
fn a_job_that_a_watch_has_stopped_blames_no_bystander() {
    as_rank();
    let node = Running::start(&mut launcher("-n 2 --replace 5"));
    let [zero, one] = founders(&node, 0);
    form(0, &[&zero, &one]);
    one.tell("stopped here");
    zero.tell("stopped elsewhere");
    zero.tell("exit 1");
    let done = node.finish().exits(1).complains("the group's verdict: a NaN (rank 1 is on ");
    assert!(!done.stderr.contains("failed first"), "{done:?}");
}

#[test]
fn a_job_with_no_member_starts_again_with_a_new_store() {
    as_rank();
    let node = Running::start(launcher("-n 2 --replace 1").env("RANKWISE_JOIN", "127.0.0.1:1"));
    let first: [_; 2] = founders(&node, 0);
    form(9, &first.each_ref());
    first.iter().for_each(Rank::kill);
    let second: [_; 2] = founders(&node, 1);
    assert_eq!(second.each_ref().map(Rank::place), ["1 0 0 2 1", "1 1 1 2 1"]);
    assert_ne!(first[0].facts[5], second[0].facts[5]);
    form(0, &second.each_ref());
    second.iter().for_each(Rank::kill);
    node.finish().exits(137).complains("starting it again (replacement 1 of 1)");
}

#[test]
fn a_program_that_is_not_elastic_is_restarted_whole() {
    let script = "echo $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS; \
                  exit $((RANK == 1 && TORCHELASTIC_RESTART_COUNT < 2 ? 5 : 0))";
    finish(&mut run_script("-n 2 --replace 3", script)).exits(0).prints("[0] 2/3");
    let done = finish(&mut run_script("-n 2 --replace 1", script)).exits(5).prints("[1] 1/1");
    assert!(done.stderr.lines().last().unwrap().contains("rank 1 failed first"), "{done:?}");
    finish(&mut run_script("-n 2 --replace 0", script)).exits(5);
    finish(&mut rankwise("run -n 2 --replace 9 -- ./missing")).exits(127);
}

#[test]
fn nodes_restart_together() {
    as_rank();
    let port = Port::reserve();
    let [(zero, _), (one, _)] = two_nodes(&port, "-n 1 --replace 2");
    let pair = |restarts| [&zero, &one].map(|node| founders(node, restarts)).map(|[rank]| rank);
    pair(0)[1].kill();
    let second = pair(1);
    form(0, &second.each_ref());
    second.iter().for_each(Rank::kill);
    let third = pair(2);
    assert_eq!(third.each_ref().map(Rank::place), ["1 0 0 2 2", "1 1 0 2 2"]);
    form(0, &third.each_ref());
    end(&third.each_ref());
    zero.finish().exits(0);
    one.finish().exits(0);
}

#[test]
fn the_job_outlives_node_0_and_a_node_with_no_rank_follows_it() {
    as_rank();
    let port = Port::reserve();
    let [(zero, _), (one, at_one)] = two_nodes(&port, "-n 1 --replace 1");
    let ([a], [b]) = (founders(&zero, 0), founders(&one, 0));
    form(0, &[&a, &b]);
    zero.signal(Signal::KILL);
    eventually("node 0 to go", || all_gone(&[a.pid]));

    let (guest, at_guest) = shared(&format!("-n 1 --join {at_one}"));
    let [c] = newcomers(&guest);
    assert_eq!(c.launcher(), Some(at_guest));
    form(1, &[&b, &c]);
    b.kill();
    let [d] = newcomers(&one);
    assert_eq!(d.launcher(), Some(at_one));
    d.kill();
    form(2, &[&c]);
    await_members(at_one, &[&c]);
    c.tell("finished");
    one.finish().exits(0);

    let mut late = launcher(&format!("-n 1 --join {at_guest}"));
    assert_eq!(finish(late.env(TOKEN, token())).exits(0).complains("already finished").stdout, "");
    finish(late.env(TOKEN, "wrong")).exits(2).complains("another RANKWISE_TOKEN");
    c.tell("exit 0");
    guest.finish().exits(0);
}

#[test]
fn a_launcher_learns_the_end_from_one_that_joined() {
    as_rank();
    let port = Port::reserve();
    let [(zero, at_zero), (one, _)] = two_nodes(&port, "-n 1 --replace 0");
    let ([a], [b]) = (founders(&zero, 0), founders(&one, 0));
    form(0, &[&a, &b]);
    let (guest, _) = shared(&format!("-n 2 --join {at_zero}"));
    let [c, d] = newcomers(&guest);
    form(1, &[&a, &b, &c]);
    [&a, &b].into_iter().for_each(Rank::kill);
    form(2, &[&c]);
    await_members(at_zero, &[&c]);
    // From here on only the guest's launcher has the news.
    kill_process(c.pid, Signal::STOP).unwrap();
    d.tell(&format!("running 3 {} {}", c.contact, d.contact));
    await_members(at_zero, &[&c, &d]);
    d.tell("deaf");
    d.tell("finished");
    zero.finish().exits(0);
    one.finish().exits(0);
    c.kill();
    d.tell("exit 0");
    guest.finish().exits(0);
}

#[test]
fn sigterm_lets_one_node_s_ranks_leave() {
    as_rank();
    let port = Port::reserve();
    let [(zero, _), (one, _)] = two_nodes(&port, "-n 1 --replace 1");
    let ([a], [b]) = (founders(&zero, 0), founders(&one, 0));
    form(0, &[&a, &b]);
    b.tell("trap");
    b.tell("spawn");
    let loader = one.pids(1);
    one.signal(Signal::TERM);
    one.wait_for("stdout", "got notice", 1);
    zero.wait_for("stderr", "is leaving: got SIGTERM", 1);
    assert!(!all_gone(&loader) && !all_gone(&[a.pid]));
    b.tell("exit 143");
    assert!(!one.finish().exits(143).stderr.contains("new process"));
    assert!(all_gone(&loader));

    // A node that has said goodbye doesn't stand in the way of a restart.
    a.kill();
    let [alone] = founders(&zero, 1);
    assert_eq!(alone.place(), "1 0 0 1 1");
    form(0, &[&alone]);
    zero.signal(Signal::INT);
    zero.finish().exits(130);
}

#[test]
fn a_launcher_that_was_silent_is_taken_back() {
    as_rank();
    let port = Port::reserve();
    let [(zero, _), (one, _)] = two_nodes(&port, "-n 1 --replace 1");
    let ([a], [b]) = (founders(&zero, 0), founders(&one, 0));
    form(0, &[&a, &b]);
    let supervisor = supervisor_of(b.pid);
    kill_process(supervisor, Signal::STOP).unwrap();
    zero.wait_for("stderr", "has stopped answering", 1);
    kill_process(supervisor, Signal::CONT).unwrap();
    zero.wait_for("stderr", "answers again", 1);
    [&a, &b].into_iter().for_each(Rank::kill);
    let ([a], [b]) = (founders(&zero, 1), founders(&one, 1));
    form(0, &[&a, &b]);
    end(&[&a, &b]);
    zero.finish().exits(0);
    one.finish().exits(0);
}

#[test]
fn mistakes_are_named() {
    let port = Port::reserve();
    let join = format!("-n 1 --join 127.0.0.1:{}", port.number);
    finish(&mut run_script(&join, "")).exits(2).complains("needs the running job's RANKWISE_TOKEN");
    finish(run_script(&join, "").env(TOKEN, token())).exits(2).complains("no launcher answers");
    finish(&mut run_script(&format!("{join} --nnodes 2"), "")).exits(2);
    finish(&mut run_script("-n 1 --contact-port 0", "")).exits(2).complains("needs --replace");

    let nodes = [(0, "--replace 1 --contact-port 0"), (1, "")].map(|(node, more)| {
        let options = format!("-n 1 {} {more}", port.node(node, 2));
        Running::start(run_script(&options, "").env(TOKEN, token()))
    });
    nodes.into_iter().for_each(|node| drop(node.finish().exits(1).complains("has --replace")));
}
