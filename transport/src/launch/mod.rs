//! Works out, from a launcher's variables, which rank this process is and where the store is.
//!
//! The first row whose rank and size are both set applies, so torchrun inside mpirun inside a Slurm
//! job works.
//!
//! | Launcher | Rank and size | The store |
//! |---|---|---|
//! | torchrun, `rankwise run` | `RANK`, `WORLD_SIZE` | The launcher serves it at `MASTER_ADDR:MASTER_PORT`, if `TORCHELASTIC_USE_AGENT_STORE` is `True` |
//! | A script | The same | Rank 0 serves it there; the default port is 29500 |
//! | Open MPI | `OMPI_COMM_WORLD_RANK`, `OMPI_COMM_WORLD_SIZE` | On one host, a file in mpirun's session folder. Otherwise rank 0 serves it on a free port, which PMIx announces |
//! | MPICH | `PMI_RANK`, `PMI_SIZE` | Rank 0 serves it on a free port, which PMI-1 announces |
//! | prterun | `PMIX_RANK`, and the size from PMIx | As under Open MPI |
//! | srun | `SLURM_PROCID`, `SLURM_STEP_NUM_TASKS` | Rank 0 serves it on the step's first host, at a port from 61000 to 65522 that follows from the job and step numbers |
//! | Kubeflow without torchrun | `PET_NODE_RANK`, `PET_NNODES` | Rank 0 serves it at `PET_MASTER_ADDR:PET_MASTER_PORT` |
//!
//! Under mpirun and srun, setting `MASTER_ADDR` makes rank 0 serve the store there.
//!
//! A process that is one of several never runs alone by mistake. A rank with no size is an error.
//! So is `RANK=0 WORLD_SIZE=1` under a launcher that started several processes, and so are `PET_*`
//! variables that only torchrun could satisfy.
//!
//! Some launchers have needs of their own:
//!
//! - **Open MPI.** The PMIx library is loaded at run time, from where the launcher's daemon has it,
//!   or else as `libpmix.so.2`. Where neither works, as in some containers, pass `-x
//!   MASTER_ADDR=HOST` and a token. A program that also uses MPI should call `MPI_Init` first,
//!   since Open MPI can fail to start after another PMIx session.
//! - **MPICH** allows one PMI session for each rank. If the process also calls `MPI_Init`, or a
//!   script runs two programs in turn, pass `-genv MASTER_ADDR HOST` and a token, and PMI is left
//!   alone. `mpirun -pmi-port` is refused.
//! - **Slurm.** A batch script or an `salloc` shell without srun is one process. If rank 0 is not
//!   on the step's first host, set `MASTER_ADDR`. `MASTER_PORT` replaces the computed port.

mod description;
mod detect;
mod error;
mod identity;
mod kubeflow;
mod messenger;
mod nesting;
mod pmi;
mod slurm;
mod variables;

pub use description::{Launch, Launcher, StoreLocation};
pub use error::LaunchError;
pub(crate) use identity::Identity;
pub use messenger::Messenger;
