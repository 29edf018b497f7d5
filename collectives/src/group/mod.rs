//! The process group: forming it, asking about it, and ending it.

mod bytes;
mod compressed;
mod derive;
mod device;
mod dispatch;
mod join;
mod messages;
mod movement;
mod purpose;
mod reduction;
mod resize;
mod update;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rankwise_transport::mesh::Birth;
use rankwise_transport::rendezvous::{self, Member};
use rankwise_transport::store::Store;

use crate::device::SideStream;
use crate::engine::Engine;
use crate::health::{Brake, Health};
use crate::job::Job;
use crate::kind::Kind;
use crate::messages::Messages;
use crate::queue::Queue;
use crate::{ArgumentError, Call, Cause, Error, Options};

/// A set of processes, its *ranks*, that call the same collectives in the same order, and send each
/// other messages.
///
/// Each operation has a blocking form, which borrows its buffers. Most also have a `start_` form,
/// which owns the buffers until its [`Work`](crate::Work) is done, and reports every error through
/// that `Work`, even a bad argument. The two forms may be mixed, also between ranks.
///
/// Collectives run in the order of their calls, so a blocking call first finishes those that were
/// started before it. A group can be shared between threads, but threads that need collectives at
/// the same time should each have a [subgroup](Self::subgroup).
///
/// Asynchronous work advances on a thread of the group. An operation of under 32 KiB may wait up to
/// a millisecond for that thread, unless someone polls it or waits for it.
///
/// # Buffers
///
/// Slices, arrays, vectors and boxes of any [`Element`](crate::Element) are buffers, and your own
/// types can implement [`Buffer`](crate::Buffer). If the dtype is known only at run time, use a
/// [`HostBuffer`](crate::HostBuffer) or a [`Tensor`](crate::Tensor). A buffer may have any length,
/// including zero. Inputs are never written. A strided or quantised tensor is refused, and so is an
/// output whose memory has other handles.
///
/// A *part* is one rank's share of a longer buffer, in which the parts lie in rank order. The plain
/// forms have equal parts. The `_uneven` forms take each rank's element count, and all ranks pass
/// the same counts. The `_coalesced` forms treat a list of tensors of one dtype as one operation.
///
/// A buffer may be a contiguous `Tensor` on a GPU. The operation then starts after what the
/// tensor's stream has queued. In one collective either all ranks pass such buffers or none does,
/// and a group's collectives stay on the device that they first used.
///
/// # Ending
///
/// Call [`close`](Self::close), which returns any error that the program has not seen. Dropping a
/// group also closes it, but such an error is then only logged, or written to standard error if no
/// logger takes it. It still fails the job under `rankwise run`. Dropping a group during a panic
/// [aborts](Self::abort) it. To its peers, a process that exits with an open group has died, even
/// with exit status 0.
///
/// A forked child doesn't hide its parent's death, and its own exit disturbs nothing. Its calls on
/// the parent's groups return [`Error::Forked`].
///
/// # Resources
///
/// On the CPU, none of these grows with the length of a tensor.
///
/// | Resource | Amount |
/// |---|---|
/// | Threads | Two for the job. For each group, one for asynchronous collectives and one for messages, once they are needed. Up to 7 more during a long reduction |
/// | File descriptors | About 7 for the job, and one or two for each of up to log₂ N + 4 neighbours. For each group, 6, and one for each peer of its collectives and of its messages; a link with a long delay takes up to 16. One for each shared buffer |
/// | Private memory | Up to 7.1 MiB of scratch for a group that runs over links, and 1 MiB for coalescing |
/// | Shared memory | For a group on one host, about 0.5 MiB a rank for each thread of a reduction, or 1 MiB if ranks share cores, and more beyond 512 ranks. 552 KiB for each local link |
///
/// Shared memory counts against `ulimit -f`, beyond which ranks use TCP. A rank that has lacked a
/// descriptor for 3 s aborts the group. A group queues up to 16,384 collectives; a further call
/// first runs the oldest.
pub struct ProcessGroup {
    rank: usize,
    birth: Birth,
    closed: AtomicBool,
    pub(crate) job: Arc<Job>,
    health: Arc<Health>,
    queue: Arc<Queue>,
    messages: Arc<Messages>,
    /// Made by the first collective on a device.
    side_stream: OnceLock<Arc<SideStream>>,
    /// What this rank has offered to [grow](Self::grow) into, until the members have decided.
    larger: Mutex<Option<Box<Self>>>,
    /// How many [twins](Self::twin) it has made.
    twins: AtomicU64,
}

impl ProcessGroup {
    /// Joins the job that this process was launched in, with [`Options::from_env`].
    ///
    /// It understands `rankwise run`, torchrun, srun, the mpirun of Open MPI and of MPICH, and
    /// anything else that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`. With no
    /// launcher, the result is a group of one. [`rankwise_transport::launch`] has the details of
    /// each launcher, and [`rankwise_transport::rendezvous`] says who may join.
    #[track_caller]
    pub fn from_env() -> Result<Self, Error> {
        Self::from_env_with(Options::from_env()?)
    }

