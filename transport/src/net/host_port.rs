//! A host and a port, as people and launchers write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use rankwise_wire::Port;

use super::NetError;

const NAME_LIMIT: usize = 255;

/// A host name or IP address, and a port.
///
/// ```
/// use rankwise_transport::net::HostPort;
///
/// let parsed: HostPort = " [::1]:29500\r".parse()?;
/// assert_eq!(parsed, HostPort::new("::1", 29500)?);
/// assert_eq!(parsed.to_string(), "[::1]:29500");
/// # Ok::<(), rankwise_transport::net::NetError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    host: String,
    port: u16,
}

impl HostPort {
    /// Takes a name, an IPv4 address, or an IPv6 address with or without brackets and `%zone`.
    /// White space around it is ignored.
    pub fn new(host: &str, port: u16) -> Result<Self, NetError> {
        let bad = |reason| Err(NetError::BadAddress { text: host.to_owned(), reason });
        let trimmed = host.trim();
        let inner = trimmed.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let name = inner.unwrap_or(trimmed);
        let is_ipv6 = name.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        if name.is_empty() || name.len() > NAME_LIMIT {
            return bad("a host has 1 to 255 characters");
        }
        if name.contains(':') && !is_ipv6 {
            return bad("a host with a colon must be an IPv6 address, with no port");
        }
        if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._:%".contains(letter)) {
            return bad("a host is made of letters, digits, dots, dashes and underscores");
        }
        Ok(Self { host: name.to_owned(), port })
    }

    /// The host, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host's address, if it was given as one.
    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// The addresses to try, in order. `localhost` needs no resolver, and neither does this
    /// host's own name, which stands for loopback if it does not resolve.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let loopback = loopback.map(|ip| SocketAddr::new(ip, self.port)).to_vec();
        if self.host.eq_ignore_ascii_case("localhost") {
            return Ok(loopback);
        }
        match (self.host.as_str(), self.port).to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect()),
            Err(_) if self.host == rankwise_settings::host::name() => Ok(loopback),
            Err(error) => Err(error),
        }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self { host, port: address.port() }
    }
}

/// Parses `host:port` or `[IPv6]:port`.
impl FromStr for HostPort {
    type Err = NetError;

    fn from_str(text: &str) -> Result<Self, NetError> {
        let bad = |reason| NetError::BadAddress { text: text.to_owned(), reason };
        let (host, port) = text.rsplit_once(':').ok_or_else(|| bad("it has no port"))?;
        if host.contains(':') && !host.trim_end().ends_with(']') {
            return Err(bad("write an IPv6 address and its port as [address]:port"));
        }
        let port: Port = port.parse().map_err(|_| bad("a port is a number from 0 to 65535"))?;
        Self::new(host, port.get())
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(formatter, "[{}]:{}", self.host, self.port)
        } else {
            write!(formatter, "{}:{}", self.host, self.port)
        }
    }
}
