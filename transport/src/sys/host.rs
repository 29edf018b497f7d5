//! Facts about this machine: its identity and addresses, and random bytes.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::{fs, io, ptr};

use rustix::rand::{GetRandomFlags, getrandom};

/// Bytes from the kernel's cryptographic generator.
pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled +=
            rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))?;
    }
    Ok(bytes)
}

/// Text that is equal for callers that share a kernel and a network namespace, and also for a
/// machine's clones, which only a [beacon](super::beacon) tells apart. Without `/proc`, the host's
/// name has to do.
pub(crate) fn host_identity() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    format!("{}/{namespace}", boot.unwrap_or_else(|_| rankwise_settings::host::name()).trim())
}

/// The addresses of the interfaces that are up, in the kernel's order, without the loopback
/// range and without IPv6 link-local addresses, which mean nothing to another host.
pub(crate) fn interface_addresses() -> io::Result<Vec<IpAddr>> {
    let mut addresses = addresses_of(|_| true)?;
    addresses.retain(|&address| reaches_other_hosts(address));
    Ok(addresses)
}

/// The first address of the interface with this name, if it is up and has one that isn't IPv6
/// link-local.
pub fn interface_address(name: &str) -> io::Result<Option<IpAddr>> {
    let addresses = addresses_of(|it| it.to_bytes() == name.as_bytes())?;
    Ok(addresses.into_iter().find(|&it| it.is_loopback() || reaches_other_hosts(it)))
}

/// Whether an address of this host could be dialled from another.
pub(crate) fn reaches_other_hosts(ip: IpAddr) -> bool {
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(ip.is_loopback() || ip.is_unspecified() || link_local)
}

fn addresses_of(is_wanted: impl Fn(&CStr) -> bool) -> io::Result<Vec<IpAddr>> {
    let mut first = ptr::null_mut();
    // SAFETY: `first` is a valid place for the pointer that the call returns.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut addresses = Vec::new();
    let mut next = first;
    // SAFETY: `next` is null or a node of the list, which lives until `freeifaddrs`.
    while let Some(interface) = unsafe { next.as_ref() } {
        next = interface.ifa_next;
        let is_up = interface.ifa_flags & libc::IFF_UP as u32 != 0;
        // SAFETY: every node has a name, which ends in a NUL and lives as long as the list.
        let name = unsafe { CStr::from_ptr(interface.ifa_name) };
        if is_up && is_wanted(name) && !interface.ifa_addr.is_null() {
            // SAFETY: a non-null `ifa_addr` points to a whole address of the family that it names.
            addresses.extend(unsafe { read_address(interface.ifa_addr) });
        }
    }
    // SAFETY: the list came from `getifaddrs`, and no reference into it remains.
    unsafe { libc::freeifaddrs(first) };
    Ok(addresses)
}

/// # Safety
/// `address` must point to a whole socket address of the family that it names.
unsafe fn read_address(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: by the caller's promise, the type read in each arm is the one that is there.
    unsafe {
        match i32::from((*address).sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(Ipv6Addr::from(address.sin6_addr.s6_addr).into())
            }
            _ => None,
        }
    }
}
