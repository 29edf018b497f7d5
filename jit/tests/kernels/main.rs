//! Kernels as their users see them: compiled, interpreted, and against plain Rust.

mod arguments;
mod array;
mod layouts;
mod operations;
mod processes;
mod random;
mod reductions;
mod reference;

use std::sync::LazyLock;

use rankwise_jit::native::{Cache, Compiler, Language};
use rankwise_jit::{Jit, Options};

fn jit(change: impl FnOnce(&mut Options)) -> Jit {
    let mut options = Options::default();
    options.threads = Some(1);
    options.compiler = Some(compiler());
    options.cache = Some(Cache::disabled(Default::default()));
    change(&mut options);
    Jit::new(options).unwrap()
}

fn compiler() -> Compiler {
    Compiler::from_env(Language::C).unwrap()
}

static COMPILED: LazyLock<Jit> = LazyLock::new(|| jit(|_| {}));
static INTERPRETED: LazyLock<Jit> = LazyLock::new(|| jit(|options| options.interpret = true));

/// For the oldest processors of this architecture, and trapping on undefined behaviour.
static PLAIN: LazyLock<Jit> = LazyLock::new(|| {
    let cpu = if cfg!(target_arch = "x86_64") { "-march=x86-64" } else { "-march=armv8-a" };
    let checks = "-fsanitize=signed-integer-overflow,shift,alignment";
    let compiler = compiler().flags([cpu, checks, "-fsanitize-undefined-trap-on-error"]);
    jit(|options| options.compiler = Some(compiler))
});
