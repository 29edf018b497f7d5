//! The shape of a group's arenas.

use std::io;
use std::sync::Arc;

use rankwise_transport::shm::{Arena, ArenaWaker, Domain, Layout, Segment};

use super::SharedMemory;
use crate::cut::LINE;
use crate::options::ThreadPool;
use crate::reduce::Pointers;

/// With a core each, a piece and its copies should stay in the core's own cache.
const PIECE_BYTES: usize = 128 << 10;
/// When ranks share cores, a round costs a context switch, so there are fewer and larger ones.
const CROWDED_PIECE_BYTES: usize = 256 << 10;
/// Up to this many ranks with a core each, looking at all is quicker than climbing a tree.
const FLAT_RANKS: usize = 16;
/// Ranks that share cores would each repeat what one can do for all.
const CROWDED_FLAT_RANKS: usize = 4;

/// What the ranks of a host have to work with.
#[derive(Clone, Debug)]
pub(crate) struct Resources {
    /// Whether ranks here share cores.
    pub(crate) is_crowded: bool,
    /// The most threads that a reduction uses.
    pub(crate) lanes: usize,
    /// Each rank's.
    pub(crate) domains: Vec<Domain>,
    pub(crate) pool: ThreadPool,
}

impl Resources {
    /// A piece is as long for any number of ranks, which divide it. A slot holds two slices,
    /// but only an update, which sends gradients and weights at once, uses both.
    fn layout(&self) -> Layout {
        let piece = if self.is_crowded { CROWDED_PIECE_BYTES } else { PIECE_BYTES };
        let ranks = self.domains.len();
        Layout::new(ranks, piece, 2 * piece.div_ceil(ranks * LINE) * LINE)
    }

    pub(crate) fn segment_len(&self) -> usize {
        self.lanes * self.layout().bytes()
    }
}

impl SharedMemory {
    /// # Safety
    /// The segment is new, and each of its holders does only this, as another rank, with the same
    /// `resources` but for the pool.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn attach(
        segment: &Segment,
        rank: usize,
        resources: &Resources,
    ) -> io::Result<Self> {
        let Resources { is_crowded, lanes, ref domains, pool } = *resources;
        let flat = if is_crowded { CROWDED_FLAT_RANKS } else { FLAT_RANKS };
        let tree = Some(&domains[..]).filter(|all| all.len() > flat);
        let last_round = Arc::default();
        let lane = |index| {
            // SAFETY: the caller's promise.
            let arena = unsafe { Arena::attach((segment, index), resources.layout(), rank, tree)? };
            let (windows, lanes, trials) = Default::default();
            let (pointers, last_round) =
                (Pointers::with_capacity(domains.len()), Arc::clone(&last_round));
            io::Result::Ok(Self {
                arena,
                is_crowded,
                pointers,
                windows,
                lanes,
                pool,
                last_round,
                trials,
            })
        };
        let others = (1..lanes).map(lane).collect::<Result<_, _>>()?;
        Ok(Self { lanes: others, ..lane(0)? })
    }

    /// One for each lane.
    pub(crate) fn wakers(&self) -> Vec<ArenaWaker> {
        self.lanes.iter().chain([self]).map(|lane| lane.arena.waker()).collect()
    }
}
