//! What the host gives this process: its name, and its cores.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The host's name, which need not resolve or be unique.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The numbers of the cores that this thread may run on, ascending.
pub fn allowed_cores() -> Vec<usize> {
    cores_of(&[None])
}

/// How many cores this thread and the parent process may run on between them. A launcher that pins
/// its ranks has those of them all.
pub fn cores_with_parent() -> usize {
    cores_of(&[None, getppid()]).len()
}

/// How many cores this thread can keep busy: those allowed, or fewer under a quota.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many cores' worth of time the cgroup allows, if that is limited.
pub fn core_quota() -> Option<usize> {
    let usable = Some(usable_cores()).filter(|&usable| usable < allowed_cores().len());
    usable.or_else(|| quota(&|path| fs::read_to_string(path).ok()).map(|cores| cores.max(1)))
}

/// `None` is this thread.
fn cores_of(processes: &[Option<Pid>]) -> Vec<usize> {
    let sets = Vec::from_iter(processes.iter().filter_map(|&it| sched_getaffinity(it).ok()));
    (0..CpuSet::MAX_CPU).filter(|&core| sets.iter().any(|set| set.is_set(core))).collect()
}

/// The cores that cgroup v2 allows. The standard library caps this by the thread's own mask, which
/// hides a quota that pinned ranks exceed only between them.
fn quota(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let own = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let cores = |group| {
        let limit = read(&Path::new("/sys/fs/cgroup").join(group).join("cpu.max"))?;
        let (time, period) = limit.trim().split_once(' ')?;
        time.parse::<usize>().ok()?.checked_div(period.parse().ok()?)
    };
    own.ancestors().filter_map(cores).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_quota_above_the_process_counts() {
        let files = [
            ("/proc/self/cgroup", "0::/pod/job/task\n"),
            ("/sys/fs/cgroup/pod/job/task/cpu.max", "max 100000\n"),
            ("/sys/fs/cgroup/pod/job/cpu.max", "3200000 100000\n"),
            ("/sys/fs/cgroup/cpu.max", "1650000 100000\n"),
        ];
        let among = |files: &[(&str, &str)]| {
            quota(&|path| Some(files.iter().find(|file| Path::new(file.0) == path)?.1.into()))
        };
        assert_eq!(
            [4, 3, 2, 0].map(|count| among(&files[..count])),
            [Some(16), Some(32), None, None]
        );
    }
}
