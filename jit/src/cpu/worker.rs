//! Takes a group of lines through a stage, tile by tile.
#![allow(unsafe_code)]

use std::ops::Range;

use super::fold::Accumulator;
use super::geometry::{GRANULE, Group};
use super::pass::{Routine, Stager};
use super::scratch::{Arena, Buffers};
use super::tile::Tile;
use super::{Geometry, recycled};
use crate::Result;
use crate::lower::{BLOCK, Place, Schedule, Stage};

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

impl Call<'_> {
    pub(super) fn carried_sizes(&self) -> [(usize, usize); 2] {
        let Geometry { group, axis, .. } = *self.geometry;
        let words = (group * axis).div_ceil(if self.schedule.keeps_wide { 1 } else { 2 });
        [(self.schedule.lines, group.next_multiple_of(GRANULE)), (self.schedule.kept, words)]
    }
}

/// What the stages of one group hand to each other.
#[derive(Clone, Copy)]
pub(super) struct Carried {
    pub lines: Buffers,
    pub kept: Buffers,
}

#[derive(Default)]
pub(super) struct Memory {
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
pub(super) struct Worker<'a> {
    call: &'a Call<'a>,
    stager: Stager<'a>,
    tiles: &'a mut Vec<Tile>,
    pub accumulators: &'a mut Vec<Accumulator>,
    carried: Carried,
    passing: Buffers,
    folding: Buffers,
}

impl<'a> Worker<'a> {
    /// Without `carried`, the worker has its groups to itself.
    #[inline(always)]
    pub fn new(
        call: &'a Call<'a>,
        memory: &'a mut Memory,
        carried: Option<Carried>,
    ) -> Result<Self> {
        let Call { schedule, geometry, scalars, .. } = *call;
        let operands = schedule.passes.iter().map(|pass| pass.operands.len()).fold(1, usize::max);
        let tile = geometry.group * geometry.piece;
        let [lines, kept] = if carried.is_some() { [(0, 0); 2] } else { call.carried_sizes() };
        let rows = Accumulator::rows(geometry.axis, geometry.is_across);
        let [copies, tails, passing, folding, lines, kept] = memory.arena.cut([
            (if geometry.is_direct { 0 } else { operands }, tile),
            (operands, GRANULE),
            (schedule.passing, tile),
            (schedule.most_folds(), rows * geometry.group),
            lines,
            kept,
        ])?;
        let [tiles, usable, ends] = &mut memory.tiles;
        Ok(Self {
            call,
            stager: Stager { scalars, copies, tails, usable, ends },
            tiles,
            accumulators: &mut memory.accumulators,
            carried: carried.unwrap_or(Carried { lines, kept }),
            passing,
            folding,
        })
    }

    pub fn compute_lines(&mut self, stage: &Stage, group: Group) {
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

    pub fn begin_folds(&mut self, stage: &Stage, group: Group) {
        self.accumulators.clear();
        self.accumulators.extend(stage.folds.iter().enumerate().map(|(index, fold)| {
            // SAFETY: each buffer was cut for one accumulator.
            unsafe { Accumulator::new(fold, self.folding.get(index), group.lines) }
        }));
    }

    pub fn finish_folds(&mut self, stage: &Stage) {
        for (fold, accumulator) in stage.folds.iter().zip(&mut *self.accumulators) {
            // SAFETY: a line buffer has a value for each line of a group.
            unsafe { accumulator.finish(self.carried.lines.get(fold.line)) };
        }
    }

    /// Covers a span of the axis that begins with a block, and leaves the folds unfinished.
    pub fn sweep(&mut self, stage: &Stage, group: Group, span: Range<usize>) {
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

    #[inline(always)]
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
        whole.from(row, column)
    }
}
