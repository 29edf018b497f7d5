//! A group's options, and their variables.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use rankwise_settings::{Place, Value, Variable, group};

use crate::{Algorithm, Error};

/// Where `RANKWISE_TRACE=1` puts the timeline.
const USUAL_TRACE: &str = "rankwise-trace";

/// Runs a closure on the calling thread, and at the same time on any number of others, and returns when all
/// have finished. The first argument says how many threads there is work for.
pub type ThreadPool = fn(usize, &(dyn Fn() + Sync));

fn on_new_threads(count: usize, work: &(dyn Fn() + Sync)) {
    std::thread::scope(|scope| {
        for _ in 1..count {
            let _others_do_its_part = std::thread::Builder::new()
                .name("rankwise-worker".into())
                .spawn_scoped(scope, work);
        }
        work();
    });
}

/// What carries data between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory where it works, and TCP otherwise.
    #[default]
    Auto,
    /// TCP alone.
    Tcp,
    /// libfabric between hosts, for InfiniBand and RoCE, and shared memory within them. It must be
    /// set on all ranks or none. It is not encrypted, so a job with a token must turn
    /// [`Options::encrypt`] off. It has run over TCP and software RoCE, but never on an RDMA card.
    ///
    /// `libfabric.so.1` is loaded at run time. A rank takes the first provider that has a card, or
    /// else `tcp` with a warning; libfabric's own `FI_PROVIDER` overrides that. A job on one host
    /// uses libfabric throughout, unless that would take a card which [`Options::fabric_device`]
    /// does not name, since a card can be reached from outside.
    ///
    /// - Ranks must still reach each other over TCP. A provider over sockets takes a second port of
    ///   [`Options::ports`] for each rank. A link that works only over TCP fails after about 10 s.
    /// - Data is copied through 1 MiB of registered memory for each peer, so the provider never
    ///   sees your buffers. A send completes when the peer acknowledges it, so even a short
    ///   collective waits for a receiver that is stopped.
    /// - A rank may have an eighth as many peers as the provider's receive queue has entries, which
    ///   `FI_OFI_RXM_RX_SIZE` sets. Software RoCE needs an `FI_UNIVERSE_SIZE` of 64 or less.
    /// - A rank may fork, though an older kernel needs `RDMAV_FORK_SAFE=1` for that. The child
    ///   can't form a group on a card.
    /// - Messages carry a secret tag, but the provider's port has no authentication. A stranger who
    ///   reaches it can exhaust its memory or break its connections, so use a trusted network.
    Fabric,
}

