//! A rank's handle on its job: starting, asking about it, and ending.

mod collectives;
mod end;
mod local;
mod step;

use std::net::SocketAddr;
use std::sync::Arc;

use rankwise_collectives::site::Caller;
use rankwise_collectives::{ProcessGroup, Transport, warn};
use rankwise_transport::contact::Status;

use self::local::Local;
use crate::checkpoint::Checkpoints;
use crate::config::Config;
use crate::contacts::{Contacts, reachable};
use crate::error::{Error, Result};
use crate::gradients::{Departures, Gradient, Gradients};
use crate::header::Started;
use crate::member::{Context, Member};
use crate::newcomer::Newcomer;
use crate::outer::{self, Outer, WithOuter};
use crate::rounds::Rounds;
use crate::samples::Sampler;
use crate::snapshot::Position;
use crate::state::State;
use crate::{founding, notice, token};

#[derive(Debug)]
enum Role {
    Member(Box<Member>),
    /// With the results of the rounds up to its next step.
    Newcomer(Box<Newcomer>, Vec<u8>),
    /// It has been left out, and will apply at its next step.
    Outside,
    /// It keeps the group open if all members have finished, for the rest of the program.
    Ended(#[expect(dead_code, reason = "it is there to be dropped")] Option<Box<Member>>),
}

/// One rank of a data-parallel job that outlives any of its ranks.
///
/// A step's samples depend only on the seed and the step's number. Whichever ranks die or join,
/// each sample counts once, and all ranks get the same bits for the mean gradient. The weights are
/// those of one undisturbed rank, up to the order of summation.
///
/// A program that has come to its end calls [`finish`](Self::finish). Dropping this value instead
/// leaves the job, which goes on without this rank.
///
/// # Writing the loop
///
/// - Loop on [`step`](Self::step) or [`epoch`](Self::epoch), and not on a counter of your own. They
///   begin at the job's current step on a newcomer, and jump on a rank that has missed steps.
/// - Call [`next_batch`](Self::next_batch) until it gives `None`. There may be no batches, or
///   several.
/// - Change the [`State`] and call collectives only after that, since the state is saved as a step
///   begins. Everything that a step changes must be part of the state.
///
/// # When a rank is lost
///
/// The others compute its share of the step, and go on. A rank that is frozen or cut off is left
/// out at the [timeout](Config::options), and joins again by itself once it can. The ranks that go
/// on must be [a majority](rankwise_collectives::ProcessGroup::shrink). A minority waits for the
/// others for 10 minutes, or the timeout if that is longer, and then fails. A mismatch of
/// collectives is an error on all ranks, since it would only repeat.
///
/// # When a rank joins
///
/// A newcomer gets the state from all members in turn, in blocks of 4 MiB, and only the blocks
/// whose hashes differ from its own. The members train meanwhile, though for a state of up to 64
/// MiB they first wait up to a second. The newcomer then runs the program's loop for the steps that
/// it has missed, with no batches and with the members' gradients. It jumps to the current step
/// instead, while the members wait, if those gradients are larger than the state, if the program
/// calls collectives on the [`group`](Self::group), or if an earlier newcomer failed to catch up.
///
/// During a join each member holds one more copy of the state, and rank 0 up to two. Members listen
/// for newcomers on a port of their own, and answer only those that prove the job's token. A job
/// with no token makes one, so that only its own ranks can come back. Such a job still starts
/// unencrypted and open to strangers, so set a token if it spans hosts.
#[derive(Debug)]
pub struct Elastic {
    role: Role,
    config: Config,
    contacts: Contacts,
    rounds: Rounds,
    /// The group that the program sees, and its rank and size.
    shown: (Option<Arc<ProcessGroup>>, usize, usize),
    /// The world ranks of that group when the last step ended.
    numbering: Vec<usize>,
    is_in_step: bool,
    /// Of that step, in the present group.
    header: Option<Started>,
    /// What the last step has told.
    departures: Departures,
    has_called_leave: bool,
    /// This rank has said so in the last step.
    is_leaving: bool,
    checkpoints: Option<Checkpoints>,
    /// With local steps.
    local: Option<Box<Local>>,
    _notice: Option<notice::Catch>,
}

impl Elastic {
    /// Forms the job that this process was launched in, or [joins](Config::join) a running one.
    ///
    /// `state` is overwritten with that of the running job, the latest checkpoint, or else rank 0.
    /// [`add`](Self::add) and [`mean`](Self::mean) take an index into `gradients`. List them in the
    /// order of the forward pass, since the job expects the last one to be ready first.
    ///
    /// Unless the program handles SIGTERM itself, that signal means [`leave`](Self::leave) from now on.
    #[track_caller]
    pub fn start(config: Config, gradients: &[Gradient], state: &mut dyn State) -> Result<Self> {
        let _caller = Caller::here().enter();
        config.check()?;
        let group =
            config.join.is_empty().then(|| ProcessGroup::from_env_with(config.options.clone()));
        Self::new(group.transpose()?.map(Arc::new), config, gradients, state)
    }

