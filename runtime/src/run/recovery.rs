//! Gives the ranks of a group one rank's parameters: at the start, or after a failure.

use std::borrow::Borrow;
use std::cmp::Reverse;

use rankwise_collectives::ProcessGroup;
use rankwise_collectives::site::Caller;
use rankwise_devices::Tensor;

use super::Session;
use super::sharding::{for_each_chunk, len};
use crate::{Error, Node, NodeId, Result};

/// How far this rank's parameters have come. The greater is the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Age {
    /// The runs that had both collectives and updates.
    steps: u64,
    /// What this rank has changed by itself since the last of them.
    changes: u64,
}

impl Age {
    pub fn note_step(&mut self) {
        *self = Self { steps: self.steps + 1, changes: 0 };
    }

    pub fn note_change(&mut self) {
        self.changes += 1;
    }
}

impl<'a> Session<'a> {
    /// Gives every rank of the group of this name the parameters of its rank `root`, apart from
    /// those that [may differ](crate::SessionBuilder::may_differ). Every rank calls it.
    ///
    /// # Errors
    /// [`Error::Unavailable`] on every rank if the root has only a shard of a parameter. After an
    /// error of the group, each rank has all of the root's values or none.
    #[track_caller]
    pub fn broadcast_parameters(&mut self, group: &str, root: usize) -> Result<()> {
        let _caller = Caller::here().enter();
        let ranks = self.resources.given_group(group)?;
        let mut words = [self.sharding.is_whole().into(), self.age.steps, self.age.changes];
        let received = ranks.on_behalf_of("broadcast_parameters", || {
            ranks.broadcast(&mut words, root)?;
            if words[0] == 0 {
                return Err(Error::Unavailable(format!(
                    "rank {} has no whole parameters to broadcast; call gather_state first, or give it the file with load_weights",
                    ranks.world_ranks()[root]
                )));
            }
            self.send_parameters(group, root, ranks.rank() != root)
        })?;
        self.replace(received, false)?;
        // Or `recover` would take a rank that has just joined for one that is behind.
        self.age = Age { steps: words[1], changes: words[2] };
        self.replicas.trust(group);
        Ok(())
    }

    /// Goes on with the `survivors` of a failure as the group of this name, and brings them to one
    /// step. Each of them calls it, after [`shrink`](ProcessGroup::shrink).
    ///
    /// A run can succeed on some ranks and fail on others. Those that are behind get the parameters
    /// of the one that is furthest, apart from those that [may differ](crate::SessionBuilder::may_differ).
    /// All get the same number: the runs with both collectives and updates that these parameters
    /// have been through since the session was built.
    ///
    /// The launcher must leave the survivors running, as `rankwise run --keep-going` does. A model
    /// that is split over the ranks loses the dead rank's part, and must go on from a checkpoint.
    /// [`Elastic`](crate::Elastic) does all of this for you, and also divides the samples.
    ///
    /// ```
    /// # use std::{sync::Arc, time::Duration};
    /// # use rankwise_runtime::{Graph, ProcessGroup, Session, WORLD, feeds};
    /// # fn train(graph: &Graph) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut world = Arc::new(ProcessGroup::from_env()?);
    /// let mut session = Session::builder(graph).world(world.clone()).build()?;
    /// let mut step = 0;
    /// while step < 1000 {
    ///     match session.run("train", &feeds! { "rate" => 0.1 }) {
    ///         Ok(_) => step += 1,
    ///         Err(error) if error.failure().is_some() => {
    ///             world = Arc::new(world.shrink(Duration::from_secs(60))?);
    ///             step = session.recover(WORLD, world.clone())?;
    ///         }
    ///         Err(error) => return Err(error.into()),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the new group fails too: shrink that one, and call this again. [`Error::Unavailable`] if
    /// state was [sharded](crate::SessionBuilder::shard_updates), since a shard is gone: the session
    /// has the new group, and goes on once it has loaded a checkpoint.
    #[track_caller]
    pub fn recover(
        &mut self,
        group: &str,
        survivors: impl Borrow<ProcessGroup> + Send + 'a,
    ) -> Result<u64> {
        let _caller = Caller::here().enter();
        self.regroup(group, Box::new(survivors))?;
        let ranks = self.resources.given_group(group)?;
        let ours = (self.sharding.is_whole(), self.age);
        let (age, received) = ranks.on_behalf_of("recover", || {
            let mut all = vec![[0u64; 3]; ranks.size()];
            let words = [ours.0.into(), ours.1.steps, ours.1.changes];
            ranks.all_gather(&words[..], all.as_flattened_mut())?;
            let standing = |rank: usize| {
                let [is_whole, steps, changes] = all[rank];
                (is_whole == 1, Age { steps, changes })
            };
            let root = (0..ranks.size()).min_by_key(|&it| Reverse(standing(it))).unwrap_or(0);
            let (is_whole, age) = standing(root);
            if !is_whole || all.iter().all(|it| *it == all[root]) {
                return Ok::<_, Error>((age, Vec::new()));
            }
            Ok((age, self.send_parameters(group, root, ours != standing(root))?))
        })?;
        self.replace(received, false)?;
        self.age = age;
        self.check_intact().map(|()| age.steps)
    }

    /// Broadcasts the parameters that the group shares, and gives them if this rank `takes` them.
    fn send_parameters(
        &self,
        group: &str,
        root: usize,
        takes: bool,
    ) -> Result<Vec<(NodeId, Tensor)>> {
        let ranks = self.resources.given_group(group)?;
        let is_shared = |node: &&Node| !self.replicas.groups[group].may_differ.contains(&node.id);
        let (mut received, mut bytes) = (Vec::new(), Vec::<u8>::new());
        let send = |node: &Node| {
            let fact = &node.outputs[0];
            bytes.clear();
            if ranks.rank() == root {
                for_each_chunk(&self.store.held[&node.id], |it| bytes.extend_from_slice(it))?;
            }
            bytes.resize(fact.element_type.bytes(len(node)).unwrap_or(0), 0);
            ranks.broadcast(&mut bytes[..], root)?;
            if takes {
                let shape = fact.fixed_shape().unwrap_or_default();
                let tensor = Tensor::from_bytes(self.home(node), fact.element_type, &shape, &bytes);
                received.push((node.id, tensor?));
            }
            Ok(())
        };
        let sent: Result<()> = self.graph.parameters().filter(is_shared).try_for_each(send);
        // The others would wait for a rank that has failed by itself.
        sent.inspect_err(|error| ranks.error().map_or_else(|| ranks.abort(error), drop))?;
        Ok(received)
    }
}
