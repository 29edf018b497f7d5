//! Jobs of several launchers, all on loopback.

use std::time::Duration;

use rankwise_transport::net::HostPort;
use rankwise_transport::store::{Store, TcpStore};
use rustix::process::{Signal, kill_process};

use crate::support::*;

const SLEEP: &str = "echo pid $$; exec sleep 900";

fn start(options: String, ranks: usize, script: &str) -> Running {
    Running::start(&mut run_script(&format!("{options} -n {ranks}"), script))
}

fn store_at(port: &Port) -> TcpStore {
    let address = HostPort::new("127.0.0.1", port.number).unwrap();
    TcpStore::connect(&address, Duration::from_secs(60)).unwrap()
}

#[test]
fn nodes_start_in_any_order_with_any_number_of_ranks() {
    let port = Port::reserve();
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $RANKWISE_TOKEN";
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
    std::thread::sleep(Duration::from_secs(1));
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
        Running::start(&mut shell(&script))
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
    for (second, complaint) in
        [((1, 3), "two launchers have --node-rank 1"), ((2, 4), "--nnodes 4")]
    {
        let port = Port::reserve();
        let early = [0, 1].map(|node| start(port.node(node, 3), 1, "true"));
        assert!(store_at(&port).wait(&["rankwise-run/1/log/1"], Duration::from_secs(60)).unwrap());
        let late = start(port.node(second.0, second.1), 1, "true");
        for launcher in early.into_iter().chain([late]) {
            launcher.finish().exits(1).complains(complaint);
        }
    }
}

#[test]
fn a_latecomer_does_not_disturb_a_running_job() {
    let port = Port::reserve();
    let script = "echo pid $$; until [ -e go ]; do sleep 0.02; done";
    let nodes = [0, 1].map(|node| start(port.node(node, 2), 1, script));
    nodes[1].pids(1);
    let late = start(port.node(1, 2), 1, script).finish();
    assert_eq!(late.exits(1).complains("two launchers have --node-rank 1").stdout, "");
    nodes.iter().for_each(|node| node.touch("go"));
    for node in nodes {
        node.finish().exits(0);
    }
}
