//! Tensor-parallel decoding of a real model, by the example that users read.
//!
//! The rate leaves out the prompt. Every way must write the same text, which is checked once against the
//! whole model under `transformers`.

use anyhow::{Result, ensure};

use super::contender::PROFILE;
use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::Need::{self, Backend, Model, Peer};
use crate::lab::job::{last_report, number};
use crate::lab::peers::{FRAMEWORKS, TORCH};
use crate::lab::{Lab, backend};

pub const NEEDS: &[Need] = &[Peer(TORCH), Backend(PROFILE), Peer(FRAMEWORKS), Model(MODEL)];

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PROMPT: &str = "Why is the sky blue?";
const TOKENS: usize = 32;
/// A label, the ranks, the threads of each, and the backend. Ratios are against the first.
const WAYS: [(&str, usize, usize, &str); 4] = [
    ("1 rank", 1, 1, "rankwise"),
    ("1 rank with 2 threads", 1, 2, "rankwise"),
    ("2 ranks on Gloo", 2, 1, "gloo"),
    ("2 ranks on rankwise", 2, 1, "rankwise"),
];

pub fn tokens(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut first_answer = None;
    let mut rate = |(label, ranks, threads, name): (&str, usize, usize, &str)| {
        let mut command = backend::offer(lab.run(ranks), PROFILE);
        command.arg(FRAMEWORKS.program("python")).arg(backend::source().join("examples/decode.py"));
        command.args([PROMPT, "--model", MODEL, "--backend", name, &format!("--tokens={TOKENS}")]);
        command.args(first_answer.is_none().then_some("--check"));
        command.env("OMP_NUM_THREADS", threads.to_string()).env("GLOO_SOCKET_IFNAME", "lo");
        command.envs([("HF_HUB_OFFLINE", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1")]);
        let report = last_report(&mut command)?;
        let expected = first_answer.get_or_insert_with(|| report["text"].clone());
        ensure!(report["text"] == *expected, "{label} wrote {}, not {expected}", report["text"]);
        number(&report, "tokens_a_second")
    };
    let figures = medians(rounds, || {
        let rates = WAYS.into_iter().map(&mut rate).collect::<Result<Vec<_>>>()?;
        Ok(Vec::from_iter(rates.iter().flat_map(|&rate| [rate, rate / rates[0]])))
    })?;
    let mut table = Table::new("", ["Tokens a second", "Over 1 rank"]);
    for ((label, ..), figures) in WAYS.iter().zip(figures.chunks(2)) {
        table.row(label, figures.iter().copied().map(figure));
    }
    let text = format!("{TOKENS} tokens, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}
