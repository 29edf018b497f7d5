//! What this launcher has been asked to do.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use rankwise_transport::net::HostPort;

/// One node's part of a job.
pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// How many ranks this node starts.
    pub ranks: usize,
    pub node: usize,
    pub nodes: usize,
    /// Where node 0 serves the store.
    pub master: HostPort,
    /// The secret that launchers and ranks prove to each other.
    pub token: String,
    /// The variables that name the job.
    pub marks: BTreeMap<String, String>,
    pub labels: Labels,
    /// The ranks are this command, which says itself why it fails.
    pub is_relaunch: bool,
    pub keep_going: bool,
    pub kill_after: Duration,
    pub timeout: Duration,
}

/// Which of the ranks' streams are labelled. The others go straight to ours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Labels {
    Both,
    Stderr,
    Neither,
}
