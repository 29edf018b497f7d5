//! A page and ranks that are worked by hand.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use prost::Message;
use serde_json::{Value, json};
use tokio::runtime::{self, Runtime};
use tonic::codegen::tokio_stream::iter;

use crate::client::protocol::connection::{Client, connect};
use crate::proto::event_reply::Cmd;
use crate::proto::watchpoint_hit::Cause;
use crate::proto::*;
use crate::server::{Options, Server};

pub const END: u64 = u64::MAX;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

static RUNTIME: LazyLock<&Runtime> = LazyLock::new(|| {
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let runtime = &*Box::leak(Box::new(runtime));
    thread::spawn(|| runtime.block_on(std::future::pending::<()>()));
    runtime
});

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await.expect("it hangs") })
}

#[derive(Clone, Copy)]
pub struct Page {
    pub address: SocketAddr,
    pub jobs: SocketAddr,
    pub token: &'static str,
    /// A header that says what it shows, if it sends one.
    pub seen: &'static str,
}

impl Page {
    pub fn start() -> Self {
        Self::with(Options::default())
    }

    pub fn with(options: Options) -> Self {
        let server = Server::bind(&Options { port: 0, http_port: 0, ..options }).unwrap();
        let token = server.token().unwrap().to_owned().leak();
        let page =
            Self { address: server.page_address(), jobs: server.job_address(), token, seen: "" };
        thread::spawn(|| server.serve());
        page
    }

    /// A tab that goes on showing what is there now.
    pub fn frozen(self) -> Self {
        let state = self.state();
        let seen =
            json!({"run": state["run"], "job": state["job"], "hit": state["pausedBy"]["id"]});
        Self { seen: format!("\r\nRankwise-Seen: {seen}").leak(), ..self }
    }

