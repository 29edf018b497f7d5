//! Connections that are not from the job change nothing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use crate::common::*;
use rankwise_harness::Job;

/// The rows of `/proc/net/TABLE` that are sockets of this process, given the column of the inode.
pub fn own_sockets(table: &str, inode: usize) -> Vec<Vec<String>> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> =
        descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok()).collect();
    let text = std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
    let rows = text.lines().map(|line| line.split_whitespace().map(String::from).collect());
    rows.filter(|row: &Vec<String>| own.contains(&format!("socket:[{}]", row[inode]).into()))
        .collect()
}

#[test]
fn a_job_on_loopback_listens_on_loopback_alone() {
    Job::new(3).run(|me| {
        let _world = join(me);
        let sockets = [own_sockets("tcp", 9), own_sockets("tcp6", 9)].concat();
        let listening: Vec<_> = sockets.iter().filter(|row| row[3] == "0A").collect();
        let loopback = format!("{:08X}:", u32::from_ne_bytes([127, 0, 0, 1]));
        assert!(!listening.is_empty());
        assert!(listening.iter().all(|row| row[1].starts_with(&loopback)), "{listening:?}");
    });
}

#[test]
fn junk_and_silence_on_a_ranks_own_ports_change_nothing() {
    Job::new(3).run(|me| {
        let world = join(me);
        let address = world.address(me.rank).unwrap();
        assert!(address.ip().is_loopback());
        let names = own_sockets("unix", 6).into_iter().filter_map(|row| row.get(7).cloned());
        let name = names.filter_map(|name| Some(name.strip_prefix('@')?.to_owned())).next();
        let local = SocketAddr::from_abstract_name(name.unwrap()).unwrap();

        let mut random = fastrand::Rng::with_seed(me.rank as u64);
        let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4096).collect();
        let almost = [&b"rankwis\x03"[..], &noise].concat();
        let get = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
        let mut open: Vec<Box<dyn Write>> = Vec::new();
        // More silent connections than a rank keeps.
        for junk in [&noise[..], &almost, &[0xff; 200], get].into_iter().chain([&[][..]; 100]) {
            open.push(Box::new(TcpStream::connect(address).unwrap()));
            open.last_mut().unwrap().write_all(junk).unwrap();
            open.push(Box::new(UnixStream::connect_addr(&local).unwrap()));
            open.last_mut().unwrap().write_all(junk).unwrap();
        }
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(&almost).unwrap();
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0, "a stranger is told nothing");
        me.meet("pestered", 0..3);

        // These need new connections.
        sum(&world.split(0, 0).unwrap(), 100_000).unwrap();
        world.send(&[1u8], (me.rank + 1) % 3, 0).unwrap();
        world.recv_any(&mut [0u8], 0).unwrap();
        drop(open);
        sum(&world, 10).unwrap();
        world.close().unwrap();
    });
}
