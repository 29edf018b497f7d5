//! `cargo xtask interop`: tests against outside programs, and across network namespaces.

mod aarch64;
mod admission;
mod arrays;
mod cuda_model;
mod debugger;
mod docs;
mod encryption;
mod expect;
mod fabric;
mod faults;
mod first_release;
mod frameworks;
mod hosts;
mod jit;
mod launchers;
mod mindinsight;
mod nvrtc;
mod onnx;
mod page;
mod python;
mod scale;
mod slurm;
mod status;
mod toolchain;
mod torch;
mod traffic;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::torch::BACKEND;
use crate::lab::Need::{self, Hosts, Peer};
use crate::lab::peers::{LINTERS, MPICH, NEWEST_TORCH, OLDEST_RUST, OLDEST_TORCH, OPEN_MPI, TORCH};
use crate::lab::{self, Lab, sandbox};
use crate::soak::elastic;

const SUITE_LIMIT: Duration = Duration::from_secs(600);
/// Below the suite's limit, so that a stuck rank gets to say what it was waiting for.
const RANK_TIMEOUT_SECONDS: &str = "120";

const NFT: Need = Need::Tool("nft", "nftables");
/// conda-forge's build cannot load its own plugins.
const SLURM: Need = Need::Tool("slurmctld", "slurm-wlm");

const OLDEST: &[Need] = &[Peer(TORCH), BACKEND, Peer(OLDEST_TORCH)];
const NEWEST: &[Need] = &[Peer(TORCH), BACKEND, Peer(NEWEST_TORCH)];
/// Suites whose names start with this download much, so they run only when named.
const ON_REQUEST: &str = "versions-";
/// Suites whose names start with these take far more time, so they too run only when named.
const LONG: [&str; 3] = ["aarch64-", "rdma-", "sources"];
const LONG_LIMIT: Duration = Duration::from_secs(3 * 3600);
/// In CI, a skip of any other suite is a failure.
const EXPECTED_SKIPS: &[&str] = &["slurm"];

struct Suite(&'static str, &'static [Need], fn(&Lab) -> Result<()>);

