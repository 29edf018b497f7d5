//! The signature of an operation, which travels with its first bytes.

use std::fmt;

use rankwise_devices::DType;

use crate::kind::{Flow, Kind};
use crate::{Compression, ReduceOp};

// The second word is `root << 32 | form << 24 | reduce op << 16 | dtype << 8 | kind`.
const UNEVEN: u64 = 1 << 24;
const COALESCED: u64 = 2 << 24;
const HAS_PURPOSE: u64 = 4 << 24;
const OF_BYTES: u64 = 8 << 24;
const OF_STRING: u64 = 16 << 24;
/// Where two bits number the compression, from 1.
const COMPRESSION_SHIFT: u32 = 29;
const ON_DEVICE: u64 = 1 << 31;
/// Bytes are never on a device, so the pair is free.
const CAPTURED: u64 = ON_DEVICE | OF_BYTES;
const ANY_SOURCE: u64 = u32::MAX as u64;

/// The name of the call that a collective is made for, in 96 bits: 20 digits of base 27.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Purpose(u128);

impl Purpose {
    const LETTERS: &[u8; 27] = b"_abcdefghijklmnopqrstuvwxyz";
    const MAX_LEN: usize = 20;

    pub(crate) fn new(name: &str) -> Self {
        let digit = |byte: u8| Self::LETTERS.iter().position(|it| it.eq_ignore_ascii_case(&byte));
        let digits = name.bytes().take(Self::MAX_LEN).map(|byte| digit(byte).unwrap_or(0));
        Self(digits.rev().fold(0, |number, digit| number * 27 + digit as u128))
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rests = std::iter::successors(Some(self.0), |rest| Some(rest / 27));
        rests
            .take_while(|&rest| rest > 0)
            .try_for_each(|rest| write!(f, "{}", char::from(Self::LETTERS[(rest % 27) as usize])))
    }
}

/// One call of an operation: what every rank of a collective must agree on.
///
/// It prints as the call was written, such as `all_reduce(sum, f32 x 1024)`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call(
    /// Sequence number, description, element count, and a digest of the rest.
    pub(crate) [u64; 4],
);

