//! Fits a sine, whichever ranks die or join meanwhile. Kill some, and the loss stays the same.
//!
//! ```sh
//! cargo build --release -p rankwise -p rankwise-candle --bins --example elastic_candle
//! target/release/rankwise run -n 4 --replace 10 -- target/release/examples/elastic_candle
//! ```

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Init, Linear, Optimizer, VarMap, linear, loss::mse};
use rankwise_candle::elastic::Config;
use rankwise_candle::elastic::Error::{Finished, Left};
use rankwise_candle::{AdamW, Elastic, Error};

const SAMPLES: usize = 1000;
const HIDDEN: usize = 16;

/// Returns the last loss over all samples.
fn train(steps: u64) -> Result<f64, Error> {
    let mut vars = VarMap::new();
    let builder = candle_nn::VarBuilder::from_varmap(&vars, DType::F64, &Device::Cpu);
    let hidden = linear(1, HIDDEN, builder.pp("hidden"))?;
    let output =
        Linear::new(builder.get_with_hints((1, HIDDEN), "output", Init::Const(0.0))?, None);
    // candle's random numbers have no seed, and two runs should be comparable.
    let ramp = Tensor::arange(0.0, HIDDEN as f64, &Device::Cpu)?;
    vars.set_one("hidden.weight", ramp.cos()?.unsqueeze(1)?)?;
    vars.set_one("hidden.bias", ramp.sin()?)?;
    let loss = |samples: Vec<usize>| {
        let x = samples.iter().map(|&sample| 6.0 * sample as f64 / SAMPLES as f64 - 3.0);
        let x = Tensor::from_iter(x, &Device::Cpu)?.unsqueeze(1)?;
        mse(&output.forward(&hidden.forward(&x)?.tanh()?)?, &x.sin()?)
    };
    let mut optimiser = AdamW::new_lr(vars.all_vars(), 0.01)?;

    let mut job = Elastic::start(Config::new(SAMPLES, 64)?, &vars, &mut optimiser)?;
    while job.step() < steps {
        // This rank's share of the step, and after a death, more.
        while let Some(batch) = job.next_batch(&mut optimiser)? {
            job.add(&loss(batch.indices)?.backward()?)?;
        }
        optimiser.set_learning_rate(0.01 / (1.0 + job.step() as f64 / 100.0));
        optimiser.step(&job.means()?)?;
    }
    job.finish(&mut optimiser)?;
    Ok(loss((0..SAMPLES).collect())?.to_scalar()?)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let steps = std::env::args().nth(1).map_or(Ok(50_000), |steps| steps.parse())?;
    match train(steps) {
        Ok(loss) => println!("loss {loss:.6e} after {steps} steps"),
        Err(Error::Elastic(end @ (Finished | Left(_)))) => println!("{end}"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

#[test]
fn it_learns() {
    let job = rankwise_harness::Job::new(2).only("auto");
    job.run(|_| assert!(train(100).unwrap() < 0.2, "it starts at 0.5"));
}
