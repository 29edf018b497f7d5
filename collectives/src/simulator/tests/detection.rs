//! The simulator catches broken schedules, and refuses broken settings.

use std::time::Duration;

use super::{grid, passes};
use crate::Algorithm;
use crate::schedule::tuning::{SCRATCH_BYTES, WINDOW};
use crate::schedule::{self, Span, Step};
use crate::simulator::{Failure, Link, Operation, Report, Simulation, engine};

const LEN: usize = 64;

/// Runs a real schedule after `tamper` has changed each rank's steps.
fn tampered(
    simulation: &Simulation,
    algorithm: Algorithm,
    tamper: impl Fn(usize, &mut Vec<Step>),
) -> Result<Report, Failure> {
    let (plan, topology) = simulation.plan()?;
    engine::run(simulation, &plan, &topology, algorithm, &|rank, sink| {
        let mut steps = Vec::new();
        let collective = plan.collective(rank);
        let sink_of_steps = &mut |step| steps.push(step);
        schedule::emit(
            &collective,
            algorithm,
            &topology,
            rank,
            simulation.elements(),
            sink_of_steps,
        );
        tamper(rank, &mut steps);
        steps.into_iter().for_each(sink);
    })
}

fn all_reduce(ranks: usize) -> Simulation {
    Simulation::new(grid(ranks, 1), Operation::AllReduce { len: LEN })
}

