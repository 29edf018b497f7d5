//! Code on a GPU.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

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

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

type Load = unsafe extern "C" fn(*mut Handle, *const u8) -> c_int;
type Find = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int;
#[rustfmt::skip]
type Launch = unsafe extern "C" fn(
    Handle, u32, u32, u32, u32, u32, u32, u32, *mut c_void, *const *const c_void, *mut c_void,
) -> c_int;
type Unload = unsafe extern "C" fn(Handle) -> c_int;
type Synchronize = unsafe extern "C" fn() -> c_int;

/// Once a card has this many modules that nobody holds, the next load unloads them.
const MOST_UNUSED: usize = 32;

type Loaded = HashMap<(DeviceId, Key), Arc<Module>>;

fn loaded() -> MutexGuard<'static, Loaded> {
    static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
    LOADED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Your own compiled code on one GPU.
///
/// It stays loaded until the process ends, because this handle and its [`Function`]s can be copied
/// freely. Equal sources share one module. Code that is generated without end belongs in a
/// [`Kernel`](crate::Kernel), which is unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    device: DeviceId,
    handle: Handle,
}

impl Module {
    /// A module that is never unloaded.
    pub(crate) fn through(cache: &Cache, device: DeviceId, source: &str) -> Result<Module> {
        Ok(**ManuallyDrop::new(Self::hold(cache, device, source)?))
    }

    /// The module's functions may be launched only while the result lives. They need not have run
    /// when it is dropped.
    pub(super) fn hold(cache: &Cache, device: DeviceId, source: &str) -> Result<Arc<Module>> {
        let nvrtc = Nvrtc::new(Card::get(device)?.compute_capability())?;
        let key = nvrtc.key(source)?;
        let cubin = nvrtc.cubin(cache, &key, source)?;
        let key = (device, if includes(source) { key.with(&cubin) } else { key });
        if let Some(module) = loaded().get(&key) {
            return Ok(Arc::clone(module));
        }
        // No lock is held meanwhile, since these calls may wait for the card.
        let (stream, mut handle) = (any_stream(device)?, Handle(null_mut()));
        let current = Current::of(&stream)?;
        unload_unused(&current)?;
        // SAFETY: that is the function's type, and the image is whole, as NVRTC made it.
        check("cuModuleLoadData", unsafe {
            let load = Library::driver()?.symbol::<Load>(c"cuModuleLoadData")?;
            current.making_room(OUT_OF_MEMORY, || load(&mut handle, cubin.as_ptr()))
        })?;
        let ours = Arc::new(Self { device, handle });
        let first = Arc::clone(loaded().entry(key).or_insert_with(|| Arc::clone(&ours)));
        if !Arc::ptr_eq(&first, &ours) {
            // SAFETY: another thread loaded it first, and nobody has seen this copy.
            unsafe { ours.unload(&current) }?;
        }
        Ok(first)
    }

    /// # Safety
    /// None of its kernels is queued, or will be.
    unsafe fn unload(&self, _: &Current<'_>) -> Result<()> {
        // SAFETY: that is the function's type, and the module's context is current.
        let code = unsafe { Library::driver()?.symbol::<Unload>(c"cuModuleUnload")?(self.handle) };
        Ok(check("cuModuleUnload", code)?)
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

/// Unloading waits for the whole card. So it is done just before a load, which may wait in the same
/// way, and never in a drop or on another thread, where it could keep out of the driver a thread
/// that a stream is waiting for.
fn unload_unused(current: &Current<'_>) -> Result<()> {
    let is_unused = |key: &(DeviceId, Key), module: &mut Arc<Module>| {
        key.0 == current.card().id() && Arc::get_mut(module).is_some()
    };
    let mut all = loaded();
    if all.iter_mut().map(|(key, it)| usize::from(is_unused(key, it))).sum::<usize>() < MOST_UNUSED
    {
        return Ok(());
    }
    let unused = Vec::from_iter(all.extract_if(is_unused));
    drop(all);
    // SAFETY: that is the function's type. Nobody can launch their kernels any more, and those that
    // were queued have run once it returns.
    unsafe {
        let synchronize = Library::driver()?.symbol::<Synchronize>(c"cuCtxSynchronize")?;
        check("cuCtxSynchronize", synchronize())?;
        unused.iter().try_for_each(|(_, module)| module.unload(current))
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
