use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_runtime::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value as Json;

use crate::support::*;

const SAMPLE: &[u8] = include_bytes!("samples/version-1.graph");

/// What the sample was saved from. It has most kinds of node.
fn sampler() -> Graph {
    let inner = Graph::new();
    let quantization = Quantization::new(QuantizedKind::I4, 0.25, 1).unwrap();
    let y = inner.input("x", DType::F32, shape!["n", ..]).quantize(quantization);
    inner.define("main", &[("y", &y)], &[]).unwrap();

    let graph = Graph::new();
    let (ids, table) =
        (graph.input("ids", DType::U8, ["batch"]), graph.parameter("table", random(&[3, 4], 0)));
    let scope = graph.scope("block");
    let call = graph
        .engine(Arc::new(GraphModel::new(&inner, "main").unwrap()))
        .quantized_output("y", quantization);
    let frozen = call.call(&[&graph.constant(random(&[1, 4], 1))]).unwrap()["y"].dequantize();
    let x = graph
        .concat(&[&table.lookup(&ids).slice(1, 1..), &frozen.broadcast_to(shape!["batch", 4])], 1);
    let x = (x.reshape(shape!["batch", ..]).permute(&[1, 0]).t() * table.max(0).mean_all())
        .pow_const(2.0);
    let x = x
        .matmul(&x.t())
        .matmul(&x)
        .to_device(DeviceId::Cpu)
        .all_gather()
        .reduce_scatter(ReduceOp::Avg);
    let loss = x.all_to_all().broadcast_from(0).cross_entropy(&ids).mean_all().named("loss");
    drop(scope);
    let updates = descend(&loss, |gradient| gradient.all_reduce(ReduceOp::ScaledSum(0.5)));
    graph.define("train", &[("loss", &loss)], &updates).unwrap();
    graph
}

fn train(graph: &Graph) -> Result<[f32; 2]> {
    let world = alone();
    let device = limited_device(1 << 20);
    let (mut session, ids) =
        (builder(graph).device(device).world(&world).build()?, tensor(&[2u8, 0], &[2]));
    let mut step = || {
        let outputs = session.run("train", &feeds!["ids" => &ids, "rate" => 1.0])?;
        Ok::<_, Error>(outputs.get("loss")?.to_vec::<f32>()?.iter().sum())
    };
    Ok([step()?, step()?])
}

#[test]
pub fn the_committed_sample_loads_and_trains() {
    let loaded = Graph::from_bytes(SAMPLE, &[]).unwrap();
    assert_eq!(loaded.to_bytes().unwrap(), SAMPLE);
    let losses = train(&loaded).unwrap();
    assert_eq!(losses, train(&sampler()).unwrap());
    assert!(losses[1] < losses[0], "{losses:?}");
}

#[test]
fn a_graph_comes_back_with_its_names_locations_and_behaviour() {
    let graph = sampler();
    let loaded = Graph::from_bytes(&graph.to_bytes().unwrap(), &[]).unwrap();
    let outline = |graph: &Graph| {
        let line = |it: &Node| {
            format!("{} {} {} {:?}", it.name(), it.location(), it.attributes(), it.outputs())
        };
        Vec::from_iter(graph.nodes().iter().map(line))
    };
    assert_eq!(outline(&loaded), outline(&graph));
    assert_eq!(train(&loaded).unwrap(), train(&graph).unwrap());
    // It can be built on.
    loaded.define("more", &[("twice", &(loaded.value("block/loss").unwrap() * 2.0))], &[]).unwrap();
}

fn with_parameters(tensors: &[(&str, Tensor)]) -> Session<'static> {
    let graph = Graph::new();
    tensors.iter().for_each(|(name, tensor)| drop(graph.parameter(name, tensor.clone())));
    session(&graph)
}

