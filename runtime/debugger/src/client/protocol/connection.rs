//! A gRPC client on one HTTP/2 connection.
//!
//! It never reconnects: a server knows a rank by its connection, and would not know the next.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, TE};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rankwise_settings::debugger::TOKEN;
use rankwise_transport::net::{Peer, identify_peer};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::proof;
use crate::proto::event_listener_client::EventListenerClient;

/// Its clones share the connection, which closes with the last.
pub(crate) type Client = EventListenerClient<Connection>;

#[derive(Clone)]
pub(crate) struct Connection {
    sender: SendRequest<Body>,
    authorization: Option<HeaderValue>,
}

/// Connects to `HOST:PORT`, with no deadline. The current runtime drives the connection.
pub(crate) async fn connect(address: &str, token: Option<&str>) -> io::Result<Client> {
    let invalid = |what: String| io::Error::new(io::ErrorKind::InvalidInput, what);
    let origin = Uri::try_from(format!("http://{address}"))
        .map_err(|_| invalid(format!("{address:?} is not HOST:PORT")))?;
    let authorization = token
        .map(|token| HeaderValue::try_from(format!("Bearer {token}")))
        .transpose()
        .map_err(|_| invalid("the token has a control character".into()))?;
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (local, peer) = (stream.local_addr()?, stream.peer_addr()?);
    let (mut sender, driver) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(driver);
    let challenge = proof::random()?;
    let call = Request::post(format!("http://{address}{}", proof::PATH))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .header(proof::CHALLENGE, &challenge);
    let call = call.body(Body::empty()).map_err(io::Error::other)?;
    let reply = sender.send_request(call).await.map_err(|_| io::Error::other("it hung up"))?;
    // Only now: the kernel knows no owner of a connection that has yet to be accepted.
    check_server(local, peer, token.map(|it| proof::check(it, &challenge, reply.headers())))?;
    Ok(Client::with_origin(Connection { sender, authorization }, origin))
}

/// Any user can take a free port, and a server may read all of a job's tensors. `proven` is what
/// [`proof::check`] found, if the job has a token.
fn check_server(
    local: SocketAddr,
    peer: SocketAddr,
    proven: Option<Option<SocketAddr>>,
) -> io::Result<()> {
    let owner = match identify_peer(local, peer) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Peer::Elsewhere,
        found => found?,
    };
    let reason = match (owner, proven) {
        (Peer::SameUser | Peer::OtherUser(0), _) => return Ok(()),
        (Peer::OtherUser(user), Some(Some(caller)))
            if caller.port() != local.port() || caller.ip() != local.ip().to_canonical() =>
        {
            format!("it is a relay of another user, with id {user}")
        }
        // Between hosts, an address may be translated on the way.
        (_, Some(Some(_))) => return Ok(()),
        (_, Some(None)) => format!("it does not have the token that is in {TOKEN}"),
        (Peer::OtherUser(user), None) => format!(
            "it belongs to another user, with id {user}. To trust it, set {TOKEN} to the token \
             in its page's link"
        ),
        (Peer::Gone | Peer::Elsewhere, None) => return Ok(()),
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, reason))
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = Pin<Box<dyn Future<Output = hyper::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(value) = &self.authorization {
            request.headers_mut().insert(AUTHORIZATION, value.clone());
        }
        Box::pin(self.sender.send_request(request))
    }
}
