use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::graph::Package;
use super::*;
use crate::shell::{cargo, output};

/// A graph of `(from, to)` edges. Names that start with `@` are outside packages.
fn breaches_of(edges: &[(&str, &str)]) -> Vec<String> {
    let names: BTreeSet<&str> = edges.iter().flat_map(|&(from, to)| [from, to]).collect();
    let index = |name| names.iter().position(|known| *known == name).unwrap();
    let packages = names.iter().map(|&name| Package {
        name: name.trim_start_matches('@').to_owned(),
        folder: (!name.starts_with('@')).then(|| name.to_owned()),
        dependencies: edges.iter().filter(|e| e.0 == name).map(|e| index(e.1)).collect(),
    });
    breaches(&Graph { packages: packages.collect() })
}

#[test]
fn arrows_may_skip_layers() {
    let edges = [("runtime/cli", "wire"), ("runtime", "jit"), ("collectives/torch", "devices")];
    assert_eq!(breaches_of(&edges), [""; 0]);
}

#[test]
fn sideways_and_upward_arrows_are_breaches() {
    for (from, to) in [
        ("wire", "devices"),
        ("devices", "wire"),
        ("transport", "devices"),
        ("collectives", "jit"),
        ("jit", "collectives"),
        ("runtime", "runtime/debugger"),
        ("runtime/onnx", "runtime/debugger"),
        ("runtime/watch", "runtime/debugger"),
        ("runtime/cli", "collectives/candle"),
    ] {
        assert_eq!(breaches_of(&[(from, to)]), [format!("{from} must not depend on {to}")]);
    }
}

#[test]
fn a_new_crate_needs_a_place() {
    let found = breaches_of(&[("utils", "wire")]);
    assert_eq!(found, ["utils has no place in xtask/src/layering/crates/mod.rs"]);
}

#[test]
fn tokio_is_reached_only_through_the_debugger() {
    let mut edges = vec![
        ("runtime/cli", "runtime/debugger"),
        ("runtime/debugger", "@tonic"),
        ("@tonic", "@tokio"),
    ];
    assert_eq!(breaches_of(&edges), [""; 0]);
    edges.push(("runtime/cli", "@tonic"));
    assert_eq!(
        breaches_of(&edges),
        ["tokio must stay inside runtime/debugger: runtime/cli -> tonic -> tokio"]
    );
}

#[test]
fn a_real_workspace_is_read_with_its_optional_renamed_and_dev_dependencies() {
    let top = tempfile::tempdir().unwrap();
    let add = |folder: &str, name: &str, rest: &str| {
        let folder = top.path().join(folder);
        fs::create_dir_all(folder.join("src")).unwrap();
        fs::write(folder.join("src/lib.rs"), "").unwrap();
        let manifest = format!("[package]\nname = '{name}'\nedition = '2024'\n{rest}");
        fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    };
    add("outside", "tokio", "");
    add("ws/wire", "a", "[dev-dependencies]\nb = { path = '../devices' }");
    let renamed = "rt = { package = 'tokio', path = '../../outside', optional = true }";
    add("ws/devices", "b", &format!("[dependencies]\n{renamed}"));
    let root = top.path().join("ws");
    fs::write(root.join("Cargo.toml"), "[workspace]\nresolver = '3'\nmembers = ['wire']").unwrap();
    output(cargo().current_dir(&root).args(["generate-lockfile", "--offline", "-q"])).unwrap();

    let error = check(&root).unwrap_err().to_string();
    assert!(error.contains("wire must not depend on devices"), "{error}");
    assert!(error.contains("inside runtime/debugger: devices -> tokio"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_two_crates_may_use_each_other(a in 0..LAYERS.len(), b in 0..LAYERS.len()) {
        prop_assume!(a != b);
        let (a, b) = (LAYERS[a].0, LAYERS[b].0);
        prop_assert!(!breaches_of(&[(a, b), (b, a)]).is_empty());
    }
}
