//! The cores that affinity and cgroup allow.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The numbers of the cores that this thread may run on, ascending.
pub fn allowed_cores() -> Vec<usize> {
    cores_of(&[None])
}

/// How many threads this process may keep busy as one of `ranks` on its host, pinned or not.
pub fn cores_per_rank(ranks: usize) -> usize {
    let usable = usable_cores();
    // A launcher that pins its ranks has the cores of them all.
    let launcher = cores_of(&[None, getppid()]).len().max(usable);
    share(usable, allowed_cores().len(), launcher.min(core_quota().unwrap_or(usize::MAX)), ranks)
}

/// `usable` is the `own` cores, or the cgroup's quota if that is less. The ranks divide the
/// launcher's cores, not their own, since a rank that was pinned has been given its share.
fn share(usable: usize, own: usize, launcher: usize, ranks: usize) -> usize {
    let shared = if usable < own { usable } else { launcher };
    (shared / ranks.max(1)).min(usable).max(1)
}

/// How many cores this thread can keep busy: those allowed, or fewer under a quota.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many cores' worth of time the cgroup allows, if that is limited.
pub fn core_quota() -> Option<usize> {
    let usable = Some(usable_cores()).filter(|&usable| usable < allowed_cores().len());
    usable.or_else(|| quota(&read).map(|(cores, _)| cores.max(1)))
}

/// The id of the cgroup that sets the [`core_quota`], which is the same in every namespace, or 0.
pub(super) fn quota_cgroup() -> u64 {
    quota(&read).and_then(|(_, folder)| folder.metadata().ok()).map_or(0, |folder| folder.ino())
}

fn read(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok()
}

/// `None` is this thread.
fn cores_of(processes: &[Option<Pid>]) -> Vec<usize> {
    let sets = Vec::from_iter(processes.iter().filter_map(|&it| sched_getaffinity(it).ok()));
    (0..CpuSet::MAX_CPU).filter(|&core| sets.iter().any(|set| set.is_set(core))).collect()
}

/// The cores that cgroup v2 allows, and the folder that says so. The standard library caps this by the
/// thread's own mask, which hides a quota that pinned ranks exceed only between them.
fn quota(read: &dyn Fn(&Path) -> Option<String>) -> Option<(usize, PathBuf)> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let own = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let cores = |group| {
        let folder = Path::new("/sys/fs/cgroup").join(group);
        let limit = read(&folder.join("cpu.max"))?;
        let (time, period) = limit.trim().split_once(' ')?;
        Some((time.parse::<usize>().ok()?.checked_div(period.parse().ok()?)?, folder))
    };
    own.ancestors().filter_map(cores).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_cores_and_quota_but_keep_what_they_were_pinned_to() {
        assert_eq!(share(64, 64, 64, 1), 64);
        assert_eq!(share(64, 64, 64, 6), 10);
        assert_eq!(share(2, 2, 2, 8), 1);
        assert_eq!(share(16, 16, 64, 4), 16, "pinned to a share");
        assert_eq!(share(32, 32, 64, 8), 8, "four ranks pinned to each socket");
        assert_eq!(share(8, 32, 64, 4), 2, "a quota of 8");
        assert_eq!(share(4, 4, 64, 0), 4, "alone under taskset");
    }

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
            [4, 3, 2, 0].map(|count| among(&files[..count]).map(|(cores, _)| cores)),
            [Some(16), Some(32), None, None]
        );
        assert_eq!(among(&files[..3]).unwrap().1, Path::new("/sys/fs/cgroup/pod/job"));
    }
}
