//! Trains a classifier of three spirals, each rank on its share of every batch.
//!
//! ```sh
//! cargo build --release -p rankwise-candle --example data_parallel
//! rankwise run -n 2 -- target/release/examples/data_parallel
//! ```

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, AdamW, Optimizer, Sequential, VarBuilder, VarMap, linear, loss, seq};
use rankwise_candle::{DataParallel, Group, ReduceOp};

const POINTS: usize = 120;
const CLASSES: usize = 3;
const HIDDEN: usize = 24;
const LEARNING_RATE: f64 = 0.03;

fn spirals() -> Result<(Tensor, Tensor)> {
    let points = (0..POINTS).flat_map(|index| {
        let radius = 0.1 + index as f32 / POINTS as f32;
        let angle =
            4.0 * radius + std::f32::consts::TAU * (index % CLASSES) as f32 / CLASSES as f32;
        [radius * angle.cos(), radius * angle.sin()]
    });
    let classes = (0..POINTS).map(|index| (index % CLASSES) as u32);
    let points = Tensor::from_iter(points, &Device::Cpu)?.reshape((POINTS, 2))?;
    Ok((points, Tensor::from_iter(classes, &Device::Cpu)?))
}

fn model(vars: &VarMap) -> Result<Sequential> {
    let vars = VarBuilder::from_varmap(vars, DType::F32, &Device::Cpu);
    let (hidden, output) =
        (linear(2, HIDDEN, vars.pp("hidden"))?, linear(HIDDEN, CLASSES, vars.pp("output"))?);
    Ok(seq().add(hidden).add(Activation::Silu).add(output))
}

/// Returns the loss of the whole batch at each step.
fn train(world: &Group, model: &Sequential, vars: &VarMap, steps: usize) -> Result<Vec<f32>> {
    let parallel = DataParallel::new(world, vars)?;
    let mut optimiser = AdamW::new_lr(vars.all_vars(), LEARNING_RATE)?;
    let (points, classes) = spirals()?;
    let (points, classes) = (world.shard(&points, 0)?, world.shard(&classes, 0)?);
    // Shares may be unequal, so each rank's loss is weighted, and the gradients are summed.
    let weight = world.share(POINTS).len() as f64 / POINTS as f64;
    let mut losses = Vec::new();
    for _ in 0..steps {
        let loss = (loss::cross_entropy(&model.forward(&points)?, &classes)? * weight)?;
        let mut gradients = loss.backward()?;
        parallel.sum(&mut gradients)?;
        optimiser.step(&gradients)?;
        losses.push(world.all_reduce(&loss, ReduceOp::Sum)?.to_scalar()?);
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let (world, vars) = (Group::from_env()?, VarMap::new());
    let model = model(&vars)?;
    let losses = train(&world, &model, &vars, 300)?;
    if world.rank() == 0 {
        for (step, loss) in losses.iter().enumerate().step_by(50) {
            println!("step {step:3}: loss {loss:.4}");
        }
        let (points, classes) = spirals()?;
        let right = model.forward(&points)?.argmax(D::Minus1)?.eq(&classes)?.sum_all()?;
        println!("{} of {POINTS} right, on {} ranks", right.to_scalar::<u8>()?, world.size());
    }
    Ok(world.close()?)
}

#[test]
fn any_number_of_ranks_learns_what_one_process_does() {
    const STEPS: usize = 12;
    for ranks in [2, 7] {
        rankwise_harness::Job::new(ranks).only("auto").run(|_| {
            let world = Group::from_env().unwrap();
            let (vars, mut own_vars) = (VarMap::new(), VarMap::new());
            let (shared, own) = (model(&vars).unwrap(), model(&own_vars).unwrap());
            own_vars
                .set(vars.data().lock().unwrap().iter().map(|(name, var)| (name, var.as_tensor())))
                .unwrap();
            let losses = train(&world, &shared, &vars, STEPS).unwrap();
            if world.rank() == 0 {
                let mut optimiser = AdamW::new_lr(own_vars.all_vars(), LEARNING_RATE).unwrap();
                let (points, classes) = spirals().unwrap();
                for found in &losses {
                    let loss =
                        loss::cross_entropy(&own.forward(&points).unwrap(), &classes).unwrap();
                    optimiser.backward_step(&loss).unwrap();
                    assert!((loss.to_scalar::<f32>().unwrap() - found).abs() < 1e-3, "{losses:?}");
                }
                assert!(losses[STEPS - 1] < losses[0]);
            }
        });
    }
}
