//! The driver's functions.
//!
//! They take cudarc's types but are not called through it: it panics at a missing function, returns
//! codes as an enum that a later driver can outgrow, and its set varies with a program's features.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUstream};

use super::{Library, driver_version};
use crate::{Error, Result};

pub(super) const INVALID_VALUE: i32 = 1;
pub(super) const OUT_OF_MEMORY: i32 = 2;
pub(super) const NOT_READY: i32 = 600;

/// The first with stream ids, and with memory operations that need no kernel parameter.
const OLDEST: (u32, u32) = (12, 0);

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> i32,)*
        }

        impl Driver {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: each has the parameters that cuda.h declares.
                Ok(unsafe { Self { $($name: library.symbol(c_name(concat!(stringify!($name), "\0")))?,)* } })
            }
        }
    };
}

fn c_name(name: &str) -> &CStr {
    CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(i32, *mut *const c_char);
    cuGetErrorString(i32, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetId(CUstream, *mut u64);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamWaitValue32_v2(CUstream, CUdeviceptr, u32, c_uint);
    cuStreamWriteValue32_v2(CUstream, CUdeviceptr, u32, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
}

/// Calls a function of a [`Driver`], and makes a `Result` of its code.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

impl Driver {
    pub(super) fn load() -> Result<&'static Driver> {
        static LOADED: OnceLock<Result<Driver>> = OnceLock::new();
        let load = || match driver_version()? {
            (major, minor) if (major, minor) < OLDEST => Err(Error::MissingLibrary {
                name: "the CUDA driver",
                reason: format!("it is for CUDA {major}.{minor}, and 12.0 or later is needed"),
            }),
            _ => Self::resolve(Library::driver()?),
        };
        LOADED.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

/// Makes a `Result` of the code that the driver's function `call` returned, for those who call one
/// that they have from [`Library::symbol`].
///
/// # Errors
/// [`Error::Cuda`] unless it is 0.
#[inline]
pub fn check(call: &'static str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Cuda { call, code, reason: explain(code) }) }
}

#[cold]
fn explain(code: i32) -> String {
    let text = |function: unsafe extern "C" fn(i32, *mut *const c_char) -> i32| {
        let mut text = ptr::null();
        // SAFETY: on success it points to a constant C string.
        unsafe {
            let is_known = function(code, &mut text) == 0 && !text.is_null();
            is_known.then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let known =
        Driver::load().ok().and_then(|it| text(it.cuGetErrorName).zip(text(it.cuGetErrorString)));
    known.map_or_else(
        || format!("CUDA error {code}"),
        |(name, meaning)| format!("{meaning} ({name})"),
    )
}
