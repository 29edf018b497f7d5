//! A switch that silently drops everything between two sides of a job.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect;
use crate::lab::Lab;
use crate::lab::job::{Job, number, start_all};
use crate::lab::network::{Family, Network, Shape};

const TIMEOUT_SECONDS: f64 = 4.0;

/// Four ranks of `probe partition`, which take one step for each line of input.
struct Partition {
    ranks: Vec<Job>,
    network: Network,
}

impl Partition {
    /// Parts the hosts from `first_host` on from the rest, and checks whom each rank blames.
    fn new(lab: &Lab, shape: Shape, first_host: usize) -> Result<Self> {
        let network = Network::new(lab, shape.len(), Family::V4)?;
        let args = ["partition", &TIMEOUT_SECONDS.to_string()];
        let ranks = start_all(network.ranks(shape, "h0", lab.probe(), &args))?;
        let mut partition = Self { ranks, network };
        partition.ranks.iter_mut().try_for_each(|rank| rank.report().map(drop))?;
        partition.network.split(first_host)?;

        let first_rank: usize = shape[..first_host].iter().sum();
        let mut longest_wait = 0.0;
        for (rank, report) in partition.step(0..4)?.iter().enumerate() {
            let far: Vec<_> =
                if rank < first_rank { first_rank..4 } else { 0..first_rank }.collect();
            expect(&json!([report["cause"], report["ranks"]]), &json!(["Unresponsive", far]))?;
            longest_wait = number(report, "seconds")?.max(longest_wait);
        }
        ensure!(longest_wait >= TIMEOUT_SECONDS, "the ranks gave up after {longest_wait} s");
        Ok(partition)
    }

    fn step(&mut self, ranks: Range<usize>) -> Result<Vec<Value>> {
        let ranks = &mut self.ranks[ranks];
        ranks.iter_mut().try_for_each(Job::proceed)?;
        ranks.iter_mut().map(Job::report).collect()
    }

    /// Has `ranks` shrink the group, and checks that all get `outcome`.
    fn shrink(&mut self, ranks: Range<usize>, outcome: &Value) -> Result<()> {
        self.step(ranks)?.iter().try_for_each(|report| expect(report, outcome))
    }
}

pub fn cut_link(lab: &Lab) -> Result<()> {
    Partition::new(lab, &[2, 2], 1)?;
    Partition::new(lab, &[1, 3], 1).map(drop)
}

pub fn even_split(lab: &Lab) -> Result<()> {
    let mut partition = Partition::new(lab, &[1, 1, 1, 1], 2)?;
    let sides = [[0, 1], [0, 1], [2, 3], [2, 3]];
    let expected = sides.map(|side| json!({"no_majority": side, "possible": 4}));
    expect(&partition.step(0..4)?.into(), &expected.into())
}

/// The side that goes on lacks rank 0, and so the store.
pub fn uneven_split(lab: &Lab) -> Result<()> {
    let mut partition = Partition::new(lab, &[1, 1, 1, 1], 1)?;
    partition.shrink(1..4, &json!({"went_on_with": [1, 2, 3]}))?;
    partition.shrink(0..1, &json!({"no_majority": [0], "possible": 4}))?;

    partition.network.drop_frames(&[])?;
    // TCP has been backing off, and takes about as long as the cut lasted to notice its end.
    let mut outcomes = std::iter::repeat_with(|| partition.step(0..1)).take(15);
    let told = outcomes.find(|outcome| !matches!(outcome, Ok(all) if all[0]["possible"] == 4));
    expect(&told.transpose()?.into(), &json!([{"excluded_by": [1, 2, 3]}]))?;
    // The three are still a working group.
    partition.shrink(1..4, &json!({"went_on_with": [1, 2, 3]}))
}
