//! What MPI launchers hand to a process: an inherited socket, or a PMIx library to load.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::{fs, io, ptr};

use rustix::fs::FileType;

/// A copy of a socket that this process inherited.
pub(crate) fn inherited_socket(descriptor: i32) -> io::Result<OwnedFd> {
    let refused = || io::Error::other(format!("descriptor {descriptor} is not the launcher's"));
    // The variable outlives the descriptor in a grandchild, where the number may be in other use.
    // One that is closed on exec cannot have been inherited.
    // SAFETY: these two commands touch no memory, and any number is a valid argument.
    let copy = unsafe {
        match libc::fcntl(descriptor, libc::F_GETFD) {
            0 => libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3),
            _ => -1,
        }
    };
    if copy < 0 {
        return Err(refused());
    }
    // SAFETY: the copy was just made, and nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    let is_socket = FileType::from_raw_mode(rustix::fs::fstat(&copy)?.st_mode) == FileType::Socket;
    if is_socket { Ok(copy) } else { Err(refused()) }
}

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *const c_char,
    number: u32,
    flag: bool,
    room_for_the_largest: [u64; 8],
}

impl Data {
    const EMPTY: Self = Self { room_for_the_largest: [0; 8] };
}

/// `pmix_info_t`. It is longer than the library's, so an array can have only one.
#[repr(C)]
struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Directive {
    fn turn_on(name: &str) -> Self {
        let (mut key, mut data) = ([0; 512], Data::EMPTY);
        key[..name.len()].copy_from_slice(name.as_bytes());
        data.flag = true;
        Self { key, flags: 0, value: Value { kind: PMIX_BOOL, data } }
    }
}

const PMIX_BOOL: u16 = 1;
const PMIX_STRING: u16 = 3;
const PMIX_UINT32: u16 = 14;
const PMIX_GLOBAL: u8 = 3;
const PMIX_RANK_WILDCARD: u32 = u32::MAX - 1;

type Info = *const Directive;
type Finalize = unsafe extern "C" fn(Info, usize) -> c_int;

/// The part of the PMIx client's interface that is the same since version 2.
struct Pmix {
    init: unsafe extern "C" fn(*mut Process, Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, Info, usize, *mut *mut Value) -> c_int,
    finalize: Finalize,
}

/// Passes rank 0's `text` to all ranks through PMIx. Blocks until all of them have called it.
///
/// A script may run several programs in turn, and fences hang now and then once a rank has
/// connected anew. So each rank leaves a copy with its launcher, and later calls return that.
pub(crate) fn pmix_broadcast(key: &CStr, text: &str) -> io::Result<String> {
    let outcome = in_session(|pmix, me| {
        if let Ok(copy) = get_text(pmix, &me, key, Some(&Directive::turn_on("pmix.immediate"))) {
            return Ok(copy);
        }
        // SAFETY: PMIx is initialised, and no processes means all of this job.
        let fence = || check("PMIx_Fence", unsafe { (pmix.fence)(ptr::null(), 0, ptr::null(), 0) });
        if me.rank == 0 {
            put(pmix, key, text)?;
        }
        fence()?;
        let text = get_text(pmix, &Process { rank: 0, ..me }, key, None)?;
        if me.rank != 0 {
            put(pmix, key, &text)?;
        }
        // Other hosts fetch the value on demand, so rank 0 stays until all have it.
        fence()?;
        Ok(text)
    });
    release_session();
    outcome
}

/// The number of ranks in the job, and on this host.
pub(crate) fn pmix_sizes() -> io::Result<[usize; 2]> {
    in_session(|pmix, me| {
        hold_session(pmix)?;
        let job = Process { rank: PMIX_RANK_WILDCARD, ..me };
        let number = |key| {
            // SAFETY: the value holds a `uint32_t`.
            get(pmix, &job, key, None, PMIX_UINT32)
                .map(|found| unsafe { (*found).data.number } as usize)
        };
        Ok([number(c"pmix.job.size")?, number(c"pmix.local.size")?])
    })
}

/// The process that has left a session open, and how to close it.
static HELD: Mutex<Option<(u32, Finalize)>> = Mutex::new(None);

/// Stays connected until the next broadcast or rendezvous, since a rank that disconnects
/// breaks a fence that faster ranks have entered.
fn hold_session(pmix: &Pmix) -> io::Result<()> {
    let mut me = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: `me` has the layout of `pmix_proc_t`, and the array is empty.
    check("PMIx_Init", unsafe { (pmix.init)(&mut me, ptr::null(), 0) })?;
    *crate::lock(&HELD) = Some((std::process::id(), pmix.finalize));
    // The launcher takes an exit with an open session for a crash.
    // SAFETY: the handler has no arguments, does not unwind, and may run at any time.
    check("atexit", unsafe { libc::atexit(release_session) })
}

/// Closes the session that [`pmix_sizes`] left open, in which `MPI_Init` would fail.
pub(crate) extern "C" fn release_session() {
    let held = crate::lock(&HELD).take();
    // A forked child has neither the library's thread nor a session of its own.
    if let Some((_, finalize)) = held.filter(|&(pid, _)| pid == std::process::id()) {
        // SAFETY: it pairs with the call in `hold_session`, and the library is never unloaded.
        unsafe { finalize(ptr::null(), 0) };
    }
}

