//! How the ranks that a launcher has started become the first members.

use rankwise_collectives::{ProcessGroup, ReduceOp, warn};

use crate::carried::Carried;
use crate::checkpoint::Checkpoints;
use crate::error::{Error, Result};
use crate::outer::{self, Outer};
use crate::snapshot::{self, Position};
use crate::state::State;
use crate::transfer;

/// Checks that all ranks have these settings.
pub(crate) fn compare(group: &ProcessGroup, ours: &str) -> Result<()> {
    let mut all = group.all_gather_string(ours)?.into_iter().enumerate();
    all.find(|(_, theirs)| theirs != ours).map_or(Ok(()), |(rank, theirs)| {
        Err(Error::Mismatch { other: format!("rank {rank}"), theirs, ours: ours.into() })
    })
}

/// Gives all ranks the latest checkpoint that any host has, or else rank 0's state.
/// Returns the lists that it has [`Carried`] too.
pub(crate) fn share_state(
    group: &ProcessGroup,
    checkpoints: Option<&Checkpoints>,
    state: &mut dyn State,
) -> Result<(Position, [Vec<f32>; 3])> {
    let (rank, size) = (group.rank(), group.size());
    let reads = group.hosts().iter().any(|ranks| ranks[0] == rank);
    let latest = checkpoints.filter(|_| reads).map_or(Ok(None), Checkpoints::latest);
    let latest = latest.inspect_err(|error| group.abort(error))?;
    let mut steps = vec![0; size];
    steps[rank] = latest.as_ref().map_or(0, |(step, _)| step.saturating_add(1));
    group.all_reduce(&mut steps, ReduceOp::Max)?;

    let source = (0..size).rev().max_by_key(|&rank| steps[rank]).unwrap_or(0);
    let mut snapshot = match latest {
        _ if rank != source => Vec::new(),
        Some((step, snapshot)) => {
            warn(format_args!("resuming from the checkpoint of step {step}"));
            snapshot
        }
        None => Carried::NOTHING.append_to(snapshot::take(state, Position::default())?),
    };
    transfer::broadcast(group, &mut snapshot, source)?;
    let (snapshot, lists) = Carried::split(&snapshot).ok_or(Error::Damaged("state"))?;
    // The source loads it too, so that a state which can't be loaded shows now.
    Ok((snapshot::restore(state, snapshot)?, lists))
}

/// The outer optimiser of a checkpoint with these lists, whose weights the program then has.
///
/// Its own were those of one rank, before the last outer step.
pub(crate) fn resume_outer(
    state: &mut dyn State,
    weights: Vec<f32>,
    momentum: Vec<f32>,
) -> Result<Outer> {
    let mut outer = Outer::new(outer::read(state)?);
    if [weights.len(), momentum.len()] != [outer.weights.len(); 2] {
        let [theirs, ours] =
            [&weights, &outer.weights].map(|it| format!("{} weights to train", it.len()));
        return Err(Error::Mismatch { other: "the checkpoint".into(), theirs, ours });
    }
    (outer.weights, outer.momentum) = (weights, momentum);
    outer.impose(state)?;
    Ok(outer)
}
