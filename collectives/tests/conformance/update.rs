//! The all-reduce with an update, against an all-reduce that is followed by the same update.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rankwise_collectives::testing::run;
use rankwise_collectives::{
    Algorithm, ArgumentError, Cause, DType, Error, HostBuffer, Piece, ProcessGroup, ReduceOp,
    Transport, UpdateError, bf16, shard,
};

use crate::cluster::{Gate, TRANSPORTS, options, over_both};

/// More than one round on every path, for up to three ranks.
const LONG: usize = 400_003;

/// With `is_exact`, the sum doesn't depend on its order.
fn gradients(rank: usize, len: usize, is_exact: bool) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    let one = |_| if is_exact { random.i8(..).into() } else { random.f32() - 0.5 };
    (0..len).map(one).collect()
}

fn descend(gradients: &[f32], weights: &mut [f32], momentum: &mut [f32]) {
    for ((weight, momentum), gradient) in weights.iter_mut().zip(momentum).zip(gradients) {
        *momentum = 0.9 * *momentum + gradient;
        *weight -= 0.1 * *momentum;
    }
}

fn descend_piece(momentum: &mut [f32], piece: Piece<'_, f32, f32>) -> Result<(), UpdateError> {
    let momentum = &mut momentum[piece.range_in_shard()];
    let (gradients, weights) = piece.into_slices();
    descend(gradients, weights, momentum);
    Ok(())
}

/// Takes a step both ways, and requires the same bits.
fn compare(group: &ProcessGroup, gradients: &[f32], weights: &mut [f32]) {
    let (len, own) = (weights.len(), group.shard(weights.len()));
    weights.iter_mut().enumerate().for_each(|(index, weight)| *weight = index as f32);
    let (mut expected, mut whole) = (weights.to_vec(), weights.to_vec());
    let (mut momentum, mut reduced) = (whole[own.clone()].to_vec(), gradients.to_vec());
    let (before, mut next) = (gradients.to_vec(), own.start);
    let update = |piece: Piece<'_, f32, f32>| {
        assert!(piece.range().start == next && !piece.range().is_empty(), "{piece:?}");
        next = piece.range().end;
        descend_piece(&mut momentum, piece)
    };
    group.all_reduce_update(gradients, weights, ReduceOp::Avg, update).unwrap();
    group.all_reduce(&mut reduced, ReduceOp::Avg).unwrap();
    descend(&reduced, &mut expected, &mut whole);
    assert!(next == own.end && gradients == before, "{len} elements");
    assert!(weights == expected && momentum == whole[own], "{len} elements");
}

#[test]
fn shards_cover_everything_once_and_evenly() {
    for (len, size) in [(0, 1), (1, 3), (11, 3), (12, 4), (usize::MAX, 7)] {
        let shards = Vec::from_iter((0..=size).map(|rank| shard(len, rank, size)));
        assert!(shards.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert_eq!((shards[0].start, shards[size].clone()), (0, len..len));
        assert!(shards[0].len() - shards[size - 1].len() <= 1);
    }
    assert_eq!(shard(5, 0, 0), 5..5);
}

#[test]
fn it_gives_the_bits_of_the_unfused_step() {
    for (size, transport) in [1, 2, 3, 5].into_iter().flat_map(|it| TRANSPORTS.map(|t| (it, t))) {
        let mut options = options(transport);
        options.reproducible = transport == Transport::Tcp;
        run(size, &options, |group| {
            for len in [0, 1, size + 1, 9 * size, 4097, if size < 5 { LONG } else { 50_001 }] {
                compare(&group, &gradients(group.rank(), len, false), &mut vec![0.0; len]);
            }
        });
    }
}

#[test]
fn weights_may_start_anywhere_in_a_cache_line() {
    run(2, &options(Transport::Auto), |group| {
        // One shard ends with a window, and the other has one more element.
        for (len, offset) in
            [131_073, 393_217].into_iter().flat_map(|len| [0, 1, 7, 15].map(|at| (len, at)))
        {
            let mut weights = vec![0.0; len + 16];
            let weights = &mut weights[(offset + 5 * group.rank()) % 16..][..len];
            compare(&group, &gradients(group.rank(), len, false), weights);
        }
    });
}

#[test]
fn every_family_of_algorithms_serves() {
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        for (size, len) in [(3, LONG), (6, 1001), (6, 4)] {
            let mut options = options(Transport::Tcp);
            options.algorithm = algorithm;
            run(size, &options, |group| {
                compare(&group, &gradients(group.rank(), len, true), &mut vec![0.0; len]);
            });
        }
    }
}

