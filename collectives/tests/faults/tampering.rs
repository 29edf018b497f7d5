//! Bytes that the cipher did not seal get into a connection. Rank 2 writes them to its own sockets.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::RawFd;

use rankwise_collectives::{Cause, Error};

use crate::common::*;
use crate::strangers::own_sockets;
use rankwise_harness::{Job, Rank};

/// This process's TCP connections.
fn connections() -> BTreeSet<RawFd> {
    let rows = [own_sockets("tcp", 9), own_sockets("tcp6", 9)].concat();
    let is_connection = |entry: &std::fs::DirEntry| {
        let target = std::fs::read_link(entry.path()).unwrap_or_default();
        rows.iter().any(|row| row[3] == "01" && target == *format!("socket:[{}]", row[9]))
    };
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_connection);
    entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

fn inject<'a>(sockets: impl IntoIterator<Item = &'a RawFd>) {
    for &socket in sockets {
        // SAFETY: a plain system call, on bytes that are there.
        unsafe { libc::send(socket, [0u8; 32].as_ptr().cast(), 32, libc::MSG_NOSIGNAL) };
    }
}

#[track_caller]
fn assert_names<T>(me: &Rank, result: Result<T, Error>, connection: &str) -> usize {
    let error = assert_blames(me, result, Cause::Tampered, 2, "was tampered with");
    let failure = error.failure().unwrap();
    let (&[2, to], host) = (failure.ranks(), failure.host()) else { panic!("{error}") };
    assert_mentions(&error, &format!("{connection} from rank 2 on {host} to rank {to} on {host}"));
    to
}

#[test]
fn an_altered_collective_names_its_link_on_all_ranks_which_can_then_go_on() {
    Job::new(4).only("tcp").run(|me| {
        let world = join(me);
        let before = connections();
        let group = world.subgroup(&[0, 1, 2, 3]).unwrap().unwrap();
        sum(&group, 100_000).unwrap();
        me.meet("linked", 0..4);
        if me.rank == 2 {
            inject(connections().difference(&before));
        }
        assert_names(me, sum_until_error(&group, 100_000), "the link");
        sum(&world, 100_000).unwrap();
        sum(&group.shrink(LONG).unwrap(), 100_000).unwrap();
    });
}

#[test]
fn an_altered_message_names_its_link_on_all_ranks() {
    Job::new(4).only("tcp").run(|me| {
        let (world, before) = (join(me), connections());
        if me.rank == 2 {
            world.send(&[1u8], 0, 0).unwrap();
            me.wait_for("received", [0]);
            inject(connections().difference(&before));
        } else if me.rank == 0 {
            world.recv(&mut [0u8], 2, 0).unwrap();
            me.reach("received");
        }
        let result = if me.rank == 0 { world.recv(&mut [0u8], 2, 0).map(drop) } else { Ok(()) };
        if me.rank != 0 {
            me.wait_for("failed", [0]);
        }
        me.reach("failed");
        assert_eq!(assert_names(me, result.and_then(|()| world.barrier()), "the link"), 0);
    });
}

#[test]
fn an_altered_control_connection_fails_every_group_and_loses_no_rank() {
    Job::new(4).only("tcp").run(|me| {
        let world = join(me);
        let group = world.subgroup(&[3, 2, 1, 0]).unwrap().unwrap();
        me.meet("formed", 0..4);
        if me.rank == 2 {
            inject(&connections());
        }
        // Nothing reads the links of collectives, and nobody sends.
        for group in [&world, &group] {
            let result = group.recv(&mut [0u8], (group.rank() + 1) % 4, 0);
            assert_names(me, result, "the control connection");
        }
        me.meet("failed", 0..4);
    });
}
