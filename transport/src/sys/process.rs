//! What the kernel's scheduler says of processes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::time::Duration;

/// The time for which this process's threads have been ready to run, but have had no core.
#[derive(Debug, Default)]
pub struct RunDelays {
    /// Each thread's name, and its nanoseconds at the last reading.
    threads: HashMap<OsString, (String, u64)>,
}

impl RunDelays {
    /// Each thread's name, and what it has lost since the last reading. It reads a file for each, and
    /// gives none where the kernel keeps no count.
    pub fn read(&mut self) -> Vec<(String, Duration)> {
        let (mut earlier, mut delays) = (std::mem::take(&mut self.threads), Vec::new());
        for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let read = |file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
            let Some(Ok(now)) = read("schedstat").split(' ').nth(1).map(str::parse::<u64>) else {
                continue;
            };
            let known = earlier.remove(&thread.file_name());
            let (name, before) = known.unwrap_or_else(|| (read("comm").trim_end().into(), 0));
            delays.push((name.clone(), Duration::from_nanos(now.saturating_sub(before))));
            self.threads.insert(thread.file_name(), (name, now));
        }
        delays
    }
}

pub(crate) fn is_stopped(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the program's name, which may hold anything.
    let state = stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2));
    matches!(state, Some(b'T' | b't'))
}
