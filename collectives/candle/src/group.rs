//! The collectives themselves.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Tensor;
use candle_core::shape::Dim;
use rankwise_collectives::site::Caller;
use rankwise_collectives::{ProcessGroup, ReduceOp};

use crate::description::{Description, REFUSAL};
use crate::host::{self, Flat};
use crate::parts::Parts;
use crate::{Error, Result};

/// A process group whose operations take and return candle's CPU tensors. Clones share the group.
///
/// Inputs may have any strides and are never written. Results are new, contiguous, and carry no
/// gradient, but for those of the [tensor-parallel](#tensor-parallelism) methods. Ranks compare
/// dtypes and shapes first, so that a difference is an error on all of them.
///
/// That comparison costs one short collective more. After such an error the group goes on. A tensor
/// may have up to 12 dimensions, and any of candle's dtypes but the MX formats. It must be on the
/// CPU. `Group::from` wraps a subgroup.
#[derive(Clone, Debug)]
pub struct Group(Arc<ProcessGroup>, Arc<AtomicU64>);

impl From<ProcessGroup> for Group {
    fn from(group: ProcessGroup) -> Self {
        Arc::new(group).into()
    }
}

impl From<Arc<ProcessGroup>> for Group {
    fn from(group: Arc<ProcessGroup>) -> Self {
        Self(group, Arc::default())
    }
}

