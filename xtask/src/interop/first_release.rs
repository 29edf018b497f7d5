//! Programs that were written for rankwise 0.1.0, started as its manual says.
//!
//! The Rust ones are in `xtask/first-release`. Each stored format has its own test, on a file in a
//! `samples` folder which that release wrote.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect::expect;
use super::torch::PROFILE;
use crate::lab::job::{last_report, number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, Need, backend, peer_source};
use crate::shell::output;

const JOB: &str = "first_release_job";
const CHARACTERS: &str = "first_release_characters";
const OVERFLOW: &str = "first_release_overflow";

pub const EXAMPLES: &[Need] = &[Need::Examples(&[JOB, CHARACTERS, OVERFLOW])];

pub fn rust(lab: &Lab) -> Result<()> {
    let job = |ranks, name| {
        let mut job = lab.run(ranks);
        job.arg(lab.example(name)).current_dir(&lab.scratch);
        job
    };
    let printed = output(&mut job(3, JOB))?;
    let mut lines = Vec::from_iter(printed.lines());
    lines.sort_unstable();
    expect(&json!(lines), &(0..3).map(|rank| format!("[{rank}] [3.0, 3.0, 3.0, 3.0]")).collect())?;

    // Two ranks save, and three go on from their checkpoint.
    let loss = |ranks, more: &[&str]| {
        number(&last_report(job(ranks, CHARACTERS).arg("--json").args(more))?, "loss")
    };
    let saving = ["--steps=5", "--checkpoint=run.checkpoint", "--save=model.graph"];
    let (early, resumed, whole) = (loss(2, &saving)?, loss(3, &saving)?, loss(1, &["--steps=10"])?);
    ensure!(resumed < early && (resumed - whole).abs() < 1e-3, "losses: {early} {resumed} {whole}");

    let watched = job(2, OVERFLOW).env("RANKWISE_WATCH", "nan").output()?;
    let said = String::from_utf8_lossy(&watched.stderr);
    ensure!(!watched.status.success() && said.contains("rank 1, step 7: head/scale"), "{said}");
    let report = lab.scratch.join("rankwise-watch/step-7-rank-1/report.json");
    ensure!(report.is_file(), "{} is missing", report.display());
    Ok(())
}

pub fn python(_: &Lab) -> Result<()> {
    let mut torchrun = backend::offer(TORCH.command("torchrun"), PROFILE);
    torchrun.args(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]);
    let found = reports(torchrun.arg(peer_source("tests/first_release.py")))?;
    let expected = json!({
        "shared": [3.0, 0.0],
        "gradient": 0.5,
        "mean": 0.5,
        "objects": ["rank 0", "rank 1"],
        "error": "operation 1: rank 0 called all_reduce(sum, f32 x 4)",
    });
    expect(&found.into(), &Value::from(vec![expected; 2]))
}
