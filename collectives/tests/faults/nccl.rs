//! Failures while a rank is inside NCCL, or has left its work to a CUDA graph.

mod two_cards {
    use rankwise_collectives::ReduceOp::Sum;
    use rankwise_collectives::{Cause, DType, ProcessGroup};
    use rankwise_harness::{Job, Rank};

    use crate::common::{LONG, TIMEOUT, assert_blames, assert_mentions};
    use crate::graph::Graph;
    use crate::mirror::{Mirror, own_card};
    use crate::streams::warm_up;

    /// NCCL connects for an algorithm at its first use, and waits for the peers on the host.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_launch_that_waits_for_a_peer_ends_with_a_mismatch() {
        Job::new(2).run(|me| {
            let (world, mut data) = warm_up(me, own_card);
            let result = match me.rank {
                0 => world.reduce(&mut data.lend(), Sum, 0),
                _ => world.broadcast(&mut data.lend(), 0),
            };
            assert_blames(me, result, Cause::Mismatch, 1, "rank 1 called broadcast(");
            data.read();
        });
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn four_ranks_shrink_after_a_death_and_have_nccl_again() {
        Job::new(4).only("auto").run(|me| {
            let (world, mut data) = warm_up(me, own_card);
            if me.rank == 2 {
                me.die();
            }
            assert_blames(me, world.reduce(&mut data.lend(), Sum, 0), Cause::Died, 2, "died");
            let survivors = world.shrink(LONG).unwrap();
            data.write(&[1]);
            survivors.all_reduce(&mut data.lend(), Sum).unwrap();
            assert!(survivors.uses_nccl() && data.read_first(1) == [3]);
        });
    }

    /// Rank 0 replays a graph, and rank 1 does its `action` instead.
    fn replay_alone(me: &Rank, action: impl FnOnce(), cause: Cause, words: &str) {
        let (world, mut data) = warm_up(me, own_card);
        let other = world.subgroup_among(&[me.rank], 0, LONG).unwrap();
        let graph =
            Graph::capture(&data.stream, || world.all_reduce(&mut data.lend(), Sum).unwrap());
        graph.replay();
        data.read();
        me.meet("replayed", 0..2);
        if me.rank == 1 {
            action();
            return assert!(world.close().is_err());
        }
        if cause == Cause::Late {
            world.set_timeout(TIMEOUT).unwrap();
        }
        graph.replay();
        data.read();
        assert_blames(me, other.barrier(), cause, 1, words);
        me.reach("told");
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_replay_ends_when_a_peer_dies() {
        Job::new(2).run(|me| replay_alone(me, || me.die(), Cause::Died, "rank 1 died"));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_replay_has_a_deadline_and_names_the_rank_that_is_late() {
        let words = "rank 1 is alive but hasn't made the call";
        Job::new(2).run(|me| replay_alone(me, || me.wait_for("told", [0]), Cause::Late, words));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_capture_on_one_rank_alone_is_a_mismatch() {
        Job::new(2).run(|me| {
            let (world, data) = warm_up(me, own_card);
            let call = || {
                let result = world.all_reduce(&mut data.lend_as(0..4, DType::U32), Sum);
                let words = "rank 1 called all_reduce(sum, u32 x 4) in a CUDA graph";
                assert_blames(me, result, Cause::Mismatch, 1, words);
            };
            if me.rank == 0 { call() } else { drop(Graph::capture(&data.stream, call)) }
        });
    }

    /// The model ends a process that exits while NCCL is freeing a communicator.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_process_may_exit_as_soon_as_it_has_dropped_its_graphs() {
        Job::new(2).only("auto").run(|me| {
            let (world, mut data) = warm_up(me, own_card);
            let graph =
                Graph::capture(&data.stream, || world.all_reduce(&mut data.lend(), Sum).unwrap());
            graph.replay();
            data.read();
            world.close().unwrap();
            drop(graph);
            std::thread::sleep(std::time::Duration::from_millis(20));
        });
    }

    /// torchft commits a step if its stream is idle and the group has no error.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_group_has_its_error_once_a_stream_has_gone_past_a_mismatch() {
        Job::new(2).run(|me| {
            let (world, mut data) = warm_up(me, own_card);
            world.all_reduce(&mut data.lend(), Sum).unwrap();
            // NCCL sees no difference between these.
            let dtype = [DType::U32, DType::I32][me.rank];
            drop(world.start_all_reduce(data.lend_as(0..4, dtype), Sum).synchronize());
            data.read();
            assert_blames(me, world.error().map_or(Ok(()), Err), Cause::Mismatch, 1, "i32 x 4");
        });
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_process_that_has_gone_on_with_bad_data_does_not_exit_with_success() {
        for is_dropped in [false, true] {
            let body = |me: &Rank| {
                let (world, mut data): (ProcessGroup, Mirror<u32>) = warm_up(me, own_card);
                if me.rank == 1 {
                    me.wait_for("synchronized", [0]);
                    me.die();
                }
                drop(world.start_all_reduce(data.lend(), Sum).synchronize().unwrap());
                me.reach("synchronized");
                data.read();
                me.expect_status(1);
                if !is_dropped {
                    std::process::exit(0);
                }
            };
            Job::new(2).only("auto").run_and_check(body, |board| {
                assert_mentions(board.output(0), "has gone on with bad data: rank 1 died");
            });
        }
    }
}
