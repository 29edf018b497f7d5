//! A step's gradients: added up batch by batch, and then over the ranks.

mod bucket;
mod scale;

use std::sync::Arc;

use bucket::Bucket;
use rankwise_collectives::{
    Buffer, BufferMut, Compression, DType, ProcessGroup, ReduceOp, View, ViewMut, devices,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::residual::Residual;

/// Long enough to fill a link, and short enough that the last one doesn't hold up the step.
const BUCKET_BYTES: usize = 8 << 20;
/// Rare tensors share a bucket only if that costs little when just one of them is used.
const RARE_BUCKET_BYTES: usize = 256 << 10;

/// A tensor of which each step takes the mean over its samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gradient {
    dtype: DType,
    len: usize,
    is_rare: bool,
}

impl Gradient {
    /// A gradient of `len` elements. `dtype` must be a float of 16 bits or more, or complex.
    pub fn new(dtype: DType, len: usize) -> Self {
        Self { dtype, len, is_rare: false }
    }

    /// Marks a gradient that is seldom used. It costs no memory or traffic until a rank adds to it,
    /// but its sum doesn't overlap the computation, and is never compressed.
    pub fn rare(self) -> Self {
        Self { is_rare: true, ..self }
    }

    fn is_compressible(&self) -> bool {
        !self.is_rare && matches!(self.dtype, DType::F32 | DType::BF16 | DType::F16)
    }
}

/// Whether any rank leaves at the step's end, and whether any stays.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Departures {
    pub(crate) any_leaves: bool,
    pub(crate) any_stays: bool,
}

#[derive(Debug)]
pub(crate) struct Gradients {
    tensors: Vec<Gradient>,
    /// Each tensor's bucket, and its part of that.
    places: Vec<(usize, usize)>,
    /// In the order of their collectives: first the regular ones, as a backward pass fills them.
    buckets: Vec<Bucket>,
    /// How many of them have been started.
    started: usize,
    /// The weight of the batch under way, and whether it is the rank's last.
    batch: Option<(f64, bool)>,
    /// For each tensor, 1 if some rank has added to it in the last step.
    used: Vec<u8>,
    /// The last step was a local one, so its means are the rank's own sums.
    is_local: bool,
    /// Of the compressed tensors, in the order of their numbers.
    pub(crate) residual: Residual,
}

impl Gradients {
    pub(crate) fn new(tensors: &[Gradient], compression: Option<Compression>) -> Result<Self> {
        let mut buckets = Vec::new();
        for (is_rare, limit) in [(false, BUCKET_BYTES), (true, RARE_BUCKET_BYTES)] {
            let mut lists: Vec<(DType, usize, Vec<_>)> = Vec::new();
            for (tensor, it) in
                tensors.iter().enumerate().rev().filter(|it| it.1.is_rare == is_rare)
            {
                let bytes = it.len.saturating_mul(it.dtype.size());
                let last = lists.iter().rposition(|list| list.0 == it.dtype);
                // A bias is not worth a collective of its own.
                let has_room = |held: usize| {
                    held.saturating_add(bytes) <= limit || !is_rare && held < limit / 8
                };
                let open = last.filter(|&list| has_room(lists[list].1));
                // A list moves to the end as it grows, since that is when it can be complete.
                let (_, held, mut list) =
                    open.map_or((it.dtype, 0, Vec::new()), |it| lists.remove(it));
                list.push((tensor, it.len));
                lists.push((it.dtype, held.saturating_add(bytes), list));
            }
            for (dtype, _, list) in lists {
                buckets.push(Bucket::new(dtype, &list, !is_rare)?);
            }
        }
        let mut places = vec![(0, 0); tensors.len()];
        for (bucket, Bucket { parts, .. }) in buckets.iter().enumerate() {
            parts.iter().enumerate().for_each(|(part, it)| places[it.tensor] = (bucket, part));
        }
        let mut end = 0;
        for (tensor, &(bucket, part)) in tensors.iter().zip(&places) {
            if compression.is_some() && tensor.is_compressible() {
                buckets[bucket].compression = compression;
                buckets[bucket].parts[part].residual = end..end + tensor.len;
                end += tensor.len;
            }
        }
        let (tensors, used, residual) =
            (tensors.to_vec(), vec![0; tensors.len()], Residual::new(end));
        Ok(Self {
            tensors,
            places,
            buckets,
            started: 0,
            batch: None,
            used,
            is_local: false,
            residual,
        })
    }

    /// What two ranks must have in common to sum their gradients.
    pub(crate) fn settings(&self) -> String {
        let elements: usize = self.tensors.iter().map(|it| it.len).sum();
        let layout = xxh3_64(format!("{:?}", self.tensors).as_bytes()) as u32;
        format!("tensors={} elements={elements} layout={layout:08x}", self.tensors.len())
    }

    pub(crate) fn begin_step(&mut self) {
        self.buckets.iter_mut().for_each(Bucket::begin_step);
    }

    pub(crate) fn begin_batch(&mut self, weight: f64, is_last: bool) {
        self.buckets.iter_mut().for_each(Bucket::begin_batch);
        self.batch = Some((weight, is_last));
    }

    pub(crate) fn add(
        &mut self,
        group: &Arc<ProcessGroup>,
        tensor: usize,
        mean: View<'_>,
    ) -> Result<()> {
        self.check(tensor, mean.dtype(), mean.len(), mean.check())?;
        let outside = || Error::Usage("a gradient can be added to only during a batch".into());
        let (weight, is_last) = self.batch.ok_or_else(outside)?;
        let (bucket, part) = self.places[tensor];
        self.buckets[bucket].add(part, mean.bytes(), weight);
        self.start_while(group, |bucket| is_last && bucket.is_complete());
        Ok(())
    }