    /// Sends a request line and headers, and returns the status, the headers and the body.
    pub fn send(self, head: &str, body: &str) -> (u16, String, Vec<u8>) {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = body.len();
        let request =
            format!("{head}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = Vec::new();
        stream.read_to_end(&mut response).unwrap();
        let end = response.windows(4).position(|it| it == b"\r\n\r\n").unwrap();
        let head = String::from_utf8_lossy(&response[..end]).into_owned();
        (head[9..12].parse().unwrap(), head, response.split_off(end + 4))
    }

    pub fn bytes(self, call: &str, body: &Value) -> Result<Vec<u8>, String> {
        let head = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
        match self.send(
            &format!(
                "POST /api/{call} {head}\r\nAuthorization: Bearer {}{}",
                self.token, self.seen
            ),
            &body.to_string(),
        ) {
            (200, _, body) => Ok(body),
            (.., reason) => Err(String::from_utf8(reason).unwrap()),
        }
    }

    pub fn try_ask(self, call: &str, body: Value) -> Result<Value, String> {
        Ok(serde_json::from_slice(&self.bytes(call, &body)?).unwrap())
    }

    #[track_caller]
    pub fn ask(self, call: &str, body: Value) -> Value {
        self.try_ask(call, body).unwrap()
    }

    /// Asks for a tensor, which waits for a rank's answer.
    pub fn view(self, wish: Value) -> JoinHandle<Result<Value, String>> {
        thread::spawn(move || self.try_ask("view", wish))
    }

    pub fn state(self) -> Value {
        self.ask("state", json!({}))
    }

    #[track_caller]
    pub fn until(self, pointer: &str, expected: impl Into<Value>) -> Value {
        let (start, expected, mut state) = (Instant::now(), expected.into(), self.state());
        while state.pointer(pointer) != Some(&expected) {
            assert!(start.elapsed() < PATIENCE, "{pointer} is not {expected} in {state}");
            state = self.ask("state", json!({"version": state["version"]}));
        }
        state
    }

    pub fn watch_all(self, pauses: bool) {
        self.ask("watch", json!({"condition": "non_finite", "target": "all", "pauses": pauses}));
    }

    /// The rank and node of each hit on the first page.
    pub fn hits(self) -> Vec<String> {
        let hits = self.ask("hits", json!({}));
        let short =
            |it: &Value| format!("{} {}", it["rank"], it["tensors"][0]["node"].as_str().unwrap());
        hits["hits"].as_array().unwrap().iter().map(short).collect()
    }

    pub fn try_connect(self, token: Option<&str>) -> Result<Client, String> {
        let client = block_on(connect(&self.jobs.to_string(), token, Default::default()));
        client.map_err(|error| error.to_string())
    }

    pub fn connect(self, token: Option<&str>) -> Rank {
        Rank { client: self.try_connect(token).unwrap(), at: Metadata::default(), waiting: None }
    }

    /// A rank that has sent [`graph`].
    pub fn join(self, rank: u32, world_size: u32) -> Rank {
        let mut joined = self.connect(None);
        assert_eq!(joined.hello("job", rank, world_size).cmd, Some(Cmd::VersionMatched(true)));
        assert_eq!(joined.send_graph(graph("train").encode_to_vec()).reason, "");
        joined.move_to(0, END);
        joined
    }

    /// Ranks with a watchpoint for what isn't finite, which have been let into step 1.
    pub fn running<const N: usize>(self, pauses: bool) -> [Rank; N] {
        self.watch_all(pauses);
        let mut ranks = std::array::from_fn(|rank| self.join(rank as u32, N as u32));
        self.ask("order", json!("run"));
        for rank in &mut ranks {
            assert!(matches!(rank.command(), Cmd::SetCmd(_)));
            rank.runs("step");
        }
        ranks
    }
}

/// `w -> net/exp -> net/sum`, of which the last is a collective.
pub fn graph(name: &str) -> GraphProto {
    let node = |id: &str, full_name: &str, op: &str, input: &str| NodeProto {
        name: Some(id.into()),
        full_name: Some(full_name.into()),
        op_type: Some(op.into()),
        input: vec![InputProto { name: Some(input.into()), r#type: None }],
        source_address: Some(format!("# In file model.rs:{id}/{op}()/")),
        collective: Some(op == "all_reduce"),
        ..Default::default()
    };
    GraphProto {
        name: Some(name.into()),
        node: vec![node("1", "net/exp", "exp", "w"), node("2", "net/sum", "all_reduce", "1")],
        parameters: vec![ParameterProto { name: Some("w".into()), ..Default::default() }],
        ..Default::default()
    }
}

pub fn named(node: &str) -> TensorProto {
    TensorProto { node_name: Some(node.into()), slot: Some("0".into()), ..Default::default() }
}

pub fn vector(values: &[f32]) -> TensorProto {
    TensorProto {
        tensor_content: Some(values.iter().flat_map(|value| value.to_le_bytes()).collect()),
        dims: vec![values.len() as i64],
        data_type: Some(DataType::DtFloat32.into()),
        finished: Some(true),
        ..Default::default()
    }
}

pub struct Rank {
    pub client: Client,
    pub at: Metadata,
    waiting: Option<tokio::task::JoinHandle<EventReply>>,
}

impl Rank {
    pub fn hello(&mut self, job: &str, rank: u32, world_size: u32) -> EventReply {
        let member = Some(Member { rank, world_size, job: job.into(), ..Default::default() });
        self.send_metadata(Metadata { member, ..Default::default() })
    }

    pub fn send_metadata(&mut self, metadata: Metadata) -> EventReply {
        block_on(self.client.send_metadata(metadata)).unwrap().into_inner()
    }

    pub fn send_graph(&mut self, encoded: Vec<u8>) -> EventReply {
        let chunk = |piece: &[u8]| Chunk { buffer: piece.to_vec().into(), finished: false };
        let chunks = Vec::from_iter(encoded.chunks(3 << 20).map(chunk));
        block_on(self.client.send_graph(iter(chunks))).unwrap().into_inner()
    }

    pub fn send_tensor(&mut self, pieces: Vec<TensorProto>) -> EventReply {
        block_on(self.client.send_tensors(iter(pieces))).unwrap().into_inner()
    }

    pub fn move_to(&mut self, step: u64, order: u64) -> &mut Self {
        self.at.position = Some(Position { step, order });
        self
    }

    /// Stops after a node.
    pub fn passes(&mut self, node: &str, step: u64, order: u64) -> &mut Self {
        self.at.cur_node = node.into();
        self.move_to(step, order)
    }

    #[track_caller]
    pub fn runs_to(&mut self, node: &str) -> &mut Self {
        assert_eq!(self.runs("node").cmd, Some(run_cmd::Cmd::NodeName(node.into())));
        self
    }

    pub fn hit_of(&self, node: &str, cause: Cause) -> WatchpointHit {
        let (tensor, position, inputs) = (Some(named(node)), self.at.position, vec![named("w")]);
        WatchpointHit { tensor, id: 1, position, cause: cause.into(), inputs, ..Default::default() }
    }

    pub fn send_hits(&mut self, hits: Vec<WatchpointHit>) -> &mut Self {
        let reply = block_on(self.client.send_watchpoint_hits(iter(hits))).unwrap();
        assert_eq!(reply.get_ref().reason, "");
        self
    }

    pub fn hit(&mut self, node: &str, cause: Cause) -> &mut Self {
        self.send_hits(vec![self.hit_of(node, cause)])
    }

    /// Calls `WaitCMD`, unless a call is open, and leaves it open.
    pub fn wait(&mut self) -> &mut Self {
        let (mut client, at) = (self.client.clone(), self.at.clone());
        let call = async move { client.wait_cmd(at).await.unwrap().into_inner() };
        self.waiting.get_or_insert_with(|| RUNTIME.spawn(call));
        self
    }

    pub fn reply(&mut self) -> EventReply {
        block_on(self.wait().waiting.take().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn command(&mut self) -> Cmd {
        let reply = self.reply();
        reply.cmd.expect(&reply.reason)
    }

    #[track_caller]
    pub fn runs(&mut self, level: &str) -> RunCmd {
        match self.command() {
            Cmd::RunCmd(run) if run.run_level == level => run,
            other => panic!("{other:?} is not a run at level {level}"),
        }
    }

    #[track_caller]
    pub fn is_asked_for(&mut self, node: &str) -> ViewCmd {
        match self.command() {
            Cmd::ViewCmd(view) if view.tensors[0].node_name() == node => view,
            other => panic!("{other:?} is not a view of {node}"),
        }
    }

    #[track_caller]
    pub fn shows(&mut self, node: &str, values: &[f32]) -> &mut Self {
        self.is_asked_for(node);
        assert_eq!(self.send_tensor(vec![vector(values)]).reason, "");
        self
    }

    pub fn listen(&mut self) -> Option<Cmd> {
        block_on(self.client.listen(self.at.clone())).unwrap().into_inner().cmd
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.waiting.take().inspect(|call| call.abort());
    }
}
