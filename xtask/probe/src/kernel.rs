//! What Linux knows about this process and its host.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// The bytes that each interface has received and sent.
pub fn interface_bytes() -> Result<HashMap<String, [u64; 2]>> {
    let parse = |line: &str| {
        let (name, counters) = line.split_once(':')?;
        let counter = |column| counters.split_whitespace().nth(column)?.parse().ok();
        Some((name.trim().to_owned(), [counter(0)?, counter(8)?]))
    };
    Ok(fs::read_to_string("/proc/self/net/dev")?.lines().filter_map(parse).collect())
}

pub fn sockets() -> Result<usize> {
    let targets = fs::read_dir("/proc/self/fd")?.filter_map(|fd| fd.ok()?.path().read_link().ok());
    Ok(targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count())
}

/// The largest that the resident set has been.
pub fn peak_resident_bytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(line.context("no VmHWM")?.trim().parse::<u64>()? * 1024)
}

/// Of all threads.
pub fn processor_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}
