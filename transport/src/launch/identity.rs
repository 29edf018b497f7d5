//! What the launchers and schedulers around a process say about the job that it belongs to.

use super::detect;
use super::variables::Variables;
use super::{Launch, Launcher, slurm};
use crate::sys;

/// The ids of an allocation. A rank that was started through ssh lacks them.
const ALLOCATION: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX"];

/// What tells the ranks of one group from those of another.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    /// A name that every rank has.
    pub(crate) name: Option<String>,
    /// Pairs of a variable and its value, which a rank may lack but cannot have otherwise.
    pub(crate) marks: Vec<(String, String)>,
    /// The ranks are exactly those of a PMIx job, which can pass a secret.
    pub(crate) is_pmix_job: bool,
    /// The launcher started every rank itself, on this host.
    pub(crate) is_on_one_host: bool,
    /// Only `RANK` and `WORLD_SIZE` hold the ranks together.
    pub(crate) is_bare: bool,
}

impl Identity {
    /// For a group of `size`. A launch of another size has other members, so it does not count.
    pub(crate) fn of(launch: Option<&Launch>, size: usize) -> Self {
        Self::read(&Variables::OF_PROCESS, launch, size, sys::launcher::hydra_control_port)
    }

    fn read(
        variables: &Variables,
        launch: Option<&Launch>,
        size: usize,
        hydra: impl FnOnce() -> Option<String>,
    ) -> Self {
        let launch = launch.filter(|launch| launch.size == size);
        let is_by = |launcher| launch.is_some_and(|launch| launch.launcher == launcher);
        // A script often copies an outer launcher's numbers into RANK and WORLD_SIZE.
        let outer = is_by(Launcher::Variables).then(|| detect::outer(variables)).flatten();
        let origin = outer.as_ref().filter(|outer| outer.size == size).or(launch);

        // The parts of a heterogeneous Slurm job have an id each.
        let mut marked =
            if slurm::is_heterogeneous(variables) { vec![] } else { ALLOCATION.into() };
        let (mut is_pmix_job, mut marks) = (false, Vec::new());
        match origin.map(|origin| origin.launcher) {
            Some(launcher @ (Launcher::OpenMpi | Launcher::Pmix | Launcher::Slurm)) => {
                marked.push("PMIX_NAMESPACE");
                marked.extend((launcher == Launcher::Slurm).then_some("SLURM_STEP_ID"));
                is_pmix_job = variables.text("PMIX_NAMESPACE").is_some();
            }
            Some(Launcher::Mpich) => marks.extend(hydra().map(|port| ("mpirun".to_owned(), port))),
            _ => {}
        }
        let mark = |name: &str| Some((name.to_owned(), variables.text(name)?));
        marks.extend(marked.into_iter().filter_map(mark));
        let name = launch.and_then(|launch| launch.job.clone());
        Self {
            is_bare: is_by(Launcher::Variables) && marks.is_empty(),
            is_on_one_host: is_by(Launcher::Torchrun) && launch.is_some_and(Launch::is_on_one_host),
            is_pmix_job,
            marks,
            name,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=n@1";

    fn identity(settings: &str, size: usize) -> Identity {
        let lookup = |name: &str| {
            let mut pairs = settings.split(' ');
            pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let launch = Launch::detect_from(lookup).unwrap();
        Identity::read(&Variables::given(&lookup), launch.as_ref(), size, || Some("h:9".into()))
    }

    fn marks(settings: &str, size: usize) -> Vec<String> {
        identity(settings, size).marks.into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn a_launcher_counts_only_if_it_started_the_whole_group() {
        let torchrun = "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=abc";
        let whole = identity(torchrun, 2);
        assert!(whole.name.as_deref() == Some("abc") && whole.is_on_one_host);
        assert_eq!(identity(torchrun, 3), Identity::default());
        assert_eq!(identity(OPEN_MPI, 3), Identity::default());
        assert_eq!(marks(STEP, 3), ["SLURM_JOB_ID"]);
    }

    #[test]
    fn copied_numbers_keep_the_outer_launchers_ids() {
        let copied = |outer: &str, size| format!("RANK=0 WORLD_SIZE={size} {outer}");
        assert_eq!(marks(&copied(STEP, 2), 2), ["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        assert_eq!(marks(&copied(STEP, 4), 4), ["SLURM_JOB_ID"]);
        assert_eq!(marks(&copied("PMI_RANK=0 PMI_SIZE=2", 2), 2), ["mpirun"]);
        assert!(identity(&copied(OPEN_MPI, 2), 2).is_pmix_job);
        assert!(!identity(&copied(OPEN_MPI, 4), 4).is_pmix_job);
        assert!(identity(&copied("", 2), 2).is_bare);
    }
}
