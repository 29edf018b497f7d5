//! Reads each launcher's variables.

use std::path::Path;

use rankwise_wire::Port;

use super::{Launch, LaunchError, Launcher, Messenger, StoreLocation, slurm};
use crate::net::HostPort;

/// PyTorch's default.
const DEFAULT_PORT: u16 = 29500;
const SET_MASTER: &str = "give every rank MASTER_ADDR and MASTER_PORT (rank 0's host, and a free \
                          port on it), or a store file";

pub(super) struct Variables<'a>(pub(super) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub(super) fn parsed<T>(
        &self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, LaunchError> {
        let Some(value) = self.text(name) else { return Ok(None) };
        parse(&value).map(Some).ok_or(LaunchError::BadVariable { name, value, expected })
    }

    pub(super) fn number(&self, name: &'static str) -> Result<Option<usize>, LaunchError> {
        self.parsed(name, "a whole number", |value| value.parse().ok())
    }

    pub(super) fn master_port(&self) -> Result<Option<u16>, LaunchError> {
        let parse = |value: &str| value.parse().ok().map(Port::get).filter(|&port| port != 0);
        self.parsed("MASTER_PORT", "a port from 1 to 65535", parse)
    }

    pub(super) fn master(&self, default_port: u16) -> Result<Option<HostPort>, LaunchError> {
        let port = self.master_port()?.unwrap_or(default_port);
        let expected = "a host name or IP address, with no port";
        self.parsed("MASTER_ADDR", expected, |value| HostPort::new(value, port).ok())
    }

    /// A launch with no store yet, if the first two variables are set.
    pub(super) fn launch(
        &self,
        launcher: Launcher,
        [rank, size, local_rank]: [&'static str; 3],
        local_size: Option<&'static str>,
    ) -> Result<Option<Launch>, LaunchError> {
        if self.text(rank).is_none() || self.text(size).is_none() {
            return Ok(None);
        }
        Ok(Some(Launch {
            launcher,
            rank: self.number(rank)?.unwrap_or_default(),
            size: self.number(size)?.unwrap_or_default(),
            local_rank: self.number(local_rank)?,
            local_size: local_size.map(|name| self.number(name)).transpose()?.flatten(),
            store: StoreLocation::Unknown { advice: SET_MASTER },
            job: None,
        }))
    }
}

/// The innermost launcher wins: torchrun often runs under mpirun, and both under Slurm.
pub(super) fn detect(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    for read in [torch, open_mpi, mpich, slurm::detect] {
        if let Some(launch) = read(variables)? {
            return Ok(Some(launch));
        }
    }
    // Running alone would hide the mistake, with every process taking itself for rank 0.
    for (present, absent) in [("RANK", "WORLD_SIZE"), ("WORLD_SIZE", "RANK")] {
        let alone = present == "WORLD_SIZE" && variables.text(present).as_deref() == Some("1");
        if variables.text(present).is_some() && !alone {
            return Err(LaunchError::MissingVariable { present, absent });
        }
    }
    Ok(None)
}

fn torch(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    let launcher = match variables.text("TORCHELASTIC_RUN_ID") {
        Some(id) if id.starts_with("rankwise") => Launcher::RankwiseRun,
        Some(_) => Launcher::Torchrun,
        None => Launcher::Variables,
    };
    let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
    let Some(mut launch) = variables.launch(launcher, names, Some("LOCAL_WORLD_SIZE"))? else {
        return Ok(None);
    };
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
    let Some(mut launch) = variables.launch(Launcher::OpenMpi, names, local_size)? else {
        return Ok(None);
    };
    launch.job = variables.text("PMIX_NAMESPACE");
    // mpirun makes this folder for the job and removes it afterwards.
    let folder = variables.text("PMIX_SERVER_TMPDIR").filter(|_| launch.is_on_one_host());
    if let Some(address) = variables.master(DEFAULT_PORT)? {
        launch.store = StoreLocation::RankZero(address);
    } else if let Some(job) = &launch.job {
        let name = format!("rankwise-{}.store", job.replace('/', "_"));
        launch.store = match folder {
            Some(folder) => StoreLocation::File(Path::new(&folder).join(name)),
            None => StoreLocation::Announced(Messenger::Pmix),
        };
    }
    Ok(Some(launch))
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
