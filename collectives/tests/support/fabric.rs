//! Lets the tests of TCP run over libfabric.

use rankwise_collectives::{Options, Transport};

/// Moves `options` to the fabric if [that is under test](rankwise_harness::is_over_fabric).
pub fn substitute(options: &mut Options) {
    if rankwise_harness::is_over_fabric() {
        (options.transport, options.encrypt) = (Transport::Fabric, Some(false));
        options.fabric_device = std::env::var("RANKWISE_FABRIC_DEVICE").ok();
    }
}
