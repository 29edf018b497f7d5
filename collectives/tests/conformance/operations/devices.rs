//! The same cases on buffers that a stream orders.

use rankwise_collectives::Transport;
use rankwise_devices::DeviceId;

use super::Troupe;
use crate::cluster::{TRANSPORTS, options};

#[test]
fn on_the_cpus_stream() {
    for (transport, size) in TRANSPORTS.into_iter().flat_map(|it| [1, 2, 5].map(|size| (it, size)))
    {
        let troupe = Troupe::new(size, options(transport), Some(DeviceId::Cpu));
        assert!(!troupe.conform(3, (transport == Transport::Tcp, size)));
    }
}

#[test]
fn reproducibly_on_the_cpus_stream() {
    let mut options = options(Transport::Tcp);
    options.reproducible = true;
    assert!(!Troupe::new(3, options, Some(DeviceId::Cpu)).conform(2, ()));
}

#[cfg(feature = "cuda")]
fn job(size: usize) -> rankwise_harness::Job {
    // Long enough for compute-sanitizer.
    rankwise_harness::Job::new(size).limit(std::time::Duration::from_secs(900))
}

#[cfg(feature = "cuda")]
mod gpu {
    use rankwise_collectives::{ProcessGroup, ReduceOp};

    use super::super::conform_in_processes;
    use super::*;
    use crate::mirror::Mirror;

    const CARD: DeviceId = DeviceId::Cuda(0);

    #[test]
    #[ignore = "needs a GPU"]
    fn two_ranks_on_one_card() {
        conform_in_processes(job(2), 6, Some((|_| CARD, false)));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn four_ranks_on_one_card() {
        conform_in_processes(job(4), 3, Some((|_| CARD, false)));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn three_threads_on_one_card() {
        assert!(!Troupe::new(3, options(Transport::Auto), Some(CARD)).conform(2, ()));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn one_rank_with_nccl() {
        conform_in_processes(job(1).only("auto"), 6, Some((|_| CARD, true)));
    }

    /// Each length ends just past what some releases of NCCL would write.
    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn an_average_over_one_rank_has_every_element() {
        job(1).only("auto").run(|_| {
            let group = ProcessGroup::from_env().unwrap();
            for len in [4097, 8197, (1 << 20) + 31] {
                let [mut input, mut output] = [(); 2].map(|()| Mirror::<f32>::new(CARD, len));
                input.write(&vec![3.0; len]);
                output.write(&vec![-1.0; len]);
                group.reduce_scatter(&input.lend(), &mut output.lend(), ReduceOp::Avg).unwrap();
                assert!(group.uses_nccl() && output.read() == vec![3.0; len], "{len}");
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn one_rank_that_declines_nccl() {
        for (name, value) in [("RANKWISE_NCCL", "0"), ("RANKWISE_REPRODUCIBLE", "1")] {
            conform_in_processes(job(1).only("auto").env(name, value), 1, Some((|_| CARD, false)));
        }
    }
}

#[cfg(feature = "cuda")]
mod two_cards {
    use super::super::conform_in_processes;
    use super::*;
    use crate::mirror::own_card;

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn two_ranks_with_nccl() {
        conform_in_processes(job(2), 8, Some((own_card, true)));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn four_ranks_with_nccl() {
        conform_in_processes(job(4).only("auto"), 4, Some((own_card, true)));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn whether_nccl_is_told_to_block_or_not() {
        for blocks in ["0", "1"] {
            let job = job(2).only("auto").env("NCCL_COMM_BLOCKING", blocks).label(blocks);
            conform_in_processes(job, 1, Some((own_card, true)));
        }
    }

    #[test]
    #[ignore = "needs two GPUs"]
    fn three_ranks_on_two_cards() {
        conform_in_processes(job(3), 2, Some((|rank| DeviceId::Cuda(rank as u32 % 2), false)));
    }
}
