//! Attaches a rank's watches to its sessions and probes.

use rankwise_collectives::{Brake, ProcessGroup};
use rankwise_runtime::Session;

use crate::error::Error;
use crate::inspector::Inspector;
use crate::membership::Membership;
use crate::observer::Attached;
use crate::options::Options;
use crate::probe::Probe;
use crate::rule::Rule;
use crate::stop::Stopper;

/// Attaches what `RANKWISE_WATCH` asks for. If that is not set, the session stays as it is.
///
/// # Errors
/// If the variable can't be understood.
pub fn attach(session: &mut Session<'_>) -> Result<(), Error> {
    Watch::from_env().map(|watch| watch.attach(session))
}

/// One rank's watches. The first hit on any rank stops them all, with the same finding.
#[derive(Clone, Debug)]
pub struct Watch {
    options: Options,
    rules: Vec<Rule>,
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
        let (inspector, stopper) = (inspect(&member), self.stopper(member));
        if inspector.is_some() || stopper.is_some() {
            session.set_observer(Some(Box::new(Attached::new(inspector, stopper, &self.options))));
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
        Probe::new(inspect(&member), self.stopper(member), self.options.dump_limit)
    }

    fn stopper(&self, member: Membership) -> Option<Stopper> {
        let (folder, limit) = (self.options.folder.clone(), self.options.dump_limit);
        (!self.rules.is_empty()).then(|| Stopper {
            rules: self.rules.clone(),
            folder,
            limit,
            member,
        })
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
