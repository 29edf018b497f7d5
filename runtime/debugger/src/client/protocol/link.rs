//! Blocking calls to a server, none of which outlasts that server.
//!
//! One thread runs the connection and the heartbeat. When that finds the server dead or silent, the
//! thread drops its runtime, and with it every call that is under way.

use std::error::Error as _;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;
use tonic::codegen::tokio_stream::Stream;
use tonic::{Response, Status};

use super::connection::{Client, connect};
use crate::encrypted::Alarm;
use crate::proto::{EventReply, Heartbeat, event_reply};

/// The shortest that MindInsight accepts.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// How often a thread that waits gets to do something else.
const TICK: Duration = Duration::from_millis(50);

/// MindInsight names every node of a watchpoint in one message.
const MAX_REPLY_BYTES: usize = 256 << 20;

type Reply = Result<Response<EventReply>, Status>;

#[derive(Default)]
struct Liveness {
    /// Asks for a heartbeat now.
    check_now: Notify,
    is_closing: AtomicBool,
    loss: OnceLock<String>,
    alarm: Alarm,
}

#[derive(Clone)]
pub(super) struct Link {
    client: Client,
    runtime: Handle,
    liveness: Arc<Liveness>,
}

impl Link {
    pub fn open(
        address: &str,
        token: Option<&str>,
        patience: Duration,
        tick: Tick<'_>,
    ) -> Result<Self, String> {
        let (address, token) = (address.to_owned(), token.map(String::from));
        let (sender, opened) = oneshot::channel();
        let serve = move || {
            let runtime = Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(async {
                let liveness = Arc::<Liveness>::default();
                let connecting = connect(&address, token.as_deref(), liveness.alarm.clone());
                let client = match within(patience, connecting).await {
                    Some(Ok(client)) => client.max_decoding_message_size(MAX_REPLY_BYTES),
                    Some(Err(error)) => return sender.send(Err(error.to_string())).ok(),
                    None => return sender.send(Err(silence(patience))).ok(),
                };
                let link = Self { client, runtime: Handle::current(), liveness };
                sender.send(Ok(link.clone())).ok()?;
                link.liveness.loss.set(link.beat(patience).await).ok()
            });
            // A look-up of the host's name may be stuck.
            runtime.shutdown_background();
            Some(())
        };
        let thread = thread::Builder::new().name("rankwise-debugger".into()).spawn(serve);
        thread.map_err(|error| error.to_string())?;
        wait(opened, tick).unwrap_or_else(|_| Err("its thread could not start".into()))
    }

    /// Returns why the server counts as gone.
    async fn beat(&self, patience: Duration) -> String {
        loop {
            let _asked_for_or_due =
                timeout(HEARTBEAT.min(patience), self.liveness.check_now.notified()).await;
            if self.liveness.is_closing.load(Ordering::SeqCst) {
                return "the job has left it".into();
            }
            let beat = Heartbeat { message: "alive".into(), period: HEARTBEAT.as_secs() as i32 };
            match within(patience, self.client.clone().send_heartbeat(beat)).await {
                // A refusal has no source, and shows that the server lives.
                Some(Err(status)) if status.source().is_some() => return "it hung up".into(),
                Some(_) => {}
                None => return silence(patience),
            }
        }
    }

    /// Why the server is gone, if it is.
    pub fn loss(&self) -> Option<String> {
        self.liveness.alarm.reason().or_else(|| self.liveness.loss.get().cloned())
    }

    pub fn close(&self) {
        self.liveness.is_closing.store(true, Ordering::SeqCst);
        self.liveness.check_now.notify_one();
    }

    /// Makes a call with no deadline of its own, and calls `tick` now and then while it waits.
    pub fn call<F>(&self, tick: Tick<'_>, call: impl FnOnce(Client) -> F) -> Outcome
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        self.finish(wait(self.runtime.spawn(call(self.client.clone())), tick).ok())
    }

    /// Streams what `produce` sends, which stays a message or two ahead of the socket.
    pub fn stream<M: Send + 'static, F>(
        &self,
        tick: Tick<'_>,
        call: impl FnOnce(Client, Messages<M>) -> F,
        produce: impl FnOnce(&mut dyn FnMut(M) -> Result<(), Cut>) -> Result<(), Cut>,
    ) -> Outcome
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let (sender, messages) = mpsc::channel(1);
        let task = self.runtime.spawn(call(self.client.clone(), Messages(messages)));
        let sent =
            produce(&mut |message| wait(sender.send(message), tick).map_err(|_| Cut::Closed));
        drop(sender);
        let outcome = self.finish(wait(task, tick).ok());
        if let Err(Cut::Unreadable(error)) = sent { Err(error.to_string()) } else { outcome }
    }

    fn finish(&self, reply: Option<Reply>) -> Outcome {
        match reply.map(|reply| reply.map(Response::into_inner)) {
            Some(Ok(reply)) if reply.status() != event_reply::Status::Failed => Ok(reply),
            Some(Ok(reply)) if reply.reason.is_empty() => Err("it refused".into()),
            Some(Ok(reply)) => Err(reply.reason),
            Some(Err(status)) => {
                self.liveness.check_now.notify_one();
                Err(self
                    .loss()
                    .unwrap_or_else(|| format!("{:?}, {}", status.code(), status.message())))
            }
            None => Err(self.loss().unwrap_or_else(|| "it is gone".into())),
        }
    }
}

/// What a thread does now and then while it waits.
pub(super) type Tick<'a> = &'a mut dyn FnMut();

pub(super) type Outcome = Result<EventReply, String>;

/// Why a stream ends early.
pub(super) enum Cut {
    Closed,
    Unreadable(rankwise_devices::Error),
}

impl From<rankwise_devices::Error> for Cut {
    fn from(error: rankwise_devices::Error) -> Self {
        Self::Unreadable(error)
    }
}

pub(super) struct Messages<M>(mpsc::Receiver<M>);

impl<M> Stream for Messages<M> {
    type Item = M;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<M>> {
        self.0.poll_recv(context)
    }
}

fn silence(patience: Duration) -> String {
    format!("it has been silent for {patience:.1?}")
}

/// Counts in slices, so that time during which this process was stopped is not held against it.
async fn within<T>(patience: Duration, future: impl Future<Output = T>) -> Option<T> {
    const SLICES: u32 = 10;
    let mut future = pin!(future);
    for _ in 0..SLICES {
        if let Ok(output) = timeout(patience / SLICES, &mut future).await {
            return Some(output);
        }
    }
    None
}

/// Unlike tokio's `block_on`, this also works on a thread of the program's own runtime.
fn wait<T>(future: impl Future<Output = T>, tick: Tick<'_>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(tokio::task::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park_timeout(TICK);
        tick();
    }
}
