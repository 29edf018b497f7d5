//! Executes a body one primitive at a time, on a strip of elements each.
#![allow(unsafe_code)]

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rankwise_devices::DType;

use super::sys::vectorised;
use super::tile::Tile;
use super::{Lease, recycled};
use crate::lower::{Body, Lane, Primitive};
use crate::math::Real;

/// Long enough to pay for decoding, and short enough for the registers to stay in cache.
const STRIP: usize = 256;

#[derive(Debug)]
pub(crate) struct Interpreter {
    steps: Vec<Step>,
    registers: usize,
}

#[derive(Debug)]
struct Step {
    primitive: Primitive,
    lane: Lane,
    /// Registers. The result's is none of the arguments'.
    result: usize,
    arguments: [usize; 3],
    rarely: Option<Interpreter>,
}

/// Each has room for a strip of any lane type.
#[derive(Default)]
struct Registers(Vec<Vec<u64>>);

recycled!(Registers);

impl Interpreter {
    pub fn new(body: &Body) -> Self {
        let mut last_use = Vec::from_iter(0..body.instructions.len());
        for (index, instruction) in body.instructions.iter().enumerate() {
            instruction.arguments.iter().for_each(|&argument| last_use[argument] = index);
        }
        // Register 0 stands for arguments that aren't there.
        let (mut steps, mut free, mut registers) = (Vec::<Step>::new(), Vec::new(), 1);
        for (index, instruction) in body.instructions.iter().enumerate() {
            let result = free.pop().unwrap_or(registers);
            registers = registers.max(result + 1);
            let mut arguments = [0; 3];
            for (register, &argument) in arguments.iter_mut().zip(&instruction.arguments) {
                *register = steps[argument].result;
                if last_use[argument] == index {
                    last_use[argument] = usize::MAX;
                    free.push(*register);
                }
            }
            let (primitive, lane) = (instruction.primitive.clone(), instruction.lane);
            let rarely = match &primitive {
                Primitive::Rarely(body) => Some(Self::new(body)),
                _ => None,
            };
            steps.push(Step { primitive, lane, result, arguments, rarely });
        }
        Self { steps, registers }
    }

    /// # Safety
    /// As for `Routine::call`.
    pub(super) unsafe fn run(&self, tiles: &[Tile], scalars: &[u64], rows: usize, columns: usize) {
        let mut registers = Lease::<Registers>::new();
        let registers = &mut registers.get().0;
        registers.resize_with(registers.len().max(self.registers), || vec![0; STRIP]);
        for (row, column) in
            (0..rows).flat_map(|row| (0..columns).step_by(STRIP).map(move |at| (row, at)))
        {
            let count = STRIP.min(columns - column);
            let tile = |operand: usize| tiles[operand].from(row, column);
            for step in &self.steps {
                let mut result = std::mem::take(&mut registers[step.result]);
                let arguments = step.arguments.map(|register| &registers[register][..]);
                let mut strip = Strip { result: &mut result, arguments, count };
                // SAFETY: each tile has `count` elements from here on, of the dtype given.
                unsafe {
                    match (&step.primitive, &step.rarely) {
                        (&Primitive::Load(operand, dtype), _) => strip.load(tile(operand), dtype),
                        (&Primitive::Store(operand, dtype), _) => strip.store(tile(operand), dtype),
                        (&Primitive::Scalar(index), _) => strip.fill(scalars[index], step.lane),
                        (_, Some(slow)) => strip.rarely(slow, step.lane),
                        (primitive, None) => vectorised(
                            #[inline(always)]
                            || strip.compute(primitive, step.lane),
                        ),
                    }
                }
                registers[step.result] = result;
            }
        }
    }
}

struct Strip<'a> {
    result: &'a mut [u64],
    arguments: [&'a [u64]; 3],
    count: usize,
}

