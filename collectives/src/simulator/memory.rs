//! The ranks' buffers, filled with values that remember how they were computed.

use std::collections::HashMap;
use std::ops::Range;

use super::operation::{Buffers, Plan};
use super::outcome::Failure;
use super::simulation::Simulation;
use crate::kind::Kind;
use crate::schedule::codec::VALUE_BYTES;
use crate::schedule::{Depth, Elements, Space, Span, Step};

/// Stands for one element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Value {
    /// Right only if every contribution was added once, and the total finished once.
    sum: u32,
    /// Equal only for sums with the same brackets, as a float's bits would be.
    rounding: u32,
    /// 0 for a whole element. A decoded one takes the places of several, numbered from 1.
    part: u8,
}

impl Value {
    const UNSET: Self = Self { sum: 0, rounding: 0, part: 0 };

    fn own(rank: usize, element: usize) -> Self {
        let bits = mix(mix(rank as u64) ^ element as u64);
        Self { sum: bits as u32, rounding: (bits >> 32) as u32, part: 0 }
    }

    fn add(self, other: Self) -> Self {
        let rounding = mix(u64::from(self.rounding) + u64::from(other.rounding)) as u32;
        Self { sum: self.sum.wrapping_add(other.sum), rounding, ..self }
    }

    /// The `growth` parts of this value in `f32`.
    fn decode(self, growth: usize) -> impl Iterator<Item = Self> {
        (1..=growth as u8).map(move |part| Self { part, ..self })
    }

    fn finish(self) -> Self {
        Self { sum: mix(self.sum.into()) as u32, ..self }
    }

    fn fold(values: impl Iterator<Item = Self>) -> Self {
        values.reduce(Self::add).unwrap_or(Self::UNSET).finish()
    }
}

/// Scrambles bits, one to one.
pub(super) fn mix(bits: u64) -> u64 {
    (0..3).fold(bits, |bits, _| {
        (bits ^ bits >> 29).wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93)
    })
}

/// Checks what can be seen from a step alone.
pub(super) fn check_step(
    step: &Step,
    buffers: &Buffers,
    simulation: &Simulation,
    depth: Depth,
) -> Result<(), &'static str> {
    let element_size = simulation.element_size;
    let (reads, writes) = (step.reads(), step.writes());
    for span in reads.iter().chain(&writes) {
        let limit = match span.space {
            Space::Input => buffers.input_len,
            Space::Output => buffers.output_len,
            Space::Scratch => depth.scratch_bytes(),
            Space::Residual => {
                buffers.input_len.max(buffers.output_len) / element_size * VALUE_BYTES
            }
        };
        if span.range().end > limit {
            return Err("it runs past the end of its buffer");
        }
        let may_be_encoded = simulation.compression.is_some() && span.space == Space::Scratch;
        if !may_be_encoded && !(span.start | span.len).is_multiple_of(element_size) {
            return Err("it splits an element");
        }
    }
    match (*step, writes.map(|span| span.space)) {
        (_, Some(Space::Input)) => Err("it writes the input"),
        (_, Some(Space::Output)) if buffers.output_is_read_only => {
            Err("it writes a buffer that must stay as it is")
        }
        (
            Step::Copy { from, into }
            | Step::Reduce { from, into }
            | Step::TakeResidual { from, into }
            | Step::KeepResidual { from, into }
            | Step::Fold { first: from, into, .. },
            _,
        ) if from.len != into.len => Err("its spans differ in length"),
        (
            Step::Encode { codec, from: values, into: encoded }
            | Step::Decode { codec, from: encoded, into: values },
            _,
        ) if encoded.len != codec.encoded_len(values.len / VALUE_BYTES) => {
            Err("its encoded span has not the codec's length")
        }
        (Step::Fold { first, .. }, _) if first.space != Space::Scratch => {
            Err("it folds outside scratch")
        }
        _ if reads.zip(writes).is_some_and(|(from, into)| from.overlaps(&into)) => {
            Err("its spans overlap")
        }
        _ => Ok(()),
    }
}

/// Elements in a page of scratch, of which only those that are used exist.
const PAGE: usize = 32;

/// One rank's buffers. The input needs no storage, since it never changes.
pub(super) struct Memory {
    rank: usize,
    element_size: usize,
    growth: usize,
    output: Vec<Value>,
    scratch: HashMap<usize, [Value; PAGE]>,
}

impl Memory {
    pub(super) fn new(rank: usize, buffers: &Buffers, elements: Elements) -> Result<Self, Failure> {
        let (element_size, growth) = (elements.size, elements.growth());
        let (len, mut output) = (buffers.output_len / element_size, Vec::new());
        let too_long = |_| Failure::Invalid(format!("no memory to check {len} elements a rank"));
        output.try_reserve_exact(len).map_err(too_long)?;
        output.extend((0..len).map(
            |element| match buffers.given.contains(&(element * element_size)) {
                true => Value::own(rank, element),
                false => Value::UNSET,
            },
        ));
        Ok(Self { rank, element_size, growth, output, scratch: HashMap::new() })
    }

