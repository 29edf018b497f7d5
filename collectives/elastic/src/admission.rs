//! The members' side of letting newcomers in, which runs beside their steps.
//!
//! Members and newcomers form a second, larger group. In it the newcomers get a snapshot, and then
//! from rank 0 the results of the steps since, until they have caught up. Only then do the members
//! stop, to send what still differs and to agree on [growing](ProcessGroup::grow). Whatever fails
//! before that costs the job nothing, and the newcomers apply again.
//!
//! The larger group has connections of its own. That lets a job on loopback spread to other hosts,
//! and keeps old traffic out. The price is that the old connections close, which to a rank that was
//! cut off looks like the death of all others. So a rank that has lost half of its group or more
//! first asks whether the job has gone on.
//!
//! A newcomer catches up in the program's own loop, since only that knows what a step does with a
//! gradient. The hashes at the end make the result right whether or not it has caught up.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rankwise_collectives::store::TcpStore;
use rankwise_collectives::{Options, ProcessGroup};
use rankwise_transport::contact::Invitation;

use crate::config::Config;
use crate::error::{Error, Result, system};
use crate::transfer;

/// How long ranks that have just been heard from may take to form the larger group.
const FORMING_LIMIT: Duration = Duration::from_secs(10);
const FORMING_LIMIT_PER_RANK: Duration = Duration::from_millis(20);
/// Newcomers that have not gained on the members for so many steps are waited for.
const MAX_STEPS_WITHOUT_GAIN: u32 = 8;

/// Forms the larger group, whose store rank 0 serves at the address of its contact point.
pub(crate) fn form(
    first: SocketAddr,
    invitation: Invitation,
    options: &Options,
) -> Result<ProcessGroup> {
    let Invitation { name, port, rank, size, .. } = invitation;
    let address = SocketAddr::new(first.ip(), port).into();
    let store = TcpStore::connect(&address, Duration::from_secs(1)).map_err(system)?;
    let mut forming = options.clone();
    forming.job = Some(format!("{name:x}"));
    forming.timeout = FORMING_LIMIT + FORMING_LIMIT_PER_RANK * size as u32;
    let group = ProcessGroup::from_store(&store, rank, size, forming)?;
    group.set_timeout(options.timeout)?;
    Ok(group)
}

/// Leaves a larger group that nobody will go on in, so that its other ranks stop too.
pub(crate) fn abandon(larger: &ProcessGroup) {
    larger.abort("the newcomers must apply again");
    let _has_just_failed = larger.close_shared();
}

#[derive(Debug, Default)]
struct Progress {
    larger: Option<Arc<ProcessGroup>>,
    /// The thread waits for the members.
    is_waiting: bool,
    has_failed: bool,
    is_cancelled: bool,
    /// The bytes of the steps that have yet to be sent.
    backlog: usize,
    /// No more steps are sent. The newcomers get the state again instead.
    skips_steps: bool,
    /// The newcomers have come to another step since the members last looked.
    has_advanced: bool,
    has_replayed: bool,
}

#[derive(Debug, Default)]
struct Shared {
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// The next thing that the members pass on, or `None` once they have no more.
    fn next(&self, items: &Receiver<Vec<u8>>) -> Option<Vec<u8>> {
        self.change(|it| it.is_waiting = true);
        let item = items.recv().ok()?;
        self.change(|it| (it.is_waiting, it.backlog) = (false, it.backlog - item.len()));
        Some(item)
    }
}

/// What a member says about its admission at a step's start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Readiness {
    Pending,
    /// For the snapshot, or once that has been given, to grow.
    Ready,
    Failed,
}

/// Dropping it cancels it.
#[derive(Debug)]
pub(crate) struct Admission {
    shared: Arc<Shared>,
    /// The snapshot, and then on rank 0 each step's results.
    items: Option<Sender<Vec<u8>>>,
    thread: JoinHandle<()>,
    is_first: bool,
    snapshot_bytes: Option<usize>,
    /// The least backlog during the replay, and how often the newcomers have advanced since.
    least_backlog: (usize, u32),
}

impl Admission {
    pub(crate) fn start(
        first: SocketAddr,
        invitation: Invitation,
        options: Options,
    ) -> Result<Self> {
        let (shared, (sender, items)) = (Arc::<Shared>::default(), mpsc::channel());
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("rankwise-admit".into()).spawn(move || {
            let served = form(first, invitation, &options)
                .and_then(|larger| serve(Arc::new(larger), invitation.members, &theirs, &items));
            if let Err(error) = served {
                log::info!("newcomers could not be let in: {error}");
                theirs.change(|it| it.has_failed = true);
            }
        })?;
        let (items, is_first) = (Some(sender), invitation.rank == 0);
        let least_backlog = (usize::MAX, 0);
        Ok(Self { shared, items, thread, is_first, snapshot_bytes: None, least_backlog })
    }

