//! The doctor's output.

use std::io::{self, Write};

use rankwise_transport::cipher::PROTOCOL;
use rankwise_transport::launch::Launch;

use super::advice::Warning;
use super::facts::Facts;
use super::survey::Survey;
use crate::text;

fn field(out: &mut impl Write, name: &str, value: impl std::fmt::Display) -> io::Result<()> {
    writeln!(out, "  {name:<12} {value}")
}

pub fn detected(out: &mut impl Write, launch: Option<&Launch>, facts: &Facts) -> io::Result<()> {
    writeln!(out, "rankwise {} on {}", env!("CARGO_PKG_VERSION"), facts.host)?;
    match launch {
        Some(launch) => {
            let ranks = text::count(launch.size, "rank");
            field(out, "launcher", format!("{}, with {ranks}", launch.launcher))?;
            match facts.variables.get("RANKWISE_STORE_FILE") {
                Some(path) => field(out, "store", format!("the file {path}"))?,
                None => field(out, "store", &launch.store)?,
            }
        }
        None => field(out, "launcher", "none, so a group of one; -n 2 tries two local ranks")?,
    }
    let quota = facts.core_quota.map(|quota| format!(", with a quota of {quota}"));
    field(out, "cores", format!("{}{}", facts.cores.len(), quota.unwrap_or_default()))?;
    field(
        out,
        "descriptors",
        facts.descriptor_limit.map_or("unlimited".into(), |n| n.to_string()),
    )?;
    facts.gpus.lines.iter().try_for_each(|(name, text)| field(out, name, text))?;
    facts.fabric.lines.iter().try_for_each(|(name, text)| field(out, name, text))?;
    for (name, value) in &facts.variables {
        field(out, "variable", format!("{name}={value}"))?;
    }
    if cfg!(debug_assertions) {
        field(out, "build", "debug, so timings are slower than they should be")?;
    }
    Ok(())
}

pub fn surveyed(out: &mut impl Write, survey: &Survey) -> io::Result<()> {
    let Survey { facts, hosts, transport, links, .. } = survey;
    let (ranks, host_count) = (text::count(facts.len(), "rank"), text::count(hosts.len(), "host"));
    writeln!(out, "\nThe group formed: {ranks} on {host_count}")?;
    field(out, "transport", transport)?;
    match survey.cipher_speed(0..facts.len()) {
        Some(speed) => field(
            out,
            "encryption",
            format!("{PROTOCOL} over TCP, {:.2} GB/s a core", speed / 1e9),
        )?,
        None => field(out, "encryption", "none")?,
    }
    for ranks in hosts {
        let Facts { host, address, .. } = &facts[ranks[0]];
        let at = address.map(|address| format!(" at {}", address.ip())).unwrap_or_default();
        field(out, "host", format!("{host}{at}: {}", text::numbered("rank", ranks)))?;
    }

    if !links.is_empty() {
        writeln!(out, "\n  {:>12} {:>13}   link", "latency", "bandwidth")?;
    }
    for link in links {
        let (micros, gigabytes) = (link.latency_seconds * 1e6, link.bytes_per_second / 1e9);
        writeln!(out, "  {micros:>9.1} us {gigabytes:>8.3} GB/s   {}", survey.name_of(link))?;
    }
    Ok(())
}

pub fn warnings(out: &mut impl Write, warnings: &[Warning]) -> io::Result<()> {
    for Warning { what, fix } in warnings {
        writeln!(out, "\nwarning: {what}\n  fix: {fix}")?;
    }
    match warnings.len() {
        0 => writeln!(out, "\nNothing to change."),
        count => writeln!(out, "\nThe job works, with {}.", text::count(count, "warning")),
    }
}
