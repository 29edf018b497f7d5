//! What lies in the ONNX peer.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::peer_source;
use super::peers::ONNX;
use crate::shell::output;

/// The peer's folder with Xenova/all-MiniLM-L6-v2.
pub const MINILM: &str = "minilm";

/// A value for `ORT_DYLIB_PATH`.
pub fn library() -> PathBuf {
    ONNX.folder().join("lib/python3.13/site-packages/onnxruntime")
}

/// A script of `xtask/peers`.
pub fn python(script: &str) -> Command {
    let mut command = ONNX.command("python");
    command.arg(peer_source(script)).env("ORT_DISABLE_TELEMETRY", "1");
    command.env("HF_HUB_DISABLE_TELEMETRY", "1").env("OPENBLAS_NUM_THREADS", "1");
    command
}

/// Fills one of the peer's folders, unless that has been done.
pub fn fetch(folder: &str) -> Result<()> {
    output(python("onnx_fetch.py").arg(ONNX.folder().join(folder))).map(drop)
}
