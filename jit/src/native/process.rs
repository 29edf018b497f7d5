//! Runs a compiler: no shell, a time limit, and its output kept.

use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{Error, Result};

const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// In an error or the log.
const MAX_SHOWN_BYTES: usize = 64 << 10;
/// How often to look for the compiler's end while something else keeps its output open.
const PATIENCE: Duration = Duration::from_millis(20);

/// Returns what the command printed, unless that was too much to keep.
pub(super) fn run(mut command: Command, limit: Duration) -> Result<Option<Vec<u8>>> {
    let (shown, program) = (show(&command), command.get_program().to_owned());
    let refuse = |error| Error::io("run", Path::new(&program), error);
    log::debug!("running {shown}");

    let (reader, writer) = io::pipe().map_err(refuse)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().map_err(refuse)?).stderr(writer);
    // A group of its own lets one signal end the driver, the compiler proper and the linker.
    let mut child = command.process_group(0).spawn().map_err(refuse)?;
    // It holds the pipe's other end.
    drop(command);

    let mut output = Output { reader: Some(reader), bytes: Vec::new(), is_cut: false };
    let status = supervise(&mut child, &mut output, limit).map_err(refuse)?;
    let Output { bytes, is_cut, .. } = output;
    let start = &bytes[..bytes.len().min(MAX_SHOWN_BYTES)];
    let cut = if start.len() < bytes.len() { "\n[the rest is left out]" } else { "" };
    let output = String::from_utf8_lossy(start.trim_ascii_end()).into_owned() + cut;
    match status {
        Some(status) if status.success() => {
            if !output.is_empty() {
                log::debug!("the compiler said: {output}");
            }
            Ok((!is_cut).then_some(bytes))
        }
        Some(status) => Err(Error::Compile { command: shown, status, output }),
        None => Err(Error::Timeout { command: shown, limit, output }),
    }
}

/// The child's status, or nothing if it had to be ended.
fn supervise(
    child: &mut Child,
    output: &mut Output,
    limit: Duration,
) -> io::Result<Option<ExitStatus>> {
    let (start, mut pause) = (Instant::now(), Duration::from_micros(50));
    loop {
        if let Some(status) = child.try_wait()? {
            while !output.is_cut && output.read(Duration::ZERO) {}
            return Ok(Some(status));
        }
        let Some(left) = limit.checked_sub(start.elapsed()) else { break };
        if output.reader.is_some() {
            output.read(left.min(PATIENCE));
        } else {
            thread::sleep(pause);
            pause = (pause * 2).min(PATIENCE);
        }
    }
    // The child has not been reaped, so its id still names its group.
    let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
    let _ = child.kill();
    // Not `wait`: a process that is stuck on a dead file server may never go.
    let killed = Instant::now();
    while child.try_wait()?.is_none() && killed.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(1));
    }
    Ok(None)
}

struct Output {
    /// Gone once every writer has closed it.
    reader: Option<PipeReader>,
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Output {
    /// Whether anything came within `wait`.
    fn read(&mut self, wait: Duration) -> bool {
        let Some(reader) = &mut self.reader else { return false };
        let wait = Timespec::try_from(wait).unwrap_or_default();
        if poll(&mut [PollFd::new(reader, PollFlags::IN)], Some(&wait)).unwrap_or(0) == 0 {
            return false;
        }
        let mut piece = [0; 8192];
        match reader.read(&mut piece) {
            Ok(len @ 1..) => {
                let kept = len.min(MAX_OUTPUT_BYTES - self.bytes.len());
                self.bytes.extend_from_slice(&piece[..kept]);
                self.is_cut |= kept < len;
            }
            _ => self.reader = None,
        }
        self.reader.is_some()
    }
}

fn show(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args()).map(|word| {
        let word = word.to_string_lossy();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_=+,./".contains(letter);
        match shlex::try_quote(&word) {
            Ok(quoted) if !word.chars().all(is_plain) => quoted.into_owned(),
            _ => word.to_string(),
        }
    });
    words.collect::<Vec<_>>().join(" ")
}
