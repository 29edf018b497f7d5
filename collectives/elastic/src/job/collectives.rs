//! The program's own collectives, as rounds that survive a death as steps do.

use rankwise_collectives::site::Caller;
use rankwise_collectives::{Buffer, BufferMut, HostBuffer, ProcessGroup, ReduceOp, ViewMut};

use super::{Elastic, Role};
use crate::error::{Error, Result, system};
use crate::header::Header;

/// Collectives between steps. After a death they complete among the ranks that are left, and all
/// get the same result. On a rank that is no member they give [`Error::Outside`].
impl Elastic {
    /// Replaces `data` by the reduction of all ranks'. A rank that dies meanwhile may count or not.
    #[track_caller]
    pub fn all_reduce<B: BufferMut + ?Sized>(&mut self, data: &mut B, op: ReduceOp) -> Result<()> {
        self.collective(data.view_mut(), None, |group, data, _| {
            Ok(group.all_reduce(data, op).map(|()| true)?)
        })
        .map(drop)
    }

    /// Replaces `data` by that of the rank `root`.
    ///
    /// All ranks get [`Error::RootLost`] if the root dies. They also get it if another process has
    /// taken the root's number since the last step, as that one may never have computed the data.
    #[track_caller]
    pub fn broadcast<B: BufferMut + ?Sized>(&mut self, data: &mut B, root: usize) -> Result<()> {
        if root >= self.size() {
            return Err(Error::Usage(format!(
                "root {root} is out of range for a job of {}",
                self.size()
            )));
        }
        let world_rank = self.group().map(|group| group.world_ranks()[root]);
        let world_rank = world_rank.filter(|rank| self.numbering.get(root) == Some(rank));
        let is_delivered =
            self.collective(data.view_mut(), world_rank, |group, data, agreed| {
                let root = group.world_ranks().iter().position(|&rank| Some(rank) == agreed);
                Ok(root.map(|root| group.broadcast(data, root)).transpose()?.is_some())
            })?;
        is_delivered.then_some(()).ok_or(Error::RootLost(root))
    }

    /// Waits until every member has called it or is lost.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<()> {
        self.all_reduce(&mut [0u8], ReduceOp::Max)
    }

    /// Runs `call` on a copy of `data` until that has succeeded on some rank. It returns whether
    /// there is a result.
    ///
    /// It gets `root` if all ranks mean the same. In local steps they learn of a death at different times.
    #[track_caller]
    fn collective(
        &mut self,
        mut data: ViewMut<'_>,
        root: Option<usize>,
        call: impl Fn(&ProcessGroup, &mut HostBuffer, Option<usize>) -> Result<bool>,
    ) -> Result<bool> {
        let _caller = Caller::here().enter();
        data.check().map_err(|error| Error::Usage(error.to_string()))?;
        if self.is_in_step {
            let reason =
                "ranks have different numbers of batches, so a collective must come after them";
            return Err(Error::Usage(reason.into()));
        }
        self.complete_outer_step()?;
        let position = self.rounds.position;
        if let Role::Newcomer(_, results) = &mut self.role {
            if results.is_empty() {
                return Err(Error::Outside);
            }
            *results = self.rounds.adopt(results)?.to_vec();
        }
        let mut copy = HostBuffer::zeroed(data.dtype(), data.len()).map_err(system)?;
        while self.rounds.position == position {
            if !matches!(self.role, Role::Member(_)) {
                return self.as_member(|_, _| Ok(false));
            }
            self.show();
            copy.view_mut().write(|copy| copy.copy_from_slice(data.bytes()));
            let done = self.as_member(|member, it| {
                member.begin_round();
                let header = Header { root, ..Header::going_on() }.exchange(&member.group)?;
                let has_result = call(&member.group, &mut copy, header.root)?;
                it.rounds.complete(Some([copy.view().bytes(), &[has_result.into()]].concat()));
                member.end_round(it);
                Ok(())
            });
            match done {
                // It has failed alike on all ranks, or else the group has.
                Err(error @ Error::Group(rankwise_collectives::Error::Argument(_))) => {
                    return Err(error);
                }
                done => done.or_else(|error| self.recover(error))?,
            }
        }
        match self.rounds.result.as_deref().and_then(<[u8]>::split_last) {
            Some((0, _)) => Ok(false),
            Some((_, result)) if result.len() == data.bytes().len() => {
                data.write(|data| data.copy_from_slice(result));
                Ok(true)
            }
            _ => Err(Error::Usage("the other ranks have made another call here".into())),
        }
    }
}
