//! Lends PyTorch's threads to long reductions.
//!
//! They spin for some milliseconds after each operator, so threads of ours would have to compete with
//! them for the rank's cores. This also makes `torch.set_num_threads` count.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;

type Work<'a> = &'a (dyn Fn() + Sync);
/// The entry point that GCC's, LLVM's and Intel's runtimes all have.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type MaxThreads = unsafe extern "C" fn() -> c_int;

/// A [`ThreadPool`](rankwise_collectives::ThreadPool). It takes the whole team, as a smaller one would end
/// the other threads.
pub(super) fn run(_: usize, work: Work<'_>) {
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
