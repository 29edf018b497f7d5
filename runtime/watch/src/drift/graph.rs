//! Compares the parameters that a session updates.

use rankwise_runtime::Step;

use super::replicas::{Replica, Replicas};
use crate::error::Error;

#[derive(Debug)]
pub(crate) struct GraphReplicas {
    replicas: Replicas,
    /// The runs that update something. One rank may evaluate more often than another.
    steps: u64,
}

impl GraphReplicas {
    pub fn new(replicas: Replicas) -> Self {
        Self { replicas, steps: 0 }
    }

    pub fn step_started(&mut self, step: &Step<'_>) -> Result<(), Error> {
        if step.updates().is_empty() {
            return Ok(());
        }
        self.steps += 1;
        if !self.replicas.is_due(self.steps) {
            return Ok(());
        }
        let parameters = step.nodes().iter().filter(|node| node.is_parameter());
        let named = Vec::from_iter(parameters.map(|node| (node.name(), node)));
        let replicas = named.iter().filter_map(|(name, node)| {
            let mut replica = Replica::new(name, step.tensor(node.id())?);
            replica.site = (&node.location().file, node.location().line);
            Some(replica)
        });
        self.replicas.compare(self.steps, &Vec::from_iter(replicas))
    }

    /// The finding for which another rank has stopped the job.
    pub fn verdict(&self) -> Option<Error> {
        self.replicas.stopper.verdict()
    }
}
