//! Matrix products through cuBLAS.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use rankwise_devices::cuda::{Current, Library};
use rankwise_devices::{DType, DeviceId, Error, Event, Layout, Stream, TensorMut, TensorRef};

use crate::Fault;
use crate::error::require;
use crate::plan::matrix::Matrix;

const ALLOC_FAILED: c_int = 3;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const DEFAULT_ALGORITHM: c_int = -1;
const TF32_MATH: c_int = 3;
/// Without it, the parts of a split sum of halves are added up as halves.
const FULL_PRECISION_REDUCTIONS: c_int = 16;
/// The most that one grid holds.
const MAX_BATCH: usize = 65_535;

/// Handles, each with the end of its last work. Making one is slow, and destroying one waits for
/// the whole GPU.
static SPARES: Mutex<Vec<(DeviceId, usize, Event)>> = Mutex::new(Vec::new());

/// The handle, transpositions and sizes; then A, B and C, each with its type, leading dimension and
/// batch stride, and with a factor before A and C; then the batch, the precision and the algorithm.
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    usize, c_int, c_int, c_int, c_int, c_int,
    *const c_void, *const u8, c_int, c_int, i64,
    *const u8, c_int, c_int, i64,
    *const c_void, *mut u8, c_int, c_int, i64,
    c_int, c_int, c_int,
) -> c_int;

/// A handle that queues its work on one stream. Its callers pass tensors whose home that is.
pub struct Blas {
    stream: Stream,
    handle: usize,
    gemm: Gemm,
}

impl Blas {
    pub fn new(stream: &Stream, allow_tf32: bool) -> Result<Self, Fault> {
        type Create = unsafe extern "C" fn(*mut usize) -> c_int;
        type Set<T> = unsafe extern "C" fn(usize, T) -> c_int;
        let (library, current) = (Library::cublas()?, Current::of(stream)?);
        let mode = FULL_PRECISION_REDUCTIONS | if allow_tf32 { TF32_MATH } else { 0 };
        let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
        let place = spares.iter().position(|it| it.0 == stream.device() && it.2.is_completed());
        let mut handle = place.map_or(0, |place| spares.swap_remove(place).1);
        drop(spares);
        // SAFETY: each function has that type. The handle is ours alone, and of the current context.
        unsafe {
            let gemm = library.symbol(c"cublasGemmStridedBatchedEx")?;
            if handle == 0 {
                let create: Create = library.symbol(c"cublasCreate_v2")?;
                check("cublasCreate", current.making_room(ALLOC_FAILED, || create(&mut handle)))?;
            }
            let blas = Self { stream: stream.clone(), handle, gemm };
            let set_stream: Set<*mut c_void> = library.symbol(c"cublasSetStream_v2")?;
            check("cublasSetStream", set_stream(handle, current.stream()))?;
            let set_mode: Set<c_int> = library.symbol(c"cublasSetMathMode")?;
            check("cublasSetMathMode", set_mode(handle, mode))?;
            Ok(blas)
        }
    }

