//! Sums that cross the network in a codec's form.
//!
//! A host sums its ranks' values exactly, and sends each *slice* straight to the host that owns it.
//! The owner adds them to its own in host order. In an all-reduce it then encodes the total, and all hosts,
//! the owner too, decode those bytes. So a value is rounded twice at most, where a ring would round it
//! at every hop. Whoever rounds keeps the difference in its residual.

use std::ops::Range;

use super::batch::pipeline;
use super::codec::{Codec, VALUE_BYTES};
use super::emitter::Emitter;
use super::pairwise::shifts;
use super::reduce_scatter::hand_out;
use super::step::{Span, Step};
use super::team::{deliver, load};
use super::topology::Nodes;
use super::tuning::{COMPRESSED_SLOTS, COMPRESSED_WORK, compressed_slice};
use crate::collective::Parts;
use crate::cut::{Cut, within};
use crate::reduce::BLOCK;

/// Who owns which bytes. A segment is the same stretch of every part.
#[derive(Clone, Copy)]
enum Owners<'a> {
    /// In an all-reduce, each host has a part.
    Hosts(Cut),
    Ranks(Parts<'a>),
}

#[derive(Clone, Copy)]
struct Layout<'a> {
    codec: &'static dyn Codec,
    nodes: Nodes<'a>,
    owners: Owners<'a>,
    /// The bytes of an element, and of the elements in a whole slice.
    size: usize,
    slice: usize,
    segments: usize,
    /// The room for a host's encoded slices.
    slot: usize,
}

pub(super) fn all_reduce(e: &mut Emitter, codec: &'static dyn Codec, len: usize) {
    let cut = Cut::new(0..len, e.nodes.count, BLOCK * e.elements.size);
    let layout = Layout::new(e, codec, Owners::Hosts(cut), cut.share(0).len(), 1);
    let me = e.node;
    pipeline(e, layout.segments, 2, |e, round| match round {
        0 => layout.scatter(e),
        1 => {
            layout.sum_own(e);
            layout.encode(e, me);
            for (to, from) in shifts(me, e.nodes.count) {
                e.send(to, layout.outgoing(e, me));
                e.receive(from, layout.outgoing(e, from));
            }
        }
        _ => {
            for host in 0..e.nodes.count {
                let result = layout.spans(e.segment, host).next().expect("a host has a part");
                let sums = e.sums_of(result, layout.sums(e, e.segment, host).start);
                if e.leads() {
                    e.step(Step::Decode { codec, from: layout.outgoing(e, host), into: sums });
                }
                e.finish(sums, result);
                deliver(e, |segment| layout.spans(segment, host));
            }
        }
    });
}

pub(super) fn reduce_scatter<'a>(e: &mut Emitter<'a>, codec: &'static dyn Codec, parts: Parts<'a>) {
    let (largest, widest) = (parts.largest(e.nodes.ranks), e.nodes.widest());
    let layout = Layout::new(e, codec, Owners::Ranks(parts), largest, widest);
    let own_len = parts.range(e.rank).len();
    let output = |segment| Span::output(layout.slice(0..own_len, segment));
    pipeline(e, layout.segments, 1, |e, round| {
        if round == 0 {
            return layout.scatter(e);
        }
        let sums = layout.sum_own(e);
        let results = if e.growth == 1 { sums } else { decoded(sums.len / e.growth) };
        e.finish(sums, results);
        let segment = e.segment;
        hand_out(e, results, |rank| layout.slice(parts.range(rank), segment).len(), output);
    });
}

/// Room for values that have just been decoded.
fn decoded(len: usize) -> Span {
    Span::scratch(COMPRESSED_WORK[1], len)
}

impl<'a> Layout<'a> {
    /// A host has up to `parts` parts, of up to `largest` bytes.
    fn new(
        e: &Emitter<'a>,
        codec: &'static dyn Codec,
        owners: Owners<'a>,
        largest: usize,
        parts: usize,
    ) -> Self {
        let (nodes, size) = (e.nodes, e.elements.size);
        let values = compressed_slice(e.piece * e.growth, nodes.count * parts);
        let (slice, slot) = (values * size, codec.encoded_len(values) * parts);
        Self { codec, nodes, owners, size, slice, segments: largest.div_ceil(slice).max(1), slot }
    }

