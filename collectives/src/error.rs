//! What can go wrong, from a bad argument to a dead rank.

use std::sync::Arc;
use std::{fmt, io};

use rankwise_devices::{DType, DeviceId};
use rankwise_transport::rendezvous::RendezvousError;
use rankwise_transport::text::numbered;

use crate::site::CallSite;
use crate::{Call, ReduceOp};

/// An error of a process group.
///
/// Only [`Error::Failed`] ends the group.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call was refused before anything was sent.
    ///
    /// A refused collective still takes its place in the group's order. If every rank refused it,
    /// the group goes on. Otherwise it fails with a [mismatch](Cause::Mismatch).
    #[error(transparent)]
    Argument(#[from] ArgumentError),
    /// An environment variable cannot be understood.
    #[error("{name} is {value:?}, but must be {expected}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// What it holds.
        value: String,
        /// What it may hold.
        expected: &'static str,
    },
    /// The ranks did not find each other.
    #[error(transparent)]
    Rendezvous(#[from] RendezvousError),
    /// The group has failed, and refuses all further work with this error.
    #[error(transparent)]
    Failed(Arc<Failure>),
    /// The message does not fit the receive buffer. It stays for another receive.
    #[error(
        "the message from rank {source_rank} with tag {tag} is {} x {}, but the buffer is {} x {}",
        message.0, message.1, buffer.0, buffer.1
    )]
    Unfit {
        /// The sender's rank in the group.
        source_rank: usize,
        /// The message's tag.
        tag: u64,
        /// The message's dtype and element count.
        message: (DType, usize),
        /// The buffer's dtype and element count.
        buffer: (DType, usize),
    },
    /// Too few ranks came to a shrink for it to be safe.
    #[error(
        "only {} came to shrink the group, which is no majority of the {possible} not known to be gone",
        numbered("rank", present)
    )]
    NoMajority {
        /// The world ranks that came.
        present: Vec<usize>,
        /// How many members may still be alive.
        possible: usize,
    },
    /// The group has shrunk without this rank.
    #[error("{} went on without this rank", numbered("rank", survivors))]
    Excluded {
        /// The world ranks of the new group.
        survivors: Vec<usize>,
    },
    /// The group was closed before the operation completed.
    #[error("the group was closed")]
    Closed,
    /// The group belongs to the process that this one was forked from.
    #[error("a forked child cannot use its parent's process group")]
    Forked,
    /// The operating system refused something.
    #[error("cannot {action}: {reason}")]
    System {
        /// What was attempted.
        action: String,
        /// The system's answer.
        reason: Arc<io::Error>,
    },
}

impl Error {
    /// The group's failure, if that is what this is.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    pub(crate) fn system(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |reason| Self::System { action: action.into(), reason: Arc::new(reason) }
    }
}

/// The message, since `unwrap` and `main` show errors this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        let history = self.failure().map_or(&[][..], Failure::history);
        if !history.is_empty() {
            write!(
                f,
                "\nthis rank's last calls: {:?}",
                &history[history.len().saturating_sub(4)..]
            )?;
        }
        Ok(())
    }
}

