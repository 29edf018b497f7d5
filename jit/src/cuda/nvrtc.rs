//! NVIDIA's run-time compiler.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rankwise_devices::cuda::Library;

use crate::native::{self, Built, Cache, Compiler, Key, WorkFolder};
use crate::{Error, Result};

/// Arithmetic is IEEE 754's, as the source has it: not contracted, and with denormals.
const OPTIONS: [&str; 5] =
    ["--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

/// NVRTC may recurse along a chain of operations, and a caller's stack may be small.
const LEAST_STACK: usize = 64 << 20;
const STACK_FOR_A_BYTE: usize = 256;
/// How long a cancelled compilation gets to end, before its thread is left behind.
const GRACE: Duration = Duration::from_secs(1);

type Handle = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Handle, c_int, Texts) -> c_int;
type Callback = unsafe extern "C" fn(*const AtomicBool, *mut c_void) -> c_int;
type SetCallback = unsafe extern "C" fn(Handle, Callback, *const AtomicBool) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Handle) -> c_int;
type Size = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Handle, *mut u8) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type Describe = unsafe extern "C" fn(c_int) -> *const c_char;

/// The compiler, set for one architecture.
pub(super) struct Nvrtc {
    library: &'static Library,
    architecture: String,
    pub options: Vec<String>,
    pub timeout: Duration,
}

impl Nvrtc {
    pub fn new((major, minor): (u32, u32)) -> Result<Self> {
        let architecture = format!("sm_{major}{minor}");
        let mut options = Vec::from(OPTIONS.map(String::from));
        options.push(format!("--gpu-architecture={architecture}"));
        let timeout = Compiler::timeout_from_env()?;
        Ok(Self { library: Library::nvrtc()?, architecture, options, timeout })
    }

