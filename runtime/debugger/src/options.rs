//! A debugger's settings, which are a watch's and a server's.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use rankwise_settings::debugger::{NAMES, SERVER, TOKEN};
use rankwise_watch::{Error, Watch};

/// Where `rankwise debug` takes jobs unless it is told otherwise, as MindInsight does.
pub(crate) const USUAL_PORT: u16 = 50051;

/// What a [`Debugger`](crate::Debugger) does. By default, nothing.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The `HOST:PORT` of `rankwise debug` or MindInsight.
    pub server: Option<String>,
    /// What `rankwise debug` asks of other hosts and other users. It encrypts the connection,
    /// so their server must have it too.
    pub token: Option<String>,
    /// How long a server may be silent before the job goes on without it. The default is 15 s.
    pub patience: Duration,
    /// The most bytes that are copied in a step for a server to look at. The default is 1 GiB.
    pub hold_limit: usize,
    /// Asked at least ten times a second by a thread that is paused. If it says true, the rank
    /// leaves the server and goes on. This is how a binding to another language lets Ctrl-C through.
    pub interrupt: Option<fn() -> bool>,
    /// Conditions that stop the job with no server, such as `nan` or `max>1e4@layer1`.
    pub watch: Option<String>,
    /// Where a watch that is hit leaves its dump. The default is `rankwise-watch`, and an empty
    /// path means no dump.
    pub folder: PathBuf,
    /// The most bytes of tensors in a dump. The default is 256 MiB.
    pub dump_limit: usize,
    /// Whether a session may go on sharding its updates, which saves memory and hides their nodes
    /// inside the all-reduce. The default is `false`.
    pub shard_updates: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::from_watch(rankwise_watch::Options::default())
    }
}

impl Options {
    /// The names of the variables that [`from_env`](Self::from_env) reads.
    pub const VARIABLES: &[&str] = NAMES;

    /// The defaults, changed by whichever of those are set and not blank.
    ///
    /// # Errors
    /// If one can't be understood.
    pub fn from_env() -> Result<Self, Error> {
        let (server, token) = (SERVER.read().text(), TOKEN.read().text());
        let options =
            Self { server, token, ..Self::from_watch(rankwise_watch::Options::from_env()?) };
        options.address()?;
        Ok(options)
    }

    fn from_watch(options: rankwise_watch::Options) -> Self {
        let rankwise_watch::Options { watch, folder, dump_limit, shard_updates, .. } = options;
        let (patience, hold_limit) = (Duration::from_secs(15), 1 << 30);
        Self {
            server: None,
            token: None,
            patience,
            hold_limit,
            interrupt: None,
            watch,
            folder,
            dump_limit,
            shard_updates,
        }
    }

    pub(crate) fn to_watch(&self) -> Result<Watch, Error> {
        let mut options = rankwise_watch::Options::default();
        (options.watch, options.folder) = (self.watch.clone(), self.folder.clone());
        (options.dump_limit, options.shard_updates) = (self.dump_limit, self.shard_updates);
        Watch::new(options)
    }

    /// The server as `HOST:PORT`.
    pub(crate) fn address(&self) -> Result<Option<String>, Error> {
        let value = SERVER.holding(self.server.as_deref().unwrap_or_default()).unless_off();
        if value.is_on() {
            return Ok(Some(format!("127.0.0.1:{USUAL_PORT}")));
        }
        let found = value.parse("HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051", address);
        found.map_err(|error| Error::Variable {
            name: error.name,
            problem: format!("must be {}", error.expected),
            value: error.value,
        })
    }
}

fn address(text: &str) -> Option<String> {
    let bare = ["http://", "grpc://", "tcp://"].iter().find_map(|it| text.strip_prefix(it));
    let bare = bare.unwrap_or(text).trim_end_matches('/');
    // A small number alone is more likely meant as a level than as a port.
    let (host, port, least) = bare.rsplit_once(':').map_or(("", bare, 1024), |it| (it.0, it.1, 1));
    let (host, port) = (host.trim(), port.trim().parse::<u16>().ok().filter(|&it| it >= least)?);
    let is_host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().is_ok(),
        None => host.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it)),
    };
    is_host.then(|| format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { server, watch, folder, .. } = self;
        let mut fields = f.debug_struct("Options");
        fields.field("server", server).field("watch", watch).field("folder", folder);
        fields.finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Option<String>, Error> {
        Options { server: Some(text.into()), ..Options::default() }.address()
    }

    #[test]
    fn an_address_may_be_typed_in_many_ways() {
        let forms =
            ["1", "True", "127.0.0.1:50051\r\n", "\"50051\"", ":50051", "HTTP://127.0.0.1:50051/"];
        for text in forms {
            assert_eq!(read(text).unwrap().as_deref(), Some("127.0.0.1:50051"), "{text}");
        }
        assert_eq!(read("[::1]:80").unwrap().as_deref(), Some("[::1]:80"));
        assert_eq!(read(" Node-3 : 7").unwrap().as_deref(), Some("node-3:7"));
        assert_eq!(["", "Off", "0"].map(|text| read(text).unwrap()), [None, None, None]);
    }

    #[test]
    fn anything_else_is_refused_with_its_value() {
        for text in ["2", "node3", "::1:80", "a:0", "a:70000", "https://a:1", "a:1/b", "a b:1"] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.starts_with(&format!("RANKWISE_DEBUGGER is {text:?}, but must be HOST")));
        }
    }

    #[test]
    fn the_token_is_never_printed() {
        let options = Options { token: Some("hunter2".into()), ..Options::default() };
        assert!(!format!("{options:?}").contains("hunter2"));
    }
}
