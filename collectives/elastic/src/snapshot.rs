//! A program's state, with the place in the job that it belongs to.

use crate::error::{Error, Result};
use crate::state::State;

/// How far a rank has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    /// The steps, and the program's own collectives, that it has completed.
    pub(crate) round: u64,
    pub(crate) step: u64,
}

/// The position comes last, so that the state's blocks lie where the program put them.
pub(crate) fn take(state: &mut dyn State, position: Position) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    state.save(&mut bytes).map_err(Error::State)?;
    bytes.reserve_exact(16);
    bytes.extend([position.round, position.step].map(u64::to_le_bytes).as_flattened());
    Ok(bytes)
}

pub(crate) fn restore(state: &mut dyn State, snapshot: &[u8]) -> Result<Position> {
    let damaged = || Error::Damaged("state");
    let (rest, step) = snapshot.split_last_chunk().ok_or_else(damaged)?;
    let (bytes, round) = rest.split_last_chunk().ok_or_else(damaged)?;
    state.load(bytes).map_err(Error::State)?;
    Ok(Position { round: u64::from_le_bytes(*round), step: u64::from_le_bytes(*step) })
}
