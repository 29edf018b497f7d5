//! How rounds and reads grow with the ranks, and the paths that only some hosts choose.

use std::cell::Cell;

use rankwise_transport::shm::Loan;

use super::SharedMemory;
use super::single_copy::{MIN_PART_BYTES, TRIAL_CALLS};
use crate::testing::run;
use crate::{Options, ProcessGroup, ReduceOp};

fn look<T>(group: &ProcessGroup, at: impl FnOnce(&SharedMemory) -> T) -> T {
    group.with_engine(|engine| Ok(at(engine.carriers.host.shared.as_ref().unwrap()))).unwrap()
}

/// The rounds and the reads that `call` takes in the first lane.
fn count(group: &ProcessGroup, call: impl FnOnce() -> Result<(), crate::Error>) -> [u64; 2] {
    let before = look(group, |it| it.arena.rounds_and_reads());
    call().unwrap();
    let after = look(group, |it| it.arena.rounds_and_reads());
    [0, 1].map(|index| after[index] - before[index])
}

fn with_threads(threads: usize) -> Options {
    Options { threads: Some(threads), ..Options::default() }
}

/// Their sum depends on its order.
fn values(rank: usize, len: usize) -> Vec<f32> {
    Vec::from_iter((0..len).map(|at| 1.0 / ((at % 1013 + 1) * (rank + 3)) as f32))
}

fn left_fold(size: usize, len: usize) -> Vec<f32> {
    let add = |sum: Vec<f32>, next: Vec<f32>| sum.iter().zip(next).map(|(a, b)| a + b).collect();
    (0..size).map(|rank| values(rank, len)).reduce(add).unwrap()
}

#[test]
fn more_ranks_take_no_more_rounds_and_few_more_reads() {
    const LONG: usize = 1 << 18;
    for (size, levels) in [(2, 1), (8, 1), (32, 2), (128, 3)] {
        let (short_sum, long_sum) = (left_fold(size, 4), left_fold(size, LONG));
        let folds = run(size, &with_threads(1), |group| {
            let (mut long, mut other) = (values(group.rank(), LONG), vec![0.0; LONG]);
            let part = ..LONG / size;
            let rounds = [
                count(&group, || group.reduce_scatter(&long, &mut other[part], ReduceOp::Sum)),
                count(&group, || group.all_to_all(&long, &mut other)),
                count(&group, || group.all_reduce(&mut long, ReduceOp::Sum)),
                count(&group, || group.broadcast(&mut long, 1)),
                count(&group, || {
                    group.all_reduce_update(&long, &mut other, ReduceOp::Sum, |_| Ok(()))
                }),
            ];
            assert!(long == long_sum);
            // A mebibyte is 8 pieces, or 4 where ranks share cores.
            let pieces = if look(&group, |it| it.is_crowded) { 4 } else { 8 };
            let most = [pieces, pieces + 1, 2 * pieces, 2 * pieces, pieces + 2];
            assert!(rounds.iter().zip(most).all(|(it, most)| it[0] <= most), "{size}: {rounds:?}");

            // Up to 8 stamps at each level, its own, and one payload.
            let (mut short, most) = (values(group.rank(), 4), 8 * levels + 2);
            let [rounds, reads] = count(&group, || group.all_reduce(&mut short, ReduceOp::Sum));
            assert_eq!((rounds, &short), (1, &short_sum));
            let barrier = count(&group, || group.barrier());
            let broadcast = count(&group, || group.broadcast(&mut short, 0));
            assert!([barrier, broadcast].iter().all(|it| it[0] == 1 && it[1] <= most), "{size}");
            group.close().unwrap();
            reads > most
        });
        // To keep the order of the sum, one rank reads all its terms.
        assert!(size <= 16 || folds.iter().filter(|&&folds| folds).count() == 1, "{size} ranks");
    }
}

thread_local!(static POOL_CALLS: Cell<usize> = const { Cell::new(0) });

#[test]
fn lanes_give_the_same_bits_on_any_number_of_threads() {
    const LEN: usize = (7 << 18) + 5;
    let sum = left_fold(3, LEN);
    let mut options = with_threads(4);
    for has_pool in [false, true] {
        let alone = |_, work: &(dyn Fn() + Sync)| (POOL_CALLS.set(POOL_CALLS.get() + 1), work()).1;
        if has_pool {
            options.thread_pool = alone;
        }
        run(3, &options, |group| {
            let (rank, mut data) = (group.rank(), values(group.rank(), LEN));
            let counts = [LEN - 1000, 0, 1000];
            let (start, mut part) = (counts[..rank].iter().sum(), vec![0.0; counts[rank]]);
            group.reduce_scatter_uneven(&data, &mut part, &counts, ReduceOp::Sum).unwrap();
            assert!(part == sum[start..][..part.len()]);

            let mut shared = group.shared_buffer::<f32>(LEN).unwrap();
            shared.copy_from_slice(&data);
            group.all_reduce(&mut shared, ReduceOp::Sum).unwrap();
            assert!(*shared == sum);

            // One rank brings a shared buffer, and another leaves the call to its progress thread.
            shared.copy_from_slice(&data);
            match rank {
                0 => group.all_reduce(&mut shared, ReduceOp::Sum).unwrap(),
                1 => group.all_reduce(&mut data, ReduceOp::Sum).unwrap(),
                _ => {
                    let work = group.start_all_reduce(data, ReduceOp::Sum);
                    while !work.is_completed() {
                        std::thread::yield_now();
                    }
                    data = work.wait().unwrap();
                }
            }
            assert!(if rank == 0 { *shared == sum } else { data == sum });

            let rounds = |lane: &SharedMemory| lane.arena.rounds_and_reads()[0] > 0;
            let used = look(&group, |it| Vec::from_iter(it.lanes.iter().map(rounds)));
            assert_eq!(used, [true, true, false], "7 MiB take three lanes");
            assert_eq!(POOL_CALLS.get() > 0, has_pool);
            group.close().unwrap();
        });
    }
}

#[test]
fn long_exchanges_are_right_through_the_arena_and_through_the_kernel() {
    const PART: usize = MIN_PART_BYTES + 7;
    for size in [2, 5] {
        run(size, &Options::default(), |group| {
            let rank = group.rank();
            for call in 0..TRIAL_CALLS + 2 {
                let byte = |from, to, at| ((call + 3 * from + 17 * to + at) % 251) as u8;
                let part = |from, to, len| (0..len).map(move |at| byte(from, to, at));
                let len = |from: usize, to: usize| [PART, 0, 100][(from + 2 * to) % 3];
                let (sent, got): (Vec<_>, Vec<_>) =
                    (0..size).map(|peer| (len(rank, peer), len(peer, rank))).unzip();
                let input = Vec::from_iter((0..size).flat_map(|to| part(rank, to, sent[to])));
                let mut output = vec![0; got.iter().sum()];
                group.all_to_all_uneven(&input, &mut output, &sent, &got).unwrap();
                assert!(output.into_iter().eq((0..size).flat_map(|it| part(it, rank, got[it]))));

                let mut all = vec![0; size * PART];
                group.all_gather(&Vec::from_iter(part(rank, 0, PART)), &mut all).unwrap();
                assert!(all.into_iter().eq((0..size).flat_map(|from| part(from, 0, PART))));
            }
            let is_allowed = Loan::check(Loan::new().unwrap().ticket(&[])).is_ok();
            let state = look(&group, |it| [it.trials.knows_peers, !it.trials.is_denied]);
            assert_eq!(state, [is_allowed; 2]);
            group.close().unwrap();
        });
    }
}