/// How a group is formed and run. Subgroups inherit these.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// How long start-up may take, and an operation may go without progress. `RANKWISE_TIMEOUT`;
    /// 10 minutes by default.
    pub timeout: Duration,
    /// `RANKWISE_TRANSPORT`: `auto`, `tcp` or `fabric`.
    pub transport: Transport,
    /// The card for [`Transport::Fabric`], such as `mlx5_0`. `RANKWISE_FABRIC_DEVICE`. By default
    /// it is the card that has the rank's IP address, or else the first. A rank uses one card, so
    /// to use several, give a host's ranks different ones.
    pub fabric_device: Option<String>,
    /// Reduces each element in rank order, whatever the length, transport or placement. Must be the
    /// same on all ranks. `RANKWISE_REPRODUCIBLE`. It connects every pair of ranks, and data then
    /// crosses the network once for each rank instead of once for each host.
    pub reproducible: bool,
    /// Forces one family of algorithms, unless `reproducible` is set. Must be the same on all
    /// ranks. `RANKWISE_ALGORITHM`.
    pub algorithm: Option<Algorithm>,
    /// Fails the group when a reduction is fed a NaN or an infinity, at the cost of one more pass
    /// over the input. `RANKWISE_CHECK_FINITE`. Under loss scaling, call
    /// [`set_loss_scale`](crate::set_loss_scale).
    pub check_finite: bool,
    /// Lets NCCL carry collectives between GPUs, if all ranks let it, and none sets `reproducible`
    /// or `check_finite`. `RANKWISE_NCCL`; on by default.
    pub nccl: bool,
    /// The most threads that a long reduction on one host uses, up to 8. By default, as many as the rank
    /// has cores of its own. The least of all ranks counts. `RANKWISE_THREADS`.
    pub threads: Option<usize>,
    /// Lends those threads. The default starts them for each call. For a program whose own pool
    /// keeps the rank's cores busy while it waits for work, as OpenMP's does.
    pub thread_pool: ThreadPool,
    /// A folder in which to write a timeline of all operations. `RANKWISE_TRACE`.
    ///
    /// All ranks append to `rankwise-JOB.json` there, which Perfetto opens, and only the job's user
    /// can read. Without a shared folder, each host writes its own file. Times are each host's wall
    /// clock. An operation appears once it has ended, and a rank that is killed loses up to the
    /// last 10 ms of its operations.
    pub trace: Option<PathBuf>,
    /// A secret that every rank must prove it has. `RANKWISE_TOKEN`. It must be random, since an
    /// eavesdropper can test guesses at it. Whoever holds it is trusted like any rank.
    pub token: Option<String>,
    /// Whether TCP connections between ranks are encrypted, as by default they are if the job has a
    /// token. `Some(false)` must be on all ranks or none. With `Some(true)`, a job on several hosts
    /// that has no token fails to start. `RANKWISE_ENCRYPT`.
    ///
    /// That covers collectives, messages and the control channel, but not shared memory, the store,
    /// libfabric or NCCL. With `Some(false)`, connections still prove the token when they open.
    /// [`rankwise_transport::cipher`] describes the protocol.
    ///
    /// A debug build leaves the cipher unoptimised and very slow. Build with `--release`, or put
    /// `opt-level = 3` under `[profile.dev.package."*"]` in your `Cargo.toml`.
    pub encrypt: Option<bool>,
    /// The job's name, in place of the ids that its launcher and scheduler give it. `RANKWISE_JOB`.
    pub job: Option<String>,
    /// The address at which other hosts reach this one. `RANKWISE_ADDRESS`.
    pub address: Option<IpAddr>,
    /// The ports that this rank may listen on. `RANKWISE_PORTS`, such as `40000-40100`.
    pub ports: Option<RangeInclusive<u16>>,
    /// A file in a shared folder through which ranks meet. `RANKWISE_STORE_FILE`.
    pub store_file: Option<PathBuf>,
    /// Asked at least ten times a second by any thread that has waited long for peers. If it says
    /// true, the group is aborted, which ends the wait. It must not use the group. This is how a
    /// binding to another language lets Ctrl-C through.
    pub interrupt: Option<fn() -> bool>,
    /// Lets a receive that was started stand for any time. Its deadline then counts only during a
    /// wait with no limit of its own. The sender's death still ends it.
    pub standing_receives: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            transport: Transport::Auto,
            fabric_device: None,
            reproducible: false,
            algorithm: None,
            check_finite: false,
            nccl: true,
            threads: None,
            thread_pool: on_new_threads,
            trace: None,
            token: None,
            encrypt: None,
            job: None,
            address: None,
            ports: None,
            store_file: None,
            interrupt: None,
            standing_receives: false,
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("timeout", &self.timeout)
            .field("transport", &self.transport)
            .field("fabric_device", &self.fabric_device)
            .field("reproducible", &self.reproducible)
            .field("algorithm", &self.algorithm)
            .field("check_finite", &self.check_finite)
            .field("nccl", &self.nccl)
            .field("threads", &self.threads)
            .field("thread_pool", &self.thread_pool)
            .field("trace", &self.trace)
            .field("token", &self.token.as_ref().map(|_| "hidden"))
            .field("encrypt", &self.encrypt)
            .field("job", &self.job)
            .field("address", &self.address)
            .field("ports", &self.ports)
            .field("store_file", &self.store_file)
            .field("interrupt", &self.interrupt)
            .field("standing_receives", &self.standing_receives)
            .finish()
    }
}

impl Options {
    /// The names of the variables that [`from_env`](Self::from_env) reads.
    pub const VARIABLES: &[&str] = group::NAMES;

    /// The defaults, changed by whichever `RANKWISE_*` variables are set and not blank.
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self::from_lookup(&Variable::read)?)
    }

    fn from_lookup(read: &dyn Fn(Variable) -> Value) -> Result<Self, rankwise_settings::Error> {
        let defaults = Self::default();
        let chosen = |variable| read(variable).unless_off();
        let transports = "auto, tcp or fabric";
        let families = "auto, tree, halving, ring or pairwise";
        let store_file = read(group::STORE_FILE);
        Ok(Self {
            timeout: read(group::TIMEOUT).time_limit()?.unwrap_or(defaults.timeout),
            transport: read(group::TRANSPORT).parse(transports, transport)?.unwrap_or_default(),
            fabric_device: chosen(group::FABRIC_DEVICE).text(),
            reproducible: read(group::REPRODUCIBLE).switch()?.unwrap_or(defaults.reproducible),
            algorithm: chosen(group::ALGORITHM).parse(families, algorithm)?.flatten(),
            check_finite: read(group::CHECK_FINITE).switch()?.unwrap_or(defaults.check_finite),
            nccl: read(group::NCCL).switch()?.unwrap_or(defaults.nccl),
            threads: read(group::THREADS).parse("a positive whole number", count)?,
            thread_pool: defaults.thread_pool,
            trace: match read(group::TRACE).place() {
                None | Some(Place::Off) => None,
                Some(Place::Usual) => Some(USUAL_TRACE.into()),
                Some(Place::At(folder)) => Some(folder),
            },
            token: read(group::TOKEN).text(),
            encrypt: read(group::ENCRYPT).switch()?,
            job: read(group::JOB).text(),
            address: chosen(group::ADDRESS).parse("an IP address of this host", address)?,
            ports: chosen(group::PORTS).parse("a port or a range such as 40000-40100", ports)?,
            store_file: match store_file.place() {
                None | Some(Place::Off) => None,
                Some(Place::Usual) => return Err(store_file.refuse("the path of a file")),
                Some(Place::At(file)) => Some(file),
            },
            interrupt: None,
            standing_receives: false,
        })
    }

    /// The family of step algorithms that these options leave no choice about.
    pub(crate) fn forced_algorithm(&self) -> Option<Algorithm> {
        if self.reproducible { Some(Algorithm::Pairwise) } else { self.algorithm }
    }

    /// Whether this rank has nothing against NCCL.
    pub(crate) fn allows_nccl(&self) -> bool {
        cfg!(feature = "cuda") && self.nccl && !self.reproducible && !self.check_finite
    }

    /// What all ranks must agree on for their steps to match.
    pub(crate) fn settings(&self) -> String {
        let algorithm = self.algorithm.map_or("auto".into(), |algorithm| algorithm.to_string());
        let fabric = if self.transport == Transport::Fabric { " transport=fabric" } else { "" };
        format!("algorithm={algorithm} reproducible={}{fabric}", u8::from(self.reproducible))
    }
}

