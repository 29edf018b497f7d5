//! How much of a transfer hides behind computation, beside the same bytes on a plain socket.

use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Instant;
use std::{env, mem, thread};

use anyhow::{Result, ensure};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::json;

use crate::lines::report;

const TRIAL_STEPS: u64 = 10_000_000;
const REPEATS: usize = 9;
/// The plain socket is read in pieces of this length, and two are on their way at a time.
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    None,
    AllReduce,
    Plain,
}

/// The job has two ranks.
pub fn measure(len: usize) -> Result<()> {
    let world = ProcessGroup::from_env()?;
    let socket = connect(&world)?;
    let (mut data, bytes) = (vec![1.0f32; len], vec![1u8; len * size_of::<f32>()]);
    // Of the slowest rank.
    let mut time = |transfer, steps| {
        world.barrier()?;
        let start = Instant::now();
        thread::scope(|scope| {
            let work = (transfer == Transfer::AllReduce)
                .then(|| world.start_all_reduce(mem::take(&mut data), ReduceOp::Avg));
            let plain =
                (transfer == Transfer::Plain).then(|| scope.spawn(|| swap(&socket, &bytes)));
            compute(steps);
            if let Some(work) = work {
                data = work.wait()?;
            }
            anyhow::Ok(plain.map_or(Ok(()), |thread| thread.join().expect("it does not panic"))?)
        })?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        world.all_reduce(&mut seconds, ReduceOp::Max)?;
        anyhow::Ok(seconds[0])
    };

    let reduce = median((0..3).map(|_| time(Transfer::AllReduce, 0)))?;
    let plain = median((0..3).map(|_| time(Transfer::Plain, 0)))?;
    let trial = median((0..3).map(|_| time(Transfer::None, TRIAL_STEPS)))?;
    let steps = (TRIAL_STEPS as f64 * reduce / trial) as u64;
    // By turns, so that a change in the machine's speed falls on all alike.
    let mut times = [[0.0; REPEATS]; 3];
    for repeat in 0..REPEATS {
        let transfers = [Transfer::None, Transfer::AllReduce, Transfer::Plain];
        for (times, transfer) in times.iter_mut().zip(transfers) {
            times[repeat] = time(transfer, steps)?;
        }
    }
    let [compute, both, plain_both] = times.map(|times| median(times.into_iter().map(Ok)));
    ensure!(data.iter().all(|&mean| mean == 1.0), "a mean is wrong");
    world.close()?;
    report(json!({
        "compute": compute?, "reduce": reduce, "both": both?, "plain": plain, "plain_both": plain_both?
    }))
}

fn median(times: impl Iterator<Item = Result<f64>>) -> Result<f64> {
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// A fixed amount of arithmetic, which takes longer if anything else uses its core.
fn compute(steps: u64) {
    black_box((0..steps).fold(black_box(0.5f64), |x, _| 3.9 * x * (1.0 - x)));
}

fn connect(world: &ProcessGroup) -> Result<TcpStream> {
    ensure!(world.size() == 2, "there must be two ranks");
    let host = env::var("MASTER_ADDR")?;
    let listener = (world.rank() == 0).then(|| TcpListener::bind((&*host, 0))).transpose()?;
    let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let mut port = [address.map_or(0, |address| u32::from(address.port()))];
    world.broadcast(&mut port, 0)?;
    let socket = match listener {
        Some(listener) => listener.accept()?.0,
        None => TcpStream::connect((&*host, port[0].try_into()?))?,
    };
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Sends `bytes` and discards as many, waking once a piece.
fn swap(mut socket: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    let or_zero = |result: io::Result<usize>| match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result,
    };
    let (mut sent, mut received, mut piece) = (0, 0, vec![0; PIECE_BYTES]);
    while sent < bytes.len() || received < bytes.len() {
        let allowed = bytes.len().min(received + 2 * PIECE_BYTES);
        if sent < allowed {
            sent += or_zero(socket.write(&bytes[sent..allowed]))?;
        }
        let wanted = PIECE_BYTES.min(bytes.len() - received);
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, sent < allowed);
        events.set(PollFlags::IN, wanted > 0);
        if !events.is_empty() {
            set_low_water_mark(socket, wanted)?;
            poll(&mut [PollFd::new(socket, events)], None)?;
        }
        if wanted > 0 {
            received += or_zero(socket.read(&mut piece[..wanted]))?;
        }
    }
    Ok(())
}

#[allow(unsafe_code)]
fn set_low_water_mark(socket: &TcpStream, bytes: usize) -> io::Result<()> {
    let mark = bytes as libc::c_int;
    let (value, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
    // SAFETY: the option is one int.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
