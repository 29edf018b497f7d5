//! A model that the library has made ready to run.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, PoisonError};
use std::{fmt, ptr};

use rankwise_devices::{DType, Device, DeviceId, Tensor, TensorMut, TensorRef};
use rankwise_runtime::engine::EngineError;

use super::allocator::Bridge;
use super::api::{Object, Owned, Text};
use super::cuda::Provider;
use super::{Runtime, value};
use crate::{Options, Result};

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Bytes(&'a [u8]),
    /// For a model with weights in files beside it.
    File(&'a Path),
}

pub(crate) struct Session {
    runtime: &'static Runtime,
    /// Released before the bridge, through which it frees its weights.
    session: Owned,
    /// An `Arc` only so that the library may keep a pointer to it.
    bridge: Arc<Bridge>,
    /// It keeps the session's stream alive.
    gpu: Option<Provider>,
}

// SAFETY: a session may be run from several threads at once, and released from any.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    pub(crate) fn new(source: Source<'_>, device: &Device, options: &Options) -> Result<Self> {
        let runtime = Runtime::load()?;
        let gpu =
            (device.id() != DeviceId::Cpu).then(|| Provider::new(runtime, device)).transpose()?;
        let host = if gpu.is_some() { Device::cpu() } else { device.clone() };
        let bridge = Arc::new(Bridge::new(runtime, host));
        let settings = settings(runtime, options.threads).map_err(EngineError::InvalidModel)?;
        let invalid = |message| explain(&bridge, EngineError::InvalidModel(message));
        let create = || create(runtime, &bridge, source, &settings).map_err(invalid);
        let session = match &gpu {
            Some(gpu) => gpu.enter([], || {
                gpu.append(&settings, options.allow_tf32)?;
                gpu.with_memory(create)
            })?,
            None => create()?,
        };
        Ok(Self { runtime, session, bridge, gpu })
    }

    /// Each output's type and shape as the library has inferred them, or `None` if it is no tensor.
    /// An unknown rank comes back as 0.
    pub(crate) fn outputs(&self) -> Result<Vec<Option<value::TensorType>>> {
        let (api, session) = (&self.runtime.api, self.session.0);
        // SAFETY: the index is below the count, and the tensor's part is borrowed from `info`.
        let output = |index| unsafe {
            let info = api.make(api.release_type_info, |out| {
                (api.session_get_output_type_info)(session, index, out)
            })?;
            let tensor =
                api.get(ptr::null_mut(), |out| (api.cast_type_info_to_tensor_info)(info.0, out))?;
            (!tensor.is_null()).then(|| value::describe(api, tensor)).transpose()
        };
        // SAFETY: a plain query.
        let count = unsafe { api.get(0, |out| (api.session_get_output_count)(session, out)) };
        count.and_then(|count| (0..count).map(output).collect()).map_err(EngineError::InvalidModel)
    }

    /// Writes each output into its memory, and returns in order those that have none.
    pub(crate) fn run(
        &self,
        inputs: &[(&CStr, TensorRef<'_>)],
        outputs: &mut [(&CStr, Option<TensorMut<'_>>)],
    ) -> Result<Vec<Tensor>> {
        let Some(gpu) = &self.gpu else { return self.run_in_order(inputs, outputs) };
        let written = outputs.iter().filter_map(|it| it.1.as_ref()?.stream());
        let homes = Vec::from_iter(inputs.iter().filter_map(|it| it.1.stream()).chain(written));
        let made = gpu.enter(homes, || {
            let copies =
                inputs.iter().map(|it| gpu.aligned_copy(it.1)).collect::<Result<Vec<_>>>()?;
            let inputs = inputs.iter().zip(&copies);
            let inputs = inputs
                .map(|(&(name, given), copy)| (name, copy.as_ref().map_or(given, Tensor::as_ref)));
            let inputs = Vec::from_iter(inputs);
            // For its nodes on the CPU, the library copies to and from the GPU outside our stream.
            gpu.device().stream().record()?.synchronize()?;
            gpu.with_memory(|| self.run_in_order(&inputs, outputs))
        })?;
        made.iter().map(|tensor| Ok(tensor.to_device(gpu.device())?)).collect()
    }

    /// The outputs that it returns are in host memory.
    fn run_in_order(
        &self,
        inputs: &[(&CStr, TensorRef<'_>)],
        outputs: &mut [(&CStr, Option<TensorMut<'_>>)],
    ) -> Result<Vec<Tensor>> {
        let (runtime, api, gpu) = (self.runtime, &self.runtime.api, self.gpu.as_ref());
        // SAFETY: the values end with this call, and the library never writes an input.
        let wrap_input = |(_, it): &(_, TensorRef)| unsafe {
            value::wrap(runtime, gpu, *it, it.as_ptr().cast_mut())
        };
        let given = inputs.iter().map(wrap_input).collect::<Result<Vec<_>>>()?;
        let wrap_output = |(_, memory): &mut (_, Option<TensorMut>)| match memory {
            Some(tensor) => {
                let start = tensor.as_mut_ptr();
                // SAFETY: the memory is borrowed for writing until this call ends.
                unsafe { value::wrap(runtime, gpu, tensor.as_ref(), start) }
            }
            None => Ok(Owned(ptr::null_mut(), api.release_value)),
        };
        let bound = outputs.iter_mut().map(wrap_output).collect::<Result<Vec<_>>>()?;

        let input_names: Vec<Text> = inputs.iter().map(|input| input.0.as_ptr()).collect();
        let output_names: Vec<Text> = outputs.iter().map(|output| output.0.as_ptr()).collect();
        let objects = |values: &[Owned]| values.iter().map(|it| it.0).collect::<Vec<Object>>();
        let (arguments, mut results) = (objects(&given), objects(&bound));
        // SAFETY: each list is as long as its count. The library checks names, types and shapes.
        let outcome = unsafe {
            api.check((api.run)(
                self.session.0,
                ptr::null_mut(),
                input_names.as_ptr(),
                arguments.as_ptr(),
                arguments.len(),
                output_names.as_ptr(),
                results.len(),
                results.as_mut_ptr(),
            ))
        };
        let made = results.into_iter().zip(&bound).filter(|(_, bound)| bound.0.is_null());
        let made: Vec<Owned> = made.map(|(it, _)| Owned(it, api.release_value)).collect();
        // A model may put any byte into a bool, and a write through a view mends that.
        for tensor in outputs.iter_mut().filter_map(|output| output.1.as_mut()) {
            if tensor.element_type() == DType::Bool.into() && gpu.is_none() {
                tensor.view_mut()?.write(|_| ());
            }
        }
        outcome.map_err(|message| explain(&self.bridge, EngineError::Failed(message)))?;
        gpu.map_or(Ok(()), |gpu| made.iter().try_for_each(|value| gpu.require_on_host(value)))?;
        // SAFETY: the run succeeded, so each is a value. `given` and `bound` are still held.
        made.into_iter().map(|it| unsafe { value::adopt(api, &self.bridge, it) }).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The library frees GPU memory through CUDA's runtime, which would give a thread that has
        // no current context one on GPU 0.
        if let Some(gpu) = &self.gpu {
            let released = Owned(ptr::null_mut(), self.session.1);
            let session = std::mem::replace(&mut self.session, released);
            let _it_is_released_either_way = gpu.enter([], move || {
                drop(session);
                Ok(())
            });
        }
    }
}

/// The session's options. With 0 threads, the library chooses.
fn settings(runtime: &Runtime, threads: usize) -> Result<Owned, String> {
    let (api, threads) = (&runtime.api, c_int::try_from(threads).unwrap_or(c_int::MAX));
    // SAFETY: the calls are as the header declares them.
    unsafe {
        let options =
            api.make(api.release_session_options, |out| (api.create_session_options)(out))?;
        api.check((api.set_intra_op_num_threads)(options.0, threads))?;
        api.check((api.disable_cpu_mem_arena)(options.0))?;
        let (key, on) = (c"session.use_env_allocators".as_ptr(), c"1".as_ptr());
        api.check((api.add_session_config_entry)(options.0, key, on))?;
        Ok(options)
    }
}

fn create(
    runtime: &Runtime,
    bridge: &Bridge,
    source: Source<'_>,
    options: &Owned,
) -> Result<Owned, String> {
    let api = &runtime.api;
    let path = match source {
        Source::File(path) => {
            CString::new(path.as_os_str().as_bytes()).map_err(|it| it.to_string())?
        }
        Source::Bytes(_) => CString::default(),
    };
    // SAFETY: the calls are as the header declares them. The session keeps the allocator that was
    // registered when it was made, and the caller keeps that alive for as long.
    unsafe {
        let environment = runtime.environment.lock().unwrap_or_else(PoisonError::into_inner);
        api.check((api.register_allocator)(*environment, ptr::from_ref(bridge).cast_mut().cast()))?;
        let session = api.make(api.release_session, |out| match source {
            Source::File(_) => (api.create_session)(*environment, path.as_ptr(), options.0, out),
            Source::Bytes(it) => {
                (api.create_session_from_array)(*environment, it.as_ptr(), it.len(), options.0, out)
            }
        });
        api.check((api.unregister_allocator)(*environment, runtime.host_memory))?;
        session
    }
}

/// The allocator's own error says more than the library's `std::bad_alloc`.
fn explain(bridge: &Bridge, error: EngineError) -> EngineError {
    bridge
        .take_refusal()
        .filter(|_| error.to_string().contains("bad_alloc"))
        .map_or(error, EngineError::Device)
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a session of {:?}", self.runtime)
    }
}