    /// [`start`](Self::start) with the ranks of a group that has formed, which the job takes over.
    #[track_caller]
    pub fn start_in(
        group: Arc<ProcessGroup>,
        config: Config,
        gradients: &[Gradient],
        state: &mut dyn State,
    ) -> Result<Self> {
        let _caller = Caller::here().enter();
        config.check()?;
        group.set_timeout(config.options.timeout)?;
        Self::new(Some(group), config, gradients, state)
    }

    fn new(
        group: Option<Arc<ProcessGroup>>,
        mut config: Config,
        gradients: &[Gradient],
        state: &mut dyn State,
    ) -> Result<Self> {
        let role =
            group.clone().map_or(Role::Outside, |group| Role::Member(Member::new(group).into()));
        let has_local_steps = config.local_steps.is_some();
        let mut gradients =
            Gradients::new(gradients, config.compress.filter(|_| !has_local_steps))?;
        let sampler = Sampler::new(&config);
        let mut settings = [config.sampling(), config.stepping(), gradients.settings()].join(" ");
        if has_local_steps {
            settings += &format!(" weights={}", outer::read(state)?.len());
        }
        let open =
            |folder| Checkpoints::open(folder, config.sampling(), config.checkpoint_interval);
        let checkpoints = config.checkpoints.as_deref().map(open).transpose()?;
        let (mut position, mut lists) = <(Position, [Vec<f32>; 3])>::default();
        if let Some(group) = &group {
            founding::compare(group, &settings)?;
            // The token below must not turn away a fabric that the job already runs on.
            if [group.options().transport, config.options.transport] == [Transport::Fabric; 2] {
                config.options.encrypt = Some(false);
            }
            config.options.token.get_or_insert(token::make(group)?);
            (position, lists) = founding::share_state(group, checkpoints.as_ref(), state)?;
        }
        let [residual, weights, momentum] = lists;
        let had_local_steps = !weights.is_empty();
        let outer = had_local_steps.then(|| founding::resume_outer(state, weights, momentum));
        let mut local = match (outer.transpose()?, has_local_steps) {
            (_, false) => None,
            (Some(outer), _) => Some(outer),
            (None, _) => Some(Outer::new(outer::read(state)?)),
        }
        .map(|outer| Box::new(Local::new(outer, &config, position.step)));
        // The residual of gradients is of no use to outer steps, nor the reverse.
        if let Some(group) = group.as_ref().filter(|_| had_local_steps == has_local_steps) {
            let own = local.as_mut().map_or(&mut gradients.residual, |it| &mut it.residual);
            own.resume(residual, group.size());
        }
        let mut job = Self {
            role,
            contacts: Contacts::open(&config, settings)?,
            config,
            rounds: Rounds { position, sampler, gradients, share: None, result: None },
            shown: (None, 0, 1),
            numbering: Vec::new(),
            is_in_step: false,
            header: None,
            departures: Departures::default(),
            has_called_leave: false,
            is_leaving: false,
            checkpoints,
            local,
            _notice: notice::Catch::new(),
        };
        match job.as_member(Member::settle) {
            Ok(()) => job.show(),
            Err(Error::Outside) if has_local_steps => {
                job.with_local(|job, local| job.arrive(&mut WithOuter(state, &mut local.outer)))?;
            }
            Err(Error::Outside) => job.arrive(state)?,
            Err(error) => return Err(error),
        }
        Ok(job)
    }

    /// The number of steps that have been completed. It is the same on all members, and jumps
    /// ahead on a rank that has missed some.
    pub fn step(&self) -> u64 {
        self.rounds.position.step
    }

    /// Whether a step has begun, and [`next_batch`](Self::next_batch) has yet to give `None`.
    pub fn is_in_step(&self) -> bool {
        self.is_in_step
    }

