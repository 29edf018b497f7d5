use candle_core::{D, DType, Device, Result, Tensor, Var};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankwise_candle::collectives::Cause;
use rankwise_candle::{Error, Group, ReduceOp};

use crate::{assert_refused, assert_same, on_ranks, pattern};
use rankwise_harness::Job;

const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// Contiguous, transposed, at an offset, or broadcast.
fn laid_out(seed: usize, shape: &[usize], dtype: DType, layout: usize) -> Result<Tensor> {
    let (mut other, last) = (shape.to_vec(), shape.len() - 1);
    match layout % 4 {
        0 => pattern(seed, shape, dtype),
        1 => {
            other.swap(0, last);
            pattern(seed, &other, dtype)?.transpose(0, last)
        }
        2 => {
            other[0] += 2;
            pattern(seed, &other, dtype)?.narrow(0, 1, shape[0])
        }
        _ => pattern(seed, &shape[1..], dtype)?.broadcast_as(shape),
    }
}

fn check_all(world: &Group, shape: &[usize], dtype: DType, seed: usize) -> Result<()> {
    let (me, root) = (world.rank(), seed % world.size());
    let (cut, join) = (seed / 3 % shape.len(), seed / 9 % shape.len());
    let of_rank = |rank: usize, shape: &[usize]| laid_out(seed + rank, shape, dtype, seed + rank);
    // candle computes in f32, as it cannot in every dtype.
    let wide = |tensor: &Tensor| tensor.to_dtype(DType::F32);
    let joined = |parts: Vec<Tensor>| {
        let parts = parts.iter().filter(|part| part.elem_count() > 0).map(wide);
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, join)?.to_dtype(dtype)
    };

    let even = (0..world.size()).map(|rank| of_rank(rank, shape)).collect::<Result<Vec<_>>>()?;
    assert_same(&world.broadcast(&even[me], root)?, &even[root]);
    let only_root = (me == root).then_some(&even[me]);
    assert_same(&world.scatter(only_root, cut, root)?, &world.shard(&even[root], cut)?);
    world.send(&even[me], (me + 1) % world.size(), 7)?;
    let from = (me + world.size() - 1) % world.size();
    assert_same(&world.recv(from, 7)?, &even[from]);

    let stack = Tensor::stack(&even.iter().map(wide).collect::<Result<Vec<_>>>()?, 0)?;
    let (sum, max) = (stack.sum(0)?.to_dtype(dtype)?, stack.max(0)?.to_dtype(dtype)?);
    assert_same(&world.all_reduce(&even[me], ReduceOp::Sum)?, &sum);
    assert_same(&world.reduce_scatter(&even[me], ReduceOp::Sum, cut)?, &world.shard(&sum, cut)?);
    let reduced = world.reduce(&even[me], ReduceOp::Max, root)?;
    assert_eq!(reduced.inspect(|found| assert_same(found, &max)).is_some(), me == root);
    assert_same(&even[me], &of_rank(me, shape)?);

    let uneven = (0..world.size()).map(|rank| {
        let mut shape = shape.to_vec();
        shape[join] = [shape[join], 0, 4][rank];
        of_rank(rank, &shape)
    });
    let uneven = uneven.collect::<Result<Vec<_>>>()?;
    let all = joined(uneven.clone())?;
    assert_same(&world.all_gather(&uneven[me], join)?, &all);
    let gathered = world.gather(&uneven[me], join, root)?;
    assert_eq!(gathered.inspect(|found| assert_same(found, &all)).is_some(), me == root);
    let exchanged = world.all_to_all(&uneven[me], cut, join)?;
    if cut == join {
        let parts = uneven.iter().map(|it| world.shard(it, cut).unwrap());
        assert_same(&exchanged, &joined(parts.collect())?);
    } else {
        assert_same(&exchanged, &world.shard(&all, cut)?);
    }
    Ok(())
}

#[test]
fn every_collective_matches_candle_for_any_dtype_layout_and_axis() {
    on_ranks(3, |world| {
        let config = Config {
            cases: 150,
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            // The ranks must stay in step.
            max_shrink_iters: 0,
            ..Config::default()
        };
        let shapes = prop::collection::vec(1..5usize, 1..4);
        let cases = (shapes, prop::sample::select(&DTYPES[..]), 0..108usize);
        let outcome = TestRunner::new(config).run(&cases, |(shape, dtype, seed)| {
            check_all(world, &shape, dtype, seed).unwrap();
            Ok(())
        });
        outcome.unwrap();
        Ok(())
    });
}