    pub(crate) fn has_snapshot(&self) -> bool {
        self.snapshot_bytes.is_some()
    }

    /// Whether the results of the rounds are needed for [`pass_on`](Self::pass_on).
    pub(crate) fn wants_results(&self) -> bool {
        self.is_first && self.has_snapshot() && !self.shared.lock().skips_steps
    }

    /// Waits up to `limit` for it to be other than pending. Ask before passing on the last step.
    pub(crate) fn readiness(&mut self, limit: Duration) -> Readiness {
        let is_done = self.has_snapshot() && !self.is_first;
        let is_pending =
            |it: &mut Progress| !(it.is_waiting && it.backlog == 0 || it.has_failed || is_done);
        let waited = self.shared.changed.wait_timeout_while(self.shared.lock(), limit, is_pending);
        let mut progress = waited.unwrap_or_else(PoisonError::into_inner).0;
        if std::mem::take(&mut progress.has_advanced) {
            let (least, steps) = self.least_backlog;
            self.least_backlog =
                if progress.backlog < least { (progress.backlog, 0) } else { (least, steps + 1) };
        }
        match is_pending(&mut progress) && self.least_backlog.1 < MAX_STEPS_WITHOUT_GAIN {
            _ if progress.has_failed => Readiness::Failed,
            true => Readiness::Pending,
            false => Readiness::Ready,
        }
    }

    /// Takes the snapshot, and after that a step's results.
    pub(crate) fn pass_on(&mut self, item: Vec<u8>) {
        let limit = *self.snapshot_bytes.get_or_insert(item.len());
        self.shared.change(|it| {
            it.backlog += item.len();
            // From there on, the state is less to send.
            it.skips_steps |= it.backlog > limit;
        });
        let _has_failed = self.items.as_ref().map(|items| items.send(item));
    }

    /// Whether the newcomers have been given steps to follow.
    pub(crate) fn has_replayed(&self) -> bool {
        self.shared.lock().has_replayed
    }

    pub(crate) fn skip_steps(&self) {
        self.shared.change(|it| it.skips_steps = true);
    }

    /// Waits until the newcomers are at this step, and gives the larger group unless it has failed.
    pub(crate) fn finish(mut self, config: &Config) -> Option<ProcessGroup> {
        self.items = None;
        while !self.thread.is_finished() {
            config.check_interrupt().ok()?;
            thread::sleep(Duration::from_millis(1));
        }
        self.shared.change(|it| it.larger.take_if(|_| !it.has_failed)).and_then(Arc::into_inner)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let larger = self.shared.change(|it| {
            it.is_cancelled = true;
            it.larger.take()
        });
        // A frozen newcomer would hold up its closing.
        if let Some(larger) = larger {
            let _dropped_here_instead = thread::Builder::new().spawn(move || abandon(&larger));
        }
    }
}

fn serve(
    larger: Arc<ProcessGroup>,
    members: usize,
    shared: &Shared,
    items: &Receiver<Vec<u8>>,
) -> Result<()> {
    let is_cancelled = shared.change(|it| {
        it.larger = Some(larger.clone()).filter(|_| !it.is_cancelled);
        it.is_cancelled
    });
    let Some(mut snapshot) = (!is_cancelled).then(|| shared.next(items)).flatten() else {
        abandon(&larger);
        return Err(Error::Interrupted);
    };
    transfer::synchronise(&larger, &mut snapshot, members)?;
    drop(snapshot);

    let newcomers = members..larger.size();
    // A newcomer asks at each step's start. No bytes mean that it is to enter.
    while larger.rank() == 0 {
        newcomers.clone().try_for_each(|rank| transfer::receive(&larger, rank).map(drop))?;
        shared.change(|it| it.has_advanced = true);
        let mut steps = std::iter::from_fn(|| shared.next(items));
        let step = steps.find(|_| !shared.lock().skips_steps).unwrap_or_default();
        if shared.lock().is_cancelled {
            return Err(Error::Interrupted);
        }
        shared.change(|it| it.has_replayed |= !step.is_empty());
        newcomers.clone().try_for_each(|rank| transfer::send(&larger, &step, rank))?;
        if step.is_empty() {
            break;
        }
    }
    Ok(())
}
