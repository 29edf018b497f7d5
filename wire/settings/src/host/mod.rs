//! What the host gives this process: its name, its cores, and where they lie.

mod cores;
mod crowding;
mod topology;

pub use cores::{allowed_cores, core_quota, cores_per_rank, usable_cores};
pub use crowding::{Allowance, Crowding, crowding};
pub use topology::{Domain, Share, domain, shares};

/// The host's name, which need not resolve or be unique.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
