//! `rankwise status` on each host of a hung job, and for those who don't belong to it.

use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::lab::Lab;
use crate::lab::job::{Job, reports, start_all};
use crate::lab::network::{Family, Network};

const NO_JOB: &str = "you have no job with ranks on this host";
const NOBODY: u32 = 65534;

pub fn hosts(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 3, Family::V4)?;
    let status = |host| {
        let mut command = network.command(host, lab.rankwise());
        command.args(["status", "--json"]);
        command
    };
    let mut ranks = start_all(network.ranks(&[2, 2], "h0", lab.probe(), &["endure"]))?;
    ranks.iter_mut().try_for_each(|rank| rank.report().map(drop))?;
    [0, 1, 2].into_iter().try_for_each(|rank| ranks[rank].proceed())?;

    for host in [0, 1] {
        let job = once(&mut status(host), ["waiting", "waiting", "waiting", "running"])?;
        for (rank, process) in ranks.iter().enumerate() {
            let (shown, host) = (&job["ranks"][rank], format!("h{}", rank / 2));
            ensure!(shown["host"] == host && shown["pid"] == process.id(), "{shown}");
            ensure!(shown["stack"].as_str().is_some_and(|it| it.contains(".rs:")), "{shown}");
        }
    }
    expect_nothing(&status(2).output()?)?;
    other_users(lab, &network)?;

    // With a second job on h1, which h0 knows nothing of.
    let mut lone = Job::start(network.command(1, lab.probe()).arg("endure"))?;
    lone.report()?;
    let counts = [reports(&mut status(0))?.len(), reports(&mut status(1))?.len()];
    ensure!(counts == [1, 2], "the hosts show {counts:?} jobs");
    drop(lone);

    let late = Pid::from_raw(ranks[3].id().try_into()?).context("no pid")?;
    kill_process(late, Signal::STOP)?;
    once(&mut status(0), ["waiting", "waiting", "waiting", "unresponsive"])?;
    once(&mut status(1), ["waiting", "waiting", "waiting", "stopped"])?;
    kill_process(late, Signal::CONT)?;
    ranks[3].proceed()?;
    ranks.into_iter().try_for_each(|mut rank| rank.report().map(drop))?;
    expect_nothing(&status(0).output()?)
}

/// Asks until the only job's ranks have these states.
fn once(status: &mut Command, states: [&str; 4]) -> Result<Value> {
    loop {
        let job: Value = serde_json::from_slice(&status.output()?.stdout)?;
        eprintln!("{job}");
        if (0..4).all(|rank| job["ranks"][rank]["state"] == json!(states[rank])) {
            return Ok(job);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn expect_nothing(output: &Output) -> Result<()> {
    let says_so = String::from_utf8_lossy(&output.stderr).contains(NO_JOB);
    ensure!(output.stdout.is_empty() && says_so && output.status.code() == Some(1), "{output:?}");
    Ok(())
}

/// Another user is told nothing, and can't make up a job either.
fn other_users(lab: &Lab, network: &Network) -> Result<()> {
    const ASK: &str = r#"
import socket
names = {line.split()[-1] for line in open("/proc/net/unix") if "@rankwise-status-" in line}
heard = []
for name in names:
    with socket.socket(socket.AF_UNIX) as it:
        it.connect("\0" + name[1:])
        heard.append(len(it.recv(99)))
print('{"heard": %s}' % sorted(heard))"#;
    const FEIGN: &str = r#"
import socket, sys
it = socket.socket(socket.AF_UNIX)
it.bind("\0rankwise-status-%s-abc-0-1-0" % sys.argv[1])
it.listen()
print("{}", flush=True)
input()"#;
    let as_user = |host, user: u32, script| {
        let mut command = network.command(host, "setpriv");
        command.arg(format!("--reuid={user}")).args(["/usr/bin/python3", "-Ic", script]);
        command
    };
    // A user namespace has only one user.
    if !as_user(0, NOBODY, "").output()?.status.success() {
        eprintln!("skipped: other users, since there is none who can run /usr/bin/python3");
        return Ok(());
    }
    let own = rustix::process::geteuid().as_raw();
    for (user, is_greeted) in [(own, true), (NOBODY, false)] {
        let heard = &reports(&mut as_user(0, user, ASK))?[0]["heard"];
        ensure!(
            (0..2).all(|rank| heard[rank].as_u64().is_some_and(|it| (it > 0) == is_greeted)),
            "user {user} heard {heard}"
        );
    }
    let mut impostor = Job::start(as_user(2, NOBODY, FEIGN).arg(own.to_string()))?;
    impostor.report()?;
    expect_nothing(&network.command(2, lab.rankwise()).arg("status").output()?)
}