#[test]
fn either_buffer_may_be_shared_on_any_ranks() {
    const LEN: usize = 100_001;
    for size in [2, 3] {
        run(size, &options(Transport::Auto), |group| {
            let rank = group.rank();
            let mut shared = group.shared_buffer::<f32>(2 * LEN + size).unwrap();
            // Each rank's buffers lie at another offset.
            let (ours, weights) = shared[rank..][..2 * LEN].split_at_mut(LEN);
            let (plain, mut plain_weights) = (gradients(rank, LEN, false), vec![0.0; LEN]);
            ours.copy_from_slice(&plain);
            compare(&group, ours, weights);
            compare(&group, &plain, weights);
            compare(&group, ours, &mut plain_weights);
            compare(&group, if rank == 0 { &plain } else { ours }, weights);
            compare(&group, ours, if rank == 1 { &mut plain_weights } else { weights });
        });
    }
}

#[test]
fn dtypes_may_differ_or_be_known_only_at_run_time() {
    const LEN: usize = 150_001;
    over_both(3, |group| {
        let gradients = Vec::from_iter((0..LEN).map(|index| bf16::from_f32((index % 50) as f32)));
        let mut weights = vec![0.5f64; LEN];
        let add = |piece: Piece<'_, bf16, f64>| {
            let (gradients, weights) = piece.into_slices();
            weights.iter_mut().zip(gradients).for_each(|(weight, it)| *weight += it.to_f64());
            Ok(())
        };
        group.all_reduce_update(&gradients, &mut weights, ReduceOp::Sum, add).unwrap();
        assert!(weights.iter().enumerate().all(|(at, &it)| it == (at % 50 * 3) as f64 + 0.5));

        let gradients = HostBuffer::from_slice(&[group.rank() as u32; LEN]).unwrap();
        let mut flags = HostBuffer::zeroed(DType::Bool, LEN).unwrap();
        let outcome = group.all_reduce_update(&gradients, &mut flags, ReduceOp::Max, |piece| {
            let (gradients, flags) = piece.into_bytes();
            assert_eq!(gradients, 2u32.to_ne_bytes().repeat(flags.len()));
            flags.fill(7);
            Ok(())
        });
        outcome.unwrap();
        assert!(flags.as_slice::<bool>().unwrap() == [true; LEN]);
    });
}

#[test]
fn the_widest_gradients_may_update_the_narrowest_weights() {
    over_both(2, |group| {
        for len in [64, 1_000, 50_001] {
            let gradients = HostBuffer::zeroed(DType::Complex128, len).unwrap();
            let mut weights = vec![0u8; len];
            let update = |piece: Piece<'_, _, u8>| {
                let new = piece.range().map(|index| index as u8 | 1);
                piece.into_bytes().1.iter_mut().zip(new).for_each(|(weight, new)| *weight = new);
                Ok(())
            };
            group.all_reduce_update(&gradients, &mut weights, ReduceOp::Sum, update).unwrap();
            assert!(weights.into_iter().eq((0..len).map(|index| index as u8 | 1)), "{len}");
        }
    });
}

