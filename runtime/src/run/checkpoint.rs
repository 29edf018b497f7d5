//! Checkpoints, which one number of ranks saves and any other can load.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::path::Path;

use rankwise_collectives::site::Caller;
use rankwise_collectives::{ProcessGroup, shard};
use rankwise_devices::Tensor;

use super::Session;
use super::compare::require_equal;
use super::sharding::{CHUNK, for_each_chunk, len};
use crate::saved::checkpoint::{Reader, Writer};
use crate::{Error, Fault, Node, Result};

const CALL: &str = "save_checkpoint";
const ADVICE: &str = "a checkpoint holds one value of each parameter, so save a file of weights for each rank, or use save_checkpoint_allowing";

/// The file, on the rank that writes it. After an error, that rank still takes what the others send.
struct Sink(Option<io::Result<Writer>>);

impl Sink {
    fn write(&mut self, bytes: &[u8]) {
        if let Some(Ok(writer)) = &mut self.0
            && let Err(error) = writer.write(bytes)
        {
            self.0 = Some(Err(error));
        }
    }
}

impl Session<'_> {
    /// Saves every parameter, sharded state included, in one file that any number of ranks can load.
    ///
    /// Every rank calls it, of the group whose all-reduces feed the updates, or else of the world. That
    /// group's first rank writes its own parameters, and the state as it arrives. The file appears whole
    /// or not at all, and has done so when this returns on any rank.
    ///
    /// If the model is split over another group, all ranks save together, and each group of
    /// replicas gives a path of its own. The file is safetensors, so
    /// [`load_weights`](Self::load_weights) and other tools can read it too.
    ///
    /// # Errors
    /// On every rank, if the file can't be written, or if the ranks differ in a parameter, which one
    /// file would lose. The group goes on.
    #[track_caller]
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_checkpoint_allowing(path, |_| false)
    }

    /// [`save_checkpoint`](Self::save_checkpoint), where the ranks may differ in the parameters whose
    /// names `may_differ` accepts, such as running statistics. The first rank's are saved.
    #[track_caller]
    pub fn save_checkpoint_allowing(
        &self,
        path: impl AsRef<Path>,
        may_differ: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let _caller = Caller::here().enter();
        self.check_intact()?;
        let path = path.as_ref();
        let Ok(group) = self.update_group() else {
            self.check_path(None, path)?;
            return self.write_checkpoint(None, path);
        };
        group.on_behalf_of(CALL, || {
            self.check_path(Some(group), path)?;
            if group.size() > 1 {
                let digest = |node: &Node| self.checksum_if(!may_differ(&node.name()), node);
                require_equal(group, self.graph.parameters(), digest, ADVICE)?;
            }
            self.write_checkpoint(Some(group), path)
        })
    }

    fn write_checkpoint(&self, group: Option<&ProcessGroup>, path: &Path) -> Result<()> {
        let mut parameters = Vec::from_iter(self.graph.parameters());
        // The widest first, so that each is aligned for readers that map the file.
        parameters.sort_by_key(|node| Reverse(node.outputs[0].element_type.bits()));
        let writes = group.is_none_or(|group| group.rank() == 0);
        let mut sink = Sink(writes.then(|| Writer::create(path, &parameters)));
        for node in parameters {
            let outcome = match group.filter(|_| self.sharding.state.contains_key(&node.id)) {
                Some(group) => self.collect_state(group, node, &mut sink),
                None if writes => {
                    let held = &self.store.held[&node.id];
                    for_each_chunk(held, |bytes| sink.write(bytes)).map_err(Fault::from)
                }
                None => Ok(()),
            };
            outcome.map_err(|fault| node.error(fault)).inspect_err(|error| {
                group.filter(|group| group.error().is_none()).inspect(|group| group.abort(error));
            })?;
        }
        let mut outcome = sink.0.map_or(Ok(()), |writer| writer?.finish());
        if let Some(group) = group {
            outcome = tell_outcome(group, outcome)?;
        }
        outcome.map_err(|error| Error::File { action: "write", path: path.into(), error })
    }

    /// Where the model is split over another group, its parts must not overwrite each other.
    /// Without `replicas`, each rank writes a file.
    fn check_path(&self, replicas: Option<&ProcessGroup>, path: &Path) -> Result<()> {
        let place = crc32fast::hash(path.as_os_str().as_encoded_bytes());
        let mut rivals = None;
        for (name, ledger) in &self.replicas.groups {
            if *name != self.sharding.group && !ledger.may_differ.is_empty() {
                let group = self.resources.given_group(name)?;
                let writer =
                    replicas.map_or(group.world_ranks()[group.rank()], |it| it.world_ranks()[0]);
                let ours = [place.into(), writer as u64];
                let mut all = vec![[0u64; 2]; group.size()];
                group.on_behalf_of(CALL, || group.all_gather(&ours[..], all.as_flattened_mut()))?;
                let rival = all.into_iter().find(|it| it[0] == ours[0] && it[1] != ours[1]);
                rivals = rivals.or(rival.map(|it| (writer, it[1])));
            }
        }
        rivals.map_or(Ok(()), |(writer, rival)| {
            Err(Error::Argument(format!(
                "ranks {writer} and {rival} would write different parts of the model to {}; give each group of replicas a path of its own",
                path.display()
            )))
        })
    }

    fn collect_state(
        &self,
        group: &ProcessGroup,
        node: &Node,
        sink: &mut Sink,
    ) -> Result<(), Fault> {
        let (len, ours) = (len(node), self.own_shard(node)?);
        for start in (0..len).step_by(CHUNK) {
            let end = len.min(start + CHUNK);
            // What a rank has of this chunk, counted from the start of its shard.
            let part = |rank| -> Range<usize> {
                let own = shard(len, rank, group.size());
                let within = |place: usize| place.clamp(own.start, own.end) - own.start;
                within(start)..within(end)
            };
            let counts = Vec::from_iter((0..group.size()).map(|rank| part(rank).len()));
            let part = ours.slice(0, part(group.rank()), 1)?.contiguous()?;
            let room = if group.rank() == 0 { end - start } else { 0 };
            let mut chunk = Tensor::for_overwrite(self.home(node), ours.element_type(), &[room])?;
            group.gather_uneven(
                &part.as_ref().view()?,
                &mut chunk.as_mut()?.view_mut()?,
                &counts,
                0,
            )?;
            sink.write(chunk.as_ref().bytes()?);
        }
        Ok(())
    }

    /// Reads every parameter from a [checkpoint](Self::save_checkpoint), and of sharded state only
    /// this rank's shard. Each rank reads the file by itself.
    ///
    /// # Errors
    /// If the file is damaged or of another version, or a parameter is missing or has another type,
    /// scale or shape. No parameter has changed then.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let loaded = Reader::with(path.as_ref(), |file| {
            let read = |node: &Node| {
                let group =
                    self.update_group().ok().filter(|_| self.sharding.state.contains_key(&node.id));
                let elements = group.map(|group| group.shard(len(node)));
                Ok((
                    node.id,
                    file.tensor(&node.name(), &node.outputs[0], elements, self.home(node))?,
                ))
            };
            self.graph.parameters().map(read).collect::<Result<Vec<_>>>()
        })?;
        self.replace(loaded, true)
    }
}

/// Gives every rank the first rank's outcome.
fn tell_outcome(group: &ProcessGroup, outcome: io::Result<()>) -> Result<io::Result<()>> {
    let ours = outcome.as_ref().err().map(|it| format!("on rank {}: {it}", group.world_ranks()[0]));
    Ok(match &*group.broadcast_string(&ours.unwrap_or_default(), 0)? {
        "" => Ok(()),
        reason => outcome.and(Err(io::Error::other(reason))),
    })
}
