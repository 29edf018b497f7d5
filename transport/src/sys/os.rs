//! What only Linux offers: sealed memory files, futexes, abstract sockets and other processes' memory.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::thread::futex;

/// Makes a memory file that can never shrink, so that touching a mapping of it cannot fault.
pub(crate) fn create_sealed(len: usize) -> io::Result<OwnedFd> {
    crate::limits::check_file_size(len as u64)?;
    let file = fs::memfd_create("rankwise", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Checks that a peer's file is what [`create_sealed`] makes for this length.
pub(crate) fn check_sealed(file: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the shared memory file is not sealed"));
    }
    match fs::fstat(file)?.st_size {
        size if size as u64 == len as u64 => Ok(()),
        size => Err(io::Error::other(format!("shared memory has {size} bytes, not {len}"))),
    }
}

/// For how long all threads of this process have run.
pub fn cpu_time() -> Duration {
    // SAFETY: a `timespec` is two integers, and the call writes only the one that it is given.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeps while `word` holds `expected`. May return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = futex::Timespec::try_from(limit).ok();
    let _woken_or_timed_out = futex::wait(word, futex::Flags::empty(), expected, limit.as_ref());
}

pub(crate) fn futex_wake_all(word: &AtomicU32) {
    let _woken = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Fills `into` from `address` in the process `pid`, if the kernel lets this one look there.
pub(crate) fn read_process(pid: u64, mut address: u64, mut into: &mut [u8]) -> io::Result<()> {
    let pid = libc::pid_t::try_from(pid).map_err(|_| Errno::SRCH)?;
    // One call moves at most 2 GiB.
    while !into.is_empty() {
        let here = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let there =
            libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), ..here };
        // SAFETY: only `into` is written, and the kernel checks the other process's address.
        let read = unsafe { libc::process_vm_readv(pid, &here, 1, &there, 1, 0) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        (address, into) = (address.wrapping_add(read as u64), &mut into[read..]);
    }
    Ok(())
}

fn local_socket(name: &[u8]) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name)?))
}

/// Listens on an abstract name, which leaves nothing in the file system.
pub(crate) fn listen_local(name: &[u8]) -> io::Result<OwnedFd> {
    let (socket, address) = local_socket(name)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 4096)?;
    Ok(socket)
}

pub(crate) fn connect_local(name: &[u8]) -> io::Result<OwnedFd> {
    let (socket, address) = local_socket(name)?;
    net::connect(&socket, &address)?;
    Ok(socket)
}

fn beacon_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// Holds an abstract name for as long as the socket is open. Fails with `AddrInUse` if it is taken.
pub(crate) fn hold_name(name: &[u8]) -> io::Result<OwnedFd> {
    let socket = beacon_socket()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    // Nothing is to be sent there.
    net::shutdown(&socket, net::Shutdown::Read)?;
    Ok(socket)
}

/// Whether a process of this kernel and network namespace holds `name`.
pub(crate) fn is_name_held(name: &[u8]) -> io::Result<bool> {
    let answer = net::connect(beacon_socket()?, &SocketAddrUnix::new_abstract_name(name)?);
    // A security module denies only a connection to something that exists.
    match answer {
        Ok(()) | Err(Errno::ACCESS | Errno::PERM) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn accept(listener: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    Ok(net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?)
}

/// The abstract names on which processes of this network namespace listen, whoever's they are.
pub(crate) fn local_listeners() -> io::Result<Vec<String>> {
    const LISTENS: &str = "00010000";
    let table = std::fs::read("/proc/net/unix")?;
    let name = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, _, LISTENS, _, _, _, name] => name.strip_prefix('@').map(str::to_owned),
        _ => None,
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(name).collect())
}

pub(crate) fn peer_is_same_user(socket: BorrowedFd<'_>) -> bool {
    peer(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

pub(crate) fn peer_pid(socket: BorrowedFd<'_>) -> Option<u32> {
    u32::try_from(peer(socket)?.pid).ok().filter(|&pid| pid != 0)
}

fn peer(socket: BorrowedFd<'_>) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` and `len` describe a writable `ucred`. rustix's wrapper is not used because
    // it cannot hold the pid 0 that a peer in another pid namespace has.
    let status = unsafe {
        let peer = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &mut len)
    };
    (status == 0).then_some(peer)
}

/// Sends without raising `SIGPIPE`, with a file attached if one is given.
pub(crate) fn send(
    socket: BorrowedFd<'_>,
    parts: &[IoSlice<'_>],
    file: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    Ok(net::sendmsg(socket, parts, &mut control, SendFlags::NOSIGNAL)?)
}

pub(crate) fn receive_with_file(
    socket: BorrowedFd<'_>,
    into: &mut [u8],
) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got =
        net::recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((got.bytes, file))
}

/// Bytes written to a TCP socket that the other host may yet acknowledge.
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> usize {
    // After a reset the count stays where it was for ever.
    if rustix::net::getpeername(socket).is_err() {
        return 0;
    }
    let mut bytes: libc::c_int = 0;
    // SAFETY: TIOCOUTQ writes one int.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    if status == 0 { bytes as usize } else { 0 }
}

/// The shortest round trip that the kernel has seen on a TCP connection, which a busy peer doesn't
/// lengthen. It is zero for any other socket.
pub(crate) fn round_trip(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: it holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and nothing if it fails.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len)
    };
    // The greatest value stands for no sample.
    Duration::from_micros(if info.tcpi_min_rtt == u32::MAX { 0 } else { info.tcpi_min_rtt.into() })
}

/// Has the kernel probe the other host of an idle connection, and end the connection when that host
/// has answered no probe for `limit`.
pub(crate) fn probe_host(socket: BorrowedFd<'_>, limit: Duration) -> io::Result<()> {
    const IDLE: Duration = Duration::from_secs(2);
    sockopt::set_tcp_keepidle(socket, IDLE)?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    sockopt::set_tcp_keepcnt(socket, limit.saturating_sub(IDLE).as_secs() as u32)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// Has the kernel end a connection whose data has gone unacknowledged for `limit`.
pub(crate) fn limit_retransmission(
    socket: BorrowedFd<'_>,
    limit: Option<Duration>,
) -> io::Result<()> {
    Ok(sockopt::set_tcp_user_timeout(socket, limit.map_or(0, |limit| limit.as_millis() as u32))?)
}

/// Has a poller report `socket` readable only when it holds `bytes`, or can take no more.
pub(crate) fn set_low_water_mark(socket: BorrowedFd<'_>, bytes: usize) {
    let mark = libc::c_int::try_from(bytes).unwrap_or(libc::c_int::MAX);
    let (value, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
    // SAFETY: the option is one int. A socket that refuses it wakes its reader as before.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len)
    };
}

/// Lets this process open as many files as its hard limit allows. A login's soft limit is often 1,024.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _small_jobs_fit_anyway =
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
