//! What to change, for each thing that can be wrong.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_collectives::Error;
use rankwise_settings::host::{Crowding, crowding};
use rankwise_transport::rendezvous::RendezvousError;

use super::facts::Facts;
use super::survey::Survey;
use crate::text;

pub const FIX_VARIABLE: &str = "correct that variable, or unset it";
pub const FIX_CONNECTION: &str = "if the rank named above ended, read its own output. If it can't \
    be reached, set RANKWISE_ADDRESS on each host to an address that the others can reach, and \
    behind a firewall set RANKWISE_PORTS to a range that is open";

/// Descriptors that a rank needs besides one for each peer.
const SPARE_DESCRIPTORS: usize = 64;
/// A link is slow if the median one is this many times as fast.
const SLOW_FACTOR: f64 = 3.0;
/// The cipher limits a link if it takes this share of a transfer's time. The kernel needs the rest.
const LIMITING_SHARE: f64 = 0.5;

pub fn for_joining(error: &Error) -> &'static str {
    if error.to_string().contains("RANKWISE_TRANSPORT=fabric") {
        return "supply what is named above, or unset RANKWISE_TRANSPORT";
    }
    let Error::Rendezvous(error) = error else { return FIX_CONNECTION };
    match error {
        RendezvousError::Missing { .. } => {
            "see that those ranks were started, with the same MASTER_ADDR, MASTER_PORT, \
             RANKWISE_JOB and RANKWISE_TOKEN, and that no firewall blocks that port. If they are \
             only slow to start, raise RANKWISE_TIMEOUT"
        }
        RendezvousError::DuplicateRank { .. } => {
            "give every process its own RANK, and every job its own RANKWISE_JOB"
        }
        RendezvousError::SizeMismatch { .. } | RendezvousError::BadRank { .. } => {
            "give every rank the same WORLD_SIZE, and a RANK from 0 to one less than it"
        }
        RendezvousError::SettingsMismatch { .. } => "set the RANKWISE_* variables alike everywhere",
        RendezvousError::VersionMismatch { .. } => "install one release of rankwise on every host",
        RendezvousError::RankFailed { .. } => "follow the advice in that rank's own output",
        RendezvousError::Store(_) => {
            "set MASTER_ADDR to rank 0's host and MASTER_PORT to a port that is free there and \
             open to the others, or RANKWISE_STORE_FILE to a file that all ranks can write"
        }
        RendezvousError::Launch(_) => {
            "set MASTER_ADDR and MASTER_PORT, or start the job with `rankwise run`"
        }
        RendezvousError::Net(_) => {
            "set RANKWISE_ADDRESS to an address of this host and RANKWISE_PORTS to a range with a \
             free port for each rank, or unset them"
        }
        RendezvousError::BadConfig(_) => FIX_VARIABLE,
        _ => FIX_CONNECTION,
    }
}

/// Something that doesn't stop a job, but probably isn't meant.
#[derive(Debug)]
pub struct Warning {
    pub what: String,
    pub fix: String,
}

pub fn warnings(survey: &Survey) -> Vec<Warning> {
    let mut found = Vec::new();
    let mut warn = |what: String, fix: &str| found.push(Warning { what, fix: fix.to_owned() });
    check_ranks(survey, &mut warn);
    check_hosts(survey, &mut warn);
    check_gpus(survey, &mut warn);
    check_fabric(survey, &mut warn);
    check_links(survey, &mut warn);
    check_cipher(survey, &mut warn);
    found
}