#[test]
pub fn weights_are_safetensors_that_others_read_and_write() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("it's here.safetensors");
    let packed =
        counting(&[3]).quantize(Quantization::new(QuantizedKind::U4, 1.0, 0).unwrap()).unwrap();
    let tensors = [
        ("flag", tensor(&[true], &[])),
        ("a/w", counting(&[2, 3]).permute(&[1, 0]).unwrap()),
        ("q", packed),
    ];
    with_parameters(&tensors).save_weights(&path).unwrap();
    let written = fs::read(&path).unwrap();
    let w = SafeTensors::deserialize(&written).unwrap().tensor("a/w").unwrap();
    assert_eq!(
        (w.dtype(), w.shape(), w.data()),
        (Dtype::F32, &[3, 2][..], &*bytes(&tensors[1].1).1)
    );

    let zeros = |(name, it): &(_, Tensor)| {
        (*name, Tensor::zeros(it.device(), it.element_type(), it.shape()).unwrap())
    };
    let mut session = with_parameters(&tensors.each_ref().map(zeros));
    session.load_weights(&path).unwrap();
    assert!(
        tensors
            .iter()
            .all(|(name, tensor)| bytes(&session.parameter(name).unwrap()) == bytes(tensor))
    );

    let mut session = with_parameters(&[("a", tensor(&[0u8], &[1])), ("b", tensor(&[0u8], &[1]))]);
    let mut load = |b: (&str, Dtype, Vec<usize>)| {
        let views = [("a", Dtype::U8, vec![1]), b]
            .map(|it| (it.0, TensorView::new(it.1, it.2, &[7]).unwrap()));
        fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
        let outcome = session.load_weights(&path).map_err(|error| error.to_string());
        (outcome, session.parameter("a").unwrap().to_vec::<u8>().unwrap()[0])
    };
    for (b, reason) in [
        (("c", Dtype::U8, vec![1]), "it's here.safetensors: it has no tensor named \"b\""),
        (("b", Dtype::I8, vec![1]), "its b is I8[1], and not u8[1]"),
        (("b", Dtype::U8, vec![]), "its b is U8[], and not u8[1]"),
    ] {
        let (outcome, a) = load(b);
        assert_says(outcome.unwrap_err(), reason);
        assert_eq!(a, 0);
    }
    assert_eq!(load(("b", Dtype::U8, vec![1])), (Ok(()), 7));
    assert_says(Graph::load(&path, &[]).unwrap_err(), "holds tensors, but no graph");
}

#[test]
fn a_reader_sees_a_whole_file_at_every_moment_and_a_failure_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    let mut sessions = [1, 2]
        .map(|value: u8| with_parameters(&[("w", tensor(&vec![value; 1 << 18], &[1 << 18]))]));
    sessions[0].save_weights(&path).unwrap();
    std::thread::scope(|scope| {
        let (sessions, path) = (&mut sessions, &path);
        let writer = scope
            .spawn(move || (0..10).for_each(|at| sessions[at % 2].save_weights(path).unwrap()));
        while !writer.is_finished() {
            let file = fs::read(path).unwrap();
            let w = SafeTensors::deserialize(&file).unwrap().tensor("w").unwrap();
            assert!(w.data().iter().all(|&byte| byte == w.data()[0] && byte > 0));
        }
    });
    fs::create_dir(folder.path().join("taken")).unwrap();
    assert_says(sessions[0].save_weights(folder.path().join("taken")).unwrap_err(), "cannot write");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    assert_says(Graph::load(folder.path(), &[]).unwrap_err(), "not a regular file");
}

/// The sample with another graph text, under a checksum that is right.
fn forge(version: u32, text: &[u8]) -> Vec<u8> {
    let mut tensors = SafeTensors::deserialize(SAMPLE).unwrap().tensors();
    tensors.retain(|(name, _)| name != "#graph");
    tensors.push(("#graph".into(), TensorView::new(Dtype::U8, vec![text.len()], text).unwrap()));
    let plain = safetensors::serialize(tensors.clone(), None).unwrap();
    let data = &plain[8 + SafeTensors::read_metadata(&plain).unwrap().0..];
    let stamp = format!("{version} {:08x}", crc32fast::hash(data));
    safetensors::serialize(tensors, Some(HashMap::from([("rankwise.graph".into(), stamp)])))
        .unwrap()
}

fn sample_text() -> &'static [u8] {
    SafeTensors::deserialize(SAMPLE).unwrap().tensor("#graph").unwrap().data()
}

