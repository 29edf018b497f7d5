//! A byte stream in each direction between two ranks.
//!
//! A direction is a circle of cache-line *cells* and a circle of *bulk* bytes. Each write fills one
//! cell; a short one travels inside the cell, so that flag and data cost a single cache miss.
#![allow(unsafe_code)]

use std::{io, slice};

use super::copy::{Destination, copy};
use super::mapping::{Mapping, Segment};
use super::protocol::Bell;

const CELL: usize = 64;
const CELLS: u64 = 256;
const INLINE: usize = CELL - 8;
const BULK: usize = 256 << 10;
/// Small enough that the reader copies one piece out while the writer copies the next in.
const PIECE: usize = 16 << 10;

// Offsets within a direction. Fields with different writers are a prefetch pair of lines apart.
const CELLS_READ: usize = 0;
const BULK_READ: usize = 8;
const DATA_BELL: usize = 128;
const SPACE_BELL: usize = 256;
const FIRST_CELL: usize = 4096;
const FIRST_BULK: usize = FIRST_CELL + CELLS as usize * CELL;
const DIRECTION: usize = FIRST_BULK + BULK;

#[derive(Clone, Copy, Debug, Default)]
struct Position {
    cells: u64,
    bulk: u64,
}

impl Position {
    fn cell_offset(self) -> usize {
        FIRST_CELL + (self.cells % CELLS) as usize * CELL
    }

    fn bulk_offset(self) -> usize {
        (self.bulk % BULK as u64) as usize
    }

    /// The upper half of a filled cell's signal; the lower half is its length.
    fn mark(self) -> u64 {
        (self.cells + 1) << 32
    }

    fn data_offset(self, len: usize) -> usize {
        if len <= INLINE { self.cell_offset() + 8 } else { FIRST_BULK + self.bulk_offset() }
    }

    fn advance(&mut self, len: usize) {
        self.cells += 1;
        if len > INLINE {
            self.bulk += len.next_multiple_of(CELL) as u64;
        }
    }
}

/// One rank's end of the two streams.
#[derive(Debug)]
pub(crate) struct Ring {
    mapping: Mapping,
    outgoing: usize,
    incoming: usize,
    written: Position,
    /// How far the peer had read when last looked at.
    freed: Position,
    read: Position,
    read_in_cell: usize,
}

impl Ring {
    pub(crate) const BYTES: usize = 2 * DIRECTION;

    /// The two ends must differ in `first`.
    pub(crate) fn attach(segment: &Segment, first: bool) -> io::Result<Self> {
        let (outgoing, incoming) = if first { (0, DIRECTION) } else { (DIRECTION, 0) };
        let start = Position::default();
        let mapping = segment.map(0, Self::BYTES)?;
        Ok(Self {
            mapping,
            outgoing,
            incoming,
            written: start,
            freed: start,
            read: start,
            read_in_cell: 0,
        })
    }

    /// How many of `wanted` bytes the next cell can carry.
    fn room(&self, wanted: usize) -> usize {
        if self.written.cells.wrapping_sub(self.freed.cells) >= CELLS {
            return 0;
        }
        if wanted <= INLINE {
            return wanted;
        }
        let used = self.written.bulk.wrapping_sub(self.freed.bulk);
        let free = (BULK as u64).saturating_sub(used) as usize / CELL * CELL;
        wanted.min(PIECE).min(free).min(BULK - self.written.bulk_offset())
    }

