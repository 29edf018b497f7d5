//! A graph that trains through deaths and joins.

use std::sync::Arc;

use rankwise_collectives::store::FileStore;
use rankwise_harness::Job;
use rankwise_runtime::elastic::Config;
use rankwise_runtime::optimizer::AdamW;
use rankwise_runtime::*;

use crate::support::*;

const SAMPLES: usize = 50;
const BATCH: usize = 16;

fn config() -> Config {
    let mut config = Config::new(SAMPLES, BATCH).unwrap();
    (config.shuffle, config.options.token) = (false, Some("secret".into()));
    config
}

/// A regression with AdamW, which also keeps a running mean of its inputs.
fn graph(seed: u64, decay: f64) -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F64, shape!["batch", 5]);
    let w = graph.parameter("w", tensor(&noise(&[3, 2], seed), &[3, 2]));
    let seen = graph.parameter("seen", tensor(&[0f64; 5], &[5]));
    let error = x.slice(1, 0..3).matmul(&w).tanh() - x.slice(1, 3..5);
    let loss = (&error * &error).mean_all();
    let gradient = loss.gradients(std::slice::from_ref(&w)).unwrap()[0].all_reduce(ReduceOp::Avg);
    let (adam, rate) = (AdamW::new().weight_decay(decay), graph.scalar("rate", DType::F64));
    let mut updates = adam.updates(&[w], &[gradient], &rate).unwrap();
    updates.push(seen.assign(&(&seen * 0.9 + x.mean(0).all_reduce(ReduceOp::Avg))));
    let outputs = [("own", &loss), ("loss", &loss.all_reduce(ReduceOp::Avg))];
    graph.define("train", &outputs, &updates).unwrap();
    graph
}

fn rows(indices: &[usize]) -> Tensor {
    let values = indices.iter().flat_map(|&index| noise(&[5], 100 + index as u64));
    tensor(&Vec::from_iter(values), &[indices.len(), 5])
}

fn rate(step: u64) -> f64 {
    0.1 / (10 + step) as f64
}

fn start(group: ProcessGroup, graph: &Graph, config: Config) -> Elastic<'static> {
    Elastic::start_in(Arc::new(group), builder(graph), "train", config).unwrap()
}

fn batches(job: &mut Elastic<'_>, after_each: impl Fn(u64)) {
    while let Some(batch) = job.next_batch().unwrap() {
        let outputs = job.add(&feeds!["x" => &rows(&batch.indices)]).unwrap();
        assert_eq!(Vec::from_iter(outputs.iter().map(|it| it.0)), ["own"]);
        after_each(job.step());
    }
}

fn update(job: &mut Elastic<'_>) -> Result<f64> {
    Ok(job.update(&feeds!["rate" => rate(job.step())])?["loss"].to_vec()?[0])
}

/// Requires the parameters and the last loss of a plain session that had the whole of each step.
fn assert_undisturbed(job: &mut Elastic<'_>, loss: f64) {
    let (mut plain, mut last) = (builder(&graph(0, 0.1)).world(alone()).build().unwrap(), 0.0);
    for step in 0..job.step() as usize {
        let x = rows(&Vec::from_iter((0..BATCH).map(|place| (step * BATCH + place) % SAMPLES)));
        let outputs = plain.run("train", &feeds!["x" => &x, "rate" => rate(step as u64 + 1)]);
        last = outputs.unwrap()["loss"].to_vec().unwrap()[0];
    }
    assert!((loss - last).abs() < 1e-10, "{loss} {last}");
    for name in ["w", "seen", "optimizer/w/mean", "optimizer/w/square"] {
        let [ours, theirs] = [&*job.session(), &plain]
            .map(|it| it.parameter(name).unwrap().to_vec::<f64>().unwrap());
        assert!(
            ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 1e-10),
            "{ours:?} {theirs:?}"
        );
    }
}

#[test]
fn a_death_and_a_newcomer_leave_the_parameters_of_one_undisturbed_rank() {
    // Rank 0 dies during a step, or when the others need it to compare the learning rate.
    for is_in_batch in [true, false] {
        Job::new(4).label(is_in_batch).run_and_check(
            |me| {
                let (graph, mut config) = (graph(me.rank as u64, 0.1), config());
                let mut job = if me.rank < 3 {
                    let (store, options) =
                        (FileStore::open(me.path("store")), config.options.clone());
                    let group = ProcessGroup::from_store(&store.unwrap(), me.rank, 3, options);
                    start(group.unwrap(), &graph, config)
                } else {
                    me.read("death");
                    config.join = vec![me.read("address-2").parse().unwrap()];
                    Elastic::start(builder(&graph), "train", config).unwrap()
                };
                me.post(format!("address-{}", me.rank), job.inner().address());
                let strike = |step| _ = ((me.rank, step) == (0, 2)).then(|| me.die());
                let (mut end, mut loss) = (u64::MAX, 0.0);
                while job.step() < end {
                    batches(&mut job, strike);
                    strike(job.step() * u64::from(!is_in_batch));
                    loss = update(&mut job).unwrap();
                    if job.step() > 3 && job.inner().group().is_some_and(|it| it.size() == 3) {
                        end = end.min(job.step() + 5);
                    }
                    std::thread::sleep(std::time::Duration::from_millis(5));
                }
                job.finish().unwrap();
                assert_undisturbed(&mut job, loss);
                me.post(
                    format!("model-{}", me.rank),
                    format!("{:?}", all_parameters(job.session())),
                );
            },
            |board| {
                let models = [1, 2, 3].map(|rank| board.read(format!("model-{rank}")));
                assert!(models.iter().all(|it| *it == models[0]), "{models:?}");
            },
        );
    }
}