#[test]
fn damage_and_other_versions_are_refused() {
    let refusal = |bytes: &[u8]| Graph::from_bytes(bytes, &[]).unwrap_err();
    Graph::from_bytes(&forge(1, sample_text()), &[]).unwrap();
    assert_says(refusal(&forge(2, sample_text())), "it has version 2; this release reads 1");
    assert_says(refusal(&forge(1, &[b'['; 100_000])), "can't be read");
    (0..SAMPLE.len()).step_by(7).for_each(|len| drop(refusal(&SAMPLE[..len])));
    for at in (0..SAMPLE.len()).filter(|at| *at < 600 || at % 13 == 0) {
        let mut damaged = SAMPLE.to_vec();
        damaged[at] ^= 0x10;
        refusal(&damaged);
    }
    // Sizes whose sum wraps round to the length of the file.
    let size = (1u64 << 61) - 1;
    let entry = |at| {
        format!(
            r#""t{at}":{{"dtype":"U8","shape":[{size}],"data_offsets":[{},{}]}}"#,
            at * size,
            (at + 1) * size
        )
    };
    let header = format!("{{{}}}", Vec::from_iter((0..8).map(entry)).join(","));
    assert_says(
        refusal(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()),
        "it lists",
    );

    let nest = |graph: Graph| {
        let outer = Graph::new();
        let y = outer.engine(Arc::new(GraphModel::new(&graph, "f0").unwrap())).call(&[]).unwrap();
        define(&[&y[0]], &[], &outer);
        outer
    };
    let seed = Graph::new();
    define(&[&seed.literal(1, DType::U8)], &[], &seed);
    let deep = (0..8).fold(seed, |graph, _| nest(graph));
    Graph::from_bytes(&deep.to_bytes().unwrap(), &[]).unwrap();
    assert_says(refusal(&nest(deep).to_bytes().unwrap()), "more than 8 deep");
}

/// The JSON pointer of every part.
fn pointers(json: &Json, path: String, all: &mut Vec<String>) {
    match json {
        Json::Array(items) => {
            items.iter().enumerate().for_each(|(at, it)| pointers(it, format!("{path}/{at}"), all))
        }
        Json::Object(fields) => fields
            .iter()
            .filter(|it| it.0 != "at")
            .for_each(|(name, it)| pointers(it, format!("{path}/{name}"), all)),
        _ => {}
    }
    all.push(path);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default()
    })]

    /// The checksum is no defence against intent, so the text must be safe to load and to run.
    #[test]
    fn a_hostile_graph_gives_an_error_or_runs(seed: u64) {
        let (mut random, mut all) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut json: Json = serde_json::from_slice(sample_text()).unwrap();
        pointers(&json, String::new(), &mut all);
        let (target, extremes) = (random.choice(&all).unwrap(), [u64::MAX, i64::MAX as u64, 1 << 40, 1 << 62]);
        let last = target.rsplit('/').next().unwrap();
        let cousins = Vec::from_iter(all.iter().filter(|it| it.ends_with(last) && it.len().abs_diff(target.len()) < 3));
        let new = match (json.pointer(target).unwrap().is_number(), random.u8(..4)) {
            (true, 0) => (*random.choice(&extremes).unwrap()).into(),
            (true, 1) => (*random.choice(&[-1, -2, i64::MIN]).unwrap()).into(),
            (true, _) => random.u8(..6).into(),
            (false, _) => json.pointer(random.choice(cousins).unwrap()).unwrap().clone(),
        };
        *json.pointer_mut(target).unwrap() = new;
        let outcome = Graph::from_bytes(&forge(1, json.to_string().as_bytes()), &[]).and_then(|it| train(&it));
        prop_assert!(!matches!(outcome, Err(Error::Unsound { .. })), "{outcome:?}");
    }
}

