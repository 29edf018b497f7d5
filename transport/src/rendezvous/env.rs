//! Finds or serves the store that a launcher implies, and joins the other ranks there.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::address::{self, Dialler, EVERYWHERE, LOOPBACK};
use super::leader::LATE_WAIT;
use super::participant::Participant;
use super::record::Offer;
use super::{Config, RendezvousError, Roster, from_store, secret};
use crate::launch::{Launch, LaunchError, Messenger, StoreLocation};
use crate::net::{self, Backoff, HostPort, Users, deadline_after, own_user};
use crate::store::{FileStore, MemoryStore, PrefixStore, StoreError, StoreServer, TcpStore};
use crate::sys::beacon::Beacon;
use crate::sys::{host, launcher};

/// How long a failing rank keeps serving the store, so that the others can read why.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// How long rank 0 waits for a port that is taken by something that does not answer as a store.
const PORT_PATIENCE: Duration = Duration::from_secs(10);

/// Keeps a launcher's job apart from groups that its program forms in the same store.
const PREFIX: &str = "job";
/// File systems that map or squash users show these as a file's owner.
const ROOT_AND_NOBODY: [u32; 2] = [0, 65534];

/// Forms the job that this process's launcher describes. With no launcher, that is a job of one.
///
/// All ranks may call this again, after a success or a failure, to form another.
pub fn from_env(config: &Config) -> Result<Roster, RendezvousError> {
    match Launch::detect()? {
        Some(launch) => from_launch(&launch, config),
        None => from_store(&MemoryStore::new(), 0, 1, config),
    }
}

/// Like [`from_env`], for a launch that has been detected already.
pub fn from_launch(launch: &Launch, config: &Config) -> Result<Roster, RendezvousError> {
    let config = &config.without_blanks();
    let may_broadcast =
        matches!(launch.store, StoreLocation::RankZero(_) | StoreLocation::Announced(_));
    if !may_broadcast || launch.size == 1 || config.store_file.is_some() {
        launcher::release_session();
    }
    Participant::new(launch.rank, launch.size, config, Some(launch))?.run(|me| {
        if let Some(path) = &config.store_file {
            return join_in_file(me, path);
        }
        let site = match &launch.store {
            StoreLocation::File(path) => return join_in_file(me, path),
            StoreLocation::Unknown { advice } => return Err(LaunchError::NoStore { advice }.into()),
            StoreLocation::Launcher(address) => TcpSite::at(vec![address.clone()], false),
            StoreLocation::RankZero(address) => {
                secret::share_through_pmix(me)?;
                let bind = (launch.rank == 0).then(|| bind_address(address, launch));
                if bind.is_some_and(|bind| bind.ip().is_loopback()) && !launch.is_on_one_host() {
                    me.progress.hints.add(format!(
                        "other hosts cannot reach the store: it is on loopback, since rank 0's \
                         MASTER_ADDR is {}",
                        address.host()
                    ));
                }
                TcpSite { bind, ..TcpSite::at(vec![address.clone()], true) }
            }
            StoreLocation::Announced(messenger) => TcpSite::announced(me, launch, messenger)?,
        };
        launcher::release_session();
        site.join(me)
    })
}

fn join_in_file(me: &Participant, path: &Path) -> Result<Roster, RendezvousError> {
    let store = FileStore::open(path);
    if let Ok(user) = path.metadata().map(|file| file.uid())
        && (me.rules().users == Users::Own && user != own_user())
        && !ROOT_AND_NOBODY.contains(&user)
    {
        let reason = format!("it belongs to user {user}, and this job has no token");
        return Err(StoreError::File { path: path.into(), reason }.into());
    }
    me.join(&PrefixStore::new(PREFIX, store?))
}

/// The narrowest address on which rank 0 can serve all who were told `address`.
fn bind_address(address: &HostPort, launch: &Launch) -> SocketAddr {
    let is_localhost = address.host().eq_ignore_ascii_case("localhost");
    let local_ip = || address.resolve().ok()?.first().map(SocketAddr::ip);
    // A name may mean one address here, often 127.0.1.1, and another on the other hosts.
    let trusted = is_localhost || launch.is_on_one_host();
    let ip = address.ip().or_else(|| trusted.then(local_ip).flatten());
    SocketAddr::new(ip.map_or(EVERYWHERE, |ip| ip.to_canonical()), address.port())
}

