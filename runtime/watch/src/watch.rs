//! Attaches a rank's watches to its sessions and probes.

use rankwise_collectives::{Brake, ProcessGroup};
use rankwise_runtime::Session;

use crate::drift::Replicas;
use crate::error::Error;
use crate::inspector::Inspector;
use crate::membership::Membership;
use crate::observer::Attached;
use crate::options::Options;
use crate::probe::Probe;
use crate::rule::Rules;
use crate::stop::Stopper;

/// Attaches what `RANKWISE_WATCH` asks for. If that is not set, the session stays as it is.
///
/// # Errors
/// If the variable can't be understood.
pub fn attach(session: &mut Session<'_>) -> Result<(), Error> {
    Watch::from_env().map(|watch| watch.attach(session))
}

/// One rank's watches. The first hit on any rank stops them all, with the same finding.
///
/// A *step* is one run of any function, counted from 1 since the watch was attached. Ranks are
/// compared by these numbers, so don't attach to a session that only one rank runs.
///
/// # Cost
///
/// `nan`, `inf` and `overflow` read each kernel's outputs once, and keep a second copy of the
/// parameters that are updated. A fusion is computed again, one operation at a time, only when an
/// output is not finite. A fusion that could hide a NaN, or that has a mask, gets a second kernel
/// beside it. A threshold costs much more, since it takes the statistics of every tensor that it
/// covers. Tensors on a GPU are copied to the host to be read.
///
/// A session stops sharding its updates, unless [`Options::shard_updates`] is set. Each rank then
/// holds all of the optimiser's state.
#[derive(Clone, Debug)]
pub struct Watch {
    options: Options,
    rules: Rules,
    brake: Option<Brake>,
}

impl Watch {
    /// A watch with exactly these options.
    ///
    /// # Errors
    /// If its conditions can't be understood.
    pub fn new(options: Options) -> Result<Self, Error> {
        Ok(Self { rules: options.rules()?, options, brake: None })
    }

    /// A watch with [`Options::from_env`].
    ///
    /// # Errors
    /// If a variable can't be understood.
    pub fn from_env() -> Result<Self, Error> {
        Self::new(Options::from_env()?)
    }

    /// Says which job this process is a rank of. Otherwise a session's largest group serves, or
    /// the group that was formed from the environment, or the launcher's variables.
    #[must_use]
    pub fn group(self, group: &ProcessGroup) -> Self {
        Self { brake: Some(group.brake()), ..self }
    }

    /// Becomes the session's observer, unless there is nothing to watch for.
    pub fn attach(&self, session: &mut Session<'_>) {
        self.attach_with(session, |_| None);
    }

    /// The same, with the inspector that `inspect` makes for this rank, if it makes one.
    pub fn attach_with(
        &self,
        session: &mut Session<'_>,
        inspect: impl FnOnce(&Membership) -> Option<Box<dyn Inspector>>,
    ) {
        let largest = || session.groups().into_iter().max_by_key(|group| group.size());
        let brake = self.brake.clone().or_else(|| largest().map(ProcessGroup::brake));
        let member = Membership::new(brake);
        let replicas = Some(self.replicas_of(member.clone())).filter(Replicas::is_active);
        let (inspector, stopper) = (inspect(&member), self.stopper(member));
        if inspector.is_some() || stopper.is_some() || replicas.is_some() {
            let attached = Attached::new(inspector, stopper, replicas, &self.options);
            session.set_observer(Some(Box::new(attached)));
        }
    }

    /// A probe, for code that has no graph.
    pub fn probe(&self) -> Probe {
        self.probe_with(|_| None)
    }

    /// The same, with the inspector that `inspect` makes for this rank, if it makes one.
    pub fn probe_with(
        &self,
        inspect: impl FnOnce(&Membership) -> Option<Box<dyn Inspector>>,
    ) -> Probe {
        let member = Membership::new(self.brake.clone());
        let mut probe = Probe::new(inspect(&member), self.stopper(member), self.options.dump_limit);
        probe.watches_drift = !self.rules.drift.is_empty();
        probe
    }

    /// What compares a model with its replicas, for code that has no graph. A session has its own.
    pub fn replicas(&self) -> Replicas {
        self.replicas_of(Membership::new(self.brake.clone()))
    }

    fn replicas_of(&self, member: Membership) -> Replicas {
        Replicas::new(self.rules.drift.clone(), self.new_stopper(member))
    }

    fn stopper(&self, member: Membership) -> Option<Stopper> {
        (!self.rules.local.is_empty()).then(|| self.new_stopper(member))
    }

    fn new_stopper(&self, member: Membership) -> Stopper {
        let (folder, limit) = (self.options.folder.clone(), self.options.dump_limit);
        Stopper { rules: self.rules.local.clone(), folder, limit, member }
    }
}

impl Probe {
    /// A probe that does what `RANKWISE_WATCH` asks for. `group` is the job's, if it has one.
    ///
    /// # Errors
    /// If a variable can't be understood.
    pub fn from_env(group: Option<&ProcessGroup>) -> Result<Self, Error> {
        Ok(group.into_iter().fold(Watch::from_env()?, Watch::group).probe())
    }
}