#[test]
fn started_updates_run_in_order_and_give_their_state_back() {
    over_both(2, |group| {
        let start = |len: usize| {
            let (state, op) = (vec![0.0; group.shard(len).len()], ReduceOp::Sum);
            let update = |state: &mut Vec<f32>, piece: Piece<'_, _, _>| descend_piece(state, piece);
            group.start_all_reduce_update(vec![5.0; len], vec![3.0; len], state, op, update)
        };
        for work in [start(100_000), start(1), start(7)].into_iter().rev() {
            let (gradients, weights, state) = work.wait().unwrap();
            assert!(gradients.iter().all(|&it| it == 5.0) && weights.iter().all(|&it| it == 2.0));
            assert!(state.iter().all(|&it| it == 10.0));
        }
    });
}

#[track_caller]
fn assert_blames(error: &Error, cause: Cause, rank: usize, words: &str) {
    let failure = error.failure().unwrap();
    assert_eq!((failure.cause(), failure.rank()), (cause, rank), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn an_update_that_fails_or_panics_names_its_rank() {
    let cases = TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)]);
    for ((transport, panics), shares) in cases.flat_map(|it| [(it, false), (it, true)]) {
        let overwritten = Gate::default();
        run(3, &options(transport), |group| {
            let mut weights = group.shared_buffer::<f32>(LONG).unwrap();
            let gradients = group.shared_buffer::<f32>(LONG).unwrap();
            let mut plain = vec![0.0; LONG];
            let weights = if shares { &mut weights[..] } else { &mut plain[..] };
            let update = |piece: Piece<'_, f32, f32>| match group.rank() {
                1 if piece.range().end < group.shard(LONG).end => Ok(()),
                1 if panics => panic!("no {}", "luck"),
                1 => Err("no luck".into()),
                _ => {
                    // This owner writes to its peers only after rank 1 has its buffer back.
                    if group.rank() == 2 && shares && transport == Transport::Auto {
                        overwritten.wait();
                    }
                    piece.into_slices().1.fill(1.0);
                    Ok(())
                }
            };
            let call = || group.all_reduce_update(&gradients, weights, ReduceOp::Sum, update);
            let outcome = catch_unwind(AssertUnwindSafe(call));
            assert_eq!(outcome.is_err(), panics && group.rank() == 1);
            let error = outcome.unwrap_or_else(|_| group.barrier()).unwrap_err();
            let verb = if panics { "panicked" } else { "failed" };
            assert_blames(&error, Cause::Aborted, 1, &format!("rank 1 {verb} in its update of"));
            assert_blames(&error, Cause::Aborted, 1, "..266669: no luck");
            if group.rank() == 1 {
                weights.fill(7.0);
                overwritten.open();
                drop(group);
                std::thread::sleep(Duration::from_millis(20));
                assert!(weights.iter().all(|&it| it == 7.0));
            }
        });
    }
}

#[test]
fn a_panic_in_a_started_update_is_its_error() {
    run(2, &options(Transport::Auto), |group| {
        let update = |rank: &mut usize, _: Piece<'_, u8, u8>| {
            assert!(*rank == 0, "not this one");
            Ok(())
        };
        let work =
            group.start_all_reduce_update([1; 2], [1; 2], group.rank(), ReduceOp::Or, update);
        assert_blames(&work.wait().unwrap_err().into(), Cause::Aborted, 1, "1..2: not this one");
    });
}

#[test]
fn an_update_that_never_returns_names_its_rank() {
    for transport in TRANSPORTS {
        let blamed = Gate::default();
        let mut options = options(transport);
        // In a ring, the witness waits for a rank that is only waiting too.
        options.algorithm = (transport == Transport::Tcp).then_some(Algorithm::Ring);
        run(4, &options, |group| {
            if group.rank() == 0 {
                let (gradients, weights) = ([0u8; 4], &mut [0u8; 4]);
                let hurry = |_: Piece<'_, _, _>| {
                    blamed.wait();
                    Ok(group.set_timeout(Duration::from_secs(1))?)
                };
                let error = group.all_reduce_update(&gradients, weights, ReduceOp::Sum, hurry);
                let words = "rank 1 has not returned from its update";
                return assert_blames(&error.unwrap_err(), Cause::Stalled, 1, words);
            }
            let _ = group.all_reduce_update(&[0u8; 4], &mut [0u8; 4], ReduceOp::Sum, |_| {
                if group.rank() == 1 {
                    blamed.open();
                    rankwise_harness::wait_until(|| group.error().is_some());
                }
                Ok(())
            });
        });
    }
}