const SUITES: &[Suite] = &[
    Suite("python", &[Peer(LINTERS), Peer(TORCH), Need::Tool("git", "git")], python::lint),
    Suite("docs", docs::NEEDS, docs::examples),
    Suite("arrays-tests", arrays::TESTS, arrays::tests),
    Suite("arrays-launchers", arrays::LAUNCHERS, arrays::launchers),
    Suite("torch-store", &[Peer(TORCH)], python::stores),
    Suite("torch-job", &[Peer(TORCH)], python::job),
    Suite("torch-optim", &[Peer(TORCH)], |_| torch::optimizer_numbers()),
    Suite("torch-lint", &[Peer(TORCH), BACKEND], |_| torch::lint(TORCH)),
    Suite("torch-backend", &[Peer(TORCH), BACKEND], |_| torch::tests(TORCH)),
    Suite("torch-debugger", &[Peer(TORCH), BACKEND], torch::debugger),
    Suite("torch-upstream", &[Peer(TORCH), BACKEND], |_| torch::upstream(TORCH, &[2])),
    Suite("torch-upstream-subgroups", &[Peer(TORCH), BACKEND], |_| torch::upstream(TORCH, &[4, 8])),
    Suite("torch-hosts", &[Peer(TORCH), BACKEND, Hosts], torch::hosts),
    Suite("torch-gloo-interface", &[Peer(TORCH), BACKEND, Hosts], frameworks::interface),
    Suite(
        "torch-dual-stack",
        &[Peer(TORCH), BACKEND, Hosts, NFT],
        admission::dual_stack_under_torch,
    ),
    Suite("torchft", &[Peer(TORCH), BACKEND, Peer(lab::peers::TORCHFT)], |_| torch::torchft()),
    Suite("versions-oldest", OLDEST, |_| torch::tests(OLDEST_TORCH)),
    Suite("versions-newest", NEWEST, |_| torch::tests(NEWEST_TORCH)),
    Suite("versions-newest-upstream", NEWEST, |_| torch::upstream(NEWEST_TORCH, &[2])),
    Suite("versions-frameworks", frameworks::NEEDS, frameworks::recipes),
    Suite("sources", &[Peer(TORCH), BACKEND], |_| torch::sources()),
    Suite("versions-rust", &[Peer(OLDEST_RUST)], toolchain::check),
    Suite("aarch64-conformance", aarch64::NEEDS, aarch64::conformance),
    Suite("aarch64-jit", aarch64::NEEDS, aarch64::jit),
    Suite("aarch64-units", aarch64::NEEDS, aarch64::units),
    Suite("first-release-rust", first_release::EXAMPLES, first_release::rust),
    Suite("first-release-torch", &[Peer(TORCH), BACKEND], first_release::python),
    Suite("torchrun", &[Peer(TORCH)], launchers::torchrun),
    Suite("torchrun-restarts", &[Peer(TORCH)], launchers::torchrun_restarts),
    Suite("torchrun-hosts", &[Peer(TORCH), Hosts], launchers::torchrun_hosts),
    Suite("onnx-engine", onnx::TESTS, onnx::engine),
    Suite("onnx-old", onnx::WITH_OLD, onnx::old_versions),
    Suite("onnx-nodes", onnx::TESTS, onnx::nodes),
    Suite("onnx-minilm", onnx::WITH_MINILM, onnx::minilm),
    Suite("onnx-infer", lab::WITH_MINILM, onnx::infer),
    Suite("page-lint", &[Peer(lab::peers::PAGE_LINTERS)], page::lint),
    Suite("page-chromium", page::NEEDS, page::chromium),
    Suite("page-firefox", page::FIREFOX_NEEDS, page::firefox),
    Suite("page-hosts", page::HOSTS_NEEDS, page::hosts),
    Suite("page-torch", page::TORCH_NEEDS, page::torch),
    Suite("debugger-users", debugger::NEEDS, debugger::users),
    Suite("mindinsight", mindinsight::NEEDS, mindinsight::session),
    Suite("openmpi", &[Peer(OPEN_MPI)], launchers::open_mpi),
    Suite("openmpi-hosts", &[Peer(OPEN_MPI), Hosts], launchers::open_mpi_hosts),
    Suite("mpich", &[Peer(MPICH)], launchers::mpich),
    Suite("mpich-hosts", &[Peer(MPICH), Hosts], launchers::mpich_hosts),
    Suite("slurm", &[SLURM, Hosts], slurm::one_node),
    Suite("file-store", &[], launchers::file_store),
    Suite("hosts-ipv4", &[Hosts], hosts::ipv4),
    Suite("hosts-ipv6", &[Hosts], hosts::ipv6),
    Suite("hosts-long-link", &[Hosts], hosts::long_link),
    Suite("hosts-nodes", &[Hosts], hosts::nodes),
    Suite("hosts-file-store", &[Hosts], hosts::file_store),
    Suite("hosts-names", &[Hosts], hosts::names),
    Suite("hosts-ports", &[Hosts, NFT], hosts::ports),
    Suite("hosts-status", &[Hosts], status::hosts),
    Suite("hosts-dual-stack", &[Hosts, NFT], admission::dual_stack),
    Suite("users", admission::USERS_NEEDS, admission::users),
    Suite("traffic", &[Hosts], traffic::once_a_host),
    Suite("traffic-leaders", &[Hosts], traffic::leaders),
    Suite("traffic-subgroups", &[Hosts], traffic::subgroups),
    Suite("traffic-address", &[Hosts], traffic::second_network),
    Suite("encryption-capture", &[Hosts], encryption::capture),
    Suite("encryption-tampering", &[Hosts], encryption::tampering),
    Suite("encryption-advice", &[Hosts, Need::Tool("tc", "iproute2")], encryption::advice),
    Suite("partition-cut", &[Hosts, NFT], faults::cut_link),
    Suite("partition-even", &[Hosts, NFT], faults::even_split),
    Suite("partition-uneven", &[Hosts, NFT], faults::uneven_split),
    Suite("partition-silence", &[Hosts, NFT], faults::silence),
    Suite("partition-resets", &[Hosts, NFT], faults::resets),
    Suite("partition-elastic", elastic::NEEDS, elastic::short_run),
    Suite("partition-diloco", elastic::NEEDS, elastic::local_steps_run),
    Suite("fabric", fabric::TESTS, fabric::quick),
    Suite("fabric-hosts", fabric::HOSTS, fabric::hosts),
    Suite("rdma-tcp", fabric::TESTS, fabric::whole),
    Suite("rdma-newest", fabric::NEWEST, fabric::newest),
    Suite("rdma-partition", fabric::PARTITION, fabric::partition),
    Suite("rdma-verbs", fabric::GUEST, fabric::verbs),
    Suite("hosts-clones", &[Hosts], faults::clones),
    Suite("jit-full", &[Hosts], jit::full),
    Suite("jit-read-only", &[Hosts], jit::read_only),
    Suite("jit-noexec", &[Hosts], jit::noexec),
    Suite("cuda-model", cuda_model::NEEDS, cuda_model::tests),
    Suite("cuda-model-command", cuda_model::NEEDS, cuda_model::command),
    Suite("cuda-model-torch", cuda_model::BACKEND_NEEDS, cuda_model::backend),
    Suite("nvrtc", nvrtc::NEEDS, nvrtc::compile),
    Suite("scale-memory", &[], scale::shared_memory),
    Suite("scale-tcp", &[], scale::tcp),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The suites to run, or all but `aarch64`, `rdma`, `sources` and `versions`.
    /// `hosts` means every `hosts-*`.
    names: Vec<String>,
    /// Print the suites' names, and run nothing.
    #[arg(long)]
    list: bool,
    /// Print the output of suites that pass, too.
    #[arg(long)]
    verbose: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mut suites = lab::select(SUITES, |suite| suite.0, &args.names)?;
    if args.list {
        suites.iter().for_each(|suite| println!("{}", suite.0));
        return Ok(ExitCode::SUCCESS);
    }
    let is_on_request = |name: &str| name.starts_with(ON_REQUEST) || is_long(name);
    suites.retain(|suite| !args.names.is_empty() || !is_on_request(suite.0));
    let programs = lab::build("dev")?;
    let is_ci = is_ci(&std::env::var("CI").unwrap_or_default());
    let (mut passed, mut failed, mut skipped) = (0, Vec::new(), 0);
    for Suite(name, needs, _) in suites {
        let obstacle = lab::obstacle(needs).and_then(|reason| allow_skip(name, reason, is_ci));
        if let Ok(Some(reason)) = &obstacle {
            println!("{name} ... skipped: {reason}");
            skipped += 1;
            continue;
        }
        let start = Instant::now();
        match obstacle.and_then(|_| supervise(name, &programs, args.verbose)) {
            Ok(()) => {
                println!("{name} ... ok ({:.1?})", start.elapsed());
                passed += 1;
            }
            Err(error) => {
                println!("{name} ... FAILED: {error:#}");
                failed.push(*name);
            }
        }
    }
    if !failed.is_empty() {
        println!("to see all that failed: cargo xtask interop --verbose {}", failed.join(" "));
    }
    println!("{passed} passed, {} failed, {skipped} skipped", failed.len());
    Ok(if failed.is_empty() && passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn is_long(name: &str) -> bool {
    LONG.iter().any(|start| name.starts_with(start))
}

fn is_ci(variable: &str) -> bool {
    !variable.is_empty() && rankwise_settings::switch(variable) != Ok(false)
}

/// Passes on the reason for skipping a suite, unless the suite has to run.
fn allow_skip(name: &str, reason: Option<String>, is_ci: bool) -> Result<Option<String>> {
    if let Some(reason) = &reason {
        ensure!(!is_ci || EXPECTED_SKIPS.contains(&name), "CI must not skip it, but {reason}");
    }
    Ok(reason)
}

fn supervise(name: &str, programs: &Path, verbose: bool) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let lab = Lab::new(programs, scratch.path());
    let mut command = sandbox::command("suite", name, &lab)?;
    command.env("RANKWISE_TIMEOUT", RANK_TIMEOUT_SECONDS);
    let limit = if is_long(name) { LONG_LIMIT } else { SUITE_LIMIT };
    sandbox::supervise(&mut command, limit, verbose)
}

/// Runs a suite in this process.
pub fn run_suite(name: &str, lab: &Lab) -> Result<()> {
    SUITES.iter().find(|suite| suite.0 == name).context("no such suite")?.2(lab)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_ci_only_an_expected_skip_passes() {
        let skip = |name, variable| allow_skip(name, Some("no tool".into()), is_ci(variable));
        for variable in ["true", "1", "woodpecker"] {
            let error = skip("mpich", variable).unwrap_err();
            assert_eq!(error.to_string(), "CI must not skip it, but no tool");
            assert!(skip("slurm", variable).unwrap().is_some());
        }
        assert!(["", "false"].iter().all(|variable| skip("mpich", variable).unwrap().is_some()));
        assert_eq!(allow_skip("mpich", None, true).unwrap(), None);
        assert!(EXPECTED_SKIPS.iter().all(|name| SUITES.iter().any(|suite| suite.0 == *name)));
    }
}
