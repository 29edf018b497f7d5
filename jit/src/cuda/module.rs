//! Code on a GPU.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, PoisonError};

use rankwise_devices::cuda::{Card, Current, Library, check, stream_from_raw};
use rankwise_devices::{DeviceId, Stream};

use super::nvrtc::{Nvrtc, includes};
use crate::native::{Cache, Key};
use crate::{Error, Result};

// The driver's codes. It needs memory for code and for stacks.
const OUT_OF_MEMORY: c_int = 2;
const NOT_FOUND: c_int = 500;

#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: any thread may use the driver's handles, and these are never released.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

type Load = unsafe extern "C" fn(*mut Handle, *const u8) -> c_int;
type Find = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int;
#[rustfmt::skip]
type Launch = unsafe extern "C" fn(
    Handle, u32, u32, u32, u32, u32, u32, u32, *mut c_void, *const *const c_void, *mut c_void,
) -> c_int;

/// Compiled code on one GPU. It stays there until the process ends, since queued work may need it
/// at any time, and unloading would wait for all of the card's streams.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    device: DeviceId,
    handle: Handle,
}

impl Module {
    pub(crate) fn through(cache: &Cache, device: DeviceId, source: &str) -> Result<Module> {
        static LOADED: LazyLock<Mutex<HashMap<(DeviceId, Key), Module>>> =
            LazyLock::new(Mutex::default);
        let loaded = || LOADED.lock().unwrap_or_else(PoisonError::into_inner);

        let nvrtc = Nvrtc::new(Card::get(device)?.compute_capability())?;
        let key = nvrtc.key(source)?;
        let cubin = nvrtc.cubin(cache, &key, source)?;
        let key = if includes(source) { key.with(&cubin) } else { key };
        if let Some(&module) = loaded().get(&(device, key)) {
            return Ok(module);
        }
        // No lock is held meanwhile. Threads that race load a copy each, which does no harm.
        let (stream, mut handle) = (any_stream(device)?, Handle(null_mut()));
        let current = Current::of(&stream)?;
        // SAFETY: that is the function's type, and the image is whole, as NVRTC made it.
        check("cuModuleLoadData", unsafe {
            let load = Library::driver()?.symbol::<Load>(c"cuModuleLoadData")?;
            current.making_room(OUT_OF_MEMORY, || load(&mut handle, cubin.as_ptr()))
        })?;
        Ok(*loaded().entry((device, key)).or_insert(Self { device, handle }))
    }

    /// Finds a kernel that is `extern "C" __global__`.
    ///
    /// # Errors
    /// [`Error::NoFunction`].
    pub fn function(&self, name: &str) -> Result<Function> {
        let missing = || Error::NoFunction { name: name.to_owned() };
        let text = CString::new(name).map_err(|_| missing())?;
        let (driver, mut handle) = (Library::driver()?, Handle(null_mut()));
        let stream = any_stream(self.device)?;
        let current = Current::of(&stream)?;
        // SAFETY: these are the functions' types, and the module is loaded.
        let (code, launch) = unsafe {
            let find = driver.symbol::<Find>(c"cuModuleGetFunction")?;
            (
                current
                    .making_room(OUT_OF_MEMORY, || find(&mut handle, self.handle, text.as_ptr())),
                driver.symbol(c"cuLaunchKernel")?,
            )
        };
        if code == NOT_FOUND {
            return Err(missing());
        }
        check("cuModuleGetFunction", code)?;
        Ok(Function { device: self.device, handle, launch })
    }
}

/// A stream through which to make a card's context current.
fn any_stream(device: DeviceId) -> Result<Stream> {
    // SAFETY: null is the legacy stream, which every card has. Nothing is queued on it.
    Ok(unsafe { stream_from_raw(device, null_mut()) }?)
}

/// A kernel of a [`Module`].
#[derive(Clone, Copy, Debug)]
pub struct Function {
    device: DeviceId,
    handle: Handle,
    launch: Launch,
}

impl Function {
    /// Queues the kernel on a stream, as `grid` blocks of `block` threads. Each of `parameters`
    /// points to the value of one of the kernel's, which is copied before this returns.
    ///
    /// # Errors
    /// [`Error::Device`], if the stream is another device's or the driver refuses the launch. A
    /// fault of the running kernel is reported by whatever next waits for the GPU.
    ///
    /// # Safety
    /// The parameters are all there, with the kernel's types, and the kernel is sound for them.
    /// Until it has run, the memory that it uses stays valid, and no other stream races with it:
    /// see [`Stream::borrowing`].
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: [u32; 3],
        block: [u32; 3],
        parameters: &[*const c_void],
    ) -> Result<()> {
        let (expected, actual) = (self.device, stream.device());
        if actual != expected {
            return Err(rankwise_devices::Error::WrongDevice { expected, actual }.into());
        }
        let (current, [a, b, c], [x, y, z]) = (Current::of(stream)?, grid, block);
        let (stream, parameters) = (current.stream(), parameters.as_ptr());
        // SAFETY: as the caller promises, and the function's context is current.
        let code = current.making_room(OUT_OF_MEMORY, || unsafe {
            (self.launch)(self.handle, a, b, c, x, y, z, 0, stream, parameters, null_mut())
        });
        Ok(check("cuLaunchKernel", code)?)
    }
}
