//! What a rank finds of libfabric and of RDMA cards, and what is lacking.

use std::{env, fs, io};

use rankwise_transport::mesh::{Provider, Providers};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// A provider pins tens of MiB for itself, and more for each peer.
const ENOUGH_LOCKED_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fabric {
    /// For the report: a name and what was found, or why nothing was.
    pub lines: Vec<(String, String)>,
    /// What keeps `RANKWISE_TRANSPORT=fabric` from using a card, and its fix.
    pub problems: Vec<(String, String)>,
}

/// What the kernel shows.
struct Host {
    cards: Vec<String>,
    locked_bytes: Option<u64>,
    /// `FI_PROVIDER`
    filter: Option<String>,
}

impl Fabric {
    pub fn find() -> Self {
        let cards = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
        let mut cards = Vec::from_iter(cards.filter_map(|it| it.file_name().into_string().ok()));
        cards.sort();
        let locked_bytes = getrlimit(Resource::Memlock).current;
        // An empty one counts too, as libfabric then offers nothing.
        let filter = env::var("FI_PROVIDER").ok();
        let providers = Providers::find().map(|it| (it.version, it.usable));
        Self::judge(providers, &Host { cards, locked_bytes, filter })
    }

    fn judge(providers: io::Result<(String, Vec<Provider>)>, host: &Host) -> Self {
        let mut fabric = Self::default();
        let mut say = |name: &str, text| fabric.lines.push((name.into(), text));
        let (version, usable) = match providers {
            Ok(found) => found,
            Err(error) => {
                say("fabric", format!("none: {error}"));
                return fabric;
            }
        };
        let filter = host.filter.as_ref().map(|it| format!(", with FI_PROVIDER={it}"));
        say("fabric", format!("libfabric {version}{}", filter.unwrap_or_default()));
        for provider in &usable {
            let how = if provider.is_rdma { "RDMA" } else { "sockets" };
            say("provider", format!("{provider} ({how})"));
        }
        if usable.is_empty() {
            say("provider", "none".into());
        }
        let lacks = lacks(usable.iter().any(|provider| provider.is_rdma), host);
        lacks.iter().for_each(|(what, fix)| say("for RDMA", format!("{what}; {fix}")));
        // Whoever asks for sockets by name wants no card.
        if host.filter.is_none() || usable.first().is_none_or(|provider| provider.is_rdma) {
            fabric.problems = lacks;
        }
        fabric
    }
}

fn lacks(has_rdma: bool, host: &Host) -> Vec<(String, String)> {
    let mut lacks = Vec::new();
    if !has_rdma && host.cards.is_empty() {
        let fix = "load the card's driver, and in a container pass /dev/infiniband in";
        lacks.push(("there is no RDMA device".into(), fix.into()));
    } else if !has_rdma {
        let fix = match host.filter {
            Some(_) => "correct FI_PROVIDER, or unset it",
            None => {
                "install ibverbs-providers or the vendor's libfabric, give the card's interface an \
                 IP address, and see that /dev/infiniband can be opened"
            }
        };
        lacks.push((format!("no provider takes {}", host.cards.join(", ")), fix.into()));
    }
    if let Some(bytes) = host.locked_bytes.filter(|&bytes| bytes < ENOUGH_LOCKED_BYTES) {
        let what = format!("only {} KiB of memory may be locked", bytes >> 10);
        lacks.push((what, "raise that with `ulimit -l unlimited`".into()));
    }
    lacks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thing_that_is_lacking_is_named() {
        let lacking = |has_rdma, cards: &[&str], locked_bytes| {
            let cards = cards.iter().map(ToString::to_string).collect();
            let lacks = lacks(has_rdma, &Host { cards, locked_bytes, filter: None });
            Vec::from_iter(lacks.into_iter().map(|(what, _)| what))
        };
        assert!(lacking(true, &["mlx5_0"], None).is_empty());
        assert_eq!(lacking(false, &[], Some(1 << 30)), ["there is no RDMA device"]);
        assert_eq!(lacking(false, &["mlx5_0"], None), ["no provider takes mlx5_0"]);
        assert_eq!(lacking(true, &[], Some(64 << 10)), ["only 64 KiB of memory may be locked"]);
    }
}
