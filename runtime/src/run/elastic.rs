//! Runs a data-parallel function in a job that outlives any of its ranks.

use std::fmt;
use std::sync::Arc;

use rankwise_collectives::site::Caller;
use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_devices::{Device, Tensor};
use rankwise_elastic::{
    Batch, Config, Elastic as Job, Error as JobError, Gradient, State, StateError,
};

use super::compare::checksum;
use super::{Feed, Session, SessionBuilder, feed};
use crate::graph::operation::Operation;
use crate::packed::packed_on;
use crate::plan::split::{Mean, Split};
use crate::plan::uniform;
use crate::saved::container::Draft;
use crate::{Divergence, Error, Node, Outputs, Result, WORLD};

/// One rank of a data-parallel job that goes on when ranks die or join, with the same result.
///
/// It runs an ordinary training function in two halves: [`add`](Self::add) up to its all-reduces
/// for each batch, and [`update`](Self::update) from there on once a step. Each `all_reduce(Avg)`
/// takes a mean over the batch, and gives the mean over all samples of the step.
///
/// ```
/// # use rankwise_runtime::{Elastic, Graph, Session, Tensor, elastic::Config, feeds};
/// # fn train(graph: &Graph, rows: impl Fn(&[usize]) -> Tensor) -> Result<(), Box<dyn std::error::Error>> {
/// let mut job = Elastic::start(Session::builder(graph), "train", Config::new(60_000, 512)?)?;
/// while job.step() < 1000 {
///     while let Some(batch) = job.next_batch()? {
///         job.add(&feeds! { "x" => &rows(&batch.indices) })?;
///     }
///     job.update(&feeds! { "rate" => 0.1 })?;
/// }
/// job.finish()?;
/// # Ok(()) }
/// ```
///
/// The all-reduces start after a rank's last backward pass, and don't overlap it. They must be the
/// function's only collectives, and none may depend on another. The function may not read `rank` or
/// `ranks`, or combine an all-reduce's result with the batch. Update a running mean from an
/// `all_reduce(Avg)`, and compute a learning rate from [`step`](Self::step).
///
/// A rank that came after the job's end, or was asked to leave, gets [`Error::Elastic`] with
/// `Finished` or `Left`, and should exit with status 0. `examples/elastic_graph.rs` is a whole
/// program.
pub struct Elastic<'a> {
    job: Job,
    session: Session<'a>,
    split: Split,
    means: Vec<Tensor>,
    /// A hash of the constants that the updates read.
    constants: u32,
    due: Due,
}

/// The call that must come next. A rank that skipped one would lose samples, or fall behind.
enum Due {
    NextBatch,
    Add,
    /// With rank 0's hashes of the numbers that it reads, once they have come.
    Update(Option<Vec<u32>>),
}

impl<'a> Elastic<'a> {
    /// Builds the session, and forms the job that this process was launched in or joins a running
    /// one. The parameters are then the running job's, a checkpoint's, or else rank 0's.
    ///
    /// # Errors
    /// If the session has groups or sharded updates, or if the result of `function` would depend on
    /// which rank computes which samples.
    #[track_caller]
    pub fn start(session: SessionBuilder<'a>, function: &str, config: Config) -> Result<Self> {
        let _caller = Caller::here().enter();
        Self::new(None, session, function, config)
    }

    /// [`start`](Self::start) with the ranks of a group that has formed, which the job takes over.
    #[track_caller]
    pub fn start_in(
        group: Arc<ProcessGroup>,
        session: SessionBuilder<'a>,
        function: &str,
        config: Config,
    ) -> Result<Self> {
        let _caller = Caller::here().enter();
        Self::new(Some(group), session, function, config)
    }