impl Call {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self([0, kind as u64, 0, 0])
    }

    #[inline]
    fn with(mut self, word: usize, bits: u64) -> Self {
        self.0[word] ^= bits;
        self
    }

    #[inline]
    pub(crate) fn numbered(self, sequence: u64) -> Self {
        self.with(0, sequence)
    }

    #[inline]
    pub(crate) fn of(self, dtype: DType, count: usize) -> Self {
        self.with(1, u64::from(dtype.code()) << 8).with(2, count as u64)
    }

    #[inline]
    pub(crate) fn reducing(self, op: ReduceOp) -> Self {
        self.with(1, u64::from(op.code()) << 16).with(3, op.scale().map_or(0, f64::to_bits))
    }

    #[inline]
    pub(crate) fn rooted(self, root: usize) -> Self {
        self.with(1, (root as u64) << 32)
    }

    #[inline]
    pub(crate) fn compressed(self, compression: Option<Compression>) -> Self {
        self.with(1, compression.map_or(0, |it| it as u64 + 1) << COMPRESSION_SHIFT)
    }

    fn compression(&self) -> Option<Compression> {
        let number = (self.0[1] >> COMPRESSION_SHIFT & 3) as usize;
        Compression::ALL.get(number.checked_sub(1)?).copied()
    }

    /// The dtype of the weights takes the place of a root.
    #[inline]
    pub(crate) fn updating(self, weights: DType) -> Self {
        self.rooted(weights.code().into())
    }

    #[inline]
    pub(crate) fn addressed(self, peer: Option<usize>, tag: u64) -> Self {
        self.with(1, peer.map_or(ANY_SOURCE, |peer| peer as u64) << 32).with(3, tag)
    }

    pub(crate) fn listing(self, values: impl IntoIterator<Item = usize>) -> Self {
        self.with(3, digest(values.into_iter().map(|value| value as u64)))
    }

    /// Marks the uneven form. Without counts, the ranks' counts need not be the same.
    pub(crate) fn uneven(self, counts: &[usize]) -> Self {
        self.with(1, UNEVEN).listing(counts.iter().copied())
    }

    pub(crate) fn coalesced(self, lengths: impl IntoIterator<Item = usize>) -> Self {
        self.with(1, COALESCED).listing(lengths)
    }

    /// Marks a call on bytes or a string, whose length only its sender knows.
    pub(crate) fn of_unknown_length(self, is_string: bool) -> Self {
        self.with(1, if is_string { OF_STRING } else { OF_BYTES })
    }

    /// Marks a call on a device's buffers, whose data takes another way than the host's.
    pub(crate) fn on_device(self) -> Self {
        self.with(1, ON_DEVICE)
    }

    /// Marks a call on a device that goes into a CUDA graph, and so does not run yet.
    pub(crate) fn captured(self) -> Self {
        self.with(1, CAPTURED)
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.0[1] & CAPTURED == CAPTURED
    }

    /// The purpose takes the place of the root and the digest, and a digest of all that of the count.
    #[cold]
    pub(crate) fn made_for(self, Purpose(name): Purpose) -> Self {
        if self.was_refused() {
            return self;
        }
        let [sequence, description, count, rest] = self.0;
        let marked = u64::from(description as u32) | HAS_PURPOSE | ((name >> 64) as u64) << 32;
        Self([sequence, marked, digest([description, count, rest]), name as u64])
    }

    fn purpose(&self) -> Option<Purpose> {
        let name = u128::from(self.0[1] >> 32) << 64 | u128::from(self.0[3]);
        (self.0[1] & HAS_PURPOSE != 0).then_some(Purpose(name))
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.0[1] & ON_DEVICE != 0
    }

    /// The number of the collective in its group, from 1. A send or a receive has the number of the
    /// last collective before it.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.0[0]
    }

    pub(crate) fn dtype(&self) -> Option<DType> {
        DType::from_code((self.0[1] >> 8) as u8)
    }

    fn kind(&self) -> Kind {
        Kind::from_code(self.0[1] as u8).unwrap_or(Kind::Refused)
    }

    pub(crate) fn name(&self) -> &'static str {
        self.kind().name()
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.kind() == Kind::Refused
    }

    pub(crate) fn has_update(&self) -> bool {
        self.kind() == Kind::AllReduceUpdate
    }

    /// The other end of a message, or a number beyond any group if that is any rank.
    #[inline]
    pub(crate) fn peer(&self) -> usize {
        (self.0[1] >> 32) as usize
    }

    pub(crate) fn has_root(&self) -> bool {
        self.kind().shape().flow != Flow::All
    }

    pub(crate) fn is_collective(&self) -> bool {
        !matches!(self.kind(), Kind::Send | Kind::Recv)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(purpose) = self.purpose() {
            return write!(f, "{purpose}()");
        } else if self.is_captured() {
            return write!(f, "{} in a CUDA graph", self.with(1, CAPTURED));
        } else if self.is_on_device() {
            return write!(f, "{} on a device", self.with(1, ON_DEVICE));
        }
        let [_, description, count, digest] = self.0;
        let (kind, name, shape) = (self.kind(), self.name(), self.kind().shape());
        let (form, root) =
            (description & (UNEVEN | COALESCED | OF_BYTES | OF_STRING), description >> 32);
        let short_digest = (digest ^ digest >> 32) as u32;
        match kind {
            Kind::SetUp | Kind::Refused => return f.write_str(name),
            Kind::Barrier | Kind::Split => return write!(f, "{name}()"),
            Kind::Subgroup => return write!(f, "{name}({count} ranks, digest {short_digest:08x})"),
            _ => {}
        }
        let suffix = match form {
            UNEVEN => "_uneven",
            COALESCED => "_coalesced",
            OF_BYTES => "_bytes",
            OF_STRING => "_string",
            _ => "",
        };
        write!(f, "{name}{suffix}(")?;
        if matches!(form, OF_BYTES | OF_STRING) {
            return if shape.flow == Flow::All {
                f.write_str(")")
            } else {
                write!(f, "root {root})")
            };
        } else if shape.reduces {
            let scaled = ReduceOp::ScaledSum(f64::from_bits(digest));
            match (description >> 16) as u8 {
                code if code == scaled.code() && form == 0 => write!(f, "{scaled}, ")?,
                code => write!(f, "{}, ", ReduceOp::name_of(code))?,
            }
        }
        match self.dtype() {
            Some(dtype) if (kind, form) == (Kind::AllToAll, UNEVEN) => {
                return write!(f, "{dtype})");
            }
            Some(dtype) => write!(f, "{dtype} x {count}")?,
            None => write!(f, "unknown x {count}")?,
        }
        match kind {
            _ if shape.flow != Flow::All => write!(f, ", root {root}")?,
            Kind::AllReduceUpdate => match DType::from_code(root as u8) {
                Some(weights) => write!(f, ", weights {weights}")?,
                None => f.write_str(", unknown weights")?,
            },
            Kind::Send => write!(f, ", to {root}, tag {digest}")?,
            Kind::Recv if root == ANY_SOURCE => write!(f, ", from any, tag {digest}")?,
            Kind::Recv => write!(f, ", from {root}, tag {digest}")?,
            _ => {}
        }
        if let Some(compression) = self.compression() {
            write!(f, ", compressed to {compression}")?;
        }
        if form != 0 {
            write!(f, ", digest of lengths {short_digest:08x}")?;
        }
        f.write_str(")")
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} {self}", self.sequence())
    }
}

