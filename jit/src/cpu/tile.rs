//! Rectangles of elements in memory.
#![allow(unsafe_code)]

/// Where a rectangle's elements lie. Generated code declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Tile {
    pub first: *mut u8,
    /// The strides, in bytes.
    pub row: usize,
    pub column: usize,
}

impl Tile {
    pub fn new(first: *mut u8, row: usize, column: usize) -> Self {
        Self { first, row, column }
    }

    /// Rows of `columns` elements of `size` bytes, with no gaps.
    pub fn dense(first: *mut u8, columns: usize, size: usize) -> Self {
        Self::new(first, columns * size, size)
    }

    /// The part that begins at this row and column.
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.row + column * self.column), ..self }
    }

    /// # Safety
    /// The tile has that many adjacent `T`s there, which nothing writes during `'a`.
    #[inline(always)]
    pub unsafe fn elements<'a, T>(self, row: usize, count: usize) -> &'a [T] {
        // SAFETY: as the caller promises.
        unsafe { std::slice::from_raw_parts(self.from(row, 0).first.cast(), count) }
    }

    /// Copies elements of `size` bytes.
    ///
    /// # Safety
    /// Both tiles have that many rows and columns of aligned elements, and don't overlap.
    pub unsafe fn copy_to(self, to: Tile, (rows, columns): (usize, usize), size: usize) {
        let copy = match size {
            1 => copy::<u8>,
            2 => copy::<u16>,
            4 => copy::<u32>,
            _ => copy::<u64>,
        };
        // SAFETY: as the caller promises.
        unsafe { copy(self, to, rows, columns) }
    }
}

/// # Safety
/// As for [`Tile::copy_to`].
unsafe fn copy<T: Copy>(from: Tile, to: Tile, rows: usize, columns: usize) {
    /// How many rows advance together in a strided copy. In a transposed tile they share cache
    /// lines, which a stride of a power of two would evict before the next row came back to them.
    const BAND: usize = 16;
    let at = |tile: Tile, row, column| tile.from(row, column).first.cast::<T>();
    let has_runs = to.column == size_of::<T>() && columns >= 8;
    // SAFETY: every address is that of an element of one of the tiles.
    unsafe {
        if has_runs && from.column == to.column {
            (0..rows)
                .for_each(|row| at(from, row, 0).copy_to_nonoverlapping(at(to, row, 0), columns));
        } else if has_runs && from.column == 0 {
            for row in 0..rows {
                std::slice::from_raw_parts_mut(at(to, row, 0), columns).fill(*at(from, row, 0));
            }
        } else if rows < 4 || columns >= 8 && from.row > from.column && to.row > to.column {
            for row in 0..rows {
                (0..columns).for_each(|column| *at(to, row, column) = *at(from, row, column));
            }
        } else {
            for band in (0..rows).step_by(BAND) {
                for column in 0..columns {
                    let rows = band..rows.min(band + BAND);
                    rows.for_each(|row| *at(to, row, column) = *at(from, row, column));
                }
            }
        }
    }
}
