//! A gRPC client on one HTTP/2 connection.
//!
//! It never reconnects: a server knows a rank by its connection, and would not know the next.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, TE};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rankwise_settings::debugger::TOKEN;
use rankwise_transport::cipher;
use rankwise_transport::net::{Peer, identify_peer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::encrypted::{Alarm, Encrypted};
use crate::proto::event_listener_client::EventListenerClient;

/// A call that no server has. Its answer shows that the connection has been accepted.
const KNOCK: &str = "/rankwise.v1.Access/Knock";

/// Its clones share the connection, which closes with the last.
pub(crate) type Client = EventListenerClient<Connection>;

#[derive(Clone)]
pub(crate) struct Connection(SendRequest<Body>);

/// Connects to `HOST:PORT`, with no deadline. The current runtime drives the connection, which is
/// encrypted unless the server is on this host.
pub(crate) async fn connect(
    address: &str,
    token: Option<&str>,
    alarm: Alarm,
) -> io::Result<Client> {
    let origin = Uri::try_from(format!("http://{address}")).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is not HOST:PORT"))
    })?;
    let encrypted = match token {
        Some(token) => Encrypted::connect(dial(address).await?, token, alarm).await,
        None => Ok(None),
    };
    let sender = match encrypted {
        Ok(Some(stream)) => speak_http2(stream).await?,
        Ok(None) => connect_in_the_clear(address, token.is_some()).await?,
        Err(error) if cipher::Error::of(&error) == Some(cipher::Error::OtherKey) => {
            return Err(distrust(lacks_token()));
        }
        Err(error) => return Err(error),
    };
    Ok(Client::with_origin(Connection(sender), origin))
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

async fn speak_http2(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<SendRequest<Body>> {
    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (sender, driver) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(driver);
    Ok(sender)
}

/// Sends only an empty call before it has checked the server.
async fn connect_in_the_clear(address: &str, has_token: bool) -> io::Result<SendRequest<Body>> {
    let stream = dial(address).await?;
    let (local, peer) = (stream.local_addr()?, stream.peer_addr()?);
    let mut sender = speak_http2(stream).await?;
    let call = Request::post(format!("http://{address}{KNOCK}"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers");
    let call = call.body(Body::empty()).map_err(io::Error::other)?;
    sender.send_request(call).await.map_err(|_| io::Error::other("it hung up"))?;
    // Only now: the kernel knows no owner of a connection that has yet to be accepted.
    let owner = match identify_peer(local, peer) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Peer::Elsewhere,
        found => found?,
    };
    check_server(owner, local, peer, has_token).map_err(distrust)?;
    Ok(sender)
}

/// Any user can take a free port, and a server may read all of a job's tensors. So may the network.
fn check_server(
    owner: Peer,
    local: SocketAddr,
    peer: SocketAddr,
    has_token: bool,
) -> Result<(), String> {
    let is_on_this_host = peer.ip().to_canonical().is_loopback() || peer.ip() == local.ip();
    match owner {
        Peer::SameUser | Peer::OtherUser(0) => Ok(()),
        _ if has_token => Err(lacks_token()),
        Peer::OtherUser(user) => Err(format!(
            "it belongs to another user, with id {user}. To trust it, set {TOKEN} to the token \
             in its page's link"
        )),
        Peer::Gone | Peer::Elsewhere if is_on_this_host => Ok(()),
        Peer::Gone | Peer::Elsewhere => Err(format!(
            "it is on another host, and tensors would cross the network in the clear. For \
             `rankwise debug`, set {TOKEN} to the token in its page's link. For MindInsight, \
             forward its port to this host with `ssh -L`"
        )),
    }
}

fn lacks_token() -> String {
    format!("it does not have the token that is in {TOKEN}")
}

fn distrust(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = Pin<Box<dyn Future<Output = hyper::Result<Self::Response>> + Send>>;

    /// A closed connection fails the call. An error from here would look like a server's refusal.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_goes_in_the_clear_to_another_host() {
        let check = |local: &str, peer: &str, has_token| {
            check_server(Peer::Elsewhere, local.parse().unwrap(), peer.parse().unwrap(), has_token)
        };
        assert!(check("192.0.2.1:9", "192.0.2.2:1", false).unwrap_err().contains("another host"));
        assert_eq!(check("192.0.2.1:9", "192.0.2.2:1", true), Err(lacks_token()));
        // The kernel may not say whose a socket on this host is.
        assert_eq!(check("192.0.2.1:9", "192.0.2.1:1", false), Ok(()));
        assert_eq!(check("127.0.0.1:9", "127.0.0.2:1", false), Ok(()));
    }
}
