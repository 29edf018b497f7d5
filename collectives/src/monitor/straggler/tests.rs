//! The judge on imaginary jobs, whose times come from seeds.

use std::time::Duration;

use fastrand::Rng;

use super::*;

struct Job {
    judge: Judge,
    random: Rng,
    ranks: Vec<Sample>,
    progress: Progress,
    /// Each with the step at which it came.
    warnings: Vec<(u64, String)>,
}

fn millis(value: f64) -> Duration {
    Duration::from_secs_f64(value / 1e3)
}

impl Job {
    fn new(size: usize, seed: u64) -> Self {
        let rank = Sample { run_delay: Some(Duration::ZERO), groups: vec![0], ..Sample::default() };
        let (judge, random) = (Judge::default(), Rng::with_seed(seed));
        let progress = Progress { unit: Unit::Steps, count: 0 };
        Self { judge, random, ranks: vec![rank; size], progress, warnings: Vec::new() }
    }

    /// Each rank works for `work(rank)` ms, give or take the share `noise`, and then all meet.
    fn train(&mut self, steps: u64, noise: f64, work: impl Fn(usize, u64) -> f64) -> &mut Self {
        for _ in 0..steps {
            let times = Vec::from_iter((0..self.ranks.len()).map(|rank| {
                work(rank, self.progress.count) * (1.0 + noise * (2.0 * self.random.f64() - 1.0))
            }));
            let longest = times.iter().copied().fold(0.0, f64::max);
            self.step(longest, |rank, it| it.symmetric += millis(longest - times[rank]));
        }
        self
    }

    /// A step of `length` ms, in which `spend` adds to each rank's totals.
    fn step(&mut self, length: f64, spend: impl Fn(usize, &mut Sample)) {
        for (rank, sample) in self.ranks.iter_mut().enumerate() {
            sample.elapsed += millis(length);
            spend(rank, sample);
        }
        self.progress.count += 1;
        if self.judge.is_due(self.progress) {
            let suspects = self.judge.suspects();
            let samples = self.ranks.iter().cloned().enumerate().map(|(rank, it)| {
                (
                    rank,
                    Sample { run_delay: it.run_delay.filter(|_| suspects.contains(&rank)), ..it },
                )
            });
            let warning = self.judge.take_samples(self.progress, samples.collect());
            self.warnings.extend(warning.map(|it| (self.progress.count, it.0)));
        }
    }

    fn repeat(&mut self, spend: impl Fn(usize, &mut Sample)) -> Vec<&str> {
        (0..500).for_each(|_| self.step(10.0, &spend));
        self.named()
    }

    /// The beginning of each warning.
    fn named(&self) -> Vec<&str> {
        self.warnings.iter().filter_map(|it| it.1.split(':').next()).collect()
    }
}

fn slow(culprit: usize, factor: f64) -> impl Fn(usize, u64) -> f64 {
    move |rank, _| if rank == culprit { 10.0 * factor } else { 10.0 }
}

#[test]
fn a_slow_rank_is_named_once_and_at_the_end() {
    let mut job = Job::new(3, 0);
    job.train(204, 0.0, slow(1, 1.62));
    let warning = "rank 1 is slow: it kept the others waiting for 38% of the last 48 steps";
    assert_eq!(job.warnings, [(61, warning.into())]);
    let summary = "rank 1 was slow: it kept the others waiting for 38% of the last 186 steps";
    assert_eq!(job.judge.summary(), [(summary.into(), vec![1])]);
}

#[test]
fn a_rank_that_is_a_fifth_slower_is_named_within_100_steps_of_becoming_so() {
    for seed in 0..200 {
        let size = [2, 3, 4, 8, 33][seed as usize % 5];
        let (mut job, culprit) = (Job::new(size, seed), seed as usize % size);
        job.train(seed, 0.1, |_, _| 10.0).train(100, 0.1, slow(culprit, 1.2));
        assert_eq!(job.named(), [format!("rank {culprit} is slow")], "seed {seed}");
    }
}

#[test]
fn ranks_that_take_turns_at_being_last_are_not_named() {
    for (seed, noise) in (0..).zip([0.05, 0.2, 0.35, 0.5, 0.9]) {
        for size in [2, 4] {
            let mut job = Job::new(size, seed);
            assert_eq!(job.train(20_000, noise, |_, _| 10.0).warnings, [], "noise {noise}");
        }
    }
}

#[test]
fn neither_a_small_difference_nor_a_checkpoint_is_named() {
    assert_eq!(Job::new(2, 1).train(2000, 0.05, slow(0, 1.07)).warnings, []);
    let saving = |rank, step| if rank == 0 && step % 100 == 0 { 3000.0 } else { 10.0 };
    assert_eq!(Job::new(4, 1).train(2000, 0.05, saving).warnings, []);
}

