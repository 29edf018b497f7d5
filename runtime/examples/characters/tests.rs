use super::*;
use rankwise_harness::{Job, Rank};

#[test]
fn any_number_of_ranks_learns_the_same() {
    let cache = tempfile::tempdir().unwrap();
    let mut alone: Vec<f32> = Vec::new();
    for ranks in 1..=3 {
        let job = Job::new(ranks).env("RANKWISE_JIT_CACHE", cache.path());
        job.run_and_check(be_a_rank, |board| {
            let all =
                |what| Vec::from_iter((0..ranks).map(|rank| board.read(format!("{what}-{rank}"))));
            for posts in [all("losses"), all("prediction")] {
                assert!(posts.iter().all(|post| *post == posts[0]), "{ranks} ranks disagree");
            }
            let losses: Vec<f32> = serde_json::from_str(&board.read("losses-0")).unwrap();
            assert!(losses[59] < 0.65 * losses[0], "the loss does not fall: {losses:?}");
            if ranks == 1 {
                alone.clone_from(&losses);
            }
            for (step, (loss, alone)) in losses.iter().zip(&alone).enumerate() {
                assert!((loss - alone).abs() < 1e-4, "{ranks} ranks, step {step}: {loss} {alone}");
            }
        });
    }
}

fn be_a_rank(me: &Rank) {
    // Three ranks can't share this batch evenly.
    let args = Args::parse_from(["characters", "--steps=60", "--batch=64"]);
    let (world, text) = (ProcessGroup::from_env().unwrap(), Text::load(None).unwrap());
    let graph = model::graph(text.alphabet_size(), world.rank() as u64).unwrap();
    let builder = Session::builder(&graph).world(&world);
    let mut session = builder.shard_updates(world.size() == 3).build().unwrap();
    let steps = train(&mut session, &world, &text, &args).unwrap();
    let summary = session.summary();
    assert_eq!((summary.products, summary.collectives, summary.copies), (9, 8, 0));
    let sharded = if world.size() == 3 { 7 } else { 0 };
    assert_eq!((summary.sharded_updates, summary.kernels), (sharded, 21 - sharded));

    let prediction = predict(&mut session, text.batch(1, 0)[0].context).unwrap();
    assert!((prediction.iter().sum::<f32>() - 1.0).abs() < 1e-5);
    me.post(format!("prediction-{}", me.rank), format!("{prediction:?}"));
    me.post(
        format!("losses-{}", me.rank),
        format!("{:?}", Vec::from_iter(steps.iter().map(|it| it.0))),
    );
}

#[test]
fn a_job_resumes_on_another_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let mut losses: Vec<Vec<f32>> = Vec::new();
    for (ranks, file, steps) in [(1, "whole", 6), (3, "parts", 3), (2, "parts", 3)] {
        let job = Job::new(ranks).only("auto").env("RANKWISE_JIT_INTERPRET", "1");
        let be_a_rank = |me: &Rank| {
            let file = format!("--checkpoint={}", std::env::var("CHECKPOINT").unwrap());
            let args =
                Args::parse_from(["characters", "--batch=8", &format!("--steps={steps}"), &file]);
            let (world, text) = (ProcessGroup::from_env().unwrap(), Text::load(None).unwrap());
            let graph = model::graph(text.alphabet_size(), world.rank() as u64).unwrap();
            let builder = Session::builder(&graph).world(&world);
            let mut session = builder.shard_updates(ranks == 3).build().unwrap();
            let steps = train(&mut session, &world, &text, &args).unwrap();
            me.post(
                format!("losses-{}", me.rank),
                format!("{:?}", Vec::from_iter(steps.iter().map(|it| it.0))),
            );
        };
        job.env("CHECKPOINT", folder.path().join(file)).run_and_check(be_a_rank, |board| {
            losses.push(serde_json::from_str(&board.read("losses-0")).unwrap());
            if let [whole, first, second] = &losses[..] {
                let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-4;
                assert!(first.iter().chain(second).zip(whole).all(is_close), "{losses:?}");
            }
        });
    }
}
