//! `rankwise debug`: the debugger's server and its page.

use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, anyhow};
use rankwise_collectives::warn;
use rankwise_debugger::server::{Error, Options, Server};
use rankwise_settings::debugger::{SERVER, TOKEN};

use crate::exit::Usage;

const DETAILS: &str = "\
Open the link that is printed, and start a job with the variables that are printed. The server
takes one job at a time. If it stops, the job goes on without it.

Access:
  The token in the link is RANKWISE_DEBUGGER_TOKEN (16 to 256 letters, digits or -._~), or else a
  new one. The page always needs it, and so do the jobs of other users or hosts. A token that you
  choose must be random, since whoever has seen a connection can test guesses at it.

  For ranks on other hosts, give --address. Their connections are then encrypted, even with
  RANKWISE_ENCRYPT=0. The page is not, so it stays on loopback: reach it with the ssh command that
  is printed. --http-address is for a container, or for a proxy of your own that adds TLS.

Keys on the page:
  r   Run until a watchpoint pauses the job
  p   Pause all ranks at the end of the same step
  s   Run the given number of steps
  n   Run one kernel
  w   Add a watchpoint
  /   Find a node
  In the graph the arrows move, Enter and Backspace unfold and fold a scope, + and - zoom, and 0
  fits the graph to the view.";

#[derive(Debug, clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Args {
    /// The port that jobs attach to. 0 takes a free one.
    #[arg(long, default_value_t = Options::default().port)]
    port: u16,
    /// The port of the page. 0 takes a free one.
    #[arg(long, value_name = "PORT", default_value_t = Options::default().http_port)]
    http_port: u16,
    /// The IP address that jobs attach to. Beyond loopback, your own jobs need the token too, which
    /// is RANKWISE_DEBUGGER_TOKEN or else a new one, and encrypts their connections.
    #[arg(long, value_name = "IP", default_value_t = Options::default().address)]
    address: IpAddr,
    /// The IP address of the page, which is otherwise on loopback. Beyond loopback, the token and
    /// the tensors that you view cross the network in the clear.
    #[arg(long, value_name = "IP")]
    http_address: Option<IpAddr>,
    /// The most memory for tensors, such as 4G. One tensor may take a quarter.
    #[arg(long, value_name = "BYTES", default_value = "1G", value_parser = rankwise_settings::size)]
    tensor_memory: usize,
}

pub fn main(args: &Args) -> Result<u8> {
    let mut options = Options::default();
    (options.address, options.port, options.http_port) = (args.address, args.port, args.http_port);
    (options.http_address, options.tensor_memory) = (args.http_address, args.tensor_memory);
    options.token = TOKEN.read().text();
    // Each rank takes a descriptor.
    rankwise_transport::raise_descriptor_limit();

    let server = Server::bind(&options).map_err(|error| match &error {
        Error::Token => Usage(format!("{TOKEN}: {error}")).into(),
        Error::Listen { address, source } if source.kind() == ErrorKind::AddrInUse => {
            let option = if address.port() == args.port { "--port" } else { "--http-port" };
            anyhow!("{address} is in use; choose another {option}, or 0 for a free one")
        }
        _ => error.into(),
    })?;
    let (page, jobs) = (reachable(server.page_address()), reachable(server.job_address()));
    let token = server.token().unwrap_or_default();
    let variable =
        if server.admits_own_user() { String::new() } else { format!(" {TOKEN}={token}") };
    let mut lines =
        format!("page: http://{page}/#token={token}\njobs: {SERVER}={jobs}{variable}\n");
    let (ip, port) = (server.page_address().ip(), server.page_address().port());
    if !ip.is_loopback() {
        warn(format_args!(
            "the page is not encrypted, so its network can read the token and tensors"
        ));
    } else if !args.address.is_loopback() {
        lines += &format!("tunnel: ssh -L {port}:{page} {}\n", rankwise_settings::host::name());
    }
    io::stdout().write_all(lines.as_bytes())?;
    server.serve()
}

/// Other hosts can't use the address that means all of this one's.
fn reachable(address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        format!("{}:{}", rankwise_settings::host::name(), address.port())
    } else {
        address.to_string()
    }
}