#[test]
fn scalars_empty_and_long_tensors_pass() {
    on_ranks(2, |world| {
        for shape in [&[][..], &[0], &[3, 0, 2], &[300_000]] {
            let [first, second] = [0, 1].map(|rank| pattern(rank, shape, DType::F32).unwrap());
            let mine = [&first, &second][world.rank()];
            assert_same(&world.all_reduce(mine, ReduceOp::Sum)?, &(&first + &second)?);
            assert_same(&world.broadcast(mine, 1)?, &second);
        }
        Ok(())
    });
}

#[test]
fn a_refusal_or_a_difference_reaches_every_rank_and_the_group_goes_on() {
    on_ranks(3, |world| {
        let odd = world.rank() == 1;
        let plain = pattern(0, &[2, 3], DType::F32)?;
        let on_rank_1 = |other: Tensor| if odd { other } else { plain.clone() };
        let sum = |tensor: Tensor| world.all_reduce(&tensor, ReduceOp::Sum);

        assert_refused(
            sum(on_rank_1(plain.t()?)),
            "rank 1 gave f32 [3, 2], but rank 0 gave f32 [2, 3]",
        );
        assert_refused(sum(on_rank_1(plain.to_dtype(DType::U32)?)), "rank 1 gave u32");
        let told = if odd { "" } else { "rank 1 refused the call: " };
        assert_refused(
            sum(on_rank_1(pattern(0, &[1; 13], DType::F32)?)),
            &format!("{told}the tensor has 13 dimensions"),
        );
        assert_refused(world.all_gather(&plain, usize::from(odd)), "to join along 1, but");
        assert_refused(world.all_gather(&plain, if odd { 2 } else { 0 }), "out of range");
        assert_refused(world.broadcast(None, 2), "the root passed no tensor");
        assert_refused(world.broadcast(&plain, 3), "root 3 is out of range");
        assert_refused(world.all_reduce(&plain, ReduceOp::Xor), "xor cannot reduce f32");

        assert_same(&sum(plain.clone())?, &(plain * 3.0)?);
        Ok(())
    });
}

#[test]
fn a_mismatch_of_shapes_or_of_calls_gives_each_sides_line() {
    on_ranks(2, |world| {
        let tensor = Tensor::ones(1 + world.rank(), DType::F32, &Device::Cpu)?;
        let (error, line) = (world.all_reduce(&tensor, ReduceOp::Sum).unwrap_err(), line!());
        let site = format!("{}:{line}", file!());
        assert!(error.to_string().ends_with(&format!("\n  rank 1 at {site}\n  rank 0 at {site}")));

        let line = line!();
        let error = match world.rank() {
            0 => world.barrier().unwrap_err(),
            _ => world.all_gather(&tensor, 0).unwrap_err(),
        };
        for rank in 0..2 {
            let side = format!("rank {rank} at {}:{}: operation", file!(), line + 2 + rank);
            assert!(error.to_string().contains(&side), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_message_that_is_no_tensor_is_refused() {
    on_ranks(1, |world| {
        world.process_group().send(&[7u64, 0, 0, 2, 1 << 40, 1 << 40], 0, 0).unwrap();
        assert_refused(world.recv(0, 0), "rank 0 sent no candle tensor");
        Ok(())
    });
}

#[test]
fn joined_shards_pass_each_rank_its_part_of_the_gradient() {
    on_ranks(3, |world| {
        let (whole, weights) = (pattern(1, &[2, 7], DType::F32)?, pattern(3, &[2, 7], DType::F32)?);
        let mine = Var::from_tensor(&world.shard(&whole, 1)?)?;
        let joined = world.join_shards(&mine, D::Minus1)?;
        assert_same(&joined, &whole);
        let gradients = (joined * &weights)?.backward()?;
        assert_same(gradients.get(&mine).unwrap(), &world.shard(&weights, 1)?);
        Ok(())
    });
}

#[test]
fn fan_outs_that_ranks_use_in_different_orders_are_refused() {
    on_ranks(2, |world| {
        let fan_out = |seed| {
            world.fan_out(&Var::from_tensor(&pattern(seed, &[2], DType::F32)?)?.into_inner())
        };
        let both = [fan_out(0)?, fan_out(1)?];
        let error = (&both[world.rank()] + &both[1 - world.rank()])?.backward().unwrap_err();
        assert!(error.to_string().contains("came to another fan_out"), "{error}");
        Ok(())
    });
}

#[test]
fn a_dead_rank_is_named() {
    Job::new(3).run(|rank| {
        let world = Group::from_env().unwrap();
        rank.meet("joined", 0..3);
        if world.rank() == 2 {
            rank.die();
        }
        let tensor = Tensor::ones(4, DType::F32, &Device::Cpu).unwrap();
        let Err(Error::Collective(error)) = world.all_reduce(&tensor, ReduceOp::Sum) else {
            panic!()
        };
        let failure = error.failure().unwrap();
        assert_eq!((failure.cause(), failure.rank()), (Cause::Died, 2));
    });
}
