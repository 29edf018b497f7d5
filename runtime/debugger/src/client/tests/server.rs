//! A server on loopback that does only what a test tells it to.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::sync::{Mutex, mpsc as commands, oneshot};
use tonic::codegen::Service;
use tonic::{Request, Response, Status, Streaming};

use crate::proto::event_listener_server::{EventListener, EventListenerServer};
use crate::proto::event_reply::Cmd;
use crate::proto::*;

type Reply = Result<Response<EventReply>, Status>;

#[derive(Debug)]
pub enum Call {
    Metadata(Metadata),
    Wait(Metadata),
    /// With the number of chunks, and whether they came by the call for several.
    Graphs(Vec<GraphProto>, usize, bool),
    Tensors(Vec<TensorProto>),
    Hits(Vec<WatchpointHit>),
    Bases(Vec<TensorBase>),
    Summaries(Vec<TensorSummary>),
}

#[derive(Default)]
pub struct Faults {
    pub is_frozen: AtomicBool,
    pub refuses_tensors: AtomicBool,
}

struct Mock {
    is_extended: bool,
    faults: Arc<Faults>,
    health: Arc<std::sync::Mutex<Health>>,
    calls: mpsc::Sender<Call>,
    waits: Mutex<commands::UnboundedReceiver<Cmd>>,
    listens: Mutex<commands::UnboundedReceiver<Cmd>>,
}

fn reply(cmd: Option<Cmd>) -> Reply {
    Ok(Response::new(EventReply { cmd, ..EventReply::default() }))
}

impl Mock {
    async fn take<M>(&self, stream: Request<Streaming<M>>, call: fn(Vec<M>) -> Call) -> Reply {
        let (mut stream, mut all) = (stream.into_inner(), Vec::new());
        while let Some(message) = stream.message().await? {
            all.push(message);
        }
        let _ = self.calls.send(call(all));
        reply(None)
    }
}

fn graphs(chunks: Vec<Chunk>, is_several: bool) -> Call {
    let whole = |chunks: &[Chunk]| {
        let bytes = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.buffer.to_vec()));
        GraphProto::decode(&bytes[..]).unwrap()
    };
    let graphs = chunks.split_inclusive(|chunk| chunk.finished).map(whole).collect();
    Call::Graphs(graphs, chunks.len(), is_several)
}

#[tonic::async_trait]
impl EventListener for Mock {
    async fn wait_cmd(&self, request: Request<Metadata>) -> Reply {
        let _ = self.calls.send(Call::Wait(request.into_inner()));
        reply(self.waits.lock().await.recv().await)
    }

    async fn send_metadata(&self, request: Request<Metadata>) -> Reply {
        let _ = self.calls.send(Call::Metadata(request.into_inner()));
        let (cmd, extended) = (Some(Cmd::VersionMatched(true)), self.is_extended);
        Ok(Response::new(EventReply { cmd, extended, ..EventReply::default() }))
    }

    async fn send_graph(&self, stream: Request<Streaming<Chunk>>) -> Reply {
        self.take(stream, |chunks| graphs(chunks, false)).await
    }

    async fn send_multi_graphs(&self, stream: Request<Streaming<Chunk>>) -> Reply {
        self.take(stream, |chunks| graphs(chunks, true)).await
    }

    async fn send_tensors(&self, stream: Request<Streaming<TensorProto>>) -> Reply {
        if self.faults.refuses_tensors.load(Ordering::SeqCst) {
            return Err(Status::unknown("Bad file descriptor"));
        }
        self.take(stream, Call::Tensors).await
    }

    async fn send_watchpoint_hits(&self, stream: Request<Streaming<WatchpointHit>>) -> Reply {
        self.take(stream, Call::Hits).await
    }

    async fn send_tensor_base(&self, stream: Request<Streaming<TensorBase>>) -> Reply {
        self.take(stream, Call::Bases).await
    }

    async fn send_tensor_stats(&self, stream: Request<Streaming<TensorSummary>>) -> Reply {
        self.take(stream, Call::Summaries).await
    }

    async fn send_heartbeat(&self, _: Request<Heartbeat>) -> Reply {
        if self.faults.is_frozen.load(Ordering::SeqCst) {
            std::future::pending::<()>().await;
        }
        reply(None)
    }

    async fn listen(&self, request: Request<Metadata>) -> Reply {
        if !self.is_extended {
            return Err(Status::unimplemented("Method not found!"));
        }
        request.get_ref().position.ok_or_else(|| Status::failed_precondition("no hello yet"))?;
        *self.health.lock().unwrap() = request.into_inner().health.unwrap_or_default();
        reply(self.listens.lock().await.recv().await)
    }
}

/// Dropping it closes its connections, as its death would.
pub struct Server {
    pub address: String,
    pub faults: Arc<Faults>,
    /// From the last Listen.
    pub health: Arc<std::sync::Mutex<Health>>,
    calls: mpsc::Receiver<Call>,
    waits: commands::UnboundedSender<Cmd>,
    listens: commands::UnboundedSender<Cmd>,
    _life: oneshot::Sender<()>,
}