fn in_session<T>(call: impl FnOnce(&Pmix, Process) -> io::Result<T>) -> io::Result<T> {
    let pmix = load()?;
    let mut me = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: `me` has the layout of `pmix_proc_t`, and the array is empty.
    check("PMIx_Init", unsafe { (pmix.init)(&mut me, ptr::null(), 0) })?;
    let outcome = call(&pmix, me);
    // SAFETY: it pairs with the call above. PMIx counts them, so an MPI library's use goes on.
    unsafe { (pmix.finalize)(ptr::null(), 0) };
    outcome
}

fn put(pmix: &Pmix, key: &CStr, text: &str) -> io::Result<()> {
    let (text, mut data) = (CString::new(text)?, Data::EMPTY);
    data.string = text.as_ptr();
    let mut value = Value { kind: PMIX_STRING, data };
    // SAFETY: the key and the string end in a zero, and PMIx copies both.
    check("PMIx_Put", unsafe { (pmix.put)(PMIX_GLOBAL, key.as_ptr(), &mut value) })?;
    // SAFETY: PMIx is initialised.
    check("PMIx_Commit", unsafe { (pmix.commit)() })
}

fn get_text(
    pmix: &Pmix,
    owner: &Process,
    key: &CStr,
    how: Option<&Directive>,
) -> io::Result<String> {
    let found = get(pmix, owner, key, how, PMIX_STRING)?;
    // SAFETY: the value holds a string, which is null or ends in a zero.
    let text = unsafe {
        let string = (*found).data.string;
        (!string.is_null()).then(|| CStr::from_ptr(string).to_string_lossy().into_owned())
    };
    text.ok_or_else(|| io::Error::other(format!("PMIx's value of {key:?} is empty")))
}

/// A value of this kind. It is leaked: the way to free it differs between versions.
fn get(
    pmix: &Pmix,
    owner: &Process,
    key: &CStr,
    how: Option<&Directive>,
    kind: u16,
) -> io::Result<*const Value> {
    let (info, count) = how.map_or((ptr::null(), 0), |how| (ptr::from_ref(how), 1));
    let mut found = ptr::null_mut();
    // SAFETY: every pointer is valid for the call, and `info` has `count` items.
    check("PMIx_Get", unsafe { (pmix.get)(owner, key.as_ptr(), info, count, &mut found) })?;
    // SAFETY: `found` is null or a `pmix_value_t`, of which only the first field is read.
    if found.is_null() || unsafe { (*found).kind } != kind {
        return Err(io::Error::other(format!("PMIx's value of {key:?} has another type")));
    }
    Ok(found)
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("{call} returned {status}"))) }
}

/// Loads the library for good: it starts threads, so it cannot be unloaded.
fn load() -> io::Result<Pmix> {
    let open = |path: String| {
        let path = CString::new(path).ok()?;
        // SAFETY: the path ends in a zero, and names the library that the job's launcher trusts.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        (!library.is_null()).then_some(library)
    };
    let library = (library_of_launcher().into_iter().chain(["libpmix.so.2".to_owned()]))
        .find_map(open)
        .ok_or_else(|| io::Error::other("libpmix.so.2 cannot be loaded"))?;
    // SAFETY: each field's type is that function's signature in the PMIx standard.
    unsafe {
        Ok(Pmix {
            init: function(library, c"PMIx_Init")?,
            put: function(library, c"PMIx_Put")?,
            commit: function(library, c"PMIx_Commit")?,
            fence: function(library, c"PMIx_Fence")?,
            get: function(library, c"PMIx_Get")?,
            finalize: function(library, c"PMIx_Finalize")?,
        })
    }
}

/// # Safety
/// `library` must come from `dlopen`, and `F` must be a pointer to a function of `name`'s type.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> io::Result<F> {
    // SAFETY: the handle is valid by the caller's promise, and the name ends in a zero.
    let symbol = unsafe { libc::dlsym(library, name.as_ptr()) };
    if symbol.is_null() {
        return Err(io::Error::other(format!("the PMIx library lacks {name:?}")));
    }
    // SAFETY: by the caller's promise `F` is a function pointer, and this one is not null.
    Ok(unsafe { std::mem::transmute_copy(&symbol) })
}

/// The PMIx library that this process or its nearest ancestor has loaded. It matches the
/// launcher's version, and is often in no folder that the loader searches.
fn library_of_launcher() -> Option<String> {
    ancestors().find_map(|pid| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths.find(|path| path.contains("/libpmix.so")).map(str::to_owned)
    })
}

/// Where the proxy above this process reaches MPICH's mpirun: the same for all ranks of a job.
pub(crate) fn hydra_control_port() -> Option<String> {
    ancestors().skip(1).find_map(|pid| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = line.split('\0');
        words.next().filter(|program| program.ends_with("pmi_proxy"))?;
        words.skip_while(|&word| word != "--control-port").nth(1).map(str::to_owned)
    })
}

/// The environments with which this process and then those above it were started.
pub(crate) fn environments() -> impl Iterator<Item = io::Result<Vec<u8>>> {
    ancestors().map(|pid| fs::read(format!("/proc/{pid}/environ")))
}

/// This process, and then those above it.
fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), parent).take(32)
}
