//! Every schedule gives the right result, stays within its buffers and never deadlocks.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{MIB, grid, hosts_of, passes, shaped_operations, timing};
use crate::Algorithm;
use crate::schedule::tuning::{MAX_LEADERS, MAX_PIECE_BYTES, SCRATCH_BYTES, WINDOW};
use crate::schedule::{self, MAX_RANKS, Space, Step};
use crate::simulator::{Link, Operation, Simulation};

/// Sizes, and whether the elements are narrow floats.
pub(super) const ELEMENTS: &[(usize, bool)] =
    &[(1, false), (2, false), (1, true), (2, true), (4, false), (8, false), (16, false)];

pub(super) fn placements() -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![
        3 => (1..7usize, 1..5usize).prop_map(|(hosts, each)| grid(hosts, each)),
        2 => (1..20usize).prop_map(|hosts| grid(hosts, 1)),
        4 => prop::collection::vec((0..6usize).prop_map(|host| 99 - 7 * host), 1..16),
        // Long batches, on hosts with up to twice as many ranks as leaders.
        2 => prop::collection::vec(3..2 * MAX_LEADERS, 2..4).prop_map(|widths| hosts_of(&widths)),
        // More transfers in a round than the window holds.
        1 => prop::collection::vec(0..3usize, 2 * WINDOW..4 * WINDOW),
    ]
}

/// Every operation, with even parts, uneven ones, or parts that are mostly empty.
pub(super) fn every_operation(ranks: usize, element_size: usize, seed: u64) -> Vec<Operation> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (root, longest, kind) = (rng.usize(..ranks), 1 << rng.usize(..10), rng.usize(..3));
    let len = rng.usize(..=longest) * element_size;
    let part = rng.usize(..=longest / ranks + 1) * element_size;
    let mut draw = || -> Vec<usize> {
        let draw_one = |_| match kind {
            0 => part,
            1 => rng.usize(..=longest / ranks + 1) * element_size,
            _ => len * usize::from(rng.usize(..ranks) == 0),
        };
        (0..ranks).map(draw_one).collect()
    };
    vec![
        Operation::AllReduce { len },
        Operation::Broadcast { len, root },
        Operation::Reduce { len, root },
        Operation::AllGather { parts: draw() },
        Operation::Gather { parts: draw(), root },
        Operation::Scatter { parts: draw(), root },
        Operation::ReduceScatter { parts: draw() },
        Operation::UnevenAllToAll { parts: (0..ranks).map(|_| draw()).collect() },
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_family_is_right_on_every_placement(
        hosts in placements(),
        (element_size, half_precision) in prop::sample::select(ELEMENTS),
        piece_bytes in prop::sample::select(&[8usize, 24, 64, 256, 4096][..]),
        buffer_bytes in prop::sample::select(&[0usize, 0, 100, MIB][..]),
        latency in prop::sample::select(&[20u64, 20, 800, 2000, 50_000][..]),
        seed: u64,
    ) {
        let network = Link { latency: Duration::from_micros(latency), ..Link::gigabits(10.0) };
        for operation in every_operation(hosts.len(), element_size, seed) {
            for algorithm in Algorithm::ALL.iter().copied().map(Some) {
                passes(&Simulation {
                    algorithm,
                    element_size,
                    half_precision,
                    piece_bytes,
                    buffer_bytes,
                    seed,
                    network,
                    max_delay: Duration::from_millis(1),
                    ..Simulation::new(hosts.clone(), operation.clone())
                });
            }
        }
    }
}

