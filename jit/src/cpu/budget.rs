//! How many threads this process may keep busy without crowding the other ranks of its host.

use rankwise_settings::host;

/// The innermost launcher comes first: torchrun often runs under mpirun, and both under Slurm.
const LOCAL_RANKS: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];

pub(crate) fn thread_budget() -> usize {
    let (usable, own) = (host::usable_cores(), host::allowed_cores().len());
    let launcher =
        host::cores_with_parent().max(usable).min(host::core_quota().unwrap_or(usize::MAX));
    share(usable, own, launcher, local_ranks(&|name| std::env::var(name).ok()))
}

/// `usable` is the `own` cores, or the cgroup's quota if that is less. The ranks divide the
/// launcher's cores, not their own, since a rank that was pinned has been given its share.
fn share(usable: usize, own: usize, launcher: usize, ranks: usize) -> usize {
    let shared = if usable < own { usable } else { launcher };
    (shared / ranks.max(1)).min(usable).max(1)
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
