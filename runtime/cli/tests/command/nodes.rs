//! Jobs of several launchers, all on loopback.

use std::io::{self, Write};
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rankwise_harness::Relay;
use rankwise_transport::net::HostPort;
use rankwise_transport::store::{Store, TcpStore};
use rustix::process::{Signal, kill_process};

use crate::support::*;

const SLEEP: &str = "echo pid $$; exec sleep 900";

const AWAIT_GO: &str = "echo pid $$; until [ -e go ]; do sleep 0.02; done";

fn node(options: String, ranks: usize, script: &str) -> Command {
    let mut command = run_script(&format!("{options} -n {ranks}"), script);
    command.env(TOKEN, "secret");
    command
}

fn start(options: String, ranks: usize, script: &str) -> Running {
    Running::start(&mut node(options, ranks, script))
}

fn finish_well(nodes: impl IntoIterator<Item = Running>) {
    let nodes = Vec::from_iter(nodes);
    nodes.iter().for_each(|node| node.touch("go"));
    nodes.into_iter().for_each(|node| drop(node.finish().exits(0)));
}

fn store_at(port: &Port) -> TcpStore {
    let address = HostPort::new("127.0.0.1", port.number).unwrap();
    TcpStore::connect(&address, Duration::from_secs(60)).unwrap()
}

#[test]
fn nodes_start_in_any_order_with_any_number_of_ranks() {
    let port = Port::reserve();
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK";
    let nodes = [(2, 2), (1, 1), (0, 3)].map(|(node, ranks)| {
        let launcher = start(port.node(node, 3), ranks, script);
        launcher.wait_for("stderr", "meeting the others", 1);
        launcher
    });
    let [two, one, zero] = nodes.map(|node| node.finish().exits(0));
    assert_eq!(zero.sorted_lines(), ["[0] 0/6 0/3 0", "[1] 1/6 1/3 0", "[2] 2/6 2/3 0"]);
    assert_eq!(one.sorted_lines(), ["[3] 3/6 0/1 1"]);
    assert_eq!(two.sorted_lines(), ["[4] 4/6 0/2 2", "[5] 5/6 1/2 2"]);
}

#[test]
fn node_0_keeps_the_store_until_the_others_are_done() {
    let port = Port::reserve();
    let zero = start(port.node(0, 2), 1, "echo pid $$");
    let one = start(port.node(1, 2), 1, "until [ -e go ]; do sleep 0.02; done");
    let pids = zero.pids(1);
    eventually("rank 0 to end", || all_gone(&pids));
    thread::sleep(Duration::from_secs(1));
    assert_eq!(store_at(&port).add("still there", 1).unwrap(), 1);
    one.touch("go");
    one.finish().exits(0);
    zero.finish().exits(0);
}