    fn slice(&self, part: Range<usize>, segment: usize) -> Range<usize> {
        within(part, &(segment * self.slice..(segment + 1) * self.slice))
    }

    /// What this rank gives to the slices that `host` owns.
    fn spans(&self, segment: usize, host: usize) -> impl Iterator<Item = Span> + use<'a> {
        let this = *self;
        let parts = if matches!(self.owners, Owners::Hosts(_)) { 1 } else { usize::MAX };
        self.nodes.members(host..host + 1).take(parts).map(move |rank| match this.owners {
            Owners::Hosts(cut) => Span::output(this.slice(cut.share(host), segment)),
            Owners::Ranks(parts) => Span::input(this.slice(parts.range(rank), segment)),
        })
    }

    /// Where those slices are summed. It is used within a turn, so all batches share it.
    fn sums(&self, e: &Emitter, segment: usize, host: usize) -> Span {
        e.room(COMPRESSED_WORK[0], self.spans(segment, host).map(|span| span.len).sum())
    }

    fn encoded_len(&self, span: Span) -> usize {
        self.codec.encoded_len(span.len / self.size)
    }

    /// The bank's slot with this number, as far as the slices of `host` fill it.
    fn slot(&self, e: &Emitter, number: usize, host: usize) -> Span {
        let len = self.spans(e.segment, host).map(|span| self.encoded_len(span)).sum();
        Span::scratch(e.bank + COMPRESSED_SLOTS + number * self.slot, len)
    }

    /// The encoded slices of `host`: first this host's contribution to them, and later their total.
    fn outgoing(&self, e: &Emitter, host: usize) -> Span {
        self.slot(e, host, host)
    }

    /// What `host` contributes to this host's slices.
    fn incoming(&self, e: &Emitter, host: usize) -> Span {
        self.slot(e, self.nodes.count + host, e.node)
    }

    fn load(&self, e: &mut Emitter<'a>, host: usize) {
        load(e, |e, segment| (self.spans(segment, host), self.sums(e, segment, host)));
    }

    /// Starts this host's contributions on their way to the owners.
    fn scatter(&self, e: &mut Emitter<'a>) {
        for (to, from) in shifts(e.node, self.nodes.count) {
            self.load(e, to);
            self.encode(e, to);
            e.send(to, self.outgoing(e, to));
            e.receive(from, self.incoming(e, from));
        }
    }

    /// The leader encodes the sums of the slices of `host`, and keeps what that leaves out.
    fn encode(&self, e: &mut Emitter, host: usize) {
        let (codec, leads) = (self.codec, e.leads());
        let (mut sums, mut slot) = (self.sums(e, e.segment, host), self.outgoing(e, host));
        for span in self.spans(e.segment, host).filter(|_| leads) {
            let exact = sums.split_off_front(span.len * e.growth);
            let encoded = slot.split_off_front(self.encoded_len(span));
            e.step(Step::Encode { codec, from: exact, into: encoded });
            if let Some(residual) = e.residual_of(span) {
                e.step(Step::Decode { codec, from: encoded, into: residual });
                e.step(Step::KeepResidual { from: exact, into: residual });
            }
        }
    }

    /// Sums all hosts' contributions to this one's slices.
    fn sum_own(&self, e: &mut Emitter<'a>) -> Span {
        let (me, leads) = (e.node, e.leads());
        self.load(e, me);
        let sums = self.sums(e, e.segment, me);
        for host in (0..self.nodes.count).filter(|&host| host != me && leads) {
            let (mut slot, mut values) = (self.incoming(e, host), decoded(sums.len));
            for span in self.spans(e.segment, me) {
                let from = slot.split_off_front(self.encoded_len(span));
                let into = values.split_off_front(span.len / self.size * VALUE_BYTES);
                e.step(Step::Decode { codec: self.codec, from, into });
            }
            e.reduce(decoded(sums.len), sums);
        }
        sums
    }
}