#[test]
fn ranks_that_disagree_update_nothing() {
    type Deviant = fn(&ProcessGroup) -> Result<(), Error>;
    fn never<G, W>(_: Piece<'_, G, W>) -> Result<(), UpdateError> {
        panic!("the ranks disagree")
    }
    let deviants: [(Deviant, &str); 4] = [
        (|it| it.all_reduce_update(&[0f32; 9], &mut [0f32; 9], ReduceOp::Sum, never), "f32 x 9"),
        (|it| it.all_reduce_update(&[0f32; 6], &mut [0f32; 6], ReduceOp::Max, never), "(max, "),
        (
            |it| it.all_reduce_update(&[0f32; 6], &mut [0i32; 6], ReduceOp::Sum, never),
            "weights i32",
        ),
        (|it| it.all_reduce(&mut [0f32; 6], ReduceOp::Sum), "all_reduce(sum"),
    ];
    for (transport, (deviant, words)) in
        TRANSPORTS.into_iter().flat_map(|t| deviants.map(|it| (t, it)))
    {
        let errors = run(3, &options(transport), |group| {
            let mut weights = [1f32; 6];
            let outcome = match group.rank() {
                2 => deviant(&group),
                _ => group.all_reduce_update(&[0f32; 6], &mut weights, ReduceOp::Sum, never),
            };
            assert_eq!(weights, [1.0; 6]);
            (outcome.unwrap_err(), group)
        });
        for (error, _) in errors {
            assert_blames(&error, Cause::Mismatch, 2, words);
            assert_blames(
                &error,
                Cause::Mismatch,
                2,
                "all_reduce_update(sum, f32 x 6, weights f32)",
            );
        }
    }
}

#[test]
fn bad_arguments_and_nested_collectives_are_refused() {
    over_both(2, |group| {
        let short = group.all_reduce_update(&[0f32; 4], &mut [0f32; 3], ReduceOp::Sum, |_| Ok(()));
        let message = "the buffer of weights has 3 elements, but must have 4";
        assert_eq!(short.unwrap_err().to_string(), message);
        let xor = group.all_reduce_update(&[0f32; 4], &mut [0f32; 4], ReduceOp::Xor, |_| Ok(()));
        assert!(matches!(xor, Err(Error::Argument(ArgumentError::ReduceOp { .. }))));

        let other = group.split(0, 0).unwrap();
        let nested = group.all_reduce_update(&[0u8; 2], &mut [0u8; 2], ReduceOp::Sum, |_| {
            for outcome in [group.barrier(), group.start_barrier().wait().map_err(Error::from)] {
                assert!(matches!(outcome, Err(Error::Argument(ArgumentError::InsideUpdate))));
            }
            Ok(other.barrier()?)
        });
        nested.unwrap();
    });
}

#[test]
fn a_gradient_that_is_not_finite_is_found_before_any_update() {
    let mut options = options(Transport::Auto);
    options.check_finite = true;
    run(2, &options, |group| {
        let gradients = [0.0, if group.rank() == 1 { f32::NAN } else { 0.0 }];
        let outcome = group.all_reduce_update(&gradients, &mut [0f32; 2], ReduceOp::Sum, |_| {
            panic!("it has spread");
        });
        assert_blames(&outcome.unwrap_err(), Cause::NotFinite, 1, "NaN at index 1");
    });
}
