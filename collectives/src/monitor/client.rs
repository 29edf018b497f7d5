//! Finds this user's jobs on this host, and asks one of their ranks about all.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use rankwise_transport::status::{Address, Connection};

use super::message::GREETING;
use super::report::{JobStatus, RankStatus};
use super::thread::survey_limit;
use crate::health::State;
use crate::schedule::MAX_RANKS;

/// How long the ranks of this host have to take up a question, and one of them to send its answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this long with no greeting, the next rank is tried too.
const TURN: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(2);

/// A job of this user that has ranks on this host, seen from any process, as by `rankwise status`.
#[derive(Clone, Debug)]
pub struct RunningJob {
    name: String,
    /// Those of its ranks on this host.
    addresses: Vec<Address>,
}

impl RunningJob {
    /// Lists them, and contacts none.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut jobs = BTreeMap::<String, Vec<Address>>::new();
        for address in Address::all()?.into_iter().filter(|it| it.size <= MAX_RANKS) {
            jobs.entry(address.job.clone()).or_default().push(address);
        }
        Ok(jobs.into_iter().map(|(name, addresses)| Self { name, addresses }).collect())
    }

    /// What its ranks know as [`Brake::job`](crate::Brake::job).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Asks all its ranks. Those that don't answer delay it by 2 s, plus 8 ms a rank of the job.
    ///
    /// It is `None` if the job has ended on this host, or if another user has only feigned it.
    pub fn status(&self) -> io::Result<Option<JobStatus>> {
        let is_unknown = |it: &RankStatus| it.state == State::Unresponsive;
        let mut job =
            self.ask()?.unwrap_or(JobStatus { command: String::new(), ranks: Vec::new() });
        for address in &self.addresses {
            if job.ranks.get(address.rank).is_none_or(is_unknown)
                && let Ok(Some(connection)) = address.connect()
            {
                add_silent_rank(&mut job, address, &connection);
            }
        }
        Ok(Some(job).filter(|job| !job.ranks.is_empty()))
    }

    /// Asks the first rank that greets. If that fails, as when it is just ending, another is tried.
    fn ask(&self) -> io::Result<Option<JobStatus>> {
        let mut untried = self.addresses.iter().filter_map(|address| {
            let connection = address.connect().ok().flatten()?;
            (!connection.is_stopped()).then_some((connection, address.size))
        });
        let (mut waiting, start) = (Vec::new(), Instant::now());
        let mut next_turn = start;
        while start.elapsed() < PATIENCE {
            if waiting.is_empty() || Instant::now() >= next_turn {
                waiting.extend(untried.next());
                next_turn = Instant::now() + TURN;
            }
            match waiting.iter().position(|(connection, _)| connection.is_readable()) {
                Some(index) => {
                    let (connection, size) = waiting.swap_remove(index);
                    // The others would hold up their ranks' threads.
                    waiting.clear();
                    match converse(&connection, size) {
                        Err(error) if error.kind() != ErrorKind::InvalidData => {}
                        answer => return answer.map(Some),
                    }
                }
                None if waiting.is_empty() => break,
                None => std::thread::sleep(POLL),
            }
        }
        Ok(None)
    }
}

fn converse(rank: &Connection, size: usize) -> io::Result<JobStatus> {
    let invalid = |reason| io::Error::new(ErrorKind::InvalidData, reason);
    let deadline = Instant::now() + survey_limit(size) + PATIENCE;
    if rank.receive(GREETING.len(), deadline)? != GREETING {
        return Err(invalid("it runs another version of rankwise"));
    }
    rank.send(&[], deadline)?;
    let answer = rank.receive(JobStatus::max_bytes(size), deadline)?;
    JobStatus::decode(&answer).ok_or_else(|| invalid("its answer is malformed"))
}

/// Adds what this host's kernel knows of a rank that has not answered.
fn add_silent_rank(job: &mut JobStatus, address: &Address, connection: &Connection) {
    if job.ranks.len() <= address.rank {
        let (host, stack) = Default::default();
        let unknown =
            RankStatus { host, pid: None, state: State::Unresponsive, status: None, stack };
        job.ranks.resize(address.size, unknown);
    }
    let rank = &mut job.ranks[address.rank];
    if rank.pid.is_none() {
        (rank.host, rank.pid) = (rankwise_settings::host::name(), connection.pid());
    }
    if connection.is_stopped() {
        rank.state = State::Stopped;
    }
}
