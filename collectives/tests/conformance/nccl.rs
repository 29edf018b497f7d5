//! What is particular to collectives that NCCL carries.

mod two_cards {
    use std::time::Duration;

    use rankwise_collectives::ReduceOp::{Max, Min, ScaledSum, Sum, Xor};
    use rankwise_collectives::{DType, ProcessGroup};
    use rankwise_devices::DeviceId;
    use rankwise_harness::Job;

    use crate::graph::Graph;
    use crate::mirror::{Mirror, own_card};
    use crate::streams::{assert_refused, in_pairs};

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn the_host_runs_ahead_of_a_peer_that_has_yet_to_call() {
        in_pairs(own_card, |me, group, data| {
            if me.rank == 1 {
                me.wait_for("ahead", [0]);
            }
            data.write(&[1, 2]);
            let start = || group.start_all_reduce(data.lend_as(0..2, DType::U32), Sum);
            let rests = [true, false, true, true, false].map(|is_in_stream| {
                let work = if is_in_stream { ProcessGroup::in_stream(start) } else { start() };
                work.synchronize().unwrap().1
            });
            me.reach("ahead");
            assert_eq!(data.read_first(2), [32, 64]);
            rests.into_iter().for_each(|rest| rest.wait().unwrap());
        });
    }

    /// The first group has yet to choose NCCL, which takes the late rank.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn nccl_is_entered_in_the_order_of_the_calls_however_the_groups_were_formed() {
        for is_subgroup in [true, false] {
            in_pairs(own_card, |me, group, data| {
                let first = match is_subgroup {
                    true => group.subgroup(&[0, 1]).unwrap().unwrap(),
                    false => ProcessGroup::from_env().unwrap(),
                };
                let aside = Mirror::<u32>::new(own_card(me.rank), 8);
                if me.rank == 1 {
                    std::thread::sleep(Duration::from_millis(200));
                    me.reach("calling");
                }
                let earlier = first.start_all_reduce(aside.lend(), Sum);
                let later = group.start_all_reduce(data.lend(), Sum);
                assert!(first.uses_nccl() && me.peek("calling-1").is_some());
                [earlier, later].into_iter().for_each(|work| drop(work.wait().unwrap()));
            });
        }
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_nan_wins_a_minimum_and_a_maximum() {
        in_pairs(own_card, |me, group, _| {
            let mut data = Mirror::<f32>::new(own_card(me.rank), 3);
            for (op, expected) in [(Min, 1.0), (Max, 2.0)] {
                data.write(&[[f32::NAN, 1.0, 1.0], [1.0, f32::NAN, 2.0]][me.rank]);
                group.all_reduce(&mut data.lend(), op).unwrap();
                let found = data.read();
                assert!(
                    found[0].is_nan() && found[1].is_nan() && found[2] == expected,
                    "{found:?}"
                );
            }
        });
    }

    /// Only NCCL's operations can be captured, so this also shows that it carries a scaled sum.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_graph_repeats_its_collectives_even_after_the_group_has_closed() {
        Job::new(2).run(|me| {
            let (group, mut data) =
                (ProcessGroup::from_env().unwrap(), Mirror::new(own_card(me.rank), 4));
            group.all_reduce(&mut data.lend(), Sum).unwrap();
            let graph = Graph::capture(&data.stream, || {
                group.all_reduce(&mut data.lend(), Sum).unwrap();
                let scaled = group.start_all_reduce(data.lend(), ScaledSum(0.25));
                scaled.synchronize().unwrap().1.wait().unwrap();
            });
            for turn in [1f32, 2.0, 3.0] {
                data.write(&[turn * (1 + me.rank) as f32; 4]);
                graph.replay();
                if turn == 3.0 {
                    group.close_shared().unwrap();
                }
                assert_eq!(data.read(), [1.5 * turn; 4]);
                if turn == 1.0 {
                    group.all_reduce(&mut data.lend(), Sum).unwrap();
                    assert_eq!(data.read(), [3.0; 4]);
                }
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn what_cannot_be_captured_is_refused_and_the_group_goes_on() {
        in_pairs(own_card, |_, group, data| {
            let fresh = group.subgroup(&[0, 1]).unwrap().unwrap();
            Graph::capture(&data.stream, || {
                assert_refused(
                    group.all_reduce(&mut data.lend(), Xor),
                    "does not have this reduction",
                );
                assert_refused(fresh.all_reduce(&mut data.lend(), Sum), "must first have made");
                assert_refused(group.send(&data.lend(), 1 - group.rank(), 0), "CUDA graph");
                assert_refused(
                    group.recv(&mut data.lend(), 1 - group.rank(), 0).map(drop),
                    "CUDA graph",
                );
            });
            fresh.all_reduce(&mut data.lend(), Sum).unwrap();
        });
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_job_on_one_host_keeps_nccl_on_loopback() {
        Job::new(2).env("NCCL_SOCKET_IFNAME", "").run(|me| {
            let (group, data) =
                (ProcessGroup::from_env().unwrap(), Mirror::<u8>::new(own_card(me.rank), 1));
            group.all_reduce(&mut data.lend(), Sum).unwrap();
            assert!(group.uses_nccl());
            assert_eq!(std::env::var("NCCL_SOCKET_IFNAME").unwrap(), "lo");
        });
    }

    #[test]
    #[ignore = "needs two GPUs"]
    fn a_group_stays_on_its_first_device() {
        in_pairs(own_card, |me, group, data| {
            let stray = Mirror::<u32>::new(DeviceId::Cuda(1 - me.rank as u32), 2);
            let words = "earlier collectives were on cuda:";
            assert_refused(group.all_reduce(&mut stray.lend(), Sum), words);
            let part = data.lend_as(0..1, DType::U32);
            assert_refused(group.all_gather(&part, &mut stray.lend()), "another of the call");
        });
    }
}
