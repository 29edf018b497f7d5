//! Everything that a watch condition asks of a tensor, from one pass over it.
//!
//! Elements are widened to `f64` a block at a time. All further loops run over that block while it
//! is in the first cache, in independent lanes, which is what lets them be vectorised.

use rankwise_devices::simd::widest;
use rankwise_devices::{DType, Element, ElementVisitor, Error, Result, TensorRef, bf16, f16};

use super::non_finite::NonFinite;
use super::pieces::side_by_side;

const BLOCK: usize = 1024;
const LANES: usize = 8;
const PIECE_LEN: usize = 1 << 20;

/// What to find out besides the usual.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extras {
    /// Closed intervals, whose elements are counted.
    pub ranges: Vec<(f64, f64)>,
    /// Relative and absolute tolerances, within which all elements may have stayed.
    pub tolerances: Vec<(f64, f64)>,
}

/// What a tensor holds. The measures, from `min` on, are over the finite elements, and are NaN if
/// there are none.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// How many elements it has.
    pub count: u64,
    /// How many are NaN.
    pub nan: u64,
    /// How many are `-inf`.
    pub negative_infinite: u64,
    /// How many are `+inf`.
    pub positive_infinite: u64,
    /// How many are finite and below 0.
    pub negative: u64,
    /// How many are 0.
    pub zero: u64,
    /// How many are finite and above 0.
    pub positive: u64,
    /// The least.
    pub min: f64,
    /// The greatest.
    pub max: f64,
    /// The mean.
    pub mean: f64,
    /// The mean absolute value.
    pub abs_mean: f64,
    /// The sum of the squared distances from the mean.
    spread: f64,
    ranges: Vec<((f64, f64), u64)>,
    change: Option<Change>,
}

#[derive(Clone, Debug, Default)]
struct Change {
    distance: f64,
    former_size: f64,
    /// How many elements have moved by more than each tolerance.
    moved: Vec<((f64, f64), u64)>,
}

impl Statistics {
    /// Those of a tensor on any device.
    ///
    /// # Errors
    /// If it can't be read.
    pub fn of(tensor: TensorRef<'_>) -> Result<Self> {
        Self::gather(tensor, None, &Extras::default())
    }

    pub(crate) fn gather(
        tensor: TensorRef<'_>,
        previous: Option<TensorRef<'_>>,
        extras: &Extras,
    ) -> Result<Self> {
        let previous = previous.filter(|previous| previous.shape() == tensor.shape());
        let counters = |keys: &[(f64, f64)]| Vec::from_iter(keys.iter().map(|&key| (key, 0)));
        let mut all = Self {
            min: f64::NAN,
            max: f64::NAN,
            ranges: counters(&extras.ranges),
            change: previous
                .map(|_| Change { moved: counters(&extras.tolerances), ..Change::default() }),
            ..Self::default()
        };
        let (mut block, mut former) = ([0.0; BLOCK], [0.0; BLOCK]);
        let tensors = Vec::from_iter([tensor].into_iter().chain(previous));
        side_by_side::<Error>(&tensors, PIECE_LEN, &mut |pieces| {
            widest(
                #[inline(always)]
                || {
                    let len = pieces[0].layout().len();
                    for start in (0..len).step_by(BLOCK) {
                        let block = &mut block[..BLOCK.min(len - start)];
                        widen(&pieces[0], start, block)?;
                        if let Some(change) = &mut all.change {
                            widen(&pieces[1], start, &mut former[..block.len()])?;
                            change.add(block, &mut former[..block.len()]);
                        }
                        all.add(block);
                    }
                    Ok(())
                },
            )
        })?;
        if all.finite() == 0 {
            (all.mean, all.abs_mean) = (f64::NAN, f64::NAN);
        }
        Ok(all)
    }

    #[inline(always)]
    fn add(&mut self, mut block: &mut [f64]) {
        self.count += block.len() as u64;
        for ((start, end), inside) in &mut self.ranges {
            *inside += count(block, |x| (*start <= x) & (x <= *end));
        }
        if count(block, |x| !x.is_finite()) > 0 {
            self.nan += count(block, f64::is_nan);
            self.negative_infinite += count(block, |x| x == f64::NEG_INFINITY);
            self.positive_infinite += count(block, |x| x == f64::INFINITY);
            let mut kept = 0;
            for index in 0..block.len() {
                block[kept] = block[index];
                kept += usize::from(block[kept].is_finite());
            }
            block = &mut block[..kept];
            if kept == 0 {
                return;
            }
        }
        let (before, len) = (self.finite() as f64, block.len() as f64);
        let (negative, zero) = (count(block, |x| x < 0.0), count(block, |x| x == 0.0));
        self.negative += negative;
        self.zero += zero;
        self.positive += block.len() as u64 - negative - zero;
        self.min = self.min.min(fold(block, block[0], |x| x, |a, b| if b < a { b } else { a }));
        self.max = self.max.max(fold(block, block[0], |x| x, |a, b| if b > a { b } else { a }));

        // Scaled by a power of two, which is exact, so that the sums of huge elements stay finite.
        const SCALE: f64 = 1.0 / BLOCK as f64;
        let mean = sum(block, |x| x * SCALE) / (len * SCALE);
        let abs_mean = sum(block, |x| x.abs() * SCALE) / (len * SCALE);
        let (shift, share) = (mean - self.mean, len / (before + len));
        self.spread += sum(block, |x| (x - mean) * (x - mean));
        if before > 0.0 {
            self.spread += shift * shift * before * share;
        }
        self.mean += shift * share;
        self.abs_mean += (abs_mean - self.abs_mean) * share;
    }

