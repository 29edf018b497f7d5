//! A host's ranks share the work of its link, and that changes no bit of a result.

use std::collections::HashSet;

use super::{KIB, MIB, grid, hosts_of, passes, shaped_operations, timing};
use crate::Algorithm;
use crate::schedule::tuning::MAX_LEADERS;
use crate::schedule::{self, Step};
use crate::simulator::memory::mix;
use crate::simulator::{Link, Operation, Simulation};

const FAMILIES: [Algorithm; 3] = [Algorithm::Tree, Algorithm::Halving, Algorithm::Ring];

/// For each host, the share of its network bytes that each of its ranks carries, if it carries any.
fn shares(simulation: &Simulation) -> Vec<Vec<f64>> {
    let bytes = passes(simulation).network_bytes_of_ranks;
    let of_host = |host| {
        let ours = simulation.hosts.iter().zip(&bytes).filter(|it| *it.0 == host && *it.1 > 0);
        let total: u64 = ours.clone().map(|it| it.1).sum();
        ours.map(|it| *it.1 as f64 / total as f64).collect()
    };
    (0..=*simulation.hosts.iter().max().unwrap()).map(of_host).collect()
}

#[test]
fn each_leader_carries_its_share_of_a_long_operation() {
    let interleaved = Vec::from_iter((0..11).map(|rank| rank % 3));
    for hosts in [grid(2, 2), grid(4, 8), grid(2, 20), hosts_of(&[3, 1, 7]), interleaved] {
        for operation in shaped_operations(hosts.len(), 96 * MIB) {
            for algorithm in FAMILIES {
                let shares = shares(&timing(&hosts, &operation, Some(algorithm)));
                for (host, shares) in shares.iter().enumerate() {
                    let leaders = hosts.iter().filter(|&&it| it == host).count().min(MAX_LEADERS);
                    let is_fair = |share: &f64| (share * leaders as f64 - 1.0).abs() < 0.25;
                    assert!(
                        shares.len() == leaders && shares.iter().all(is_fair),
                        "{shares:.3?} on host {host} of {hosts:?} in {algorithm} {operation:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn many_hosts_share_their_links_too() {
    let hosts = grid(32, 4);
    for operation in shaped_operations(hosts.len(), 25 * MIB) {
        let most = shares(&timing(&hosts, &operation, None)).concat().into_iter().reduce(f64::max);
        assert!(most < Some(0.35), "{most:?} of {operation:?}");
    }
}

#[test]
fn a_short_operation_has_one_leader() {
    for hosts in [grid(2, 2), grid(5, 8)] {
        for operation in [8, 64 * KIB].map(|len| shaped_operations(hosts.len(), len)).concat() {
            for algorithm in FAMILIES {
                let shares = shares(&timing(&hosts, &operation, Some(algorithm)));
                assert!(shares.iter().all(|it| *it == [1.0]), "{algorithm} {operation:?}");
            }
        }
    }
}

#[test]
fn leaders_together_drive_a_link_that_is_too_fast_for_one() {
    for operation in shaped_operations(32, 64 * MIB) {
        let mut simulation = timing(&grid(4, 8), &operation, None);
        simulation.network = Link::gigabits(200.0);
        simulation.network.per_message /= 10;
        (simulation.socket_bytes_per_second, simulation.buffer_bytes) = (2e9, 4 * MIB);
        let report = passes(&simulation);
        let hosts = report.sent_bytes.iter().zip(&report.received_bytes);
        let alone = hosts.map(|it| it.0 + it.1).max().unwrap() as f64 / 2e9;
        let gain = alone / report.time.as_secs_f64();
        assert!(gain > 2.0, "{gain:.2} times the rate of one rank in {operation:?}");
    }
}

#[test]
fn a_rank_has_few_connections_among_hundreds_of_hosts() {
    let unequal = hosts_of(&Vec::from_iter((0..512).map(|host| 7 + host % 2)));
    // Halving has 2 log 512 neighbours. Between unequal hosts, any two leaders may meet.
    for (hosts, most) in [(grid(512, 8), 18), (grid(512, 64), 18), (unequal, 18 * MAX_LEADERS)] {
        let simulation = timing(&hosts, &Operation::AllReduce { len: 256 * MIB }, None);
        let (plan, topology) = simulation.plan().unwrap();
        for (algorithm, rank) in FAMILIES.into_iter().flat_map(|it| [(it, 0), (it, 69)]) {
            let mut peers = HashSet::new();
            let (collective, elements) = (plan.collective(rank), simulation.elements());
            schedule::emit(&collective, algorithm, &topology, rank, elements, &mut |step| {
                if let Step::Send { to: peer, .. } | Step::Receive { from: peer, .. } = step {
                    peers.insert(peer);
                }
            });
            let local = peers.iter().filter(|&&peer| hosts[peer] == hosts[rank]).count();
            let remote = peers.len() - local;
            assert!(local <= 6 && remote <= most, "{local} and {remote} in {algorithm}");
        }
    }
}

/// The digests are those of schedules with a single leader on each host.
#[test]
fn sums_keep_their_order() {
    let digests = FAMILIES.map(|algorithm| {
        let mut digest = 0;
        let interleaved = Vec::from_iter((0..14).map(|rank| rank * rank % 5));
        for hosts in [grid(2, 2), grid(3, 8), hosts_of(&[3, 1, 6]), hosts_of(&[11, 7]), interleaved]
        {
            for (len, half_precision) in [(52, false), (1004, true), (6004, false)] {
                for operation in shaped_operations(hosts.len(), len) {
                    let simulation = Simulation {
                        algorithm: Some(algorithm),
                        element_size: if half_precision { 2 } else { 4 },
                        half_precision,
                        piece_bytes: 256,
                        ..Simulation::new(hosts.clone(), operation)
                    };
                    digest = mix(digest ^ passes(&simulation).digest);
                }
            }
        }
        digest
    });
    assert_eq!(
        digests,
        [0x3410ab33bf7f14e4, 0x23817a04ba5d5f05, 0x98af73da110959cb],
        "{digests:#x?}"
    );
}
