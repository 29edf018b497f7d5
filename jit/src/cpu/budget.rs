//! How many threads this process may keep busy without crowding the other ranks of its host.

use std::fs;
use std::path::Path;

use super::sys;

/// The innermost launcher comes first: torchrun often runs under mpirun, and both under Slurm.
const LOCAL_RANKS: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];

pub(crate) fn thread_budget() -> usize {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let (own, launcher) = sys::affinity().unwrap_or((usable, usable));
    let launcher = launcher.min(quota(&|path| fs::read_to_string(path).ok()).unwrap_or(usize::MAX));
    share(usable, own, launcher, local_ranks(&|name| std::env::var(name).ok()))
}

/// `usable` is the `own` cores, or the cgroup's quota if that is less. The ranks divide the
/// launcher's cores, not their own, since a rank that was pinned has been given its share.
fn share(usable: usize, own: usize, launcher: usize, ranks: usize) -> usize {
    let shared = if usable < own { usable } else { launcher };
    (shared / ranks.max(1)).min(usable).max(1)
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

fn local_ranks(variable: &dyn Fn(&str) -> Option<String>) -> usize {
    let number = |name: &str| variable(name)?.trim().parse::<usize>().ok();
    // Such as `4(x2),3`: four tasks on each of two nodes, and three on the next.
    let slurm = || {
        let mut node = number("SLURM_NODEID")?;
        for run in variable("SLURM_STEP_TASKS_PER_NODE")?.split(',') {
            let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
            match node.checked_sub(nodes.parse().ok()?) {
                Some(further) => node = further,
                None => return tasks.parse().ok(),
            }
        }
        None
    };
    LOCAL_RANKS.into_iter().find_map(number).or_else(slurm).unwrap_or(1)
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
            [4, 3, 2, 0].map(|count| among(&files[..count])),
            [Some(16), Some(32), None, None]
        );
    }

    #[test]
    fn each_launcher_is_understood() {
        let ranks = |set: &[(&str, &str)]| {
            local_ranks(&|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
        };
        let step = ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3");
        assert_eq!(ranks(&[]), 1);
        assert_eq!(ranks(&[("LOCAL_WORLD_SIZE", "many")]), 1);
        assert_eq!(ranks(&[("MPI_LOCALNRANKS", "5")]), 5);
        assert_eq!(ranks(&[("OMPI_COMM_WORLD_LOCAL_SIZE", "2"), ("LOCAL_WORLD_SIZE", "8")]), 8);
        assert_eq!(
            ["0", "1", "2", "3"].map(|id| ranks(&[step, ("SLURM_NODEID", id)])),
            [4, 4, 3, 1]
        );
    }
}