    /// [`from_env`](Self::from_env) with exactly these options.
    #[track_caller]
    pub fn from_env_with(options: Options) -> Result<Self, Error> {
        Self::join(options, rendezvous::from_env).inspect(|it| crate::launched::note(it.brake()))
    }

    /// Forms a group of `size` ranks that all call this with the same store.
    ///
    /// The store is not used afterwards. Groups that form at the same time need a
    /// [`PrefixStore`](crate::store::PrefixStore) each.
    #[track_caller]
    pub fn from_store(
        store: &dyn Store,
        rank: usize,
        size: usize,
        options: Options,
    ) -> Result<Self, Error> {
        Self::join(options, |config| rendezvous::from_store(store, rank, size, config))
    }

    /// Makes this rank's end of a group of these world ranks, of which it is one.
    fn new(
        job: &Arc<Job>,
        id: u64,
        members: Arc<[usize]>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let control = job.mesh.control().clone();
        let rank =
            members.iter().position(|&member| member == control.rank()).ok_or(Error::Closed)?;
        let (registry, errors) = (job.registry.clone(), job.errors.clone());
        let health =
            Health::new(id, members.clone(), control, registry, errors, timeout, &job.options);
        let open = |channel: u64| {
            let opened = job.mesh.open(id << 1 | channel, members.clone());
            let opened = opened.inspect_err(|error| {
                health.blame_self(Cause::Aborted, format_args!("cannot join: {error}"));
                health.note_failure_known();
            });
            opened.map_err(Error::system("open a group's channel"))
        };
        let (collectives, messages) = (open(0)?, open(1)?);
        let engine = Engine::new(job.clone(), health.clone(), rank, collectives);
        let queue = Queue::new(health.clone(), engine);
        let messages = Messages::new(job.clone(), health.clone(), messages);
        Ok(Self {
            rank,
            birth: Birth::now(),
            closed: AtomicBool::new(false),
            job: job.clone(),
            health,
            queue,
            messages,
            side_stream: OnceLock::new(),
            larger: Mutex::default(),
            twins: AtomicU64::new(0),
        })
    }

    /// The group's first operation, which also waits for all its ranks.
    #[track_caller]
    fn set_up(&self) -> Result<(), Error> {
        let is_local = self.size() > 1 && self.job.all_share_memory(self.world_ranks());
        let wants_arena = is_local && self.options().algorithm.is_none();
        self.queue.run(|engine| {
            engine.operate(Call::new(Kind::SetUp), |context, carriers| {
                carriers.host.set_up(context, wants_arena, self.job.resources(self.world_ranks()))
            })
        })
    }

