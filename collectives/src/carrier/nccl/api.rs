//! The part of `nccl.h` that is used, loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use rankwise_devices::cuda::Library;

/// 2.22.0, the first whose abort can be made in two steps.
const OLDEST: c_int = 22200;
pub(super) const SUCCESS: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 7;
const UNDEFINED: c_int = c_int::MIN;

pub(super) type Outcome = Result<(), String>;
pub(super) type Handle = *mut c_void;
pub(super) type Data = *mut u8;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

/// That of the oldest version. Later ones fill in what they have added.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    /// Padding at first, but a later version may read it.
    traffic_class: c_int,
}

impl Config {
    pub(super) fn new() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST as c_uint,
            blocking: 1,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: null(),
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
        }
    }
}

macro_rules! api {
    ($($field:ident = $name:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        pub(crate) struct Api {
            pub(crate) version: c_int,
            $(pub(super) $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Api {
            fn resolve(library: &Library, version: c_int) -> rankwise_devices::Result<Self> {
                // SAFETY: these are the functions' signatures in `nccl.h`.
                Ok(unsafe { Self { version, $($field: library.symbol($name)?,)* } })
            }
        }
    };
}

api! {
    error_string = c"ncclGetErrorString" (c_int) -> *const c_char;
    last_error = c"ncclGetLastError" (Handle) -> *const c_char;
    unique_id = c"ncclGetUniqueId" (*mut UniqueId) -> c_int;
    init = c"ncclCommInitRankConfig" (*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    async_error = c"ncclCommGetAsyncError" (Handle, *mut c_int) -> c_int;
    abort = c"ncclCommAbort" (Handle) -> c_int;
    destroy = c"ncclCommDestroy" (Handle) -> c_int;
    create_op = c"ncclRedOpCreatePreMulSum" (*mut c_int, *const u64, c_int, c_int, Handle) -> c_int;
    destroy_op = c"ncclRedOpDestroy" (c_int, Handle) -> c_int;
    group_start = c"ncclGroupStart" () -> c_int;
    group_end = c"ncclGroupEnd" () -> c_int;
    all_reduce = c"ncclAllReduce" (Data, Data, usize, c_int, c_int, Handle, Handle) -> c_int;
    reduce = c"ncclReduce" (Data, Data, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
    reduce_scatter = c"ncclReduceScatter" (Data, Data, usize, c_int, c_int, Handle, Handle) -> c_int;
    broadcast = c"ncclBroadcast" (Data, Data, usize, c_int, c_int, Handle, Handle) -> c_int;
    all_gather = c"ncclAllGather" (Data, Data, usize, c_int, Handle, Handle) -> c_int;
    send = c"ncclSend" (Data, usize, c_int, c_int, Handle, Handle) -> c_int;
    recv = c"ncclRecv" (Data, usize, c_int, c_int, Handle, Handle) -> c_int;
}

impl Api {
    /// NCCL, or why there is none to use.
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        let library = Library::nccl().map_err(|error| error.to_string())?;
        // SAFETY: its signature in `nccl.h`.
        let get_version: unsafe extern "C" fn(*mut c_int) -> c_int =
            unsafe { library.symbol(c"ncclGetVersion") }.map_err(|error| error.to_string())?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        if unsafe { get_version(&mut version) } != SUCCESS || version < OLDEST {
            return Err(format!("{} is older than NCCL 2.22", library.path().display()));
        }
        Self::resolve(library, version).map_err(|error| error.to_string())
    }

    pub(super) fn check(&self, call: &str, code: c_int) -> Outcome {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both return static text, and the second ignores its argument.
        let [reason, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(null_mut())].map(|text| {
                if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() }
            })
        };
        Err(format!("{call} gave {reason} (code {code}). {detail}").trim_end().to_owned())
    }

    /// A name under which ranks can find each other. NCCL listens for them from now on.
    pub(crate) fn unique_id(&self) -> Result<UniqueId, String> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.unique_id)(&mut id) }).map(|()| id)
    }
}
