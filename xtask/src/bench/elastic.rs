//! `rankwise.Elastic`: what a death, a step and a newcomer cost, and a fine-tuning under kills.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rankwise_settings::elastic::JOIN;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::contender::PROFILE;
use super::page::Section;
use super::table::{self, Table, figure, median, medians};
use crate::lab::Need::{self, Backend, Hosts, Model, Peer, Tool};
use crate::lab::job::{Job, last_report, number, reports, start_all};
use crate::lab::network::{Family, Network};
use crate::lab::peers::{FRAMEWORKS, TORCH, TORCHFT};
use crate::lab::{Lab, backend, peer_source};
use crate::shell::root;

/// With `Hosts` there is a sandbox, which torchft's servers can't be reached in.
pub const RECOVERY: &[Need] = &[Peer(TORCH), Backend(PROFILE), Peer(TORCHFT), Hosts];
pub const JOIN_NEEDS: &[Need] = &[Peer(TORCH), Backend(PROFILE), Hosts, Tool("tc", "iproute2")];
pub const FINETUNE: &[Need] =
    &[Peer(TORCH), Backend(PROFILE), Peer(FRAMEWORKS), Model("distilbert/distilgpt2")];

const RANKS: usize = 4;
const TUNED_REPLICA: &[&str] = &["20", "250"];
const TUNED_LIGHTHOUSE: &[&str] =
    &["--heartbeat_timeout_ms=100", "--join_timeout_ms=100", "--quorum_tick_ms=10"];
const STATE_BYTES: f64 = 1e9;
const BITS_PER_SECOND: f64 = 1e9;
/// After each of these steps the oldest process is killed, once the job is whole.
const KILLS: [u64; 3] = [6, 16, 26];
/// The pages that the model learns.
const TEXTS: [&str; 4] = ["architecture.md", "clusters.md", "pytorch.md", "rust.md"];
/// A name in `elastic_step.py`, and its label.
const MODELS: [(&str, &str); 2] = [("mlp", "MLP"), ("transformer", "Transformer")];

fn launcher(lab: &Lab, ranks: usize, replacements: usize) -> Command {
    let mut command = backend::offer(Command::new(lab.rankwise()), PROFILE);
    command.args(["run", "-n", &ranks.to_string(), "--replace", &replacements.to_string(), "--"]);
    command
}

fn greatest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

/// One rank kills itself between its forward and backward pass, and the time runs until the last survivor
/// has finished that step. Under rankwise the survivors also compute the dead rank's samples.
///
/// torchft runs on Gloo. By default its lighthouse waits 5 s for a heartbeat, and a replica that isn't next
/// to the dead one in Gloo's ring waits out Gloo's timeout of 60 s. Tuned, that timeout is 250 ms, and
/// replicas send a heartbeat every 20 ms.
pub fn recovery(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut trials = [const { Vec::new() }; 3];
    for round in 0..rounds {
        for victim in 0..RANKS {
            let (mut command, note) = (launcher(lab, RANKS, 0), tempfile::tempdir()?);
            command.arg(TORCH.program("python")).arg(peer_source("elastic_recovery.py"));
            command.arg(victim.to_string()).arg(note.path().join("death")).arg("rankwise");
            trials[0].push(slowest_survivor(&reports(&mut command)?)?);
        }
        // It may take a minute.
        if round % 3 == 0 {
            trials[1].push(torchft(round % RANKS, &[], &[])?);
        }
        trials[2].push(torchft(round % RANKS, TUNED_LIGHTHOUSE, TUNED_REPLICA)?);
    }
    Ok(recovery_table(&trials).into())
}

/// Each trial is from [`slowest_survivor`].
fn recovery_table(trials: &[Vec<[f64; 2]>; 3]) -> Table {
    let mut table = Table::new("ms", ["Median", "Worst", "Normal step", "Kills"]);
    for (label, trials) in ["rankwise", "torchft, defaults", "torchft, tuned"].iter().zip(trials) {
        let [times, steps] = [0, 1].map(|index| Vec::from_iter(trials.iter().map(|it| it[index])));
        let figures = [median(times.clone()), greatest(times), median(steps)].map(figure);
        table.row(label, figures.into_iter().chain([trials.len().to_string()]));
    }
    table
}

