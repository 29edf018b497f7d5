//! One rank's part in a rendezvous, whether it leads or follows.

use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use hmac_sha256::{HMAC, Hash};
use rankwise_wire::Encoder;

use super::address;
use super::admission::Rules;
use super::attempt::Attempt;
use super::progress::Progress;
use super::record::{Claim, Id, Offer};
use super::waiters::Waiter;
use super::{Claimant, Config, MAX_FIELD_BYTES, MAX_RANKS, Member, RendezvousError, Roster};
use crate::launch::{Identity, Launch};
use crate::net::{Users, deadline_after, own_user};
use crate::store::{Route, Store};
use crate::sys::beacon::Beacon;
use crate::sys::host;
use crate::text::numbered;

/// How long a rank that is out of range tries to tell the others, before it reports the error.
const NOTICE_TIME: Duration = Duration::from_secs(1);

pub(super) struct Participant<'a> {
    pub(super) id: Id,
    pub(super) claim: Claim,
    pub(super) config: &'a Config,
    pub(super) deadline: Instant,
    pub(super) identity: Identity,
    /// By any launcher, with or without a token.
    is_launched_on_one_host: bool,
    pub(super) progress: Progress<'a>,
    /// What the launcher passed on.
    launchers_secret: OnceCell<String>,
    _beacon: Beacon,
}

