//! Hands out ranges of a block that doesn't exist yet, and learns how long it must be.

use std::collections::{BTreeMap, BTreeSet};

/// Every range starts on a cache line, which also suits any vector and any engine.
const ALIGNMENT: usize = 64;

/// Best fit, with neighbouring gaps merged.
#[derive(Debug, Default)]
pub struct Arena {
    pub len: usize,
    /// The length of each gap, by its offset.
    gaps: BTreeMap<usize, usize>,
    /// The same gaps, as lengths and offsets.
    by_len: BTreeSet<(usize, usize)>,
}

impl Arena {
    /// The offset of a new range, unless the block would outgrow the address space.
    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let bytes = bytes.checked_next_multiple_of(ALIGNMENT)?;
        if bytes == 0 {
            return Some(0);
        }
        if let Some(&(len, offset)) = self.by_len.range((bytes, 0)..).next() {
            self.remove_gap(offset, len);
            self.add_gap(offset + bytes, len - bytes);
            return Some(offset);
        }
        let last = self.gaps.last_key_value().map(|(&offset, &len)| (offset, len));
        let (offset, len) = last.filter(|it| it.0 + it.1 == self.len).unwrap_or((self.len, 0));
        self.remove_gap(offset, len);
        self.len = offset.checked_add(bytes)?;
        Some(offset)
    }

    pub fn give_back(&mut self, offset: usize, bytes: usize) {
        let (mut start, mut end) = (offset, offset + bytes.next_multiple_of(ALIGNMENT));
        if bytes == 0 {
            return;
        }
        if let Some((&before, &len)) = self.gaps.range(..start).next_back()
            && before + len == start
        {
            self.remove_gap(before, len);
            start = before;
        }
        if let Some(&len) = self.gaps.get(&end) {
            self.remove_gap(end, len);
            end += len;
        }
        self.add_gap(start, end - start);
    }

    fn add_gap(&mut self, offset: usize, len: usize) {
        if len > 0 {
            self.gaps.insert(offset, len);
            self.by_len.insert((len, offset));
        }
    }

    fn remove_gap(&mut self, offset: usize, len: usize) {
        self.gaps.remove(&offset);
        self.by_len.remove(&(len, offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_merge_and_the_tightest_is_taken() {
        let mut arena = Arena::default();
        let offsets = [100, 64, 64, 64, 1, 64].map(|bytes| arena.take(bytes).unwrap());
        assert_eq!(offsets, [0, 128, 192, 256, 320, 384]);
        for (offset, bytes) in [(0, 100), (192, 64), (128, 64), (320, 1)] {
            arena.give_back(offset, bytes);
        }
        assert_eq!([arena.take(64), arena.take(256)], [Some(320), Some(0)]);
        arena.give_back(384, 64);
        assert_eq!((arena.take(128), arena.len), (Some(384), 512));
        assert_eq!(arena.take(usize::MAX - 200), None);
    }
}
