//! Lends PyTorch's threads to long reductions and to the optimisers.
//!
//! They spin for some milliseconds after each operator, so threads of ours would have to compete with
//! them for the rank's cores. This also makes `torch.set_num_threads` count.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;

use rankwise_collectives::{Options, ThreadPool};

type Work<'a> = &'a (dyn Fn() + Sync);
/// The entry point that GCC's, LLVM's and Intel's runtimes all have.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type MaxThreads = unsafe extern "C" fn() -> c_int;

/// The kernel's flag for a process that was forked and has run no program since.
const PF_FORKNOEXEC: u64 = 0x40;

/// New threads in a forked process, where OpenMP may wait for ever for threads that only the parent has.
pub(crate) fn pool() -> ThreadPool {
    if is_forked() == Some(false) { run } else { Options::default().thread_pool }
}

fn is_forked() -> Option<bool> {
    let status = std::fs::read("/proc/self/stat").ok()?;
    let status = String::from_utf8_lossy(&status);
    let flags: u64 = status.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    Some(flags & PF_FORKNOEXEC != 0)
}

/// It takes the whole team, as a smaller one would end the other threads.
fn run(_: usize, work: Work<'_>) {
    extern "C" fn enter(work: *mut c_void) {
        // SAFETY: it is the argument below, which outlives the parallel region.
        unsafe { (*work.cast::<Work<'_>>())() }
    }
    // SAFETY: the names end in NUL, the types are OpenMP's, and a null pointer becomes `None`.
    unsafe {
        let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let parallel = transmute::<*mut c_void, Option<Parallel>>(find(c"GOMP_parallel"));
        let threads = transmute::<*mut c_void, Option<MaxThreads>>(find(c"omp_get_max_threads"));
        match parallel.zip(threads.map(|threads| threads() as usize)) {
            Some((parallel, 2..)) => parallel(enter, (&raw const work).cast_mut().cast(), 0, 0),
            _ => work(),
        }
    }
}
