//! Attaches a server's client, a watch, or both, to sessions and probes.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use rankwise_collectives::ProcessGroup;
use rankwise_runtime::Session;
use rankwise_watch::inspect::{Inspector, Membership};
use rankwise_watch::{Error, Watch};

use crate::client::{Attachment, Client, Entry};
use crate::options::Options;
use crate::probe::Probe;
use crate::sync::lock;

/// Attaches whatever `RANKWISE_DEBUGGER` and `RANKWISE_WATCH` ask for. If neither is set, the
/// session stays as it is.
///
/// # Errors
/// If a variable can't be understood. A server that can't be reached is only logged.
pub fn attach(session: &mut Session<'_>) -> Result<(), Error> {
    Debugger::from_env().map(|debugger| debugger.attach(session))
}

/// One rank's debugger. Its sessions and probes share one connection, which is made at their first
/// step, and closed when they and all clones of this have been dropped.
///
/// The rank then sends its graph and waits. It stops at each hit, and asks at the end of each step
/// whether to go on. Steps are counted over all of a rank's sessions and probes, so all ranks must
/// run those equally often. With a watch too, the server gets to show a hit before the watch ends
/// the job.
///
/// If the server is absent, refuses the job, dies or falls silent, the job says so and goes on
/// without it. A paused rank renews a lease of 3 s, which stops the clocks of all the job's
/// timeouts. If that rank freezes, the lease lapses. If the server ends the job, the run fails with
/// [`Error::Ended`].
///
/// With a server, each step copies every kernel's outputs, holds them and the parameters for two
/// steps, and makes one round trip. Values beyond [`Options::hold_limit`] are still watched, but of
/// those only a NaN's origin and its inputs can be viewed.
///
/// # Which servers a job trusts
///
/// A server can read all of a job's tensors, and any user can take a free port. A job with a
/// [token](Options::token) first offers to encrypt the connection, which only a `rankwise debug`
/// with the same token can do. Otherwise the job asks the kernel whose server it has reached:
///
/// | A server that doesn't encrypt | Without a token | With a token |
/// |---|---|---|
/// | Yours or root's on this host, such as the near end of your own tunnel | Trusted | Trusted |
/// | On this host, where the kernel doesn't say whose it is | Trusted | Refused |
/// | Another user's, or on another host | Refused | Refused |
///
/// # MindInsight
///
/// MindInsight 2.3.1 works unmodified, with NumPy 1:
///
/// ```sh
/// mindinsight start --port 8080 --enable-debugger true --debugger-port 50051
/// ```
///
/// It can't encrypt, so run it on rank 0's host, or forward its port there. It knows one process,
/// so only rank 0 attaches. Nodes appear under `Default/` and `Gradients/`, a parameter `a/b` is
/// `a.b.weight`, and `bf16` and quantised values arrive as `f32`. A threshold on a tensor that is
/// not finite, even a mask, is hit with an error code. To test a probe's first step, ask for a
/// recheck.
#[derive(Clone)]
pub struct Debugger {
    options: Options,
    watch: Watch,
    client: Option<Arc<Mutex<Client>>>,
}

impl Debugger {
    /// A debugger with exactly these options.
    ///
    /// # Errors
    /// If the server or the watch can't be understood.
    pub fn new(options: Options) -> Result<Self, Error> {
        let client = options.address()?.map(|it| Arc::new(Mutex::new(Client::new(it, &options))));
        Ok(Self { watch: options.to_watch()?, options, client })
    }

    /// A debugger with [`Options::from_env`]. All that a process makes share one connection.
    ///
    /// # Errors
    /// If a variable can't be understood.
    pub fn from_env() -> Result<Self, Error> {
        static SHARED: Mutex<Weak<Mutex<Client>>> = Mutex::new(Weak::new());
        let mut debugger = Self::new(Options::from_env()?)?;
        if let Some(client) = &mut debugger.client {
            let mut shared = lock(&SHARED);
            *client = shared.upgrade().unwrap_or_else(|| client.clone());
            *shared = Arc::downgrade(client);
        }
        Ok(debugger)
    }

    /// Says which job this process is a rank of. Otherwise a session's largest group serves, or
    /// the group that was formed from the environment, or the launcher's variables.
    #[must_use]
    pub fn group(self, group: &ProcessGroup) -> Self {
        Self { watch: self.watch.group(group), ..self }
    }

    /// Becomes the session's observer, unless there is neither a server nor a watch.
    pub fn attach(&self, session: &mut Session<'_>) {
        let entries = self.client.as_ref().map(|_| session.nodes().iter().map(Entry::of).collect());
        self.watch.attach_with(session, |member| self.inspector("graph", entries?, member));
    }

    /// A probe, for code that has no graph.
    pub fn probe(&self) -> Probe {
        Probe(self.watch.probe_with(|member| self.inspector("probe", Vec::new(), member)))
    }

    /// Tells the server that this rank has ended, and why if it has failed. Dropping the debugger
    /// with its sessions and probes does that too; this is for a process that exits without.
    ///
    /// It does nothing while another thread is paused.
    pub fn close(&self, failure: Option<&str>) {
        if let Some(mut client) = self.client.as_ref().and_then(|it| it.try_lock().ok()) {
            if failure.is_some() {
                client.note_failure(failure);
            }
            client.say_goodbye();
        }
    }

    fn inspector(
        &self,
        kind: &str,
        entries: Vec<Entry>,
        member: &Membership,
    ) -> Option<Box<dyn Inspector>> {
        Some(Box::new(Attachment::new(self.client.as_ref()?, kind, entries, member)))
    }
}

impl Probe {
    /// A probe that does what the environment asks for. `group` is the job's, if it has one.
    ///
    /// # Errors
    /// If a variable can't be understood.
    pub fn from_env(group: Option<&ProcessGroup>) -> Result<Self, Error> {
        Ok(group.into_iter().fold(Debugger::from_env()?, Debugger::group).probe())
    }
}

impl fmt::Debug for Debugger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Debugger").field(&self.options).finish()
    }
}
