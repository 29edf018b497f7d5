//! What ranks tell the judge, and the judge tells a rank, as words.

use rankwise_collectives::Brake;

use super::judge::{Subject, Verdict};

const HASHES: u64 = 0;
const VERDICT: u64 = 1;
const PAIRS: usize = Brake::MAX_MEMO_WORDS / 2 - 1;

pub(super) enum Memo<'a> {
    /// A step, and labels with their hashes.
    Hashes(u64, &'a [[u64; 2]]),
    Verdict(Verdict),
}

pub(super) fn hashes(step: u64, pairs: &[[u64; 2]]) -> impl Iterator<Item = Vec<u64>> {
    pairs.chunks(PAIRS).map(move |pairs| [&[HASHES, step], pairs.as_flattened()].concat())
}

pub(super) fn verdict(Verdict { subject, usual, odd }: &Verdict) -> Vec<u64> {
    let ranks = usual.iter().chain(odd).map(|&rank| rank as u64);
    [VERDICT, subject.step, subject.label, usual.len() as u64].into_iter().chain(ranks).collect()
}

pub(super) fn read(words: &[u64]) -> Option<Memo<'_>> {
    match *words {
        [HASHES, step, ref pairs @ ..] => Some(Memo::Hashes(step, pairs.as_chunks().0)),
        [VERDICT, step, label, usual, ref ranks @ ..] => {
            let (usual, odd) = ranks.split_at_checked(usual as usize)?;
            usual.first().and(odd.first())?;
            let [usual, odd] = [usual, odd].map(|it| it.iter().map(|&it| it as usize).collect());
            Some(Memo::Verdict(Verdict { subject: Subject { step, label }, usual, odd }))
        }
        _ => None,
    }
}