/// Evaluates an expression with `$T` as the Rust type of a lane, which must be one of those listed.
macro_rules! by_lane {
    ($lane:expr, $T:ident in [$($variant:ident $type:ty),*] => $value:expr) => {
        match $lane {
            $(Lane::$variant => {
                type $T = $type;
                $value
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("this primitive is not for {other:?}"),
        }
    };
    ($lane:expr, float $T:ident => $value:expr) => {
        by_lane!($lane, $T in [F32 f32, F64 f64] => $value)
    };
    ($lane:expr, unsigned $T:ident => $value:expr) => {
        by_lane!($lane.unsigned(), $T in [U32 u32, U64 u64] => $value)
    };
    ($lane:expr, any $T:ident => $value:expr) => {
        by_lane!($lane, $T in [F32 f32, F64 f64, I32 i32, I64 i64, U32 u32, U64 u64] => $value)
    };
}

impl Strip<'_> {
    #[inline(always)]
    fn map<T: Pod, R: Pod>(&mut self, compute: impl Fn(T, T, T) -> R) {
        let [a, b, c] = self.arguments;
        let arguments = cast_slice::<_, T>(a).iter().zip(cast_slice(b)).zip(cast_slice(c));
        for (result, ((&a, &b), &c)) in self.results().iter_mut().zip(arguments) {
            *result = compute(a, b, c);
        }
    }

    #[inline(always)]
    fn compare<T: Pod>(&mut self, holds: impl Fn(T, T) -> bool) {
        match size_of::<T>() {
            4 => self.map(|a, b, _| -i32::from(holds(a, b))),
            _ => self.map(|a, b, _| -i64::from(holds(a, b))),
        }
    }

    #[inline(always)]
    fn results<T: Pod>(&mut self) -> &mut [T] {
        &mut cast_slice_mut(self.result)[..self.count]
    }

    #[inline(always)]
    #[allow(clippy::unnecessary_cast, reason = "the macros cover every type")]
    fn compute(&mut self, primitive: &Primitive, lane: Lane) {
        use Primitive::*;
        macro_rules! map {
            ($kind:ident $T:ident, |$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
                by_lane!(lane, $kind $T => self.map(|$a: $T, $b: $T, $c: $T| $value))
            };
        }
        match *primitive {
            Constant(bits) => self.fill(bits, lane),
            Add if lane.is_float() => map!(float T, |a, b, _| a + b),
            Sub if lane.is_float() => map!(float T, |a, b, _| a - b),
            Mul if lane.is_float() => map!(float T, |a, b, _| a * b),
            Add => map!(unsigned T, |a, b, _| a.wrapping_add(b)),
            Sub => map!(unsigned T, |a, b, _| a.wrapping_sub(b)),
            Mul => map!(unsigned T, |a, b, _| a.wrapping_mul(b)),
            Div => map!(any T, |a, b, _| a / b),
            Rem => map!(float T, |a, b, _| Real::fmod(a, b)),
            Negate => map!(float T, |a, _, _| -a),
            Fma => map!(float T, |a, b, c| Real::fma(a, b, c)),
            Sqrt => map!(float T, |a, _, _| Real::sqrt(a)),
            Rint => map!(float T, |a, _, _| Real::rint(a)),
            Floor => map!(float T, |a, _, _| Real::floor(a)),
            RoundToHalf => {
                let halves = &mut [f16::ZERO; STRIP][..self.count];
                halves.convert_from_f32_slice(&cast_slice(self.arguments[0])[..self.count]);
                halves.convert_to_f32_slice(self.results());
            }
            RoundToBrain => self.map(|a: u32, _, _| {
                let nan = u32::from(f32::from_bits(a).is_nan()).wrapping_neg();
                (a.wrapping_add((a >> 16 & 1) + 0x7fff) | nan) & 0xffff_0000
            }),
            Lesser => map!(any T, |a, b, _| if a < b { a } else { b }),
            Greater => map!(any T, |a, b, _| if a > b { a } else { b }),
            Less => by_lane!(lane, any T => self.compare(|a: T, b| a < b)),
            LessEqual => by_lane!(lane, any T => self.compare(|a: T, b| a <= b)),
            Equal => by_lane!(lane, any T => self.compare(|a: T, b| a == b)),
            Select => map!(unsigned T, |mask, a, b| mask & a | !mask & b),
            And => map!(unsigned T, |a, b, _| a & b),
            Or => map!(unsigned T, |a, b, _| a | b),
            Xor => map!(unsigned T, |a, b, _| a ^ b),
            ShiftLeft => map!(unsigned T, |a, b, _| a.wrapping_shl(b as u32)),
            ShiftRight => by_lane!(lane, T in [I32 i32, I64 i64, U32 u32, U64 u64] => {
                self.map(|a: T, b: T, _| a.wrapping_shr(b as u32));
            }),
            Convert(from) => self.convert(from, lane),
            Scalar(_) | Load(..) | Store(..) | Rarely(_) => unreachable!("`run` does these"),
        }
    }

    #[inline(never)]
    #[allow(clippy::unnecessary_cast, reason = "the macros cover every type")]
    fn convert(&mut self, from: Lane, to: Lane) {
        by_lane!(from, any T => by_lane!(to, any R => self.map(|a: T, _, _| a as R)));
    }

    #[inline(always)]
    #[allow(clippy::unnecessary_cast, reason = "the macro covers both widths")]
    fn fill(&mut self, bits: u64, lane: Lane) {
        by_lane!(lane, unsigned T => self.results().fill(bits as T));
    }

    fn rarely(&mut self, slow: &Interpreter, lane: Lane) {
        let size = lane.dtype().size();
        let [mask, a, b] = self.arguments;
        if cast_slice::<_, u32>(mask)[..self.count * size / 4].iter().any(|&word| word != 0) {
            let registers =
                [a.as_ptr().cast_mut(), b.as_ptr().cast_mut(), self.result.as_mut_ptr()];
            let tiles = registers.map(|register| Tile::new(register.cast(), 0, size));
            // SAFETY: the body reads the first two and writes the third, which all hold a strip.
            unsafe { slow.run(&tiles, &[], 1, self.count) };
        }
    }

    /// # Safety
    /// The tile begins with a strip of `dtype`, or with one element if it repeats.
    unsafe fn load(&mut self, tile: Tile, dtype: DType) {
        let count = if tile.column == 0 { 1 } else { self.count };
        macro_rules! widen {
            ($from:ty, $to:ty) => {{
                // SAFETY: as the caller promises.
                let elements = unsafe { tile.elements::<$from>(0, count) };
                let results = self.results::<$to>().iter_mut();
                results.zip(elements).for_each(|(result, &element)| *result = element.into());
            }};
        }
        match dtype {
            DType::I8 => widen!(i8, i32),
            DType::I16 => widen!(i16, i32),
            DType::U8 => widen!(u8, u32),
            DType::U16 => widen!(u16, u32),
            DType::F16 => {
                // SAFETY: as the caller promises.
                let halves = unsafe { tile.elements::<f16>(0, count) };
                halves.convert_to_f32_slice(&mut self.results()[..count]);
            }
            _ if dtype.size() == 4 => widen!(u32, u32),
            _ => widen!(u64, u64),
        }
        if count < self.count {
            by_lane!(Lane::of(dtype), unsigned T => {
                let first = self.results::<T>()[0];
                self.results().fill(first);
            });
        }
    }

    /// # Safety
    /// The tile begins with a strip of `dtype`, which nothing else uses.
    unsafe fn store(&mut self, tile: Tile, dtype: DType) {
        let values = self.arguments[0];
        macro_rules! truncate {
            ($from:ty, $to:ty) => {
                for (index, &value) in
                    cast_slice::<_, $from>(values)[..self.count].iter().enumerate()
                {
                    // SAFETY: as the caller promises.
                    unsafe { tile.first.cast::<$to>().add(index).write(value as $to) };
                }
            };
        }
        match dtype.size() {
            _ if dtype == DType::F16 => {
                // SAFETY: as the caller promises.
                let halves =
                    unsafe { std::slice::from_raw_parts_mut(tile.first.cast::<f16>(), self.count) };
                halves.convert_from_f32_slice(&cast_slice(values)[..self.count]);
            }
            1 => truncate!(u32, u8),
            2 => truncate!(u32, u16),
            4 => truncate!(u32, u32),
            _ => truncate!(u64, u64),
        }
    }
}
