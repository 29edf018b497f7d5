//! A communicator, and its thread.
//!
//! It is non-blocking, because only then may it be aborted at any moment. All its calls
//! are made by one thread of its own, since NCCL keeps such calls' state in the calling thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use rankwise_devices::Stream;
use rankwise_devices::cuda::Current;

use super::api::{Api, Comm, Outcome, UniqueId};
use super::program;
use crate::Error;
use crate::device::Transfer;

/// Aborting frees device memory, and so may wait for every stream of a device that is stuck.
const ABORT_LIMIT: Duration = Duration::from_secs(5);

enum Command {
    Launch(Arc<Transfer>),
    /// Asks whether anything has gone wrong in the background.
    Inspect,
}

#[derive(Debug, Default)]
struct Status {
    is_ready: AtomicBool,
    is_aborted: AtomicBool,
    error: OnceLock<String>,
}

/// Dropping it aborts whatever it is doing, and frees it.
#[derive(Debug)]
pub(crate) struct Communicator {
    commands: Option<Sender<Command>>,
    status: Arc<Status>,
    /// Disconnects when the thread has freed it.
    gone: Receiver<()>,
}

impl Communicator {
    /// Begins to join the others, as the rank of so many that `place` gives. Operations go on `stream`.
    pub(crate) fn start(
        api: &'static Api,
        id: UniqueId,
        place: (usize, usize),
        stream: Stream,
    ) -> std::io::Result<Self> {
        let (commands, inbox) = crossbeam_channel::unbounded();
        let (alive, gone) = crossbeam_channel::bounded(0);
        let status = Arc::<Status>::default();
        let shared = status.clone();
        std::thread::Builder::new().name("rankwise-nccl".into()).spawn(move || {
            let _alive: Sender<()> = alive;
            match Current::of(&stream) {
                Ok(current) => {
                    let mut comm = Comm::new(api, current.stream());
                    serve(&mut comm, id, place, &inbox, &shared);
                }
                Err(error) => drop(shared.error.set(error.to_string())),
            }
        })?;
        Ok(Self { commands: Some(commands), status, gone })
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.status.is_ready.load(Ordering::Acquire)
    }

    /// Has the transfer put on its side stream, which comes to its first tick just before NCCL's work.
    pub(crate) fn launch(&self, transfer: Arc<Transfer>) {
        self.send(Command::Launch(transfer));
    }

    /// What has gone wrong, if anything has. It may take a second call to find out.
    pub(crate) fn inspect(&self) -> Option<&str> {
        self.send(Command::Inspect);
        self.status.error.get().map(String::as_str)
    }

    fn send(&self, command: Command) {
        let _an_ended_thread_has_left_an_error = self.commands.as_ref().map(|it| it.send(command));
    }
}

fn serve(
    comm: &mut Comm,
    id: UniqueId,
    place: (usize, usize),
    inbox: &Receiver<Command>,
    status: &Status,
) {
    let is_aborted = || status.is_aborted.load(Ordering::Acquire);
    let give_up = |comm: &mut Comm, error| {
        status.error.get_or_init(|| error);
        // Peers must hear of the failure before an abort can affect them.
        inbox.iter().for_each(drop);
        comm.abort();
    };
    if let Err(error) = comm.join(id, place).and_then(|()| comm.settle(is_aborted)) {
        return give_up(comm, error);
    }
    status.is_ready.store(true, Ordering::Release);
    for command in inbox.iter().take_while(|_| !is_aborted()) {
        let (outcome, _open) = match &command {
            Command::Inspect => (comm.settle(is_aborted), None),
            // Until the launch has ended or been aborted, the buffers must not go back.
            Command::Launch(transfer) => match transfer.hold_open() {
                Some(open) => (launch(comm, transfer, is_aborted), Some(open)),
                None => continue,
            },
        };
        if let Err(error) = outcome {
            return give_up(comm, error);
        }
    }
}

fn launch(comm: &Comm, transfer: &Transfer, is_aborted: impl Fn() -> bool) -> Outcome {
    let side = &transfer.side;
    let begun =
        transfer.begin().and_then(|()| side.stream.set_counter(&side.reached, transfer.tick(1)));
    begun.map_err(|error| error.to_string())?;
    comm.group(|comm| program::issue(comm, transfer))?;
    // Only now is the work sure to be on the stream.
    comm.settle(is_aborted)?;
    transfer.seal().map_err(|error| error.to_string())
}

pub(super) fn failure(transfer: &Transfer, error: &str) -> Error {
    transfer.failure(format_args!("{error} (RANKWISE_NCCL=0 does without NCCL)"))
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.status.is_aborted.store(true, Ordering::Release);
        self.commands = None;
        if self.gone.recv_timeout(ABORT_LIMIT).is_err_and(|error| error.is_timeout()) {
            log::warn!("NCCL's communicator has not been freed after {ABORT_LIMIT:?}");
        }
    }
}
