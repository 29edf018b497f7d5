//! How the group of all ranks forms.

use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::cipher;
use rankwise_transport::mesh::{Locality, Mesh};
use rankwise_transport::rendezvous::{Config, RendezvousError, Roster};

use super::ProcessGroup;
use crate::health::{ErrorLog, Registry, report_missing};
use crate::job::Job;
use crate::monitor::{Monitor, Responder};
use crate::schedule::MAX_RANKS;
use crate::trace::Trace;
use crate::{ArgumentError, Error, Options, Transport};

/// Start-up waits this long at most for the control channel, which goes on connecting afterwards.
const CONTROL_LIMIT: Duration = Duration::from_secs(5);
/// In bytes a second. Optimised, the cipher is faster than this even without AES instructions.
const SLOW_CIPHER: f64 = 3e7;

impl ProcessGroup {
    /// Finds the other ranks through `rendezvous`, and forms the group of all.
    #[track_caller]
    pub(super) fn join(
        options: Options,
        rendezvous: impl FnOnce(&Config) -> Result<Roster, RendezvousError>,
    ) -> Result<Self, Error> {
        if options.timeout.is_zero() {
            return Err(ArgumentError::ZeroTimeout.into());
        }
        let mut locality = Locality::new(options.transport != Transport::Tcp);
        let mut config = Config::default();
        config.timeout = options.timeout;
        config.token = options.token.clone();
        config.encrypt = options.encrypt;
        config.job = options.job.clone();
        config.warn = crate::warn;
        config.address = options.address;
        config.ports = options.ports.clone();
        config.store_file = options.store_file.clone();
        config.settings = options.settings();
        config.attachment = locality.attachment();
        let mut roster = rendezvous(&config).inspect_err(report_missing)?;

        // Other ranks may be reading the store until they have joined the group.
        let _store = roster.hosted.take();
        let (rank, size, id) = (roster.rank, roster.members.len(), roster.job);
        if size > MAX_RANKS {
            return Err(
                ArgumentError::Limit { what: "the number of ranks", limit: MAX_RANKS }.into()
            );
        }
        // Like a trace that cannot be written, a fabric that is lacking is told to the other ranks.
        let fabric = (options.transport == Transport::Fabric).then(|| {
            locality.use_fabric(&roster, options.fabric_device.as_deref(), options.ports.clone())
        });
        let fabric = fabric.transpose().map_err(Error::system("use RANKWISE_TRANSPORT=fabric"));
        let registry = Arc::new(Registry::default());
        let responder = Responder::new(registry.clone());
        let mesh = Mesh::start(roster, locality, responder.clone())
            .map_err(Error::system("start connecting"))?;
        let host = &mesh.control().members()[rank].host_name;
        let trace = options.trace.as_deref().map(|folder| Trace::open(folder, id, rank, host));
        let trace = trace.transpose();
        let refusal = fabric.err().or(trace.as_ref().err().cloned());
        if let Some(provider) = mesh.fabric().filter(|provider| rank == 0 && !provider.is_rdma)
            && std::env::var_os("FI_PROVIDER").is_none()
        {
            crate::warn(format_args!(
                "libfabric uses {provider}, which is not RDMA; `rankwise doctor` says what is lacking"
            ));
        }
        let name: String = id[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let monitor = Monitor::start(&name, mesh.control().clone(), responder)
            .map_err(Error::system("start a thread"))?;
        let job = Arc::new(Job {
            monitor,
            mesh,
            options,
            backlog: Arc::default(),
            trace: trace.unwrap_or(None),
            registry,
            errors: ErrorLog::new(rank, size),
            name,
        });
        let world = Self::new(&job, 0, (0..size).collect(), job.options.timeout)?;
        if let Some(error) = &refusal {
            world.abort(error);
        }
        let formed = world.set_up();
        // Also after a failure, or neighbours that have yet to connect would never hear of it.
        job.mesh.wait_connected(CONTROL_LIMIT);
        refusal.map_or(formed, Err)?;
        rankwise_settings::warn_of_unread_later(crate::warn);
        if cfg!(debug_assertions) && rank == 0 && world.is_encrypted() && world.spans_hosts() {
            warn_of_slow_cipher();
        }
        Ok(world)
    }
}

/// A library cannot have its dependencies optimised. Only the program's own manifest can.
fn warn_of_slow_cipher() {
    if let Some(speed) = cipher::speed().ok().filter(|&speed| speed < SLOW_CIPHER) {
        crate::warn(format_args!(
            "this debug build encrypts only {:.0} MB/s. Build with --release, or put \
             `opt-level = 3` under `[profile.dev.package.\"*\"]` in Cargo.toml",
            speed / 1e6
        ));
    }
}
