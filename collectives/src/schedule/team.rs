//! The phases within a host: summing a batch to its leaders, and copying it back from them.
//!
//! Members meet in pairs, then the pairs meet, and so on, as in a binomial tree. That fixes the
//! brackets of every sum. Which member holds a subtree's sum depends on the segment, so that the
//! last holder is its leader. A full batch thus makes a reduce-scatter by recursive halving, and
//! backwards an all-gather by recursive doubling, in which all members work at once.

use std::array;

use super::emitter::Emitter;
use super::step::{Space, Span, Step};
use super::topology::Team;
use super::tree::Tree;
use super::tuning::{MAX_LEADERS, SPARE_SLOT, TEAM_PIECE_BYTES};

/// Something for each segment of a batch.
type Each<T> = [Option<T>; MAX_LEADERS];

/// Sums the team's contributions to each segment of the batch, on its leader.
///
/// `operands` gives a segment's contribution, and where its sums lie back to back. Other ranks
/// overwrite their sums too, if those are in the output.
pub(super) fn load<'a, I: IntoIterator<Item = Span>>(
    e: &mut Emitter<'a>,
    operands: impl Fn(&Emitter<'a>, usize) -> (I, Span),
) {
    let (team, first) = (e.team, e.batch.start);
    if team.size() == 1 {
        let (spans, sums) = operands(e, first);
        return begin(e, &mut Spans::new(spans), sums);
    }
    let len = (e.piece * e.growth).min(TEAM_PIECE_BYTES);
    let spare = |index: usize, len| Span::scratch(SPARE_SLOT + index * TEAM_PIECE_BYTES, len);
    let mut rest = each(e, |segment| {
        let (spans, sums) = operands(e, segment);
        (Spans::new(spans), sums.pieces(len))
    });
    loop {
        let pieces: Each<Span> = array::from_fn(|index| {
            let (spans, sums) = rest[index].as_mut()?;
            let mut piece = sums.next()?;
            // The bank is for the segment that this rank leads.
            if piece.space == Space::Scratch && team.leader(first + index) != team.me {
                piece = spare(1 + index, piece.len);
            }
            begin(e, spans, piece);
            Some(piece)
        });
        if pieces.iter().all(Option::is_none) {
            return;
        }
        for level in 0..Tree::Binomial.fanout(team.size()) {
            for (to, from) in meetings(team, first, &pieces, level, Role::Child) {
                e.always(Step::Send { to, from });
            }
            for (child, into) in meetings(team, first, &pieces, level, Role::Parent) {
                let slot = spare(0, into.len);
                e.always(Step::Receive { from: child, into: slot });
                e.always(Step::Reduce { from: slot, into });
            }
        }
    }
}

/// Copies the `spans` of each segment of the batch from its leader to the rest of the team, but
/// for a root, which is where they came from.
pub(super) fn deliver<I: IntoIterator<Item = Span>>(e: &mut Emitter, spans: impl Fn(usize) -> I) {
    let (team, first, root, len) = (e.team, e.batch.start, e.nodes.root, e.piece);
    if team.size() == 1 {
        return;
    }
    let mut rest = each(e, |segment| Spans::new(spans(segment)));
    loop {
        let pieces: Each<Span> = array::from_fn(|index| rest[index].as_mut()?.take(len));
        if pieces.iter().all(Option::is_none) {
            return;
        }
        for level in (0..Tree::Binomial.fanout(team.size())).rev() {
            if root != Some(e.rank) {
                for (from, into) in meetings(team, first, &pieces, level, Role::Child) {
                    e.always(Step::Receive { from, into });
                }
            }
            for (to, from) in meetings(team, first, &pieces, level, Role::Parent) {
                if root != Some(to) {
                    e.always(Step::Send { to, from });
                }
            }
        }
    }
}

fn each<T>(e: &Emitter, make: impl Fn(usize) -> T) -> Each<T> {
    array::from_fn(|index| e.batch.clone().nth(index).map(&make))
}

/// Fills `sums` with this rank's next contributions.
fn begin(e: &mut Emitter, spans: &mut Spans<impl Iterator<Item = Span>>, mut sums: Span) {
    while sums.len > 0
        && let Some(from) = spans.take(sums.len / e.growth)
    {
        e.begin(from, sums.split_off_front(from.len * e.growth));
    }
}

/// Spans that are read as one stream.
struct Spans<I> {
    current: Span,
    later: I,
}

impl<I: Iterator<Item = Span>> Spans<I> {
    fn new(spans: impl IntoIterator<IntoIter = I>) -> Self {
        Self { current: Span::input(0..0), later: spans.into_iter() }
    }

    /// The next adjacent bytes, up to `limit`.
    fn take(&mut self, limit: usize) -> Option<Span> {
        while self.current.len == 0 {
            self.current = self.later.next()?;
        }
        Some(self.current.split_off_front(limit.min(self.current.len)))
    }
}

/// Of two members that meet, the parent is the one that holds both of their subtrees.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Parent,
    Child,
}

/// The pieces for which this member has `role` where subtrees of `1 << level` members meet, each
/// with the rank that it meets. `first` is the batch's first segment.
fn meetings(
    team: Team,
    first: usize,
    pieces: &Each<Span>,
    level: usize,
    role: Role,
) -> impl Iterator<Item = (usize, Span)> {
    let ours = team.me >> level << level;
    let theirs = ours ^ (1 << level);
    pieces.iter().zip(first..).filter_map(move |(piece, segment)| {
        let piece = piece.filter(|_| theirs < team.size())?;
        let holder = |start, level| holder(team, segment, start, level);
        let is_parent = holder(ours.min(theirs), level + 1) == team.me;
        let takes_part = holder(ours, level) == team.me && is_parent == (role == Role::Parent);
        takes_part.then(|| (team.rank(holder(theirs, level)), piece))
    })
}

/// Who holds `segment` for the `1 << level` members from `start` on: the one whose number ends in
/// the same bits as the leader's, as far as the team has such a member.
fn holder(team: Team, segment: usize, start: usize, level: usize) -> usize {
    let leader = team.leader(segment);
    (0..level).rev().fold(start, |member, bit| {
        let next = member + (leader & (1 << bit));
        if next < team.size() { next } else { member }
    })
}
