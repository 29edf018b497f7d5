//! A C or C++ compiler, with its flags.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, fmt, fs};

use super::command::Invocation;
use super::inputs::{self, Inputs, Report};
use super::{Error, Key, Result, WorkFolder, process, settings, sys, unique_name};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Without contraction, `a * b + c` rounds twice, as the source says.
const DEFAULT_FLAGS: [&str; 4] = ["-O2", "-fPIC", "-pipe", "-ffp-contract=off"];
/// Calls within a library must reach its own functions, even if libc has some of the same name.
const LINK_FLAGS: [&str; 2] = ["-shared", "-Wl,-Bsymbolic-functions"];
/// The variables by which compilers find their parts, headers and libraries, or get further flags.
const VARIABLES: [&str; 12] = [
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "LD_RUN_PATH",
    "SOURCE_DATE_EPOCH",
    "CCC_OVERRIDE_OPTIONS",
    "NIX_CFLAGS_COMPILE",
    "NIX_CFLAGS_LINK",
    "NIX_LDFLAGS",
];

type Traced = (Vec<u8>, Result<Inputs, &'static str>);

/// A language that a [`Compiler`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Language {
    /// C, by `CC`, or else the first of `cc`, `gcc` and `clang`.
    C,
    /// C++, by `CXX`, or else the first of `c++`, `g++` and `clang++`.
    Cpp,
}

impl Language {
    fn extension(self) -> &'static str {
        match self {
            Self::C => "c",
            Self::Cpp => "cpp",
        }
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::C => "C",
            Self::Cpp => "C++",
        })
    }
}

/// A compiler that takes GCC's options. It runs without a shell, and under a time limit.
///
/// The default flags are `-O2 -fPIC -pipe -ffp-contract=off` and code for this very processor.
///
/// Libraries are linked with `-shared -Wl,-Bsymbolic-functions -lm`. At the time limit, the
/// compiler's whole process group is killed.
#[derive(Clone, Debug)]
pub struct Compiler {
    language: Language,
    invocation: Invocation,
    flags: Vec<OsString>,
    timeout: Duration,
}

/// An object file in a [`WorkFolder`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object<'folder> {
    path: PathBuf,
    folder: std::marker::PhantomData<&'folder WorkFolder>,
}