    /// Halves are multiplied and summed as `f32`, and rounded once. `product` is not empty.
    pub fn matmul(
        &self,
        a: TensorRef<'_>,
        b: TensorRef<'_>,
        product: &mut TensorMut<'_>,
    ) -> Result<(), Fault> {
        let unfit = || format!("it can't multiply {a:?} by {b:?} on a GPU");
        let (whole, dtype) = (*product.layout(), product.element_type());
        let (&[ref batch @ .., rows, columns], &[.., inner]) = (whole.shape(), a.shape()) else {
            return Err(unfit().into());
        };
        let (kind, compute) = match dtype.dtype() {
            Some(DType::F32) => (0, COMPUTE_32F),
            Some(DType::F64) => (1, COMPUTE_64F),
            Some(DType::F16) => (2, COMPUTE_32F),
            Some(DType::BF16) => (14, COMPUTE_32F),
            _ => return Err(unfit().into()),
        };
        let fits = a.element_type() == dtype && b.element_type() == dtype && whole.is_contiguous();
        require!(fits, "{}", unfit());
        if inner == 0 {
            return Ok(product.clear()?);
        }
        let suits =
            |tall: &Layout| Matrix::of(tall).is_some() && tall.shape()[0] <= c_int::MAX as usize;
        let (left, right) =
            crate::run::matmul::arrange([a, b], batch, [rows, inner, columns], suits)?;
        let (left_form, right_form) =
            Matrix::of(&left).zip(Matrix::of(&right)).ok_or_else(unfit)?;
        let rows = left.shape()[left.rank() - 2];
        let [Ok(m), Ok(n), Ok(k)] = [rows, columns, inner].map(c_int::try_from) else {
            return Err(format!("{}: cuBLAS takes no size over {}", unfit(), c_int::MAX).into());
        };
        let (singles, doubles) = ([1f32, 0.0], [1f64, 0.0]);
        let [one, zero] = [0, 1].map(|at| match compute {
            COMPUTE_64F => ptr::from_ref(&doubles[at]).cast(),
            _ => ptr::from_ref(&singles[at]).cast(),
        });

        let (size, current) = (dtype.bits() / 8, Current::of(&self.stream)?);
        let (run, outer) = Axis::split(&left, &right);
        let matrices = whole.len() / (rows * columns);
        let mut done = 0;
        while done < matrices {
            let (mut place, mut offsets) = (done, [0; 2]);
            for axis in [&run].into_iter().chain(&outer) {
                offsets = [0, 1].map(|side| offsets[side] + place % axis.size * axis.strides[side]);
                place /= axis.size;
            }
            let count = (run.size - done % run.size).min(MAX_BATCH);
            let [a, b] = [(a, offsets[0]), (b, offsets[1])]
                .map(|(x, at)| x.as_ptr().wrapping_add(at * size));
            let c = product.as_mut_ptr().wrapping_add(done * rows * columns * size);
            // cuBLAS is column-major, and so is asked for the transpose: B's times A's.
            // SAFETY: `count` matrices of each operand, under layouts that only regroup their own.
            // The factors are read before the call returns.
            #[rustfmt::skip]
            let status = current.making_room(ALLOC_FAILED, || unsafe {
                (self.gemm)(
                    self.handle, right_form.is_transposed.into(), left_form.is_transposed.into(), n, m, k,
                    one, b, kind, right_form.leading, run.strides[1] as i64,
                    a, kind, left_form.leading, run.strides[0] as i64,
                    zero, c, kind, n, (rows * columns) as i64,
                    count as c_int, compute, DEFAULT_ALGORITHM,
                )
            });
            check("cublasGemmStridedBatchedEx", status)?;
            done += count;
        }
        Ok(())
    }
}

/// A batch axis, with its stride in each operand.
struct Axis {
    size: usize,
    strides: [usize; 2],
}

impl Axis {
    /// The innermost run of evenly spaced matrices, which one call takes, and the axes outside it.
    fn split(left: &Layout, right: &Layout) -> (Axis, Vec<Axis>) {
        let mut axes: Vec<Axis> = Vec::new();
        for axis in (0..left.rank() - 2).rev().filter(|&axis| left.shape()[axis] > 1) {
            let (size, strides) = (left.shape()[axis], [left, right].map(|it| it.strides()[axis]));
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|it| it * inner.size) == strides => {
                    inner.size *= size
                }
                _ => axes.push(Axis { size, strides }),
            }
        }
        (if axes.is_empty() { Axis { size: 1, strides: [0; 2] } } else { axes.remove(0) }, axes)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if let Ok(end) = self.stream.record() {
            let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
            spares.push((self.stream.device(), self.handle, end));
        }
    }
}

fn check(call: &'static str, code: c_int) -> Result<(), Error> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the function has this type, and gives a constant C string for any status.
    let meaning = unsafe {
        type Explain = unsafe extern "C" fn(c_int) -> *const c_char;
        CStr::from_ptr(Library::cublas()?.symbol::<Explain>(c"cublasGetStatusString")?(code))
    };
    Err(Error::Cuda {
        call,
        code,
        reason: format!("{} (status {code})", meaning.to_string_lossy()),
    })
}
