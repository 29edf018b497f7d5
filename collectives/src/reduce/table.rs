//! Which kernels a reduction of a dtype takes.

use rankwise_devices::{DType, complex64, complex128};

use super::kernel::{AND, Kernel, Lanes, MAX, MIN, OR, PRODUCT, SUM, Target, XOR};
use super::op::ReduceOp;
use super::portable::{Array, Baseline, Flag};

/// The kernels of one reduction, fit to run on this CPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernels {
    pub(super) plain: Kernel,
    /// Present if the reduction ends with a [`Scaling`].
    pub(super) scaled: Option<Kernel>,
    /// Whether they take the dtype's accumulator, so that elements must be converted for them.
    pub(super) are_wide: bool,
}

impl Kernels {
    #[inline]
    pub(super) fn fastest(dtype: DType, op: ReduceOp) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if super::vectors::has_avx2() {
            return Self::select::<super::avx2::Avx2>(dtype, op);
        }
        Self::portable(dtype, op)
    }

    pub(super) fn portable(dtype: DType, op: ReduceOp) -> Option<Self> {
        Self::select::<Baseline>(dtype, op)
    }

    #[inline]
    fn select<T: Target>(dtype: DType, op: ReduceOp) -> Option<Self> {
        match dtype {
            DType::F16 => Self::float::<T, T::F16>(op),
            DType::BF16 => Self::float::<T, T::BF16>(op),
            DType::F32 => Self::float::<T, T::F32>(op),
            DType::F64 => Self::float::<T, T::F64>(op),
            DType::I8 => Self::integer::<T, Array<i8, 32>, Array<u8, 32>>(op),
            DType::I16 => Self::integer::<T, Array<i16, 16>, Array<u16, 16>>(op),
            DType::I32 => Self::integer::<T, Array<i32, 8>, Array<u32, 8>>(op),
            DType::I64 => Self::integer::<T, Array<i64, 4>, Array<u64, 4>>(op),
            DType::U8 => Self::integer::<T, Array<u8, 32>, Array<u8, 32>>(op),
            DType::U16 => Self::integer::<T, Array<u16, 16>, Array<u16, 16>>(op),
            DType::U32 => Self::integer::<T, Array<u32, 8>, Array<u32, 8>>(op),
            DType::U64 => Self::integer::<T, Array<u64, 4>, Array<u64, 4>>(op),
            DType::Bool => Self::boolean::<T, Array<Flag, 32>>(op),
            DType::Complex64 => Self::complex::<T, T::F32, Array<complex64, 4>>(op),
            DType::Complex128 => Self::complex::<T, T::F64, Array<complex128, 2>>(op),
            _ => Self::of_accumulator::<T>(dtype, op),
        }
    }

    /// For a dtype that has none of its own.
    #[inline(never)]
    fn of_accumulator<T: Target>(dtype: DType, op: ReduceOp) -> Option<Self> {
        let wide = Some(dtype.accumulator()).filter(|&wide| wide != dtype)?;
        Some(Self { are_wide: true, ..Self::select::<T>(wide, op)? })
    }

    fn complex<T: Target, Component: Lanes, L: Lanes>(op: ReduceOp) -> Option<Self> {
        match op {
            ReduceOp::Sum | ReduceOp::Avg | ReduceOp::ScaledSum(_) => {
                Self::float::<T, Component>(op)
            }
            ReduceOp::Product => Some(Self::plain::<T, L, PRODUCT>()),
            _ => None,
        }
    }

    fn float<T: Target, L: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum => Self::plain::<T, L, SUM>(),
            ReduceOp::Avg | ReduceOp::ScaledSum(_) => Self::scaled_sum::<T, L, L>(),
            ReduceOp::Product => Self::plain::<T, L, PRODUCT>(),
            ReduceOp::Min => Self::plain::<T, L, MIN>(),
            ReduceOp::Max => Self::plain::<T, L, MAX>(),
            ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => return None,
        })
    }

    /// Types share a kernel wherever sign or width makes no difference.
    fn integer<T: Target, L: Lanes, Unsigned: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum => Self::plain::<T, Unsigned, SUM>(),
            ReduceOp::Avg => Self::scaled_sum::<T, Unsigned, L>(),
            ReduceOp::Product => Self::plain::<T, Unsigned, PRODUCT>(),
            ReduceOp::Min => Self::plain::<T, L, MIN>(),
            ReduceOp::Max => Self::plain::<T, L, MAX>(),
            ReduceOp::And => Self::plain::<T, Array<u8, 32>, AND>(),
            ReduceOp::Or => Self::plain::<T, Array<u8, 32>, OR>(),
            ReduceOp::Xor => Self::plain::<T, Array<u8, 32>, XOR>(),
            ReduceOp::ScaledSum(_) => return None,
        })
    }

    fn boolean<T: Target, L: Lanes>(op: ReduceOp) -> Option<Self> {
        Some(match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => Self::plain::<T, L, OR>(),
            ReduceOp::Product | ReduceOp::Min | ReduceOp::And => Self::plain::<T, L, AND>(),
            ReduceOp::Xor => Self::plain::<T, L, XOR>(),
            ReduceOp::Avg | ReduceOp::ScaledSum(_) => return None,
        })
    }

    fn plain<T: Target, L: Lanes, const OP: u8>() -> Self {
        Self { plain: T::kernel::<L, OP, false>(), scaled: None, are_wide: false }
    }

    fn scaled_sum<T: Target, Plain: Lanes, Scaled: Lanes>() -> Self {
        let scaled = Some(T::kernel::<Scaled, SUM, true>());
        Self { plain: T::kernel::<Plain, SUM, false>(), scaled, are_wide: false }
    }
}