#[track_caller]
fn assert_fails(outcome: Result<Report, Failure>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn sends_that_fill_the_window_deadlock_only_without_a_buffer() {
    let mut simulation = Simulation::new(grid(WINDOW + 2, 1), Operation::AllToAll { len: LEN });
    simulation.max_delay = Duration::from_millis(1);
    let sends_first = |_, steps: &mut Vec<Step>| {
        steps.sort_by_key(|step| !matches!(step, Step::Send { .. }));
    };
    let failure = tampered(&simulation, Algorithm::Pairwise, sends_first).unwrap_err();
    assert!(matches!(failure, Failure::Deadlock { stuck, rank: 0, .. } if stuck == WINDOW + 2));

    simulation.buffer_bytes = 2 * LEN;
    tampered(&simulation, Algorithm::Pairwise, sends_first).unwrap();
}

#[test]
fn a_receive_over_a_pending_send_deadlocks() {
    let outcome = tampered(&all_reduce(2), Algorithm::Tree, |rank, steps| {
        let data = Span::output(0..LEN);
        *steps = vec![
            Step::Send { to: 1 - rank, from: data },
            Step::Receive { from: 1 - rank, into: data },
        ];
    });
    assert_fails(outcome, "deadlock of 2 ranks: rank 0 waits for Send { to: 1");
}

#[test]
fn dropping_or_repeating_any_step_is_noticed() {
    drop_and_repeat_steps(4, false);
    drop_and_repeat_steps(2, true);
    drop_and_repeat_steps(1, true);
}

fn drop_and_repeat_steps(element_size: usize, half_precision: bool) {
    let mut simulation = Simulation::new(vec![0, 1, 0, 2], Operation::AllReduce { len: LEN });
    (simulation.element_size, simulation.half_precision) = (element_size, half_precision);
    simulation.buffer_bytes = 1 << 20;
    let (plan, topology) = simulation.plan().unwrap();
    for algorithm in [Algorithm::Tree, Algorithm::Halving, Algorithm::Ring] {
        let (mut all, elements) = (Vec::new(), simulation.elements());
        schedule::emit(&plan.collective(0), algorithm, &topology, 0, elements, &mut |it| {
            all.push(it)
        });
        assert!(all.len() > 5);
        for (index, copies) in (0..all.len()).flat_map(|index| [(index, 0), (index, 2)]) {
            // A conversion gives the same twice.
            if copies == 2 && matches!(all[index], Step::Encode { .. } | Step::Decode { .. }) {
                continue;
            }
            let outcome = tampered(&simulation, algorithm, |rank, steps| {
                if rank == 0 {
                    steps.splice(index..=index, vec![steps[index]; copies]);
                }
            });
            assert!(outcome.is_err(), "{copies} copies of step {index} of {algorithm}");
        }
    }
}

#[test]
fn sums_in_the_wrong_order_are_noticed() {
    // Each rank adds up the same three tensors, starting with its own.
    let own_first = |rank: usize, steps: &mut Vec<Step>| {
        steps.retain(|step| matches!(step, Step::Send { .. } | Step::Receive { .. }));
        let slot = |peer: usize| Span::scratch(peer % 3 * LEN, LEN);
        let into = Span::output(0..LEN);
        steps.extend([1, 2].map(|shift| Step::Reduce { from: slot(rank + shift), into }));
        steps.push(Step::Finish(into));
    };
    let simulation = all_reduce(3);
    assert_fails(tampered(&simulation, Algorithm::Pairwise, own_first), "not summed in rank order");

    let outcome = tampered(&simulation, Algorithm::Tree, |rank, steps| {
        let (plan, topology) = simulation.plan().unwrap();
        steps.clear();
        let sink = &mut |step| steps.push(step);
        schedule::emit(
            &plan.collective(rank),
            Algorithm::Pairwise,
            &topology,
            rank,
            simulation.elements(),
            sink,
        );
        own_first(rank, steps);
    });
    assert_fails(outcome, "another order than on rank 0");
}

#[test]
fn a_sum_that_stays_narrow_is_noticed() {
    let simulation = Simulation { element_size: 2, half_precision: true, ..all_reduce(2) };
    let (data, slot) = (Span::output(0..LEN), Span::scratch(0, LEN));
    let outcome = tampered(&simulation, Algorithm::Tree, |rank, steps| {
        *steps = vec![
            Step::Send { to: 1 - rank, from: data },
            Step::Receive { from: 1 - rank, into: slot },
            Step::Reduce { from: slot, into: data },
        ];
    });
    assert_fails(outcome, "it needs wide sums");
}

#[test]
fn steps_that_break_a_rule_are_named() {
    let (output, scratch) = (Span::output(0..8), Span::scratch(0, 8));
    let simulation = Simulation::new(grid(2, 1), Operation::Broadcast { len: LEN, root: 0 });
    for (step, words) in [
        (Step::Finish(output), "must stay as it is"),
        (Step::Finish(Span::input(0..0)), "writes the input"),
        (Step::Finish(scratch), "never written"),
        (Step::Finish(Span::scratch(2, 4)), "splits an element"),
        (Step::Finish(Span::scratch(SCRATCH_BYTES, 4)), "past the end"),
        (Step::Copy { from: output, into: Span::scratch(0, 4) }, "differ in length"),
        (Step::Copy { from: scratch, into: Span::scratch(4, 8) }, "overlap"),
        (Step::Send { to: 0, from: output }, "not another rank"),
        (Step::Send { to: 1, from: output }, "another length"),
    ] {
        let outcome = tampered(&simulation, Algorithm::Tree, |rank, steps| {
            if rank == 0 {
                steps.insert(0, step);
            }
        });
        assert_fails(outcome, words);
    }
}

#[test]
fn bad_settings_are_refused_by_value() {
    let run = |operation| Simulation::new(grid(2, 1), operation).run();
    assert_fails(run(Operation::AllReduce { len: 6 }), "6 bytes");
    assert_fails(run(Operation::Reduce { len: 4, root: 2 }), "root 2");
    assert_fails(run(Operation::AllGather { parts: vec![4] }), "1 parts for 2 ranks");
    assert_fails(run(Operation::UnevenAllToAll { parts: vec![vec![4, 4], vec![]] }), "0 parts");
    assert_fails(all_reduce(0).run(), "0 ranks");
    assert_fails(Simulation { element_size: 0, ..all_reduce(2) }.run(), "0 bytes");
    assert_fails(Simulation { piece_bytes: 12, ..all_reduce(2) }.run(), "12 bytes");
    assert_fails(Simulation { network: Link::gigabits(f64::NAN), ..all_reduce(2) }.run(), "NaN");
    passes(&Simulation { max_delay: Duration::MAX, ..all_reduce(2) });
}

#[test]
fn the_seed_alone_decides_the_delays() {
    let run =
        |seed| passes(&Simulation { seed, max_delay: Duration::from_millis(1), ..all_reduce(5) });
    assert_eq!(run(1), run(1));
    assert_ne!(run(1).time, run(2).time);
}
