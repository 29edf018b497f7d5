//! What jobs have been through.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::plan::Fault;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Tally {
    faults: BTreeMap<String, u64>,
    in_recovery: u64,
    in_transfer: u64,
    pub steps: u64,
    /// By newcomers, while the members went on.
    pub replayed: u64,
    pub greatest_error: f64,
}

impl Tally {
    pub fn count(&mut self, fault: &Fault, is_recovering: bool, is_transferring: bool) {
        let kind = match fault {
            Fault::Kill(_) => "kills",
            Fault::Terminate(_) => "SIGTERMs",
            Fault::Freeze(..) => "freezes",
            Fault::Join(_) => "joins",
            Fault::Cut(_) => "partitions",
        };
        *self.faults.entry(kind.into()).or_default() += 1;
        self.in_recovery += u64::from(is_recovering);
        self.in_transfer += u64::from(is_transferring);
    }

    pub fn add(&mut self, other: Self) {
        for (kind, count) in other.faults {
            *self.faults.entry(kind).or_default() += count;
        }
        self.in_recovery += other.in_recovery;
        self.in_transfer += other.in_transfer;
        self.steps += other.steps;
        self.replayed += other.replayed;
        self.greatest_error = self.greatest_error.max(other.greatest_error);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { faults, in_recovery, in_transfer, steps, replayed, greatest_error } = self;
        let kinds = Vec::from_iter(faults.iter().map(|(kind, count)| format!("{count} {kind}")));
        write!(
            f,
            "{} faults ({}), {in_recovery} in a recovery and {in_transfer} in a transfer; \
             {steps} steps, {replayed} replayed; weights within {greatest_error:.0e}",
            faults.values().sum::<u64>(),
            kinds.join(", ")
        )
    }
}
