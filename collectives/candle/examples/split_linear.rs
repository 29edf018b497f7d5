//! Two linear layers whose weights are split over the ranks: the first by its outputs, the second
//! by its inputs. Each pass, forward or backward, costs one all-reduce.
//!
//! ```sh
//! cargo build --release -p rankwise-candle --example split_linear
//! rankwise run -n 2 -- target/release/examples/split_linear
//! ```

use candle_core::{Device, Module, Result, Tensor, Var};
use candle_nn::{Optimizer, SGD, loss};
use rankwise_candle::Group;

const WIDTH: usize = 8;
const HIDDEN: usize = 50;

struct SplitMlp {
    world: Group,
    /// Some columns of a `WIDTH` x `HIDDEN` matrix.
    up: Var,
    /// The matching rows of a `HIDDEN` x `WIDTH` matrix.
    down: Var,
}

impl SplitMlp {
    /// Deals out rank 0's whole matrices.
    fn new(world: &Group, whole: Option<&[Tensor; 2]>) -> Result<Self> {
        let up = Var::from_tensor(&world.scatter(whole.map(|[up, _]| up), 1, 0)?)?;
        let down = Var::from_tensor(&world.scatter(whole.map(|[_, down]| down), 0, 0)?)?;
        Ok(Self { world: world.clone(), up, down })
    }
}

impl Module for SplitMlp {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let hidden = self.world.fan_out(input)?.matmul(&self.up)?.tanh()?;
        Ok(self.world.sum_partials(&hidden.matmul(&self.down)?)?)
    }
}

fn random(rows: usize, columns: usize) -> Result<Tensor> {
    Tensor::randn(0f32, (rows as f32).powf(-0.5), (rows, columns), &Device::Cpu)
}

fn random_weights() -> Result<[Tensor; 2]> {
    Ok([random(WIDTH, HIDDEN)?, random(HIDDEN, WIDTH)?])
}

fn main() -> Result<()> {
    let world = Group::from_env()?;
    let whole = (world.rank() == 0).then(random_weights).transpose()?;
    let model = SplitMlp::new(&world, whole.as_ref())?;
    let mut optimiser = SGD::new(vec![model.up.clone(), model.down.clone()], 2.0)?;
    for step in 0..=200 {
        let input = world.broadcast(&random(32, WIDTH)?, 0)?;
        let loss = loss::mse(&model.forward(&input)?, &input.neg()?)?;
        optimiser.backward_step(&loss)?;
        if world.rank() == 0 && step % 50 == 0 {
            println!("step {step:3}: loss {:.6}", loss.to_scalar::<f32>()?);
        }
    }
    Ok(world.close()?)
}

#[test]
fn values_and_gradients_are_those_of_one_process() {
    fn compare() -> Result<()> {
        let world = Group::from_env()?;
        let [up, down] = random_weights()?;
        let replicate = |tensor: &Tensor| Var::from_tensor(&world.broadcast(tensor, 0)?);
        let model = SplitMlp::new(&world, Some(&[up.clone(), down.clone()]))?;
        let (up, down, input) =
            (replicate(&up)?, replicate(&down)?, replicate(&random(5, WIDTH)?)?);

        let (split, whole) = (model.forward(&input)?, input.matmul(&up)?.tanh()?.matmul(&down)?);
        let (found, wanted) = (split.sqr()?.backward()?, whole.sqr()?.backward()?);
        for (found, wanted) in [
            (&split, whole),
            (found.get(&input).unwrap(), wanted.get(&input).unwrap().clone()),
            (found.get(&model.up).unwrap(), world.shard(wanted.get(&up).unwrap(), 1)?),
            (found.get(&model.down).unwrap(), world.shard(wanted.get(&down).unwrap(), 0)?),
        ] {
            let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
            assert!(largest(&(found - &wanted)?)? < 1e-4 * largest(&wanted)?);
        }
        Ok(())
    }
    rankwise_harness::Job::new(3).run(|_| compare().unwrap());
}
