//! Start-up among two users, and on networks that let only some connections through.

use anyhow::{Result, ensure};

use super::expect::expect_exercised;
use super::torch::PROFILE;
use crate::lab::job::all_reports;
use crate::lab::network::{Family, Network};
use crate::lab::peers::TORCH;
use crate::lab::{Lab, Need, backend, test_command};
use crate::shell::output;

const TARGETS: &[&str] = &["--test=startup", "--test=command"];
const TESTS: [&str; 2] = ["admission::", "doctor::ranks_of_two_users"];
pub const USERS_NEEDS: &[Need] = &[Need::Root, Need::Tests(TARGETS)];

pub fn users(_: &Lab) -> Result<()> {
    let report = output(test_command(TARGETS).args(["--", "--ignored"]).args(TESTS))?;
    ensure!(TESTS.iter().all(|test| report.contains(test)), "a test was not run:\n{report}");
    Ok(())
}

/// Two hosts on which `head` means both addresses of the first, and only IPv4 gets through.
fn dual_stack_network(lab: &Lab) -> Result<Network> {
    let network = Network::new(lab, 2, Family::V4)?;
    network.connect("eth1", |host| format!("2001:db8::{}/64 nodad", host + 1))?;
    let firewall = "add table inet t; add chain inet t c { type filter hook input priority 0; }; \
                    add rule inet t c iif eth1 tcp flags == syn reject with tcp reset";
    for host in 0..2 {
        network.set_names(host, &format!("2001:db8::1 head\n{} head\n", network.address(0)))?;
        output(network.command(host, "nft").arg(firewall))?;
    }
    Ok(network)
}

/// The store's host has a second rank, which reaches the store over IPv6.
pub fn dual_stack(lab: &Lab) -> Result<()> {
    let network = dual_stack_network(lab)?;
    let ranks = network.ranks(&[2, 2], "head", lab.probe(), &["exercise"]);
    expect_exercised(&all_reports(ranks)?, &[2, 2])
}

pub fn dual_stack_under_torch(lab: &Lab) -> Result<()> {
    let program = "import rankwise, torch.distributed as d; d.init_process_group('rankwise'); \
                   d.barrier(); d.destroy_process_group(); print({})";
    let network = dual_stack_network(lab)?;
    let ranks = network.ranks(&[2, 1], "head", TORCH.program("python"), &["-c", program]);
    let ranks = ranks.into_iter().map(|rank| backend::offer(rank, PROFILE));
    ensure!(all_reports(ranks)?.len() == 3, "not every rank passed the barrier");
    Ok(())
}
