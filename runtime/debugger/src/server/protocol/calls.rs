//! The gRPC calls of one connection, which is one rank.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rankwise_settings::debugger::TOKEN;
use rankwise_transport::cipher;
use rankwise_transport::net::{Peer, identify_peer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::codegen::Service;
use tonic::{Request, Response, Status, Streaming};

use super::{commands, uploads};
use crate::encrypted::{Alarm, Encrypted, PREAMBLE};
use crate::model::Point;
use crate::proto::event_listener_server::{EventListener, EventListenerServer};
use crate::proto::event_reply::{self, Cmd};
use crate::proto::{
    Chunk, EventReply, Health, Heartbeat, Member, Metadata, TensorBase, TensorProto, TensorSummary,
    WatchpointHit,
};
use crate::server::hub::Hub;
use crate::server::job::{self, Command, Job, Presence, Process, RankId};
use crate::server::limits::{self, clip};

/// How long a `Listen` stays open with nothing to say.
const LISTEN_PERIOD: Duration = Duration::from_millis(500);
const STREAM_WINDOW: u32 = 1 << 20;

type Reply = Result<Response<EventReply>, Status>;

pub async fn serve(hub: Arc<Hub>, stream: TcpStream) {
    let peer = stream.peer_addr().ok();
    let caller = Arc::new(Caller { hub: hub.clone(), peer, who: OnceLock::new() });
    let is_trusted = hub.admits_own_user && is_own_user(&stream);
    let mut first = [0];
    let Ok(Ok(1)) = timeout(limits::SILENCE, stream.peek(&mut first)).await else { return };
    if first[0] != PREAMBLE[0] {
        return answer(&caller, stream, is_trusted).await;
    }
    let alarm = Alarm::default();
    let handshake = Encrypted::accept(stream, hub.token.as_str(), is_trusted, alarm.clone());
    match timeout(limits::STALL, handshake).await {
        Ok(Ok(stream)) => answer(&caller, stream, true).await,
        Ok(Err(error))
            if cipher::Error::of(&error) == Some(cipher::Error::OtherKey) && !is_trusted =>
        {
            caller.refuse("", &format!("it has another token; {}", token_advice()));
        }
        _ => {}
    }
    if let Some(reason) = alarm.reason() {
        let rank = caller.who.get().map(|who| format!("Rank {}", who.rank));
        caller.refuse(&rank.unwrap_or_default(), &reason);
    }
}

/// Serves the calls of a connection, or unless it `is_admitted`, refuses each.
async fn answer(
    caller: &Arc<Caller>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_admitted: bool,
) {
    let server = EventListenerServer::from_arc(caller.clone());
    let has_called = AtomicBool::new(false);
    let service = service_fn(|request: hyper::Request<_>| {
        let is_first = !has_called.swap(true, Ordering::Relaxed);
        let call = if is_admitted {
            Ok(server.clone().call(request))
        } else {
            let advice = token_advice();
            if is_first {
                caller.refuse("", &format!("it lacks the token; {advice}"));
            }
            Err(Status::unauthenticated(advice).into_http())
        };
        async move {
            match call {
                Ok(call) => call.await,
                Err(answer) => Ok::<_, Infallible>(answer),
            }
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(16);
    builder.keep_alive_interval(limits::STALL).keep_alive_timeout(limits::SILENCE);
    // An upload that waits for its turn must leave room for the rank's other calls.
    builder.initial_stream_window_size(STREAM_WINDOW);
    builder.initial_connection_window_size(4 * STREAM_WINDOW);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let is_open = timeout(limits::SILENCE, &mut connection).await.is_err();
    if is_open && is_admitted && has_called.load(Ordering::Relaxed) {
        let _any_end_is_the_same = connection.await;
    }
    if let Some(&who) = caller.who.get() {
        caller.hub.change(|job| job.leave(who, Presence::Lost, ""));
    }
}

fn token_advice() -> String {
    format!("set {TOKEN} to the token in the link that the debugger printed")
}

fn is_own_user(stream: &TcpStream) -> bool {
    let ask = || identify_peer(stream.local_addr()?, stream.peer_addr()?);
    matches!(ask(), Ok(Peer::SameUser))
}

struct Caller {
    hub: Arc<Hub>,
    peer: Option<SocketAddr>,
    who: OnceLock<RankId>,
}

impl Caller {
    /// Tells the page. Only a process that was let in may name its program.
    fn refuse(&self, program: &str, reason: &str) {
        let program = if program.is_empty() { "A job" } else { program };
        let place = self.peer.map(|it| format!(" at {}", it.ip().to_canonical()));
        let who = format!("{program}{}", place.unwrap_or_default());
        self.hub.change(|job| job.refusals.add(who, reason));
    }

    fn who(&self) -> Result<RankId, String> {
        let who = *self.who.get().ok_or("the first call on a connection is SendMetadata")?;
        self.hub.job().attached(who).map(|_| who)
    }

    fn hello(&self, metadata: &Metadata) -> Result<Option<Cmd>, String> {
        if metadata.training_done {
            let presence =
                if metadata.failure.is_empty() { Presence::Finished } else { Presence::Failed };
            let who = self.who.get().ok_or("no job has attached on this connection")?;
            self.hub.change(|job| job.leave(*who, presence, &metadata.failure));
            return Ok(None);
        }
        // A client that doesn't say is the only rank of its job.
        let member =
            metadata.member.clone().unwrap_or(Member { world_size: 1, ..Member::default() });
        let who = *self.who.get_or_init(|| RankId::new(member.rank));
        let process = Process {
            job: clip(&member.job),
            world_size: member.world_size,
            host: clip(&member.host),
            pid: member.pid,
            program: clip(&member.program),
            is_extended: metadata.member.is_some(),
        };
        let joined = self.hub.change(|job| job.join(who, process, status(metadata).at));
        joined.inspect_err(|reason| self.refuse(&clip(&member.program), reason))?;
        Ok(Some(Cmd::VersionMatched(true)))
    }

    /// Asks `next` whenever the rank is woken, until it has a command.
    async fn command(
        &self,
        who: RankId,
        next: fn(&mut Job, RankId) -> Result<Option<Command>, String>,
    ) -> Result<Option<Cmd>, String> {
        let mut woken = self.hub.job().attached(who)?.waker.subscribe();
        loop {
            if let Some(command) = next(&mut self.hub.job(), who)? {
                self.hub.tell_pages();
                return Ok(Some(commands::write(command)));
            }
            woken.changed().await.map_err(|_| "another process has taken this rank's place")?;
        }
    }

    async fn wait(&self, metadata: &Metadata) -> Result<Option<Cmd>, String> {
        let who = self.who()?;
        self.hub.change(|job| job.stopped(who, status(metadata)))?;
        self.command(who, Job::next_command).await
    }

    async fn listen_for_command(&self, metadata: &Metadata) -> Result<Option<Cmd>, String> {
        let (who, deadline) = (self.who()?, Instant::now() + LISTEN_PERIOD);
        if self.hub.job().listening(who, status(metadata))? {
            self.hub.tell_pages();
        }
        let urgent = timeout_at(deadline, self.command(who, Job::interruption)).await;
        urgent.unwrap_or_else(|_| Ok(self.hub.job().reminder(who)?.map(commands::write)))
    }
}

fn status(metadata: &Metadata) -> job::Status {
    // A plain client says only its step.
    let plain = Point::end_of(u64::try_from(metadata.cur_step).unwrap_or(0));
    let at = metadata.position.map_or(plain, Point::from);
    let health = metadata.health.as_ref().map(sample);
    // A program with no graph of its collectives says only this.
    let wait = health.as_ref().filter(|it| it.waiting >= LISTEN_PERIOD.as_secs_f64());
    let collective = match wait {
        Some(wait) if metadata.collective.is_empty() => wait.call.clone(),
        _ => clip(&metadata.collective),
    };
    job::Status { at, node: clip(&metadata.cur_node), collective, health }
}

fn sample(sent: &Health) -> job::Sample {
    let waits_for = Vec::from_iter(sent.waits_for.iter().copied().take(limits::AWAITED_RANKS));
    job::Sample {
        elapsed: sent.elapsed,
        waited: sent.waited,
        call: clip(&sent.call),
        site: clip(&sent.site),
        waiting: sent.waiting,
        unlisted: sent.waits_for.len() - waits_for.len(),
        waits_for,
    }
}

fn reply(outcome: Result<Option<Cmd>, String>) -> Reply {
    Ok(Response::new(match outcome {
        Ok(cmd) => EventReply { cmd, extended: true, ..Default::default() },
        Err(reason) => EventReply {
            status: event_reply::Status::Failed.into(),
            extended: true,
            reason,
            cmd: None,
        },
    }))
}

async fn received(upload: impl Future<Output = Result<(), String>>) -> Reply {
    reply(upload.await.map(|()| None))
}

#[tonic::async_trait]
impl EventListener for Caller {
    async fn wait_cmd(&self, request: Request<Metadata>) -> Reply {
        reply(self.wait(request.get_ref()).await)
    }

    async fn listen(&self, request: Request<Metadata>) -> Reply {
        reply(self.listen_for_command(request.get_ref()).await)
    }

    async fn send_metadata(&self, request: Request<Metadata>) -> Reply {
        reply(self.hello(request.get_ref()))
    }

    async fn send_graph(&self, request: Request<Streaming<Chunk>>) -> Reply {
        let chunks = request.into_inner();
        received(async { uploads::graphs(&self.hub, self.who()?, chunks, false).await }).await
    }

    async fn send_multi_graphs(&self, request: Request<Streaming<Chunk>>) -> Reply {
        let chunks = request.into_inner();
        received(async { uploads::graphs(&self.hub, self.who()?, chunks, true).await }).await
    }

    async fn send_tensors(&self, request: Request<Streaming<TensorProto>>) -> Reply {
        let pieces = request.into_inner();
        received(async { uploads::tensor(&self.hub, self.who()?, pieces).await }).await
    }

    async fn send_tensor_stats(&self, request: Request<Streaming<TensorSummary>>) -> Reply {
        let summaries = request.into_inner();
        received(async { uploads::statistics(&self.hub, self.who()?, summaries).await }).await
    }

    async fn send_watchpoint_hits(&self, request: Request<Streaming<WatchpointHit>>) -> Reply {
        let hits = request.into_inner();
        received(async { uploads::hits(&self.hub, self.who()?, hits).await }).await
    }

    async fn send_tensor_base(&self, _: Request<Streaming<TensorBase>>) -> Reply {
        reply(Err("no shape was asked for".into()))
    }

    /// The connection says whether a rank is there, so any connection may send these.
    async fn send_heartbeat(&self, request: Request<Heartbeat>) -> Reply {
        reply(match request.get_ref().period {
            5..=3600 => Ok(None),
            period => Err(format!("a heartbeat's period is 5 to 3600 seconds, not {period}")),
        })
    }
}
