//! Meets the other ranks under any launcher, dials the next rank, and prints what it learnt.
//!
//! ```sh
//! cargo build -p rankwise-transport --example roll_call
//! mpirun -n 4 target/debug/examples/roll_call
//! ```

use std::error::Error;
use std::net::TcpStream;
use std::process::ExitCode;
use std::time::Duration;

use rankwise_transport::launch::Launch;
use rankwise_transport::net::{accept, deadline_after};
use rankwise_transport::rendezvous::{Config, from_env};
use rankwise_wire::{WireRead, WireWrite};

const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    roll_call().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

fn roll_call() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    config.timeout = TIMEOUT;
    let roster = from_env(&config)?;
    let (rank, size) = (roster.rank, roster.members.len());

    let dial = |address| TcpStream::connect_timeout(address, Duration::from_secs(5)).ok();
    let addresses = &roster.members[(rank + 1) % size].addresses;
    let mut next = addresses.iter().find_map(dial).ok_or("cannot reach the next rank")?;
    let (mut previous, _) = accept(&roster.listener, deadline_after(TIMEOUT))?;
    previous.set_read_timeout(Some(TIMEOUT))?;
    // Once a message has gone all the way round, no rank needs the store any more.
    for _ in 1..size {
        next.send_value(roster.job)?;
        if previous.recv_value::<[u8; 16]>()? != roster.job {
            return Err("the previous rank belongs to another job".into());
        }
    }

    let (host, next) = (roster.members[rank].host, next.peer_addr()?);
    let launch =
        Launch::detect()?.map(|launch| format!("{}; store {}", launch.launcher, launch.store));
    let launch = launch.unwrap_or("no launcher".into());
    println!("rank {rank} of {size} on host {host} reached {next} ({launch})");
    Ok(())
}
