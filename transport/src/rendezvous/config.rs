//! What a rank brings to a rendezvous, and the limits on it.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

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
    /// Whether the ranks' TCP connections are encrypted, as by default they are if the job has a
    /// secret. `Some(false)` must be on all ranks or none. With `Some(true)`, a job on several hosts
    /// that has no secret fails to form.
    pub encrypt: Option<bool>,
    /// The job's name, in place of the ids that its launcher and its scheduler give it.
    pub job: Option<String>,
    /// The address to listen on and advertise if the job spans hosts.
    pub address: Option<IpAddr>,
    /// The ports to choose from, in place of any free one.
    pub ports: Option<RangeInclusive<u16>>,
    /// For [`from_env`](super::from_env): a file that all ranks can reach, used in place of the launcher's store.
    pub store_file: Option<PathBuf>,
    /// Text that must be equal on all ranks.
    pub settings: String,
    /// Bytes that every rank gets as this rank's [`attachment`](super::Member::attachment). They are not secret.
    pub attachment: Vec<u8>,
    /// Is told what the user should know, such as whom this rank has awaited for 30 s or half the
    /// timeout. By default it logs a warning.
    pub warn: fn(fmt::Arguments<'_>),
}

impl Config {
    /// An empty token or name counts as none, as an empty variable does.
    pub(super) fn without_blanks(&self) -> Self {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        Self { token: given(&self.token), job: given(&self.job), ..self.clone() }
    }

    /// All that must be equal on all ranks.
    pub(super) fn compared(&self) -> String {
        let clear = if self.encrypt == Some(false) { "RANKWISE_ENCRYPT=0" } else { "" };
        let gap = if self.settings.is_empty() || clear.is_empty() { "" } else { " " };
        [&self.settings, gap, clear].concat()
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            token: None,
            encrypt: None,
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
            .field("encrypt", &self.encrypt)
            .field("job", &self.job)
            .field("address", &self.address)
            .field("ports", &self.ports)
            .field("store_file", &self.store_file)
            .field("settings", &self.settings)
            .field("attachment", &self.attachment)
            .finish_non_exhaustive()
    }
}
