//! Which rank of which job this process is.

use rankwise_collectives::Brake;
use rankwise_transport::launch::Launch;

/// This process's place in its job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Membership {
    /// Its rank in the whole job.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// `None` if the ranks have formed no group, so that none can wait for another.
    pub brake: Option<Brake>,
}

impl Membership {
    /// With no group of its own, a session or a probe still belongs to the job that was launched.
    pub(crate) fn new(brake: Option<Brake>) -> Self {
        let brake = brake.or_else(Brake::launched);
        let (rank, size) = match &brake {
            Some(brake) => (brake.rank(), brake.world_size()),
            None => Launch::detect().ok().flatten().map_or((0, 1), |it| (it.rank, it.size)),
        };
        Self { rank, size, brake }
    }
}

/// The only rank of its job.
impl Default for Membership {
    fn default() -> Self {
        Self { rank: 0, size: 1, brake: None }
    }
}
