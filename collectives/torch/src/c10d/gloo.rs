//! The setting of Gloo's that counts while rankwise stands in for it.

use std::env;
use std::net::IpAddr;

use rankwise_collectives::Error;
use rankwise_settings::torch::REPLACE_GLOO;
use rankwise_transport::net::interface_address;

const INTERFACES: &str = "GLOO_SOCKET_IFNAME";

/// Where a program has told Gloo to send its data. Of several interfaces, the first is used.
pub(super) fn address() -> Result<Option<IpAddr>, Error> {
    let value = env::var_os(INTERFACES).unwrap_or_default().to_string_lossy().into_owned();
    let first = value.split(',').next().unwrap_or_default().trim();
    if first.is_empty() || !REPLACE_GLOO.read().is_on() {
        return Ok(None);
    }
    let expected = "the name of a network interface that is up and has an address";
    let found = interface_address(first).ok().flatten();
    found.map(Some).ok_or(Error::Variable { name: INTERFACES, value, expected })
}