#[test]
fn a_rank_that_stumbles_every_few_steps_is_named() {
    let stumbling = |rank, step| if rank == 2 && step % 10 == 0 { 100.0 } else { 10.0 };
    assert_eq!(Job::new(4, 1).train(500, 0.05, stumbling).named(), ["rank 2 is slow"]);
}

#[test]
fn several_slow_ranks_are_named_together() {
    let mut job = Job::new(8, 1);
    job.train(100, 0.02, |rank, _| if rank >= 4 { 15.0 } else { 10.0 });
    assert_eq!(job.named(), ["ranks 4-7 are slow"]);
}

#[test]
fn time_without_a_core_is_not_held_against_a_rank() {
    let starved = |delay: f64| {
        move |rank, it: &mut Sample| match rank {
            1 => it.run_delay = it.run_delay.map(|so_far| so_far + millis(delay)),
            _ => it.symmetric += millis(5.0),
        }
    };
    assert_eq!(Job::new(2, 0).repeat(starved(4.7)), [""; 0]);
    assert_eq!(Job::new(2, 0).repeat(starved(2.0)), ["rank 1 is slow"]);
}

#[test]
fn where_all_lack_cores_only_a_rank_that_computes_more_is_named() {
    let crowded = |cpu: f64| {
        move |rank, it: &mut Sample| {
            let (cpu, delay, waited) =
                if rank == 1 { (cpu, 10.0 - cpu, 0.0) } else { (4.0, 5.0, 2.0) };
            (it.cpu, it.symmetric) = (it.cpu + millis(cpu), it.symmetric + millis(waited));
            it.run_delay = it.run_delay.map(|so_far| so_far + millis(delay));
        }
    };
    assert_eq!(Job::new(3, 0).repeat(crowded(4.2)), [""; 0]);
    assert_eq!(Job::new(3, 0).repeat(crowded(4.8)), ["rank 1 is slow"]);
}

#[test]
fn waits_are_followed_across_groups() {
    // Rank 2 waits for 3 in a row's group, and so keeps 0 waiting in a column's.
    let mut job = Job::new(4, 0);
    for (rank, it) in (0..).zip(&mut job.ranks) {
        it.groups = vec![10 + rank / 2, 20 + rank % 2];
    }
    let spend = |rank, it: &mut Sample| it.symmetric += millis(if rank == 3 { 1.0 } else { 4.0 });
    assert_eq!(job.repeat(spend), ["rank 3 is slow"]);
}

#[test]
fn ranks_that_no_collective_joins_are_not_compared() {
    let mut job = Job::new(6, 0);
    (job.ranks[3].groups, job.ranks[4].groups, job.ranks[5].groups) = (vec![1], vec![1], vec![]);
    let spend = |rank, it: &mut Sample| it.symmetric += millis(if rank < 3 { 5.0 } else { 0.0 });
    assert_eq!(job.repeat(spend), [""; 0]);
}

#[test]
fn a_pipeline_s_stage_is_compared_only_with_its_like() {
    // Ranks 0 and 1 are the heavier first stage, and 2 and 3 wait for them in every way.
    let pipeline = |extra: f64| {
        let mut job = Job::new(4, 0);
        job.ranks.iter_mut().zip([2, 2, 1, 1]).for_each(|(it, ways)| it.directions = ways);
        job.repeat(|rank, it| {
            it.symmetric += millis([extra, 0.0, 2.0 + extra, 2.0][rank]);
            it.messages += millis([1.0, 1.0, 3.0, 3.0 + extra][rank]);
        });
        job
    };
    assert_eq!(pipeline(0.0).warnings, []);
    assert_eq!(pipeline(2.0).named(), ["rank 1 is slow"]);
}

#[test]
fn waiting_for_messages_blames_nobody() {
    let spend = |rank, it: &mut Sample| it.messages += millis(if rank == 1 { 0.0 } else { 8.0 });
    assert_eq!(Job::new(3, 0).repeat(spend), [""; 0]);
}

#[test]
fn waiting_for_a_root_counts_only_in_steps() {
    let spend = |rank, it: &mut Sample| it.rooted += millis(if rank == 0 { 0.0 } else { 8.0 });
    let mut job = Job::new(3, 0);
    job.progress.unit = Unit::Calls;
    assert_eq!(job.repeat(spend), [""; 0]);
    job.progress = Progress { unit: Unit::Steps, count: 0 };
    assert_eq!(job.repeat(spend), ["rank 0 is slow"]);
}

#[test]
fn a_program_with_no_steps_is_judged_by_its_calls() {
    let mut job = Job::new(2, 0);
    job.progress.unit = Unit::Calls;
    let warning = "rank 0 is slow: it kept the others waiting for 50% of the last 48 calls";
    assert_eq!(job.train(100, 0.0, slow(0, 2.0)).warnings[0].1, warning);
}
