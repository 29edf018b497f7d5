//! MiniLM under `rankwise infer`, beside Python's onnxruntime.
//!
//! Loading the model counts for neither. Our time includes reading the inputs and writing the output,
//! which Python doesn't do. Ratios are taken within each round.

use std::process::Command;

use anyhow::Result;

use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::Lab;
use crate::lab::job::{last_report, number, reports};
use crate::lab::onnx::{MINILM, library, python};
use crate::lab::peers::ONNX;

const ROWS: usize = 256;
const TOKENS: usize = 64;
const BATCH_ROWS: usize = 16;
const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];

pub fn minilm(lab: &Lab, rounds: usize) -> Result<Section> {
    let script = |action| {
        let mut command = python("onnx_bench.py");
        command.arg(action).arg(&lab.scratch);
        command
    };
    reports(script("inputs").args([ROWS, TOKENS].map(|it| it.to_string())))?;
    let headings = ["Python", "1 rank", "2 ranks", "1 rank / Python", "1 rank / 2 ranks"];
    let mut table = Table::new("ms a batch", headings);
    let (batch_rows, mut version) = (BATCH_ROWS.to_string(), String::new());
    for name in ["model.onnx", "model_quantized.onnx"] {
        let model = ONNX.folder().join(MINILM).join("onnx").join(name);
        let ours = |ranks: &str| {
            let mut command = Command::new(lab.rankwise());
            command
                .current_dir(&lab.scratch)
                .env("ORT_DYLIB_PATH", library())
                .arg("infer")
                .arg(&model);
            command.args([
                "-n",
                ranks,
                "--threads=1",
                "--batch-size",
                &batch_rows,
                "--out=out",
                "--json",
            ]);
            command.args(INPUTS.map(|name| format!("--input={name}={name}.npy")));
            number(&last_report(&mut command)?, "seconds")
        };
        let figures = medians(rounds, || {
            let report = last_report(script("time").arg(&model).arg(&batch_rows))?;
            version = report["version"].as_str().unwrap_or_default().to_owned();
            let (theirs, one, two) = (number(&report, "seconds")?, ours("1")?, ours("2")?);
            Ok([theirs, one, two, one / theirs, one / two])
        })?;
        let millis =
            figures[..3].iter().map(|seconds| figure(seconds * 1e3 / (ROWS / BATCH_ROWS) as f64));
        let (overhead, speedup) = (figures[3], figures[4]);
        table.row(&format!("`{name}`"), millis.chain([format!("{overhead:.3}"), figure(speedup)]));
    }
    let text = format!(
        "{ROWS} rows of {TOKENS} tokens in batches of {BATCH_ROWS}, one thread a process, ONNX Runtime \
         {version}; {}.\n\n{table}",
        table::rounds(rounds)
    );
    Ok(text.into())
}
