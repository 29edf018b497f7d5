//! A job's status as a table, with the stacks below it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use rankwise_collectives::{JobStatus, RankStatus, State, Status};

use crate::text::{count, numbered};

const HEADINGS: [&str; 9] =
    ["RANK", "HOST", "PID", "STATE", "STEPS", "WAITED", "WAITING", "FOR", "CALL"];
/// In a larger job, ranks that do the same share a row, and only so many rows are shown.
const MAX_ROWS: usize = 32;
const MAX_STACKS: usize = 8;
/// A longer list of ranks is cut in the table.
const MAX_LIST_BYTES: usize = 24;
const UNKNOWN: &str = "-";

pub fn render(name: &str, job: &JobStatus, shows_all: bool) -> String {
    let JobStatus { command, ranks, .. } = job;
    let mut text = format!("job {name}, {}", count(ranks.len(), "rank"));
    text += &if command.is_empty() { "\n".into() } else { format!(": {command}\n") };

    let is_folded = ranks.len() > MAX_ROWS && !shows_all;
    let sets = match is_folded {
        true => alike(ranks.iter().map(|it| (it.state.to_string(), call(it)))),
        false => Vec::from_iter((0..ranks.len()).map(|rank| vec![rank])),
    };
    let shown = sets.iter().take(if is_folded { MAX_ROWS } else { usize::MAX });
    let rows = [HEADINGS.map(String::from)].into_iter().chain(shown.map(|set| row(set, ranks)));
    text += &aligned(&Vec::from_iter(rows));

    let mut stacks = alike(ranks.iter().map(|it| &it.stack));
    stacks.retain(|set| !ranks[set[0]].stack.is_empty());
    // Those that the others wait for come first.
    stacks.sort_by_key(|set| ranks[set[0]].state == State::Waiting);
    for set in stacks.iter().take(if shows_all { usize::MAX } else { MAX_STACKS }) {
        _ = writeln!(text, "\n{}:", numbered("rank", set));
        ranks[set[0]].stack.lines().for_each(|line| _ = writeln!(text, "  {line}"));
    }
    if is_folded || !shows_all && stacks.len() > MAX_STACKS {
        text += "\n--all shows every rank and every stack.\n";
    }
    text
}

/// The sets of ranks that have equal keys, smallest first.
fn alike<K: Ord>(keys: impl Iterator<Item = K>) -> Vec<Vec<usize>> {
    let mut sets = BTreeMap::<K, Vec<usize>>::new();
    keys.enumerate().for_each(|(rank, key)| sets.entry(key).or_default().push(rank));
    let mut sets = Vec::from_iter(sets.into_values());
    sets.sort_by_key(|set| (set.len(), set[0]));
    sets
}

/// Of several ranks it gives the largest numbers.
fn row(set: &[usize], all: &[RankStatus]) -> [String; 9] {
    let (first, ranks) = (&all[set[0]], set.iter().map(|&rank| &all[rank]));
    let statuses = ranks.clone().filter_map(|it| it.status.as_ref());
    let largest = |value: fn(&Status) -> f64| statuses.clone().map(value).reduce(f64::max);
    let hosts = BTreeSet::from_iter(ranks.map(|it| &it.host)).len();
    let awaited = BTreeSet::from_iter(statuses.clone().flat_map(|it| it.waits_for.iter().copied()));
    let share = largest(|it| it.waited.as_secs_f64() / it.elapsed.as_secs_f64().max(1e-9));
    let waiting = largest(|it| it.waiting.as_secs_f64()).filter(|_| first.state == State::Waiting);
    let cells = [
        list(set),
        if hosts == 1 { first.host.clone() } else { count(hosts, "host") },
        first.pid.filter(|_| set.len() == 1).map_or(String::new(), |pid| pid.to_string()),
        first.state.to_string(),
        statuses.clone().map(|it| it.steps).max().map_or(String::new(), |it| it.to_string()),
        share.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share)),
        waiting.map_or(String::new(), |seconds| format!("{seconds:.1}s")),
        list(&Vec::from_iter(awaited)),
        call(first),
    ];
    cells.map(|cell| if cell.is_empty() { UNKNOWN.into() } else { cell })
}

fn call(rank: &RankStatus) -> String {
    match &rank.status {
        Some(Status { call: Some(call), site: Some(site), .. }) => format!("{call} at {site}"),
        Some(Status { call: Some(call), .. }) => call.to_string(),
        _ => String::new(),
    }
}

/// Such as `0-2,5`.
fn list(ranks: &[usize]) -> String {
    let list = numbered("", ranks).trim_start_matches(['s', ' ']).to_owned();
    match list.get(..MAX_LIST_BYTES).and_then(|start| start.rsplit_once(',')) {
        Some((start, _)) => format!("{start},... ({})", ranks.len()),
        None => list,
    }
}

fn aligned(rows: &[[String; 9]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 9] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; 9]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", String::from_iter(cells).trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_of_ranks_is_cut() {
        assert_eq!([list(&[]), list(&[3]), list(&[0, 1, 2, 5])], ["", "3", "0-2,5"]);
        assert_eq!(
            list(&Vec::from_iter((100..200).step_by(2))),
            "100,102,104,106,108,110,... (50)"
        );
    }
}
