//! Which samples a step has, and which rank computes which of them.
//!
//! A *place* is a sample's number within its step. Checkpoints rest on the order, so it stays.

use std::collections::VecDeque;
use std::ops::Range;

use crate::config::Config;

/// Samples that one rank computes at once.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// Their indices in the data set.
    pub indices: Vec<usize>,
    /// For whatever is random in them, such as dropout. It depends on the job's seed, the step and
    /// the batch's place in it.
    pub seed: u64,
}

/// SplitMix64's finaliser, folded over the words.
fn mix<const N: usize>(words: [u64; N]) -> u64 {
    words.into_iter().fold(0, |hash: u64, word| {
        let hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        hash ^ hash >> 31
    })
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    samples: usize,
    /// How many of them an epoch has.
    epoch: usize,
    pub(crate) batch_size: usize,
    micro_batch_size: Option<usize>,
    seed: u64,
    shuffle: bool,
}

impl Sampler {
    pub(crate) fn new(config: &Config) -> Self {
        let Config { samples, batch_size, micro_batch_size, seed, shuffle, .. } = *config;
        let epoch = samples - if config.drop_last { samples % batch_size } else { 0 };
        Self { samples, epoch, batch_size, micro_batch_size, seed, shuffle }
    }

    pub(crate) fn epoch_and_place(&self, step: u64, place: usize) -> (u64, usize) {
        let number = u128::from(step) * self.batch_size as u128 + place as u128;
        ((number / self.epoch as u128) as u64, (number % self.epoch as u128) as usize)
    }

    fn sample(&self, step: u64, place: usize) -> usize {
        let (epoch, place) = self.epoch_and_place(step, place);
        if !self.shuffle {
            return place;
        }
        // A Feistel network, repeated until it lands in range, permutes without a table.
        let half = (self.samples.ilog2() / 2 + 1).max(3);
        let (key, mask) = (mix([self.seed, epoch]), (1u64 << half) - 1);
        let mut index = place as u64;
        loop {
            for round in 0..6 {
                let (high, low) = (index >> half, index & mask);
                index = low << half | high ^ mix([key ^ low << 3 ^ round]) & mask;
            }
            if index < self.samples as u64 {
                return index as usize;
            }
        }
    }

    pub(crate) fn seed(&self, step: u64, place: usize) -> u64 {
        mix([self.seed, step, place as u64])
    }

    /// For each rank, the places that it adds to those that it has `claimed`, so that every place
    /// has one rank, and the ranks have about as many each.
    fn divide(&self, claimed: &[&[Range<usize>]]) -> Vec<Vec<Range<usize>>> {
        let unit = self.micro_batch_size.unwrap_or(1).min(self.batch_size);
        let mut taken = claimed.concat();
        taken.sort_by_key(|range| range.start);
        let (mut gaps, mut end) = (VecDeque::new(), 0);
        for range in taken.iter().chain([&(self.batch_size..self.batch_size)]) {
            gaps.extend((end < range.start).then_some(end..range.start));
            end = range.end;
        }

        let (units, size) = (self.batch_size.div_ceil(unit), claimed.len());
        // Batch norm refuses one sample, so a death must not bring that about.
        let avoids_one = self.micro_batch_size.is_none() && units / size > 1;
        let mut left: usize = gaps.iter().map(Range::len).sum();
        let additions = claimed.iter().enumerate().map(|(rank, own)| {
            let due = (units / size + usize::from(rank < units % size)) * unit;
            let has = own.iter().map(Range::len).sum::<usize>().next_multiple_of(unit);
            let mut count = due.saturating_sub(has).min(left);
            if avoids_one && count > 0 {
                count = count.max(2).min(left);
                count += usize::from(left - count == 1);
            }
            left -= count;
            take(&mut gaps, count)
        });
        additions.collect()
    }
}

/// Removes the first `count` places.
fn take(ranges: &mut VecDeque<Range<usize>>, mut count: usize) -> Vec<Range<usize>> {
    let mut taken = Vec::new();
    while count > 0
        && let Some(range) = ranges.pop_front()
    {
        let end = range.start + count.min(range.len());
        count -= end - range.start;
        taken.push(range.start..end);
        if end < range.end {
            ranges.push_front(end..range.end);
        }
    }
    taken
}

/// One rank's part of one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Share {
    /// The places that it has computed or will.
    pub(crate) claimed: Vec<Range<usize>>,
    to_do: VecDeque<Range<usize>>,
}