impl Server {
    pub fn start(is_extended: bool) -> Self {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let (address, faults) =
            (socket.local_addr().unwrap().to_string(), Arc::<Faults>::default());
        let (calls, life) = (mpsc::channel(), oneshot::channel::<()>());
        let (waits, listens) = (commands::unbounded_channel(), commands::unbounded_channel());
        let health = Arc::<std::sync::Mutex<Health>>::default();
        let service = EventListenerServer::new(Mock {
            is_extended,
            faults: faults.clone(),
            health: health.clone(),
            calls: calls.0,
            waits: waits.1.into(),
            listens: listens.1.into(),
        });
        let accept = async move {
            let socket = tokio::net::TcpListener::from_std(socket).unwrap();
            while let Ok((stream, _)) = socket.accept().await {
                stream.set_nodelay(true).unwrap();
                let service = service.clone();
                let service = service_fn(move |request| service.clone().call(request));
                let builder = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
            }
        };
        std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept);
            runtime.block_on(life.1)
        });
        Self {
            address,
            faults,
            health,
            calls: calls.1,
            waits: waits.0,
            listens: listens.0,
            _life: life.0,
        }
    }

    #[track_caller]
    pub fn next(&self) -> Call {
        self.calls.recv_timeout(Duration::from_secs(90)).expect("the job made no call")
    }

    /// Answers the WaitCMD that is open.
    pub fn say(&self, command: Cmd) {
        self.waits.send(command).unwrap();
    }

    /// Answers the Listen that is open.
    pub fn interrupt(&self, command: Cmd) {
        self.listens.send(command).unwrap();
    }

    /// Takes the hello, the graphs and the first stop.
    #[track_caller]
    pub fn greet(&self) -> Vec<GraphProto> {
        assert!(matches!(self.next(), Call::Metadata(hello) if !hello.training_done));
        let Call::Graphs(graphs, ..) = self.next() else { panic!("no graph") };
        self.stop();
        graphs
    }

    /// The hits before the next stop, and where that is.
    #[track_caller]
    pub fn stop(&self) -> (Vec<WatchpointHit>, Metadata) {
        match self.next() {
            Call::Hits(hits) => (hits, self.stop().1),
            Call::Wait(place) => (Vec::new(), place),
            other => panic!("{other:?} is no stop"),
        }
    }

    #[track_caller]
    pub fn run(&self, level: &str) -> (Vec<WatchpointHit>, Metadata) {
        self.say(run(level));
        self.stop()
    }

    /// A name that ends with `/` or is `*` is a scope.
    #[track_caller]
    pub fn watch(&self, id: i32, condition: Option<WatchCondition>, names: &[&str]) {
        let node = |name: &&str| WatchNode {
            node_name: name.trim_end_matches('/').into(),
            node_type: if name.ends_with(['/', '*']) { "scope" } else { "leaf" }.into(),
            ..WatchNode::default()
        };
        let (watch_nodes, delete) = (names.iter().map(node).collect(), condition.is_none());
        self.say(Cmd::SetCmd(SetCmd { watch_nodes, watch_condition: condition, delete, id }));
        self.stop();
    }

    #[track_caller]
    pub fn view(&self, name: &str, iter: &str, level: view_cmd::Level) -> Call {
        self.say(view(name, iter, level));
        let answer = self.next();
        self.stop();
        answer
    }

    #[track_caller]
    pub fn floats(&self, name: &str, iter: &str) -> Vec<f32> {
        floats(self.view(name, iter, view_cmd::Level::Value))
    }
}

pub fn condition(kind: watch_condition::Condition, parameters: &[(&str, f64)]) -> WatchCondition {
    let parameter = |&(name, value): &(&str, f64)| watch_condition::Parameter {
        name: name.into(),
        value,
        ..Default::default()
    };
    WatchCondition {
        condition: kind.into(),
        value: 0.0,
        params: parameters.iter().map(parameter).collect(),
    }
}

pub fn run(level: &str) -> Cmd {
    Cmd::RunCmd(RunCmd { run_level: level.into(), ..RunCmd::default() })
}

pub fn view(name: &str, iter: &str, level: view_cmd::Level) -> Cmd {
    let (node_name, slot, iter) = (Some(name.into()), Some("0".into()), Some(iter.into()));
    let tensors = vec![TensorProto { node_name, slot, iter, ..TensorProto::default() }];
    Cmd::ViewCmd(ViewCmd { tensors, level: level.into(), max_bytes: 0 })
}

#[track_caller]
pub fn floats(call: Call) -> Vec<f32> {
    let Call::Tensors(chunks) = call else { panic!("{call:?} is no tensor") };
    assert_eq!(chunks.iter().position(|chunk| chunk.finished()), Some(chunks.len() - 1));
    let words = chunks.iter().flat_map(|chunk| chunk.tensor_content().as_chunks().0);
    words.map(|word| f32::from_le_bytes(*word)).collect()
}