    /// Writes as much of `head` and then `body` as fits in one cell, and returns the count.
    pub(crate) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let wanted = head.len() + body.len();
        let mut len = self.room(wanted);
        if len < wanted.min(PIECE) {
            self.freed = Position {
                cells: self.mapping.signal(self.outgoing + CELLS_READ).read(),
                bulk: self.mapping.signal(self.outgoing + BULK_READ).read(),
            };
            len = self.room(wanted);
        }
        if len == 0 {
            return 0;
        }
        let from_head = head.len().min(len);
        let target = self.mapping.at(self.outgoing + self.written.data_offset(len), len);
        // SAFETY: these are bytes that the reader has released.
        let (for_head, for_body) =
            unsafe { slice::from_raw_parts_mut(target, len) }.split_at_mut(from_head);
        for_head.copy_from_slice(&head[..from_head]);
        copy(&body[..for_body.len()], for_body);
        let signal = self.mapping.signal(self.outgoing + self.written.cell_offset());
        signal.publish(self.written.mark() | len as u64);
        self.written.advance(len);
        len
    }

    /// Fills `head` and then `body` from one cell as far as it goes, and returns the count.
    pub(crate) fn read(&mut self, head: &mut [u8], body: &mut [u8]) -> io::Result<usize> {
        let signal = self.mapping.signal(self.incoming + self.read.cell_offset()).read();
        if signal >> 32 << 32 != self.read.mark() {
            return Ok(0);
        }
        let len = signal as u32 as usize;
        if len <= self.read_in_cell || len > INLINE.max(BULK - self.read.bulk_offset()) {
            let message = format!("the peer put a piece of {len} bytes in shared memory");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        let count = (len - self.read_in_cell).min(head.len() + body.len());
        let to_head = head.len().min(count);
        let offset = self.incoming + self.read.data_offset(len) + self.read_in_cell;
        let source = self.mapping.at(offset, count);
        // SAFETY: these are published bytes, which the writer leaves alone until they are released.
        let (of_head, of_body) =
            unsafe { slice::from_raw_parts_mut(source, count) }.split_at_mut(to_head);
        head[..to_head].copy_from_slice(of_head);
        let body = &mut body[..of_body.len()];
        if len > INLINE {
            Destination::Cache.take(of_body, body)
        } else {
            body.copy_from_slice(of_body)
        }
        self.read_in_cell += count;
        if self.read_in_cell == len {
            self.read_in_cell = 0;
            self.read.advance(len);
            self.mapping.signal(self.incoming + BULK_READ).publish(self.read.bulk);
            self.mapping.signal(self.incoming + CELLS_READ).publish(self.read.cells);
        }
        Ok(count)
    }

    /// What a reader listens to, and what it rings after reading.
    pub(crate) fn reader_bells(&self) -> (&Bell, &Bell) {
        (
            self.mapping.bell(self.incoming + DATA_BELL),
            self.mapping.bell(self.incoming + SPACE_BELL),
        )
    }

    /// What a writer listens to, and what it rings after writing.
    pub(crate) fn writer_bells(&self) -> (&Bell, &Bell) {
        (
            self.mapping.bell(self.outgoing + SPACE_BELL),
            self.mapping.bell(self.outgoing + DATA_BELL),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Ring, Ring) {
        let segment = Segment::create(Ring::BYTES).unwrap();
        (Ring::attach(&segment, true).unwrap(), Ring::attach(&segment, false).unwrap())
    }

    #[test]
    fn bytes_arrive_in_order_however_they_are_cut() {
        let (mut writer, mut reader) = pair();
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<u8> = (0..8 * BULK).map(|_| random.u8(..)).collect();
        let mut received = vec![0; sent.len()];
        let (mut written, mut read) = (0, 0);
        while read < sent.len() {
            let most = [8, INLINE + 2, 1000, 3 * PIECE][random.usize(..4)];
            let len = random.usize(..=most);
            // Writing more often than reading keeps the ring near full.
            if random.u8(..3) > 0 {
                let piece = &sent[written..sent.len().min(written + len)];
                let (head, body) = piece.split_at(random.usize(..=piece.len()));
                written += writer.write(head, body);
            } else {
                let piece = &mut received[read..sent.len().min(read + len)];
                let (head, body) = piece.split_at_mut(random.usize(..=piece.len()));
                read += reader.read(head, body).unwrap();
            }
        }
        assert!(sent == received);
    }

    #[test]
    fn an_impossible_length_is_an_error() {
        let (writer, mut reader) = pair();
        writer.mapping.signal(FIRST_CELL).publish(writer.written.mark() | u64::from(u32::MAX));
        let error = reader.read(&mut [0; 8], &mut []).unwrap_err();
        assert!(error.to_string().contains("4294967295 bytes"), "{error}");
    }
}
