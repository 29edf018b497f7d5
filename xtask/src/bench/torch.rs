//! Our PyTorch backend beside Gloo, one collective at a time.

use anyhow::Result;
use serde_json::Value;

use super::compare::{FEW_SIZES, TWO_RANKS};
use super::contender::{PROFILE, times};
use super::page::Section;
use super::table::{self, Table, figure, medians};
use crate::lab::job::reports;
use crate::lab::peers::TORCH;
use crate::lab::{Lab, backend, peer_source};

const BACKENDS: [&str; 2] = ["rankwise", "gloo"];
const LABELS: [&str; 2] = ["rankwise", "Gloo"];

fn torchrun(script: &str, backend: &str, args: &[String]) -> Result<Vec<Value>> {
    let mut command = backend::offer(TORCH.command("torchrun"), PROFILE);
    command.args(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]);
    command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    reports(command.arg(peer_source(script)).arg(backend).args(args))
}

/// Lets the backends take turns, and returns the microseconds of each at all sizes.
fn race(backends: [&str; 2], op: &str, sizes: &[usize], rounds: usize) -> Result<Vec<f64>> {
    let args = Vec::from_iter([op.into()].into_iter().chain(sizes.iter().map(usize::to_string)));
    let measure = |backend| times(&torchrun("torch_bench.py", backend, &args)?, sizes);
    medians(rounds, || Ok([measure(backends[0])?, measure(backends[1])?].concat()))
}

fn times_table(corner: &str, sizes: &[usize], times: &[f64]) -> Table {
    Table::new(corner, sizes.iter().map(|&size| table::size(size))).with_rows(&LABELS, times)
}

pub fn all_reduce(_: &Lab, rounds: usize) -> Result<Section> {
    Ok(times_table("µs", FEW_SIZES, &race(BACKENDS, "allreduce", FEW_SIZES, rounds)?).into())
}

pub fn collectives(_: &Lab, rounds: usize) -> Result<Section> {
    let mut text = format!("2 ranks, {}.\n", table::rounds(rounds));
    for op in ["allreduce", "broadcast", "allgather", "alltoall"] {
        let times = race(BACKENDS, op, TWO_RANKS.sizes, rounds)?;
        text += &format!("\n{}", times_table(&format!("`{op}`, µs"), TWO_RANKS.sizes, &times));
    }
    Ok(text.into())
}

/// Most of a small call is PyTorch's own Python and dispatcher. A backend that returns at once shows
/// how much.
pub fn overhead(_: &Lab, rounds: usize) -> Result<Section> {
    let times = race(["rankwise", "null"], "allreduce", &[8], rounds)?;
    let mut table = Table::new("", ["rankwise", "A backend that does nothing", "Ratio"]);
    let figures = [times[0], times[1], times[0] / times[1]];
    table.row("µs for `dist.all_reduce` of 8 B", figures.map(figure));
    Ok(format!("2 ranks, {}.\n\n{table}", table::rounds(rounds)).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("torch-allreduce", times_table("µs", FEW_SIZES, &[1.0; 8]));
    }
}