/// A TCP store, which may come and go.
struct TcpSite {
    /// Where to look for it, best first.
    addresses: Vec<HostPort>,
    served_by_rank_zero: bool,
    /// Where to serve it, on rank 0.
    bind: Option<SocketAddr>,
    server: Option<StoreServer>,
}

impl TcpSite {
    fn at(addresses: Vec<HostPort>, served_by_rank_zero: bool) -> Self {
        Self { addresses, served_by_rank_zero, bind: None, server: None }
    }

    /// Rank 0 serves on a free port, and the launcher tells the others where, and a secret.
    fn announced(
        me: &Participant,
        launch: &Launch,
        messenger: &Messenger,
    ) -> Result<Self, RendezvousError> {
        // A launcher takes one such exchange, so later jobs of this process use the same place.
        static FIRST: Mutex<Option<(Notice, Option<SocketAddr>)>> = Mutex::new(None);
        let mut first = crate::lock(&FIRST);
        let mut server = None;
        let (notice, bind) = match first.clone() {
            Some(first) => first,
            None => {
                let mut text = String::new();
                if launch.rank == 0 {
                    let ip = address::choose(me.config.address, None, !launch.is_on_one_host());
                    let listener = net::listen_in(ip, me.config.ports.clone().unwrap_or(0..=0))?;
                    let bound = server.insert(serve_on(listener, me)?).local_addr();
                    text =
                        Notice::write(&secret::make()?, me.claim.beacon, &address::offer(bound)?);
                }
                let text = secret::broadcast(me, messenger, c"rankwise.store", text)?;
                let notice = Notice::read(&text).ok_or_else(|| {
                    RendezvousError::System("the launcher garbled rank 0's address".into())
                })?;
                // The notice may be that of an earlier program of this job, whose port is used again.
                let bind =
                    server.as_ref().map(|it| SocketAddr::new(it.local_addr().ip(), notice.port));
                server.take_if(|server| server.local_addr().port() != notice.port);
                first.insert((notice, bind)).clone()
            }
        };
        secret::adopt(me, notice.secret);
        Ok(Self { bind, server, ..Self::at(notice.addresses, true) })
    }

