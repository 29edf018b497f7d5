//! What belongs to a whole process: its environment, its heap, and forks.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::process::Command;

use rankwise_jit::native::Cache;
use rankwise_jit::{DType, Expr, Jit, Kernel, Program, Reduction, TensorMut, TensorRef};

use crate::jit;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as our caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as our caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn normalise(jit: &Jit) -> Kernel {
    let e = Expr::input(0, DType::F32).exp();
    jit.kernel(&Program::new(&e / e.reduce(Reduction::Sum)).unwrap()).unwrap()
}

/// Whether the kernel of [`normalise`] is right, on rows of zeros.
fn works(kernel: &Kernel, zeros: &[f32], output: &mut [f32], width: usize) -> bool {
    let shape = &[zeros.len() / width, width];
    output.fill(0.0);
    let outputs = &mut [TensorMut::from_slice(output, shape).unwrap()];
    kernel.run(&[TensorRef::from_slice(zeros, shape).unwrap()], &[], outputs).unwrap();
    output.iter().all(|&value| value == 1.0 / width as f32)
}

#[test]
fn a_steady_call_allocates_nothing() {
    let (zeros, mut output) = (vec![0.0; 30_000], vec![0.0; 30_000]);
    for interpret in [false, true] {
        let kernel = normalise(&jit(|options| options.interpret = interpret));
        let mut round = || [3, 100, 10_000].map(|width| works(&kernel, &zeros, &mut output, width));
        round();
        let before = ALLOCATIONS.get();
        assert_eq!((round(), ALLOCATIONS.get()), ([true; 3], before));
    }
}

#[test]
fn threads_share_a_kernel_that_outlives_its_jit() {
    let kernel = normalise(&jit(|options| options.threads = Some(3)));
    let call = |width| {
        let (zeros, mut output) = (vec![0.0; 1 << 18], vec![0.0; 1 << 18]);
        assert!((0..10).all(|_| works(&kernel, &zeros, &mut output, width)));
    };
    std::thread::scope(|scope| {
        for width in [16, 1024, 1 << 18] {
            scope.spawn(move || call(width));
        }
    });
}

/// Runs one of the ignored tests below in a process of its own, and returns all that it printed.
pub fn child(name: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("processes::{name}"), "--ignored", "--nocapture"]);
    let output =
        command.env("RANKWISE_JIT_CACHE", "off").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    text
}

#[test]
#[ignore = "a child process of other tests"]
fn report() {
    for _ in 0..2 {
        match Jit::from_env() {
            Ok(jit) => {
                assert!(works(&normalise(&jit), &[0.0; 8], &mut [0.0; 8], 4));
                println!("threads: {}, {:?}", jit.threads(), jit.stats());
            }
            Err(error) => println!("{error}"),
        }
    }
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "a child process of other tests"]
fn hold_a_stream() {
    crate::gpu::hold_a_stream();
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "a child process of other tests"]
fn compile_for_ever() {
    crate::gpu::compile_for_ever();
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "a child process of other tests"]
fn drop_kernels() {
    crate::gpu::drop_kernels();
}

#[test]
fn without_a_compiler_there_is_one_warning_and_the_interpreter() {
    let text = child("report", &[("PATH", "/nonexistent"), ("CC", "")]);
    assert_eq!(text.matches("kernels will be interpreted").count(), 1, "{text}");
    assert_eq!(text.matches("interpreted: 1").count(), 2, "{text}");
}

#[test]
fn a_new_process_finds_the_kernel_in_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache");
    let cache = [("RANKWISE_JIT_CACHE", path.to_str().unwrap())];
    assert_eq!(child("report", &cache).matches("compilations: 1").count(), 1);
    assert_eq!(child("report", &cache).matches("compilations: 0, cache_hits: 1").count(), 2);
}