/// The milliseconds of the recovery, and of a usual step.
fn slowest_survivor(reports: &[Value]) -> Result<[f64; 2]> {
    ensure!(reports.len() == RANKS - 1, "{} ranks have survived", reports.len());
    let slowest = |field| {
        anyhow::Ok(greatest(
            reports.iter().map(|it| number(it, field)).collect::<Result<Vec<_>>>()?,
        ))
    };
    Ok([slowest("recovery_ms")?, slowest("step_ms")?])
}

fn torchft(victim: usize, options: &[&str], tuning: &[&str]) -> Result<[f64; 2]> {
    const ADDRESS: &str = "127.0.0.1:29510";
    let mut lighthouse = TORCHFT.command("torchft_lighthouse");
    lighthouse.args(["--bind", ADDRESS, "--min_replicas", &(RANKS - 1).to_string()]);
    let (_lighthouse, note) = (Job::start(lighthouse.args(options))?, tempfile::tempdir()?);
    let mut replicas = start_all((0..RANKS).map(|rank| {
        let mut replica = TORCHFT.command("python");
        replica.arg(peer_source("elastic_recovery.py")).arg(victim.to_string());
        replica.arg(note.path().join("death")).args(["torchft", &format!("http://{ADDRESS}")]);
        replica.args(tuning).env("RANK", rank.to_string());
        replica.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        replica.env("TORCHFT_USE_OTEL", "false");
        replica
    }))?;
    let _victim = replicas.remove(victim);
    slowest_survivor(&replicas.iter_mut().map(Job::report).collect::<Result<Vec<_>>>()?)
}

/// `Elastic` and DDP take turns within one job, and both use a `DataLoader` and PyTorch's fused AdamW.
pub fn step(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut times = Vec::new();
    for (model, _) in MODELS {
        times.extend(medians(rounds, || {
            let mut command = backend::offer(lab.run(2), PROFILE);
            command.arg(TORCH.program("python")).arg(peer_source("elastic_step.py"));
            let report = last_report(command.arg(model))?;
            Ok([number(&report, "ddp_ms")?, number(&report, "elastic_ms")?])
        })?);
    }
    Ok(step_table(&times).into())
}

fn step_table(times: &[f64]) -> Table {
    let table = Table::new("ms a step", ["DDP, rankwise", "`Elastic`"]);
    table.with_rows(&MODELS.map(|model| model.1), times)
}

