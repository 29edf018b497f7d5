//! Carries out a plan on real processes, and logs what they do. For use inside a sandbox only.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rankwise_settings::elastic::JOIN;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;

use super::ledger::{Ledger, Step};
use super::plan::{Burst, Fault, Plan, Wait};
use super::tally::Tally;
use crate::lab::Lab;
use crate::lab::network::{Family, Network};
use crate::shell::output;

/// For whatever must happen. TCP may take as long as a partition lasted to notice its end.
const LIMIT: Duration = Duration::from_secs(120);
/// No transfer begins while a member is frozen.
const TRANSFER_LIMIT: Duration = Duration::from_secs(3);
/// Of these, one may have been complete already, and one under way.
const ROUNDS_OF_PROGRESS: u64 = 3;

/// A line from `probe train`.
#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Started { port: u16 },
    Saving,
    Loading,
    Stepped(Step),
    Left,
    Finished { state: u64 },
}

struct Process {
    child: Child,
    host: usize,
    port: Option<u16>,
    is_running: bool,
    /// What it was sent to end it.
    fatal: Option<Signal>,
    has_finished: bool,
    is_frozen: bool,
    thaws_at: Option<Instant>,
}

/// A process's number and a line of its output, or `None` at the end of that.
type Line = (usize, Option<String>);

struct Job<'a> {
    lab: &'a Lab,
    plan: &'a Plan,
    network: Network,
    processes: Vec<Process>,
    lines: (Sender<Line>, Receiver<Line>),
    began: Instant,
    ledger: Ledger,
    tally: Tally,
    /// A member has saved its state, and the job has not grown since.
    is_transferring: bool,
    /// The latest step when the job last lost a process.
    struck_at: Option<u64>,
}

pub fn run(lab: &Lab, plan: &Plan) -> Result<Tally> {
    let Plan { founders, transport, samples, program, .. } = plan;
    eprintln!("{founders:?} ranks over {transport}, with {samples} samples and {program:?}");
    let mut job = Job {
        lab,
        plan,
        network: Network::new(lab, founders.len(), Family::V4)?,
        processes: Vec::new(),
        lines: mpsc::channel(),
        began: Instant::now(),
        ledger: Ledger::default(),
        tally: Tally::default(),
        is_transferring: false,
        struck_at: None,
    };
    let hosts = founders.iter().enumerate().flat_map(|(host, &count)| vec![host; count]);
    for (command, host) in
        job.network.ranks(founders, "h0", lab.probe(), &[]).into_iter().zip(hosts)
    {
        job.start(command, host)?;
    }
    job.settle()?;
    plan.bursts.iter().try_for_each(|burst| job.burst(burst))?;
    job.end()?;
    job.tally.steps = job.ledger.latest();
    // Local steps' results depend on who made them.
    if plan.local_steps.is_none() {
        job.tally.greatest_error = job.ledger.compare(&undisturbed(lab, plan, job.tally.steps)?)?;
    }
    Ok(job.tally)
}

/// The steps of one rank alone.
fn undisturbed(lab: &Lab, plan: &Plan, steps: u64) -> Result<Vec<Step>> {
    let mut alone = lab.run(1);
    alone.arg(lab.probe()).args(["train", &format!("--samples={}", plan.samples)]);
    let lines = output(alone.arg(format!("--steps={steps}")))?;
    let step = |line: &str| serde_json::from_str(&line[line.find('{')?..]).ok();
    Ok(lines.lines().filter_map(step).collect())
}

fn log(began: Instant, news: impl std::fmt::Display) {
    let line = format!("{:7.3} {news}\n", began.elapsed().as_secs_f64());
    eprint!("{line}");
}

fn lines_of(pipe: Option<impl Read>) -> impl Iterator<Item = String> {
    pipe.into_iter().flat_map(|pipe| BufReader::new(pipe).lines().map_while(Result::ok))
}