#[test]
fn version_1_of_a_checkpoint_resumes() {
    let (folder, name, mut config) =
        (tempfile::tempdir().unwrap(), "step-000000001.ckpt", config());
    std::fs::copy(format!("tests/graph/samples/{name}"), folder.path().join(name)).unwrap();
    config.checkpoints = Some(folder.path().into());
    let mut job = start(alone(), &graph(1, 0.1), config);
    batches(&mut job, drop);
    let loss = update(&mut job).unwrap();
    assert_eq!(job.step(), 2);
    assert_undisturbed(&mut job, loss);
}

#[test]
fn a_job_resumes_from_its_checkpoint_with_a_graph_that_it_has_saved() {
    let (folder, mut config, mut graph) = (tempfile::tempdir().unwrap(), config(), graph(0, 0.1));
    config.checkpoints = Some(folder.path().into());
    for first in [0, 1] {
        let mut job = start(alone(), &graph, config.clone());
        assert_eq!(job.step(), first);
        graph = job.session().to_graph().unwrap();
        batches(&mut job, drop);
        let loss = update(&mut job).unwrap();
        job.finish().unwrap();
        assert_undisturbed(&mut job, loss);
    }
}

#[test]
fn a_rank_that_would_update_by_other_numbers_is_stopped_and_the_others_go_on() {
    Job::new(4).only("auto").run(|me| {
        let graph = graph(0, if me.rank == 3 { 0.2 } else { 0.1 });
        let mut job = Elastic::start(builder(&graph), "train", config()).unwrap();
        batches(&mut job, drop);
        if me.rank == 3 {
            let error = job.update(&feeds!["rate" => 0.5]).unwrap_err();
            assert_says(error, "differ in: rate, constants; the values on rank 3 are not");
            return assert_says(job.next_batch().unwrap_err(), "but update comes next");
        }
        update(&mut job).unwrap();
        batches(&mut job, drop);
        let loss = update(&mut job).unwrap();
        job.finish().unwrap();
        assert_undisturbed(&mut job, loss);
    });
}

#[test]
fn calls_out_of_turn_are_refused_and_a_wrong_feed_can_be_mended() {
    let mut job = start(alone(), &graph(0, 0.1), config());
    assert_says(job.update(&[]).unwrap_err(), "update was called, but next_batch comes next");
    let x = rows(&job.next_batch().unwrap().unwrap().indices);
    assert_says(job.add(&[]).unwrap_err(), "it is not fed");
    assert_says(job.next_batch().unwrap_err(), "but add comes next");
    job.add(&feeds!["x" => &x]).unwrap();
    assert_says(job.add(&feeds!["x" => &x]).unwrap_err(), "but next_batch comes next");
    assert!(job.next_batch().unwrap().is_none());
    assert_says(job.update(&[]).unwrap_err(), "it is not fed");
    assert_says(job.finish().unwrap_err(), "but update comes next");
    let loss = update(&mut job).unwrap();
    assert_undisturbed(&mut job, loss);
}

#[test]
fn what_depends_on_the_membership_is_refused() {
    let refusal = |builder, function: &str| {
        Elastic::start_in(Arc::new(alone()), builder, function, config()).unwrap_err()
    };
    let graph = graph(0, 0.1);
    assert_says(
        refusal(builder(&graph).shard_updates(true), "train"),
        "remove shard_updates(true)",
    );
    assert_says(refusal(builder(&graph).world(alone()), "train"), "forms its own groups");

    let [x, seen] = ["x", "seen"].map(|name| graph.value(name).unwrap());
    let mean = x.mean(0).all_reduce(ReduceOp::Avg);
    for (value, words) in [
        (x.mean(0).all_reduce(ReduceOp::Sum), "only collective is all_reduce(Avg)"),
        (mean.all_reduce(ReduceOp::Avg), "follows another all-reduce"),
        (&x - &mean, "reads both"),
        (x.all_reduce(ReduceOp::Avg), "a fixed shape, not f64[batch, 5]"),
        (graph.ranks(WORLD, DType::F64), "ranks change"),
    ] {
        let function = define(&[&value], &[], &graph);
        assert_says(refusal(builder(&graph), &function), words);
    }
    let function = define(&[], &[seen.assign(&x.mean(0))], &graph);
    assert_says(refusal(builder(&graph), &function), "updated from a rank's own batch");
}
