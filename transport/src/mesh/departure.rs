//! The ways in which a rank goes.

/// How a rank went out of reach.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// It dropped its mesh.
    Goodbye,
    /// A connection to it was closed with no goodbye, which happens when its process ends.
    Died,
    /// All its addresses keep refusing connections. A firewall can do that too, so this is no proof.
    Refused,
    /// Its host has answered no rank's probes for 20 s. It may only be cut off, so this is no
    /// proof, and it may [come back](super::Observer::comeback).
    Silent,
}
