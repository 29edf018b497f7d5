//! A job in which the last rank tells rank 0 a text, for a [tap](crate::tap) to find or to alter.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rankwise_collectives::{Error, ProcessGroup, ReduceOp};
use serde_json::json;

use crate::faults::report_failure;
use crate::lines::{report, told_to_proceed};

/// Short enough to travel as one segment.
const SHORT: usize = 1024;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Way {
    Collective,
    LongCollective,
    Message,
    Control,
}

/// Tells it once, and after a line of input a few times more. Reports whether it came intact.
pub fn run(way: Way, text: &str) -> Result<()> {
    let world = ProcessGroup::from_env()?;
    tell(&world, way, text)?;
    report(json!({ "ready": world.rank() }))?;
    told_to_proceed()?;
    let start = Instant::now();
    match (0..3).try_fold(true, |is_intact, _| Ok(is_intact & tell(&world, way, text)?)) {
        Ok(is_intact) => report(json!({ "intact": is_intact })),
        Err(error) => report_failure(&error, start),
    }
}

fn tell(world: &ProcessGroup, way: Way, text: &str) -> Result<bool, Error> {
    let len = if matches!(way, Way::LongCollective) { 1 << 20 } else { SHORT };
    let told = Vec::from_iter(text.bytes().cycle().take(len));
    let (rank, teller) = (world.rank(), world.size() - 1);
    let mut heard = if rank == 0 { vec![0; len] } else { told.clone() };
    match way {
        Way::Collective | Way::LongCollective => world.all_reduce(&mut heard, ReduceOp::Max)?,
        Way::Message if rank == teller => world.send(&told, 0, 0)?,
        Way::Message if rank == 0 => drop(world.recv(&mut heard, teller, 0)?),
        Way::Control if rank == teller => {
            let words = told.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            world.brake().send_memo(0, words.collect());
        }
        Way::Control if rank == 0 => heard = await_memo(world)?,
        Way::Message | Way::Control => {}
    }
    world.barrier()?;
    Ok(heard == told)
}

fn await_memo(world: &ProcessGroup) -> Result<Vec<u8>, Error> {
    loop {
        if let Some((_, words)) = world.brake().take_memos().pop() {
            return Ok(words.into_iter().flat_map(u64::to_le_bytes).collect());
        }
        world.error().map_or(Ok(()), Err)?;
        thread::sleep(Duration::from_millis(1));
    }
}
