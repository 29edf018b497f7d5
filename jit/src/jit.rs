//! Makes kernels of programs, and remembers them.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};

use rankwise_devices::{DeviceId, float_mode};
use rankwise_settings::jit;

use crate::cpu::{self, Pool};
use crate::native::{self, Cache, Compiler, Language, warn};
use crate::tools::Tools;
use crate::{Error, Kernel, Program, Result};

/// Past this many, kernels that nobody else holds are unloaded.
/// Well under the usual limit on descriptors: a kernel that was loaded from memory holds one.
const MOST_REMEMBERED: usize = 256;
const MOST_THREADS: usize = 1024;

/// The settings of a [`Jit`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most threads that a call on the CPU uses, its caller's included: 1 to 1024. The default is this
    /// rank's share of the cores that affinity and cgroup allow.
    ///
    /// That share is the launcher's cores, or the cgroup's quota if that is less, divided by the
    /// ranks on the host. It is never more than the cores that the rank itself is bound to.
    pub threads: Option<usize>,
    /// Interpret every program on the CPU. The results are the same.
    pub interpret: bool,
    /// The default is [`Compiler::from_env`], or the interpreter if that finds none. Like `CC`, it
    /// is trusted to produce what the source says.
    pub compiler: Option<Compiler>,
    /// The default is [`Cache::from_env`]. Its entries are trusted to be what the compiler made.
    pub cache: Option<Cache>,
}

impl Options {
    /// Every `RANKWISE_*` variable that this crate reads.
    pub const VARIABLES: &[&str] = jit::NAMES;

    /// The defaults, changed by `RANKWISE_JIT_THREADS` and `RANKWISE_JIT_INTERPRET`.
    pub fn from_env() -> Result<Self> {
        let count = |text: &str| text.parse().ok().map(NonZero::<usize>::get);
        let threads = jit::THREADS.read().parse("a positive whole number", count);
        Ok(Self {
            threads: threads.map_err(native::Error::variable)?,
            interpret: jit::INTERPRET
                .read()
                .switch()
                .map_err(native::Error::variable)?
                .unwrap_or(false),
            ..Self::default()
        })
    }
}

/// What a [`Jit`] and its clones have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels made, in any way.
    pub kernels: u64,
    /// Those of them that the CPU interprets.
    pub interpreted: u64,
    /// Requests for a program whose kernel was already in memory.
    pub reused: u64,
    /// Runs of a compiler, as the cache counts them.
    pub compilations: u64,
    /// Kernels that came from the cache, as it counts them.
    pub cache_hits: u64,
}

/// A compiler, a cache and a pool of threads. Clones share them.
///
/// It remembers 256 kernels, and beyond that unloads those that nobody holds. Its threads start
/// when a call first has enough work for them. A caller that finds them busy works alone. So does a
/// forked child, which can make a new `Jit` to get threads again.
#[derive(Clone, Debug)]
pub struct Jit(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    tools: Arc<Tools>,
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
            return Err(Error::Threads { found: threads, limit: MOST_THREADS });
        }
        let compiler = match options.compiler {
            _ if options.interpret => None,
            Some(compiler) => Some(compiler),
            None => find_compiler()?,
        };
        let tools = Tools {
            compiler: compiler.map(|compiler| compiler.freestanding().flags(cpu::c::FLAGS)),
            pool: Pool::new(threads),
            cache: options.cache.map(OnceLock::from).unwrap_or_default(),
        };
        if tools.compiler.is_some() {
            tools.cache()?;
        }
        Ok(Self(Arc::new(Shared { tools: Arc::new(tools), memory: Mutex::default() })))
    }

    /// The kernel of a program, with its code for the CPU: from memory, from the cache on disk, or
    /// newly compiled.
    ///
    /// # Errors
    /// [`Error::Native`], if the compiler fails or its result can't be loaded.
    pub fn kernel(&self, program: &Program) -> Result<Kernel> {
        self.kernel_for(program, DeviceId::Cpu)
    }

    /// The same kernel, with only what this device needs done in advance. For a GPU no C compiler
    /// is run, and nothing is compiled until a call shows the tensors' layouts.
    ///
    /// # Errors
    /// As [`kernel`](Self::kernel) for the CPU. For a GPU, [`Error::TooLargeForGpu`], or
    /// [`Error::Device`] if it or NVRTC is missing.
    pub fn kernel_for(&self, program: &Program, device: DeviceId) -> Result<Kernel> {
        // Threads compile different programs at once. The cache makes them share an equal one.
        let known = self.memory().kernels.get(program).cloned();
        let is_known = known.is_some();
        let kernel = known.unwrap_or_else(|| Kernel::new(program, Arc::clone(self.tools())));
        kernel.prepare(device)?;

        let mut memory = self.memory();
        if is_known {
            memory.stats.reused += 1;
            return Ok(kernel);
        }
        memory.stats.kernels += 1;
        memory.stats.interpreted += u64::from(!kernel.is_compiled());
        if memory.kernels.len() >= MOST_REMEMBERED {
            memory.kernels.retain(|_, kernel| kernel.is_in_use());
        }
        Ok(memory.kernels.entry(program.clone()).or_insert(kernel).clone())
    }

    /// The most threads that a call on the CPU uses.
    pub fn threads(&self) -> usize {
        self.tools().pool.threads()
    }

    /// Calls `task` once with each number below `tasks`, on the threads that run kernels, the
    /// caller's included. While another call has those, the caller does all the work.
    ///
    /// As in a kernel, denormals are kept and rounding is to nearest, on whichever thread.
    ///
    /// # Panics
    /// If a task does.
    pub fn parallel_for(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        float_mode::standard(|| self.tools().pool.run(tasks, tasks, &task));
    }

    /// What it has done so far.
    pub fn stats(&self) -> Stats {
        let cache = self.tools().cache.get().map(Cache::stats).unwrap_or_default();
        Stats { compilations: cache.compilations, cache_hits: cache.hits, ..self.memory().stats }
    }

    fn tools(&self) -> &Arc<Tools> {
        &self.0.tools
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(feature = "cuda")]
impl crate::cuda::Module {
    /// Compiles `source` for a GPU through the [`Jit`]'s cache, and loads it unless the process has
    /// done so before. Loading may wait for the work that the GPU has been given.
    ///
    /// The source is C++17. No header comes with it, and one that includes any is compiled every
    /// time. Arithmetic is not contracted, and keeps denormals.
    ///
    /// # Errors
    /// [`Error::Nvrtc`], with the compiler's log; [`Error::Device`] if the GPU or NVRTC is missing.
    pub fn compile(jit: &Jit, device: DeviceId, source: &str) -> Result<Self> {
        Self::through(jit.tools().cache()?, device, source)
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