    fn check(
        &self,
        tensor: usize,
        dtype: DType,
        len: usize,
        usable: devices::Result<()>,
    ) -> Result<()> {
        let problem = match (self.tensors.get(tensor), usable) {
            (None, _) => format!("is out of range for {}", self.tensors.len()),
            (_, Err(error)) => format!("can't be used: {error}"),
            (Some(it), _) if (it.dtype, it.len) == (dtype, len) => return Ok(()),
            (Some(it), _) => {
                format!("is {} x {}, but the buffer is {dtype} x {len}", it.dtype, it.len)
            }
        };
        Err(Error::Usage(format!("gradient {tensor} {problem}")))
    }

    fn start_while(&mut self, group: &Arc<ProcessGroup>, is_ready: impl Fn(&Bucket) -> bool) {
        let waiting = self.buckets[self.started..].iter_mut();
        for bucket in waiting.take_while(|it| it.is_regular && is_ready(it)) {
            bucket.start(group, &mut self.residual);
            self.started += 1;
        }
    }

    /// Completes the sums over all ranks. After an error, [`reset`](Self::reset) comes next.
    ///
    /// The ranks pool their residuals if one `leaves`, or `saves` a checkpoint after this step.
    pub(crate) fn reduce(
        &mut self,
        group: &Arc<ProcessGroup>,
        leaves: bool,
        saves: bool,
    ) -> Result<Departures> {
        self.batch = None;
        self.start_while(group, |_| true);
        let mut flags = vec![0; self.tensors.len()];
        self.buckets.iter().flat_map(Bucket::used).for_each(|tensor| flags[tensor] = 1);
        flags.extend(self.buckets.iter().map(|it| u8::from(it.is_outdated)));
        flags.extend([leaves, !leaves, saves, !self.residual.own.is_empty()].map(u8::from));
        group.on_behalf_of("elastic_step", || group.all_reduce(&mut flags, ReduceOp::Max))?;
        self.reset()?;

        let (used, rest) = flags.split_at(self.tensors.len());
        for (bucket, &is_outdated) in self.buckets.iter_mut().zip(rest) {
            let is_used = || bucket.parts.iter().any(|part| used[part.tensor] != 0);
            if is_outdated != 0 || !bucket.is_regular && is_used() {
                bucket.start(group, &mut self.residual);
            }
        }
        self.reset()?;
        let [any_leaves, any_stays, any_saves, any_residual] =
            [0, 1, 2, 3].map(|it| rest[self.buckets.len() + it] != 0);
        self.residual.pooled = None;
        let commit =
            |to: &mut Residual| self.buckets.iter().for_each(|it| it.commit(&mut to.own, used));
        if (any_leaves || any_saves) && any_residual {
            let mut next = self.residual.copy();
            commit(&mut next);
            next.pool(group, leaves)?;
            self.residual = next;
        } else {
            commit(&mut self.residual);
        }
        self.used.copy_from_slice(used);
        Ok(Departures { any_leaves, any_stays })
    }

    /// Completes a local step.
    pub(crate) fn keep_own(&mut self) {
        (self.batch, self.is_local) = (None, true);
        self.used.fill(0);
        self.buckets.iter().flat_map(Bucket::used).for_each(|tensor| self.used[tensor] = 1);
    }

    /// Waits for the collectives that have been started. The rank's own sums stay.
    pub(crate) fn reset(&mut self) -> Result<()> {
        (self.started, self.batch) = (0, None);
        self.buckets.iter_mut().map(Bucket::wait).fold(Ok(()), Result::and)
    }

    /// The last step's mean of a tensor that some rank has added to.
    pub(crate) fn mean(&self, tensor: usize) -> Option<&[u8]> {
        self.used.get(tensor).filter(|&&used| used != 0)?;
        let (bucket, part) = self.places[tensor];
        let bucket = &self.buckets[bucket];
        let sum = if self.is_local { &bucket.sums().own } else { &bucket.sums().total };
        Some(&sum.view().bytes()[bucket.parts[part].bytes.clone()])
    }

    pub(crate) fn copy_mean(&self, tensor: usize, mut output: ViewMut<'_>) -> Result<()> {
        self.check(tensor, output.dtype(), output.len(), output.check())?;
        output.write(|output| match self.mean(tensor) {
            Some(mean) => output.copy_from_slice(mean),
            None => output.fill(0),
        });
        Ok(())
    }

    /// Appends the last step's means, for a rank that lacks them.
    pub(crate) fn save(&self, bytes: &mut Vec<u8>) {
        bytes.extend(&self.used);
        let means = (0..self.tensors.len()).filter_map(|tensor| self.mean(tensor));
        means.for_each(|mean| bytes.extend(mean));
    }

    /// Takes what [`save`](Self::save) gave, and returns what follows it.
    pub(crate) fn load<'a>(&mut self, mut bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut next = |len| bytes.split_off(..len).ok_or(Error::Damaged("gradients"));
        self.residual.forget();
        self.used = next(self.tensors.len())?.to_vec();
        for (&(bucket, part), _) in self.places.iter().zip(&self.used).filter(|it| *it.1 != 0) {
            let range = self.buckets[bucket].parts[part].bytes.clone();
            let mean = next(range.len())?;
            let total = &mut self.buckets[bucket].sums_mut().total;
            total.view_mut().write(|total| total[range].copy_from_slice(mean));
        }
        Ok(bytes)
    }
}
