//! This rank's contact point, what it knows of the others', and what it tells its launcher.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use rankwise_transport::contact::{
    self, Answer, ContactPoint, Directory, Key, MAX_CONTACTS, Status,
};
use rankwise_transport::net;
use rankwise_transport::report::{Report, Reporter};

use crate::config::Config;
use crate::error::{Error, Result, system};

/// A frozen rank's kernel takes connections, so this is how long each question to it costs.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

/// Whom to ask about the job.
#[derive(Clone, Debug)]
pub(crate) struct AddressBook {
    key: Key,
    /// This rank's launcher, and whatever it was told to join.
    seeds: Vec<SocketAddr>,
    pub(crate) members: Vec<SocketAddr>,
}

impl AddressBook {
    pub(crate) fn ask(&self, address: SocketAddr, applicant: Option<u64>) -> io::Result<Answer> {
        contact::ask(address, &self.key, applicant, ANSWER_LIMIT)
    }

    /// Asks all at once, and returns the latest news. If nobody answers, the error is
    /// `ConnectionRefused` only if each has said that it is not there or of another job.
    pub(crate) fn survey(&self) -> io::Result<Status> {
        let answers = thread::scope(|scope| {
            let ask = |&address| {
                let ask = move || self.ask(address, None);
                (address, thread::Builder::new().spawn_scoped(scope, ask))
            };
            let asked = Vec::from_iter(self.seeds.iter().chain(&self.members).map(ask));
            Vec::from_iter(asked.into_iter().map(|(address, thread)| {
                (address, thread.and_then(|it| it.join().unwrap_or(Err(ErrorKind::Other.into()))))
            }))
        });
        // A rank that knows nothing has been left out, as this one may have been.
        let statuses = answers.iter().filter_map(|(at, answer)| {
            let status = &answer.as_ref().ok()?.status;
            (*status != Status::Unknown || self.seeds.contains(at)).then_some(status)
        });
        let latest = statuses.max_by_key(|status| match status {
            Status::Unknown => (0, 0),
            Status::Running(directory) => (1, directory.progress),
            Status::Finished => (2, 0),
        });
        latest.cloned().ok_or_else(|| {
            let errors =
                answers.iter().filter_map(|(at, answer)| Some((at, answer.as_ref().err()?)));
            let is_final = errors.clone().all(|(_, error)| contact::is_absent(error));
            let reasons =
                Vec::from_iter(errors.take(3).map(|(at, error)| format!("{at}: {error}")));
            let kind = if is_final { ErrorKind::ConnectionRefused } else { ErrorKind::TimedOut };
            io::Error::new(kind, reasons.join("; "))
        })
    }

    /// Whether the job has gone on without a rank that is in `round`. With it, no rank can be
    /// more than one round further.
    pub(crate) fn has_gone_past(&self, round: u64) -> bool {
        match self.survey() {
            Ok(Status::Running(directory)) => directory.progress > round + 1,
            Ok(Status::Finished) => true,
            Ok(Status::Unknown) | Err(_) => false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Contacts {
    pub(crate) point: ContactPoint,
    pub(crate) book: AddressBook,
    /// What all ranks must agree on.
    pub(crate) settings: String,
    launcher: Option<Reporter>,
}

impl Contacts {
    /// Listens on loopback alone, unless the job is meant to span hosts.
    pub(crate) fn open(config: &Config, settings: String) -> Result<Self> {
        let options = &config.options;
        let no_token = || Error::Usage("a newcomer needs the job's RANKWISE_TOKEN".into());
        let key = Key::new(options.token.as_ref().ok_or_else(no_token)?, options.job.as_deref());
        let invitation = rankwise_settings::launcher::CHANNEL.read().text();
        let launcher = invitation.and_then(|it| Reporter::new(&it).ok());
        let mut seeds = Vec::from_iter(launcher.as_ref().and_then(Reporter::contact));
        for address in &config.join {
            let unknown = |error| Error::Unreachable(format!("{address}: {error}"));
            seeds.extend(address.resolve().map_err(unknown)?);
        }
        let is_open = seeds.iter().any(|it| !it.ip().to_canonical().is_loopback());
        let point =
            ContactPoint::serve(listen(listening_ip(config, is_open), config)?, key.clone())?;
        let seeds = seeds.into_iter().map(|seed| reachable(seed, None)).collect();
        Ok(Self {
            point,
            book: AddressBook { key, seeds, members: Vec::new() },
            settings,
            launcher,
        })
    }

    pub(crate) fn open_to_other_hosts(&mut self, config: &Config) -> Result<()> {
        let wanted = listening_ip(config, true);
        if self.point.address().ip().is_loopback() && !wanted.is_loopback() {
            self.point = ContactPoint::serve(listen(wanted, config)?, self.book.key.clone())?;
        }
        Ok(())
    }

    /// This rank is one of the `members`, and in `round`.
    pub(crate) fn announce(&mut self, members: &[SocketAddr], round: u64) {
        // From all over a large job, so that one host's loss doesn't take them all.
        let spread = members.iter().step_by(members.len().div_ceil(MAX_CONTACTS));
        self.book.members = spread.copied().collect();
        let (contacts, settings) = (self.book.members.clone(), self.settings.clone());
        self.report(Status::Running(Directory { progress: round, contacts, settings }));
    }

    pub(crate) fn advance(&self, round: u64) {
        self.point.publish(|status| {
            if let Status::Running(directory) = status {
                directory.progress = round;
            }
        });
    }

    pub(crate) fn report(&self, status: Status) {
        self.point.publish(|published| published.clone_from(&status));
        self.tell_launcher(&Report::Elastic(status));
    }

    /// The job has been stopped, by this rank if it `is_origin`.
    pub(crate) fn report_stop(&self, is_origin: bool, account: String) {
        self.tell_launcher(&Report::Stopped { is_origin, account });
        self.report(Status::Finished);
    }

    fn tell_launcher(&self, report: &Report) {
        if let Some(Err(error)) = self.launcher.as_ref().map(|it| it.send(report)) {
            log::debug!("cannot report to the launcher: {error}");
        }
    }
}

fn listening_ip(config: &Config, is_open: bool) -> IpAddr {
    match is_open {
        true => config.options.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
        false => Ipv4Addr::LOCALHOST.into(),
    }
}

pub(crate) fn listen(ip: IpAddr, config: &Config) -> Result<TcpListener> {
    net::listen_in(ip, config.options.ports.clone().unwrap_or(0..=0)).map_err(system)
}

/// Where to dial a listener that is `bound` to an address, on the `host` or else on this one.
pub(crate) fn reachable(bound: SocketAddr, host: Option<IpAddr>) -> SocketAddr {
    let host = host.unwrap_or(Ipv4Addr::LOCALHOST.into());
    SocketAddr::new(if bound.ip().is_unspecified() { host } else { bound.ip() }, bound.port())
}
