//! An error says where in the user's code each rank made its call.

use std::sync::Arc;

use rankwise_collectives::ReduceOp::Sum;
use rankwise_collectives::site::{Caller, Site};
use rankwise_collectives::{Cause, Error, ProcessGroup};
use rankwise_harness::{Job, wait_until};

use crate::common::*;

type Group = Arc<ProcessGroup>;
type Line = (fn(&Group) -> Result<(), Error>, u32);

/// A call, with the line that it is on.
macro_rules! on_line {
    ($group:ident => $call:expr) => {
        (|$group| $call.map(drop).map_err(Error::from), line!())
    };
}

fn sides(error: &Error) -> Vec<(Vec<usize>, Site)> {
    error.failure().unwrap().calls().iter().map(|it| (it.ranks.clone(), it.site.clone())).collect()
}

fn here(line: u32) -> Site {
    Site::new(file!(), line)
}

#[track_caller]
fn library_call(group: &Group) -> Result<(), Error> {
    group.on_behalf_of("library_call", || sum(group, 1))
}

#[track_caller]
fn library_task(group: &Group) -> Result<(), Error> {
    let _caller = Caller::here().enter();
    Ok(group.start_task((), 0, |group, ()| group.barrier()).wait()?)
}

#[test]
fn every_rank_is_shown_both_sides_of_a_mismatch_in_every_form_of_call() {
    let usual: Line = on_line!(it => it.all_reduce(&mut [0u8; 9], Sum));
    let odd: [Line; 14] = [
        on_line!(it => it.all_reduce(&mut [0u8], Sum)),
        on_line!(it => it.start_all_gather([0u8], [0u8; 3]).wait()),
        on_line!(it => it.all_reduce_coalesced(&mut [[0u8], [0u8]], Sum)),
        on_line!(it => it.all_reduce_concatenated(&mut [[0f32], [0f32]], 1.0)),
        on_line!(it => it.all_reduce_update(&[0f32], &mut [0f32], Sum, |_| Ok(()))),
        on_line!(it => it.all_gather_string("a")),
        on_line!(it => it.barrier()),
        on_line!(it => it.start_barrier().wait()),
        on_line!(it => it.split(0, 0)),
        on_line!(it => it.shared_buffer::<u8>(1)),
        on_line!(it => it.broadcast(&mut [0u8], 7).or_else(|_| sum(it, 1))),
        on_line!(it => it.start_task((), 0, |it, ()| it.barrier()).wait()),
        on_line!(it => library_call(it)),
        on_line!(it => library_task(it)),
    ];
    Job::new(3).run(|me| {
        let world = join(me);
        for odd in odd {
            let group = Arc::new(world.subgroup(&[0, 1, 2]).unwrap().unwrap());
            world.barrier().unwrap();
            let error = if me.rank == 1 { odd.0(&group) } else { usual.0(&group) }.unwrap_err();
            assert_eq!(sides(&error), [(vec![1], here(odd.1)), (vec![0, 2], here(usual.1))]);
            let side = format!("ranks 0,2 at {}: operation 1, all_reduce(sum", here(usual.1));
            assert_mentions(&error, &format!("\n  {side}"));
            assert_eq!(format!("{error:#}"), error.to_string().lines().next().unwrap());
            world.barrier().unwrap();
        }
    });
}

#[test]
fn counts_that_differ_are_shown_with_both_lines() {
    let calls: [Line; 2] = [
        on_line!(it => it.all_to_all_uneven(&[0u8; 3], &mut [0u8; 2], &[1, 2], &[1, 1])),
        on_line!(it => it.all_to_all_uneven(&[0u8; 2], &mut [0u8; 4], &[1, 1], &[3, 1])),
    ];
    Job::new(2).run(|me| {
        let world = Arc::new(join(me));
        let error = calls[me.rank].0(&world).and_then(|()| world.barrier()).unwrap_err();
        assert_eq!(sides(&error), [0, 1].map(|rank| (vec![rank], here(calls[rank].1))));
    });
}

#[test]
fn a_late_rank_is_shown_with_its_last_call_and_a_frozen_one_with_why_it_is_not() {
    let first: Line = on_line!(it => it.barrier());
    let message: Line = on_line!(it => it.send(&[0u8], 0, 0));
    let second: Line = on_line!(it => it.barrier());
    for cause in [Cause::Late, Cause::Unresponsive] {
        impatient(3).run(|me| {
            let world = Arc::new(join(me));
            first.0(&world).unwrap();
            if me.rank == 2 {
                message.0(&world).unwrap();
                me.reach("sent");
                if cause == Cause::Unresponsive {
                    me.freeze();
                }
                return wait_until(|| world.error().is_some());
            }
            me.wait_for("sent", [2]);
            if cause == Cause::Unresponsive {
                me.wait_until_frozen(2);
            }
            let error = assert_blames(me, second.0(&world), cause, 2, "rank 2");
            let (stacks, waiting) =
                (error.failure().unwrap().stacks(), (vec![0, 1], here(second.1)));
            if cause == Cause::Late {
                let last = format!("its last call was at {}", here(message.1));
                assert_eq!(Vec::from_iter(stacks), [(2, &*last)]);
                assert_eq!(sides(&error), [(vec![2], here(first.1)), waiting]);
                assert_mentions(&error, &format!("\n  where rank 2 is:\n    {last}"));
            } else {
                assert_eq!((stacks.count(), sides(&error)), (0, vec![waiting]));
                assert_mentions(&error, "rank 2 gave no stack, as its process didn't answer");
                me.meet("told", 0..2);
                if me.rank == 0 {
                    me.thaw(2);
                }
            }
        });
    }
}
