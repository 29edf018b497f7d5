//! Shared memory that is denied, and shared buffers under a peer that wakes from a freeze.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use rankwise_collectives::{Cause, ProcessGroup, ReduceOp};

use crate::common::*;
use rankwise_harness::Job;

/// Makes these system calls fail in this thread and those that it starts, as a container may.
fn deny(calls: &[libc::c_long]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ, 1, call as u32));
        filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` is valid, and the kernel copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// Uses everything that could use shared memory, and says whether a shared buffer did.
fn exercise(world: &ProcessGroup) -> bool {
    let (rank, size) = (world.rank(), world.size());
    sum(world, 1 << 18).unwrap();
    let sending = world.start_send(vec![rank as u8; 1 << 20], (rank + 1) % size, 0);
    let (mut message, previous) = (vec![9u8; 1 << 20], (rank + size - 1) % size);
    world.recv(&mut message, previous, 0).unwrap();
    assert!(message.iter().all(|&byte| usize::from(byte) == previous));
    sending.wait().unwrap();
    // The second of these tries to read the peers' memory.
    for call in 0..3 {
        let (part, mut all) = (vec![call + rank as u8; 1 << 16], vec![9; size << 16]);
        world.all_gather(&part, &mut all).unwrap();
        assert!(all.iter().enumerate().all(|(at, &byte)| byte == call + (at >> 16) as u8));
    }
    let mut buffer = world.shared_buffer::<u32>(100_000).unwrap();
    buffer.fill(1);
    world.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
    assert!(buffer.iter().all(|&value| value as usize == size));
    buffer.is_shared()
}

#[test]
fn tcp_serves_where_memfd_create_is_denied() {
    for denied in [&[0, 1, 2][..], &[0], &[1]] {
        Job::new(3).only("auto").run(|me| {
            if denied.contains(&me.rank) {
                deny(&[libc::SYS_memfd_create]);
            }
            let world = ProcessGroup::from_env().unwrap();
            let is_shared = exercise(&world);
            if denied.len() == 3 {
                assert!(!is_shared && !world.shares_memory_with((me.rank + 1) % 3));
            }
            me.meet("done", 0..3);
            if me.rank == 2 {
                me.die();
            }
            assert_died(me, world.barrier(), 2);
        });
    }
}

#[test]
fn shared_memory_needs_neither_dev_shm_nor_process_vm_readv() {
    for denied in [0..3, 1..2] {
        Job::new(3).only("auto").run(|me| {
            if denied.contains(&me.rank) {
                deny(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_ptrace]);
            }
            let world = join(me);
            assert!(exercise(&world));
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert!(maps.contains("/memfd:") && !maps.contains("/dev/shm"), "{maps}");
        });
    }
}

#[test]
fn a_death_in_a_tree_or_in_lanes_is_named() {
    for (size, len) in [(18, 4), (3, 2 << 20)] {
        Job::new(size).only("auto").env("RANKWISE_THREADS", "3").run(|me| {
            let world = join(me);
            if me.rank == 2 {
                die_during(me, || sum_until_error(&world, len));
            }
            assert_blames(me, sum_until_error(&world, len), Cause::Died, 2, "rank 2 died");
        });
    }
}

#[test]
fn a_tree_finds_the_one_rank_whose_call_differs() {
    for odd in [0, 17] {
        Job::new(18).only("auto").run(|me| {
            let result = sum(&join(me), if me.rank == odd { 5 } else { 4 });
            assert_blames(me, result, Cause::Mismatch, odd, "");
        });
    }
}

const TRAP_BYTES: usize = 64 << 10;
static TRAP: AtomicUsize = AtomicUsize::new(0);

/// Makes this process stop when it first touches `trap`, and carry on from there when continued.
fn stop_at(trap: *mut u32) {
    extern "C" fn stop(_: libc::c_int) {
        let trap = std::ptr::with_exposed_provenance_mut(TRAP.load(Ordering::Relaxed));
        // SAFETY: both are plain system calls, and the second undoes the protection below.
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(trap, TRAP_BYTES, libc::PROT_READ | libc::PROT_WRITE);
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        }
    }
    TRAP.store(trap.expose_provenance(), Ordering::Relaxed);
    // SAFETY: the handler makes the pages accessible again before the access is repeated.
    unsafe {
        libc::signal(libc::SIGSEGV, stop as extern "C" fn(_) as libc::sighandler_t);
        assert_eq!(libc::mprotect(trap.cast(), TRAP_BYTES, libc::PROT_NONE), 0);
    }
}

#[test]
fn a_rank_that_wakes_mid_reduction_changes_nothing_in_a_shared_buffer() {
    const LEN: usize = 1 << 20;
    impatient(2).only("auto").run(|me| {
        let world = join(me);
        let mut buffer = world.shared_buffer::<u32>(LEN).unwrap();
        assert!(buffer.is_shared());
        buffer.fill(1);
        if me.rank == 1 {
            me.excuse();
            stop_at(buffer[LEN * 3 / 4..].as_mut_ptr());
            // It may finish, as its peer had done its own part, but only with the true sum.
            if world.all_reduce(&mut buffer, ReduceOp::Sum).is_ok() {
                assert!(buffer.iter().all(|&value| value == 2), "it read what was rewritten");
            }
            assert!(world.barrier().is_err());
            return me.reach("woke");
        }
        let result = world.all_reduce(&mut buffer, ReduceOp::Sum);
        assert_blames(me, result, Cause::Unresponsive, 1, "rank 1 doesn't answer");
        assert_eq!(
            [buffer[LEN / 2], buffer[LEN - 1]],
            [2, 1],
            "rank 1 is halfway through its part"
        );
        // One half is left alone: what a late write could change is not only what is rewritten.
        buffer[LEN * 7 / 8..].fill(77);
        let before = buffer.to_vec();
        me.thaw(1);
        me.wait_for("woke", [1]);
        assert!(*buffer == before, "the woken rank wrote to this rank's buffer");
    });
}

#[test]
fn a_rank_that_wakes_mid_broadcast_never_takes_rewritten_data() {
    const LEN: usize = 1 << 20;
    impatient(2).only("auto").run(|me| {
        let world = join(me);
        let mut buffer = world.shared_buffer::<u32>(LEN).unwrap();
        if me.rank == 1 {
            me.excuse();
            stop_at(buffer[LEN / 2..].as_mut_ptr());
            let result = world.broadcast(&mut buffer, 0);
            assert!(result.is_err() || buffer.iter().all(|&value| value == 1));
            return me.reach("woke");
        }
        buffer.fill(1);
        assert_blames(me, world.broadcast(&mut buffer, 0), Cause::Unresponsive, 1, "");
        assert!(buffer.iter().all(|&value| value == 1), "a root's buffer stays as it was");
        buffer.fill(77);
        me.thaw(1);
        me.wait_for("woke", [1]);
    });
}

#[test]
fn a_rank_that_stops_in_its_last_lane_is_named() {
    const LEN: usize = 2 << 20;
    impatient(2).only("auto").env("RANKWISE_THREADS", "3").run(|me| {
        let (world, mut data) = (join(me), vec![1u32; LEN]);
        if me.rank == 1 {
            me.excuse();
            let end = data[LEN - TRAP_BYTES..].as_mut_ptr();
            stop_at(end.wrapping_add(end.align_offset(TRAP_BYTES)));
            assert!(world.all_reduce(&mut data, ReduceOp::Sum).is_err());
            return me.reach("woke");
        }
        let result = world.all_reduce(&mut data, ReduceOp::Sum);
        assert_blames(me, result, Cause::Unresponsive, 1, "rank 1 doesn't answer");
        me.thaw(1);
        me.wait_for("woke", [1]);
    });
}