#[test]
fn first_values_are_never_saved_or_hosted_in_place_of_trained_ones() {
    let (graph, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let [w, frozen] = ["w", "frozen"].map(|name| graph.parameter(name, counting(&[2])));
    graph.define("train", &[], &[w.assign(&(&w + 1.0))]).unwrap();
    graph.define("read", &[("w", &w)], &[]).unwrap();
    graph.define("other", &[("frozen", &frozen)], &[]).unwrap();
    let path = folder.path().join("file");
    let saved = || floats(&session(&Graph::load(&path, &[]).unwrap()).parameter("w").unwrap());

    let mut trainer = session(&graph.to_device(DeviceId::Cpu));
    trainer.run("read", &[]).unwrap();
    graph.save(&path).unwrap();
    trainer.run("train", &[]).unwrap();
    trainer.save(&path).unwrap();
    for error in
        [graph.save(&path).err(), graph.to_bytes().err(), GraphModel::new(&graph, "read").err()]
    {
        assert_says(
            error.unwrap(),
            "a session has changed these parameters since: w; use session.",
        );
    }
    assert_eq!(saved(), [1.0, 2.0]);
    GraphModel::new(&graph, "other").unwrap();
    trainer.set_parameter("frozen", &random(&[2], 0)).unwrap();
    assert_says(GraphModel::new(&graph, "other").unwrap_err(), "since: frozen;");
    graph.untrained().save(&path).unwrap();
    assert_eq!(saved(), [0.0, 1.0]);
}

fn quantized(kind: QuantizedKind, scale: f32, zero_point: i32, shape: &[usize]) -> Tensor {
    counting(shape).quantize(Quantization::new(kind, scale, zero_point).unwrap()).unwrap()
}

/// What the samples with scales were saved from.
fn with_scales() -> [(&'static str, Tensor); 3] {
    [
        ("a", quantized(QuantizedKind::I8, 0.1, 0, &[2, 3])),
        ("b", quantized(QuantizedKind::U4, 0.5, 1, &[2, 3])),
        ("c", tensor(&[7i8; 6], &[2, 3])),
    ]
}

#[test]
fn integers_are_never_loaded_under_another_scale() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["weights", "checkpoint", "graph", "sample weights", "sample checkpoint"];
    let [weights, checkpoint, graph, sample_weights, sample_checkpoint] =
        files.map(|name| folder.path().join(name));
    let source = with_parameters(&with_scales());
    source.save_weights(&weights).unwrap();
    source.save_checkpoint(&checkpoint).unwrap();
    source.save(&graph).unwrap();
    fs::write(&sample_weights, include_bytes!("samples/version-1.weights")).unwrap();
    fs::write(&sample_checkpoint, include_bytes!("samples/version-2.checkpoint")).unwrap();

    let wrong = [
        (0, quantized(QuantizedKind::I8, 0.2, 0, &[2, 3]), "its a is qi8(scale 0.1, zero point 0)"),
        (0, quantized(QuantizedKind::I8, 0.1, 1, &[2, 3]), "and not qi8(scale 0.1, zero point 1)"),
        (0, tensor(&[0i8; 6], &[2, 3]), "and not i8[2, 3]"),
        (1, quantized(QuantizedKind::I4, 0.5, 1, &[2, 3]), "its b is qu4"),
        (1, quantized(QuantizedKind::U4, 0.5, 1, &[3, 2]), "[2, 3], and not"),
        (2, quantized(QuantizedKind::I8, 0.1, 0, &[2, 3]), "its c is plain integers"),
    ];
    for name in files {
        let load = |tensors: &[(&str, Tensor)]| {
            let (mut session, path) = (with_parameters(tensors), folder.path().join(name));
            let mut outcomes = vec![session.load_weights(&path)];
            outcomes.extend(name.ends_with("checkpoint").then(|| session.load_checkpoint(&path)));
            (session, outcomes)
        };
        let zeros = |it: Tensor| Tensor::zeros(it.device(), it.element_type(), it.shape()).unwrap();
        let (mut session, outcomes) = load(&with_scales().map(|it| (it.0, zeros(it.1))));
        outcomes.into_iter().for_each(Result::unwrap);
        assert_eq!(
            all_parameters(&mut session),
            with_scales().map(|it| (it.0.into(), bytes(&it.1).1))
        );
        for (place, tensor, reason) in &wrong {
            let mut tensors = with_scales();
            tensors[*place].1 = tensor.clone();
            load(&tensors).1.into_iter().for_each(|it| assert_says(it.unwrap_err(), reason));
        }
    }

    // A file that names no scales is taken at the graph's word.
    let view = TensorView::new(Dtype::I8, vec![2, 3], &[20; 6]).unwrap();
    fs::write(&weights, safetensors::serialize([("a", view)], None).unwrap()).unwrap();
    let mut session = with_parameters(&with_scales()[..1]);
    session.load_weights(&weights).unwrap();
    assert_eq!(floats(&session.parameter("a").unwrap().dequantize().unwrap()), [2.0; 6]);

    for path in [checkpoint, graph] {
        let mut damaged = fs::read(&path).unwrap();
        *damaged.last_mut().unwrap() ^= 1;
        fs::write(&path, damaged).unwrap();
        assert_says(session.load_weights(&path).unwrap_err(), "its checksum is wrong");
    }
}