    fn finite(&self) -> u64 {
        self.negative + self.zero + self.positive
    }

    /// What it has that is not finite.
    pub fn non_finite(&self) -> NonFinite {
        let (positive, negative) = (self.positive_infinite > 0, self.negative_infinite > 0);
        NonFinite { nan: self.nan > 0, positive, negative }
    }

    /// The sample standard deviation.
    pub fn sd(&self) -> f64 {
        match self.finite() {
            0 => f64::NAN,
            1 => 0.0,
            count => (self.spread / (count - 1) as f64).sqrt(),
        }
    }

    pub(crate) fn zero_percentage(&self) -> f64 {
        100.0 * self.zero as f64 / self.count as f64
    }

    /// For one of the ranges that were asked about.
    pub(crate) fn range_percentage(&self, range: (f64, f64)) -> Option<f64> {
        let (_, inside) = self.ranges.iter().find(|it| it.0 == range)?;
        Some(100.0 * *inside as f64 / self.count as f64)
    }

    /// The mean size of the change, over the mean size of the previous value.
    pub(crate) fn update_ratio(&self, epsilon: f64) -> Option<f64> {
        let (change, count) = (self.change.as_ref()?, self.count as f64);
        Some(change.distance / count / (change.former_size / count + epsilon))
    }

    /// For one of the tolerances that were asked about.
    pub(crate) fn is_unchanged(&self, tolerance: (f64, f64)) -> bool {
        self.change.as_ref().is_some_and(|change| change.moved.contains(&(tolerance, 0)))
    }
}

impl Change {
    #[inline(always)]
    fn add(&mut self, block: &[f64], former: &mut [f64]) {
        for ((relative, absolute), moved) in &mut self.moved {
            for (&new, &old) in block.iter().zip(&*former) {
                let is_close = (new - old).abs() <= *absolute + *relative * old.abs();
                *moved += u64::from(!is_close & (new != old));
            }
        }
        self.former_size += sum(former, f64::abs);
        for (old, new) in former.iter_mut().zip(block) {
            *old -= new;
        }
        self.distance += sum(former, f64::abs);
    }
}

#[inline(always)]
fn count(block: &[f64], test: impl Fn(f64) -> bool) -> u64 {
    let mut count = 0u64;
    for &x in block {
        count = count.wrapping_add(test(x).into());
    }
    count
}

#[inline(always)]
fn sum(block: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    fold(block, 0.0, term, |a, b| a + b)
}

#[inline(always)]
fn fold(
    block: &[f64],
    start: f64,
    term: impl Fn(f64) -> f64,
    join: impl Fn(f64, f64) -> f64,
) -> f64 {
    let (rows, rest) = block.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for row in rows {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(row[lane]));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&x| term(x))).fold(start, join)
}

#[inline(always)]
fn widen(piece: &TensorRef<'_>, start: usize, block: &mut [f64]) -> Result<()> {
    #[inline(always)]
    fn with<T: Element>(elements: &[T], block: &mut [f64], convert: impl Fn(T) -> f64) {
        for (wide, &element) in block.iter_mut().zip(elements) {
            *wide = convert(element);
        }
    }
    struct Widen<'a, 'b>(&'a TensorRef<'b>, usize, &'a mut [f64]);
    impl ElementVisitor for Widen<'_, '_> {
        type Output = Result<()>;

        #[inline(always)]
        fn visit<T: Element>(self) -> Result<()> {
            with(&self.0.as_slice::<T>()?[self.1..], self.2, |x| x.to_number().to_f64());
            Ok(())
        }
    }
    let widen_bf16 = |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16).into();
    match piece.element_type().dtype().unwrap_or(DType::F64) {
        DType::F16 => with(&piece.as_slice()?[start..], block, |x| widen_f16(x).into()),
        DType::BF16 => with(&piece.as_slice()?[start..], block, widen_bf16),
        other => other.visit(Widen(piece, start, block))?,
    }
    Ok(())
}

/// Without branches, unlike `half`'s own: the bits move into place, and a product fixes the bias.
#[inline(always)]
fn widen_f16(x: f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let size = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
    let special = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(size.to_bits() | special | (bits & 0x8000) << 16)
}