impl Job<'_> {
    fn start(&mut self, mut command: Command, host: usize) -> Result<()> {
        let Plan { samples, timeout, program, transport, .. } = self.plan;
        command.args(["train", &format!("--samples={samples}")]).args(program);
        command.args(self.plan.local_steps.map(|steps| format!("--local-steps={steps}")));
        command.arg(format!("--timeout-ms={}", timeout.as_millis()));
        command.envs([("RANKWISE_TRANSPORT", *transport), ("RANKWISE_TOKEN", "soak")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // If ours were orphaned with a frozen process in it, the kernel would hang up on all.
        let mut child = command.process_group(0).spawn()?;
        let (number, began, sender) = (self.processes.len(), self.began, self.lines.0.clone());
        log(began, format_args!("[{number}] is pid {} on h{host}", child.id()));
        let (reports, messages) = (child.stdout.take(), child.stderr.take());
        thread::spawn(move || {
            let mut lines = lines_of(reports).map(Some).chain([None]);
            lines.try_for_each(|line| sender.send((number, line)))
        });
        thread::spawn(move || {
            lines_of(messages).for_each(|line| log(began, format_args!("[{number}] {line}")));
        });
        let (port, fatal, has_finished, is_frozen, thaws_at) = Default::default();
        let is_running = true;
        let process =
            Process { child, host, port, is_running, fatal, has_finished, is_frozen, thaws_at };
        self.processes.push(process);
        Ok(())
    }

    fn running(&self) -> impl Iterator<Item = (usize, &Process)> {
        self.processes.iter().enumerate().filter(|(_, it)| it.is_running)
    }

    fn signal(&mut self, number: usize, signal: Signal) -> Result<()> {
        let process = &mut self.processes[number];
        match signal {
            Signal::STOP => process.is_frozen = true,
            Signal::CONT => (process.is_frozen, process.thaws_at) = (false, None),
            _ => process.fatal = Some(signal),
        }
        if process.is_running {
            kill_process(Pid::from_child(&process.child), signal)?;
        }
        Ok(())
    }

    fn burst(&mut self, burst: &Burst) -> Result<()> {
        for (wait, fault) in &burst.faults {
            self.wait(*wait)?;
            self.strike(fault)?;
        }
        self.wait(burst.hold)?;
        log(self.began, format_args!("all come back at step {}", self.ledger.latest()));
        if burst.faults.iter().any(|(_, fault)| matches!(fault, Fault::Cut(_))) {
            self.network.drop_frames(&[])?;
        }
        self.thaw(|it| it.is_frozen && it.thaws_at.is_none())?;
        self.settle()
    }

    fn strike(&mut self, fault: &Fault) -> Result<()> {
        let latest = self.ledger.latest();
        log(self.began, format_args!("{fault:?} at step {latest}"));
        let is_recovering = self.struck_at.is_some_and(|step| latest <= step);
        self.tally.count(fault, is_recovering, self.is_transferring);
        if !matches!(fault, Fault::Join(_) | Fault::Terminate(_)) {
            self.struck_at = Some(latest);
        }
        match *fault {
            Fault::Kill(number) => self.signal(number, Signal::KILL),
            Fault::Terminate(number) => self.signal(number, Signal::TERM),
            Fault::Freeze(number, time) => {
                self.processes[number].thaws_at = time.map(|time| Instant::now() + time);
                self.signal(number, Signal::STOP)
            }
            Fault::Cut(ref hosts) => {
                self.network.split(if hosts.start == 0 { hosts.end } else { hosts.start })
            }
            Fault::Join(host) => {
                let address = |(_, it): (usize, &Process)| match self.plan.founders {
                    [_] => Some(format!("127.0.0.1:{}", it.port?)),
                    _ => Some(format!("h{}:{}", it.host, it.port?)),
                };
                let contacts = Vec::from_iter(self.running().filter_map(address));
                let mut command = self.network.command(host, self.lab.probe());
                command.env(JOIN.name(), contacts.join(","));
                self.start(command, host)
            }
        }
    }

    fn thaw(&mut self, is_due: impl Fn(&Process) -> bool) -> Result<()> {
        let due = Vec::from_iter(self.running().filter(|it| is_due(it.1)).map(|it| it.0));
        due.into_iter().try_for_each(|number| self.signal(number, Signal::CONT))
    }

    fn wait(&mut self, wait: Wait) -> Result<()> {
        match wait {
            Wait::For(time) => self.listen(time, |_| false).map(drop),
            Wait::Transfer(time) => {
                self.listen(TRANSFER_LIMIT, |job| job.is_transferring)?;
                self.wait(Wait::For(time))
            }
            Wait::Progress => {
                let step = self.step_of_progress();
                self.expect("the majority to go on", |job| job.ledger.latest() >= step)
            }
        }
    }

    /// A step that no rank reaches without the others.
    fn step_of_progress(&self) -> u64 {
        self.ledger.latest() + ROUNDS_OF_PROGRESS * self.plan.local_steps.unwrap_or(1)
    }

    /// Waits until exactly the processes that should live are members.
    fn settle(&mut self) -> Result<()> {
        let step = self.step_of_progress();
        self.expect("all to be members", |job| {
            let size = job.running().count();
            job.running().all(|(number, it)| {
                let is_member = |last: &Step| last.step >= step && last.members == Some(size);
                it.fatal.is_none()
                    && !it.is_frozen
                    && job.ledger.last_of(number).is_some_and(is_member)
            })
        })?;
        self.is_transferring = false;
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        for process in self.processes.iter_mut().filter(|it| it.is_running) {
            process.child.stdin.as_mut().context("no input")?.write_all(b"\n")?;
        }
        self.expect("the end", |job| job.running().count() == 0)
    }

    fn expect(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let has_happened = self.listen(LIMIT, is_done)?;
        let place =
            |(number, _)| (number, self.ledger.last_of(number).map(|it| (it.step, it.members)));
        let places = Vec::from_iter(self.running().map(place));
        ensure!(has_happened, "waited {LIMIT:?} for {what}; last steps and sizes: {places:?}");
        Ok(())
    }

    /// Takes the processes' lines for a time, or until it `is_done`, and says which.
    fn listen(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) -> Result<bool> {
        let end = Instant::now() + time;
        while !is_done(self) {
            let now = Instant::now();
            self.thaw(|it| it.thaws_at.is_some_and(|at| at <= now))?;
            let next = self.running().filter_map(|(_, it)| it.thaws_at).fold(end, Instant::min);
            match self.lines.1.recv_timeout(next.saturating_duration_since(now)) {
                Ok((number, Some(line))) => self.handle(number, serde_json::from_str(&line)?)?,
                Ok((number, None)) => self.reap(number)?,
                Err(_) if now >= end => return Ok(false),
                Err(_) => {}
            }
        }
        Ok(true)
    }

    fn handle(&mut self, number: usize, event: Event) -> Result<()> {
        let last = self.ledger.last_of(number).map(|it| it.members);
        if !matches!(&event, Event::Stepped(step) if last == Some(step.members)) {
            let news = match &event {
                Event::Stepped(Step { step, members, .. }) => format!("step {step} of {members:?}"),
                event => format!("{event:?}"),
            };
            log(self.began, format_args!("[{number}] {news}"));
        }
        match event {
            Event::Started { port } => self.processes[number].port = Some(port),
            Event::Saving => self.is_transferring |= last.flatten().is_some(),
            Event::Loading => self.ledger.loaded(number),
            Event::Stepped(step) => {
                self.is_transferring &= last.flatten().is_none_or(|it| Some(it) >= step.members);
                self.tally.replayed += u64::from(step.members.is_none());
                self.ledger.stepped(number, step)?;
            }
            Event::Left => {}
            Event::Finished { state } => {
                self.processes[number].has_finished = true;
                self.ledger.finished(number, state)?;
            }
        }
        Ok(())
    }

    fn reap(&mut self, number: usize) -> Result<()> {
        let process = &mut self.processes[number];
        let status = process.child.wait()?;
        process.is_running = false;
        log(self.began, format_args!("[{number}] {status}"));
        let is_right = match process.fatal {
            // SIGTERM kills a process that has only just started.
            Some(signal) => status.success() || status.signal() == Some(signal.as_raw()),
            None => status.success() && process.has_finished,
        };
        ensure!(is_right, "process {number} has ended: {status}");
        Ok(())
    }
}
