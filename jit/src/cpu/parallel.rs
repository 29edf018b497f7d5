//! Shares the groups of one call, or the axis of each, among threads.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;

use super::geometry::Group;
use super::scratch::Arena;
use super::worker::{Call, Carried, Memory, Worker};
use super::{Lease, Pool};
use crate::Result;
use crate::lower::BLOCK;

/// Primitives that are worth waking another thread for: some tens of microseconds.
const WORK_A_THREAD: usize = 1 << 20;
/// Several, so that a thread that is late or slow holds nobody up.
const TASKS_A_THREAD: usize = 4;

/// Lets pointers into a task.
struct Shared<T>(T);

// SAFETY: tasks write to different elements, which no other task reads until all have ended.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    fn get(&self) -> &T {
        &self.0
    }
}

impl Call<'_> {
    /// # Safety
    /// The geometry's tensors are those of the schedule's places, with their dtypes, and hold the
    /// shape that it was arranged for. Nothing else uses the outputs, which overlap no input but
    /// the one that each updates. All scalars are there.
    pub unsafe fn run(&self, pool: &Pool) -> Result<()> {
        let geometry = self.geometry;
        let work = geometry.elements().saturating_mul(self.cost);
        let threads = pool.threads().min(work / WORK_A_THREAD).max(1);
        let (groups, tasks) = (geometry.groups(), threads * TASKS_A_THREAD);
        if threads == 1 {
            return self.run_groups(0..groups);
        }
        if groups >= tasks || groups % threads == 0 || geometry.axis <= self.block() {
            let length = groups.div_ceil(tasks);
            return share(pool, threads, groups, length, self, |call, _, run| call.run_groups(run));
        }
        (0..groups).try_for_each(|group| self.split_axis(pool, threads, geometry.group(group)))
    }

    /// What the axis is cut into first.
    fn block(&self) -> usize {
        if self.schedule.stages.len() > 1 { BLOCK } else { self.geometry.piece }
    }

    fn run_groups(&self, groups: Range<usize>) -> Result<()> {
        let mut memory = Lease::<Memory>::new();
        let mut worker = Worker::new(self, memory.get(), None)?;
        for group in groups.map(|index| self.geometry.group(index)) {
            for stage in &self.schedule.stages {
                worker.compute_lines(stage, group);
                worker.sweep(stage, group, 0..self.geometry.axis);
                worker.finish_folds(stage);
            }
        }
        Ok(())
    }

    /// For a few long lines: each thread sweeps runs of blocks, and this one joins their folds.
    fn split_axis(&self, pool: &Pool, threads: usize, group: Group) -> Result<()> {
        let (axis, folds) = (self.geometry.axis, self.schedule.most_folds());
        let blocks = axis.div_ceil(self.block()).div_ceil(threads * TASKS_A_THREAD);
        let length = blocks.next_power_of_two() * self.block();
        let runs = axis.div_ceil(length);
        let (mut arena, mut memory) = (Lease::<Arena>::new(), Lease::<Memory>::new());
        let [lines, kept] = self.carried_sizes();
        let [lines, kept, results] = arena.get().cut([lines, kept, (runs * folds, group.lines)])?;
        let carried = Carried { lines, kept };
        let mut joiner = Worker::new(self, memory.get(), Some(carried))?;
        for stage in &self.schedule.stages {
            joiner.compute_lines(stage, group);
            let context = (self, carried, results);
            share(
                pool,
                threads,
                axis,
                length,
                &context,
                |&(call, carried, results), run, span| {
                    let mut memory = Lease::<Memory>::new();
                    let mut worker = Worker::new(call, memory.get(), Some(carried))?;
                    worker.sweep(stage, group, span);
                    for (fold, accumulator) in worker.accumulators.iter_mut().enumerate() {
                        // SAFETY: this buffer has a value for each line, and is this task's alone.
                        unsafe { accumulator.finish(results.get(run * folds + fold)) };
                    }
                    Ok(())
                },
            )?;
            joiner.begin_folds(stage, group);
            for (fold, accumulator) in joiner.accumulators.iter_mut().enumerate() {
                // SAFETY: the tasks have ended, and each has filled its buffer.
                (0..runs)
                    .for_each(|run| unsafe { accumulator.join(results.get(run * folds + fold)) });
            }
            joiner.finish_folds(stage);
        }
        Ok(())
    }
}

/// Calls `task` with the number and the range of each run of `length` in `0..count`.
fn share<T>(
    pool: &Pool,
    threads: usize,
    count: usize,
    length: usize,
    context: &T,
    task: impl Fn(&T, usize, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let (context, failure) = (Shared(context), OnceLock::new());
    pool.run(threads, count.div_ceil(length), &|run| {
        if let Err(error) = task(context.get(), run, run * length..count.min((run + 1) * length)) {
            let _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
