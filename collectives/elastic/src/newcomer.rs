//! A newcomer's side of an [admission](crate::admission). A rank that was left out is one too.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use rankwise_collectives::ProcessGroup;
use rankwise_transport::contact::{Answer, Invitation, Status};
use rankwise_transport::random_bytes;

use crate::admission;
use crate::config::Config;
use crate::contacts::Contacts;
use crate::error::{Error, Result};
use crate::snapshot::{self, Position};
use crate::state::State;
use crate::transfer;

const PAUSE: Duration = Duration::from_millis(20);
/// How long to apply at one rank before asking all again whether that is still the first.
const TURN: Duration = Duration::from_secs(3);
/// How long everyone must refuse before the job counts as gone.
const REFUSAL_LIMIT: Duration = Duration::from_secs(2);

/// A rank that has a snapshot, and follows the members' steps.
#[derive(Debug)]
pub(crate) struct Newcomer {
    larger: Option<ProcessGroup>,
    pub(crate) invitation: Invitation,
}

impl Newcomer {
    /// Applies until it has loaded a snapshot. `check` may end the wait.
    pub(crate) fn arrive(
        contacts: &mut Contacts,
        config: &Config,
        state: &mut dyn State,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, Position)> {
        let (since, mut problem) = (Instant::now(), String::new());
        while since.elapsed() < config.patience() {
            let (first, invitation) = apply(contacts, config, check)?;
            let arrived = admission::form(first, invitation, &config.options).and_then(|larger| {
                // The members come to it between steps, which may be longer than the timeout.
                larger.set_timeout(config.patience())?;
                let newcomer = Self { larger: Some(larger), invitation };
                let position = newcomer.synchronise(state, Position::default())?;
                Ok((newcomer, position))
            });
            match arrived {
                Err(error) if is_passing(&error) => problem = error.to_string(),
                arrived => return arrived,
            }
            log::info!("could not join: {problem}");
        }
        Err(Error::Unreachable(problem))
    }

    fn larger(&self) -> Result<&ProcessGroup> {
        self.larger.as_ref().ok_or(Error::Outside)
    }

    fn synchronise(&self, state: &mut dyn State, position: Position) -> Result<Position> {
        let mut bytes = snapshot::take(state, position)?;
        match transfer::synchronise(self.larger()?, &mut bytes, self.invitation.members)? {
            true => snapshot::restore(state, &bytes),
            false => Ok(position),
        }
    }

    /// The results of the members' next step, or `None` if they are waiting for this rank.
    pub(crate) fn next_step(&self) -> Result<Option<Vec<u8>>> {
        transfer::send(self.larger()?, &[], 0)?;
        Ok(Some(transfer::receive(self.larger()?, 0)?).filter(|step| !step.is_empty()))
    }

    /// Takes whatever of the members' state still differs, and becomes one of them.
    pub(crate) fn enter(
        mut self,
        config: &Config,
        state: &mut dyn State,
        position: Position,
    ) -> Result<(ProcessGroup, Position)> {
        let position = self.synchronise(state, position)?;
        let group = self.larger.take().ok_or(Error::Outside)?.enter()?;
        group.set_timeout(config.options.timeout)?;
        Ok((group, position))
    }
}

impl Drop for Newcomer {
    fn drop(&mut self) {
        self.larger.iter().for_each(admission::abandon);
    }
}

/// Whether another admission may go better.
pub(crate) fn is_passing(error: &Error) -> bool {
    use rankwise_collectives::Error::Rendezvous;
    use rankwise_collectives::RendezvousError::{SettingsMismatch, VersionMismatch};
    match error {
        Error::Group(Rendezvous(SettingsMismatch { .. } | VersionMismatch { .. })) => false,
        Error::Group(_) | Error::System(_) | Error::Damaged(_) => true,
        _ => false,
    }
}

/// Returns an invitation, and the contact point that gave it.
fn apply(
    contacts: &mut Contacts,
    config: &Config,
    check: &dyn Fn() -> Result<()>,
) -> Result<(SocketAddr, Invitation)> {
    let id = u64::from_le_bytes(random_bytes()?);
    // The wait has a limit only while the job stands still.
    let (mut progress, mut since, mut answered) = (None, Instant::now(), Instant::now());
    let mut problem = "no member has let this rank in".to_owned();
    while since.elapsed() < config.patience() {
        check()?;
        let directory = match contacts.book.survey() {
            Ok(Status::Running(directory)) => Some(directory),
            Ok(Status::Finished) => return Err(Error::Finished),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                if answered.elapsed() > REFUSAL_LIMIT {
                    return Err(Error::Unreachable(error.to_string()));
                }
                thread::sleep(PAUSE);
                continue;
            }
            Err(error) => {
                problem = error.to_string();
                None
            }
            Ok(Status::Unknown) => None,
        };
        if let Some(directory) = directory {
            if directory.settings != contacts.settings {
                let (theirs, ours) = (directory.settings, contacts.settings.clone());
                return Err(Error::Mismatch { other: "the job".into(), theirs, ours });
            }
            if progress < Some(directory.progress) {
                (progress, since) = (Some(directory.progress), Instant::now());
            }
            contacts.book.members = directory.contacts;
            let turn = Instant::now();
            while let Some(&first) = contacts.book.members.first().filter(|_| turn.elapsed() < TURN)
            {
                match contacts.book.ask(first, Some(id)) {
                    Ok(Answer { invitation: Some(invitation), .. }) => {
                        return Ok((first, invitation));
                    }
                    Ok(Answer { status: Status::Running(_), .. }) => thread::sleep(PAUSE),
                    _ => break,
                }
                check()?;
            }
        }
        thread::sleep(PAUSE);
        answered = Instant::now();
    }
    Err(Error::Unreachable(format!("it has stood still for {:.0?}: {problem}", config.patience())))
}
