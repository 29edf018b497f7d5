//! Groups made from a group.

use rankwise_collectives::testing::run;
use rankwise_collectives::{ProcessGroup, ReduceOp};

use crate::cluster::{TRANSPORTS, in_parallel, options, over_both};

/// Checks collectives, messages and shared buffers in a group that should be of `world_ranks`.
fn exercise(group: &ProcessGroup, world: &ProcessGroup, world_ranks: &[usize]) {
    let (rank, size) = (group.rank(), group.size());
    assert_eq!((group.world_ranks(), world_ranks[rank]), (world_ranks, world.rank()));
    let mut gathered = vec![0; size];
    group.all_gather(&[world.rank() as u64], &mut gathered).unwrap();
    assert!(gathered.iter().map(|&it| it as usize).eq(world_ranks.iter().copied()));

    let mut shared = group.shared_buffer::<u32>(5_000).unwrap();
    shared.fill(1 << world.rank());
    let shared = group.start_all_reduce(shared, ReduceOp::Or).wait().unwrap();
    assert_eq!(shared[..], [world_ranks.iter().map(|rank| 1 << rank).sum::<u32>(); 5_000]);

    let (previous, mut message) = ((rank + size - 1) % size, [0u64]);
    group.send(&[world.rank() as u64], (rank + 1) % size, 0).unwrap();
    assert_eq!(group.recv_any(&mut message, 0).unwrap().source, previous);
    assert_eq!(message[0] as usize, world_ranks[previous]);
}

#[test]
fn a_list_gives_the_members_and_their_order() {
    over_both(5, |world| {
        for ranks in [&[3, 0, 4][..], &[2], &[], &[4, 3, 2, 1, 0], &[3, 0, 4]] {
            let group = world.subgroup(ranks).unwrap();
            assert_eq!(group.is_some(), ranks.contains(&world.rank()));
            if let Some(group) = group {
                exercise(&group, world, ranks);
                group.close().unwrap();
            }
        }
    });
}

#[test]
fn colours_are_ordered_by_key_and_then_by_rank() {
    const WISHES: [(u64, i64); 6] =
        [(0, 5), (u64::MAX, 0), (0, i64::MIN), (7, 0), (0, 5), (u64::MAX, -1)];
    over_both(6, |world| {
        let (colour, key) = WISHES[world.rank()];
        let members: &[usize] = match colour {
            0 => &[2, 0, 4],
            7 => &[3],
            _ => &[5, 1],
        };
        exercise(&world.split(colour, key).unwrap(), world, members);
    });
}

#[test]
fn subgroups_nest_and_outlive_their_parents() {
    for transport in TRANSPORTS {
        run(8, &options(transport), |world| {
            let rank = world.rank();
            let half = world.split(rank as u64 % 2, -(rank as i64)).unwrap();
            let quarter = half.subgroup(&[3, 1]).unwrap();
            half.close().unwrap();
            assert_eq!(quarter.is_some(), rank % 4 < 2);
            quarter.iter().for_each(|it| exercise(it, &world, &[rank % 2, 4 + rank % 2]));
            world.close().unwrap();
            if let Some(quarter) = quarter {
                let single = quarter.split(quarter.rank() as u64, 0).unwrap();
                assert_eq!(single.world_ranks(), [rank]);
                quarter.barrier().unwrap();
            }
        });
    }
}

#[test]
fn groups_that_overlap_are_used_at_once_from_different_threads() {
    over_both(4, |world| {
        let rank = world.rank() as u64;
        let groups = [rank / 2, rank % 2, 0].map(|colour| world.split(colour, 0).unwrap());
        in_parallel(groups.iter().chain([world]).zip(1u32..), |(group, factor)| {
            let sum: u32 = group.world_ranks().iter().map(|&rank| factor << rank).sum();
            for round in 0..40 {
                let mut data = vec![factor << rank; round * round * 30];
                if (round + group.rank()).is_multiple_of(2) {
                    group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
                } else {
                    data = group.start_all_reduce(data, ReduceOp::Sum).wait().unwrap();
                }
                assert!(data.iter().all(|&it| it == sum));
            }
        });
    });
}

#[test]
fn groups_of_the_same_ranks_share_neither_order_nor_tags() {
    over_both(2, |world| {
        let groups = [(); 2].map(|()| world.subgroup(&[0, 1]).unwrap().unwrap());
        let (rank, peer) = (world.rank(), 1 - world.rank());
        let first = groups[rank].start_all_reduce([rank as u8 + 1], ReduceOp::Sum);
        let mut second = [peer as u8 + 1];
        groups[peer].all_reduce(&mut second, ReduceOp::Sum).unwrap();
        assert_eq!([first.wait().unwrap(), second], [[2 * rank as u8 + 2], [2 * peer as u8 + 2]]);

        (0..2).for_each(|index| groups[index].send(&[index as u8], peer, 0).unwrap());
        for index in [1, 0] {
            assert_eq!(groups[index].start_recv([9], peer, 0).wait().unwrap().0, [index as u8]);
        }
    });
}

#[test]
fn the_failure_of_a_subgroup_leaves_its_parent_working() {
    over_both(3, |world| {
        let group = world.split(0, 0).unwrap();
        world.barrier().unwrap();
        if world.rank() == 2 {
            group.abort("done with it");
        }
        assert_eq!(group.barrier().unwrap_err().failure().unwrap().rank(), 2);
        drop(group);
        exercise(world, world, &[0, 1, 2]);
    });
}

#[test]
fn ranks_can_form_a_group_among_themselves() {
    over_both(4, |world| {
        let (ranks, timeout) = ([3, 0, 2], world.timeout() / 2);
        if world.rank() == 1 {
            let refusal = world.subgroup_among(&ranks, 0, timeout).unwrap_err().to_string();
            return assert_eq!(refusal, "the caller, rank 1, is not among the listed ranks");
        }
        for serial in 0..2 {
            let group = world.subgroup_among(&ranks, serial, timeout).unwrap();
            assert_eq!(group.timeout(), timeout);
            exercise(&group, world, &ranks);
        }
    });
}

#[test]
fn a_twin_has_its_own_order_and_shares_its_groups_fate() {
    for culprit in 0..2 {
        over_both(3, |world| {
            let group = world.subgroup(&[0, 1, 2]).unwrap().unwrap();
            let early = (group.rank() == 0).then(|| group.start_barrier());
            let twin = group.twin().unwrap();
            exercise(&twin, world, &[0, 1, 2]);
            early.unwrap_or_else(|| group.start_barrier()).wait().unwrap();
            world.barrier().unwrap();

            let pair = [&group, &twin];
            if world.rank() == 1 {
                pair[culprit].abort("it is a test");
            }
            for error in [pair[1 - culprit].barrier().unwrap_err(), group.twin().unwrap_err()] {
                assert!(error.to_string().contains("rank 1 aborted the group: it is a test"));
            }
        });
    }
}
