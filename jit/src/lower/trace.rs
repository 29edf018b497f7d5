//! Records primitives by running ordinary Rust on values that stand for them.
//!
//! The record is kept by the thread, because [`Real`] makes constants out of nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops;
use std::sync::Arc;

use super::{Body, Instruction, Lane, Primitive};
use crate::math::Real;

#[derive(Default)]
struct Record {
    instructions: Vec<Instruction>,
    known: HashMap<Instruction, usize>,
}

thread_local!(static RECORD: RefCell<Record> = RefCell::default());

/// The primitives that `compute` issues and that its stores need, each of them once.
pub(crate) fn trace(compute: impl FnOnce()) -> Body {
    let outer = RECORD.take();
    compute();
    let all = RECORD.replace(outer).instructions;

    let mut needed = vec![false; all.len()];
    for (index, instruction) in all.iter().enumerate().rev() {
        needed[index] |= matches!(instruction.primitive, Primitive::Store(..));
        if needed[index] {
            instruction.arguments.iter().for_each(|&argument| needed[argument] = true);
        }
    }
    let (mut instructions, mut moved_to) = (Vec::new(), Vec::new());
    for (mut instruction, is_needed) in all.into_iter().zip(needed) {
        moved_to.push(instructions.len());
        if is_needed {
            instruction.arguments.iter_mut().for_each(|argument| *argument = moved_to[*argument]);
            instructions.push(instruction);
        }
    }
    Body { instructions }
}

/// The result of an instruction, and the type as which the next will read it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    index: usize,
    pub lane: Lane,
}

impl Value {
    pub fn new(primitive: Primitive, lane: Lane, arguments: &[Value]) -> Self {
        let arguments = arguments.iter().map(|argument| argument.index).collect();
        let instruction = Instruction { primitive, lane, arguments };
        let index = RECORD.with_borrow_mut(|Record { instructions, known }| {
            *known.entry(instruction).or_insert_with_key(|instruction| {
                instructions.push(instruction.clone());
                instructions.len() - 1
            })
        });
        Self { index, lane }
    }

    pub fn constant(bits: u64, lane: Lane) -> Self {
        let bits = if lane.is_wide() { bits } else { bits & u64::from(u32::MAX) };
        Self::new(Primitive::Constant(bits), lane, &[])
    }

    /// A constant of the same type.
    pub fn pattern(self, bits: u64) -> Self {
        Self::constant(bits, self.lane)
    }

    /// A constant of the same type.
    pub fn number(self, value: f64) -> Self {
        self.pattern(match self.lane {
            Lane::F32 => (value as f32).to_bits().into(),
            Lane::F64 => value.to_bits(),
            _ => value as i64 as u64,
        })
    }

    /// The same bits as another type of their width.
    pub fn read_as(self, lane: Lane) -> Self {
        debug_assert_eq!(lane.is_wide(), self.lane.is_wide());
        Self { lane, ..self }
    }

    pub fn bits(self) -> Self {
        self.read_as(self.lane.unsigned())
    }

    /// The argument of this value's instruction, if that is `primitive`.
    pub fn before(self, primitive: &Primitive) -> Option<Self> {
        RECORD.with_borrow(|record| {
            let instruction = &record.instructions[self.index];
            let index = *instruction.arguments.first()?;
            (instruction.primitive == *primitive).then_some(Self { index, ..self })
        })
    }

    pub fn unary(self, primitive: Primitive) -> Self {
        Self::new(primitive, self.lane, &[self])
    }

    pub fn binary(self, primitive: Primitive, other: Self) -> Self {
        Self::new(primitive, self.lane, &[self, other])
    }

    fn on_bits(self, primitive: Primitive, other: Self) -> Self {
        self.bits().binary(primitive, other).read_as(self.lane)
    }

    fn arithmetic(self, primitive: Primitive, other: Self) -> Self {
        let operand = if self.lane.is_float() { self } else { self.bits() };
        operand.binary(primitive, other).read_as(self.lane)
    }

    pub fn convert(self, lane: Lane) -> Self {
        if lane == self.lane {
            self
        } else {
            Self::new(Primitive::Convert(self.lane), lane, &[self])
        }
    }

    pub fn less(self, other: Self) -> Self {
        self.binary(Primitive::Less, other).bits()
    }

    pub fn less_equal(self, other: Self) -> Self {
        self.binary(Primitive::LessEqual, other).bits()
    }

    pub fn equal(self, other: Self) -> Self {
        self.binary(Primitive::Equal, other).bits()
    }

    /// This mask, as wide as `lane`.
    pub fn mask_for(self, lane: Lane) -> Self {
        self.read_as(self.lane.signed()).convert(lane.signed()).bits()
    }

    /// Chooses by this mask.
    pub fn select(self, if_set: Self, if_clear: Self) -> Self {
        Self::new(Primitive::Select, if_set.lane, &[self.mask_for(if_set.lane), if_set, if_clear])
    }

