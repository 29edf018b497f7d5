//! Many ranks on one host, within the usual limit on descriptors.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::lab::job::{number, reports};

const RANKS: usize = 256;
/// A rank's control links and all-reduce partners grow with the logarithm of the size. Connecting
/// every pair would take 255 sockets a rank for each kind of channel.
const MEAN_SOCKETS_LIMIT: f64 = 64.0;

pub fn shared_memory(lab: &Lab) -> Result<()> {
    all_reduce(lab, "auto", RANKS - 1)
}

pub fn tcp(lab: &Lab) -> Result<()> {
    all_reduce(lab, "tcp", 0)
}

fn all_reduce(lab: &Lab, transport: &str, sharing: usize) -> Result<()> {
    let launcher = lab.run(RANKS);
    let mut limited = Command::new("sh");
    // This lowers the hard limit too, so that nothing can raise it again.
    limited.args(["-c", r#"ulimit -n 1024 && exec "$@""#, "sh"]);
    limited.arg(launcher.get_program()).args(launcher.get_args()).arg(lab.probe()).arg("scale");
    let found = reports(limited.env("RANKWISE_TRANSPORT", transport))?;
    ensure!(found.len() == RANKS, "{} ranks reported", found.len());
    ensure!(found.iter().all(|report| report["sharing"] == sharing), "the transport is another");

    let mean = |field| {
        let total = found.iter().map(|report| number(report, field)).sum::<Result<f64>>();
        total.map(|total| total / RANKS as f64)
    };
    let (formed, reduced, sent) = (mean("formed")?, mean("reduced")?, mean("sent")?);
    eprintln!(
        "sockets a rank: {formed} when formed, {reduced} after all-reduce, {sent} after send"
    );
    ensure!(formed.max(reduced) < MEAN_SOCKETS_LIMIT, "connections were made that nothing used");
    ensure!(sharing > 0 || sent > reduced, "a first message to a new peer made no connection");
    Ok(())
}