fn check_ranks(survey: &Survey, warn: &mut impl FnMut(String, &str)) {
    let Survey { facts, hosts, has_launchers_secret, .. } = survey;
    let ranks_where = |test: &dyn Fn(&Facts) -> bool| {
        let ranks: Vec<usize> = (0..facts.len()).filter(|&rank| test(&facts[rank])).collect();
        (!ranks.is_empty()).then(|| text::numbered("rank", &ranks))
    };

    let names: BTreeSet<&String> = facts.iter().flat_map(|rank| rank.variables.keys()).collect();
    for name in names.into_iter().filter(|name| !rankwise_settings::names().any(|it| it == *name)) {
        let fix = format!("unset it, or use {}", rankwise_settings::nearest(name));
        warn(format!("{name} is set, but rankwise has no such variable"), &fix);
    }
    let is_forced = |rank: &Facts| rank.variables.contains_key("RANKWISE_TRANSPORT");
    if let Some(ranks) = ranks_where(&|rank| rank.has_tcp_neighbour) {
        let fix = if facts.iter().any(is_forced) {
            "unset RANKWISE_TRANSPORT"
        } else {
            "run a host's ranks as one user, in a sandbox that allows memfd_create and Unix sockets"
        };
        warn(format!("TCP is used in place of shared memory on the host of {ranks}"), fix);
    }
    let needed = (facts.len() + SPARE_DESCRIPTORS) as u64;
    if let Some(ranks) = ranks_where(&|rank| rank.descriptor_limit.is_some_and(|n| n < needed)) {
        let fix = format!("raise it with `ulimit -n {}`", (2 * needed).next_power_of_two());
        warn(format!("the descriptor limit of {ranks} is too low to reach every peer"), &fix);
    }
    let has_token = facts[0].variables.contains_key("RANKWISE_TOKEN");
    if hosts.len() > 1 && !has_token && !has_launchers_secret {
        warn(
            "the job has no token, so anyone who reaches its ports could join it, and nothing is \
             encrypted"
                .into(),
            "set RANKWISE_TOKEN to the same long random text on every host",
        );
    }
    if let [Facts { slurm_tasks: Some(tasks @ 2..), .. }] = &facts[..] {
        warn(
            format!("the Slurm job has {tasks} tasks, but this process runs alone"),
            "start it with srun",
        );
    }
}

fn check_hosts(Survey { facts, hosts, .. }: &Survey, warn: &mut impl FnMut(String, &str)) {
    let mut by_name: BTreeMap<&str, usize> = BTreeMap::new();
    for ranks in hosts {
        let name = &facts[ranks[0]].host;
        *by_name.entry(name).or_default() += 1;
        let allowances = Vec::from_iter(ranks.iter().map(|&rank| facts[rank].allowance()));
        if let Some(Crowding { ranks, cores }) = crowding(&allowances) {
            warn(
                format!("{ranks} ranks share {} on {name}", text::count(cores, "core")),
                "start fewer ranks there, or widen their CPU affinity or quota",
            );
        }
    }
    for (name, count) in by_name.into_iter().filter(|&(_, count)| count > 1) {
        warn(
            format!("{count} hosts are called {name}, so errors can't tell them apart"),
            "give each its own name. If they are containers on one machine, put them in one \
             network namespace and they will share memory",
        );
    }
}

fn check_fabric(survey: &Survey, warn: &mut impl FnMut(String, &str)) {
    let hosts = survey.hosts.iter().map(|ranks| &survey.facts[ranks[0]]);
    for Facts { host, fabric, .. } in hosts.filter(|facts| facts.uses_fabric) {
        fabric.problems.iter().for_each(|(what, fix)| warn(format!("on {host}, {what}"), fix));
    }
}

fn check_gpus(Survey { facts, .. }: &Survey, warn: &mut impl FnMut(String, &str)) {
    let mut by_problem: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (rank, facts) in facts.iter().enumerate() {
        facts.gpus.problems.iter().for_each(|it| by_problem.entry(it).or_default().push(rank));
    }
    for (problem, ranks) in by_problem {
        let what = format!("on {}, {problem}", text::numbered("rank", &ranks));
        warn(what, "install that library there, unless the job can do without it");
    }
}

