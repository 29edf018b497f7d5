//! How the library's ranks relate to those of PyTorch's default group, which errors must name.

use std::sync::Arc;

#[derive(Clone, Debug)]
pub(super) enum Numbering {
    Same,
    /// The default group is another backend's. These are its ranks for the library's.
    Within(Arc<[usize]>),
    /// The default group has lost ranks. These are the library's ranks for its own.
    Renumbered(Arc<[usize]>),
}

impl Numbering {
    pub(super) fn within(job_ranks: &[usize]) -> Self {
        if counts_up(job_ranks) { Self::Same } else { Self::Within(job_ranks.into()) }
    }

    /// For a default group of these ranks of the library's.
    pub(super) fn of_default(world_ranks: &[usize]) -> Self {
        if counts_up(world_ranks) { Self::Same } else { Self::Renumbered(world_ranks.into()) }
    }

    /// `None` for a rank that the default group has lost.
    pub(super) fn in_default(&self, rank: usize) -> Option<usize> {
        match self {
            Self::Same => Some(rank),
            Self::Within(ranks) => Some(ranks.get(rank).map_or(rank, |it| *it)),
            Self::Renumbered(ranks) => ranks.iter().position(|&it| it == rank),
        }
    }

    /// What follows an error's text.
    pub(super) fn legend(&self, is_failure: bool) -> String {
        match self {
            Self::Within(ranks) => {
                format!(" (ranks 0-{} here are the job's ranks {ranks:?})", ranks.len() - 1)
            }
            Self::Renumbered(ranks) if is_failure => {
                format!(" (ranks {ranks:?} here are now the job's ranks 0-{})", ranks.len() - 1)
            }
            _ => String::new(),
        }
    }
}

fn counts_up(ranks: &[usize]) -> bool {
    ranks.iter().copied().eq(0..ranks.len())
}
