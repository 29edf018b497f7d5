//! Which of two launchers runs inside the other. A process inherits the variables of both, so only
//! the processes above it can tell.

use std::io::ErrorKind;

use super::variables::Variables;
use crate::sys;

const RUN: &str = "TORCHELASTIC_RUN_ID";
/// What mpirun, prterun and srun set for each process that they start.
const PLACE: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID", "SLURM_STEP_ID"];

/// Whether another launcher stands between this process and its torchrun or `rankwise run`.
pub(super) fn is_torchrun_outside(variables: &Variables) -> bool {
    if PLACE.iter().all(|name| variables.text(name).is_none()) {
        return false;
    }
    for environment in sys::launcher::environments() {
        let environment = match &environment {
            // A process that sets its title wipes this copy.
            Ok(bytes) if !bytes.contains(&b'=') => continue,
            Ok(bytes) => String::from_utf8_lossy(bytes),
            // torchrun has its workers' user, whereas Slurm's daemon does not.
            Err(error) => return error.kind() == ErrorKind::PermissionDenied,
        };
        let lookup = |name: &str| {
            let mut pairs = environment.split('\0');
            pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let differs = |name| Variables::given(&lookup).text(name) != variables.text(name);
        // The first without the run's id is torchrun, or a daemon that passed the id on.
        if differs(RUN) {
            return PLACE.into_iter().any(differs);
        }
    }
    false
}