    /// The epoch that the coming step begins in, from 0.
    pub fn epoch(&self) -> u64 {
        self.rounds.sampler.epoch_and_place(self.step(), 0).0
    }

    /// This process's rank among the present members. It is never 0 on a process that is not a
    /// member, such as a newcomer that is still catching up.
    pub fn rank(&self) -> usize {
        self.shown.1
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.shown.2
    }

    /// The members' group, for use between steps, or `None` if this rank is not a member.
    ///
    /// After a death this group gives errors, until the next step replaces it. The job's own
    /// [`all_reduce`](Self::all_reduce), `broadcast` and `barrier` complete among the survivors.
    pub fn group(&self) -> Option<&Arc<ProcessGroup>> {
        self.shown.0.as_ref()
    }

    /// Where a process of this host can [join](Config::join) the job.
    pub fn address(&self) -> SocketAddr {
        reachable(self.contacts.point.address(), None)
    }

    fn as_member<T>(
        &mut self,
        act: impl FnOnce(&mut Member, &mut Context<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { role, config, contacts, rounds, .. } = self;
        match role {
            Role::Member(member) => act(member, &mut Context { config, contacts, rounds }),
            Role::Ended(_) => Err(Error::Usage("this rank's part in the job has ended".into())),
            _ => Err(Error::Outside),
        }
    }

    /// Lets the program see the present group.
    fn show(&mut self) {
        if let Role::Member(member) = &self.role
            && (self.is_in_step || self.numbering.is_empty())
        {
            self.numbering = member.group.world_ranks().into();
        }
        self.shown = match &self.role {
            Role::Member(member) => {
                (Some(member.group.clone()), member.group.rank(), member.group.size())
            }
            Role::Newcomer(newcomer, _) => {
                (None, newcomer.invitation.rank, newcomer.invitation.size)
            }
            _ => (None, self.size(), self.size() + 1),
        };
    }

    /// After this a member is in a group that works, and may have completed its round. Or it has
    /// been left out.
    fn recover(&mut self, error: Error) -> Result<()> {
        if matches!(self.role, Role::Ended(_)) {
            return Err(error);
        }
        let _repeats_the_error = self.header.take().map(Started::wait);
        let position = self.rounds.position;
        match self.as_member(|member, it| member.recover(it, error)) {
            // The ranks that were further have seen the old group up to their next round.
            Ok(()) if self.rounds.position != position => self.is_in_step = false,
            Ok(()) => self.show(),
            Err(Error::Outside) => {
                warn(format_args!("rank {} was left out at step {}", self.rank(), position.step));
                (self.role, self.is_in_step, self.is_leaving) = (Role::Outside, false, false);
                let _all_repeat_the_error = self.rounds.gradients.reset();
                self.contacts.report(Status::Unknown);
                self.show();
            }
            Err(error) => {
                self.report_if_stopped();
                self.role = Role::Ended(None);
                let _all_repeat_the_error = self.rounds.gradients.reset();
                return Err(error);
            }
        }
        Ok(())
    }

    /// A watch or a debugger ends the job, so that a launcher neither replaces ranks nor restarts it.
    fn report_if_stopped(&self) {
        let Role::Member(member) = &self.role else { return };
        if let Some(claim) = member.stop() {
            let brake = member.group.brake();
            let is_origin = brake.first_claim() == Some((claim.precedence, brake.rank()));
            self.contacts.report_stop(is_origin, claim.account);
        }
    }

    /// Applies, and loads the members' state.
    fn arrive(&mut self, state: &mut dyn State) -> Result<()> {
        let (config, step) = (&self.config, self.step());
        let check = || match self.has_called_leave || notice::is_given() {
            true => Err(Error::Left(step)),
            false => config.check_interrupt(),
        };
        let arrived = Newcomer::arrive(&mut self.contacts, config, state, &check);
        if matches!(arrived, Err(Error::Finished)) {
            self.contacts.report(Status::Finished);
        }
        let (newcomer, position) = arrived?;
        self.role = Role::Newcomer(Box::new(newcomer), Vec::new());
        (self.rounds.position, self.rounds.share, self.departures) =
            (position, None, Departures::default());
        self.rounds.gradients.residual.forget();
        self.show();
        Ok(())
    }
}

impl Drop for Elastic {
    fn drop(&mut self) {
        self.report_if_stopped();
    }
}
