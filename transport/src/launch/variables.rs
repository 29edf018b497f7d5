//! A process's variables, or others, as launchers write them.

use rankwise_wire::Port;

use super::description::{Launch, Launcher};
use super::error::LaunchError;
use crate::net::HostPort;

/// PyTorch's default.
pub(super) const DEFAULT_PORT: u16 = 29500;

pub(super) struct Variables<'a> {
    pub(super) lookup: &'a dyn Fn(&str) -> Option<String>,
    pub(super) pmix_sizes: fn() -> Result<[usize; 2], String>,
    pub(super) is_torchrun_outside: fn(&Variables) -> bool,
}

impl<'a> Variables<'a> {
    pub(super) fn given(lookup: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self {
            lookup,
            pmix_sizes: || Err("the variables are not this process's".into()),
            is_torchrun_outside: |_| false,
        }
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        (self.lookup)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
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

    pub(super) fn port(&self, name: &'static str) -> Result<Option<u16>, LaunchError> {
        let parse = |value: &str| value.parse().ok().map(Port::get).filter(|&port| port != 0);
        self.parsed(name, "a port from 1 to 65535", parse)
    }

    pub(super) fn address(
        &self,
        name: &'static str,
        port: u16,
    ) -> Result<Option<HostPort>, LaunchError> {
        let expected = "a host name or IP address, with no port";
        self.parsed(name, expected, |value| HostPort::new(value, port).ok())
    }

    pub(super) fn master(&self, default_port: u16) -> Result<Option<HostPort>, LaunchError> {
        self.address("MASTER_ADDR", self.port("MASTER_PORT")?.unwrap_or(default_port))
    }

    /// Running alone would hide the mistake, with every process taking itself for rank 0.
    pub(super) fn refuse_lone(
        &self,
        rank: &'static str,
        size: &'static str,
    ) -> Result<(), LaunchError> {
        match (self.text(rank), self.text(size)) {
            (Some(_), None) => Err(LaunchError::MissingVariable { present: rank, absent: size }),
            (None, Some(count)) if count != "1" => {
                Err(LaunchError::MissingVariable { present: size, absent: rank })
            }
            _ => Ok(()),
        }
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
        let rank = self.number(rank)?.unwrap_or_default();
        let size = self.number(size)?.unwrap_or_default();
        Ok(Some(Launch {
            local_rank: self.number(local_rank)?,
            local_size: local_size.map(|name| self.number(name)).transpose()?.flatten(),
            ..Launch::new(launcher, rank, size)
        }))
    }
}
