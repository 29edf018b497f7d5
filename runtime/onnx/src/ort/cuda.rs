//! The library's CUDA provider, on a device's own stream.

use std::ffi::{CString, c_int, c_void};
use std::{ptr, slice};

use rankwise_devices::{Device, DeviceId, Error, Stream, Tensor, TensorRef};
use rankwise_runtime::engine::EngineError;

use super::Runtime;
use super::api::{self, CUDA_VERSION, CudaApi, Object, Owned};
use crate::Result;

const NAME: &str = "CUDAExecutionProvider";
const HOST: c_int = 0;
/// The library's kernels take the alignment of their memory for granted.
const ALIGNMENT: usize = 64;

impl Runtime {
    /// Checks that this build of the library has a CUDA provider that rankwise can use. Whether
    /// NVIDIA's own libraries suit it shows only when an engine is made.
    ///
    /// # Errors
    /// [`EngineError::Unavailable`], which says what to install.
    pub fn require_cuda(&self) -> Result<()> {
        self.cuda_api().map(drop)
    }

    fn cuda_api(&self) -> Result<CudaApi> {
        let lacks = |what: String| {
            EngineError::Unavailable(format!(
                "{self:?} {what}. Install onnxruntime-gpu in place of onnxruntime, or set \
                 ORT_DYLIB_PATH to a build for CUDA"
            ))
        };
        let providers = self.providers().map_err(EngineError::Failed)?;
        if !providers.iter().any(|name| name == NAME) {
            return Err(lacks(format!("has no CUDA provider, but only {}", providers.join(", "))));
        }
        // SAFETY: the call is as the header declares it, and the table is checked for null.
        unsafe {
            let table = (self.base.get_api)(CUDA_VERSION);
            let api = (!table.is_null()).then(|| CudaApi::read(table));
            api.ok_or_else(|| lacks(format!("is older than 1.{CUDA_VERSION}, which a GPU needs")))
        }
    }

    fn providers(&self) -> Result<Vec<String>, String> {
        let (api, mut names, mut count) = (&self.api, ptr::null_mut(), 0);
        // SAFETY: the library gives that many C strings, one at least, until they are released.
        unsafe {
            api.check((api.get_available_providers)(&mut names, &mut count))?;
            let list = slice::from_raw_parts(names, count as usize);
            let list = list.iter().map(|&name| api::string(name)).collect();
            api.check((api.release_available_providers)(names, count)).map(|()| list)
        }
    }
}

/// What a session needs to run on one GPU.
pub(super) struct Provider {
    runtime: &'static Runtime,
    cuda: CudaApi,
    device: Device,
    ordinal: u32,
    /// The description of the GPU's memory.
    memory: Owned,
}

impl Provider {
    pub(super) fn new(runtime: &'static Runtime, device: &Device) -> Result<Self> {
        let DeviceId::Cuda(ordinal) = device.id() else {
            return Err(EngineError::Unsupported(format!(
                "ONNX models can't run on {}",
                device.id()
            )));
        };
        let cuda = runtime.cuda_api()?;
        // SAFETY: the call is as the header declares it: a plain allocator, and default memory.
        let memory = unsafe {
            runtime.api.make(cuda.release_memory_info, |out| {
                (cuda.create_memory_info)(c"Cuda".as_ptr(), 0, ordinal.cast_signed(), 0, out)
            })
        };
        let memory = memory.map_err(EngineError::Failed)?;
        Ok(Self { runtime, cuda, device: device.clone(), ordinal, memory })
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Runs `call` in order with the tensors of `homes`. The library changes the thread's current
    /// device, so that is put back afterwards.
    pub(super) fn enter<'s, T>(
        &self,
        homes: impl IntoIterator<Item = &'s Stream>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let stream = self.device.stream();
        with_raw(stream, |_| stream.borrowing(homes, call))??
    }

