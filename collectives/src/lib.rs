//! Collective operations between processes, with failures that name their rank.