#[test]
fn a_kernel_is_compiled_once_by_a_wrapper_that_hides_what_the_compiler_says() {
    let folder = tempfile::tempdir().unwrap();
    let [cache, script, runs] =
        ["cache", "cc.sh", "runs"].map(|name| folder.path().join(name).display().to_string());
    let cc = crate::compiler();
    std::fs::write(
        &script,
        format!("echo >> '{runs}'; {:?} \"$@\" > /dev/null 2>&1", cc.program()),
    )
    .unwrap();
    let variables = [("RANKWISE_JIT_CACHE", &cache[..]), ("CC", &format!("sh '{script}'"))];
    child("report", &variables);
    child("report", &variables);
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "\n");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_callers_floating_point_mode_changes_no_bit_and_stays() {
    const FLUSH_AND_ROUND_UP: &str = r#"void change(void) {
        #ifdef __x86_64__
            unsigned mode = 0xdfc0; __asm__ volatile("ldmxcsr %0" : : "m"(mode));
        #else
            __asm__ volatile("msr fpcr, %0" : : "r"(0x1400000ul));
        #endif
    }"#;
    let cache = Cache::disabled(Default::default());
    // SAFETY: the source runs nothing when loaded.
    let library = unsafe { cache.load(&crate::compiler(), FLUSH_AND_ROUND_UP) }.unwrap();
    // SAFETY: that is its type.
    let change = *unsafe { library.symbol::<extern "C" fn()>("change") }.unwrap();

    let tiny = || black_box(f32::from_bits(3));
    let input = Vec::from_iter((0..1 << 20).map(|at| f32::from_bits(at * 1021)));
    let compute = |interpret| {
        let (x, scalar) = (Expr::input(0, DType::F32), Expr::scalar(0, DType::F32));
        let program = Program::new((&x + scalar + tiny()) / 3.0 * x.exp()).unwrap();
        let jit = jit(|options| (options.interpret, options.threads) = (interpret, Some(3)));
        let (kernel, shape, mut output) =
            (jit.kernel(&program).unwrap(), &[input.len()], input.clone());
        let outputs = &mut [TensorMut::from_slice(&mut output, shape).unwrap()];
        kernel
            .run(&[TensorRef::from_slice(&input, shape).unwrap()], &[tiny().into()], outputs)
            .unwrap();
        Vec::from_iter(output.into_iter().map(f32::to_bits))
    };
    let expected = compute(true);
    assert_eq!(expected[0], 2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            change();
            assert!(compute(false) == expected && compute(true) == expected);
            let (jit, together) =
                (jit(|options| options.threads = Some(3)), std::sync::Barrier::new(3));
            jit.parallel_for(3, |_| {
                together.wait();
                assert_eq!((tiny() + tiny()).to_bits(), 6);
            });
            assert_eq!((tiny() + tiny()).to_bits(), 0);
        });
    });
}

#[test]
fn the_environment_sets_threads_and_the_interpreter() {
    for (name, value, expected) in [
        ("RANKWISE_JIT_THREADS", " 5", "threads: 5,"),
        ("LOCAL_WORLD_SIZE", "4096", "threads: 1,"),
        ("RANKWISE_JIT_INTERPRET", "1", "interpreted: 1"),
        (
            "RANKWISE_JIT_THREADS",
            "0",
            "RANKWISE_JIT_THREADS is \"0\", but must be a positive whole number",
        ),
        (
            "RANKWISE_JIT_INTERPRET",
            "maybe",
            "RANKWISE_JIT_INTERPRET is \"maybe\", but must be 1 or 0",
        ),
    ] {
        let text = child("report", &[("RANKWISE_JIT_INTERPRET", "yes"), (name, value)]);
        assert!(text.contains(expected) && !text.contains("will be interpreted"), "{text}");
    }
}

#[test]
#[ignore = "a child process of other tests"]
fn fork() {
    let kernel = normalise(&jit(|options| options.threads = Some(3)));
    let (zeros, mut output) = (vec![0.0; 1 << 18], vec![0.0; 1 << 18]);
    assert!(works(&kernel, &zeros, &mut output, 512));
    let mut status = -1;
    // SAFETY: the only other threads are the harness's, which waits, and the pool's.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                let is_right = works(&kernel, &zeros, &mut output, 512);
                drop(kernel);
                libc::_exit(i32::from(!is_right));
            }
            process => libc::waitpid(process, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
    assert!(works(&kernel, &zeros, &mut output, 512));
}

#[test]
fn a_forked_child_can_call_and_drop_a_kernel() {
    child("fork", &[]);
}
