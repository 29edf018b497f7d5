//! Which provider and device a rank uses, and where it listens.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;

use super::endpoint::Endpoint;
use super::library::{Info, Library};
use crate::rendezvous::Roster;

/// One of libfabric's providers that links can use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provider {
    /// Such as `verbs;ofi_rxm`.
    pub name: String,
    /// Its cards or network interfaces.
    pub devices: Vec<String>,
    /// Whether it uses cards, as opposed to the kernel's sockets.
    pub is_rdma: bool,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.devices.join(", "))
    }
}

/// What libfabric offers on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Providers {
    /// The library's version, such as `1.17`.
    pub version: String,
    /// Those that `FI_PROVIDER` allows, of which a rank takes the first.
    pub usable: Vec<Provider>,
}

impl Providers {
    /// Loads libfabric and asks it.
    pub fn find() -> io::Result<Self> {
        let library = Library::get()?;
        let mut usable = Vec::<Provider>::new();
        for offer in ranked(library)? {
            let (name, device) = (offer.provider(), offer.device());
            match usable.iter_mut().find(|known| known.name == name) {
                Some(known) if known.devices.contains(&device) => {}
                Some(known) => known.devices.push(device),
                None => {
                    let is_rdma = !offer.is_sockets();
                    usable.push(Provider { name, devices: vec![device], is_rdma });
                }
            }
        }
        Ok(Self { version: library.version(), usable })
    }
}

/// Cards first, then `tcp`, and otherwise in libfabric's own order.
fn ranked(library: &'static Library) -> io::Result<Vec<Info>> {
    let mut offers = library.offers(None)?;
    offers
        .sort_by_key(|it| (it.is_sockets(), it.is_sockets() && !it.provider().starts_with("tcp")));
    Ok(offers)
}

/// Opens this rank's endpoint. A job on one host gets none on a card that it has not named, since
/// that could be reached from outside.
pub(super) fn open(
    roster: &Roster,
    device: Option<&str>,
    ports: Option<RangeInclusive<u16>>,
) -> io::Result<Option<Endpoint>> {
    let library = Library::get()?;
    let mut offers = ranked(library)?;
    if offers.is_empty() {
        let filter = std::env::var("FI_PROVIDER").map(|it| format!(" with FI_PROVIDER={it}"));
        return Err(absent(format!(
            "libfabric {} finds no provider with a device here{}; `rankwise doctor` says what is \
             lacking",
            library.version(),
            filter.unwrap_or_default(),
        )));
    }
    if let Some(device) = device {
        let mut known = Vec::from_iter(offers.iter().map(Info::device));
        offers.retain(|offer| offer.device() == device);
        if offers.is_empty() {
            known.sort();
            known.dedup();
            let known = known.join(", ");
            return Err(absent(format!("libfabric has no device {device:?} here, only {known}")));
        }
    }
    let (provider, own, peers) = (offers[0].provider(), own_ip(roster)?, roster.members.len());
    offers.retain(|offer| offer.provider() == provider);
    offers.sort_by_key(|it| (it.ip() != Some(own), !it.ip().is_some_and(|ip| ip.is_ipv4())));
    let best = offers.swap_remove(0);
    if !best.is_sockets() {
        let is_wanted = device.is_some() || !own.is_loopback();
        // The library keeps its cards open, and the kernel lets only the opener use them.
        if is_wanted && library.birth.is_inherited() {
            let reason = "a process that was forked after libfabric was loaded cannot use a card; \
                spawn it instead";
            return Err(io::Error::new(ErrorKind::Unsupported, reason));
        }
        return is_wanted.then(|| Endpoint::open(best, peers)).transpose();
    }

    let ip = best.ip().filter(|_| device.is_some() && !own.is_loopback()).unwrap_or(own);
    for port in ports.unwrap_or(0..=0) {
        let mut offers = library.offers(Some(SocketAddr::new(ip, port)))?.into_iter();
        let offer = offers.find(|it| it.provider() == provider && it.ip() == Some(ip));
        let offer = offer.ok_or_else(|| absent(format!("{provider} cannot listen on {ip}")))?;
        match Endpoint::open(offer, peers) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome.map(Some),
        }
    }
    let reason = format!("no port is left for {provider}; RANKWISE_PORTS needs two for each rank");
    Err(io::Error::new(ErrorKind::AddrInUse, reason))
}

/// The address at which the other ranks reach this one.
fn own_ip(roster: &Roster) -> io::Result<IpAddr> {
    let (listening, host) = (roster.listener.local_addr()?.ip(), roster.members[roster.rank].host);
    if !listening.is_unspecified() {
        return Ok(listening);
    }
    let distant = roster.members.iter().filter(|member| member.host != host);
    // Connecting such a socket sends nothing, and shows where the route starts.
    let start = |peer: &SocketAddr| {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok()
    };
    let start = distant.flat_map(|member| &member.addresses).find_map(start);
    start.map(|it| it.ip()).ok_or_else(|| absent("no route leads to another host".into()))
}

fn absent(reason: String) -> io::Error {
    io::Error::new(ErrorKind::NotFound, reason)
}
