//! Takes one call through its groups, stages and tiles, on one thread or several.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;

use super::fold::{Accumulator, BLOCK};
use super::geometry::Group;
use super::pass::Stager;
use super::scratch::{Arena, Buffers};
use super::tile::Tile;
use super::{GRANULE, Geometry, Lease, Pool, Routine, recycled, sys};
use crate::Result;
use crate::lower::{Place, Schedule, Stage};

/// Primitives that are worth waking another thread for: some tens of microseconds.
const WORK_A_THREAD: usize = 1 << 20;
/// Several, so that a thread that is late or slow holds nobody up.
const TASKS_A_THREAD: usize = 4;
/// Outputs of this size would push each other out of the cache, so they are written past it.
const STREAM_BYTES: usize = 16 << 20;

/// One call of a kernel.
pub(crate) struct Call<'a> {
    pub schedule: &'a Schedule,
    /// One for each of the schedule's passes.
    pub routines: &'a [Routine],
    pub scalars: &'a [u64],
    pub geometry: &'a Geometry,
    /// Primitives an element.
    pub cost: usize,
}

/// What the stages of one group hand to each other.
#[derive(Clone, Copy)]
struct Carried {
    lines: Buffers,
    kept: Buffers,
}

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

    fn carried_sizes(&self) -> [(usize, usize); 2] {
        let Geometry { group, axis, .. } = *self.geometry;
        [(self.schedule.lines, group.next_multiple_of(GRANULE)), (self.schedule.kept, group * axis)]
    }

    fn run_groups(&self, groups: Range<usize>) -> Result<()> {
        let mut memory = Lease::<Memory>::new();
        let mut worker = Worker::new(self, &mut memory, None)?;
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
        let (axis, folds) = (self.geometry.axis, self.most_folds());
        let blocks = axis.div_ceil(self.block()).div_ceil(threads * TASKS_A_THREAD);
        let length = blocks.next_power_of_two() * self.block();
        let runs = axis.div_ceil(length);
        let (mut arena, mut memory) = (Lease::<Arena>::new(), Lease::<Memory>::new());
        let [lines, kept] = self.carried_sizes();
        let [lines, kept, results] = arena.cut([lines, kept, (runs * folds, group.lines)])?;
        let carried = Carried { lines, kept };
        let mut joiner = Worker::new(self, &mut memory, Some(carried))?;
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
                    let mut worker = Worker::new(call, &mut memory, Some(carried))?;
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

    fn most_folds(&self) -> usize {
        self.schedule.stages.iter().map(|stage| stage.folds.len()).max().unwrap_or(0)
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

#[derive(Default)]
struct Memory {
    arena: Arena,
    tiles: [Vec<Tile>; 3],
    accumulators: Vec<Accumulator>,
}

recycled!(
    Memory,
    fn is_worth_keeping(&self) -> bool {
        self.arena.is_worth_keeping()
    }
);

/// One thread's part in a call. Its methods rely on the promises made to [`Call::run`].
struct Worker<'a> {
    call: &'a Call<'a>,
    stager: Stager<'a>,
    tiles: &'a mut Vec<Tile>,
    accumulators: &'a mut Vec<Accumulator>,
    carried: Carried,
    passing: Buffers,
    folding: Buffers,
    streams: bool,
}

impl<'a> Worker<'a> {
    /// Without `carried`, the worker has its groups to itself.
    fn new(call: &'a Call<'a>, memory: &'a mut Memory, carried: Option<Carried>) -> Result<Self> {
        let Call { schedule, geometry, scalars, .. } = *call;
        let operands = schedule.passes.iter().map(|pass| pass.operands.len()).fold(1, usize::max);
        let tile = geometry.group * geometry.piece;
        let [lines, kept] = if carried.is_some() { [(0, 0); 2] } else { call.carried_sizes() };
        let rows = Accumulator::rows(geometry.axis, geometry.is_across);
        let [copies, tails, passing, folding, lines, kept] = memory.arena.cut([
            (if geometry.is_direct { 0 } else { operands }, tile),
            (operands, GRANULE),
            (schedule.passing, tile),
            (call.most_folds(), rows * geometry.group),
            lines,
            kept,
        ])?;
        let fresh = geometry.tensors.iter().filter(|it| it.is_fresh).map(|it| it.size).sum();
        let [tiles, usable, ends] = &mut memory.tiles;
        Ok(Self {
            call,
            stager: Stager { scalars, copies, tails, usable, ends },
            tiles,
            accumulators: &mut memory.accumulators,
            carried: carried.unwrap_or(Carried { lines, kept }),
            passing,
            folding,
            streams: sys::CAN_STREAM && geometry.elements().saturating_mul(fresh) >= STREAM_BYTES,
        })
    }

    fn compute_lines(&mut self, stage: &Stage, group: Group) {
        let Some(pass) = stage.for_lines else { return };
        let (routine, operands) =
            (&self.call.routines[pass], &self.call.schedule.passes[pass].operands);
        self.tiles.clear();
        let mut is_padded = true;
        for operand in operands {
            self.tiles.push(match operand.place {
                Place::Tensor(tensor) => {
                    is_padded = false;
                    let tile = self.call.geometry.locate(tensor, group);
                    Tile::new(tile.first, 0, tile.row)
                }
                Place::Line(line) => {
                    Tile::new(self.carried.lines.get(line), 0, operand.dtype.size())
                }
                Place::Kept(_) | Place::Passing(_) => unreachable!("only sweeps see elements"),
            });
        }
        let columns = if is_padded { group.lines.next_multiple_of(GRANULE) } else { group.lines };
        // SAFETY: each tile has a value for each line, and scratch lines are whole granules.
        unsafe { self.stager.run(routine, operands, self.tiles, (1, columns)) };
    }

    fn begin_folds(&mut self, stage: &Stage, group: Group) {
        self.accumulators.clear();
        self.accumulators.extend(stage.folds.iter().enumerate().map(|(index, fold)| {
            // SAFETY: each buffer was cut for one accumulator.
            unsafe { Accumulator::new(fold, self.folding.get(index), group.lines) }
        }));
    }

    fn finish_folds(&mut self, stage: &Stage) {
        for (fold, accumulator) in stage.folds.iter().zip(&mut *self.accumulators) {
            // SAFETY: a line buffer has a value for each line of a group.
            unsafe { accumulator.finish(self.carried.lines.get(fold.line)) };
        }
    }

    /// Covers a span of the axis that begins with a block, and leaves the folds unfinished.
    fn sweep(&mut self, stage: &Stage, group: Group, span: Range<usize>) {
        self.begin_folds(stage, group);
        if !stage.sweeps() {
            return;
        }
        let Geometry { piece, is_across, .. } = *self.call.geometry;
        let mut start = span.start;
        while start < span.end {
            let end = span.end.min(start + piece);
            self.visit(stage, group, start..end);
            if is_across && (end.is_multiple_of(BLOCK) || end == span.end) {
                for accumulator in self.accumulators.iter_mut() {
                    // SAFETY: it was given the rows for running across.
                    unsafe { accumulator.end_block_across((end - 1) % BLOCK + 1) };
                }
            }
            start = end;
        }
    }

    fn visit(&mut self, stage: &Stage, group: Group, piece: Range<usize>) {
        let geometry = self.call.geometry;
        let shape = geometry.orient(group.lines, piece.len());
        if let Some(pass) = stage.for_elements {
            let operands = &self.call.schedule.passes[pass].operands;
            self.tiles.clear();
            for operand in operands {
                let tile = self.tile(operand.place, operand.dtype.size(), group, &piece);
                self.tiles.push(tile);
            }
            // SAFETY: the tiles have this shape, and the stager's buffers were cut for any tile.
            unsafe { self.stager.run(&self.call.routines[pass], operands, self.tiles, shape) };
        }
        for (index, fold) in stage.folds.iter().enumerate() {
            let size = self.accumulators[index].size();
            let mut tile = self.tile(fold.source, size, group, &piece);
            // SAFETY: the tile and its copy have this shape, and the geometry says which way round.
            unsafe {
                if tile.column != size {
                    let copy = Tile::dense(self.stager.copies.get(0), shape.1, size);
                    tile.copy_to(copy, shape, size);
                    tile = copy;
                }
                match geometry.is_across {
                    true => self.accumulators[index].piece_across(
                        tile,
                        piece.start % BLOCK,
                        piece.len(),
                    ),
                    false => self.accumulators[index].block_along(tile, piece.len()),
                }
            }
        }
    }

    fn tile(&self, place: Place, size: usize, group: Group, piece: &Range<usize>) -> Tile {
        let geometry = self.call.geometry;
        let dense =
            |first, length| Tile::dense(first, geometry.orient(group.lines, length).1, size);
        let turned = |tile: Tile| {
            let (row, column) = geometry.orient(tile.row, tile.column);
            Tile::new(tile.first, row, column)
        };
        let whole = match place {
            Place::Tensor(tensor) => turned(geometry.locate(tensor, group)),
            Place::Line(line) => turned(Tile::new(self.carried.lines.get(line), size, 0)),
            Place::Kept(index) => dense(self.carried.kept.get(index), geometry.axis),
            Place::Passing(index) => return dense(self.passing.get(index), piece.len()),
        };
        let (row, column) = geometry.orient(0, piece.start);
        let mut tile = whole.from(row, column);
        if let (Place::Tensor(tensor), true) = (place, self.streams) {
            let is_aligned = (tile.first.addr() | tile.row).is_multiple_of(16);
            tile.streams = is_aligned && geometry.tensors[tensor].is_fresh;
        }
        tile
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        if self.streams {
            sys::finish_streaming();
        }
    }
}
