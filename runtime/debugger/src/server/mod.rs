//! The server behind `rankwise debug`: jobs attach to one port, and its page is on another.
//!
//! ```no_run
//! use rankwise_debugger::server::{Options, Server};
//!
//! let server = Server::bind(&Options::default())?;
//! println!("RANKWISE_DEBUGGER={}", server.job_address());
//! println!("http://{}/#token={}", server.page_address(), server.token().unwrap_or_default());
//! server.serve();
//! # Ok::<(), rankwise_debugger::server::Error>(())
//! ```
//!
//! It serves one job at a time. Graphs, hits and viewed tensors stay until the next job attaches,
//! and watchpoints stay for that job too. A client that speaks MindSpore's protocol without
//! rankwise's extensions is a job of one rank, and can attach only where no token is needed.
//!
//! | What | Limit | Beyond it |
//! |---|---|---|
//! | Tensors | [`Options::tensor_memory`], and 4,096 | The one used longest ago goes. Those of the first origins stay, in up to half |
//! | One tensor | A quarter of that memory | Only its shape and statistics are shown |
//! | Tensors fetched for hits | Those of a rank's first 32 origins and 32 other hits in a step | They are fetched when viewed |
//! | Hits | 10,000 | The first 5,000, origins and the latest stay |
//! | A graph | 200,000 nodes, and 64 MiB | It is refused, and the job still runs |
//! | A job's graphs | 256 MiB, and 256 a rank | The same |
//! | Ranks; watchpoints | 4,096; 256 | They are refused |

mod graph;
mod hub;
mod job;
mod limits;
mod protocol;
mod tensor;
#[cfg(test)]
mod tests;
mod token;
mod watchpoint;
mod web;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rankwise_transport::net::{Peer, identify_peer};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::Semaphore;

use self::hub::Hub;
use self::token::Token;

/// Where a [`Server`] listens, and what it may hold.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The address of the port for jobs. The default is 127.0.0.1.
    pub address: IpAddr,
    /// The address of the page, which is not encrypted. By default it is `address` if that is a
    /// loopback address, and otherwise 127.0.0.1.
    pub http_address: Option<IpAddr>,
    /// The port for jobs, or 0 for a free one. The default is 50051.
    pub port: u16,
    /// The port of the page, or 0 for a free one. The default is 8051.
    pub http_port: u16,
    /// What jobs and the page must have. If there is none, one is made, and on loopback the
    /// jobs of this user may then do without it.
    pub token: Option<String>,
    /// The most bytes of tensors to hold, a quarter of which one may take. The default is 1 GiB.
    pub tensor_memory: usize,
}

impl Options {
    fn page_ip(&self) -> IpAddr {
        let loopback = Some(self.address).filter(IpAddr::is_loopback);
        self.http_address.or(loopback).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    fn admits_own_user(&self) -> bool {
        self.token.is_none() && self.address.is_loopback() && can_tell_users(self.address)
    }
}

/// Some sandboxes' kernels don't say whose a socket is.
fn can_tell_users(address: IpAddr) -> bool {
    let ask = || {
        let listener = std::net::TcpListener::bind((address, 0))?;
        let client = std::net::TcpStream::connect(listener.local_addr()?)?;
        identify_peer(client.peer_addr()?, client.local_addr()?)
    };
    matches!(ask(), Ok(Peer::SameUser))
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            http_address: None,
            port: crate::options::USUAL_PORT,
            http_port: 8051,
            token: None,
            tensor_memory: 1 << 30,
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("address", &self.address)
            .field("http_address", &self.http_address)
            .field("port", &self.port)
            .field("http_port", &self.http_port)
            .field("tensor_memory", &self.tensor_memory)
            .finish_non_exhaustive()
    }
}

/// Why a [`Server`] could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A port could not be opened.
    #[error("cannot listen on {address}")]
    Listen {
        /// The address that was asked for.
        address: SocketAddr,
        /// The system's reason.
        source: io::Error,
    },
    /// The token is too short, or would not fit in a link.
    #[error("a token must be 16 to 256 letters, digits or any of -._~")]
    Token,
    /// The system refused a resource.
    #[error("cannot start the debugger's server")]
    System(#[source] io::Error),
}

/// A debugger with its two ports open.
pub struct Server {
    jobs: (TcpListener, SocketAddr),
    pages: (TcpListener, SocketAddr),
    hub: Arc<Hub>,
    runtime: Runtime,
}

impl Server {
    /// Opens the ports. Connections wait there until [`serve`](Self::serve).
    pub fn bind(options: &Options) -> Result<Self, Error> {
        let token = match &options.token {
            Some(text) => Token::new(text).ok_or(Error::Token)?,
            None => Token::random().map_err(Error::System)?,
        };
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(limits::WORKERS);
        let runtime = builder.build().map_err(Error::System)?;
        let listen = |ip, port| {
            let address = SocketAddr::new(ip, port);
            let _context = runtime.enter();
            let listener = std::net::TcpListener::bind(address).and_then(|listener| {
                listener.set_nonblocking(true)?;
                // The ranks of a job arrive all at once.
                rustix::net::listen(&listener, limits::RANKS as i32)?;
                let bound = listener.local_addr()?;
                Ok((TcpListener::from_std(listener)?, bound))
            });
            listener.map_err(|source| Error::Listen { address, source })
        };
        let jobs = listen(options.address, options.port)?;
        let pages = listen(options.page_ip(), options.http_port)?;
        let run = token::random().map_err(Error::System)?;
        let hub = Arc::new(Hub::new(
            run,
            token,
            options.admits_own_user(),
            jobs.1,
            options.tensor_memory,
        ));
        Ok(Self { jobs, pages, hub, runtime })
    }

    /// Where jobs attach.
    pub fn job_address(&self) -> SocketAddr {
        self.jobs.1
    }

    /// Where the page is. Open `http://ADDRESS/#token=TOKEN`.
    pub fn page_address(&self) -> SocketAddr {
        self.pages.1
    }

    /// The token that it asks for. There is always one.
    pub fn token(&self) -> Option<&str> {
        Some(self.hub.token.as_str())
    }

    /// Whether the jobs of the user that this process runs as need no token.
    pub fn admits_own_user(&self) -> bool {
        self.hub.admits_own_user
    }

    /// Serves jobs and pages on this thread, until the process ends.
    pub fn serve(self) -> ! {
        let Self { jobs, pages, hub, runtime } = self;
        runtime.spawn(accept(jobs.0, limits::JOB_CONNECTIONS, hub.clone(), protocol::serve));
        match runtime.block_on(accept(pages.0, limits::PAGE_CONNECTIONS, hub, web::serve)) {}
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server(jobs on {}, page on {})", self.jobs.1, self.pages.1)
    }
}

/// Gives each connection a task. Those beyond `limit` are closed.
async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    limit: usize,
    hub: Arc<Hub>,
    serve: fn(Arc<Hub>, TcpStream) -> F,
) -> std::convert::Infallible {
    let places = Arc::new(Semaphore::new(limit));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let Ok(place) = places.clone().try_acquire_owned() else { continue };
                let _only_slower_without = stream.set_nodelay(true);
                let served = serve(hub.clone(), stream);
                tokio::spawn(async move {
                    served.await;
                    drop(place);
                });
            }
            // Such as for want of descriptors, which other connections will give back.
            Err(error) => {
                log::warn!("the debugger cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
