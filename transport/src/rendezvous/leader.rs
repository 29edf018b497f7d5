//! Rank 0's side: reads the log, and publishes the verdicts.

use std::time::{Duration, Instant};

use super::admission::Admission;
use super::attempt::Attempt;
use super::follower::GRACE;
use super::participant::Participant;
use super::record::{Entry, Round, Verdict};
use super::{RendezvousError, Roster};
use crate::net::{deadline_after, time_left};
use crate::store::{Store, StoreError};
use crate::text::numbered;

/// The longest wait between looks at the store, in case a rank died between its entry and the bell.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How often the followers are told who is missing, while that changes.
const OUTLOOK_EVERY: Duration = Duration::from_millis(250);
/// After a conflict, how long to wait for each further rank, so that it hears the cause too.
pub(super) const LATE_WAIT: Duration = Duration::from_secs(5);
/// The same, once there are as many processes as ranks.
const SHORT_LATE_WAIT: Duration = Duration::from_millis(500);

/// Returns `None` if another rank 0 replaced this attempt.
pub(super) fn lead(
    me: &Participant,
    attempt: Attempt,
    store: &dyn Store,
) -> Result<Option<Roster>, RendezvousError> {
    let mut leader = Leader {
        me,
        attempt,
        store,
        admission: Admission::new(me.id, &me.claim, me.rules()),
        log_offset: 0,
        outlook: String::new(),
        next_outlook: deadline_after(OUTLOOK_EVERY),
    };
    leader.form().inspect_err(|error| {
        if let Err(error) = leader.announce(error) {
            log::debug!("cannot tell the other ranks why the rendezvous failed: {error}");
        }
    })
}

struct Leader<'a> {
    me: &'a Participant<'a>,
    attempt: Attempt<'a>,
    /// The whole store, of which the attempt has the job's part.
    store: &'a dyn Store,
    admission: Admission,
    log_offset: usize,
    /// The last that was posted.
    outlook: String,
    next_outlook: Instant,
}

impl Leader<'_> {
    fn form(&mut self) -> Result<Option<Roster>, RendezvousError> {
        let route = self.store.route();
        if !self.gather(Round::Claims, self.me.deadline)? {
            return Ok(None);
        }
        let members = self.admission.members();
        let (listener, offer) = self.me.listen(route, &members)?;
        if !self.publish(Round::Claims, Verdict::Members(members.clone()))? {
            return Ok(None);
        }
        self.admission.enter(0, self.me.id, Entry::Offer(offer));
        if !self.gather(Round::Offers, self.me.deadline.max(deadline_after(GRACE)))? {
            return Ok(None);
        }
        let offers = self.admission.offers();
        // The verdict comes last: after it, whoever serves the store may leave.
        self.attempt.delete_log()?;
        if !self.publish(Round::Offers, Verdict::Offers(offers.clone()))? {
            return Ok(None);
        }
        self.warn_of_other_commands();
        self.me.roster(self.attempt, members, &offers, route, listener).map(Some)
    }

    /// Where nothing tells two jobs apart, this is the only sign that they have mixed.
    fn warn_of_other_commands(&self) {
        let ranks = self.admission.other_commands();
        if self.me.identity.is_bare && self.me.config.token.is_none() && !ranks.is_empty() {
            (self.me.config.warn)(format_args!(
                "the command line of {} is not that of rank 0, so two jobs may have mixed. Give \
                 each job a RANKWISE_JOB of its own",
                numbered("rank", &ranks)
            ));
        }
    }

    fn publish(&self, round: Round, verdict: Verdict) -> Result<bool, StoreError> {
        self.attempt.publish(round, self.admission.arrivals(), &verdict)
    }

    /// Waits for every rank's part of a round. Returns false if the attempt was replaced.
    fn gather(&mut self, round: Round, deadline: Instant) -> Result<bool, RendezvousError> {
        loop {
            if !self.look()? {
                return Ok(false);
            }
            if let Some(fault) = &self.admission.fault {
                return Err(fault.clone());
            }
            if self.admission.missing(round).next().is_none() {
                return Ok(true);
            }
            let left = time_left(deadline);
            let own_timeout = left.is_zero().then_some(self.me.config.timeout);
            if let Some(timeout) = self.admission.out_of_time(round).or(own_timeout) {
                self.me.look_around(self.store);
                return Err(self.admission.timeout_error(round, timeout, &self.me.progress.hints));
            }
            let pause = self.tell(round)?;
            self.attempt.wait_for_bell(self.me.progress.limit(left.min(pause)))?;
        }
    }

    /// Keeps the user and the followers told who is missing. Returns when to do so again.
    fn tell(&mut self, round: Round) -> Result<Duration, StoreError> {
        let progress = &self.me.progress;
        if progress.is_look_due() {
            self.me.look_around(self.store);
        }
        if Instant::now() < self.next_outlook && !progress.is_report_due() {
            return Ok(time_left(self.next_outlook));
        }
        let outlook = self.admission.timeout_error(round, self.me.config.timeout, &progress.hints);
        self.me.report_if_due(&outlook);
        let summary = format!("{outlook} {}", self.admission.refused.len());
        if summary != self.outlook {
            self.attempt.post_outlook(self.admission.refused.clone(), &Verdict::Failed(outlook))?;
            (self.outlook, self.next_outlook) = (summary, deadline_after(OUTLOOK_EVERY));
        }
        Ok(LOOK_EVERY)
    }

    /// Reads what is new in the log. Returns false if the attempt was replaced.
    fn look(&mut self) -> Result<bool, StoreError> {
        for envelope in self.attempt.read_log(&mut self.log_offset)? {
            self.admission.read(envelope);
        }
        self.attempt.is_latest()
    }

    /// Tells everyone who has arrived, and those who arrive soon after.
    fn announce(&mut self, error: &RendezvousError) -> Result<(), StoreError> {
        let shared = match error {
            RendezvousError::Store(StoreError::TooLarge { .. })
            | RendezvousError::BadConfig(_)
            | RendezvousError::Net(_)
            | RendezvousError::System(_) => RendezvousError::RankFailed {
                who: self.me.claim.who.clone(),
                reason: error.to_string(),
            },
            // A store that failed would only use up more time.
            RendezvousError::Store(_) => return Ok(()),
            _ => error.clone(),
        };
        self.admission.fault = Some(shared.clone());
        let verdict = Verdict::Failed(shared);
        let timed_out = matches!(error, RendezvousError::Missing { .. });
        let (mut told, mut until) = (0, Instant::now());
        loop {
            let arrivals = self.admission.arrivals();
            if arrivals.len() > told {
                told = arrivals.len();
                self.attempt.overrule(arrivals, &verdict)?;
                let wait = match self.admission.attendance() {
                    (_, all_ranks) if all_ranks || timed_out => Duration::ZERO,
                    (true, _) => SHORT_LATE_WAIT,
                    (false, _) => LATE_WAIT,
                };
                until = deadline_after(wait).min(self.me.deadline);
            }
            let left = time_left(until);
            if left.is_zero() {
                return Ok(());
            }
            self.attempt.wait_for_bell(left.min(LOOK_EVERY))?;
            if !self.look()? {
                return Ok(());
            }
        }
    }
}
