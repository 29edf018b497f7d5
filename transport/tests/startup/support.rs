//! Ports, servers and child processes for the tests.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::{self, ChildStdout, Command, Stdio};
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};
use rankwise_transport::store::{StoreServer, TcpStore};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// For waits that should end at once, on however busy a machine.
pub const LONG: Duration = Duration::from_secs(120);
/// For waits that should run out.
pub const SHORT: Duration = Duration::from_millis(30);

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() }
}

pub fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

pub fn server() -> StoreServer {
    StoreServer::bind(loopback(0)).unwrap()
}

pub fn client(server: &StoreServer) -> TcpStore {
    TcpStore::connect(&server.local_addr().into(), LONG).unwrap()
}

/// A port that refuses connections and that the kernel gives to nobody else, but on which
/// `net::listen` succeeds.
pub struct ReservedPort {
    pub port: u16,
    _socket: OwnedFd,
}

pub fn reserve_port() -> ReservedPort {
    let reserve = |family, address: SocketAddr| {
        let socket =
            rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        rustix::net::bind(&socket, &address).map(|()| socket)
    };
    let socket = reserve(AddressFamily::INET6, (Ipv6Addr::UNSPECIFIED, 0).into())
        .or_else(|_| reserve(AddressFamily::INET, loopback(0)))
        .unwrap();
    let address = SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    ReservedPort { port: address.port(), _socket: socket }
}

const CHILD: &str = "STARTUP_TEST_CHILD";
const MARK: &str = "report: ";

/// Whether this process was started by [`child_command`].
pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Sends a line to the parent's [`Child::report`].
pub fn report(line: impl std::fmt::Display) {
    println!("\n{MARK}{line}");
}

/// Runs the calling test again in a process of its own, which sees no launcher's variables.
pub fn child_command() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command
        .args([&test, "--exact", "--nocapture", "--include-ignored"])
        .env_clear()
        .env(CHILD, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// In a child, blocks until the parent drops it or dies.
pub fn stay() {
    let _ = std::io::stdin().read_line(&mut String::new());
}

/// A child process, killed when this is dropped.
pub struct Child {
    pub process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    pub fn report(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find_map(|line| line.strip_prefix(MARK).map(str::to_owned)).expect("a report")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
