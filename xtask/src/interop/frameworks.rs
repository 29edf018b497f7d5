//! Programs that ask for Gloo, and get rankwise.

use anyhow::Result;
use rankwise_settings::torch::REPLACE_GLOO;
use serde_json::json;

use super::expect::expect;
use super::torch::{BACKEND, PROFILE, pytest};
use crate::lab::job::all_reports;
use crate::lab::network::{Family, Network};
use crate::lab::peers::{FRAMEWORKS, TORCH};
use crate::lab::{Lab, Need, backend};
use crate::shell::run;

pub const NEEDS: &[Need] = &[Need::Peer(TORCH), BACKEND, Need::Peer(FRAMEWORKS)];

/// The commands that docs/pytorch.md gives for frameworks, on Gloo and on rankwise.
pub fn recipes(_: &Lab) -> Result<()> {
    run(pytest(FRAMEWORKS).arg("tests/frameworks"))
}

/// Data takes the network that was chosen for Gloo, and not the one that leads to the store.
pub fn interface(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    network.connect("eth1", |host| format!("198.51.100.{}/24", host + 1))?;
    let script = backend::source().join("tests/torch_backend/gloo_traffic.py");
    let ranks = (0..2).map(|host| {
        let mut rank = backend::offer(network.command(host, TORCH.program("python")), PROFILE);
        rank.envs([("MASTER_ADDR", "h0"), ("MASTER_PORT", "29500"), ("WORLD_SIZE", "2")]);
        rank.envs([(REPLACE_GLOO.name(), "1"), ("GLOO_SOCKET_IFNAME", "eth1")]);
        rank.env("RANK", host.to_string()).arg(&script);
        rank
    });
    let each = json!({"is_rankwise": true, "megabytes_sent": {"eth0": 0, "eth1": 4}});
    expect(&all_reports(ranks)?.into(), &json!([each, each]))
}
