//! Traffic and predicted time. The clock is simulated, so these tests do not depend on the machine.

use std::time::Duration;

use super::{KIB, MIB, grid, passes, shaped_operations, timing};
use crate::Algorithm;
use crate::simulator::{Link, Operation, Simulation};

const SOCKET_BUFFER: usize = 4 * MIB;

#[test]
fn a_message_takes_its_latency_and_its_time_on_the_link() {
    let network = Link {
        latency: Duration::from_millis(3),
        per_message: Duration::from_millis(1),
        bytes_per_second: 1000.0,
    };
    let time = |hosts: &[usize], operation| {
        passes(&Simulation { network, ..timing(hosts, &operation, None) }).time.as_millis()
    };
    assert_eq!(time(&[0, 1], Operation::Broadcast { len: 100, root: 0 }), 104);
    // Both directions are free at once, but a host's ranks share each, and so do its senders.
    assert_eq!(time(&[0, 1], Operation::AllToAll { len: 100 }), 104);
    assert_eq!(time(&[0, 0, 1, 1], Operation::AllToAll { len: 100 }), 4 * 101 + 3);
    assert_eq!(time(&[0, 1, 2], Operation::Gather { parts: vec![100; 3], root: 0 }), 2 * 101 + 3);
}

#[test]
fn data_crosses_the_network_once_a_host() {
    let len = 12 * MIB;
    for hosts in [grid(2, 2), vec![0, 0, 0, 1], vec![0, 1, 2, 0, 1, 0], grid(4, 3)] {
        let count = hosts.iter().max().unwrap() + 1;
        for operation in shaped_operations(hosts.len(), len) {
            for algorithm in [Algorithm::Tree, Algorithm::Halving, Algorithm::Ring] {
                let report = passes(&timing(&hosts, &operation, Some(algorithm)));
                // The least that any algorithm could send with one rank on each host.
                let mut crossings = count - 1;
                if matches!(operation, Operation::AllReduce { .. }) {
                    crossings =
                        if algorithm == Algorithm::Tree && count == 4 { 8 } else { 2 * crossings };
                }
                for bytes in [report.sent_bytes, report.received_bytes] {
                    let (total, least) = (bytes.iter().sum::<u64>(), (crossings * len) as u64);
                    assert_eq!(total, least, "{algorithm} {operation:?} on {hosts:?}");
                }
            }
        }
    }
}

#[test]
fn a_slow_link_never_idles_in_a_long_all_reduce() {
    let len = 25 * MIB;
    for hosts in [grid(4, 1), grid(2, 2), vec![0, 0, 0, 1], grid(5, 8)] {
        let mut simulation = timing(&hosts, &Operation::AllReduce { len }, None);
        simulation.network = Link::gigabits(1.0);
        simulation.network.latency = Duration::from_micros(500);
        let report = passes(&simulation);
        let count = report.sent_bytes.len() as f64;
        let ideal = 2.0 * (count - 1.0) / count * len as f64 / simulation.network.bytes_per_second;
        let efficiency = ideal / report.time.as_secs_f64();
        assert!((0.98..1.0).contains(&efficiency), "{efficiency} on {hosts:?}");
    }
}

#[test]
fn the_chosen_family_is_near_the_best() {
    let shapes = [(2, 1), (3, 1), (4, 1), (7, 1), (16, 1), (40, 1), (1, 2), (1, 5), (2, 2), (6, 4)];
    for hosts in shapes.map(|(hosts, each)| grid(hosts, each)) {
        for len in [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB] {
            let operations = shaped_operations(hosts.len(), len);
            for (operation, (element_size, half_precision)) in
                operations.iter().flat_map(|it| [(it, (4, false)), (it, (2, true))])
            {
                let time = |algorithm| {
                    let simulation = timing(&hosts, operation, algorithm);
                    let simulation = Simulation { element_size, half_precision, ..simulation };
                    passes(&Simulation { buffer_bytes: SOCKET_BUFFER, ..simulation }).time
                };
                // Pairwise exchange is left out for the connections that it costs.
                let rivals = [Algorithm::Tree, Algorithm::Halving, Algorithm::Ring];
                let best = rivals.map(|family| time(Some(family))).into_iter().min().unwrap();
                let ratio = time(None).div_duration_f64(best);
                assert!(
                    ratio < 1.25,
                    "{ratio:.2} times the best for {operation:?} of {element_size} bytes each on {hosts:?}"
                );
            }
        }
    }
}

#[test]
fn half_precision_is_widened_on_the_network_only_for_sums_of_several_ranks() {
    let len = 24 * MIB;
    // With a rank on each host, nothing wide is sent. Otherwise a reduce-scatter's bytes double.
    for (hosts, growth) in [
        (grid(2, 1), 1.0),
        (grid(4, 1), 1.0),
        (grid(64, 1), 1.0),
        (grid(2, 2), 1.5),
        (grid(4, 8), 1.5),
    ] {
        let simulation = timing(&hosts, &Operation::AllReduce { len }, None);
        let simulation = Simulation { buffer_bytes: SOCKET_BUFFER, ..simulation };
        let network = Link::gigabits(1.0);
        let report =
            passes(&Simulation { element_size: 2, half_precision: true, network, ..simulation });
        let count = report.sent_bytes.len() as f64;
        let bytes = growth * 2.0 * (count - 1.0) / count * len as f64;
        assert!(report.sent_bytes.iter().all(|&it| (it as f64 / bytes - 1.0).abs() < 1e-3));
        let efficiency = bytes / network.bytes_per_second / report.time.as_secs_f64();
        assert!((0.95..1.0).contains(&efficiency), "{efficiency} on {hosts:?}");
    }
}
