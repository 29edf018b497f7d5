//! How the ranks of a job find each other, and agree that they are one job.
//!
//! Rank 0 *leads* an *attempt*, named by a fresh random number, and the others *follow*. In each
//! of two rounds the followers append *entries* to the attempt's log in the store, and the leader
//! publishes a *verdict*. The first round settles who is on which host. The second shares where
//! each rank listens, which depends on the first.
//!
//! A store may hold any number of old attempts. A follower believes only a verdict that names its
//! own random id, and otherwise waits for the next attempt.
//!
//! Jobs with different names or secrets have different keys, so they share a store undisturbed.
//! Among ranks with the same keys, the leader turns away those of another scheduler's job and,
//! where there is no token, those of another user of its host.

mod address;
mod attempt;
mod env;
mod error;
mod follower;
mod leader;
mod participant;
mod record;
mod roll;
mod secret;
#[cfg(test)]
mod tests;
mod vigil;
mod visitors;

use std::fmt;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use env::{from_env, from_launch};
pub use error::{Claimant, RendezvousError};

use crate::launch::Launch;
use crate::net::Users;
use crate::store::{Store, StoreServer};
use participant::Participant;

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 16;
/// The longest [`Config::settings`] and [`Config::attachment`], in bytes. All ranks' attachments
/// together must also fit one value of the store.
pub const MAX_FIELD_BYTES: usize = 64 << 10;

/// What one rank brings to a rendezvous.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// How long to wait for the other ranks: 10 minutes by default. When one rank's time runs
    /// out, the rendezvous fails on all.
    pub timeout: Duration,
    /// A secret of the job. Records that do not prove knowledge of it are ignored. Without one,
    /// a launcher that can pass on a random secret does so, and a host's ranks must have one user.
    pub token: Option<String>,
    /// The job's name, in place of the ids that its launcher and its scheduler give it.
    pub job: Option<String>,
    /// The address to listen on and advertise if the job spans hosts.
    pub address: Option<IpAddr>,
    /// The ports to choose from, in place of any free one.
    pub ports: Option<RangeInclusive<u16>>,
    /// For [`from_env`]: a file that all ranks can reach, used in place of the launcher's store.
    pub store_file: Option<PathBuf>,
    /// Text that must be equal on all ranks.
    pub settings: String,
    /// Bytes that every rank gets as this rank's [`Member::attachment`]. They are not secret.
    pub attachment: Vec<u8>,
    /// Is told what the user should know, such as whom this rank has awaited for 30 s or half the
    /// timeout. By default it logs a warning.
    pub warn: fn(fmt::Arguments<'_>),
}

impl Config {
    /// An empty token or name counts as none, as an empty variable does.
    fn without_blanks(&self) -> Self {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        Self { token: given(&self.token), job: given(&self.job), ..self.clone() }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            token: None,
            job: None,
            address: None,
            ports: None,
            store_file: None,
            settings: String::new(),
            attachment: Vec::new(),
            warn: |message| log::warn!("{message}"),
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Config"))
            .field("timeout", &self.timeout)
            .field("token", &self.token.as_ref().map(|_| "<hidden>"))
            .field("job", &self.job)
            .field("address", &self.address)
            .field("ports", &self.ports)
            .field("store_file", &self.store_file)
            .field("settings", &self.settings)
            .field("attachment", &self.attachment)
            .finish_non_exhaustive()
    }
}

/// One rank of a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// The name of its host, for messages.
    pub host_name: String,
    /// Its host's number. Hosts count from 0 in the order of their first ranks. Two ranks share a
    /// host if they share a kernel and a network namespace.
    pub host: usize,
    /// Its process id.
    pub pid: u32,
    /// The id of the user that it runs as.
    pub user: u32,
    /// Where the rank that holds this value should dial it, best first.
    pub addresses: Vec<SocketAddr>,
    /// Its [`Config::attachment`].
    pub attachment: Vec<u8>,
    beacon: u64,
}

/// A formed job, as one of its ranks sees it.
#[non_exhaustive]
pub struct Roster {
    /// This rank.
    pub rank: usize,
    /// All ranks, in order.
    pub members: Vec<Member>,
    /// The attempt's random name, which is the same on all ranks.
    pub job: [u8; 16],
    /// A key for proving membership of this attempt. Without a token or a launcher's secret,
    /// whoever can read the store can work it out.
    pub key: [u8; 32],
    /// The users of this host with whom connections may be made.
    pub users: Users,
    /// The blocking listener on which the others will dial this rank.
    pub listener: TcpListener,
    /// The store's server, if this rank started it. Keep it until all ranks are connected, since
    /// the others may still be reading from it.
    pub hosted: Option<StoreServer>,
}

impl fmt::Debug for Roster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Roster"))
            .field("rank", &self.rank)
            .field("members", &self.members)
            .field("job", &self.job)
            .field("listener", &self.listener)
            .field("hosted", &self.hosted)
            .finish_non_exhaustive()
    }
}

/// Forms a job with the other ranks that call this on the same store, in any order.
///
/// The store may be used again afterwards, whether this succeeded, failed or was killed. Jobs
/// that form at the same time need a [`PrefixStore`](crate::store::PrefixStore) each.
///
/// If this process's launcher started `size` ranks, they are taken to be the group, and the
/// launcher's name and secret for them apply. To join ranks of several launches, give
/// them all one [`Config::job`], and a [`Config::token`] in place of the launchers' secrets.
pub fn from_store(
    store: &dyn Store,
    rank: usize,
    size: usize,
    config: &Config,
) -> Result<Roster, RendezvousError> {
    let config = &config.without_blanks();
    let launch = (size > 1 && config.job.is_none()).then(|| Launch::detect().ok()?).flatten();
    Participant::new(rank, size, config, launch.as_ref())?.run(|me| {
        if store.route().is_some() {
            secret::share_through_pmix(me)?;
        }
        me.meet(store)
    })
}
