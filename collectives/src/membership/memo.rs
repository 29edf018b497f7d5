//! Memos: what the tools that watch a job tell each other, outside the order of its calls.

use std::collections::VecDeque;
use std::mem;

/// 32 MiB. A rank whose program takes no memos loses the oldest.
const MAX_HELD_WORDS: usize = 4 << 20;
/// What a memo takes besides its words.
const OVERHEAD_WORDS: usize = 4;

/// Those that have come, each with its sender.
#[derive(Debug, Default)]
pub(super) struct Memos {
    held: VecDeque<(usize, Vec<u64>)>,
    words: usize,
}

impl Memos {
    pub(super) fn push(&mut self, origin: usize, words: Vec<u64>) {
        self.words += words.len() + OVERHEAD_WORDS;
        self.held.push_back((origin, words));
        while self.words > MAX_HELD_WORDS
            && let Some((_, oldest)) = self.held.pop_front()
        {
            self.words -= oldest.len() + OVERHEAD_WORDS;
        }
    }

    pub(super) fn take(&mut self) -> Vec<(usize, Vec<u64>)> {
        mem::take(self).held.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room() {
        let mut memos = Memos::default();
        (0..5).for_each(|origin| memos.push(origin, vec![0; MAX_HELD_WORDS / 4]));
        assert_eq!(Vec::from_iter(memos.held.iter().map(|it| it.0)), [2, 3, 4]);
    }
}
