//! What is known of a tensor without running the model.

use crate::file::graph::{Constant, MAX_ELEMENTS};

/// Wide enough for arithmetic on a file's 64-bit integers and on lengths up to [`MAX_LEN`].
pub(super) type Int = i128;
pub(super) type Shape = Vec<Axis>;
/// The error says what a node does, after its name.
pub(super) type Found<T> = Result<T, &'static str>;

pub(super) const MIXES: &str = "makes a row depend on the other rows, or on its place among them";
pub(super) const COUNTS: &str = "depends on the number of rows";
pub(super) const UNCLEAR: &str = "is used in a way that may let rows affect each other";

const MAX_LEN: Int = 1 << 40;

/// How rows lie along an axis, which is `[outer, rows, inner]` flattened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Spread {
    pub(super) outer: Int,
    pub(super) inner: Int,
}

impl Spread {
    pub(super) const PLAIN: Self = Self { outer: 1, inner: 1 };

    pub(super) fn new(outer: Int, inner: Int) -> Found<Self> {
        let fits = outer > 0 && outer.checked_mul(inner).is_some_and(|it| 0 < it && it <= MAX_LEN);
        fits.then_some(Self { outer, inner }).ok_or(UNCLEAR)
    }

    /// The axis' length for one row.
    pub(super) fn each(self) -> Int {
        self.outer * self.inner
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Axis {
    Fixed(Int),
    /// The same in every batch.
    Unknown,
    Rows(Spread),
}

impl Axis {
    pub(super) fn of(len: Int) -> Self {
        if (0..=MAX_LEN).contains(&len) { Self::Fixed(len) } else { Self::Unknown }
    }

    pub(super) fn len(self) -> Option<Int> {
        if let Self::Fixed(len) = self { Some(len) } else { None }
    }

    pub(super) fn is_rows(self) -> bool {
        matches!(self, Self::Rows(_))
    }

    /// The axis after an operator has worked along it, and made its length this.
    pub(super) fn resized(self, len: impl FnOnce(Int) -> Option<Int>) -> Found<Self> {
        no_rows(&[self])?;
        Ok(self.len().and_then(len).map_or(Self::Unknown, Self::of))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    /// A `bool`, `int32` or `int64`.
    Integer(Int),
    Float(f32),
    /// The same in every batch.
    Unknown,
    /// The length of an axis of rows.
    Count(Spread),
    /// Depends on the number of rows in another way.
    Varies,
}

impl Element {
    pub(super) fn integer(self) -> Option<Int> {
        if let Self::Integer(it) = self { Some(it) } else { None }
    }

    pub(super) fn counts(self) -> bool {
        matches!(self, Self::Count(_) | Self::Varies)
    }

    /// An axis of this length.
    pub(super) fn axis(self) -> Found<Axis> {
        match self {
            Self::Integer(len) => Ok(Axis::of(len)),
            Self::Count(spread) => Ok(Axis::Rows(spread)),
            Self::Float(_) | Self::Unknown => Ok(Axis::Unknown),
            Self::Varies => Err(COUNTS),
        }
    }
}

impl From<Axis> for Element {
    fn from(axis: Axis) -> Self {
        match axis {
            Axis::Fixed(len) => Self::Integer(len),
            Axis::Unknown => Self::Unknown,
            Axis::Rows(spread) => Self::Count(spread),
        }
    }
}

/// How integers depend on their own row's index.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Index {
    #[default]
    None,
    /// Each element is `stride` times its row's index, plus an integer within these bounds. That
    /// integer doesn't depend on the index.
    Linear { stride: Int, least: Int, most: Int },
    /// Along the last axis, whether an element is its row's index or doesn't depend on it.
    Columns(Vec<bool>),
    /// Depends on the index in another way.
    Other,
}

impl Index {
    pub(super) const OWN: Self = Self::Linear { stride: 1, least: 0, most: 0 };

    /// Whether the value depends on where its row is in the batch.
    pub(super) fn moves(&self) -> bool {
        !matches!(self, Self::None | Self::Linear { stride: 0, .. })
    }

    /// For a value of which nothing is known but whether it [moves](Self::moves).
    pub(super) fn unless_it_moves(moves: bool) -> Self {
        if moves { Self::Other } else { Self::None }
    }

    /// Whether these indices stay within their own row on that axis of rows.
    pub(super) fn picks_own(&self, axis: Axis) -> bool {
        matches!((self, axis), (&Self::Linear { stride, least, most }, Axis::Rows(rows))
            if rows == Spread { outer: 1, inner: stride } && 0 <= least && most < stride)
    }

    /// The same for indices whose last axis holds one for each of these axes.
    pub(super) fn picks_own_among(&self, axes: &[Axis]) -> bool {
        let fits = |(&is_own, &axis): (&bool, &Axis)| match is_own {
            true => Self::OWN.picks_own(axis),
            false => !axis.is_rows(),
        };
        match (self, axes) {
            (Self::Columns(columns), _) => {
                columns.len() == axes.len() && columns.iter().zip(axes).all(fits)
            }
            (_, &[axis]) => self.picks_own(axis),
            _ => false,
        }
    }
}

/// The numbers of one or two quantising nodes in order, after a 0 for each that is lacking.
pub(super) type Sources = [usize; 2];

/// A value's part in a dynamic quantisation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Scale {
    #[default]
    None,
    /// Numbers that were quantised and scaled back, or are made from such.
    Applied,
    /// The integers that the node of this number made.
    Quantized(usize),
    ZeroPoint(usize),
    /// The product of these nodes' scales, and perhaps of shared values.
    Factor(Sources),
    /// Numbers that are rid of their zero points, and still lack these scales.
    Pending(Sources),
}

impl Scale {
    pub(super) fn either(self, other: Self) -> Found<Self> {
        match self == other {
            true => Ok(self),
            false if self.is_plain() && other.is_plain() => Ok(Self::Applied),
            false => Err(UNCLEAR),
        }
    }

