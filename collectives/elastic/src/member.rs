//! A rank's group, and how another takes its place.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rankwise_collectives::store::StoreServer;
use rankwise_collectives::{Call, Cause, Claim, Error as GroupError, ProcessGroup, warn};
use rankwise_transport::contact::Invitation;
use rankwise_transport::random_bytes;

use crate::admission::{self, Admission, Readiness};
use crate::config::Config;
use crate::contacts::{Contacts, listen};
use crate::error::{Error, Result, system};
use crate::header::{Header, Offer};
use crate::rounds::Rounds;
use crate::state::State;
use crate::{notice, snapshot, transfer};

/// A small state arrives within this time, so the members wait, and its newcomers miss no step.
const SNAPSHOT_WAIT: Duration = Duration::from_secs(1);
const SMALL_STATE_BYTES: usize = 64 << 20;
/// How long to wait for a rank that has already had its deadline.
const LAST_CHANCE: Duration = Duration::from_secs(2);
/// How often a rank that has no majority asks whether the job has gone on elsewhere.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// So many failures in one round that lose no rank would only repeat.
const MAX_FRUITLESS: u32 = 5;

/// What a member's calls work on.
pub(crate) struct Context<'a> {
    pub(crate) config: &'a Config,
    pub(crate) contacts: &'a mut Contacts,
    pub(crate) rounds: &'a mut Rounds,
}

/// Dropping it leaves the group, at once unless it [is done](Self::is_done).
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) group: Arc<ProcessGroup>,
    /// It has no round under way, so it can close the group in good order.
    pub(crate) is_done: bool,
    /// Rank 0's contact point.
    first: Option<SocketAddr>,
    admission: Option<Admission>,
    /// On rank 0, the store of the admission that it has offered, and the applicants that it is for.
    offered: Option<(StoreServer, Vec<u64>)>,
    /// The results of the last step and of the rounds after it, if newcomers need them.
    results: Vec<u8>,
    /// The last call on the group that was this crate's.
    last_call: Option<Call>,
    /// Newcomers can't follow this program's steps: it calls the group itself, or one has failed at it.
    skips_steps: bool,
    /// A round, and how often it has failed without losing a rank.
    fruitless: (u64, u32),
}

impl Member {
    pub(crate) fn new(group: Arc<ProcessGroup>) -> Self {
        let (first, admission, offered, results, last_call, skips_steps, fruitless) =
            Default::default();
        Self {
            group,
            is_done: false,
            first,
            admission,
            offered,
            results,
            last_call,
            skips_steps,
            fruitless,
        }
    }

    /// The first thing that a new group does.
    pub(crate) fn settle(&mut self, it: &mut Context<'_>) -> Result<()> {
        if self.group.hosts().len() > 1 {
            it.contacts.open_to_other_hosts(it.config)?;
        }
        let contacts = it.rounds.settle(&self.group, it.contacts.point.address())?;
        it.contacts.announce(&contacts, it.rounds.position.round);
        (self.first, self.last_call) = (contacts.first().copied(), self.group.history().pop());
        Ok(())
    }

    pub(crate) fn begin_round(&mut self) {
        self.skips_steps |= self.last_call != self.group.history().pop();
    }

    pub(crate) fn end_round(&mut self, it: &Context<'_>) {
        self.last_call = self.group.history().pop();
        it.contacts.advance(it.rounds.position.round);
        if self.admission.as_ref().is_some_and(Admission::wants_results) {
            it.rounds.save(&mut self.results);
        }
    }

    /// What this rank says at a step's start. Rank 0 offers to admit whoever has applied.
    pub(crate) fn header(&mut self, it: &Context<'_>) -> Header {
        let is_free = self.group.rank() == 0 && self.admission.is_none();
        let applicants = if is_free { it.contacts.point.applicants() } else { Vec::new() };
        let offer = (!applicants.is_empty()).then(|| {
            let listener = listen(it.contacts.point.address().ip(), it.config)?;
            let store = StoreServer::serve(listener).map_err(system)?;
            let (port, name) = (store.local_addr().port(), u64::from_le_bytes(random_bytes()?));
            let offer = Offer { newcomers: applicants.len(), port, name };
            self.offered = Some((store, applicants));
            Ok(offer)
        });
        let complain = |error: &Error| log::warn!("cannot let newcomers in: {error}");
        let offer = offer.and_then(|it: Result<_>| it.inspect_err(complain).ok());
        Header { offer: offer.unwrap_or_default(), ..Header::going_on() }
    }