impl Group {
    /// Joins the job that this process was launched in. With no launcher, it is a group of one.
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        Ok(ProcessGroup::from_env()?.into())
    }

    /// Leaves the group, and returns an error that no call has returned yet, if there is one.
    ///
    /// Clones, such as a [`DataParallel`](crate::DataParallel)'s, refuse all work from then on.
    pub fn close(self) -> Result<()> {
        Ok(self.0.close_shared()?)
    }

    /// The group beneath, for slices, subgroups and asynchronous work.
    pub fn process_group(&self) -> &ProcessGroup {
        &self.0
    }

    pub(crate) fn count_fan_out(&self) -> u64 {
        self.1.fetch_add(1, Ordering::Relaxed)
    }

    /// This process's rank in the group.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// This rank's share of `len` things. The first ranks take one more each if some are left over.
    pub fn share(&self, len: usize) -> Range<usize> {
        self.0.shard(len)
    }

    /// A view of this rank's [share](Self::share) of a tensor along `dim`. Nothing is sent.
    pub fn shard(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let dim = dim.to_index(tensor.shape(), "shard")?;
        let share = self.share(tensor.dims()[dim]);
        Ok(tensor.narrow(dim, share.start, share.len())?)
    }

    /// Waits until every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        Ok(self.0.barrier()?)
    }

    /// The root's tensor. What other ranks pass is ignored, and may be `None`.
    #[track_caller]
    pub fn broadcast<'a>(
        &self,
        tensor: impl Into<Option<&'a Tensor>>,
        root: usize,
    ) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let tensor = tensor.into().filter(|_| self.rank() == root);
        let sent = Description::announce(&self.0, root, || Description::of(from_root(tensor)?))?;
        let mut data = tensor.map_or_else(|| Flat::zeros(sent.dtype, sent.len()), Flat::copy_of)?;
        self.0.broadcast(&mut data, root)?;
        Ok(data.into_tensor(&sent.shape))
    }

    /// The reduction of all ranks' tensors, element by element. All get the same bits.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        Ok(self.all_reduce_flat(tensor, op)?.into_tensor(tensor.dims()))
    }

    #[track_caller]
    pub(crate) fn all_reduce_flat(&self, tensor: &Tensor, op: ReduceOp) -> Result<Flat> {
        let _caller = Caller::here().enter();
        Description::exchange(&self.0, Description::of(tensor))?;
        let mut data = Flat::copy_of(tensor)?;
        self.0.all_reduce(&mut data, op)?;
        Ok(data)
    }

    /// [`all_reduce`](Self::all_reduce) whose result only the root gets.
    #[track_caller]
    pub fn reduce(&self, tensor: &Tensor, op: ReduceOp, root: usize) -> Result<Option<Tensor>> {
        let _caller = Caller::here().enter();
        Description::exchange(&self.0, Description::of(tensor))?;
        let mut data = Flat::copy_of(tensor)?;
        self.0.reduce(&mut data, op, root)?;
        Ok((self.rank() == root).then(|| data.into_tensor(tensor.dims())))
    }

    /// All ranks' tensors, concatenated along `dim` in rank order. They may differ along it.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let parts = self.parts_to_gather(tensor, dim)?;
        let mut all = parts.zeros(tensor.dtype())?;
        host::read(tensor, |it| Ok(self.0.all_gather_uneven(&it, &mut all, &parts.counts())?))?;
        parts.join(all)
    }

    /// [`all_gather`](Self::all_gather) whose result only the root gets.
    #[track_caller]
    pub fn gather(&self, tensor: &Tensor, dim: impl Dim, root: usize) -> Result<Option<Tensor>> {
        let _caller = Caller::here().enter();
        let (parts, is_root) = (self.parts_to_gather(tensor, dim)?, self.rank() == root);
        let counts = parts.counts();
        let mut all = Flat::zeros(tensor.dtype(), if is_root { counts.iter().sum() } else { 0 })?;
        host::read(tensor, |mine| Ok(self.0.gather_uneven(&mine, &mut all, &counts, root)?))?;
        is_root.then(|| parts.join(all)).transpose()
    }

    fn parts_to_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Parts> {
        let mine =
            axis(tensor, dim).and_then(|join| Ok(Description { join, ..Description::of(tensor)? }));
        let all = Description::exchange(&self.0, mine)?;
        let join = all[0].join.unwrap_or_default();
        Ok(Parts::new(tensor.dims(), join, all.iter().map(|other| other.shape[join])))
    }

    /// This rank's [share](Self::share) along `dim` of the root's tensor. What other ranks pass is
    /// ignored, and may be `None`.
    #[track_caller]
    pub fn scatter<'a>(
        &self,
        tensor: impl Into<Option<&'a Tensor>>,
        dim: impl Dim,
        root: usize,
    ) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let tensor = tensor.into().filter(|_| self.rank() == root);
        let sent = Description::announce(&self.0, root, || {
            let tensor = from_root(tensor)?;
            Ok(Description { cut: axis(tensor, dim)?, ..Description::of(tensor)? })
        })?;
        let not_scattered =
            || Error::Mismatch(format!("rank {root} broadcast, and did not scatter"));
        let parts = Parts::even(&sent.shape, sent.cut.ok_or_else(not_scattered)?, self.size());
        let counts = parts.counts();
        let mut mine = Flat::zeros(sent.dtype, counts[self.rank()])?;
        match tensor {
            Some(tensor) => parts
                .cut(tensor, |all| Ok(self.0.scatter_uneven(&all, &mut mine, &counts, root)?))?,
            None => {
                self.0.scatter_uneven(&Flat::zeros(sent.dtype, 0)?, &mut mine, &counts, root)?
            }
        }
        Ok(mine.into_tensor(&parts.shape_of(self.rank())))
    }

    /// This rank's [share](Self::share) along `dim` of the reduction of all ranks' tensors.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp, dim: impl Dim) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let mine =
            axis(tensor, dim).and_then(|cut| Ok(Description { cut, ..Description::of(tensor)? }));
        let cut = Description::exchange(&self.0, mine)?[0].cut.unwrap_or_default();
        let parts = Parts::even(tensor.dims(), cut, self.size());
        let counts = parts.counts();
        let mut mine = Flat::zeros(tensor.dtype(), counts[self.rank()])?;
        parts
            .cut(tensor, |all| Ok(self.0.reduce_scatter_uneven(&all, &mut mine, &counts, op)?))?;
        Ok(mine.into_tensor(&parts.shape_of(self.rank())))
    }

    /// Sends each rank its [share](Self::share) along `cut`, and concatenates along `join` what
    /// arrives. The ranks' tensors may differ along `join`.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor, cut: impl Dim, join: impl Dim) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let mine = Description::of(tensor).and_then(|plain| {
            Ok(Description { cut: axis(tensor, cut)?, join: axis(tensor, join)?, ..plain })
        });
        let all = Description::exchange(&self.0, mine)?;
        let (cut, join) = (all[0].cut.unwrap_or_default(), all[0].join.unwrap_or_default());
        let outgoing = Parts::even(tensor.dims(), cut, self.size());
        let lengths = all.iter().map(|other| match other.shape[join] {
            length if join == cut => self.share(length).len(),
            length => length,
        });
        let incoming = Parts::new(&outgoing.shape_of(self.rank()), join, lengths);
        let mut received = incoming.zeros(tensor.dtype())?;
        let (sending, receiving) = (outgoing.counts(), incoming.counts());
        outgoing.cut(tensor, |parts| {
            Ok(self.0.all_to_all_uneven(&parts, &mut received, &sending, &receiving)?)
        })?;
        incoming.join(received)
    }

    /// Sends a tensor, with its dtype and shape, to a [`recv`](Self::recv) with the same tag.
    ///
    /// Threads that send to one rank at the same time need a tag each.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, to: usize, tag: u64) -> Result<()> {
        let _caller = Caller::here().enter();
        let words = Description::of(tensor)?.encode();
        host::read(tensor, |data| {
            self.0.send(&words, to, tag)?;
            Ok(self.0.send(&data, to, tag)?)
        })
    }

    /// The next tensor that rank `from` sends with `tag`.
    #[track_caller]
    pub fn recv(&self, from: usize, tag: u64) -> Result<Tensor> {
        let _caller = Caller::here().enter();
        let mut words = REFUSAL;
        self.0.recv(&mut words, from, tag)?;
        let sent = Description::decode(&words, from)?;
        let mut data = Flat::zeros(sent.dtype, sent.len())?;
        if self.0.recv(&mut data, from, tag)?.len != sent.len() {
            return Err(Error::Mismatch(format!("rank {from} sent less than its {sent}")));
        }
        Ok(data.into_tensor(&sent.shape))
    }
}

fn axis(tensor: &Tensor, dim: impl Dim) -> Result<Option<usize>> {
    Ok(Some(dim.to_index(tensor.shape(), "collective")?))
}

fn from_root(tensor: Option<&Tensor>) -> Result<&Tensor> {
    tensor.ok_or_else(|| Error::Argument("the root passed no tensor".into()))
}
