//! Reads the `PET_*` variables, by which Kubeflow passes torchrun its arguments.

use super::variables::{DEFAULT_PORT, Variables};
use super::{Launch, LaunchError, Launcher, StoreLocation};

/// The least number of nodes that the variables ask for, whatever else they say.
pub(super) fn least_nodes(variables: &Variables) -> Option<usize> {
    variables.text("PET_NNODES")?.split(':').next()?.parse().ok()
}

/// Without torchrun a node is one process, which will do only if that is all that was asked for.
pub(super) fn detect(variables: &Variables) -> Result<Option<Launch>, LaunchError> {
    let Some(nodes) = variables.text("PET_NNODES") else { return Ok(None) };
    let each = variables.text("PET_NPROC_PER_NODE").unwrap_or("1".into());
    let needs_torchrun = |name, value| Err(LaunchError::NeedsTorchrun { name, value });
    let is_one_node = nodes == "1" || nodes == "1:1";
    match each.parse::<usize>() {
        Ok(1) | Err(_) if is_one_node => return Ok(None),
        Ok(1) => {}
        _ => return needs_torchrun("PET_NPROC_PER_NODE", each),
    }
    let (Ok(size), Some(rank)) = (nodes.parse(), variables.number("PET_NODE_RANK")?) else {
        return needs_torchrun("PET_NNODES", nodes);
    };
    let port = variables.port("PET_MASTER_PORT")?.unwrap_or(DEFAULT_PORT);
    let address = variables.address("PET_MASTER_ADDR", port)?;
    Ok(Some(Launch {
        local_rank: Some(0),
        local_size: Some(1),
        store: match address.map_or_else(|| variables.master(port), |it| Ok(Some(it)))? {
            Some(address) => StoreLocation::RankZero(address),
            None => StoreLocation::Unknown { advice: "set PET_MASTER_ADDR to rank 0's host" },
        },
        ..Launch::new(Launcher::Kubeflow, rank, size)
    }))
}