impl From<rankwise_settings::Error> for Error {
    fn from(error: rankwise_settings::Error) -> Self {
        Self::Variable { name: error.name, value: error.value, expected: error.expected }
    }
}

fn transport(text: &str) -> Option<Transport> {
    match text {
        "auto" => Some(Transport::Auto),
        "tcp" => Some(Transport::Tcp),
        "fabric" => Some(Transport::Fabric),
        _ => None,
    }
}

fn algorithm(text: &str) -> Option<Option<Algorithm>> {
    if text == "auto" { Some(None) } else { text.parse().ok().map(Some) }
}

fn count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|&count| count > 0)
}

fn address(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse().ok()
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*range.start() > 0 && !range.is_empty()).then_some(range)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Options, Error> {
        Ok(Options::from_lookup(&|it| it.holding(if it.name() == name { value } else { "" }))?)
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(with("RANKWISE_TIMEOUT", " 1.5s\r").unwrap().timeout.as_millis(), 1500);
        assert_eq!(with("RANKWISE_TIMEOUT", "5m").unwrap().timeout.as_secs(), 300);
        assert_eq!(with("RANKWISE_TIMEOUT", " ").unwrap().timeout.as_secs(), 600);
        assert_eq!(with("RANKWISE_TRANSPORT", "TCP").unwrap().transport, Transport::Tcp);
        assert_eq!(with("RANKWISE_ALGORITHM", "Ring").unwrap().algorithm, Some(Algorithm::Ring));
        assert!(with("RANKWISE_REPRODUCIBLE", "True").unwrap().reproducible);
        assert!(!with("RANKWISE_NCCL", "off").unwrap().nccl && with("OTHER", "").unwrap().nccl);
        assert_eq!(with("RANKWISE_ADDRESS", "[::1]").unwrap().address, "::1".parse().ok());
        assert_eq!(with("RANKWISE_PORTS", "10 - 20").unwrap().ports, Some(10..=20));
        assert_eq!(with("RANKWISE_TRACE", "My Dir\r").unwrap().trace, Some("My Dir".into()));
    }

    #[test]
    fn a_switch_turns_off_what_takes_a_path_an_address_or_a_time() {
        for off in ["0", "false"] {
            for name in ["TRACE", "STORE_FILE", "ADDRESS", "PORTS", "ALGORITHM"] {
                let options = with(&format!("RANKWISE_{name}"), off).unwrap();
                assert_eq!(format!("{options:?}"), format!("{:?}", Options::default()));
            }
            assert_eq!(with("RANKWISE_TIMEOUT", off).unwrap().timeout, rankwise_settings::NO_LIMIT);
        }
        assert_eq!(with("RANKWISE_TRACE", "1").unwrap().trace, Some("rankwise-trace".into()));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value) in [
            ("RANKWISE_TIMEOUT", "soon"),
            ("RANKWISE_STORE_FILE", "true"),
            ("RANKWISE_THREADS", "0"),
            ("RANKWISE_TIMEOUT", "-1"),
            ("RANKWISE_TIMEOUT", "nan"),
            ("RANKWISE_TRANSPORT", "rdma"),
            ("RANKWISE_CHECK_FINITE", "2"),
            ("RANKWISE_ALGORITHM", "fast"),
            ("RANKWISE_ADDRESS", "eth0"),
            ("RANKWISE_PORTS", "20-10"),
            ("RANKWISE_PORTS", "70000"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} is {value:?}, but must be")), "{message}");
        }
    }

    #[test]
    fn the_listed_variables_are_those_that_are_read() {
        let read = std::cell::RefCell::new(std::collections::BTreeSet::new());
        let note = |variable: Variable| {
            read.borrow_mut().insert(variable.name());
            variable.holding("")
        };
        Options::from_lookup(&note).unwrap();
        assert_eq!(Vec::from_iter(read.into_inner()), Options::VARIABLES);
    }

    #[test]
    fn the_token_is_never_printed() {
        assert!(!format!("{:?}", with("RANKWISE_TOKEN", "hunter2").unwrap()).contains("hunter2"));
    }
}