    /// This process's rank in the group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.health.members.len()
    }

    /// For each rank of this group, its rank in the whole job. Failures name those.
    pub fn world_ranks(&self) -> &[usize] {
        &self.health.members
    }

    /// How long an operation of this group may go without progress. That includes a receive that
    /// has been started.
    ///
    /// Time for which this process was stopped doesn't count, so a job can be suspended and
    /// resumed. Nor does time for which any rank has [paused](Brake::pause) the job. After 30 s or
    /// half the timeout, and each time the wait has doubled, the rank logs a warning.
    ///
    /// At the timeout the waiting rank asks all ranks of the job where they are, and gives them 1 s
    /// plus 8 ms a rank to answer. It follows who waits for whom, across groups, and blames the end
    /// of that chain.
    pub fn timeout(&self) -> Duration {
        self.health.timeout()
    }

    /// Changes [`timeout`](Self::timeout) on this rank, also for operations under way.
    pub fn set_timeout(&self, timeout: Duration) -> Result<(), Error> {
        self.check_process()?;
        if timeout.is_zero() {
            return Err(ArgumentError::ZeroTimeout.into());
        }
        self.health.set_timeout(timeout);
        Ok(())
    }

    /// Gives collectives a timeout of their own, while messages keep [`timeout`](Self::timeout).
    /// `None` removes it.
    pub fn set_collective_timeout(&self, timeout: Option<Duration>) -> Result<(), Error> {
        self.check_process()?;
        if timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(ArgumentError::ZeroTimeout.into());
        }
        self.health.set_collective_timeout(timeout);
        Ok(())
    }

    /// The options that the job was formed with.
    pub fn options(&self) -> &Options {
        &self.job.options
    }

    fn member(&self, rank: usize) -> Option<&Member> {
        Some(self.job.member(*self.world_ranks().get(rank)?))
    }

    /// The name of the host that `rank` runs on.
    pub fn host_name(&self, rank: usize) -> Option<&str> {
        Some(&self.member(rank)?.host_name)
    }

    /// The address at which this rank first tries to reach `rank` over TCP.
    pub fn address(&self, rank: usize) -> Option<SocketAddr> {
        self.member(rank)?.addresses.first().copied()
    }

    /// The group's ranks, sorted into those that share a host.
    pub fn hosts(&self) -> Vec<Vec<usize>> {
        let mut hosts = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, &world_rank) in self.world_ranks().iter().enumerate() {
            hosts.entry(self.job.member(world_rank).host).or_default().push(rank);
        }
        let mut hosts: Vec<Vec<usize>> = hosts.into_values().collect();
        hosts.sort_unstable();
        hosts
    }

    /// Whether the job's TCP connections are [encrypted](crate::Options::encrypt).
    pub fn is_encrypted(&self) -> bool {
        self.job.mesh.is_encrypted()
    }

    /// Whether data for `rank` goes through shared memory rather than TCP.
    pub fn shares_memory_with(&self, rank: usize) -> bool {
        self.world_ranks().get(rank).is_some_and(|&rank| self.job.mesh.shares_memory_with(rank))
    }

    /// libfabric's provider and device, such as `verbs;ofi_rxm on mlx5_0`, if this rank uses them
    /// in place of TCP.
    pub fn fabric(&self) -> Option<String> {
        self.job.mesh.fabric().map(ToString::to_string)
    }

    /// This rank's last calls on the group, oldest first.
    pub fn history(&self) -> Vec<Call> {
        self.health.history()
    }

    /// The error that has ended the group, if this rank knows of one.
    ///
    /// It first waits, for up to a second, for the outcome of the operations that a GPU's stream has
    /// gone past. So once a stream is idle, `None` says that what it got from this group is sound.
    pub fn error(&self) -> Option<Error> {
        if self.check_process().is_ok() && !self.health.has_failed() {
            self.job.backlog.settle_streams(|| self.queue.check_outside().is_ok());
        }
        let failure = || self.health.has_failed().then(|| self.health.error(None));
        self.check_process().err().or_else(failure).inspect(|error| self.health.note_shown(error))
    }

    /// Fails the group on every rank, which releases all that wait on it. Any thread may call it.
    pub fn abort(&self, reason: impl fmt::Display) {
        if self.check_process().is_ok() {
            self.health.blame_self(Cause::Aborted, format_args!("aborted the group: {reason}"));
            self.health.note_failure_known();
            self.health.interrupt_shrink();
        }
    }

    /// A handle that holds off the job's deadlines, as while this rank is being debugged.
    pub fn brake(&self) -> Brake {
        Brake::new(&self.health, self.birth, self.job.name.clone())
    }

    /// Counts one step of the program, so that a slow rank is judged over steps and not calls.
    ///
    /// Call it on one of the job's groups. The runtime, elastic jobs and PyTorch's optimisers do so
    /// by themselves.
    pub fn count_step(&self) {
        self.job.registry.activity.count_step();
    }

    /// Leaves the group. Returns its error if it has one, and otherwise that of the first
    /// [`Work`](crate::Work) which failed and has not been asked for its outcome.
    ///
    /// This finishes the collectives that were started, cancels unmatched receives, and waits until
    /// peers have taken what this rank sent. It does not wait for them to close.
    pub fn close(self) -> Result<(), Error> {
        self.close_shared()
    }

    /// [`close`](Self::close) for a group that has other owners, whose operations then end with
    /// [`Error::Closed`]. Closing it again does nothing.
    pub fn close_shared(&self) -> Result<(), Error> {
        self.check_process()?;
        self.queue.check_outside()?;
        if self.closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let ended = self.shut_down();
        self.health.account_for_close(ended)
    }

    #[inline]
    fn check_process(&self) -> Result<(), Error> {
        if self.birth.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    fn shut_down(&self) -> Result<(), Error> {
        if self.health.id == 0 {
            rankwise_settings::warn_of_unread(crate::warn);
        }
        let confirmed = self.queue.run_unseen(|it| it.carriers.host.confirm_delivery(&self.health));
        self.messages.deliver();
        let result = confirmed.and(self.health.conclude());
        self.health.leave(true);
        self.messages.close();
        drop(self.queue.close());
        self.side_stream.get().into_iter().for_each(|side| side.close());
        let _nobody_goes_on_in_it = crate::lock(&self.larger).take().map(|it| it.close());
        self.job.trace.iter().for_each(|trace| trace.flush());
        self.job.monitor.conclude();
        result
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            // The threads and connections are the parent's, and its locks may have been held.
            std::mem::forget((
                self.job.clone(),
                self.health.clone(),
                self.queue.clone(),
                self.messages.clone(),
                self.side_stream.take(),
            ));
        } else if !*self.closed.get_mut() {
            if std::thread::panicking() && !self.health.has_failed() {
                self.health.abandon("panicked");
                self.health.note_failure_known();
            }
            let ended = self.shut_down();
            self.health.account_for_drop(ended);
        }
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup")
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
