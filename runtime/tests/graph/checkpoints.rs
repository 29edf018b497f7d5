//! Checkpoints, across numbers of ranks and releases.

use std::fs;
use std::path::Path;

use rankwise_runtime::optimizer::Adam;
use rankwise_runtime::*;

use crate::support::*;

const SAMPLE: &[u8] = include_bytes!("samples/version-1.checkpoint");

fn graph(shape: &[usize]) -> Graph {
    let graph = Graph::new();
    let weights = [graph.parameter("w", counting(shape)), graph.parameter("b", counting(&[2]))];
    let _unrelated = graph.parameter("flags", tensor(&[true, false, true], &[3]));
    // Rank 0 alone has a slope, so that the sum has the same bits for any number of ranks.
    let share = graph.rank(WORLD, DType::F32).eq(0.0).cast(DType::F32);
    let gradients = weights.each_ref().map(|it| ((it - 1.5) * &share).all_reduce(ReduceOp::Sum));
    let updates = Adam::new().updates(&weights, &gradients, &graph.literal(0.25, DType::F32));
    graph.define("train", &[], &updates.unwrap()).unwrap();
    graph
}

/// Loads `from`, takes some steps, and saves `to`. Gives the file.
fn resume(graph: &Graph, size: usize, from: Option<&Path>, steps: usize, to: &Path) -> Vec<u8> {
    let files = ranks(size, |world| {
        let mut session = builder(graph).world(world).shard_updates(size != 5).build().unwrap();
        from.inspect(|from| session.load_checkpoint(from).unwrap());
        for _ in 0..steps {
            session.run("train", &[]).unwrap();
            assert_eq!(session.summary().sharded_updates, if size % 5 > 1 { 2 } else { 0 });
        }
        session.save_checkpoint(to).unwrap();
        fs::read(to).unwrap()
    });
    assert!(files.iter().all(|file| *file == files[0]));
    files.into_iter().next().unwrap()
}