    /// Begins the admission that a step's header has offered, if any.
    pub(crate) fn accept(
        &mut self,
        it: &Context<'_>,
        Offer { newcomers, port, name }: Offer,
    ) -> Result<()> {
        let Some(first) = self.first.filter(|_| newcomers > 0) else { return Ok(()) };
        let members = self.group.size();
        let invite = |rank| Invitation { name, port, rank, members, size: members + newcomers };
        if let Some((_, applicants)) = &self.offered {
            it.contacts.point.invite(applicants.iter().copied().zip((members..).map(invite)));
        }
        let options = it.config.options.clone();
        self.admission = Some(Admission::start(first, invite(self.group.rank()), options)?);
        Ok(())
    }

    /// Between steps, takes an admission as far as all members are ready to.
    pub(crate) fn admit(&mut self, it: &mut Context<'_>, state: &mut dyn State) -> Result<()> {
        let mut wait = Duration::ZERO;
        while let Some(admission) = &mut self.admission {
            let readiness = admission.readiness(wait);
            // Local steps can't be followed, as their gradients are each rank's own.
            if self.skips_steps || it.config.local_steps.is_some() {
                admission.skip_steps();
            }
            if !self.results.is_empty() {
                admission.pass_on(std::mem::take(&mut self.results));
            }
            let [is_pending, has_failed] =
                [Readiness::Pending, Readiness::Failed].map(|it| it == readiness);
            let all =
                Header { is_pending, has_failed, ..Header::going_on() }.exchange(&self.group)?;
            if all.has_failed {
                self.skips_steps |= admission.has_replayed();
                self.cancel_admission();
            } else if all.is_pending {
                break;
            } else if admission.has_snapshot() {
                return self.grow(it, state);
            } else {
                let snapshot = snapshot::take(state, it.rounds.position)?;
                if snapshot.len() <= SMALL_STATE_BYTES {
                    wait = SNAPSHOT_WAIT.min(it.config.options.timeout / 4);
                }
                admission.pass_on(snapshot);
            }
        }
        Ok(())
    }

    fn cancel_admission(&mut self) {
        (self.admission, self.offered, self.results) = Default::default();
    }

    fn grow(&mut self, it: &mut Context<'_>, state: &mut dyn State) -> Result<()> {
        let members = self.group.size();
        let mut larger = self.admission.take().and_then(|admission| admission.finish(it.config));
        if let Some(group) = &larger {
            let mut snapshot = snapshot::take(state, it.rounds.position)?;
            if transfer::synchronise(group, &mut snapshot, members).is_err() {
                larger.take().iter().for_each(admission::abandon);
            }
        }
        // The step has not begun, so the newcomers can have their part of it.
        it.rounds.share = None;
        self.replace_group(it, larger, Duration::MAX)?;
        self.settle(it)?;
        if self.group.size() > members {
            self.tell(it, &format!("{} joined", self.group.size() - members));
        }
        Ok(())
    }

    /// Goes on without the ranks that have said that they leave.
    pub(crate) fn let_go(&mut self, it: &mut Context<'_>) -> Result<()> {
        let members = self.group.size();
        self.replace_group(it, None, Duration::MAX)?;
        self.settle(it)?;
        self.tell(it, &format!("{} left", members.saturating_sub(self.group.size())));
        Ok(())
    }

    /// The claim for which a watch has stopped the job, or for which this now does for a debugger.
    pub(crate) fn stop(&self) -> Option<Claim> {
        let brake = self.group.brake();
        brake.verdict().or_else(|| {
            // Any watch's finding goes first.
            let claim = Claim::new([u64::MAX, 0], brake.reason_to_end()?, String::new());
            brake.stop(claim.clone()).or(Some(claim))
        })
    }