    /// Carries out a step other than a transfer.
    pub(super) fn compute(&mut self, step: &Step) -> Result<(), &'static str> {
        let (into, values): (Span, Vec<Value>) = match *step {
            Step::Copy { from, into } => (into, self.read(from)?),
            Step::Reduce { from, into } => {
                let (ours, theirs) = (self.read(into)?, self.read(from)?);
                if self.growth > 1 {
                    self.encode(&ours).and(self.encode(&theirs))?;
                }
                (into, ours.into_iter().zip(theirs).map(|(a, b)| a.add(b)).collect())
            }
            Step::Fold { first, count, into } => {
                let all = self.read(Span { len: first.len * count, ..first })?;
                let len = first.len / self.element_size;
                let fold = |start| Value::fold(all[start..].iter().copied().step_by(len));
                (into, (0..len).map(fold).collect())
            }
            Step::Decode { from, into, .. } if from.space != Space::Scratch => {
                (into, self.read(from)?.iter().flat_map(|it| it.decode(self.growth)).collect())
            }
            Step::Decode { .. } => return Err("it decodes what may have been rounded"),
            Step::Encode { from, into, .. } => (into, self.encode(&self.read(from)?)?),
            Step::Finish(span) => (span, self.read(span)?.into_iter().map(Value::finish).collect()),
            Step::TakeResidual { .. } | Step::KeepResidual { .. } => {
                return Err("an exact sum has no residual");
            }
            Step::Send { .. } | Step::Receive { .. } => return Ok(()),
        };
        self.write(into, &values);
        Ok(())
    }

    pub(super) fn read(&self, span: Span) -> Result<Vec<Value>, &'static str> {
        let elements = self.elements(span.range());
        let values: Vec<Value> = match span.space {
            Space::Input => elements.map(|element| Value::own(self.rank, element)).collect(),
            Space::Output => self.output[elements].to_vec(),
            Space::Residual => return Err("an exact sum has no residual"),
            Space::Scratch => pages(elements)
                .flat_map(|(page, within)| {
                    &self.scratch.get(&page).unwrap_or(&[Value::UNSET; PAGE])[within]
                })
                .copied()
                .collect(),
        };
        if values.contains(&Value::UNSET) {
            Err("it reads what was never written")
        } else {
            Ok(values)
        }
    }

    pub(super) fn write(&mut self, span: Span, mut values: &[Value]) {
        let elements = self.elements(span.range());
        if span.space == Space::Output {
            return self.output[elements].copy_from_slice(values);
        }
        for (page, within) in pages(elements) {
            let here;
            (here, values) = values.split_at(within.len());
            self.scratch.entry(page).or_insert([Value::UNSET; PAGE])[within].copy_from_slice(here);
        }
    }

    fn elements(&self, bytes: Range<usize>) -> Range<usize> {
        bytes.start / self.element_size..bytes.end / self.element_size
    }

    fn encode(&self, decoded: &[Value]) -> Result<Vec<Value>, &'static str> {
        let whole = |parts: &[Value]| {
            let whole = Value { part: 0, ..parts[0] };
            let is_decoded = whole.decode(self.growth).eq(parts.iter().copied());
            is_decoded.then_some(whole).ok_or("it needs wide sums")
        };
        decoded.chunks(self.growth).map(whole).collect()
    }
}

/// The pages that `elements` touch, and the range within each.
fn pages(elements: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (elements.start / PAGE..elements.end.div_ceil(PAGE)).map(move |page| {
        let first = page * PAGE;
        (page, elements.start.saturating_sub(first)..(elements.end - first).min(PAGE))
    })
}

/// A hash of all outputs, with the brackets of their sums.
pub(super) fn digest(memories: &[Memory]) -> u64 {
    let values = memories.iter().flat_map(|memory| &memory.output);
    values.fold(0, |hash, it| mix(hash ^ (u64::from(it.sum) << 32 | u64::from(it.rounding))))
}

/// Compares every output with a serial reference. With `in_rank_order`, a reduction must also have
/// the rounding of a left fold.
pub(super) fn check_outputs(
    plan: &Plan,
    memories: &[Memory],
    in_rank_order: bool,
) -> Result<(), Failure> {
    let shared = plan.collective(0).kind == Kind::AllReduce;
    let mut sums = HashMap::new();
    for (rank, memory) in memories.iter().enumerate() {
        for origin in plan.origins(rank) {
            let sources = origin.start / memory.element_size..;
            for (element, source) in memory.elements(origin.output).zip(sources) {
                let actual = memory.output[element];
                let fold = || Value::fold((0..plan.ranks).map(|rank| Value::own(rank, source)));
                let expected = match origin.rank {
                    Some(owner) => Value::own(owner, source),
                    None => *sums.entry(source).or_insert_with(fold),
                };
                let problem = if (actual.sum, actual.part) != (expected.sum, expected.part) {
                    "the value is wrong"
                } else if in_rank_order && actual != expected {
                    "it was not summed in rank order"
                } else if shared && actual != memories[0].output[element] {
                    "it was summed in another order than on rank 0"
                } else {
                    continue;
                };
                return Err(Failure::WrongResult { rank, element, problem });
            }
        }
    }
    Ok(())
}
