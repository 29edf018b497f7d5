//! What MPI launchers hand to a process: an inherited socket, or a PMIx library to load.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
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

/// `pmix_value_t` holding a string, with room for the largest member of its union.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
    rest_of_union: [u64; 7],
}

const PMIX_STRING: u16 = 3;
const PMIX_GLOBAL: u8 = 3;
const KEY: &CStr = c"rankwise.store";

/// An array of `pmix_info_t`, of which only the empty one is passed.
type Info = *const c_void;

/// The part of the PMIx client's interface that is the same since version 2.
struct Pmix {
    init: unsafe extern "C" fn(*mut Process, Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(Info, usize) -> c_int,
}

/// Passes rank 0's `text` to all ranks through PMIx. Blocks until all of them have called it.
pub(crate) fn pmix_broadcast(text: Option<&str>) -> io::Result<String> {
    let pmix = load()?;
    let text = text.map(CString::new).transpose()?;
    let mut process = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: `process` has the layout of `pmix_proc_t`, and the array is empty.
    check("PMIx_Init", unsafe { (pmix.init)(&mut process, ptr::null(), 0) })?;
    let outcome = exchange(&pmix, Process { rank: 0, ..process }, text.as_deref());
    // SAFETY: it pairs with the call above. PMIx counts them, so an MPI library's use goes on.
    unsafe { (pmix.finalize)(ptr::null(), 0) };
    outcome
}

fn exchange(pmix: &Pmix, rank_zero: Process, text: Option<&CStr>) -> io::Result<String> {
    // SAFETY: PMIx is initialised, and no processes means all of this job.
    let fence = || check("PMIx_Fence", unsafe { (pmix.fence)(ptr::null(), 0, ptr::null(), 0) });
    if let Some(text) = text {
        let mut value = Value { kind: PMIX_STRING, string: text.as_ptr(), rest_of_union: [0; 7] };
        // SAFETY: the key and the string end in a zero, and PMIx copies both.
        check("PMIx_Put", unsafe { (pmix.put)(PMIX_GLOBAL, KEY.as_ptr(), &mut value) })?;
        // SAFETY: PMIx is initialised.
        check("PMIx_Commit", unsafe { (pmix.commit)() })?;
    }
    fence()?;
    let mut found = ptr::null_mut();
    // SAFETY: every pointer is valid for the call.
    check("PMIx_Get", unsafe { (pmix.get)(&rank_zero, KEY.as_ptr(), ptr::null(), 0, &mut found) })?;
    // SAFETY: `found` is null or a `pmix_value_t`, of which only the first two fields are read, and
    // a string in it ends in a zero. It is leaked: the way to free it differs between versions.
    let text = unsafe {
        let is_text =
            !found.is_null() && (*found).kind == PMIX_STRING && !(*found).string.is_null();
        is_text.then(|| CStr::from_ptr((*found).string).to_string_lossy().into_owned())
    };
    // Other hosts fetch the value on demand, so rank 0 stays until all have it.
    fence()?;
    text.ok_or_else(|| io::Error::other("rank 0's value is not a string"))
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
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::process::id()), parent).take(32).find_map(|pid| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths.find(|path| path.contains("/libpmix.so")).map(str::to_owned)
    })
}