    /// Adds the provider to a session's options. The session must not outlive `self`.
    pub(super) fn append(&self, session: &Owned, allow_tf32: bool) -> Result<()> {
        let ordinal = CString::new(self.ordinal.to_string()).unwrap_or_default();
        let settings = [
            (c"device_id", ordinal.as_c_str()),
            (c"has_user_compute_stream", c"1"),
            (c"use_tf32", if allow_tf32 { c"1" } else { c"0" }),
            // Its arena shares the GPU with our cache, and so should not double as it grows.
            (c"arena_extend_strategy", c"kSameAsRequested"),
        ];
        let (keys, values) = (settings.map(|it| it.0.as_ptr()), settings.map(|it| it.1.as_ptr()));
        let (api, cuda) = (&self.runtime.api, &self.cuda);
        // SAFETY: the calls are as the header declares them. The stream is set last, since the
        // first update resets whatever it is not given, and lives as long as `self`.
        let append = |stream| unsafe {
            let own = api.make(cuda.release_cuda_options, |out| (cuda.create_cuda_options)(out))?;
            api.check((cuda.update_cuda_options)(
                own.0,
                keys.as_ptr(),
                values.as_ptr(),
                keys.len(),
            ))?;
            let key = c"user_compute_stream".as_ptr();
            api.check((cuda.update_cuda_option_with_value)(own.0, key, stream))?;
            api.check((cuda.append_cuda_provider)(session.0, own.0))
        };
        with_raw(self.device.stream(), append)?.map_err(|message| {
            EngineError::Unavailable(format!(
                "the CUDA provider of {:?} did not start: {message}. It needs the CUDA runtime, \
                 cuBLAS and cuDNN that it was built for, in the loader's path",
                self.runtime
            ))
        })
    }

    /// Makes a call, and if it finds no memory, makes it again after our cache has given its own back.
    pub(super) fn with_memory<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = call();
        let message = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let signs = ["Failed to allocate memory", "out of memory", "ALLOC_FAILED"];
        if !signs.iter().any(|sign| message.contains(sign)) {
            return outcome;
        }
        #[cfg(feature = "cuda")]
        rankwise_devices::cuda::Card::get(self.device.id())?.empty_cache();
        call()
    }

    /// A copy of an input on this GPU that starts where the library could not read it.
    pub(super) fn aligned_copy(&self, input: TensorRef<'_>) -> Result<Option<Tensor>> {
        let is_needed = input.device() == self.device.id() && !is_aligned(input);
        Ok(is_needed.then(|| input.to_tensor(&self.device)).transpose()?)
    }

    /// The description of the memory of a contiguous tensor on this GPU, and its length in bytes.
    pub(super) fn locate(&self, tensor: TensorRef<'_>) -> Result<(Object, usize)> {
        let (expected, actual, layout) = (self.device.id(), tensor.device(), tensor.layout());
        if actual != expected {
            return Err(Error::WrongDevice { expected, actual }.into());
        }
        tensor.stream().ok_or(Error::NoStream { device: actual })?;
        if !is_aligned(tensor) {
            let address = tensor.as_ptr().addr();
            return Err(Error::Misaligned { address, alignment: ALIGNMENT }.into());
        }
        match tensor.element_type().bytes(layout.len()) {
            Some(bytes) if layout.is_packed(tensor.element_type()) => Ok((self.memory.0, bytes)),
            _ => Err(EngineError::Argument(format!("{tensor:?} is not contiguous"))),
        }
    }

    /// A run leaves on the host the outputs that it was given no memory for. The host reads them,
    /// so that is not taken on trust.
    pub(super) fn require_on_host(&self, value: &Owned) -> Result<()> {
        let mut kind = -1;
        // SAFETY: the description is borrowed from the value, which the library checks is a tensor.
        unsafe {
            let describe = |out| (self.cuda.get_tensor_memory_info)(value.0, out);
            let memory =
                self.runtime.api.get(ptr::null_mut(), describe).map_err(EngineError::Failed)?;
            (self.cuda.memory_info_get_device_type)(memory, &mut kind);
        }
        let wrong = || EngineError::Failed("the library left an output outside host memory".into());
        (kind == HOST).then_some(()).ok_or_else(wrong)
    }
}

fn is_aligned(tensor: TensorRef<'_>) -> bool {
    tensor.layout().is_empty() || tensor.as_ptr().addr().is_multiple_of(ALIGNMENT)
}

/// Calls `call` with the `cudaStream_t`, in its context.
#[cfg(feature = "cuda")]
fn with_raw<T>(stream: &Stream, call: impl FnOnce(*mut c_void) -> T) -> Result<T> {
    let current = rankwise_devices::cuda::Current::of(stream)?;
    Ok(call(current.stream()))
}

#[cfg(not(feature = "cuda"))]
fn with_raw<T>(_: &Stream, _: impl FnOnce(*mut c_void) -> T) -> Result<T> {
    Err(EngineError::Unavailable("rankwise-onnx was built without its feature `cuda`".into()))
}
