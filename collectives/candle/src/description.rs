//! What ranks tell each other before a collective. The group itself compares only lengths, and
//! would add a 2 x 3 tensor to a 3 x 2 one.

use std::fmt;

use candle_core::{DType, Tensor};
use rankwise_collectives::site::{Caller, Site};
use rankwise_collectives::{ProcessGroup, ReduceOp};

use crate::host::{self, DTYPES};
use crate::{Error, Result};

const MAX_DIMS: usize = 12;
const MAX_REASON_BYTES: usize = 4096;

/// The dtype, the two axes, the number of dimensions, and the dimensions.
pub(crate) type Words = [u64; 4 + MAX_DIMS];
pub(crate) const REFUSAL: Words = [u64::MAX; 4 + MAX_DIMS];

/// A tensor, and the axes along which a call cuts and joins it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Description {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) cut: Option<usize>,
    pub(crate) join: Option<usize>,
}

impl Description {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        host::check_movable(tensor)?;
        if tensor.rank() > MAX_DIMS {
            let count = tensor.rank();
            let problem = format!("the tensor has {count} dimensions; the limit is {MAX_DIMS}");
            return Err(Error::Argument(problem));
        }
        Ok(Self { dtype: tensor.dtype(), shape: tensor.dims().into(), cut: None, join: None })
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn encode(&self) -> Words {
        let axis = |axis: Option<usize>| axis.map_or(0, |axis| axis + 1);
        let dtype = DTYPES.iter().position(|&dtype| dtype == self.dtype).unwrap_or(usize::MAX);
        let head = [dtype, axis(self.cut), axis(self.join), self.shape.len()];
        let mut words = Words::default();
        words.iter_mut().zip(head.iter().chain(&self.shape)).for_each(|(to, &it)| *to = it as u64);
        words
    }

    pub(crate) fn decode(words: &Words, sender: usize) -> Result<Self> {
        let [dtype, cut, join, count, dims @ ..] = words.map(|word| word as usize);
        let description = DTYPES.get(dtype).zip(dims.get(..count)).and_then(|(&dtype, shape)| {
            shape.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim.max(1)))?;
            let (cut, join) = ((cut <= count).then_some(cut)?, (join <= count).then_some(join)?);
            let (cut, join) = (cut.checked_sub(1), join.checked_sub(1));
            Some(Self { dtype, shape: shape.into(), cut, join })
        });
        description.ok_or_else(|| Error::Mismatch(format!("rank {sender} sent no candle tensor")))
    }

    /// Whether the two are equal but for their lengths along the joined axis.
    fn goes_with(&self, other: &Self) -> bool {
        let fits = |axis: usize| self.shape[axis] == other.shape[axis] || Some(axis) == self.join;
        (self.dtype, self.cut, self.join, self.shape.len())
            == (other.dtype, other.cut, other.join, other.shape.len())
            && (0..self.shape.len()).all(fits)
    }

    /// Every rank's description, if all have one and they go together.
    pub(crate) fn exchange(group: &ProcessGroup, mine: Result<Self>) -> Result<Vec<Self>> {
        let mut all = vec![Words::default(); group.size()];
        group.all_gather(&mine.as_ref().map_or(REFUSAL, Self::encode), all.as_flattened_mut())?;
        if let Some(rank) = all.iter().position(|words| *words == REFUSAL) {
            return Err(explain(group, rank, mine.err()));
        }
        let all = all.iter().enumerate().map(|(rank, words)| Self::decode(words, rank));
        let all = all.collect::<Result<Vec<_>>>()?;
        match all.iter().position(|other| !all[0].goes_with(other)) {
            Some(rank) => Err(Error::Mismatch(format!(
                "rank {rank} gave {}, but rank 0 gave {}{}",
                all[rank],
                all[0],
                sites(group, [rank, 0])?
            ))),
            None => Ok(all),
        }
    }

    /// The root's description. No other rank calls `describe`.
    pub(crate) fn announce(
        group: &ProcessGroup,
        root: usize,
        describe: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let mine = (group.rank() == root).then(describe).transpose();
        let mut words = mine.as_ref().ok().and_then(Option::as_ref).map_or(REFUSAL, Self::encode);
        group.broadcast(&mut words, root)?;
        if words == REFUSAL {
            return Err(explain(group, root, mine.err()));
        }
        Self::decode(&words, root)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype.as_str(), self.shape)?;
        self.cut.map_or(Ok(()), |axis| write!(f, " to cut along {axis}"))?;
        self.join.map_or(Ok(()), |axis| write!(f, " to join along {axis}"))
    }
}

/// A line for each of these ranks, with where it has made this call. All ranks call it.
pub(crate) fn sites(group: &ProcessGroup, ranks: [usize; 2]) -> Result<String> {
    let (ours, mut text) = (Caller::here().site(), String::new());
    for rank in ranks {
        let (file, mut line) = (group.broadcast_string(ours.file(), rank)?, [ours.line()]);
        group.broadcast(&mut line, rank)?;
        text += &format!("\n  rank {rank} at {}", Site::new(&file, line[0]));
    }
    Ok(text)
}

/// Succeeds on all ranks or on none.
pub(crate) fn agree<T>(group: &ProcessGroup, mine: Result<T>) -> Result<T> {
    let mut first = [if mine.is_ok() { u64::MAX } else { group.rank() as u64 }];
    group.all_reduce(&mut first, ReduceOp::Min)?;
    match first {
        [u64::MAX] => mine,
        [rank] => Err(explain(group, rank as usize, mine.err())),
    }
}

/// Tells everyone why `rank` refused. A rank that has an error of its own keeps it.
fn explain(group: &ProcessGroup, rank: usize, mine: Option<Error>) -> Error {
    let mut reason = mine.as_ref().map(Error::to_string).unwrap_or_default().into_bytes();
    reason.resize(MAX_REASON_BYTES, 0);
    let told = group.broadcast(&mut reason, rank);
    let reason = String::from_utf8_lossy(&reason).trim_end_matches('\0').to_owned();
    mine.or(told.err().map(Error::Collective)).unwrap_or(Error::Refused { rank, reason })
}