    pub fn key(&self, source: &str) -> Result<Key> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: that is the function's type, and it writes two numbers.
        self.check(unsafe {
            self.library.symbol::<Version>(c"nvrtcVersion")?(&mut major, &mut minor)
        })?;
        // NVRTC doesn't tell its patch level, but its file differs.
        let bytes = self.library.path().metadata().map_or(0, |file| file.len());
        let key = Key::new("cubin").with(format!("{major}.{minor} {bytes}")).with(source);
        Ok(self.options.iter().fold(key, Key::with))
    }

    /// Machine code, which unlike PTX needs no compiler in the driver.
    pub fn cubin(&self, cache: &Cache, key: &Key, source: &str) -> Result<Vec<u8>> {
        let unfit = includes(source).then_some("NVRTC does not say which headers it reads");
        cache.get_or_rebuild(key, &|_| unfit.is_none(), || {
            let work = &cache.options().work;
            let kept = work.keep.then(|| WorkFolder::new(work)).transpose()?;
            kept.as_ref().map(|folder| folder.write("kernel.cu", source)).transpose()?;
            let cubin = self.compile(source)?.read(c"nvrtcGetCUBINSize", c"nvrtcGetCUBIN")?;
            kept.map(|folder| folder.write("kernel.cubin", &cubin)).transpose()?;
            Ok(Built { payload: cubin, unfit })
        })
    }

    pub fn compile(&self, source: &str) -> Result<Compiled<'_>> {
        let text = |text: &str| {
            CString::new(text)
                .map_err(|error| self.error("the source has a NUL".into(), error.to_string()))
        };
        let options = self.options.iter().map(|it| text(it)).collect::<Result<Vec<_>>>()?;
        let stack = source.len().saturating_mul(STACK_FOR_A_BYTE).max(LEAST_STACK);
        let program = self.create(&text(source)?)?;
        // SAFETY: that is the function's type.
        let compile = unsafe { self.library.symbol::<Compile>(c"nvrtcCompileProgram")? };
        let (is_cancelled, (sender, outcome)) = (program.is_cancelled.clone(), mpsc::channel());
        let run = move || {
            let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
            // SAFETY: this thread owns the program and the texts.
            let code = unsafe { compile(program.handle, options.len() as c_int, options.as_ptr()) };
            let _the_caller_may_have_left = sender.send((code, program));
        };
        let builder = thread::Builder::new().name("rankwise-nvrtc".into()).stack_size(stack);
        builder.spawn(run).map_err(|it| self.error("it has no thread".into(), it.to_string()))?;
        let Ok((code, program)) = outcome.recv_timeout(self.timeout) else {
            is_cancelled.store(true, Ordering::Relaxed);
            drop(outcome.recv_timeout(GRACE));
            let (command, limit) = (format!("NVRTC for {}", self.architecture), self.timeout);
            return Err(native::Error::Timeout { command, limit, output: String::new() }.into());
        };
        let compiled = Compiled { nvrtc: self, program };
        if code == 0 { Ok(compiled) } else { Err(self.error(self.describe(code), compiled.log()?)) }
    }

    fn create(&self, source: &CStr) -> Result<Program> {
        unsafe extern "C" fn must_stop(is_cancelled: *const AtomicBool, _: *mut c_void) -> c_int {
            // SAFETY: the program that is being compiled owns it.
            unsafe { (*is_cancelled).load(Ordering::Relaxed).into() }
        }
        let (name, mut handle) = (c"kernel.cu", null_mut());
        // SAFETY: these are the functions' types. NVRTC copies the texts, and the flag lives as
        // long as the program.
        unsafe {
            let create = self.library.symbol::<Create>(c"nvrtcCreateProgram")?;
            let destroy = self.library.symbol::<Destroy>(c"nvrtcDestroyProgram")?;
            self.check(create(&mut handle, source.as_ptr(), name.as_ptr(), 0, null(), null()))?;
            let program = Program { handle, destroy, is_cancelled: Arc::default() };
            // Before 12.8 a compilation can't be cancelled.
            if let Ok(set) = self.library.symbol::<SetCallback>(c"nvrtcSetFlowCallback") {
                self.check(set(handle, must_stop, Arc::as_ptr(&program.is_cancelled)))?;
            }
            Ok(program)
        }
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(self.describe(code), String::new())) }
    }

    fn describe(&self, code: c_int) -> String {
        // SAFETY: that is the function's type, and it gives a static text for any code.
        let text = unsafe {
            self.library
                .symbol::<Describe>(c"nvrtcGetErrorString")
                .map(|it| CStr::from_ptr(it(code)))
        };
        let text = text.map_or_else(|_| format!("code {code}"), |it| it.to_string_lossy().into());
        format!("{text}, from {}", self.library.path().display())
    }

    fn error(&self, reason: String, log: String) -> Error {
        Error::Nvrtc { architecture: self.architecture.clone(), reason, log }
    }
}

/// Whether `source` may read a header, which NVRTC would look for in the current folder.
pub(super) fn includes(source: &str) -> bool {
    source.lines().filter_map(|line| line.split_once('#')).any(|(_, rest)| rest.contains("include"))
}

struct Program {
    handle: Handle,
    destroy: Destroy,
    is_cancelled: Arc<AtomicBool>,
}

// SAFETY: a program belongs to no thread.
unsafe impl Send for Program {}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        unsafe { (self.destroy)(&mut self.handle) };
    }
}

pub(super) struct Compiled<'a> {
    nvrtc: &'a Nvrtc,
    program: Program,
}

impl Compiled<'_> {
    pub fn log(&self) -> Result<String> {
        let bytes = self.read(c"nvrtcGetProgramLogSize", c"nvrtcGetProgramLog")?;
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches(['\0', '\n']).to_owned())
    }

    /// `size` and `get` are one of NVRTC's pairs of functions that give a result.
    pub fn read(&self, size: &CStr, get: &CStr) -> Result<Vec<u8>> {
        let (library, handle, mut length) = (self.nvrtc.library, self.program.handle, 0);
        // SAFETY: all those pairs have these types, and the second writes what the first said.
        unsafe {
            self.nvrtc.check(library.symbol::<Size>(size)?(handle, &mut length))?;
            let mut bytes = vec![0; length];
            self.nvrtc.check(library.symbol::<Get>(get)?(handle, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}
