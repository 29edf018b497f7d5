//! Running programs that report in lines of JSON.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// How long a launcher that was told to stop has to stop its ranks.
const STOP_LIMIT: Duration = Duration::from_secs(3);

/// A running program, which is stopped when dropped. All that it prints goes to standard error.
#[derive(Debug)]
pub struct Job {
    child: Child,
    output: BufReader<ChildStdout>,
    shown: String,
}

impl Job {
    pub fn start(command: &mut Command) -> Result<Self> {
        let shown = format!("{command:?}");
        eprintln!("$ {shown}");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start {shown}"))?;
        let output = BufReader::new(child.stdout.take().context("no output")?);
        Ok(Self { child, output, shown })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for its next report.
    pub fn report(&mut self) -> Result<Value> {
        self.next_report()?.with_context(|| format!("{} ended without a report", self.shown))
    }

    /// The same, or `None` at its end.
    pub fn next_report(&mut self) -> Result<Option<Value>> {
        for line in self.output.by_ref().split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            eprintln!("{line}");
            // A launcher may have put a label in front.
            if let Some(Ok(report)) = line.find('{').map(|at| serde_json::from_str(&line[at..])) {
                return Ok(Some(report));
            }
        }
        Ok(None)
    }

    /// Lets a program that waits for a line of input go on.
    pub fn proceed(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("no input")?.write_all(b"\n")?)
    }

    /// Waits for it to succeed, and returns its remaining reports.
    pub fn finish(mut self) -> Result<Vec<Value>> {
        let reports =
            std::iter::from_fn(|| self.next_report().transpose()).collect::<Result<_>>()?;
        let status = self.child.wait()?;
        ensure!(status.success(), "{} failed ({status})", self.shown);
        Ok(reports)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _it_may_have_ended = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _it_is_killed_anyway = wait(&mut self.child, STOP_LIMIT);
        }
    }
}

/// Waits for `child`, and kills it after `limit`.
pub fn wait(child: &mut Child, limit: Duration) -> Result<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(50));
    }
    child.kill()?;
    child.wait()?;
    bail!("still running after {limit:?}")
}

/// Runs one program to its end, and returns its reports.
pub fn reports(command: &mut Command) -> Result<Vec<Value>> {
    Job::start(command)?.finish()
}

/// The last of them.
pub fn last_report(command: &mut Command) -> Result<Value> {
    reports(command)?.pop().context("the program reported nothing")
}

pub fn start_all(commands: impl IntoIterator<Item = Command>) -> Result<Vec<Job>> {
    commands.into_iter().map(|mut command| Job::start(&mut command)).collect()
}

/// Runs programs side by side to their ends, and returns all their reports.
pub fn all_reports(commands: impl IntoIterator<Item = Command>) -> Result<Vec<Value>> {
    let reports = start_all(commands)?.into_iter().map(Job::finish);
    Ok(reports.collect::<Result<Vec<_>>>()?.concat())
}

/// A number that a report must have.
pub fn number(report: &Value, field: &str) -> Result<f64> {
    report[field].as_f64().with_context(|| format!("no number {field:?} in {report}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(text: &str) -> Result<Vec<Value>> {
        reports(Command::new("sh").args(["-c", text]))
    }

    #[test]
    fn reports_are_found_among_other_lines_and_behind_labels() {
        let found = script(r#"echo '{oops'; echo '[1] {"rank": 1}'; echo done"#).unwrap();
        assert_eq!(found, [serde_json::json!({"rank": 1})]);
    }

    #[test]
    fn reports_do_not_excuse_a_failure() {
        assert!(script("echo {}; exit 3").unwrap_err().to_string().contains("exit status: 3"));
    }

    #[test]
    fn a_program_is_killed_at_its_limit() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        assert!(wait(&mut child, Duration::from_millis(1)).is_err());
        assert!(child.try_wait().unwrap().is_some());
    }
}
