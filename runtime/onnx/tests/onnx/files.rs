//! Reading models, their weight files, and bundles of both.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_devices::Device;
use rankwise_onnx::{OnnxFormat, OnnxModel, Options};
use rankwise_runtime::engine::{EngineError, Format, Model, Port};

use crate::build::{self, F32, I4, STRING, external_weight, field, input, node, output, weight};
use crate::engine::{run, values};
use crate::{assert_fails, floats, load};

const BUNDLE: &[u8] = include_bytes!("samples/version-1.bundle");

fn open(path: impl AsRef<Path>) -> Result<OnnxModel, EngineError> {
    OnnxModel::open(path, &Options::default())
}

/// `y = x * w`, where `w` is the second and third float of `file`.
fn scaling(file: &str) -> Vec<u8> {
    let weight = external_weight("w", &[2], file, 4);
    build::model(&[input("x", F32, "n 2"), weight, node("Mul x w -> y"), output("y", F32, "n 2")])
}

pub fn folder_with_weights() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("it's here/data")).unwrap();
    fs::write(folder.path().join("it's here/data/w"), build::floats(&[0., 2., 3.])).unwrap();
    fs::write(folder.path().join("it's here/model.onnx"), scaling("data/w")).unwrap();
    folder
}

#[test]
fn ports_are_read_without_the_library() {
    let model = load(&[
        input("x", F32, "batch 3 ?"),
        input("w", F32, "1"),
        input("packed", I4, ""),
        weight("w", F32, &[1], &[0; 4]),
        output("y", F32, "batch"),
    ]);
    let ports = Vec::from_iter(model.inputs().iter().chain(model.outputs()).map(Port::to_string));
    assert_eq!([&ports[0], &ports[2]], ["x: f32[batch, 3, ?]", "y: f32[batch]"]);
    assert_eq!((model.inputs().len(), model.inputs()[1].element_type.bits()), (2, 4));
}

#[test]
fn what_is_no_usable_model_is_named() {
    let from = |bytes: &[u8]| OnnxModel::from_bytes(bytes, &Options::default());
    assert_fails(from(b""), "not an ONNX file");
    assert_fails(from(b"<!DOCTYPE html>"), "not an ONNX file");
    assert_fails(from(&scaling("w")[..40]), "cut short");
    assert_fails(from(&scaling("w")), r#"its weights are in "w""#);
    assert_fails(
        from(&build::model(&[input("text", STRING, "1"), output("y", F32, "1")])),
        "strings",
    );
    let nested = (0..40).fold(Vec::new(), |graph, _| field(1, field(5, field(6, graph))));
    assert_fails(from(&field(7, nested)), "nest more than");
    assert_fails(open("/dev/null"), "not a regular file");
    assert_fails(open("/no/such/model.onnx"), "No such file");
}

#[test]
fn weights_outside_the_models_folder_are_refused() {
    let folder = folder_with_weights();
    let (secret, model) =
        (folder.path().join("secret"), folder.path().join("it's here/other.onnx"));
    fs::write(&secret, [0; 12]).unwrap();
    symlink(&secret, model.with_file_name("link")).unwrap();
    for (location, words) in [
        ("../secret", "outside the model's folder"),
        (secret.to_str().unwrap(), "outside the model's folder"),
        ("link", "outside the model's folder"),
        ("data", "not a file"),
        ("lost", "No such file"),
    ] {
        fs::write(&model, scaling(location)).unwrap();
        assert_fails(open(&model), words);
    }
    let mut bundle = BUNDLE.to_vec();
    let at = bundle.windows(6).rposition(|name| name == b"data/w").unwrap();
    bundle[at..at + 6].copy_from_slice(b"../out");
    assert_fails(OnnxFormat::default().load(&bundle), "outside the model's folder");
}

#[test]
fn a_bundle_is_written_as_version_1_was_and_others_are_refused() {
    let folder = folder_with_weights();
    let model = open(folder.path().join("it's here/model.onnx")).unwrap();
    assert_eq!(model.to_bytes().unwrap(), BUNDLE);
    assert_eq!(OnnxFormat::default().load(BUNDLE).unwrap().to_bytes().unwrap(), BUNDLE);
    assert_fails(OnnxFormat::default().load(b"\0rankwise onnx bundle 2\n"), "not of version 1");
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn external_weights_work_from_a_folder_a_hubs_cache_and_a_bundle() {
    let folder = folder_with_weights();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir_all(at("snapshot/data")).unwrap();
    symlink(at("it's here/model.onnx"), at("snapshot/model.onnx")).unwrap();
    symlink(at("it's here/data/w"), at("snapshot/data/w")).unwrap();
    let engine_of = |model: &dyn Model| {
        values(&run(model, &Device::cpu(), &[&floats(&[5., 7.], &[1, 2])]).unwrap())
    };
    for path in ["it's here/model.onnx", "snapshot/model.onnx"] {
        assert_eq!(engine_of(&open(at(path)).unwrap()), [[10., 21.]]);
    }
    assert_eq!(engine_of(&*OnnxFormat::default().load(BUNDLE).unwrap()), [[10., 21.]]);
    fs::write(at("it's here/data/w"), [0; 5]).unwrap();
    assert_fails(
        open(at("it's here/model.onnx")).unwrap().engine(&Device::cpu()),
        "cannot load the model",
    );
}

#[test]
fn only_its_user_can_read_an_unpacked_bundle() {
    let model = OnnxModel::from_bytes(BUNDLE, &Options::default()).unwrap();
    let [weights] = &model.weight_files()[..] else { panic!("the sample has one weight file") };
    assert!(weights.is_file() && weights.ends_with("data/w"));
    let folder = weights.ancestors().nth(2).unwrap();
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o077, 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_bytes_give_an_error_or_a_model_with_outputs(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        is_bundle: bool,
    ) {
        let plain = build::model(&[input("x", F32, "n 2"), node("Neg x -> y"), output("y", F32, "n 2")]);
        let mut bytes = if is_bundle { BUNDLE.to_vec() } else { plain };
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        if let Ok(model) = OnnxFormat::default().load(&bytes) {
            assert!(!model.outputs().is_empty());
        }
    }
}