impl Share {
    pub(crate) fn even(sampler: &Sampler, rank: usize, size: usize) -> Self {
        let mut share = Self::default();
        share.fill_up(sampler, rank, &vec![&[][..]; size]);
        share
    }

    /// Takes this rank's part of what no rank has claimed.
    pub(crate) fn fill_up(&mut self, sampler: &Sampler, rank: usize, claimed: &[&[Range<usize>]]) {
        let more = sampler.divide(claimed).swap_remove(rank);
        self.to_do.extend(more.iter().cloned());
        self.claimed.extend(more);
    }

    pub(crate) fn is_done(&self) -> bool {
        self.to_do.is_empty()
    }

    pub(crate) fn next_batch(&mut self, sampler: &Sampler, step: u64) -> Option<Batch> {
        let first = self.to_do.front()?;
        let seed = sampler.seed(step, first.start);
        let count = sampler.micro_batch_size.map_or(usize::MAX, |size| size.min(first.len()));
        let places = take(&mut self.to_do, count).into_iter().flatten();
        Some(Batch { indices: places.map(|place| sampler.sample(step, place)).collect(), seed })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sampler(samples: usize, batch_size: usize, micro_batch_size: Option<usize>) -> Sampler {
        Sampler { samples, epoch: samples, batch_size, micro_batch_size, seed: 0, shuffle: true }
    }

    fn batches(share: &mut Share, sampler: &Sampler, step: u64) -> Vec<Batch> {
        std::iter::from_fn(|| share.next_batch(sampler, step)).collect()
    }

    #[test]
    fn the_order_stays_what_checkpoints_have_seen() {
        let sampler = sampler(1000, 6, None);
        let batch = Share::even(&sampler, 0, 1).next_batch(&sampler, 200).unwrap();
        assert_eq!(
            (&batch.indices[..], batch.seed),
            (&[721, 634, 876, 784, 67, 510][..], 6158700810587095729)
        );
    }

    #[test]
    fn a_sample_is_about_as_likely_in_any_place() {
        let (sampler, mut counts) = (sampler(10, 10, None), [[0; 10]; 10]);
        for epoch in 0..10_000 {
            (0..10).for_each(|place| counts[place][sampler.sample(epoch, place)] += 1);
        }
        assert!(
            counts.as_flattened().iter().all(|count| (880..1120).contains(count)),
            "{counts:?}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_epoch_has_each_sample_once(samples in 1..3000usize, epoch in 0..9u64) {
            let sampler = sampler(samples, 1, None);
            let steps = epoch * samples as u64..(epoch + 1) * samples as u64;
            let mut seen = Vec::from_iter(steps.map(|step| sampler.sample(step, 0)));
            seen.sort_unstable();
            prop_assert!(seen.into_iter().eq(0..samples));
        }

        #[test]
        fn whoever_dies_each_sample_counts_once(
            batch_size in 1..70usize,
            micro in proptest::option::of(1..20usize),
            size in 1..9usize,
            deaths in proptest::collection::vec(0..8usize, 0..8),
        ) {
            let sampler = sampler(batch_size, batch_size, micro);
            let even = |rank| (Share::even(&sampler, rank, size), Vec::new());
            let mut ranks = Vec::from_iter((0..size).map(even));
            for death in deaths.into_iter().take(size - 1) {
                for (share, done) in &mut ranks {
                    done.extend(share.next_batch(&sampler, 0));
                }
                ranks.remove(death % ranks.len());
                let claimed = Vec::from_iter(ranks.iter().map(|it| it.0.claimed.clone()));
                let claimed = Vec::from_iter(claimed.iter().map(Vec::as_slice));
                for (rank, (share, _)) in ranks.iter_mut().enumerate() {
                    share.fill_up(&sampler, rank, &claimed);
                }
            }
            let rest = |(mut share, done)| [done, batches(&mut share, &sampler, 0)].concat();
            let all = Vec::from_iter(ranks.into_iter().flat_map(rest));
            let mut seen = Vec::from_iter(all.iter().flat_map(|batch| batch.indices.clone()));
            seen.sort_unstable();
            prop_assert!(seen.into_iter().eq(0..batch_size));

            let alone = batches(&mut Share::even(&sampler, 0, 1), &sampler, 0);
            match micro {
                Some(_) => prop_assert!(all.iter().all(|batch| alone.contains(batch))),
                None => prop_assert!(batch_size < 2 * size || all.iter().all(|it| it.indices.len() > 1)),
            }
        }
    }
}
