//! What Linux knows about this process and its host.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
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
    Ok(socket_inodes()?.len())
}

fn socket_inodes() -> Result<Vec<String>> {
    let targets = fs::read_dir("/proc/self/fd")?.filter_map(|fd| fd.ok()?.path().read_link().ok());
    let inode = |target: PathBuf| {
        Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
    };
    Ok(targets.filter_map(inode).collect())
}

/// The payload that this process's open TCP connections have sent and received.
pub fn tcp_bytes() -> Result<u64> {
    let listing = Command::new("ss").arg("-tineHO").output().context("cannot run ss")?;
    ensure!(listing.status.success(), "ss: {}", String::from_utf8_lossy(&listing.stderr));
    let (inodes, mut total) = (socket_inodes()?, 0);
    for line in String::from_utf8(listing.stdout)?.lines() {
        let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        if field("ino:").is_some_and(|inode| inodes.iter().any(|it| it == inode)) {
            for count in ["bytes_acked:", "bytes_received:"].into_iter().filter_map(field) {
                total += count.parse::<u64>()?;
            }
        }
    }
    Ok(total)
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