#[test]
fn the_largest_pieces_do_not_collide_in_scratch() {
    for hosts in [grid(3, 1), vec![0, 1, 0, 2, 1, 2]] {
        let ranks = hosts.len();
        let mut lopsided = vec![8; ranks];
        lopsided[1] = 4 * MIB;
        let operations = [
            Operation::AllReduce { len: 3 * MIB },
            Operation::Reduce { len: 2 * MIB, root: 2 },
            Operation::ReduceScatter { parts: lopsided },
        ];
        for (operation, algorithm) in
            operations.iter().flat_map(|o| Algorithm::ALL.iter().map(move |&a| (o, a)))
        {
            let simulation = timing(&hosts, operation, Some(algorithm));
            let piece_bytes = MAX_PIECE_BYTES;
            let simulation = Simulation { piece_bytes, check_results: true, ..simulation };
            passes(&Simulation { element_size: 8, ..simulation.clone() });
            if hosts.len() > 3 && algorithm != Algorithm::Pairwise {
                passes(&Simulation { element_size: 2, half_precision: true, ..simulation });
            }
        }
    }
}

#[test]
fn scratch_is_bounded_in_the_largest_group() {
    const { assert!(SCRATCH_BYTES <= 8 * MIB) };
    for hosts in [grid(MAX_RANKS, 1), grid(2, MAX_RANKS / 2)] {
        // One element more than divides evenly, in every part.
        let operations = shaped_operations(MAX_RANKS, MAX_RANKS * 48);
        for (operation, (element_size, half_precision)) in
            operations.iter().flat_map(|it| [(it, (8, false)), (it, (16, false)), (it, (2, true))])
        {
            let simulation =
                Simulation { element_size, half_precision, ..timing(&hosts, operation, None) };
            let (plan, topology) = simulation.plan().unwrap();
            for &algorithm in Algorithm::ALL {
                let sink = &mut |step: Step| {
                    for span in step.reads().into_iter().chain(step.writes()) {
                        assert!(span.space != Space::Scratch || span.range().end <= SCRATCH_BYTES);
                    }
                };
                let collective = plan.collective(0);
                schedule::emit_in_pieces(
                    &collective,
                    algorithm,
                    &topology,
                    0,
                    simulation.elements(),
                    MAX_PIECE_BYTES,
                    sink,
                );
            }
        }
    }
}

#[test]
fn thousands_of_ranks_are_right() {
    let interleaved: Vec<usize> = (0..4096).map(|rank| rank % 300).collect();
    let sparse: Vec<usize> = (0..4096).map(|rank| if rank % 97 == 0 { 4 } else { 0 }).collect();
    let cases = [
        (grid(4096, 1), Operation::AllReduce { len: 64 }, Algorithm::Tree),
        (grid(4095, 1), Operation::AllReduce { len: 64 }, Algorithm::Halving),
        (grid(4096, 1), Operation::AllReduce { len: 8 }, Algorithm::Pairwise),
        (grid(4096, 1), Operation::Broadcast { len: 256, root: 4000 }, Algorithm::Ring),
        (grid(64, 64), Operation::AllReduce { len: 64 }, Algorithm::Ring),
        (grid(512, 8), Operation::Reduce { len: 256, root: 77 }, Algorithm::Halving),
        (interleaved.clone(), Operation::AllGather { parts: sparse.clone() }, Algorithm::Halving),
        (interleaved, Operation::ReduceScatter { parts: sparse }, Algorithm::Halving),
    ];
    for (hosts, operation, algorithm) in cases {
        let (algorithm, max_delay) = (Some(algorithm), Duration::from_millis(1));
        passes(&Simulation { algorithm, max_delay, ..Simulation::new(hosts, operation) });
    }
}

#[test]
fn direct_exchanges_have_one_message_for_each_pair_even_if_empty() {
    for len in [0, 4 * MIB] {
        let (parts, root) = (vec![len; 6], 4);
        let cases = [
            (Operation::AllToAll { len }, 30),
            (Operation::Gather { parts: parts.clone(), root }, 5),
            (Operation::Scatter { parts, root }, 5),
        ];
        for (operation, messages) in cases {
            for algorithm in Algorithm::ALL.iter().copied().map(Some) {
                assert_eq!(passes(&timing(&grid(2, 3), &operation, algorithm)).messages, messages);
            }
        }
    }
}
