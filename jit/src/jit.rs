//! Makes kernels of programs, and remembers them.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use crate::cpu::{self, Pool};
use crate::lower::Schedule;
use crate::native::{self, Cache, Compiler, Language, warn};
use crate::{Error, Kernel, Program, Result};

/// Past this many, kernels that nobody else holds are unloaded.
/// Well under the usual limit on descriptors: a kernel that was loaded from memory holds one.
const MOST_REMEMBERED: usize = 256;
/// A compiler's time grows faster than a function's length. This much takes it some seconds.
const MOST_PRIMITIVES_COMPILED: usize = 8192;
const MOST_THREADS: usize = 1024;
const INTERPRET: &str = "RANKWISE_JIT_INTERPRET";
const THREADS: &str = "RANKWISE_JIT_THREADS";

/// The settings of a [`Jit`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most threads that a call uses, its caller's included: 1 to 1024. The default is this
    /// rank's share of the cores that affinity and cgroup allow.
    pub threads: Option<usize>,
    /// Interpret every program. The results are the same.
    pub interpret: bool,
    /// The default is [`Compiler::from_env`], or the interpreter if that finds none. Like `CC`, it
    /// is trusted to produce what the source says.
    pub compiler: Option<Compiler>,
    /// The default is [`Cache::from_env`]. Its entries are trusted to be what the compiler made.
    pub cache: Option<Cache>,
}

impl Options {
    /// The variables that [`from_env`](Self::from_env) reads. See also [`native::VARIABLES`].
    pub const VARIABLES: &[&str] = &[INTERPRET, THREADS];

    /// The defaults, changed by `RANKWISE_JIT_THREADS` and `RANKWISE_JIT_INTERPRET`.
    pub fn from_env() -> Result<Self> {
        let count = |text: &str| text.parse().ok().map(NonZero::<usize>::get);
        let flag = |text: &str| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        };
        Ok(Self {
            threads: variable(THREADS, "a positive whole number", count)?,
            interpret: variable(INTERPRET, "1 or 0", flag)?.unwrap_or(false),
            ..Self::default()
        })
    }
}

fn variable<T>(
    name: &'static str,
    expected: &'static str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    match value.trim() {
        "" => Ok(None),
        text => parse(text).map(Some).ok_or_else(|| Error::Setting {
            name,
            expected,
            value: text.into(),
        }),
    }
}

/// What a [`Jit`] and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels made, in any way.
    pub kernels: u64,
    /// Those of them that are interpreted.
    pub interpreted: u64,
    /// Requests for a program whose kernel was already in memory.
    pub reused: u64,
    /// Runs of the compiler, as the cache counts them.
    pub compilations: u64,
    /// Kernels that came from the cache, as it counts them.
    pub cache_hits: u64,
}

/// A compiler, a cache and a pool of threads. Clones share them.
#[derive(Clone, Debug)]
pub struct Jit(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    native: Option<(Compiler, Cache)>,
    pool: Arc<Pool>,
    memory: Mutex<Memory>,
}

#[derive(Debug, Default)]
struct Memory {
    kernels: HashMap<Program, Kernel>,
    stats: Stats,
}

impl Jit {
    /// With [`Options::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Options::from_env()?)
    }

    /// Starts no thread and no process. If there is no C compiler, the process is warned once,
    /// and kernels are interpreted.
    pub fn new(options: Options) -> Result<Self> {
        let threads = options.threads.unwrap_or_else(|| cpu::thread_budget().min(MOST_THREADS));
        if !(1..=MOST_THREADS).contains(&threads) {
            let (name, expected) = ("the number of threads", "from 1 to 1024");
            return Err(Error::Setting { name, expected, value: threads.to_string() });
        }
        let compiler = match options.compiler {
            _ if options.interpret => None,
            Some(compiler) => Some(compiler),
            None => find_compiler()?,
        };
        let native = match compiler {
            Some(compiler) => {
                let cache = options.cache.map_or_else(Cache::from_env, Ok)?;
                Some((compiler.freestanding().flags(cpu::c::FLAGS), cache))
            }
            None => None,
        };
        let pool = Arc::new(Pool::new(threads));
        Ok(Self(Arc::new(Shared { native, pool, memory: Mutex::default() })))
    }

    /// The kernel of a program: from memory, from the cache on disk, or newly compiled.
    ///
    /// # Errors
    /// [`Error::Native`], if the compiler fails or its result can't be loaded.
    pub fn kernel(&self, program: &Program) -> Result<Kernel> {
        let mut memory = self.memory();
        if let Some(kernel) = memory.kernels.get(program).cloned() {
            memory.stats.reused += 1;
            return Ok(kernel);
        }
        // Threads compile different programs at once. The cache makes them share an equal one.
        drop(memory);
        let schedule = Schedule::new(program);
        let (mut native, primitives) = (self.0.native.as_ref(), schedule.primitives());
        if native.take_if(|_| primitives > MOST_PRIMITIVES_COMPILED).is_some() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                warn(format_args!(
                    "a program of {primitives} primitives will be interpreted, because at most \
                     {MOST_PRIMITIVES_COMPILED} are compiled"
                ));
            });
        }
        let kernel = Kernel::new(program, schedule, native, Arc::clone(&self.0.pool))?;

        let mut memory = self.memory();
        memory.stats.kernels += 1;
        memory.stats.interpreted += u64::from(!kernel.is_compiled());
        if memory.kernels.len() >= MOST_REMEMBERED {
            memory.kernels.retain(|_, kernel| kernel.is_in_use());
        }
        Ok(memory.kernels.entry(program.clone()).or_insert(kernel).clone())
    }

    /// The most threads that a call uses.
    pub fn threads(&self) -> usize {
        self.0.pool.threads()
    }

    /// What it has done so far.
    pub fn stats(&self) -> Stats {
        let cache = self.0.native.as_ref().map(|(_, cache)| cache.stats()).unwrap_or_default();
        Stats { compilations: cache.compilations, cache_hits: cache.hits, ..self.memory().stats }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn find_compiler() -> Result<Option<Compiler>> {
    static WARNING: Once = Once::new();
    match Compiler::from_env(Language::C) {
        Err(error @ native::Error::NoCompiler { .. }) => {
            WARNING.call_once(|| {
                warn(format_args!("kernels will be interpreted, which is slower: {error}"))
            });
            Ok(None)
        }
        found => Ok(Some(found?)),
    }
}