    /// Whether the value is one for all rows of a batch.
    pub(super) fn is_parameter(self) -> bool {
        matches!(self, Self::Factor(_) | Self::ZeroPoint(_))
    }

    pub(super) fn is_plain(self) -> bool {
        matches!(self, Self::None | Self::Applied)
    }
}

/// The default is a shared value of which nothing else is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Value {
    pub(super) shape: Option<Shape>,
    /// In row-major order. Every small tensor of a fixed shape has them.
    pub(super) elements: Option<Vec<Element>>,
    pub(super) scale: Scale,
    pub(super) index: Index,
}

impl Value {
    pub(super) fn of(shape: Shape) -> Self {
        let len = product(&shape).filter(|&len| len <= MAX_ELEMENTS as Int);
        let elements = len.map(|len| vec![Element::Unknown; len as usize]);
        Self { shape: Some(shape), elements, ..Self::default() }
    }

    pub(super) fn constant(Constant { shape, integers, floats, .. }: &Constant) -> Self {
        let mut value = Self::of(shape.iter().map(|&len| Axis::of(len.into())).collect());
        let integers = integers.iter().map(|&it| Element::Integer(it.into()));
        let known = Vec::from_iter(integers.chain(floats.iter().map(|&it| Element::Float(it))));
        if let Some(elements) = value.elements.as_mut().filter(|it| it.len() == known.len()) {
            *elements = known;
        }
        value
    }

    /// Its elements, or some of them, in another shape.
    pub(super) fn in_shape(&self, shape: Shape) -> Self {
        let index = Index::unless_it_moves(self.index.moves());
        Self { scale: self.scale, index, ..Self::of(shape) }
    }

    pub(super) fn has_rows(&self) -> bool {
        self.shape.iter().flatten().any(|axis| axis.is_rows())
    }

    pub(super) fn counts(&self) -> bool {
        self.elements.iter().flatten().any(|element| element.counts())
    }

    pub(super) fn is_shared(&self) -> bool {
        !self.has_rows() && !self.counts()
    }

    /// What is true of a value that is one of the two, and the same one in every batch.
    pub(super) fn either(&self, other: &Self) -> Found<Self> {
        let scale = self.scale.either(other.scale)?;
        let index = Index::unless_it_moves(self.index.moves() || other.index.moves());
        if (&self.shape, &self.elements) == (&other.shape, &other.elements) {
            return Ok(Self { scale, index, ..self.clone() });
        } else if self.counts() || other.counts() {
            return Err(COUNTS);
        }
        let axis = |(&a, &b): (&Axis, &Axis)| match a == b {
            true => Ok(a),
            false => no_rows(&[a, b]).map(|()| Axis::Unknown),
        };
        match (&self.shape, &other.shape) {
            (Some(a), Some(b)) if a.len() == b.len() => Ok(Self {
                scale,
                index,
                ..Self::of(a.iter().zip(b).map(axis).collect::<Found<_>>()?)
            }),
            _ if self.is_shared() && other.is_shared() => Ok(Self { scale, ..Self::default() }),
            _ => Err(UNCLEAR),
        }
    }
}

/// For axes that an operator works along.
pub(super) fn no_rows(axes: &[Axis]) -> Found<()> {
    if axes.iter().any(|axis| axis.is_rows()) { Err(MIXES) } else { Ok(()) }
}

pub(super) fn product(axes: &[Axis]) -> Option<Int> {
    axes.iter().try_fold(1, |product, axis| Axis::of(product * axis.len()?).len())
}

/// The one axis that these become when they are flattened.
pub(super) fn merge(axes: &[Axis]) -> Found<Axis> {
    for (at, axis) in axes.iter().enumerate() {
        if let Axis::Rows(Spread { outer, inner }) = axis {
            let (before, after) =
                product(&axes[..at]).zip(product(&axes[at + 1..])).ok_or(UNCLEAR)?;
            return Spread::new(before * outer, inner * after).map(Axis::Rows);
        }
    }
    Ok(product(axes).map_or(Axis::Unknown, Axis::Fixed))
}

/// The place of an axis that may be counted from the end.
pub(super) fn place(axis: Int, rank: usize) -> Found<usize> {
    let place = if axis < 0 { axis + rank as Int } else { axis };
    usize::try_from(place).ok().filter(|&place| place < rank).ok_or(UNCLEAR)
}

/// NumPy's rule. Rows may meet only the same rows, or a length of 1.
pub(super) fn broadcast(a: &[Axis], b: &[Axis]) -> Found<Shape> {
    let rank = a.len().max(b.len());
    let at = |shape: &[Axis], place: usize| {
        (place + shape.len()).checked_sub(rank).map_or(Axis::Fixed(1), |place| shape[place])
    };
    let axis = |place| match (at(a, place), at(b, place)) {
        (a, b) if a == b => Ok(a),
        (Axis::Fixed(1), other) | (other, Axis::Fixed(1)) => Ok(other),
        (Axis::Rows(_), _) | (_, Axis::Rows(_)) => Err(MIXES),
        (Axis::Unknown, other) | (other, Axis::Unknown) => Ok(other),
        _ => Err(UNCLEAR),
    };
    (0..rank).map(axis).collect()
}