/// Why a call was refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ArgumentError {
    #[error("{role} {rank} is out of range for a group of {size}")]
    RankOutOfRange { role: &'static str, rank: usize, size: usize },
    #[error("rank {rank} is listed twice")]
    RankRepeated { rank: usize },
    #[error("the caller, rank {rank}, is not among the listed ranks")]
    RankUnlisted { rank: usize },
    #[error("{what} has {len} elements, but must have {expected}")]
    Length { what: &'static str, len: usize, expected: usize },
    #[error("{what} has {len} elements, which {size} ranks cannot share evenly")]
    Indivisible { what: &'static str, len: usize, size: usize },
    #[error("{what} is {dtype}, but must be {expected}")]
    DType { what: &'static str, dtype: DType, expected: DType },
    #[error("{op} cannot reduce {dtype}")]
    ReduceOp { op: ReduceOp, dtype: DType },
    #[error("only a sum or an average of f32, bf16 or f16 can be compressed, not {op} of {dtype}")]
    Compression { op: ReduceOp, dtype: DType },
    #[error(
        "a compressed sum depends on where the ranks are, which the option `reproducible` rules out"
    )]
    CompressionNotReproducible,
    #[error("the tensor cannot be used as it is: {reason}")]
    Tensor { reason: String },
    #[error("the operation cannot be captured in a CUDA graph: {reason}")]
    Capture { reason: &'static str },
    #[error("a buffer is on {device}, but {others} on {expected}")]
    Device { device: DeviceId, others: &'static str, expected: DeviceId },
    #[error("{what} is over the limit of {limit}")]
    Limit { what: &'static str, limit: usize },
    #[error("the timeout must be longer than zero")]
    ZeroTimeout,
    #[error("the group has been shrunk already")]
    AlreadyShrunk,
    #[error("an update cannot call a collective of the group that it runs in")]
    InsideUpdate,
    #[error(
        "a task can call only blocking collectives on host buffers of the group that it runs in"
    )]
    InsideTask,
}

/// What ended a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A rank's process ended without closing the group. That fails every group that the rank was
    /// in, at that group's next collective or wait.
    Died,
    /// A rank closed the group while others still needed it.
    Left,
    /// A rank's host has stopped answering, or at the timeout the rank itself did not answer.
    ///
    /// A host that loses power closes no connections, so each rank's kernel probes a few other
    /// hosts every 2 s. A host is given up when it has answered nobody for 20 s. Its kernel answers
    /// the probes, so load or a frozen rank doesn't look like a lost host, and a link may be down
    /// for 8 s. A host that answers again is taken back. If only the path between two hosts is cut,
    /// and a third hears from both, an operation that needs that path fails at its timeout.
    Unresponsive,
    /// At the deadline a rank was alive but had not made the call, or its stream had not come to it.
    Late,
    /// At the deadline every rank involved was itself waiting.
    Stalled,
    /// The ranks made different calls.
    ///
    /// No rank returns data from a peer that disagreed. Between hosts, a rank that needs no such
    /// data, such as the root of a broadcast, may succeed with the right result. It gets the error
    /// from a later call or from `close`, unless it has closed by then. Ranks that make the call
    /// more than half a second after the mismatch was found are not listed.
    Mismatch,
    /// A rank called [`abort`](crate::ProcessGroup::abort), or panicked, or its device failed.
    Aborted,
    /// A rank fed a NaN or an infinity to a reduction that was checking for them.
    NotFinite,
    /// A connection broke or was refused, with no sign that the rank is dead.
    Disconnected,
    /// Bytes were altered, dropped or replayed on an [encrypted](crate::Options::encrypt)
    /// connection. The ranks are its sender and its receiver, and the fault lies between them.
    ///
    /// It need not be an attack, since TCP's checksum lets some hardware errors through. No
    /// successful call returns altered data. Altered bytes on the control channel fail every group
    /// of the job. No rank is lost, so [`shrink`](crate::ProcessGroup::shrink) gives all ranks a
    /// new group.
    Tampered,
}

/// Which rank ended a group, and how.
///
/// Ranks here are *world* ranks, also in a subgroup, as those are what launchers and logs show.
///
/// A rank that gets one group's error, and then leaves, exits or is late in another group, passes
/// the blame on, so that the whole job names the first fault. It may take its time, for example to
/// save a checkpoint. Once it has made a call on a group that works, it answers for itself again.
#[derive(Debug)]
pub struct Failure {
    pub(crate) cause: Cause,
    /// Never empty.
    pub(crate) ranks: Vec<usize>,
    pub(crate) account: String,
    pub(crate) host: String,
    pub(crate) pid: u32,
    pub(crate) witness: usize,
    pub(crate) operation: Option<Call>,
    pub(crate) history: Vec<Call>,
    pub(crate) calls: Vec<CallSite>,
    /// `None` for a rank that gave none.
    pub(crate) stacks: Vec<(usize, Option<Arc<str>>)>,
}

impl Failure {
    /// What happened.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The rank at fault, or the first of several.
    pub fn rank(&self) -> usize {
        self.ranks[0]
    }

    /// Every rank at fault. In a mismatch, these are the ranks outside the largest set that agrees,
    /// or both sides of a tie. A rank that makes its call well after the mismatch has shown is not
    /// listed.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The host of [`rank`](Self::rank).
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The call in which this rank learned of the failure.
    pub fn operation(&self) -> Option<Call> {
        self.operation
    }

    /// This rank's last 32 calls on the group, oldest first.
    pub fn history(&self) -> &[Call] {
        &self.history
    }

    /// Where each side of a mismatch made its call. At a deadline, where the others wait and where
    /// a late rank made its last collective. The smallest sets of ranks come first, up to 16.
    pub fn calls(&self) -> &[CallSite] {
        &self.calls
    }

    /// Where the ranks at fault were at a deadline, for those of the first four that answered.
    ///
    /// A rank under an [interpreter](crate::site::Interpreter) gives its stack, and any other the
    /// site of its last call.
    pub fn stacks(&self) -> impl Iterator<Item = (usize, &str)> {
        self.stacks.iter().filter_map(|(rank, text)| Some((*rank, text.as_deref()?)))
    }

    fn write_headline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { account, host, pid, witness, .. } = self;
        write!(
            f,
            "{account} [rank {} is pid {pid} on {host}; seen by rank {witness}",
            self.rank()
        )?;
        match self.operation {
            Some(call) if call.is_collective() => {
                write!(f, " in operation {}, {call}]", call.sequence())
            }
            Some(call) => write!(f, " in {call}]"),
            None => f.write_str("]"),
        }
    }
}

/// One line, and then the sites and the stacks, indented. `{:#}` gives only the first line.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_headline(f)?;
        if f.alternate() {
            return Ok(());
        }
        self.calls.iter().try_for_each(|call| write!(f, "\n  {call}"))?;
        self.stacks.iter().try_for_each(|(rank, stack)| match stack {
            Some(stack) => {
                write!(f, "\n  where rank {rank} is:")?;
                stack.lines().try_for_each(|line| write!(f, "\n    {line}"))
            }
            None => write!(
                f,
                "\n  rank {rank} gave no stack, as its process didn't answer in time: \
                 it may be stopped, as by SIGSTOP or a debugger, or cut off"
            ),
        })
    }
}

impl std::error::Error for Failure {}
