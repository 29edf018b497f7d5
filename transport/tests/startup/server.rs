//! The TCP store at the level of bytes, and with callers that misbehave.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rankwise_transport::store::{
    MAX_STORE_BYTES, MAX_VALUE_BYTES, Store, StoreError, StoreServer, TcpStore,
};
use rankwise_wire::{Encoder, WireRead};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

const GREETING: [u8; 5] = [0x00, 0xce, 0xf7, 0x85, 0x3c];

fn op(opcode: u8) -> Encoder {
    Encoder::new().value(opcode).clone()
}

struct Raw(TcpStream);

impl Raw {
    fn stranger(address: std::net::SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    fn greeted(server: &StoreServer) -> Self {
        let mut raw = Self::stranger(server.local_addr());
        raw.0.write_all(&GREETING).unwrap();
        raw
    }

    #[track_caller]
    fn expect(&mut self, reply: &[u8]) {
        let mut received = vec![0; reply.len()];
        self.0.read_exact(&mut received).unwrap();
        assert_eq!(received, reply);
    }

    /// The ping shows that the request was carried out, and that no more than `reply` came.
    #[track_caller]
    fn ask(&mut self, request: &Encoder, reply: &[u8]) {
        self.0.write_all(&[request.as_bytes(), b"\x0dping"].concat()).unwrap();
        self.expect(&[reply, b"ping"].concat());
    }

    #[track_caller]
    fn expect_closed(&mut self) {
        match self.0.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}

fn texts(texts: &[&str]) -> Vec<u8> {
    texts.iter().flat_map(|text| Encoder::new().str(text).into_bytes()).collect()
}

#[test]
fn keys_and_values_have_pytorchs_bytes() {
    let (server, number) = (server(), i64::to_le_bytes);
    let mut raw = Raw::greeted(&server);
    raw.ask(op(1).str("/k").str("hi"), &[]);
    raw.ask(op(17).bytes(&[]), &[&number(1)[..], &texts(&["/k"])].concat());
    raw.ask(op(3).str("/k"), &[2, 0, 0, 0, 0, 0, 0, 0, b'h', b'i']);
    raw.ask(op(4).str("/c").value(5i64), &number(5));
    raw.ask(op(9).str("/c").str("0"), &[]);
    raw.ask(op(2).str("/n").str("old").str("v"), &texts(&["old"]));
    raw.ask(op(5).value(2u64).str("/k").str("/n"), &[1]);
    raw.ask(op(2).str("/n").str("").str("v"), &texts(&["v"]));
    raw.ask(op(5).value(2u64).str("/k").str("/n"), &[0]);
    raw.ask(op(11).value(2u64).str("/a").str("1").str("/b").str("2"), &[]);
    raw.ask(op(10).value(3u64).str("/b").str("/absent").str("/c"), &texts(&["2", "", "50"]));
    raw.ask(op(8).str("/a"), &number(1));
    raw.ask(op(8).str("/a"), &number(0));
    raw.ask(&op(7), &number(4));

    let store = client(&server);
    assert_eq!(store.get("k").unwrap().unwrap(), b"hi");
    assert_eq!(store.count_as_worker().unwrap(), 1);
    raw.ask(op(3).str("init/"), &texts(&["1"]));
}

#[test]
fn waits_queues_and_barriers_wake_the_right_clients() {
    let (server, number) = (server(), i64::to_le_bytes);
    let [mut one, mut two, mut three] = [(); 3].map(|()| Raw::greeted(&server));
    one.ask(op(6).value(1u64).str("/k"), &[]);
    one.ask(&op(12), &[1]);
    one.ask(op(1).str("/k").str(""), &[]);

    one.ask(op(6).value(1u64).str("/q"), &[]);
    two.ask(op(6).value(1u64).str("/q"), &[]);
    three.ask(op(14).str("/q").str("first"), &[]);
    one.expect(&[0]);
    two.ask(op(16).str("/q"), &number(1));
    three.ask(op(14).str("/q").str("second"), &[]);
    two.expect(&[0]);
    one.ask(op(15).str("/q"), &[&number(2)[..], &texts(&["first"])].concat());
    two.ask(op(15).str("/q"), &[&number(1)[..], &texts(&["second"])].concat());
    two.ask(op(15).str("/q"), &number(0));

    one.ask(op(18).str("/b").value(3i64), &[]);
    two.ask(op(18).str("/b").value(3i64), &[]);
    one.ask(&Encoder::new(), &[]);
    three.ask(op(18).str("/b").value(3i64), &[0]);
    one.expect(&[0]);
    two.expect(&[0]);
}

#[test]
fn junk_closes_only_its_own_connection() {
    let server = server();
    let store = client(&server);
    let after_greeting = |request: &Encoder| [&GREETING, request.as_bytes()].concat();
    for junk in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0; 5],
        after_greeting(&op(19)),
        after_greeting(op(1).value(u64::MAX)),
        after_greeting(op(1).str("/k").value(MAX_VALUE_BYTES as u64 + 1)),
        after_greeting(op(6).value(131_073u64)),
    ] {
        let mut raw = Raw::stranger(server.local_addr());
        raw.0.write_all(&junk).unwrap();
        raw.expect_closed();
        store.set("k", &junk).unwrap();
    }
}

