//! The tree in which many ranks arrive at a round, so that none has to look at all the others.
//!
//! It has no leaders. A leader would have to be scheduled again after its children, which on a
//! crowded host costs a context switch for each level. Pinned ranks meet within their cache first,
//! and then within their NUMA node.

/// The most children of a node.
const RADIX: usize = 8;

/// The NUMA node and the last-level cache that a rank is confined to, as numbers that only have to
/// differ where those do. Ranks that aren't pinned all have the same.
pub type Domain = [u32; 2];

/// A node on a rank's way to the root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Node {
    pub(super) index: usize,
    /// One rank from under each child.
    pub(super) children: Vec<usize>,
}

/// The nodes above `rank`, from the lowest. Ranks meet within a cache first, then within a NUMA node.
pub(super) fn path(rank: usize, domains: &[Domain]) -> Vec<Node> {
    // Each subtree's first rank.
    let mut tops = Vec::from_iter(0..domains.len());
    tops.sort_by_key(|&top| domains[top]);
    let (mut ours, mut nodes, mut path) = (rank, 0, Vec::new());
    for levels in [2, 1, 0] {
        let are_near = |a: &usize, b: &usize| domains[*a][..levels] == domains[*b][..levels];
        while tops.chunk_by(are_near).any(|near| near.len() > 1) {
            let mut parents = Vec::new();
            for near in tops.chunk_by(are_near) {
                for children in near.chunks(near.len().div_ceil(near.len().div_ceil(RADIX))) {
                    parents.push(children[0]);
                    if children.len() > 1 && children.contains(&ours) {
                        path.push(Node { index: nodes, children: children.to_vec() });
                        ours = children[0];
                    }
                    nodes += usize::from(children.len() > 1);
                }
            }
            tops = parents;
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_grows_with_the_logarithm_of_the_ranks() {
        for (ranks, levels) in [(2, 1), (8, 1), (9, 2), (64, 2), (65, 3), (512, 3), (1000, 4)] {
            let paths = (0..ranks).map(|rank| path(rank, &vec![[0, 0]; ranks]));
            let paths = Vec::from_iter(paths);
            assert_eq!(paths.iter().map(Vec::len).max(), Some(levels), "{ranks} ranks");
            assert!(paths.iter().all(|path| path.last() == paths[0].last()));
            let is_small = |node: &Node| node.children.len() <= RADIX && node.index < ranks;
            assert!(paths.iter().flatten().all(is_small));
        }
    }

    #[test]
    fn pinned_ranks_meet_in_their_cache_and_then_in_their_numa_node() {
        // Dealt out to two sockets in turn, each with two caches.
        let domains = Vec::from_iter((0..12).map(|rank| [rank % 2, rank % 4]));
        let children = Vec::from_iter(path(7, &domains).into_iter().map(|node| node.children));
        assert_eq!(children, [vec![3, 7, 11], vec![1, 3], vec![0, 1]]);
    }
}
