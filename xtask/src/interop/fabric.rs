//! Links through libfabric: its headers, its `tcp` provider, and `verbs` on soft-RoCE.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::expect::{expect, expect_exercised};
use crate::gpu_bundle;
use crate::lab::Need::{self, Hosts, Peer, Tests, Tool};
use crate::lab::job::{Job, all_reports, start_all};
use crate::lab::network::{Family, Network, Shape};
use crate::lab::peers::LIBFABRIC;
use crate::lab::{Lab, executables, guest, test_command};
use crate::shell::{output, run};

const LIBRARY: Need = Tool("fi_info", "libfabric-bin and libfabric-dev");
const BUILT: Need = Tests(gpu_bundle::TESTS);

pub const TESTS: &[Need] = &[LIBRARY, BUILT];
pub const HOSTS: &[Need] = &[LIBRARY, Hosts];
pub const PARTITION: &[Need] = &[LIBRARY, Hosts, Need::Tool("nft", "nftables")];
pub const NEWEST: &[Need] = &[Peer(LIBFABRIC), BUILT];
pub const GUEST: &[Need] = &[
    LIBRARY,
    BUILT,
    Tool("qemu-system-x86_64", "qemu-system-x86"),
    Tool("rdma", "iproute2"),
    Tool("depmod", "kmod"),
    Tool("apt-get", "apt"),
    Need::Guest,
];

const OVER_TCP: [(&str, &str); 2] = [("TEST_TRANSPORT", "fabric"), ("FI_PROVIDER", "tcp")];

/// A program of tests, and its arguments.
type Selection = (&'static str, &'static str);

const OWN: Selection = ("faults", "--ignored rdma::");
/// Tampering shows only on encrypted links.
const WHOLE: [Selection; 4] = [
    OWN,
    ("conformance", "--skip=over_shared_memory"),
    ("faults", "--skip=tampering::"),
    ("elastic", "deaths::"),
];
const QUICK: [Selection; 5] = [
    ("rankwise_transport", "--ignored fabric::abi::layout"),
    OWN,
    ("conformance", "closing::"),
    ("faults", "chaos:: strangers::a_job_on_loopback"),
    ("elastic", "deaths::the_last_rank_finishes_what_five_began"),
];

/// The whole would take hours there, and its short deadlines would pass.
const EMULATED: [Selection; 3] =
    [OWN, ("conformance", "closing:: over_tcp_in_the_clear"), ("faults", "chaos:: forks::")];

/// The programs and arguments of `selections`.
fn commands(selections: &[Selection]) -> Result<Vec<(PathBuf, &'static str)>> {
    let programs = executables(test_command(gpu_bundle::TESTS).arg("--no-run"))?;
    let find = |&(name, words): &Selection| {
        let is_it = |path: &&PathBuf| {
            let file = path.file_name().and_then(|file| file.to_str());
            file.and_then(|file| file.rsplit_once('-')).is_some_and(|(stem, _)| stem == name)
        };
        Ok((programs.iter().find(is_it).context(format!("no tests named {name}"))?.clone(), words))
    };
    selections.iter().map(find).collect()
}

fn over_tcp(selections: &[Selection], prepare: impl Fn(&mut Command)) -> Result<()> {
    for (program, words) in commands(selections)? {
        for filter in words.split_whitespace().filter(|word| !word.starts_with('-')) {
            let listed = output(Command::new(&program).args(["--list", filter]))?;
            ensure!(listed.contains(": test"), "no test is named {filter}");
        }
        let mut command = Command::new(program);
        prepare(command.args(words.split_whitespace()).envs(OVER_TCP));
        run(&mut command)?;
    }
    Ok(())
}

pub fn quick(_: &Lab) -> Result<()> {
    over_tcp(&QUICK, |command| _ = command.env("CHAOS_COUNT", "3"))
}

pub fn whole(_: &Lab) -> Result<()> {
    over_tcp(&WHOLE, |_| {})
}

pub fn newest(_: &Lab) -> Result<()> {
    println!("libfabric {}", LIBFABRIC.version("libfabric")?);
    over_tcp(&WHOLE, |command| _ = command.env("LD_LIBRARY_PATH", LIBFABRIC.folder().join("lib")))
}

pub fn verbs(lab: &Lab) -> Result<()> {
    let mut script = format!(
        "export TEST_TRANSPORT=fabric FI_PROVIDER=verbs FI_UNIVERSE_SIZE=64 RANKWISE_FABRIC_DEVICE={}\n\
         export CHAOS_COUNT=6\n\
         RANKWISE_TRANSPORT=fabric '{}' doctor | grep 'verbs.*(RDMA)'\n",
        guest::DEVICE,
        lab.rankwise().display(),
    );
    for (program, words) in commands(&EMULATED)? {
        script += &format!("'{}' --test-threads=1 {words} || failed=1\n", program.display());
    }
    guest::run_script(lab, &(script + "test -z \"$failed\""))
}

fn ranks(network: &Network, shape: Shape, program: PathBuf, args: &[&str]) -> Vec<Command> {
    let mut ranks = network.ranks(shape, "h0", program, args);
    for rank in &mut ranks {
        rank.envs([("RANKWISE_TRANSPORT", "fabric"), ("FI_PROVIDER", "tcp")]);
    }
    ranks
}

pub fn hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let exercise = ranks(&network, &[2, 1], lab.probe(), &["exercise"]);
    expect_exercised(&all_reports(exercise)?, &[2, 1])?;

    let network = Network::new(lab, 2, Family::V6)?;
    let mut doctors = ranks(&network, &[1, 1], lab.rankwise(), &["doctor"]);
    let other = Job::start(&mut doctors[1])?;
    let report = output(&mut doctors[0])?;
    for line in ["fabric       libfabric ", "provider     tcp", "transport    libfabric (tcp"] {
        ensure!(report.contains(line), "doctor said {report}");
    }
    other.finish().map(drop)
}

/// A host is cut off, and then only the fabric is.
pub fn partition(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 3, Family::V4)?;
    let mut jobs = start_all(ranks(&network, &[1, 1, 1], lab.probe(), &["partition", "4"]))?;
    jobs.iter_mut().try_for_each(|job| job.report().map(drop))?;
    network.split(2)?;
    let mut step = || {
        jobs[..2].iter_mut().try_for_each(Job::proceed)?;
        jobs[..2].iter_mut().map(Job::report).collect::<Result<Vec<_>>>()
    };
    for report in step()? {
        expect(&json!([report["cause"], report["ranks"]]), &json!(["Unresponsive", [2]]))?;
    }
    step()?.iter().try_for_each(|report| expect(report, &json!({"went_on_with": [0, 1]})))?;

    let network = Network::new(lab, 2, Family::V4)?;
    // The rank's own listener takes the first port.
    network.drop_frames(&["tcp dport 20001".into()])?;
    let mut ranks = ranks(&network, &[1, 1], lab.probe(), &["partition", "3600"]);
    ranks.iter_mut().for_each(|rank| _ = rank.env("RANKWISE_PORTS", "20000-20001"));
    let reports = all_reports(ranks)?;
    let is_broken = reports.iter().all(|report| report["cause"] == "Disconnected");
    ensure!(is_broken && json!(reports).to_string().contains("by TCP, but not by"), "{reports:?}");
    Ok(())
}