impl<'a> Participant<'a> {
    pub(super) fn new(
        rank: usize,
        size: usize,
        config: &'a Config,
        launch: Option<&Launch>,
    ) -> Result<Self, RendezvousError> {
        check(size, config).map_err(RendezvousError::BadConfig)?;
        thread_local!(static THREAD_KEY: RandomState = RandomState::new());
        let pid = std::process::id();
        let mut identity = Identity::of(launch, size);
        if config.job.is_some() {
            (identity.name, identity.is_bare) = (config.job.clone(), false);
        }
        let beacon = Beacon::new()
            .map_err(|error| RendezvousError::System(format!("cannot open a socket: {error}")))?;
        let claim = Claim {
            who: Box::new(Claimant { rank, host_name: rankwise_settings::host::name(), pid }),
            size,
            host_identity: host::host_identity(),
            beacon: beacon.id,
            user: own_user(),
            // A launcher that names a job may have gathered it from several allocations.
            marks: if identity.name.is_some() { Vec::new() } else { identity.marks.clone() },
            command: if identity.is_bare { command_digest() } else { 0 },
            caller: THREAD_KEY.with(|key| key.hash_one(pid)),
            settings: config.compared(),
            attachment: config.attachment.clone(),
        };
        let timeout = if rank < size { config.timeout } else { config.timeout.min(NOTICE_TIME) };
        Ok(Self {
            id: random()?,
            claim,
            config,
            deadline: deadline_after(timeout),
            identity,
            is_launched_on_one_host: launch
                .is_some_and(|it| it.size == size && it.is_on_one_host()),
            progress: Progress::new(rank, config),
            launchers_secret: OnceCell::new(),
            _beacon: beacon,
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.claim.who.rank
    }

    /// Has no effect where there is a token.
    pub(super) fn use_secret(&self, secret: String) {
        let _the_first_stays = self.launchers_secret.set(secret);
    }

    pub(super) fn secret(&self) -> &[u8] {
        let secret = self.config.token.as_ref().or(self.launchers_secret.get());
        secret.map_or(&[], String::as_bytes)
    }

    pub(super) fn rules(&self) -> Rules {
        let has_token = self.config.token.is_some();
        let users = if has_token { Users::All } else { Users::Own };
        Rules { users, is_one_host: self.identity.is_on_one_host && !has_token }
    }

    /// The prefix of this job's keys. A job with neither a name nor a secret has none.
    pub(super) fn space(&self) -> String {
        let name = self.identity.name.as_deref().unwrap_or_default();
        if name.is_empty() && self.secret().is_empty() {
            return String::new();
        }
        let digest = HMAC::mac(Encoder::new().str("space").str(name).as_bytes(), self.secret());
        digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Lets the ranks of other jobs in `store` see this one, and takes note of them.
    pub(super) fn look_around(&self, store: &dyn Store) {
        let job = self.identity.name.clone().unwrap_or_default();
        self.progress
            .look(store, &Waiter { space: self.space(), job, who: *self.claim.who.clone() });
    }

    /// Tells the user what error a timeout would give, if the wait has been long.
    pub(super) fn report_if_due(&self, outlook: &RendezvousError) {
        if let RendezvousError::Missing { ranks, size, hint, .. } = outlook
            && self.progress.is_report_due()
        {
            self.progress.report(&format!("{} of {size}", numbered("rank", ranks)), hint);
        }
    }

    /// The error for a rank 0 that was never heard from.
    pub(super) fn no_leader(&self, hint: &str) -> RendezvousError {
        let (size, timeout) = (self.claim.size, self.config.timeout);
        RendezvousError::Missing {
            ranks: vec![0],
            size,
            timeout,
            hint: self.progress.hints.after(hint),
        }
    }

    pub(super) fn listen(
        &self,
        route: Option<Route>,
        members: &[Member],
    ) -> Result<(TcpListener, Offer), RendezvousError> {
        if self.config.encrypt == Some(true)
            && self.secret().is_empty()
            && address::spans_hosts(members)
        {
            let reason = "RANKWISE_ENCRYPT=1 needs a RANKWISE_TOKEN to make the keys from";
            return Err(RendezvousError::BadConfig(reason.into()));
        }
        address::listen(self.config, self.rank(), self.is_launched_on_one_host, route, members)
    }

    /// Puts the two rounds' verdicts together. Both have one item a rank.
    pub(super) fn roster(
        &self,
        attempt: Attempt,
        mut members: Vec<Member>,
        offers: &[Offer],
        route: Option<Route>,
        listener: TcpListener,
    ) -> Result<Roster, RendezvousError> {
        address::part_clones(&mut members, offers);
        let Rules { users, is_one_host } = self.rules();
        // Without a secret, anyone who reaches the store could have written the verdicts.
        let is_local = |offer: &Offer| offer.ips.iter().all(IpAddr::is_loopback);
        if is_one_host && (address::spans_hosts(&members) || !offers.iter().all(is_local)) {
            let reason = "the launcher started all ranks on one host, but the store lists several";
            return Err(RendezvousError::System(reason.into()));
        }
        let rank = self.rank();
        let own_host = members[rank].host;
        let dialler = address::Dialler::new(route, address::spans_hosts(&members));
        for (member, offer) in members.iter_mut().zip(offers) {
            member.addresses = dialler.addresses(offer, member.host == own_host);
        }
        Ok(Roster {
            rank,
            members,
            job: attempt.name,
            key: attempt.member_key(),
            is_encrypted: self.config.encrypt != Some(false) && !self.secret().is_empty(),
            users,
            listener,
            hosted: None,
        })
    }
}

fn check(size: usize, config: &Config) -> Result<(), String> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(format!("the world size is {size}, but must be from 1 to {MAX_RANKS}"));
    }
    let fields = [("settings", config.settings.len()), ("attachment", config.attachment.len())];
    if let Some((name, length)) = fields.into_iter().find(|&(_, length)| length > MAX_FIELD_BYTES) {
        return Err(format!(
            "the {name} field has {length} bytes, but the limit is {MAX_FIELD_BYTES}"
        ));
    }
    match &config.ports {
        Some(ports) if ports.is_empty() => {
            Err(format!("the port range {}-{} is empty", ports.start(), ports.end()))
        }
        _ => Ok(()),
    }
}

fn command_digest() -> u64 {
    let mut hash = Hash::new();
    for word in std::env::args_os() {
        hash.update(Encoder::new().vec(word.as_encoded_bytes()).as_bytes());
    }
    let digest = hash.finalize();
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}

pub(super) fn random() -> Result<[u8; 16], RendezvousError> {
    host::random_bytes()
        .map_err(|error| RendezvousError::System(format!("cannot get random bytes: {error}")))
}
