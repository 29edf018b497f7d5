//! Fits a sine, whichever ranks die or join meanwhile. Kill some, and the loss stays the same.
//!
//! ```sh
//! cargo build --release -p rankwise -p rankwise-runtime --bins --example elastic_graph
//! target/release/rankwise run -n 4 --replace 10 -- target/release/examples/elastic_graph
//! ```

use rankwise_runtime::elastic::Config;
use rankwise_runtime::elastic::Error::{Finished, Left};
use rankwise_runtime::optimizer::AdamW;
use rankwise_runtime::{
    DType, Device, Elastic, Error, Graph, ReduceOp, Result, Session, Tensor, feeds, shape,
};

const SAMPLES: usize = 1000;
const HIDDEN: usize = 16;

fn table(shape: [usize; 2], values: impl Iterator<Item = f64>) -> Result<Tensor> {
    Ok(Tensor::from_slice(&Device::cpu(), &Vec::from_iter(values), &shape)?)
}

/// An ordinary data-parallel graph.
fn graph() -> Result<Graph> {
    let (graph, ramp) = (Graph::new(), || (0..HIDDEN).map(|at| at as f64));
    let [x, y] = ["x", "y"].map(|name| graph.input(name, DType::F64, shape!["batch", 1]));
    let weights = [
        graph.parameter("hidden", table([1, HIDDEN], ramp().map(f64::cos))?),
        graph.parameter("bias", table([1, HIDDEN], ramp().map(f64::sin))?),
        graph.parameter("output", table([HIDDEN, 1], ramp().map(|_| 0.0))?),
    ];
    let error = (x.matmul(&weights[0]) + &weights[1]).tanh().matmul(&weights[2]) - y;
    let loss = (&error * &error).mean_all();
    let gradients = loss.gradients(&weights)?;
    let gradients = Vec::from_iter(gradients.iter().map(|it| it.all_reduce(ReduceOp::Avg)));
    let updates = AdamW::new().updates(&weights, &gradients, &graph.scalar("rate", DType::F64))?;
    graph.define("train", &[("loss", &loss.all_reduce(ReduceOp::Avg))], &updates)?;
    Ok(graph)
}

/// Returns the last step's loss, unless this rank came too late for it.
fn train(steps: u64) -> Result<Option<f64>> {
    let mut job = Elastic::start(Session::builder(&graph()?), "train", Config::new(SAMPLES, 64)?)?;
    let mut loss = None;
    while job.step() < steps {
        // This rank's share of the step, and after a death, more.
        while let Some(batch) = job.next_batch()? {
            let x = || batch.indices.iter().map(|&at| 6.0 * at as f64 / SAMPLES as f64 - 3.0);
            let shape = [batch.indices.len(), 1];
            job.add(
                &feeds! { "x" => &table(shape, x())?, "y" => &table(shape, x().map(f64::sin))? },
            )?;
        }
        let rate = 0.01 / (1.0 + job.step() as f64 / 100.0);
        loss = job.update(&feeds! { "rate" => rate })?["loss"].to_vec()?.pop();
    }
    job.finish()?;
    Ok(loss)
}

fn main() -> anyhow::Result<()> {
    let steps = std::env::args().nth(1).map_or(Ok(50_000), |steps| steps.parse())?;
    match train(steps) {
        Ok(Some(loss)) => println!("loss {loss:.6e} in step {steps}"),
        Ok(None) => {}
        Err(Error::Elastic(end @ (Finished | Left(_)))) => println!("{end}"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

#[test]
fn it_learns() {
    let job = rankwise_harness::Job::new(2).only("auto").env("RANKWISE_JIT_INTERPRET", "1");
    job.run(|_| assert!(train(100).unwrap().unwrap() < 0.2, "it starts at 0.5"));
}
