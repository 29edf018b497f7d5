//! Addresses, and sockets with deadlines.

use std::io::ErrorKind;
use std::time::Duration;

use proptest::prelude::*;
use rankwise_transport::net::{self, HostPort, NetError, deadline_after};

use crate::support::*;

#[test]
fn addresses_parse_as_people_write_them() {
    for (text, host) in [
        ("node-1.example:80", "node-1.example"),
        (" 127.0.0.1:80\r", "127.0.0.1"),
        ("[::1]:80", "::1"),
        ("[fe80::1%eth0] : 80\n", "fe80::1%eth0"),
    ] {
        assert_eq!(text.parse::<HostPort>().unwrap(), HostPort::new(host, 80).unwrap());
    }
    for text in ["", "node", ":80", "::1", "[::1]", "[::1:80", "node:65536", "a b:80", "tcp://a:80"]
    {
        assert!(matches!(text.parse::<HostPort>(), Err(NetError::BadAddress { .. })), "{text}");
    }
    assert_mentions(HostPort::new("node:80", 80).unwrap_err(), &["node:80", "no port"]);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn whatever_parses_prints_as_itself(text in r"[ \[]?[a1:.%é]{0,6}\]?:[0-9]{0,5}\r?") {
        if let Ok(address) = text.parse::<HostPort>() {
            prop_assert_eq!(address.to_string().parse::<HostPort>()?, address);
        }
    }
}

#[test]
fn connect_waits_for_a_late_listener() {
    let reserved = reserve_port();
    let address = HostPort::new("localhost", reserved.port).unwrap();
    let dialler = std::thread::spawn(move || net::connect(&address, deadline_after(Duration::MAX)));
    std::thread::sleep(SHORT);
    let listener = net::listen(loopback(reserved.port)).unwrap();
    let (_, peer) = net::accept(&listener, deadline_after(Duration::MAX)).unwrap();
    assert_eq!(dialler.join().unwrap().unwrap().local_addr().unwrap(), peer);
}

#[test]
fn deadlines_end_connect_and_accept() {
    let reserved = reserve_port();
    let error = net::connect(&loopback(reserved.port).into(), deadline_after(SHORT)).unwrap_err();
    assert_eq!(error.io_kind(), Some(ErrorKind::ConnectionRefused));
    assert_mentions(error, &[&reserved.port.to_string()]);

    let listener = net::listen(loopback(0)).unwrap();
    assert!(matches!(net::accept(&listener, deadline_after(SHORT)), Err(NetError::AcceptTimeout)));
}

#[test]
fn a_port_range_skips_taken_ports() {
    let taken = net::listen(loopback(0)).unwrap();
    let (ip, port) = (loopback(0).ip(), taken.local_addr().unwrap().port());
    let error = net::listen_in(ip, port..=port).unwrap_err();
    assert_eq!(error.io_kind(), Some(ErrorKind::AddrInUse));
    assert!(net::listen_in(ip, port..=u16::MAX).unwrap().local_addr().unwrap().port() > port);
}

#[test]
fn a_peer_is_this_user_until_it_closes_or_resets() {
    let listener = net::listen("[::]:0".parse().unwrap()).unwrap();
    let bound = listener.local_addr().unwrap();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1", "127.0.1.1", "::1"].into_iter().take(2 + usize::from(has_ipv6)) {
        for linger in [None, Some(Duration::ZERO)] {
            let client = std::net::TcpStream::connect((host, bound.port())).unwrap();
            let (stream, peer) = net::accept(&listener, deadline_after(LONG)).unwrap();
            let local = stream.local_addr().unwrap();
            assert_eq!(net::identify_peer(local, peer).unwrap(), net::Peer::SameUser);
            rustix::net::sockopt::set_socket_linger(&client, linger).unwrap();
            drop(client);
            // The kernel lists a closed socket as root's. Another test's fork may hold it briefly.
            let deadline = deadline_after(LONG);
            while net::identify_peer(local, peer).unwrap() != net::Peer::Gone {
                assert!(std::time::Instant::now() < deadline);
                std::thread::sleep(SHORT);
            }
        }
    }
}
