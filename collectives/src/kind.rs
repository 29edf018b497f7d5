//! The one list of operations, and the shape of each: who gives what to whom.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    AllReduceUpdate,
    Barrier,
    Split,
    Subgroup,
    SharedBuffer,
    SetUp,
    Refused,
    Send,
    Recv,
}

/// Which ranks give, and which get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    All,
    FromRoot,
    ToRoot,
}

/// All that the checker and most carriers need to know of a collective.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) flow: Flow,
    /// The input has a part for each rank. Otherwise a rank gives all the same bytes.
    pub(crate) scatters: bool,
    /// The output has a part from each rank.
    pub(crate) gathers: bool,
    pub(crate) reduces: bool,
}

impl Shape {
    /// Whether its one buffer is both input and output.
    #[inline]
    pub(crate) fn is_in_place(self) -> bool {
        !self.scatters && !self.gathers
    }
}

const SCATTERS: u8 = 1;
const GATHERS: u8 = 2;
const REDUCES: u8 = 4;

const KINDS: [(Kind, &str, Flow, u8); 17] = [
    (Kind::Broadcast, "broadcast", Flow::FromRoot, 0),
    (Kind::AllReduce, "all_reduce", Flow::All, REDUCES),
    (Kind::Reduce, "reduce", Flow::ToRoot, REDUCES),
    (Kind::AllGather, "all_gather", Flow::All, GATHERS),
    (Kind::Gather, "gather", Flow::ToRoot, GATHERS),
    (Kind::Scatter, "scatter", Flow::FromRoot, SCATTERS),
    (Kind::ReduceScatter, "reduce_scatter", Flow::All, SCATTERS | REDUCES),
    (Kind::AllToAll, "all_to_all", Flow::All, SCATTERS | GATHERS),
    (Kind::AllReduceUpdate, "all_reduce_update", Flow::All, REDUCES),
    (Kind::Barrier, "barrier", Flow::All, 0),
    (Kind::Split, "split", Flow::All, 0),
    (Kind::Subgroup, "subgroup", Flow::All, 0),
    (Kind::SharedBuffer, "shared_buffer", Flow::All, 0),
    (Kind::SetUp, "set-up", Flow::All, 0),
    (Kind::Refused, "a collective with arguments that were refused", Flow::All, 0),
    (Kind::Send, "send", Flow::All, 0),
    (Kind::Recv, "recv", Flow::All, 0),
];

impl Kind {
    /// The inverse of `as u8`.
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        KINDS.get(usize::from(code)).map(|row| row.0)
    }

    pub(crate) fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    #[inline]
    pub(crate) fn shape(self) -> Shape {
        let (_, _, flow, traits) = KINDS[self as usize];
        let has = |bit| traits & bit != 0;
        Shape { flow, scatters: has(SCATTERS), gathers: has(GATHERS), reduces: has(REDUCES) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_order() {
        assert!(KINDS.iter().enumerate().all(|(index, row)| row.0 as usize == index));
    }
}
