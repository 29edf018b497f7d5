//! Just enough of PMI-1, a protocol of `cmd=name key=value` lines, to pass one value around.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use crate::net::Timed;

const KEY: &str = "rankwise-store";
const LINE_LIMIT: u64 = 8 << 10;

/// `socket` may be of any family, since it is only read and written.
pub(super) fn broadcast(
    socket: &TcpStream,
    text: Option<String>,
    deadline: Instant,
) -> io::Result<String> {
    let mut launcher = Session(BufReader::new(Timed(socket, deadline)));
    launcher.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
    let space = field(&launcher.ask("get_my_kvsname", "my_kvsname")?, "kvsname")?;
    if let Some(text) = text {
        launcher.ask(&format!("put kvsname={space} key={KEY} value={text}"), "put_result")?;
    }
    launcher.ask("barrier_in", "barrier_out")?;
    let reply = launcher.ask(&format!("get kvsname={space} key={KEY}"), "get_result")?;
    // Without this the launcher takes even a clean exit for a crash, and kills the other ranks.
    launcher.ask("finalize", "finalize_ack")?;
    field(&reply, "value")
}

struct Session<'a>(BufReader<Timed<'a>>);

impl Session<'_> {
    fn ask(&mut self, request: &str, expected: &str) -> io::Result<String> {
        self.0.get_mut().write_all(format!("cmd={request}\n").as_bytes())?;
        let mut reply = String::new();
        self.0.by_ref().take(LINE_LIMIT).read_line(&mut reply)?;
        let refused = field(&reply, "rc").is_ok_and(|code| code != "0");
        if refused || !reply.ends_with('\n') || field(&reply, "cmd")? != expected {
            let reason = format!("the launcher answered {request:?} with {reply:?}");
            return Err(io::Error::other(reason));
        }
        Ok(reply)
    }
}

fn field(line: &str, name: &str) -> io::Result<String> {
    let mut fields = line.split_whitespace().filter_map(|field| field.split_once('='));
    let value = fields.find(|&(key, _)| key == name).map(|(_, value)| value.to_owned());
    value.ok_or_else(|| io::Error::other(format!("the launcher's answer {line:?} has no {name}")))
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::net::deadline_after;

    const OPENING: &str = "cmd=response_to_init pmi_version=1 rc=0\ncmd=my_kvsname kvsname=kvs_7\n";

    /// Runs against a launcher that gives `answers`, and returns what it was sent too.
    fn converse(text: Option<&str>, answers: &str) -> (io::Result<String>, String) {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(format!("{OPENING}{answers}").as_bytes()).unwrap();
        let deadline = deadline_after(Duration::from_millis(20));
        let outcome = broadcast(&OwnedFd::from(ours).into(), text.map(str::to_owned), deadline);
        (outcome, io::read_to_string(launcher).unwrap())
    }

    #[test]
    fn rank_0_puts_before_the_barrier_and_finalizes() {
        let answers = "cmd=put_result rc=0\ncmd=barrier_out\n\
                       cmd=get_result rc=0 msg=success value=a,::1\ncmd=finalize_ack\n";
        let (outcome, sent) = converse(Some("a,::1"), answers);
        assert_eq!(outcome.unwrap(), "a,::1");
        let ending = "cmd=put kvsname=kvs_7 key=rankwise-store value=a,::1\ncmd=barrier_in\n\
                      cmd=get kvsname=kvs_7 key=rankwise-store\ncmd=finalize\n";
        assert!(sent.ends_with(ending), "{sent}");
    }

    #[test]
    fn a_refusal_is_quoted_and_silence_times_out() {
        let (refused, _) = converse(None, "cmd=barrier_out\ncmd=get_result rc=-1 msg=no_key\n");
        assert!(refused.unwrap_err().to_string().contains("msg=no_key"));
        assert_eq!(converse(None, "").0.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
