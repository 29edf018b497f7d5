//! A delay line, for kernels that have no netem.
//!
//! Frames travel with their virtio header, so a large TCP segment stays whole, and no checksum is
//! computed.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::{SOL_PACKET, SOL_SOCKET, c_int, socklen_t};
use serde_json::json;

/// Above the largest segment that Linux offloads by default, with its headers.
pub const FRAME_LIMIT: usize = 128 << 10;
/// What the kernel holds while the reader has no core.
const BACKLOG_BYTES: c_int = 256 << 20;
const FRAMES_IN_FLIGHT: usize = 1 << 16;

type Frame = (Instant, Vec<u8>);

/// Sends each frame that arrives at `from` out of `to`, `delay` later. It ends if one is lost.
pub fn run(from: &str, to: &str, delay: Duration) -> Result<()> {
    let (input, output) = (open(from, libc::ETH_P_ALL)?, open(to, 0)?);
    let (line, end) = mpsc::sync_channel(FRAMES_IN_FLIGHT);
    let reader = thread::spawn(move || receive(input, &line, delay));
    println!("{}", json!({ "delays": from }));
    send(output, &end)?;
    reader.join().ok().context("the reader has panicked")?
}

fn receive(mut socket: File, line: &SyncSender<Frame>, delay: Duration) -> Result<()> {
    let mut buffer = vec![0; FRAME_LIMIT];
    loop {
        let length = match socket.read(&mut buffer) {
            // The cable has been pulled out, and may be put back.
            Err(error) if error.kind() == io::ErrorKind::NetworkDown => continue,
            length => length?,
        };
        ensure!(length < FRAME_LIMIT, "a frame is longer than {FRAME_LIMIT} bytes");
        ensure!(dropped(&socket)? == 0, "frames were lost; raise net.core.rmem_max");
        line.send((Instant::now() + delay, buffer[..length].to_vec()))?;
    }
}

fn send(mut socket: File, line: &Receiver<Frame>) -> Result<()> {
    for (due, frame) in line {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        socket.write_all(&frame)?;
    }
    Ok(())
}

/// A packet socket on `interface`, which receives the incoming frames of `protocol`.
pub fn open(interface: &str, protocol: c_int) -> Result<File> {
    let name = CString::new(interface)?;
    // SAFETY: the name ends in a zero.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    ensure!(index != 0, "there is no interface {interface}");
    // SAFETY: no memory is passed.
    let descriptor = checked(unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW, 0) })?;
    // SAFETY: the descriptor is new, and has no other owner.
    let socket = unsafe { File::from_raw_fd(descriptor) };

    set(&socket, SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
    set(&socket, SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, 1)?;
    // A frame counts against the sender while a shaper queues it. Only root may pass the limits.
    let sizes = [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)];
    for (forced, limited) in sizes {
        set(&socket, SOL_SOCKET, forced, BACKLOG_BYTES)
            .or_else(|_| set(&socket, SOL_SOCKET, limited, BACKLOG_BYTES))?;
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (protocol as u16).to_be(),
        sll_ifindex: index as c_int,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as socklen_t;
    // SAFETY: the address has that length.
    checked(unsafe { libc::bind(descriptor, (&raw const address).cast(), length) })?;
    Ok(socket)
}

fn set(socket: &File, level: c_int, option: c_int, value: c_int) -> io::Result<c_int> {
    let (value, length) = ((&raw const value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the value has that length.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, length) })
}

/// The frames for which the socket has had no room, since the last call.
fn dropped(socket: &File) -> io::Result<u32> {
    let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
    let mut length = size_of_val(&counts) as socklen_t;
    let (option, place) = (libc::PACKET_STATISTICS, (&raw mut counts).cast());
    // SAFETY: the place has that length.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), SOL_PACKET, option, place, &raw mut length)
    })?;
    Ok(counts.tp_drops)
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
