use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Var};
use candle_nn::VarMap;
use rankwise_candle::DataParallel;

use crate::{assert_refused, assert_same, on_ranks, pattern};

type Entry = (String, Vec<usize>, DType);

/// Many small variables of mixed dtypes, an empty one, and enough f64 for three buckets.
fn entries() -> Vec<Entry> {
    let dtypes = [DType::F32, DType::BF16, DType::F64, DType::F16];
    let small = (0..24).map(|at| (format!("small.{at}"), vec![at % 3 + 1, 2], dtypes[at % 4]));
    let large = (0..2).map(|at| (format!("large.{at}"), vec![3, 180_000], DType::F64));
    let odd = [("empty".into(), vec![0, 2], DType::F32), ("scalar".into(), vec![], DType::F32)];
    small.chain(large).chain(odd).collect()
}

fn map_of(entries: &[Entry], seed: usize) -> Result<(VarMap, Vec<Var>)> {
    let (map, mut vars) = (VarMap::new(), Vec::new());
    for (at, (name, shape, dtype)) in entries.iter().enumerate() {
        vars.push(Var::from_tensor(&pattern(seed + at, shape, *dtype)?)?);
        map.data().lock().unwrap().insert(name.clone(), vars[at].clone());
    }
    Ok((map, vars))
}

#[test]
fn a_var_map_takes_the_roots_values_whatever_its_hash_order() {
    on_ranks(3, |world| {
        let mut entries = entries();
        entries.push(("steps".into(), vec![2], DType::I64));
        let ((map, vars), (_, roots)) = (map_of(&entries, world.rank())?, map_of(&entries, 2)?);
        world.broadcast_vars(&map, 2)?;
        vars.iter().zip(&roots).for_each(|(found, wanted)| assert_same(found, wanted));
        Ok(())
    });
}

#[test]
fn gradients_are_averaged_though_strided_or_missing_on_some_ranks() {
    on_ranks(2, |world| {
        let (map, vars) = map_of(&entries(), 0)?;
        let parallel = DataParallel::new(world, &map)?;
        // Of every five variables, each rank lacks one gradient that the other has, and both one.
        let gradient = |at: usize, rank: usize| {
            let (var, mut shape) = (&vars[at], vars[at].dims().to_vec());
            shape.reverse();
            let transposed = pattern(at + 2 * rank, &shape, var.dtype()).unwrap();
            (at % 5 != rank && at % 5 != 3).then(|| transposed.t().unwrap_or(transposed))
        };
        let mut gradients = GradStore::default();
        for (at, var) in vars.iter().enumerate() {
            gradient(at, world.rank()).map(|gradient| gradients.insert(var, gradient));
        }
        parallel.average(&mut gradients)?;
        for (at, var) in vars.iter().enumerate() {
            let sum = (0..2).filter_map(|rank| gradient(at, rank)).reduce(|a, b| (a + b).unwrap());
            match sum {
                Some(sum) => assert_same(gradients.get(var).unwrap(), &(sum * 0.5)?),
                None => assert!(gradients.get(var).is_none()),
            }
        }
        Ok(())
    });
}

#[test]
fn a_variable_under_two_names_is_summed_once() {
    on_ranks(2, |world| {
        let var = Var::from_tensor(&pattern(0, &[3], DType::F32)?)?;
        let parallel = DataParallel::from_vars(world, [("a", var.clone()), ("b", var.clone())])?;
        let mut gradients = var.sqr()?.backward()?;
        parallel.sum(&mut gradients)?;
        assert_same(gradients.get(&var).unwrap(), &(var.as_tensor() * 4.0)?);
        Ok(())
    });
}

#[test]
fn models_that_differ_are_refused_on_every_rank_by_the_variables_name() {
    on_ranks(3, |world| {
        let entry = |name: &str, shape: [usize; 2]| (name.to_owned(), shape.into(), DType::F32);
        let usual = [entry("bias", [1, 3]), entry("weight", [2, 3])];
        let with_rank_2 = |other: &[Entry]| {
            let (map, _) = map_of(if world.rank() == 2 { other } else { &usual }, 0).unwrap();
            DataParallel::new(world, &map)
        };
        assert_refused(
            with_rank_2(&usual[..1]),
            r#"rank 0 has "weight", f32 [2, 3], which rank 2 lacks"#,
        );
        assert_refused(
            with_rank_2(&[usual[0].clone(), entry("weight", [3, 2])]),
            r#"rank 2 has "weight", f32 [3, 2], but rank 0 has "weight", f32 [2, 3]"#,
        );

        let (map, vars) = map_of(&usual, 0)?;
        let twice = vars.iter().map(|var| ("same", var.clone()));
        assert_refused(DataParallel::from_vars(world, twice), "given twice");
        let (parallel, mut gradients) = (DataParallel::new(world, &map)?, GradStore::default());
        if world.rank() == 1 {
            gradients.insert(&vars[1], pattern(0, &[6], DType::F32)?);
        }
        let wrong = r#"variable "weight": it is f32 [2, 3], but its gradient is f32 [6]"#;
        assert_refused(parallel.average(&mut gradients), wrong);
        if world.rank() == 0 {
            map.data().lock().unwrap().insert("late".into(), vars[0].clone());
        }
        assert_refused(parallel.average(&mut GradStore::default()), "other variables than at");
        Ok(world.barrier()?)
    });
}

#[test]
fn a_variable_that_changes_without_a_gradient_stays_each_ranks_own() {
    on_ranks(2, |world| {
        let (map, vars) = map_of(&[("running_mean".into(), vec![5], DType::F32)], 0)?;
        let parallel = DataParallel::new(world, &map)?;
        vars[0].set(&pattern(1 + world.rank(), &[5], DType::F32)?)?;
        parallel.average(&mut GradStore::default())?;
        assert_same(&vars[0], &pattern(1 + world.rank(), &[5], DType::F32)?);
        Ok(())
    });
}

#[test]
fn close_returns_an_unseen_error_though_the_group_has_clones() {
    on_ranks(2, |world| {
        let parallel = DataParallel::new(world, &VarMap::new())?;
        drop(world.process_group().start_broadcast([0u8], 9));
        assert_refused(world.clone().close(), "root 9 is out of range");
        assert_refused(parallel.average(&mut GradStore::default()), "closed");
        Ok(())
    });
}
