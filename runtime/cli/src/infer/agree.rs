//! Checks that all ranks were given the same job, before any of their rows are put together.

use std::io;

use anyhow::{Context, Result, bail};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use serde::{Deserialize, Serialize};

use super::Args;
use super::opened::Opened;
use crate::group;

/// Far more than the names of a model's files take.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Deserialize, Serialize)]
struct Fact {
    what: String,
    /// For the user.
    shown: String,
    compared: String,
}

pub fn check(group: &ProcessGroup, args: &Args, files: &[(String, &Opened)]) -> Result<()> {
    // Reading every file once more is spared where they are the very same files.
    if group.hosts().len() == 1
        && differences(group, facts(args, files, |file| Ok(file.identity())))?.is_empty()
    {
        return Ok(());
    }
    let found = differences(group, facts(args, files, Opened::digest))?;
    let verdict = || match &found[..] {
        [] => Ok(()),
        _ => bail!("the ranks were not given the same job:\n  {}", found.join("\n  ")),
    };
    together(group, verdict())
}

fn facts(
    args: &Args,
    files: &[(String, &Opened)],
    mark: impl Fn(&Opened) -> io::Result<String>,
) -> Result<Vec<Fact>> {
    let mut only = args.only.clone();
    only.sort();
    let options = [
        ("--batch-size", args.batch_rows().to_string()),
        ("--split", format!("{:?}", args.split).to_lowercase()),
        ("--only", format!("{only:?}")),
    ];
    let options =
        options.map(|(what, shown)| Ok(Fact { what: what.into(), compared: shown.clone(), shown }));
    let files = files.iter().map(|(what, file)| {
        let compared = mark(file).with_context(|| file.path.display().to_string())?;
        Ok(Fact { what: what.clone(), shown: format!("{:?}", file.path), compared })
    });
    files.chain(options).collect()
}

/// Every rank gets the same list.
fn differences(group: &ProcessGroup, own: Result<Vec<Fact>>) -> Result<Vec<String>> {
    let own = serde_json::to_vec(&together(group, own)?)?;
    let mut lens = vec![0; group.size()];
    group.all_gather(&[own.len() as u64], &mut lens)?;
    anyhow::ensure!(
        lens.iter().all(|&len| len <= MAX_BYTES),
        "a rank has too many files to compare"
    );
    let lens = Vec::from_iter(lens.into_iter().map(|len| len as usize));
    let mut all = vec![0u8; lens.iter().sum()];
    group.all_gather_uneven(&own, &mut all, &lens)?;
    let all = serde_json::Deserializer::from_slice(&all).into_iter::<Vec<Fact>>();
    let all = all.collect::<Result<Vec<_>, _>>()?;

    let on = |rank| format!("rank {rank} ({})", group::host_name(group, rank));
    let describe = |first: &Fact| {
        // A rank that lacks a fact has another model, which is a difference by itself.
        let theirs = all.iter().enumerate().filter_map(|(rank, facts)| {
            Some((rank, facts.iter().find(|fact| fact.what == first.what)?))
        });
        let others = Vec::from_iter(theirs.filter(|(_, fact)| fact.compared != first.compared));
        let &(rank, other) = others.first()?;
        let more = match Vec::from_iter(others[1..].iter().map(|it| it.0)) {
            ranks if ranks.is_empty() => String::new(),
            ranks => format!(", and differs on ranks {ranks:?} too"),
        };
        let Fact { what, shown, .. } = first;
        Some(format!(
            "{what} differs between {shown} on {} and {} on {}{more}",
            on(0),
            other.shown,
            on(rank)
        ))
    };
    Ok(all.first().into_iter().flatten().filter_map(describe).collect())
}

/// Goes on only if every rank has a result. Otherwise the lowest rank without one says why.
pub fn together<T>(group: &ProcessGroup, result: Result<T>) -> Result<T> {
    let mut first_failed = [if result.is_ok() { u64::MAX } else { group.rank() as u64 }];
    group.all_reduce(&mut first_failed, ReduceOp::Min)?;
    if ![u64::MAX, group.rank() as u64].contains(&first_failed[0]) {
        // Ends with that rank's abort, so that its message is out before the job is stopped.
        group.barrier()?;
    }
    result
}
