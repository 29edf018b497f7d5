//! Reads each launcher's variables.

use std::path::Path;

use super::variables::{DEFAULT_PORT, Variables};
use super::{
    Launch, LaunchError, Launcher, Messenger, StoreLocation, kubeflow, messenger, nesting, slurm,
};

type Reader = fn(&Variables) -> Result<Option<Launch>, LaunchError>;

/// The launchers that torchrun may run under, innermost first.
const OUTER: [Reader; 5] = [open_mpi, mpich, pmix, slurm::detect, kubeflow::detect];

impl Variables<'_> {
    pub(super) const OF_PROCESS: Self = Self {
        lookup: &|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()),
        pmix_sizes: messenger::pmix_sizes,
        is_torchrun_outside: nesting::is_torchrun_outside,
    };
}

impl Launch {
    /// Reads this process's environment. `None` means that no launcher started it.
    ///
    /// Under a launcher that sets `PMIX_RANK` and no size, this asks PMIx for the size.
    pub fn detect() -> Result<Option<Self>, LaunchError> {
        detect(&Variables::OF_PROCESS)
    }

    /// Like [`detect`](Self::detect), for the variables that `lookup` gives. White space around a
    /// value is ignored, and an empty one counts as unset.
    ///
    /// ```
    /// use rankwise_transport::launch::{Launch, Launcher};
    ///
    /// let launch = Launch::detect_from(|name| match name {
    ///     "OMPI_COMM_WORLD_RANK" => Some("1".into()),
    ///     "OMPI_COMM_WORLD_SIZE" => Some("4".into()),
    ///     _ => None,
    /// })?;
    /// assert_eq!(launch.map(|l| (l.launcher, l.rank, l.size)), Some((Launcher::OpenMpi, 1, 4)));
    /// # Ok::<(), rankwise_transport::launch::LaunchError>(())
    /// ```
    pub fn detect_from(
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, LaunchError> {
        detect(&Variables::given(&lookup))
    }
}

/// The innermost launcher wins: torchrun often runs under mpirun, and both under Slurm.
pub(super) fn detect(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    if let Some(launch) = torch(variables)? {
        // An image or a profile may have left these, or a launcher further out.
        if launch.size == 1
            && (launch.launcher == Launcher::Variables
                || (variables.is_torchrun_outside)(variables))
            && let Some((launcher, size @ 2..)) = outer(variables)
                .map(|outer| (outer.launcher, outer.size))
                .or_else(|| Some((Launcher::Kubeflow, kubeflow::least_nodes(variables)?)))
        {
            return Err(match launch.launcher {
                Launcher::Variables => LaunchError::Contradiction { launcher, size },
                outer => LaunchError::Nested { outer, launcher, size },
            });
        }
        return Ok(Some(launch));
    }
    for read in OUTER {
        if let Some(launch) = read(variables)? {
            return Ok(Some(launch));
        }
    }
    variables.refuse_lone("RANK", "WORLD_SIZE")?;
    variables.refuse_lone("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    variables.refuse_lone("PMI_RANK", "PMI_SIZE")?;
    Ok(None)
}

/// The launcher around whatever set `RANK` and `WORLD_SIZE`, if one can be made out.
pub(super) fn outer(variables: &Variables) -> Option<Launch> {
    OUTER.into_iter().find_map(|read| read(variables).ok()?)
}

fn torch(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    let run = variables.text("TORCHELASTIC_RUN_ID");
    let launcher = match &run {
        Some(id) if id.starts_with("rankwise") => Launcher::RankwiseRun,
        Some(_) => Launcher::Torchrun,
        None => Launcher::Variables,
    };
    let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
    let Some(mut launch) = variables.launch(launcher, names, Some("LOCAL_WORLD_SIZE"))? else {
        return Ok(None);
    };
    // That is what torchrun calls a job that has no `--rdzv-id`.
    launch.job = run.filter(|id| id != "none");
    if let Some(address) = variables.master(DEFAULT_PORT)? {
        launch.store = match variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() {
            Some("True") => StoreLocation::Launcher(address),
            _ => StoreLocation::RankZero(address),
        };
    }
    Ok(Some(launch))
}

fn open_mpi(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"];
    let local_size = Some("OMPI_COMM_WORLD_LOCAL_SIZE");
    let launch = variables.launch(Launcher::OpenMpi, names, local_size)?;
    launch.map(|launch| with_pmix_store(variables, launch)).transpose()
}

fn pmix(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    // `srun --mpi=pmix` sets PMIX_RANK too, but only prterun sets this.
    if variables.text("PRTE_LAUNCHED").is_none() && slurm::in_step(variables) {
        return Ok(None);
    }
    let Some(rank) = variables.number("PMIX_RANK")? else { return Ok(None) };
    let [size, local_size] = (variables.pmix_sizes)().map_err(LaunchError::NoSize)?;
    let launch = Launch { local_size: Some(local_size), ..Launch::new(Launcher::Pmix, rank, size) };
    with_pmix_store(variables, launch).map(Some)
}

fn with_pmix_store(variables: &Variables, mut launch: Launch) -> Result<Launch, LaunchError> {
    launch.job = variables.text("PMIX_NAMESPACE");
    // mpirun and prterun make this folder for the job and remove it afterwards.
    let is_prte = launch.launcher == Launcher::OpenMpi || variables.text("PRTE_LAUNCHED").is_some();
    let folder =
        variables.text("PMIX_SERVER_TMPDIR").filter(|_| is_prte && launch.is_on_one_host());
    if let Some(address) = variables.master(DEFAULT_PORT)? {
        launch.store = StoreLocation::RankZero(address);
    } else if let Some(job) = &launch.job {
        let name = format!("rankwise-{}.store", job.replace('/', "_"));
        launch.store = match folder {
            Some(folder) => StoreLocation::File(Path::new(&folder).join(name)),
            None => StoreLocation::Announced(Messenger::Pmix),
        };
    }
    Ok(launch)
}

fn mpich(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    // `srun --mpi=pmi2` sets PMI_RANK too, but only MPICH's launcher sets this.
    if variables.text("MPI_LOCALRANKID").is_none() && slurm::in_step(variables) {
        return Ok(None);
    }
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"];
    let launch = variables.launch(Launcher::Mpich, names, Some("MPI_LOCALNRANKS"))?;
    let Some(mut launch) = launch else {
        return match variables.text("PMI_PORT").and(variables.text("PMI_ID")) {
            Some(_) => {
                Err(LaunchError::MissingVariable { present: "PMI_PORT", absent: "PMI_RANK" })
            }
            None => Ok(None),
        };
    };
    if let Some(address) = variables.master(DEFAULT_PORT)? {
        launch.store = StoreLocation::RankZero(address);
    } else if let Some(fd) = variables.parsed("PMI_FD", "a descriptor", |fd| fd.parse().ok())? {
        launch.store = StoreLocation::Announced(Messenger::Pmi(fd));
    }
    Ok(Some(launch))
}
