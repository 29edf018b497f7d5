//! What encryption costs between network namespaces, where no link sets the pace.

use std::process::Command;

use anyhow::Result;

use super::contender::times;
use super::page::Section;
use super::table::{self, KIB, MIB, Table, medians};
use crate::lab::Lab;
use crate::lab::job::all_reports;
use crate::lab::network::{Family, Network};

const SIZES: [usize; 3] = [8, 64 * KIB, 25 * MIB];

pub fn cost(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = Network::new(lab, 2, Family::V4)?;
    let sizes = SIZES.map(|size| size.to_string()).join(",");
    let time = |encrypts| {
        let args = ["bench", "allreduce", "--json", "--sizes", &sizes];
        let ranks = network.ranks(&[1, 1], "h0", lab.rankwise(), &args);
        times(&all_reports(with_token(ranks, encrypts))?, &SIZES)
    };
    Ok(times_table(&medians(rounds, || Ok([time(false)?, time(true)?].concat()))?).into())
}

pub(super) fn with_token(mut ranks: Vec<Command>, encrypts: bool) -> Vec<Command> {
    let switch = if encrypts { "1" } else { "0" };
    for rank in &mut ranks {
        rank.envs([("RANKWISE_TOKEN", "bench"), ("RANKWISE_ENCRYPT", switch)]);
    }
    ranks
}

fn times_table(times: &[f64]) -> Table {
    Table::new("µs", SIZES.map(table::size)).with_rows(&["Clear", "Encrypted"], times)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("encryption", times_table(&[1.0; 6]));
    }
}
