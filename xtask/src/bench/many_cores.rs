//! What the bundle measures on a machine with many cores. It prints its tables and writes no page.

use std::ffi::OsString;
use std::num::NonZero;

use anyhow::{Context, Result};
use serde_json::Value;

use super::compare::{self, Comparison, OURS, SHARED};
use super::contender::Case;
use super::contender::Contender::{self, Mpich, OpenMpi, Rankwise};
use super::page;
use super::table::{self, KIB, MIB, Table, figure, geometric_mean};
use crate::lab::Lab;
use crate::lab::job::{number, reports};

const SIZES: &[usize] = &[8, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 25 * MIB];
const PINNED: Contender = Rankwise("rankwise, pinned", &["--pin"]);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    lab: Lab,
    #[arg(long)]
    ranks: NonZero<usize>,
    #[command(subcommand)]
    part: Part,
}

#[derive(Debug, clap::Subcommand)]
enum Part {
    /// Every collective on fresh data, beside the MPIs in $PEERS.
    Collectives {
        #[arg(long)]
        rounds: NonZero<usize>,
    },
    /// All-reduce on fresh data, beside the oneCCL in $PEERS.
    Oneccl {
        #[arg(long)]
        rounds: NonZero<usize>,
    },
    /// Whole steps, by this command for `train_bench.py`.
    Steps {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
}

pub fn main(Args { lab, ranks, part }: &Args) -> Result<()> {
    println!("{ranks} ranks on {}.\n", page::hardware());
    match part {
        Part::Collectives { rounds } => collectives(lab, ranks.get(), rounds.get()),
        Part::Oneccl { rounds } => {
            print!("{}", compare::oneccl(lab, rounds.get(), ranks.get())?.text);
            Ok(())
        }
        Part::Steps { command } => {
            let models = reports(lab.run(ranks.get()).args(command))?;
            anyhow::ensure!(!models.is_empty(), "no step was timed");
            models.iter().try_for_each(|model| steps(model).map(|table| println!("{table}")))
        }
    }
}

/// Each row is printed as soon as it is known, so that a run that is cut short still tells something.
fn collectives(lab: &Lab, ranks: usize, rounds: usize) -> Result<()> {
    let has_cores = ranks <= rankwise_settings::host::usable_cores();
    let (mpis, peer) = if has_cores {
        (&[OpenMpi, Mpich][..], "the faster MPI")
    } else {
        (&[OpenMpi][..], "Open MPI")
    };
    println!("Fresh data, {}. A ratio is the time of {peer} over ours.\n", table::rounds(rounds));
    let headings = SIZES.iter().map(|&size| table::size(size)).chain(["Mean".into()]);
    print!("{}", Table::new("Ratio (our µs)", headings));
    for op in ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "barrier"] {
        let ours = if op == "allreduce" { &[OURS, PINNED, SHARED][..] } else { &[OURS, PINNED] };
        let columns = match op {
            "allreduce" | "broadcast" => 0..SIZES.len(),
            "barrier" => 0..1,
            // With empty parts, MPI returns at once.
            _ => SIZES.partition_point(|&size| size < 4 * ranks)..SIZES.len(),
        };
        let case = Case { op, ranks, over_tcp: false, fresh: true, sizes: &SIZES[columns.clone()] };
        let race = Comparison::run(lab, rounds, case, &[ours, mpis].concat())?;
        let peers = Vec::from_iter((ours.len()..).take(mpis.len()));
        for (index, contender) in ours.iter().enumerate() {
            let ratios = race.ratios(index, &peers);
            let mut cells = vec![String::new(); SIZES.len()];
            for (column, (ratio, &time)) in
                columns.clone().zip(ratios.iter().zip(race.times(index)))
            {
                cells[column] = format!("{ratio:.2} ({})", figure(time));
            }
            cells.push(format!("{:.2}", geometric_mean(&ratios)));
            let label = contender.label().replace("rankwise", &format!("`{op}`"));
            print!("{}", table::row(&label, cells));
        }
    }
    Ok(())
}

/// The table for one model, whose report has the milliseconds of each way.
fn steps(report: &Value) -> Result<Table> {
    let model = report["model"].as_str().context("a report names no model")?;
    let (alone, gloo) = (number(report, "alone")?, number(report, "gloo")?);
    let mut table = Table::new(model, ["ms a step", "Over `alone`", "`gloo` over it"]);
    let ways = report.as_object().into_iter().flatten().filter(|(name, _)| *name != "ranks");
    for (way, time) in ways.filter_map(|(way, time)| Some((way, time.as_f64()?))) {
        table.row(way, [time, time / alone, gloo / time].map(figure));
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_a_step_gets_its_ratios() {
        let report = serde_json::json!({
            "model": "mlp", "ranks": 8, "alone": 200.0, "gloo": 300.0, "rankwise": 250.0
        });
        let table = steps(&report).unwrap().to_string();
        assert!(table.contains("| rankwise | 250 | 1.25 | 1.20 |\n"), "{table}");
        assert_eq!(table.lines().count(), 5);
    }
}
