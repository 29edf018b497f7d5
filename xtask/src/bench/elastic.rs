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

use super::chart::{self, Chart};
use super::contender::PROFILE;
use super::page::{Section, Target};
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
const RECOVERY_CEILING_MS: f64 = 100.0;
const TUNED_REPLICA: &[&str] = &["20", "250"];
const TUNED_LIGHTHOUSE: &[&str] =
    &["--heartbeat_timeout_ms=100", "--join_timeout_ms=100", "--quorum_tick_ms=10"];
const STEP_CEILING: f64 = 1.03;
const STATE_BYTES: f64 = 1e9;
const BITS_PER_SECOND: f64 = 1e9;
const LINK_FLOOR: f64 = 80.0;
/// After each of these steps the oldest process is killed, once the job is whole.
const KILLS: [u64; 3] = [6, 16, 26];
/// The pages that the model learns.
const TEXTS: [&str; 3] = ["collectives.md", "failures.md", "run.md"];

fn launcher(lab: &Lab, ranks: usize, replacements: usize) -> Command {
    let mut command = backend::offer(Command::new(lab.rankwise()), PROFILE);
    command.args(["run", "-n", &ranks.to_string(), "--replace", &replacements.to_string(), "--"]);
    command
}

fn greatest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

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
    let headings = ["Kills", "Median, ms", "At worst, ms", "A step with no fault, ms"];
    let mut table = Table::new("From SIGKILL to the next step's end", headings);
    let column =
        |trials: &[[f64; 2]], index: usize| Vec::from_iter(trials.iter().map(|it| it[index]));
    for (label, trials) in ["rankwise", "torchft, defaults", "torchft, tuned"].iter().zip(&trials) {
        let [times, steps] = [0, 1].map(|index| column(trials, index));
        let figures = [median(times.clone()), greatest(times), median(steps)].map(figure);
        table.row(label, [trials.len().to_string()].into_iter().chain(figures));
    }
    let ours = median(column(&trials[0], 0));
    let target = Target {
        case: "elastic: from a kill to the next step's end, 4 ranks".into(),
        peer: "the clock".into(),
        wanted: format!("under {RECOVERY_CEILING_MS} ms"),
        measured: format!("{} ms", figure(ours)),
        is_met: ours < RECOVERY_CEILING_MS,
    };
    Ok(Section { text: table.to_string(), targets: vec![target], chart: None })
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

pub fn step(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut table = Table::new("ms a step", ["`Elastic`", "DDP on rankwise", "Ratio"]);
    let mut targets = Vec::new();
    for (model, label) in [("mlp", "MLP"), ("transformer", "Transformer")] {
        let figures = medians(rounds, || {
            let mut command = backend::offer(lab.run(2), PROFILE);
            command.arg(TORCH.program("python")).arg(peer_source("elastic_step.py"));
            let report = last_report(command.arg(model))?;
            let (ours, ddp) = (number(&report, "elastic_ms")?, number(&report, "ddp_ms")?);
            Ok([ours, ddp, ours / ddp])
        })?;
        let ratio = format!("{:.3}", figures[2]);
        table.row(label, [figure(figures[0]), figure(figures[1]), ratio.clone()]);
        targets.push(Target {
            case: format!("elastic: a step's time, {label}"),
            peer: "DDP on rankwise".into(),
            wanted: format!("at most {STEP_CEILING} times"),
            measured: ratio,
            is_met: figures[2] <= STEP_CEILING,
        });
    }
    let text = format!("2 ranks, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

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
    let target = Target {
        case: "elastic: a newcomer loads 1 GB, 1 Gbit/s".into(),
        peer: "the link's rate".into(),
        wanted: format!("at least {LINK_FLOOR}%"),
        measured: format!("{share:.1}%"),
        is_met: share >= LINK_FLOOR,
    };
    let text = format!("2 members and a newcomer, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets: vec![target], chart: None })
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
    let chart = Chart { file: "elastic.svg".into(), svg: chart::losses(&alone, &struck, &kills) };
    Ok(Section { text, targets: Vec::new(), chart: Some(chart) })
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
