//! Launches the kernels of `kernels.cu`. The host's forms of them are in `host.rs`.

use std::ptr;

use rankwise_devices::cuda::Card;
use rankwise_devices::{DType, ElementType, QuantizedKind, Stream, TensorMut, TensorRef};
use rankwise_jit::Jit;
use rankwise_jit::cuda::{Function, Module};

use crate::Fault;
use crate::error::require;
use crate::packed::is_packed;

const SOURCE: &str = include_str!("kernels.cu");
/// As in `kernels.cu`.
const BLOCK: usize = 256;
/// As many threads as a multiprocessor holds at once, at most.
const THREADS_EACH: usize = 2048;

type Outcome = Result<(), Fault>;

/// Its callers pass tensors whose home is `stream`.
pub struct Kernels {
    stream: Stream,
    /// How many fill the GPU.
    threads: usize,
    /// For units of 1, 2, 4, 8 and 16 bytes.
    gather: [Function; 5],
    scatter_f32: Function,
    scatter_f64: Function,
    positions: Function,
    unpack: Function,
    pack: Function,
}

/// As in `kernels.cu`.
#[repr(C)]
struct Indexed {
    target: *mut u8,
    source: *const u8,
    indices: *const u8,
    index_size: i64,
    rows: usize,
    width: usize,
    count: usize,
}

/// Queues `function` on enough threads for `work` pieces.
macro_rules! launch {
    ($kernels:ident, $function:expr, $work:expr, $($parameter:expr),*) => {{
        let blocks = $work.clamp(1, $kernels.threads).div_ceil(BLOCK) as u32;
        let (grid, block) = ([blocks, 1, 1], [BLOCK as u32, 1, 1]);
        Ok($function.launch(&$kernels.stream, grid, block, &[$(ptr::from_ref(&$parameter).cast()),*])?)
    }};
}

impl Kernels {
    pub fn new(jit: &Jit, stream: &Stream) -> Result<Self, Fault> {
        let module = Module::compile(jit, stream.device(), SOURCE)?;
        let gather = |bytes: u8| module.function(&format!("gather_{bytes}"));
        Ok(Self {
            stream: stream.clone(),
            threads: Card::get(stream.device())?.multiprocessors().max(1) as usize * THREADS_EACH,
            gather: [gather(1)?, gather(2)?, gather(4)?, gather(8)?, gather(16)?],
            scatter_f32: module.function("scatter_f32")?,
            scatter_f64: module.function("scatter_f64")?,
            positions: module.function("positions")?,
            unpack: module.function("unpack")?,
            pack: module.function("pack")?,
        })
    }

    pub fn lookup(
        &self,
        table: TensorRef<'_>,
        indices: TensorRef<'_>,
        rows: &mut TensorMut<'_>,
    ) -> Outcome {
        self.gather(table, indices, rows, table.shape()[0], 0)
    }

    pub fn pick(
        &self,
        rows: TensorRef<'_>,
        indices: TensorRef<'_>,
        picked: &mut TensorMut<'_>,
    ) -> Outcome {
        let count = rows.shape()[rows.shape().len() - 1];
        self.gather(rows, indices, picked, count, count)
    }

    fn gather(
        &self,
        source: TensorRef<'_>,
        indices: TensorRef<'_>,
        target: &mut TensorMut<'_>,
        count: usize,
        step: usize,
    ) -> Outcome {
        let (rows, index_size) = (indices.layout().len(), index_size(indices)?);
        let row_bytes = bytes(target.as_ref())? / rows.max(1);
        let reach = step.saturating_mul(rows.saturating_sub(1)).saturating_add(count);
        let fits = reach.saturating_mul(row_bytes) <= bytes(source)?;
        require!(fits, "it can't fill {target:?} from {source:?}");
        let (target, source, indices) = (target.as_mut_ptr(), source.as_ptr(), indices.as_ptr());
        let power = (target.addr() | source.addr() | row_bytes | 16).trailing_zeros() as usize;
        let width = row_bytes >> power;
        let indexed = Indexed { target, source, indices, index_size, rows, width, count };
        // SAFETY: the kernel's parameters. It writes `rows` rows of aligned units, and skips any
        // index that would lead past `reach`.
        unsafe { launch!(self, self.gather[power], rows * width, indexed, step) }
    }