    fn join(mut self, me: &Participant) -> Result<Roster, RendezvousError> {
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(500));
        let outcome = loop {
            let store = match self.open(me) {
                Ok(store) => PrefixStore::new(PREFIX, store),
                Err(error) => break Err(error),
            };
            match me.join(&store) {
                // That may have been the server of this job's previous rendezvous.
                Err(RendezvousError::Store(StoreError::Disconnected { .. }))
                    if backoff.pause(me.deadline) => {}
                outcome => break outcome,
            }
        };
        match (outcome, self.server) {
            (Ok(roster), hosted) => Ok(Roster { hosted, ..roster }),
            (Err(error), None) => Err(error),
            (Err(error), Some(server)) => {
                match &error {
                    // The other rank 0 may be the one that leads, and waits here for latecomers.
                    RendezvousError::DuplicateRank { first, .. } if first.rank == 0 => {
                        server.serve_until_idle(LATE_WAIT + DRAIN_TIME);
                    }
                    _ => server.drain(DRAIN_TIME),
                }
                Err(error)
            }
        }
    }

    fn open(&mut self, me: &Participant) -> Result<TcpStore, RendezvousError> {
        let Some(bind) = self.bind else { return self.await_server(me) };
        let give_up = me.deadline.min(deadline_after(PORT_PATIENCE));
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(200));
        loop {
            let server = match self.server.take().map_or_else(|| serve(bind, me), Ok) {
                Ok(server) => self.server.insert(server),
                // Perhaps by a store: an earlier one of this job, PyTorch's, or another rank 0's.
                Err(taken) if has_kind(&taken, ErrorKind::AddrInUse) => {
                    match self.connect(me, Instant::now()) {
                        Err(StoreError::Net(_) | StoreError::Disconnected { .. }) => {}
                        outcome => return Ok(outcome?),
                    }
                    if backoff.pause(give_up) {
                        continue;
                    }
                    return Err(taken.into());
                }
                Err(error) => return Err(error.into()),
            };
            let mut own = server.local_addr();
            if own.ip().is_unspecified() {
                own.set_ip(LOOPBACK);
            }
            let store = TcpStore::connect_by(&own.into(), give_up, me.config.timeout, Users::All);
            return store.map_err(|error| {
                let error = me.progress.hints.after(&error.to_string());
                RendezvousError::System(format!("rank 0 cannot reach its own store: {error}"))
            });
        }
    }

    fn await_server(&self, me: &Participant) -> Result<TcpStore, RendezvousError> {
        loop {
            let error = match self.connect(me, me.deadline.min(me.progress.next_report())) {
                Err(error @ (StoreError::Net(_) | StoreError::Disconnected { .. })) => error,
                outcome => return Ok(outcome?),
            };
            if Instant::now() >= me.deadline {
                let blames_rank_zero = self.served_by_rank_zero;
                return Err(if blames_rank_zero {
                    me.no_leader(&error.to_string())
                } else {
                    error.into()
                });
            }
            if self.served_by_rank_zero {
                me.report_if_due(&me.no_leader(&error.to_string()));
            } else if me.progress.is_report_due() {
                me.progress.report("its launcher", &error.to_string());
            }
        }
    }

    fn connect(&self, me: &Participant, deadline: Instant) -> Result<TcpStore, StoreError> {
        let (patience, users) = (me.config.timeout, me.rules().users);
        if let [address] = &self.addresses[..] {
            return TcpStore::connect_by(address, deadline, patience, users);
        }
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
        loop {
            let mut best_error = None;
            for address in &self.addresses {
                match TcpStore::connect_by(address, Instant::now(), patience, users) {
                    Ok(store) => return Ok(store),
                    Err(error) => _ = best_error.get_or_insert(error),
                }
            }
            if !backoff.pause(deadline) {
                return Err(best_error.unwrap_or(StoreError::Other("it has no address".into())));
            }
        }
    }
}

fn has_kind(error: &StoreError, kind: ErrorKind) -> bool {
    matches!(error, StoreError::Net(error) if error.io_kind() == Some(kind))
}

fn serve(address: SocketAddr, me: &Participant) -> Result<StoreServer, StoreError> {
    let listener = net::listen(address).or_else(|error| {
        // The others may know this host by a forwarded address that no interface has.
        if error.io_kind() == Some(ErrorKind::AddrNotAvailable) && !address.ip().is_loopback() {
            return net::listen(SocketAddr::new(EVERYWHERE, address.port()));
        }
        Err(error)
    });
    serve_on(listener?, me)
}

fn serve_on(listener: TcpListener, me: &Participant) -> Result<StoreServer, StoreError> {
    StoreServer::serve_to(listener, me.rules().users, me.progress.hints.clone())
}

/// What rank 0 announces through the launcher.
#[derive(Clone)]
struct Notice {
    secret: String,
    port: u16,
    /// Where this rank should look for the store, best first.
    addresses: Vec<HostPort>,
}

impl Notice {
    /// `secret,identity,beacon,everywhere,port,ip,...`, with no space or equals sign, which PMI
    /// cannot carry.
    fn write(secret: &str, beacon: u64, offer: &Offer) -> String {
        let Offer { everywhere, port, ips, .. } = offer;
        let ips = Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(",");
        format!("{secret},{},{beacon},{everywhere},{port},{ips}", own_identity())
    }

    fn read(text: &str) -> Option<Self> {
        let mut parts = text.split(',');
        let (secret, looks_alike) = (parts.next()?.to_owned(), parts.next()? == own_identity());
        let is_here = !Beacon::is_elsewhere(parts.next()?.parse().ok()?).unwrap_or(false);
        let (everywhere, port) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let ips = parts.map(|ip| ip.parse().ok()).collect::<Option<_>>()?;
        let offer = Offer { port, ips, everywhere, beside_store: false, first_on_host: 0 };
        let addresses = Dialler::new(None, true).addresses(&offer, looks_alike && is_here);
        Some(Self { secret, port, addresses: addresses.into_iter().map(HostPort::from).collect() })
    }
}

fn own_identity() -> String {
    host::host_identity().replace([' ', '=', ','], "_")
}