impl Object<'_> {
    /// The file. Its name is a digest of its contents.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Compiler {
    /// The compiler that `CC` or `CXX` names, or else the system's, with the time limit in
    /// `RANKWISE_JIT_TIMEOUT`. No process is started.
    ///
    /// A variable that names no program is an error, and never falls back to another compiler.
    ///
    /// # Errors
    /// [`Error::NoCompiler`] or [`Error::Variable`].
    pub fn from_env(language: Language) -> Result<Compiler> {
        let (variable, usual) = match language {
            Language::C => ("CC", ["cc", "gcc", "clang"]),
            Language::Cpp => ("CXX", ["c++", "g++", "clang++"]),
        };
        let found = match settings::variable(variable) {
            Some(text) => Invocation::parse(&text)
                .map_err(|fault| format!("{variable} is {text:?}, which {fault}")),
            None => usual.iter().find_map(|name| Invocation::parse(name.as_ref()).ok()).ok_or_else(
                || {
                    format!(
                        "none of {} is on PATH; install one, or set {variable}",
                        usual.join(", ")
                    )
                },
            ),
        };
        let timeout = Self::timeout_from_env()?;
        Ok(Self::found(language, found)?.timeout(timeout))
    }

    pub(crate) fn timeout_from_env() -> Result<Duration> {
        let limit = rankwise_settings::jit::TIMEOUT.read().time_limit();
        Ok(limit.map_err(Error::variable)?.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// The compiler that `command` names, in any form that `CC` can have: `clang`, `ccache gcc`,
    /// `gcc -m64`, or a path with spaces, quoted or not.
    ///
    /// # Errors
    /// [`Error::NoCompiler`].
    pub fn new(language: Language, command: impl AsRef<OsStr>) -> Result<Compiler> {
        let command = command.as_ref();
        Self::found(
            language,
            Invocation::parse(command).map_err(|fault| format!("{command:?} {fault}")),
        )
    }

    fn found(language: Language, found: Result<Invocation, String>) -> Result<Compiler> {
        let invocation = found.map_err(|reason| Error::NoCompiler { language, reason })?;
        let compiler = Self { language, invocation, flags: Vec::new(), timeout: DEFAULT_TIMEOUT };
        Ok(compiler.flags(DEFAULT_FLAGS).flags(sys::NATIVE_CPU))
    }

    /// Adds flags, each one word, for compiling and linking. They follow the input files, so
    /// `-lfoo` works, and the earlier flags, so `-O3` overrides `-O2`.
    #[must_use]
    pub fn flags(mut self, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Compiler {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    /// Links no start-up code and no library, which is faster. For code with no static
    /// destructors that calls nothing beyond what the compiler itself may, such as `memcpy`.
    #[must_use]
    pub fn freestanding(self) -> Compiler {
        self.flags(["-nostdlib", "-fno-stack-protector"])
    }

    /// Sets the time limit for one run. The default is 5 minutes.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Compiler {
        self.timeout = limit;
        self
    }

    /// The program that is run.
    pub fn program(&self) -> &Path {
        &self.invocation.program
    }

    /// Covers `source`, the flags, the compiler's files, its variables, the C library's version and
    /// the processor's features. [`Cache::load`](super::Cache::load) also checks the headers and
    /// libraries. No process is started.
    pub fn key(&self, source: &str) -> Key {
        let key = Key::new(self.language.extension()).with(sys::host()).with(self.invocation.key());
        let paths = VARIABLES.map(|name| env::var_os(name).unwrap_or_default());
        let words = paths.iter().chain(&self.flags).map(|word| word.as_bytes());
        words.fold(key.with(LINK_FLAGS.join(" ")).with(source), Key::with)
    }

    /// Compiles `source` to an object. It can `#include "..."` the folder's files.
    ///
    /// # Errors
    /// [`Error::Compile`] or [`Error::Timeout`], with the compiler's output; or [`Error::Io`].
    pub fn compile<'folder>(
        &self,
        folder: &'folder WorkFolder,
        source: &str,
    ) -> Result<Object<'folder>> {
        let mut command = self.command(folder);
        command.arg("-c").arg(self.write_source(folder, source)?).args(&self.flags);
        let (path, _) = self.produce(command, folder, |digest| format!("{digest}.o"))?;
        Ok(Object { path, folder: std::marker::PhantomData })
    }

    /// Links objects into a library for [`Library::open`](super::Library::open), and returns its
    /// path. If any of them is C++, so must this compiler be.
    ///
    /// The file is called `name` plus a digest of its contents, since the loader would take
    /// another library at a path that it has open for the old one.
    ///
    /// # Errors
    /// As [`compile`](Self::compile), or [`Error::BadName`].
    pub fn link(&self, folder: &WorkFolder, name: &str, objects: &[Object<'_>]) -> Result<PathBuf> {
        folder.file(name)?;
        let command = self.link_command(folder, objects.iter().map(Object::path));
        Ok(self.produce(command, folder, |digest| format!("{name}-{digest}.so"))?.0)
    }

    /// Compiles and links `source` in one run, and returns the library's path.
    ///
    /// # Errors
    /// As [`compile`](Self::compile).
    pub fn build(&self, folder: &WorkFolder, source: &str) -> Result<PathBuf> {
        let command = self.link_command(folder, [self.write_source(folder, source)?.as_path()]);
        Ok(self.produce(command, folder, |_| format!("{}.so", unique_name("library")))?.0)
    }

    pub(super) fn build_image(&self, folder: &WorkFolder, source: &str) -> Result<Vec<u8>> {
        read(&self.build(folder, source)?)
    }

    /// The bytes of the library, and the inputs that it was made from or why they aren't known.
    pub(super) fn build_traced(&self, folder: &WorkFolder, source: &str) -> Result<Traced> {
        let (image, inputs) = self.trace(folder, source)?;
        let Some(first) = inputs.as_ref().ok().filter(|inputs| !inputs.are_settled()) else {
            return Ok((image, inputs));
        };
        // A file may have changed after the compiler read it. If it is the same before and after
        // a second build, that one has read it as it is.
        let (image, second) = self.trace(folder, source)?;
        let changing = "a file that it reads keeps changing";
        Ok((image, second.and_then(|it| if it.agree_with(first) { Ok(it) } else { Err(changing) })))
    }

    fn trace(&self, folder: &WorkFolder, source: &str) -> Result<Traced> {
        let (start, input, rule) =
            (SystemTime::now(), self.write_source(folder, source)?, folder.draft());
        let mut command = self.link_command(folder, [input.as_path()]);
        command.args(Report::flags(&rule));
        let (library, output) = match self.produce(command, folder, |it| format!("{it}.so")) {
            // Without those flags the message is legible, and a compiler that refused them works.
            Err(error @ Error::Compile { .. }) if !error.is_disk_full() => {
                (self.build(folder, source)?, None)
            }
            built => built?,
        };
        // The key covers the files that the command itself names, such as a wrapper's script.
        let arguments = self.invocation.arguments.iter().filter(|it| !Path::new(it).is_file());
        let words = arguments.chain(&self.flags).map(|it| it.as_bytes());
        let report = Report {
            source: &input,
            words: words.collect(),
            output: &output.unwrap_or_default(),
            rule: &fs::read(rule).unwrap_or_default(),
        };
        Ok((read(&library)?, inputs::searched(&report).map(|paths| Inputs::observe(paths, start))))
    }

    fn write_source(&self, folder: &WorkFolder, source: &str) -> Result<PathBuf> {
        folder.write(&format!("{}.{}", self.key(source).short(), self.language.extension()), source)
    }

    fn command(&self, folder: &WorkFolder) -> Command {
        let mut command = Command::new(self.program());
        // Its own temporary files go with the folder, and a full disk is reported in words we know.
        command.args(&self.invocation.arguments).env("TMPDIR", folder.path()).env("LC_ALL", "C");
        command
    }

    fn link_command<'a>(
        &self,
        folder: &WorkFolder,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Command {
        let mut command = self.command(folder);
        command.args(LINK_FLAGS).args(inputs).args(&self.flags);
        if !self.flags.iter().any(|flag| flag == "-nostdlib") {
            command.arg("-lm");
        }
        command
    }

    /// Returns the result, which is named from its digest, and what the compiler printed. Others
    /// may share the folder, so the file appears only when it is whole.
    fn produce(
        &self,
        mut command: Command,
        folder: &WorkFolder,
        name: impl FnOnce(String) -> String,
    ) -> Result<(PathBuf, Option<Vec<u8>>)> {
        let draft = folder.draft();
        command.arg("-o").arg(&draft);
        let outcome = process::run(command, self.timeout).and_then(|output| {
            let refuse = |error| Error::io("take the compiler's result from", &draft, error);
            let digest = Key::new("result").with(fs::read(&draft).map_err(refuse)?);
            let target = folder.file(&name(digest.short()))?;
            fs::rename(&draft, &target).map_err(refuse)?;
            Ok((target, output))
        });
        if outcome.is_err() {
            let _ = fs::remove_file(draft);
        }
        outcome
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| Error::io("read", path, error))
}
