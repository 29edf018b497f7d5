//! Bytes that wait their turn.

/// A queue that is written and read in place. It grows with use, so an idle session is small.
#[derive(Default)]
pub(super) struct Queue {
    storage: Vec<u8>,
    start: usize,
    end: usize,
}

impl Queue {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    /// At least `len` bytes after the last, to be written and then [pushed](Self::push).
    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        if self.start > 0 && self.storage.len() - self.end < len {
            self.storage.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.storage.len() - self.end < len {
            self.storage.resize(self.end + len, 0);
        }
        &mut self.storage[self.end..]
    }

    pub(super) fn push(&mut self, count: usize) {
        self.end += count;
    }

    pub(super) fn pop(&mut self, count: usize) {
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}
