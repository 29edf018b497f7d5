//! The three kinds of element that are not finite.

/// Which kinds of element a tensor has that are not finite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NonFinite {
    /// A NaN.
    pub nan: bool,
    /// A positive infinity.
    pub positive: bool,
    /// A negative infinity.
    pub negative: bool,
}

impl NonFinite {
    /// Those of a mask.
    pub const NEGATIVE: Self = Self { nan: false, positive: false, negative: true };

    pub(crate) fn of(number: f64) -> Self {
        let (positive, negative) = (number == f64::INFINITY, number == f64::NEG_INFINITY);
        Self { nan: number.is_nan(), positive, negative }
    }

    /// Whether there is one of either sign.
    pub fn has_infinity(self) -> bool {
        self.positive || self.negative
    }

    /// Whether there is any at all.
    pub fn any(self) -> bool {
        self.nan || self.has_infinity()
    }

    /// The worst of them, with its article.
    pub(crate) fn name(self) -> &'static str {
        if self.nan { "a NaN" } else { "an infinity" }
    }
}
