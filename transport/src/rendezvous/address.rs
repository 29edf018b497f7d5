//! Where a rank listens, and in which order another tries its addresses.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use super::config::Config;
use super::record::{ADDRESS_LIMIT, Offer};
use super::{Member, RendezvousError};
use crate::net::{self, reaches_other_hosts};
use crate::store::Route;
use crate::sys::beacon::Beacon;
use crate::sys::host;

pub(super) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub(super) const EVERYWHERE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

pub(super) fn spans_hosts(members: &[Member]) -> bool {
    members.iter().any(|member| member.host != 0)
}

/// Listens as narrowly as lets all of `members` connect to this rank.
pub(super) fn listen(
    config: &Config,
    rank: usize,
    is_launched_on_one_host: bool,
    route: Option<Route>,
    members: &[Member],
) -> Result<(TcpListener, Offer), RendezvousError> {
    let mut neighbours = Vec::new();
    for (other, member) in members.iter().enumerate() {
        // A dead rank's beacon is missing too, so the launcher's word comes first.
        if member.host == members[rank].host
            && (is_launched_on_one_host || !Beacon::is_elsewhere(member.beacon).map_err(system)?)
        {
            neighbours.push(other);
        }
    }
    let listen = |spans_hosts| {
        let ip = choose(config.address, route, spans_hosts);
        let listener = net::listen_in(ip, config.ports.clone().unwrap_or(0..=0))?;
        let mut offer = offer(listener.local_addr().map_err(system)?)?;
        offer.beside_store =
            offer.everywhere && route.is_some_and(|route| route.remote.is_loopback());
        offer.first_on_host = neighbours.first().copied().unwrap_or(rank);
        Ok((listener, offer))
    };
    match listen(neighbours.len() < members.len()) {
        // With no network there are no clones: a rank has died, which the next round will tell.
        Err(RendezvousError::System(_)) if !spans_hosts(members) => listen(false),
        outcome => outcome,
    }
}

/// Numbers the hosts anew, now that beacons have told apart those that looked alike.
pub(super) fn part_clones(members: &mut [Member], offers: &[Offer]) {
    let mut hosts = HashMap::new();
    for (member, offer) in members.iter_mut().zip(offers) {
        let next = hosts.len();
        member.host = *hosts.entry((member.host, offer.first_on_host)).or_insert(next);
    }
}

pub(super) fn choose(wanted: Option<IpAddr>, route: Option<Route>, spans_hosts: bool) -> IpAddr {
    let (wanted, to_store) = (wanted.map(|ip| ip.to_canonical()), route.map(|route| route.local));
    if spans_hosts {
        wanted.or(to_store.filter(|&ip| reaches_other_hosts(ip))).unwrap_or(EVERYWHERE)
    } else {
        [wanted, to_store].into_iter().flatten().find(IpAddr::is_loopback).unwrap_or(LOOPBACK)
    }
}

/// The ways to reach a listener that is bound to `bound`.
pub(super) fn offer(bound: SocketAddr) -> Result<Offer, RendezvousError> {
    let everywhere = bound.ip().is_unspecified();
    let mut ips = vec![bound.ip()];
    if everywhere {
        ips = host::interface_addresses().map_err(system)?;
        ips.retain(|ip| ip.is_ipv4() || bound.is_ipv6());
        ips.truncate(ADDRESS_LIMIT);
    }
    if ips.is_empty() {
        let reason = "the job spans hosts, but this host has no address except loopback";
        return Err(RendezvousError::System(reason.into()));
    }
    Ok(Offer { port: bound.port(), ips, everywhere, beside_store: false, first_on_host: 0 })
}

fn system(error: std::io::Error) -> RendezvousError {
    RendezvousError::System(format!("cannot find this host's addresses: {error}"))
}

/// What this rank knows about its own place in the network.
#[derive(Debug)]
pub(super) struct Dialler {
    /// The store's address, if it is on another host.
    store: Option<IpAddr>,
    own: Vec<IpAddr>,
}

impl Dialler {
    pub(super) fn new(route: Option<Route>, spans_hosts: bool) -> Self {
        let own = if spans_hosts { host::interface_addresses().ok() } else { None };
        let store = route.map(|route| route.remote).filter(|&ip| reaches_other_hosts(ip));
        Self { store, own: own.unwrap_or_default() }
    }

    pub(super) fn addresses(&self, offer: &Offer, same_host: bool) -> Vec<SocketAddr> {
        let mut ips = offer.ips.clone();
        if offer.everywhere && same_host {
            ips = vec![LOOPBACK];
        } else if offer.everywhere {
            // An address that both hosts have, such as a container bridge's, leads back here.
            if ips.iter().any(|ip| !self.own.contains(ip)) {
                ips.retain(|ip| !self.own.contains(ip));
            }
            ips.sort_by_key(|&ip| self.own.iter().map(|&own| distance(ip, own)).min());
            if let Some(store) = self.store.filter(|_| offer.beside_store) {
                ips.retain(|&ip| ip != store);
                ips.insert(0, store);
            }
        }
        ips.into_iter().map(|ip| SocketAddr::new(ip, offer.port)).collect()
    }
}

/// Smaller for addresses that are more likely to be on one network: by the share of the network
/// part that they have in common, and then IPv4 first.
fn distance(one: IpAddr, other: IpAddr) -> (Reverse<u32>, bool) {
    let shared_192nds = match (one, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros().min(24) * 8,
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros().min(64) * 3,
        _ => return (Reverse(0), true),
    };
    (Reverse(shared_192nds + 1), one.is_ipv6())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn route(local: &str) -> Option<Route> {
        Some(Route { local: ip(local), remote: ip("192.0.2.1") })
    }

    #[test]
    fn one_host_always_listens_on_loopback() {
        assert_eq!(choose(Some(ip("192.0.2.7")), route("192.0.2.2"), false), LOOPBACK);
        assert_eq!(choose(None, route("::1"), false), ip("::1"));
    }

    #[test]
    fn several_hosts_listen_where_they_reached_the_store() {
        assert_eq!(choose(None, route("192.0.2.2"), true), ip("192.0.2.2"));
        assert_eq!(choose(Some(ip("192.0.2.7")), route("192.0.2.2"), true), ip("192.0.2.7"));
        assert_eq!(choose(None, route("127.0.1.1"), true), EVERYWHERE);
        assert_eq!(choose(None, route("fe80::1"), true), EVERYWHERE);
        assert_eq!(choose(None, None, true), EVERYWHERE);
    }

    #[test]
    fn guesses_are_ordered_for_the_dialler() {
        let own = ["198.51.100.1", "192.0.2.2", "2001:db8::2"].map(ip).to_vec();
        let ips = ["198.51.100.1", "203.0.113.9", "2001:db8::9", "192.0.2.9"].map(ip).to_vec();
        let dialler = Dialler { store: Some(ip("203.0.113.9")), own };
        let mut offer =
            Offer { port: 7, ips, everywhere: true, beside_store: false, first_on_host: 0 };
        let order = |offer: &Offer, same_host| -> Vec<IpAddr> {
            dialler.addresses(offer, same_host).iter().map(SocketAddr::ip).collect()
        };
        assert_eq!(order(&offer, true), [LOOPBACK]);
        assert_eq!(order(&offer, false), ["192.0.2.9", "2001:db8::9", "203.0.113.9"].map(ip));
        offer.beside_store = true;
        assert_eq!(order(&offer, false), ["203.0.113.9", "192.0.2.9", "2001:db8::9"].map(ip));
    }
}