/// The state is 1 GB of frozen weights, of which the newcomer has none, and a small layer that is
/// trained. A batch sleeps for 100 ms, as if an accelerator had it. Before the transfer every rank copies
/// its state into new memory, which is the members' longest step.
pub fn join(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = Network::new(lab, 3, Family::V4)?;
    network.limit_rate(BITS_PER_SECOND)?;
    let figures = medians(rounds, || join_once(&network))?;
    let share = STATE_BYTES * 8.0 / figures[0] / BITS_PER_SECOND * 100.0;
    let mut table = Table::new("", ["Measured"]);
    table.row("The newcomer's constructor", [format!("{} s", figure(figures[0]))]);
    table.row("1 GB in that time, of the link's rate", [format!("{share:.1}%")]);
    table.row("From its call to the newcomer's first batch", [format!("{} s", figure(figures[1]))]);
    table.row("The members' steps in that time", [format!("{:.0}", figures[2])]);
    table.row("Their step before", [format!("{} ms", figure(figures[3] * 1e3))]);
    table.row("Their longest step", [format!("{} ms", figure(figures[4] * 1e3))]);
    let text = format!("2 members and a newcomer, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}

/// The table's figures but the share, in seconds.
fn join_once(network: &Network) -> Result<[f64; 5]> {
    let (python, script) = (TORCH.program("python"), peer_source("elastic_join.py"));
    let prepare = |command| {
        let mut command = backend::offer(command, PROFILE);
        command.arg(&script).arg(STATE_BYTES.to_string());
        command.envs([("RANKWISE_TOKEN", "bench"), ("OMP_NUM_THREADS", "1")]);
        command
    };
    let mut members =
        start_all(network.ranks(&[1, 1], "h0", &python, &[]).into_iter().map(prepare))?;
    let port = members[0].report()?["port"].as_str().context("no port")?.to_owned();
    let mut newcomer = prepare(network.command(2, &python));
    let newcomer = last_report(newcomer.env(JOIN.name(), format!("h0:{port}")))?;
    let member = members.into_iter().map(Job::finish).collect::<Result<Vec<_>>>()?.concat().pop();
    let member = member.context("no member has reported")?;
    ensure!(member["total"] == newcomer["total"], "the newcomer has another state");

    let (began, entered) = (number(&newcomer, "began")?, number(&newcomer, "entered")?);
    let ends: Vec<f64> = serde_json::from_value(member["ends"].clone())?;
    let (before, after): (Vec<_>, Vec<_>) = ends.windows(2).partition(|step| step[1] < began);
    let lengths = |steps: &[&[f64]]| Vec::from_iter(steps.iter().map(|step| step[1] - step[0]));
    Ok([
        number(&newcomer, "loaded")? - began,
        entered - began,
        after.iter().filter(|step| step[1] < entered).count() as f64,
        median(lengths(&before)),
        greatest(lengths(&after)),
    ])
}

/// Each step's loss, and the steps in which a rank was killed.
type Curve = (BTreeMap<u64, f64>, Vec<u64>);

/// Trains distilgpt2 once on 1 rank, and once on 3 ranks that are killed and replaced.
pub fn finetune(lab: &Lab, _: usize) -> Result<Section> {
    let pages = TEXTS.iter().map(|name| fs::read_to_string(root().join("docs").join(name)));
    fs::write(lab.scratch.join("text"), pages.collect::<Result<String, _>>()?)?;
    let (alone, _) = train(lab, 1, &[])?;
    let (struck, kills) = train(lab, 3, &KILLS)?;
    ensure!(struck.last_key_value().map(|it| it.0) == alone.keys().last(), "the job has not ended");

    let difference = greatest(struck.iter().map(|(step, loss)| (loss - alone[step]).abs()));
    let mut table = Table::new("", ["Ranks killed", "Loss, first 5 steps", "Loss, last 5 steps"]);
    for (label, curve, kills) in [("1 rank", &alone, 0), ("3 ranks", &struck, kills.len())] {
        let losses = Vec::from_iter(curve.values());
        let means = [&losses[..5], &losses[losses.len() - 5..]]
            .map(|five| format!("{:.4}", five.iter().copied().sum::<f64>() / 5.0));
        table.row(label, [kills.to_string()].into_iter().chain(means));
    }
    let text =
        format!("{table}\nAt no step do the two losses differ by more than {difference:.1e}.\n");
    Ok(text.into())
}

fn train(lab: &Lab, ranks: usize, kills: &[u64]) -> Result<Curve> {
    let mut command = launcher(lab, ranks, kills.len());
    command.arg(FRAMEWORKS.program("python")).arg(backend::source().join("examples/finetune.py"));
    command.arg(lab.scratch.join("text")).env("HF_HUB_OFFLINE", "1");
    let mut job = Job::start(command.env("HF_HUB_DISABLE_TELEMETRY", "1"))?;
    let (mut losses, mut killed) = Curve::default();
    while let Some(report) = job.next_report()? {
        let step = number(&report, "step")? as u64;
        losses.insert(step, number(&report, "loss")?);
        if kills.get(killed.len()).is_some_and(|&due| step >= due) && report["ranks"] == ranks {
            // By then it is computing the next step.
            sleep(Duration::from_secs(1));
            let pid = Pid::from_raw(number(&report, "pid")? as i32).context("no pid")?;
            kill_process(pid, Signal::KILL)?;
            killed.push(step + 1);
        }
    }
    job.finish()?;
    Ok((losses, killed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        assert_published("elastic-recovery", recovery_table(&[(); 3].map(|()| vec![[1.0; 2]])));
        assert_published("elastic-step", step_table(&[1.0; 4]));
    }
}
