//! ONNX Runtime behind the engine operator and `rankwise infer`, beside Python's onnxruntime.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect::expect;
use crate::lab::job::{last_report, number, reports};
use crate::lab::onnx::{MINILM, library, python};
use crate::lab::peers::ONNX;
use crate::lab::{Lab, Need, test_command};
use crate::shell::run;

const TARGETS: &[&str] = &["--test=onnx", "--example=head"];
const SELF_CONTAINED: [&str; 3] = ["--skip=cases::", "--skip=minilm", "--skip=cuda::provider::"];
const OLD: [&str; 2] = ["onnxruntime-1.30.0", "onnxruntime-1.20.1"];
/// Far fewer would mean that the script which picks them is broken.
const LEAST_NODE_TESTS: f64 = 1400.0;

pub const TESTS: &[Need] = &[Need::Peer(ONNX), Need::Tests(TARGETS)];
pub const WITH_MINILM: &[Need] = &[TESTS[0], TESTS[1], Need::OnnxFiles(MINILM)];
pub const WITH_OLD: &[Need] =
    &[TESTS[0], TESTS[1], Need::OnnxFiles(OLD[0]), Need::OnnxFiles(OLD[1])];

fn ignored_tests(library: &Path) -> Command {
    let mut command = test_command(TARGETS);
    command.args(["--", "--ignored"]).env("ORT_DYLIB_PATH", library);
    // That is for the crate to set.
    command.env_remove("ORT_DISABLE_TELEMETRY");
    command
}

pub fn engine(_: &Lab) -> Result<()> {
    run(ignored_tests(&library()).args(SELF_CONTAINED))
}

pub fn old_versions(_: &Lab) -> Result<()> {
    let libraries = OLD.map(|name| ONNX.folder().join(name).join("onnxruntime"));
    libraries.iter().try_for_each(|library| run(ignored_tests(library).args(SELF_CONTAINED)))
}

/// Has Python write cases, and the crate replay them. Returns Python's counts.
fn replay(lab: &Lab, kind: &str, models: Option<PathBuf>) -> Result<Value> {
    let mut write = python("tests/onnx_cases.py");
    let written = last_report(write.arg(kind).arg(&lab.scratch).args(models))?;
    let mut test = ignored_tests(&library());
    let replayed = reports(test.args(["cases::", "--nocapture"]).env("ONNX_CASES", &lab.scratch))?;
    expect(&replayed.into(), &json!([{"passed": written["cases"]}]))?;
    Ok(written)
}

pub fn nodes(lab: &Lab) -> Result<()> {
    let counts = replay(lab, "nodes", None)?;
    let [all, plain, passed, version] =
        ["all", "plain", "cases", "onnxruntime"].map(|it| &counts[it]);
    let version = version.as_str().unwrap_or_default();
    println!(
        "{all} node tests, {plain} with plain numeric tensors, of which ONNX Runtime {version} \
         passes {passed}, and our operator all {passed}"
    );
    ensure!(number(&counts, "cases")? >= LEAST_NODE_TESTS, "only {passed} were run");
    Ok(())
}

pub fn minilm(lab: &Lab) -> Result<()> {
    let counts = replay(lab, "minilm", Some(ONNX.folder().join(MINILM).join("onnx")))?;
    expect(&counts["cases"], &2.into())?;
    run(ignored_tests(&library()).arg("minilm").env("MINILM", ONNX.folder().join(MINILM)))
}

pub fn infer(lab: &Lab) -> Result<()> {
    ["tests/onnx_infer.py", "tests/onnx_rows.py"].into_iter().try_for_each(|script| {
        let mut tests = python(script);
        tests.env("COMMAND", lab.rankwise()).env("MINILM", ONNX.folder().join(MINILM).join("onnx"));
        run(tests.env("ORT_DYLIB_PATH", library()).arg("--verbose"))
    })
}
