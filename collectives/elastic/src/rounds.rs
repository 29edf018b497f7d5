//! What a rank has completed, and how it takes a result over from a rank that is further.
//!
//! A *round* is a step, or a collective of the program's own. Its last collective may succeed on
//! some ranks only, so each keeps its last result for those that turn out to lack it. A round that
//! goes well then needs no vote.

use std::net::SocketAddr;
use std::ops::Range;

use rankwise_collectives::ProcessGroup;
use rankwise_wire::{Encoder, Fields};

use crate::contacts::reachable;
use crate::error::{Error, Result};
use crate::gradients::Gradients;
use crate::samples::{Sampler, Share};
use crate::snapshot::Position;
use crate::transfer;

const STEP: u8 = 0;
const COLLECTIVE: u8 = 1;

#[derive(Debug)]
pub(crate) struct Rounds {
    pub(crate) position: Position,
    pub(crate) sampler: Sampler,
    pub(crate) gradients: Gradients,
    /// This rank's part of the step that it is in or comes to next, once that is settled.
    pub(crate) share: Option<Share>,
    /// The last round's result, unless that was a step.
    pub(crate) result: Option<Vec<u8>>,
}

/// What a rank tells a new group about itself.
struct Standing {
    position: Position,
    contact: SocketAddr,
    claimed: Vec<Range<usize>>,
}

impl Rounds {
    /// Completes a round, which with no `result` is a step.
    pub(crate) fn complete(&mut self, result: Option<Vec<u8>>) {
        self.position.round += 1;
        if result.is_none() {
            (self.position.step, self.share) = (self.position.step + 1, None);
        }
        self.result = result;
    }

    /// Appends the last round's result.
    pub(crate) fn save(&self, bytes: &mut Vec<u8>) {
        match &self.result {
            Some(result) => bytes.extend(Encoder::new().value(COLLECTIVE).vec(result).as_bytes()),
            None => {
                bytes.push(STEP);
                self.gradients.save(bytes);
            }
        }
    }

    /// Completes a round with what another rank has saved, and returns what follows that.
    pub(crate) fn adopt<'a>(&mut self, saved: &'a [u8]) -> Result<&'a [u8]> {
        let damaged = |_| Error::Damaged("result");
        let mut fields = Fields::new(saved);
        let (result, rest) = match fields.value().map_err(damaged)? {
            STEP => (None, self.gradients.load(fields.rest())?),
            _ => (Some(fields.byte_vec(saved.len()).map_err(damaged)?.to_vec()), fields.rest()),
        };
        self.complete(result);
        Ok(rest)
    }

    /// Brings the ranks of a new group to the same round, and shares out the samples of the coming
    /// step that none of them has. Returns their contact points, of which `contact` is this rank's.
    pub(crate) fn settle(
        &mut self,
        group: &ProcessGroup,
        contact: SocketAddr,
    ) -> Result<Vec<SocketAddr>> {
        let claimed = self.share.as_ref().map_or(Vec::new(), |share| share.claimed.clone());
        let own = Standing { position: self.position, contact, claimed };
        let all = group.all_gather_bytes(&own.encode())?;
        let all = all.iter().map(|bytes| Standing::decode(bytes)).collect::<Option<Vec<_>>>();
        let all = all.ok_or(Error::Damaged("position"))?;

        let furthest = (0..all.len()).max_by_key(|&rank| all[rank].position).unwrap_or(0);
        let position = all[furthest].position;
        // Ranks that make local steps may be in the same round and at different steps.
        if all.iter().any(|it| it.position.round != position.round) {
            let mut saved = Vec::new();
            if group.rank() == furthest {
                self.save(&mut saved);
            }
            transfer::broadcast(group, &mut saved, furthest)?;
            if self.position.round != position.round {
                self.adopt(&saved)?;
            }
        }
        if self.position.round != position.round {
            return Err(Error::Damaged("position"));
        }
        let claimed = all
            .iter()
            .map(|it| if it.position.step == position.step { &it.claimed[..] } else { &[] });
        let share = self.share.get_or_insert_default();
        share.fill_up(&self.sampler, group.rank(), &Vec::from_iter(claimed));
        let host = |rank| group.address(rank).map(|address| address.ip());
        Ok(all.iter().enumerate().map(|(rank, it)| reachable(it.contact, host(rank))).collect())
    }
}

impl Standing {
    fn encode(&self) -> Vec<u8> {
        let claimed =
            Vec::from_iter(self.claimed.iter().map(|it| [it.start as u64, it.end as u64]));
        let mut out = Encoder::new();
        out.value([self.position.round, self.position.step]).str(&self.contact.to_string());
        out.vec(&claimed).into_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields::new(bytes);
        let [round, step] = fields.value().ok()?;
        let contact = fields.str(bytes.len()).ok()?.parse().ok()?;
        let claimed = fields.vec::<[u64; 2]>(bytes.len()).ok()?;
        let claimed =
            claimed.into_iter().map(|[start, end]| start as usize..end as usize).collect();
        Some(Self { position: Position { round, step }, contact, claimed })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rankwise_collectives::{Buffer, DType, Options, testing};

    use super::*;
    use crate::{Config, Gradient};

    #[test]
    fn a_rank_that_missed_the_end_of_a_round_takes_its_result_and_what_is_left_of_the_next() {
        let outcomes = testing::run(2, &Options::default(), |group| {
            let sampler = Sampler::new(&Config::new(6, 6).unwrap());
            let gradients = Gradients::new(&[Gradient::new(DType::F32, 1); 2], None).unwrap();
            // They were ranks 0 and 1 of 3.
            let share = Some(Share::even(&sampler, group.rank(), 3));
            let position = Position::default();
            let mut rounds = Rounds { position, sampler, gradients, share, result: None };
            let alone = group.subgroup(&[1]).unwrap().map(Arc::new);
            if let Some(alone) = alone {
                rounds.gradients.begin_batch(0.5, true);
                rounds.gradients.add(&alone, 1, [3f32].view()).unwrap();
                rounds.gradients.reduce(&alone, false, false).unwrap();
                rounds.complete(None);
                rounds.share = Some(Share::even(&sampler, 1, 3));
            }
            let contact = "[::]:1".parse().unwrap();
            rounds.settle(&group, contact).unwrap();
            let means = [0, 1].map(|it| rounds.gradients.mean(it).map(<[u8]>::to_vec));

            if group.rank() == 0 {
                rounds.complete(Some(vec![7]));
            }
            rounds.settle(&group, contact).unwrap();
            (
                rounds.position,
                means,
                rounds.result,
                Vec::from_iter(rounds.share.unwrap().claimed.into_iter().flatten()),
            )
        });
        let (position, means) =
            (Position { round: 2, step: 1 }, [None, Some(1.5f32.to_ne_bytes().to_vec())]);
        let expected =
            [vec![0, 1, 4, 5], vec![2, 3]].map(|it| (position, means.clone(), Some(vec![7]), it));
        assert_eq!(outcomes, expected);
    }
}