    /// Goes on with the survivors, unless `error` is none that another group would cure.
    /// [`Error::Outside`] means that they have gone on without this rank.
    pub(crate) fn recover(&mut self, it: &mut Context<'_>, mut error: Error) -> Result<()> {
        loop {
            it.config.check_interrupt()?;
            let failure = if let Error::Group(error) = &error { error.failure() } else { None };
            let patience = match failure.map(|failure| failure.cause()) {
                None | Some(Cause::Mismatch | Cause::NotFinite) => return Err(error),
                // Whoever took over the samples would be stopped too.
                Some(_) if self.stop().is_some() => return Err(error),
                Some(Cause::Late) => LAST_CHANCE,
                Some(_) => Duration::MAX,
            };
            let _all_repeat_the_error = it.rounds.gradients.reset();
            let (members, round) = (self.group.size(), it.rounds.position.round);
            self.replace_group(it, None, patience)?;
            if self.group.size() == members {
                self.fruitless =
                    (round, if self.fruitless.0 == round { self.fruitless.1 + 1 } else { 1 });
                if self.fruitless.1 == MAX_FRUITLESS {
                    return Err(error);
                }
            }
            let settled = self.settle(it);
            self.tell(it, &error.to_string());
            match settled {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
    }

    fn tell(&self, it: &Context<'_>, news: &str) {
        if self.group.rank() == 0 {
            let (step, size) = (it.rounds.position.step, self.group.size());
            let ranks = if size == 1 { "rank" } else { "ranks" };
            warn(format_args!("step {step} goes on with {size} {ranks}: {news}"));
        }
    }

    /// Waits up to `patience` and the timeout for members that are alive, and for a majority as
    /// long as the job may go on.
    fn replace_group(
        &mut self,
        it: &Context<'_>,
        mut larger: Option<ProcessGroup>,
        patience: Duration,
    ) -> Result<()> {
        self.cancel_admission();
        let (book, position) = (&it.contacts.book, it.rounds.position);
        let (patience, since) = (patience.min(it.config.options.timeout), Instant::now());
        let _until_decided = watch(&self.group, it)?;
        let mut has_warned = false;
        let next = loop {
            let decided = match larger.take() {
                Some(larger) => self.group.grow(larger, patience),
                None => self.group.shrink(patience),
            };
            let error = match decided {
                Ok(next) => break next,
                Err(GroupError::Excluded { .. }) => return Err(Error::Outside),
                Err(error) => error,
            };
            it.config.check_interrupt()?;
            if book.has_gone_past(position.round) {
                return Err(Error::Outside);
            } else if notice::is_given() {
                return Err(Error::Left(position.step));
            } else if !matches!(error, GroupError::NoMajority { .. })
                || since.elapsed() > it.config.patience()
            {
                return Err(error.into());
            } else if !std::mem::replace(&mut has_warned, true) {
                let (step, limit) = (position.step, it.config.patience());
                warn(format_args!(
                    "step {step} waits up to {limit:.0?} for ranks to come back or die: {error}"
                ));
            }
        };
        // A group's end looks like the death of all its ranks to one that was cut off meanwhile.
        if 2 * next.size() <= self.group.size() && book.has_gone_past(position.round) {
            admission::abandon(&next);
            return Err(Error::Outside);
        }
        let _has_been_replaced = std::mem::replace(&mut self.group, Arc::new(next)).close_shared();
        Ok(())
    }
}

/// Until the result is dropped, ends the group's wait for members once that is of no use.
fn watch(group: &Arc<ProcessGroup>, it: &Context<'_>) -> Result<mpsc::Sender<()>> {
    let (group, book, round) =
        (Arc::downgrade(group), it.contacts.book.clone(), it.rounds.position.round);
    let (sender, decided) = mpsc::channel();
    thread::Builder::new().name("rankwise-watch".into()).spawn(move || {
        while decided.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
            if book.has_gone_past(round) {
                group.upgrade().inspect(|group| group.abort("the job has gone on"));
            }
        }
    })?;
    Ok(sender)
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.is_done {
            self.group.abort("it has left the job");
        }
        let _the_others_see_to_it = self.group.close_shared();
    }
}
