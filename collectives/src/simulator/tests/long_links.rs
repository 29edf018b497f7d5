//! A link with a long delay gets a deeper pipeline, which fills it and changes no result.

use std::time::Duration;

use super::{MIB, grid, passes, shaped_operations, timing};
use crate::simulator::{Link, Operation, Simulation};
use crate::{Algorithm, Compression};

fn long() -> Link {
    Link { latency: Duration::from_millis(50), ..Link::gigabits(1.0) }
}

#[test]
fn an_all_reduce_fills_it() {
    for (hosts, compression) in [
        (grid(2, 1), None),
        (grid(4, 1), None),
        (grid(2, 2), None),
        (grid(2, 1), Some(Compression::Int8)),
    ] {
        let simulation = timing(&hosts, &Operation::AllReduce { len: 1024 * MIB }, None);
        // A socket holds what is on its way.
        let report = passes(&Simulation {
            network: long(),
            buffer_bytes: 32 * MIB,
            compression,
            ..simulation
        });
        let share =
            report.sent_bytes[0] as f64 / report.time.as_secs_f64() / long().bytes_per_second;
        assert!(share > 0.9, "{share} of the link on {hosts:?}");
    }
}

#[test]
fn the_bits_are_those_of_a_short_link() {
    let hosts = vec![0, 1, 0, 2, 3];
    for operation in shaped_operations(hosts.len(), 20_000) {
        for algorithm in Algorithm::ALL.iter().copied().map(Some) {
            let short = Simulation {
                algorithm,
                piece_bytes: 64,
                ..Simulation::new(hosts.clone(), operation.clone())
            };
            assert_eq!(
                passes(&short).digest,
                passes(&Simulation { network: long(), ..short }).digest
            );
        }
    }
}