#[test]
fn strangers_are_limited_in_number_and_time() {
    let server = server();
    let store = client(&server);
    let mut strangers: Vec<Raw> = (0..258).map(|_| Raw::stranger(server.local_addr())).collect();
    strangers[0].expect_closed();
    strangers[257].0.write_all(&GREETING).unwrap();
    strangers[257].ask(op(1).str("/k").str("v"), &[]);
    let mut silent = strangers.swap_remove(256);
    drop(strangers);
    silent.expect_closed();
    assert!(store.check(&["k"]).unwrap());
}

#[test]
fn memory_is_bounded() {
    let server = server();
    let (store, value) = (client(&server), vec![7; MAX_VALUE_BYTES]);
    let stored = (0..99).take_while(|key| store.set(&key.to_string(), &value).is_ok()).count();
    assert_eq!(stored, MAX_STORE_BYTES / MAX_VALUE_BYTES - 1);
    assert!(store.delete("1").unwrap());
    store.set("again", &value).unwrap();

    // Replies to these would take 8 GiB if they were made before the client read them.
    let mut slow = Raw::greeted(&server);
    slow.0.write_all(&op(3).str("/0").as_bytes().repeat(1000)).unwrap();
    let mut greedy = Raw::greeted(&server);
    greedy.0.write_all(op(10).value(1000u64).bytes(&texts(&["/0"; 1000])).as_bytes()).unwrap();
    greedy.expect_closed();
    for _ in 0..2 {
        assert!(slow.0.recv_vec::<u8>(MAX_VALUE_BYTES).unwrap() == value);
    }
}

#[test]
fn a_request_that_never_ends_is_cut_off() {
    let server = server();
    let mut raw = Raw::greeted(&server);
    raw.0.write_all(op(5).value(131_072u64).as_bytes()).unwrap();
    let key = Encoder::new().vec(&[b'k'; 8192]).into_bytes();
    let sent = (0..131_071).take_while(|_| raw.0.write_all(&key).is_ok()).count();
    assert!(sent * key.len() < 2 * MAX_STORE_BYTES, "{sent} keys were taken");
    client(&server).set("k", b"v").unwrap();
}

#[test]
fn the_server_outlives_running_out_of_descriptors() {
    if is_child() {
        let server = server();
        setrlimit(Resource::Nofile, Rlimit { current: Some(32), maximum: Some(32) }).unwrap();
        report(server.local_addr());
        return stay();
    }
    let mut child = Child::start(&mut child_command());
    let address = child.report().parse().unwrap();
    let strangers: Vec<Raw> = (0..64).map(|_| Raw::stranger(address)).collect();
    TcpStore::connect(&address.into(), LONG).unwrap().set("k", b"v").unwrap();
    drop(strangers);

    // Those who find no room wait until earlier clients have left.
    let mut clients: Vec<Raw> = (0..64).map(|_| Raw::stranger(address)).collect();
    clients.iter_mut().for_each(|raw| _ = raw.0.write_all(&GREETING));
    let mut last = Raw::stranger(address);
    last.0.write_all(&GREETING).unwrap();
    drop(clients);
    last.ask(op(3).str("/k"), &texts(&["v"]));
}

#[test]
fn dropping_the_server_ends_waits_and_draining_lets_clients_finish() {
    let dropped = server();
    let (store, port) = (client(&dropped), dropped.local_addr().port().to_string());
    let waiter = std::thread::spawn(move || store.wait(&["never"], LONG));
    drop(dropped);
    assert_mentions(waiter.join().unwrap().unwrap_err(), &["lost the store", &port]);

    let drained = server();
    let store = client(&drained);
    let drainer = std::thread::spawn(move || drained.drain(std::time::Duration::MAX));
    std::thread::sleep(SHORT);
    assert_eq!(store.add("k", 1).unwrap(), 1);
    drop(store);
    drainer.join().unwrap();
}

#[test]
fn the_client_recognises_another_program() {
    let listener = TcpListener::bind(loopback(0)).unwrap();
    let address = listener.local_addr().unwrap();
    let dialler = std::thread::spawn(move || TcpStore::connect(&address.into(), LONG));
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    let error = dialler.join().unwrap().unwrap_err();
    assert!(matches!(error, StoreError::NotAStore { .. }));
    assert_mentions(error, &["HTTP", &address.to_string()]);
}

#[test]
fn a_server_behind_another_listener_serves_what_it_is_given() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server =
        StoreServer::behind(listener.local_addr().unwrap(), rankwise_transport::net::Users::Own)
            .unwrap();
    let mut raw = Raw::greeted(&server);
    raw.0.write_all(op(13).value(7u32).as_bytes()).unwrap();
    server.adopt(listener.accept().unwrap().0);
    raw.expect(&7u32.to_le_bytes());
}
