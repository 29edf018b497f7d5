//! The memory that messages of device buffers pin.

use rankwise_collectives::ProcessGroup;
use rankwise_devices::DeviceId;
use rankwise_harness::Job;

use crate::mirror::Mirror;

const LIMIT: usize = 256 << 20;
const BYTES: usize = 16 << 20;
const MESSAGES: usize = 20;

/// What the process has pinned, if the model of NVIDIA's libraries is there to tell.
#[allow(unsafe_code)]
fn pinned_bytes() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(driver) = rankwise_devices::cuda::Library::driver()
        // SAFETY: the model's function has this type.
        && let Ok(ask) = unsafe { driver.symbol::<extern "C" fn() -> usize>(c"model_pinned_bytes") }
    {
        return ask();
    }
    0
}

/// All sends start before any receive, and the last, which is past the limit, is taken first.
fn exchange_more_than_may_be_pinned(device: DeviceId) {
    Job::new(2).only("auto").run(|me| {
        let group = ProcessGroup::from_env().unwrap();
        let mut data = Mirror::<u8>::new(device, BYTES + MESSAGES);
        let (pattern, before) = (Vec::from_iter(0..251).repeat(BYTES / 250), pinned_bytes());
        let part =
            |data: &Mirror<u8>, at| data.lend_as(at..at + BYTES, rankwise_devices::DType::U8);
        let is_bounded = || pinned_bytes() - before <= LIMIT + BYTES;
        if me.rank == 0 {
            data.write(&pattern[..BYTES + MESSAGES]);
            (0..MESSAGES).for_each(|at| drop(group.start_send(part(&data, at), 1, at as u64)));
            assert!(is_bounded(), "{}", pinned_bytes());
            me.reach("sent");
        } else {
            me.wait_for("sent", [0]);
            // These are never matched, and use up the room.
            (0..MESSAGES).for_each(|_| group.start_recv(part(&data, 0), 0, 99).dismiss());
            for at in (0..MESSAGES).rev() {
                group.recv(&mut part(&data, 0), 0, at as u64).unwrap();
                assert!(data.read_first(BYTES) == &pattern[at..at + BYTES], "{at}");
            }
            assert!(is_bounded(), "{}", pinned_bytes());
        }
        group.barrier().unwrap();
    });
}

#[test]
fn messages_past_the_limit_arrive_in_any_order() {
    exchange_more_than_may_be_pinned(DeviceId::Cpu);
}

#[cfg(feature = "cuda")]
mod gpu {
    #[test]
    #[ignore = "needs a GPU"]
    fn messages_that_nobody_waits_for_pin_bounded_memory() {
        super::exchange_more_than_may_be_pinned(super::DeviceId::Cuda(0));
    }
}