/// A hash that is the same in every process and release.
pub(crate) fn digest(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0x72_616e_6b77_6973, |state: u64, value| {
        let mixed = (state ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_print_as_they_were_written() {
        let of = |kind| Call::new(kind).of(DType::F32, 8);
        let cases = [
            (of(Kind::AllReduce).reducing(ReduceOp::Sum), "all_reduce(sum, f32 x 8)"),
            (
                of(Kind::Reduce).reducing(ReduceOp::ScaledSum(0.5)).rooted(3),
                "reduce(sum scaled by 0.5, f32 x 8, root 3)",
            ),
            (of(Kind::Recv).addressed(None, 7), "recv(f32 x 8, from any, tag 7)"),
            (of(Kind::AllToAll).uneven(&[]), "all_to_all_uneven(f32)"),
            (of(Kind::AllGather).on_device(), "all_gather(f32 x 8) on a device"),
            (
                of(Kind::AllReduce).compressed(Some(Compression::Int4)),
                "all_reduce(sum, f32 x 8, compressed to int4)",
            ),
            (Call::new(Kind::Barrier), "barrier()"),
            (Call::new(Kind::Gather).rooted(2).of_unknown_length(true), "gather_string(root 2)"),
        ];
        for (call, text) in cases {
            assert_eq!(call.to_string(), text);
        }
        let uneven = |counts| of(Kind::AllGather).uneven(counts).to_string();
        assert_ne!(uneven(&[3, 5]), uneven(&[5, 3]));
    }

    #[test]
    fn a_purpose_is_printed_in_place_of_the_call_and_hides_no_difference() {
        let made = |name, count, root| {
            let call = Call::new(Kind::Broadcast).of(DType::U8, count).rooted(root);
            call.made_for(Purpose::new(name)).numbered(7)
        };
        let too_long = "z".repeat(21);
        for (name, shown) in [
            ("save_checkpoint", "save_checkpoint"),
            ("Save \"it\" now", "save__it__now"),
            (&too_long, &too_long[..20]),
        ] {
            assert_eq!(format!("{:?}", made(name, 1, 3)), format!("#7 {shown}()"));
        }
        for other in [made("b", 1, 0), made("a", 2, 0), made("a", 1, 1)] {
            assert_ne!(made("a", 1, 0), other);
        }
    }
}
