//! Compressed schedules stay within their buffers, never deadlock, and send what they should.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::schedules::{every_operation, placements};
use super::{MIB, grid, passes, timing};
use crate::Compression;
use crate::schedule::tuning::{MAX_COMPRESSED_RANKS, MAX_PIECE_BYTES};
use crate::schedule::{self, Space, Step};
use crate::simulator::{Link, Operation, Simulation};

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(22),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn they_end_on_every_placement_with_no_buffering(
        hosts in placements(),
        half_precision: bool,
        compression in prop::sample::select(Compression::ALL),
        piece_bytes in prop::sample::select(&[8usize, 24, 256, 4096][..]),
        seed: u64,
    ) {
        let element_size = if half_precision { 2 } else { 4 };
        for operation in every_operation(hosts.len(), element_size, seed) {
            if matches!(operation, Operation::AllReduce { .. } | Operation::ReduceScatter { .. }) {
                passes(&Simulation {
                    compression: Some(compression),
                    element_size,
                    half_precision,
                    piece_bytes,
                    seed,
                    max_delay: Duration::from_millis(1),
                    ..Simulation::new(hosts.clone(), operation)
                });
            }
        }
    }
}

#[test]
fn a_slow_link_carries_a_fraction_in_a_fraction_of_the_time() {
    for hosts in [grid(2, 1), grid(4, 1), grid(2, 4), grid(8, 2)] {
        let operation = Operation::AllReduce { len: 25 * MIB };
        let exact = Simulation { network: Link::gigabits(1.0), ..timing(&hosts, &operation, None) };
        let report = passes(&exact);
        for (&compression, gain) in Compression::ALL.iter().zip([2.0, 3.87, 7.52]) {
            let short = passes(&Simulation { compression: Some(compression), ..exact.clone() });
            let bytes = report.sent_bytes[0] as f64 / short.sent_bytes[0] as f64;
            assert!(bytes >= 0.999 * gain, "{compression} on {hosts:?}: {bytes}");
            let time = report.time.div_duration_f64(short.time);
            assert!(time >= 0.85 * gain, "{compression} on {hosts:?}: {time}");
        }
    }
}

#[test]
fn slots_stay_within_scratch_in_the_largest_group() {
    for hosts in [grid(MAX_COMPRESSED_RANKS, 1), grid(2, MAX_COMPRESSED_RANKS / 2), grid(2, 1)] {
        let part = (16 * MIB / hosts.len()).next_multiple_of(4);
        let operations = [
            Operation::AllReduce { len: 16 * MIB },
            Operation::ReduceScatter { parts: vec![part; hosts.len()] },
        ];
        for operation in operations {
            let simulation = Simulation {
                compression: Some(Compression::Bf16),
                ..timing(&hosts, &operation, None)
            };
            let (plan, topology) = simulation.plan().unwrap();
            let collective = simulation.collective(&plan, 0);
            let limit = schedule::depth(&collective, &topology).scratch_bytes();
            let mut spans = 0;
            let sink = &mut |step: Step| {
                if let Some(span) = step.writes().filter(|span| span.space == Space::Scratch) {
                    assert!(span.range().end <= limit);
                    spans += 1;
                }
            };
            let (algorithm, elements) = (crate::Algorithm::Ring, simulation.elements());
            schedule::emit_in_pieces(
                &collective,
                algorithm,
                &topology,
                0,
                elements,
                MAX_PIECE_BYTES,
                sink,
            );
            assert!(spans > 0);
        }
    }
}