#[test]
fn jobs_can_follow_each_other_on_one_port() {
    let port = Port::reserve();
    let nodes = [0, 1, 2].map(|node| {
        let options = port.node(node, 3);
        let script =
            format!(r#"for i in 1 2 3 4; do "$0" run {options} -n 1 echo $i || exit; done"#);
        Running::start(shell(&script).env(TOKEN, "secret"))
    });
    for node in nodes {
        assert_eq!(node.finish().exits(0).sorted_lines().len(), 4);
    }
}

#[test]
fn a_failure_on_one_node_stops_all_with_one_verdict() {
    for failing in [0, 2] {
        let port = Port::reserve();
        let nodes = [0, 1, 2].map(|node| start(port.node(node, 3), 1, SLEEP));
        let pids = nodes.each_ref().map(|node| node.pids(1)[0]);
        kill_process(pids[failing], Signal::KILL).unwrap();
        for node in nodes {
            node.finish().exits(137).complains(&format!("rank {failing} failed first: killed by"));
        }
        assert!(all_gone(&pids));
    }
}

#[test]
fn a_signal_to_one_launcher_stops_the_others() {
    for (signalled, signal, why) in
        [(0, Signal::TERM, "got SIGTERM"), (1, Signal::KILL, "the launcher was killed")]
    {
        let port = Port::reserve();
        let mut nodes = Vec::from([0, 1].map(|node| start(port.node(node, 2), 1, SLEEP)));
        let pids: Vec<_> = nodes.iter().map(|node| node.pids(1)[0]).collect();
        nodes[signalled].signal(signal);
        let other = nodes.remove(1 - signalled).finish();
        other.exits(1).complains(&format!("node {signalled} (")).complains(why);
        eventually("the ranks to go", || all_gone(&pids));
    }
}

#[test]
fn a_node_that_vanishes_is_noticed() {
    for (lost, complaint) in [(0, "lost contact with node 0"), (1, "has stopped answering")] {
        let port = Port::reserve();
        let mut nodes =
            Vec::from([0, 1].map(|n| start(port.node(n, 2) + " --timeout 8", 1, SLEEP)));
        let pids: Vec<_> = nodes.iter().map(|node| node.pids(1)[0]).collect();
        kill_process(supervisor_of(pids[lost]), Signal::KILL).unwrap();
        nodes.remove(1 - lost).finish().exits(1).complains(complaint);
        eventually("the ranks to go", || all_gone(&pids));
    }
}

#[test]
fn missing_nodes_are_named() {
    let port = Port::reserve();
    start(port.node(1, 3) + " --timeout 1", 1, "true")
        .finish()
        .exits(1)
        .complains(&format!("cannot reach node 0: cannot connect to 127.0.0.1:{}", port.number));
    start(port.node(0, 3) + " --timeout 2", 1, "true")
        .finish()
        .exits(1)
        .complains("nodes 1-2 did not join within 2s");
}

#[test]
fn a_node_that_is_still_waiting_can_be_interrupted() {
    let port = Port::reserve();
    let waiting = start(port.node(1, 2), 1, "true");
    waiting.wait_for("stderr", "meeting the others", 1);
    waiting.signal(Signal::INT);
    waiting.finish().exits(130);
}

#[test]
fn launchers_that_disagree_all_say_how() {
    for (second, complaint) in [
        ((1, 3), "two launchers have --node-rank 1"),
        ((0, 3), "two launchers have --node-rank 0"),
        ((2, 4), "--nnodes 4"),
    ] {
        let port = Port::reserve();
        let early = [0, 1].map(|node| start(port.node(node, 3), 1, "true"));
        early[1].wait_for("stderr", "has joined", 1);
        let late = start(port.node(second.0, second.1), 1, "true");
        for launcher in early.into_iter().chain([late]) {
            launcher.finish().exits(1).complains(complaint);
        }
    }
}

#[test]
fn a_latecomer_does_not_disturb_a_running_job() {
    let port = Port::reserve();
    let nodes = [0, 1].map(|node| start(port.node(node, 2), 1, AWAIT_GO));
    nodes[1].pids(1);
    for node in [0, 1] {
        let late = start(port.node(node, 2), 1, AWAIT_GO).finish().exits(1);
        assert_eq!(late.complains(&format!("two launchers have --node-rank {node}")).stdout, "");
    }
    finish_well(nodes);
}

#[test]
fn several_nodes_need_a_token() {
    for blank in ["", " "] {
        let done = finish(node(Port::reserve().node(0, 2), 1, "echo ran").env(TOKEN, blank));
        assert_eq!(done.exits(2).complains("--nnodes 2 needs RANKWISE_TOKEN").stdout, "");
    }
}

#[test]
fn a_launcher_of_another_job_takes_no_nodes_place() {
    for (name, value, complaint) in [
        (TOKEN, "guess", "has another RANKWISE_TOKEN"),
        ("RANKWISE_JOB", "b", r#"RANKWISE_JOB is unset and not "b""#),
        ("SLURM_JOB_ID", "8", r#"SLURM_JOB_ID is "7" and not "8""#),
    ] {
        let port = Port::reserve();
        let zero = Running::start(node(port.node(0, 2), 1, AWAIT_GO).env("SLURM_JOB_ID", "7"));
        zero.wait_for("stderr", "meeting the others", 1);
        let mut other = node(port.node(1, 2) + " --timeout 3", 1, "echo ran");
        let done = finish(other.env(name, value)).exits(1);
        let last = done.stderr.lines().last().unwrap();
        assert!(last.contains(complaint) && done.stdout.is_empty(), "{done:?}");
        finish_well([zero, start(port.node(1, 2), 1, AWAIT_GO)]);
    }
}

#[test]
fn a_launcher_that_waits_says_who_is_missing_and_that_a_token_differed() {
    let port = Port::reserve();
    let other = Running::start(node(port.node(1, 3), 1, "true").env(TOKEN, "guess"));
    other.wait_for("stderr", "meeting the others", 1);
    let zero = start(port.node(0, 3) + " --timeout 8", 1, "true").finish().exits(1);
    let hint = "a launcher at 127.0.0.1 has another RANKWISE_TOKEN";
    zero.complains(&format!("still waiting for nodes 1-2 after 4s; {hint}"))
        .complains(&format!("nodes 1-2 did not join within 8s; {hint}"));
}

#[test]
fn a_launcher_that_gives_up_names_the_token_though_node_0_has_gone() {
    let port = Port::reserve();
    let zero = start(port.node(0, 2), 1, "true");
    zero.wait_for("stderr", "meeting the others", 1);
    let mut other = node(port.node(1, 2) + " --timeout 4", 1, "true");
    let other = Running::start(other.env(TOKEN, "guess"));
    other.wait_for("stderr", "has another RANKWISE_TOKEN", 1);
    zero.signal(Signal::TERM);
    let done = other.finish().exits(1);
    assert!(done.stderr.trim_end().ends_with("has another RANKWISE_TOKEN"), "{done:?}");
}

#[test]
fn nothing_that_is_written_to_the_port_stops_a_job() {
    let port = Port::reserve();
    let zero = start(port.node(0, 2), 1, AWAIT_GO);
    let store = store_at(&port);
    let write_junk = || {
        let stop = br#"{"Post":{"Stop":{"node":1,"reason":"junk"}}}"#;
        store.set("rankwise-run/1/log/1", stop).unwrap();
        let length = (stop.len() as u32).to_le_bytes();
        let unsealed = [b"rankwise run\x03", &[0; 48 + 16][..], &length, stop].concat();
        for junk in [&unsealed[..], &[b'r'; 100], b"GET / HTTP/1.0\r\n\r\n"] {
            let mut stream = TcpStream::connect(("127.0.0.1", port.number)).unwrap();
            stream.write_all(junk).unwrap();
            let _closed_or_reset = io::copy(&mut stream, &mut io::sink());
        }
    };
    write_junk();
    let _silent = [(); 300].map(|()| TcpStream::connect(("127.0.0.1", port.number)).unwrap());
    let one = start(port.node(1, 2), 1, AWAIT_GO);
    one.pids(1);
    write_junk();
    finish_well([zero, one]);
}

/// A way to `port`, and the options that take it.
fn detour_to(port: &Port) -> (String, Relay) {
    let relay = Relay::to(([127, 0, 0, 1], port.number).into());
    (format!("--master-addr 127.0.0.1 --master-port {}", relay.address.port()), relay)
}

#[test]
fn a_node_that_leaves_just_as_the_job_starts_ends_it() {
    let port = Port::reserve();
    let (detour, relay) = detour_to(&port);
    let zero = start(port.node(0, 3), 1, SLEEP);
    zero.wait_for("stderr", "meeting the others", 1);
    let one = start(format!("--nnodes 3 --node-rank 1 {detour}"), 1, SLEEP);
    one.wait_for("stderr", "has joined", 1);
    let cut = relay.cut();
    let two = start(port.node(2, 3), 1, SLEEP);
    let ranks = [zero.pids(1), two.pids(1)].concat();
    one.signal(Signal::INT);
    one.wait_for("stderr", "got SIGINT", 1);
    drop(cut);
    for node in [zero, two] {
        node.finish().exits(1).complains("rankwise: node 1 (");
    }
    assert!(all_gone(&ranks));
}

#[test]
fn a_job_outlives_a_broken_link_and_loses_no_message() {
    let port = Port::reserve();
    let (detour, relay) = detour_to(&port);
    let zero = start(port.node(0, 2), 1, SLEEP);
    zero.wait_for("stderr", "meeting the others", 1);
    let options = format!("--nnodes 2 --node-rank 1 {detour}");
    let one = start(options, 1, &format!("{AWAIT_GO}; exit 3"));
    let (rank, _) = (one.pids(1), zero.pids(1));
    let cut = relay.cut();
    one.touch("go");
    eventually("rank 1 to fail", || all_gone(&rank));
    drop(cut);
    for node in [zero, one] {
        let done = node.finish().exits(3).complains("rank 1 failed first: exited with status 3");
        assert!(!done.stderr.contains("lost contact"), "{done:?}");
    }
}

#[test]
fn a_link_shows_nothing_and_a_flipped_byte_on_it_is_reported_and_changes_nothing() {
    let port = Port::reserve();
    let (detour, relay) = detour_to(&port);
    let launch = |options, script: &str| {
        Running::start(node(options, 1, script).env("RANKWISE_JOB", "confidential"))
    };
    let zero = launch(port.node(0, 2), SLEEP);
    zero.wait_for("stderr", "meeting the others", 1);
    let one = launch(format!("--nnodes 2 --node-rank 1 {detour}"), &format!("{AWAIT_GO}; exit 3"));
    let _running = (zero.pids(1), one.pids(1));
    let (host, fault) = (rankwise_settings::host::name(), "was cut off: bytes were altered");

    relay.back.flip();
    one.wait_for("stderr", &format!("the launcher at {} {fault}", relay.address), 1);
    // Node 0 can name a node only once its hello has passed.
    let has_called_again = || {
        let seen = relay.there.seen();
        let calls =
            Vec::from_iter((0..seen.len()).filter(|&at| seen[at..].starts_with(b"rankwise")));
        calls.len() > 1 && seen.len() > calls[calls.len() - 1] + 200
    };
    eventually("node 1 to call again", has_called_again);
    relay.there.flip();
    zero.wait_for("stderr", &format!("node 1 ({host}) {fault}"), 1);

    one.touch("go");
    for node in [zero, one] {
        node.finish().exits(3).complains("rank 1 failed first: exited with status 3");
    }
    assert!(relay.there.seen().len() > 500 && relay.back.seen().len() > 500);
    for word in ["secret", "confidential", "\"node\"", "\"host\""] {
        assert!(!relay.has_shown(word.as_bytes()), "{word} can be read");
    }
}

#[test]
fn a_job_outlives_an_altered_handshake() {
    let port = Port::reserve();
    let (detour, relay) = detour_to(&port);
    let zero = start(port.node(0, 2), 1, AWAIT_GO);
    zero.wait_for("stderr", "meeting the others", 1);
    let one = start(format!("--nnodes 2 --node-rank 1 {detour}"), 1, AWAIT_GO);
    let _running = (zero.pids(1), one.pids(1));
    let cut = relay.cut();
    relay.there.flip_in_next_connection(20);
    drop(cut);
    one.wait_for("stderr", "or the handshake was altered on the way; calling it again", 1);
    finish_well([zero, one]);
}

#[test]
fn a_job_that_is_suspended_for_longer_than_its_timeout_goes_on() {
    let port = Port::reserve();
    let nodes = [0, 1].map(|node| start(port.node(node, 2) + " --timeout 6", 1, AWAIT_GO));
    let supervisors = nodes.each_ref().map(|node| supervisor_of(node.pids(1)[0]));
    supervisors.iter().for_each(|&pid| kill_process(pid, Signal::STOP).unwrap());
    thread::sleep(Duration::from_secs(8));
    for pid in supervisors {
        kill_process(pid, Signal::CONT).unwrap();
        thread::sleep(Duration::from_millis(500));
    }
    finish_well(nodes);
}