    pub fn scatter(
        &self,
        source: TensorRef<'_>,
        indices: TensorRef<'_>,
        table: &mut TensorMut<'_>,
    ) -> Outcome {
        let (count, rows, index_size) =
            (table.shape()[0], indices.layout().len(), index_size(indices)?);
        let width = table.layout().len() / count.max(1);
        let fits = source.element_type() == table.element_type()
            && is_packed(source)
            && rows.checked_mul(width) == Some(source.layout().len());
        let function = match table.element_type().dtype() {
            Some(DType::F32) if fits => self.scatter_f32,
            Some(DType::F64) if fits => self.scatter_f64,
            _ => return Err(format!("it can't add {source:?} to {table:?}").into()),
        };
        table.clear()?;
        // Every group of rows reads all the indices, so there are no more than fill the GPU.
        let threads = width.max(1).next_multiple_of(BLOCK);
        let groups = 1usize << (self.threads / threads).min(count).min(rows).max(1).ilog2();
        let (target, source, indices) = (table.as_mut_ptr(), source.as_ptr(), indices.as_ptr());
        let indexed = Indexed { target, source, indices, index_size, rows, width, count };
        // SAFETY: the kernel's parameters. `clear` found the table contiguous, and the kernel skips
        // any index past its rows.
        unsafe { launch!(self, function, groups * threads, indexed, groups) }
    }

    pub fn positions(&self, target: &mut TensorMut<'_>) -> Outcome {
        require!(target.element_type() == DType::I64.into(), "{target:?} can't hold positions");
        let (count, to) = (bytes(target.as_ref())? / 8, target.as_mut_ptr());
        // SAFETY: the kernel's parameters, and that many elements.
        unsafe { launch!(self, self.positions, count, to, count) }
    }

    /// From 4-bit values to bytes, or back.
    pub fn repack(&self, source: TensorRef<'_>, target: &mut TensorMut<'_>) -> Outcome {
        let (count, sizes) = (source.layout().len(), (bytes(source)?, bytes(target.as_ref())?));
        let (to, from) = (target.as_mut_ptr(), source.as_ptr());
        match source.element_type() {
            ElementType::Quantized(halves) if sizes == (count.div_ceil(2), count) => {
                let sign: i32 = if halves.kind() == QuantizedKind::I4 { 0xF0 } else { 0 };
                // SAFETY: the kernel's parameters, and that many elements on each side.
                unsafe { launch!(self, self.unpack, count, to, from, count, sign) }
            }
            // SAFETY: as above.
            _ if sizes == (count, count.div_ceil(2)) => unsafe {
                launch!(self, self.pack, sizes.1, to, from, count)
            },
            _ => Err(format!("it can't repack {source:?} as {target:?}").into()),
        }
    }
}

fn bytes(tensor: TensorRef<'_>) -> Result<usize, Fault> {
    let bytes = tensor.element_type().bytes(tensor.layout().len()).filter(|_| is_packed(tensor));
    Ok(bytes.ok_or_else(|| format!("{tensor:?} is not contiguous"))?)
}

/// In bytes, and negative if they are signed.
fn index_size(indices: TensorRef<'_>) -> Result<i64, Fault> {
    use DType::*;
    match indices.element_type().dtype().filter(|_| is_packed(indices)) {
        Some(dtype @ (I8 | I16 | I32 | I64)) => Ok(-(dtype.size() as i64)),
        Some(dtype @ (U8 | U16 | U32 | U64)) => Ok(dtype.size() as i64),
        _ => Err(format!("{indices:?} are not contiguous indices").into()),
    }
}

#[cfg(test)]
mod tests {
    mod nvrtc {
        use std::ffi::{CString, c_char};
        use std::ptr::null;

        use rankwise_devices::cuda::Library;

        type Text = *const c_char;
        type Create = unsafe extern "C" fn(*mut usize, Text, Text, i32, Text, Text) -> i32;
        type Compile = unsafe extern "C" fn(usize, i32, *const Text) -> i32;

        #[test]
        #[ignore = "needs NVRTC"]
        fn nvidias_compiler_takes_the_kernels() {
            let nvrtc = Library::nvrtc().unwrap();
            let source = CString::new(super::super::SOURCE).unwrap();
            for architecture in [c"-arch=sm_80", c"-arch=sm_90"] {
                let (options, mut program) = ([architecture.as_ptr(), c"-std=c++17".as_ptr()], 0);
                // SAFETY: the functions have these types, and there are two options and no headers.
                unsafe {
                    let create: Create = nvrtc.symbol(c"nvrtcCreateProgram").unwrap();
                    let compile: Compile = nvrtc.symbol(c"nvrtcCompileProgram").unwrap();
                    assert_eq!(create(&mut program, source.as_ptr(), null(), 0, null(), null()), 0);
                    assert_eq!(compile(program, 2, options.as_ptr()), 0, "{architecture:?}");
                }
            }
        }
    }
}