    fn new(
        group: Option<Arc<ProcessGroup>>,
        session: SessionBuilder<'a>,
        function: &str,
        config: Config,
    ) -> Result<Self> {
        let (mut session, split) = session.build_split(function)?;
        let zeros = |it: &Mean| Ok(Tensor::zeros(&Device::cpu(), it.dtype, &it.shape)?);
        let means = split.means.iter().map(zeros).collect::<Result<_>>()?;
        let gradient = |it: &Mean| Gradient::new(it.dtype, it.shape.iter().product());
        let gradients = Vec::from_iter(split.means.iter().map(gradient));
        let constants = session.hash_constants(split.update)?;
        let state = &mut Parameters(&mut session);
        let job = match group {
            Some(group) => Job::start_in(group, config, &gradients, state)?,
            None => Job::start(config, &gradients, state)?,
        };
        Ok(Self { job, session, split, means, constants, due: Due::NextBatch })
    }

    /// The number of steps that have been completed. A newcomer starts at the others'.
    pub fn step(&self) -> u64 {
        self.job.step()
    }

    /// The session, to read or save parameters and to run functions that have no collectives.
    /// Whatever changes a parameter must be done alike on all ranks.
    pub fn session(&mut self) -> &mut Session<'a> {
        &mut self.session
    }

    /// The job beneath, for its rank, size and address, for collectives, and to leave.
    pub fn inner(&mut self) -> &mut Job {
        &mut self.job
    }

    /// This rank's next batch of the step: its share, and after a death, more. Each needs one
    /// [`add`](Self::add). `None` means that all samples have counted, and needs one
    /// [`update`](Self::update).
    #[track_caller]
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let _caller = Caller::here().enter();
        let Due::NextBatch = self.due else { return Err(self.out_of_turn("next_batch")) };
        let batch = self.job.next_batch(&mut Parameters(&mut self.session))?;
        self.due = if batch.is_some() { Due::Add } else { Due::Update(None) };
        Ok(batch)
    }

    /// Runs the function up to its all-reduces on the present batch, and gives the outputs that
    /// depend on that batch. After an error it may be called again.
    #[track_caller]
    pub fn add(&mut self, feeds: &[(&str, Feed<'_>)]) -> Result<Outputs<Tensor>> {
        let _caller = Caller::here().enter();
        let Due::Add = self.due else { return Err(self.out_of_turn("add")) };
        let mut outputs = self.session.run_function(self.split.batch, feeds)?.into_vec();
        let (own, host) = (outputs.len() - self.means.len(), Device::cpu());
        let operands = outputs.drain(own..).map(|it| Ok(packed_on(&it, &host)?));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        // In this order each bucket travels while the next is filled.
        for (number, operand) in operands.iter().enumerate().rev() {
            self.job.add(number, &operand.as_ref().view()?)?;
        }
        self.due = Due::NextBatch;
        let names = &self.session.graph.functions[self.split.batch].output_names;
        Ok(Outputs::new(names[..own].into(), outputs))
    }

    /// Runs the rest of the function, and gives its other outputs, which are the same on all ranks.
    /// It is fed only scalars, such as a learning rate.
    ///
    /// # Errors
    /// [`Error::Diverged`] on a rank whose scalars or constants are not rank 0's. Nothing has
    /// changed then, and the others go on once this rank has been dropped.
    #[track_caller]
    pub fn update(&mut self, feeds: &[(&str, Feed<'_>)]) -> Result<Outputs<Tensor>> {
        let _caller = Caller::here().enter();
        let Due::Update(first) = &mut self.due else { return Err(self.out_of_turn("update")) };
        for (number, mean) in self.means.iter_mut().enumerate() {
            self.job.mean(number, &mut mean.as_mut()?.view_mut()?)?;
        }
        let means = self.split.means.iter().zip(&self.means);
        let means = means.map(|(it, tensor)| (it.input.as_str(), Feed::from(tensor)));
        let feeds = Vec::from_iter(feeds.iter().copied().chain(means));

        let order = self.session.order(self.split.update);
        let arranged = feed::arrange(&self.session.graph, &order, &feeds)?;
        let scalars = order.feeds.iter().zip(arranged).filter_map(|((_, name), feed)| match feed {
            Feed::Number(it) => {
                Some((name.as_str(), crc32fast::hash(format!("{it:?}").as_bytes())))
            }
            Feed::Tensor(_) => None,
        });
        let (names, ours): (Vec<_>, Vec<_>) =
            scalars.chain([("constants", self.constants)]).unzip();
        let first = match first {
            Some(first) => first,
            None => first.insert(of_first_rank(&mut self.job, &ours)?),
        };
        if ours != *first {
            let differing = (0..ours.len()).filter(|&at| ours[at] != first[at]);
            let (names, rank) = (differing.map(|at| names[at].into()).collect(), self.job.rank());
            let account = format!(
                "the values on rank {rank} are not those on rank 0; an update reads them, so compute them from the job's step"
            );
            let divergence = Divergence { names, ranks: vec![rank], account, cause: None };
            return Err(Error::Diverged(Box::new(divergence)));
        }

        // An observer can fail a run that has made its updates.
        let age = self.session.age;
        let outputs = self.session.run_function(self.split.update, &feeds);
        if outputs.is_ok() || self.session.age != age {
            self.due = Due::NextBatch;
        }
        outputs
    }

    /// Ends this rank's part after its last step, and saves a checkpoint if the job has a folder.
    #[track_caller]
    pub fn finish(&mut self) -> Result<()> {
        let _caller = Caller::here().enter();
        match self.due {
            Due::Update(_) => Err(self.out_of_turn("finish")),
            _ => Ok(self.job.finish(&mut Parameters(&mut self.session))?),
        }
    }

    fn out_of_turn(&self, call: &str) -> Error {
        let due = match self.due {
            Due::NextBatch => "next_batch",
            Due::Add => "add",
            Due::Update(_) => "update",
        };
        Error::Argument(format!("{call} was called, but {due} comes next"))
    }
}

/// The hashes of the lowest rank that lives. It has been a member longest, so a newcomer's wrong
/// value stops only the newcomer. A broadcast would fail if that rank died.
fn of_first_rank(job: &mut Job, ours: &[u32]) -> Result<Vec<u32>> {
    let rank = job.rank() as u64;
    let mut words = Vec::from_iter(ours.iter().map(|&hash| rank << 32 | u64::from(hash)));
    match job.all_reduce(&mut words[..], ReduceOp::Min) {
        Ok(()) => Ok(words.into_iter().map(|word| word as u32).collect()),
        // A rank that was left out gets the members' parameters before its next batch.
        Err(JobError::Outside) => Ok(ours.into()),
        Err(error) => Err(error.into()),
    }
}

impl Session<'_> {
    fn hash_constants(&self, function: usize) -> Result<u32> {
        let roots = self.graph.functions[function].updates.iter().map(|(_, value)| value.node);
        let mut hasher = crc32fast::Hasher::new();
        for id in uniform::sources(&self.graph, WORLD, roots) {
            match &self.graph.node(id).operation {
                Operation::Literal(it, _) => hasher.update(format!("{:?}", it.scalar()).as_bytes()),
                Operation::Constant(_) => {
                    hasher.update(&checksum(&self.store.held[&id])?.to_le_bytes())
                }
                _ => {}
            }
        }
        Ok(hasher.finalize())
    }
}

/// All parameters, which include the optimiser's state, as a file of weights.
struct Parameters<'s, 'a>(&'s mut Session<'a>);

impl State for Parameters<'_, '_> {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        let named = |node: &Node| Ok((node.name(), self.0.whole(node)?));
        let tensors = self.0.graph.parameters().map(named).collect::<Result<_>>()?;
        Ok(Draft::new(tensors, None)?.write(bytes)?)
    }

    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        let loaded = self.0.read_weights(bytes, self.0.graph.parameters().collect())?;
        Ok(self.0.replace(loaded, false)?)
    }
}

impl fmt::Debug for Elastic<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Elastic(step {}, {:?})", self.step(), self.session)
    }
}