    /// This value where `mask` is set, and zero elsewhere.
    pub fn only_if(self, mask: Self) -> Self {
        self & mask.mask_for(self.lane)
    }

    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        if self.lane.is_float() {
            Self::new(Primitive::Fma, self.lane, &[self, factor, addend])
        } else {
            self * factor + addend
        }
    }

    pub fn shift_left(self, count: u32) -> Self {
        self.on_bits(Primitive::ShiftLeft, self.bits().pattern(count.into()))
    }

    /// Keeps the sign of a signed integer.
    pub fn shift_right(self, count: u32) -> Self {
        let operand = if self.lane.is_signed() { self } else { self.bits() };
        operand.binary(Primitive::ShiftRight, operand.pattern(count.into())).read_as(self.lane)
    }
}

/// A float, for the functions of [`crate::math`].
#[derive(Clone, Copy)]
pub(super) struct Traced<const DOUBLE: bool>(pub Value);

macro_rules! operators {
    ($($trait:ident $method:ident $how:ident $primitive:ident),*) => {$(
        impl ops::$trait for Value {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.$how(Primitive::$primitive, other)
            }
        }

        impl<const DOUBLE: bool> ops::$trait for Traced<DOUBLE> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}

operators! {
    Add add arithmetic Add, Sub sub arithmetic Sub, Mul mul arithmetic Mul, Div div binary Div,
    BitAnd bitand on_bits And, BitOr bitor on_bits Or, BitXor bitxor on_bits Xor
}

impl ops::Not for Value {
    type Output = Self;

    fn not(self) -> Self {
        self ^ self.bits().pattern(u64::MAX)
    }
}

impl ops::Neg for Value {
    type Output = Self;

    fn neg(self) -> Self {
        if self.lane.is_float() { self.unary(Primitive::Negate) } else { self.pattern(0) - self }
    }
}

impl<const DOUBLE: bool> ops::Neg for Traced<DOUBLE> {
    type Output = Self;

    fn neg(self) -> Self {
        Self(-self.0)
    }
}

/// Implements methods of [`Real`], each by an expression of [`Value`]s.
macro_rules! traced {
    ($($name:ident($a:ident $(, $rest:ident)*) = $value:expr;)*) => {$(
        fn $name(self $(, $rest: Self)*) -> Self {
            let ($a, $($rest),*) = (self.0, $($rest.0),*);
            Self($value)
        }
    )*};
}

impl<const DOUBLE: bool> Real for Traced<DOUBLE> {
    type Mask = Value;
    const DOUBLE: bool = DOUBLE;

    traced! {
        fma(a, b, c) = a.mul_add(b, c);
        sqrt(a) = a.unary(Primitive::Sqrt);
        rint(a) = a.unary(Primitive::Rint);
        floor(a) = a.unary(Primitive::Floor);
        and_bits(a, b) = a & b;
        or_bits(a, b) = a | b;
        xor_bits(a, b) = a ^ b;
        add_bits(a, b) = a.on_bits(Primitive::Add, b);
        sub_bits(a, b) = a.on_bits(Primitive::Sub, b);
        fmod(a, b) = a.binary(Primitive::Rem, b);
        at_most(a, limit) = limit.binary(Primitive::Lesser, a);
        at_least(a, limit) = limit.binary(Primitive::Greater, a);
    }

    fn from_pattern(bits: u64) -> Self {
        Self(Value::constant(bits, if DOUBLE { Lane::F64 } else { Lane::F32 }))
    }

    fn less(self, other: Self) -> Value {
        self.0.less(other.0)
    }

    fn less_equal(self, other: Self) -> Value {
        self.0.less_equal(other.0)
    }

    fn equal(self, other: Self) -> Value {
        self.0.equal(other.0)
    }

    fn select(mask: Value, if_true: Self, if_false: Self) -> Self {
        Self(mask.select(if_true.0, if_false.0))
    }

    fn shift_left(self, count: u32) -> Self {
        Self(self.0.shift_left(count))
    }

    fn shift_right(self, count: u32) -> Self {
        Self(self.0.shift_right(count))
    }

    fn or_rarely(self, rare: Value, slow: fn(Self, Self) -> Self, a: Self, b: Self) -> Self {
        let lane = self.0.lane;
        let body = trace(|| {
            let load =
                |operand| Self(Value::new(Primitive::Load(operand, lane.dtype()), lane, &[]));
            let (a, b) = (load(0), load(1));
            Value::new(Primitive::Store(2, lane.dtype()), lane, &[slow(a, b).0]);
        });
        let slow = Value::new(Primitive::Rarely(Arc::new(body)), lane, &[rare, a.0, b.0]);
        Self(rare.select(slow, self.0))
    }
}
