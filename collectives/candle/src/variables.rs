//! A model's variables, in an order that all ranks share, and in buckets.

use std::collections::BTreeSet;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;
use rankwise_collectives::site::Caller;

use crate::description::agree;
use crate::host::{self, Flat};
use crate::{Error, Group, Result};

/// A bucket holds this much, or one variable. Small enough to be in cache when it is sent.
const BUCKET_BYTES: usize = 4 << 20;

/// Variables by name, in the same order on every rank.
#[derive(Debug)]
pub(crate) struct Variables(pub(crate) Vec<(String, Var)>);

pub(crate) fn entries(map: &VarMap) -> Vec<(String, Var)> {
    let map = map.data().lock().unwrap_or_else(PoisonError::into_inner);
    map.iter().map(|(name, var)| (name.clone(), var.clone())).collect()
}

/// What ranks compare of a variable.
pub(crate) fn line(name: &str, var: &Var) -> String {
    format!("{name:?}, {} {:?}\n", var.dtype().as_str(), var.dims())
}

pub(crate) fn set(var: &Var, value: &Tensor) -> Result<()> {
    if var.elem_count() > 0 {
        var.set(value)?;
    }
    Ok(())
}

/// Its gradient, if there is one, which must be fit to send in its place.
pub(crate) fn gradient_of<'a>(var: &Var, gradients: &'a GradStore) -> Result<Option<&'a Tensor>> {
    let Some(gradient) = gradients.get(var) else { return Ok(None) };
    host::check_movable(gradient)?;
    if (gradient.dtype(), gradient.dims()) == (var.dtype(), var.dims()) {
        return Ok(Some(gradient));
    }
    let [is, has] = [var, gradient].map(|it| format!("{} {:?}", it.dtype().as_str(), it.dims()));
    Err(Error::Argument(format!("it is {is}, but its gradient is {has}")))
}

impl Variables {
    /// A `VarMap`'s own order differs from process to process.
    pub(crate) fn sorted(mut vars: Vec<(String, Var)>) -> Self {
        vars.sort_by(|(a, x), (b, y)| (x.dtype().as_str(), a).cmp(&(y.dtype().as_str(), b)));
        Self(vars)
    }

    pub(crate) fn agree_on(group: &Group, vars: Vec<(String, Var)>) -> Result<Self> {
        let vars = Self::sorted(vars);
        let mine: String = vars.0.iter().map(|(name, var)| line(name, var)).collect();
        let (group, mut len) = (group.process_group(), [mine.len() as u64]);
        group.broadcast(&mut len, 0)?;
        let mut first = mine.clone().into_bytes();
        first.resize(len[0] as usize, 0);
        group.broadcast(&mut first, 0)?;
        let compared = compare(&mine, &String::from_utf8_lossy(&first), group.rank());
        agree(group, vars.check_each().and(compared))?;
        Ok(vars)
    }

    pub(crate) fn broadcast(&self, group: &Group, root: usize) -> Result<()> {
        let is_root = group.rank() == root;
        for bucket in buckets(self.0.iter().map(|(_, var)| var)) {
            let mut data = bucket.pack(|var| is_root.then_some(var))?;
            group.process_group().broadcast(&mut data, root)?;
            if !is_root {
                for (var, value) in bucket.unpack(data)? {
                    set(var, &value)?;
                }
            }
        }
        Ok(())
    }

    /// One that was added after `call` would drift apart in silence.
    pub(crate) fn check_are_all_of(&self, map: &VarMap, call: &str) -> Result<()> {
        let map = map.data().lock().unwrap_or_else(PoisonError::into_inner);
        let is_kept =
            |(name, var): &(String, Var)| map.get(name).is_some_and(|it| it.id() == var.id());
        if map.len() == self.0.len() && self.0.iter().all(is_kept) {
            return Ok(());
        }
        Err(Error::Argument(format!("the VarMap has other variables than at {call}")))
    }

    pub(crate) fn check_each(&self) -> Result<()> {
        let mut names = BTreeSet::new();
        self.0.iter().try_for_each(|(name, var)| {
            let twice = || Error::Argument("the name is given twice".into());
            let checked = if names.insert(name) { host::check_movable(var) } else { Err(twice()) };
            checked.map_err(Error::of_variable(name))
        })
    }
}

fn compare(mine: &str, first: &str, rank: usize) -> Result<()> {
    let (mine, first): (BTreeSet<_>, BTreeSet<_>) =
        (mine.lines().collect(), first.lines().collect());
    let extra = mine.difference(&first).next().map(|line| format!("rank {rank} has {line}"));
    let lacking = first.difference(&mine).next().map(|line| format!("rank 0 has {line}"));
    Err(Error::Mismatch(match (extra, lacking) {
        (None, None) => return Ok(()),
        (Some(extra), Some(lacking)) => format!("the variables differ: {extra}, but {lacking}"),
        (Some(extra), None) => format!("{extra}, which rank 0 lacks"),
        (None, Some(lacking)) => format!("{lacking}, which rank {rank} lacks"),
    }))
}

/// Variables of one dtype that travel together.
#[derive(Debug)]
pub(crate) struct Bucket<'a> {
    dtype: DType,
    len: usize,
    /// Each with the index of its first element.
    vars: Vec<(&'a Var, usize)>,
}

pub(crate) fn buckets<'a>(vars: impl Iterator<Item = &'a Var>) -> Vec<Bucket<'a>> {
    let mut buckets = Vec::<Bucket>::new();
    for var in vars {
        let (dtype, len) = (var.dtype(), var.elem_count());
        let room = BUCKET_BYTES / dtype.size_in_bytes();
        match buckets.last_mut() {
            Some(last) if last.dtype == dtype && last.len + len <= room => {
                last.vars.push((var, last.len));
                last.len += len;
            }
            _ => buckets.push(Bucket { dtype, len, vars: vec![(var, 0)] }),
        }
    }
    buckets
}

impl<'a> Bucket<'a> {
    /// One tensor of each variable's dtype and shape, or zeros in its place, back to back.
    pub(crate) fn pack<'t>(&self, value: impl Fn(&'a Var) -> Option<&'t Tensor>) -> Result<Flat> {
        let mut data = Flat::zeros(self.dtype, self.len)?;
        for &(var, start) in &self.vars {
            value(var).map_or(Ok(()), |tensor| data.put(start, tensor))?;
        }
        Ok(data)
    }

    /// Each variable with a view of its part of `data`.
    pub(crate) fn unpack(&self, data: Flat) -> Result<Vec<(&'a Var, Tensor)>> {
        let data = data.into_tensor(&[self.len]);
        let part = |&(var, start): &(&'a Var, usize)| {
            Ok((var, data.narrow(0, start, var.elem_count())?.reshape(var.shape())?))
        };
        self.vars.iter().map(part).collect()
    }
}

impl Group {
    /// Sets every rank's variables to the root's. All must have the same names, dtypes and shapes.
    #[track_caller]
    pub fn broadcast_vars(&self, vars: &VarMap, root: usize) -> Result<()> {
        let _caller = Caller::here().enter();
        Variables::agree_on(self, entries(vars))?.broadcast(self, root)
    }
}