#[test]
fn any_number_of_ranks_resumes_from_any_other() {
    let (graph, folder) = (graph(&[7, 3]), tempfile::tempdir().unwrap());
    let [early, late] = ["early", "late"].map(|name| folder.path().join(name));
    let expected = resume(&graph, 1, None, 5, &late);
    for saving in [1, 2, 3] {
        resume(&graph, saving, None, 2, &early);
        for loading in [1, 2, 5] {
            assert!(
                resume(&graph, loading, Some(&early), 3, &late) == expected,
                "{saving} {loading}"
            );
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn state_that_is_longer_than_a_chunk_keeps_its_order() {
    let (graph, folder) = (graph(&[1_100_003]), tempfile::tempdir().unwrap());
    let (path, mean) = (folder.path().join("file"), counting(&[1_100_003]));
    ranks(3, |world| {
        let mut session = builder(&graph).world(world).shard_updates(true).build().unwrap();
        session.set_parameter("optimizer/w/mean", &mean).unwrap();
        session.save_checkpoint(&path).unwrap();
    });
    // It is a file of weights too.
    let mut session = session(&graph);
    session.load_weights(&path).unwrap();
    assert!(bytes(&session.parameter("optimizer/w/mean").unwrap()) == bytes(&mean));
}

#[test]
fn long_state_that_is_sharded_resumes_on_other_ranks() {
    let (graph, folder) = (graph(&[1_100_003]), tempfile::tempdir().unwrap());
    let [early, late] = ["early", "late"].map(|name| folder.path().join(name));
    resume(&graph, 3, None, 1, &early);
    assert!(resume(&graph, 2, Some(&early), 1, &late) == resume(&graph, 1, None, 2, &late));
}

#[test]
fn the_sample_of_version_1_resumes() {
    let (graph, folder) = (graph(&[2, 2]), tempfile::tempdir().unwrap());
    let [sample, next] = ["sample", "next"].map(|name| folder.path().join(name));
    fs::write(&sample, SAMPLE).unwrap();
    let mut session = session(&graph);
    session.load_checkpoint(&sample).unwrap();
    assert_eq!(session.parameter("optimizer/w/steps").unwrap().to_vec::<i64>().unwrap(), [1]);
    assert_close(&floats(&session.parameter("w").unwrap()), &[0.25, 1.25, 1.75, 2.75], 1e-6);
    let mean = floats(&session.parameter("optimizer/w/mean").unwrap());
    assert_close(&mean, &[-0.15, -0.05, 0.05, 0.15], 1e-6);
    assert!(resume(&graph, 3, Some(&sample), 1, &next) == resume(&graph, 1, None, 2, &next));
}

#[test]
fn a_file_that_does_not_fit_is_refused_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut session) = (folder.path().join("file"), session(&graph(&[2, 2])));
    let before = all_parameters(&mut session);
    let mut refusal = |file: &[u8]| {
        fs::write(&path, file).unwrap();
        let error = session.load_checkpoint(&path).unwrap_err();
        assert!(
            matches!(error, Error::Format(_)) && all_parameters(&mut session) == before,
            "{error}"
        );
        error.to_string()
    };
    let with = |old: &str, new: &str| {
        let at = SAMPLE.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
        [&SAMPLE[..at], new.as_bytes(), &SAMPLE[at + old.len()..]].concat()
    };
    assert_says(
        refusal(&with("checkpoint\":\"1", "checkpoint\":\"3")),
        "version 3; this release reads 1 to 2",
    );
    assert_says(refusal(&with("rankwise.check", "somebody.check")), "is no checkpoint");
    assert_says(refusal(&with("\"flags\"", "\"frogs\"")), "no tensor named \"flags\"");
    assert_says(refusal(&with("[2,2]", "[1,4]")), "and not f32[2, 2]");
    assert_says(refusal(&[&SAMPLE[..SAMPLE.len() - 1], &[9]].concat()), "its checksum is wrong");
    for len in (0..SAMPLE.len()).step_by(7) {
        assert_says(refusal(&SAMPLE[..len]), "not a safetensors file");
    }
    assert_says(session.load_checkpoint(folder.path()).unwrap_err(), "not a regular file");
}

#[test]
fn a_save_that_fails_does_so_everywhere_and_keeps_the_old_file() {
    let (graph, folder) = (graph(&[2, 2]), tempfile::tempdir().unwrap());
    let path = folder.path().join("file");
    fs::write(&path, SAMPLE).unwrap();
    let trained = std::sync::Barrier::new(2);
    ranks(2, |world| {
        let mut session = builder(&graph).world(world).build().unwrap();
        session.run("train", &[]).unwrap();
        let error = session.save_checkpoint(folder.path().join("nowhere/file")).unwrap_err();
        assert!(matches!(error, Error::File { .. }), "{error}");
        assert_says(error, "No such file");
        session.run("train", &[]).unwrap();
        trained.wait();

        if world.rank() == 1 {
            return world.abort("it had to go");
        }
        assert_says(session.save_checkpoint(&path).unwrap_err(), "it had to go");
    });
    assert!(fs::read(&path).unwrap() == SAMPLE);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_parameter_in_which_ranks_differ_is_lost_only_with_leave() {
    let (graph, folder) = (graph(&[2, 2]), tempfile::tempdir().unwrap());
    let path = folder.path().join("file");
    ranks(3, |world| {
        let mut session = builder(&graph).world(world).build().unwrap();
        session.run("train", &[]).unwrap();
        session.set_parameter("flags", &tensor(&[world.rank() == 2; 3], &[3])).unwrap();
        assert_says(session.save_checkpoint(&path).unwrap_err(), "the ranks differ in: flags;");
        assert!(!path.exists());
        session.save_checkpoint_allowing(&path, |name| name == "flags").unwrap();
        session.load_checkpoint(&path).unwrap();
        assert_eq!(session.parameter("flags").unwrap().to_vec::<bool>().unwrap(), [false; 3]);
    });
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;
    use crate::gpu::take_gpu;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_gpu_takes_whole_updates_and_shares_checkpoints_with_the_cpu() {
        let _turn = take_gpu();
        rankwise_harness::Job::new(2).only("auto").run(|me| {
            let (world, graph) = (ProcessGroup::from_env().unwrap(), graph(&[2, 2]));
            let path = me.path("checkpoint");
            let mut on_cpu = Session::builder(&graph)
                .jit(interpreter())
                .world(&world)
                .shard_updates(true)
                .build()
                .unwrap();
            let mut on_gpu = builder(&graph).world(&world).shard_updates(true).build().unwrap();
            on_cpu.run("train", &[]).unwrap();
            on_cpu.save_checkpoint(&path).unwrap();
            on_gpu.load_checkpoint(&path).unwrap();
            for session in [&mut on_cpu, &mut on_gpu] {
                session.run("train", &[]).unwrap();
            }
            assert_eq!([&on_cpu, &on_gpu].map(|it| it.summary().sharded_updates), [2, 0]);
            let expected = all_parameters(&mut on_cpu);
            on_gpu.save_checkpoint(&path).unwrap();
            on_cpu.load_checkpoint(&path).unwrap();
            assert_eq!(all_parameters(&mut on_cpu), expected);
        });
    }
}
