//! The peak memory of data-parallel training under PyTorch.
//!
//! One rank keeps adding up all ranks' proportional set sizes, so a shared page counts once. A figure is
//! the highest sum, less the sum before the model was made, over the number of ranks. Sampling can miss a
//! peak of a few milliseconds.

use anyhow::{Context, Result};

use super::contender::PROFILE;
use super::page::Section;
use super::table::{Table, figure};
use crate::lab::job::{number, reports};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const RANKS: [usize; 2] = [2, 4];
/// Their names in `memory_bench.py`, and their labels.
const WAYS: [(&str, &str); 4] = [
    ("gloo", "DDP on Gloo"),
    ("rankwise", "DDP on rankwise"),
    ("zero-gloo", "DDP and `ZeroRedundancyOptimizer` on Gloo"),
    ("rankwise-optim", "`rankwise.optim.AdamW`"),
];

/// Load has little say in memory, so there is one round.
pub fn peaks(lab: &Lab, _rounds: usize) -> Result<Section> {
    let mut table = Table::new("Peak memory, MiB a rank", RANKS.map(|it| format!("{it} ranks")));
    for (way, label) in WAYS {
        let cells = RANKS.iter().map(|&ranks| peak(lab, ranks, way).map(figure));
        table.row(label, cells.collect::<Result<Vec<_>>>()?);
    }
    Ok(table.into())
}

fn peak(lab: &Lab, ranks: usize, way: &str) -> Result<f64> {
    let mut command = backend::offer(lab.run(ranks), PROFILE);
    command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    command.arg(TORCH.program("python")).arg(peer_source("memory_bench.py")).arg(way);
    number(&reports(&mut command)?.pop().context("no report")?, "mebibytes")
}
