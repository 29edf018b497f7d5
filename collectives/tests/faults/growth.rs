//! Ranks 0 to 2 are a group, and grow into one that has rank 3 too.

use rankwise_collectives::store::FileStore;
use rankwise_collectives::{Options, ProcessGroup};
use rankwise_harness::{Job, Rank};

use crate::common::*;

/// The members' group, unless this is the newcomer, and the larger one.
fn form(me: &Rank) -> (Option<ProcessGroup>, ProcessGroup) {
    let form = |name, size| {
        let store = FileStore::open(me.path(name)).unwrap();
        ProcessGroup::from_store(&store, me.rank, size, Options::from_env().unwrap()).unwrap()
    };
    let groups = ((me.rank < 3).then(|| form("members", 3)), form("larger", 4));
    me.meet("formed", 0..4);
    groups
}

#[test]
fn members_and_a_newcomer_go_on_together() {
    Job::new(4).run(|me| {
        let group = match form(me) {
            (Some(members), larger) => members.grow(larger, LONG),
            (None, larger) => larger.enter(),
        };
        let group = group.unwrap();
        assert_eq!((group.rank(), group.size()), (me.rank, 4));
        sum(&group, 1000).and(group.close()).unwrap();
    });
}

#[test]
fn whoever_drops_out_the_others_end_up_in_one_group() {
    for (quitter, dies, expected) in
        [(0, true, &[1, 2][..]), (3, true, &[0, 1, 2]), (1, false, &[0, 1, 2])]
    {
        Job::new(4).label(quitter).run(|me| {
            let group = match form(me) {
                _ if me.rank == quitter && dies => me.die(),
                (Some(members), _larger) if me.rank == quitter => members.shrink(LONG),
                (Some(members), larger) => members.grow(larger, LONG),
                (None, larger) => return drop(larger.enter().unwrap_err()),
            };
            let group = group.unwrap();
            assert_eq!(group.world_ranks(), expected);
            sum(&group, 1000).and(group.close()).unwrap();
        });
    }
}
