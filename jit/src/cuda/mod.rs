//! Compiles, caches, loads and launches any CUDA C++.
//!
//! A [`Kernel`](crate::Kernel) needs nothing from here: it runs wherever its tensors are.
//!
//! ```no_run
//! use rankwise_devices::{DType, Device, DeviceId, Tensor};
//! use rankwise_jit::{Jit, cuda::Module};
//!
//! let source = r#"extern "C" __global__ void ramp(int *to) { to[threadIdx.x] = threadIdx.x; }"#;
//! let device = Device::open(DeviceId::Cuda(0))?;
//! let ramp = Module::compile(&Jit::from_env()?, device.id(), source)?.function("ramp")?;
//!
//! let mut numbers = Tensor::zeros(&device, DType::I32, &[4])?;
//! let to = numbers.as_mut()?.as_mut_ptr();
//! // SAFETY: the kernel takes a pointer, and writes four numbers there, on their own stream.
//! unsafe { ramp.launch(device.stream(), [1, 1, 1], [4, 1, 1], &[(&raw const to).cast()])? };
//! assert_eq!(numbers.to_vec::<i32>()?, [0, 1, 2, 3]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Kernels on a GPU
//!
//! A kernel's result has the same bits as on the CPU, apart from those of a NaN. Arithmetic is not
//! contracted and keeps denormals, division and square roots are correctly rounded, and the other
//! functions use the CPU's formulas. Reductions follow the CPU's order, and use no atomics.
//!
//! A program is compiled when a call first needs one of its *variants*. A variant depends on the
//! number of dimensions after merging, on which tensors are dense, broadcast or aligned, on whether
//! indices need 64 bits, and on the kind of call below. Where a reduced line stays in registers, its
//! length counts too, rounded up to one of a few sizes. Other lengths, strides and scalars cause no
//! compilation.
//!
//! | Call | How it runs | Launches |
//! |---|---|---|
//! | Elementwise, with aligned rows that are dense or broadcast | Loads of 16 bytes | 1 |
//! | Other elementwise | Single elements, and a transposed tensor in tiles if its lengths allow | 1 |
//! | Several sweeps, as in softmax, of rows up to 16,384 or columns up to 512 | A line is read once, if the registers can hold it | 1 |
//! | Other lines up to 2,048 | Each sweep reads the line | 1 |
//! | Longer lines | Blocks of 2,048 are spread over the card, and joined in scratch memory | 2 for a sum, 5 for softmax |
//!
//! A program may have 131,072 primitives, counted once for each sweep over the elements. Its
//! parameters may take 32,764 bytes: 8 for each scalar, each tensor, and each merged dimension of a
//! tensor. Beyond either limit the error is [`TooLargeForGpu`](crate::Error::TooLargeForGpu).
//! NVRTC 12.0 refuses more than 4,096 bytes of parameters.
//!
//! # Compiling and loading
//!
//! NVRTC makes machine code for the card's own architecture, so it must know that card. The code
//! goes into the JIT's [cache](crate::native::Cache), under a key made of the source, the options,
//! the architecture, and NVRTC's version and file size.
//!
//! A compilation may take 5 minutes, or as long as `RANKWISE_JIT_TIMEOUT` says. It then fails with
//! [`Timeout`](crate::native::Error::Timeout). NVRTC 12.8 and later are told to stop. A compilation
//! that does not stop keeps its thread until it ends.
//!
//! Loading code may wait for all of the card's streams. So make a variant's first call while no
//! stream is waiting for something that the calling thread has yet to do.
//!
//! A kernel may be dropped while its work is queued, and dropping never waits. Once a card has 32
//! variants whose kernels are gone, the next load waits for the card and unloads them. Keep a kernel
//! for as long as a CUDA graph that has captured it. A [`Module`] of your own is never unloaded.

mod call;
mod module;
mod nvrtc;
mod outline;
mod plan;
mod source;
#[cfg(test)]
mod tests;
mod variant;

pub(crate) use self::call::Code;
pub use self::module::{Function, Module};
