//! How many threads this process may keep busy without crowding the other ranks of its host.

use rankwise_settings::host;

/// The innermost launcher comes first: torchrun often runs under mpirun, and both under Slurm.
const LOCAL_RANKS: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];

pub(crate) fn thread_budget() -> usize {
    host::cores_per_rank(local_ranks(&|name| std::env::var(name).ok()))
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
