//! Runs one pass over one tile of each operand, whatever their strides and lengths.
#![allow(unsafe_code)]

use super::geometry::{GRANULE, LONG_ROW};
use super::interpreter::Interpreter;
use super::scratch::Buffers;
use super::tile::Tile;
use crate::lower::Operand;

/// A compiled pass. It takes its operands, the scalars, and the numbers of rows and columns.
pub(crate) type Entry = unsafe extern "C" fn(*const Tile, *const u64, usize, usize);

/// A pass that can be called. It takes rows of whole granules. In each row an operand's elements
/// are adjacent, or, if it is only read, may be one element repeated.
#[derive(Debug)]
pub(crate) enum Routine {
    Compiled(Entry),
    Interpreted(Interpreter),
}

impl Routine {
    /// # Safety
    /// There is such a tile for each operand, and every scalar that the pass reads.
    pub(super) unsafe fn call(&self, tiles: &[Tile], scalars: &[u64], rows: usize, columns: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::Compiled(entry) => entry(tiles.as_ptr(), scalars.as_ptr(), rows, columns),
                Self::Interpreted(interpreter) => interpreter.run(tiles, scalars, rows, columns),
            }
        }
    }
}

/// Copies what a routine can't use where it lies.
pub(super) struct Stager<'a> {
    pub scalars: &'a [u64],
    /// A tile's worth for each operand.
    pub copies: Buffers,
    /// A granule's worth for each operand.
    pub tails: Buffers,
    pub usable: &'a mut Vec<Tile>,
    pub ends: &'a mut Vec<Tile>,
}

impl Stager<'_> {
    /// # Safety
    /// Each operand has a tile of this shape, and the buffers are as large as they say.
    pub unsafe fn run(
        &mut self,
        routine: &Routine,
        operands: &[Operand],
        tiles: &[Tile],
        shape @ (rows, columns): (usize, usize),
    ) {
        // Short ragged rows are laid end to end, so that there is only one tail.
        let joins = rows > 1 && columns % GRANULE != 0 && columns < LONG_ROW;
        let fits = |operand: &Operand, tile: &Tile| {
            (tile.column == operand.dtype.size() || tile.column == 0 && !operand.is_written)
                && (!joins || tile.row == columns * tile.column)
        };
        if columns % GRANULE == 0 && operands.iter().zip(tiles).all(|(it, tile)| fits(it, tile)) {
            // SAFETY: the tiles are as a routine wants them.
            return unsafe { routine.call(tiles, self.scalars, rows, columns) };
        }
        self.usable.clear();
        for (index, (operand, &tile)) in operands.iter().zip(tiles).enumerate() {
            let size = operand.dtype.size();
            if fits(operand, &tile) {
                self.usable.push(tile);
                continue;
            }
            let copy = Tile::dense(self.copies.get(index), columns, size);
            if !operand.is_written {
                // SAFETY: the buffer has room for a tile.
                unsafe { tile.copy_to(copy, shape, size) };
            }
            self.usable.push(copy);
        }
        let (rows, columns) = if joins { (1, rows * columns) } else { shape };
        let whole = columns - columns % GRANULE;
        // SAFETY: every tile now is as a routine wants it, and the copies go back where they
        // came from.
        unsafe {
            if whole > 0 {
                routine.call(self.usable, self.scalars, rows, whole);
            }
            if whole < columns {
                (0..rows).for_each(|row| self.run_tail(routine, operands, row, whole..columns));
            }
            for ((operand, tile), usable) in operands.iter().zip(tiles).zip(&*self.usable) {
                if operand.is_written && usable.first != tile.first {
                    usable.copy_to(*tile, shape, operand.dtype.size());
                }
            }
        }
    }

    /// Runs the same code on the end of a row, padded with whatever was there before.
    ///
    /// # Safety
    /// The usable tiles have these elements, which are fewer than a granule.
    unsafe fn run_tail(
        &mut self,
        routine: &Routine,
        operands: &[Operand],
        row: usize,
        columns: std::ops::Range<usize>,
    ) {
        self.ends.clear();
        // SAFETY: as the caller promises, and each buffer has room for a granule.
        unsafe {
            for (index, (operand, tile)) in operands.iter().zip(&*self.usable).enumerate() {
                let mut end = tile.from(row, columns.start);
                if end.column != 0 {
                    let padded = Tile::new(self.tails.get(index), 0, end.column);
                    if !operand.is_written {
                        end.first.copy_to_nonoverlapping(padded.first, columns.len() * end.column);
                    }
                    end = padded;
                }
                self.ends.push(end);
            }
            routine.call(self.ends, self.scalars, 1, GRANULE);
            for ((operand, tile), end) in operands.iter().zip(&*self.usable).zip(&*self.ends) {
                if operand.is_written {
                    let to = tile.from(row, columns.start).first;
                    end.first.copy_to_nonoverlapping(to, columns.len() * end.column);
                }
            }
        }
    }
}
