//! The part of `nccl.h` that is used, loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rankwise_devices::DType;
use rankwise_devices::cuda::Library;

use crate::ReduceOp;
use crate::device::nccl_codes;

/// 2.18.0, whose configuration is the one below. Later versions fill in what they have added.
const OLDEST: c_int = 21800;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const UNDEFINED: c_int = c_int::MIN;
/// A launch usually settles within this, and joining takes far longer.
const YIELD: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(200);

pub(super) type Outcome = Result<(), String>;
type Handle = *mut c_void;
type Data = *mut u8;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    /// Padding in 2.18, but a later version may read it.
    traffic_class: c_int,
}

macro_rules! api {
    ($($field:ident = $name:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        pub(crate) struct Api {
            pub(crate) version: c_int,
            $($field: unsafe extern "C" fn($($parameter),*) -> $result,)*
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
            return Err(format!("{} is older than NCCL 2.18", library.path().display()));
        }
        Self::resolve(library, version).map_err(|error| error.to_string())
    }

    fn check(&self, call: &str, code: c_int) -> Outcome {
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

/// One of NCCL's operations. Lengths are in bytes, and for a divided buffer those of one part.
#[derive(Clone, Copy, Debug)]
pub(super) enum Primitive {
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
    Broadcast { root: usize },
    AllGather,
    Send { to: usize },
    Receive { from: usize },
}

const BYTES: c_int = 1;

/// A communicator, on the one thread that uses it, where its GPU's context is current.
pub(super) struct Comm {
    api: &'static Api,
    /// Boxed, like the configuration, since NCCL's own thread may use them while joining.
    handle: Box<Handle>,
    config: Box<Config>,
    stream: Handle,
}

impl Comm {
    pub(super) fn new(api: &'static Api, stream: Handle) -> Self {
        let config = Box::new(Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST as c_uint,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: null(),
            split_share: UNDEFINED,
            traffic_class: UNDEFINED,
        });
        Self { api, handle: Box::new(null_mut()), config, stream }
    }

    pub(super) fn join(&mut self, id: UniqueId, (rank, size): (usize, usize)) -> Outcome {
        let (rank, size) = (rank as c_int, size as c_int);
        // SAFETY: both pointers are valid for as long as the communicator is.
        let code = unsafe { (self.api.init)(&mut *self.handle, size, id, rank, &mut *self.config) };
        self.api.check("ncclCommInitRankConfig", code)
    }

    /// Waits until the last call has been carried out, as every other must, and reports any error.
    pub(super) fn settle(&self, is_aborted: impl Fn() -> bool) -> Outcome {
        let began = Instant::now();
        loop {
            let mut state = SUCCESS;
            // SAFETY: a live communicator, and a place for one code.
            let code = unsafe { (self.api.async_error)(*self.handle, &mut state) };
            self.api.check("ncclCommGetAsyncError", code)?;
            match state {
                IN_PROGRESS if is_aborted() => return Err("it was aborted".into()),
                IN_PROGRESS if began.elapsed() < YIELD => std::thread::yield_now(),
                IN_PROGRESS => std::thread::sleep(NAP),
                _ => return self.api.check("NCCL", state),
            }
        }
    }

    /// Makes one operation of the primitives that `issue` asks for.
    pub(super) fn group(&self, issue: impl FnOnce(&Self) -> Outcome) -> Outcome {
        // SAFETY: they take nothing, and come as a pair on this thread.
        self.api.check("ncclGroupStart", unsafe { (self.api.group_start)() })?;
        let issued = issue(self);
        // SAFETY: as above.
        issued.and(self.api.check("ncclGroupEnd", unsafe { (self.api.group_end)() }))
    }

    /// A send ignores `to`, and a receive `from`.
    ///
    /// # Safety
    ///
    /// Both are memory of this GPU that is as long as the primitive needs, and stays so until the
    /// stream has passed it.
    pub(super) unsafe fn issue(
        &self,
        primitive: Primitive,
        [from, to]: [Data; 2],
        bytes: usize,
        reduction: Option<(DType, ReduceOp)>,
    ) -> Outcome {
        let (api, comm, stream) = (self.api, *self.handle, self.stream);
        let (count, (dtype, op)) = match reduction {
            Some((dtype, op)) => {
                let lacking = || format!("it has no {op} of {dtype}");
                (bytes / dtype.component().size(), nccl_codes(dtype, op).ok_or_else(lacking)?)
            }
            None => (bytes, (BYTES, 0)),
        };
        // SAFETY: the caller's promise.
        let (name, code) = unsafe {
            match primitive {
                Primitive::AllReduce => {
                    ("ncclAllReduce", (api.all_reduce)(from, to, count, dtype, op, comm, stream))
                }
                Primitive::Reduce { root } => (
                    "ncclReduce",
                    (api.reduce)(from, to, count, dtype, op, root as c_int, comm, stream),
                ),
                Primitive::ReduceScatter => (
                    "ncclReduceScatter",
                    (api.reduce_scatter)(from, to, count, dtype, op, comm, stream),
                ),
                Primitive::Broadcast { root } => (
                    "ncclBroadcast",
                    (api.broadcast)(from, to, count, dtype, root as c_int, comm, stream),
                ),
                Primitive::AllGather => {
                    ("ncclAllGather", (api.all_gather)(from, to, count, dtype, comm, stream))
                }
                Primitive::Send { to } => {
                    ("ncclSend", (api.send)(from, count, dtype, to as c_int, comm, stream))
                }
                Primitive::Receive { from } => {
                    ("ncclRecv", (api.recv)(to, count, dtype, from as c_int, comm, stream))
                }
            }
        };
        api.check(name, code)
    }

    /// Aborting, unlike destroying, waits for no peer. After an operation's closing barrier there is
    /// nothing left for it to cut short.
    pub(super) fn abort(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: a live communicator, which is not used again.
            let code = unsafe { (self.api.abort)(*self.handle) };
            *self.handle = null_mut();
            if let Err(error) = self.api.check("ncclCommAbort", code) {
                log::warn!("{error}");
            }
        }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.abort();
    }
}