fn check_links(survey: &Survey, warn: &mut impl FnMut(String, &str)) {
    let mut links: Vec<_> = survey.links.iter().filter(|link| link.crosses_hosts).collect();
    links.sort_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second));
    let Some(median) = links.get(links.len() / 2).map(|link| link.bytes_per_second) else { return };
    for link in links.into_iter().filter(|link| link.bytes_per_second * SLOW_FACTOR < median) {
        let percent = 100.0 * link.bytes_per_second / median;
        warn(
            format!("{} has {percent:.0}% of the median link's bandwidth", survey.name_of(link)),
            "check those hosts' cables and load. If they have a faster network, choose it with \
             RANKWISE_ADDRESS",
        );
    }
}

fn check_cipher(survey: &Survey, warn: &mut impl FnMut(String, &str)) {
    if survey.hosts.len() > 1 && survey.facts[0].has_short_token {
        warn(
            "the token is short, and whoever sees the job's traffic can test guesses at it".into(),
            "make RANKWISE_TOKEN with `openssl rand -hex 32`",
        );
    }
    let between_hosts = survey.links.iter().filter(|link| link.crosses_hosts);
    let shares = between_hosts
        .filter_map(|link| Some((link, link.bytes_per_second / survey.cipher_speed(link.ranks)?)));
    let limited = Vec::from_iter(shares.filter(|&(_, share)| share >= LIMITING_SHARE));
    if let Some((link, share)) = limited.iter().max_by(|a, b| a.1.total_cmp(&b.1)) {
        warn(
            format!(
                "the cipher limits {}: from {} it takes {:.0}% of the time",
                text::count(limited.len(), "link"),
                survey.name_of(link),
                100.0 * share.min(1.0)
            ),
            "run several ranks on each host, which share its traffic. On a network that you trust, \
             set RANKWISE_ENCRYPT=0 on all ranks",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::links::Link;

    /// Three hosts with two ranks each, bound to a core each.
    fn healthy() -> Survey {
        let facts = |rank: usize| Facts {
            host: format!("h{}", rank / 2),
            cores: vec![rank % 2],
            variables: [("RANKWISE_TOKEN".into(), String::new())].into(),
            cipher_speed: Some(3e9),
            ..Facts::default()
        };
        let link = |ranks| Link {
            ranks,
            crosses_hosts: true,
            latency_seconds: 1e-5,
            bytes_per_second: 1e9,
        };
        Survey {
            facts: (0..6).map(facts).collect(),
            hosts: vec![vec![0, 1], vec![2, 3], vec![4, 5]],
            transport: String::new(),
            has_launchers_secret: false,
            links: [[0, 2], [0, 4], [2, 4]].map(link).into(),
        }
    }

    #[test]
    fn each_fault_gets_one_warning() {
        assert!(warnings(&healthy()).is_empty());
        type Fault = fn(&mut Survey);
        let faults: [(Fault, &str); 9] = [
            (|s| s.facts[0].has_short_token = true, "the token is short"),
            (
                |s| s.facts[4].cipher_speed = Some(1.25e9),
                "the cipher limits 2 links: from h1 (rank 2) to h2 (rank 4) it takes 80%",
            ),
            (|s| s.facts[3].cores = vec![0], "2 ranks share 1 core on h1"),
            (
                |s| s.facts[4..].iter_mut().for_each(|it| it.core_quota = Some(1)),
                "2 ranks share 1 core on h2",
            ),
            (|s| s.facts[0].variables.clear(), "no token"),
            (|s| s.facts[4].host = "h0".into(), "2 hosts are called h0"),
            (|s| s.facts[1].descriptor_limit = Some(20), "descriptor limit of rank 1"),
            (|s| s.facts[2].has_tcp_neighbour = true, "on the host of rank 2"),
            (|s| s.links[1].bytes_per_second = 1e8, "h0 (rank 0) to h2 (rank 4) has 10%"),
        ];
        for (fault, expected) in faults {
            let mut survey = healthy();
            fault(&mut survey);
            let found = warnings(&survey);
            assert!(matches!(&found[..], [only] if only.what.contains(expected)), "{found:?}");
        }
    }
}
